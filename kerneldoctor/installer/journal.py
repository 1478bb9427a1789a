"""A list of renames that happens wholly or not at all, whenever the process dies.

The intent is synced to disk before the first rename, and one more rename commits it. Until then, whoever holds the
lock next takes every rename back.
"""

from __future__ import annotations

import contextlib
import errno
import glob
import hashlib
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core import child, storage
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import Finding, note, warning
from kerneldoctor.core.plan import Step
from kerneldoctor.core.serial import from_json, to_json
from kerneldoctor.core.settings import is_true
from kerneldoctor.installer.ownership import Listed, inside, is_cache, is_folder, origin, recorded
from kerneldoctor.probe.interpreter import Interpreter, Layout, describe, layouts
from kerneldoctor.probe.site import read_text

log = logging.getLogger("kerneldoctor")
FORMAT = 1
RECORD = "record.json"  # a committed journal: this folder can be undone
_ABANDONED = "abandoned.json"
_SPENT = "spent.json"  # the journal of a backup that is being deleted
_UNDONE = "undone.json"  # the same for an undo, which moved aside only what an install had added
_LEFTOVER = "leftover"  # this folder has been recovered, and holds only what could not be deleted
_KEPT = 3


def writable_layout(interpreter: Interpreter) -> Layout:
    """Like pip: the environment itself, else the user's own site. Raises a refusal where neither will do."""
    child.check_can_spawn()
    fix = "Make a virtual environment (python -m venv .venv), and install torch and the kernel there."
    managed = not interpreter.is_venv and os.path.exists(os.path.join(interpreter.stdlib, "EXTERNALLY-MANAGED"))
    if managed and not is_true(os.environ.get("PIP_BREAK_SYSTEM_PACKAGES")):
        message = f"{interpreter.executable} is externally managed: its packages belong to the system"
        raise KernelDoctorError("install-refused", message, fix)
    if interpreter.is_venv and not os.path.isdir(interpreter.site):
        raise KernelDoctorError("install-refused", f"{interpreter.site} no longer exists", fix)
    embedded = describe(interpreter, has_pip=False).installer == "embedded"
    for layout in layouts(interpreter):
        if layout.user and embedded:
            continue  # its app starts it with -s, and would not see the package
        site, home = _nearest_existing(layout.site), _nearest_existing(os.path.dirname(layout.state))
        if _mount_point(site) == _mount_point(home) and storage.writable(site) and storage.writable(home):
            return layout
    fix = "Move the app's folder to where you may write." if embedded else "Install where it is writable."
    raise KernelDoctorError("install-refused", f"{interpreter.site} is read-only", fix)


def _nearest_existing(path: str) -> str:
    while not os.path.exists(path) and os.path.dirname(path) != path:
        path = os.path.dirname(path)
    return path


def _mount_point(path: str) -> str:
    while not os.path.ismount(path) and os.path.dirname(path) != path:
        path = os.path.dirname(path)
    return path


class Move(NamedTuple):
    """Paths are relative to the environment. An empty side stands for a folder that is just made or removed."""

    source: str
    target: str
    fingerprint: str = ""  # of what arrives in the environment
    kept: bool = False  # a user's file on its way back from the backup, or a folder for it


class File(NamedTuple):
    """The ComfyUI node. It may lie on another drive, so it is written and deleted in place, and not renamed."""

    path: str
    text: str


class Journal(NamedTuple):
    """One transaction: its renames in order, and what they amount to for the user."""

    folder: str  # this transaction's, in the state folder
    moves: tuple[Move, ...]
    steps: tuple[Step, ...] = ()  # empty for an undo, as are the rest
    replaced: tuple[str, ...] = ()  # or just removed
    downloaded: tuple[str, ...] = ()  # Hub kernels, where an install did nothing else
    created: tuple[File, ...] = ()
    deleted: tuple[File, ...] = ()  # by an undo


def new_folder(layout: Layout) -> str:
    """Numbered, not dated: the nodes of a cluster disagree about the time."""
    folder = os.path.join(layout.state, f"{max(map(int, _folders(layout)), default=0) + 1}")
    os.makedirs(os.path.join(folder, "old"))
    return folder


def new_stage(folder: str) -> str:
    """A staging folder with a name of its own: the pip of a killed install may still be writing to the last one."""
    stage = os.path.join(folder, f"stage-{os.urandom(3).hex()}")
    os.mkdir(stage)
    return stage


def fingerprint(path: str, without: Collection[str] = ()) -> str:
    """Names, sizes and content; of a large file, its two ends. Bytecode caches come and go, and are left out."""
    total = hashlib.sha256()
    for file in sorted(file for file in _files(path, without) if file == path or not is_cache(file)):
        total.update(os.fsencode(file[len(path) :]) + b"\0")
        if not file.endswith(".pyc") and os.path.isfile(file):
            size = os.path.getsize(file)
            with open(file, "rb") as stream:
                total.update(b"%d\0" % size + stream.read(min(size, 4 << 20)))
                stream.seek(max(stream.tell(), size - (1 << 20)))
                total.update(stream.read())
    return total.hexdigest()[:32]


