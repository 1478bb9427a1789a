"""Faults of a program's start or run: a mistyped flag, the wrong GPU, a kernel that is off, memory that is not full."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Sequence

from kerneldoctor import catalogue
from kerneldoctor.core.finding import error
from kerneldoctor.core.versions import older
from kerneldoctor.explainer import data, fixes
from kerneldoctor.explainer.case import ATTENTION, KITCHEN, Case
from kerneldoctor.explainer.terms import Clue, ErrorMatch, Weight
from kerneldoctor.explainer.text import Hit, within
from kerneldoctor.rules.hardware import driver_floor

_FLAG = r"--[A-Za-z][\w-]{1,60}"
_SIZE = r"(?:morethan)?(\d{1,15}(?:\.\d{1,3})?)([kmgtpe]?)(?:i?b|bytes)"
_GIB = 2**30
_OF_THE_GPU = ("gpu-unsupported", "arch-missing", "torch-lacks-arch", "no-gpu", "known-bad-build")
_RADEON_CARD = (r"rx[5-9]\d{3}", r"radeon(?:ai)?pro[wr]\d{4}", r"[679]\d{3}xt")


def bad_flag(seen: ErrorMatch) -> Iterator[Clue]:
    """The words that the program refuses follow the match, or are its group."""
    case, hit = seen.case, seen.hit
    words = (hit.written(1) if hit[0].startswith("--") else hit.word(r"[\w=.\^ -]{1,200}")).split()
    of_apps = [call.value for app in catalogue.apps().values() for call in app.calls if call.value]
    usage = re.findall(rf"(?<=\[|\|) ?({_FLAG})", hit.written_before(20000).rpartition("usage:")[2])
    known = [*usage, *(flag for flag in of_apps if flag.startswith("--"))]
    word = next((word for word in words if word not in usage), words[0] if words else "the flag")
    close = difflib.get_close_matches(word, known, n=1, cutoff=0.75)
    parts = re.sub(r"(?<=[\w^])(?=--)", " ", word)
    if hit[0].startswith("--"):
        fix = f"Put {word} on the line that starts the program, after main.py and a space, and not on its own line."
    elif hit[0].startswith("unknown"):  # Python's own words
        fix = f"Put {word} after the script's name, such as main.py, and a space."
    elif parts != word:
        fix = f"Put a space between the flags: {parts}"
    elif word in known:
        fix = f"This release has no such flag. Update {'ComfyUI' if case.app else 'the program'}, or take {word} out."
    else:
        fix = f"Correct it to {close[0]}" if close else "Correct its spelling, or take it out. --help lists the flags."
    message = f"the command line is wrong at {word}; no package is at fault"
    yield seen.clue(Weight.ROOT, "bad-input", message, fix)


def integrated_gpu(case: Case, clues: Sequence[Clue]) -> list[Clue]:
    """ROCm takes the first GPU, which is often the processor's own and not the card."""
    text, names = case.text, data.history().integrated_gpus
    used = text.first(r"amd arch: (gfx\w{3,4})", r"device: cuda:0 (.{1,40})")
    if case.vendor == "nvidia" or not (within(used[1], names["any"]) if used else text.first(names["any"])):
        return []
    card = text.first(*_RADEON_CARD) or any(not within(gpu.arch, names["any"]) for gpu in case.env.hardware.gpus)
    fails = any(clue.finding.code in _OF_THE_GPU for clue in clues)
    if not ((used and card) or (fails and (card or text.first(names["desktop"])))):
        return []
    message = "torch uses the processor's integrated GPU, and not a graphics card"
    fix = (
        "Set HIP_VISIBLE_DEVICES to the card's number (try 1, then 0) before the program starts, "
        "or switch the integrated GPU off in the BIOS."
    )
    if not card:
        fix += f" Without a card: {fixes.to_native(case)}"
    return [Clue(error("gpu-unsupported", message, fix), Weight.ROOT if fails else Weight.SYMPTOM, -1, None, "")]


