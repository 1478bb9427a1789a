"""Printing, progress and questions. The result goes to stdout, and all else to stderr.

Every line goes through `say`, which removes whatever could drive a terminal.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

import click

from kerneldoctor.core.environment import Python
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import Command, Finding
from kerneldoctor.core.plan import Progress
from kerneldoctor.core.report import CheckReport, InstallReport, document
from kerneldoctor.core.text import printable, redact, shorten
from kerneldoctor.rules import fixes

if TYPE_CHECKING:
    from tqdm import tqdm

# For each status and severity: its mark, the same in ASCII, and its colour.
_MARKS = {
    "ready": ("\u2713", "+", "green"),
    "error": ("\u2717", "x", "red"),
    "broken": ("\u2717", "x", "red"),
    "warning": ("!", "!", "yellow"),
    "untrusted": ("!", "!", "yellow"),
    "unknown": ("?", "?", "cyan"),
    "add": ("+", "+", "green"),
    "remove": ("-", "-", "red"),
}
_BULLET = ("\u2022", "*", "cyan")
_NARROWEST = 40
# What must stay on one line to be pasted, and else a word.
_UNBROKEN = re.compile(
    r"""(?x)
      (?: (?:"[^"]*"|'[^']*'|\S+)\ -[ms]
        | (?:sudo\ |uv\ )?(?:pip3?|apt|apt-get|dnf|conda)\ (?:un)?install
        | kerneldoctor\ (?:check|install|fix|uninstall|undo|inspect|explain|download|trust|bench|run)
      )\b .*? (?:[.;,](?=\ )|$)                                       # a command, to the end of its clause
    | \(?(?:`[^`]*`|"[^"]*"|'[^']*')\S*                               # something quoted
    | \(?(?:[~.]?[/\\]|[A-Za-z]:[/\\])\S*                             # a path, and its parts that follow a space
      (?:(?<![,;:])(?:\ [^\s/\\]*[^\s/\\,;:]){0,3}?\ (?![A-Za-z]:|[~.]?[/\\]|\w+://)[^\s/\\]+[/\\]\S*)*
    | \S+
    """
)

Part = str | tuple[str, str | None]  # text, or text and its colour ("bold" too)


def say(*parts: Part, err: bool = False) -> None:
    """Print one line as it is. Colour needs a terminal, and no NO_COLOR."""
    line = ""
    for part in parts:
        text, colour = (part, None) if isinstance(part, str) else part
        text = redact(printable(text))
        if colour and not os.environ.get("NO_COLOR"):
            text = click.style(text, bold=True) if colour == "bold" else click.style(text, fg=colour)
        line += text
    click.echo(line, err=err)


def item(kind: str, text: str | Sequence[str], *, label: str = "", indent: int = 0, err: bool = False) -> None:
    """A line with the mark of this status or severity. A list is joined with commas, and no entry of it is broken."""
    symbol, plain, colour = _MARKS.get(kind, _BULLET)
    mark = symbol if _has_symbols(sys.stderr if err else sys.stdout) else plain
    wrapped(text, " " * indent, (mark, colour), " ", (label, "bold"), err=err)


def wrapped(text: str | Sequence[str], *lead: Part, hang: int | None = None, err: bool = False) -> None:
    """Print the text after `lead`, broken between words on a terminal. Later lines start under its first word."""
    used = sum(len(part if isinstance(part, str) else part[0]) for part in lead)
    hang, width = used if hang is None else hang, _width(sys.stderr if err else sys.stdout)
    whole = redact(printable(text if isinstance(text, str) else ", ".join(text)))  # a secret may hold a space
    if width is None or used + len(whole) <= width:
        say(*lead, whole.replace("\n", "\n" + " " * hang), err=err)
        return
    if isinstance(text, str):
        paragraphs = [_UNBROKEN.findall(paragraph) for paragraph in whole.split("\n")]
    else:
        paragraphs = [[*(f"{entry}," for entry in text[:-1]), *text[-1:]]]
    for words in paragraphs:
        line = ""
        for word in words:
            if line and used + len(line) + 1 + len(word) > width:
                say(*lead, line, err=err)
                lead, used, line = (" " * hang,), hang, ""
            line += f" {word}" if line else word
        say(*lead, line, err=err)
        lead, used = (" " * hang,), hang


def _width(stream: TextIO) -> int | None:
    """None for a pipe or a file, which gets whole lines."""
    try:
        return max(_NARROWEST, (os.get_terminal_size(stream.fileno()).columns or 80) - 1)
    except (AttributeError, OSError, ValueError):
        return None


def _has_symbols(stream: TextIO) -> bool:
    """The fonts of Windows' old console lack them, and its shells misread them in a pipe."""
    if sys.platform == "win32" and not (os.environ.get("WT_SESSION") and _width(stream)):
        return False
    return (getattr(stream, "encoding", None) or "").lower().startswith("utf")


def _state() -> dict[str, Any]:
    """What holds for this run of a command."""
    context = click.get_current_context(silent=True)
    return context.meta if context else {}


def is_verbose() -> bool:
    """Was --verbose given?"""
    return bool(_state().get("verbose"))


def is_json() -> bool:
    """Was --json given?"""
    return bool(_state().get("json"))


def findings(found: Iterable[Finding], *, indent: int = 0, err: bool = False) -> None:
    """Each with its fix, which is not repeated. What was shown before a question is left out."""
    shown, given = _state().get("shown", ()), {""}
    for finding in found:
        if finding in shown:
            continue
        item(finding.severity, f"[{finding.code}] {finding.message}", indent=indent, err=err)
        if finding.fix not in given:
            given.add(finding.fix)
            step("fix: ", finding.fix, indent=indent + 2, err=err)


def step(label: str, text: str, *, indent: int = 0, err: bool = False) -> None:
    """Something to do. Only a sentence is wrapped."""
    lead = " " * indent + label
    if isinstance(text, Command) or "\n" in text:
        say(lead, (text.replace("\n", "\n" + " " * len(lead)), "bold"), err=err)
    else:
        wrapped(text, lead, hang=indent + 2, err=err)


def findings_ahead(found: Sequence[Finding]) -> None:
    """Show these before a question, and not again with the result."""
    findings(found, err=True)
    _state().setdefault("shown", set()).update(found)


def command(words: Sequence[str]) -> str:
    """Spelled for this system's shells."""
    return fixes.command(Python(shell="cmd" if os.name == "nt" else "posix"), *words)


def next_step(words: Sequence[str] | None) -> None:
    """A report's `next`."""
    if words:
        say("Next: ", (command(words), "bold"))


def use(report: CheckReport | InstallReport) -> None:
    """The closing step where all is well: the line that switches the kernel on."""
    if report.use_needs:
        item("note", report.use_needs)
    if report.use:
        say("Use: ", (report.use, "bold"))
        return
    by_line: dict[str, list[str]] = {}
    for row in report.gpus:
        if row.use:
            by_line.setdefault(row.use, []).append(row.name)
    for line, names in by_line.items():
        say(f"Use on {', '.join(names)}: ", (line, "bold"))


def result(report: Any, show: Callable[[Any], None]) -> None:
    """Print a report, for a person or as JSON."""
    if is_json():
        click.echo(json.dumps(document(report), indent=2))
    else:
        show(report)


def finish(report: Any, show: Callable[[Any], None]) -> NoReturn:
    """Print a report, and exit by its `ok`."""
    result(report, show)
    raise click.exceptions.Exit(0 if report.ok else 1)


def fail(exc: KernelDoctorError, status: int) -> int:
    """Print an error, as JSON too if that was asked for, and return the status."""
    if "--json" in sys.argv[1:]:
        click.echo(json.dumps(document({"ok": False, "findings": exc.findings}), indent=2))
    wrapped(" ".join(exc.message.split()) + (f" ({exc.fix})" if exc.fix else ""), "kerneldoctor: ", hang=2, err=True)
    return status


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        item("note" if record.levelno < logging.WARNING else "warning", record.getMessage(), err=True)


@contextlib.contextmanager
def showing_progress(unit: str = "B") -> Iterator[Progress]:
    """Show the library's log lines, and yield a callback that draws bars on a terminal."""
    logger, handler = logging.getLogger("kerneldoctor"), _LogLines()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    bars: dict[str, tqdm[NoReturn]] = {}

    def progress(label: str, done: int, total: int | None) -> None:
        if not sys.stderr.isatty():
            return
        if label not in bars:
            from tqdm import tqdm

            bars[label] = tqdm(desc=shorten(label, 40), total=total, unit=unit, unit_scale=unit == "B", leave=False)
        bars[label].update(done - bars[label].n)
        if done == total:
            bars.pop(label).close()

    try:
        yield progress
    finally:
        logger.removeHandler(handler)
        for bar in bars.values():
            bar.close()


def can_ask() -> bool:
    """Is somebody there to answer?"""
    return sys.stdin is not None and sys.stdin.isatty()


def ask(question: str) -> bool:
    """With nobody there to answer, the answer is no."""
    return can_ask() and click.confirm(question, err=True)
