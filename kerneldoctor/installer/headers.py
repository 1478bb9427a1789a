"""Python's headers, which triton needs and an embedded Python lacks."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from kerneldoctor.catalogue.types import SourceSpec
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import Finding, note, unique, warning
from kerneldoctor.core.plan import HEADERS, Candidate, Headers, Plan, Step
from kerneldoctor.core.text import redact
from kerneldoctor.installer import request
from kerneldoctor.installer.finder import Finder
from kerneldoctor.installer.journal import writable_layout
from kerneldoctor.installer.request import headers_source, other_kernels
from kerneldoctor.installer.wheels import bad_wheel, checked_archive, read_member
from kerneldoctor.probe import libraries
from kerneldoctor.probe.interpreter import Interpreter
from kerneldoctor.probe.libraries import library_name
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import triton

Files = Mapping[str, bytes]  # by their path in a Python's folder, such as include/Python.h

MAX_TAKEN = 64 << 20  # Python 3.12's come to 2 MiB
_TAKEN = re.compile(r"include(/[\w-]+)+\.h|libs/python3\d*t?\.lib", re.ASCII)
# Other folders in a full Python's include are those of packages that were installed there.
_OWN_FILES = ("include/*.h", "include/cpython/**/*.h", "include/internal/**/*.h", "libs/*.lib")
_MACHINES = {b"\x64\x86": "win-amd64", b"\x64\xaa": "win-arm64", b"\x4c\x01": "win32"}
_PROJECTS = {"win-arm64": "pythonarm64", "win32": "pythonx86"}


def from_python(folder: str, interpreter: Interpreter) -> Files | None:
    """None unless this folder holds a full Python of exactly the interpreter's kind."""
    home = Path(folder)
    with contextlib.suppress(OSError, KernelDoctorError):
        if (home / "libs" / library_name(interpreter)).is_file():
            paths = {path.relative_to(home).as_posix(): path for own in _OWN_FILES for path in home.glob(own)}
            # Windows may spell the folder Include.
            paths = {re.sub(r"(?i)^include/", "include/", name): path for name, path in paths.items()}
            taken = {name: path for name, path in paths.items() if _TAKEN.fullmatch(name)}
            _check_size(path.stat().st_size for path in taken.values())
            return _checked({name: path.read_bytes() for name, path in taken.items()}, interpreter)
    return None


def from_package(path: str, interpreter: Interpreter) -> Files:
    """Raises `bad-wheel` for a file that is malformed, unsafe, past a limit or for another Python."""
    with checked_archive(path) as (archive, members):
        inside = {name.removeprefix("tools/"): info for name, info in members.items() if name.startswith("tools/")}
        taken = {name: info for name, info in inside.items() if _TAKEN.fullmatch(name)}
        _check_size(info.file_size for info in taken.values())
        if len({name.lower() for name in taken}) < len(taken):
            raise bad_wheel("it holds two files that Windows takes for one")
        return _checked({name: read_member(archive, info) for name, info in taken.items()}, interpreter)


def _check_size(sizes: Iterable[int]) -> None:
    if sum(sizes) > MAX_TAKEN:
        raise bad_wheel(f"its headers unpack to more than the limit of {MAX_TAKEN >> 20} MiB")


def _checked(files: Files, interpreter: Interpreter) -> Files:
    library = f"libs/{library_name(interpreter)}"  # its name tells a free-threaded Python from the usual one
    for name in ("include/Python.h", "include/pyconfig.h", "include/patchlevel.h", library):
        if name not in files:
            raise bad_wheel(f"it has no {name}")
    stated = re.search(rb'#\s*define\s+PY_VERSION\s+"(\d+\.\d+\.\d+)', files["include/patchlevel.h"])
    version = stated[1].decode() if stated else "unknown"
    if version != interpreter.version:
        raise bad_wheel(f"its headers are of version {version}, and this is Python {interpreter.version}")
    # Each entry of an import library starts with these six bytes, and then names its machine.
    entry = re.search(rb"(?s)`\n\0\0\xff\xff\0\0(..)", files[library])
    if entry and _MACHINES.get(entry[1]) != interpreter.platform:
        raise bad_wheel(f"its import library is not for {interpreter.platform}")
    return files


