"""`install`: the best kernel that can be had, or those that are named."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kerneldoctor import catalogue
from kerneldoctor.core import settings
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import KernelDoctorError, UsageError, with_callbacks
from kerneldoctor.core.finding import outages, unique
from kerneldoctor.core.plan import Approve, Progress
from kerneldoctor.core.report import InstallReport
from kerneldoctor.core.settings import Settings
from kerneldoctor.hub.trust import Offer
from kerneldoctor.installer import alternatives
from kerneldoctor.installer.finder import Finder
from kerneldoctor.installer.journal import recover
from kerneldoctor.installer.planner import Constraints
from kerneldoctor.probe import results
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import apps, best, diagnosis, multigpu, steps
from kerneldoctor.rules.diagnosis import better_releases, upgrade_key
from kerneldoctor.scan import backend_names, per_gpu, rescan, scan, wants_best
from kerneldoctor.workflow import ordering, sharing, walking
from kerneldoctor.workflow.attempting import DECLINED, Manner, as_findings, attempt, exclusive, without_work
from kerneldoctor.workflow.planning import Consent, Proposal


@with_callbacks
def install(
    *backends: str,
    exact: bool = False,
    upgrade: bool = False,
    dry_run: bool = False,
    python: settings.StrPath | None = None,
    gpu: settings.Gpus = None,
    app: str | None = None,
    sources: settings.Many = None,
    find_links: settings.Many = None,
    no_index: bool = False,
    confirm: Callable[[Proposal], bool] | None = None,
    consent: Consent | None = None,
    progress: Progress | None = None,
    approve: Approve | None = None,
    vouch: Callable[[Offer], bool] | None = None,
) -> InstallReport:
    """Make all of these backends work, or change nothing. With none, the best that can be had, or the best `exact` one.

    One may be NAME==VERSION or a wheel file. `upgrade` also replaces a build that works, if a later one fits.
    `confirm` may veto the plan, and `approve` a large download; `consent` allows publishers, and `vouch`
    a Hub kernel from a wheelhouse that has no grant.
    """
    options = settings.load(python, gpu, sources, find_links, no_index)
    machine = scan(options, app)
    manner = Manner(dry_run, confirm, None if options.sources or options.no_index else consent, progress, vouch=vouch)
    try:
        with Finder(machine, options, progress, unattended=False, approve=approve) as supply, as_findings():
            words, order = ordering.understand(machine, backends, supply, upgrade=upgrade)
            names = (
                None
                if wants_best(machine.env, words, exact=exact)
                else backend_names(machine.env, words, to_fetch=True)
            )
            manner = manner._replace(order=order)
            settled = [] if dry_run else recover(machine.interpreter)
            if not dry_run and (settled or machine.env.interrupted_install):
                machine = rescan(machine)
            if names is None:
                report = _best(machine, supply, manner, exact=exact)
            else:
                report = _named(machine, names, supply, manner)
            if report.ok:
                env = rescan(machine).env if report.changed or upgrade else machine.env
                report = _with_use(env, report, names, exact=exact)
                if names is None and not (exact or upgrade or (dry_run and report.steps)):
                    report = _with_upgrade(env, report, options)
            else:
                report = _with_next(rescan(machine).env, report, names or (), order, options)
            return report._replace(findings=(*report.findings, *settled))
    except UsageError:
        raise
    except KernelDoctorError as exc:
        return InstallReport(False, exc.findings)


def _named(machine: Machine, names: Sequence[str], supply: Finder, manner: Manner) -> InstallReport:
    why = ", ".join(f"{name} ({best.precision(name)})" for name in names) + ", as named"
    try:
        report = _try(machine, names, supply, manner._replace(why=why))
    except walking.Declined as declined:
        return declined.report
    request = alternatives.Request("install", (), supply.settings)
    for judged in report.backends:
        if judged.status == "unsupported":
            others = alternatives.other_kernels(machine.env, judged.name, request)
            report = report._replace(findings=unique([*report.findings, *others]))
    return report


def _with_next(
    env: Environment, report: InstallReport, names: Sequence[str], order: Constraints, options: Settings
) -> InstallReport:
    if _tells_of_backend(names, order):  # a dry run has stored nothing
        env = env._replace(passed_over=(*env.passed_over, *names))
    findings = unique(alternatives.with_sources(env, steps.without_failed(env, report.findings), options))
    # Another kernel is no next step for someone who said no, or who wants one very build.
    remarks = () if order.ranges or order.replace else findings
    step = (
        None if DECLINED in findings else alternatives.repeating(env, steps.after_failure(env, remarks, names), options)
    )
    return report._replace(findings=findings, next=steps.words(step))


def _with_upgrade(env: Environment, report: InstallReport, options: Settings) -> InstallReport:
    """A kernel that works is not replaced unasked, so its later release is the next step."""
    offers = alternatives.with_sources(env, better_releases(env), options)
    others = (finding for finding in report.findings if finding.identity not in {offer.identity for offer in offers})
    return report._replace(findings=(*others, *offers), next=steps.words(steps.first_alternative(offers)))


def _tells_of_backend(names: Sequence[str], order: Constraints) -> bool:
    """Of several that failed together, any one may still be had alone; and so may another version or file."""
    return len(names) == 1 and not (order.ranges or order.replace)


def _with_use(env: Environment, report: InstallReport, names: Sequence[str] | None, *, exact: bool) -> InstallReport:
    if report.gpus:
        return _with_each_use(env, report, exact=exact)
    chosen = names or [report.best or "native"]
    switch = apps.how_to_use(env, chosen, as_best=names is None, exact=exact)
    packages = [spec.name for spec in map(catalogue.package_of, chosen) if spec]
    remarks = [
        finding for finding in (*better_releases(env), *diagnosis.uv_unlocked(env)) if finding.facts.package in packages
    ]
    findings = unique([*report.findings, *apps.not_callable(env, chosen), *remarks])
    return report._replace(findings=findings, use=switch.line, use_needs=switch.needs)


def _with_each_use(env: Environment, report: InstallReport, *, exact: bool) -> InstallReport:
    rows, findings, needs = [], list(report.findings), None
    for one, row in zip(env.each_gpu(), report.gpus, strict=True):
        own = _with_use(one, InstallReport(True, best=row.best), None, exact=exact)
        rows.append(row._replace(use=own.use))
        findings += own.findings
        needs = needs or own.use_needs
    line = multigpu.common(row.use for row in rows)
    return report._replace(findings=unique(findings), use=line, use_needs=needs, gpus=tuple(rows))


def _best(machine: Machine, supply: Finder, manner: Manner, *, exact: bool) -> InstallReport:
    order = manner.order._replace(no_legacy=not best.takes_legacy(machine.env))
    if machine.env.several_gpus:
        return _best_for_each(per_gpu(machine), supply, manner._replace(order=order), exact=exact)

    def one(name: str, why: str) -> InstallReport:
        return _try(machine, [name], supply, manner._replace(why=why, order=order))

    return walking.install_best(machine.env, one, exact=exact)


def _best_for_each(machine: Machine, supply: Finder, manner: Manner, *, exact: bool) -> InstallReport:
    def plan(name: str) -> InstallReport:
        return _try(machine, [name], supply, manner._replace(dry_run=True))

    def together(names: Sequence[str], why: str) -> InstallReport:
        try:  # the plans have asked for any consent already
            return _try(machine, names, supply, manner._replace(why=why, consent=None))
        except walking.Declined as declined:
            return declined.report

    report, passed_over = sharing.install_best(machine.env, plan, together, exact=exact)
    if not manner.dry_run:
        tried = [name for name in passed_over if without_work(machine, [name], manner.order) is None]
        results.record_attempt(machine.env, supply.settings, tried, failed=True)
    return report


def _try(machine: Machine, names: Sequence[str], supply: Finder, manner: Manner) -> InstallReport:
    """One attempt, under the lock where it may change something. Raises Declined if its plan is not confirmed."""
    answers, tried = [], True

    def confirm(proposal: Proposal) -> bool:
        answers.append(manner.confirm is None or manner.confirm(proposal))
        return answers[-1]

    try:
        with as_findings():
            if manner.dry_run:
                return attempt(machine, names, supply, manner)._replace(why=manner.why)
            report = without_work(machine, names, manner.order)
            tried = report is None or report.ok  # an obstacle says nothing of what can be had once it is gone
            if report is None:
                with exclusive(machine) as locked:
                    report = attempt(locked, names, supply, manner._replace(confirm=confirm))
    except UsageError:
        raise
    except KernelDoctorError as exc:
        report = InstallReport(False, exc.findings)
    report = report._replace(why=manner.why)
    if not all(answers):
        raise walking.Declined(names[0], report)
    if tried and not manner.dry_run:
        _remember(machine.env, supply.settings, names, manner.order, report)
    return report


def _remember(
    env: Environment, options: Settings, names: Sequence[str], order: Constraints, report: InstallReport
) -> None:
    answered = not outages(report.findings)
    if report.ok or (answered and _tells_of_backend(names, order)):
        results.record_attempt(env, options, names, failed=not report.ok)
    searched = order.upgrade or any(step.name in catalogue.packages() for step in report.steps)
    if searched and answered and not (order.ranges or order.replace):  # there is nothing later in these sources
        results.record_attempt(env, options, [upgrade_key(name) for name in names], failed=True)
