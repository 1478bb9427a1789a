"""Reads a wheel without installing it, refusing one that is malformed, unsafe or past a limit."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Package
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.text import shorten
from kerneldoctor.core.versions import canonical
from kerneldoctor.probe import contents
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.site import headers, record_rows

Members = dict[str, zipfile.ZipInfo]

MAX_WHEEL = 4 << 30
MAX_UNPACKED = 16 << 30
MAX_FILES = 100_000
_MAX_TEXT = {"RECORD": 16 << 20, "METADATA": 4 << 20, "WHEEL": 1 << 20, "entry_points.txt": 1 << 20}
_MAX_FIELDS = 10_000
_MAX_VERSION = 200
_MAX_REQUIREMENT = 1000
_SEPARATORS = ",\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"  # of a RECORD's cells and rows
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, struct.error, OSError)


def bad_wheel(why: str) -> KernelDoctorError:
    """The error for a file that must not be installed. `why` speaks of the file as "it"."""
    return KernelDoctorError("bad-wheel", why, "Get the file again from its publisher, or use another.")


def check_size(size: int) -> None:
    """Raises `bad-wheel` for a number of bytes past the limit."""
    if size > MAX_WHEEL:
        raise bad_wheel(f"it has {size >> 20:,} MiB, past the limit of 4 GiB")


def read_wheel(path: str, machine: Machine, *, always_binaries: bool = False) -> tuple[Package, str | None]:
    """The package and its Requires-Python. A dependency's binaries are judged if they link torch, or if asked for."""
    with checked_archive(path) as (archive, members):
        return _read(archive, members, machine, always_binaries)


@contextlib.contextmanager
def checked_archive(path: str) -> Iterator[tuple[zipfile.ZipFile, Members]]:
    """A zip file that is within the limits and has only safe paths. A failure to read it raises `bad-wheel`."""
    try:
        check_size(os.path.getsize(path))
        _check_directory(path)
        with zipfile.ZipFile(path) as archive:
            yield archive, _members(archive)
    except _UNREADABLE as exc:
        if getattr(exc, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise bad_wheel(f"it is not a whole zip file: {shorten(str(exc), 120)}") from exc


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """No more than its stated size is unpacked; `archive.read` would unpack all, and then cut it."""
    with archive.open(member) as file:
        return file.read(member.file_size + 1)


def _check_directory(path: str) -> None:
    """zipfile reads the whole directory at once, so its size is checked first."""
    with open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - 66_000))
        tail = file.read()
    end = tail.rfind(b"PK\x05\x06")
    if end >= 76 and tail[end - 76 : end - 72] == b"PK\x06\x06":
        count, size = struct.unpack_from("<QQ", tail, end - 76 + 32)
    elif end >= 0:
        count, size = struct.unpack_from("<HI", tail, end + 10)
    else:
        return  # no directory at all, which zipfile reports
    if count > MAX_FILES or size > 64 << 20:
        raise bad_wheel(f"it lists more than the limit of {MAX_FILES:,} files")


def _members(archive: zipfile.ZipFile) -> Members:
    """By the path that each will have under site-packages."""
    infos = archive.infolist()
    if len(infos) > MAX_FILES:
        raise bad_wheel(f"it lists more than the limit of {MAX_FILES:,} files")
    if sum(info.file_size for info in infos) > MAX_UNPACKED:
        raise bad_wheel("it unpacks to more than the limit of 16 GiB")
    members = {}
    for info in infos:
        name = info.orig_filename
        if re.search(r"^[/\\]|^[A-Za-z]:|(^|[/\\])\.\.([/\\]|$)|[\x00-\x1f]", name):
            raise bad_wheel(f"its path {shorten(name, 80)!r} leaves the target folder or is not a plain name")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack without a bound
            raise bad_wheel("it is compressed in a way that wheels are not")
        path = re.sub(r"^[^/]+\.data/(purelib|platlib)/", "", name)
        if path in members:
            raise bad_wheel(f"it holds {shorten(path, 80)!r} twice")
        if not info.is_dir():
            members[path] = info
    return members


