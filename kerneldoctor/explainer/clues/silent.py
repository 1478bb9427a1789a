"""Faults that raise nothing where they happen: bad output, and a backend that is never used."""

from __future__ import annotations

from collections.abc import Iterator

from kerneldoctor import catalogue
from kerneldoctor.explainer.case import ATTENTION, NATIVE, Case, Clue, Weight, clue, package_in
from kerneldoctor.explainer.search import within
from kerneldoctor.rules import advice

_MEDIA = ("image", "output", "video", "frame", "result")
_BAD = "(?:all |pure |completely |totally |just )?(?:black|noise|nan|garbage|blank)"


def _bad_output(case: Case) -> Iterator[Clue]:
    for hit in case.find(
        "black (?:images?|outputs?|videos?|frames?)",
        *(f"{thing}s? (?:is|are|comes? out|turns?) {_BAD}" for thing in _MEDIA),
        *(f"{verb} (?:{_BAD}|gibberish)" for verb in ("gives", "generates", "produces", "returned")),
        *(f"{bad} (?:images?|outputs?|videos?)" for bad in ("garbage", "corrupted", "noisy", "blank")),
        "invalid value encountered in cast",
        "nans? (?:or infs? )?(?:values )?(?:detected|was produced|in (?:the )?output)",
    ):
        if within(hit.before(120), "nsfw|prompt'?[:=]") or (hit[0].endswith("nan") and hit.after(1) == "o"):
            continue
        package = package_in(hit.around(200))
        package = package or (case.suspect(hit) if case.facts.wanted else None)
        if package not in ATTENTION:
            if ("cast" in hit[0] and (case.of_stack or case.tied(hit))) or within(
                hit.before(80), r"scaleddotproduct\w{1,40}'$"
            ):
                message = "the output holds NaN, as it does when an attention kernel overflows on this model"
                yield clue(hit, Weight.SYMPTOM, "wrong-output", message, "Run it again with native attention.")
            continue
        hopper = package == "sageattention" and case.gpu and case.gpu.sm == 90
        if hopper and (case.version(package) or "2.2.0").startswith("2.2.0"):
            bad = next(bad for bad in catalogue.bad_builds() if bad.mark == "hopper-fake-op")
            message = f"the bad output fits a sageattention 2.2.0 that {bad.message}"
            yield clue(hit, Weight.LIKELY, "known-bad-build", message, f"Use the {bad.instead} backend.")
        else:
            message = f"the output is bad with {case.named(package)}, which may overflow on this model"
            yield clue(hit, Weight.SYMPTOM, "wrong-output", message, advice.own(case.env, "check", "--run"))


def _unused(case: Case) -> Iterator[Clue]:
    for hit in case.find(
        "no speed-?up", "speed is the same", "has no effect", "makes no difference", "is never called"
    ):
        if within(hit.around(160), "set_attention_backend|diffusers_attn_backend|=sageattn"):
            message = "the model may never call diffusers' dispatcher, as UNets do not"
            yield clue(hit, Weight.SYMPTOM, "no-effect", message, "Use backend.patch_sdpa(pipe).")
    for hit in case.find("removing unsupported arguments for attention backend"):
        code = "mask-unsupported" if "attn_mask" in hit.after(120) else "call-unsupported"
        yield clue(hit, Weight.ASIDE, code, "diffusers dropped arguments that the backend does not take", NATIVE)
    for hit in case.find("nonetype' object is not callable"):
        if "attention_dispatch" in "".join(hit.frames()[-1:]):
            message = "the backend was selected, but its kernel was never loaded"
            fix = "Call set_attention_backend() on the whole model, not DIFFUSERS_ATTN_BACKEND or a single block."
            hub = "hub" in hit.before(400) or "kernel_fn" in hit.before(400)
            yield clue(hit, Weight.LIKELY, "no-effect" if hub else "package-missing", message, fix)


READERS = (_bad_output, _unused)
