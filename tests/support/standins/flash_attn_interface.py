"""A stand-in for FlashAttention 3 that runs on any device: no masks, no dropout, and a tuple only on request."""

import torch

CALLS = []


def _count(name):
    if not torch.compiler.is_compiling():
        CALLS.append(name)


def _attend(q, k, v, dropout_p, scale, causal, window, with_lse=False):
    """The output and, on request, the log-sum-exp. Causal masks and windows align to the bottom right."""
    if q.dtype not in (torch.float16, torch.bfloat16) or not q.dtype == k.dtype == v.dtype:
        raise RuntimeError("the inputs must all be fp16 or all be bf16")
    if q.shape[-1] > 256 or not q.shape[-1] == k.shape[-1] == v.shape[-1] or q.shape[-1] % 8:
        raise RuntimeError(f"unsupported head size {q.shape[-1]}")
    if q.shape[0] != k.shape[0] or q.shape[2] % k.shape[2]:
        raise RuntimeError("batches or heads do not match")
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if (groups := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    left, right = window[0], 0 if causal else window[1]
    mask = lse = None
    if left >= 0 or right >= 0:
        shift = k.shape[2] - q.shape[2]
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
        mask = mask.tril(shift + right) if right >= 0 else mask
        mask = mask.triu(shift - left) if left >= 0 else mask
    if with_lse:
        scores = q.float() @ k.float().mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        lse = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).logsumexp(-1)
    # The builtin, because the name in torch.nn.functional may be patched to lead back here.
    return torch._C._nn.scaled_dot_product_attention(q, k, v, mask, dropout_p, scale=scale).transpose(1, 2), lse


def _attend_packed(q, k, v, cu_q, cu_k, max_q, max_k, *options):
    if not cu_q.dtype == cu_k.dtype == torch.int32:
        raise RuntimeError("the offsets must be int32")
    queries, keys = cu_q.diff().tolist(), cu_k.diff().tolist()
    if max(queries) > max_q or max(keys) > max_k:
        raise RuntimeError("a sequence is longer than declared")
    parts = zip(q[None].split(queries, 1), k[None].split(keys, 1), v[None].split(keys, 1), strict=True)
    outs, lses = zip(*(_attend(*part, *options) for part in parts), strict=True)
    return torch.cat(outs, 1)[0], None if lses[0] is None else torch.cat(lses, 2)[0]


def flash_attn_func(
    q,
    k,
    v,
    softmax_scale=None,
    causal=False,
    qv=None,
    q_descale=None,
    k_descale=None,
    v_descale=None,
    window_size=(-1, -1),
    attention_chunk=0,
    softcap=0.0,
    num_splits=1,
    pack_gqa=None,
    deterministic=False,
    sm_margin=0,
    return_attn_probs=False,
):
    assert not softcap and not attention_chunk and qv is None, "the stand-in lacks these options"
    out, lse = _attend(q, k, v, 0.0, softmax_scale, causal, window_size, return_attn_probs)
    _count("flash_attn_func")
    return (out.contiguous(), lse) if return_attn_probs else out.contiguous()


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    seqused_q=None,
    seqused_k=None,
    softmax_scale=None,
    causal=False,
    qv=None,
    q_descale=None,
    k_descale=None,
    v_descale=None,
    window_size=(-1, -1),
    attention_chunk=0,
    softcap=0.0,
    num_splits=1,
    pack_gqa=None,
    deterministic=False,
    sm_margin=0,
    return_attn_probs=False,
):
    assert not softcap and not attention_chunk and qv is seqused_q is seqused_k is None, "the stand-in lacks these"
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    out, lse = _attend_packed(q, k, v, *lengths, 0.0, softmax_scale, causal, window_size, return_attn_probs)
    _count("flash_attn_varlen_func")
    return (out, lse) if return_attn_probs else out
