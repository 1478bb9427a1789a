"""Installing, undoing and recovering, each all or nothing. The caller holds the lock."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kerneldoctor import catalogue
from kerneldoctor.core import storage
from kerneldoctor.core.environment import Python
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import Finding, error, note, warning
from kerneldoctor.core.plan import Step, Wheel
from kerneldoctor.core.text import listing
from kerneldoctor.installer import journal
from kerneldoctor.installer.journal import Journal, Move, writable_layout
from kerneldoctor.installer.ownership import Listed, inside, is_folder, origin, sort_out, top_names
from kerneldoctor.installer.stage import Staged, stage
from kerneldoctor.installer.swap import Swap, plan_swap
from kerneldoctor.probe import packages
from kerneldoctor.probe.interpreter import STATE, Interpreter, Layout
from kerneldoctor.probe.machine import Machine, declarations
from kerneldoctor.probe.site import dists_in
from kerneldoctor.rules import diagnosis, fixes
from kerneldoctor.rules.requirements import needed_among


def _explained(exc: OSError) -> KernelDoctorError:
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


@contextlib.contextmanager
def as_findings() -> Iterator[None]:
    """Turn the file system's errors into KernelDoctorError."""
    try:
        yield
    except OSError as exc:
        raise _explained(exc) from exc


@contextlib.contextmanager
def begin(
    machine: Machine, wheels: Sequence[Wheel] = (), folders: Mapping[str, str] = {}, removed: Sequence[str] = ()
) -> Iterator[Transaction]:
    """Stage the wheels, so that they can be tested. Unless the block commits, the environment stays as it is.

    `folders` maps a path in the environment to a folder whose files are added there too; none is overwritten.
    The packages in `removed` leave in the same transaction.
    """
    layout = writable_layout(machine.interpreter)
    try:
        if wheels:
            os.makedirs(layout.site, exist_ok=True)
        folder = journal.new_folder(layout)
        yield Transaction(machine, layout, folder, stage(machine, layout, wheels, folders, folder), removed)
    finally:
        journal.tidy(layout)


class Transaction:
    """Staged files, and the packages that are to leave."""

    def __init__(self, machine: Machine, layout: Layout, folder: str, staged: Staged, removed: Sequence[str]) -> None:
        self.staged = staged
        self._machine, self._layout, self._folder, self._removed = machine, layout, folder, removed
        swap = plan_swap(machine, layout, staged, removed)  # a clash is found before any of the new code runs
        self.departing = _departing_modules(layout, swap)  # the old version's, which the new one must do without
        self._flusher = threading.Thread(target=_flush, args=(staged.trees,), daemon=True)
        self._flusher.start()

    def commit(self, steps: Sequence[Step] = (), files: Mapping[str, str] = {}) -> list[Finding]:
        """Rename it all into place, through the journal, and say where a user's files went. `steps` is what arrives.

        `files` maps a path outside the environment to the text that is written there; none is overwritten.
        """
        layout, folder = self._layout, self._folder
        self._flusher.join()
        swap = plan_swap(self._machine, layout, self.staged, self._removed)
        created = tuple(journal.File(layout.relative(path), text) for path, text in files.items())
        record = Journal(os.path.basename(folder), (), tuple(steps), tuple(swap.replaced), created=created)
        arriving = {live: source for source, live in swap.arriving}
        leaving = swap.leaving
        try:
            journal.run(layout, record._replace(moves=_moves(layout, folder, leaving, arriving, swap.kept)))
        except OSError as exc:
            if exc.errno != errno.EXDEV:
                raise
            # Docker's overlay file system cannot rename a folder that came from an earlier layer, only its files.
            leaving, kept = (
                [piece for path in paths for piece in _pieces(path)] for paths in (swap.leaving, swap.kept)
            )
            journal.run(layout, record._replace(moves=_moves(layout, folder, leaving, arriving, kept)))
        backups = _backups(folder, leaving)
        moved = [
            f"{os.path.relpath(path, layout.site)} to {origin(path, backups) or folder}" for path in swap.displaced
        ]
        return [note("advice", f"moved {listing(moved, 20)}")] if moved else []


def _backups(folder: str, leaving: Sequence[str]) -> dict[str, str]:
    return {path: os.path.join(folder, "old", str(number)) for number, path in enumerate(leaving)}


