"""Import this first: it skips the module where torch is missing."""

import pytest

from kerneldoctor.backend import Backend
from kerneldoctor.core.environment import Gpu

torch = pytest.importorskip("torch")
diffusers = pytest.importorskip("diffusers")

from diffusers.models import attention_dispatch as dispatch  # noqa: E402
from diffusers.models.attention_dispatch import dispatch_attention_fn  # noqa: E402

from tests.support import models  # noqa: E402

__all__ = ["diffusers", "dispatch", "models", "torch"]


def backend(name, arch="sm_89", **options):
    return Backend(name, gpu=Gpu(arch, arch, assumed=True), **options)


def codes(report):
    return [finding.code for finding in report.findings]


def backends_of(model):
    return [processor._attention_backend for processor in model.attn_processors.values()]


def close(actual, expected, tolerance=0.02):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def qkv(batch=2, queries=5, keys=9, heads=2, key_heads=None, size=64, dtype=torch.bfloat16, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shapes = [(batch, queries, heads, size), *[(batch, keys, key_heads or heads, size)] * 2]
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def key_mask(*rows, device="cpu"):
    return torch.tensor([[digit == "1" for digit in row] for row in rows], device=device)[:, None, None]


def reference(query, key, value, attn_mask=None, **options):
    tensors = (x.transpose(1, 2) for x in (query, key, value))
    return torch._C._nn.scaled_dot_product_attention(*tensors, attn_mask, **options).transpose(1, 2)


class Processor:
    _attention_backend = None

    def __call__(self, *tensors, **options):
        return dispatch_attention_fn(*tensors, **options, backend=self._attention_backend)


class Layer(torch.nn.Module):
    """One call of diffusers' dispatcher, made as its models make it."""

    def __init__(self):
        super().__init__()
        self.processor = Processor()

    def forward(self, *tensors, **options):
        return self.processor(*tensors, **options)


def guarded(name, **options):
    layer = Layer()
    report = backend(name, **options).apply(layer)
    assert report.ok, report.findings
    return layer, report


def pipeline(**components):
    """A real DiffusionPipeline with these components. diffusers' own ones need transformers."""

    class Pipeline(diffusers.DiffusionPipeline):
        def __init__(self, transformer, transformer_2, controlnet, vae, text_encoder):
            super().__init__()
            self.register_modules(
                transformer=transformer,
                transformer_2=transformer_2,
                controlnet=controlnet,
                vae=vae,
                text_encoder=text_encoder,
            )

    return Pipeline(**dict.fromkeys(["transformer", "transformer_2", "controlnet", "vae", "text_encoder"]) | components)
