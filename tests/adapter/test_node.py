"""The ComfyUI node, against a stand-in of the interface that ComfyUI gives it."""

import copy
import logging
import types

import pytest

from kerneldoctor import comfyui
from tests.adapter.helpers import backend, close, codes, key_mask, qkv, reference, torch
from tests.adapter.test_sparse import LONG, sol  # noqa: F401

pytestmark = pytest.mark.torch
OWN_CALLS = []


def attention_pytorch(q, k, v, heads, mask=None, skip_reshape=False, skip_output_reshape=False, **options):
    OWN_CALLS.append(options)
    if not skip_reshape:
        q, k, v = (x.unflatten(2, (-1, q.shape[2] // heads)).transpose(1, 2) for x in (q, k, v))
    mask = mask[:, None] if mask is not None and mask.ndim == 3 else mask
    scale, grouped = options.get("scale"), options.get("enable_gqa", False)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=grouped)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def attention_sage(*args, **options):
    raise AssertionError("ComfyUI's own Sage ran, unchecked")


class Block(torch.nn.Module):
    def forward(self, options, *args, own=attention_pytorch, **keywords):
        override = options.get("optimized_attention_override")
        keywords.update(transformer_options=options, _inside_attn_wrapper=True)
        return override(own, *args, **keywords) if override else own(*args, **keywords)


class Patcher:
    """Clones share the module, and copy the options."""

    def __init__(self):
        self.block, self.model_options, self.wrappers, self.patches_uuid = Block(), {"transformer_options": {}}, {}, 1

    def clone(self):
        other = copy.copy(self)
        other.model_options, other.wrappers = copy.deepcopy(self.model_options), dict(self.wrappers)
        return other

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers[kind, key] = wrapper

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def sample(self, *args, sigmas=(1.0,), **keywords):
        def executor():
            for sigma in sigmas:
                now = {"sigmas": torch.tensor([sigma]), "sample_sigmas": torch.linspace(1, 0, 11)}
                out = self.block({**self.model_options["transformer_options"], **now}, *args, **keywords)
            return out

        executor.class_obj = types.SimpleNamespace(model_patcher=self)
        wrapper = self.wrappers.get(("outer_sample", "kerneldoctor"))
        with torch.inference_mode():
            return wrapper(executor) if wrapper else executor()


@pytest.fixture
def patched(monkeypatch, caplog):
    """Puts the node after a model, and clones that as a later node would."""
    caplog.set_level(logging.INFO, "kerneldoctor")
    OWN_CALLS.clear()

    def patch(name="sage", rivals=(), model=None):
        chosen = backend(name, best=bool(rivals))
        chosen.find_rivals = lambda: rivals
        monkeypatch.setattr(comfyui, "ensure_backend", lambda *names, **options: chosen)
        return comfyui.KernelDoctorAttention().patch(model or Patcher(), name)[0].clone()

    return patch


def flat(**sizes):
    return [*(x.flatten(2) for x in qkv(**sizes)), 2]


PADDING = key_mask("111111100", "111100000")
MASKS = {
    "none": (None, True),
    "4 dimensions": (PADDING, True),
    "3 dimensions": (torch.zeros(2, 1, 9, dtype=torch.bfloat16).masked_fill(~PADDING[:, 0], -torch.inf), True),
    "2 dimensions": (PADDING[0, 0], True),
    "dense": (torch.ones(5, 9, dtype=torch.bool).tril(), False),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("skip_reshape", [False, True])
def test_every_layout_and_mask_gives_comfyuis_result(patched, pace, skip_reshape, skip_output_reshape, mask):
    args = [*(x.transpose(1, 2) for x in qkv()), 2] if skip_reshape else flat()
    mask, is_served = MASKS[mask]
    with torch.inference_mode():
        mask = mask if mask is None else mask.clone()
    options = {"mask": mask, "skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
    out = patched().sample(*args, **options)
    assert (bool(pace.calls["sage"]), len(OWN_CALLS)) == (is_served, int(not is_served))
    close(out, attention_pytorch(*args, **options))


def test_later_options_are_heeded_and_unknown_ones_are_left_to_comfyui(patched):
    model, args, options = patched(), flat(key_heads=1), {"scale": 0.5, "enable_gqa": True}
    out = model.sample(*args, **options)
    assert not OWN_CALLS
    close(out, attention_pytorch(*args, **options))
    model.sample(*flat(), window=3)
    assert OWN_CALLS[-1]["window"] == 3


@pytest.mark.parametrize("factor", [0, float("nan")])
def test_a_wrong_layer_stays_exact_for_these_weights_alone(patched, pace, caplog, factor):
    plain = Patcher()
    model, expected = patched(model=plain), plain.sample(*flat())
    model.sample(*flat())
    pace.factor = factor
    for _ in range(2):
        caplog.clear()
        close(model.sample(*flat(), sigmas=(1.0, 0.9), own=attention_sage), expected)
        assert "warning: sage returned" in caplog.messages[-1]
        assert "0 by sage, 2 by native" in caplog.messages[-1]
        pace.factor = 1
    model.patches_uuid = 2
    model.sample(*flat())
    assert "1 by sage, 0 by native" in caplog.messages[-1]
    assert (plain.model_options, plain.wrappers) == ({"transformer_options": {}}, {})


def test_best_is_timed_once_and_gives_full_precision_to_an_exact_kernel(patched, pace, caplog):
    pace.ms["sage"], pace.ms["flash"] = (lambda keys: 1), (lambda keys: 4)
    model = patched("sage", ("sage", "flash"))
    model.sample(*flat())
    pace.calls.clear()
    model.sample(*flat(), sigmas=(1.0, 0.9))
    assert (len(pace.calls["sage"]), len(pace.calls["flash"])) == (2, 0)
    assert "2 by sage" in caplog.messages[-1] and "time saved: 18.0 ms" in caplog.messages[-1]
    pace.calls.clear()
    model.sample(*flat(), low_precision_attention=False)
    assert (pace.calls["sage"], "1 by flash" in caplog.messages[-1]) == ([], True)


def test_sparse_takes_its_step_from_the_sigmas(patched, pace):
    model = patched("sparse", ("sage",))
    model.sample(*flat(**LONG), sigmas=(0.5,))
    for sigmas, sparse_calls in (((1.0, 0.95, 0.9, 0.85), 0), ((1.0, 0.9, 0.8, 0.75, 0.0), 3)):
        pace.calls.clear()
        model.sample(*flat(**LONG), sigmas=sigmas)
        assert len(pace.calls["sparse"]) == sparse_calls


def test_a_compiled_model_is_served_and_checked(patched, pace, caplog):
    model, pace.factor = patched(), 0
    model.block = torch.compile(model.block, backend="eager")
    close(model.sample(*flat()), attention_pytorch(*flat()))
    assert "warning: sage returned" in caplog.messages[-1]


def test_a_later_node_that_takes_over_is_reported(patched, caplog):
    model = patched()
    model.model_options["transformer_options"]["optimized_attention_override"] = None
    model.sample(*flat())
    assert "had no effect" in caplog.messages[-1]


def test_without_a_kernel_nothing_is_installed_and_comfyui_serves(house, monkeypatch):
    from tests.support import kitchen

    kitchen.light(house)
    monkeypatch.setenv("KERNELDOCTOR_GPU", "sm_86")
    monkeypatch.setattr("kerneldoctor.installer.proposal.propose", lambda *given: pytest.fail("it planned an install"))
    (model,) = comfyui.KernelDoctorAttention().patch(Patcher(), "sage3_local")
    close(model.sample(*flat()), reference(*qkv()).flatten(2))


@pytest.mark.parametrize(
    ("name", "flipped", "rows"),
    [
        ("Flux", False, (0, 7)),
        ("WanModel", False, (0, 0)),
        ("HunyuanVideo", False, (0, 9)),
        ("HunyuanVideo", True, (91, 100)),
    ],
)
def test_the_text_rows_of_comfyuis_models(name, flipped, rows):
    def forward(self, x, timestep, context_=None, **others):
        from kerneldoctor.attention import context

        return context.text_rows(100)

    model = type(name, (torch.nn.Module,), {"forward": forward, "__module__": "comfy.ldm.model"})()
    model.block = Block()
    model.block.flipped_img_txt = flipped
    assert model(0, 0, context=torch.ones(1, 7, 4), txt_byt5=torch.ones(1, 2, 4)) == rows


def test_patch_sdpa_takes_back_its_doubt_once_it_has_served():
    class Hidden(torch.nn.Module):
        def forward(self, function):
            return function(*flat())

    model = Hidden()
    with backend("sage").patch_sdpa(model) as report:
        assert codes(report) == ["no-effect"]
        model(attention_pytorch)
        assert (report.kernel_calls, codes(report)) == (1, [])


def test_a_pipeline_of_transformers_stands_for_its_model():
    pipeline = types.SimpleNamespace(task="text-generation", model=Block())
    with backend("sage").patch_sdpa(pipeline) as report:
        pipeline.model({}, *flat())
    assert report.kernel_calls == 1
