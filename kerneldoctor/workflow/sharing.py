"""`best` for several GPUs: each walks its own list, and what they come to is fetched together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.finding import Finding, errors, outages, unique
from kerneldoctor.core.report import DownloadReport, GpuReport, InstallReport
from kerneldoctor.rules import multigpu
from kerneldoctor.workflow import walking


class Outcome(NamedTuple):
    """What came of the walks."""

    report: InstallReport
    passed_over: tuple[str, ...]  # the kernels that were tried and could not be had


def install_best(
    env: Environment,
    plan: Callable[[str], InstallReport],
    install: Callable[[Sequence[str], str], InstallReport],
    *,
    exact: bool,
) -> Outcome:
    """`plan` is a dry run for one backend. `install` gets them all and the reasons, so there is one transaction."""
    plans: dict[str, InstallReport] = {}

    def planned(name: str, why: str) -> InstallReport:
        if name not in plans:
            plans[name] = plan(name)
        return plans[name]._replace(why=why)

    while True:
        walks = [walking.install_best(one, planned, exact=exact) for one in env.each_gpu()]
        names = list(dict.fromkeys(walk.best for walk in walks if walk.best and walk.best != "native"))
        report = InstallReport(all(walk.ok for walk in walks))
        if report.ok and names:
            report = install(names, "\n".join(str(walk.why) for walk in walks))
        culprits = _failed_test(report, names)
        if not culprits:
            passed_over = tuple(name for name, tried in plans.items() if not (tried.ok or outages(tried.findings)))
            return Outcome(_together(env, walks, report), passed_over)
        plans.update(dict.fromkeys(culprits, report))


def _failed_test(report: InstallReport, names: Sequence[str]) -> list[str]:
    """The kernels that stopped the transaction. Their GPUs walk on."""
    if report.changed:
        return []
    tested = [fault.facts.package for fault in errors(report.findings) if fault.facts.stage in ("load", "run")]
    specs = {name: catalogue.package_of(name) for name in names}
    return [name for name, spec in specs.items() if spec and spec.name in tested]


def _together(env: Environment, walks: Sequence[InstallReport], report: InstallReport) -> InstallReport:
    rows = []
    remarks: list[Finding] = []
    for gpu, walk in zip(env.hardware.gpus, walks, strict=True):
        verdicts = tuple(item for item in report.backends or walk.backends if item.name == walk.best)
        rows.append(GpuReport(gpu.name, gpu.arch, report.ok, walk.best, walk.why, backends=verdicts or walk.backends))
        remarks += walk.findings
    report = report._replace(
        findings=unique([*report.findings, *remarks]),
        rejected=tuple(dict.fromkeys(item for walk in walks for item in walk.rejected)),
    )
    if not all(walk.ok for walk in walks):
        return report
    why = "\n".join(str(row.why) for row in rows)
    return report._replace(best=multigpu.common(row.best for row in rows), why=why, gpus=tuple(rows))


def download_best(env: Environment, walk: Callable[[Environment], DownloadReport]) -> DownloadReport:
    """`walk` saves the best kernel for one GPU, beside whatever the folder holds."""
    reports = [walk(one) for one in env.each_gpu()]
    if not env.several_gpus:
        return reports[0]
    found = multigpu.findings([(gpu, report.findings) for gpu, report in zip(env.hardware.gpus, reports, strict=True)])
    whole = next((report for report in reversed(reports) if report.requirements), reports[0])
    return whole._replace(
        ok=all(report.ok for report in reports),
        findings=tuple(found),
        steps=tuple(dict.fromkeys(step for report in reports for step in report.steps)),
        rejected=tuple(dict.fromkeys(item for report in reports for item in report.rejected)),
    )
