"""`download`: the chosen wheels, Hub kernels and a hash-pinned requirements file, for Docker or another machine."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core import settings, storage
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import KernelDoctorError, UsageError, bad_input, with_callbacks
from kerneldoctor.core.finding import Finding, error, note, unique, warning
from kerneldoctor.core.plan import Progress, Wheel
from kerneldoctor.core.report import DownloadReport
from kerneldoctor.hub import fetch
from kerneldoctor.hub.fetch import Remote
from kerneldoctor.hub.saved import place_for
from kerneldoctor.installer.alternatives import Request
from kerneldoctor.installer.finder import Finder
from kerneldoctor.installer.planner import Constraints, kernel_requirements
from kerneldoctor.probe import interpreter
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.site import read_text
from kerneldoctor.rules import best, fixes, steps
from kerneldoctor.rules.machine import torch_missing
from kerneldoctor.rules.status import obstacles, verdict
from kerneldoctor.scan import backend_names, per_gpu, scan, wants_best
from kerneldoctor.workflow import carrying, ordering, planning, sharing
from kerneldoctor.workflow.planning import Consent

_HEADER = "# Written by kerneldoctor. Install with: pip install --no-deps --require-hashes -r requirements.txt\n"
PINS = "pins.txt"
_PINS_HEADER = "# Written by kerneldoctor. Include it with -r, and give pip this folder with --find-links.\n"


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
    requirements = os.path.join(folder, "requirements.txt")
    if not backends:
        raise bad_input("name a backend to download, such as sage, or best")
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise bad_input(f"{folder} is not a folder")
    if os.path.exists(requirements) and not read_text(requirements).startswith(_HEADER):
        raise bad_input(f"{requirements} exists and is not kerneldoctor's; choose another --dest")
    options = settings.load(python, gpu, sources, find_links, no_index)
    request = Request("download", ("--dest", os.fspath(dest)), options)
    if replay is None:
        machine = scan(options, app)
    else:
        path = _one_report(replay, python)
        machine = carrying.saved_machine(path, settings.gpu_list(gpu), app)
        here = interpreter.describe(machine.interpreter, has_pip=True)
        request = request._replace(words=("--replay", path, *request.words), here=here)
    asking = None if options.sources or options.no_index else consent
    with Finder(machine, options, progress, unattended=False) as supply:
        job = _Job(supply, asking, request, progress, os.fspath(dest), folder, {})
        try:
            report = job.run(machine, backends, exact=exact)
        except OSError as exc:
            message = f"{exc.filename or folder} cannot be written: {exc.strerror}"
            fix = "Choose another --dest, or free some space."
            return DownloadReport(False, (error("install-failed", message, fix),))
    findings = report.findings if machine.is_here else carrying.told_apart(machine.env, report.findings, request)
    if machine.is_here and machine.env.torch is None and not report.ok:
        fix = "Save `kerneldoctor check --json` on that machine, and give the file to --replay."
        findings = (*findings, note("advice", "a download for another machine needs no torch here", fix))
    return report._replace(
        findings=findings, next=None if report.ok else steps.words(steps.first_alternative(findings))
    )


def _one_report(replay: settings.Many, python: settings.StrPath | None) -> str:
    paths = [replay] if isinstance(replay, (str, os.PathLike)) else list(replay or ())
    if len(paths) != 1:
        fix = "Download once for each kind of machine, each into its own --dest; for several GPUs, add --gpu."
        raise bad_input(f"a download is for one machine, and --replay names {len(paths)} reports", fix)
    if python is not None:
        raise bad_input("a saved report is another machine: it cannot be combined with --python")
    return os.fspath(paths[0])


class _Job(NamedTuple):
    supply: Finder
    consent: Consent | None
    request: Request
    progress: Progress | None
    dest: str  # as it was typed
    folder: str
    saved: dict[str, list[Remote]]  # each backend that has been saved, with its Hub builds

    def run(self, machine: Machine, backends: Sequence[str], *, exact: bool) -> DownloadReport:
        env = machine.env
        words, order = ordering.understand(machine, backends, self.supply, upgrade=False)
        if wants_best(env, words, exact=exact):
            order = Constraints(no_legacy=not best.takes_legacy(env))
            shared = per_gpu(machine)
            save = functools.cache(lambda name: self._save(shared, [name], order))
            report = sharing.download_best(shared.env, lambda one: _best(one, save, exact))
            if env.several_gpus:  # no one kernel need run on them all, so the walk is made again there
                return self._finish(env, report, ["--exact"] if exact else [])
        else:
            names = backend_names(env, words, to_fetch=True)
            built_in = [name for name in names if catalogue.package_of(name) is None]
            if built_in:
                raise bad_input(f"{built_in[0]} is part of torch, so there is nothing to download")
            report = self._save(machine, names, order)
        return self._finish(env, report, [_word(name, order) for name in self.saved])

    def _finish(self, env: Environment, report: DownloadReport, words: Sequence[str]) -> DownloadReport:
        if not self.saved:
            return report
        hub = dict.fromkeys(remote.label for chain in self.saved.values() for remote in chain)
        return report._replace(hub=tuple(hub), on_target=carrying.on_target(env, words, self.saved, self.dest))

    def _save(self, machine: Machine, names: Sequence[str], order: Constraints) -> DownloadReport:
        try:
            return self._plan_and_write(machine, names, order)
        except UsageError:
            raise
        except KernelDoctorError as exc:  # of the Hub
            return DownloadReport(False, exc.findings)

    def _plan_and_write(self, machine: Machine, names: Sequence[str], order: Constraints) -> DownloadReport:
        env, requirements = machine.env, os.path.join(self.folder, "requirements.txt")
        blocked = obstacles(env, names)
        if blocked:
            return DownloadReport(False, unique(blocked))
        request = self.request._replace(typed=order.typed)
        remotes = carrying.hub_kernels(env, names, request)
        needed = planning.with_hub_needs(env, kernel_requirements(env, names, order, fresh=True), remotes)
        plan = planning.make_plan(machine, env, needed, self.supply, self.consent, request)
        if plan.failed:
            return DownloadReport(False, plan.findings, (), plan.rejected)
        builds = {remote.label: remote for chain in remotes.values() for remote in chain}
        pins = _write(plan.wheels, list(builds.values()), self.folder, requirements, self.progress)
        self.saved.update({name: remotes.get(name, []) for name in names})
        found = list(plan.findings)
        if not machine.is_here:
            found += carrying.unchecked(env, names, plan.wheels)
        if pins is None:
            path = os.path.join(self.folder, PINS)
            found.append(warning("bad-input", f"{path} is not kerneldoctor's, so it was left as it is"))
        saved = planning.steps_of(machine, plan)
        return DownloadReport(True, tuple(found), saved, plan.rejected, requirements, pins=pins)


def _word(backend: str, order: Constraints) -> str:
    """What `install` is given to take the same, from a folder that may hold other versions too."""
    spec = catalogue.package_of(backend)
    return fixes.word_for(backend) + order.ranges.get(spec.name if spec else "", "")


def _best(env: Environment, save: Callable[[str], DownloadReport], exact: bool) -> DownloadReport:
    if env.torch is None:
        return DownloadReport(False, (torch_missing(env),))
    reports = {}

    def obtain(name: str) -> Sequence[Finding]:
        if catalogue.package_of(name):
            reports[name] = save(name)
            return reports[name].findings
        return verdict(env, name).findings

    pick = best.first_available(env, obtain, exact=exact)
    if unanswered := best.outage_errors(pick):
        return DownloadReport(False, unanswered)
    if pick.backend not in reports:
        return DownloadReport(True, (warning("no-wheel", "no kernel for this GPU can be downloaded"), *pick.findings))
    report = reports[pick.backend]
    return report._replace(findings=(note("advice", pick.why), *report.findings, *pick.findings))


def _target(wheel: Wheel, folder: str, earlier_pin: str) -> str:
    """Where it is saved. Raises UsageError rather than overwrite a file that no download has put there."""
    # Some publishers rename a wheel without changing its METADATA, and pip refuses to pick such a file.
    parts = wheel.candidate.filename.split("-")
    target = os.path.join(folder, "-".join([parts[0], wheel.package.version, *parts[2:]]))
    if os.path.isfile(target):
        present = storage.sha256_of(target)
        if present != wheel.sha256 and present not in earlier_pin:
            raise bad_input(f"{target} exists and is another build; move it away, or choose another --dest")
    return target


def _write(
    wheels: Sequence[Wheel], remotes: Sequence[Remote], folder: str, requirements: str, progress: Progress | None
) -> str | None:
    """Returns the path of the plain pins, unless a file of the user's lies there."""
    os.makedirs(folder, exist_ok=True)
    # An earlier download's pins stay, unless this one has the same package.
    pins = {line.partition("==")[0]: line for line in read_text(requirements).splitlines() if "==" in line}
    targets = [_target(wheel, folder, pins.get(wheel.package.name, "")) for wheel in wheels]
    for remote in remotes:
        place_for(remote.build, folder)  # as for the wheels, a refusal comes before anything is written
    for remote in remotes:
        fetch.save(remote, folder, progress)
    for wheel, target in zip(wheels, targets, strict=True):
        package = wheel.package
        if not (os.path.exists(target) and os.path.samefile(wheel.path, target)):
            partial = os.path.join(folder, f"{os.urandom(6).hex()}.part")
            try:
                shutil.copyfile(wheel.path, partial)
                os.replace(partial, target)
            finally:
                if os.path.exists(partial):
                    os.unlink(partial)
        pins[package.name] = f"{package.name}=={package.version} --hash=sha256:{wheel.sha256}"
    with open(requirements, "w", encoding="utf-8") as file:
        # pip reads the folder "." as relative to this file.
        file.write(_HEADER + "\n".join(["--no-index", "--find-links .", *pins.values(), ""]))
    plain = os.path.join(folder, PINS)
    if os.path.exists(plain) and not read_text(plain).startswith(_PINS_HEADER):
        return None
    with open(plain, "w", encoding="utf-8") as file:
        file.write(_PINS_HEADER + "".join(f"{line.split()[0]}\n" for line in pins.values()))
    return plain
