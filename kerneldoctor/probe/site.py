"""The distributions on an import path. Listing reads folder names only, so a large environment costs little."""

from __future__ import annotations

import ast
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from kerneldoctor.core.storage import real_paths
from kerneldoctor.core.versions import canonical, numbers

_SAMPLE = 200  # source files that are hashed to tell which of two RECORDs is the true one
_STRING = r"""r?(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""


def read_text(path: str, limit: int = 64 << 20) -> str:
    """Up to `limit` characters, or "" for a file that cannot be read."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            pieces = []  # a read sets aside room for all that it is asked for, however small the file
            while piece := file.read(min(limit, 64 << 10)):
                pieces.append(piece)
                limit -= len(piece)
            return "".join(pieces)
    except (OSError, ValueError):
        return ""


def entries(folder: str) -> list[str]:
    """The names in a folder, sorted; none if it cannot be read."""
    try:
        return sorted(os.listdir(folder))
    except (OSError, ValueError):
        return []


def size_of(path: str) -> int | None:
    """None if it is absent or out of this user's reach."""
    try:
        return os.path.getsize(path)
    except (OSError, ValueError):
        return None


def modified(path: str) -> float:
    """Its time, or 0 if it is gone."""
    try:
        return os.path.getmtime(path)
    except OSError:
        return 0


def is_denied(path: str) -> bool:
    """Is this user kept from reading it, or from entering its folder?"""
    try:
        os.stat(path)
    except (OSError, ValueError) as exc:
        return isinstance(exc, PermissionError)
    return not os.access(path, os.R_OK)


def local_path(url: str) -> str:
    """The path of a file: URL. On Windows, its host names a network share."""
    from urllib.parse import unquote, urlsplit
    from urllib.request import url2pathname

    parts = urlsplit(url)
    path = url2pathname(parts.path)
    if sys.platform == "win32" and parts.netloc and not os.path.splitdrive(path)[0]:
        return f"\\\\{unquote(parts.netloc)}{path}"
    return path


def headers(metadata: str) -> dict[str, list[str]]:
    """The fields of a METADATA file, by lower-case name."""
    fields: dict[str, list[str]] = {}
    head = re.sub(r"\n[ \t]+", " ", metadata.replace("\r\n", "\n").partition("\n\n")[0])
    for name, value in re.findall(r"(?m)^([\w-]+):[ \t]*(.*)$", head):
        fields.setdefault(name.lower(), []).append(value.strip())
    return fields


def record_rows(record: str) -> list[list[str]]:
    """The path, hash and size of each file in a RECORD."""
    import csv

    try:
        return [[*row, "", ""][:3] for row in csv.reader(record.splitlines()) if row and row[0] and "\0" not in row[0]]
    except csv.Error:
        return []


def read_source(path: str, limit: int = 64 << 20) -> str:
    """`read_text` for a module's file, which may lie in a zip."""
    zipped = _split_zip_path(path)
    return _read_from_zip(*zipped, limit) if zipped and zipped[1] else read_text(path, limit)


def declared_version(module: str) -> str | None:
    """The `__version__` that a package's or module's own source assigns."""
    source = read_source(module if module.endswith(".py") else os.path.join(module, "__init__.py"), 1 << 20)
    match = re.search(r"""(?m)^__version__(?:\s*:\s*str)?\s*=\s*["'](\d[\w.+!-]{0,80})["']""", source)
    return match[1] if match else None


def is_as_recorded(path: str, digest: str) -> bool:
    """Has this file the hash that RECORD gives, if it gives one? Raises OSError."""
    import base64
    import hashlib

    with open(path, "rb") as file:
        now = base64.urlsafe_b64encode(hashlib.sha256(file.read()).digest()).decode()
    return not digest.startswith("sha256=") or digest.rstrip("=") == f"sha256={now}".rstrip("=")


def is_payload(path: str) -> bool:
    """Is this row of a RECORD a file of the package itself, and not bytecode, a script or metadata?"""
    return not (path.endswith(".pyc") or path.startswith("..") or ".dist-info/" in path)


class Dist(NamedTuple):
    """An installed distribution. Its files are read on each call, and never raise."""

    name: str
    root: str  # the folder on the import path
    info: str  # its .dist-info or .egg-info

    @property
    def metadata_path(self) -> str:
        """The file with its fields, unless `info` itself is that file."""
        return os.path.join(self.info, "METADATA" if self.info.endswith(".dist-info") else "PKG-INFO")

    def metadata(self) -> dict[str, list[str]]:
        """Its fields, by lower-case name."""
        return headers(read_text(self.metadata_path, 1 << 20) or read_text(self.info, 1 << 20))

    def record(self) -> str:
        """The text of its RECORD; empty for an egg or a damaged install."""
        return read_text(os.path.join(self.info, "RECORD"))

    def version(self) -> str:
        """From its metadata, else from its folder's name, else "0"."""
        from_name = os.path.splitext(os.path.basename(self.info))[0].partition("-")[2].partition("-")[0]
        return self.metadata().get("version", [from_name or "0"])[0]

    def installer(self) -> str:
        """The tool that wrote it, such as pip or conda; empty for an egg."""
        return read_text(os.path.join(self.info, "INSTALLER"), 100).strip()

    def wheel_url(self) -> str | None:
        """Where its wheel came from, unless that was an index."""
        try:
            origin = json.loads(read_text(os.path.join(self.info, "direct_url.json")))
            return str(origin["url"]) if "archive_info" in origin else None
        except (ValueError, KeyError, TypeError):
            return None

    def editable_folder(self) -> str | None:
        """The checkout behind an editable install; None for any other."""
        try:
            origin = json.loads(read_text(os.path.join(self.info, "direct_url.json")))
            if not origin["dir_info"]["editable"]:
                return None
            return local_path(origin["url"])
        except (ValueError, KeyError, TypeError, AttributeError):
            return None


