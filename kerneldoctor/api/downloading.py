"""`download`: the chosen wheels and a hash-pinned requirements file, for Docker or another machine."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence

from kerneldoctor import advice, catalogue, settings
from kerneldoctor.api import planning
from kerneldoctor.api.common import look, resolve
from kerneldoctor.api.planning import Consent
from kerneldoctor.errors import bad_input
from kerneldoctor.model.finding import error, note, unique
from kerneldoctor.model.plan import Progress, Wheel
from kerneldoctor.model.report import DownloadReport
from kerneldoctor.planner.wants import obstacles, wants
from kerneldoctor.probe.site import read_text
from kerneldoctor.rules.backends import verdict
from kerneldoctor.sources.supply import Sources

_HEADER = "# Written by kerneldoctor. Install with: pip install --no-deps --require-hashes -r requirements.txt\n"


def download(
    *backends: str,
    dest: settings.StrPath,
    python: settings.StrPath | None = None,
    gpu: str | None = None,
    sources: settings.Many = None,
    find_links: settings.Many = None,
    no_index: bool = False,
    consent: Consent | None = None,
    progress: Progress | None = None,
) -> DownloadReport:
    """Fetch each kernel's wheel, installed here or not, and those of the dependencies that are missing here."""
    folder = os.path.abspath(dest)
    requirements = os.path.join(folder, "requirements.txt")
    if not backends:
        raise bad_input("name a backend to download, such as sage")
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise bad_input(f"{folder} is not a folder")
    if os.path.exists(requirements) and not read_text(requirements).startswith(_HEADER):
        raise bad_input(f"{requirements} exists and is not kerneldoctor's; choose another --dest")
    options = settings.load(python, gpu, sources, find_links, no_index)
    machine = look(options)
    env, names = machine.env, resolve(machine.env, backends)
    if built_in := [name for name in names if catalogue.package_of(name) is None]:
        raise bad_input(f"{built_in[0]} is part of torch, so there is nothing to download")
    with Sources(machine, options, progress, unattended=False) as supply:
        if blocked := [finding for name in names for finding in obstacles(env, verdict(env, name))]:
            return DownloadReport(False, unique(blocked))
        asking = None if options.sources or options.no_index else consent
        try:
            verb = ["download", "--dest", os.fspath(dest)]
            plan = planning.make_plan(machine, env, wants(env, names, fresh=True), supply, asking, verb)
            if plan.failed:
                return DownloadReport(False, plan.findings, (), plan.rejected)
            _write(plan.wheels, folder, requirements)
        except OSError as exc:
            message = f"{exc.filename or folder} cannot be written: {exc.strerror}"
            return DownloadReport(
                False, (error("install-failed", message, "Choose another --dest, or free some space."),)
            )
    hub = [
        note("package-missing", f"{name} also needs its Hub kernel, which is no wheel", advice.install(env, name))
        for name in names
        if name in env.dispatcher.hub
    ]
    return DownloadReport(True, (*plan.findings, *hub), planning.steps_of(machine, plan), plan.rejected, requirements)


def _write(wheels: Sequence[Wheel], folder: str, requirements: str) -> None:
    os.makedirs(folder, exist_ok=True)
    # An earlier download's pins stay, unless this one has the same package.
    pins = {line.partition("==")[0]: line for line in read_text(requirements).splitlines() if "==" in line}
    for wheel in wheels:
        package = wheel.package
        # Some publishers rename a wheel without changing its METADATA, and pip refuses to pick such a file.
        parts = wheel.candidate.filename.split("-")
        target = os.path.join(folder, "-".join([parts[0], package.version, *parts[2:]]))
        if not (os.path.exists(target) and os.path.samefile(wheel.path, target)):
            try:
                shutil.copyfile(wheel.path, f"{target}.part")
                os.replace(f"{target}.part", target)
            finally:
                if os.path.exists(f"{target}.part"):
                    os.unlink(f"{target}.part")
        pins[package.name] = f"{package.name}=={package.version} --hash=sha256:{wheel.sha256}"
    with open(requirements, "w", encoding="utf-8") as file:
        # pip reads the folder "." as relative to this file.
        file.write(_HEADER + "\n".join(["--no-index", "--find-links .", *pins.values(), ""]))
