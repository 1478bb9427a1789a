import contextlib
import ctypes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.adapter.helpers import Layer, backend, close, guarded, key_mask, qkv, reference, torch

pytestmark = pytest.mark.torch
GAPS = ("110011111", "011110001")


def additive(mask, hidden=-torch.inf):
    return torch.zeros(mask.shape, dtype=torch.bfloat16).masked_fill(~mask, hidden)


@pytest.mark.parametrize("name", ["sage", "sage_varlen"])
@pytest.mark.parametrize(
    ("mask", "launches"),
    [
        (key_mask("111111111"), 1),
        (torch.ones(2, 2, 5, 9, dtype=torch.bool), 1),
        (torch.zeros(2, 1, 5, 9, dtype=torch.bfloat16), 1),
        (key_mask("111110000", "111110000"), 1),
        (key_mask("001101100"), 1),
        (key_mask(*GAPS), 2),
        (key_mask(*GAPS).expand(2, 2, 5, 9), 2),
        (key_mask(*GAPS).repeat(1, 2, 5, 1), 2),
        (additive(key_mask(*GAPS)), 2),
        (additive(key_mask(*GAPS), torch.finfo(torch.bfloat16).min), 2),
        (additive(key_mask(*GAPS), -3.0), 0),
        (key_mask("111110000", "000000000"), 0),
        (key_mask(*GAPS).transpose(0, 1), 0),  # by head
        (key_mask(*GAPS)[:, 0], 0),  # three dimensions, so by head too
        (torch.ones(5, 9, dtype=torch.bool).tril(), 0),
        (torch.zeros(2, 1, 1, 9, dtype=torch.bfloat16, requires_grad=True), 0),
    ],
)
def test_padding_reaches_the_kernel_and_other_masks_do_not(name, mask, launches, sage_calls):
    layer, report = guarded(name)
    close(layer(*qkv(), mask), reference(*qkv(), mask))
    assert (len(sage_calls), report.native_calls) == (launches, {} if launches else {"mask": 1})


@given(st.data())
def test_any_mask_matches_native(data):
    shape = [data.draw(st.sampled_from([1, full])) for full in (3, 2, 2)] + [4]
    size = torch.Size(shape).numel()
    mask = torch.tensor(data.draw(st.lists(st.booleans(), min_size=size, max_size=size))).view(shape)
    mask = additive(mask) if data.draw(st.booleans()) else mask
    layer, report = guarded(data.draw(st.sampled_from(["sage", "flash_varlen", "_native_math"])))
    tensors = qkv(batch=3, queries=2, keys=4)
    close(layer(*tensors, mask), reference(*tensors, mask))
    assert set(report.native_calls) <= {"mask"}


def test_a_two_dimensional_mask_pads_keys_unless_it_could_mean_queries():
    layer, report = guarded("sage")
    mask = key_mask(*GAPS)
    close(layer(*qkv(), mask[:, 0, 0]), reference(*qkv(), mask))
    layer(*qkv(queries=2), mask[:, 0, 0])
    assert (report.kernel_calls, report.native_calls) == (1, {"mask": 1})


class Stack(torch.nn.Module):
    """Four layers that get views of one mask. `between` runs before each."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(Layer() for _ in range(4))

    def forward(self, tensors, rows, places=range(4), between=lambda turn: None):
        for turn, place in enumerate(places):
            between(turn)
            expected = reference(*tensors, rows.clone()[:, None, None])
            close(self.layers[place](*tensors, rows[:, None, None]), expected)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_write_through_data_between_two_layers_is_seen(mode):
    report = backend("sage").apply(model := Stack())
    with mode():
        rows = key_mask(*GAPS)[:, 0, 0].clone()
        model(qkv(), rows, between=lambda turn: turn == 2 and rows.data[0, 4:].fill_(False))
    assert report.kernel_calls == 4


@pytest.fixture(scope="module")
def broadcast():
    """A real collective that refills a tensor, in a group of one."""
    options = torch.distributed.ProcessGroupGloo._Options()
    options._devices = [torch.distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    group = torch.distributed.ProcessGroupGloo(torch.distributed.HashStore(), 0, 1, options)
    # Gloo copies the first of a rank's tensors to its others.
    return lambda target, values: group.broadcast([values, target]).wait()


WRITES = {
    "in place": lambda rows, alias, values, broadcast: rows.copy_(values),
    "data": lambda rows, alias, values, broadcast: rows.data.copy_(values),
    "DLPack": lambda rows, alias, values, broadcast: torch.from_dlpack(rows).copy_(values),
    "DLPack, taken before": lambda rows, alias, values, broadcast: alias.copy_(values),
    "pointer": lambda rows, alias, values, broadcast: ctypes.memmove(alias.data_ptr(), values.data_ptr(), rows.nbytes),
    "broadcast": lambda rows, alias, values, broadcast: broadcast(rows, values),
}


@given(st.data())
def test_masks_that_are_reused_and_rewritten_match_native(broadcast, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    batch, keys, floats = pick(1, 3), pick(4, 9), pick(False, True)
    tensors = qkv(batch, pick(2, 5), keys, pick(1, 2), None, pick(40, 64), pick(torch.float16, torch.bfloat16))

    def values():
        bits = data.draw(st.lists(st.booleans(), min_size=batch * keys, max_size=batch * keys))
        kept = torch.tensor(bits).view(batch, keys)
        return additive(kept).to(tensors[0].dtype) if floats else kept

    def rewrite(turn=0):
        fresh = values()
        WRITES[pick(*WRITES)](rows, alias, fresh, broadcast)
        assert torch.equal(rows, fresh)

    report = backend(pick("sage", "flash_varlen", "_native_math")).apply(model := Stack())
    with pick(torch.no_grad, torch.inference_mode)():
        rows = values().clone()
        alias = torch.from_dlpack(rows)
        for _ in range(3):
            # A cache skips layers in some passes, and some modules hold the loop over the steps themselves.
            places, between = pick((range(4), rewrite), ([1], None), ([2, 3], None), ([0, 0, 0], rewrite))
            model(tensors, rows, places, between or (lambda turn: None))
            rewrite()
    assert set(report.native_calls) <= {"mask"}


def test_a_write_through_numpy_is_seen():
    layer, _ = guarded("sage")
    mask = key_mask(*GAPS)
    for _ in range(2):
        close(layer(*qkv(), mask), reference(*qkv(), mask))
        mask.numpy()[..., 4:] = False
