"""Side streams and graph capture, with the test answering for torch.cuda. tests/gpu has the real ones."""

import contextlib

import pytest

from tests.adapter.helpers import Layer, backend, close, codes, dispatch, guarded, key_mask, qkv, reference, torch

pytestmark = pytest.mark.torch
INSTALLED = "kerneldoctor.attention.candidate.legacy_version"


@contextlib.contextmanager
def side_stream():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "current_stream", lambda device=None: "side")
        patch.setattr(torch.cuda, "default_stream", lambda device=None: "default")
        yield


@contextlib.contextmanager
def capture():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        yield


def best_of(name, *rivals):
    best = backend(name, best=True)
    best.find_rivals = lambda: rivals
    return best


@pytest.mark.parametrize("where", [side_stream, capture])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("options", [{}, {"tune": True}, {"verify": False}], ids=str)
def test_sage_2_serves_only_the_default_stream(options, compiled, where, pace):
    torch.compiler.reset()
    report = backend("sage").apply(layer := Layer(), **options)
    run = torch.compile(layer, backend="eager", fullgraph=True) if compiled else layer
    for _ in range(3):
        run(*qkv())
    pace.calls.clear()
    with where():
        close(run(*qkv()), reference(*qkv()))
    assert pace.calls["sage"] == []
    run(*qkv())
    assert (report.kernel_calls, report.native_calls, codes(report)) == (4, {"stream": 1}, ["call-unsupported"])


@pytest.mark.parametrize("name", ["flash", "_native_flash", "sage_varlen", "_sage_qk_int8_pv_fp16_triton"])
def test_kernels_that_follow_the_stream_serve_any(name):
    layer, report = guarded(name)
    with side_stream():
        layer(*qkv())
        with capture():
            layer(*qkv())
    assert (report.kernel_calls, report.findings) == (2, ())


def test_so_does_sage_1(monkeypatch):
    monkeypatch.setattr(INSTALLED, lambda name: "1.0.6")
    layer, report = guarded("sage")
    with side_stream():
        layer(*qkv())
    assert report.kernel_calls == 1


@pytest.mark.parametrize(("name", "taken"), [("sage", [64, 96, 128]), ("sage_varlen", [64, 128])])
def test_sage_1_gets_only_its_own_head_sizes(monkeypatch, name, taken):
    monkeypatch.setattr(INSTALLED, lambda name: "1.0.6")
    for size in (40, 64, 80, 96, 128):
        layer, report = guarded(name)
        layer(*qkv(size=size))
        assert (report.kernel_calls, report.native_calls) == ((1, {}) if size in taken else (0, {"head-dim": 1}))


@pytest.mark.parametrize("raced_before", [False, True])
def test_the_next_candidate_serves_instead(raced_before, pace):
    pace.ms["flash"] = lambda keys: 5
    report = best_of("native", "sage", "flash").apply(layer := Layer())
    if raced_before:
        layer(*qkv())
    pace.calls.clear()
    with side_stream():
        layer(*qkv())
    assert pace.calls["sage"] == [] and (len(pace.calls["flash"]) == 1) == raced_before
    layer(*qkv())
    assert report.calls_by_backend == {"sage": 1 + raced_before, "flash": 1}
    assert "sage does not serve some calls" in report.findings[0].message


@pytest.mark.parametrize("tune", [False, True])
def test_in_a_graph_only_a_layer_that_has_passed_keeps_an_8_bit_kernel(tune, pace, monkeypatch):
    monkeypatch.setattr(INSTALLED, lambda name: "1.0.6")
    report = backend("sage").apply(model := torch.nn.ModuleList([Layer(), Layer()]), tune=tune)
    model[0](*qkv())
    before = pace.timed, pace.checks
    with capture():
        for _ in range(20):
            model[0](*qkv())
        model[1](*qkv())  # another layer
        model[0](*qkv(keys=10))  # another length
        model[0](*qkv(size=96))  # another kind
        model[0](*qkv(), key_mask("111110000"))  # a replay may bring another mask
    assert (report.kernel_calls, report.native_calls) == (21, {"unchecked": 3, "mask": 1})
    assert (pace.timed, pace.checks) == before
    model[1](*qkv())
    model[0](*qkv(size=96))
    assert report.kernel_calls == 23


def test_a_traced_kernel_must_be_exact_and_follow_the_stream(monkeypatch):
    def exported(name, function, **options):
        backend(name).apply(layer := Layer(), **options)
        monkeypatch.setattr(dispatch, function, lambda q, **rest: q * 2)
        return "scaled_dot_product" not in torch.export.export(layer, tuple(qkv())).graph_module.code

    triton = ("_sage_qk_int8_pv_fp16_triton", "sageattn_qk_int8_pv_fp16_triton")
    assert exported("flash", "flash_attn_func") and exported(*triton, verify=False)
    assert not exported(*triton) and not exported("sage", "sageattn", verify=False)
