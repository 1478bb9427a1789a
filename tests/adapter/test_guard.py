"""Single calls of the dispatcher."""

import ctypes
import functools
import logging
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kerneldoctor import catalogue
from kerneldoctor.backend import Backend
from tests.adapter.helpers import Layer, backend, close, codes, dispatch, guarded, key_mask, qkv, reference, torch

pytestmark = pytest.mark.torch


def test_every_backend_has_limits_and_an_unknown_one_gets_the_narrowest():
    assert set(catalogue.call_limits()) == {"*", *catalogue.backends()}
    assert all(limits.source for limits in catalogue.call_limits().values())
    later = catalogue.limits_of("from_a_later_diffusers")
    assert not any([later.masks, later.causal, later.scale, later.gqa, later.dropout, later.gradients])


@pytest.mark.parametrize(
    ("name", "shape", "options", "reason"),
    [
        ("sage", {}, {}, None),
        ("sage", {"dtype": torch.float16}, {"scale": 0.5}, None),
        ("sage", {"dtype": torch.float32}, {}, "dtype"),
        ("sage", {"size": 40}, {}, None),
        ("sage", {"size": 160}, {}, "head-dim"),
        ("flash", {"size": 160}, {}, None),
        ("_flash_varlen_3", {"size": 36}, {}, "head-dim"),
        ("sage", {"heads": 4, "key_heads": 2}, {"enable_gqa": True}, None),
        ("sage", {"heads": 4, "key_heads": 1}, {}, "gqa"),
        ("flash", {"queries": 9}, {"is_causal": True}, None),
        ("flash", {}, {"is_causal": True}, "causal"),
        ("flex", {"queries": 9}, {"is_causal": True}, "causal"),
        ("sage", {"queries": 0}, {}, "shape"),
        ("_native_flash", {}, {}, None),
        ("_native_cudnn", {}, {}, "error"),
        ("_sage_qk_int8_pv_fp8_cuda", {}, {}, None),
        ("_sage_qk_int8_pv_fp8_cuda_sm90", {}, {}, "device"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_call_is_right_and_counted(name, shape, options, reason):
    layer, report = guarded(name)
    tensors = qkv(**shape)
    for _ in range(2):  # the second takes the short way
        close(layer(*tensors, **options), reference(*tensors, **options))
    assert (report.kernel_calls, report.native_calls) == ((0, {reason: 2}) if reason else (2, {}))


def test_what_changes_between_calls_of_one_shape_is_noticed():
    layer, report = guarded("sage")
    query, key, value = qkv()
    layer(query, key, value)
    assert not layer(query, key, value, dropout_p=1.0).any()
    strided = key.mT.contiguous().mT
    close(layer(query, strided, value), reference(query, key, value))
    value.requires_grad_()
    layer(query, key, value).sum().backward()
    assert value.grad.any()
    with torch.no_grad():
        layer(query, key, value)
    assert (report.kernel_calls, report.native_calls) == (3, {"dropout": 1, "gradients": 1})
    assert codes(report) == ["call-unsupported"] * 2


def test_flash_trains_through_padding_and_checkpoints():
    layer, report = guarded("flash")
    mask, grads = key_mask("110011111", "111111000"), []
    with torch.inference_mode():
        layer(*qkv(), mask)
    for attend in (layer, reference):
        tensors = [x.requires_grad_() for x in qkv()]
        torch.utils.checkpoint.checkpoint(attend, *tensors, mask, use_reentrant=False).float().square().sum().backward()
        grads.append(tensors[1].grad)
    close(*grads, tolerance=0.07)
    assert report.kernel_calls >= 2 and report.native_calls == {}


def test_autocast_reaches_the_kernel_as_it_reaches_native():
    layer, report = guarded("sage")
    query, key, value = qkv(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        close(layer(query, key, value.bfloat16()), reference(query, key, value.bfloat16()))
    assert report.kernel_calls == 1


def test_cpu_tensors_go_native_unless_a_gpu_is_assumed_and_none_is_real(monkeypatch, sage_calls):
    for chosen, real_gpu in [(Backend("sage"), False), (backend("sage", "sm_70"), False), (backend("sage"), True)]:
        monkeypatch.setattr(torch.cuda, "is_available", lambda real_gpu=real_gpu: real_gpu)
        report = chosen.apply(layer := Layer())
        close(layer(*qkv()), reference(*qkv()))
        assert (report.native_calls, sage_calls) == ({"device": 1}, [])


def test_one_log_line_for_each_reason(caplog, capsys):
    layer, _ = guarded("sage")
    with caplog.at_level(logging.WARNING, "kerneldoctor"):
        for shape in [{"size": 256}, {"size": 512}, {"dtype": torch.float32}, {}] * 3:
            layer(*qkv(**shape))
    assert ["head size" in record.message for record in caplog.records] == [True, False]
    assert capsys.readouterr().out == ""


def test_a_kernel_that_raises_is_off_for_that_kind_of_call_only(monkeypatch):
    layer, report = guarded("sage")
    real, tried = dispatch.sageattn, []

    def fussy(q, **rest):
        tried.append(q.shape[-1])
        if q.shape[-1] == 32:
            raise RuntimeError("no kernel image is available")
        return real(q, **rest)

    monkeypatch.setattr(dispatch, "sageattn", fussy)
    for size in (32, 64, 32, 64):
        close(layer(*qkv(size=size)), reference(*qkv(size=size)))
    assert (tried, report.kernel_calls, report.native_calls) == ([32, 64, 64], 2, {"error": 2})
    assert "no kernel image" in report.findings[0].message


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("full"), RuntimeError("Triton Error [CUDA]: out of memory")])
def test_out_of_memory_passes_through_and_leaves_the_kernel_on(error, monkeypatch):
    layer, report = guarded("sage")

    def full(**arguments):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "sageattn", full)
        with pytest.raises(type(error)):
            layer(*qkv())
    layer(*qkv())
    assert (report.kernel_calls, report.native_calls) == (1, {})


def test_an_output_of_the_wrong_shape_is_never_used(monkeypatch):
    """As when diffusers 0.35 unpacks a newer FlashAttention 3's single tensor along the batch."""
    layer, report = guarded("sage")
    monkeypatch.setattr(dispatch, "sageattn", lambda q, **rest: q[0])
    close(layer(*qkv()), reference(*qkv()))
    assert codes(report) == ["wrong-output"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("padded", [False, True])
def test_a_sliding_window_survives_the_fallback(dtype, padded):
    layer, _ = guarded("flash_varlen")
    tensors, keys = qkv(queries=9, dtype=dtype), key_mask("111111111", "110111111" if padded else "111111111")
    window = (torch.arange(9) - torch.arange(9)[:, None]).abs() <= 2
    out = layer(*tensors, keys[:, 0, 0], attention_kwargs={"window_size": (2, 2)})
    close(out, reference(*tensors, keys & window))


def test_threads_share_a_model_and_no_call_is_lost(sage_calls):
    layer, report = guarded("sage")
    cases = [qkv(), qkv(dtype=torch.float32)] * 100
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda tensors: layer(*tensors), cases))
    assert all(torch.equal(out, reference(*tensors)) for out, tensors in zip(outputs, cases, strict=True))
    assert (report.kernel_calls, len(sage_calls), report.native_calls) == (100, 100, {"dtype": 100})


