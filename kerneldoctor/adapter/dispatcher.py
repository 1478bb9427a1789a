"""Takes the attention functions out of diffusers' registry, having checked that it is as expected."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kerneldoctor import catalogue
from kerneldoctor.adapter import binding
from kerneldoctor.attention import callers, importing, kernels
from kerneldoctor.attention.call import Call, Kernel
from kerneldoctor.attention.context import needs_gradients
from kerneldoctor.core.errors import KernelDoctorError


class ParallelRanks:
    """The ranks that share a call under diffusers' context parallelism."""

    def __init__(self, call: Call) -> None:
        self._parallel = call.parallel  # a guard knows it by its id, so it must outlive the route that holds this
        self._config = config = call.parallel.context_parallel_config
        self._group = config._flattened_mesh.get_group()
        self.even = not (getattr(config, "ulysses_anything", False) or getattr(config, "ring_anything", False))

    def share(self, call: Call) -> Call:
        """A ring's kernel gets the tensors as they are. Ulysses' gets more tokens of fewer heads."""
        degree, tensors = self._config.ulysses_degree, list(call[:3])
        if all(tensor.shape[2] % degree == 0 for tensor in tensors):
            tensors = [tensor.reshape(len(tensor), degree * tensor.shape[1], -1, tensor.shape[3]) for tensor in tensors]
        query, key, value = tensors
        return call._replace(query=query, key=key, value=value, mask=None, parallel=None)

    def gather(self, value: Any) -> list[Any]:
        """Over the process group that the attention itself uses."""
        values = [None] * self._group.size()
        with torch.inference_mode(False):  # gloo writes from a thread of its own
            torch.distributed.all_gather_object(values, value, self._group)
        return values

    def largest(self, figures: Any) -> Any:
        """Without the pickling that `gather` does, since every checked call comes here."""
        with torch.inference_mode(False):
            figures = figures.clone()
            torch.distributed.all_reduce(figures, torch.distributed.ReduceOp.MAX, self._group)
        return figures

    def with_all_keys(self, call: Call) -> Call:
        """This rank's queries with every rank's keys and values. All must call this, and hold as many."""
        return call._replace(key=self._joined(call.key), value=self._joined(call.value), parallel=None)

    def _joined(self, tensor: Any) -> Any:
        with torch.inference_mode(False):
            parts = [
                torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device) for _ in range(self._group.size())
            ]
        torch.distributed.all_gather(parts, tensor.contiguous(), self._group)
        return torch.cat(parts, 1)


class Registered(NamedTuple):
    """A backend's function in diffusers' registry."""

    function: Callable[..., Any]
    takes: tuple[str, ...]
    parallel: bool  # works under context parallelism

    @property
    def extras(self) -> tuple[str, ...]:
        """The dispatcher hands on whatever the function has a parameter for."""
        return self.takes

    def run(self, call: Call) -> Any:
        """Call it with those options that it has a parameter for."""
        given = {
            "dropout_p": call.dropout,
            "is_causal": call.causal,
            "scale": call.scale,
            "enable_gqa": call.gqa,
            **(call.extras or {}),
            "_parallel_config": call.parallel,
        }
        options = {name: value for name, value in given.items() if name in self.takes}
        if call.mask is not None:
            options["attn_mask"] = call.mask
        return self.function(query=call.query, key=call.key, value=call.value, **options)


def module() -> Any:
    """diffusers' dispatcher, imported if need be."""
    return importing.import_module(binding.DISPATCH)


def member(name: str) -> Any:
    """The member of diffusers' enum that has this name."""
    try:
        return module().AttentionBackendName(name)
    except (AttributeError, ValueError) as exc:
        raise binding.drift(f"it has no backend named {name}") from exc


def default_is_native() -> bool:
    """Does a layer with no backend of its own run native attention?"""
    return bool(module()._AttentionBackendRegistry._active_backend == "native")


def registered(name: str) -> Registered:
    """A backend's function. Calling it skips the dispatcher's optional checks, which the guard replaces."""
    dispatch, key = module(), member(name)
    try:
        registry = dispatch._AttentionBackendRegistry
        function, takes = registry._backends[key], tuple(registry._supported_arg_names[key])
    except (AttributeError, KeyError, TypeError) as exc:
        raise binding.drift(f"its registry does not describe {name} ({exc!r})") from exc
    if not callable(function) or not {"query", "key", "value"} <= set(takes):
        raise binding.drift(f"its {name} function does not take query, key and value")
    return Registered(function, takes, name in getattr(registry, "_supports_context_parallel", ()))


def ready_kernels(name: str) -> tuple[Kernel, Registered | None]:
    """A backend's kernel with its package imported, and diffusers' function around it. Nothing is downloaded."""
    if catalogue.is_ours(name):
        return kernels.load(name), None
    kernels.require_recent_torch()
    if name in importing.hub_builds:
        importing.hub_builds[name].load()
    binding.bind(name)
    wrapped, dispatch = registered(name), module()
    entry = getattr(dispatch, "_HUB_KERNELS_REGISTRY", {}).get(name)
    if entry is not None or name.endswith("_hub"):
        if getattr(entry, "kernel_fn", None) is None:
            raise importing.not_loaded(name)
    elif check := getattr(dispatch, "_check_attention_backend_requirements", None):
        try:
            check(member(name))
        except RuntimeError as exc:
            raise KernelDoctorError("package-missing", str(exc), f"kerneldoctor check {name}") from exc
    if not kernels.has_caller(name):
        return wrapped, wrapped
    if entry is not None:
        return kernels.found_at(name, entry, "kernel_fn"), wrapped
    return _as_bound(name), wrapped


def _as_bound(name: str) -> Kernel:
    """Libraries swap a kernel by replacing diffusers' name for it, so that is the name to call."""
    package, function = catalogue.package_of(name), catalogue.backends()[name].function
    for item in package.bindings if package else ():
        if f"{item.module}:{item.attr}" == function and hasattr(module(), item.name):
            return kernels.found_at(name, module(), item.name)
    return kernels.load(name)


class Native:
    """Serves the calls that a kernel cannot."""

    def __init__(self) -> None:
        self.plain = registered("native")
        # Ring attention needs the log-sum-exp, which only torch's cuDNN path returns along with a mask.
        self.ring = registered("_native_cudnn")
        self._is_sdpa = getattr(self.plain.function, "__globals__", None) is vars(module())

    def run(self, call: Call) -> Any:
        """With diffusers' own functions, so that the result is that of a program without kerneldoctor."""
        if call.mask is None and not call.extras and call.parallel is None and self._is_sdpa and call.query.ndim == 4:
            # All that diffusers' function does here, in less time: tuning sends many calls this way.
            return callers.sdpa(torch.nn.functional.scaled_dot_product_attention, call)
        window = call.extras.get("window_size") if call.extras else None
        if window is not None and max(window) >= 0:
            call = _with_window(call, *window)
        ring = call.parallel is not None and call.parallel.context_parallel_config.ring_degree > 1
        if ring and call.query.is_cuda:
            return self.ring.run(call)
        if (
            ring and not needs_gradients(*call[:3]) and ParallelRanks(call).even
        ):  # there is no cuDNN to do it piece by piece
            call = ParallelRanks(call).with_all_keys(call)
        return self.plain.run(call)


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
