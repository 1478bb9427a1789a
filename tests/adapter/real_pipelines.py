"""diffusers' own pipelines. They need transformers, so test_versions.py runs this file with it."""

from tests.adapter.helpers import backend, close, diffusers, models, torch
from tests.adapter.test_schedule import trace


def test_wan_with_two_transformers(sage_calls, flash_calls):
    (high, inputs), (low, _) = models.tiny_wan(), models.tiny_wan()
    vae = diffusers.AutoencoderKLWan(3, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    parts = {"transformer": high, "transformer_2": low, "vae": vae, "scheduler": scheduler}
    pipe = diffusers.WanPipeline(tokenizer=None, text_encoder=None, boundary_ratio=0.5, **parts)
    pipe.set_progress_bar_config(disable=True)
    prompts = {
        "prompt_embeds": inputs["encoder_hidden_states"],
        "negative_prompt_embeds": -inputs["encoder_hidden_states"],
    }

    def run(steps):
        size = {"height": 32, "width": 32, "num_frames": 1, "generator": torch.Generator().manual_seed(0)}
        return pipe(**prompts, **size, num_inference_steps=steps, output_type="latent").frames

    expected = run(6)
    first, second = (trace(model, sage_calls, flash_calls) for model in (high, low))
    with backend("sage").schedule(pipe, middle=backend("flash"), first=1, last=2) as report:
        close(run(6), expected)
        close(run(6), expected)
    assert report.layers == {"transformer": 2, "transformer_2": 2}
    # Guidance calls a transformer twice in each step, and each transformer has three steps.
    assert ("".join(first), "".join(second)) == ("ssffff" * 2, "ffssss" * 2)
    assert report.calls_by_backend == {"sage": 24, "flash": 24}
    assert torch.equal(run(6), expected)


def test_a_modular_pipeline(sage_calls):
    from diffusers.modular_pipelines import FluxAutoBlocks

    pipe = FluxAutoBlocks().init_pipeline()
    assert [finding.code for finding in backend("sage").apply(pipe).findings] == ["no-effect"]
    model, inputs = models.tiny_flux()
    pipe.update_components(transformer=model)
    report = backend("sage").apply(pipe)
    models.forward(model, inputs)
    assert (report.layers, len(sage_calls)) == ({"transformer": 2}, 2)
