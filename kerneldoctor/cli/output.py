"""Printing. Every line goes through `say`, which removes whatever could drive a terminal."""

from __future__ import annotations

import json
import os
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import click

from kerneldoctor.core.environment import Python
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import Finding
from kerneldoctor.core.report import CheckReport, InstallReport, document
from kerneldoctor.core.text import printable, redact
from kerneldoctor.rules import fixes

COLOURS = {
    "error": "red",
    "warning": "yellow",
    "note": "cyan",
    "ready": "green",
    "unknown": "cyan",
    "missing": "yellow",
    "broken": "red",
    "untrusted": "magenta",
}


def say(*parts: str | tuple[str, str | None], err: bool = False) -> None:
    """Print one line. A part may be a pair of text and colour ("bold" too); colour needs a terminal and no NO_COLOR."""
    line = ""
    for part in parts:
        text, colour = (part, None) if isinstance(part, str) else part
        text = redact(printable(text))
        if colour and not os.environ.get("NO_COLOR"):
            text = click.style(text, bold=True) if colour == "bold" else click.style(text, fg=colour)
        line += text
    click.echo(line, err=err)


def width() -> int:
    """Text is wrapped only for a terminal; a pipe gets whole lines."""
    try:
        return max(60, os.get_terminal_size(sys.stdout.fileno()).columns - 1)
    except (OSError, ValueError):
        return 100_000


def findings(found: Iterable[Finding], *, indent: str = "", err: bool = False) -> None:
    """The fix stands on a line of its own and is never wrapped, so that it can be pasted."""
    fixes = set()
    for finding in (finding for finding in found if finding not in _shown_ahead()):
        label = f"{finding.severity} [{finding.code}] "
        room = max(30, width() - len(indent) - 4)
        lines = textwrap.wrap(label + finding.message, room, break_long_words=False, break_on_hyphens=False)
        say(indent, (finding.severity, COLOURS[finding.severity]), lines[0][len(finding.severity) :], err=err)
        for line in lines[1:]:
            say(f"{indent}    {line}", err=err)
        if finding.fix and finding.fix not in fixes:
            fixes.add(finding.fix)
            say(f"{indent}    fix: ", (finding.fix.replace("\n", f"\n{indent}         "), "bold"), err=err)


def ahead(found: Sequence[Finding]) -> None:
    """Show these before a question, and not again with the result."""
    findings(found, err=True)
    _shown_ahead().update(found)


def _shown_ahead() -> set[Finding]:
    context = click.get_current_context(silent=True)
    return context.meta.setdefault(__name__, set()) if context else set()


def command(words: Sequence[str]) -> str:
    """Spelled for this system's shells."""
    return fixes.command(Python(shell="cmd" if os.name == "nt" else "posix"), *words)


def next_step(words: Sequence[str] | None) -> None:
    """A report's `next`."""
    if words:
        say("Next: ", (command(words), "bold"))


def use(report: CheckReport | InstallReport) -> None:
    """The last line: the code that switches the kernel on."""
    if report.use_needs:
        say(report.use_needs)
    if report.use:
        say("Use: ", (report.use, "bold"))
        return
    by_line: dict[str, list[str]] = {}
    for row in report.gpus:
        if row.use:
            by_line.setdefault(row.use, []).append(row.name)
    for line, names in by_line.items():
        say(f"Use on {', '.join(names)}: ", (line, "bold"))


def finish(report: Any, as_json: bool, render: Callable[[], None]) -> NoReturn:
    """Print a report either way, and exit by its `ok`."""
    if as_json:
        click.echo(json.dumps(document(report), indent=2))
    else:
        render()
    raise click.exceptions.Exit(0 if report.ok else 1)


def fail(exc: KernelDoctorError, status: int) -> int:
    """Print an error, as JSON too if that was asked for, and return the status."""
    if "--json" in sys.argv[1:]:
        click.echo(json.dumps(document({"ok": False, "findings": exc.findings}), indent=2))
    say("kerneldoctor: ", " ".join(exc.message.split()), f" ({exc.fix})" if exc.fix else "", err=True)
    return status