def kitchen_unavailable(seen: ErrorMatch) -> Iterator[Clue]:
    """comfy-kitchen hides why its kernel did not load, so the facts have to say."""
    case, seen = seen.case, seen.about(KITCHEN)
    needs = catalogue.packages()[KITCHEN].needs["amd" if case.vendor == "amd" else "nvidia"]
    what, hardware = case.named(KITCHEN), case.env.hardware
    message = f"the attention of {what} needs {catalogue.hardware()['kitchen'].needs}, and refuses {case.the_gpu}"
    wrong_gpu = seen.clue(Weight.SURE, "gpu-unsupported", message, fixes.to_native(case))
    too_old = seen.clue(Weight.SURE, "package-too-old", f"{what} has no attention kernel for {case.the_gpu}")
    if case.answer(KITCHEN, case.gpu) == "no" or case.vendor not in (None, "nvidia", "amd"):
        yield wrong_gpu
    elif older(case.version(KITCHEN), needs.version):
        yield too_old
    elif older(hardware.driver, driver_floor(needs.cuda)) or older(hardware.driver_cuda, needs.cuda):
        message = f"{what} needs a driver for CUDA {needs.cuda}"
        yield seen.clue(Weight.SURE, "driver-too-old", message, seen.value("update_driver"))
    elif older(case.torch_cuda, needs.cuda) or older(case.torch_hip, needs.rocm):
        yield _torch_for_kitchen(seen, Weight.LIKELY)
    else:
        yield too_old._replace(weight=Weight.LIKELY)
        yield wrong_gpu._replace(weight=Weight.POSSIBLE)


def _torch_for_kitchen(seen: ErrorMatch, weight: Weight) -> Clue:
    case, needs = seen.case, catalogue.packages()[KITCHEN].needs
    cuda, rocm = needs["nvidia"].cuda, needs["amd"].rocm
    wanted = f"ROCm {rocm}" if case.vendor == "amd" else f"CUDA {cuda}"
    message = f"{KITCHEN}'s fast kernels are off, as they need a torch for {wanted} or later"
    return seen.clue(weight, "cuda-mismatch", message, fixes.torch_for(case, cuda, rocm))


def slow(seen: ErrorMatch) -> Iterator[Clue]:
    """Nothing failed, and the run is no faster than it was."""
    case, hit = seen.case, seen.hit
    quantised = case.app == "comfyui" and within(hit.around(200), "int8|fp[48]")
    cuda = catalogue.packages()[KITCHEN].needs["nvidia"].cuda
    off = case.text.first("cu130 or higher") or (
        (seen.package == KITCHEN or quantised) and older(case.torch_cuda, cuda)
    )
    if off and case.answer(KITCHEN, case.gpu) != "no":
        # Logs have that line near their start, and any other complaint says more.
        yield _torch_for_kitchen(seen, Weight.SYMPTOM)._replace(at=len(case.text.flat))
    elif seen.package and seen.package in ATTENTION and "cu130" not in hit[0]:
        message = f"{case.named(seen.package)} gives no gain here: it is not called, or it is slow on {case.the_gpu}"
        yield seen.clue(Weight.SYMPTOM, "no-effect", message, fixes.for_any_kernel(case, seen.package))


def false_out_of_memory(seen: ErrorMatch) -> Iterator[Clue]:
    """A faulty kernel can be refused memory that is there, or ask for more than any GPU has."""
    case, hit = seen.case, seen.hit
    package, why = case.suspect(hit), why_not_full(hit)
    if why and package in ATTENTION:
        message = f"{why}, so this build of {case.named(package)} is at fault. A smaller batch will not help"
        yield seen.about(package).clue(Weight.LIKELY, "known-bad-build", message, fixes.to_native(case))


def why_not_full(hit: Hit) -> str | None:
    """What the figures after "out of memory" say against it."""
    asked = _size(hit, rf"(?:tried to allocate|requested:) {_SIZE}")
    free = _size(hit, rf"according to cuda\): {_SIZE}") or _size(hit, rf"{_SIZE} (?:is )?free")
    limited = within(hit.after(500), "b allowed")  # by set_per_process_memory_fraction()
    if asked and free > 2 * asked + 2 * _GIB and not limited:
        return f"{asked / 2**20:.0f} MiB were refused while {free / _GIB:.0f} GiB were free"
    return "more memory was asked for than any GPU has" if asked > 10_000 * _GIB else None


def _size(hit: Hit, pattern: str) -> float:
    match = within(hit.after(500), pattern)
    return float(match[1]) * 1024.0 ** " kmgtpe".index(match[2] or " ") if match else 0
