"""Runs a task of this package in the target interpreter and collects what it reports."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any

from kerneldoctor import child
from kerneldoctor.settings import child_timeout
from kerneldoctor.trial import boot

Event = dict[str, Any]
Emit = Callable[[Event], None]


def launch(
    python: str, task: str, payload: dict[str, Any], on_event: Emit | None = None
) -> tuple[list[Event], child.Result]:
    """Call `kerneldoctor.trial.<task>.main(payload, emit)`. Each event renews the deadline and survives a crash."""
    events: list[Event] = []

    def on_line(line: str) -> bool:
        if not (line.startswith(boot.MARK) and line.endswith("}\n")):
            return False
        events.append(json.loads(line[len(boot.MARK) :]))
        if on_event:
            on_event(events[-1])
        return True

    # The child is no rank of the caller's job, fetches nothing, and writes no bytecode into the environment.
    dropped = ("DIFFUSERS_ATTN_BACKEND", "DIFFUSERS_ATTN_CHECKS", "RANK", "LOCAL_RANK", "WORLD_SIZE")
    env = {name: value for name, value in os.environ.items() if name not in dropped}
    env.update(HF_HUB_OFFLINE="1", PYTHONDONTWRITEBYTECODE="1")
    argv = [python, boot.__file__, task, json.dumps(payload)]
    return events, child.run(argv, timeout=child_timeout(), env=env, on_line=on_line)
