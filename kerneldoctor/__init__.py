"""Find out which attention kernels work, install the right one safely, and apply it to a diffusers pipeline."""

from __future__ import annotations

from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from kerneldoctor.adapter.report import Report as Report
    from kerneldoctor.api.benching import bench as bench
    from kerneldoctor.api.checking import check as check
    from kerneldoctor.api.downloading import download as download
    from kerneldoctor.api.explaining import explain as explain
    from kerneldoctor.api.inspecting import inspect as inspect
    from kerneldoctor.api.installing import fix as fix
    from kerneldoctor.api.installing import install as install
    from kerneldoctor.api.installing import undo as undo
    from kerneldoctor.api.installing import uninstall as uninstall
    from kerneldoctor.api.trusting import trust as trust
    from kerneldoctor.backend import Backend as Backend
    from kerneldoctor.comparing import Comparison as Comparison
    from kerneldoctor.comparing import compare as compare
    from kerneldoctor.core.errors import KernelDoctorError as KernelDoctorError
    from kerneldoctor.core.errors import UsageError as UsageError
    from kerneldoctor.core.finding import Finding as Finding
    from kerneldoctor.core.finding import Verdict as Verdict
    from kerneldoctor.core.report import document as document
    from kerneldoctor.ensure import ensure_backend as ensure_backend

# Loaded on first use, because this import sits on every app's start-up path.
_HOMES = {
    "Backend": "backend",
    "Comparison": "comparing",
    "Finding": "core.finding",
    "Report": "adapter.report",
    "KernelDoctorError": "core.errors",
    "UsageError": "core.errors",
    "Verdict": "core.finding",
    "bench": "api.benching",
    "check": "api.checking",
    "compare": "comparing",
    "document": "core.report",
    "download": "api.downloading",
    "ensure_backend": "ensure",
    "explain": "api.explaining",
    "fix": "api.installing",
    "inspect": "api.inspecting",
    "install": "api.installing",
    "trust": "api.trusting",
    "undo": "api.installing",
    "uninstall": "api.installing",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'kerneldoctor' has no attribute {name!r}")
    value = globals()[name] = getattr(__import__(f"kerneldoctor.{_HOMES[name]}", fromlist=[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
