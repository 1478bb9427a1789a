"""Does this code run on that GPU? Every answer is yes, no or unknown."""

from __future__ import annotations

import re
from collections.abc import Iterable

from kerneldoctor.catalogue.types import Answer, HardwareSpec, Span
from kerneldoctor.model.gpu import Gpu

# The distributions that import as `triton`.
TRITON_NAMES = ("triton", "triton-windows", "pytorch-triton", "pytorch-triton-rocm", "triton-rocm", "triton-xpu")
# Jetson parts do not take the cubins of their desktop siblings.
JETSONS = (53, 62, 72, 87)


def span_for(spec: HardwareSpec, gpu: Gpu, os: str | None) -> Span | None:
    return next((span for span in spec.nvidia if span.holds(gpu.sm) and span.os in (None, os)), None)


def accepts(spec: HardwareSpec, gpu: Gpu, os: str | None) -> Answer:
    """Does the backend's own dispatch take this GPU?"""
    if gpu.vendor == "amd":
        return spec.amd.get(gpu.arch, spec.amd.get("*", "no"))
    span = span_for(spec, gpu, os)
    return span.answer if span else "no"


def code_runs(code: Iterable[str] | None, gpu: Gpu, *, jit: bool = True, oldest: int = 0) -> Answer:
    """Can this GPU run any of these cubins (sm_80), PTX (compute_80) or AMD code objects?

    `jit` is False when the driver is too old to compile this toolkit's PTX.
    """
    answers = {_one_runs(item, gpu, jit, oldest) for item in code or ()}
    return "yes" if "yes" in answers else "no" if answers == {"no"} else "unknown"


def _one_runs(item: str, gpu: Gpu, jit: bool, oldest: int) -> Answer:
    if item.startswith("gfx"):
        return "unknown" if "generic" in item else "yes" if item == gpu.arch else "no"
    match = re.fullmatch(r"(sm|compute)_([0-9]{2,3})([af]?)", item)
    if not match:
        return "unknown"
    ptx, built, suffix = match[1] == "compute", int(match[2]), match[3]
    if gpu.vendor != "nvidia" or not oldest <= built <= gpu.sm or (ptx and not jit):
        return "no"
    if built == gpu.sm or (ptx and not suffix):
        return "yes"
    if suffix == "a" or built // 10 != gpu.sm // 10:
        return "no"
    return "unknown" if gpu.sm in JETSONS else "yes"  # newer CUDA lifts the Jetson exception
