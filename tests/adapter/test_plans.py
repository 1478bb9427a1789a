"""Saving tuning's choices and following them; and `backend.attention`."""

import json

import pytest

import kerneldoctor
from tests.adapter.helpers import Layer, backend, close, codes, key_mask, qkv, reference, torch
from tests.adapter.test_streams import best_of

pytestmark = pytest.mark.torch
KIND = "2 x 8 x 16, 2 heads of 64, bfloat16"


@pytest.fixture
def plan(pace, tmp_path):
    """Sage, then flash, on calls of 9 keys; native attention on those of 3."""
    pace.ms["sage"], pace.ms["flash"] = (lambda keys: 1 if keys > 4 else 20), (lambda keys: 2 if keys > 4 else 20)
    report = best_of("sage", "flash").apply(layer := Layer())
    layer(*qkv()), layer(*qkv(keys=3))
    report.save(tmp_path / "plan.json")
    pace.ms["sage"], pace.timed = (lambda keys: 50), 0
    return tmp_path / "plan.json"


def test_a_plan_is_followed_on_any_gpu_with_no_timing_and_still_checked(plan, pace, monkeypatch, tmp_path):
    assert json.loads(plan.read_text()) == {
        "format": 1,
        "kernels": {KIND: ["sage", "flash"], "2 x 8 x 4, 2 heads of 64, bfloat16": []},
    }
    monkeypatch.setenv("KERNELDOCTOR_HOME", str(tmp_path / "another"))
    best = backend("sage", "sm_86", best=True)
    best.find_rivals = lambda: ("flash",)
    report = best.apply(layer := Layer(), plan=plan)
    for keys in (9, 12, 3, 100):  # the plan lacks the last
        close(layer(*qkv(keys=keys)), reference(*qkv(keys=keys)))
    assert (report.calls_by_backend, report.native_calls, codes(report)) == ({"sage": 2}, {"plan": 2}, [])
    pace.factor, pace.faulty = torch.nan, {"sage"}
    close(layer(*qkv()), reference(*qkv()))
    assert (report.calls_by_backend["flash"], pace.timed, (tmp_path / "another").exists()) == (1, 0, False)


def test_a_plan_chooses_only_among_the_backends_candidates(plan, pace):
    plan.write_text(json.dumps({"format": 1, "kernels": {KIND: ["sparse 8%", "sage", "sage_hub", "flash"]}}))
    pace.calls.clear()
    report = backend("flash").apply(layer := Layer(), plan=str(plan))
    layer(*qkv())
    assert (report.calls_by_backend, codes(report), pace.calls["sage"]) == ({"flash": 1}, ["package-missing"] * 3, [])
    with pytest.raises(kerneldoctor.KernelDoctorError, match="the plan names sparse"):
        backend("flash", strict=True).apply(layer := Layer(), plan=plan)
    assert layer.processor._attention_backend is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_as_an_editor_saves_it(plan, encoding):
    plan.write_text(plan.read_text(), encoding=encoding, newline="\r\n")
    with best_of("sage", "flash").patch_sdpa(plan=plan) as report:
        torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv()))
    assert report.calls_by_backend == {"sage": 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot be read"),
        ("", "damaged"),
        ('{"format": 1, "kern', "damaged"),
        ("[]", "no format"),
        ('{"format": 2}', "has format 2"),
        ('{"format": 1, "settings": {}}', "list of names"),
        ('{"format": 1, "kernels": {"a": "sage"}}', "list of names"),
        ("[" * 100_000, "damaged"),
        (" " * (2 << 20), "larger than"),
    ],
    ids=range(9),
)
def test_a_damaged_plan_gives_a_clear_error(text, cause, tmp_path):
    if text is not None:
        (tmp_path / "plan.json").write_text(text)
    with pytest.raises(kerneldoctor.UsageError, match=rf"plan\.json.*{cause}"):
        backend("sage").apply(Layer(), plan=tmp_path / "plan.json")


def test_saving_needs_a_run_and_a_place(tmp_path):
    report = backend("sage").apply(layer := Layer())
    with pytest.raises(kerneldoctor.UsageError, match="no plan to save yet"):
        report.save(tmp_path / "plan.json")
    layer(*qkv())
    with pytest.raises(kerneldoctor.UsageError, match="cannot be written"):
        report.save(tmp_path)


def test_attention_is_one_guarded_and_tuned_call_that_patches_nothing(pace):
    sdpa, best = torch.nn.functional.scaled_dot_product_attention, best_of("sage", "flash")
    pace.ms["flash"], pace.faulty = (lambda keys: 2), {"sage"}
    tensors = [x.transpose(1, 2) for x in qkv()]
    for options in ({}, {"attn_mask": key_mask("110011111", "011110001"), "scale": 0.3}, {"is_causal": True}):
        close(best.attention(*tensors, **options), sdpa(*tensors, **options))
    pace.factor = torch.nan
    close(best.attention(*tensors), sdpa(*tensors))
    assert (best.report.calls_by_backend, best.report.native_calls) == ({"sage": 2, "flash": 1}, {"causal": 1})
    assert "wrong-output" in codes(best.report) and torch.nn.functional.scaled_dot_product_attention is sdpa


@pytest.mark.parametrize(("name", "ok"), [("native", True), ("xformers", False)])
def test_attention_with_no_kernel_is_torchs(name, ok):
    chosen, tensors = backend(name), qkv(keys=5)
    assert torch.equal(chosen.attention(*tensors), torch.nn.functional.scaled_dot_product_attention(*tensors))
    assert (chosen.report.name, chosen.report.ok) == ("native", ok)


def test_attention_compiles_whole():
    torch.compiler.reset()
    chosen, tensors = backend("sage"), [x.transpose(1, 2) for x in qkv()]
    attend = torch.compile(chosen.attention, backend="eager", fullgraph=True)
    close(attend(*tensors), torch.nn.functional.scaled_dot_product_attention(*tensors))
    assert chosen.report.kernel_calls == 1
