"""The adapter with real CUDA kernels: torch's own, comfy-kitchen, and Sage and FlashAttention where installed."""

import importlib.metadata
import importlib.util
import warnings

import pytest

from kerneldoctor.backend import Backend
from tests.adapter.helpers import Layer, close, models, qkv, reference, torch
from tests.support import kitchen

pytestmark = [pytest.mark.gpu, pytest.mark.torch]
TOKENS = 320
TORCHS, EIGHT_BIT = ["_native_cudnn", "_native_flash"], ["sage", "kitchen"]
MODULES = {"sage": "sageattention", "flash": "flash_attn", "_flash_3": "flash_attn_interface"}


@pytest.fixture(params=[*TORCHS, *EIGHT_BIT, "flash", "_flash_3"])
def chosen(request, monkeypatch):
    if request.param == "kitchen" and not importlib.util.find_spec("comfy_kitchen"):
        monkeypatch.syspath_prepend(kitchen.real())
    if request.param in MODULES and hasattr(pytest.importorskip(MODULES[request.param]), "CALLS"):
        pytest.skip(f"only the stand-in for {MODULES[request.param]} is here")
    return Backend(request.param, strict=True)


@pytest.fixture
def slow_native():
    """On an H100 most kernels lose to native attention, and a test of a loser would not run it."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        yield


@pytest.fixture(params=["named", "tuned"])
def tune(request):
    if request.param == "tuned":
        request.getfixturevalue("slow_native")
    return request.param == "tuned"


def follows_stream(backend):
    """Sage 2 launches on the default stream. Sage 1 is Triton."""
    return backend.name != "sage" or importlib.metadata.version("sageattention").startswith("1.")


def skip_a_loser(report):
    if report.choices and report.choices[0].kernel == "native":
        assert report.choices[0].kernel_ms is not None, report.findings
        pytest.skip("native attention won the race on this GPU")


def long_call(device="cuda"):
    """New values each time, and long enough to be raced."""
    return [torch.randn(1, 16384, 12, 128, device=device, dtype=torch.bfloat16) for _ in range(3)]


def refill(inputs):
    for tensor in inputs:
        tensor.normal_()


def tensors(**options):
    return qkv(**{"queries": TOKENS, "keys": TOKENS, "device": "cuda", **options})


def padding():
    """Padded text, then image tokens."""
    position = torch.arange(TOKENS, device="cuda")
    return ((position < torch.tensor([[20], [70]], device="cuda")) | (position >= 200))[:, None, None]


def near(actual, expected):
    """By the mean error, because sage and kitchen quantise."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual.float() - expected.float()).abs().mean() < 0.08 * expected.float().abs().mean()


def waits(function, *arguments):
    """How often the call waits for the GPU. An error in place of the warning would count as the kernel's."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def on_a_side_stream(layer, inputs):
    """The inputs are refilled late, so a launch on another stream reads the old ones."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # cycles
        refill(inputs)
        output = layer(*inputs).clone()
    torch.cuda.synchronize()
    return output


def capture_and_replay(layers, inputs):
    reference(*inputs)  # so that cuDNN builds no plan during the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [layer(*inputs) for layer in layers]
    for _ in range(2):
        refill(inputs)
        graph.replay()
        for output in outputs:
            near(output, reference(*inputs))


@pytest.mark.parametrize("build", ["flux", "wan", "qwen", "hunyuan_video", "sd3", "unet"])
def test_models_match_native_and_return_to_it_exactly(build, chosen):
    model, inputs = getattr(models, f"tiny_{build}")(device="cuda")
    expected = models.forward(model, inputs)
    with (chosen.patch_sdpa if build in ("sd3", "unet") else chosen.apply)(model) as report:
        near(models.forward(model, inputs), expected)
    assert report.kernel_calls >= 2 and report.native_calls == {}, report.findings
    assert torch.equal(models.forward(model, inputs), expected)


