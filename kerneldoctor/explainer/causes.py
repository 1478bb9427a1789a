"""From a case to its causes, also where the text may be about any one of several GPUs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from kerneldoctor.core.finding import Finding, errors, note, unique
from kerneldoctor.explainer.aiming import aimed
from kerneldoctor.explainer.case import Case
from kerneldoctor.explainer.clues import read_clues
from kerneldoctor.explainer.judging import rule_findings
from kerneldoctor.explainer.ranking import rank

_OF_THE_GPU = ("gpu-unsupported", "wrong-vendor")
_WHICH_GPU = note(
    "unknown", "which of these GPUs the text is about is unknown, so each has its cause", "Name that one with --gpu."
)


def causes(cases: Sequence[Case]) -> tuple[Finding, ...]:
    """The root cause first. There is one case for each GPU; those whose facts bear their cause out are preferred."""
    answers, borne_out = [], []
    for case in cases:
        judged = rule_findings(case)
        found = aimed(case, rank(case, read_clues(case), judged))
        answers.append(found)
        if found and found[0].code in (*_OF_THE_GPU, *(fault.code for fault in errors(judged))):
            borne_out.append(found)
    if len(answers) == 1:
        return answers[0]
    merged = unique(finding for row in zip_longest(*(borne_out or answers)) for finding in row if finding)
    roots = {found[0].identity for found in answers if found}
    return merged if borne_out or len(roots) < 2 else (*merged, _WHICH_GPU)
