"""One installer for each environment."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator

from filelock import FileLock, Timeout

from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.settings import seconds

log = logging.getLogger("kerneldoctor")


@contextlib.contextmanager
def hold(path: str) -> Iterator[None]:
    """The system frees the lock when its holder dies, so there is no stale state to clear."""
    deadline = seconds("KERNELDOCTOR_LOCK_TIMEOUT", 900)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    lock = FileLock(path)
    try:
        try:
            lock.acquire(timeout=0)
        except Timeout:
            log.warning("Waiting up to %g s for another install, which holds %s", deadline, path)
            lock.acquire(timeout=deadline)
    except Timeout as exc:
        message = f"another install has held {path} for {deadline:g} s"
        raise KernelDoctorError("install-refused", message, "Wait for it, or raise KERNELDOCTOR_LOCK_TIMEOUT.") from exc
    try:
        yield
    finally:
        lock.release()
