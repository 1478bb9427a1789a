"""Notices that files have changed since they were read."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

Signatures = dict[str, list[int] | None]


class Watch:
    """The files that a probe looked at, and how they were just before it did."""

    def __init__(self, seen: Signatures | None = None, bare: Signatures | None = None) -> None:
        self.seen = seen or {}
        self.bare = bare or {}  # folders that may change freely, as long as no distribution appears in them

    @staticmethod
    def signature(path: str) -> list[int] | None:
        """What changes whenever the file does; None if it is absent, and empty if this user may not ask."""
        try:
            stat = os.stat(path)
        except PermissionError:
            return []
        except (OSError, ValueError):
            return None
        return [stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size, stat.st_ino]

    def exists(self, path: str) -> bool:
        """Is it there? Either way it is watched from now on."""
        signature = self.signature(path)
        self.seen.setdefault(path, signature)
        return bool(signature)

    def is_denied(self, path: str) -> bool:
        """Is this user kept from reading it, or from looking into its folder? It is watched from now on."""
        signature = self.seen.setdefault(path, self.signature(path))
        return signature == [] or (signature is not None and not os.access(path, os.R_OK))

    def changed(self) -> bool:
        """Has any watched file appeared, gone or been altered?"""
        if any(self.signature(path) != was for path, was in self.seen.items()):
            return True
        return any(self.signature(folder) != was and _holds_metadata(folder) for folder, was in self.bare.items())

    def size(self, path: str) -> int | None:
        """Its size when it was first seen, or None if it was absent. It is watched from now on."""
        signature = self.seen.setdefault(path, self.signature(path))
        return signature[2] if signature else None


def _holds_metadata(folder: str) -> bool:
    try:
        return any(name.endswith((".dist-info", ".egg-info", "EGG-INFO")) for name in os.listdir(folder))
    except OSError:
        return True


def real_paths(folders: Iterable[str]) -> list[str]:
    """Each once. A relative one is left out if the current folder no longer exists."""
    found: dict[str, None] = {}
    for folder in folders:
        with contextlib.suppress(OSError, TypeError, ValueError):
            found[os.path.realpath(folder)] = None
    return list(found)
