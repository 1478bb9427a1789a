"""The patch of torch.nn.functional.scaled_dot_product_attention. It is in place only while something uses it."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from kerneldoctor.attention import compiled
from kerneldoctor.attention.call import Call
from kerneldoctor.attention.context import local, training
from kerneldoctor.attention.guard import Guard, outline

ATTRIBUTE = "_kerneldoctor_sdpa"  # on a model, or on a thread's State
_users: dict[int, weakref.ref[Any]] = {}
_lock = threading.RLock()  # the garbage collector may call _forget() at any point
_original: Any = None  # None while the patch is out


def sync(holder: Any) -> None:
    """Put the patch in or take it out, after this holder's attribute changed."""
    with _lock:
        if vars(holder).get(ATTRIBUTE) is None:
            _users.pop(id(holder), None)
        elif id(holder) not in _users:
            _users[id(holder)] = weakref.ref(holder, functools.partial(_forget, id(holder)))
        _update()


def _forget(key: int, reference: object) -> None:
    _users.pop(key, None)
    _update()


def _update() -> None:
    global _original
    functional = torch.nn.functional
    with _lock:
        if _users and _original is None:
            _original, functional.scaled_dot_product_attention = functional.scaled_dot_product_attention, _patched
        elif not _users and functional.scaled_dot_product_attention is _patched:
            # If another library has patched on top, it still calls this one, which then passes everything on.
            functional.scaled_dot_product_attention, _original = _original, None


def _patched(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    **later: Any,
) -> Any:
    state = local.state
    mark = state._kerneldoctor_sdpa if state.sdpa is None else state.sdpa
    if mark is not None and not (state.busy or later or query.is_nested is not False):  # torch.fx has a Proxy there
        guard = mark._kerneldoctor
        # Half the cost of is_compiling(). Where dynamo is not the tracer, the tensors are fake ones.
        traced = is_dynamo_compiling() or type(query) is not Tensor
        outlined = None if traced else outline(query, key, attn_mask, is_causal, True)
        selection = outlined and guard and guard.memory.native_won.get(outlined)
        if selection:  # inline, since a UNet makes 140 such calls in a step, and its GPU waits for Python
            selection.calls["native"] += 1
        else:
            out = _serve(Call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa))
            if out is not None:
                return out
    original = _original or torch._C._nn.scaled_dot_product_attention
    if attn_mask is None and scale is None and not (dropout_p or is_causal or enable_gqa or later):
        return original(query, key, value)  # the usual call; torch is slow with keywords
    # Such a mask looks for torch's function under the name that this one has taken.
    if type(attn_mask) is not Tensor and _is_bias(attn_mask):
        given = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        return attn_mask.__torch_function__(
            torch.nn.functional.scaled_dot_product_attention, (), given[: 7 + enable_gqa]
        )
    if enable_gqa:  # torch 2.4 has no such argument
        later["enable_gqa"] = True
    return original(
        query, key, value, attn_mask=attn_mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale, **later
    )


# TorchScript cannot compile the patch, and takes torch's operator for it.
torch.jit._builtins._register_builtin(_patched, "aten::scaled_dot_product_attention")


def _is_bias(mask: Any) -> bool:
    """torch.nn.attention.bias has masks whose values mean nothing."""
    return mask is not None and type(mask).__name__ == "CausalBias"


def unpatched(call: Call) -> Any:
    """Torch's own function, on tensors as it has them."""
    state = local.state
    busy, state.busy = state.busy, True
    try:
        grouped = {"enable_gqa": True} if call.gqa else {}
        return torch.nn.functional.scaled_dot_product_attention(*call[:6], scale=call.scale, **grouped)
    finally:
        state.busy = busy


def _serve(call: Call) -> Any:
    """None if native attention must. Here the call's tensors are as SDPA has them."""
    state = local.state
    state.drop_interrupted()
    guard = getattr(state._kerneldoctor_sdpa if state.sdpa is None else state.sdpa, "_kerneldoctor", None)
    if guard is None or _is_bias(call.mask):
        return None
    if training(call.query, call.key, call.value):
        return guard.refuse_gradients(call.query)
    return attend(guard, call)


def attend(guard: Guard, call: Call) -> Any:
    """Like Guard.attend, for tensors as SDPA has them."""
    if call.query.is_nested or not call.query.ndim == call.key.ndim == call.value.ndim >= 2:
        return None
    outlined = None if is_compiling() else outline(call.query, call.key, call.mask, call.causal, True)
    if outlined and guard.native_has_won(outlined):
        return None
    state = local.state
    busy, state.busy = state.busy, True
    try:
        return _attend(guard, call, outlined)
    finally:
        state.busy = busy


def _attend(guard: Guard, call: Call, outlined: object) -> Any:
    """SDPA has (..., heads, tokens, head size), with any number of leading dimensions."""
    query, key, value, mask = call[:4]
    shape = query.shape
    if isinstance(mask, torch.Tensor) and mask.ndim < 4:
        mask = mask[(None,) * (4 - mask.ndim)]
    if query.ndim < 4 and (mask is None or mask.shape[0] == 1):
        query, key, value = (x[(None,) * (4 - x.ndim)] for x in (query, key, value))
    elif query.ndim > 4 and mask is None and query.shape[:-3] == key.shape[:-3] == value.shape[:-3]:
        query, key, value = (x.flatten(0, -4) for x in (query, key, value))
    if query.ndim == 4:  # the guard refuses any other
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    call = Call(query, key, value, mask, call.dropout, call.causal, call.scale, call.gqa)
    out = compiled.attend(guard, call) if is_compiling() else guard.attend(call, outlined)
    if out is None:
        return None
    # Callers use .view() on the result, so it needs the layout that SDPA gives: the query's.
    heads_first = query.transpose(1, 2).is_contiguous()
    out = out.transpose(1, 2).contiguous() if heads_first else out.contiguous().transpose(1, 2)
    return out if len(shape) == 4 else out.reshape(shape)
