"""The one subprocess runner: no shell, a deadline, and no survivors."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, NamedTuple

from kerneldoctor.text import redact, shorten

_KEEP = 32 << 20  # characters of output kept from each stream


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str
    timed_out_after: float | None = None

    @property
    def failure(self) -> str:
        """How the child ended, to follow its name in a sentence."""
        if self.timed_out_after is not None:
            return f"did not finish within {self.timed_out_after:g} s"
        if self.status < 0:
            return f"crashed ({signal.strsignal(-self.status)})"
        lines = [line for line in self.stderr.splitlines() if line.strip()]
        last = [line for line in lines if line.startswith("ERROR")] or lines
        return f"exited with status {self.status}" + (f": {shorten(last[-1])}" if last else "")


def run(
    argv: Sequence[str],
    *,
    timeout: float,
    env: Mapping[str, str] | None = None,
    on_line: Callable[[str], bool] | None = None,
) -> Result:
    """Run to the end or the deadline. `on_line` sees each line of stdout, and renews the deadline by returning True.

    The child stays in this process group, so that a signal to the group reaches it too.
    """
    process = subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**(os.environ if env is None else env), "PYTHONIOENCODING": "utf-8"},
        encoding="utf-8",
        errors="replace",
    )
    deadline = time.monotonic() + timeout

    def drain(stream: IO[str], lines: list[str], listener: Callable[[str], bool] | None) -> None:
        nonlocal deadline
        kept = 0
        with stream:
            while line := stream.readline(_KEEP):
                if listener and listener(line):
                    deadline = time.monotonic() + timeout
                if (kept := kept + len(line)) <= _KEEP:
                    lines.append(line)

    out: list[str] = []
    err: list[str] = []
    readers = [
        threading.Thread(target=drain, args=args, daemon=True)
        for args in ((process.stdout, out, on_line), (process.stderr, err, None))
    ]
    try:
        for reader in readers:
            reader.start()
        while process.poll() is None and time.monotonic() < deadline:
            if readers[0].is_alive():
                readers[0].join(0.05)  # wakes as soon as the child closes stdout
            else:
                time.sleep(0.002)
    finally:
        if unfinished := process.poll() is None:
            _kill_tree(process)
    for reader in readers:
        reader.join(2)  # a daemon that the child left behind may hold the pipe open
    return Result(process.returncode or 0, "".join(out), redact("".join(err)), timeout if unfinished else None)


def _kill_tree(process: subprocess.Popen[str]) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True, check=False)
    else:
        parents = _parents()
        family = [process.pid]
        for pid in family:
            family += [child for child, parent in parents.items() if parent == pid]
        for pid in family:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)  # one stuck in a GPU driver cannot be killed


def _parents() -> dict[int, int]:
    if not os.path.isdir("/proc/self"):
        table = subprocess.run(["/bin/ps", "-axo", "pid=,ppid="], capture_output=True, text=True, check=False).stdout
        return {int(pid): int(parent) for pid, parent in map(str.split, table.splitlines())}
    parents = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            parents[int(name)] = int(file.read().rpartition(b")")[2].split()[1])
    return parents
