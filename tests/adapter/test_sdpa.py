import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.adapter.helpers import backend, close, diffusers, guarded, key_mask, models, qkv, torch

pytestmark = pytest.mark.torch
F = torch.nn.functional


def tensors(query=(2, 2, 5, 64), key=(2, 2, 9, 64), value=None):
    torch.manual_seed(0)
    return [torch.randn(shape).bfloat16() for shape in (query, key, value or key)]


class Plain(torch.nn.Module):
    """Code that is not diffusers."""

    def forward(self, *arguments, interrupt=False):
        if interrupt:
            raise interrupt
        return F.scaled_dot_product_attention(*arguments)


@pytest.mark.parametrize(
    ("shapes", "options", "reason"),
    [
        ([], {"scale": 0.3}, None),
        ([], {"attn_mask": key_mask("110011111", "011110001")}, None),
        ([(2, 2, 2, 64)], {"attn_mask": key_mask("110011111", "011110001")[:, 0, 0]}, "mask"),  # rows are queries
        ([(2, 2, 9, 64)], {"is_causal": True}, None),
        ([], {"is_causal": True}, "causal"),
        ([], {"dropout_p": 1.0}, "dropout"),
        ([(2, 4, 5, 64)], {"enable_gqa": True}, None),
        ([(5, 64), (9, 64)], {}, None),
        ([(3, 5, 64), (3, 9, 64)], {"attn_mask": key_mask("110011111")[0]}, None),
        ([(3, 2, 2, 5, 64), (3, 2, 2, 9, 64)], {}, None),
        ([(3, 2, 2, 5, 64), (1, 2, 2, 9, 64)], {}, "shape"),
        ([(2, 2, 5, 64), (1, 2, 9, 64)], {}, "shape"),
        ([(2, 2, 5, 64), (2, 2, 9, 64), (2, 2, 9, 32)], {}, "head-dim"),
    ],
)
def test_sdpas_whole_signature(shapes, options, reason):
    query, key, value = tensors(*shapes)
    expected = F.scaled_dot_product_attention(query, key, value, **options)
    with backend("sage").patch_sdpa() as report:
        out = F.scaled_dot_product_attention(query=query, key=key, value=value, **options)
    close(out, expected)
    assert out.is_contiguous() == expected.is_contiguous()
    assert (report.kernel_calls, report.native_calls) == ((0, {reason: 1}) if reason else (1, {}))


def test_kernels_and_fallbacks_that_call_sdpa_do_not_come_back():
    layer, own = guarded("flash")
    with backend("_native_flash").patch_sdpa() as report:
        Plain()(*tensors())
        layer(*qkv(dtype=torch.float32))
    assert (report.kernel_calls, report.native_calls, own.native_calls) == (1, {}, {"dtype": 1})


def test_a_block_holds_for_its_thread_and_a_model_in_every_thread():
    model = Plain()
    with backend("sage").patch_sdpa() as block, ThreadPoolExecutor(1) as pool:
        pool.submit(model, *tensors()).result()
        with backend("flash").patch_sdpa(model) as scoped:
            pool.submit(model, *tensors()).result()
            model(*tensors())
        with backend("native").patch_sdpa():
            model(*tensors())
        model(*tensors())
    assert (block.kernel_calls, scoped.kernel_calls) == (1, 2)


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, ValueError])
def test_an_interrupted_model_leaves_no_scope_behind(interrupt, sage_calls):
    with backend("sage").patch_sdpa(model := Plain()):
        with pytest.raises(interrupt):
            model(interrupt=interrupt)
        Plain()(*tensors())
        assert sage_calls == []
        model(*tensors())
    assert len(sage_calls) == 1


class Around(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Plain()

    def forward(self, *arguments, interrupt=False):
        with contextlib.suppress(KeyboardInterrupt) if interrupt else contextlib.nullcontext():
            self.inner(*arguments, interrupt=interrupt)
        return F.scaled_dot_product_attention(*arguments)


@pytest.mark.parametrize("how", ["eager", "compiled", "interrupted"])
def test_a_patched_model_inside_another_hands_the_scope_back(how):
    torch.compiler.reset()
    model = Around()
    with backend("sage").patch_sdpa(model) as outer, backend("flash").patch_sdpa(model.inner) as inner:
        runner = torch.compile(model, backend="eager") if how == "compiled" else model
        for _ in range(2):
            runner(*tensors(), interrupt=how == "interrupted" and KeyboardInterrupt)
        Plain()(*tensors())
    assert (outer.kernel_calls, inner.kernel_calls) == (2, 0 if how == "interrupted" else 2)


def test_a_vae_is_served_through_encode_and_decode():
    vae = diffusers.AutoencoderKL(block_out_channels=[64]).bfloat16()
    with backend("sage").patch_sdpa(vae) as report, torch.no_grad():
        vae.decode(vae.encode(torch.zeros(1, 3, 8, 8).bfloat16()).latent_dist.mode())
    assert report.kernel_calls == 2 and not vae.decoder._forward_pre_hooks


def test_a_model_with_no_sdpa_call_in_sight_gets_a_warning():
    with backend("sage").patch_sdpa(torch.nn.Linear(1, 1)) as report:
        assert [finding[:2] for finding in report.findings] == [("no-effect", "warning")]


def test_training_with_checkpoints_stays_native():
    model, inputs = models.tiny_sd3()
    model.train().enable_gradient_checkpointing()
    with backend("flash").patch_sdpa(model) as report:
        model(**inputs)[0].sum().backward()
    assert (report.kernel_calls, report.native_calls) == (0, {"gradients": 2})


def test_another_librarys_patch_on_top_is_kept(sage_calls):
    report = backend("sage").patch_sdpa()
    ours = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = theirs = lambda *arguments: ours(*arguments)
    report.undo()
    close(Plain()(*tensors()), torch._C._nn.scaled_dot_product_attention(*tensors()))
    assert F.scaled_dot_product_attention is theirs and sage_calls == []
    F.scaled_dot_product_attention = ours
    backend("sage").patch_sdpa().undo()
