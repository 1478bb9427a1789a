"""One kernel that a guard may call: what it takes, how a call reaches it, and what becomes of its errors."""

from __future__ import annotations

import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kerneldoctor import catalogue
from kerneldoctor.attention import callers, masks
from kerneldoctor.attention.call import Call, Kernel
from kerneldoctor.attention.context import constant, training, transformed
from kerneldoctor.attention.importing import legacy_version
from kerneldoctor.attention.kernels import DirectKernel
from kerneldoctor.catalogue import limits_of
from kerneldoctor.catalogue.types import CallLimits
from kerneldoctor.core import errors
from kerneldoctor.core.environment import Gpu
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.text import shorten
from kerneldoctor.rules.hardware import accepts
from kerneldoctor.rules.ranking import is_exact

# Decides from shapes, dtypes and options whether a kernel computes a call correctly. Never reads a tensor's values.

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


@constant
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


# What becomes of an exception during a kernel's call.

_MAX_KINDS = 4096  # a server that sees every prompt length must not grow for ever
_GROWTH = 8  # of the pause, with each failure in a row


class WrongShape(Exception):
    """The kernel answered, but not with what attention returns."""


def out_of_memory(exc: Exception) -> bool:
    """Torch's, triton's and the CPU allocator's ways to say so."""
    text = str(exc).lower()
    in_words = "out of memory" in text or "can't allocate memory" in text
    return in_words or isinstance(exc, (MemoryError, torch.cuda.OutOfMemoryError))


def is_the_kernels(exc: Exception) -> bool:
    """Not if it is the app's own, nor if gradient checkpointing ends a replay with it."""
    return type(exc).__module__ != "torch.utils.checkpoint" and not errors.is_the_apps(exc)


def recoverable(exc: Exception) -> bool:
    """May native attention take over? It needs more memory, not less."""
    return is_the_kernels(exc) and not out_of_memory(exc)


def describe_error(exc: Exception) -> Refusal:
    """The reason to give for it."""
    if isinstance(exc, WrongShape):
        return Refusal("wrong-output", "what it returned does not have the query's shape and dtype")
    return Refusal("error", f"it raised {type(exc).__name__}: {shorten(str(exc), 300)}")


def keep(kinds: dict[Any, Any], kind: object, value: object) -> None:
    """Add to a table of kinds of call, which stays bounded."""
    if len(kinds) >= _MAX_KINDS:
        kinds.clear()
    kinds[kind] = value


@dataclass
class _Pause:
    why: Refusal
    length: int
    left: int


class Failures:
    """A kind of call that failed is tried again after 1, 8, 64 and more calls, since an error may pass."""

    def __init__(self) -> None:
        self.pauses: dict[object, _Pause] = {}

    def pause(self, kind: object) -> Refusal | None:
        """Why this call is to be left to native attention, if it is."""
        pause = self.pauses.get(kind)
        if pause is None or pause.left <= 0:
            return None
        pause.left -= 1
        return pause.why

    def add(self, kind: object, exc: Exception) -> Refusal:
        """Begin a pause, longer than the one before."""
        before = self.pauses.get(kind)
        length = before.length * _GROWTH if before else 1
        why = describe_error(exc)
        keep(self.pauses, kind, _Pause(why, length, length))
        return why

    def clear(self, kind: object) -> None:
        """It has worked."""
        self.pauses.pop(kind, None)


# Imports a backend. Returns its kernel, and that inside a library's function, if there is one.
Loader = Callable[[str], tuple[Kernel, Kernel | None]]

