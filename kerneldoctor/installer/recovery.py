"""Settles whatever an earlier, interrupted run left in an environment."""

from __future__ import annotations

import contextlib
import os

from kerneldoctor.installer.layout import Layout, layouts
from kerneldoctor.model.finding import Finding
from kerneldoctor.probe.interpreter import Interpreter
from kerneldoctor.system import storage


def recover(interpreter: Interpreter) -> list[Finding]:
    """Waits for the lock only where a swap is unfinished: mere litter may be another process's work in progress."""
    found = []
    for layout in layouts(interpreter):
        if not os.path.isdir(layout.state):
            continue
        with contextlib.suppress(FileNotFoundError):  # another process has just tidied up
            unfinished = os.path.exists(layout.journal)
            if (unfinished or _has_litter(layout)) and storage.writable(layout.state):
                from kerneldoctor.installer import journal
                from kerneldoctor.system.lock import hold

                with hold(layout.lock, wait=unfinished) as held:
                    if held:
                        found += journal.settle(layout)
    return found


def _has_litter(layout: Layout) -> bool:
    from kerneldoctor.installer import journal

    try:
        return journal.has_litter(layout) or not os.listdir(layout.state)
    except PermissionError:
        return False  # another user's
