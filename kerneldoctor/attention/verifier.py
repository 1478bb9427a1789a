"""Checks a kernel's outputs while the model runs."""

from __future__ import annotations

import math
import random
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from kerneldoctor import catalogue
from kerneldoctor.attention import callers, context, masks
from kerneldoctor.attention.call import Call, Ranks, Runner
from kerneldoctor.attention.candidate import KernelCandidate, keep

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
    plan: masks.MaskPlan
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
        return callers.quick_reference(part, reference.native)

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


# Decides which outputs are checked, and remembers in which layers a kernel was right or wrong.
#
# Every output of a kernel that is not exact must be finite and within V's range. Any kernel but torch's own is also
# compared with native attention: at a layer's first call of each shape, and then at least at every 16th.

INTERVAL = 16
Layer = tuple[Any, str]  # the module that makes a call, weakly, and the call's place in a compiled graph


@dataclass
class _Countdown:
    """To the next comparison."""

    left: int = 0
    short: bool = True

    def is_due(self) -> bool:
        self.left -= 1
        return self.left <= 0

    def restart(self) -> None:
        """From 16 and 15 in turn, so that it does not always fall on the same pass of a guided step."""
        self.short = not self.short
        self.left = INTERVAL - self.short


@dataclass
class _Watch:
    """One kernel in one layer."""

    any_shape: _Countdown = field(default_factory=_Countdown)
    shapes: dict[object, _Countdown] = field(default_factory=dict)  # those that have passed a comparison


class Verifier:
    """Accuracy belongs to the weights, so each application has its own, and nothing is stored."""

    def __init__(self, native: Runner, model: tuple[str, weakref.ref[Any]] | None) -> None:
        self._native, self._model = native, model
        self._generator = random.Random(0)
        self._watches: dict[tuple[Layer, str], _Watch] = {}
        self.wrong: dict[Layer, set[str]] = {}  # the kernels that have failed there

    def has_lost(self, candidate: KernelCandidate, layer: Layer) -> bool:
        """Once any kernel has failed in a layer, only the other exact ones serve it."""
        wrong = self.wrong.get(layer)
        return wrong is not None and (candidate.name in wrong or not candidate.exact)

    def has_passed(self, candidate: KernelCandidate, layer: Layer, shape: object) -> bool:
        """Has it been compared there, on this shape?"""
        watch = self._watches.get((layer, candidate.name))
        return watch is not None and shape in watch.shapes

    def check(
        self,
        candidate: KernelCandidate,
        layer: Layer,
        shape: object,
        call: Call,
        plan: masks.MaskPlan,
        output: Any,
        ranks: Ranks | None,
    ) -> tuple[str | None, float | None]:
        """What is wrong with this output, and its relative error if it was compared."""
        watch = self._watches.get((layer, candidate.name))
        if watch is None:
            keep(self._watches, (layer, candidate.name), watch := _Watch())
        countdown = watch.shapes.get(shape) or _Countdown()
        if not countdown.is_due() | watch.any_shape.is_due():
            return None if candidate.exact else measure(call, output, None, ranks).fault(), None
        # Selective checkpointing records each operator that it sees, and expects the same ones in the second run.
        with _disable_current_modes():
            figures = measure(call, output, Reference(self._native, plan, self._generator), ranks)
        fault = figures.fault(tolerance(candidate.name, str(output.dtype).removeprefix("torch.")))
        if not fault:
            countdown.restart()
            watch.any_shape.restart()
            keep(watch.shapes, shape, countdown)
        return fault, figures.error

    def blame(self, candidate: KernelCandidate, layer: Layer) -> str:
        """Take this layer from the kernel, which is then compared at once in all others. Returns the layer's name."""
        self.wrong.setdefault(layer, set()).add(candidate.name)
        for (_, name), watch in self._watches.copy().items():
            if name == candidate.name:
                watch.any_shape.left = 0
        return context.layer_name(layer[1], self._model)
