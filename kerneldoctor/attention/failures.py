"""What becomes of an exception during a kernel's call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from kerneldoctor.attention.limits import Refusal
from kerneldoctor.model.text import shorten
from kerneldoctor.system import interrupts

_MAX_KINDS = 4096  # a server that sees every prompt length must not grow for ever
_GROWTH = 8  # of the pause, with each failure in a row


class WrongShape(Exception):
    """The kernel answered, but not with what attention returns."""


def out_of_memory(exc: Exception) -> bool:
    """Torch's, triton's and the CPU allocator's ways to say so."""
    text = str(exc).lower()
    in_words = "out of memory" in text or "can't allocate memory" in text
    return in_words or isinstance(exc, (MemoryError, torch.cuda.OutOfMemoryError))


def is_the_kernels(exc: Exception) -> bool:
    """Not if it is the app's own, nor if gradient checkpointing ends a replay with it."""
    return type(exc).__module__ != "torch.utils.checkpoint" and not interrupts.is_the_apps(exc)


def recoverable(exc: Exception) -> bool:
    """May native attention take over? It needs more memory, not less."""
    return is_the_kernels(exc) and not out_of_memory(exc)


def describe(exc: Exception) -> Refusal:
    """The reason to give for it."""
    if isinstance(exc, WrongShape):
        return Refusal("wrong-output", "what it returned does not have the query's shape and dtype")
    return Refusal("error", f"it raised {type(exc).__name__}: {shorten(str(exc), 300)}")


def keep(kinds: dict[Any, Any], kind: object, value: object) -> None:
    """Add to a table of kinds of call, which stays bounded."""
    if len(kinds) >= _MAX_KINDS:
        kinds.clear()
    kinds[kind] = value


@dataclass
class _Pause:
    why: Refusal
    length: int
    left: int


class Failures:
    """A kind of call that failed is tried again after 1, 8, 64 and more calls, since an error may pass."""

    def __init__(self) -> None:
        self.pauses: dict[object, _Pause] = {}

    def pause(self, kind: object) -> Refusal | None:
        """Why this call is to be left to native attention, if it is."""
        pause = self.pauses.get(kind)
        if pause is None or pause.left <= 0:
            return None
        pause.left -= 1
        return pause.why

    def add(self, kind: object, exc: Exception) -> Refusal:
        """Begin a pause, longer than the one before."""
        before = self.pauses.get(kind)
        length = before.length * _GROWTH if before else 1
        why = describe(exc)
        keep(self.pauses, kind, _Pause(why, length, length))
        return why

    def clear(self, kind: object) -> None:
        """It has worked."""
        self.pauses.pop(kind, None)
