"""How far a kernel's output may be from the exact one, and how far it is."""

from __future__ import annotations

import math
import random
from typing import Any, NamedTuple

import torch

from kerneldoctor import catalogue
from kerneldoctor.attention import masks, operators
from kerneldoctor.attention.call import Call, Ranks, Runner

# Relative error, as the norm of the difference over the norm of the reference.
EXACT = {"float16": 0.003, "bfloat16": 0.02}
QUANTISED_8_BIT = 0.07
QUANTISED_4_BIT = 0.3
_HEAD = 2  # times the tolerance, for one head of one sample: very sharp attention took a sound kernel to 1.6
_QUIET_HEAD = 0.01  # of its sample's usual head: below that, a head's own size is no measure for its error
_RANGE = 1.25  # times V's largest magnitude: attention is a weighted mean, and sound kernels reached 1.001
_QUERIES = 64
_MASK_ELEMENTS = 1 << 20  # for each sample and head, where every query has a row of its own


def tolerance(backend: str, dtype: str) -> float:
    """The relative error that this backend may have."""
    spec = catalogue.backends().get(backend)
    if spec and spec.exact:
        return EXACT.get(dtype, EXACT["float16"])  # float32 may be multiplied as TF32, which has float16's digits
    return QUANTISED_8_BIT if spec and spec.bits == 8 else QUANTISED_4_BIT


class Figures(NamedTuple):
    """Of one output. What is not a number is infinite here."""

    largest: float  # magnitude in the output
    largest_value: float  # magnitude in V
    error: float = 0.0  # against native attention, if it was compared
    head_error: float = 0.0  # of the worst head in any sample

    def fault(self, allowed: float = math.inf) -> str | None:
        """What is wrong with it, in words."""
        if math.isinf(self.largest):
            return "NaN or infinity"
        if self.largest > _RANGE * self.largest_value:
            return f"values up to {self.largest:.3g}, though V has none over {self.largest_value:.3g}"
        if self.error > allowed:
            return f"a relative error of {self.error:.2g} ({allowed:g} is allowed)"
        if self.head_error > _HEAD * allowed:
            return f"a relative error of {self.head_error:.2g} in one head ({_HEAD * allowed:g} is allowed)"
        return None


class Reference(NamedTuple):
    """What an output is compared with."""

    native: Runner
    plan: masks.Plan
    generator: random.Random  # picks the queries; torch's generators belong to the app


def measure(call: Call, output: Any, reference: Reference | None = None, ranks: Ranks | None = None) -> Figures:
    """With one wait for the GPU. All ranks get the same figures, so each has every rank's V as its bound."""
    with torch.no_grad():
        found = [*_extremes(output), *_extremes(call.value)]
        if reference:
            found += _errors(call, output, reference)
        figures = torch.stack(found)
        if ranks:  # a collective need not carry a NaN along
            figures = ranks.largest(figures.float().abs().nan_to_num(math.inf, math.inf))
        low, high, low_value, high_value, *errors = (math.inf if math.isnan(x) else abs(x) for x in figures.tolist())
    return Figures(max(low, high), max(low_value, high_value), *errors)


def _extremes(tensor: Any) -> list[Any]:
    """These carry a NaN along, and need no second tensor as isfinite() and abs() do."""
    return [tensor.amin(), tensor.amax()]


def _errors(call: Call, output: Any, reference: Reference) -> list[Any]:
    def exact(part: Call) -> Any:
        return operators.quick_reference(part, reference.native)

    sample, rows = _sample(call, reference)
    unmasked = reference.plan.kind in ("all", "keys") and not call.causal
    expected = (masks.without_padding(exact, sample, reference.plan) if unmasked else exact(sample)).float()
    # Squared norms, by sample and head.
    wrong = (output.index_select(1, rows).float() - expected).square().sum((1, 3))
    size = expected.square().sum((1, 3)).clamp_min(1e-30)
    floor = _QUIET_HEAD**2 * size.mean(1, keepdim=True)
    return [(wrong.sum() / size.sum()).sqrt(), (wrong / size.maximum(floor)).amax().sqrt()]


def _sample(call: Call, reference: Reference) -> tuple[Call, Any]:
    """The call for a few of its queries, and their positions: a random one from each of some equal stretches."""
    queries, keys = call.query.shape[1], call.key.shape[1]
    mask = masks.as_4d(call.mask, call.query, keys) if reference.plan.kind == "dense" else None
    by_query = mask is not None and mask.shape[2] > 1
    count = min(queries, _QUERIES)
    if by_query or call.causal:
        count = min(count, max(2, _MASK_ELEMENTS // keys))
    edges = [place * queries // count for place in range(count)]
    positions = [*map(reference.generator.randrange, edges, edges[1:]), queries - 1]  # the last tile is often partial
    rows = torch.tensor(positions, device=call.query.device)
    if call.causal:  # a kernel gets no mask beside it
        mask = (torch.arange(keys, device=rows.device) <= rows[:, None])[None, None]
    elif mask is not None and by_query:
        mask = mask.index_select(2, rows)
    return call._replace(query=call.query.index_select(1, rows), mask=mask, causal=False), rows
