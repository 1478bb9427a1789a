"""`compare()`, with a kernel of known speed and error."""

import io
import math
import random
import sys
import types

import pytest

import kerneldoctor
from kerneldoctor import comparing
from tests.adapter.helpers import Layer, backend, backends_of, diffusers, models, pipeline, qkv, torch

pytestmark = pytest.mark.torch


@pytest.fixture
def timed(pace, monkeypatch):
    """Native attention takes 10 ms of the stand-in clock, the kernel 1 ms, and `timed(ms)` is other work."""
    from kerneldoctor.adapter import dispatcher
    from kerneldoctor.attention import clock

    now, sdpa = clock.time.perf_counter, torch.nn.functional.scaled_dot_product_attention

    def spend(ms):
        pace._thread.ms = getattr(pace._thread, "ms", 0) + ms

    monkeypatch.setattr(comparing, "time", types.SimpleNamespace(perf_counter=now))
    monkeypatch.setattr(dispatcher.Native, "run", lambda own, call: own.plain.run(call))
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: spend(10) or sdpa(*a, **k))
        yield spend


@pytest.mark.parametrize("kind", ["pil", "np", "pt"])
@pytest.mark.parametrize("video", [False, True])
def test_speed_share_and_error_of_a_pipeline(timed, pace, tmp_path, video, kind):
    from diffusers.pipelines.wan.pipeline_output import WanPipelineOutput
    from diffusers.video_processor import VideoProcessor
    from PIL import Image

    model, inputs = (models.tiny_wan if video else models.tiny_flux)()
    pipe, pace.factor = pipeline(transformer=model), 1.03

    def run():
        timed(20)
        noise = torch.randn_like(inputs["hidden_states"])
        out = models.forward(model, {**inputs, "hidden_states": noise}).float()
        if video:
            return WanPipelineOutput(VideoProcessor().postprocess_video(out[:1, :3].repeat(1, 1, 3, 1, 1), kind))
        return diffusers.ImagePipelineOutput(VideoProcessor().postprocess(out[:1, :, :3].mT.view(1, 3, 4, 4), kind))

    result = kerneldoctor.compare(pipe, run, backend("sage"))
    assert (result.native_seconds, result.seconds, result.attention_share) == pytest.approx((0.04, 0.022, 0.5))
    numpy = sys.modules["numpy"]
    outputs, peak = (result.native_output, result.output), 255 if kind == "pil" else 1
    first, second = (numpy.asarray(output[0]).astype(float) / peak for output in outputs)
    assert result.psnr == pytest.approx(-10 * math.log10(((first - second) ** 2).mean()), abs=0.01)
    assert str(result).splitlines()[-1] == "sage is 1.82x faster, and the output is nearly the same."
    result.save(tmp_path / "compare.png")
    with Image.open(tmp_path / "compare.png") as picture:
        assert picture.size == Image.open(io.BytesIO(result._repr_png_())).size == (776, 1058 if video else 278)


def test_it_leaves_all_as_it_was(sage_calls, flash_calls):
    numpy = pytest.importorskip("numpy")
    model, inputs = models.tiny_flux()
    pipe, options = pipeline(transformer=model), {"generator": [torch.Generator().manual_seed(1)]}
    own, rng = types.SimpleNamespace(generator=torch.Generator()), numpy.random.default_rng(0)

    def draw():
        drawn = [torch.rand(1, generator=each) for each in (None, own.generator, *options["generator"])]
        return sum(drawn) + random.random() + numpy.random.rand() + rng.random()

    def run():
        return models.forward(model, inputs) * draw()

    with backend("flash").apply(pipe) as earlier, backend("flash").patch_sdpa():
        marks = backends_of(model)
        result = kerneldoctor.compare(pipe, lambda: run(), backend("sage"))
        assert (result.psnr, result.native_psnr, flash_calls) == (math.inf, math.inf, []) and sage_calls
        with pytest.raises(ZeroDivisionError):
            kerneldoctor.compare(pipe, lambda: (run(), sage_calls.clear() or 1 / 0), backend("sage"))
        assert all(now is before for now, before in zip(backends_of(model), marks, strict=True))
        result_again = kerneldoctor.compare(pipe, run, backend("sage"))
        assert torch.equal(run(), result.native_output) and torch.equal(result_again.output, result.output)
        assert earlier.ok and earlier.kernel_calls == 2


def test_verdicts_that_blame_no_kernel(pace):
    layer, calls = Layer(), iter(range(100))
    unsteady = kerneldoctor.compare(layer, lambda: layer(*qkv()) + next(calls), backend("sage"))
    assert "two native runs differ too" in unsteady.verdict and unsteady.native_psnr < 40
    unserved = kerneldoctor.compare(layer, lambda: layer(*qkv(dtype=torch.float32)), backend("sage"))
    assert unserved.verdict.startswith("No kernel served this call: sage does not serve")
    empty = kerneldoctor.compare(layer, lambda: str(layer(*qkv())), backend("sage"), verify=False)
    assert (empty.psnr, empty._repr_png_()) == (None, None) and "cannot be compared" in empty.verdict
    with pytest.raises(kerneldoctor.UsageError, match="no image"):
        empty.save("unwritten.png")
    for run, options in [(layer(*qkv()), {}), (pytest.fail, {"tune": "yes"}), (pytest.fail, {"tuned": True})]:
        with pytest.raises(TypeError):
            kerneldoctor.compare(layer, run, backend("sage"), **options)


def test_a_gain_that_attention_cannot_explain_is_not_put_down_to_the_kernel(timed, pace):
    layer = Layer()

    def run():
        timed(500 if pace.calls["sage"] else 1000)  # the machine gets less busy
        return layer(*qkv())

    assert "not clearly faster" in kerneldoctor.compare(layer, run, backend("sage")).verdict
