"""A bare `install`: the walk down this GPU's kernels, with one attempt for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kerneldoctor.core.environment import Environment
from kerneldoctor.core.finding import Finding, errors, unique
from kerneldoctor.core.report import InstallReport
from kerneldoctor.rules import best
from kerneldoctor.rules.status import verdict

# No other kernel would fare better, so ending at native after one of these is a failure.
_OF_THE_ENVIRONMENT = ("install-refused", "install-failed")


class Declined(Exception):
    """The user said no to a plan. That is not a wish for the next kernel."""

    def __init__(self, backend: str, report: InstallReport) -> None:
        self.backend, self.report = backend, report


def install_best(env: Environment, attempt: Callable[[str, str], InstallReport], *, exact: bool) -> InstallReport:
    """`attempt` gets a backend and the reason for it, and installs it or changes nothing."""
    reports: dict[str, InstallReport] = {}

    def obtain(name: str) -> Sequence[Finding]:
        if name not in reports:
            reports[name] = attempt(name, best.why(env, name, exact=exact))
        return () if reports[name].changed else reports[name].findings

    try:
        pick = best.first_available(env, obtain, exact=exact)
        better = best.better_than(env, pick.backend)
        if better and not reports[pick.backend].steps:  # its old generation stays
            pick = best.first_available(env, obtain, exact=exact, first=better)
    except Declined as declined:
        return declined.report._replace(best=declined.backend)
    rejected = tuple(item for report in reports.values() for item in report.rejected)
    if pick.backend == "native":
        faults = [f for report in reports.values() for f in errors(report.findings) if f.code in _OF_THE_ENVIRONMENT]
        faults = errors(verdict(env, "native").findings) or faults
        if faults:
            return InstallReport(False, unique(faults), rejected=rejected)
    if unanswered := best.outage_errors(pick):
        return InstallReport(False, unanswered, rejected=rejected)
    if pick.backend == "native":
        return InstallReport(True, pick.findings, (), rejected, (verdict(env, "native"),), best="native", why=pick.why)
    report = reports[pick.backend]
    return report._replace(findings=unique([*report.findings, *pick.findings]), rejected=rejected, best=pick.backend)
