"""Has pip install wheels into a staging folder that mirrors the environment's own paths."""

from __future__ import annotations

import contextlib
import csv
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.installer.layout import Layout
from kerneldoctor.model.plan import Wheel
from kerneldoctor.model.text import redact
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.site import Dist, dists_in, record_rows
from kerneldoctor.sources.pip import pip_command
from kerneldoctor.system import child


class Staged(NamedTuple):
    """Distributions that pip has unpacked, and that are not in the environment yet."""

    folder: str  # stands for the root of the file system
    dists: tuple[Dist, ...]


def site_folders(machine: Machine, layout: Layout, folder: str) -> list[str]:
    """Where packages will lie inside the staging folder."""
    interpreter = machine.interpreter
    sites = [interpreter.user_site or ""] if layout.user else [interpreter.site, interpreter.purelib]
    return [folder + os.path.splitdrive(site)[1] for site in dict.fromkeys(sites)]


def stage(machine: Machine, layout: Layout, wheels: Sequence[Wheel], folder: str) -> Staged:
    """Install the wheels under `folder`, leaving the environment alone. Raises `install-failed`."""
    # No configuration applies: a `target` or `user` in it would send the files elsewhere.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    env.update(PIP_CONFIG_FILE=os.devnull, PYTHONDONTWRITEBYTECODE="1")
    options = "--no-deps --no-index --only-binary :all: --ignore-installed --no-cache-dir --no-warn-script-location"
    argv = [*pip_command(machine), "install", *options.split(), "--disable-pip-version-check", "--root", folder]
    if layout.user:
        argv.append("--user")
    # With the hash in the URL, pip refuses a file that has changed since it was judged.
    argv += [f"{Path(wheel.path).as_uri()}#sha256={wheel.sha256}" for wheel in wheels]
    result = child.run(argv, timeout=1800, env=env)
    if result.status or result.timed_out_after:
        full = "No space left" in result.stderr or "quota" in result.stderr
        fix = "Free some disk space, then try again." if full else "Try again, or use another wheel."
        raise KernelDoctorError("install-failed", f"nothing was installed: pip {result.failure}", fix)
    dists = {dist.name: dist for site in site_folders(machine, layout, folder) for dist in dists_in(site)}
    for wheel in wheels:
        if wheel.package.name not in dists:
            raise KernelDoctorError("install-failed", f"pip put {wheel.package.name} somewhere unexpected")
        _record_origin(dists[wheel.package.name], wheel)
    return Staged(folder, tuple(dists[wheel.package.name] for wheel in wheels))


def _record_origin(dist: Dist, wheel: Wheel) -> None:
    """Make `pip freeze` name the publisher's file, or for the user's own index just the version, not the cache."""
    origin = os.path.join(dist.info, "direct_url.json")
    rows = [row for row in record_rows(dist.record()) if not row[0].endswith(".dist-info/direct_url.json")]
    with contextlib.suppress(FileNotFoundError):
        os.unlink(origin)
    if wheel.candidate.source != "pip":
        url = redact(wheel.candidate.url).replace("://****@", "://")
        info = {"hash": f"sha256={wheel.sha256}", "hashes": {"sha256": wheel.sha256}}
        Path(origin).write_text(json.dumps({"url": url, "archive_info": info}), encoding="utf-8")
        rows.append([f"{os.path.basename(dist.info)}/direct_url.json", "", ""])
    with open(os.path.join(dist.info, "RECORD"), "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
