"""Tells from the call stack which layer makes an attention call.

Hooks could tell that too, but they cost more, and a compiled block would be compiled again for each layer.
"""

from __future__ import annotations

import itertools
import re
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch

_CALL = torch.nn.Module._wrapped_call_impl.__code__
_GRAPH = torch.fx.GraphModule  # what some of torch.compile's backends call
_PLUMBING = ("__dict__", "_modules", "_orig_mod", "getattr", "__self__")  # parts of a path that name no layer
_sites = itertools.count(1)


def _calls() -> Iterator[Any]:
    """The frames in which modules are being called, innermost first."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _CALL:
            yield frame
        frame = frame.f_back


def layer(site: str) -> weakref.ref[Any] | None:
    """The innermost module that is being called. In compiled code it is the one that was compiled."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _CALL:
            module = frame.f_locals["self"]
            if not (site and isinstance(module, _GRAPH)):
                return weakref.ref(module)
        frame = frame.f_back
    return None


def site() -> str:
    """While torch.compile traces: the path from the module that it compiles to the one that it has reached."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        modules = list(InstructionTranslator.current_tx().output.current_tx.nn_module_stack.values())
    except AttributeError:  # another torch; a number tells the layers apart as well
        return f"call {next(_sites)}"
    source = modules[-1][0] if modules else ""
    words = re.findall(r"\w+", re.sub(r"[LG]\['\w+'\]", "", source))
    return ".".join(words) or _PLUMBING[0]  # never empty, which stands for code that is not compiled


def name(site: str, model: tuple[str, weakref.ref[Any]] | None) -> str:
    """The calling layer's path in this model, or else in the outermost module that is being called."""
    modules = [frame.f_locals["self"] for frame in _calls()]
    modules = [module for module in modules if not isinstance(module, _GRAPH)]
    if not modules:
        return _path(site) or "a call from outside any module"
    roots = [(type(modules[-1]).__name__, modules[-1])]
    if model and isinstance(model[1](), torch.nn.Module):
        roots.insert(0, (model[0], model[1]()))
    inner = getattr(modules[0], "_orig_mod", modules[0])
    for label, root in roots:
        for path, module in root.named_modules():
            if module is inner:
                return _path(label, path, site)
    return _path(type(inner).__name__, site)


def _path(*parts: str) -> str:
    return ".".join(word for part in parts for word in part.split(".") if word and word not in _PLUMBING)
