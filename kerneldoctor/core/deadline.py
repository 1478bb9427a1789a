"""How long a server may take: a least speed for every transfer, and inside an app one deadline for them all."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from typing import TypeVar

from kerneldoctor.core.settings import app_deadline

T = TypeVar("T")
_LEAST_SPEED = 16 << 10  # bytes a second
TOO_SLOW = f"stalled: it sent less than {_LEAST_SPEED >> 10} KiB a second"
_started: ContextVar[float | None] = ContextVar("started", default=None)


@contextlib.contextmanager
def deadline() -> Iterator[None]:
    """Start the time that all waits for servers and locks in this block have together."""
    token = _started.set(time.monotonic())
    try:
        yield
    finally:
        _started.reset(token)


def time_left() -> float:
    """Seconds until the deadline; infinite where there is none, and negative once it has passed."""
    started = _started.get()
    if started is None:
        return math.inf
    return started + app_deadline() - time.monotonic()


def too_late() -> str:
    """What to say of a transfer that the deadline ended, after its name."""
    return f"did not finish within the {app_deadline():g} s that KERNELDOCTOR_DEADLINE gives an app's start"


def in_background(work: Callable[[], T]) -> Future[T]:
    """A daemon thread, so that a server that drips bytes for ever cannot keep the process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as exc:  # handed to whoever asks for the result
            future.set_exception(exc)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()  # with the deadline
    return future


class Pace:
    """Judges a transfer by its mean speed over each stretch of `window` seconds."""

    def __init__(self, window: float) -> None:
        self._window = window
        self._since, self._had = time.monotonic(), 0

    def is_too_slow(self, received: int) -> bool:
        """`received` counts the bytes from the start."""
        waited = time.monotonic() - self._since
        if waited < self._window:
            return False
        if received - self._had < _LEAST_SPEED * waited:
            return True
        self._since, self._had = time.monotonic(), received
        return False
