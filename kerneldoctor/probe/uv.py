"""The uv project that an environment belongs to."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any

from kerneldoctor.model.environment import UvProject
from kerneldoctor.model.text import conceal, redact
from kerneldoctor.probe.site import Site, read_text

# uv alone writes the lock, always in this form, and a TOML reader is slow on a large one.
_LOCKED = r'(?m)^\[\[package\]\]\nname = "([^"]+)"\nversion = "([^"]+)"'


def probe_uv(prefix: str, site: Site, names: Collection[str]) -> UvProject | None:
    """None where `uv sync` would leave this environment alone."""
    folder = _project_folder(prefix)
    if folder is None or not site.watch.exists(os.path.join(folder, "uv.lock")):
        return None
    locked: dict[str, tuple[str, ...]] = {}
    for name, version in re.findall(_LOCKED, read_text(os.path.join(folder, "uv.lock"))):
        if name in names:
            locked[name] = (*locked.get(name, ()), version)
    urls = {name: dist.wheel_url() for name in names if (dist := site.dist(name))}
    for url in filter(None, urls.values()):
        conceal(url, listed=True)
    return UvProject(folder, locked, {name: redact(url) for name, url in urls.items() if url})


def declarations(folder: str) -> dict[str, list[tuple[str, ...]]]:
    """For each package that the project or a member names, the options of `uv remove` for each place that does."""
    from kerneldoctor.rules.ranges import name_of

    lock = _toml(os.path.join(folder, "uv.lock"))
    projects: dict[str, tuple[str, ...]] = {".": ()}
    for package in lock.get("package", ()):
        source = package.get("source", {})
        if package.get("name") in lock.get("manifest", {}).get("members", ()):
            projects.setdefault(source.get("editable") or source.get("virtual") or ".", ("--package", package["name"]))
    found: dict[str, list[tuple[str, ...]]] = {}
    for path, member in projects.items():
        with contextlib.suppress(AttributeError, TypeError):  # uv would refuse this file too
            for options, lines in _lists(_toml(os.path.join(folder, path, "pyproject.toml"))):
                for name in {name_of(line) for line in lines if isinstance(line, str)}:
                    found.setdefault(name, []).append((*member, *options))
    return found


def _lists(pyproject: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], list[object]]]:
    project, groups = pyproject.get("project", {}), dict(pyproject.get("dependency-groups", {}))
    yield (), project.get("dependencies", [])
    for extra, lines in project.get("optional-dependencies", {}).items():
        yield ("--optional", extra), lines
    yield ("--dev",), [*groups.pop("dev", ()), *pyproject.get("tool", {}).get("uv", {}).get("dev-dependencies", ())]
    for group, lines in groups.items():
        yield ("--group", group), lines


def _toml(path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return dict(tomllib.loads(read_text(path).removeprefix("\ufeff")))
    except (ValueError, RecursionError):
        return {}


def _project_folder(prefix: str) -> str | None:
    named = os.environ.get("UV_PROJECT_ENVIRONMENT")
    if named and os.path.realpath(named) == os.path.realpath(prefix):
        return os.getcwd()
    return os.path.dirname(prefix) if os.path.basename(prefix) == (named or ".venv") else None
