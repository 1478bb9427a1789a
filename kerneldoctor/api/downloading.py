"""`download`: the chosen wheels, Hub kernels and a hash-pinned requirements file, for Docker or another machine."""

from __future__ import annotations

import os
import re

from kerneldoctor import catalogue
from kerneldoctor.api.replaying import read_saved
from kerneldoctor.core import settings, storage
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import bad_input, with_callbacks
from kerneldoctor.core.finding import Finding, note, warning
from kerneldoctor.core.plan import Progress
from kerneldoctor.core.report import DownloadReport, InstallReport
from kerneldoctor.core.text import shorten
from kerneldoctor.installer import pipeline, wheelhouse
from kerneldoctor.installer.pipeline import InstallResult
from kerneldoctor.installer.planner import Constraints
from kerneldoctor.installer.request import Consent, Request
from kerneldoctor.probe import interpreter
from kerneldoctor.probe.machine import AbsentMachine
from kerneldoctor.rules import fixes, multigpu, steps
from kerneldoctor.rules.machine import torch_missing
from kerneldoctor.scan import scan

_TAG = r"[A-Za-z0-9]\w{0,60}"
_MOST_PLATFORMS = 500


@with_callbacks
def download(
    *backends: str,
    dest: settings.StrPath,
    exact: bool = False,
    python: settings.StrPath | None = None,
    gpu: settings.Gpus = None,
    app: str | None = None,
    replay: settings.Many = None,
    sources: settings.Many = None,
    find_links: settings.Many = None,
    no_index: bool = False,
    consent: Consent | None = None,
    progress: Progress | None = None,
) -> DownloadReport:
    """Fetch each kernel, installed here or not, and the wheels of the dependencies that are missing here.

    With `replay`, one saved `check --json`, all of that is chosen for the machine that wrote it.
    """
    folder = os.path.abspath(storage.expand_home(os.fspath(dest)))
    if not backends:
        raise bad_input("name a backend to download, such as sage, or best")
    wheelhouse.check_folder(folder)
    options = settings.load(python, gpu, sources, find_links, no_index)
    request = Request("download", ("--dest", os.fspath(dest)), options, backends=backends, exact=exact, dest=folder)
    if replay is None:
        machine = scan(options, app)
    else:
        path = _one_report(replay, python)
        machine = _saved_machine(path, settings.gpu_list(gpu), app)
        here = interpreter.describe(machine.interpreter, has_pip=True)
        request = request._replace(words=("--replay", path, *request.words), here=here)
    result = pipeline.run(machine, request._replace(consent=consent, progress=progress))

    report = _report(result, folder, os.fspath(dest), exact=exact)
    if not machine.is_here:
        report = report._replace(findings=wheelhouse.for_other_machine(machine.env, report.findings, request))
    elif machine.env.torch is None and not report.ok:
        fix = "Save `kerneldoctor check --json` on that machine, and give the file to --replay."
        hint = note("advice", "a download for another machine needs no torch here", fix)
        report = report._replace(findings=(*report.findings, hint))
    report = report._replace(findings=request.repeated_in(report.findings))
    step = None if report.ok else steps.first_alternative(report.findings)
    return report._replace(next=steps.words(step))


def _report(result: InstallResult, folder: str, dest: str, *, exact: bool) -> DownloadReport:
    env, report, saved = result.machine.env, result.report, result.committed
    if result.names is None and env.torch is None:
        return DownloadReport(False, (torch_missing(env),))
    found = [*_choices(env, report), *report.findings] if report.ok and result.names is None else list(report.findings)
    if saved is None:
        return DownloadReport(report.ok, tuple(found), (), report.rejected)
    names = [name for name in saved.backends if catalogue.package_of(name)]
    if not result.machine.is_here:
        found += wheelhouse.unchecked(env, names, saved.plan.wheels)
    pins = wheelhouse.pins_in(folder)
    if pins is None:
        path = os.path.join(folder, wheelhouse.PINS)
        found.append(warning("bad-input", f"{path} is not kerneldoctor's, so it was left as it is"))
    words = [_word(name, result.constraints) for name in names]
    if result.names is None and env.several_gpus:  # no one kernel need run on them all, so it is chosen again there
        words = ["--exact"] if exact else []
    return DownloadReport(
        True,
        tuple(found),
        report.steps,
        report.rejected,
        os.path.join(folder, wheelhouse.REQUIREMENTS),
        pins=pins,
        hub=report.hub,
        on_target=wheelhouse.commands_on_target(env, words, saved, dest),
    )


def _choices(env: Environment, report: InstallReport) -> list[Finding]:
    """What `best` has come to on each GPU."""

    def said(backend: str | None, why: str | None) -> Finding:
        if backend and catalogue.package_of(backend):
            return note("advice", str(why))
        return warning("no-wheel", "no kernel for this GPU can be downloaded")

    if not report.gpus:
        return [said(report.best, report.why)]
    rows = zip(env.hardware.gpus, report.gpus, strict=True)
    return multigpu.findings([(gpu, [said(row.best, row.why)]) for gpu, row in rows])


def _word(backend: str, constraints: Constraints) -> str:
    """What `install` is given to take the same, from a folder that may hold other versions too."""
    spec = catalogue.package_of(backend)
    return fixes.word_for(backend) + constraints.ranges.get(spec.name if spec else "", "")


def _one_report(replay: settings.Many, python: settings.StrPath | None) -> str:
    paths = settings.many(replay)
    if len(paths) != 1:
        fix = "Download once for each kind of machine, each into its own --dest; for several GPUs, add --gpu."
        raise bad_input(f"a download is for one machine, and --replay names {len(paths)} reports", fix)
    if python is not None:
        raise bad_input("a saved report is another machine: it cannot be combined with --python")
    return paths[0]


def _saved_machine(path: str, gpu: str | None, app: str | None) -> AbsentMachine:
    """The machine of a saved `check --json`. Raises UsageError unless it says which wheels its Python takes."""
    fix = "Give --replay the file that `kerneldoctor check --json` wrote on the machine that the wheels are for."
    if os.path.isdir(path):
        raise bad_input(f"{shorten(path, 200)} is a folder, and a download is for one machine", fix)
    env = read_saved(path, gpu, app)
    python = env.python
    has_tags = all(re.fullmatch(_TAG, tag, re.ASCII) for tag in (python.abi or "", *python.platforms))
    has_version = re.match(r"3\.[0-9]{1,2}\b", python.version or "")
    if not (has_tags and has_version and 0 < len(python.platforms) <= _MOST_PLATFORMS):
        raise bad_input(f"{shorten(path, 200)} does not say which Python and platform it is of", fix)
    return AbsentMachine(env)