def _files(path: str, without: Collection[str] = ()) -> Iterator[str]:
    if not is_folder(path):
        yield path
        return
    for name in os.listdir(path):
        if os.path.join(path, name) not in without:
            yield from _files(os.path.join(path, name), without)


def read(layout: Layout, path: str) -> Journal | None:
    """A journal or a record, or None if there is no such file. Raises `store-damaged`."""
    document = storage.read_document(path, FORMAT)
    if document is None:
        return None
    try:
        journal = from_json(Journal, document)
    except ValueError as exc:
        raise storage.damaged(path, str(exc)) from exc
    for name in _paths(journal):
        if not any(inside(absolute(layout, name), home) for home in (layout.root, layout.site)):
            raise storage.damaged(path, f"it names {name}, outside the environment")
    comfy = catalogue.comfy_layout()
    for file in (*journal.created, *journal.deleted):
        if not absolute(layout, file.path).endswith(os.path.join(os.sep, comfy.nodes, comfy.node_file)):
            raise storage.damaged(path, f"it names {file.path}, outside the environment")
    if not journal.folder.isdecimal():
        raise storage.damaged(path, "it names no transaction")
    return journal


def _paths(journal: Journal) -> list[str]:
    return [name for move in journal.moves for name in (move.source, move.target) if name]


def absolute(layout: Layout, name: str) -> str:
    """The full path for one side of a move."""
    return os.path.normpath(os.path.join(layout.root, name))


def run(layout: Layout, journal: Journal) -> None:
    """Apply and commit, or on any error or signal take everything back and raise."""
    try:
        storage.write_document(layout.journal, FORMAT, to_json(journal))
        storage.sync(os.path.dirname(layout.state))
        for move in journal.moves:
            _move(layout, move.source, move.target)
        for file in journal.created:
            _create(layout, file)
        for file in journal.deleted:
            _discard(layout, file)
        _sync(layout, journal)
        name = RECORD if journal.steps or journal.replaced or journal.downloaded else _UNDONE
        storage.rename(layout.journal, os.path.join(layout.state, journal.folder, name))
        storage.sync(layout.state)
    finally:
        if os.path.exists(layout.journal):
            _reverse(layout, journal)


def _move(layout: Layout, source: str, target: str) -> None:
    if not target:
        storage.patiently(os.rmdir, absolute(layout, source))
    elif not source:
        os.makedirs(absolute(layout, target), exist_ok=True)
    else:
        storage.rename(absolute(layout, source), absolute(layout, target))


def _create(layout: Layout, file: File) -> None:
    """Raises where anything lies at its path."""
    path = absolute(layout, file.path)
    if os.path.lexists(path):  # Windows would follow a link that leads nowhere
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
    with open(path, "xb") as stream:
        stream.write(file.text.encode())
    storage.sync(path)
    storage.sync(os.path.dirname(path))


def is_intact(layout: Layout, file: File, *, or_begun: bool = False) -> bool:
    """Does it hold just what kerneldoctor wrote? A kill may have cut that short."""
    path = absolute(layout, file.path)
    if os.path.islink(path) or not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    return file.text.startswith(read_text(path)) if or_begun else file.text == read_text(path)


def _discard(layout: Layout, file: File) -> None:
    if is_intact(layout, file, or_begun=True):
        storage.patiently(os.unlink, absolute(layout, file.path))


def _sync(layout: Layout, journal: Journal) -> None:
    for folder in {os.path.dirname(absolute(layout, name)) for name in _paths(journal)}:
        storage.sync(folder)


def _happened(layout: Layout, move: Move) -> bool:
    """Judged by the side in the state folder, which nothing else touches."""
    source, target = absolute(layout, move.source), absolute(layout, move.target)
    if not move.target:
        return not os.path.isdir(source)
    if not move.source:
        return os.path.isdir(target)
    if inside(target, layout.state):
        return os.path.lexists(target)
    # A user's file is in the backup only once its folder is.
    return not os.path.lexists(source) and (not move.kept or os.path.isdir(os.path.dirname(source)))


