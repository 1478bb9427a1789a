"""diffusers' own pipelines on comfy-kitchen's own reference. test_versions.py runs this file with transformers."""

import importlib

import pytest

from kerneldoctor import catalogue
from tests.adapter.helpers import backend, diffusers, models, torch
from tests.support import kitchen

STEPS, TEXT = 5, models.TEXT


@pytest.fixture(autouse=True)
def launches(monkeypatch, on_the_cpu):
    monkeypatch.syspath_prepend(kitchen.real())
    facts, calls = catalogue.sparse()._replace(from_tokens=500), []
    monkeypatch.setattr(catalogue, "sparse", lambda: facts)
    registry = importlib.import_module("comfy_kitchen.registry").registry
    monkeypatch.setattr(registry, "get_implementation", kitchen.grouped_reference(calls))
    return calls


def made(kind, *absent, **parts):
    parts = {**dict.fromkeys(["vae", "tokenizer", "text_encoder", *absent]), **parts}
    pipe = kind(scheduler=diffusers.FlowMatchEulerDiscreteScheduler(), **parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def wan(second=False):
    model, inputs = models.tiny_wan()
    both = {"transformer_2": models.tiny_wan()[0], "boundary_ratio": 0.5} if second else {}
    prompt = inputs["encoder_hidden_states"][:1]
    options = {"prompt_embeds": prompt, "negative_prompt_embeds": -prompt, "height": 384, "width": 384, "num_frames": 1}
    return made(diffusers.WanPipeline, transformer=model, **both), options


def hunyuan_video():
    model, inputs = models.tiny_hunyuan_video()
    options = {"prompt_embeds": inputs["encoder_hidden_states"], "pooled_prompt_embeds": inputs["pooled_projections"]}
    options |= {"prompt_attention_mask": inputs["encoder_attention_mask"], "height": 192, "width": 192, "num_frames": 1}
    return made(diffusers.HunyuanVideoPipeline, "tokenizer_2", "text_encoder_2", transformer=model), options


def flux():
    model, inputs = models.tiny_flux()
    options = {"prompt_embeds": inputs["encoder_hidden_states"], "pooled_prompt_embeds": inputs["pooled_projections"]}
    pipe = made(diffusers.FluxPipeline, "tokenizer_2", "text_encoder_2", transformer=model)
    return pipe, options | {"height": 384, "width": 384}


def qwen_image():
    model, inputs = models.tiny_qwen()
    options = {"prompt_embeds": inputs["encoder_hidden_states"], "height": 384, "width": 384, "true_cfg_scale": 1}
    options["prompt_embeds_mask"] = inputs["encoder_hidden_states_mask"]
    return made(diffusers.QwenImagePipeline, transformer=model), options


def run(pipe, options, launches):
    """The latent, and how many sparse launches each step had."""
    counts = []

    def count(pipe, step, timestep, given):
        counts.append(len(launches) - sum(counts))
        return given

    launches.clear()
    options = options | {"generator": torch.Generator().manual_seed(0), "callback_on_step_end": count}
    return pipe(**options, num_inference_steps=STEPS, output_type="latent")[0], counts


@pytest.fixture
def exact_rows(monkeypatch):
    """For each sparse call, which of its rows are exact in every sample."""
    from kerneldoctor.attention.sparse import SparseSetting
    from tests.adapter.helpers import reference

    seen, real = [], SparseSetting.run

    def observed(setting, call, plan):
        out, expected = real(setting, call, plan), reference(*call[:4]).float()
        seen.append(((out - expected).norm(dim=(2, 3)) / expected.norm(dim=(2, 3))).amax(0) < 0.005)
        return out

    monkeypatch.setattr(SparseSetting, "run", observed)
    return seen


@pytest.mark.parametrize(
    ("build", "text", "tokens"),
    [
        (wan, slice(0), {576}),
        (hunyuan_video, slice(-TEXT, None), {579, 581}),
        (flux, slice(TEXT), {583}),
        (qwen_image, slice(TEXT), {579, 581}),
    ],
)
def test_dense_at_first_and_exact_in_the_text_rows(build, text, tokens, launches, exact_rows):
    pipe, options = build()
    expected, _ = run(pipe, options, launches)
    report = backend("sparse").apply(pipe, tune=False, max_error=1, dense_steps=2)
    out, counts = run(pipe, options, launches)
    assert [bool(count) for count in counts] == [False, False, True, True, True] and report.findings == ()
    assert {launch["tokens"] for launch in launches} == tokens  # so the padding was dropped
    assert all(rows[text].all() and rows.float().mean() < 0.5 for rows in exact_rows)
    assert 0 < (out - expected).float().norm() / expected.float().norm() < 0.2
    assert torch.equal(run(pipe, options, launches)[0], out)
    report.undo()


def test_wans_second_transformer_with_guidance_under_autocast(launches):
    pipe, options = wan(second=True)
    report = backend("sparse").apply(pipe, tune=False, max_error=1)
    with torch.autocast("cpu", torch.bfloat16):
        assert run(pipe, options, launches)[1] == [0, 2, 2, 2, 2]
    assert report.sparse_layers == {"sparse 8%": 2}


@pytest.mark.parametrize("whole", [False, True])
def test_compiled_it_still_finds_the_text_and_the_step(whole, launches):
    torch.compiler.reset()
    pipe, options = flux()
    backend("sparse").apply(pipe, tune=False, max_error=1)
    if whole:
        pipe.transformer = torch.compile(pipe.transformer, backend="eager")
    else:
        pipe.transformer.compile_repeated_blocks(backend="eager")
    assert run(pipe, options, launches)[1] == [0, 2, 2, 2, 2]
    assert {tuple(launch["sink_q"]) for launch in launches} == {(0, 1)}


def test_under_a_step_cache(launches):
    pipe, options = qwen_image()
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1000))
    report = backend("sparse").apply(pipe, tune=False, max_error=1)
    assert run(pipe, options, launches)[1] == [0, 2, 2, 2, 2]  # the first block of three, for each of two prompts
    assert report.findings == ()
