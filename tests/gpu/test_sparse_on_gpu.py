"""comfy-kitchen's real sparse kernel, with its grouping."""

import importlib.util

import pytest

from kerneldoctor.backend import Backend
from tests.adapter.helpers import Layer, reference, torch
from tests.support import kitchen

pytestmark = [pytest.mark.gpu, pytest.mark.torch]
TOKENS, TEXT = 16384 + 77, 77


@pytest.fixture
def sparse(monkeypatch):
    if not importlib.util.find_spec("comfy_kitchen"):
        monkeypatch.syspath_prepend(kitchen.real())
    return Backend("sparse", strict=True)


def clustered(heads=4):
    """Each query attends to its own cluster of keys, which lie scattered until they are grouped."""
    generator = torch.Generator("cuda").manual_seed(0)
    centres = torch.randn(32, heads, 128, device="cuda", generator=generator)
    rows = centres[torch.randint(32, (1, TOKENS), device="cuda", generator=generator)]
    return [(rows + 0.3 * torch.randn(rows.shape, device="cuda", generator=generator)).bfloat16() for _ in range(3)]


def error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize("how", ["plain", "autocast", "side stream", "compiled"])
def test_it_serves_within_its_limit_and_repeats_its_bits(how, sparse):
    report, tensors = sparse.apply(layer := Layer(), tune=False), clustered()
    run = torch.compile(layer, fullgraph=True) if how == "compiled" else layer
    torch.cuda.synchronize()
    stream = torch.cuda.stream(torch.cuda.Stream() if how == "side stream" else None)
    with stream, torch.autocast("cuda", torch.bfloat16, enabled=how == "autocast"), torch.no_grad():
        first, second = run(*tensors), run(*tensors)
    torch.cuda.synchronize()
    assert report.calls_by_backend == {"sparse": 2}, str(report)
    assert error(first, reference(*tensors)) < 0.15 and torch.equal(first, second)


def test_on_random_numbers_it_stays_dense(sparse):
    report = sparse.apply(layer := Layer(), tune=False)
    tensors = [torch.randn(1, TOKENS, 4, 128, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
    assert torch.equal(layer(*tensors), reference(*tensors)) and report.sparse_layers == {"dense": 1}


def test_text_at_the_end_is_exact_and_its_padding_is_dropped(sparse, monkeypatch):
    monkeypatch.setattr("kerneldoctor.attention.context.text_rows", lambda tokens: (tokens - TEXT, tokens))
    report, tensors = sparse.apply(layer := Layer(), tune=False, max_error=10), clustered()
    tensors[2][:, -30:] = 50
    mask = (torch.arange(TOKENS, device="cuda") < TOKENS - 30)[None, None, None]
    assert error(layer(*tensors, mask)[:, -TEXT:], reference(*tensors, mask)[:, -TEXT:]) < 0.03
    assert report.calls_by_backend == {"sparse": 1}, str(report)


def test_it_is_timed_with_its_grouping_and_a_graph_stays_dense(sparse):
    report, tensors = sparse.apply(layer := Layer()), clustered()
    layer(*tensors)
    assert len(report.choices[-1].times_ms) == 4, str(report)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(*tensors)
    graph.replay()
    assert error(out, reference(*tensors)) < 0.01 and "CUDA graph" in str(report)
