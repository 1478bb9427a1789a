"""tune=True, with stand-in kernels of known speed and error on tiny real models."""

import copy
import json
import os
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kerneldoctor
from tests.adapter.conftest import STANDINS
from tests.adapter.helpers import Layer, backend, close, codes, dispatch, key_mask, models, qkv, reference, torch
from tests.support import envs

pytestmark = pytest.mark.torch


def tuned(model=None, name="sage", **options):
    model = Layer() if model is None else model
    report = backend(name, **options).apply(model, tune=True)
    assert report.ok, report.findings
    return model, report


def long_wan():
    """Its self-attention has 128 keys, and its cross-attention 7."""
    model, inputs = models.tiny_wan()
    inputs["hidden_states"] = inputs["hidden_states"].repeat(1, 1, 1, 4, 4)
    return model, inputs


def stored():
    return Path(os.environ["KERNELDOCTOR_HOME"], "speeds.json")


def test_a_kernel_that_is_fast_on_long_calls_alone_serves_only_those(pace):
    pace.ms["sage"] = lambda keys: 1 if keys > 64 else 20
    model, inputs = long_wan()
    expected = models.forward(model, inputs)
    _, report = tuned(model)
    for _ in range(5):
        close(models.forward(model, inputs), expected)
    long, short = report.choices
    assert (long.keys, long.kernel, long.calls, short.keys, short.kernel, short.calls) == (
        128,
        "sage",
        5,
        7,
        "native",
        5,
    )
    assert (long.kernel_ms, long.native_ms, short.kernel_ms) == pytest.approx((1, 10, 20))
    assert long.error < 0.01 and short.error is None
    assert (report.kernel_calls, report.native_calls, codes(report)) == (5, {"slower": 5}, [])
    assert (pace.calls["sage"].count(128), pace.calls["sage"].count(7)) == (5 + 3, 3)  # clear after two rounds
    assert [" ".join(line.split()) for line in str(report).splitlines()] == [
        "Attention calls: 5 by sage, 5 by native (slower: 5)",
        "batch x queries x keys kernel kernel ms native ms error calls",
        "2 x 128 x 128, 2 heads of 64, bfloat16 sage 1.000 10.000 0.0000 5",
        "2 x 128 x 7, 2 heads of 64, bfloat16 native 20.000 10.000 - 5",
        "not sage: it is slower, at 20.00 ms against 10.00 ms",
        "Attention time saved: -138.0 ms of 100.0 ms (-138%), after 183.0 ms of measuring",
    ]
    assert json.loads(json.dumps(kerneldoctor.document(report)))["choices"][0]["kernel"] == "sage"


def test_the_real_clock_tells_a_slow_kernel(monkeypatch):
    real = dispatch.sageattn if backend("sage").apply(Layer()).ok else None
    monkeypatch.setattr(dispatch, "sageattn", lambda **arguments: time.sleep(0.2) or real(**arguments))
    layer, report = tuned()
    layer(*qkv(queries=1024, keys=1024))
    assert report.choices[0].kernel == "native" and report.choices[0].kernel_ms >= 200


def test_a_named_backend_stays_as_asked(pace):
    pace.ms["sage"] = lambda keys: 20
    for chosen, options in [(backend("sage"), {}), (backend("sage", best=True), {"tune": False})]:
        report = chosen.apply(layer := Layer(), **options)
        layer(*qkv())
        assert (report.kernel_calls, report.choices) == (1, ())
        first, _, row, last = str(report).splitlines()
        assert (first, row.split()[-5:]) == (
            "Attention calls: 1 by sage, 0 by native",
            ["sage", "-", "-", "0.0000", "1"],
        )
        assert last == "Attention time saved: not measured, since nothing was timed"
    assert (len(pace.calls["sage"]), pace.timed) == (2, 0)
    with pytest.raises(TypeError, match="tune"):
        backend("sage").apply(layer, tune="no")


def test_a_lead_within_the_noise_is_none_and_is_not_stored(pace):
    times = iter([5, 5, 13, 6, 12, 7, 11])
    pace.ms["sage"] = lambda keys: next(times)
    layer, report = tuned()
    layer(*qkv())
    assert report.choices[0].kernel == "native" and report.choices[0].kernel_ms < report.choices[0].native_ms
    assert "not clearly faster" in report.choices[0].lost["sage"] and not stored().exists()


def test_a_steady_tie_ends_early_and_is_stored(pace):
    pace.ms["sage"] = lambda keys: 9.9
    layer, report = tuned()
    layer(*qkv())
    assert (report.choices[0].kernel, len(pace.calls["sage"]), stored().exists()) == ("native", 4, True)


