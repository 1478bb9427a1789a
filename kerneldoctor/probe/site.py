"""The distributions on an import path. Listing reads folder names only, so a large environment costs little."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kerneldoctor.model.versions import canonical
from kerneldoctor.system.watch import Watch, real_paths


def read_text(path: str, limit: int = 64 << 20) -> str:
    """Up to `limit` characters, or "" for a file that cannot be read."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read(limit)
    except (OSError, ValueError):
        return ""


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


class Dist(NamedTuple):
    """An installed distribution. Its files are read on each call, and never raise."""

    name: str
    root: str  # the folder on the import path
    info: str  # its .dist-info or .egg-info

    def metadata(self) -> dict[str, list[str]]:
        """Its fields, by lower-case name."""
        name = "METADATA" if self.info.endswith(".dist-info") else "PKG-INFO"
        return headers(read_text(os.path.join(self.info, name), 1 << 20) or read_text(self.info, 1 << 20))

    def record(self) -> str:
        """The text of its RECORD; empty for an egg or a damaged install."""
        return read_text(os.path.join(self.info, "RECORD"))

    def version(self) -> str:
        """From its metadata, else from its folder's name, else "0"."""
        from_name = os.path.splitext(os.path.basename(self.info))[0].partition("-")[2].partition("-")[0]
        return self.metadata().get("version", [from_name or "0"])[0]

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
    """An import path. Whatever is looked up through it goes into `watch`."""

    def __init__(self, path: Iterable[str], watch: Watch | None = None) -> None:
        self.watch = watch or Watch()
        self.path = real_paths(path)
        self._dists: dict[str, list[Dist]] = {}
        for folder in self.path:
            before = self.watch.signature(folder)
            found = list(dists_in(folder))
            for dist in found:
                self._dists.setdefault(dist.name, []).append(dist)
            # An app's own folder changes all the time, so there only the modules that are looked for are watched.
            if found or before is None or os.path.basename(folder).endswith("-packages"):
                self.watch.seen[folder] = before

    def copies(self, name: str) -> list[Dist]:
        """Every installed copy of a distribution, in the order of the path."""
        return self._dists.get(name, [])

    def dist(self, name: str) -> Dist | None:
        """The copy that comes first on the path."""
        return next(iter(self.copies(name)), None)

    def names(self) -> list[str]:
        """The canonical name of every distribution."""
        return list(self._dists)

    def module(self, name: str) -> str | None:
        """The package folder or file that `import name` finds. A bare folder loses to any real package."""
        for folder in self.path:
            base = os.path.join(folder, name)
            if self.watch.exists(os.path.join(base, "__init__.py")):
                return base
            if self.watch.exists(f"{base}.py"):
                return f"{base}.py"
        return None


def dists_in(folder: str) -> Iterator[Dist]:
    """Those directly in one folder, told by their names alone."""
    try:
        names = os.listdir(folder)
    except (OSError, ValueError):
        return
    for name in names:
        # pip leaves "~name" folders behind when it is interrupted.
        if name.endswith((".dist-info", ".egg-info")) and name[0].isalnum():
            stem = name.rpartition(".")[0].partition("-")[0]
            yield Dist(stem.lower() if stem.isalnum() else canonical(stem), folder, f"{folder}{os.sep}{name}")
        elif name == "EGG-INFO":
            yield Dist(canonical(os.path.basename(folder).partition("-")[0]), folder, os.path.join(folder, name))
