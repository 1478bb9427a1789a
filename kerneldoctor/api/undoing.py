"""`undo`: take back the last install."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from kerneldoctor.core import settings, storage
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import KernelDoctorError, UsageError
from kerneldoctor.core.finding import Finding, error, note, warning
from kerneldoctor.core.report import UndoReport
from kerneldoctor.installer import journal, transaction
from kerneldoctor.installer.journal import recover
from kerneldoctor.probe import interpreter
from kerneldoctor.probe.interpreter import layouts
from kerneldoctor.rules import fixes, steps
from kerneldoctor.scan import scan


def undo(*, python: settings.StrPath | None = None) -> UndoReport:
    """Take back the last install, fix or uninstall, or one that was interrupted. Needs no network."""
    target = interpreter.find(python)
    try:
        with transaction.as_findings():
            recovered = recover(target)
            if recovered:
                return UndoReport(recovered[0].severity == "note", tuple(recovered))
            for layout in filter(journal.records, layouts(target)):
                if not storage.writable(layout.state):
                    message = f"the last install cannot be undone: {layout.state} is read-only"
                    raise KernelDoctorError("undo-refused", message, "Run it as the user who installed.")
                with storage.lock(layout.lock):
                    journal.recover_locked(layout)
                    for record in journal.records(layout)[-1:]:
                        done = transaction.undo(layout, record, interpreter.describe(target, has_pip=False))
                        return _undone(done, python)
    except UsageError:
        raise
    except KernelDoctorError as exc:
        return UndoReport(False, exc.findings)
    return UndoReport(False, (error("undo-refused", "kerneldoctor has no install to undo in this environment"),))


def _undone(done: journal.Journal, python: settings.StrPath | None) -> UndoReport:
    found = [
        note("advice", f"the last install only downloaded {build}, which stays cached") for build in done.downloaded
    ]
    if done.replaced:
        with contextlib.suppress(UsageError):  # the undo is done, whatever a variable for other commands holds
            found += _broken_again(scan(settings.load(python)).env, done.replaced)
    return UndoReport(True, tuple(found), tuple(f"{step.name} {step.version}" for step in done.steps), done.replaced)


def _broken_again(env: Environment, restored: Sequence[str]) -> list[Finding]:
    names = [label.partition(" ")[0] for label in restored]
    return [
        warning(repair.cause.code, f"what was restored is broken: {repair.cause.message}", fixes.own(env, "fix"))
        for repair in steps.repairs(env)
        if repair.package in names
    ]
