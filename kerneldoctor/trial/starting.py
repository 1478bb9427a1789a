"""Has a child process import the app's models, and finds the package in which that fails."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment
from kerneldoctor.model.finding import Finding, error, note
from kerneldoctor.model.versions import canonical
from kerneldoctor.probe.site import Dist, Site, dists_in, record_rows
from kerneldoctor.trial.launch import complete, start
from kerneldoctor.trial.prepare import needs_driver


class Start(NamedTuple):
    """How the import went. With neither `passed` nor a finding, there was nothing to try."""

    passed: bool = False
    finding: Finding | None = None  # a note when the outcome says nothing about the packages
    culprit: Dist | None = None
    site: Site | None = None  # the child's import path
    absent: bool = False  # it failed for want of a module


def import_models(env: Environment, hidden: Sequence[str] = ()) -> Start:
    """Import them as if the `hidden` modules were not installed."""
    models = catalogue.models().get(env.app.name)
    if models is None or env.torch is None:
        return Start()
    payload = {"names": models.names, "hidden": list(hidden)}
    events, result = complete(start(env.python.executable, "models"), payload)
    said = {key: value for event in events for key, value in event.items()}
    if "doing" not in said:
        return Start()
    if "passed" in said:
        return Start(passed=True)
    if result.timed_out_after is not None:
        return Start(finding=note("unknown", f"{said['doing']}: the process {result.failure}"))
    what = said.get("error") or f"the process {result.failure}"
    if env.gpu and env.gpu.assumed and needs_driver(what):
        return Start(finding=note("unknown", f"{said['doing']} needs a GPU driver, so it is untested"))
    site = Site(said["path"])
    culprit = _culprit(said.get("files") or _crashed_in(result.stderr, said["path"]), site)
    where = f" in {culprit.name} {culprit.version()}" if culprit else ""
    finding = error("import-failed", f"{said['doing']} fails{where}: {what}")
    return Start(False, finding, culprit, site, said.get("absent", False))


def _crashed_in(stderr: str, path: Sequence[str]) -> list[str]:
    """The files in faulthandler's report, innermost first."""
    report = stderr.rpartition("Current thread")[2]
    # It escapes letters outside ASCII but not backslashes, so only known folders can be read back.
    for folder in sorted(path, key=len, reverse=True):
        escaped = folder.encode("ascii", "backslashreplace").decode()
        report = report.replace(f'File "{escaped}', f'File "{folder}')
    return re.findall(r'(?m)^  File "(.+)", line \d+ in ', report)


def _culprit(files: Sequence[str], site: Site) -> Dist | None:
    """The owner of the likeliest file. torch and its triton stay as they are, so their callers must fit them."""
    settled = ("torch", "kerneldoctor", *catalogue.triton_names())
    owners: dict[tuple[str, str], Dist | None] = {}
    for file in map(os.path.abspath, files):
        folder = _folder_of(file, site)
        if folder is None:
            continue
        top = os.path.relpath(file, folder).split(os.sep)[0]
        if (folder, top) not in owners:
            owners[folder, top] = _owner(top, folder)
        owner = owners[folder, top]
        if owner and owner.name not in settled:
            return owner
    return None


def _folder_of(file: str, site: Site) -> str | None:
    """The nearest folder above it that is on the import path."""
    folder = os.path.dirname(file)
    while os.path.realpath(folder) not in site.path:
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    return folder


def _owner(top: str, folder: str) -> Dist | None:
    """The distribution that put this entry into the folder; most often the one of the same name."""
    dists = list(dists_in(folder))
    for dist in dists:
        if dist.name == canonical(top.removesuffix(".py")):
            return dist
    return next((dist for dist in dists if top in top_levels(dist)), None)


def top_levels(dist: Dist) -> set[str]:
    """The files and folders that it put directly on the import path."""
    return {path.partition("/")[0] for path, _, _ in record_rows(dist.record())}
