"""The last resort, for errors in unfamiliar words: who complains, and of what."""

from __future__ import annotations

from collections.abc import Iterator

from kerneldoctor.explainer import data, fixes
from kerneldoctor.explainer.case import ATTENTION, Case, package_in
from kerneldoctor.explainer.complaints import Complaint, complaints, says
from kerneldoctor.explainer.environment import in_group
from kerneldoctor.explainer.terms import Clue, ErrorMatch

_RIVALS = 2


def guess(case: Case) -> Iterator[Clue]:
    """Ranked causes for the most telling complaint. Each says that it is a guess."""
    found = most_telling(case)
    if found is None:
        return
    complaint, rules = found
    package = complaint.package
    if package is None and "build" in complaint.named:  # the compiler's last line names no source file
        package = package_in(complaint.hit.around(4000))
    if "hub" in complaint.named and package not in ATTENTION:
        package = "kernels"
    given = {"complaint": complaint.words, "areas": " ".join(sorted(complaint.named))}
    sighting = ErrorMatch(case, complaint.hit, given, {}, package)
    for code in _codes(case, complaint, rules)[: 1 + _RIVALS]:
        yield from sighting.read(reading for reading in data.guesses().readings if reading.code == code)


def most_telling(case: Case) -> tuple[Complaint, list[data.GuessRule]] | None:
    """An error before a remark, then the complaint that fits the earliest rule; with the rules that it fits."""
    rules = data.guesses().rules
    found = []
    for complaint in complaints(case):
        fitting = [rule for rule in rules if _fits(rule, complaint)]
        if fitting:
            found.append((complaint, fitting))
    return min(found, key=lambda pair: (not pair[0].raised, rules.index(pair[1][0])), default=None)


def _fits(rule: data.GuessRule, complaint: Complaint) -> bool:
    if not (complaint.raised or rule.remarks):
        return False
    by_facts = complaint.raised and complaint.beside.intersection(rule.beside)
    if not (by_facts or complaint.named.intersection(rule.about)):
        return False
    return all(says(complaint.words, words) for words in rule.words)


def _codes(case: Case, complaint: Complaint, rules: list[data.GuessRule]) -> list[str]:
    """The rules' causes, corrected by the facts."""
    codes = [rule.code for rule in rules]
    if codes[0] == "package-missing" and case.version(complaint.package):
        codes.insert(0, "import-failed")  # it is there, so a guarded import hid the reason
    if codes[0] in ("call-unsupported", "arch-missing") and case.answer(complaint.package, case.gpu) == "no":
        codes.insert(0, "gpu-unsupported")
    if codes[0] in ("package-missing", "import-failed") and _gave_way(case, complaint):
        codes.insert(0, "gpu-unsupported")
    needs_hopper = codes[0] == "call-unsupported" and "flashattention 3" in complaint.words
    if needs_hopper and case.gpu and not in_group(case.gpu, "hopper"):
        codes.insert(0, "gpu-unsupported")
    if codes[0] == "no-gpu" and case.vendor in ("apple", "intel"):
        codes.insert(0, "wrong-vendor")
    return list(dict.fromkeys(codes))


def _gave_way(case: Case, complaint: Complaint) -> bool:
    """Programs call a kernel unavailable when it is the GPU that rules it out."""
    return bool(says(complaint.words, "<falls_back>")) and fixes.never_runs(case, complaint.package)
