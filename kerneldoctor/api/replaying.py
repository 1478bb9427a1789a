"""Saved `check --json` reports, read from files and folders."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from kerneldoctor.catalogue.names import app_name
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import UsageError, bad_input
from kerneldoctor.core.finding import errors, warning
from kerneldoctor.core.report import GroupedReport
from kerneldoctor.core.text import shorten
from kerneldoctor.explainer.reports import find_saved
from kerneldoctor.explainer.text import decode, read_file
from kerneldoctor.probe.gpus import probe_gpus
from kerneldoctor.rules import apps, groups
from kerneldoctor.rules.diagnosis import diagnose
from kerneldoctor.scan import backend_names

MOST_FILES = 10_000


def read_saved(path: str, gpu: str | None = None, app: str | None = None) -> Environment:
    """The machine of one saved report, with no command of the report's left in it. Raises UsageError."""
    return _as_asked(_read(path), gpu, app)


def _read(path: str) -> Environment:
    text = decode(read_file(path))
    saved = find_saved(text, last_try=True)
    fix = "Save `kerneldoctor check --json` of each machine to a file of its own."
    if saved is None:
        what = "is not the output of `check --json`, or only its start" if text.strip() else "is empty"
        raise bad_input(f"{path} {what}", fix)
    if find_saved(saved.rest):
        raise bad_input(f"{path} holds more than one report", fix)
    return saved.env


def _as_asked(env: Environment, gpu: str | None, app: str | None) -> Environment:
    env = env._replace(hardware=probe_gpus(gpu)) if gpu else env
    return apps.as_named(env, None if app is None else app_name(app))


def _summary(env: Environment, backends: Sequence[str]) -> groups.Summary:
    """The first GPU decides, as on that machine. A job there may use the others too."""
    names = backend_names(env, backends)
    summary = groups.summary(diagnose(env, names), named=bool(names))
    if not summary.ok or env.gpu is None or env.gpu.assumed:
        return summary
    found = []
    for gpu in env.hardware.other_kinds:
        there = diagnose(env.on(gpu), names)
        for fault in () if there.ok else errors(there.findings)[:1]:
            found.append(warning(fault.code, f"on its other GPU, the {gpu.label}: {fault.message}", fault.fix))
    return summary._replace(findings=(*found, *summary.findings))


def compare(paths: Sequence[str], backends: Sequence[str], gpu: str | None, app: str | None) -> GroupedReport:
    """Group the reports in these files and folders. One that cannot be judged is a finding, unless all are so."""
    members = []
    refusals = []
    for number, path in enumerate(_files(paths)):
        try:
            env = _read(path)
            summary = groups.with_driver(_summary(_as_asked(env, gpu, app), backends), env.hardware.driver)
        except UsageError as exc:
            refusals.append(exc)
            summary = groups.without_verdict(exc.finding)
        members.append(groups.Member(number, (shorten(path, 1000),), summary))
    if len(refusals) == len(members):
        raise refusals[0]
    return groups.grouped(groups.as_job(members, "machine"))


def _files(paths: Sequence[str]) -> list[str]:
    """Each once, however it was named."""
    found: dict[str, str] = {}
    for path in paths:
        if path != "-" and not os.path.exists(path):
            raise bad_input(f"there is no file or folder {shorten(path, 200)}")
        for file in _inside(path) if os.path.isdir(path) else [path]:
            found.setdefault(os.path.abspath(file), file)
        if len(found) > MOST_FILES:
            raise bad_input(f"there are more than {MOST_FILES} reports", "Compare them in parts.")
    return list(found.values())


def _inside(folder: str) -> list[str]:
    """Whatever their suffix, and also behind links and in subfolders: Ansible's `fetch` makes one for each host."""
    files: list[str] = []
    seen = set(Path(os.path.realpath(folder)).parents)
    for parent, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        real = Path(os.path.realpath(parent))
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        # A Kubernetes volume shows each file a second time, under "..data".
        folders[:] = sorted(name for name in folders if not name.startswith("..") and name != ".git")
        for path in (os.path.join(parent, name) for name in names):
            if _is_clutter(os.path.relpath(path, folder)):
                continue
            if os.path.exists(path) and not os.path.isfile(path):  # reading a pipe might never end
                raise bad_input(f"{shorten(path, 200)} is no regular file", "Move it out of the folder.")
            files.append(path)
        if len(files) > MOST_FILES:
            break
    if not files:
        fix = "Save each machine's `kerneldoctor check --json` there as NAME.json."
        raise bad_input(f"{shorten(folder, 200)} holds no report", fix)
    return sorted(files)


def _is_clutter(relative: str) -> bool:
    """Any other file may be what a failed machine left, so it counts."""
    parts = Path(relative.lower()).parts
    if parts[-1].endswith(".json"):
        return parts[-1].startswith("._")  # what macOS adds to an archive
    return any(part.startswith(".") for part in parts) or parts[-1].startswith(("readme", "thumbs.db", "desktop.ini"))


def _refuse(fault: OSError) -> None:
    raise bad_input(f"cannot read {shorten(str(fault.filename), 200)}: {fault.strerror}")