def test_an_error_that_passes_does_not_cost_the_kernel_and_one_that_stays_is_seldom_tried(monkeypatch):
    layer, report = guarded("sage")
    real, failures = dispatch.sageattn, [1]

    def flaky(**arguments):
        if failures[0]:
            failures[0] -= 1
            raise RuntimeError("cuDNN: execution failed")
        return real(**arguments)

    monkeypatch.setattr(dispatch, "sageattn", flaky)
    for _ in range(5):
        layer(*qkv())
    assert (report.kernel_calls, report.native_calls) == (3, {"error": 2})
    failures[0] = 1000
    for _ in range(100):
        layer(*qkv(size=32))
    assert failures == [996]
    failures[0] = 0
    report.undo()
    report = backend("sage").apply(layer)
    layer(*qkv(size=32))
    assert (report.kernel_calls, report.native_calls) == (1, {})


def raising(kind, number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise kind("the job's time is up")


def plainly(number, frame):
    del number, frame
    raise RuntimeError("the job's time is up")


@pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="there is no such signal")
@pytest.mark.parametrize("proven", [False, True])
@pytest.mark.parametrize(
    "handler", [plainly, functools.partial(raising, TimeoutError), lambda *given: raising(ValueError, *given)]
)
def test_what_a_signal_handler_raises_reaches_the_app(handler, proven, monkeypatch):
    layer, report = guarded("sage")
    if proven:
        layer(*qkv())
    before = signal.signal(signal.SIGALRM, handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(Exception, match="time is up"):
            patch.setattr(dispatch, "sageattn", lambda **arguments: signal.raise_signal(signal.SIGALRM))
            layer(*qkv())
    finally:
        signal.signal(signal.SIGALRM, before)
    layer(*qkv())
    assert (report.kernel_calls, report.native_calls) == (1 + proven, {})


def test_an_exception_thrown_into_the_thread_reaches_the_app(monkeypatch):
    layer, _ = guarded("sage")
    cancelled = type("Cancelled", (Exception,), {"__module__": "job_queue"})
    real = dispatch.sageattn

    def interrupted(**arguments):
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(cancelled))
        return real(**arguments)

    monkeypatch.setattr(dispatch, "sageattn", interrupted)
    with pytest.raises(cancelled):
        layer(*qkv())


def dual_tangent(attend, tensors):
    with torch.autograd.forward_ad.dual_level():
        out = attend(*(torch.autograd.forward_ad.make_dual(x, x) for x in tensors))
        return torch.autograd.forward_ad.unpack_dual(out).tangent


@pytest.mark.parametrize("name", ["sage", "flash", "_native_math"])
@pytest.mark.parametrize(
    "transform",
    [
        dual_tangent,
        lambda attend, tensors: torch.func.jvp(attend, tensors, tensors)[1],
        lambda attend, tensors: torch.func.vmap(attend)(*(x[None] for x in tensors)),
        lambda attend, tensors: torch.func.grad(lambda *given: attend(*given).float().sum())(*tensors),
    ],
    ids=["dual", "jvp", "vmap", "grad"],
)
@pytest.mark.filterwarnings("ignore")
def test_transforms_give_what_native_attention_gives(name, transform):
    layer, report = guarded(name)
    tensors = tuple(qkv())
    with torch.no_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        layer(*tensors)
        close(transform(layer, tensors), transform(reference, tensors))
    assert report.native_calls == ({} if name == "_native_math" else {"gradients": 1})
