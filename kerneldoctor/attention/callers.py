"""One caller for each calling convention. Each takes the kernel's function and a call that is within its limits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kerneldoctor.attention.call import Call
from kerneldoctor.attention.context import needs_gradients
from kerneldoctor.model.versions import older

Function = Callable[..., Any]
_ALIGNMENT = 16  # bytes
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
    """comfy-kitchen's sparse kernel takes tokens first. Here it keeps every block."""
    query, key, value = (_aligned(tensor) for tensor in call[:3])
    return function(query, key, value, tau=_EVERY_BLOCK, scale=call.scale).contiguous()


def _aligned(tensor: Any) -> Any:
    """comfy-kitchen reads whole vectors, and refuses a slice of a fused projection that starts between two."""
    if torch.compiler.is_compiling():
        return tensor
    steps = (tensor.storage_offset(), *tensor.stride()[:3])
    if all(step * tensor.element_size() % _ALIGNMENT == 0 for step in steps):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
