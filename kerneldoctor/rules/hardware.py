"""Does this code run on that GPU and driver?"""

from __future__ import annotations

import re
from collections.abc import Iterable

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import Answer, HardwareSpec, Span
from kerneldoctor.core.environment import SOME_AMD, Gpu, Hardware
from kerneldoctor.core.versions import numbers, older


def span_for(spec: HardwareSpec, gpu: Gpu, os: str | None) -> Span | None:
    """The entry that decides for this NVIDIA GPU."""
    return next((span for span in spec.nvidia if span.holds(gpu.sm) and span.os in (None, os)), None)


def accepts(spec: HardwareSpec, gpu: Gpu, os: str | None) -> Answer:
    """Does the backend's own dispatch take this GPU?"""
    if gpu.vendor == "amd":
        unlisted: Answer = "unknown" if spec.amd and gpu.arch == SOME_AMD else "no"
        return spec.amd.get(gpu.arch, spec.amd.get("*", unlisted))
    span = span_for(spec, gpu, os)
    return span.answer if span else "no"


def code_runs(code: Iterable[str] | None, gpu: Gpu, *, jit: bool = True, oldest: int = 0) -> Answer:
    """Can this GPU run any of these cubins (sm_80), PTX (compute_80) or AMD code objects?

    `jit` is False when the driver is too old to compile this toolkit's PTX.
    """
    answers = {_one_runs(item, gpu, jit, oldest) for item in code or ()}
    if "yes" in answers:
        return "yes"
    return "no" if answers == {"no"} else "unknown"


def _one_runs(item: str, gpu: Gpu, jit: bool, oldest: int) -> Answer:
    if item.startswith("gfx") and "generic" not in item and gpu.arch != SOME_AMD:
        return "yes" if item == gpu.arch else "no"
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
    return "unknown" if catalogue.architecture(gpu).jetson else "yes"  # newer CUDA lifts the Jetson exception


def least_cuda(spec: HardwareSpec, gpu: Gpu, os: str | None) -> str | None:
    """The oldest CUDA build of torch with which a kernel runs on this GPU."""
    span = span_for(spec, gpu, os)
    floors = [span.cuda if span else None]
    if spec.needs_gpus_cuda and gpu.vendor == "nvidia":
        # Code for the first of a family, such as sm_120, also runs on its later members.
        floors.append(catalogue.architecture(gpu._replace(arch=f"sm_{gpu.sm // 10}0")).cuda)
    return max(filter(None, floors), key=numbers, default=None)


def driver_floor(cuda: str | None) -> str | None:
    """The oldest driver that runs code from this toolkit."""
    return catalogue.version_table("drivers").get(str(numbers(cuda)[0]))


def driver_lacks(hardware: Hardware, cuda: str | None) -> bool:
    """Is the driver known to be too old for this toolkit?"""
    if hardware.driver_cuda:
        return numbers(hardware.driver_cuda)[0] < numbers(cuda)[0]
    return older(hardware.driver, driver_floor(cuda))
