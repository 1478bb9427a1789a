"""From the backends that were asked for to the packages that need a plan."""

from __future__ import annotations

from collections.abc import Sequence

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment
from kerneldoctor.planner.plan import Want
from kerneldoctor.rules.readiness import is_sound


def wants(env: Environment, names: Sequence[str], *, fresh: bool = False) -> list[Want]:
    """`fresh` asks for the kernel's wheel even where it is installed."""
    by_package: dict[str, list[str]] = {}
    for name in names:
        spec = catalogue.package_of(name)
        if spec:
            by_package.setdefault(spec.name, []).append(name)
    return [Want(name, tuple(users), not fresh and is_sound(env, users)) for name, users in by_package.items()]
