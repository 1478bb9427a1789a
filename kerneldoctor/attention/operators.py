"""Torch's own kernels, called by their operators.

The usual way to pick one switches the others off for the whole process. Tuning tries them unasked, and that would
make another thread's attention fail.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kerneldoctor.attention import callers
from kerneldoctor.attention.call import Call, Runner
from kerneldoctor.attention.context import needs_gradients


class Operator(NamedTuple):
    """A kernel that takes no mask, so that padding reaches it as fewer keys."""

    run: Callable[[Call], Any]
    takes: tuple[str, ...] = ("dropout_p", "is_causal", "scale")
    extras: tuple[str, ...] = ()
    parallel: bool = False


def _require(check: str, call: Call, tensors: tuple[Any, ...]) -> None:
    """An operator trusts its caller, so torch's own test comes first."""
    cuda: Any = torch.backends.cuda
    if call.query.is_cuda and getattr(cuda, check)(
        cuda.SDPAParams(*tensors, None, call.dropout, call.causal, call.gqa)
    ):
        return
    raise RuntimeError("torch has no such kernel for this call")


def _cudnn(call: Call) -> Any:
    tensors = callers.for_cudnn(call)
    _require("can_use_cudnn_attention", call, tensors)
    options = (None, needs_gradients(*tensors), call.dropout, call.causal)
    return torch._scaled_dot_product_cudnn_attention(*tensors, *options, scale=call.scale)[0].transpose(1, 2)


def _efficient(call: Call) -> Any:
    tensors = callers.heads_first(call)
    _require("can_use_efficient_attention", call, tensors)
    options = (None, needs_gradients(*tensors), call.dropout, call.causal)
    return torch._scaled_dot_product_efficient_attention(*tensors, *options, scale=call.scale)[0].transpose(1, 2)


def _flash(call: Call) -> Any:
    if call.query.is_cpu:  # where it is what native attention runs
        return callers.sdpa(torch._C._nn.scaled_dot_product_attention, call)
    tensors = callers.heads_first(call)
    _require("can_use_flash_attention", call, tensors)
    results = torch._scaled_dot_product_flash_attention(*tensors, call.dropout, call.causal, scale=call.scale)
    return results[0].transpose(1, 2)


def quick_reference(call: Call, native: Runner) -> Any:
    """Exact attention for a shape that the model itself never has. cuDNN would take up to 0.5 s to plan for each."""
    if call.query.is_cuda and call.mask is None and call.parallel is None:
        with contextlib.suppress(RuntimeError):
            return _flash(call)
    return native.run(call)


BY_BACKEND = {
    "_native_cudnn": Operator(_cudnn),
    "_native_efficient": Operator(_efficient),
    "_native_flash": Operator(_flash),
}
