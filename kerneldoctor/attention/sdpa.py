"""The patch of torch.nn.functional.scaled_dot_product_attention. It is in place only while something uses it."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any

import torch

from kerneldoctor.attention import compiled
from kerneldoctor.attention.call import Call
from kerneldoctor.attention.guard import Guard
from kerneldoctor.attention.limits import needs_gradients
from kerneldoctor.attention.state import local

ATTRIBUTE = "_kerneldoctor_sdpa"  # on a model, or on a thread's State
_users: dict[int, weakref.ref[Any]] = {}
_lock = threading.RLock()  # the garbage collector may call _forget() at any point
_original: Any = None  # None while the patch is out


def sync(holder: Any) -> None:
    """Put the patch in or take it out, after this holder's attribute changed."""
    with _lock:
        if getattr(holder, ATTRIBUTE, None) is None:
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
    if state.sdpa is not None:
        state.drop_interrupted()
    mark = state._kerneldoctor_sdpa if state.sdpa is None else state.sdpa
    guard = None if state.busy else getattr(mark, "_kerneldoctor", None)
    if guard is not None and not later and not query.is_nested and query.ndim == key.ndim == value.ndim >= 2:
        if needs_gradients(query, key, value):
            guard.refuse_gradients(query)
        else:
            state.busy = True
            try:
                out = _attend(guard, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
            finally:
                state.busy = False
            if out is not None:
                return out
    if enable_gqa:  # torch 2.4 has no such argument
        later["enable_gqa"] = True
    original = _original or torch._C._nn.scaled_dot_product_attention
    return original(
        query, key, value, attn_mask=attn_mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale, **later
    )


def _attend(
    guard: Guard,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    dropout: float,
    causal: bool,
    scale: float | None,
    gqa: bool,
) -> Any:
    """SDPA has (..., heads, tokens, head size), with any number of leading dimensions."""
    shape = query.shape
    if isinstance(mask, torch.Tensor) and mask.ndim < 4:
        mask = mask[(None,) * (4 - mask.ndim)]
    if query.ndim < 4 and (mask is None or mask.shape[0] == 1):
        query, key, value = (x[(None,) * (4 - x.ndim)] for x in (query, key, value))
    elif query.ndim > 4 and mask is None and query.shape[:-3] == key.shape[:-3] == value.shape[:-3]:
        query, key, value = (x.flatten(0, -4) for x in (query, key, value))
    if query.ndim == 4:  # the guard refuses any other
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if torch.compiler.is_compiling():
        out = compiled.attend(guard, Call(query, key, value, mask, dropout, causal, scale, gqa))
    else:
        out = guard.attend(query, key, value, mask, dropout, causal, scale, gqa)
    if out is None:
        return None
    # Callers use .view() on the result, so it needs the layout that SDPA gives: the query's.
    heads_first = query.transpose(1, 2).is_contiguous()
    out = out.transpose(1, 2).contiguous() if heads_first else out.contiguous().transpose(1, 2)
    return out if len(shape) == 4 else out.reshape(shape)
