"""`install`: the best kernel that is available, or those that are named."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kerneldoctor import catalogue
from kerneldoctor.core import settings
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import with_callbacks
from kerneldoctor.core.finding import unique
from kerneldoctor.core.plan import Approve, Progress
from kerneldoctor.core.report import InstallReport
from kerneldoctor.core.settings import Settings
from kerneldoctor.hub.trust import Offer
from kerneldoctor.installer import pipeline
from kerneldoctor.installer.pipeline import InstallResult
from kerneldoctor.installer.proposal import Proposal
from kerneldoctor.installer.request import Consent, Request, other_kernels, repeating, with_sources
from kerneldoctor.rules import apps, diagnosis, multigpu, steps
from kerneldoctor.rules.diagnosis import better_releases
from kerneldoctor.scan import scan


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
        report = _with_next(result, request)
    else:
        report = _with_use(env, report, result.names, exact=exact)
        if result.names is None and not (exact or upgrade or (dry_run and report.steps)):
            report = _with_upgrade(env, report, options)
    return report._replace(findings=(*report.findings, *result.recovered))


def _with_next(result: InstallResult, request: Request) -> InstallReport:
    env, report, names = result.machine.env, result.report, result.names or ()
    one_build, found = result.constraints.names_a_build, list(report.findings)
    for judged in report.backends if names else ():
        if judged.status == "unsupported":
            found += other_kernels(env, judged.name, request)
    # A dry run has stored nothing. Of several that failed together any one may work alone, and so may another build.
    if len(names) == 1 and not one_build:
        env = env._replace(passed_over=(*env.passed_over, *names))
    findings = unique(with_sources(steps.without_failed(env, found), request.options))
    # Another kernel is no next step for someone who said no, or who wants one very build.
    step = None if result.declined else steps.after_failure(env, () if one_build else findings, names)
    return report._replace(findings=findings, next=steps.words(repeating(step, request.options)))


def _with_upgrade(env: Environment, report: InstallReport, options: Settings) -> InstallReport:
    """A kernel that works is not replaced unasked, so its later release is the next step."""
    offers = with_sources(better_releases(env), options)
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
