"""Decides which outputs are checked, and remembers in which layers a kernel was right or wrong.

Every output of a kernel that is not exact must be finite and within V's range. Any kernel but torch's own is also
compared with native attention: at a layer's first call of each shape, and then at least at every 16th.
"""

from __future__ import annotations

import random
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch.utils._python_dispatch import _disable_current_modes

from kerneldoctor.attention import accuracy, masks, stack
from kerneldoctor.attention.call import Call, Ranks, Runner
from kerneldoctor.attention.candidate import Candidate
from kerneldoctor.attention.failures import keep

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
        self._wrong: dict[Layer, set[str]] = {}  # the kernels that have failed there

    def has_lost(self, candidate: Candidate, layer: Layer) -> bool:
        """Once any kernel has failed in a layer, only the other exact ones serve it."""
        wrong = self._wrong.get(layer)
        return wrong is not None and (candidate.name in wrong or not candidate.exact)

    def has_passed(self, candidate: Candidate, layer: Layer, shape: object) -> bool:
        """Has it been compared there, on this shape?"""
        watch = self._watches.get((layer, candidate.name))
        return watch is not None and shape in watch.shapes

    def check(
        self,
        candidate: Candidate,
        layer: Layer,
        shape: object,
        call: Call,
        plan: masks.Plan,
        output: Any,
        ranks: Ranks | None,
    ) -> tuple[str | None, float | None]:
        """What is wrong with this output, and its relative error if it was compared."""
        watch = self._watches.get((layer, candidate.name))
        if watch is None:
            keep(self._watches, (layer, candidate.name), watch := _Watch())
        countdown = watch.shapes.get(shape) or _Countdown()
        if not countdown.is_due() | watch.any_shape.is_due():
            return None if candidate.exact else accuracy.measure(call, output, None, ranks).fault(), None
        # Selective checkpointing records each operator that it sees, and expects the same ones in the second run.
        with _disable_current_modes():
            figures = accuracy.measure(call, output, accuracy.Reference(self._native, plan, self._generator), ranks)
        fault = figures.fault(accuracy.tolerance(candidate.name, str(output.dtype).removeprefix("torch.")))
        if not fault:
            countdown.restart()
            watch.any_shape.restart()
            keep(watch.shapes, shape, countdown)
        return fault, figures.error

    def blame(self, candidate: Candidate, layer: Layer) -> str:
        """Take this layer from the kernel, which is then compared at once in all others. Returns the layer's name."""
        self._wrong.setdefault(layer, set()).add(candidate.name)
        for (_, name), watch in self._watches.copy().items():
            if name == candidate.name:
                watch.any_shape.left = 0
        return stack.name(layer[1], self._model)
