"""What torch is doing around an attention call: autograd, transforms, autocast, streams and graph capture."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad

_functorch_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
_NO_DRIVER = (RuntimeError, AssertionError, ValueError)  # what torch.cuda raises under an assumed GPU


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
