"""What `auto` stands for."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment
from kerneldoctor.model.report import Timing
from kerneldoctor.rules import ranking
from kerneldoctor.rules.readiness import verdict

_LEAST_NOISE = 0.02  # of the time: repeats within one run can agree better than two runs do


def choose(env: Environment, timings: Sequence[Timing]) -> str:
    """The fastest exact backend that is ready, if it beats the default by more than the noise on every shape."""
    row = ranking.row_for(env)
    default = row.auto if row and verdict(env, row.auto).status == "ready" else "native"
    shapes: dict[str, dict[str, Timing]] = {}
    for timing in timings:
        shapes.setdefault(timing.shape, {})[timing.backend] = timing
    runs = [(run, run.get(default) or run["native"]) for run in shapes.values() if run.keys() & {default, "native"}]
    winners = {}
    for name, spec in catalogue.backends().items():
        leads = runs and spec.exact and all(name in run and _leads(run[name], base) for run, base in runs)
        if leads and verdict(env, name).status == "ready":
            winners[name] = math.prod(run[name].median_ms / base.median_ms for run, base in runs)
    return min(winners, key=lambda name: winners[name], default=default)


def _leads(one: Timing, other: Timing) -> bool:
    return other.median_ms - one.median_ms > max(one.spread_ms, other.spread_ms, _LEAST_NOISE * other.median_ms)
