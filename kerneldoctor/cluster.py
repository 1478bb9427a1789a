"""`check --cluster`: each rank checks its own GPU in a child process, and one of them reports on all.

The ranks meet in torch.distributed's store. Each writes its record there. When all have finished, or none has been at
work for the deadline, rank 0 reads the records and stores the report, in which a rank with no verdict is missing.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import math
import os
import re
import signal
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from kerneldoctor.core import settings
from kerneldoctor.core.child import Child, Result, check_can_spawn
from kerneldoctor.core.deadline import in_background
from kerneldoctor.core.environment import Python
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import CODES, Finding, error
from kerneldoctor.core.report import CheckReport, GroupedReport
from kerneldoctor.core.serial import from_json, to_json
from kerneldoctor.core.text import printable, redact, shorten
from kerneldoctor.probe.gpus import probe_gpus
from kerneldoctor.probe.job import Job, find_job, listen, take_gpu
from kerneldoctor.rules import fixes, groups
from kerneldoctor.rules.diagnosis import diagnose
from kerneldoctor.rules.groups import Summary
from kerneldoctor.scan import backend_names, scan
from kerneldoctor.selftest import boot
from kerneldoctor.selftest.runner import Emit

log = logging.getLogger("kerneldoctor")
T = TypeVar("T")
Show = Callable[[GroupedReport], None]

# In seconds. torchrun and Slurm send SIGKILL 30 after SIGTERM.
_GRACE = 4  # what a live rank may lag behind the others
_STOP_CHECKING = 8  # from SIGTERM
_STOP_WAITING = 22  # from SIGTERM
_LEAVING = 10
# For each try to connect. torch retries ever more slowly within one, but it also asks DNS for the name of the address,
# and a name server that does not answer outlasts a short one.
_TRIES = (3, 15)

_STEPS = 10  # one backend's self-test has fewer, each with a deadline of its own, which must come first
_STORE_ERRORS = (RuntimeError, OSError, ValueError)
_LOG_LEVEL = "TORCH_CPP_LOG_LEVEL"
_SHELL = Python(shell="cmd" if os.name == "nt" else "posix")
_LARGEST = 32 << 20
_KNOWN_CODES = frozenset(" ".join(CODES.values()).split())
# init_process_group() shares a store that rank 0 already serves. Closed, it would drop the ranks that got there first.
_served: list[Any] = []


class RankRecord(NamedTuple):
    """What one rank has to say so far."""

    host: str
    node: int | None = None
    node_ranks: tuple[int, ...] = ()
    summary: Summary | None = None
    final: bool = False


def check_job(
    backends: Sequence[str], show: Show, *, run: bool, python: str | None, gpu: str | None, app: str | None
) -> GroupedReport:
    """Every rank calls this, and gets the same report. One calls `show` before any returns."""
    job = find_job(os.environ)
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
        "local_size": 1 if job.own_gpus else job.local_size,
    }
    rank = _Rank(job, deadline, step)
    flags = ["-s"] if sys.flags.no_user_site else []
    with _on_signals(rank.stop), Child([sys.executable, *flags, boot.__file__, "cluster:check_rank"]) as child:
        return rank.take_part(_OwnCheck(child, payload, step), show)


class _Rank:
    """This process's part in the check. No call to the store is waited for without a limit."""

    def __init__(self, job: Job, deadline: float, step: float) -> None:
        self._job, self._deadline, self._step = job, deadline, step
        self._record = RankRecord(job.host, job.node, job.node_ranks)
        self._stopped_at = math.inf

    def stop(self) -> None:
        """Have all ranks finish with what is known. A signal's handler may call this."""
        self._stopped_at = min(self._stopped_at, time.monotonic())

    def take_part(self, check: _OwnCheck, show: Show) -> GroupedReport:
        """Join, wait for the report, show it if it is this rank's, and leave with the others."""
        try:
            self._within(self._deadline + self._step, import_torch)
        except (Exception, SystemExit) as exc:  # a broken torch raises anything
            message = f"torch.distributed does not import, so this rank cannot reach the others: {_first_line(exc)}"
            return self._alone(error("import-failed", message, "Run `kerneldoctor check` on that host."), check, show)
        try:
            store = self._join()
            report, is_ours = self._await_report(store, check)
        except _STORE_ERRORS as exc:
            message = f"cannot reach the store on rank 0's host, {self._job.address}:{self._job.port}"
            fix = "Check that this host is up, and that every node can reach MASTER_ADDR and MASTER_PORT."
            return self._alone(error("rank-missing", f"{message}: {_first_line(exc)}", fix), check, show)
        try:
            if is_ours:
                show(report)
        finally:
            with contextlib.suppress(*_STORE_ERRORS):
                self._within(self._deadline + _LEAVING, lambda: self._leave(store, has_shown=is_ours))
        return report

    def _join(self) -> Any:
        until, tries = time.monotonic() + self._deadline, itertools.cycle(_TRIES)
        while True:
            try:
                left = until + _GRACE - time.monotonic()
                return self._within(left, lambda: join(connect(self._job, next(tries)), self._job, self._record))
            except _STORE_ERRORS:
                if time.monotonic() > min(until, self._stopped_at + _STOP_WAITING):
                    raise
            time.sleep(0.2)

    def _await_report(self, store: Any, check: _OwnCheck) -> tuple[GroupedReport, bool]:
        """The report, and whether this rank made it. That is rank 0, or if it has gone, the first to store one."""
        job, patience = self._job, max(self._deadline, _GRACE)
        work, worked_at, due_at = 0, time.monotonic(), math.inf
        while not self._within(patience, lambda: store.check(["report"])):
            new_work, finished = self._within(patience, lambda: self._update(store, check))
            now = time.monotonic()
            if new_work != work:
                work, worked_at, due_at = new_work, now, math.inf
            is_stopped = now > self._stopped_at + _STOP_CHECKING
            if finished == job.size or now > worked_at + (_GRACE if is_stopped else patience):
                due_at = min(due_at, now + (_GRACE if job.rank else 0))
            if now >= due_at:
                ours = self._within(patience, lambda: publish(store, job, self._why_missing))
                if ours:
                    return ours, True
            time.sleep(min(max(0.2, job.size / 1000), _GRACE / 2))  # one store answers them all
        return unpack_report(self._within(patience, lambda: store.get("report"))), False

    def _update(self, store: Any, check: _OwnCheck) -> tuple[int, int]:
        """Write this rank's news. Returns a count that grows while any rank is checking, and how many have finished."""
        if store.add("stop", int(self._stopped_at < math.inf)):
            self.stop()
        before, self._record = self._record, self._current(check)
        if self._record != before:
            post(store, self._job.rank, self._record)
        return store.add("work", int(not before.final)), store.add("finished", 0)

    def _current(self, check: _OwnCheck) -> RankRecord:
        if self._record.final:
            return self._record
        summary, final = check.state
        if not final and time.monotonic() > self._stopped_at + _STOP_CHECKING:
            why = error("rank-missing", "the job was stopped before this rank had finished its check")
            summary, final = groups.without_verdict(why, summary), True
        return self._record._replace(summary=summary, final=final)

    def _why_missing(self, has_joined: bool) -> Finding:
        fix = "Read that rank's log. If it is only slow, raise KERNELDOCTOR_CLUSTER_TIMEOUT."
        if has_joined:
            return error("rank-missing", "it joined, and then died or stopped answering", fix)
        if self._stopped_at < math.inf:
            return error("rank-missing", "it had not joined, or had died, when the job was stopped", fix)
        return error("rank-missing", f"it did not join within {self._deadline:g} s, or has died", fix)

    def _leave(self, store: Any, *, has_shown: bool) -> None:
        """The store ends with rank 0, or with the first of torchrun's ranks that fails. So all wait for the last."""
        if has_shown:
            store.set("shown", "")
        store.wait(["shown"], timedelta(seconds=self._deadline))
        if store.add("left", 1) >= store.add("finished", 0):
            store.set("over", "")
        store.wait(["over"], timedelta(seconds=_LEAVING))

    def _alone(self, why: Finding, check: _OwnCheck, show: Show) -> GroupedReport:
        """Without the store each rank says why in one line, and rank 0 also shows what it knows."""
        job = self._job
        log.error("kerneldoctor, rank %d on %s: %s", job.rank, job.host, why.message)
        while job.rank == 0 and not self._current(check).final:
            time.sleep(0.2)
        own = self._record._replace(summary=groups.without_verdict(why, self._current(check).summary), final=True)
        unknown = error("rank-missing", f"unknown, as rank {job.rank} could not ask it", why.fix)
        report = _report(job, {job.rank: own}, lambda _: unknown)
        if job.rank == 0:
            show(report)
        return report

    def _within(self, seconds: float, work: Callable[[], T]) -> T:
        """Work in a thread: a call to a host that has vanished blocks inside torch, where no signal's handler runs."""
        until, outcome = time.monotonic() + seconds, in_background(work)
        while not wait([outcome], 0.1).done:
            if time.monotonic() > min(until, self._stopped_at + _STOP_WAITING):
                raise TimeoutError("it did not answer in time")
        return outcome.result()


