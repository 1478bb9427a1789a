"""What to do after a command: the next one to run."""

from __future__ import annotations

from collections.abc import Sequence

from kerneldoctor.model.environment import Environment
from kerneldoctor.model.finding import Command, Finding, errors
from kerneldoctor.model.report import CheckReport
from kerneldoctor.rules import advice, best


def open_faults(env: Environment, findings: Sequence[Finding]) -> list[Finding]:
    """The errors that have a fix, other than an install that has just failed."""
    failed = {advice.install(env, name).argv for name in env.passed_over}
    return [finding for finding in errors(findings) if finding.fix and finding.command not in failed]


def after_check(env: Environment, findings: Sequence[Finding], *, named: bool) -> tuple[str, ...] | None:
    """Mend what is wrong, else add the best kernel."""
    faults = open_faults(env, findings)
    if faults:
        return _unattended(faults[0])
    if (not named or errors(findings)) and best.to_install(env):
        return advice.own(env, "install").argv
    return None


def after_install(findings: Sequence[Finding]) -> tuple[str, ...] | None:
    """After a failure, the first way out that needs no consent."""
    ways = (_unattended(finding) for finding in findings if finding.code == "advice")
    return next(filter(None, ways), None) if errors(findings) else None


def _unattended(finding: Finding) -> tuple[str, ...] | None:
    """Its fix, if a script may run that. To trust remote code is for the user alone."""
    if isinstance(finding.fix, Command) and finding.fix.ours and finding.code != "hub-untrusted":
        return finding.fix.argv
    return None


def next_step(report: CheckReport) -> str | None:
    """For a person: `next`, or else what only they can do."""
    env = report.environment
    if report.next:
        return advice.command(env.python, *report.next)
    if env.torch is None and not env.python.foreign:
        return advice.own(env, "check", "--python", "PATH") + "  (the Python or venv that runs your models)"
    return next((finding.fix for finding in open_faults(env, report.findings)), None)