def test_fallbacks_are_bit_identical(chosen):
    report = chosen.apply(layer := Layer())
    for options in ({"dtype": torch.float32}, {"size": 512}):
        assert torch.equal(layer(*tensors(**options)), reference(*tensors(**options)))
    mask = padding() & torch.tensor([True, False], device="cuda")[:, None, None, None]
    close(layer(*tensors(), mask).nan_to_num(), reference(*tensors(), mask).nan_to_num(), tolerance=0)
    assert report.native_calls == {"dtype": 1, "head-dim": 1, "mask": 1}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_costs_one_wait_in_every_call_and_any_change_is_seen(mode, chosen):
    report = chosen.apply(layer := Layer(), verify=False)
    with mode():
        inputs, mask = tensors(), torch.ones(2, 1, 1, TOKENS, dtype=torch.bool, device="cuda")
        for kept in (240, 100):
            mask.data[..., kept:] = False  # torch does not record this write
            near(layer(*inputs, mask), reference(*inputs, mask))
            assert [waits(layer, *inputs, mask) for _ in range(4)] == [1] * 4
    assert (report.kernel_calls, report.native_calls) == (10, {}), report.findings


def test_qwens_mask_is_read_in_every_layer(chosen):
    model, inputs = models.tiny_qwen(device="cuda")
    chosen.apply(model, verify=False)
    models.forward(model, inputs)
    before, added = waits(models.forward, model, inputs), len(model.transformer_blocks)
    model.transformer_blocks.extend([*model.transformer_blocks])
    # Its mask has a gap, so each sample's key positions may be copied to the GPU too.
    assert added <= waits(models.forward, model, inputs) - before <= added * (1 + models.BATCH)


@pytest.mark.parametrize("verify", [True, False])
def test_an_unmasked_call_waits_only_for_its_checks(chosen, verify):
    inputs = tensors()
    with chosen.apply(other := Layer(), verify=False):
        other(*inputs)  # loading a kernel may wait
    report = chosen.apply(layer := Layer(), verify=verify)
    waited = [call for call in range(33) if waits(layer, *inputs)]
    if not verify or chosen.name in TORCHS:
        assert waited == []
    elif chosen.name in EIGHT_BIT:
        assert waited == list(range(33))
    else:
        assert len(waited) == 3 and waited[0] == 0 and {waited[1], waited[2] - waited[1]} <= {15, 16}, waited
    assert (report.kernel_calls, report.native_calls) == (33, {}), report.findings


def test_twenty_compiled_steps_in_one_graph(chosen):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    (model, inputs), (native, _) = models.tiny_flux(device="cuda"), models.tiny_flux(device="cuda")
    report, graphs = chosen.apply(model), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=graphs, fullgraph=True)
    for step in range(20):
        inputs["timestep"] = torch.full_like(inputs["timestep"], step / 20)
        near(models.forward(compiled, inputs), models.forward(native, inputs))
    assert (graphs.frame_count, report.kernel_calls, report.native_calls) == (1, 40, {}), report.findings


def test_a_compiled_layer_follows_its_mask(chosen):
    torch.compiler.reset()
    report = chosen.apply(layer := Layer())
    compiled, mask = torch.compile(layer, fullgraph=True), padding()
    for _ in range(2):
        near(compiled(*tensors(), mask), reference(*tensors(), mask))
        mask[..., 240:] = False
    assert report.kernel_calls == (0 if chosen.name == "_native_cudnn" else 2), report.findings


@pytest.mark.parametrize("chosen", ["kitchen"], indirect=True)
@pytest.mark.parametrize("keys", [TOKENS, 1500])  # past 1024 it packs a key mask first
@pytest.mark.parametrize("size", [40, 64, 128, 256])
def test_kitchen_takes_masks_grouped_heads_and_odd_slices_itself(chosen, keys, size):
    report = chosen.apply(layer := Layer())
    inputs = [torch.nn.functional.pad(x, (3, 0))[..., 3:] for x in tensors(keys=keys, heads=4, key_heads=2, size=size)]
    keep = (torch.arange(keys, device="cuda") % 150 < 100).expand(2, 1, 1, keys)
    lowest = torch.zeros_like(keep, dtype=torch.bfloat16).masked_fill(~keep, torch.finfo(torch.bfloat16).min)
    bias = torch.randn(1, 4, TOKENS, keys, device="cuda", dtype=torch.bfloat16)
    for mask in (None, keep, lowest, bias):
        expected = reference(*(x.contiguous() for x in inputs), mask, enable_gqa=True)
        near(layer(*inputs, mask, enable_gqa=True), expected)
    assert (report.kernel_calls, report.native_calls) == (4, {}), report.findings