def digest(files: Files) -> str:
    """The sha256 of what sha256sum would print for these files, in the order of their names."""
    lines = (f"{hashlib.sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def lay_out(files: Files, interpreter: Interpreter, scratch: str) -> dict[str, str]:
    """Write them under `scratch`. Returns each folder that this Python lacks, with the one that is ready for it."""
    for name, content in files.items():
        path = Path(scratch, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    libs = os.path.join(interpreter.base_prefix, "libs")
    folders = {}
    for live, name, needed in ((interpreter.include, "include", "Python.h"), (libs, "libs", library_name(interpreter))):
        if not os.path.exists(os.path.join(live, needed)):
            folders[live] = os.path.join(scratch, name)
    return folders


# Finds the headers for a Windows Python: in a full Python on this machine, a wheelhouse, or its NuGet package.


def package_url(root: str, interpreter: Interpreter) -> str:
    """Where a NuGet feed keeps the Python project's package of exactly this Python."""
    return f"{root}/{_project(interpreter)}/{interpreter.version}/{_filename(interpreter)}"


def _project(interpreter: Interpreter) -> str:
    project = _PROJECTS.get(interpreter.platform, "python")
    return f"{project}-freethreaded" if interpreter.abi.endswith("t") else project


def _filename(interpreter: Interpreter) -> str:
    return f"{_project(interpreter)}.{interpreter.version}.nupkg"


def find(interpreter: Interpreter, finder: Finder) -> tuple[Headers | None, list[Finding]]:
    """The first that fit, which last as long as `finder`; and warnings about the packages that were tried."""

    def ready(files: Files, url: str, sha256: str, source: str) -> Headers:
        scratch = finder.enter_context(tempfile.TemporaryDirectory(prefix="kerneldoctor-", ignore_cleanup_errors=True))
        step = Step(HEADERS, interpreter.version, redact(url), sha256, source)
        return Headers(step, lay_out(files, interpreter, scratch))

    for folder in libraries.python_folders():
        files = from_python(folder, interpreter)
        if files:
            return ready(files, Path(folder).as_uri(), digest(files), "this machine"), []
    found: list[Finding] = []
    for candidate in _packages(interpreter, finder, found):
        try:
            _, path, sha256 = finder.obtain(candidate)
            files = from_package(path, interpreter)
        except KernelDoctorError as exc:
            found.append(warning(exc.code, f"{candidate.filename} was not taken: {exc.message}"))
            continue
        if not candidate.sha256 and not candidate.url.startswith("file:"):
            message = f"{candidate.source} publishes no sha256 for {candidate.filename}; it has {sha256}"
            found.append(warning("unverified-wheel", message))
        return ready(files, candidate.url, sha256, candidate.source), found
    return None, found


def _packages(interpreter: Interpreter, finder: Finder, found: list[Finding]) -> Iterator[Candidate]:
    """Those in the wheelhouses, then the feed's. A wheelhouse that cannot be read adds to `found`."""
    filename = _filename(interpreter)

    def candidate(source: SourceSpec, url: str, sha256: str | None = None) -> Candidate:
        return Candidate(HEADERS, interpreter.version, source.name, filename, url, sha256)

    for source in finder.wheelhouses:
        links, problems = finder.links(source, HEADERS)
        found += problems
        yield from (candidate(source, link.url, link.sha256) for link in links if link.filename.lower() == filename)
    for source in finder.indexes:
        if source.reader == "nuget":
            yield candidate(source, package_url(source.url, interpreter))


# Adds Python's headers to a plan whose kernel needs them, or says how else to get them.


def check_writable(machine: Machine) -> None:
    """Raises a refusal where packages would go to the user's own site: triton seeks no headers there."""
    if writable_layout(machine.interpreter).user:
        message = f"triton needs Python's headers in {machine.interpreter.base_prefix}, which is read-only"
        raise KernelDoctorError("install-refused", message, triton.headers_by_hand(machine.env))


def with_headers(machine: Machine, plan: Plan, backend: str, finder: Finder, request: request.Request) -> Plan:
    """The plan with the headers in it. Without them it is no plan, since the kernel could not run."""
    found, remarks = find(machine.interpreter, finder)
    if found:
        return plan._replace(headers=found, findings=unique([*plan.findings, *remarks]))
    others = other_kernels(machine.env, backend, request)
    findings = unique([*_not_found(machine, backend, finder, request), *remarks, *others])
    return Plan((), plan.rejected, findings, HEADERS)


def _not_found(machine: Machine, backend: str, finder: Finder, request: request.Request) -> list[Finding]:
    env, feed = machine.env, headers_source()
    url = package_url(feed.url, machine.interpreter)
    manual = f"{triton.headers_by_hand(env)} Or save {url} in a folder, and name that with --find-links."
    absent = triton.headers_missing(env, backend)
    absent = absent._replace(message=f"{absent.message}; no full Python {env.python.version} was found here")
    if any(source.name == feed.name for source in finder.indexes):
        return [absent._replace(message=f"{absent.message}, and its package could not be downloaded", fix=manual)]
    message = f"{absent.message}, and {feed.name}, the source of its package, is not among those in use"
    return [
        absent._replace(message=message, fix=request.command(env, backend, [feed])),
        note("advice", "or add the headers yourself", manual),
    ]
