"""What `fix` may do here: the installed kernel packages that it would complete, replace or remove."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import PackageSpec
from kerneldoctor.model.environment import Environment
from kerneldoctor.model.finding import Finding, errors
from kerneldoctor.model.versions import numbers
from kerneldoctor.rules import access, apps, builds, dependencies, fleet, headers, machine, triton
from kerneldoctor.rules.backends import installed_findings, is_absence, own_verdict
from kerneldoctor.rules.neighbours import model_blockers
from kerneldoctor.rules.readiness import is_fault

# The build itself is sound, and another package or the system is not. Removing it would mend nothing.
_OF_OTHERS = ("dependency-conflict", "triton-mismatch", "triton-toolchain", "store-damaged")
INTERRUPTED = "fix interrupted"


class Repair(NamedTuple):
    """One package that is not as it should be."""

    package: str
    cause: Finding
    backends: tuple[str, ...] = ()  # those to make ready
    replaceable: bool = True  # False where no wheel can be chosen, such as without a GPU
    removable: bool = False  # it cannot work, so where no wheel fits it goes
    stops_models: bool = False

    def key(self, env: Environment) -> str:
        """Names this very fault, so that a failure to mend it is remembered for no other."""
        package = env.packages.get(self.package)
        return f"fix {self.package} {package.build if package else ''} {self.cause.code}"


def repairs(env: Environment) -> list[Repair]:
    """Those that stop every model come first. While torch cannot use the GPU, the kernels may be right and it wrong."""
    if env.torch is None or access.torch_fault(env) or machine.gpu_blocker(env) or env.hardware.driver_fault:
        return []
    env = fleet.shared_out(env)
    blockers = {finding.facts.package: finding for finding in model_blockers(env)}
    found = []
    for spec in catalogue.packages().values():
        package = env.packages.get(spec.name)
        if package and not access.is_out_of_reach(package, spec.modules[0]):
            found.append(_of_kernels(env) if spec.name == "kernels" else _of_wheel(env, spec, blockers.get(spec.name)))
    found += _of_hub(env)
    return sorted(filter(None, found), key=lambda repair: not repair.stops_models)


def without(env: Environment, names: Collection[str]) -> Environment:
    """The environment as it will be once these packages are gone."""
    packages = {name: package for name, package in env.packages.items() if name not in names}
    return env._replace(packages=packages, versions={n: v for n, v in env.versions.items() if n not in names})


def can_help(env: Environment, package: str | None = None) -> bool:
    """Is there something for `fix` to try that has not just failed? With `package`, something that bears on that."""
    if env.interrupted_install and INTERRUPTED not in env.passed_over:
        return True
    for repair in repairs(env):
        if repair.key(env) in env.passed_over or not (package in (None, repair.package) or repair.stops_models):
            continue
        if repair.removable or not any(name in env.passed_over for name in repair.backends):
            return True
    return False


def unmended(env: Environment) -> list[str]:
    """What to remember as failed once `fix` has left things like this. An install would try the same wheels."""
    names = [name for repair in repairs(env) for name in (repair.key(env), *repair.backends)]
    return [*names, INTERRUPTED] if env.interrupted_install else names


def _of_wheel(env: Environment, spec: PackageSpec, blocker: Finding | None) -> Repair | None:
    names = [backend.name for backend in catalogue.backends().values() if backend.package == spec.name]
    usual, *variants = (own_verdict(env, name) for name in names)
    if usual.status == "unsupported" or not spec.installable:
        return Repair(spec.name, blocker, (), False, True, True) if blocker else None
    if usual.status == "ready":
        broken = [item for item in variants if item.status == "broken" and item.findings[0].code != "store-damaged"]
        if blocker:
            return Repair(spec.name, blocker, (usual.name,), True, True, True)
        names = [usual.name, *(item.name for item in broken)]
        return Repair(spec.name, broken[0].findings[0], tuple(names)) if broken else None
    faults = errors(usual.findings)
    own = [fault for fault in faults if not is_absence(fault) and fault.code not in _OF_OTHERS]
    if usual.status == "broken" and not is_fault(usual):
        return None
    if not (own or blocker) and not all(_can_be_added(env, fault) for fault in faults):
        return None
    elsewhere = [own_verdict(one, usual.name) for one in env.each_gpu()]  # it may serve another GPU of the list
    useless = bool(own) and not spec.shared and not any(item.status == "ready" for item in (*variants, *elsewhere))
    cause = (own or faults)[0]
    return Repair(spec.name, cause, (usual.name,), True, useless or bool(blocker), bool(blocker))


def _can_be_added(env: Environment, fault: Finding) -> bool:
    if fault.code == "triton-toolchain":
        return headers.addable(env)
    if fault.code == "triton-missing":
        return not triton.unpublished(env)
    # Another release of the kernel may accept the package that is installed.
    return is_absence(fault) or fault.code == "dependency-conflict"


def _of_kernels(env: Environment) -> Repair | None:
    conflict = dependencies.kernels_conflict(env)
    if conflict:
        return Repair("kernels", conflict, removable=True, stops_models=True)
    for name in env.dispatcher.hub:
        if apps.can_call(env, name) and own_verdict(env, name).status == "broken":
            faults = errors(installed_findings(env, catalogue.packages()["kernels"], env.packages["kernels"], name))
            faults = [fault for fault in faults if fault.facts.package == "kernels"]
            if faults:
                return Repair("kernels", faults[0])
    return None


def kernels_floor(env: Environment) -> str:
    """The oldest `kernels` that every Hub backend accepts."""
    return max(filter(None, (builds.floor(env, name) for name in env.dispatcher.hub)), key=numbers, default="0")


def _of_hub(env: Environment) -> list[Repair | None]:
    """One for each repository whose cached files are not what was downloaded."""
    by_repo: dict[str, Repair | None] = {}
    for name, kernel in (item for one in env.each_gpu() for item in one.hub.items()):
        for fault in errors(kernel.findings):
            if fault.code == "hub-tampered" and apps.can_call(env, name) and own_verdict(env, name).status == "broken":
                by_repo.setdefault(kernel.repo, Repair(kernel.repo, fault, (name,)))
    return list(by_repo.values())
