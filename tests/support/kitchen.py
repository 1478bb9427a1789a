"""The real comfy-kitchen with a stand-in for its GPU launch, and a light wheel that is laid out like it."""

import itertools

from tests.support import envs, pins, wheels

RELEASE = pins.exact("comfy-kitchen")
FUNCTION = "def int8_attention(q, k, v, *, scale=None, attn_mask=None):\n    return q\n"


def real():
    return envs.layer(RELEASE)


def launch(calls):
    """In place of `sage_attention._int8_attention_cuda`. It refuses what that and its extension refuse."""
    import torch

    def attend(q, k, v, *, scale=None, attn_mask=None):
        assert q.ndim == 4 and q.dtype == k.dtype == v.dtype and k.shape == v.shape
        assert q.shape[1] % k.shape[1] == 0 and q.shape[3] == k.shape[3] <= 256
        assert all(x.stride(3) == 1 for x in (q, k, v)), "the last dimension must be contiguous"
        if q.shape[3] in (64, 128, 256):  # other sizes are padded into new tensors
            steps = [step * x.element_size() for x in (q, k, v) for step in (x.storage_offset(), *x.stride()[:3])]
            assert not any(step % 16 for step in steps), "pointers and strides must be aligned to 16 bytes"
        if attn_mask is not None:
            attn_mask = torch.broadcast_to(attn_mask, (*q.shape[:3], k.shape[2]))
        calls.append("masked" if attn_mask is not None else "plain")
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        return torch._C._nn.scaled_dot_product_attention(q, k, v, attn_mask, scale=scale).contiguous()

    return attend


def light(folder, version="0.2.44", function=FUNCTION, *, compiled=True):
    files = {
        "comfy_kitchen/__init__.py": "from .sage_attention import (\n    int8_attention,\n)\nsol_attn = id\n",
        "comfy_kitchen/sage_attention.py": function,
    }
    if compiled:
        module = "_C.pyd" if envs.ON_WINDOWS else "_C.abi3.so"
        files[f"comfy_kitchen/backends/cuda/{module}"] = wheels.extension(("sm_75", "sm_80", "sm_120f"), (), ())
        files[f"comfy_kitchen/backends/hip/{module}"] = wheels.extension((), (), ("libamdhip64.so.7",))
    return wheels.wheel(folder, "comfy-kitchen", version, files)


def grouped_reference(calls):
    """In place of the registry's `get_implementation`: sol_attn's CPU reference, behind a simple grouping of keys."""
    import torch
    from comfy_kitchen.backends.eager.sol_attn import sol_attn

    def halved(keys, rows):
        """Split along the keys' main direction, until each part is one block."""
        if len(rows) <= 64:
            return rows
        centred = keys[rows] - keys[rows].mean(0)
        rows = rows[(centred @ torch.linalg.eigh(centred.T @ centred)[1][:, -1]).argsort()]
        middle = (len(rows) + 127) // 128 * 64
        return torch.cat([halved(keys, rows[:middle]), halved(keys, rows[middle:])])

    def attend(q, k, v, key_order_from, **options):
        assert not torch.is_autocast_enabled("cpu"), "eigh has no bfloat16"
        assert q.shape == k.shape == v.shape and key_order_from % 64 == 0 and key_order_from < q.shape[1]
        calls.append({"tokens": q.shape[1], "key_order_from": key_order_from, **options})
        out, rows = torch.empty(q.shape, dtype=q.dtype), torch.arange(q.shape[1])
        for sample, head in itertools.product(range(q.shape[0]), range(q.shape[2])):
            order = torch.cat([rows[:key_order_from], halved(k[sample, :, head].float(), rows[key_order_from:])])
            tensors = (x[sample, order, head][None, :, None] for x in (q, k, v))
            out[sample, order, head] = sol_attn(*tensors, **options)[0, :, 0]
        return out

    return lambda name, kwargs: attend
