"""Finds the denoisers of a pipeline, and the attention layers of a model."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import torch

from kerneldoctor.core.errors import bad_input

_NEVER = re.compile(r"vae|vqgan|movq|encoder|safety|vocoder|tokenizer")
_BY_NAME = re.compile(r"transformer|unet|controlnet|denoiser|(^|_)(prior|dit)$")
_BY_CLASS = re.compile(r"Transformer|UNet|ControlNet|DiT")


class Layers(NamedTuple):
    """A model's attention layers, by how a backend reaches them."""

    holders: list[Any]  # everything that has an _attention_backend to set
    passing: int  # they pass it to the dispatcher
    silent: int  # they call the dispatcher and name no backend
    direct: int  # they call SDPA themselves
    by_config: bool  # some of those are transformers', whose configuration chooses the function


def is_pipeline(target: object) -> bool:
    """Classic or modular, told without importing diffusers."""
    if isinstance(target, (torch.nn.Module, type)) or not hasattr(target, "__dict__"):
        return False
    return hasattr(type(target), "components") or "components" in vars(target)


def models(target: Any, names: Iterable[str] | None) -> dict[str, Any]:
    """The models to change, by name and without their torch.compile wrappers."""
    if not isinstance(target, torch.nn.Module) and not is_pipeline(target):
        inner = getattr(target, "model", None)  # a pipeline of transformers
        target = inner if isinstance(inner, torch.nn.Module) and hasattr(target, "task") else target
    if isinstance(target, torch.nn.Module):
        if names is not None:
            raise bad_input("components= picks from a pipeline, but the target is a single model")
        return {type(unwrap(target)).__name__: unwrap(target)}
    if not is_pipeline(target):
        raise TypeError(f"expected a diffusers pipeline or a torch.nn.Module, not {type(target).__name__}")
    try:
        components = {**vars(target), **target.components}
    except (AttributeError, ValueError):  # a classic pipeline raises when its config and constructor disagree
        components = vars(target)
    found = {name: unwrap(item) for name, item in components.items() if isinstance(item, torch.nn.Module)}
    if names is None:
        return {name: model for name, model in found.items() if _is_denoiser(name, model)}
    names = [names] if isinstance(names, str) else list(names)
    missing = [name for name in names if name not in found]
    if missing:
        raise bad_input(f"the pipeline has no loaded model named {missing[0]!r}; it has {', '.join(found) or 'none'}")
    return {name: found[name] for name in names}


def unwrap(model: Any) -> Any:
    """The model inside torch.compile's wrappers."""
    while "_orig_mod" in getattr(model, "_modules", ()):
        model = model._orig_mod
    return model


def _is_denoiser(name: str, model: Any) -> bool:
    classes = [kind for kind in type(model).__mro__ if kind.__module__.startswith("diffusers.")]
    if _NEVER.search(name) or any(".autoencoders." in kind.__module__ for kind in classes):
        return False
    return bool(_BY_NAME.search(name)) or any(_BY_CLASS.search(kind.__name__) for kind in classes)


def entries(model: Any) -> list[Any]:
    """The modules through which it is run. Pipelines call a VAE's encode() and decode(), and never the VAE itself."""
    halves = {"encode": "encoder", "decode": "decoder"}
    inner = [model._modules.get(part) for method, part in halves.items() if hasattr(model, method)]
    return [model, *(unwrap(module) for module in inner if module is not None)]


def layers(model: Any, counts: Callable[[Any], bool] = lambda holder: True) -> Layers:
    """Count a model's attention layers, by the names that their code uses. `counts` picks among the passing ones."""
    holders: dict[int, Any] = {}
    passing = silent = direct = 0
    by_config = False
    processors = {id(getattr(module, "processor", None)) for module in model.modules()}
    for module in model.modules():
        if id(module) in processors or "_orig_mod" in module._modules:  # a compile wrapper mirrors what it wraps
            continue
        layer = getattr(module, "processor", None)
        layer = layer if callable(layer) else module
        kind: type = type(layer)
        if isinstance(getattr(kind, "_attention_backend", None), str):
            continue  # its class insists on one backend, as those that build flex attention's masks do
        names = _names_used(kind)
        settable = hasattr(layer, "_attention_backend")
        if settable:
            holders[id(layer)] = layer
        if settable and "_attention_backend" in names:
            passing += counts(layer)
        elif "dispatch_attention_fn" in names:
            silent += "AttentionBackendName" not in names  # else its code names a backend itself
        elif "scaled_dot_product_attention" in names or _takes_sdpa_from_table(layer, names):
            direct += 1
            by_config |= kind.__module__.startswith("transformers.") or "ALL_ATTENTION_FUNCTIONS" in names
    return Layers(list(holders.values()), passing, silent, direct, by_config)


def implementation(module: Any) -> str | None:
    """The attention that a transformers model or layer is configured for."""
    return getattr(getattr(module, "config", None), "_attn_implementation", None)


def _takes_sdpa_from_table(layer: Any, names: frozenset[str]) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in names and implementation(layer) == "sdpa"


@cache
def _names_used(kind: type) -> frozenset[str]:
    """Every name in the code that calling a `kind` runs: its own methods, and functions from the same `_home`."""
    classes = [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in ("torch", "builtins")]

    def methods(name: str) -> list[Any]:
        return [vars(base)[name] for base in classes if name in vars(base)]

    entry = "forward" if issubclass(kind, torch.nn.Module) else "__call__"
    todo, seen = methods("__call__")[:1] + methods(entry)[:1], set()
    names: set[str] = set()
    while todo:
        function = inspect.unwrap(todo.pop())
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        used = _names_in(function.__code__)
        names |= used
        for name in used:
            todo += methods(name) if "super" in used else methods(name)[:1]
            helper = function.__globals__.get(name)
            if inspect.isfunction(helper) and _home(helper) == _home(function):
                todo.append(helper)
    return frozenset(names)


def _home(function: Any) -> str:
    """Its package; but only its file in the two libraries whose shared functions name every backend."""
    module: str = function.__module__ or ""
    package = module.partition(".")[0]
    return module if package in ("diffusers", "transformers") else package


def _names_in(code: Any) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if inspect.iscode(inner)))
