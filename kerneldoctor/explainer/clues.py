"""Runs the known errors over a text, and guesses where none of them says much."""

from __future__ import annotations

from collections.abc import Iterator

from kerneldoctor.core.finding import error
from kerneldoctor.explainer import data, fixes
from kerneldoctor.explainer.case import ATTENTION, NVIDIA_ONLY, Case
from kerneldoctor.explainer.guessing import guess
from kerneldoctor.explainer.readers import READERS
from kerneldoctor.explainer.sighting import Clue, Sighting, Weight
from kerneldoctor.explainer.validation import validate

# What a kernel does on a GPU that it was never made for. No reinstall mends any of them.
_ON_FOREIGN_GPU = (
    *("package-missing", "package-too-old", "import-failed", "torch-mismatch", "cuda-mismatch"),
    *("arch-missing", "gpu-unsupported", "call-unsupported", "no-gpu"),
)


def read_clues(case: Case) -> list[Clue]:
    """Every cause that the text's errors point to."""
    validate()
    clues: list[Clue] = []
    for entry in data.errors().errors:
        for pattern in entry.patterns:
            clues += read_pattern(case, entry, pattern)
    if all(clue.weight == Weight.SYMPTOM for clue in clues):
        clues += [clue._replace(at=clue.at + len(case.text.flat)) for clue in guess(case)]  # after the rest
    return [_for_this_vendor(case, clue) for clue in clues]


def read_pattern(case: Case, entry: data.KnownError, pattern: data.Pattern) -> Iterator[Clue]:
    """The causes that the matches of one pattern point to."""
    for hit in case.text.find(pattern.match):
        sighting = Sighting(case, hit, {"detail": pattern.detail}, entry.terms)
        if entry.package:
            sighting = sighting.about(sighting.value(entry.package) or None)
        if not sighting.holds(entry.when):
            continue
        clues = list(sighting.read(entry.readings))
        if entry.reader and not clues:
            clues = list(READERS[entry.reader](sighting))
        yield from clues


def _for_this_vendor(case: Case, clue: Clue) -> Clue:
    code, package = clue.finding.code, clue.package
    if code == "driver-too-old" and case.cuda_is_foreign:
        message = f"{case.the_torch} looks for an NVIDIA GPU, and {case.the_gpu} is of another make"
        return clue._replace(finding=error("wrong-vendor", message, fixes.other_torch(case)), package=None)
    if not case.not_nvidia or package not in ATTENTION or code not in _ON_FOREIGN_GPU:
        return clue
    if case.vendor == "apple":
        message = f"{package} has no kernels for Apple's GPUs"
    elif package in NVIDIA_ONLY or "+cu" in (case.version(package) or ""):
        message = f"{case.named(package)} is made for NVIDIA GPUs, and {case.the_gpu} is of another make"
    else:
        return clue
    return clue._replace(finding=error("wrong-vendor", message, _without(case, package, code)))


def _without(case: Case, package: str, code: str) -> str:
    if package == "xformers" and code != "package-missing":  # programs use it whenever it imports
        return fixes.remove(case, package)
    return fixes.to_native(case)
