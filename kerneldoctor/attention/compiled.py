"""The guard under torch.compile.

The graph gets one opaque operator that runs the guard at run time. So a kernel need not be traceable, and masks,
counts, checks, streams and recovery from errors work as in eager mode.
"""

from __future__ import annotations

from typing import Any

import torch

from kerneldoctor.attention import context
from kerneldoctor.attention.call import Call
from kerneldoctor.attention.candidate import KernelCandidate, refusal, runs_on
from kerneldoctor.attention.context import autocast, local, needs_gradients, transformed
from kerneldoctor.attention.guard import BY_TOKEN, Guard


def _run(token: str, query: Any, key: Any, value: Any, mask: Any, causal: bool, scale: float | None, gqa: bool) -> Any:
    token, _, site = token.partition("@")
    guard, state = BY_TOKEN[token], local.state
    call = Call(query, key, value, mask, 0.0, causal, scale, gqa)
    busy, state.busy = state.busy, True
    try:
        out = guard.attend(call, site=site)
        return (guard.native.run(call) if out is None else out).contiguous()
    finally:
        state.busy = busy


def _define(name: str, **options: Any) -> Any:
    if not hasattr(torch.library, "custom_op"):  # before torch 2.4, where no guard is ever made
        return None
    schema = "(str token, Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float? scale, bool gqa)"
    op = torch.library.custom_op(
        f"kerneldoctor::{name}", _run, mutates_args=(), schema=f"{schema} -> Tensor", **options
    )
    op.register_fake(lambda token, query, *rest: query.new_empty(query.shape))
    return getattr(torch.ops.kerneldoctor, name).default


_attention = _define("attention")
# Reading a mask waits for the GPU, which a CUDA graph cannot hold.
_unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
_masked_attention = _define("masked_attention", **({"tags": (_unsafe,)} if _unsafe else {}))


@context.constant
def _is_exporting() -> bool:
    """Run for real and not traced, because torch 2.9 traces is_exporting() as true under torch.compile too."""
    return bool(getattr(torch.compiler, "is_exporting", bool)())


@context.constant
def _with_site(token: str) -> str:
    """Run for real, and unguarded: blocks that share a graph must go on sharing it."""
    return f"{token}@{context.compiled_site()}"


def attend(guard: Guard, call: Call) -> Any:
    """Like Guard.attend, for a call that is being traced."""
    query, key, value, mask = autocast(call.query), autocast(call.key), autocast(call.value), call.mask
    call = Call(query, key, value, mask, call.dropout, call.causal, call.scale, call.gqa, call.extras, call.parallel)
    special = call.dropout or call.extras or call.parallel is not None or needs_gradients(query, key, value)
    # The operator cannot carry these, so the kernel itself is traced.
    if special or transformed() or guard.candidates[0].limits.traced or _is_exporting():
        return _trace(guard, call)
    if mask is not None and (not isinstance(mask, torch.Tensor) or mask.requires_grad):
        return None
    if not any([_is_worth_a_call(candidate, call) for candidate in (*guard.candidates, *guard.sparse[:1])]):  # noqa: C419
        return None
    token = _with_site(guard.token)
    if mask is None:
        return _attention(token, query, key, value, None, call.causal, call.scale, call.gqa)
    return _masked_attention(token, query, key, value, autocast(mask), call.causal, call.scale, call.gqa)


def _trace(guard: Guard, call: Call) -> Any:
    """Nothing can be checked or timed here, and the graph may run on any stream."""
    kernel = guard.applied
    if kernel is None or call.mask is not None or kernel.limits.overwrites_key:
        return None
    if not kernel.exact and (guard.setup.verify or guard.tuned):
        return None
    if not kernel.follows_stream and (call.query.is_cuda or kernel.assumed):
        return None
    if kernel.refusal_when_wrapped(call) is not None or not runs_on(kernel.name, kernel.assumed, call.query.device):
        return None
    return kernel.wrapped.run(call)


def _is_worth_a_call(candidate: KernelCandidate, call: Call) -> bool:
    if refusal(candidate.limits, candidate.takes, call) is not None:
        return False
    if call.mask is None:
        return True
    # Reading the mask is not worth it for one of torch's own kernels, which native attention can pick too,
    # nor for a mask that is most likely dense, unless the kernel takes those.
    if candidate.takes_masks:
        return not candidate.part_of_torch
    return not (call.mask.ndim == 4 and call.mask.shape[2] != 1)
