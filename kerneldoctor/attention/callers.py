"""One caller for each calling convention. Each takes the kernel's function and a call that is within its limits."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kerneldoctor.attention.call import Call, Runner
from kerneldoctor.attention.context import needs_gradients
from kerneldoctor.core.versions import older

Function = Callable[..., Any]
_ALIGNMENT = 16  # bytes
_BLOCK = 64  # tokens, in the sparse kernel
_EVERY_BLOCK = -10.0  # a threshold, in standard deviations of the blocks' scores
_CUDNN_KEEPS_LAYOUT = not older(torch.__version__, "2.6")  # pytorch/pytorch pull request 138354


def heads_first(call: Call) -> tuple[Any, Any, Any]:
    """Query, key and value as torch lays them out."""
    return call.query.transpose(1, 2), call.key.transpose(1, 2), call.value.transpose(1, 2)


def _output(result: Any) -> Any:
    """Some releases return the log-sum-exp too, unasked."""
    return result[0] if isinstance(result, tuple) else result


def _packed(function: Function, call: Call, **options: Any) -> Any:
    """For a kernel that takes the samples of a batch end to end."""
    batch, queries = call.query.shape[:2]
    keys = call.key.shape[1]
    samples = torch.arange(batch + 1, dtype=torch.int32, device=call.query.device)
    result = function(
        q=call.query.flatten(0, 1),
        k=call.key.flatten(0, 1),
        v=call.value.flatten(0, 1),
        cu_seqlens_q=samples * queries,
        cu_seqlens_k=samples * keys,
        max_seqlen_q=queries,
        max_seqlen_k=keys,
        **options,
    )
    return _output(result).unflatten(0, (batch, queries))


def _sdpa(function: Function, call: Call, tensors: tuple[Any, ...]) -> Any:
    grouped = {"enable_gqa": True} if call.gqa else {}  # torch 2.4 has no such argument
    out = function(
        *tensors, attn_mask=call.mask, dropout_p=call.dropout, is_causal=call.causal, scale=call.scale, **grouped
    )
    return out.transpose(1, 2)


def sdpa(function: Function, call: Call) -> Any:
    """Torch's attention, with whichever kernel it picks."""
    query, key, value, mask, dropout, causal, scale, gqa, _, _ = call
    if mask is None and scale is None and not (dropout or causal or gqa):  # the usual call; torch is slow with keywords
        return function(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)).transpose(1, 2)
    return _sdpa(function, call, heads_first(call))


def sdpa_math(function: Function, call: Call) -> Any:
    """Torch's reference implementation."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return sdpa(function, call)


def sdpa_flash(function: Function, call: Call) -> Any:
    """Torch's own copy of FlashAttention 2."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        return sdpa(function, call)


def sdpa_efficient(function: Function, call: Call) -> Any:
    """Torch's memory-efficient kernel."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        return sdpa(function, call)


def sdpa_cudnn(function: Function, call: Call) -> Any:
    """cuDNN's fused kernel, through torch."""
    tensors = for_cudnn(call)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        return _sdpa(function, call, tensors)


def for_cudnn(call: Call) -> tuple[Any, Any, Any]:
    """Whole tensors go as they are, as native attention hands them to cuDNN. Others are copied.

    Its faults with strides have been in the backward pass, and with broadcast tensors and unaligned slices.
    """
    query, key, value = heads_first(call)
    sound = _CUDNN_KEEPS_LAYOUT and not torch.compiler.is_compiling() and not needs_gradients(query, key, value)
    if sound and all(x.is_contiguous() and x.storage_offset() * x.element_size() % _ALIGNMENT == 0 for x in call[:3]):
        return query, key, value
    return query.contiguous(), key.contiguous(), value.contiguous()


def flex(function: Function, call: Call) -> Any:
    """Flex attention with no score or block mask."""
    return function(*heads_first(call), scale=call.scale, enable_gqa=call.gqa).transpose(1, 2)


def sage(function: Function, call: Call) -> Any:
    """SageAttention 2 and its variants, told that tokens come before heads."""
    return function(
        q=call.query, k=call.key, v=call.value, tensor_layout="NHD", is_causal=call.causal, sm_scale=call.scale
    )


def sage_varlen(function: Function, call: Call) -> Any:
    """SageAttention's function for packed samples."""
    return _packed(function, call, is_causal=call.causal, sm_scale=call.scale)


