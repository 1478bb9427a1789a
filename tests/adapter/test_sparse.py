"""The sparse backend, with stand-ins of known error and speed. sparse_pipelines.py has kitchen's own reference."""

import copy
import importlib
import pickle

import pytest

import kerneldoctor
from kerneldoctor import catalogue
from tests.adapter.helpers import Layer, backend, close, codes, diffusers, models, qkv, reference, torch
from tests.adapter.test_streams import best_of, capture
from tests.support import kitchen

pytestmark = pytest.mark.torch
LONG = {"batch": 1, "queries": 128, "keys": 128}
EASY, HARD, HOPELESS = 0.004, 0.02, 0.1  # each over the share that is kept


@pytest.fixture(autouse=True)
def sol(pace, monkeypatch):
    """Calls of 128 tokens are long. The error is `sol.difficulty / share`; dense Sage takes 5 ms, and 16% takes 2.6."""
    monkeypatch.syspath_prepend(kitchen.real())
    facts = catalogue.sparse()._replace(from_tokens=128)
    monkeypatch.setattr(catalogue, "sparse", lambda: facts)
    pace.difficulty, pace.ms["sage"], pace.ms["sparse"] = EASY, (lambda keys: 5), (lambda share: 1 + 10 * share)
    stand_in = pace.sparse(lambda share: pace.difficulty / share)
    monkeypatch.setattr(importlib.import_module("comfy_kitchen"), "sol_attn", stand_in)
    return pace


def sparse():
    chosen = backend("sparse")
    chosen.find_rivals = lambda: ("sage",)
    return chosen


def error_of(layer, **options):
    expected = reference(*qkv(**LONG), **options).float()
    return float((layer(*qkv(**LONG), **options) - expected).norm() / expected.norm())


class Pipe:
    """Three layers under a real scheduler. `difficulty(layer, step)` sets the stand-in's error."""

    def __init__(self, sol, difficulty=lambda layer, step: (EASY, HARD, HOPELESS)[layer]):
        self.transformer = torch.nn.ModuleList(Layer() for _ in range(3))
        self.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        self.components = {"transformer": self.transformer}
        self.sol, self.difficulty = sol, difficulty

    def __call__(self, steps, passes=1):
        """Each call's error, by step."""
        self.scheduler.set_timesteps(steps)
        errors = []
        for step, timestep in enumerate(self.scheduler.timesteps):
            errors.append([])
            for place, layer in list(enumerate(self.transformer)) * passes:
                self.sol.difficulty = self.difficulty(place, step)
                errors[-1].append(round(error_of(layer), 2))
            self.scheduler.step(torch.zeros(1), timestep, torch.zeros(1))
        return errors


def test_each_layer_ends_at_the_sparsest_setting_within_its_limit(sol):
    report = sparse().apply(pipe := Pipe(sol))
    assert pipe(10) == [[0, 0, 0]] * 2 + [[0.05, 0.07, 0]] * 8
    assert report.sparse_layers == {"sparse 8%": 1, "sparse 30%": 1, "dense": 1}
    assert (report.calls_by_backend, report.native_calls) == ({"sparse": 16, "sage": 14}, {})
    assert sol.calls["sparse"][-14:] == [0.08, 0.3] * 7  # a layer stays where it ended
    *_, layers, saved = str(report).splitlines()
    assert layers.startswith("Sparse layers: 1 at 8%, 1 at 30%, 1 dense; largest error 0.06")
    measuring = sum(choice.measuring_ms for choice in report.choices)
    assert saved.startswith(f"Attention time saved: {14 * 5 + 8 * 8.2 + 8 * 6 - measuring:.1f} ms of 300.0 ms")


def test_a_layer_that_turns_hard_late_is_caught_in_that_call(sol):
    sparse().apply(pipe := Pipe(sol, lambda layer, step: HARD if (layer, step) == (0, 8) else EASY), max_error=0.08)
    assert [errors[0] for errors in pipe(10)] == [0, 0, *[0.05] * 6, 0.07, 0.01]


def test_a_sparser_setting_is_tried_again_seldom(sol):
    report = sparse().apply(layer := Layer(), tune=False)
    sol.difficulty = HARD
    assert all(error_of(layer) < 0.1 for _ in range(300))
    assert 0 < len(sol.calls["sparse"]) - 302 < 0.02 * 300
    sol.difficulty = EASY
    for _ in range(120):
        error_of(layer)
    assert report.sparse_layers == {"sparse 8%": 1}


def test_a_second_run_gives_the_same_bits_where_the_sample_decides(sol, monkeypatch):
    def uneven(q, k, v, topk_ratio, scale, **options):
        """So near the limit that it depends on which queries are drawn."""
        return reference(q, k, v) * (1 - (torch.arange(1, 129) % 2 * 0.0105 / topk_ratio)[:, None, None]).bfloat16()

    monkeypatch.setattr("comfy_kitchen.sol_attn", uneven)
    report = sparse().apply(pipe := Pipe(sol), tune=False)
    first = pipe(12)
    assert len({error for errors in first[2:] for error in errors}) > 1, first
    assert pipe(12) == first and report.kernel_calls == 2 * 3 * 10


