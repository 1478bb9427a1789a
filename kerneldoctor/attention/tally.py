"""Counts the calls of one application: those that each kernel served, and those that went to native attention."""

from __future__ import annotations

import logging
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from kerneldoctor.attention.choices import Decision
from kerneldoctor.model.finding import Finding, warning

if TYPE_CHECKING:  # a Report's class loads without torch
    from kerneldoctor.attention.limits import Refusal

log = logging.getLogger("kerneldoctor")
_CODES = {
    "mask": "mask-unsupported",
    "dtype": "dtype-unsupported",
    "head-dim": "head-dim-unsupported",
    "wrong-output": "wrong-output",
}


class Tally:
    """With a finding for each reason that kept calls from a kernel."""

    def __init__(self) -> None:
        self.decisions: dict[object, Decision] = {}  # by kind of call; each counts the calls that it decided
        self.native: defaultdict[str, int] = defaultdict(int)  # the others that went native, by reason
        self.findings: list[Finding] = []
        self._explained: dict[tuple[str, str], object] = {}

    def refused(self, backend: str, why: Refusal, query: Any) -> None:
        """Count a call that went native, and say why."""
        self.native[why.reason] += 1
        self.explain(backend, why, query)

    def explain(self, backend: str, why: Refusal, query: Any) -> None:
        """Only the first call for each reason gets a finding. Where native attention was applied, none does."""
        mine = object()
        if backend != "native" and self._explained.setdefault((backend, why.reason), mine) is mine:
            first = f"the first had a query of {list(query.shape)}, {query.dtype}, on {query.device}"
            message = f"{backend} does not serve some calls: {why.detail} ({first})"
            self.add(warning(_CODES.get(why.reason, "call-unsupported"), message))

    def blame(self, backend: str, message: str) -> None:
        """Each layer in which a kernel is wrong gets a finding. The calls that it loses then need no other."""
        self._explained[backend, "wrong-output"] = None
        self.add(warning("wrong-output", message))

    def add(self, finding: Finding) -> None:
        """Keep and log it, once."""
        if finding not in self.findings:
            self.findings.append(finding)
            log.warning("%s", finding.message)
