"""The step schedule, in pipelines of diffusers that need no transformers."""

import copy
import inspect
import pickle

import pytest

from kerneldoctor.core.errors import UsageError
from tests.adapter.helpers import Layer, backend, codes, diffusers, models, pipeline, qkv, torch

pytestmark = pytest.mark.torch


def trace(model, sage_calls, flash_calls):
    """One letter for each call of the model: which kernel served it."""
    letters = []

    def note(*ignored):
        letters.append("s" * bool(sage_calls) + "f" * bool(flash_calls) or "n")
        sage_calls.clear()
        flash_calls.clear()

    model.register_forward_hook(note)
    return letters


def test_a_unet_pipeline_on_every_run_even_after_an_interrupt(sage_calls, flash_calls):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(4, block_out_channels=[32], layers_per_block=1, **blocks)
    pipe = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
    pipe.set_progress_bar_config(disable=True)
    letters = trace(unet, sage_calls, flash_calls)

    def run(steps):
        letters.clear()
        with torch.autocast("cpu", torch.bfloat16):
            pipe(num_inference_steps=steps, output_type="np")
        return "".join(letters)

    def interrupt(*ignored):
        if len(letters) == 3:
            raise KeyboardInterrupt

    report = backend("sage").schedule(pipe, middle=backend("flash"))
    assert (codes(report), run(3)) == (["no-effect"], "nnn")
    with backend("sage").schedule(pipe, middle=backend("flash"), first=2, last=1, patch_sdpa=True) as report:
        assert [run(6), run(6), run(4), run(2)] == ["ssfffs", "ssfffs", "ssfs", "ss"]
        assert report.calls_by_backend == {"sage": 11, "flash": 7}
        with unet.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            run(6)
        assert run(5) == "ssffs"
    assert run(3) == "nnn"
    assert not {"step", "set_timesteps"} & vars(pipe.scheduler).keys()


@pytest.mark.parametrize(
    ("scheduler", "skip", "first", "last", "expected"),
    [
        ("FlowMatchEulerDiscreteScheduler", 0, 1, 2, "sfffss"),
        ("FlowMatchEulerDiscreteScheduler", 2, 1, 1, "sffs"),
        ("UniPCMultistepScheduler", 0, 0, 0, "ffffff"),
        ("DDIMScheduler", 2, 1, 1, "sffs"),
        ("DDPMScheduler", 0, 0, 1, "fffffs"),
        ("HeunDiscreteScheduler", 0, 1, 2, "ssffffffsss"),  # two model calls in each step but the last
    ],
)
def test_schedulers_of_each_kind_and_a_late_start(scheduler, skip, first, last, expected, sage_calls, flash_calls):
    pipe = pipeline(transformer=Layer())
    pipe.scheduler = scheduler = getattr(diffusers, scheduler)()
    signature = inspect.signature(scheduler.step)
    backend("sage").schedule(pipe, middle=backend("flash"), first=first, last=last)
    assert inspect.signature(scheduler.step) == signature
    letters, sample = trace(pipe.transformer, sage_calls, flash_calls), torch.ones(1, 1, 2, 2)
    for _ in range(2):
        scheduler.set_timesteps(6)
        twin = copy.deepcopy(scheduler)  # as pipelines with sound do
        for timestep in scheduler.timesteps[skip:]:
            pipe.transformer(*qkv())
            for each in (scheduler, twin):
                each.step(sample, timestep, sample)
    assert "".join(letters) == expected * 2


def test_a_later_apply_ends_the_schedule():
    pipe = pipeline(transformer=Layer())
    pipe.scheduler = diffusers.DDIMScheduler()
    backend("sage").schedule(pipe, middle=backend("flash"), first=0)
    backend("sage").apply(pipe)
    pipe.scheduler.set_timesteps(6)
    assert pipe.transformer.processor._attention_backend == "sage"


def test_bad_usage():
    model, _ = models.tiny_flux()
    with pytest.raises(UsageError, match="scheduler"):
        backend("sage").schedule(model, middle=backend("flash"))
    with pytest.raises(UsageError, match="count steps"):
        backend("sage").schedule(pipeline(), middle=backend("flash"), first=-1)
    with pytest.raises(TypeError, match="ensure_backend"):
        backend("sage").schedule(pipeline(), middle="flash")


def denoise(pipe, sage_calls, flash_calls):
    letters, sample = trace(pipe.transformer, sage_calls, flash_calls), torch.ones(1, 1, 2, 2)
    pipe.scheduler.set_timesteps(4)
    for timestep in pipe.scheduler.timesteps:
        pipe.transformer(*qkv())
        pipe.scheduler.step(sample, timestep, sample)
    pipe.transformer._forward_hooks.clear()
    return "".join(letters)


def scheduled():
    pipe = diffusers.DiTPipeline(Layer(), vae=None, scheduler=diffusers.DDIMScheduler())
    return pipe, backend("sage").schedule(pipe, middle=backend("flash"))


def test_it_passes_to_a_new_scheduler_until_it_is_undone(sage_calls, flash_calls):
    pipe, report = scheduled()
    pipe.scheduler = diffusers.EulerDiscreteScheduler()
    assert (denoise(pipe, sage_calls, flash_calls), report.ok, codes(report)) == ("sffs", True, [])
    report.undo()
    assert "step" not in vars(pipe.scheduler)
    pipe.scheduler = diffusers.DDIMScheduler()
    assert "step" not in vars(pipe.scheduler)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pipe: pickle.loads(pickle.dumps(pipe))])
def test_a_copy_has_a_schedule_of_its_own(duplicate, sage_calls, flash_calls):
    pipe, report = scheduled()
    twin = duplicate(pipe)
    assert (denoise(twin, sage_calls, flash_calls), report.kernel_calls) == ("sffs", 0)
    assert (denoise(pipe, sage_calls, flash_calls), report.kernel_calls) == ("sffs", 4)
    backend("flash").apply(pipe)
    assert denoise(duplicate(pipe), sage_calls, flash_calls) == "ffff"


def test_a_scheduler_that_was_replaced_unseen_is_reported(sage_calls, flash_calls):
    pipe, report = scheduled()
    vars(pipe)["scheduler"] = diffusers.DDIMScheduler()
    assert (denoise(pipe, sage_calls, flash_calls), report.ok, codes(report)) == ("ssss", False, ["no-effect"])
    assert "schedule is gone" in report.findings[0].message
