"""The roll call: what each rank has said, which have gone silent, and the report that this adds up to."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from kerneldoctor.cluster import wire
from kerneldoctor.cluster.board import Board, Pulse
from kerneldoctor.cluster.job import Job
from kerneldoctor.cluster.wire import Record
from kerneldoctor.core.finding import Finding, error
from kerneldoctor.core.report import GroupedReport
from kerneldoctor.core.text import shorten
from kerneldoctor.rules import groups

_UNSEEN = Pulse(0, 0)


class Roll:
    """What one rank knows of the others. Times are by its own clock, so those of the hosts need not agree."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._began = time.monotonic()
        self._pulses: dict[int, Pulse] = {}
        self._heard: dict[int, float] = {}
        self.records: dict[int, Record] = {}

    def listen(self, board: Board, ranks: Iterable[int]) -> None:
        """One call to the store for each of these, and another where it has something new to say."""
        for rank in ranks:
            pulse, before = board.pulse(rank), self._pulses.get(rank, _UNSEEN)
            if pulse.edition and pulse.edition != before.edition:
                self.records[rank] = _read(board.record(rank))
            if pulse != before:
                self._pulses[rank] = pulse
                self._heard[rank] = time.monotonic()

    def forget_pulses(self) -> None:
        """For a new store, in which they start from nothing."""
        self._pulses.clear()

    def last_heard(self, rank: int) -> float:
        """The start of the roll call, for one that has not joined."""
        return self._heard.get(rank, self._began)

    def unfinished(self) -> list[int]:
        """The ranks that have given no verdict."""
        return [rank for rank in range(self._job.size) if rank not in self.records or not self.records[rank].final]

    def report(self, why_silent: Callable[[bool], Finding]) -> GroupedReport:
        """`why_silent` gives the finding for a rank with no verdict, by whether it had joined."""
        records = dict(self.records)
        known = {rank: record.host for record in records.values() for rank in record.neighbours}
        heard = {record.node for record in records.values()}
        unheard = tuple(host for node, host in enumerate(self._job.nodes) if node not in heard and None not in heard)
        members = []
        for rank in range(self._job.size):
            record = records.get(rank)
            if record is None:
                hosts = (known[rank],) if rank in known else unheard
                summary = groups.without_verdict(why_silent(False))
            else:
                hosts = (record.host,) if record.host else ()
                summary = record.summary or groups.Summary(False)
                if not record.final:
                    summary = groups.without_verdict(why_silent(True), record.summary)
            members.append(groups.Member(rank, hosts, summary))
        return groups.grouped(groups.as_job(members))


def _read(data: bytes) -> Record:
    try:
        return wire.unpack_record(data)
    except ValueError as exc:
        message = f"its answer cannot be read: {shorten(str(exc), 100)}"
        why = error("rank-failed", message, "Install the same kerneldoctor on every node.")
        return Record("", summary=groups.without_verdict(why), final=True)
