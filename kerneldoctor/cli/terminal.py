"""Progress and questions. All of it goes to stderr, so that stdout holds only the result."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn

import click

from kerneldoctor.catalogue.types import SourceSpec
from kerneldoctor.cli.output import say
from kerneldoctor.core.plan import Approve, Progress
from kerneldoctor.core.text import shorten

if TYPE_CHECKING:
    from tqdm import tqdm


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), err=True)


@contextlib.contextmanager
def narrating(unit: str = "B") -> Iterator[Progress]:
    """Show the library's log lines, and yield a callback that draws bars on a terminal."""
    logger, handler = logging.getLogger("kerneldoctor"), _Lines()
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


def ask(question: str) -> bool:
    """With nobody there to answer, the answer is no."""
    return sys.stdin is not None and sys.stdin.isatty() and click.confirm(question, err=True)


def approval(*, yes: bool) -> Approve | None:
    """Asks before a large download, where there is someone to ask."""
    if yes or sys.stdin is None or not sys.stdin.isatty():
        return None
    return lambda label, size: ask(f"{shorten(label)} is {size / 1e6:.0f} MB. Download it, to see whether it fits?")


def consent(package: str, publishers: Sequence[SourceSpec]) -> list[SourceSpec]:
    """Ask about each publisher. With no terminal, none is allowed."""
    if sys.stdin is None or not sys.stdin.isatty():
        return []
    say(f"No official source has a {package} wheel that fits. These third parties publish some:", err=True)
    return [source for source in publishers if ask(f"  Look at the wheels of {source.publisher}?")]
