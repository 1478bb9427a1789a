"""Tells a distribution's files from those that no RECORD lists, which are the user's and are never deleted."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping

from kerneldoctor.probe.site import Dist, dists_in, record_rows


def inside(path: str, folder: str) -> bool:
    """Is the path below the folder? It compares text, so both must be normalised."""
    return path.startswith(folder.rstrip(os.sep) + os.sep)


def resolved(path: str) -> str:
    """Links in the folders are followed (lib64 is often one); a link at the end is itself the file."""
    folder, name = os.path.split(os.path.normpath(path))
    return os.path.join(os.path.realpath(folder), name)


def recorded(root: str, record: str) -> Iterator[str]:
    """The full path of each file in a RECORD."""
    for path, _, _ in record_rows(record):
        full = os.path.normpath(os.path.join(root, path))
        yield full if inside(full, root) else resolved(full)


def top_names(dists: Iterable[Dist]) -> set[str]:
    """What they have directly in site-packages."""
    return {row[0].split("/")[0] for dist in dists for row in record_rows(dist.record())} - {"", ".", ".."}


def is_folder(path: str) -> bool:
    """A link to a folder is none: what lies behind it is never touched."""
    return os.path.isdir(path) and not os.path.islink(path)


def is_cache(path: str) -> bool:
    """Is it bytecode that Python would write again?"""
    return os.path.basename(os.path.dirname(path)) == "__pycache__" and path.endswith(".pyc")


class Listed:
    """The files that RECORDs list, and the folders that hold them."""

    def __init__(self, files: Iterable[str]) -> None:
        self.paths: set[str] = set()
        for path in map(os.path.normcase, files):
            while path not in self.paths:
                self.paths.add(path)
                path = os.path.dirname(path)

    @classmethod
    def under(cls, site: str, names: Iterable[str]) -> Listed:
        """By any distribution there. Parsing is slow, so a RECORD that has none of the names is skipped."""
        names, records = set(names), (dist.record() for dist in dists_in(site))
        return cls(path for text in records if any(name in text for name in names) for path in recorded(site, text))

    def __contains__(self, path: str) -> bool:
        """Bytecode counts as listed."""
        source = path.removesuffix("c") if path.endswith(".pyc") else path
        return is_cache(path) or not self.paths.isdisjoint(map(os.path.normcase, (path, source)))

    def strays(self, path: str) -> Iterator[str]:
        """The outermost files and folders, from this path down, that are not listed."""
        if is_folder(path) and (path in self or os.path.basename(path) == "__pycache__"):
            for name in sorted(os.listdir(path)):
                yield from self.strays(os.path.join(path, name))
        elif path not in self and os.path.lexists(path):
            yield path


def origin(path: str, moves: Mapping[str, str]) -> str | None:
    """`moves` maps files and folders to other places. Where it maps this path, by the innermost that holds it."""
    folder = path
    while folder not in moves:
        if folder == (folder := os.path.dirname(folder)):
            return None
    return moves[folder] + path[len(folder) :]


def sort_out(strays: Iterable[str], arriving: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Those that can keep their path, and those whose path is needed. `arriving` maps live paths to their sources."""
    kept, clashing = [], []
    for path in strays:
        new = origin(path, arriving)
        if new and is_folder(new) and is_folder(path):
            inner = (os.path.join(path, name) for name in sorted(os.listdir(path)) if name != "__pycache__")
            free, taken = sort_out([*inner, *Listed(()).strays(os.path.join(path, "__pycache__"))], arriving)
            kept += free
            clashing += taken
        elif _is_needed(path, arriving):
            clashing.append(path)
        else:
            kept.append(path)
    return kept, clashing


def _is_needed(path: str, arriving: Mapping[str, str]) -> bool:
    new = origin(path, arriving)
    if new and (os.path.lexists(new) or _hides_a_module(path, os.path.dirname(new))):
        return True
    return any(os.path.isfile(origin(folder, arriving) or "") for folder in _parents(path))


def _parents(path: str) -> Iterator[str]:
    while path != (path := os.path.dirname(path)):
        yield path


def _hides_a_module(path: str, folder: str) -> bool:
    """An extension of another build may be imported in place of the one that arrives."""
    if not (path.endswith((".so", ".pyd")) and os.path.isdir(folder)):
        return False
    modules = (name.partition(".")[0] for name in os.listdir(folder) if name.endswith((".py", ".so", ".pyd")))
    return os.path.basename(path).partition(".")[0] in modules
