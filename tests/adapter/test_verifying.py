"""The checks of a kernel's output, named and tuned, with stand-ins that go wrong."""

import functools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.adapter.helpers import Layer, backend, close, codes, dispatch, key_mask, models, qkv, reference, torch
from tests.support import rounding
from tests.support.paced import Pace

pytestmark = pytest.mark.torch
named_and_tuned = pytest.mark.parametrize("tune", [False, True], ids=["named", "tuned"])


def applied(name="sage", model=None, **options):
    model = Layer() if model is None else model
    report = backend(name).apply(model, **options)
    assert report.ok, report.findings
    return model, report


def is_right(layer, **shape):
    return torch.equal(layer(*qkv(**shape)), reference(*qkv(**shape)))


def setting(index, value):
    def spoil(out):
        out = out.clone()
        out[index] = value(out[index]) if callable(value) else value
        return out

    return spoil


ALL = slice(None)
GROSS = {
    "NaN in one row": setting((0, 501), torch.nan),
    "infinity in one place": setting((0, 7, 3, 1), -torch.inf),
    "32 rows at 30000": setting((ALL, slice(300, 332)), 30000),
}
SUBTLE = {
    "half of each tile zero": setting((ALL, torch.arange(1024) % 64 >= 32), 0),
    "one head of 24 off by 30%": setting((ALL, ALL, 17), lambda head: 1.3 * head),
    "one head of one sample zero": setting((1, ALL, 5), 0),
    "a scale": lambda out: 0.9 * out,
}
WIDE = {"queries": 1024, "keys": 16, "heads": 24, "size": 8}


@named_and_tuned
@pytest.mark.parametrize("fault", GROSS)
def test_no_gross_fault_of_an_8_bit_kernel_is_ever_returned(fault, tune, pace):
    layer, report = applied(tune=tune)
    for step in range(1, 21):
        pace.factor = GROSS[fault] if step >= 18 else 1
        assert is_right(layer, **WIDE)
    assert (report.kernel_calls, report.native_calls, codes(report)) == (17, {"wrong-output": 3}, ["wrong-output"])


@named_and_tuned
@pytest.mark.parametrize("name", ["sage", "flash"])
@pytest.mark.parametrize("fault", [*GROSS, *SUBTLE])
def test_a_first_call_is_compared(fault, name, tune, pace):
    layer, report = applied(name, tune=tune)
    pace.factor = {**GROSS, **SUBTLE}[fault]
    assert is_right(layer, **WIDE)
    assert (report.kernel_calls, codes(report)) == (0, ["wrong-output"])


@named_and_tuned
def test_a_new_length_in_a_known_bucket_is_compared_and_so_is_new_padding(tune, pace):
    model, report = applied(model=torch.nn.ModuleList([Layer(), Layer()]), tune=tune)
    assert is_right(model[0], keys=9)
    model[1](*qkv(), key_mask("111111100"))
    pace.factor = 0.5
    assert is_right(model[0], keys=10)
    mask = key_mask("111111000")
    close(model[1](*qkv(), mask), reference(*qkv(), mask), tolerance=0)
    assert (report.kernel_calls, codes(report)) == (2, ["wrong-output"] * 2)


def test_decoding_is_one_shape(pace):
    layer, _ = applied("flash")
    for keys in range(1, 33):
        layer(*qkv(queries=1, keys=keys))
    assert pace.comparisons == pace.checks == 3


@named_and_tuned
@pytest.mark.parametrize("name", ["sage", "flash"])
def test_comparing_never_thins_out(name, tune, pace):
    layer, report = applied(name, tune=tune)
    tensors = qkv()
    for _ in range(2000):
        layer(*tensors)
    assert 2000 / 16 <= pace.comparisons <= 2000 / 14
    pace.factor = 0.5
    wrong = [not is_right(layer) for _ in range(40)]
    assert not any(wrong[15:]) and codes(report) == ["wrong-output"]


@pytest.mark.parametrize("passes", [2, 3, 4])
@pytest.mark.parametrize("bad", [0, 1])
def test_a_fault_in_one_pass_of_a_guided_step_is_found(passes, bad, pace):
    layer, report = applied()
    for call in range(100):
        pace.factor = 0.5 if call % passes == bad and call else 1
        layer(*qkv())
    assert codes(report) == ["wrong-output"]


def test_after_a_fault_in_one_layer_the_others_are_compared_at_once(pace):
    model, _ = applied(model=torch.nn.ModuleList([Layer(), Layer()]))
    assert all(map(is_right, model))
    pace.factor = 0.5
    assert is_right(model[0], keys=4) and is_right(model[1])


def test_the_next_exact_kernel_computes_it_again_and_keeps_the_layer(pace):
    pace.ms["flash"], pace.faulty = (lambda keys: 5), {"sage"}
    best = backend("sage", best=True)
    best.find_rivals = lambda: ("flash",)
    report = best.apply(layer := Layer())
    for factor in (1, 1, torch.nan, 1, 1):
        pace.factor = factor
        assert is_right(layer)
    assert (report.calls_by_backend, report.native_calls) == ({"sage": 2, "flash": 3}, {})
    assert codes(report) == ["wrong-output"] and report.choices[0].fallbacks == 3


