"""The command line: thin commands, each imported only when it is the one asked for."""

from __future__ import annotations

import difflib
import errno
import importlib
import io
import os
import signal
import sys
from collections.abc import Iterable
from types import FrameType
from typing import NoReturn

import click

from kerneldoctor import __version__
from kerneldoctor.cli import output
from kerneldoctor.core.errors import KernelDoctorError, UsageError, bad_input
from kerneldoctor.core.text import shorten

# Each command's module.
_COMMANDS = {
    "check": "check",
    "install": "install",
    "run": "run",
    "fix": "install",
    "uninstall": "install",
    "undo": "install",
    "inspect": "explain",
    "explain": "explain",
    "download": "install",
    "trust": "install",
    "bench": "bench",
}
_SYNONYMS = {"doctor": "check", "list": "check", "status": "check", "remove": "uninstall", "repair": "fix"}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"kerneldoctor.cli.{_COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """With no command, the options are those of `check`."""
        is_own = bool(args) and (args[0] in ctx.help_option_names or _closest(args[0], ["--version"], 0.85))
        if ctx.resilient_parsing or is_own or (args and args[0] in _COMMANDS):
            return super().parse_args(ctx, args)
        if args and not args[0].startswith("-"):
            meant = _SYNONYMS.get(args[0].lower()) or _closest(args[0].lower(), _COMMANDS, 0.6)
            hint = f"Did you mean {meant}?" if meant else f"The commands are {', '.join(_COMMANDS)}."
            raise bad_input(f"No such command {shorten(args[0], 40)!r}. {hint}")
        for place, word in enumerate(args):
            if word in _COMMANDS and args[place - 1] not in ("--python", "--replay"):
                raise bad_input(f"Options come after the command. Put {word} first.")
        return super().parse_args(ctx, ["check", *args])


def _closest(word: str, known: Iterable[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(word, known, 1, cutoff)), None)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="kerneldoctor")
def root() -> None:
    """Find out which attention kernels work here, and install the right one.

    With no command, it runs check, which changes nothing.

    Exit status: 0 yes, 1 no, 2 bad usage or unreadable input.
    """


def _terminate(number: int, _frame: FrameType | None) -> NoReturn:
    """Unwind, so that children are stopped and a half-done swap is taken back."""
    signal.signal(number, signal.SIG_IGN)
    raise SystemExit(128 + number)


def _prepare_streams() -> None:
    encoding = None
    if sys.platform == "win32":
        # A pipe or file gets the code page, which lacks letters that paths may have. A console is UTF-8 already.
        if not os.environ.get("PYTHONIOENCODING"):
            encoding = "utf-8"
        # NUL claims to be a terminal, and a script that gives it as input would be asked questions.
        if sys.stdin and sys.stdin.isatty() and not _is_console(sys.stdin.fileno()):
            sys.stdin = io.TextIOWrapper(io.BytesIO())
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


if sys.platform == "win32":

    def _is_console(descriptor: int) -> bool:
        import ctypes
        import msvcrt

        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        return bool(ctypes.windll.kernel32.GetConsoleMode(handle, ctypes.byref(ctypes.c_ulong())))


def _is_closed_pipe(exc: OSError) -> bool:
    """Windows reports a write to one as EINVAL. So it does a bad path, but that error names the file."""
    if sys.platform == "win32" and exc.errno == errno.EINVAL:
        return exc.filename is None
    return isinstance(exc, BrokenPipeError)


def _run() -> int | None:
    expand = sys.argv[1:2] != ["run"]  # a program gets its arguments as they were typed
    try:
        status: int | None = root.main(prog_name="kerneldoctor", standalone_mode=False, windows_expand_args=expand)
    except click.ClickException as exc:
        return output.fail(bad_input(exc.format_message()), 2)
    except KernelDoctorError as exc:
        return output.fail(exc, 2 if isinstance(exc, UsageError) else 1)
    except click.Abort:
        click.echo("Interrupted.", err=True)
        return 130
    return status


def main() -> NoReturn:
    """Run a command, and turn whatever ends it into one line and an exit status."""
    signal.signal(signal.SIGTERM, _terminate)
    _prepare_streams()
    try:
        status = _run()
        sys.stdout.flush()
    except OSError as exc:
        if not _is_closed_pipe(exc):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    sys.exit(status or 0)
