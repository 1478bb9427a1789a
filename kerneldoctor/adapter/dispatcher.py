"""Takes the attention functions out of diffusers' registry, having checked that it is as expected."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kerneldoctor import compat
from kerneldoctor.adapter import binding
from kerneldoctor.errors import KernelDoctorError


class Call(NamedTuple):
    """One attention call. Tensors are (batch, tokens, heads, head size), as the dispatcher has them."""

    query: Any
    key: Any
    value: Any
    mask: Any
    dropout: float
    causal: bool
    scale: float | None
    gqa: bool
    extras: dict[str, Any] | None  # the dispatcher's attention_kwargs
    parallel: Any  # diffusers' ParallelConfig


class Kernel(NamedTuple):
    function: Callable[..., Any]
    takes: tuple[str, ...]
    parallel: bool  # works under context parallelism

    def options(self, call: Call) -> dict[str, Any]:
        """Its keyword arguments for this call, without the tensors."""
        given = {
            "dropout_p": call.dropout,
            "is_causal": call.causal,
            "scale": call.scale,
            "enable_gqa": call.gqa,
            **(call.extras or {}),
            "_parallel_config": call.parallel,
        }
        return {name: value for name, value in given.items() if name in self.takes}

    def run(self, call: Call) -> Any:
        options = self.options(call)
        if call.mask is not None:
            options["attn_mask"] = call.mask
        return self.function(query=call.query, key=call.key, value=call.value, **options)


def module() -> Any:
    return binding.import_module(binding.DISPATCH)


def member(name: str) -> Any:
    try:
        return module().AttentionBackendName(name)
    except (AttributeError, ValueError) as exc:
        raise binding.drift(f"it has no backend named {name}") from exc


def default_is_native() -> bool:
    """Does a layer with no backend of its own run native attention?"""
    return bool(module()._AttentionBackendRegistry._active_backend == "native")


def kernel(name: str) -> Kernel:
    """A backend's function. Calling it skips the dispatcher's optional checks, which the guard replaces."""
    dispatch, key = module(), member(name)
    try:
        registry = dispatch._AttentionBackendRegistry
        function, takes = registry._backends[key], tuple(registry._supported_arg_names[key])
    except (AttributeError, KeyError, TypeError) as exc:
        raise binding.drift(f"its registry does not describe {name} ({exc!r})") from exc
    if not callable(function) or not {"query", "key", "value"} <= set(takes):
        raise binding.drift(f"its {name} function does not take query, key and value")
    return Kernel(function, takes, name in getattr(registry, "_supports_context_parallel", ()))


def ready_kernel(name: str) -> Kernel:
    """The same, with its package imported. Nothing is downloaded."""
    if compat.older(torch.__version__, "2.4"):
        message = f"applying a backend needs torch 2.4 or later, and this is {torch.__version__}"
        raise KernelDoctorError("torch-too-old", message, "Upgrade torch.")
    binding.bind(name)
    found, dispatch = kernel(name), module()
    entry = getattr(dispatch, "_HUB_KERNELS_REGISTRY", {}).get(name)
    if entry is not None or name.endswith("_hub"):
        if getattr(entry, "kernel_fn", None) is None:
            message = f"the Hub kernel for {name} has not been loaded, and applying a backend never downloads one"
            raise KernelDoctorError("package-missing", message, f'Get it from kerneldoctor.ensure_backend("{name}").')
    elif check := getattr(dispatch, "_check_attention_backend_requirements", None):
        try:
            check(member(name))
        except RuntimeError as exc:
            raise KernelDoctorError("package-missing", str(exc), f"kerneldoctor check {name}") from exc
    return found


class Native:
    """Serves the calls that a kernel cannot."""

    def __init__(self) -> None:
        self.plain = kernel("native")
        # Ring attention needs the log-sum-exp, which only torch's cuDNN path returns along with a mask.
        self.ring = kernel("_native_cudnn")

    def run(self, call: Call) -> Any:
        window = call.extras.get("window_size") if call.extras else None
        if window is not None and max(window) >= 0:
            call = _with_window(call, *window)
        ring = call.parallel is not None and call.parallel.context_parallel_config.ring_degree > 1
        return (self.ring if ring and call.query.is_cuda else self.plain).run(call)


def _with_window(call: Call, left: int, right: int) -> Call:
    """A model that sees a flash backend may send a window in place of a mask. Native attention needs the mask."""
    query, key, value, mask = call[:4]
    queries, keys = query.shape[1], key.shape[1]
    keep = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
    if left >= 0:
        keep = keep.triu(keys - queries - left)
    if right >= 0:
        keep = keep.tril(keys - queries + right)
    keep = (keep.tril() if call.causal else keep)[None, None]
    if mask is not None:
        mask = mask[:, None, None] if mask.shape == (query.shape[0], keys) else mask
        keep = mask & keep if mask.dtype == torch.bool else torch.where(keep, mask, -torch.inf)
    return Call(query, key, value, keep, call.dropout, False, call.scale, call.gqa, call.extras, call.parallel)