class Site:
    """An import path."""

    def __init__(self, path: Iterable[str]) -> None:
        self.path = real_paths(path)
        self._dists: dict[str, list[Dist]] = {}
        self._ordered: set[str] = set()
        self._pth_files: list[str] = []
        self._zipped: dict[str, frozenset[str]] = {}
        for folder in self.path:
            names = entries(folder)
            if not names and (zipped := _split_zip_path(folder)):
                self._zipped[folder] = _names_in_zip(*zipped)
            for dist in _dists_among(names, folder):
                self._dists.setdefault(dist.name, []).append(dist)
            if folder.endswith("-packages"):
                self._pth_files += [os.path.join(folder, name) for name in names if name.endswith(".pth")]

    def copies(self, name: str) -> list[Dist]:
        """Every installed copy of a distribution: the one that is in force, then the others."""
        copies = self._dists.get(name, [])
        if len(copies) > 1 and name not in self._ordered:
            self._ordered.add(name)
            copies[:] = sorted(copies, key=self._claim, reverse=True)
        return copies

    def dist(self, name: str) -> Dist | None:
        """The copy that is in force."""
        return next(iter(self.copies(name)), None)

    def _claim(self, dist: Dist) -> tuple[object, ...]:
        """Highest for the first on the path whose files are there. Installers leave old metadata behind."""
        rows = [row for row in record_rows(dist.record()) if is_payload(row[0])]
        sources = sorted((row for row in rows if row[0].endswith(".py")), key=lambda row: row[0].count("/"))
        present = not rows or any(os.path.exists(os.path.join(dist.root, row[0])) for row in sources or rows)
        place = -self.path.index(dist.root)
        if sum(copy.root == dist.root for copy in self._dists[dist.name]) == 1:
            return present, place
        module = self.module(dist.name.replace("-", "_"))
        declared = declared_version(module) if module else None
        same_version = declared is not None and numbers(declared) == numbers(dist.version())
        fits = bool(rows) and all(self._is_intact(dist, row) for row in sources[:_SAMPLE])
        return present, place, same_version, fits, modified(dist.info), dist.info

    def _is_intact(self, dist: Dist, row: list[str]) -> bool:
        path = os.path.join(dist.root, row[0])
        try:
            return is_as_recorded(path, row[1])
        except OSError:
            return False

    def names(self) -> list[str]:
        """The canonical name of every distribution."""
        return list(self._dists)

    def module(self, name: str) -> str | None:
        """The package folder or file that `import name` finds. A bare folder loses to any real package."""
        for folder in self.path:
            found = (
                self._in_zip(folder, name) if folder in self._zipped else self._module_at(os.path.join(folder, name))
            )
            if found:
                return found
        for hook in self._hooks:
            target = _hook_target(hook, name)
            if target:
                return self._module_at(target)
        return self._by_unknown_hook(name)

    def _in_zip(self, folder: str, name: str) -> str | None:
        members, stem = self._zipped[folder], name.replace(os.sep, "/")
        for ending, shown in (("/__init__.py", ""), ("/__init__.pyc", ""), (".py", ".py"), (".pyc", ".py")):
            if stem + ending in members:
                return os.path.join(folder, name + shown)
        return None

    def _module_at(self, base: str) -> str | None:
        if os.path.exists(os.path.join(base, "__init__.py")):
            return base
        return f"{base}.py" if os.path.exists(f"{base}.py") else None

    def _by_unknown_hook(self, name: str) -> str | None:
        """A hook that names the module, in a way that is not understood, most likely serves the usual place."""
        if not any(re.search(rf"""["']{re.escape(name)}["']""", hook) for hook in self._hooks):
            return None
        dists = self._dists.get(canonical(name), ())
        for checkout in filter(None, (dist.editable_folder() for dist in dists)):
            for inner in ((), ("src",), ("python",)):
                found = self._module_at(os.path.join(checkout, *inner, name))
                if found:
                    return found
        return None

    @cached_property
    def _hooks(self) -> list[str]:
        """The source of each module that a .pth file starts."""
        sources = []
        for pth in self._pth_files:
            for name in re.findall(r"(?m)^import[ \t]+(\w+)", read_text(pth, 1 << 20)):
                sources.append(read_text(os.path.join(os.path.dirname(pth), f"{name}.py"), 8 << 20))
        return sources


