"""Unpacks wheels and plain files beside the environment, and tests them there."""

from __future__ import annotations

import contextlib
import csv
import json
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core import child, storage
from kerneldoctor.core.environment import Environment, HubKernel
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import Finding
from kerneldoctor.core.plan import Wheel
from kerneldoctor.core.text import redact
from kerneldoctor.hub.cache import Build
from kerneldoctor.installer import journal
from kerneldoctor.installer.ownership import inside, resolved
from kerneldoctor.installer.pip import pip_command
from kerneldoctor.probe import results
from kerneldoctor.probe.interpreter import Layout
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.site import Dist, dists_in, record_rows
from kerneldoctor.rules.backends import served
from kerneldoctor.rules.conflicts import model_blockers
from kerneldoctor.rules.steps import without
from kerneldoctor.selftest import runner, verdicts

_WINDOWS_SITE = os.path.join("Lib", "site-packages")
_MAX_PATH = 259
_BYTECODE_ROOM = 45  # what __pycache__, the interpreter's tag and a temporary suffix add to a module's path


class Staged(NamedTuple):
    """Distributions and plain folders that are unpacked, and not in the environment yet."""

    trees: Mapping[str, str]  # each staging folder, and the live folder that its content goes into
    dists: tuple[Dist, ...]
    folders: Mapping[str, str]  # each plain folder's live path, and a copy of it as it will be after the swap


NOTHING = Staged({}, (), {})


def stage(machine: Machine, layout: Layout, wheels: Sequence[Wheel], folders: Mapping[str, str], home: str) -> Staged:
    """Unpack all in the transaction's folder `home`, leaving the environment alone. Raises `install-failed`."""
    folder = journal.new_stage(home)
    if sys.platform == "win32":
        # As short as Lib\site-packages, so that whatever fits MAX_PATH there can be tested here.
        site = os.path.join(home, "s")
        root, sites, trees = folder, [site], {folder: layout.root}
        if wheels:
            _unpack_for_windows(machine, wheels, folder, site)
            trees[site] = layout.site
    else:
        # Schemes differ between distributors here, so the folder stands for the root of the file system.
        root, *sites = (folder + path for path in _given_paths(machine, layout))
        trees = {folder: os.sep}
        if wheels:
            _pip(machine, wheels, "--root", folder, *(["--user"] if layout.user else []))
    dists = {dist.name: dist for site in sites for dist in dists_in(site)}
    for wheel in wheels:
        if wheel.package.name not in dists:
            raise KernelDoctorError("install-failed", f"pip put {wheel.package.name} somewhere unexpected")
        _rewrite_record(dists[wheel.package.name], wheel, layout)
    previews = stage_folders(layout, folders, root, os.path.join(home, "p"))
    return Staged(trees, tuple(dists[wheel.package.name] for wheel in wheels), previews)


def _given_paths(machine: Machine, layout: Layout) -> list[str]:
    """The root and then the sites, as the interpreter spells them."""
    interpreter = machine.interpreter
    if layout.user and interpreter.user_site:
        return [os.path.dirname(interpreter.user_site), interpreter.user_site]
    return [interpreter.prefix, interpreter.site, interpreter.purelib]


def _unpack_for_windows(machine: Machine, wheels: Sequence[Wheel], folder: str, site: str) -> None:
    """Packages go to `site`; scripts, headers and data go to `folder`, which stands for the environment's root."""
    deep_site = os.path.join(folder, _WINDOWS_SITE)
    longest = len(deep_site) + 1 + max(map(_longest_name, wheels)) + _BYTECODE_ROOM
    if longest <= _MAX_PATH or len(os.path.join(tempfile.gettempdir(), "kd12345678")) >= len(folder):
        _pip(machine, wheels, "--prefix", folder)
        storage.rename(deep_site, site)
        with contextlib.suppress(OSError):  # a wheel's data may lie in it too
            os.rmdir(os.path.dirname(deep_site))
        return
    # pip has no room here. Its files are copied in, since moved ones would keep the temporary folder's private rights.
    with tempfile.TemporaryDirectory(prefix="kd", ignore_cleanup_errors=True) as temporary:
        _pip(machine, wheels, "--prefix", temporary)
        deep_site = os.path.join(temporary, _WINDOWS_SITE)
        shutil.copytree(deep_site, site, copy_function=_copy_what_fits)
        shutil.rmtree(deep_site)
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(deep_site))
        shutil.copytree(temporary, folder, dirs_exist_ok=True)


def _longest_name(wheel: Wheel) -> int:
    with zipfile.ZipFile(wheel.path) as archive:
        return max(map(len, archive.namelist()))


def _copy_what_fits(source: str, target: str) -> None:
    """Like pip, do without bytecode whose path is too long."""
    try:
        shutil.copy2(source, target)
    except OSError:
        if not target.endswith(".pyc"):
            raise


def _pip(machine: Machine, wheels: Sequence[Wheel], *where: str) -> None:
    # No configuration applies: a `target` or `user` in it would send the files elsewhere.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    env.update(PIP_CONFIG_FILE=os.devnull, PYTHONDONTWRITEBYTECODE="1")
    options = "--no-deps --no-index --only-binary :all: --ignore-installed --no-cache-dir --no-warn-script-location"
    argv = [*pip_command(machine), "install", *options.split(), "--disable-pip-version-check", *where]
    # With the hash in the URL, pip refuses a file that has changed since it was judged.
    argv += [f"{Path(wheel.path).as_uri()}#sha256={wheel.sha256}" for wheel in wheels]
    result = child.run(argv, timeout=1800, env=env)
    if result.status or result.timed_out_after:
        full = any(words in result.stderr for words in ("No space left", "quota", "WinError 112"))
        fix = "Free some disk space, then try again." if full else "Try again, or use another wheel."
        raise KernelDoctorError("install-failed", f"nothing was installed: pip {result.failure}", fix)


