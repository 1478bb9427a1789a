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

from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.storage import NO_HOME
from kerneldoctor.core.text import redact, shorten

_KEEP = 32 << 20  # characters of output kept from each stream
# Windows has no signals: a crashed process exits with an NTSTATUS error, from ntstatus.h.
_NTSTATUS_ERRORS = range(0xC0000000, 0xD0000000)
_NTSTATUS_NAMES = {
    0xC0000005: "access violation",
    0xC0000017: "out of memory",
    0xC000001D: "illegal instruction",
    0xC000007B: "a DLL is damaged or for another processor",
    0xC0000094: "integer division by zero",
    0xC00000FD: "stack overflow",
    0xC0000135: "a DLL was not found",
    0xC0000139: "a DLL lacks a function",
    0xC000013A: "interrupted",
    0xC0000142: "a DLL failed to start",
    0xC0000374: "heap corruption",
    0xC0000409: "aborted, or a buffer overrun",
}


def own_python() -> str | None:
    """What starts this Python again. In a frozen app or an embedding one, `sys.executable` would start the app."""
    if _is_frozen() or "py" not in os.path.basename(sys.executable or "").lower():
        return None
    return sys.executable


def check_can_spawn() -> None:
    """Raises `install-refused` where no child process can be given kerneldoctor's own files to run."""
    if _is_frozen():
        fix = "Install the kernel where the app is built, and bundle it whole, as PyInstaller's --collect-all does."
        raise _refusal("this is a frozen app", fix)
    if own_python() is None:
        raise _refusal("sys.executable names no Python", "Run `kerneldoctor install` with this app's own Python.")
    if not os.path.isfile(__file__):
        raise _refusal("kerneldoctor is imported from an archive", "Install kerneldoctor with pip, and run that one.")


def _is_frozen() -> bool:
    return bool(getattr(sys, "frozen", False)) or "__compiled__" in globals()  # the latter is Nuitka's


def _refusal(why: str, fix: str) -> KernelDoctorError:
    return KernelDoctorError("install-refused", f"{why}, so nothing can be installed or tested from here", fix)


class Result(NamedTuple):
    """How a child ended. Credentials are removed from `stderr`."""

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
        if self.status in _NTSTATUS_ERRORS:
            return f"crashed ({_NTSTATUS_NAMES.get(self.status, 'Windows error')}, 0x{self.status:08X})"
        lines = [line for line in self.stderr.splitlines() if line.strip()]
        telling = [line for line in lines if line.startswith("ERROR")] or lines
        if telling:
            return f"exited with status {self.status}: {shorten(telling[-1])}"
        return f"exited with status {self.status}"


def run(argv: Sequence[str], *, timeout: float, env: Mapping[str, str] | None = None) -> Result:
    """Run a command to its end, with no input. `env` replaces the variables; it does not add to them."""
    with Child(argv, env) as child:
        return child.finish(timeout=timeout)


def become(argv: Sequence[str], env: Mapping[str, str]) -> int:  # noqa: RET503
    """Hand this process over to a program. Windows cannot, so there it is waited for, and its status returned."""
    if sys.platform != "win32":
        os.execve(argv[0], list(argv), env)
    else:
        for number in (signal.SIGINT, signal.SIGBREAK):  # the console sends these to the program too
            signal.signal(number, lambda *_: None)
        with subprocess.Popen(argv, env=env, text=True, close_fds=False) as process:
            _Family(process, alone=True)
        return ctypes.c_int(process.returncode).value


