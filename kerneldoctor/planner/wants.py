"""From the backends that were asked for to the packages that need a plan, and what to say when there is none."""

from __future__ import annotations

from collections.abc import Sequence

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment
from kerneldoctor.model.finding import Finding, Verdict, error, errors, note
from kerneldoctor.model.plan import Plan
from kerneldoctor.planner.plan import Want, nearest_first, turned_down
from kerneldoctor.rules import backends, triton

_REASONS_SHOWN = 12


def obstacles(env: Environment, verdict: Verdict) -> list[Finding]:
    """What stands in a backend's way and is not for an install to cure."""
    found = errors(verdict.findings)
    spec = catalogue.package_of(verdict.name)
    if verdict.status == "unsupported" or spec is None:
        return found
    if not spec.installable:
        message = f"kerneldoctor installs only wheels, and {spec.name} has none: {spec.advice or 'see its own guide'}"
        return [error("no-wheel", message, found[0].fix), *found] if found else []
    package = env.packages.get(spec.name)
    shadowed = package is not None and package.shadowed_by is not None
    found = [f for f in found if f.code == "torch-missing" or (shadowed and f.code == "package-clash")]
    return found + (triton.for_kernel(env, spec.name) if spec.needs_triton and triton.installed(env) else [])


def wants(env: Environment, names: Sequence[str], *, fresh: bool = False) -> list[Want]:
    """`fresh` asks for the kernel's wheel even where it is installed."""
    by_package: dict[str, list[str]] = {}
    for name in names:
        if spec := catalogue.package_of(name):
            by_package.setdefault(spec.name, []).append(name)
    return [Want(name, tuple(users), not fresh and is_sound(env, users)) for name, users in by_package.items()]


def is_sound(env: Environment, names: Sequence[str]) -> bool:
    """Is their package installed, and in need of nothing but additions?"""
    spec = catalogue.package_of(names[0])
    package = env.packages.get(spec.name) if spec else None
    if spec is None or package is None:
        return False
    found = (f for name in names for f in errors(backends.installed_findings(env, spec, package, name)))
    return all(backends.is_absence(env, names[0], finding) for finding in found)


def reasons(env: Environment, plan: Plan) -> list[Finding]:
    """Why the nearest wheels were turned down. The report's `rejected` holds them all."""
    nearest = nearest_first(env, plan.rejected)
    too_old = [item for item in nearest if item.reasons[0].code == "package-too-old"]
    shown = [item for item in nearest if item not in too_old[1:]][:_REASONS_SHOWN]
    return [note(reason.code, turned_down(item, reason)) for item in shown for reason in item.reasons]
