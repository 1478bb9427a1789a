"""Weighs the clues against each other and against what the rules found."""

from __future__ import annotations

from collections.abc import Sequence

from kerneldoctor.core.finding import Finding, error, note, unique
from kerneldoctor.explainer import fixes
from kerneldoctor.explainer.case import ATTENTION, CHECK, Case
from kerneldoctor.explainer.sighting import Clue, Weight
from kerneldoctor.rules.machine import gpu_blocker

# The errors that follow when torch cannot use the GPU, by the reason.
_NO_CUDA = (
    "no-gpu torch-cpu-only torch-mismatch cuda-mismatch dependency-missing import-failed wrong-vendor gpu-unsupported "
    "call-unsupported dtype-unsupported triton-toolchain source-build hub-no-variant"
)
_FOLLOWS = {
    "torch-cpu-only": _NO_CUDA,
    "wrong-vendor": _NO_CUDA + " driver-too-old",
    "driver-too-old": "no-gpu driver-too-old import-failed",
    "torch-lacks-arch": "torch-lacks-arch arch-missing gpu-unsupported triton-toolchain",
}
_OUT_OF_MEMORY = ("out of memory", "outofmemoryerror", "cublas_status_alloc_failed", "allocation on device")
_MOST = 8


def rank(case: Case, clues: Sequence[Clue], ruled: Sequence[Finding]) -> tuple[Finding, ...]:
    """The causes, the root first. Empty when no cause is known."""
    faults = [finding for finding in ruled if finding.severity != "note"]
    if not clues:
        # A fault in the dump is worth naming, but not as the reason for running out of memory.
        return tuple(ruled) if faults and not out_of_memory(case) else ()
    confirmed = {finding.code for finding in faults}
    ordered = _one_each(sorted(clues, key=lambda clue: _order(clue, confirmed)))
    best = ordered[0]
    if best.weight > Weight.SYMPTOM:
        ordered = [clue for clue in ordered if clue.weight > Weight.SYMPTOM]
    if best.weight >= Weight.SURE or best.finding.code in confirmed:
        ordered = [best, *(c for c in ordered[1:] if c.weight > Weight.POSSIBLE and not _rivals(c, best))]
    found = [best.finding, *(_lesser(clue, best) for clue in ordered[1:_MOST])]
    if any(_rivals(clue, best) for clue in ordered[1:]):
        found.append(note("unknown", f"the text fits several causes; {best.decider or CHECK} would decide"))
    return unique(_with_rules(case, best, found, faults))


def out_of_memory(case: Case) -> bool:
    """Does the text say that memory ran out?"""
    return case.text.first(*_OUT_OF_MEMORY) is not None


def _order(clue: Clue, confirmed: set[str]) -> tuple[int, bool, int]:
    # Of two readings of one line, the one that the rules also found is the right one.
    backed = clue.finding.code in confirmed
    weight = Weight.LIKELY if backed and clue.weight == Weight.POSSIBLE else clue.weight
    return -weight, not backed, clue.at


def _one_each(clues: Sequence[Clue]) -> list[Clue]:
    kept: dict[str, Clue] = {}
    for clue in clues:
        kept.setdefault(clue.finding.code, clue)
    return list(kept.values())


def _rivals(clue: Clue, best: Clue) -> bool:
    return clue.at == best.at


def _lesser(clue: Clue, best: Clue) -> Finding:
    if _rivals(clue, best) or clue.weight == Weight.POSSIBLE:
        return clue.finding._replace(severity="note", message=f"less likely: {clue.finding.message}")
    return clue.finding._replace(severity="warning")


def _cpu_torch(case: Case, best: Clue) -> Finding | None:
    """The rules need a GPU to object to a CPU-only torch. A failing GPU kernel shows that one is meant."""
    meant = best.finding.code in ("no-gpu", "torch-cpu-only") or best.package in ATTENTION
    if case.torch and case.torch.cpu_only and not case.not_nvidia and meant:
        message = f"{case.the_torch} is a CPU-only build, so no GPU kernel can be built or loaded beside it"
        return error("torch-cpu-only", message, fixes.other_torch(case))
    return None


def _with_rules(case: Case, best: Clue, found: list[Finding], faults: list[Finding]) -> list[Finding]:
    blocker, code = gpu_blocker(case.env) or _cpu_torch(case, best), best.finding.code
    roots = [fault for fault in faults if fault.code != code and fault.severity == "error"]
    if blocker and (code == blocker.code or code in _FOLLOWS[blocker.code].split()):
        follows = (blocker.code, "unknown", *_FOLLOWS[blocker.code].split())
        found = [blocker, *(finding for finding in found if finding.code not in follows)]
    elif best.weight == Weight.SYMPTOM and roots:
        found = [roots[0], *(finding._replace(severity="note") for finding in found if finding.code != "unknown")]
    said = {finding.code for finding in found}
    # A probe saw more than an error line can say, so its account of the same cause is kept too.
    more = [f for f in faults if f not in found and (case.facts.complete or f.code not in said)]
    return [*found, *(finding._replace(severity="warning") for finding in more)]
