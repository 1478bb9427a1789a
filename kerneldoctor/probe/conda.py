"""What conda knows of a distribution that it installed."""

from __future__ import annotations

import contextlib
import glob
import json
import os

from kerneldoctor.probe.site import Dist, Site, read_text


def package_of(dist: Dist) -> str | None:
    """The name of the conda package that holds it. conda's recipes run pip, so INSTALLER may say either."""
    record = _record(dist)
    if record:
        return os.path.basename(record[0]).rsplit("-", 2)[0]
    return dist.name if read_text(os.path.join(dist.info, "INSTALLER"), 100).strip() == "conda" else None


def own_files(dist: Dist, site: Site) -> set[str] | None:
    """The files of its conda package, as RECORD spells them, or None if that is unknown.

    One build may be split into several conda packages, and RECORD still lists the files of them all.
    """
    prefix, record = _prefix(dist.root), _record(dist)
    if prefix:
        site.watch.exists(os.path.join(prefix, "conda-meta"))
    if record is None:
        return None
    site.watch.exists(record[0])
    return record[1]


def _record(dist: Dist) -> tuple[str, set[str]] | None:
    """The file in conda-meta that lists its metadata, and all that is listed there."""
    prefix = _prefix(dist.root)
    if prefix is None:
        return None
    folder, info = os.path.join(prefix, "conda-meta"), os.path.basename(dist.info)
    inside = os.path.relpath(dist.root, prefix).replace(os.sep, "/") + "/"
    # Most often the two packages are named alike, so that one is read first.
    for name in sorted(glob.glob("*.json", root_dir=folder), key=lambda name: not name.startswith(dist.name)):
        text = read_text(os.path.join(folder, name))
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            paths = json.loads(text)["files"] if info in text else ()
            files = {path.replace("\\", "/").removeprefix(inside) for path in paths}
            if any(info in path.split("/") for path in files):
                return os.path.join(folder, name), files
    return None


def _prefix(folder: str) -> str | None:
    for _ in range(3):  # lib/python3.12/site-packages
        folder = os.path.dirname(folder)
        if os.path.isdir(os.path.join(folder, "conda-meta")):
            return folder
    return None
