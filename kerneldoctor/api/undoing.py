"""`undo`: take back the last install."""

from __future__ import annotations

import os

from kerneldoctor.errors import KernelDoctorError, UsageError
from kerneldoctor.installer import journal, transaction
from kerneldoctor.installer.layout import layouts
from kerneldoctor.installer.recovery import recover
from kerneldoctor.model.finding import error, note
from kerneldoctor.model.report import UndoReport
from kerneldoctor.probe import interpreter
from kerneldoctor.system import lock, settings, storage
from kerneldoctor.workflow.attempting import as_findings


def undo(*, python: settings.StrPath | None = None) -> UndoReport:
    """Take back the last install, or one that was interrupted. Needs no network."""
    target = interpreter.find(None if python is None else os.fspath(python))
    try:
        with as_findings():
            settled = recover(target)
            if settled:
                return UndoReport(settled[0].severity == "note", tuple(settled))
            for layout in filter(journal.records, layouts(target)):
                if not storage.writable(layout.state):
                    message = f"the last install cannot be undone: {layout.state} is read-only"
                    raise KernelDoctorError("undo-refused", message, "Run it as the user who installed.")
                with lock.hold(layout.lock):
                    journal.settle(layout)
                    for record in journal.records(layout)[-1:]:
                        return _undone(transaction.undo(layout, record))
    except UsageError:
        raise
    except KernelDoctorError as exc:
        return UndoReport(False, exc.findings)
    return UndoReport(False, (error("undo-refused", "kerneldoctor has no install to undo in this environment"),))


def _undone(done: journal.Journal) -> UndoReport:
    kept = (
        note("advice", f"the last install only downloaded {build}, which stays cached") for build in done.downloaded
    )
    return UndoReport(True, tuple(kept), tuple(f"{step.name} {step.version}" for step in done.steps), done.replaced)
