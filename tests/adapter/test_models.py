"""Real diffusers models. test_versions.py runs this file and test_guard.py on older releases too."""

import copy
import os
import pickle

import pytest

from tests.adapter.helpers import backend, backends_of, close, codes, diffusers, dispatch, models, pipeline, torch

pytestmark = pytest.mark.torch
VERSION = tuple(int(part) for part in diffusers.__version__.split(".")[:2])
assert os.environ.get("KD_TEST_DIFFUSERS", diffusers.__version__) == diffusers.__version__


def reach(chosen, model):
    """Apply it, as a user would: through the SDPA patch where the report says so."""
    report = chosen.apply(model)
    return chosen.patch_sdpa(model) if "no-effect" in codes(report) else report


@pytest.mark.parametrize("name", ["sage", "sage_varlen", "flash", "flash_varlen"])
@pytest.mark.parametrize("build", ["flux", "wan", "qwen", "hunyuan_video", "cosmos"])
def test_padded_prompts_match_native_on_the_kernel(build, name, sage_calls, flash_calls):
    model, inputs = getattr(models, f"tiny_{build}")()
    expected = models.forward(model, inputs)
    with reach(backend(name), model) as report:
        close(models.forward(model, inputs), expected)
    assert report.ok
    assert len(sage_calls if "sage" in name else flash_calls) >= report.kernel_calls >= 2
    # HunyuanVideo's token refiner masks by query. It is outside the dispatcher, so only the patch meets it.
    assert report.native_calls == ({"mask": 1} if (build, VERSION) == ("hunyuan_video", (0, 35)) else {})


@pytest.mark.parametrize(
    ("build", "mask"), [("qwen", "encoder_hidden_states_mask"), ("hunyuan_video", "encoder_attention_mask")]
)
def test_the_tolerance_would_notice_a_dropped_mask(build, mask):
    if build == "qwen" and VERSION < (0, 37):
        pytest.skip("this QwenImage ignores its mask")
    model, inputs = getattr(models, f"tiny_{build}")()
    unmasked = models.forward(model, inputs | {mask: torch.ones_like(inputs[mask])})
    assert (unmasked - models.forward(model, inputs)).abs().max() > 0.04


def test_both_of_wans_transformers_and_nothing_else(sage_calls):
    (first, inputs), (second, _), (encoder, _) = (models.tiny_wan() for _ in range(3))
    pipe = pipeline(transformer=first, transformer_2=second, text_encoder=encoder)
    expected = models.forward(first, inputs)
    report = backend("sage").apply(pipe)
    assert report.layers == {"transformer": 2, "transformer_2": 2}
    for model in (first, second, encoder):
        close(models.forward(model, inputs), expected)
    assert report.kernel_calls == len(sage_calls) == 4


@pytest.mark.parametrize(
    ("options", "mask", "reason", "code"),
    [
        ({}, lambda: torch.randn(2, 1, 1, 23).bfloat16(), "mask", "mask-unsupported"),
        ({}, lambda: torch.ones(2, 1, 23, 23, dtype=torch.bool).tril(), "mask", "mask-unsupported"),
        ({"dtype": torch.float32}, lambda: None, "dtype", "dtype-unsupported"),
        ({"head_dim": 512}, lambda: None, "head-dim", "head-dim-unsupported"),
    ],
    ids=["float mask", "per-query mask", "fp32", "head 512"],
)
def test_what_no_kernel_takes_matches_native_through_the_fallback(options, mask, reason, code, sage_calls, flash_calls):
    model, inputs = models.tiny_flux(**options)
    inputs["joint_attention_kwargs"] = {"attention_mask": mask()}
    expected = models.forward(model, inputs)
    for name in ("sage", "flash_varlen"):
        report = backend(name).apply(model)
        assert torch.equal(models.forward(model, inputs), expected)
        assert (report.kernel_calls, report.native_calls, codes(report)) == (0, {reason: 2}, [code])
    assert sage_calls == flash_calls == []


@pytest.mark.parametrize("build", [models.tiny_unet, models.tiny_sd3])
def test_models_outside_the_dispatcher_say_so_and_run_under_the_patch(build, sage_calls):
    (model, inputs), (other, _) = build(), build()
    expected = models.forward(model, inputs)
    report = backend("sage").apply(model)
    assert (report.ok, codes(report), report.layers) == (False, ["no-effect"], {type(model).__name__: 0})
    assert "patch_sdpa" in report.findings[0].fix
    with backend("sage").patch_sdpa(model) as report:
        assert torch.equal(models.forward(other, inputs), expected)
        assert sage_calls == []
        close(models.forward(model, inputs), expected)
    assert report.layers == {type(model).__name__: 2}
    assert report.kernel_calls == len(sage_calls) == 2
    with backend("sage").patch_sdpa() as report:
        close(models.forward(other, inputs), expected)
    assert torch.equal(models.forward(model, inputs), expected)
    assert (report.kernel_calls, len(sage_calls)) == (2, 4)


@pytest.mark.parametrize("build", [models.tiny_flux, models.tiny_cosmos, models.tiny_sd3])
def test_nothing_leaks_and_native_is_bit_identical(build, sage_calls):
    (model, inputs), (other, _) = build(), build()
    expected = models.forward(model, inputs)
    assert reach(backend("sage"), model).ok
    assert torch.equal(models.forward(other, inputs), expected)
    assert sage_calls == []
    assert dispatch._AttentionBackendRegistry._active_backend == "native"
    models.forward(model, inputs)
    assert sage_calls

    sage_calls.clear()
    report = backend("native").apply(model)
    assert (report.ok, report.findings) == (True, ())
    assert torch.equal(models.forward(model, inputs), expected)
    assert sage_calls == []
    assert vars(model).keys() == vars(other).keys()
    assert not model._forward_pre_hooks and not model._forward_hooks


def test_processors_hold_the_dispatchers_name():
    model, _ = models.tiny_flux()
    backend("sage").apply(model)
    member = dispatch.AttentionBackendName.SAGE
    for held in backends_of(model):
        assert type(held) is dispatch.AttentionBackendName
        assert held == member and held in {member} and (held.value, repr(held)) == ("sage", repr(member))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("build", [models.tiny_qwen, models.tiny_cosmos, models.tiny_sd3])
def test_a_copy_stays_guarded_and_counts_apart(build, duplicate, sage_calls):
    model, inputs = build()
    expected = models.forward(model, inputs)
    with reach(backend("sage"), model) as report:
        twin = duplicate(model)
    close(models.forward(twin, inputs), expected)
    assert sage_calls and report.kernel_calls == 0
    backend("native").apply(twin)


def test_it_holds_with_diffusers_checks_on(monkeypatch, sage_calls):
    cases = [models.tiny_qwen(), models.tiny_flux(), models.tiny_flux(torch.float32)]
    expected = [models.forward(*case) for case in cases]
    monkeypatch.setattr(dispatch._AttentionBackendRegistry, "_checks_enabled", True)  # DIFFUSERS_ATTN_CHECKS
    reports = [backend("sage").apply(model) for model, _ in cases]
    for case, wanted in zip(cases, expected, strict=True):
        close(models.forward(*case), wanted)
    assert [(report.kernel_calls, report.native_calls) for report in reports] == [(3, {}), (2, {}), (0, {"dtype": 2})]