def dists_in(folder: str) -> Iterator[Dist]:
    """Those directly in one folder, told by their names alone."""
    return _dists_among(entries(folder), folder)


def _dists_among(names: list[str], folder: str) -> Iterator[Dist]:
    for name in names:
        # pip leaves "~name" folders behind when it is interrupted.
        if name.endswith((".dist-info", ".egg-info")) and name[0].isalnum():
            stem = name.rpartition(".")[0].partition("-")[0]
            yield Dist(stem.lower() if stem.isalnum() else canonical(stem), folder, f"{folder}{os.sep}{name}")
        elif name == "EGG-INFO":
            yield Dist(canonical(os.path.basename(folder).partition("-")[0]), folder, os.path.join(folder, name))


# Code that `import` finds elsewhere than beside its metadata: an editable install, or a copy in the way.


def root_of(module: str, name: str) -> str:
    """The folder that the paths of this module's files start from."""
    stem = module.removesuffix(".py")
    return stem.removesuffix(os.sep + name) if stem.endswith(os.sep + name) else os.path.dirname(module)


def linked_folders(dist: Dist) -> list[str]:
    """Where an editable install says that its code lies. Empty for any other."""
    checkout = dist.editable_folder()
    folders = [checkout] if checkout else []
    record = dist.record()
    for path, _, _ in record_rows(record) if ".pth," in record else ():
        if path.endswith(".pth"):
            for line in map(str.rstrip, read_text(os.path.join(dist.root, path), 1 << 20).splitlines()):
                if line and not line.startswith(("#", "import ", "import\t")):
                    folders.append(os.path.join(dist.root, line))
    return [os.path.realpath(folder) for folder in folders]


def is_within(path: str, folders: list[str]) -> bool:
    """Does it lie in one of these real paths? Its last part may be a link to elsewhere."""
    real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path), "")
    return any(os.path.normcase(real).startswith(os.path.normcase(os.path.join(folder, ""))) for folder in folders)


def belongs_to(module: str, name: str, dist: Dist, site: Site) -> bool:
    """Is this module, which `import name` finds, the distribution's own?"""
    root = root_of(module, name)
    if root == dist.root or is_within(module, linked_folders(dist)):
        return True
    return root not in site.path  # only an import hook leads off the path, and only an editable install has one


def comes_before(module: str, name: str, dist: Dist, site: Site) -> bool:
    """Is it found earlier on the path than the distribution?"""
    return root_of(module, name) in site.path[: site.path.index(dist.root)]


def denied_root(name: str, dist: Dist) -> str | None:
    """The folder that holds the distribution's package, if `import name` misses it as this user may not enter it."""
    linked = linked_folders(dist)
    for root in (dist.root, *linked, *(os.path.join(folder, "src") for folder in linked)):
        if is_denied(os.path.join(root, name, "__init__.py")):
            return root
    return None


# Zip files on the import path. `import` reads Python source from them as from a folder.


def _split_zip_path(path: str) -> tuple[str, str] | None:
    """The file that this path is or leads through, and the rest as a zip names it. None for any other path."""
    archive, inner = path, []
    while not os.path.exists(archive):
        archive, name = os.path.split(archive)
        if not name:
            return None
        inner.append(name)
    return (archive, "/".join(reversed(inner))) if os.path.isfile(archive) else None


def _names_in_zip(archive: str, folder: str) -> frozenset[str]:
    """The files below this folder of it, relative to that; none if it is no zip."""
    import zipfile

    prefix = f"{folder}/" if folder else ""
    try:
        with zipfile.ZipFile(archive) as opened:
            return frozenset(name.removeprefix(prefix) for name in opened.namelist() if name.startswith(prefix))
    except Exception:  # zipfile raises many kinds for a damaged file, and `import` skips that too
        return frozenset()


def _read_from_zip(archive: str, member: str, limit: int) -> str:
    """Up to `limit` bytes of it, or "" if it cannot be read."""
    import zipfile

    try:
        with zipfile.ZipFile(archive) as opened, opened.open(member) as file:
            return file.read(limit).decode(errors="replace").replace("\r\n", "\n")
    except Exception:
        return ""


# Where the import hook of an editable install sends a module. The hook is read, never run.


def _hook_target(hook: str, name: str) -> str | None:
    """The path of a module without its ending, as setuptools, hatch, pdm and scikit-build-core write it down."""
    parts = name.split(os.sep)
    for depth in range(len(parts), 0, -1):
        key = re.escape(".".join(parts[:depth]))
        for literal in re.findall(rf"""["']{key}["']\s*[:,]\s*({_STRING})""", hook):
            try:
                path = ast.literal_eval(literal)
            except (SyntaxError, ValueError):
                continue
            if os.path.isabs(path):
                base = os.path.normpath(path).removesuffix(f"{os.sep}__init__.py").removesuffix(".py")
                return os.path.join(base, *parts[depth:])
    return None
