"""`check --cluster`: this rank checks itself in a child, while it meets the other ranks."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kerneldoctor.cluster import job as jobs
from kerneldoctor.cluster import wire
from kerneldoctor.cluster.meeting import Meeting, Show
from kerneldoctor.core import settings
from kerneldoctor.core.child import Child, Result, check_can_spawn
from kerneldoctor.core.finding import error
from kerneldoctor.core.report import GroupedReport
from kerneldoctor.rules import groups
from kerneldoctor.rules.groups import Summary
from kerneldoctor.selftest import boot

_TASK = "workflow.rank_check:main"
_STEPS = 10  # one backend's trial has fewer, each with a deadline of its own, which must come first


def check_job(
    backends: Sequence[str], show: Show, *, run: bool, python: str | None, gpu: str | None, app: str | None
) -> GroupedReport:
    """Every rank calls this, and gets the same report. One calls `show` first."""
    job = jobs.find(os.environ)
    deadline = settings.seconds("KERNELDOCTOR_CLUSTER_TIMEOUT", 60)
    step = settings.child_timeout()
    check_can_spawn()
    payload = {
        "backends": list(backends),
        "run": run,
        "python": python,
        "gpu": gpu,
        "app": app,
        "local_rank": 0 if job.own_gpus else job.local_rank,
        "neighbours": 1 if job.own_gpus else len(job.neighbours),
    }
    meeting = Meeting(job, deadline)
    flags = ["-s"] if sys.flags.no_user_site else []
    with _on_signals(meeting.stop), Child([sys.executable, *flags, boot.__file__, _TASK]) as child:
        return meeting.attend(_OwnCheck(child, payload, step), show, patience=deadline + step)


class _OwnCheck:
    """Follows the child from a thread, so that a crash or a hang there is this rank's finding."""

    def __init__(self, child: Child, payload: dict[str, Any], step: float) -> None:
        self._state: tuple[Summary | None, bool] = (None, False)
        self._doing = "looking at the GPU and the files"
        self._child = child
        self._step = step
        self._began = time.monotonic()
        threading.Thread(target=self._follow, args=(payload,), daemon=True).start()

    def so_far(self) -> tuple[Summary | None, bool]:
        """What it has found, and whether that is all."""
        return self._state

    def _follow(self, payload: dict[str, Any]) -> None:
        try:
            result = self._child.finish(
                json.dumps(payload), timeout=self._step * _STEPS, on_line=self._hear, on_tick=self._limit_reading
            )
        except TimeoutError:
            result = Result(0, "", "", timed_out_after=self._step)
        known, final = self._state
        if not final:
            message = f"{self._doing}: the process {result.failure}"
            why = error("rank-failed", message, "Run `kerneldoctor check` on that host, and see that nvidia-smi works.")
            self._state = groups.without_verdict(why, known), True

    def _hear(self, line: str) -> bool:
        if not (line.startswith(boot.MARK) and line.endswith("}\n")):
            return False
        event = json.loads(line[len(boot.MARK) :])
        if "summary" in event:
            self._state = wire.summary_of(event["summary"]), event["final"]
            self._doing = "trying the kernels"
        return True

    def _limit_reading(self) -> None:
        """To read the files is one step."""
        if self._state[0] is None and time.monotonic() > self._began + self._step:
            raise TimeoutError


@contextlib.contextmanager
def _on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Put off SIGTERM and SIGINT until the report is out. The program's own handler then gets them."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []

    def handle(number: int, _frame: object) -> None:
        received.append(number)
        stop()

    before = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if received:
        signal.raise_signal(received[0])
