"""Notices that files have changed since they were read."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable


class Watch:
    """The files that a probe looked at, and how they were just before it did."""

    def __init__(self, seen: dict[str, list[int] | None] | None = None) -> None:
        self.seen = seen or {}

    @staticmethod
    def signature(path: str) -> list[int] | None:
        """What changes whenever the file does; None if it is absent."""
        try:
            stat = os.stat(path)
        except (OSError, ValueError):
            return None
        return [stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size, stat.st_ino]

    def exists(self, path: str) -> bool:
        """Is it there? Either way it is watched from now on."""
        signature = self.signature(path)
        self.seen.setdefault(path, signature)
        return signature is not None

    def changed(self) -> bool:
        """Has any watched file appeared, gone or been altered?"""
        return any(self.signature(path) != was for path, was in self.seen.items())

    def size(self, path: str) -> int | None:
        """Its size when it was first seen, or None if it was absent. It is watched from now on."""
        signature = self.seen.setdefault(path, self.signature(path))
        return signature[2] if signature else None


def real_paths(folders: Iterable[str]) -> list[str]:
    """Each once. A relative one is left out if the current folder no longer exists."""
    found: dict[str, None] = {}
    for folder in folders:
        with contextlib.suppress(OSError, TypeError, ValueError):
            found[os.path.realpath(folder)] = None
    return list(found)
