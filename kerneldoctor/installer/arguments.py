"""What may be typed after `install` or `download`: a backend, one with a range of versions, or a wheel file."""

from __future__ import annotations

import os
import pathlib
import re
import shutil
import tempfile
from collections.abc import Sequence
from urllib.parse import unquote

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from kerneldoctor import catalogue
from kerneldoctor.catalogue.names import backend_name
from kerneldoctor.core.errors import UsageError, bad_input
from kerneldoctor.core.plan import Candidate
from kerneldoctor.core.text import shorten
from kerneldoctor.installer.alternatives import Request
from kerneldoctor.installer.candidates import parse_name
from kerneldoctor.installer.finder import Finder
from kerneldoctor.installer.planner import Constraints
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import best
from kerneldoctor.scan import backend_names, wants_best

_LONGEST_RANGE = 200


def parse(machine: Machine, request: Request, finder: Finder) -> tuple[tuple[str, ...] | None, Constraints]:
    """The backends that are named, or None for the best; and which of their builds will do."""
    env = machine.env
    if request.policy or request.verb == "fix":
        return request.backends, Constraints(no_legacy=bool(request.policy and request.policy.no_legacy))
    words, constraints = _read(machine, request.backends, finder)
    constraints = constraints._replace(upgrade=request.upgrade)
    if wants_best(env, words, exact=request.exact):
        return None, constraints._replace(no_legacy=not best.takes_legacy(env))
    names = backend_names(env, words, to_fetch=True)
    built_in = [name for name in names if catalogue.package_of(name) is None]
    if built_in and request.verb == "download":
        raise bad_input(f"{built_in[0]} is part of torch, so there is nothing to download")
    return tuple(names), constraints


def _read(machine: Machine, typed: Sequence[str], finder: Finder) -> tuple[list[str], Constraints]:
    """A file becomes its package's only source. Raises UsageError, or `bad-wheel`."""
    words, ranges, replace, seen = [], {}, [], {}
    for text in typed:
        word, specifier = re.fullmatch(r"(?s)([^=<>!~]*)(.*)", text).groups()  # type: ignore[union-attr]
        if text.lower().endswith(".whl"):
            name, word, differs = _file(machine, text, finder)
            replace += [name] if differs else []
        elif specifier and word.strip():
            name = _package(machine, word)
            ranges[name] = _range(text, specifier)
        else:
            _refuse_folder(machine, text)
            words.append(text)
            continue
        if name in seen:
            raise bad_input(f"{name} is asked for twice")
        seen[name] = text
        words.append(word)
    return words, Constraints(ranges, tuple(replace), typed=seen)


def _refuse_folder(machine: Machine, word: str) -> None:
    try:
        backend_name(word, machine.env.dispatcher.names, packages=True)
    except UsageError as exc:
        if not os.path.isdir(word):
            raise
        raise bad_input(f"{shorten(word, 200)} is a folder; give it to --find-links, or name one wheel in it") from exc


def _package(machine: Machine, word: str) -> str:
    (backend,) = backend_names(machine.env, [word], to_fetch=True)
    spec = catalogue.package_of(backend)
    if spec is None or backend in machine.env.dispatcher.hub or word.strip().lower() in ("best", "auto"):
        raise bad_input(f"{shorten(word, 60)} is no wheel, so it has no version to choose")
    return spec.name


def _range(text: str, specifier: str) -> str:
    try:
        if len(specifier) > _LONGEST_RANGE:
            raise InvalidSpecifier
        return str(SpecifierSet(specifier))
    except InvalidSpecifier as exc:
        raise bad_input(f"{shorten(text, 80)!r} is no version; write one like sageattention==2.2.0") from exc


def _file(machine: Machine, typed: str, finder: Finder) -> tuple[str, str, bool]:
    """Its package and backend, and whether it differs from the build that is installed."""
    if "://" in typed:
        raise bad_input("a wheel's address goes after --find-links, with the backend's name")
    path = os.path.abspath(os.path.expanduser(typed))
    if not os.path.isfile(path):
        raise bad_input(f"there is no file at {shorten(typed, 200)!r}")
    # As browsers save it: "%2B" for the plus sign, and a number on a second download.
    filename = re.sub(r"(?i)( ?\(\d+\))?\.whl$", ".whl", unquote(os.path.basename(path)))
    parsed = parse_name(filename)
    if parsed is None:
        raise bad_input(f"{shorten(filename, 200)!r} is not named like a wheel", "Give it back its publisher's name.")
    backend = catalogue.usual_backend(parsed.name)
    if backend is None or not catalogue.packages()[parsed.name].installable:
        raise bad_input(f"{parsed.name} is no attention kernel, and kerneldoctor changes no other package")
    if filename != os.path.basename(path):  # pip goes by the name
        folder = finder.enter_context(tempfile.TemporaryDirectory(prefix="kerneldoctor-"))
        path = shutil.copyfile(path, os.path.join(folder, filename))
    url = pathlib.Path(path).as_uri()
    candidate = Candidate(parsed.name, str(parsed.version), "the file", filename, url, named=True)
    finder.only[parsed.name] = candidate
    installed = machine.env.packages.get(parsed.name)
    package = finder.fetch(candidate).package
    return (
        parsed.name,
        backend,
        installed is None or (installed.version, installed.build) != (package.version, package.build),
    )
