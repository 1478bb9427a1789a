"""After a failed test: which package to try an older version of."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from kerneldoctor.model.environment import Environment, Package
from kerneldoctor.model.plan import Wheel
from kerneldoctor.rules.ranges import applying

MAX_RETRIES = 8


def suspect(
    env: Environment, wheels: Sequence[Wheel], involved: Sequence[str], kernels: Collection[str]
) -> Package | None:
    """The first dependency that the plan adds and whose code was involved, or whatever pins it to that version."""
    added = {wheel.package.name: wheel.package for wheel in wheels if wheel.package.name not in kernels}
    name = next((name for name in involved if name in added), None)
    if name is None:
        return None
    package = added.pop(name)
    while parent := next((other for other in added.values() if _pins(env, other, package)), None):
        package = added.pop(parent.name)
    return package


def _pins(env: Environment, parent: Package, package: Package) -> bool:
    for item in applying(parent.requires, env.python):
        if item.name == package.name and any(rule.operator in ("==", "===") for rule in item.specifier):
            return True
    return False
