import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.adapter.helpers import close, guarded, key_mask, qkv, reference, torch

pytestmark = pytest.mark.torch
GAPS = ("110011111", "011110001")


def additive(mask, hidden=-torch.inf):
    return torch.zeros(mask.shape, dtype=torch.bfloat16).masked_fill(~mask, hidden)


@pytest.fixture
def reads(monkeypatch):
    """One item for each time that a mask's values were read, which on a GPU is a synchronisation."""
    from kerneldoctor.attention import masks

    seen, read = [], masks._read
    monkeypatch.setattr(masks, "_read", lambda mask: seen.append(mask.shape) or read(mask))
    return seen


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


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_mask_is_read_again_only_after_it_changed(mode, reads):
    layer, report = guarded("sage")
    with mode():
        rows = key_mask(*GAPS)[:, 0, 0].clone()
        address = rows.data_ptr()
        for change in range(3):
            expected = reference(*qkv(), rows.clone()[:, None, None])
            for _ in range(4):
                close(layer(*qkv(), rows[:, None, None]), expected)  # a new view in each layer
            assert len(reads) == change + 1
            rows[0, 6 + change] = False
        assert rows.data_ptr() == address
    assert report.kernel_calls == 12


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_new_mask_at_a_freed_ones_address_is_read(mode):
    layer, _ = guarded("sage")
    tensors, addresses = qkv(), []
    with mode():
        for length in [*range(1, 10)] * 5:
            mask = (torch.arange(9) < length)[None, None, None]
            addresses.append(mask.data_ptr())
            close(layer(*tensors, mask), reference(*tensors, mask))
            del mask
    assert len(set(addresses)) < len(addresses)


def test_a_write_through_numpy_is_seen():
    layer, _ = guarded("sage")
    mask = key_mask(*GAPS)
    for _ in range(2):
        close(layer(*qkv(), mask), reference(*qkv(), mask))
        mask.numpy()[..., 4:] = False