def test_where_the_exact_kernel_is_wrong_too_native_attention_serves(pace):
    pace.ms["flash"] = lambda keys: 5
    best = backend("sage", best=True)
    best.find_rivals = lambda: ("flash",)
    report = best.apply(layer := Layer())
    pace.factor = torch.nan
    assert is_right(layer) and is_right(layer)
    assert (report.native_calls, codes(report)) == ({"wrong-output": 2}, ["wrong-output"] * 2)


@named_and_tuned
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("first", [True, False])
def test_a_nan_that_came_in_is_no_kernels_fault(first, place, tune, pace):
    layer, report = applied(tune=tune)
    shape = {"queries": 1000, "keys": 64}  # with fewer than a CPU's vector holds, torch answers NaN with 0
    assert first or is_right(layer, **shape)
    tensors = qkv(**shape)
    tensors[place][0, 41] = torch.nan
    assert layer(*tensors).isnan().any() and is_right(layer, **shape)
    assert (report.kernel_calls, report.native_calls) == (2 - first, {"unchecked": 1})
    assert "wrong-output" not in codes(report)


@named_and_tuned
def test_verify_false_checks_nothing(tune, pace):
    layer, report = applied(tune=tune, verify=False)
    pace.factor = torch.nan
    assert layer(*qkv()).isnan().all() and (pace.checks, codes(report)) == (0, [])
    with pytest.raises(TypeError, match="verify"):
        backend("sage").patch_sdpa(verify="no")


def test_torchs_own_kernels_are_not_checked(pace):
    layer, report = applied("_native_flash")
    layer(*qkv())
    assert (report.kernel_calls, pace.checks) == (1, 0)


def test_no_memory_for_a_check_means_native_attention(pace, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError("full")

    layer, report = applied()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "stack", full)
        assert is_right(layer)
    assert is_right(layer)
    assert (report.kernel_calls, report.native_calls) == (1, {"unchecked": 1})


def test_an_8_bit_kernel_gets_no_call_that_cannot_be_checked(sage_calls):
    for verify, served in [(True, 0), (False, 1)]:
        layer, report = applied(verify=verify)
        layer(*qkv(), attention_kwargs={"return_lse": False})
        assert report.kernel_calls == served


@named_and_tuned
@pytest.mark.parametrize(
    ("build", "layer"),
    [
        (models.tiny_qwen, "QwenImageTransformer2DModel.transformer_blocks.1.attn"),
        (models.tiny_sd3, "SD3Transformer2DModel.transformer_blocks.1.attn"),
    ],
)
@pytest.mark.parametrize("fault", [float("nan"), 1.2])
def test_a_layer_in_which_a_kernel_fails_is_lost_alone(build, layer, fault, tune, pace):
    model, inputs = build()
    model.set_attn_processor(next(iter(model.attn_processors.values())))  # one for all, which must not matter
    expected, count = models.forward(model, inputs), len(model.transformer_blocks)
    pace.spoil_in(model.transformer_blocks[1], fault)
    with backend("sage").patch_sdpa(model, tune=tune) as report:
        for _ in range(6):
            close(models.forward(model, inputs), expected)
    assert (report.kernel_calls, report.native_calls) == (6 * (count - 1), {"wrong-output": 6})
    assert codes(report) == ["wrong-output"] and layer in report.findings[0].message
    assert layer in str(report) and f"{6 * (count - 1)} of {6 * count}" in str(report)


