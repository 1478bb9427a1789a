"""From the backends that were asked for to the packages that need a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment
from kerneldoctor.planner.plan import Limit, Want
from kerneldoctor.rules import repairs
from kerneldoctor.rules.ranges import allows
from kerneldoctor.rules.readiness import is_sound


class Order(NamedTuple):
    """What is asked for, beyond that some backends work. Each name here is a package's."""

    ranges: Mapping[str, str] = {}  # as in sageattention==2.2.0
    replace: tuple[str, ...] = ()  # even where the installed build looks sound
    remove: tuple[str, ...] = ()
    upgrade: bool = False
    no_legacy: bool = False  # a kernel's old generation will not do, since another kernel is better
    mending: bool = False  # what else stops the app is dealt with too, or told
    typed: Mapping[str, str] = {}  # the argument that gave its range or its file


def wants(env: Environment, names: Sequence[str], order: Order, *, fresh: bool = False) -> list[Want]:
    """`fresh` asks for the kernel's wheel even where it is installed."""
    by_package: dict[str, list[str]] = {name: [] for name in order.replace}
    for name in names:
        spec = catalogue.package_of(name)
        if spec:
            by_package.setdefault(spec.name, []).append(name)
    found = []
    for name, users in by_package.items():
        keep = not fresh and name not in order.replace and is_sound(env, users)
        keep = keep and allows(order.ranges.get(name, ""), env.packages[name].version)
        newer_than = env.packages[name].version if keep and order.upgrade else None
        found.append(Want(name, tuple(users), keep, _limits(env, name, users, order), newer_than))
    return found


def _limits(env: Environment, name: str, users: Sequence[str], order: Order) -> tuple[Limit, ...]:
    legacy, limits = catalogue.packages()[name].legacy, []
    if name in order.ranges:
        limits.append((order.ranges[name], "the command"))
    if name in env.app.pins:
        limits.append((env.app.pins[name], "ComfyUI"))
    if legacy and order.no_legacy:
        limits.append((f">={legacy.below}", "best"))
    if name == "kernels" and not users:
        limits.append((f">={repairs.kernels_floor(env)}", "diffusers"))
    return tuple(limits)
