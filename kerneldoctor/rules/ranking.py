"""The order of the kernels: by the catalogue for each GPU, and by measured times."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import Ranking
from kerneldoctor.core.environment import SOME_AMD, Environment, Gpu, Time
from kerneldoctor.core.report import Timing
from kerneldoctor.rules import apps, multigpu

Bench = Mapping[str, Mapping[str, Time]]  # by shape and backend
SHORT_MS = 1  # on a shorter call, a kernel's launches and checks cost more than it can save
_STEADY = 0.05  # a spread, as a share of the time


@multigpu.per_gpu(multigpu.same)
def row_for(env: Environment) -> Ranking | None:
    """The catalogue's row for this GPU. Several GPUs have one only if it is the same."""
    return _row_of(env.gpu)


def _row_of(gpu: Gpu | None) -> Ranking | None:
    if gpu is None:
        return None
    for row in catalogue.rankings():
        # An AMD GPU of unknown model is on Windows or WSL, and so one of the desktop cards, whose row comes first.
        of_amd = gpu.arch in row.amd or (row.amd and gpu.arch == SOME_AMD)
        if of_amd or any(span.holds(gpu.sm) for span in row.nvidia):
            return row
    return None


def far_behind(gpu: Gpu | None, queries: int) -> tuple[str, ...]:
    """The kernels that were measured far slower than native attention on this GPU, on calls of this length."""
    row = _row_of(gpu)
    entries = [e for e in row.behind if e.from_queries <= queries <= (e.to_queries or queries)] if row else []
    return tuple(name for entry in entries for name in entry.backends)


def listed(env: Environment, *, exact: bool = False) -> list[str]:
    """The kernels that are worth having on this GPU and that the app can call, best first."""
    return [name for name in ranked(env, exact=exact) if apps.can_call(env, name)]


@multigpu.per_gpu(multigpu.union)
def ranked(env: Environment, *, exact: bool = False) -> list[str]:
    """Whatever the app. Which name diffusers has for a kernel may depend on its release."""
    row = row_for(env)
    names = [name for name in row.order if not exact or catalogue.backends()[name].exact] if row else []
    current = (*env.dispatcher.names, *catalogue.builtin_dispatcher().names)
    return _legacy_last(env, [name for name in names if name in current or catalogue.is_ours(name)])


def _legacy_last(env: Environment, names: list[str]) -> list[str]:
    """A kernel that is here in its old generation comes after one that is here too, and fits any torch."""
    here = {name: spec for name in names if (spec := catalogue.package_of(name)) and spec.name in env.packages}
    legacy = [name for name, spec in here.items() if catalogue.legacy_of(name, env.packages[spec.name].version)]
    better = [name for name, spec in here.items() if spec.any_torch]
    if not (legacy and better):
        return names
    rest = [name for name in names if name not in legacy]
    place = rest.index(better[0]) + 1
    return [*rest[:place], *legacy, *rest[place:]]


def candidates(env: Environment, *, exact: bool = False) -> list[str]:
    """What `best` may use where it measures faster, listed or not: one kernel of each family, none 4-bit or sparse."""
    known = (*env.dispatcher.names, *catalogue.builtin_dispatcher().names)
    names = []
    for name, spec in catalogue.backends().items():
        precise = spec.exact or (spec.bits == 8 and not spec.sparse and not exact)
        # One that must be traced is fast only when compiled.
        callable_here = spec.caller and not catalogue.limits_of(name).traced and (name in known or spec.ours)
        if spec.family == name != "native" and precise and callable_here:
            names.append(name)
    return names


# Which backend wins a measurement.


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


def fastest_first(times: Mapping[str, Time]) -> list[str]:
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
