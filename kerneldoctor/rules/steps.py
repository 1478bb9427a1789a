"""What to do after a command: the next one to run, and never the one that has just failed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment
from kerneldoctor.model.finding import Command, Finding, errors, outages
from kerneldoctor.model.report import CheckReport
from kerneldoctor.rules import advice, best, repairs
from kerneldoctor.rules.neighbours import model_blockers
from kerneldoctor.rules.readiness import obstacles

MENDING = ("install", "fix", "download")


def without_failed(env: Environment, findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """These findings, each with the fix that is worth following now."""
    return tuple(map(amendment(env), findings))


def amendment(env: Environment) -> Callable[[Finding], Finding]:
    """Gives `fix` for a package that stops every model, and something else for an install that has just failed."""
    failed = {advice.install(env, name).argv: name for name in env.passed_over if catalogue.package_of(name)}
    failed.pop(advice.own(env, "install", "best").argv, None)  # it stands for other kernels too
    pending = repairs.repairs(env) if model_blockers(env) else []
    urgent = [repair.package for repair in pending if repair.stops_models and repair.key(env) not in env.passed_over]

    def amend(finding: Finding) -> Finding:
        # A conflict keeps its own fix, which names the version that would do.
        if finding.severity == "error" and finding.facts.package in urgent and finding.code != "dependency-conflict":
            return finding._replace(fix=advice.own(env, "fix"))
        if finding.command in failed:
            return finding._replace(fix=_after_failure(env, failed[finding.command]))
        return finding

    return amend


def _after_failure(env: Environment, backend: str) -> str:
    spec = catalogue.package_of(backend)
    assert spec
    if spec.name in env.packages and repairs.can_help(env, spec.name):
        return advice.own(env, "fix")
    tried = f"An install could not get {backend} within the last hour; it gave the reason, and the ways out."
    if backend in env.dispatcher.hub:
        return tried
    return f"{tried} For a wheel of {spec.name} from elsewhere, give `install` that file, a --source or --find-links."


def after_check(env: Environment, findings: Sequence[Finding], named: Sequence[str] = ()) -> Command | None:
    """Mend what is wrong, else add the best kernel. `named` are the backends that were asked about."""
    packages = [spec.name if (spec := catalogue.package_of(name)) else "torch" for name in named]
    if any(repairs.can_help(env, package) for package in packages) if named else repairs.can_help(env):
        return advice.own(env, "fix")
    faults = [finding for finding in errors(findings) if finding.fix]
    step = unattended(faults[0]) if faults else None
    if any(step == advice.install(env, name) and obstacles(env, [name]) for name in named):
        return None
    if step or any(not _is_only_absent(env, fault) for fault in faults):
        return step
    if (not named or errors(findings)) and best.to_install(env):
        return advice.own(env, "install")
    return None


def _is_only_absent(env: Environment, fault: Finding) -> bool:
    """Then another kernel is a way on, whatever the fix says."""
    return fault.code in ("package-missing", "gpu-unsupported", "wrong-vendor") and env.torch is not None


def after_failure(env: Environment, findings: Sequence[Finding], named: Sequence[str] = ()) -> Command | None:
    """After a command that got nothing: mend what stays broken, else the first way out that needs no consent."""
    packages = [spec.name for spec in map(catalogue.package_of, named) if spec]
    if any(repairs.can_help(env, package) for package in packages or ["torch"]):
        return advice.own(env, "fix")
    return way_out(findings)


def after_fix(env: Environment, attempt: Sequence[Finding], remaining: Sequence[Finding]) -> Command | None:
    """Nothing while an outage keeps a repair back: that is not remembered, so the steps could go round in a circle."""
    return None if outages(attempt) and repairs.unmended(env) else after_check(env, remaining)


def way_out(findings: Iterable[Finding]) -> Command | None:
    """The first that needs no consent."""
    ways = (unattended(finding) for finding in findings if finding.code == "advice")
    return next(filter(None, ways), None)


def words(step: Command | None) -> tuple[str, ...] | None:
    """As a report's `next` holds it. One with a hidden part would not work."""
    return step.argv if step and "****" not in step else None


def unattended(finding: Finding) -> Command | None:
    """Its fix, if that mends or adds something and a script may run it. To give consent is for the user alone."""
    fix = finding.fix
    return fix if isinstance(fix, Command) and fix.verb in MENDING and finding.code != "source-consent" else None


def next_step(report: CheckReport) -> str | None:
    """For a person: `next`, or else what only they can do."""
    env = report.environment
    if report.next:
        return advice.command(env.python, *report.next)
    if env.torch is None and not env.python.foreign:
        return advice.own(env, "check", "--python", "PATH") + "  (the Python or venv that runs your models)"
    return next((finding.fix for finding in errors(report.findings) if finding.fix and "****" not in finding.fix), None)