_MASK = Refusal("mask", "it cannot apply this mask")
_EMPTY = Refusal("mask", "the mask leaves a query with no key")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class KernelCandidate:
    """Raises KernelDoctorError if it does not import. A `lazy` one is imported for its first call instead."""

    def __init__(self, name: str, assumed: str | None, loader: Loader, *, tuned: bool, lazy: bool = False) -> None:
        self.name = self.backend = name
        self.assumed, self._loader = assumed, loader
        spec, legacy = catalogue.backends().get(name), catalogue.legacy_of(name, legacy_version(name))
        self.limits = catalogue.limits_of(name)
        if legacy and name in legacy.head_dims:
            self.limits = self.limits._replace(head_dims=legacy.head_dims[name])
        self.exact = is_exact(name)
        self.part_of_torch = spec is not None and spec.package is None
        self.follows_stream = legacy.follows_stream if legacy else self.limits.follows_stream
        self._operator = callers.BY_BACKEND.get(name) if tuned else None
        self._devices: dict[Any, bool] = {}
        self._loaded = None if lazy else loader(name)
        # Known before the import, so that a compiled graph which has read it stays valid.
        self.takes = (self._operator or DirectKernel).takes if lazy else self.kernel.takes
        self.takes_masks = self.limits.masks and "attn_mask" in self.takes

    def _load(self) -> tuple[Kernel, Kernel | None]:
        if self._loaded is None:
            self._loaded = self._loader(self.backend)
        return self._loaded

    @property
    def kernel(self) -> Kernel:
        """For ordinary calls."""
        return self._operator or self._load()[0]

    @property
    def wrapped(self) -> Kernel:
        """The kernel inside diffusers' function, which may add context parallelism, options and traceability."""
        kernel, wrapped = self._load()
        return kernel if wrapped is None else wrapped

    def refusal(self, call: Call) -> Refusal | None:
        """Why the kernel cannot have this call, whatever its mask."""
        if type(call.query) not in _PLAIN:
            return Refusal("shape", f"it takes plain tensors, not a {type(call.query).__name__}")
        device = call.query.device
        if device not in self._devices:
            self._devices[device] = runs_on(self.backend, self.assumed, device)
        if not self._devices[device]:
            return Refusal("device", "it does not run on this device")
        if not (call.extras or call.parallel is not None or transformed()):
            return refusal(self.limits, self.takes, call)
        try:
            return self.refusal_when_wrapped(call)
        except KernelDoctorError as exc:
            return Refusal("error", exc.message)

    def refusal_when_wrapped(self, call: Call) -> Refusal | None:
        """The same for a call that goes through diffusers' function, on any device. torch.compile traces this."""
        if transformed() and not self.part_of_torch:
            return Refusal("gradients", "it does not work under torch.func or forward-mode differentiation")
        if call.extras and any(name not in self.wrapped.extras for name in call.extras):
            return Refusal("arguments", "the model passes attention_kwargs that it does not take")
        if call.parallel is not None and not self.wrapped.parallel:
            return Refusal("parallel", "it does not work under context parallelism")
        if call.parallel is not None and self._operator and not call.query.is_cuda:
            return Refusal("parallel", "it works under context parallelism only on a GPU")
        return refusal(self.limits, self.wrapped.takes, call)

    def mask_refusal(self, call: Call, plan: masks.MaskPlan) -> Refusal | None:
        """Why the kernel cannot have this mask."""
        if plan.kind == "all":
            return None
        if call.parallel is not None:  # each rank holds a part of the keys, so none can be selected
            return None if self.takes_masks and "attn_mask" in self.wrapped.takes else _MASK
        if plan.kind == "empty":
            return _EMPTY
        if plan.kind == "unknown" or call.causal or call.extras:  # those two go by the keys' positions
            return _MASK
        return None if self.takes_masks or (plan.kind == "keys" and self.limits.cross) else _MASK

    def run(self, call: Call, plan: masks.MaskPlan) -> Any:
        """Run the kernel on a call that it can have."""
        if call.mask is None or (call.parallel is not None and plan.kind != "all"):
            return self._run(call)
        if self.takes_masks and plan.kind != "all":
            return self._run(call._replace(mask=masks.as_4d(call.mask, call.query, call.key.shape[1])))
        return masks.without_padding(self._run, call, plan)

    def _run(self, call: Call) -> Any:
        query, key, value = call[:3]
        if not query.stride()[3] == key.stride()[3] == value.stride()[3] == 1:
            query, key, value = (x if x.stride(3) == 1 else x.contiguous() for x in call[:3])
            call = call._replace(query=query, key=key, value=value)
        if self.limits.overwrites_key and key.transpose(1, 2).is_contiguous():  # else its caller makes the copy
            call = call._replace(key=key.clone())
        out = (self.wrapped if call.extras or call.parallel is not None else self.kernel).run(call)
        first = out[0] if call.extras and isinstance(out, tuple) else out
        if not isinstance(first, torch.Tensor) or first.shape != query.shape or first.dtype != query.dtype:
            raise WrongShape
        return out