@pytest.mark.parametrize(
    ("steps", "dense_steps", "dense"), [(20, 0.2, 4), (2, 0.2, 1), (10, 0.5, 5), (10, 3, 3), (5, 0, 0), (3, 1.0, 3)]
)
def test_the_first_steps_stay_dense_in_every_run(steps, dense_steps, dense, sol):
    report = sparse().apply(pipe := Pipe(sol), dense_steps=dense_steps)
    for _ in range(2):
        assert [bool(errors[0]) for errors in pipe(steps, 2)] == [False] * dense + [True] * (steps - dense)
    assert "scheduler" not in str(report)
    report.undo()
    assert not any(map(any, pipe(steps))) and "step" not in vars(pipe.scheduler)


def test_with_no_scheduler_and_no_known_text_the_report_says_so():
    report = sparse().apply(layer := Layer())
    assert error_of(layer) > 0.04
    assert "no scheduler to follow" in str(report) and "keeps no rows exact" in str(report)


@pytest.mark.parametrize(
    "options",
    [{"max_error": 0}, {"max_error": "0.1"}, {"max_error": torch.nan}, {"dense_steps": 1.5}, {"dense_steps": -1}],
)
def test_options_that_make_no_sense_are_refused(options):
    with pytest.raises(kerneldoctor.UsageError, match=next(iter(options))):
        sparse().apply(Layer(), **options)


def test_only_settings_that_beat_the_dense_kernel_serve_and_that_is_stored(sol):
    sol.ms["sage"], sol.ms["native"], sol.difficulty = (lambda keys: 3), (lambda keys: 100), HARD
    sol.all_heads = 8
    for remembered in (False, True):
        report = sparse().apply(layer := Layer())
        layer(*qkv(**LONG, heads=8))
        assert (report.sparse_layers, report.choices[1].remembered) == ({"dense": 1}, remembered)
    assert "not sparse 30%: it is slower" in str(report) and set(sol.heads["sparse"]) == {8}


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"queries": 127, "keys": 127}, {}),
        ({"keys": 64}, {}),
        ({}, {"attn_mask": torch.ones(128, 128).tril().bool()}),
        ({}, {"is_causal": True}),
        ({"size": 32}, {}),
    ],
)
def test_other_calls_go_to_the_dense_choice_without_a_try(shape, options, sol):
    sparse().apply(layer := Layer())
    tensors = qkv(**LONG | shape)
    close(layer(*tensors, **options), reference(*tensors, **options))
    assert sol.calls["sparse"] == []


def test_in_a_captured_graph_it_stays_dense_with_a_finding(sol):
    report = sparse().apply(layer := Layer(), tune=False)
    error_of(layer)
    with capture():
        assert error_of(layer) == 0
    assert "in a CUDA graph" in report.findings[-1].message


@pytest.mark.parametrize("fault", [RuntimeError("no kernel image"), torch.OutOfMemoryError("full"), None])
def test_where_it_fails_the_call_is_dense(fault, monkeypatch):
    def broken(q, *rest, **options):
        if fault:
            raise fault
        return q * torch.nan

    monkeypatch.setattr("comfy_kitchen.sol_attn", broken)
    report = sparse().apply(layer := Layer(), tune=False)
    assert error_of(layer) == 0 and report.kernel_calls == 0
    assert ("call-unsupported" if fault else "wrong-output") in codes(report)


def test_an_old_torch_is_told_that_a_newer_one_helps(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.11.0+cu130")
    report = sparse().apply(layer := Layer())
    error_of(layer)
    assert "faster with torch 2.14" in str(report)


def test_best_never_takes_it_and_says_where_it_would_help(sol):
    report = best_of("sage", "flash").apply(layer := Layer())
    layer(*qkv())
    assert "sparse" not in str(report)
    error_of(layer)
    assert sum('ensure_backend("sparse")' in line for line in str(report).splitlines()) == 1
    assert sol.calls["sparse"] == []


def long_wan():
    model, inputs = models.tiny_wan()
    inputs["hidden_states"] = inputs["hidden_states"].repeat(1, 1, 1, 4, 4)
    return model, inputs


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


def offloaded(model):
    return importlib.import_module("accelerate").cpu_offload(model, "cpu")


@pytest.mark.parametrize("change", [compiled, offloaded, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_it_holds_compiled_offloaded_and_in_copies(change, sol):
    model, inputs = long_wan()
    expected = models.forward(model, inputs)
    report = sparse().apply(model, tune=False, max_error=0.04)
    close(models.forward(change(model), inputs), expected, 0.05)
    assert sol.calls["sparse"] == [0.08, 0.16] and "rows exact" not in str(report)


def test_a_second_pipeline_that_shares_the_model_goes_by_its_own_scheduler(sol):
    first, second = Pipe(sol), Pipe(sol)
    second.transformer = first.transformer
    sparse().apply(first)
    expected = first(5)
    first.scheduler.set_timesteps(5)  # a run that is interrupted after its dense step
    first.scheduler.step(torch.zeros(1), first.scheduler.timesteps[0], torch.zeros(1))
    assert second(5) == second(5) == expected and expected[:2] == [[0, 0, 0], [0.05, 0.07, 0]]


def test_a_lost_head_is_not_returned_however_quiet_it_is(monkeypatch):
    monkeypatch.setattr("comfy_kitchen.sol_attn", lambda *x, **rest: reference(*x).index_fill(2, torch.tensor(0), 0))
    report = sparse().apply(layer := Layer(), tune=False)
    query, key, value = qkv(**LONG, heads=40)
    value[:, :, 0] *= 0.3
    assert torch.equal(layer(query, key, value), reference(query, key, value))
    assert "1 dense; no setting kept within max_error" in str(report)
