"""One rank's part in a check of the whole job: post its verdict, wait for the one report, and leave with the rest."""

from __future__ import annotations

import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from kerneldoctor.cluster import store, wire
from kerneldoctor.cluster.board import Board
from kerneldoctor.cluster.job import Job
from kerneldoctor.cluster.roll import Roll
from kerneldoctor.cluster.wire import Record
from kerneldoctor.core.finding import Finding, error
from kerneldoctor.core.report import GroupedReport
from kerneldoctor.core.text import shorten
from kerneldoctor.rules import groups
from kerneldoctor.rules.groups import Summary

log = logging.getLogger("kerneldoctor")
T = TypeVar("T")
Show = Callable[[GroupedReport], None]

_TICK = 0.2
_PAUSE = 4  # seconds that a live rank may miss its beats, or need to find a new store
# Seconds from SIGTERM. torchrun and Slurm send SIGKILL after 30.
_STOP_LOOKING = 8
_STOP_WAITING = 12
_STOP_TALKING = 22
_LEAVING = 10
_RECONNECTS = 3
# Seconds for each try to connect. torch retries ever more slowly within one, but it also asks DNS for the name of the
# address, and a name server that does not answer outlasts a short one.
_TRIES = (3, 15)
_STORE_FAULTS = (RuntimeError, OSError, ValueError)
_READ_ITS_LOG = "Read that rank's log. If it is only slow, raise KERNELDOCTOR_CLUSTER_TIMEOUT."


class Look(Protocol):
    """This rank's own check, which goes on meanwhile."""

    def so_far(self) -> tuple[Summary | None, bool]:
        """What it has found, and whether that is all."""


