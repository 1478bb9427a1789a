import torch

CALLS = []


def _count(name):
    if not torch.compiler.is_compiling():
        CALLS.append(name)


def _attend(q, k, v, dropout_p, scale, causal, window, with_lse=False):
    """The output and, on request, the log-sum-exp. Causal masks and windows align to the bottom right."""
    if q.dtype not in (torch.float16, torch.bfloat16) or not q.dtype == k.dtype == v.dtype:
        raise RuntimeError("the inputs must all be fp16 or all be bf16")
    if q.shape[-1] > 256 or not q.shape[-1] == k.shape[-1] == v.shape[-1]:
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
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
):
    assert not softcap and alibi_slopes is None, "the stand-in has no soft cap and no ALiBi"
    out, lse = _attend(q, k, v, dropout_p, softmax_scale, causal, window_size, return_attn_probs)
    _count("flash_attn_func")
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
):
    assert not softcap and alibi_slopes is None, "the stand-in has no soft cap and no ALiBi"
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    out, lse = _attend_packed(q, k, v, *lengths, dropout_p, softmax_scale, causal, window_size, return_attn_probs)
    _count("flash_attn_varlen_func")
    return (out, lse, None) if return_attn_probs else out


def _wrapped_flash_attn_forward(q, k, v, dropout_p, softmax_scale, causal, left=-1, right=-1, *unused):
    out, lse = _attend(q, k, v, dropout_p, softmax_scale, causal, (left, right), True)
    _count("_wrapped_flash_attn_forward")
    return out, lse, None, torch.zeros(2, dtype=torch.int64)


def _wrapped_flash_attn_backward(
    dout, q, k, v, out, lse, dq, dk, dv, dropout_p, softmax_scale, causal, left=-1, right=-1, *unused
):
    assert not dropout_p, "the stand-in cannot replay dropout"
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        grads = torch.autograd.grad(_attend(*inputs, 0.0, softmax_scale, causal, (left, right))[0], inputs, dout)
    for target, grad in zip((dq, dk, dv), grads, strict=True):
        target.copy_(grad)
    _count("_wrapped_flash_attn_backward")
    return (dout.float() * out.float()).sum(-1).transpose(1, 2)
