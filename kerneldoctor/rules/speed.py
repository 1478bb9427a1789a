"""Which backend wins a measurement."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from kerneldoctor import catalogue
from kerneldoctor.model.report import Timing
from kerneldoctor.model.speed import Time

Bench = Mapping[str, Mapping[str, Time]]  # by shape and backend
SHORT_MS = 1  # on a shorter call, a kernel's launches and checks cost more than it can save
_STEADY = 0.05  # a spread, as a share of the time


def is_exact(backend: str) -> bool:
    """One that the catalogue does not know is not."""
    spec = catalogue.backends().get(backend)
    return spec is not None and spec.exact


def winner(times: Mapping[str, Time]) -> str:
    """Of one call: native attention unless a kernel leads it. A quantised kernel must lead the exact ones too."""
    order = sorted(times, key=lambda name: (name != "native", not is_exact(name), times[name].median_ms, name))
    best = order[0] if order else "native"
    for name in order:
        if times[name].leads(times[best]):
            best = name
    return best


def is_short(times: Mapping[str, Time]) -> bool:
    """Is the call too short for any kernel?"""
    return "native" in times and times["native"].median_ms < SHORT_MS


def order(times: Mapping[str, Time]) -> list[str]:
    """The kernels that beat native attention, the winner first."""
    left, ahead = dict(times), []
    while not is_short(times) and (best := winner(left)) != "native":
        ahead.append(best)
        del left[best]
    return ahead


def is_clear(times: Mapping[str, Time]) -> bool:
    """Does the winner lead each of the others, or tie with it in times that are steady?"""
    best = times[winner(times)]
    close = [time for time in times.values() if time is not best and not best.leads(time)]
    return all(max(time.spread_ms, best.spread_ms) <= _STEADY * best.median_ms for time in close)


def by_shape(timings: Iterable[Timing]) -> Bench:
    """The times alone."""
    shapes: dict[str, dict[str, Time]] = {}
    for timing in timings:
        shapes.setdefault(timing.shape, {})[timing.backend] = Time(timing.median_ms, timing.spread_ms)
    return shapes


def ahead(bench: Bench, names: Iterable[str], *standards: str) -> list[str]:
    """Those that lead on every shape, fastest first. The one to beat is the first of `standards` that ran on it."""
    runs = []
    for run in bench.values():
        bases = [run[name] for name in standards if name in run]
        if bases:
            runs.append((run, bases[0]))
    leaders = [name for name in names if runs and all(name in run and run[name].leads(base) for run, base in runs)]
    return sorted(leaders, key=lambda name: math.prod(run[name].median_ms / base.median_ms for run, base in runs))
