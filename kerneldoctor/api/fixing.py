"""`fix`: mend all that is broken and that kerneldoctor may touch."""

from __future__ import annotations

from collections.abc import Callable

from kerneldoctor.core import settings
from kerneldoctor.core.errors import KernelDoctorError, UsageError, with_callbacks
from kerneldoctor.core.finding import errors, outages, unique
from kerneldoctor.core.plan import Approve, Progress
from kerneldoctor.core.report import InstallReport
from kerneldoctor.installer import alternatives
from kerneldoctor.installer.finder import Finder
from kerneldoctor.installer.journal import recover
from kerneldoctor.probe import results
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import steps
from kerneldoctor.rules.diagnosis import diagnose
from kerneldoctor.scan import per_gpu, rescan, scan
from kerneldoctor.workflow import mending
from kerneldoctor.workflow.attempting import Manner, as_findings, exclusive
from kerneldoctor.workflow.planning import Consent, Proposal


@with_callbacks
def fix(
    *,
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
) -> InstallReport:
    """In one transaction, replace each kernel that is stale, remove one that has no wheel, and add what they lack.

    `ok` says that nothing is left broken. The callbacks are those of `install`.
    """
    options = settings.load(python, gpu, sources, find_links, no_index)
    machine, answers = scan(options, app), []

    def ask(proposal: Proposal) -> bool:
        answers.append(confirm is None or confirm(proposal))
        return answers[-1]

    def ask_size(label: str, size: int) -> bool:
        answers.append(approve is None or approve(label, size))
        return answers[-1]

    manner = Manner(dry_run, ask, None if options.sources or options.no_index else consent, progress)
    try:
        with (
            Finder(machine, options, progress, unattended=False, approve=approve and ask_size) as supply,
            as_findings(),
        ):
            report = _mend(per_gpu(machine), supply, manner)
    except UsageError:
        raise
    except KernelDoctorError as exc:
        report = InstallReport(False, exc.findings)
    planned = dry_run and report.ok and (report.steps or report.hub or report.removed)
    if planned or not all(answers):
        return report
    env = rescan(machine).env
    if not dry_run and not outages(report.findings):
        results.record_attempt(env, options, steps.unfixed(env), failed=True)
    env = env._replace(passed_over=(*env.passed_over, *steps.unfixed(env)))
    after = diagnose(env)
    remaining = [finding for finding in after.findings if finding.severity != "note" or finding.code == "no-gpu"]
    findings = unique(
        alternatives.with_sources(env, steps.without_failed(env, [*report.findings, *remaining]), options)
    )
    return report._replace(
        ok=report.ok and after.ok and not errors(findings),
        findings=findings,
        use=after.use if report.changed else None,
        use_needs=after.use_needs if report.changed else None,
        next=steps.words(alternatives.repeating(env, steps.after_fix(env, report.findings, after.findings), options)),
    )


def _mend(machine: Machine, supply: Finder, manner: Manner) -> InstallReport:
    if manner.dry_run:
        return mending.mend(machine, supply, manner)
    settled = recover(machine.interpreter)
    machine = rescan(machine)
    if not steps.repairs(machine.env):  # not even a lock file is written
        return InstallReport(True, tuple(settled))
    with exclusive(machine) as locked:
        report = mending.mend(locked, supply, manner)
    return report._replace(findings=(*settled, *report.findings))
