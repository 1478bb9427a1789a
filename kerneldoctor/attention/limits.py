"""Decides from shapes, dtypes and options whether a kernel computes a call correctly. Never reads a tensor's values."""

from __future__ import annotations

import platform
from typing import Any, NamedTuple

import torch

from kerneldoctor import catalogue
from kerneldoctor.attention.call import Call
from kerneldoctor.attention.context import training
from kerneldoctor.attention.importing import legacy_version
from kerneldoctor.catalogue import limits_of
from kerneldoctor.catalogue.types import CallLimits
from kerneldoctor.model.gpu import Gpu
from kerneldoctor.rules.hardware import accepts

_DTYPES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32", torch.float64: "float64"}


class Refusal(NamedTuple):
    """Why a kernel does not serve a call."""

    reason: str  # a key of Report.native_calls
    detail: str


def refusal(limits: CallLimits, takes: tuple[str, ...], call: Call) -> Refusal | None:
    """Why not, leaving aside the mask and the device. `takes` are the options that get through to the kernel.

    torch.compile traces this, so no size goes into a string.
    """
    return _tensors(limits, call) or _options(limits, takes, call)


def _tensors(limits: CallLimits, call: Call) -> Refusal | None:
    query, key, value = call.query, call.key, call.value
    if not query.ndim == key.ndim == value.ndim == 4 or not (query.numel() and key.numel()):
        return Refusal("shape", "it needs tensors of four dimensions that are not empty")
    if query.shape[0] != key.shape[0] or key.shape[:3] != value.shape[:3]:
        return Refusal("shape", "it does not broadcast between query, key and value")
    if not limits.cross and query.shape[1] != key.shape[1]:
        return Refusal("shape", "it needs as many queries as keys")
    if not query.dtype == key.dtype == value.dtype or _DTYPES.get(query.dtype) not in limits.dtypes:
        return Refusal("dtype", "it needs query, key and value all in " + " or ".join(limits.dtypes))
    size = query.shape[3]
    if not size == key.shape[3] == value.shape[3] or not _takes_head(limits, size):
        return Refusal("head-dim", "it does not take this head size")
    heads, shared = query.shape[2], key.shape[2]
    if heads != shared and not (limits.gqa and call.gqa and heads % shared == 0):
        return Refusal("gqa", "it does not take these grouped heads")
    return None


def _takes_head(limits: CallLimits, size: int) -> bool:
    if limits.head_dims:
        return any(size == known for known in limits.head_dims)
    return limits.min_head_dim <= size <= limits.max_head_dim and size % limits.head_dim_multiple == 0


def _options(limits: CallLimits, takes: tuple[str, ...], call: Call) -> Refusal | None:
    if call.dropout and not (limits.dropout and "dropout_p" in takes):
        return Refusal("dropout", "it has no dropout")
    if not limits.gradients and training(call.query, call.key, call.value):
        return Refusal("gradients", "it has no backward pass; run under torch.no_grad() if none is needed")
    # With unequal lengths torch aligns the triangle to the top left, flash to the bottom right.
    square = call.query.shape[1] == call.key.shape[1]
    if call.causal and not (limits.causal and square and "is_causal" in takes):
        return Refusal("causal", "it does not apply this causal mask as torch does")
    if call.scale is not None:
        usual = call.scale == call.query.shape[3] ** -0.5
        if not usual and not (limits.scale and "scale" in takes):
            return Refusal("scale", "it takes only the usual scale")
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def runs_on(backend: str, assumed: str | None, device: Any) -> bool:
    """Can the backend run on this device?"""
    hardware = catalogue.hardware_of(backend, legacy_version(backend)) if backend in catalogue.backends() else None
    if device.type == "cpu" and hardware and hardware.cpu:
        return True
    gpu = gpu_of(device, assumed)
    if gpu is None:
        return device.type in limits_of(backend).devices
    return hardware is None or accepts(hardware, gpu, platform.system().lower()) != "no"


def gpu_of(device: Any, assumed: str | None) -> Gpu | None:
    """The GPU that this device is, or stands for. An assumed one counts only on a machine that has no real one."""
    if device.type != "cuda":
        return Gpu(assumed, assumed) if assumed and device.type != "meta" and not torch.cuda.is_available() else None
    properties = torch.cuda.get_device_properties(device)
    arch = properties.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    return Gpu(arch, arch)
