"""The real comfy-kitchen, whose GPU launch alone is stood in for."""

import copy
import importlib
import pickle

import pytest

from tests.adapter.helpers import Layer, backend, close, diffusers, guarded, key_mask, models, qkv, reference, torch
from tests.support import kitchen

pytestmark = pytest.mark.torch
BUILDS = [models.tiny_flux, models.tiny_wan, models.tiny_qwen, models.tiny_unet]


@pytest.fixture(autouse=True)
def launches(monkeypatch, on_the_cpu):
    monkeypatch.syspath_prepend(kitchen.real())
    calls = []
    module = importlib.import_module("comfy_kitchen.sage_attention")
    monkeypatch.setattr(module, "_int8_attention_cuda", kitchen.launch(calls))
    return calls


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
@pytest.mark.parametrize("build", BUILDS)
def test_models_match_native_and_call_the_kernel(build, compiler, launches):
    torch.compiler.reset()
    model, inputs = build()
    expected = models.forward(model, inputs)
    with backend("kitchen").apply(model) as report:
        runner = torch.compile(model, backend=compiler, fullgraph=build is not models.tiny_qwen) if compiler else model
        close(models.forward(runner, inputs), expected, tolerance=0.04)
    assert (report.ok, report.native_calls, report.kernel_calls) == (True, {}, len(launches))
    assert len(launches) >= 2 and ("masked" in launches) == (build is models.tiny_qwen)
    assert torch.equal(models.forward(model, inputs), expected)
    assert report.kernel_calls == len(launches)


def test_inductor_compiles_a_masked_layer_whole(launches):
    torch.compiler.reset()
    layer, report = guarded("kitchen")
    compiled, dense = torch.compile(layer, fullgraph=True), torch.ones(1, 1, 5, 9).tril(2).bool()
    for mask in (key_mask("110011111", "011110001"), dense):
        close(compiled(*qkv(), mask), reference(*qkv(), mask))
    assert (report.kernel_calls, launches) == (2, ["masked"] * 2)


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ({"size": 256}, {"scale": 0.05}, None),
        ({"size": 36}, {}, None),
        ({"heads": 4, "key_heads": 2}, {"enable_gqa": True}, None),
        ({}, {"attn_mask": torch.linspace(-2, 2, 45).view(1, 1, 5, 9).bfloat16()}, None),
        ({}, {"attn_mask": key_mask("111111111", "000000000")}, "mask"),
        ({"dtype": torch.float32}, {}, "dtype"),
        ({"size": 264}, {}, "head-dim"),
        ({"queries": 9}, {"is_causal": True}, "causal"),
        ({}, {"dropout_p": 1.0}, "dropout"),
    ],
)
def test_what_it_takes_and_what_stays_native(shape, options, reason, launches):
    layer, report = guarded("kitchen")
    out = layer(*qkv(**shape), **options)
    close(out, reference(*qkv(**shape), **options))
    assert (len(launches), report.native_calls) == ((0, {reason: 1}) if reason else (1, {}))
    assert reason or out.is_contiguous()


def test_options_for_another_kernel_are_not_dropped_in_silence():
    layer, report = guarded("kitchen")
    close(layer(*qkv(), attention_kwargs={"scale": 0.5}), reference(*qkv(), scale=0.5))
    assert report.native_calls == {"arguments": 1}


def test_a_slice_that_starts_between_two_vectors_is_copied():
    layer, report = guarded("kitchen")
    tensors = [torch.nn.functional.pad(x, (3, 0))[..., 3:] for x in qkv()]
    close(layer(*tensors), reference(*qkv()))
    assert (report.kernel_calls, report.native_calls) == (1, {})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("build", [models.tiny_flux, models.tiny_unet])
def test_copies_and_pickles_keep_it(build, duplicate, launches):
    model, inputs = build()
    expected = models.forward(model, inputs)
    with backend("kitchen").apply(model):
        twin = duplicate(model)
    close(models.forward(twin, inputs), expected, tolerance=0.04)
    backend("native").apply(twin)
    served = len(launches)
    assert torch.equal(models.forward(twin, inputs), expected)
    assert len(launches) == served >= 2


def test_export_holds_its_own_operator_only_unverified():
    for verify in (True, False):
        backend("kitchen").apply(layer := Layer(), verify=verify)
        assert ("comfy_kitchen.int8_attention" in torch.export.export(layer, tuple(qkv())).graph_module.code) != verify


def test_a_step_schedule():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(4, block_out_channels=[32], layers_per_block=1, **blocks)
    pipe = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
    with backend("native").schedule(pipe, middle=backend("kitchen")) as report, torch.autocast("cpu", torch.bfloat16):
        pipe(num_inference_steps=5, output_type="np")
    assert report.calls_by_backend == {"kitchen": 3}


def test_best_reaches_models_outside_the_dispatcher_whichever_kernel_it_is(sage_calls):
    model, inputs = models.tiny_unet()
    assert not backend("sage").apply(model, tune=False).ok
    with backend("sage", best=True).apply(model, tune=False) as report:
        models.forward(model, inputs)
    assert report.kernel_calls == len(sage_calls) > 0
    sdpa = torch.nn.functional.scaled_dot_product_attention
    with backend("sage", best=True).apply(Layer()):
        assert torch.nn.functional.scaled_dot_product_attention is sdpa  # only where a layer needs the patch
