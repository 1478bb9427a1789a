"""Where kerneldoctor keeps its own files, and how it reads, writes and locks them."""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kerneldoctor.core.deadline import time_left
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.settings import seconds

_LONG_PATH = "\\\\?\\"  # lifts MAX_PATH on Windows
_PATIENCE = 5.0  # seconds; a virus scanner needs a few for a large library
NO_HOME = "/nonexistent"  # not a temporary folder, where another user could plant grants
# An image is built by one user and run by another, so all may read, as the umask allows. Nothing stored is secret.
_FOLDER_MODE = 0o775
_FILE_MODE = 0o644
log = logging.getLogger("kerneldoctor")


def data_path(*parts: str) -> str:
    """For what the user would miss: grants, Hub receipts, self-test and bench results."""
    folder = os.environ.get("KERNELDOCTOR_HOME") or _folder("data", "XDG_DATA_HOME", ".local/share")
    return os.path.join(expand_home(folder), *parts)


def cache_path(*parts: str) -> str:
    """For what can be deleted at any time."""
    folder = os.environ.get("KERNELDOCTOR_CACHE") or _folder("cache", "XDG_CACHE_HOME", ".cache")
    return os.path.join(expand_home(folder), *parts)


def home() -> str:
    """The user's home folder. A container's user may have none, or inherit root's, which it cannot enter."""
    folder = os.path.expanduser("~")
    if not os.path.isabs(folder) or (not os.access(folder, os.X_OK) and os.path.exists(folder)):
        return NO_HOME
    return folder


def expand_home(path: str) -> str:
    """`os.path.expanduser`, which for a user with no home would name a folder `~` in the working one."""
    if path == "~" or path.startswith(("~/", f"~{os.sep}")):
        return home().rstrip(os.sep) + (path[1:] or os.sep)
    return os.path.expanduser(path)


def real_paths(folders: Iterable[str]) -> list[str]:
    """Each once. A relative one is left out if the current folder no longer exists."""
    found: dict[str, None] = {}
    for folder in folders:
        with contextlib.suppress(OSError, TypeError, ValueError):
            found[os.path.realpath(folder)] = None
    return list(found)


def make_folder(folder: str) -> None:
    """Make it, and any that is missing above it. Even with no umask, not everyone may write there."""
    parent = os.path.dirname(folder)
    if parent and parent != folder and not os.path.exists(parent):
        make_folder(parent)
    os.makedirs(folder, mode=_FOLDER_MODE, exist_ok=True)


def _folder(kind: str, variable: str, default: str) -> str:
    if sys.platform == "linux":
        # The same answer as platformdirs, whose import would slow every app's start.
        return os.path.join(os.environ.get(variable, "").strip() or f"~/{default}", "kerneldoctor")
    import platformdirs

    return str(getattr(platformdirs, f"user_{kind}_dir")("kerneldoctor", appauthor=False))


def patiently(change: Callable[..., object], *paths: str, seconds: float = _PATIENCE) -> None:
    """Call `change(*paths)`, and again for a while if another program seems to hold one of them.

    Windows refuses to rename or delete what a scanner has open, also on a drive that is mounted in Linux.
    """
    deadline, pause = time.monotonic() + seconds, 0.01
    while True:
        try:
            change(*paths)
            return
        except PermissionError as exc:
            # Python gives a sharing violation and "access is denied" this same number.
            if exc.errno != errno.EACCES or time.monotonic() >= deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 0.25)


def rename(source: str, target: str) -> None:
    """`os.rename` that outwaits a virus scanner."""
    patiently(os.rename, source, target)


def writable(folder: str) -> bool:
    """Can a file be made in it? On Windows this tries, so ask only when about to write."""
    if sys.platform != "win32":
        return os.access(folder, os.W_OK)
    # os.access says yes to every folder here, and tempfile, which believes it, would try names for ever.
    try:
        before = os.stat(folder)
        name = os.path.join(folder, f"{os.urandom(4).hex()}.tmp")
        os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_TEMPORARY))
    except OSError:
        return False
    with contextlib.suppress(OSError):  # or its `stamp` would say that another process has installed something
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
    return True


def remove_tree(folder: str) -> None:
    """Delete as much of a folder or file as can be deleted, however long its paths. No link is followed."""
    import shutil

    folder = os.path.abspath(folder)
    if sys.platform == "win32" and not folder.startswith(_LONG_PATH):
        is_share = folder.startswith(2 * os.sep)
        folder = f"{_LONG_PATH}UNC{folder[1:]}" if is_share else _LONG_PATH + folder
    with contextlib.suppress(OSError):
        os.unlink(folder)
    shutil.rmtree(folder, ignore_errors=True)


