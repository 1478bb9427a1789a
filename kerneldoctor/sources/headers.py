"""Finds the headers for a Windows Python: in a full Python on this machine, a wheelhouse, or its NuGet package."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

from kerneldoctor.catalogue.types import SourceSpec
from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.model.finding import Finding, warning
from kerneldoctor.model.plan import HEADERS, Candidate, Headers, Step
from kerneldoctor.model.text import redact
from kerneldoctor.probe import pythons
from kerneldoctor.probe.interpreter import Interpreter
from kerneldoctor.sources import headerfiles
from kerneldoctor.sources.headerfiles import Files
from kerneldoctor.sources.supply import Sources

_PROJECTS = {"win-arm64": "pythonarm64", "win32": "pythonx86"}


def package_url(root: str, interpreter: Interpreter) -> str:
    """Where a NuGet feed keeps the Python project's package of exactly this Python."""
    return f"{root}/{_project(interpreter)}/{interpreter.version}/{_filename(interpreter)}"


def _project(interpreter: Interpreter) -> str:
    project = _PROJECTS.get(interpreter.platform, "python")
    return f"{project}-freethreaded" if interpreter.abi.endswith("t") else project


def _filename(interpreter: Interpreter) -> str:
    return f"{_project(interpreter)}.{interpreter.version}.nupkg"


def find(interpreter: Interpreter, supply: Sources) -> tuple[Headers | None, list[Finding]]:
    """The first that fit, which last as long as `supply`; and warnings about the packages that were tried."""

    def ready(files: Files, url: str, sha256: str, source: str) -> Headers:
        scratch = supply.enter_context(tempfile.TemporaryDirectory(prefix="kerneldoctor-", ignore_cleanup_errors=True))
        step = Step(HEADERS, interpreter.version, redact(url), sha256, source)
        return Headers(step, headerfiles.lay_out(files, interpreter, scratch))

    for folder in pythons.folders():
        files = headerfiles.from_python(folder, interpreter)
        if files:
            return ready(files, Path(folder).as_uri(), headerfiles.digest(files), "this machine"), []
    found: list[Finding] = []
    for candidate in _packages(interpreter, supply, found):
        try:
            _, path, sha256 = supply.obtain(candidate)
            files = headerfiles.from_package(path, interpreter)
        except KernelDoctorError as exc:
            found.append(warning(exc.code, f"{candidate.filename} was not taken: {exc.message}"))
            continue
        if not candidate.sha256 and not candidate.url.startswith("file:"):
            message = f"{candidate.source} publishes no sha256 for {candidate.filename}; it has {sha256}"
            found.append(warning("unverified-wheel", message))
        return ready(files, candidate.url, sha256, candidate.source), found
    return None, found


def _packages(interpreter: Interpreter, supply: Sources, found: list[Finding]) -> Iterator[Candidate]:
    """Those in the wheelhouses, then the feed's. A wheelhouse that cannot be read adds to `found`."""
    filename = _filename(interpreter)

    def candidate(source: SourceSpec, url: str, sha256: str | None = None) -> Candidate:
        return Candidate(HEADERS, interpreter.version, source.name, filename, url, sha256)

    for source in supply.wheelhouses:
        links, problems = supply.links(source, HEADERS)
        found += problems
        yield from (candidate(source, link.url, link.sha256) for link in links if link.filename.lower() == filename)
    for source in supply.indexes:
        if source.reader == "nuget":
            yield candidate(source, package_url(source.url, interpreter))