def _reverse(layout: Layout, journal: Journal) -> None:
    try:
        for file in journal.created:
            _discard(layout, file)
        for file in journal.deleted:
            with contextlib.suppress(FileExistsError, FileNotFoundError):
                _create(layout, file)
        for move in reversed(journal.moves):
            if _happened(layout, move) and (not move.target or os.path.lexists(absolute(layout, move.target))):
                _move(layout, move.target, move.source)
    except OSError as exc:  # the journal stays, for the next run
        message = f"an unfinished install or undo cannot be taken back yet: {exc.strerror} ({exc.filename})"
        fix = "Close the app and every program that uses that path, then run the same command again."
        raise KernelDoctorError("install-interrupted", message, fix) from exc
    _sync(layout, journal)
    storage.patiently(os.unlink, layout.journal)
    storage.sync(layout.state)


def _changed_since(layout: Layout, journal: Journal) -> bool:
    """Has another tool put something where the reversal would have to write?"""
    done = [move for move in journal.moves if move.source and move.target and _happened(layout, move)]
    arrived = {absolute(layout, move.target): move.fingerprint for move in done if move.fingerprint}
    targets = {absolute(layout, move.target) for move in done}
    # Bytecode is left out: in a backup it has another name, and so another fingerprint.
    present = [path for path in arrived if os.path.lexists(path) and not path.endswith((".pyc", "__pycache__"))]
    if any(fingerprint(path, targets) != arrived[path] for path in present):
        return True
    vacated = [absolute(layout, move.source) for move in done if not (move.fingerprint or move.kept)]
    return any(is_taken(path, arrived) for path in vacated)


def is_taken(path: str, arrived: Iterable[str]) -> bool:
    """Does something lie at this path that did not arrive with the transaction?"""
    return os.path.lexists(path) and not any(path == new or inside(path, new) for new in arrived)


def recover_locked(layout: Layout) -> list[Finding]:
    """Under the lock: take back a transaction that did not commit, and clear its leftovers."""
    found = []
    journal = read(layout, layout.journal)
    if journal:
        folder = os.path.join(layout.state, journal.folder)
        if _changed_since(layout, journal):
            _hand_back(layout, journal)
            storage.rename(layout.journal, os.path.join(folder, _ABANDONED))
            message = f"an interrupted install was left as it is, because its packages changed since; see {folder}"
            found.append(warning("install-interrupted", message))
        else:
            _reverse(layout, journal)
            found.append(note("install-interrupted", "an interrupted install or undo was taken back"))
    elif any(map(_was_interrupted, [folder for folder in _transactions(layout) if _is_ours(folder)][-1:])):
        found.append(note("install-interrupted", "the files of an interrupted install or undo were cleared away"))
    tidy(layout)
    return found


def _hand_back(layout: Layout, journal: Journal) -> None:
    """The user's files return to their paths, where those are free."""
    for move in journal.moves:
        source, target = absolute(layout, move.source), absolute(layout, move.target)
        if move.kept and not move.fingerprint and os.path.lexists(source) and not os.path.lexists(target):
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                storage.rename(source, target)


def _folders(layout: Layout) -> list[str]:
    names = os.listdir(layout.state) if os.path.isdir(layout.state) else []
    return sorted(filter(str.isdecimal, names), key=int)


def _transactions(layout: Layout) -> list[str]:
    """Oldest first. A user's folder may be named like one, so only what is known to be ours in it is deleted."""
    paths = (os.path.join(layout.state, name) for name in _folders(layout))
    return [path for path in paths if is_folder(path) and os.access(path, os.R_OK)]


def _is_ours(folder: str) -> bool:
    return _has_ended(folder) or bool(_leftovers(folder))


def _leftovers(folder: str) -> list[str]:
    """What is ours in a transaction's folder and is no backup to keep, in the order of deleting."""
    names, old = os.listdir(folder), os.path.join(folder, "old")
    stages = [name for name in names if re.fullmatch(r"stage-[0-9a-f]{6}", name)]
    found = [name for name in (_SPENT, _UNDONE, *(("s", "p", *stages) if stages else ())) if name in names]
    if not _has_ended(folder) and is_folder(old) and not os.listdir(old):
        found.append("old")
    return [os.path.join(folder, name) for name in found]


def _has_ended(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in (RECORD, _ABANDONED))


def _was_interrupted(folder: str) -> bool:
    return not _has_ended(folder) and bool(_leftovers(folder)) and not os.path.exists(os.path.join(folder, _LEFTOVER))


def records(layout: Layout) -> list[str]:
    """The committed installs, oldest first."""
    paths = [os.path.join(folder, RECORD) for folder in _transactions(layout)]
    return [path for path in paths if os.path.exists(path)]


def _outdated(layout: Layout) -> list[str]:
    """The journals of the backups that are no longer kept."""
    paths = (os.path.join(folder, name) for folder in _transactions(layout) for name in (RECORD, _ABANDONED))
    return [path for path in list(filter(os.path.exists, paths))[:-_KEPT] if _readable(layout, path)]


def _readable(layout: Layout, path: str) -> Journal | None:
    try:
        return read(layout, path)
    except KernelDoctorError:
        return None


