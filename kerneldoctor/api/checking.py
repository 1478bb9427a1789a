"""`check`: which backends work here, and why the others do not."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import overload

from kerneldoctor.core import settings
from kerneldoctor.core.errors import bad_input
from kerneldoctor.core.finding import errors
from kerneldoctor.core.report import CheckReport, GroupedReport
from kerneldoctor.rules.diagnosis import diagnose
from kerneldoctor.scan import backend_names, scan


@overload
def check(
    *backends: str,
    run: bool = False,
    python: settings.StrPath | None = None,
    gpu: settings.Gpus = None,
    app: str | None = None,
    replay: settings.StrPath | None = None,
) -> CheckReport: ...


@overload
def check(
    *backends: str,
    run: bool = False,
    python: settings.StrPath | None = None,
    gpu: settings.Gpus = None,
    app: str | None = None,
    replay: settings.Many = None,
    cluster: bool = False,
    on_report: Callable[[GroupedReport], None] | None = None,
) -> CheckReport | GroupedReport: ...


def check(
    *backends: str,
    run: bool = False,
    python: settings.StrPath | None = None,
    gpu: settings.Gpus = None,
    app: str | None = None,
    replay: settings.Many = None,
    cluster: bool = False,
    on_report: Callable[[GroupedReport], None] | None = None,
) -> CheckReport | GroupedReport:
    """Judge these backends, or all of them. `run` also executes each ready one; `replay` judges a saved report.

    Several saved reports, or a folder of them, give a report with `groups`. So does `cluster`, for which every rank
    of a job makes this call; one of them calls `on_report` before any returns.
    """
    if replay is not None:
        if run or cluster or python is not None:
            raise bad_input(
                "a saved report is another machine: it cannot be combined with --run, --cluster or --python"
            )
        return _replay(settings.many(replay), backends, settings.gpu_list(gpu), app)
    if cluster:
        verdict = check_cluster(backends, on_report or (lambda _: None), run=run, python=python, gpu=gpu, app=app)
        if is_refused(verdict):
            raise bad_input(verdict.findings[0].message, verdict.findings[0].fix)
        return verdict
    machine = scan(settings.load(python, gpu), app)
    names = backend_names(machine.env, backends)
    if run:
        from kerneldoctor.selftest.verdicts import run_checks

        report = run_checks(machine, names)
    else:
        report = diagnose(machine.env, names)
    return report._replace(environment=report.environment._replace(installed=machine.inventory()))


def check_cluster(
    backends: Sequence[str],
    show: Callable[[GroupedReport], None],
    *,
    run: bool,
    python: settings.StrPath | None,
    gpu: settings.Gpus,
    app: str | None,
) -> GroupedReport:
    """`check(cluster=True)`, except that arguments which every rank refuses are left to the report."""
    from kerneldoctor.cluster import check_job

    target = None if python is None else os.fspath(python)
    return check_job(backends, show, run=run, python=target, gpu=settings.gpu_list(gpu), app=app)


def is_refused(report: GroupedReport) -> bool:
    """Did every rank refuse the arguments? That is bad usage, and no verdict."""
    return all(any(finding.code == "bad-input" for finding in errors(group.findings)) for group in report.groups)


def _replay(
    paths: Sequence[str], backends: Sequence[str], gpu: str | None, app: str | None
) -> CheckReport | GroupedReport:
    from kerneldoctor.api import replaying

    if not paths:
        raise bad_input("replay names no saved report")
    if len(paths) > 1 or os.path.isdir(paths[0]):
        return replaying.compare(paths, backends, gpu, app)
    env = replaying.read_saved(paths[0], gpu, app)
    return diagnose(env, backend_names(env, backends))
