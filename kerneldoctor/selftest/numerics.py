"""In the child: run a backend, compare it with float64 attention, and time it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from kerneldoctor import catalogue
from kerneldoctor.adapter import dispatcher
from kerneldoctor.attention import clock, kernels, verifier
from kerneldoctor.attention.call import Call
from kerneldoctor.attention.verifier import EXACT, tolerance
from kerneldoctor.catalogue import limits_of
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.text import shorten
from kerneldoctor.core.versions import older
from kerneldoctor.selftest.loading import Emit, prepare, through_diffusers

# Queries, keys and head size. The lengths are odd, so that every kernel ends in a partial tile.
_CASES = ((333, 333, 64), (203, 459, 128))
_WARM_UP = 3
_CHECKED_QUERIES = 32  # in a bench


def device() -> str:
    """Where tests run: the GPU if torch finds one."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def inputs(shape: tuple[int, ...], keys: int, dtype: str, seed: int) -> list[Any]:
    """Query, key and value in the dispatcher's layout: batch, tokens, heads, head size."""
    generator = torch.Generator(device()).manual_seed(seed)
    sizes = [shape, *[(shape[0], keys, *shape[2:])] * 2]
    return [torch.randn(size, generator=generator, device=device()).to(getattr(torch, dtype)) for size in sizes]


def _routes(backend: str) -> list[Callable[[Call], Any]]:
    """Each way in which an app here may call it: first kerneldoctor's own caller, then diffusers' dispatcher."""
    if not through_diffusers(backend):
        return [kernels.load(backend).run]
    dispatch = dispatcher.module()
    name = dispatch.AttentionBackendName(backend)

    def dispatched(call: Call) -> Any:
        return dispatch.dispatch_attention_fn(call.query, call.key, call.value, backend=name)

    if not kernels.has_caller(backend) or older(torch.__version__, "2.4"):
        return [dispatched]
    return [dispatcher.ready_kernels(backend)[0].run, dispatched]


def reference(query: Any, key: Any, value: Any, mask: Any = None) -> Any:
    """Attention by its definition, in float64."""
    query, key, value = (tensor.double().transpose(1, 2) for tensor in (query, key, value))
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return (scores.softmax(-1) @ value).transpose(1, 2)


def _relative_error(output: Any, expected: Any) -> float:
    """The norm of the difference over the norm of the reference."""
    return float((output.double() - expected).norm() / expected.norm())


def check(backend: str, emit: Emit) -> float:
    """The largest error seen. Raises `wrong-output`, or whatever the kernel raises."""
    callers, worst = _routes(backend), 0.0
    for case, dtype, call in _calls(backend):
        emit({"doing": f"running {backend} in {case}", "stage": "run"})
        expected = reference(call.query, call.key, call.value, call.mask)
        for run in callers if call.mask is None else callers[:1]:
            copy = call._replace(query=call.query.clone(), key=call.key.clone(), value=call.value.clone())
            # Freed at once, so that memory which a kernel allocates and never writes is likely to read as NaN.
            poison = [torch.full_like(call.query, float("nan")) for _ in range(8)]
            del poison
            with torch.no_grad():
                output = run(copy)
            fault = _fault(output, expected, tolerance(backend, dtype))
            if fault:
                raise KernelDoctorError("wrong-output", f"{backend} returned {fault} ({case})")
            worst = max(worst, _relative_error(output, expected))
    return worst


def _calls(backend: str) -> Iterator[tuple[str, str, Call]]:
    """Each case in words, its dtype, and the call."""
    limits = limits_of(backend)
    spec = catalogue.backends().get(backend)
    # Without a GPU the sparse kernel runs its reference, which takes one head size.
    sizes = (128,) if spec and spec.sparse and device() == "cpu" else limits.head_dims
    shapes = [case for case in _CASES if not sizes or case[2] in sizes]
    cases = [(dtype, *case) for dtype in EXACT if dtype in limits.dtypes for case in shapes]
    for seed, (dtype, queries, keys, size) in enumerate(cases):
        query, key, value = inputs((2, queries, 4, size), keys if limits.cross else queries, dtype, seed)
        case = f"{dtype}, head size {size}"
        yield case, dtype, Call(query, key, value)
        if limits.masks and catalogue.package_of(backend):  # the guard hands it masks as they come
            positions = torch.arange(key.shape[1], device=device())
            keep = ((positions < 40) | (positions >= 150)).expand(2, 1, 1, -1)
            bias = torch.zeros_like(keep, dtype=query.dtype).masked_fill(~keep, torch.finfo(query.dtype).min)
            yield f"{case}, with padding", dtype, Call(query, key, value, keep)
            yield f"{case}, with additive padding", dtype, Call(query, key, value, bias)


