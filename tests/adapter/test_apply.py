"""Targets, undoing, and fallbacks."""

import gc
import pickle
import sys
import weakref

import pytest

from kerneldoctor.backend import Backend
from kerneldoctor.core.errors import KernelDoctorError, UsageError
from kerneldoctor.core.finding import error
from tests.adapter.helpers import (
    Layer,
    backend,
    backends_of,
    close,
    codes,
    diffusers,
    dispatch,
    guarded,
    models,
    pipeline,
    qkv,
    reference,
    torch,
)
from tests.support import envs

pytestmark = pytest.mark.torch
REGISTRY = dispatch._AttentionBackendRegistry


def test_importing_the_backend_class_loads_nothing_heavy():
    code = "import sys, kerneldoctor.backend; print(*sys.modules)"
    loaded = set(envs.run(sys.executable, "-S", "-c", code, cwd=envs.ROOT).stdout.split())
    assert "kerneldoctor.backend" in loaded
    assert not loaded & {"torch", "logging", "dataclasses", "kerneldoctor.adapter"}


def test_vaes_are_left_alone_unless_named():
    pipe = pipeline(transformer=models.tiny_flux()[0], vae=Layer())
    assert backend("sage").apply(pipe).layers == {"transformer": 2}
    assert pipe.vae.processor._attention_backend is None
    assert backend("sage").apply(pipe, components=["vae"]).layers == {"vae": 1}
    with pytest.raises(UsageError, match="no loaded model named 'unet'; it has transformer, vae"):
        backend("sage").apply(pipe, components=["unet"])


def test_one_component_outside_the_dispatcher_is_a_warning():
    report = backend("sage").apply(pipeline(transformer=models.tiny_flux()[0], controlnet=models.tiny_sd3()[0]))
    assert (report.ok, report.layers) == (True, {"transformer": 2, "controlnet": 0})
    assert [finding[:2] for finding in report.findings] == [("no-effect", "warning")]


def test_a_pipeline_with_nothing_loaded_has_no_effect():
    assert codes(backend("sage").apply(pipeline())) == ["no-effect"]
    with pytest.raises(KernelDoctorError, match="no loaded denoiser"):
        backend("sage", strict=True).apply(pipeline())


@pytest.mark.parametrize("target", [None, "flux", {}, diffusers.DiffusionPipeline, torch.zeros(1)])
def test_other_targets_are_a_type_error(target):
    for method in (backend("sage").apply, backend("sage").patch_sdpa):
        with pytest.raises(TypeError, match="expected a diffusers pipeline"):
            method(target)


@pytest.mark.parametrize("build", [models.tiny_flux, models.tiny_cosmos])
def test_offload_hooks_added_before_or_after_change_nothing(build):
    import accelerate

    model, inputs = build()
    expected = models.forward(model, inputs)
    accelerate.cpu_offload_with_hook(model, "cpu")
    report = backend("sage").apply(model)
    close(models.forward(model, inputs), expected)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    accelerate.cpu_offload(model, "cpu")
    close(models.forward(model, inputs), expected)
    assert report.kernel_calls == 4


def test_two_models_keep_their_own_backends_and_counts(sage_calls, flash_calls):
    (one, first), (two, second), (_, third) = guarded("sage"), guarded("flash"), guarded("sage")
    for layer in (one, two, one):
        layer(*qkv())
    assert (first.kernel_calls, second.kernel_calls, third.kernel_calls) == (2, 1, 0)
    assert (len(sage_calls), len(flash_calls)) == (2, 1)


def test_the_users_own_setter_is_not_guarded(monkeypatch, sage_calls):
    monkeypatch.setattr(REGISTRY, "_active_backend", REGISTRY._active_backend)  # some releases' setter changes it
    model, inputs = models.tiny_flux(torch.float32)
    report = backend("sage").apply(model)
    model.set_attention_backend("sage")
    with pytest.raises(AssertionError, match="float16"):
        models.forward(model, inputs)
    assert report.native_calls == {}


def test_a_block_restores_the_exact_state_after_an_exception():
    model, _ = models.tiny_flux()
    processors = list(model.attn_processors.values())
    processors[0]._attention_backend = dispatch.AttentionBackendName._NATIVE_MATH
    before = [dict(vars(processor)) for processor in processors]
    with pytest.raises(KeyboardInterrupt), backend("sage").apply(model):
        inner = backend("flash").apply(model)
        raise KeyboardInterrupt
    inner.undo()
    assert [vars(processor) for processor in processors] == before


def test_undoing_goes_back_one_step_and_only_once():
    layer, outer = guarded("sage")
    with backend("sage").apply(layer) as inner:
        layer(*qkv())
    with backend("native").apply(layer):
        layer(*qkv())
    layer(*qkv())
    assert (outer.kernel_calls, inner.kernel_calls) == (1, 1)
    backend("flash").apply(layer)
    inner.undo()
    assert layer.processor._attention_backend == "flash"