@pytest.mark.parametrize(("options", "winner"), [({}, "native"), ({"verify": False}, "sage")])
def test_the_checks_count_against_a_kernel(options, winner, pace):
    pace.ms["sage"], pace.check_ms = (lambda keys: 8.5), 1.6
    report = backend("sage").apply(layer := Layer(), tune=True, **options)
    layer(*qkv())
    assert report.choices[0].kernel == winner
    assert report.choices[0].kernel_ms == pytest.approx(8.5 if options else 8.5 + 1.6 + 1.6 / 16)


@pytest.mark.parametrize("options", [{}, {"attn_mask": key_mask("111110000")}])
@pytest.mark.parametrize("patched", [False, True])
def test_a_short_call_is_not_raced_and_then_skips_the_guard(patched, options, pace, monkeypatch):
    pace.ms["native"], pace.ms["sage"] = (lambda keys: 0.9), (lambda keys: 0.1)
    run = torch.nn.functional.scaled_dot_product_attention if patched else Layer()
    tensors = [x.transpose(1, 2) if patched else x for x in qkv()]
    expected = run(*tensors, **options)
    with backend("sage").patch_sdpa(tune=True) if patched else backend("sage").apply(run, tune=True) as report:
        run = torch.nn.functional.scaled_dot_product_attention if patched else run
        run(*tensors, **options)
        monkeypatch.delattr("kerneldoctor.attention.guard.Guard.attend")
        assert torch.equal(run(*tensors, **options), expected)
    assert (pace.calls["sage"], report.native_calls, codes(report)) == ([], {"slower": 2}, [])
    assert "under 1 ms" in report.choices[0].lost["sage"]


@pytest.mark.parametrize(("key_heads", "raced"), [(24, 4), (8, 2), (3, 1)])
@pytest.mark.parametrize("mask", [None, key_mask("111110000").expand(2, 24, 5, 9)], ids=["", "padded"])
def test_a_long_call_is_raced_on_a_few_heads(mask, key_heads, raced, pace):
    pace.ms["native"], pace.ms["sage"], pace.all_heads = (lambda keys: 200), (lambda keys: 150), key_heads
    layer, report = tuned()
    tensors = qkv(heads=24, key_heads=key_heads)
    close(layer(*tensors, mask, enable_gqa=True), reference(*tensors, mask, enable_gqa=True))
    assert pace.heads["sage"] == [raced] * 3 + [key_heads] and pace.heads["native"].count(key_heads) == 2
    assert report.choices[0].times_ms == pytest.approx({"native": 200, "sage": 150})


@pytest.mark.parametrize(
    ("arch", "queries", "raced"), [("sm_90", 128, False), ("sm_90", 16, True), ("sm_89", 128, True)]
)
def test_a_kernel_that_is_far_behind_on_this_gpu_is_not_raced(arch, queries, raced, pace):
    best = backend("native", arch, best=True)
    best.find_rivals = lambda: ("_native_flash", "sage")
    report = best.apply(layer := Layer())
    layer(*qkv(queries=queries))
    assert set(report.choices[0].times_ms) == {"native", "sage", *(["_native_flash"] if raced else [])}
    assert ("not _native_flash: it is known to be far slower on this GPU" in str(report)) != raced


def test_each_decision_is_logged(pace, caplog):
    pace.ms["sage"] = lambda keys: 20
    layer, _ = tuned()
    with caplog.at_level("INFO", "kerneldoctor"):
        layer(*qkv()), layer(*qkv())
    (line,) = caplog.messages
    assert line.startswith("native serves 2 x 5 x 9") and "not sage: it is slower" in line


def test_lengths_within_a_factor_of_two_share_a_decision(pace):
    layer, report = tuned()
    for keys in (9, 12, 16, 17):
        close(layer(*qkv(keys=keys)), reference(*qkv(keys=keys)))
    assert [(choice.keys, choice.calls) for choice in report.choices] == [(9, 3), (17, 1)]


