"""Find out which attention kernels work, install the right one safely, and apply it to a diffusers pipeline."""

from __future__ import annotations

from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from kerneldoctor.backend import Backend as Backend
    from kerneldoctor.errors import KernelDoctorError as KernelDoctorError
    from kerneldoctor.errors import UsageError as UsageError
    from kerneldoctor.model.finding import Finding as Finding

# Loaded on first use, because this import sits on every app's start-up path.
_HOMES = {
    "Backend": "backend",
    "Finding": "model.finding",
    "KernelDoctorError": "errors",
    "UsageError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'kerneldoctor' has no attribute {name!r}")
    value = globals()[name] = getattr(__import__(f"kerneldoctor.{_HOMES[name]}", fromlist=[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
