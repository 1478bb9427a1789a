"""In the child: run a backend through diffusers' dispatcher and compare it with float64 attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kerneldoctor import catalogue
from kerneldoctor.adapter import binding
from kerneldoctor.catalogue.calls import limits_of
from kerneldoctor.errors import KernelDoctorError

# Relative error, as the norm of the difference over the norm of the reference.
EXACT = {"float16": 0.003, "bfloat16": 0.02}
QUANTISED_8_BIT = 0.07
QUANTISED_4_BIT = 0.3
# Queries, keys and head size. The lengths are odd, so that every kernel ends in a partial tile.
_CASES = ((333, 333, 64), (203, 459, 128))


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def tolerance(backend: str, dtype: str) -> float:
    spec = catalogue.backends().get(backend)
    if spec and spec.exact:
        return EXACT[dtype]
    return QUANTISED_8_BIT if spec and spec.hardware != "sage3" else QUANTISED_4_BIT


def inputs(shape: tuple[int, ...], keys: int, dtype: str, seed: int) -> list[Any]:
    """Query, key and value in the dispatcher's layout: batch, tokens, heads, head size."""
    generator = torch.Generator(device()).manual_seed(seed)
    sizes = [shape, *[(shape[0], keys, *shape[2:])] * 2]
    return [torch.randn(size, generator=generator, device=device()).to(getattr(torch, dtype)) for size in sizes]


def attention(backend: str) -> Callable[..., Any]:
    dispatch = binding.import_module(binding.DISPATCH)
    name = dispatch.AttentionBackendName(backend)
    return lambda query, key, value: dispatch.dispatch_attention_fn(query, key, value, backend=name)


def reference(query: Any, key: Any, value: Any) -> Any:
    query, key, value = (tensor.double().transpose(1, 2) for tensor in (query, key, value))
    weights = (query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5).softmax(-1)
    return (weights @ value).transpose(1, 2)


def relative_error(output: Any, expected: Any) -> float:
    return float((output.double() - expected).norm() / expected.norm())


def check(backend: str, emit: Callable[[dict[str, Any]], None]) -> float:
    """The largest error seen. Raises `wrong-output`, or whatever the kernel raises."""
    limits, run, worst = limits_of(backend), attention(backend), 0.0
    cases = [(dtype, *case) for dtype in EXACT if dtype in limits.dtypes for case in _CASES]
    for seed, (dtype, queries, keys, size) in enumerate(cases):
        case = f"{dtype}, head size {size}"
        emit({"doing": f"running {backend} in {case}"})
        tensors = inputs((2, queries, 4, size), keys if limits.cross else queries, dtype, seed)
        expected, copies = reference(*tensors), [tensor.clone() for tensor in tensors]
        # Freed at once, so that memory which a kernel allocates and never writes is likely to read as NaN.
        poison = [torch.full_like(tensors[0], float("nan")) for _ in range(8)]
        del poison
        with torch.no_grad():
            output = run(*copies)
        if fault := _fault(output, expected, tolerance(backend, dtype)):
            raise KernelDoctorError("wrong-output", f"{backend} returned {fault} ({case})")
        worst = max(worst, relative_error(output, expected))
    return worst


def _fault(output: Any, expected: Any, allowed: float) -> str | None:
    if not torch.is_tensor(output) or output.shape != expected.shape:
        return f"something other than a tensor of shape {tuple(expected.shape)}"
    if not bool(output.isfinite().all()):
        return "NaN, infinity or memory that it never wrote"
    if (error := relative_error(output, expected)) > allowed:
        return f"wrong values: the relative error is {error:.3g}, and {allowed:g} is allowed"
    # A few unwritten rows at the end of a tile hardly move the overall error.
    rows = (output.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    if float(rows.max()) > min(0.95, 8 * allowed):
        return f"wrong values for some tokens: the worst has a relative error of {float(rows.max()):.3g}"
    return None
