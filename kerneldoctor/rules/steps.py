"""What `fix` may do here, and the next step after a command."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import PackageSpec
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.finding import Command, Finding, errors, outages
from kerneldoctor.core.report import CheckReport
from kerneldoctor.core.versions import numbers
from kerneldoctor.rules import apps, backends, best, builds, fixes, machine, multigpu, triton
from kerneldoctor.rules.backends import installed_findings, is_absence, own_verdict
from kerneldoctor.rules.conflicts import behind_pin, model_blockers
from kerneldoctor.rules.status import is_fault, obstacles

# The build itself is sound, and another package or the system is not. Removing it would fix nothing.
_OF_OTHERS = ("dependency-conflict", "triton-mismatch", "triton-toolchain", "store-damaged")
INTERRUPTED = "fix interrupted"
FIXING = ("install", "fix", "download")


class Repair(NamedTuple):
    """One package that is not as it should be."""

    package: str
    cause: Finding
    backends: tuple[str, ...] = ()  # those to make ready
    replaceable: bool = True  # False where no wheel can be chosen, such as without a GPU
    removable: bool = False  # it cannot work, so where no wheel fits it goes
    stops_models: bool = False

    def key(self, env: Environment) -> str:
        """Names this very fault, so that a failure to fix it is remembered for no other."""
        package = env.packages.get(self.package)
        return f"fix {self.package} {package.build if package else ''} {self.cause.code}"


def repairs(env: Environment) -> list[Repair]:
    """Those that stop every model come first. While torch cannot use the GPU, the kernels may be right and it wrong."""
    if env.torch is None or backends.torch_fault(env) or machine.gpu_blocker(env) or env.hardware.driver_fault:
        return []
    env = multigpu.shared_out(env)
    blockers = {finding.facts.package: finding for finding in model_blockers(env)}
    # The app needs its pinned version whether or not the kernel in it works here, and cannot do without it.
    pinned = {str(fault.facts.package): fault for fault in behind_pin(env)}
    found: list[Repair | None] = [Repair(name, fault, stops_models=True) for name, fault in pinned.items()]
    for spec in catalogue.packages().values():
        package = env.packages.get(spec.name)
        if package and spec.name not in pinned and not backends.is_out_of_reach(package, spec.modules[0]):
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


def unfixed(env: Environment) -> list[str]:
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
        return triton.headers_addable(env)
    if fault.code == "triton-missing":
        return not triton.unpublished(env)
    # Another release of the kernel may accept the package that is installed.
    return is_absence(fault) or fault.code == "dependency-conflict"


def _of_kernels(env: Environment) -> Repair | None:
    conflict = builds.kernels_conflict(env)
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


# What to do after a command: the next one to run, and never the one that has just failed.


def without_failed(env: Environment, findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """These findings, each with the fix that is worth following now."""
    return tuple(map(fix_updater(env), findings))


def fix_updater(env: Environment) -> Callable[[Finding], Finding]:
    """Gives `fix` for a package that stops every model, and something else for an install that has just failed."""
    # `install best` stands for other kernels too.
    failed = [name for name in env.passed_over if catalogue.package_of(name) and fixes.word_among(env, name) != "best"]
    pending = repairs(env) if model_blockers(env) else []
    urgent = [repair.package for repair in pending if repair.stops_models and repair.key(env) not in env.passed_over]

    def update(finding: Finding) -> Finding:
        # A conflict keeps its own fix, which names the version that would do.
        if finding.severity == "error" and finding.facts.package in urgent and finding.code != "dependency-conflict":
            return finding._replace(fix=fixes.own(env, "fix"))
        for name in failed:
            if fixes.installs(env, finding, name):
                return finding._replace(fix=_after_failure(env, name))
        return finding

    return update


def _after_failure(env: Environment, backend: str) -> str:
    spec = catalogue.package_of(backend)
    assert spec
    if spec.name in env.packages and can_help(env, spec.name):
        return fixes.own(env, "fix")
    tried = f"{backend} failed to install in the last hour, and the install said why."
    if backend in env.dispatcher.hub:
        return tried
    return f"{tried} If you have a wheel of {spec.name}, give that file to `install`."


def after_check(env: Environment, findings: Sequence[Finding], named: Sequence[str] = ()) -> Command | None:
    """Fix what is wrong, else add the best kernel. `named` are the backends that were asked about."""
    packages = [spec.name if (spec := catalogue.package_of(name)) else "torch" for name in named]
    if any(can_help(env, package) for package in packages) if named else can_help(env):
        return fixes.own(env, "fix")
    faults = [finding for finding in errors(findings) if finding.fix]
    step = unattended(faults[0]) if faults else None
    if step and any(fixes.installs(env, faults[0], name) and obstacles(env, [name]) for name in named):
        return None
    if step or any(not _is_only_absent(env, fault) for fault in faults):
        return step
    if (not named or errors(findings)) and best.to_install(env):
        return fixes.own(env, "install")
    cures = (unattended(finding) for finding in findings if finding.code == "known-bad-build")
    return next(filter(None, cures), None)


def _is_only_absent(env: Environment, fault: Finding) -> bool:
    """Then another kernel can help, whatever the fix says."""
    return fault.code in ("package-missing", "gpu-unsupported", "wrong-vendor") and env.torch is not None


def after_failure(env: Environment, findings: Sequence[Finding], named: Sequence[str] = ()) -> Command | None:
    """After a command that got nothing: fix what stays broken, else the first alternative that needs no consent."""
    packages = catalogue.package_names(named)
    if any(can_help(env, package) for package in packages or ["torch"]):
        return fixes.own(env, "fix")
    return first_alternative(findings)


def after_fix(env: Environment, attempt: Sequence[Finding], remaining: Sequence[Finding]) -> Command | None:
    """Nothing while an outage keeps a repair back: that is not remembered, so the steps could go round in a circle."""
    return None if outages(attempt) and unfixed(env) else after_check(env, remaining)


def first_alternative(findings: Iterable[Finding]) -> Command | None:
    """The first that needs no consent."""
    commands = (unattended(finding) for finding in findings if finding.code in ("advice", "known-bad-build"))
    return next(filter(None, commands), None)


def words(step: Command | None) -> tuple[str, ...] | None:
    """As a report's `next` holds it. One with a hidden part would not work."""
    return step.argv if step and "****" not in step else None


def unattended(finding: Finding) -> Command | None:
    """Its fix, if that fixes or adds something and a script may run it. To give consent is for the user alone."""
    fix = finding.fix
    return fix if isinstance(fix, Command) and fix.verb in FIXING and finding.code != "source-consent" else None


def next_step(report: CheckReport) -> str | None:
    """For a person: `next`, or else what only they can do."""
    env = report.environment
    if report.next:
        return fixes.command(env.python, *report.next)
    if env.torch is None and not env.python.foreign:
        return fixes.own(env, "check", "--python", "PATH") + "  (the Python or venv that runs your models)"
    return next((finding.fix for finding in errors(report.findings) if finding.fix and "****" not in finding.fix), None)
