"""The real comfy-kitchen with a stand-in for its GPU launch, and a light wheel that is laid out like it."""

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
