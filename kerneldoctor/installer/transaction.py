"""Installing, undoing and recovering, each all or nothing. The caller holds the lock."""

from __future__ import annotations

import errno
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.installer import journal
from kerneldoctor.installer.journal import Journal, Move
from kerneldoctor.installer.layout import Layout
from kerneldoctor.installer.stage import Staged, stage
from kerneldoctor.installer.swap import Swap, plan_swap
from kerneldoctor.model.plan import Step, Wheel
from kerneldoctor.model.versions import canonical
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.site import dists_in
from kerneldoctor.system import storage

Prover = Callable[[Staged, list[str]], None]  # also gets the old version's modules, which the new one must do without


def explained(exc: OSError) -> KernelDoctorError:
    """A file system's error as a finding. By the time this is called, the environment is the old one."""
    if exc.errno in (errno.ENOSPC, errno.EDQUOT):
        fix = "Free some disk space, then try again."
    elif isinstance(exc, PermissionError):
        fix = (
            "Close the app; on Windows, close every program that has loaded the package or has its folder open. "
            "Check that you may write there, then try again."
        )
    else:
        fix = "Check that the folder exists and is writable, then try again."
    where = f" ({exc.filename})" if exc.filename else ""
    return KernelDoctorError("install-failed", f"nothing was changed: {exc.strerror or exc}{where}", fix)


def install(
    machine: Machine,
    layout: Layout,
    wheels: Sequence[Wheel],
    steps: Sequence[Step],
    prove: Prover,
    folders: Mapping[str, str] = {},
    removed: Sequence[str] = (),
) -> None:
    """Stage the wheels, let `prove` test them there, and only then rename them into place.

    `folders` maps a path in the environment to a folder whose files are added there too; none is overwritten.
    `steps` names all of it for the user. The packages in `removed` leave in the same transaction.
    """
    try:
        if wheels:
            os.makedirs(layout.site, exist_ok=True)
        folder = journal.new_folder(layout)
        staged = stage(machine, layout, wheels, folders, folder)
        swap = plan_swap(machine, layout, staged, removed)  # a clash is found before any of the new code runs
        flusher = threading.Thread(target=_flush, args=(staged.trees,), daemon=True)
        flusher.start()
        prove(staged, _departing_modules(layout, swap))
        flusher.join()
        swap = plan_swap(machine, layout, staged, removed)
        try:
            journal.run(layout, _journal(layout, folder, swap, steps, swap.leaving))
        except OSError as exc:
            if exc.errno != errno.EXDEV:
                raise
            # Docker's overlay file system cannot rename a folder that came from an earlier layer, only its files.
            pieces = [piece for path in swap.leaving for piece in _pieces(path)]
            journal.run(layout, _journal(layout, folder, swap, steps, pieces))
    finally:
        journal.tidy(layout)


def _departing_modules(layout: Layout, swap: Swap) -> list[str]:
    def modules(paths: Iterable[str]) -> set[str]:
        names = (os.path.basename(path) for path in paths if os.path.dirname(path) == layout.site)
        return {name.partition(".")[0] for name in names if not name.endswith("-info")}

    return sorted(modules(swap.leaving) - modules(target for _, target in swap.arriving))


def record_download(layout: Layout, builds: Sequence[str]) -> None:
    """An install that only downloaded Hub kernels is still the last one, as far as `undo` is concerned."""
    try:
        journal.run(layout, Journal(os.path.basename(journal.new_folder(layout)), (), downloaded=tuple(builds)))
    finally:
        journal.tidy(layout)


def _flush(folders: Iterable[str]) -> None:
    if sys.platform == "win32":
        return  # there a handle that can flush would stop the test from loading the file
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in (*names, "."):
                storage.sync(os.path.join(parent, name))


def _pieces(path: str) -> Iterator[str]:
    """A folder's files, with __init__.py first, and then the folder itself, marked by a trailing separator."""
    if os.path.islink(path) or not os.path.isdir(path):
        yield path
        return
    for name in sorted(os.listdir(path), key=lambda name: (name != "__init__.py", name)):
        yield from _pieces(os.path.join(path, name))
    yield path + os.sep


def _moves_to_backup(layout: Layout, folder: str, paths: Sequence[str]) -> list[Move]:
    backup = layout.relative(os.path.join(folder, "old"))
    moves = []
    for number, path in enumerate(paths):
        emptied_folder = path.endswith(os.sep)
        target = "" if emptied_folder else os.path.join(backup, str(number))
        moves.append(Move(layout.relative(path), target))
    return moves


def _journal(layout: Layout, folder: str, swap: Swap, steps: Sequence[Step], leaving: Sequence[str]) -> Journal:
    arriving = [
        Move(layout.relative(source), layout.relative(target), journal.fingerprint(source))
        for source, target in swap.arriving
    ]
    moves = (*_moves_to_backup(layout, folder, leaving), *arriving)
    return Journal(os.path.basename(folder), moves, tuple(steps), tuple(swap.replaced))


def undo(layout: Layout, record: str) -> Journal:
    """Take back the install that this record describes, and return it."""
    done = journal.read(layout, record)
    assert done
    arrived = {journal.absolute(layout, move.target): move.fingerprint for move in done.moves if move.fingerprint}
    left = [move for move in reversed(done.moves) if not move.fingerprint]
    _check_unchanged(layout, done, arrived, left)
    back = [Move(move.target, move.source, _fingerprint_of(layout, move.target)) for move in left]
    try:
        folder = journal.new_folder(layout)
        leaving = [*(path for path in reversed(arrived) if os.path.lexists(path)), record]
        try:
            journal.run(layout, Journal(os.path.basename(folder), (*_moves_to_backup(layout, folder, leaving), *back)))
        except OSError as exc:
            if exc.errno != errno.EXDEV:
                raise
            message = "that install lies in an earlier layer of this container's image, whose folders cannot be moved"
            raise KernelDoctorError("undo-refused", message, "Rebuild the image without it.") from exc
    finally:
        journal.tidy(layout)
    return done


def _fingerprint_of(layout: Layout, name: str) -> str:
    return journal.fingerprint(journal.absolute(layout, name)) if name else ""


def _check_unchanged(layout: Layout, done: Journal, arrived: dict[str, str], left: list[Move]) -> None:
    def refuse(why: str) -> KernelDoctorError:
        return KernelDoctorError("undo-refused", f"the last install cannot be undone: {why}", "Use pip to change it.")

    for path, was in arrived.items():
        if "__pycache__" not in path and (not os.path.lexists(path) or journal.fingerprint(path) != was):
            raise refuse(f"{path} has been changed or removed since")
    names = {step.name for step in done.steps}
    added = {step.name for step in done.steps if not step.replaces}
    committed = os.path.getmtime(os.path.join(layout.state, done.folder, journal.RECORD))
    for dist in dists_in(layout.site):
        if dist.name in names and dist.info not in arrived:
            raise refuse(f"{dist.info} has been installed since")
        if dist.name not in names and os.path.getmtime(dist.info) > committed:
            lines = (line for line in dist.metadata().get("requires-dist", ()) if "extra" not in line)
            needed = added & {canonical(re.split(r"[^\w.-]", line)[0]) for line in lines}
            if needed:
                raise refuse(f"{dist.name} was installed since, and needs {min(needed)}")
    for move in left:
        home = journal.absolute(layout, move.source)
        if move.target and not os.path.lexists(journal.absolute(layout, move.target)):
            raise refuse(f"the backup of {home} is gone")
        if journal.is_taken(home, arrived):
            raise refuse(f"something else now lies at {home}")