def _departing_modules(layout: Layout, swap: Swap) -> list[str]:
    def modules(paths: Iterable[str]) -> set[str]:
        names = (os.path.basename(path) for path in paths if os.path.dirname(path) == layout.site)
        return {name.partition(".")[0] for name in names if not name.endswith("-info")}

    return sorted(modules(swap.leaving) - modules(target for _, target in swap.arriving))


def record_download(interpreter: Interpreter, builds: Sequence[str]) -> None:
    """An install that only downloaded Hub kernels is still the last one, as far as `undo` is concerned."""
    with contextlib.suppress(KernelDoctorError, OSError):  # a read-only environment has nothing to undo
        layout = writable_layout(interpreter)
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


def _moves(
    layout: Layout, folder: str, leaving: Sequence[str], arriving: Mapping[str, str], kept: Sequence[str]
) -> tuple[Move, ...]:
    """Folders leave and arrive whole, so that no package is ever partial. Then the user's files return to them."""

    def move(source: str, target: str, fingerprint: str = "", *, kept: bool = False) -> Move:
        return Move(layout.relative(source), target and layout.relative(target), fingerprint, kept)

    backups = _backups(folder, leaving)
    moves = [move(path, "" if path.endswith(os.sep) else backup) for path, backup in backups.items()]
    moves += [move(source, live, journal.fingerprint(source)) for live, source in arriving.items()]
    gone, coming = {os.path.normpath(path): "" for path in leaving}, dict(arriving)

    def make(live: str) -> None:
        if origin(live, gone) is not None and not os.path.isdir(origin(live, coming) or ""):
            make(os.path.dirname(live))
            coming[live] = _empty_folder(folder)
            moves.append(move(coming[live], live, journal.fingerprint(coming[live]), kept=True))

    for path in kept:
        make(os.path.dirname(path))
        if not path.endswith(os.sep):
            moves.append(move(origin(path, backups) or path, path, kept=True))
    return tuple(moves)


def _empty_folder(folder: str) -> str:
    """One that is renamed into place, and not made there, shows a recovery whether that has happened."""
    path = os.path.join(journal.new_stage(folder), "empty")
    os.mkdir(path)
    return path


def undo(layout: Layout, record: str, python: Python) -> Journal:
    """Take back the install that this record describes, and return it."""
    done = journal.read(layout, record)
    assert done
    returned = {move.source for move in done.moves if move.kept}
    moves = [move for move in done.moves if not move.kept and move.target not in returned]
    arrived = {journal.absolute(layout, move.target): move.fingerprint for move in moves if move.fingerprint}
    backups = {
        journal.absolute(layout, move.source): move.target and journal.absolute(layout, move.target)
        for move in reversed(moves)
        if not move.fingerprint
    }
    packages = [path for path in (*arrived, *backups) if inside(path, layout.site) and not path.endswith("-info")]
    listed = Listed.under(layout.site, (path[len(layout.site) + 1 :].split(os.sep)[0] for path in packages))
    # Where a folder is to come back, there may be one with only the user's files.
    remains: list[str] = []
    for home in backups:
        if home in packages and home not in listed and is_folder(home) and journal.is_taken(home, [*arrived, *remains]):
            remains.append(home)
    leaving = [*(path for path in reversed(arrived) if os.path.lexists(path)), *remains]
    strays = [stray for path in leaving if path in packages and is_folder(path) for stray in listed.strays(path)]
    _check_unchanged(layout, done, arrived, set(strays), python)
    for home, backup in backups.items():
        if backup and not os.path.lexists(backup):
            raise _refusal(f"the backup of {home} is gone")
        if journal.is_taken(home, leaving):
            raise _refusal(f"something else now lies at {home}")
    try:
        folder = journal.new_folder(layout)
        arriving = {home: backup or _empty_folder(folder) for home, backup in backups.items()}
        kept, clashing = sort_out(strays, arriving)
        if clashing:
            raise _refusal(f"something else now lies at {clashing[0]}", "Move or rename that, then try again.")
        back = _moves(layout, folder, [*leaving, record], arriving, kept)
        deleted = tuple(file for file in done.created if journal.is_intact(layout, file))
        try:
            journal.run(layout, Journal(os.path.basename(folder), back, deleted=deleted))
        except OSError as exc:
            if exc.errno != errno.EXDEV:
                raise
            message = "that install lies in an earlier layer of this container's image, whose folders cannot be moved"
            raise KernelDoctorError("undo-refused", message, "Rebuild the image without it.") from exc
    finally:
        journal.tidy(layout)
    return done