class Child:
    """A started process, which does not outlive its `with` block.

    It stays in this process group, so that a signal to the group reaches it too.
    """

    def __init__(self, argv: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        variables = {**(os.environ if env is None else env), "PYTHONIOENCODING": "utf-8"}
        if os.path.expanduser("~") == "~":  # pip and others would keep their caches in a folder of that name
            variables["HOME"] = NO_HOME
        self._process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=variables,
            encoding="utf-8",
            errors="replace",
        )
        self._family = _Family(self._process)
        self._on_line: Callable[[str], bool] | None = None
        self._last_heard = time.monotonic()
        self._out: list[str] = []
        self._err: list[str] = []
        self._readers = [
            threading.Thread(target=self._drain, args=args, daemon=True)
            for args in ((self._process.stdout, self._out), (self._process.stderr, self._err))
        ]
        for reader in self._readers:
            reader.start()

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.poll() is None:
            self._kill()
        self._family.release()
        self._send("")

    def finish(
        self,
        text: str = "",
        *,
        timeout: float,
        on_line: Callable[[str], bool] | None = None,
        on_tick: Callable[[], None] | None = None,
    ) -> Result:
        """Give it `text` as its input and wait. `on_line` sees stdout, and renews the deadline by returning True.

        `on_tick` is called in this thread, many times a second.
        """
        process, stdout = self._process, self._readers[0]
        self._on_line, self._last_heard = on_line, time.monotonic()
        threading.Thread(target=self._send, args=(text,), daemon=True).start()  # it may never read
        while process.poll() is None and time.monotonic() < self._last_heard + timeout:
            if on_tick:
                on_tick()
            if stdout.is_alive():
                stdout.join(0.05)  # wakes as soon as the child closes it
            else:
                time.sleep(0.002)
        unfinished = process.poll() is None
        if unfinished:
            self._kill()
        for reader in self._readers:
            reader.join(2)  # a daemon that the child left behind may hold the pipe open
        errors = redact("".join(self._err))
        return Result(process.returncode or 0, "".join(self._out), errors, timeout if unfinished else None)

    def _kill(self) -> None:
        self._family.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)  # one stuck in a GPU driver cannot be killed

    def _send(self, text: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError), self._process.stdin as stream:
            stream.write(text)

    def _drain(self, stream: IO[str], lines: list[str]) -> None:
        kept = 0
        with stream:
            while line := stream.readline(_KEEP):
                if lines is self._out and self._on_line and self._on_line(line):
                    self._last_heard = time.monotonic()
                kept += len(line)
                if kept <= _KEEP:
                    lines.append(line)


if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    _kernel32 = ctypes.WinDLL("kernel32")
    _kernel32.CreateJobObjectW.restype = wintypes.HANDLE
    _kernel32.OpenProcess.restype = wintypes.HANDLE
    # From winnt.h.
    _SET_QUOTA_AND_TERMINATE = 0x101
    _EXTENDED_LIMIT_INFORMATION = 9
    _KILL_ON_JOB_CLOSE = 0x2000
    _SILENT_BREAKAWAY = 0x1000

    class _Limits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are used."""

        _fields_ = (
            ("times", ctypes.c_int64 * 2),
            ("flags", wintypes.DWORD),
            ("working_set", ctypes.c_size_t * 2),
            ("processes", wintypes.DWORD),
            ("affinity", ctypes.c_size_t),
            ("classes", wintypes.DWORD * 2),
            ("io", ctypes.c_uint64 * 6),
            ("memory", ctypes.c_size_t * 4),
        )

    class _Family:
        """A child and all that it starts, in a job object. Windows ends them even if this process is killed."""

        def __init__(self, process: subprocess.Popen[str], *, alone: bool = False) -> None:
            self._process = process
            self._job = wintypes.HANDLE(_kernel32.CreateJobObjectW(None, None))
            limits = _Limits(flags=_KILL_ON_JOB_CLOSE | _SILENT_BREAKAWAY * alone)
            size = ctypes.sizeof(limits)
            _kernel32.SetInformationJobObject(self._job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), size)
            handle = wintypes.HANDLE(_kernel32.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, process.pid))
            _kernel32.AssignProcessToJobObject(self._job, handle)
            _kernel32.CloseHandle(handle)

        def kill(self) -> None:
            """End them all, without waiting."""
            _kernel32.TerminateJobObject(self._job, 1)
            self._process.kill()  # a sandbox may have kept it out of the job

        def release(self) -> None:
            """Give the job back, which ends whatever is left in it."""
            if self._job:
                _kernel32.CloseHandle(self._job)
                self._job = wintypes.HANDLE()

else:

    class _Family:
        """A child and all that it starts, found through each process's parent."""

        def __init__(self, process: subprocess.Popen[str]) -> None:
            self._process = process

        def kill(self) -> None:
            """End them all, without waiting."""
            parents = _parents()
            family = [self._process.pid]
            for pid in family:
                family += [child for child, parent in parents.items() if parent == pid]
            for pid in family:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)

        def release(self) -> None:
            """Nothing is held."""


def _parents() -> dict[int, int]:
    if not os.path.isdir("/proc/self"):
        table = subprocess.run(["/bin/ps", "-axo", "pid=,ppid="], capture_output=True, text=True, check=False).stdout
        return {int(pid): int(parent) for pid, parent in map(str.split, table.splitlines())}
    parents = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            parents[int(name)] = int(file.read().rpartition(b")")[2].split()[1])
    return parents
