"""`fix`: repair all that is broken and that kerneldoctor may touch."""

from __future__ import annotations

from collections.abc import Callable

from kerneldoctor.core import failures, settings
from kerneldoctor.core.errors import with_callbacks
from kerneldoctor.core.finding import errors, outages, unique
from kerneldoctor.core.plan import Approve, Progress
from kerneldoctor.core.report import InstallReport
from kerneldoctor.installer import pipeline
from kerneldoctor.installer.proposal import Proposal
from kerneldoctor.installer.request import Consent, Request, repeating, with_sources
from kerneldoctor.rules import steps
from kerneldoctor.rules.diagnosis import diagnose
from kerneldoctor.scan import scan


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
        return report
    if not dry_run and not outages(report.findings):
        failures.record(env, options, steps.unfixed(env))
    env = env._replace(passed_over=(*env.passed_over, *steps.unfixed(env)))
    after = diagnose(env)
    remaining = [finding for finding in after.findings if finding.severity != "note" or finding.code == "no-gpu"]
    findings = unique(with_sources(steps.without_failed(env, [*report.findings, *remaining]), options))
    return report._replace(
        ok=report.ok and after.ok and not errors(findings),
        findings=findings,
        use=after.use if report.changed else None,
        use_needs=after.use_needs if report.changed else None,
        next=steps.words(repeating(steps.after_fix(env, report.findings, after.findings), options)),
    )