def _rewrite_record(dist: Dist, wheel: Wheel, layout: Layout) -> None:
    """Make `pip freeze` name the publisher's file, or for the user's own index just the version, not the cache."""
    origin = os.path.join(dist.info, "direct_url.json")
    rows = [row for row in record_rows(dist.record()) if not row[0].endswith(".dist-info/direct_url.json")]
    if sys.platform == "win32" and layout.user:  # the user's site has no Lib between it and Scripts
        rows = [[re.sub(r"^\.\./\.\./", "../", path), *rest] for path, *rest in rows]
    with contextlib.suppress(FileNotFoundError):
        os.unlink(origin)
    url = redact(wheel.candidate.url).replace("://****@", "://")
    if wheel.candidate.source != "pip" and "****" not in url:  # without its token, the address leads nowhere
        info = {"hash": f"sha256={wheel.sha256}", "hashes": {"sha256": wheel.sha256}}
        Path(origin).write_text(json.dumps({"url": url, "archive_info": info}), encoding="utf-8")
        rows.append([f"{os.path.basename(dist.info)}/direct_url.json", "", ""])
    with open(os.path.join(dist.info, "RECORD"), "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


# Plain files, such as Python's headers, that belong to no distribution.


def stage_folders(layout: Layout, folders: Mapping[str, str], staged_root: str, preview_root: str) -> dict[str, str]:
    """Copy what each live folder lacks to below `staged_root`. Returns, for each, a copy of how it will then look."""
    previews = {}
    for given, ready in folders.items():
        live = resolved(given)
        if not inside(live, layout.root):
            message = f"{given} lies outside {layout.root}, where this install goes"
            raise KernelDoctorError("install-refused", message, "Run it as a user who may write to that folder.")
        name = os.path.relpath(live, layout.root)
        preview = os.path.join(preview_root, name)
        for file in _files(ready):
            if not os.path.lexists(os.path.join(live, file)):
                _copy(ready, os.path.join(staged_root, name), file)
                _copy(ready, preview, file)
        if os.path.isdir(live):
            for file in _files(live):
                _copy(live, preview, file)
        previews[live] = preview
    return previews


def _files(folder: str) -> list[str]:
    """By their paths within the folder. Raises where a part of it cannot be listed."""

    def fail(exc: OSError) -> None:
        raise exc

    paths = [os.path.join(parent, name) for parent, _, names in os.walk(folder, onerror=fail) for name in names]
    return [os.path.relpath(path, folder) for path in paths if os.path.isfile(path)]


def _copy(source_folder: str, target_folder: str, file: str) -> None:
    target = os.path.join(target_folder, file)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    shutil.copyfile(os.path.join(source_folder, file), target)  # not its mode: Windows cannot delete a read-only file


# The self-test of what is staged.


class FailedTest(KernelDoctorError):
    """The staged packages did not work."""

    backend = ""
    involved: tuple[str, ...] = ()  # those of them whose code had a part in it, the likeliest first


def environment_after(
    env: Environment,
    staged: Staged,
    wheels: Sequence[Wheel],
    builds: Mapping[str, Sequence[Build]],
    removed: Sequence[str],
) -> Environment:
    """As it will be after the commit, with the new packages where they lie now."""
    roots = {dist.name: dist.root for dist in staged.dists}
    arriving = {wheel.package.name: wheel.package._replace(location=roots[wheel.package.name]) for wheel in wheels}
    kernels = {name: HubKernel(chain[-1].repo, chain[-1].commit, chain[-1].variant) for name, chain in builds.items()}
    env = without(env, removed)
    return env._replace(
        packages={**env.packages, **arriving},
        versions={**env.versions, **{name: package.version for name, package in arriving.items()}},
        hub={**env.hub, **kernels},
    )


def run_tests(
    env: Environment,
    future: Environment,
    names: Sequence[str],
    builds: Mapping[str, Sequence[Build]],
    staged: Staged,
    departing: list[str],
    started: child.Child | None,
) -> tuple[dict[str, runner.Outcome], list[Finding]]:
    """Each backend's outcome in a child process, and any trouble with storing them. Raises FailedTest."""
    unblocks = any(dist.name == "kernels" for dist in staged.dists) or bool(model_blockers(env))
    outcomes = runner.try_backends(
        future,
        [runner.job(served(future, name), name, builds.get(name, ())) for name in names],
        run=bool(env.gpu and not env.gpu.assumed),
        staged=list(dict.fromkeys(dist.root for dist in staged.dists)),
        folders=staged.folders,
        hidden=departing,
        started=started,
        models=unblocks and not model_blockers(future),
    )
    problems = verdicts.remember(future, {results.key(future, n): (n, outcome) for n, outcome in outcomes.items()})
    for name, outcome in outcomes.items():
        if outcome.failure:
            code, _, message, fix = verdicts.with_fix(env, name, outcome.failure)
            failure = FailedTest(code, f"{name} failed its test, so nothing was installed: {message}", fix)
            spec, when = catalogue.package_of(name), "run" if outcome.in_kernel else "load"
            failure.findings = (failure.finding.about(package=spec.name if spec else "kernels", stage=when),)
            failure.backend, failure.involved = name, _owners(staged, outcome.files)
            raise failure
    return outcomes, problems


def _owners(staged: Staged, files: Sequence[str]) -> tuple[str, ...]:
    owner = {}
    for dist in staged.dists:
        for path, _, _ in record_rows(dist.record()):
            owner[os.path.normpath(os.path.join(dist.root, path))] = dist.name
    return tuple(owner[path] for path in map(os.path.normpath, files) if path in owner)
