"""The commands that change an environment: `install`, `fix`, `uninstall` and `undo`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence

from kerneldoctor import catalogue
from kerneldoctor.core import failures, settings, storage
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import KernelDoctorError, UsageError, bad_input, with_callbacks
from kerneldoctor.core.finding import Finding, error, errors, note, outages, unique, warning
from kerneldoctor.core.plan import Approve, Plan, Progress
from kerneldoctor.core.report import InstallReport, UndoReport
from kerneldoctor.core.versions import canonical
from kerneldoctor.hub.trust import Offer
from kerneldoctor.installer import journal, pipeline, transaction
from kerneldoctor.installer.journal import recover
from kerneldoctor.installer.pipeline import InstallResult
from kerneldoctor.installer.proposal import DECLINED, Proposal
from kerneldoctor.installer.request import Consent, Request, other_kernels
from kerneldoctor.probe import interpreter
from kerneldoctor.probe.interpreter import Layout, layouts
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import apps, diagnosis, fixes, multigpu, steps
from kerneldoctor.rules.diagnosis import after_removal, better_releases, diagnose
from kerneldoctor.rules.steps import without
from kerneldoctor.scan import backend_names, rescan, scan

# `install`: the best kernel that is available, or those that are named.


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
    """Make all of these backends work, or change nothing. With none, the best available, or the best `exact` one.

    One may be NAME==VERSION or a wheel file. `upgrade` also replaces a build that works, if a later one fits.
    `confirm` may veto the plan, and `approve` a large download; `consent` allows publishers, and `vouch`
    a Hub kernel from a wheelhouse that has no grant.
    """
    options = settings.load(python, gpu, sources, find_links, no_index)
    request = Request("install", (), options, backends=backends, exact=exact, upgrade=upgrade, dry_run=dry_run)
    request = request._replace(confirm=confirm, consent=consent, approve=approve, vouch=vouch, progress=progress)
    result = pipeline.run(scan(options, app), request)

    env, report = result.machine.env, result.report
    if not report.ok:
        report = _with_next(result)
    else:
        report = _with_use(env, report, result.names, exact=exact)
        if result.names is None and not (exact or upgrade or (dry_run and report.steps)):
            report = _with_upgrade(env, report, request)
    # Whoever chose a version is not told to leave it.
    unwanted = [offer for offer in better_releases(env) if offer.facts.package in result.constraints.typed]
    findings = [finding for finding in (*report.findings, *result.recovered) if finding not in unwanted]
    return report._replace(findings=request.repeated_in(findings))


def _with_next(result: InstallResult) -> InstallReport:
    env, report, names = result.machine.env, result.report, result.names or ()
    request = result.request
    one_build, found = result.constraints.names_a_build, list(report.findings)
    for judged in report.backends if names else ():
        if judged.status == "unsupported":
            found += other_kernels(env, judged.name, request)
    # A dry run has stored nothing. Of several that failed together any one may work alone, and so may another build.
    if len(names) == 1 and not one_build:
        env = env._replace(passed_over=(*env.passed_over, *names))
    findings = request.repeated_in(steps.without_failed(env, found))
    # Another kernel is no next step for someone who said no, or who wants one very build.
    step = None if result.declined else steps.after_failure(env, () if one_build else findings, names)
    return report._replace(findings=findings, next=steps.words(request.repeating(step)))


def _with_upgrade(env: Environment, report: InstallReport, request: Request) -> InstallReport:
    """A kernel that works is not replaced unasked, so its later release is the next step."""
    offers = request.repeated_in(better_releases(env))
    others = (finding for finding in report.findings if finding.identity not in {offer.identity for offer in offers})
    return report._replace(findings=(*others, *offers), next=steps.words(steps.first_alternative(offers)))


def _with_use(env: Environment, report: InstallReport, names: Sequence[str] | None, *, exact: bool) -> InstallReport:
    if report.gpus:
        return _with_each_use(env, report, exact=exact)
    chosen = names or [report.best or "native"]
    switch = apps.how_to_use(env, chosen, as_best=names is None, exact=exact)
    packages = catalogue.package_names(chosen)
    remarks = [
        finding for finding in (*better_releases(env), *diagnosis.uv_unlocked(env)) if finding.facts.package in packages
    ]
    remarks += [] if report.steps and not report.changed else after_removal(env, ())
    findings = unique([*report.findings, *apps.caveats(env, chosen), *remarks])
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


# `fix`: repair all that is broken and that kerneldoctor may touch.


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
    request = Request("fix", (), options, dry_run=dry_run)
    request = request._replace(confirm=confirm, consent=consent, approve=approve, progress=progress)
    result = pipeline.run(scan(options, app), request)

    env, report = result.machine.env, result.report._replace(findings=(*result.recovered, *result.report.findings))
    planned = dry_run and report.ok and (report.steps or report.hub or report.removed)
    if planned or result.declined:
        return report._replace(findings=request.repeated_in(report.findings))
    if not dry_run and not outages(report.findings):
        failures.record(env, options, steps.unfixed(env))
    env = env._replace(passed_over=(*env.passed_over, *steps.unfixed(env)))
    after = diagnose(env)
    remaining = [finding for finding in after.findings if finding.severity != "note" or finding.code == "no-gpu"]
    findings = request.repeated_in(steps.without_failed(env, [*report.findings, *remaining]))
    return report._replace(
        ok=report.ok and after.ok and not errors(findings),
        findings=findings,
        use=after.use if report.changed else None,
        use_needs=after.use_needs if report.changed else None,
        next=steps.words(request.repeating(steps.after_fix(env, report.findings, after.findings))),
    )


# `uninstall`: take kernel packages out, through the journal.


def uninstall(
    *backends: str,
    dry_run: bool = False,
    python: settings.StrPath | None = None,
    gpu: settings.Gpus = None,
    app: str | None = None,
    confirm: Callable[[Proposal], bool] | None = None,
) -> InstallReport:
    """Remove the packages of these backends, all or none. What they depend on stays, and `undo` brings them back."""
    if not backends:
        raise bad_input("name a backend to uninstall, such as sage")
    machine = scan(settings.load(python, gpu), app)
    names = list(dict.fromkeys(_package(machine.env, word) for word in backends))
    try:
        with transaction.as_findings():
            if dry_run or not (machine.env.interrupted_install or machine.env.packages.keys() & names):
                return _remove(machine, names, confirm, dry_run=True)
            with journal.exclusive(machine.interpreter):
                return _remove(rescan(machine), names, confirm, dry_run=False)
    except UsageError:
        raise
    except KernelDoctorError as exc:
        return InstallReport(False, exc.findings)


def _package(env: Environment, word: str) -> str:
    if canonical(word.strip()) in catalogue.packages():
        name = canonical(word.strip())
    else:
        (backend,) = backend_names(env, [word], to_fetch=True)
        spec = catalogue.package_of(backend)
        if word.strip().lower() in ("best", "auto"):
            raise bad_input(f"{word} stands for {backend} here; name the backend to uninstall")
        if spec is None:
            raise bad_input(f"{backend} is part of torch, which kerneldoctor never changes")
        if backend in env.dispatcher.hub:
            repo = env.dispatcher.hub[backend].repo
            message = f"{backend} is {repo}, in the Hub's cache, which other environments share"
            raise bad_input(
                message, f"This removes what loads every Hub kernel: {fixes.own(env, 'uninstall', 'kernels')}"
            )
        name = spec.name
    if not catalogue.packages()[name].guide and name != "kernels":
        raise bad_input(f"{name} is a part of torch for its device, which kerneldoctor never changes")
    return name


def _remove(
    machine: Machine, names: Sequence[str], confirm: Callable[[Proposal], bool] | None, *, dry_run: bool
) -> InstallReport:
    env = machine.env
    found = [note("package-missing", f"{name} is not installed") for name in names if name not in env.packages]
    present = [name for name in names if name in env.packages]
    if not present:
        return InstallReport(True, tuple(found))
    refusals = [refusal for name in present if (refusal := transaction.refusal(machine, name))]
    if refusals:
        return InstallReport(False, tuple(refusals))
    found += [*transaction.dependants(machine, present), *after_removal(without(env, present), present)]
    labels, remarks = transaction.labels(machine, present), transaction.remarks(machine, present)
    report = InstallReport(True, (*found, *remarks), removed=labels)
    if dry_run:
        return report
    if confirm and not confirm(Proposal((), (), Plan(findings=tuple(found)), removed=labels, remarks=remarks)):
        return report._replace(ok=False, findings=(DECLINED, *found))
    with transaction.begin(machine, removed=present) as change:
        moved = change.commit()
    return report._replace(findings=(*report.findings, *moved), changed=True)


# `undo`: take back the last install.


def undo(*, python: settings.StrPath | None = None) -> UndoReport:
    """Take back the last install, fix or uninstall, or one that was interrupted. Needs no network."""
    target = interpreter.find(python)
    try:
        with transaction.as_findings():
            recovered = recover(target)
            if recovered:
                return UndoReport(recovered[0].severity == "note", tuple(recovered))
            for layout in filter(journal.records, layouts(target)):
                if not storage.writable(layout.state):
                    message = f"the last install cannot be undone: {layout.state} is read-only"
                    raise KernelDoctorError("undo-refused", message, "Run it as the user who installed.")
                with storage.lock(layout.lock):
                    journal.recover_locked(layout)
                    for record in journal.records(layout)[-1:]:
                        done = transaction.undo(layout, record, interpreter.describe(target, has_pip=False))
                        return _undone(layout, done, python)
    except UsageError:
        raise
    except KernelDoctorError as exc:
        return UndoReport(False, exc.findings)
    return UndoReport(False, (error("undo-refused", "kerneldoctor has no install to undo in this environment"),))


def _undone(layout: Layout, done: journal.Journal, python: settings.StrPath | None) -> UndoReport:
    found = [
        note("advice", f"the last install only downloaded {build}, which stays cached") for build in done.downloaded
    ]
    found += [
        note("advice", f"{path} was changed since, so it stays")
        for path in (journal.absolute(layout, file.path) for file in done.created)
        if os.path.lexists(path)
    ]
    if done.replaced or done.steps:
        with contextlib.suppress(UsageError):  # the undo is done, whatever a variable for other commands holds
            env = scan(settings.load(python)).env
            found += _broken_again(env, done.replaced) + after_removal(env, [step.name for step in done.steps])
    return UndoReport(True, tuple(found), tuple(f"{step.name} {step.version}" for step in done.steps), done.replaced)


def _broken_again(env: Environment, restored: Sequence[str]) -> list[Finding]:
    names = [label.partition(" ")[0] for label in restored]
    return [
        warning(repair.cause.code, f"what was restored is broken: {repair.cause.message}", fixes.own(env, "fix"))
        for repair in steps.repairs(env)
        if repair.package in names
    ]