def _temporaries(layout: Layout) -> list[str]:
    paths = glob.glob(f"{glob.escape(layout.journal)}.*.tmp")
    return [path for path in paths if re.search(r"json\.[0-9a-f]+\.tmp$", path)]


def _has_leftovers(layout: Layout) -> bool:
    """Is there unfinished work, or an old backup? Other files may share the folder: KERNELDOCTOR_HOME can name it."""
    return bool(_outdated(layout) or _temporaries(layout) or any(map(_leftovers, _transactions(layout))))


def tidy(layout: Layout) -> None:
    """Remove the leftovers, unless a transaction is unfinished."""
    if os.path.exists(layout.journal):
        return  # its backups are still needed
    for path in _outdated(layout):
        with contextlib.suppress(OSError):  # first, so that a half-removed backup is never taken for a whole one
            os.rename(path, os.path.join(os.path.dirname(path), _SPENT))
    _delete(*_temporaries(layout))
    for folder in filter(_leftovers, _transactions(layout)):
        with contextlib.suppress(OSError):
            _clear(layout, folder)
    with contextlib.suppress(OSError):  # unless something is left in it
        os.rmdir(layout.state)


def _clear(layout: Layout, folder: str) -> None:
    marker = os.path.join(folder, _LEFTOVER)
    for path in _leftovers(folder):
        if path.endswith((_SPENT, _UNDONE)) and not _delete_backup(layout, path):
            break
        if not _delete(path):
            break
    if not _has_ended(folder):
        with contextlib.suppress(OSError):
            os.rmdir(os.path.join(folder, "old"))
    if not _leftovers(folder):
        _delete(marker)
        os.rmdir(folder)
    elif not _has_ended(folder):
        # Windows cannot delete a library that an app has loaded. Each later run tries again.
        with open(marker, "wb"):
            pass


def _delete_backup(layout: Layout, path: str) -> bool:
    """Delete what the RECORDs in the backup list. False if some of that is still there."""
    journal, old = _readable(layout, path), os.path.join(os.path.dirname(path), "old")
    moves = (
        [(absolute(layout, move.source), absolute(layout, move.target)) for move in journal.moves] if journal else []
    )
    backups = {home: backup for home, backup in moves if inside(backup, old)}
    if path.endswith(_UNDONE):
        return _delete(*backups.values())
    infos = {info for home in backups for info in (home, os.path.dirname(home)) if info.endswith(".dist-info")}
    lists = {file: os.path.dirname(info) for info in infos if (file := origin(os.path.join(info, "RECORD"), backups))}
    listed = Listed(file for record, root in lists.items() for file in recorded(root, read_text(record)))
    ours: list[str] = []
    theirs: list[str] = []
    for home, backup in backups.items():
        for file in _files(backup) if os.path.lexists(backup) else ():
            (ours if home + file[len(backup) :] in listed or file in lists else theirs).append(file)
    # The RECORDs go last, since they tell the next run what is left to delete.
    if not (_delete(*(file for file in ours if file not in lists)) and _delete(*lists)):
        return False
    for backup in filter(is_folder, backups.values()):
        for parent, _, _ in os.walk(backup, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(parent)
    if theirs:
        log.warning("The backup in %s was deleted, except for the files that no package lists", old)
    return True


def _delete(*paths: str) -> bool:
    for path in paths:
        storage.remove_tree(path)
    return not any(map(os.path.lexists, paths))


@contextlib.contextmanager
def exclusive(interpreter: Interpreter) -> Iterator[bool]:
    """Hold the environment's lock. Yields whether another process has been at work: it held the lock, or died."""
    try:
        layout = writable_layout(interpreter)
    except KernelDoctorError:
        layout = None
    if layout is None:  # a Hub kernel can still be fetched for a read-only environment
        yield False
        return
    with contextlib.ExitStack() as locks:
        was_free = locks.enter_context(storage.lock(layout.lock, wait=False))
        if not was_free:
            locks.enter_context(storage.lock(layout.lock))
        yield bool(recover_locked(layout)) or not was_free


def recover(interpreter: Interpreter) -> list[Finding]:
    """Waits for the lock only where a swap is unfinished: leftovers may be another process's work in progress."""
    found = []
    for layout in layouts(interpreter):
        if not os.path.isdir(layout.state):
            continue
        with contextlib.suppress(FileNotFoundError):  # another process has just tidied up
            unfinished = os.path.exists(layout.journal)
            if (unfinished or _needs_tidying(layout)) and storage.writable(layout.state):
                with storage.lock(layout.lock, wait=unfinished) as held:
                    if held:
                        found += recover_locked(layout)
    return found


def _needs_tidying(layout: Layout) -> bool:
    try:
        return _has_leftovers(layout) or not os.listdir(layout.state)
    except PermissionError:
        return False  # another user's