def _texts(archive: zipfile.ZipFile, members: Members, info: str) -> dict[str, str]:
    """The files of the dist-info folder that are parsed in memory, here or by pip."""
    texts = {}
    for name, limit in _MAX_TEXT.items():
        member = members.get(f"{info}/{name}")
        if member is None and name == "entry_points.txt":
            continue
        if member is None:
            raise bad_wheel(f"its {name} is missing")
        if member.file_size > limit:
            raise bad_wheel(f"its {name} is larger than the limit of {limit >> 20} MiB")
        texts[name] = read_member(archive, member).decode(errors="replace")
    if sum(map(texts["RECORD"].count, _SEPARATORS)) > 5 * MAX_FILES:  # a row has at most four
        raise bad_wheel(f"its RECORD lists more than the limit of {MAX_FILES:,} files")
    return texts


def _fields(metadata: str) -> dict[str, list[str]]:
    if metadata.replace("\r\n", "\n").partition("\n\n")[0].count("\n") > _MAX_FIELDS:
        raise bad_wheel(f"its METADATA has more than the limit of {_MAX_FIELDS:,} lines of fields")
    fields = headers(metadata)
    if any(len(value) > _MAX_VERSION for value in (*fields.get("name", ()), *fields.get("version", ()))):
        raise bad_wheel(f"its name or version is longer than the limit of {_MAX_VERSION} characters")
    if any(
        len(line) > _MAX_REQUIREMENT for line in (*fields.get("requires-dist", ()), *fields.get("requires-python", ()))
    ):
        raise bad_wheel(f"one of its requirements is longer than the limit of {_MAX_REQUIREMENT:,} characters")
    return fields


def _read(
    archive: zipfile.ZipFile, members: Members, machine: Machine, always_binaries: bool
) -> tuple[Package, str | None]:
    folders = {path.partition("/")[0] for path in members if re.match(r"[^/]+\.dist-info/", path)}
    if len(folders) != 1:
        raise bad_wheel(f"it has {len(folders)} dist-info folders, and a wheel has one")
    info = folders.pop()

    texts = _texts(archive, members, info)
    fields = _fields(texts["METADATA"])
    name = canonical(fields.get("name", [""])[0])
    version = fields.get("version", [""])[0]
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]*", name) or not re.fullmatch(r"[0-9v][\w.+!-]*", version, re.ASCII):
        raise bad_wheel("its METADATA has no valid name and version")
    if canonical(info.partition("-")[0]) != name:
        raise bad_wheel(f"its METADATA names {name}, and its folder is {shorten(info, 80)}")
    requires = tuple(fields.get("requires-dist", ()))
    package = Package(name, version, requires, build=contents.build_id(record_rows(texts["RECORD"])))

    @contextlib.contextmanager
    def opener(path: str) -> Iterator[IO[bytes]]:
        # Seeking backwards in a zip member unpacks it again from the start, so it is unpacked once.
        with archive.open(members[path]) as member, tempfile.SpooledTemporaryFile(8 << 20) as copy:
            shutil.copyfileobj(member, copy, 1 << 20)
            copy.seek(0)
            yield copy

    declares_torch = any(re.match(r"torch\b(?![-.])", line) for line in requires)
    if always_binaries or name in catalogue.packages() or declares_torch or contents.links_torch(members, opener):
        package = package._replace(
            marks=contents.read_marks(name, members, opener),
            drift=contents.read_drift(name, members, opener),
            extensions=contents.read_extensions(members, opener, machine.loader, machine.interpreter.site),
        )
        for path in members.keys() - {extension.path for extension in package.extensions}:
            with archive.open(members[path]) as member:
                while member.read(1 << 20):  # reading checks its CRC
                    pass
    return package, next(iter(fields.get("requires-python", ())), None)