class Meeting:
    """`deadline` is the seconds that a rank may take to join, or stay silent afterwards."""

    def __init__(self, job: Job, deadline: float) -> None:
        self._job = job
        self._deadline = deadline
        self._tick = min(max(_TICK, job.size / 1000), _PAUSE / 2)  # one store answers them all
        self._stopped_at: float | None = None
        self._connected_at = time.monotonic()
        self._round: int | None = None
        self._roll = Roll(job)
        self._posted: Record | None = None
        self._has_shown = False

    def stop(self) -> None:
        """Have all ranks finish with what is known. A signal's handler may call this."""
        if self._stopped_at is None:
            self._stopped_at = time.monotonic()

    def attend(self, look: Look, show: Show, patience: float) -> GroupedReport:
        """The same report on every rank. One of them has called `show` before any returns.

        `patience` is the seconds that importing torch may take.
        """
        try:
            self._within(patience, store.load)
        except Exception as exc:  # a broken torch raises anything
            message = f"torch.distributed does not import, so this rank cannot reach the others: {_said(exc)}"
            why = error("import-failed", message, "Run `kerneldoctor check` on that host.")
            return self._alone(look, show if self._job.rank == 0 else None, why)
        self._roll = Roll(self._job)
        try:
            return self._meet(look, show)
        except _STORE_FAULTS as exc:
            if self._has_shown:  # the fault was in printing
                raise
            return self._alone(look, show if self._speaks_alone() else None, self._no_store(exc))

    def _meet(self, look: Look, show: Show) -> GroupedReport:
        board = self._connect(time.monotonic() + self._deadline)
        for _ in range(_RECONNECTS):
            try:
                return self._sit(board, look, show)
            except RuntimeError:  # as torch reports a lost connection
                if self._has_shown:
                    raise
            board = self._connect(time.monotonic() + 3 * _PAUSE)
        return self._sit(board, look, show)

    def _connect(self, until: float) -> Board:
        """The store dies with the rank that serves it, so any other on that host may open it again."""
        job = self._job
        is_first_try = self._round is None
        serves_from = until - self._deadline / 2 if is_first_try else 0

        tries = itertools.cycle(_TRIES)

        def attempt() -> Board:
            serve = job.rank == 0 or (time.monotonic() > serves_from and store.is_here(job.address))
            opened = store.connect(job, serve=serve and not job.agent_store, seconds=next(tries))
            if self._round is None:
                return Board.join(opened, job.rank, job.attempt)
            return Board(opened, job.rank, self._round)

        while True:
            try:
                board = self._within(until + _PAUSE - time.monotonic(), attempt)
                break
            except _STORE_FAULTS:
                if self._is_past(until):
                    raise
            if self._stopped_at is not None:
                serves_from = 0
            time.sleep(_TICK)
        self._round, self._connected_at, self._posted = board.number, time.monotonic(), None
        self._roll.forget_pulses()
        return board

    def _sit(self, board: Board, look: Look, show: Show) -> GroupedReport:
        while True:
            answer = self._within(max(self._deadline, _PAUSE), lambda: self._turn(board, look))
            if answer:
                break
            time.sleep(self._tick)
        report, is_ours = answer
        if is_ours:
            self._has_shown = True
            show(report)
        # torchrun ends the store as soon as one of its ranks exits with a failure, so all wait for the last reader.
        with contextlib.suppress(*_STORE_FAULTS):
            self._within(_LEAVING, lambda: self._leave(board, report if is_ours else None))
        return report

    def _turn(self, board: Board, look: Look) -> tuple[GroupedReport, bool] | None:
        """The report once there is one, and whether this rank is to print it."""
        job, roll = self._job, self._roll
        record = self._record(look)
        if record != self._posted:
            board.post(wire.pack(record))
            self._posted = record
        board.beat()
        if board.is_stopping(told=self._stopped_at is not None):
            self.stop()
        printed = board.report()
        if printed is not None:
            return wire.unpack_report(printed), False
        chair = board.chair()
        if chair != job.rank:
            # One that may have to speak without the store follows the others too.
            roll.listen(board, {chair, *roll.unfinished()} if self._speaks_alone() else [chair])
            if self._is_silent(chair):
                board.take_chair(chair)
            return None
        roll.listen(board, roll.unfinished())
        if not all(rank != job.rank and self._is_silent(rank) for rank in roll.unfinished()):
            return None
        report = roll.report(self._why_silent)
        board.beat()
        return (report, True) if board.chair() == job.rank else None

    def _leave(self, board: Board, report: GroupedReport | None) -> None:
        until = time.monotonic() + _LEAVING
        if report:
            board.publish(wire.pack(report), self._job.size, self._roll.unfinished())
        board.leave()
        while not board.have_all_left() and time.monotonic() < until:
            time.sleep(self._tick / 2)

    def _record(self, look: Look) -> Record:
        if self._posted and self._posted.final:
            return self._posted
        summary, final = look.so_far()
        if not final and self._has_stopped_for(_STOP_LOOKING):
            why = error("rank-missing", "the job was stopped before this rank had finished its check")
            summary, final = groups.without_verdict(why, summary), True
        return Record(self._job.host, self._job.node, self._job.neighbours, summary, final)

    def _is_silent(self, rank: int) -> bool:
        now = time.monotonic()
        silence = now - self._roll.last_heard(rank)
        if min(silence, now - self._connected_at) < _PAUSE:
            return False
        return silence > self._deadline or self._has_stopped_for(_STOP_WAITING)

    def _has_stopped_for(self, seconds: float) -> bool:
        return self._stopped_at is not None and time.monotonic() > self._stopped_at + seconds

    def _within(self, seconds: float, work: Callable[[], T]) -> T:
        until = time.monotonic() + seconds
        return store.bounded(work, lambda: self._is_past(until))

    def _is_past(self, until: float) -> bool:
        return time.monotonic() > until or self._has_stopped_for(_STOP_TALKING)

    def _why_silent(self, has_joined: bool) -> Finding:
        if has_joined:
            return error("rank-missing", "it joined, and then died or stopped answering", _READ_ITS_LOG)
        if self._stopped_at is not None:
            return error("rank-missing", "it had not joined, or had died, when the job was stopped", _READ_ITS_LOG)
        return error("rank-missing", f"it did not join within {self._deadline:g} s, or has died", _READ_ITS_LOG)

    def _speaks_alone(self) -> bool:
        """With no store nobody can be elected. Rank 0 speaks, and so does one that outlives its host."""
        job = self._job
        if job.rank == 0:
            return True
        if job.node is None:
            return job.rank == 1
        return job.node == 1 and job.local_rank == 0

    def _no_store(self, exc: Exception) -> Finding:
        place = f"{self._job.address}:{self._job.port}"
        message = f"rank {self._job.rank} cannot reach the store on rank 0's host, {place}: {_said(exc)}"
        fix = "See that this host is up and that every node can reach the port; MASTER_ADDR and MASTER_PORT name them."
        return error("rank-missing", message, fix)

    def _alone(self, look: Look, show: Show | None, why: Finding) -> GroupedReport:
        """What this rank knows without the others. Unless it is to `show` that, it logs one line."""
        while show and not self._record(look).final:
            time.sleep(_TICK)
        record = self._record(look)
        unknown = set(self._roll.unfinished()) - {self._job.rank}
        if self._job.rank == 0 or not unknown:  # else those carry the finding
            record = record._replace(summary=groups.without_verdict(why, record.summary), final=True)
        self._roll.records[self._job.rank] = record
        report = self._roll.report(lambda _: why._replace(code="rank-missing", message=f"unknown, as {why.message}"))
        if show:
            show(report)
        else:
            log.warning("kerneldoctor, rank %d on %s: %s", self._job.rank, self._job.host, why.message)
        return report


def _said(exc: Exception) -> str:
    """torch follows its first line with a C++ stack."""
    return shorten(str(exc).strip().partition("\n")[0], 200) or type(exc).__name__
