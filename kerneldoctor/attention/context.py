"""What surrounds an attention call: autograd, autocast, streams, the calling layer, and this thread's marks."""

from __future__ import annotations

import inspect
import itertools
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad

from kerneldoctor import catalogue
from kerneldoctor.core.errors import Function

# What torch is doing around an attention call: autograd, transforms, autocast, streams and graph capture.

_functorch_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
_NO_DRIVER = (RuntimeError, AssertionError, ValueError)  # what torch.cuda raises under an assumed GPU


def constant(function: Function) -> Function:
    """What torch.compiler.assume_constant_result does, without its import of dynamo, which is as slow as torch's."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def needs_gradients(query: Any, key: Any, value: Any) -> bool:
    """Will autograd record this call?"""
    return bool(torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad))


def training(query: Any, key: Any, value: Any) -> bool:
    """Is this call recorded, or one of the two runs of a gradient checkpoint? Both runs must get the same kernel."""
    if torch.is_grad_enabled():
        if query.requires_grad or key.requires_grad or value.requires_grad:
            return True
        return not torch.compiler.is_compiling() and _in_checkpoint()
    # A reentrant checkpoint's first run looks like no_grad(), except that forward-mode differentiation is off too.
    if torch.compiler.is_compiling() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    return _in_recorded_function()


def _in_checkpoint() -> bool:
    if torch._C._current_graph_task_id() != -1:  # a backward pass, so the second run
        return True
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals is not vars(torch.utils.checkpoint):
        frame = frame.f_back
    return frame is not None


def _in_recorded_function() -> bool:
    """Inside the forward() of an autograd function that will get a backward(). Libraries have their own checkpoints."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_name == "forward" and code.co_argcount else None
        if isinstance(first, torch.autograd.function.BackwardCFunction) and first.next_functions:
            return True
        frame = frame.f_back
    return False


def transformed() -> bool:
    """Is this inside jvp, vmap or the like? Those give tensors a part that only torch's own operators carry along."""
    return forward_ad._current_level >= 0 or _functorch_active()


def autocast(tensor: Any) -> Any:
    """The cast that native attention gets under autocast, and that other kernels do not."""
    device = tensor.device.type
    if device in ("cuda", "cpu") and torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device)) if tensor.is_floating_point() else tensor
    return tensor


def capturing() -> bool:
    """Is a CUDA graph being captured? Then nothing may wait for the GPU."""
    try:
        return bool(torch.cuda.is_current_stream_capturing())
    except _NO_DRIVER:
        return False


def on_side_stream() -> bool:
    """Is the current device's work going to another stream than its default one?"""
    try:
        return bool(torch.cuda.current_stream() != torch.cuda.default_stream())
    except _NO_DRIVER:
        return False


# Tells from the call stack which layer makes an attention call.
#
# Hooks could tell that too, but they cost more, and a compiled block would be compiled again for each layer.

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


def calling_layer(site: str) -> weakref.ref[Any] | None:
    """The innermost module that is being called. In compiled code it is the one that was compiled."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _CALL:
            module = frame.f_locals["self"]
            if not (site and isinstance(module, _GRAPH)):
                return weakref.ref(module)
        frame = frame.f_back
    return None


def text_rows(tokens: int) -> tuple[int, int] | None:
    """Where the text lies among the tokens of the calling model's self-attention, or None if that is not known."""
    for frame in _calls():
        names = frame.f_locals
        model = getattr(names["self"], "_orig_mod", names["self"])
        known = [
            catalogue.sparse().text.get(f"{kind.__module__.partition('.')[0]}.{kind.__name__}")
            for kind in type(model).__mro__
        ]
        if text := next(filter(None, known), None):
            if text.place == "apart":
                return 0, 0
            given = dict(zip(list(inspect.signature(type(model).forward).parameters)[1:], names["args"], strict=False))
            prompt, *others = map({**given, **names["kwargs"]}.get, (text.argument, *text.others))
            if not isinstance(prompt, torch.Tensor) or prompt.ndim != 3:
                return None
            length = min(prompt.shape[1] + sum(x.shape[1] for x in others if isinstance(x, torch.Tensor)), tokens)
            is_flipped = text.last_if and any(vars(module).get(text.last_if) for module in model.modules())
            return (0, length) if text.place == "first" and not is_flipped else (tokens - length, tokens)
    return None


def compiled_site() -> str:
    """While torch.compile traces: the path from the module that it compiles to the one that it has reached."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        modules = list(InstructionTranslator.current_tx().output.current_tx.nn_module_stack.values())
    except AttributeError:  # another torch; a number tells the layers apart as well
        return f"call {next(_sites)}"
    source = modules[-1][0] if modules else ""
    words = re.findall(r"\w+", re.sub(r"[LG]\['\w+'\]", "", source))
    return ".".join(words) or _PLUMBING[0]  # never empty, which stands for code that is not compiled


def layer_name(site: str, model: tuple[str, weakref.ref[Any]] | None) -> str:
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


# What is in force on the current thread.


class State:
    """The marks that serve calls which do not say what model they come from."""

    # The mark for SDPA calls in a block; named like the attribute of a model. On the class, it is every thread's.
    _kerneldoctor_sdpa: Any = None

    def __init__(self) -> None:
        # Each of these two is a mark, or None.
        self.dispatch: Any = None  # for dispatcher calls that name none, while a model runs
        self.sdpa: Any = None  # for SDPA calls, while a model runs
        self.model: Any = None  # the innermost such model
        self.frame: Any = None  # the frame that runs it; None in compiled code
        self.outer: Any = None  # those of the model around it, and so on outwards
        self.busy = False  # inside a guard, whose own SDPA calls must not come back to it

    def enter(self, model: Any, dispatch: Any, sdpa: Any, frame: Any) -> None:
        """Begin a model's scope. Where it has no mark of its own, that of the model around it holds."""
        self.drop_interrupted()
        self.outer = (self.dispatch, self.sdpa, self.model, self.frame, self.outer)
        self.model, self.frame = model, frame
        if dispatch is not None:
            self.dispatch = dispatch
        if sdpa is not None:
            self.sdpa = sdpa

    def leave(self, model: Any) -> None:
        """End its scope, if that began: another hook may have raised first."""
        if self.model is not model:
            self.drop_interrupted()
        if self.model is model:
            self._restore()

    def drop_interrupted(self) -> None:
        """KeyboardInterrupt skips the hook that ends a scope, so end those whose frame has left the stack."""
        if torch.compiler.is_compiling():
            return
        while self.frame is not None and not _is_on_stack(self.frame):
            self._restore()

    def _restore(self) -> None:
        self.dispatch, self.sdpa, self.model, self.frame, self.outer = self.outer


def _is_on_stack(wanted: Any) -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is not None


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = State()


local = _Local()
