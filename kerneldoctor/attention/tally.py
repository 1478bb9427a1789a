"""Counts the calls that one backend served, and those that went to native attention."""

from __future__ import annotations

import logging
import threading

from kerneldoctor.model.finding import Finding, warning

log = logging.getLogger("kerneldoctor")
_CODES = {
    "mask": "mask-unsupported",
    "dtype": "dtype-unsupported",
    "head-dim": "head-dim-unsupported",
    "wrong-output": "wrong-output",
}


class Tally:
    """One backend's counts, and a finding for each reason that sent calls elsewhere."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.kernel = 0
        self.native: dict[str, int] = {}
        self.findings: list[Finding] = []
        self._lock = threading.Lock()

    def refused(self, reason: str, detail: str, query: object) -> None:
        """Count a call that went native. Only the first for each reason is logged."""
        with self._lock:
            count = self.native[reason] = self.native.get(reason, 0) + 1
        if count == 1:
            shape, dtype, device = (getattr(query, name) for name in ("shape", "dtype", "device"))
            first = f"the first had a query of {list(shape)}, {dtype}, on {device}"
            message = f"native attention serves some calls in place of {self.backend}: {detail} ({first})"
            self.findings.append(warning(_CODES.get(reason, "call-unsupported"), message))
            log.warning("%s", self.findings[-1].message)
