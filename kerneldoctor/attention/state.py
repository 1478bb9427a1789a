"""What is in force on the current thread."""

from __future__ import annotations

import sys
import threading
from typing import Any

import torch


class State:
    """The marks that serve calls which do not say what model they come from."""

    def __init__(self) -> None:
        # Each of these three is a mark, or None.
        self.dispatch: Any = None  # for dispatcher calls that name none, while a model runs
        self.sdpa: Any = None  # for SDPA calls, while a model runs
        self._kerneldoctor_sdpa: Any = None  # for SDPA calls in a block; named like the attribute of a model
        self.model: Any = None  # the innermost such model
        self.frame: Any = None  # the frame that runs it; None in compiled code
        self.outer: Any = None  # those of the model around it, and so on outwards
        self.busy = False  # inside a guard, whose own SDPA calls must not come back to it

    def enter(self, model: Any, dispatch: Any, sdpa: Any, frame: Any) -> None:
        """Begin a model's scope. Where it has no mark of its own, that of the model around it holds."""
        self.drop_interrupted()
        self.outer = (self.dispatch, self.sdpa, self.model, self.frame, self.outer)
        self.model, self.frame = model, frame
        if dispatch is not None:
            self.dispatch = dispatch
        if sdpa is not None:
            self.sdpa = sdpa

    def leave(self, model: Any) -> None:
        """End its scope, if that began: another hook may have raised first."""
        if self.model is not model:
            self.drop_interrupted()
        if self.model is model:
            self._restore()

    def drop_interrupted(self) -> None:
        """KeyboardInterrupt skips the hook that ends a scope, so end those whose frame has left the stack."""
        if torch.compiler.is_compiling():
            return
        while self.frame is not None and not _is_on_stack(self.frame):
            self._restore()

    def _restore(self) -> None:
        self.dispatch, self.sdpa, self.model, self.frame, self.outer = self.outer


def _is_on_stack(wanted: Any) -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is not None


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = State()


local = _Local()