def read_document(path: str, version: int) -> dict[str, Any] | None:
    """A stored document, or None if there is none. One that is damaged or too new raises `store-damaged`."""
    try:
        with open(path, "rb") as file:
            document = json.load(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except PermissionError as exc:
        fix = "Let this user read that file and its folders, as with chmod -R a+rX."
        raise KernelDoctorError("store-damaged", f"{path} cannot be read: {exc.strerror}", fix) from exc
    except (OSError, ValueError, RecursionError) as exc:
        raise damaged(path, str(exc)) from exc
    if not isinstance(document, dict) or "format" not in document:
        raise damaged(path, "it has no format version")
    if document["format"] != version:
        message = f"{path} has format {document['format']!r}, and this kerneldoctor reads format {version}"
        raise KernelDoctorError("store-damaged", message, "Upgrade kerneldoctor.")
    return document


def damaged(path: str, why: str) -> KernelDoctorError:
    """The `store-damaged` error for a file of kerneldoctor's own."""
    return KernelDoctorError("store-damaged", f"{path} cannot be read: {why}", "Repair that file or move it away.")


def write_document(path: str, version: int, content: dict[str, Any], *, durable: bool = True) -> None:
    """Replace the file atomically. Other users can read it as the umask allows, so `content` holds no secret."""
    folder = os.path.dirname(path)
    make_folder(folder)
    temporary = f"{path}.{os.urandom(6).hex()}.tmp"
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _FILE_MODE), "w", encoding="utf-8") as file:
            file.write(json.dumps({"format": version, **content}, indent=1))
            if durable:
                file.flush()
                os.fsync(file.fileno())
        patiently(os.replace, temporary, path, seconds=_PATIENCE if durable else 0.2)  # a cache is not worth a wait
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
    if durable:
        sync(folder)


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """For reading, changing and writing a document that other processes change too."""
    from filelock import FileLock

    try:
        make_folder(os.path.dirname(path))
        if not writable(os.path.dirname(path)):  # on Windows, filelock would take that for another's lock
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with FileLock(f"{path}.lock", timeout=30):
            yield
    except OSError as exc:
        fix = "Set KERNELDOCTOR_HOME to a writable folder."
        raise KernelDoctorError("store-damaged", f"{path} cannot be written: {exc}", fix) from exc


def sync(path: str) -> None:
    """Flush a file or folder to disk, where the system can."""
    try:
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
    except OSError:
        pass  # Windows and some network file systems cannot sync through a read-only handle.


def recall(name: str) -> dict[str, Any]:
    """A cache entry. One that is absent or damaged is empty."""
    try:
        return read_document(cache_path(name), 1) or {}
    except KernelDoctorError:
        return {}


def remember(name: str, content: dict[str, Any]) -> None:
    """Write a cache entry for `recall`, or silently do not."""
    try:
        write_document(cache_path(name), 1, content, durable=False)
    except OSError:
        return  # A cache that cannot be written only costs time.


def digest(*parts: object) -> str:
    """A short, stable name for these values."""
    import hashlib

    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def sha256_of(path: str) -> str:
    """A file's hash in hex, read in pieces."""
    import hashlib

    total = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            total.update(block)
    return total.hexdigest()


def stamp(path: str) -> tuple[int, ...] | None:
    """What changes whenever a file, or a folder's list of files, does."""
    try:
        stat = os.stat(path)
    except (OSError, ValueError):
        return None
    return stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size, stat.st_ino


@contextlib.contextmanager
def lock(path: str, *, wait: bool = True) -> Iterator[bool]:
    """For one installer at a time; yields whether it is held. The system frees it when its holder dies."""
    from filelock import FileLock, Timeout

    deadline = seconds("KERNELDOCTOR_LOCK_TIMEOUT", round(max(1, min(900, time_left()))))
    os.makedirs(os.path.dirname(path), exist_ok=True)
    lock = FileLock(path)
    with contextlib.suppress(Timeout):
        lock.acquire(timeout=0)
    if wait and not lock.is_locked:
        log.warning("Waiting up to %g s for another install, which holds %s", deadline, path)
        try:
            lock.acquire(timeout=deadline)
        except Timeout as exc:
            fix = "Wait for it, or raise KERNELDOCTOR_LOCK_TIMEOUT."
            raise KernelDoctorError(
                "install-refused", f"another install has held {path} for {deadline:g} s", fix
            ) from exc
    try:
        yield lock.is_locked
    finally:
        lock.release()