def test_tuning_races_a_long_call_and_not_a_short_one(chosen):
    report = chosen.apply(layer := Layer(), tune=True)
    for inputs in (tensors(), long_call()):
        near(layer(*inputs), reference(*inputs))
    short, long = report.choices
    assert (short.kernel, short.kernel_ms) == ("native", None)
    assert long.kernel_ms > 0 < long.native_ms, report.findings


def test_a_side_stream(chosen, tune):
    report, inputs = chosen.apply(layer := Layer(), tune=tune), long_call()
    for _ in range(3):  # so that the next call takes the fast path
        near(layer(*inputs), reference(*inputs))
    skip_a_loser(report)
    before = report.kernel_calls
    near(on_a_side_stream(layer, inputs), reference(*inputs))
    if follows_stream(chosen):
        assert (report.kernel_calls - before, report.native_calls) == (1, {}), report.findings
    else:
        assert (report.kernel_calls - before, report.native_calls) == (0, {"stream": 1}), report.findings
        assert any("stream" in finding.message for finding in report.findings)
    before = report.kernel_calls
    near(layer(*inputs), reference(*inputs))
    assert report.kernel_calls == before + 1, report.findings


@pytest.mark.usefixtures("slow_native")
@pytest.mark.parametrize("chosen", ["sage"], indirect=True)
def test_on_a_side_stream_the_next_candidate_serves(chosen):
    chosen.find_rivals = lambda: ("_native_cudnn",)
    report, inputs = chosen.apply(layer := Layer(), tune=True), long_call()
    near(layer(*inputs), reference(*inputs))
    (choice,) = report.choices
    if follows_stream(chosen) or choice.kernel != "sage" or choice.times_ms["_native_cudnn"] > 0.9 * choice.native_ms:
        pytest.skip("Sage 2 must come first on this GPU, and cuDNN second")
    near(on_a_side_stream(layer, inputs), reference(*inputs))
    assert report.calls_by_backend == {"sage": 1, "_native_cudnn": 1}, report.findings


def test_a_graph_replayed_on_new_inputs(chosen, tune):
    report, inputs = chosen.apply(model := torch.nn.ModuleList([Layer(), Layer()]), tune=tune), long_call()
    near(model[0](*inputs), reference(*inputs))  # the second layer has passed no check
    skip_a_loser(report)
    before = report.kernel_calls
    capture_and_replay(model, inputs)
    served, native = report.kernel_calls - before, report.native_calls
    if not follows_stream(chosen):
        assert served == 0 and native in ({"stream": 2}, {"stream": 1, "unchecked": 1}), report.findings
    elif chosen.name in EIGHT_BIT:
        assert (served, native) == (1, {"unchecked": 1}), report.findings
    else:
        assert (served, native) == (2, {}), report.findings


def test_nothing_is_raced_in_a_capture(chosen):
    report = chosen.apply(layer := Layer(), tune=True)
    capture_and_replay([layer], long_call())
    assert report.kernel_calls == 0
    assert report.native_calls == {"unchecked": 1} or not follows_stream(chosen), report.findings


def test_reduce_overhead(chosen, tune):
    """Torch warms up on a side stream, then captures, then replays."""
    torch.compiler.reset()
    report, steps = chosen.apply(layer := Layer(), tune=tune), 6
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for _ in range(steps):
            torch.compiler.cudagraph_mark_step_begin()
            inputs = long_call()
            near(compiled(*inputs), reference(*inputs))
    assert report.kernel_calls + sum(report.native_calls.values()) < steps  # replays are not counted
    if follows_stream(chosen):
        skip_a_loser(report)
        assert report.kernel_calls >= 2 and report.native_calls == {}, report.findings
    else:
        assert (report.kernel_calls, set(report.native_calls)) == (0, {"stream"}), report.findings


def test_a_gpu_that_is_not_the_current_one(chosen, tune):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    report = chosen.apply(layer := Layer(), tune=tune)
    with torch.cuda.device(0):
        for _ in range(3):
            inputs = long_call("cuda:1")
            near(layer(*inputs), reference(*inputs))
            assert torch.cuda.current_device() == 0  # Sage sets it, and does not set it back
    skip_a_loser(report)
    assert (report.kernel_calls, report.native_calls) == (3, {}), report.findings
