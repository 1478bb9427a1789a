"""The command line: thin commands, each imported only when it is the one asked for."""

from __future__ import annotations

import importlib
import io
import os
import signal
import sys
from types import FrameType
from typing import NoReturn

import click

from kerneldoctor import __version__
from kerneldoctor.cli import output
from kerneldoctor.errors import KernelDoctorError, UsageError, bad_input

_COMMANDS = ("check", "install", "inspect", "explain", "download", "undo", "trust", "bench")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"kerneldoctor.cli.{cmd_name}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(__version__, prog_name="kerneldoctor")
@click.pass_context
def root(context: click.Context) -> None:
    """Find out which attention kernels work with diffusers here, and install the right one.

    `kerneldoctor install` gets the best one for this GPU; `kerneldoctor check` only looks.

    Exit status: 0 yes, 1 no, 2 bad usage or unreadable input.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())
        context.exit(2)


def _terminate(number: int, _frame: FrameType | None) -> NoReturn:
    """Unwind, so that children are stopped and a half-done swap is taken back."""
    signal.signal(number, signal.SIG_IGN)
    raise SystemExit(128 + number)


def main() -> NoReturn:
    """Run a command, and turn whatever ends it into one line and an exit status."""
    signal.signal(signal.SIGTERM, _terminate)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a code page may lack a character of some path
    try:
        status = root.main(prog_name="kerneldoctor", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as exc:
        status = output.fail(bad_input(exc.format_message()), 2)
    except KernelDoctorError as exc:
        status = output.fail(exc, 2 if isinstance(exc, UsageError) else 1)
    except click.Abort:
        click.echo("Interrupted.", err=True)
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    sys.exit(status or 0)