@pytest.mark.parametrize(("flash", "winner"), [(0.5, "flash"), (1.01, "flash"), (2, "sage")])
def test_rivals_compete_and_an_exact_one_wins_a_tie(flash, winner, pace):
    pace.ms["flash"] = lambda keys: flash
    best = backend("sage", best=True)
    best.find_rivals = lambda: ("flash", "sage", "xformers")  # the last cannot be imported
    report = best.apply(layer := Layer())
    layer(*qkv())
    layer(*qkv(size=160))  # beyond Sage
    assert [choice.kernel for choice in report.choices] == [winner, "flash"]
    assert report.calls_by_backend == ({"sage": 1, "flash": 1} if winner == "sage" else {"sage": 0, "flash": 2})


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("sage", {"queries": 200, "keys": 200}, {"is_causal": True}),
        ("sage", {"heads": 4, "key_heads": 2}, {"enable_gqa": True, "scale": 0.5}),
        ("sage", {}, {"attn_mask": key_mask("110011111", "011110001")}),
        ("sage", {}, {"attn_mask": key_mask("110011111", "011110001").repeat(1, 2, 5, 1)}),
        ("_native_math", {"queries": 200}, {"attn_mask": torch.randn(200, 9).bfloat16()}),
        ("_native_math", {"dtype": torch.float32}, {}),
    ],
)
def test_a_right_kernel_passes_with_every_option(name, shape, options, pace):
    layer, report = tuned(name=name)
    for _ in range(4):
        close(layer(*qkv(**shape), **options), reference(*qkv(**shape), **options))
    assert (report.kernel_calls, codes(report)) == (4, [])


def test_calls_that_cannot_be_checked_get_only_an_exact_kernel(pace):
    for name, served in [("flash", 1), ("sage", 0)]:
        layer, report = tuned(name=name)
        layer(*(tensor.requires_grad_() for tensor in qkv())).sum().backward()
        assert (report.kernel_calls, report.choices) == (served, ())


SECOND = """
import json
from tests.adapter.test_tuning import *
from tests.support.paced import Pace
pace = Pace(setattr)
pace.ms["sage"] = lambda keys: 20 if keys > 64 else 1  # the other way round, if it were timed
model, inputs = long_wan()
_, report = tuned(model)
models.forward(model, inputs)
print(json.dumps([pace.calls["sage"], pace.timed, [[c.kernel, c.remembered, c.error is None] for c in report.choices]]))
"""


def test_a_second_process_times_nothing_and_still_checks(pace):
    pace.ms["sage"] = lambda keys: 1 if keys > 64 else 20
    model, inputs = long_wan()
    models.forward(tuned(model)[0], inputs)
    assert json.loads(stored().read_text())["format"] == 1
    assert sys.platform == "win32" or stored().stat().st_mode & 0o044 == 0o044
    env = {"PYTHONPATH": STANDINS, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": torch.get_num_threads()}
    result = envs.run(sys.executable, "-c", SECOND, env=env, cwd=envs.ROOT)
    assert json.loads(result.stdout) == [[128], 0, [["sage", True, False], ["native", True, True]]], result.stderr


def test_another_gpu_or_build_is_timed_again(pace, monkeypatch, tmp_path):
    def remembered(arch="sm_89"):
        layer, report = tuned(arch=arch)
        layer(*qkv())
        return report.choices[0].remembered

    info = tmp_path / "sageattention-2.2.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: sageattention\nVersion: 2.2.0\n")
    (info / "RECORD").write_text("sageattention/_fused.so,sha256=one,1\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert [remembered(), remembered(), remembered("sm_86")] == [False, True, False]
    (info / "RECORD").write_text("sageattention/_fused.so,sha256=two,1\n")
    assert [remembered(), remembered()] == [False, True]


@pytest.mark.parametrize("text", ['{"format": 1, "sett', '{"format": 2}', '{"format": 1, "settings": {"a": 1}}'])
def test_a_store_that_cannot_be_read_is_reported_and_kept(text, pace):
    stored().parent.mkdir()
    stored().write_text(text)
    layer, report = tuned()
    layer(*qkv())
    assert (report.kernel_calls, codes(report), stored().read_text()) == (1, ["store-damaged"], text)
    timed = pace.timed
    tuned()[0](*qkv())
    assert pace.timed == timed


def test_no_memory_ends_the_measuring_and_not_the_job(pace):
    layer, report = tuned()
    pace.error = torch.OutOfMemoryError("full")
    for _ in range(2):
        close(layer(*qkv()), reference(*qkv()))
    assert (len(pace.calls["sage"]), report.native_calls, stored().exists()) == (1, {"unchecked": 2}, False)


def test_a_kernel_that_raises_loses_and_is_timed_again_at_the_next_start(pace):
    layer, report = tuned()
    pace.error = RuntimeError("no kernel image is available")
    close(layer(*qkv()), reference(*qkv()))
    assert (report.native_calls, stored().exists()) == ({"error": 1}, False)
    assert "no kernel image" in report.findings[0].message


def test_a_rival_that_raised_races_again_at_the_next_start(pace):
    best = backend("native", best=True)
    best.find_rivals = lambda: ("flash",)
    winners = []
    for pace.error in (RuntimeError("the compiler's cache is locked"), None, None):
        with best.apply(layer := Layer()) as report:
            layer(*qkv())
        winners.append((report.choices[0].kernel, report.choices[0].remembered))
    assert winners == [("native", False), ("flash", False), ("flash", True)]


def test_threads_measure_a_kind_once(pace):
    layer, report = tuned()
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: layer(*qkv()), range(40)))
    assert all(torch.equal(out, reference(*qkv())) for out in outputs)
    assert [choice.calls for choice in report.choices] == [40] and len(pace.calls["sage"]) <= 40 + 8


