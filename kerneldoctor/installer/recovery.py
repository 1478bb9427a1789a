"""Settles whatever an earlier, interrupted run left in an environment."""

from __future__ import annotations

import contextlib
import os

from kerneldoctor.installer.layout import layouts
from kerneldoctor.model.finding import Finding
from kerneldoctor.probe.interpreter import Interpreter


def recover(interpreter: Interpreter) -> list[Finding]:
    """Waits for the lock only where a swap is unfinished: mere litter may be another process's work in progress."""
    found = []
    for layout in layouts(interpreter):
        if not os.access(layout.state, os.W_OK):
            continue
        from kerneldoctor.installer import journal

        with contextlib.suppress(FileNotFoundError):  # another process has just tidied up
            unfinished = os.path.exists(layout.journal)
            if unfinished or journal.litter(layout):
                from kerneldoctor.system.lock import hold

                with hold(layout.lock, wait=unfinished) as held:
                    if held:
                        found += journal.settle(layout)
    return found