def _first_line(exc: BaseException) -> str:
    """torch follows it with a C++ stack."""
    return shorten(str(exc).strip().partition("\n")[0], 200) or type(exc).__name__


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


# The store


def import_torch() -> None:
    """Import torch, and keep it from printing a C++ stack on every rank for each refused connection."""
    is_chosen = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, "FATAL")
    try:
        from torch.distributed import TCPStore  # noqa: F401
    finally:
        if not is_chosen:
            del os.environ[_LOG_LEVEL]


def connect(job: Job, seconds: float) -> Any:
    """The store of torch's `env://` rendezvous, without its wait for every rank. Raises RuntimeError."""
    from torch.distributed import PrefixStore, TCPStore

    store, timeout = None, timedelta(seconds=seconds)
    if job.rank == 0 and not job.agent_store:
        options: dict[str, int] = {"is_master": True, "multi_tenant": True}
        if os.name == "nt" or os.environ.get("USE_LIBUV") == "0":  # as the rendezvous does
            options["use_libuv"] = False
        with contextlib.suppress(OSError, UnicodeError, RuntimeError):  # another program may serve it already
            listener = listen(job)
            if listener:
                options["master_listen_fd"] = listener.detach()
            store = TCPStore(job.address, job.port, timeout=timeout, wait_for_workers=False, **options)
    if store is None:
        store = TCPStore(job.address, job.port, timeout=timeout, wait_for_workers=False)
    else:
        _served.append(store)
    store.set_timeout(timedelta(days=1))  # `_within` decides how long a busy store may take
    return PrefixStore(f"kerneldoctor/{job.name}", store)