def _refusal(why: str, fix: str = "Use pip to change it.") -> KernelDoctorError:
    return KernelDoctorError("undo-refused", f"the last install cannot be undone: {why}", fix)


def _check_unchanged(layout: Layout, done: Journal, arrived: dict[str, str], strays: set[str], python: Python) -> None:
    for path, was in arrived.items():
        if "__pycache__" not in path and (not os.path.lexists(path) or journal.fingerprint(path, strays) != was):
            raise _refusal(f"{path} has been changed or removed since")
    names = {step.name for step in done.steps}
    added = {step.name for step in done.steps if not step.replaces}
    committed = os.path.getmtime(os.path.join(layout.state, done.folder, journal.RECORD))
    for dist in dists_in(layout.site):
        if dist.name in names and dist.info not in arrived:
            raise _refusal(f"{dist.info} has been installed since")
        if dist.name not in names and os.path.getmtime(dist.info) > committed:
            needed = needed_among(added, dist.metadata().get("requires-dist", ()), python)
            if needed:
                raise _refusal(f"{dist.name} was installed since, and needs {min(needed)}")


# Which installed packages kerneldoctor may take out, and what depends on them.


def labels(machine: Machine, names: Sequence[str]) -> tuple[str, ...]:
    """Each with its installed version."""
    return tuple(f"{name} {machine.installed_version(name)}" for name in names)


def remarks(machine: Machine, names: Sequence[str]) -> tuple[Finding, ...]:
    """What a plan says of the user's own work in the packages that it replaces or removes."""
    found = []
    for name in names:
        dist, spec = machine.site.dist(name), catalogue.packages().get(name)
        checkout = dist and dist.editable_folder()
        if checkout:
            found.append(
                note("advice", f"{name} is an editable install; its checkout {checkout} is kept, but not used")
            )
        root = dist.root if dist else os.path.realpath(machine.interpreter.site)
        tops = {
            *top_names([dist] if dist else []),
            *(module.partition(".")[0] for module in (spec.modules if spec else ())),
        }
        listed = Listed.under(root, tops)
        paths = (os.path.join(root, top) for top in sorted(tops - {"__pycache__"}))
        strays = [os.path.relpath(stray, root) for path in paths for stray in listed.strays(path)]
        moving = [stray for stray in strays if ".dist-info" in stray]
        staying = "in place" if dist and dist.record() else f"in place, or in {STATE} if a wheel needs the path"
        for where, files in ((staying, [stray for stray in strays if stray not in moving]), (f"in {STATE}", moving)):
            if files:
                found.append(note("advice", f"no package lists these, so they are kept {where}: {listing(files, 20)}"))
    return tuple(found)


def by_conda(machine: Machine, name: str) -> Finding | None:
    """The refusal for a package that conda installed."""
    dist = machine.site.dist(name)
    package = packages.package_of(dist) if dist else None
    if package is None:
        return None
    fix = fixes.conda_remove(machine.env, package)
    return error("install-refused", f"conda installed {name}, and would not know that it was gone", fix)


def refusal(machine: Machine, name: str) -> Finding | None:
    """Why this installed package cannot be taken out through the journal. Raises for a read-only environment."""
    dist, refused = machine.site.dist(name), by_conda(machine, name)
    if refused:
        return refused
    if dist is None or not dist.record():
        message = f"{name} lists none of its files, so which are its own is unknown"
        return error("install-refused", message, fixes.pip(machine.env, "uninstall", name))
    if dist.root != writable_layout(machine.interpreter).site:
        message = f"{name} lies in {dist.root}, outside this environment's own packages"
        return error("install-refused", message, f"Uninstall {name} with the Python that {dist.root} belongs to.")
    return None


def dependants(machine: Machine, names: Sequence[str]) -> list[Finding]:
    """A warning for each of these that a lock, or something which stays, requires."""
    needed_by: dict[str, list[str]] = {}
    for other in machine.site.names():
        dist = machine.site.dist(other)
        lines = dist.metadata().get("requires-dist", ()) if dist and other not in names else ()
        for required in needed_among(names, lines, machine.env.python):
            needed_by.setdefault(required, []).append(other)
    for name in machine.env.app.pins:
        needed_by.setdefault(name, []).append("ComfyUI")
    project = machine.env.uv_project
    declared = declarations(project.folder) if project else {}
    return diagnosis.uv_coming_back(machine.env, names, declared) + [
        warning("dependency-missing", f"{name} is required by {listing(sorted(needed_by[name]))}")
        for name in names
        if name in needed_by
    ]