def test_a_report_does_not_keep_the_model_alive():
    model, _ = models.tiny_cosmos()
    report, alive = backend("sage").apply(model), weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    report.undo()


@pytest.mark.parametrize("build", [models.tiny_flux, models.tiny_cosmos])
def test_native_overrides_a_process_wide_backend_without_changing_it(build, monkeypatch, sage_calls):
    model, inputs = build()
    expected = models.forward(model, inputs)
    monkeypatch.setattr(REGISTRY, "_active_backend", dispatch.AttentionBackendName.SAGE)
    backend("native").apply(model)
    assert torch.equal(models.forward(model, inputs), expected)
    assert (sage_calls, REGISTRY._active_backend) == ([], "sage")


def test_a_backend_that_fell_back_clears_and_keeps_its_findings():
    layer, _ = guarded("sage")
    report = Backend("native", False, [error("no-gpu", "there is none")]).apply(layer)
    assert (report.ok, codes(report), layer.processor._attention_backend) == (False, ["no-gpu"], None)


@pytest.mark.parametrize(
    ("name", "damage", "code"),
    [
        ("xformers", lambda patch: patch.setitem(sys.modules, "xformers", None), "import-failed"),
        ("flash_hub", lambda patch: patch.delattr(dispatch, "_maybe_download_kernel_for_backend"), "package-missing"),
        ("_native_npu", lambda patch: None, "package-missing"),
        ("from_a_later_diffusers", lambda patch: None, "api-drift"),
        ("flash", lambda patch: patch.delattr(REGISTRY, "_supported_arg_names"), "api-drift"),
        ("flash", lambda patch: patch.delattr(dispatch, "_AttentionBackendRegistry"), "api-drift"),
        ("flash", lambda patch: patch.delattr(dispatch, "dispatch_attention_fn"), "api-drift"),
        (
            "flash",
            lambda patch: patch.setattr(dispatch, "dispatch_attention_fn", eval("lambda q: q", vars(dispatch))),
            "api-drift",
        ),
    ],
)
def test_a_failure_clears_every_denoiser_or_raises_and_changes_none(name, damage, code, monkeypatch):
    pipe = pipeline(transformer=models.tiny_flux()[0], transformer_2=models.tiny_flux()[0])
    backend("sage").apply(pipe)

    def held():
        return backends_of(pipe.transformer) + backends_of(pipe.transformer_2)

    damage(monkeypatch)
    with pytest.raises(KernelDoctorError) as raised:
        backend(name, strict=True).apply(pipe)
    assert (raised.value.code, held()) == (code, ["sage"] * 4)
    report = backend(name).apply(pipe)
    assert (report.name, report.ok, codes(report), held()) == ("native", False, [code], [None] * 4)
    report.undo()
    assert held() == ["sage"] * 4


def test_a_failure_on_the_second_denoiser_takes_back_the_first():
    class Frozen(type(Layer().processor)):
        def __setattr__(self, name, value):
            raise AttributeError(name)

    pipe = pipeline(transformer=Layer(), transformer_2=Layer())
    pipe.transformer_2.processor = Frozen()
    assert codes(backend("sage").apply(pipe)) == ["api-drift"]
    assert vars(pipe.transformer.processor) == {}


def test_a_loaded_hub_kernel_runs_and_a_pickle_without_it_goes_native(monkeypatch, flash_calls):
    import flash_attn

    with monkeypatch.context() as patch:
        patch.setattr(dispatch._HUB_KERNELS_REGISTRY["flash_hub"], "kernel_fn", flash_attn.flash_attn_func)
        layer, _ = guarded("flash_hub")
        close(layer(*qkv()), reference(*qkv()))
        saved = pickle.dumps(layer)
    close(pickle.loads(saved)(*qkv()), reference(*qkv()))
    assert len(flash_calls) == 1


def test_a_kernel_that_overwrites_its_key_gets_a_copy(monkeypatch):
    def sage3(q, k, v, is_causal):
        k -= k.mean(-2, keepdim=True)
        return torch._C._nn.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    monkeypatch.setattr(dispatch._HUB_KERNELS_REGISTRY["sage_blackwell_hub"], "kernel_fn", sage3)
    layer, report = guarded("sage_blackwell_hub", arch="sm_120")
    tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv()]
    for options in ({}, {}, {"scale": 0.5}):
        close(layer(*tensors, **options), reference(*qkv(), **options))
    assert (report.kernel_calls, report.native_calls) == (2, {"scale": 1})


def test_processors_that_insist_on_a_backend_keep_it():
    class FlexOnly(type(Layer().processor)):
        _attention_backend = "flex"

    model = torch.nn.ModuleList([Layer(), Layer()])
    model[1].processor = FlexOnly()
    assert backend("sage").apply(model).layers == {"ModuleList": 1}
    assert [layer.processor._attention_backend for layer in model] == ["sage", "flex"]