def join(store: Any, job: Job, record: RankRecord) -> Any:
    """The keys of the first check that is new to this rank. torchrun's store outlives the ranks, and their restarts."""
    from torch.distributed import PrefixStore

    for number in itertools.count():
        keys = PrefixStore(str(number), store)
        # Nodes can count restarts differently, so the count only tells a late rank from a restarted one.
        is_over = keys.compare_set("attempt", "", job.attempt).decode() != job.attempt and keys.check(["report"])
        if not is_over and not keys.check([f"rank/{job.rank}"]):
            break
    post(keys, job.rank, record)
    return keys


def post(store: Any, rank: int, record: RankRecord) -> None:
    """Replace what this rank has to say."""
    store.set(f"rank/{rank}", pack(record))
    store.add("finished", int(record.final))


def publish(store: Any, job: Job, why_missing: Callable[[bool], Finding]) -> GroupedReport | None:
    """Make the report from the ranks' records, and store it. None if another rank was first."""
    keys = {rank: f"rank/{rank}" for rank in range(job.size)}
    if not store.check(list(keys.values())):  # multi_get would wait for the absent ones
        keys = {rank: key for rank, key in keys.items() if store.check([key])}
    records = dict(zip(keys, map(_read_record, store.multi_get(list(keys.values()))), strict=True))
    report = _report(job, records, why_missing)
    ours = pack(report) + str(job.rank).encode()  # zlib ignores the rank, which tells equal reports apart
    return report if store.compare_set("report", "", ours) == ours else None


def _report(job: Job, records: Mapping[int, RankRecord], why_missing: Callable[[bool], Finding]) -> GroupedReport:
    """`why_missing` gives the finding for a rank with no verdict, by whether it had joined."""
    host_of = {rank: record.host for record in records.values() for rank in record.node_ranks}
    heard = {record.node for record in records.values()}
    unheard = tuple(host for node, host in enumerate(job.nodes) if node not in heard and None not in heard)
    members = []
    for rank in range(job.size):
        record = records.get(rank)
        if record is None:
            hosts = (host_of[rank],) if rank in host_of else unheard
            summary = groups.without_verdict(why_missing(False))
        else:
            hosts = (record.host,) if record.host else ()
            summary = record.summary or Summary(False)
            if not record.final:
                summary = groups.without_verdict(why_missing(True), record.summary)
        members.append(groups.Member(rank, hosts, summary))
    return groups.grouped(groups.as_job(members))


# What ranks tell each other. The store has no passwords, so all of it is read as mere text.


def pack(value: RankRecord | GroupedReport) -> bytes:
    """Compressed JSON."""
    return zlib.compress(json.dumps(to_json(value, commands=True), separators=(",", ":")).encode())


def _read_record(data: bytes) -> RankRecord:
    try:
        document = _document(data)
        record = from_json(RankRecord, document)
        return record._replace(summary=record.summary and _summary(document["summary"]))
    except ValueError as exc:
        message = f"its answer cannot be read: {shorten(str(exc), 100)}"
        why = error("rank-failed", message, "Install the same kerneldoctor on every node.")
        return RankRecord("", summary=groups.without_verdict(why), final=True)


def unpack_report(data: bytes) -> GroupedReport:
    """Raises ValueError."""
    document = _document(data)
    report = from_json(GroupedReport, document)
    rows = zip(report.groups, document["groups"], strict=True)
    read = tuple(group._replace(findings=_findings(row["findings"])) for group, row in rows)
    return report._replace(findings=_findings(document["findings"]), groups=read)


