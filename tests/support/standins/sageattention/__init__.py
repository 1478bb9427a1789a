"""A stand-in for SageAttention 2 that runs on any device. Like the real one, it ignores masks and has no gradients."""

import torch

__version__ = "2.2.0"
CALLS = []


def _attend(name, q, k, v, layout, causal, scale, return_lse=False, mask=None):
    assert q.dtype in (torch.float16, torch.bfloat16), "the inputs must be float16 or bfloat16"
    assert q.dtype == k.dtype == v.dtype, "the inputs must have one dtype"
    assert q.device == k.device == v.device, "the inputs must be on one device"
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1, "the last dimension must be contiguous"
    assert layout in ("HND", "NHD"), "unknown layout"
    if q.shape[-1] > 128 or not q.shape[-1] == k.shape[-1] == v.shape[-1]:
        raise ValueError(f"Unsupported head_dim: {q.shape[-1]}")
    if layout == "NHD":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    assert q.shape[0] == k.shape[0] and q.shape[1] % k.shape[1] == 0, "batches or heads do not match"
    assert k.shape[2] > 0, "there are no keys"
    assert not causal or q.shape[2] == k.shape[2], "causal attention needs equal lengths"
    if name and not torch.compiler.is_compiling():
        CALLS.append(name)
    q, k, v = q.detach(), k.detach(), v.detach()
    if (groups := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    # The builtin, because torch.nn.functional's name may be patched to lead back here.
    out = torch._C._nn.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)
    if layout == "NHD":
        out = out.transpose(1, 2)
    if not return_lse:
        return out
    scores = q.float() @ k.float().mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return out, scores.logsumexp(-1)


def _dense(name):
    def kernel(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **ignored):
        return _attend(name, q, k, v, tensor_layout, is_causal, sm_scale, return_lse)

    kernel.__name__ = kernel.__qualname__ = name
    return kernel


sageattn = _dense("sageattn")
sageattn_qk_int8_pv_fp16_cuda = _dense("sageattn_qk_int8_pv_fp16_cuda")
sageattn_qk_int8_pv_fp8_cuda = _dense("sageattn_qk_int8_pv_fp8_cuda")
sageattn_qk_int8_pv_fp8_cuda_sm90 = _dense("sageattn_qk_int8_pv_fp8_cuda_sm90")


def sageattn_qk_int8_pv_fp16_triton(
    q, k, v, tensor_layout="HND", is_causal=False, attn_mask=None, sm_scale=None, return_lse=False, **ignored
):
    assert attn_mask is None or not is_causal, "a mask cannot be combined with causal attention"
    name = "sageattn_qk_int8_pv_fp16_triton"
    return _attend(name, q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask)


def sageattn_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal=False, sm_scale=None, **ignored
):
    queries, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    assert max(queries) <= max_seqlen_q and max(keys) <= max_seqlen_k, "a sequence is longer than declared"
    parts = zip(q[None].split(queries, 1), k[None].split(keys, 1), v[None].split(keys, 1), strict=True)
    out = torch.cat([_attend(None, *part, "NHD", is_causal, sm_scale)[0] for part in parts])
    if not torch.compiler.is_compiling():
        CALLS.append("sageattn_varlen")
    return out
