"""One kernel that a guard may call: what it takes, and how a call reaches it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kerneldoctor import catalogue
from kerneldoctor.attention import failures, limits, masks, operators
from kerneldoctor.attention.call import Call, Kernel
from kerneldoctor.attention.context import transformed
from kerneldoctor.attention.importing import legacy_version
from kerneldoctor.attention.kernels import DirectKernel
from kerneldoctor.attention.limits import Refusal
from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.rules.speed import is_exact

# Imports a backend. Returns its kernel, and that inside a library's function, if there is one.
Loader = Callable[[str], tuple[Kernel, Kernel | None]]

_MASK = Refusal("mask", "it cannot apply this mask")
_EMPTY = Refusal("mask", "the mask leaves a query with no key")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Candidate:
    """Raises KernelDoctorError if it does not import. A `lazy` one is imported for its first call instead."""

    def __init__(self, name: str, assumed: str | None, loader: Loader, *, tuned: bool, lazy: bool = False) -> None:
        self.name, self.assumed, self._loader = name, assumed, loader
        spec, legacy = catalogue.backends().get(name), catalogue.legacy_of(name, legacy_version(name))
        self.limits = catalogue.limits_of(name)
        if legacy and name in legacy.head_dims:
            self.limits = self.limits._replace(head_dims=legacy.head_dims[name])
        self.exact = is_exact(name)
        self.part_of_torch = spec is not None and spec.package is None
        self.follows_stream = legacy.follows_stream if legacy else self.limits.follows_stream
        self._operator = operators.BY_BACKEND.get(name) if tuned else None
        self._devices: dict[Any, bool] = {}
        self._loaded = None if lazy else loader(name)
        # Known before the import, so that a compiled graph which has read it stays valid.
        self.takes = (self._operator or DirectKernel).takes if lazy else self.kernel.takes
        self.takes_masks = self.limits.masks and "attn_mask" in self.takes

    def _load(self) -> tuple[Kernel, Kernel | None]:
        if self._loaded is None:
            self._loaded = self._loader(self.name)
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
            self._devices[device] = limits.runs_on(self.name, self.assumed, device)
        if not self._devices[device]:
            return Refusal("device", "it does not run on this device")
        if not (call.extras or call.parallel is not None or transformed()):
            return limits.refusal(self.limits, self.takes, call)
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
        return limits.refusal(self.limits, self.wrapped.takes, call)

    def mask_refusal(self, call: Call, plan: masks.Plan) -> Refusal | None:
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

    def run(self, call: Call, plan: masks.Plan) -> Any:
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
            raise failures.WrongShape
        return out
