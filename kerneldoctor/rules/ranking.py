"""The kernels that are worth having on a GPU, in the catalogue's order."""

from __future__ import annotations

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import Ranking
from kerneldoctor.model.environment import Environment
from kerneldoctor.model.gpu import SOME_AMD, Gpu
from kerneldoctor.rules import apps


def row_for(env: Environment) -> Ranking | None:
    """The catalogue's row for this GPU. Several GPUs have one only if it is the same."""
    if env.several_gpus:
        first, *others = map(row_for, env.each_gpu())
        return first if all(row == first for row in others) else None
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


def ranked(env: Environment, *, exact: bool = False) -> list[str]:
    """Whatever the app. Which name diffusers has for a kernel may depend on its release."""
    if env.several_gpus:  # the oldest first: its kernels are the likeliest to run on them all
        gpus = sorted(env.hardware.gpus, key=lambda gpu: gpu.sm)
        return list(dict.fromkeys(name for gpu in gpus for name in ranked(env.on(gpu), exact=exact)))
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


def competitors(env: Environment, *, exact: bool = False) -> list[str]:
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