def test_it_holds_under_offload_and_in_copies(pace):
    import accelerate

    model, inputs = models.tiny_flux()
    expected = models.forward(model, inputs)
    _, report = tuned(model)
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    accelerate.cpu_offload(model, "cpu")
    for each in (model, *twins):
        pace.spoil_in(each.single_transformer_blocks[0], float("nan"))
        close(models.forward(each, inputs), expected)
    assert report.kernel_calls == 1 and "single_transformer_blocks.0.attn" in report.findings[0].message


@pytest.mark.parametrize(("whole", "tune"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("build", [models.tiny_qwen, models.tiny_sd3])
def test_compiled_layers_are_told_apart_and_nothing_is_compiled_again(build, whole, tune, pace):
    from torch._dynamo.testing import CompileCounterWithBackend

    def run(faulty):
        torch.compiler.reset()
        graphs = CompileCounterWithBackend("eager")
        model, inputs = build()
        marker = model.transformer_blocks[1].attn.to_v.bias.data.fill_(30)  # the kernel cannot see who calls it
        expected = models.forward(model, inputs)
        pace.spoil_values_over(float(marker[0]) - 10 if faulty else float("inf"))
        with backend("sage").patch_sdpa(model, tune=tune) as report:
            for block in () if whole else model.transformer_blocks:
                block.compile(backend=graphs)
            runner = torch.compile(model, backend=graphs) if whole else model
            for _ in range(5):
                close(models.forward(runner, inputs), expected, 0.05)
        return graphs.frame_count, report

    (plain, sound), (count, report) = run(False), run(True)
    assert (count, report.kernel_calls, report.native_calls) == (plain, sound.kernel_calls - 5, {"wrong-output": 5})
    assert "Model.transformer_blocks.1.attn," in report.findings[0].message


def test_cudnn_gets_whole_tensors_without_copies(monkeypatch):
    from kerneldoctor.attention import callers
    from kerneldoctor.attention.call import Call

    def copies(*tensors):
        given = []
        callers.sdpa_cudnn(lambda *seen, **options: given.extend(seen) or seen[0], Call(*tensors))
        return [one.data_ptr() != other.data_ptr() for one, other in zip(given, tensors, strict=True)]

    query, key, value = qkv()
    assert copies(query, key, value) == [False] * 3
    assert copies(query, key[:1].expand_as(key), value) == copies(query.requires_grad_(), key, value) == [True] * 3


def test_torchs_kernels_compete_without_switching_any_off_for_other_threads(pace, monkeypatch):
    switched = []
    monkeypatch.setattr(torch._C, "_set_sdp_use_math", switched.append)
    best = backend("native", best=True)
    best.find_rivals = lambda: ("_native_cudnn", "_native_flash", "_native_efficient")
    report = best.apply(layer := Layer())
    close(layer(*qkv()), reference(*qkv()))
    assert (set(report.choices[0].times_ms), switched, codes(report)) == ({"native", "_native_flash"}, [], [])


@pytest.mark.parametrize("name", ["_native_cudnn", "_native_flash", "_native_efficient"])
def test_torchs_operators_take_these_arguments(name, monkeypatch):
    from kerneldoctor.attention import callers
    from kerneldoctor.attention.call import Call

    call = Call(*qkv(device="meta"), scale=0.5)
    torch.backends.cuda.SDPAParams(*call[:3], None, 0.0, False, False)
    monkeypatch.setattr(callers, "_require", lambda check, *rest: getattr(torch.backends.cuda, check))
    assert callers.BY_BACKEND[name].run(call).shape == call.query.shape


def test_padding_that_takes_more_launches_or_keeps_more_keys_is_timed_again(pace):
    layer, report = tuned()
    for rows in [("111000000",) * 2, ("111100000",) * 2, ("111000000", "111100000"), ("111111100",) * 2]:
        layer(*qkv(), key_mask(*rows))
    assert [choice.calls for choice in report.choices] == [2, 1, 1]


def test_where_only_a_rival_could_take_a_call_and_loses_the_backends_own_reason_is_given(pace):
    best = backend("sage", best=True)
    best.find_rivals = lambda: ("_native_efficient",)
    report = best.apply(layer := Layer())
    for _ in range(2):
        layer(*qkv(dtype=torch.float32))
    assert (report.native_calls, codes(report)) == ({"dtype": 2}, ["dtype-unsupported"])
