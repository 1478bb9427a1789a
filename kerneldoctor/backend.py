"""What `ensure_backend()` returns."""

from __future__ import annotations

from collections.abc import Iterable

from kerneldoctor.model.finding import Finding
from kerneldoctor.model.gpu import Gpu


class Backend:
    """An attention backend that is ready to apply."""

    def __init__(
        self,
        name: str,
        ok: bool = True,
        findings: Iterable[Finding] = (),
        *,
        gpu: Gpu | None = None,
        strict: bool = False,
    ) -> None:
        self.name = name  # the dispatcher's name; "native" after a fallback
        self.ok = ok  # False after a fallback
        self.findings = tuple(findings)
        self.gpu = gpu  # the GPU that it was judged for
        self.strict = strict  # raise KernelDoctorError instead of falling back

    def __repr__(self) -> str:
        return f"Backend({self.name!r}, ok={self.ok}, findings={[finding.code for finding in self.findings]})"