def sage3(function: Function, call: Call) -> Any:
    """SageAttention 3 takes heads first and contiguous, and writes into its key."""
    query, key, value = (tensor.contiguous() for tensor in heads_first(call))
    return function(query, key, value, is_causal=call.causal).transpose(1, 2).contiguous()


def flash2(function: Function, call: Call) -> Any:
    """FlashAttention 2, and aiter's copy of its interface."""
    result = function(
        q=call.query, k=call.key, v=call.value, dropout_p=call.dropout, softmax_scale=call.scale, causal=call.causal
    )
    return _output(result)


def flash2_varlen(function: Function, call: Call) -> Any:
    """FlashAttention 2's function for packed samples."""
    return _packed(function, call, dropout_p=call.dropout, softmax_scale=call.scale, causal=call.causal)


def flash3(function: Function, call: Call) -> Any:
    """FlashAttention 4 is called in the same way."""
    return _output(function(q=call.query, k=call.key, v=call.value, softmax_scale=call.scale, causal=call.causal))


def flash3_varlen(function: Function, call: Call) -> Any:
    """FlashAttention 3's function for packed samples."""
    return _packed(function, call, softmax_scale=call.scale, causal=call.causal)


def xformers(function: Function, call: Call) -> Any:
    """xformers takes causality as a kind of bias."""
    bias = None
    if call.causal:
        from xformers.ops import LowerTriangularMask

        bias = LowerTriangularMask()
    return function(call.query, call.key, call.value, bias, call.dropout, call.scale)


def kitchen(function: Function, call: Call) -> Any:
    """comfy-kitchen takes heads first, and masks as torch does."""
    query, key, value = (_aligned(tensor) for tensor in heads_first(call))
    # Models use .view() on the result, which native attention lays out like the query.
    return function(query, key, value, scale=call.scale, attn_mask=call.mask).transpose(1, 2).contiguous()


def sparse(function: Function, call: Call) -> Any:
    """comfy-kitchen's sparse kernel. `extras` has the share of key blocks to keep, and how many first rows stay exact.

    Without them it keeps every block, as a self-test on random numbers needs.
    """
    query, key, value = (_aligned(x if x.stride(3) == 1 else x.contiguous()) for x in call[:3])
    options: dict[str, Any] = {"tau": _EVERY_BLOCK}
    if call.extras:
        blocks = math.ceil(call.extras["exact_rows"] / _BLOCK)
        grouped_from = blocks * _BLOCK if blocks * _BLOCK < query.shape[1] else 0  # it must lie inside the sequence
        options = {"topk_ratio": call.extras["share"], "key_order_from": grouped_from}
        options.update(sink_blocks=[0, blocks], sink_q=[0, blocks])
    with torch.autocast(query.device.type, enabled=False):  # the grouping's eigh has no bfloat16
        return function(query, key, value, scale=call.scale, **options).contiguous()


def _aligned(tensor: Any) -> Any:
    """comfy-kitchen reads whole vectors, and refuses a slice of a fused projection that starts between two."""
    if torch.compiler.is_compiling():
        return tensor
    steps = (tensor.storage_offset(), *tensor.stride()[:3])
    if all(step * tensor.element_size() % _ALIGNMENT == 0 for step in steps):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


# Torch's own kernels, called by their operators.
#
# The usual way to pick one switches the others off for the whole process. Tuning tries them unasked, and that would
# make another thread's attention fail.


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
    tensors = for_cudnn(call)
    _require("can_use_cudnn_attention", call, tensors)
    options = (None, needs_gradients(*tensors), call.dropout, call.causal)
    return torch._scaled_dot_product_cudnn_attention(*tensors, *options, scale=call.scale)[0].transpose(1, 2)


def _efficient(call: Call) -> Any:
    tensors = heads_first(call)
    _require("can_use_efficient_attention", call, tensors)
    options = (None, needs_gradients(*tensors), call.dropout, call.causal)
    return torch._scaled_dot_product_efficient_attention(*tensors, *options, scale=call.scale)[0].transpose(1, 2)


def _flash(call: Call) -> Any:
    if call.query.is_cpu:  # where it is what native attention runs
        return sdpa(torch._C._nn.scaled_dot_product_attention, call)
    tensors = heads_first(call)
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