def _fault(output: Any, expected: Any, allowed: float) -> str | None:
    if not torch.is_tensor(output) or output.shape != expected.shape:
        return f"something other than a tensor of shape {tuple(expected.shape)}"
    if not bool(output.isfinite().all()):
        return "NaN, infinity or memory that it never wrote"
    error = _relative_error(output, expected)
    if error > allowed:
        return f"wrong values: the relative error is {error:.3g}, and {allowed:g} is allowed"
    # A few unwritten rows at the end of a tile hardly move the overall error.
    rows = (output.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    if float(rows.max()) > min(0.95, 8 * allowed):
        return f"wrong values for some tokens: the worst has a relative error of {float(rows.max()):.3g}"
    return None


def time_backends(payload: dict[str, Any], emit: Emit) -> None:
    """Load every backend, then time them on each shape."""
    for job in payload["jobs"]:
        emit({"backend": job["backend"], "doing": "loading it"})
        prepare(job, emit)
    names = [job["backend"] for job in payload["jobs"]]
    with torch.no_grad():
        for label, shape in payload["shapes"].items():
            try:
                _measure(names, label, _fitted(shape, shrink=label in payload["shrinkable"]), payload, emit)
            except (RuntimeError, MemoryError) as exc:
                emit({"skipped": "every backend", "shape": label, "why": shorten(str(exc), 160)})
    emit({"finished": device()})


def _fitted(shape: list[int], *, shrink: bool) -> tuple[int, ...]:
    _, tokens, heads, size = shape
    return (1, min(tokens, 512), min(heads, 4), size) if shrink and device() == "cpu" else tuple(shape)


def _measure(names: list[str], label: str, shape: tuple[int, ...], payload: dict[str, Any], emit: Emit) -> None:
    dtype, on_gpu = payload["dtype"], device() == "cuda"
    query, key, value = inputs(shape, shape[1], dtype, 0)
    expected = reference(query[:, :_CHECKED_QUERIES], key, value)
    calls: dict[str, Callable[[], Any]] = {}
    facts: dict[str, dict[str, Any]] = {}
    for name in names:
        emit({"backend": name, "doing": f"running {name} on {label}", "stage": "run"})
        call = _caller(name, query, key, value)
        try:
            for _ in range(_WARM_UP):
                call()
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated() if on_gpu else 0
            error = _relative_error(call()[:, :_CHECKED_QUERIES], expected)
            peak = (torch.cuda.max_memory_allocated() - before) / 2**20 if on_gpu else None
            if not error <= 2 * verifier.tolerance(name, dtype):
                raise KernelDoctorError("wrong-output", f"its relative error is {error:.3g}")
        except Exception as exc:  # mostly no memory for the full score matrix, or a head size that it lacks
            why = "it ran out of memory" if "out of memory" in str(exc) else shorten(str(exc), 160)
            emit({"skipped": name, "shape": label, "why": why})
            continue
        if name == "sparse" and on_gpu:  # only the GPU can group keys; random numbers would give no usable error
            call = _caller(name, query, key, value, {"share": catalogue.sparse().usual_share, "exact_rows": 0})
        calls[name], facts[name] = call, {"peak_mib": peak, "error": error}

    def announce(name: str, turn: int) -> None:
        emit({"backend": name, "doing": f"running {name} on {label}", "stage": "run"})
        if turn and name == next(iter(calls)):
            emit({"progress": [label, turn, payload["repeats"]]})

    times, lost = clock.race(calls, torch.device(device()), payload["repeats"], announce)
    for name, refusal in lost.items():
        emit({"skipped": name, "shape": label, "why": shorten(refusal.detail, 160)})
    for name, time in times.items():
        timing = {"backend": name, "shape": label, "dims": shape, "dtype": dtype}
        emit({"timing": {**timing, **time._asdict(), **facts[name]}})


def _caller(name: str, query: Any, key: Any, value: Any, extras: dict[str, Any] | None = None) -> Callable[[], Any]:
    run, overwrites = _routes(name)[0], limits_of(name).overwrites_key
    return lambda: run(Call(query, key.clone() if overwrites else key, value, extras=extras))
