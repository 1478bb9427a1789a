"""`fix`: decides for each repair between a wheel and removal, then makes one attempt of them all."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kerneldoctor.core.errors import KernelDoctorError, UsageError
from kerneldoctor.core.finding import Finding, errors, note, outages, unique
from kerneldoctor.core.report import InstallReport
from kerneldoctor.installer import transaction
from kerneldoctor.installer.finder import Finder
from kerneldoctor.installer.planner import Constraints
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules.backends import is_absence
from kerneldoctor.rules.steps import Repair, repairs, without
from kerneldoctor.workflow.attempting import Manner, attempt

_WAYS_BACK = ("source-consent", "source-build")


class _Choice(NamedTuple):
    backends: tuple[str, ...] = ()
    order: Constraints = Constraints(fixing=True)
    reasons: tuple[str, ...] = ()
    remarks: tuple[Finding, ...] = ()


def mend(machine: Machine, supply: Finder, manner: Manner) -> InstallReport:
    """The caller holds the lock. A replacement that fails its test counts as no wheel, and the plan is made again."""
    failed_tests: dict[str, Sequence[Finding]] = {}
    while True:
        choice = _choose(machine, supply, manner, failed_tests)
        if not choice.reasons:
            return InstallReport(True, choice.remarks)
        why = "\n".join(choice.reasons)
        report = attempt(machine, choice.backends, supply, manner._replace(order=choice.order, why=why, consent=None))
        tested = next((f.facts.package for f in errors(report.findings) if f.facts.stage in ("load", "run")), None)
        if report.changed or tested is None or tested in failed_tests:
            return report._replace(findings=unique([*report.findings, *choice.remarks]), why=why)
        failed_tests[tested] = report.findings


def _choose(machine: Machine, supply: Finder, manner: Manner, failed_tests: Mapping[str, Sequence[Finding]]) -> _Choice:
    """Each repair is judged without the packages that earlier ones take away, which may have been its cause."""
    choice, handled, future = _Choice(), set(), copy.copy(machine)
    while repair := next((item for item in repairs(future.env) if item.package not in handled), None):
        handled.add(repair.package)
        order = choice.order
        replaced = () if is_absence(repair.cause) or repair.package not in future.env.packages else (repair.package,)
        why_not = failed_tests.get(repair.package) or _no_wheel(future, repair, replaced, supply, manner)
        if repair.replaceable and not errors(why_not):
            order, gone = order._replace(replace=(*order.replace, *replaced)), replaced
            choice = choice._replace(backends=(*choice.backends, *repair.backends))
        elif _must_stay(machine, repair, why_not) is None:
            order, gone = order._replace(remove=(*order.remove, repair.package)), (repair.package,)
            choice = choice._replace(remarks=(*choice.remarks, *_on_removal(machine, repair, why_not)))
        else:
            choice = choice._replace(remarks=(*choice.remarks, *(_must_stay(machine, repair, why_not) or ())))
            continue
        choice = choice._replace(order=order, reasons=(*choice.reasons, repair.cause.message))
        future.env = without(future.env, gone)
    return choice


def _no_wheel(
    machine: Machine, repair: Repair, replaced: tuple[str, ...], supply: Finder, manner: Manner
) -> Sequence[Finding]:
    """The findings of a plan for this repair alone. An error among them means that there is none."""
    conda = transaction.by_conda(machine, repair.package) if replaced else None
    if conda or not repair.replaceable:
        return [conda] if conda else []
    trial = manner._replace(dry_run=True, order=Constraints(replace=replaced, fixing=True))
    try:
        report = attempt(machine, repair.backends, supply, trial)
    except UsageError:
        raise
    except KernelDoctorError as exc:
        return exc.findings
    return () if report.ok else report.findings


def _must_stay(machine: Machine, repair: Repair, why_not: Sequence[Finding]) -> Sequence[Finding] | None:
    """Why it is not removed; None if it is. A source that is down may have a wheel, so only need overrules that."""
    faults = errors(why_not)
    refused = any(fault.code == "install-refused" for fault in faults)
    if not repair.removable or refused or (outages(faults) and not repair.stops_models):
        return [*faults[:1], *(finding for finding in why_not if finding.code in _WAYS_BACK)]
    refusal = transaction.refusal(machine, repair.package)
    return [refusal] if refusal else None


def _on_removal(machine: Machine, repair: Repair, why_not: Sequence[Finding]) -> list[Finding]:
    reason = [
        note(fault.code, f"{repair.package} cannot be replaced, so it goes: {fault.message}")
        for fault in errors(why_not)[:1]
    ]
    ways_back = [finding for finding in why_not if finding.code in _WAYS_BACK]
    return [*transaction.dependants(machine, [repair.package]), *reason, *ways_back]