def test_the_memory_for_a_check_does_not_grow_with_the_length():
    from torch.utils._python_dispatch import TorchDispatchMode

    from kerneldoctor.attention import kernels, masks, verifier
    from kerneldoctor.attention.call import Call

    class Allocations(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            results = function(*args, **kwargs or {})
            for result in () if function.is_view else results if isinstance(results, tuple) else [results]:
                self.largest = max(self.largest, result.nbytes if torch.is_tensor(result) else 0)
            return results

    def largest(length, causal):
        query, key, value = qkv(1, length, length, 1)
        exact = verifier.Reference(kernels.load("native"), masks.NO_MASK, random.Random(0))
        with Allocations() as seen:
            verifier.measure(Call(query, key, value, causal=causal), value, exact)
        return seen.largest

    for causal in (False, True):
        assert 0 < largest(1 << 16, causal) <= largest(1 << 14, causal)


FAULTS = {  # and whether it takes a whole head
    "NaN": (lambda pick: setting(pick[:2], torch.nan), False),
    "huge": (lambda pick: setting(pick, 30000), False),
    "rows": (lambda pick: setting((ALL, slice(pick[1], None, 2)), 0), False),
    "head": (lambda pick: setting((pick[0], ALL, pick[2]), 0), True),
    "sample": (lambda pick: setting(pick[0], 0), True),
    "scale": (lambda pick: lambda out: out * 0.7, True),
}
SHAPES = st.fixed_dictionaries(
    {
        "batch": st.integers(1, 3),
        "queries": st.integers(1, 200),
        "keys": st.integers(1, 100),
        "heads": st.integers(1, 12),
        "size": st.sampled_from([16, 40, 64]),
        "dtype": st.sampled_from([torch.float16, torch.bfloat16]),
    }
)


@settings(max_examples=60)
@given(st.lists(SHAPES, min_size=1, max_size=3), st.sampled_from([None, *FAULTS]), st.booleans(), st.integers(0, 999))
def test_faults_at_random_calls_and_shapes(shapes, fault, tune, seed):
    chance = random.Random(seed)
    begins, wrong = chance.randrange(24), []
    with pytest.MonkeyPatch.context() as patch:
        backend("sage").apply(Layer())
        patch.setattr(dispatch, "sageattn", rounding.sageattn)
        pace = Pace(patch.setattr)
        layer, report = applied(tune=tune)
        cases = [(tensors := qkv(**shape), reference(*tensors).float()) for shape in shapes]
        before = torch.get_rng_state(), random.getstate()
        for call in range(42):
            tensors, expected = chance.choice(cases)
            if fault and call >= begins:
                pace.factor = FAULTS[fault][0](tuple(map(chance.randrange, expected.shape[:3])))
            out = layer(*tensors).float()
            assert out.abs().max() <= 1.25 * tensors[2].abs().max().float()
            if ((out - expected).norm(dim=(1, 3)) / expected.norm(dim=(1, 3))).max() > 0.2:
                wrong.append(call)
        assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    if fault is None:
        assert (report.kernel_calls, report.findings, wrong) == (42, (), [])
    elif FAULTS[fault][1]:
        assert max(wrong, default=0) < begins + 16 and codes(report) == ["wrong-output"]


def grads_of(layer, run, frozen=False):
    """Of an input that bypasses attention too, so that there is a backward pass even if attention's are frozen."""
    tensors = [x.requires_grad_(not frozen) for x in qkv()]
    gain = torch.ones((), requires_grad=True)
    out = run(lambda gain, *given: (gain * layer(*given).float()).square(), gain, *tensors)
    out.sum().backward()
    return out.detach(), gain.grad, *([] if frozen else [tensors[1].grad])


class OwnCheckpoint(torch.autograd.Function):
    """As DeepSpeed and older diffusion code have."""

    @staticmethod
    def forward(ctx, function, *tensors):
        ctx.function = function
        ctx.save_for_backward(*tensors)
        with torch.no_grad():
            return function(*tensors)

    @staticmethod
    def backward(ctx, grad):
        tensors = [x.detach().requires_grad_(x.requires_grad) for x in ctx.saved_tensors]
        with torch.enable_grad():
            ctx.function(*tensors).backward(grad)
        return None, *(x.grad for x in tensors)


CHECKPOINTS = {
    "reentrant": lambda *given: torch.utils.checkpoint.checkpoint(*given, use_reentrant=True),
    "not reentrant": lambda *given: torch.utils.checkpoint.checkpoint(*given, use_reentrant=False),
    "a library's own": OwnCheckpoint.apply,
}


@named_and_tuned
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("how", CHECKPOINTS)
def test_both_runs_of_a_checkpoint_get_the_same_kernel(how, frozen, tune, pace):
    layer, report = applied(tune=tune)
    pace.factor = 1.05  # within its tolerance
    expected = grads_of(reference, CHECKPOINTS[how], frozen)
    assert all(map(torch.equal, grads_of(layer, CHECKPOINTS[how], frozen), expected))
    assert (report.kernel_calls, report.native_calls) == (0, {"gradients": 2})
    with torch.no_grad():  # nothing will run again
        CHECKPOINTS[how](layer, *(x.requires_grad_() for x in qkv()))
    assert report.kernel_calls == 1


def test_a_reentrant_checkpoint_under_the_patch_stays_native(pace):
    model, inputs = models.tiny_sd3()
    model.train().enable_gradient_checkpointing(lambda block, *given: CHECKPOINTS["reentrant"](block, *given))
    with backend("flash").patch_sdpa(model) as report:
        model(**inputs)[0].sum().backward()
    assert (report.kernel_calls, report.native_calls) == (0, {"gradients": 2})


def test_selective_checkpointing_does_not_see_a_comparison():
    def selective(*given):
        keep = [torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default]
        contexts = functools.partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, keep)
        return torch.utils.checkpoint.checkpoint(*given, use_reentrant=False, context_fn=contexts)

    _, report = applied("flash", layer := Layer())
    for _ in range(20):  # so that a comparison falls into a second run too
        actual, expected = (
            grads_of(lambda *x, f=f: f(*x) + f(x[0] / 2, *x[1:]), selective) for f in (layer, reference)
        )
        assert all(map(torch.equal, actual, expected))
    assert report.native_calls == {}


def test_a_fault_in_a_head_that_is_far_quieter_than_the_others_is_seen(pace):
    layer, report = applied()
    query, key, value = qkv(1, 64, 4096, 8)
    query[:, :, :6] *= 20
    pace.factor = setting((ALL, ALL, 7), lambda head: 1.3 * head)
    layer(query, key, value)
    assert codes(report) == ["wrong-output"]