def _summary(document: Any) -> Summary:
    """From the JSON of one, with its commands. Raises ValueError."""
    return from_json(Summary, document)._replace(findings=_findings(document.get("findings", [])))


def _document(data: bytes) -> Any:
    try:
        return _as_text(json.loads(zlib.decompressobj().decompress(data, _LARGEST)))
    except (zlib.error, RecursionError) as exc:
        raise ValueError(str(exc)) from None


def _as_text(value: Any) -> Any:
    """Each string stays on one line, where it cannot pass for a line of the report's own."""
    if isinstance(value, dict):
        return {_as_text(name): _as_text(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    if isinstance(value, str):
        return redact(printable(re.sub(r"[\r\n\u2028\u2029]+", " ", value)))
    return value


def _findings(rows: list[dict[str, Any]]) -> tuple[Finding, ...]:
    """A command is spelled anew from its words, so that a shell takes each as one word."""
    found = []
    for row in rows:
        finding = from_json(Finding, row)
        if finding.code not in _KNOWN_CODES:  # as from a later release
            finding = finding._replace(code="unknown")
        if row.get("command"):
            words = from_json(tuple[str, ...], row["command"], "command")
            finding = finding._replace(fix=fixes.command(_SHELL, *words))
        found.append(finding)
    return tuple(found)


# This rank's own check


class _OwnCheck:
    """Follows the child from a thread, so that a crash or a hang there is this rank's finding."""

    def __init__(self, child: Child, payload: dict[str, Any], step: float) -> None:
        self.state: tuple[Summary | None, bool] = (None, False)  # what it has found, and whether that is all
        self._doing = "probing the GPU and the files"
        self._child = child
        self._step = step
        self._began = time.monotonic()
        threading.Thread(target=self._follow, args=(payload,), daemon=True).start()

    def _follow(self, payload: dict[str, Any]) -> None:
        try:
            result = self._child.finish(
                json.dumps(payload), timeout=self._step * _STEPS, on_line=self._hear, on_tick=self._limit_reading
            )
        except TimeoutError:
            result = Result(0, "", "", timed_out_after=self._step)
        known, final = self.state
        if not final:
            message = f"{self._doing}: the process {result.failure}"
            why = error("rank-failed", message, "Run `kerneldoctor check` on that host, and see that nvidia-smi works.")
            self.state = groups.without_verdict(why, known), True

    def _hear(self, line: str) -> bool:
        if not (line.startswith(boot.MARK) and line.endswith("}\n")):
            return False
        event = json.loads(line[len(boot.MARK) :])
        if "summary" in event:
            self.state = _summary(event["summary"]), event["final"]
            self._doing = "testing the kernels"
        return True

    def _limit_reading(self) -> None:
        """To read the files is one step."""
        if self.state[0] is None and time.monotonic() > self._began + self._step:
            raise TimeoutError


class _Progress(logging.Handler):
    """Each line of the log shows the rank that the self-tests make progress."""

    def __init__(self, send: Emit) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send({"doing": record.getMessage()})


def check_rank(payload: dict[str, Any], emit: Emit) -> None:
    """In the child: reports what the files say, and with `run` then what the self-tests say."""
    # torchrun signals the whole process group. A self-test that died of that would be stored as the kernel's fault.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    logger = logging.getLogger("kerneldoctor")
    logger.addHandler(_Progress(emit))
    logger.setLevel(logging.INFO)
    try:
        _check(payload, emit)
    except KernelDoctorError as exc:
        _tell(emit, groups.without_verdict(exc.finding), final=True)


def _check(payload: dict[str, Any], emit: Emit) -> None:
    options = settings.load(payload["python"], payload["gpu"])
    hardware = probe_gpus(None)
    remark = take_gpu(os.environ, hardware.gpus, payload["local_rank"], payload["local_size"])
    if options.gpu:  # an assumed GPU stands for whatever is there
        remark = None
    machine = scan(options, payload["app"])
    names = backend_names(machine.env, payload["backends"])

    def summarise(report: CheckReport) -> groups.Summary:
        summary = groups.with_driver(groups.summary(report, named=bool(names)), hardware.driver)
        return summary._replace(findings=(*summary.findings, *filter(None, [remark])))

    summary = summarise(diagnose(machine.env, names))
    if remark and remark.severity == "error":  # all else that was found follows from it
        summary = groups.Summary(False, (remark,), summary.facts)
    elif payload["run"]:
        from kerneldoctor.selftest.verdicts import run_checks

        _tell(emit, summary, final=False)
        summary = summarise(run_checks(machine, names))
    _tell(emit, summary, final=True)


def _tell(emit: Emit, summary: groups.Summary, *, final: bool) -> None:
    emit({"summary": to_json(summary, commands=True), "final": final})
