"""The cache of downloaded wheels, by hash."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator

from kerneldoctor.model.plan import Candidate, Progress
from kerneldoctor.sources.wheelfile import MAX_WHEEL, bad_wheel
from kerneldoctor.system import storage

_KEEP_SECONDS = 30 * 24 * 3600


class WheelStore:
    """Opening it drops what has lain unused for 30 days. Without a writable cache it lasts until `cleanup`."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._root = storage.cache_path("wheels")
        with contextlib.suppress(OSError):
            os.makedirs(self._root, mode=0o700, exist_ok=True)
        if not os.access(self._root, os.W_OK):  # a container's user may have no home
            self._root = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kerneldoctor-"))
        for entry in os.scandir(self._root):
            with contextlib.suppress(OSError):
                if time.time() - entry.stat().st_mtime > _KEEP_SECONDS:
                    shutil.rmtree(entry.path)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[str]:
        """A temporary folder on the store's own file system, so that `keep` is only a rename."""
        with tempfile.TemporaryDirectory(dir=self._root) as folder:
            yield folder

    def keep(self, path: str, sha256: str, filename: str) -> str:
        """Move a file into the store, and return its new path."""
        kept = os.path.join(self._root, sha256, filename)
        os.makedirs(os.path.dirname(kept), exist_ok=True)
        os.replace(path, kept)
        return kept

    def download(self, candidate: Candidate, progress: Progress | None) -> tuple[str, str]:
        """The file and its sha256. Raises HttpError, or `bad-wheel` if the hash is not the published one."""
        from filelock import FileLock

        from kerneldoctor.system.http import Http

        expected = candidate.sha256
        if expected and not re.fullmatch("[0-9a-f]{64}", expected):
            raise bad_wheel("its published sha256 is malformed")
        folder = os.path.join(self._root, expected or storage.digest(candidate.url))
        os.makedirs(folder, exist_ok=True)
        kept, partial = os.path.join(folder, candidate.filename), os.path.join(folder, "partial")
        with FileLock(os.path.join(folder, "lock")):
            if expected and os.path.exists(kept) and storage.sha256_of(kept) == expected:
                os.utime(folder)
                return kept, expected
            # With no hash to check, bytes from an earlier day may belong to another file of the same name.
            if os.path.exists(partial) and not expected:
                os.unlink(partial)
            attempts = 2 if os.path.exists(partial) else 1  # old bytes may be the wrong ones
            for _ in range(attempts):
                actual = Http().download(candidate.url, partial, MAX_WHEEL, progress, candidate.filename)
                if expected in (None, actual):
                    return self.keep(partial, actual, candidate.filename), actual
                os.unlink(partial)
        raise bad_wheel(f"its sha256 is {actual}, and {candidate.source} publishes {expected}")
