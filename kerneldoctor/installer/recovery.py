"""Settles whatever an earlier, interrupted run left in an environment."""

from __future__ import annotations

import os

from kerneldoctor.installer.layout import layouts
from kerneldoctor.model.finding import Finding
from kerneldoctor.probe.interpreter import Interpreter


def recover(interpreter: Interpreter) -> list[Finding]:
    """Takes the lock only if there is something to do, which also waits for an install that is under way."""
    found = []
    for layout in layouts(interpreter):
        if os.access(layout.state, os.W_OK):
            from kerneldoctor.installer import journal

            try:
                unsettled = os.path.exists(layout.journal) or journal.litter(layout)
            except FileNotFoundError:  # another process has just tidied up
                continue
            if unsettled:
                from kerneldoctor.installer.lock import hold

                with hold(layout.lock):
                    found += journal.settle(layout)
    return found
