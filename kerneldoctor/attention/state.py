"""What is in force on the current thread."""

from __future__ import annotations

import sys
import threading
from typing import Any

import torch


class State:
    def __init__(self) -> None:
        # Each of these three is a mark, or None.
        self.dispatch: Any = None  # for dispatcher calls that name none, while a model runs
        self.sdpa: Any = None  # for SDPA calls, while a model runs
        self._kerneldoctor_sdpa: Any = None  # for SDPA calls in a block; named like the attribute of a model
        self.frame: Any = None  # the frame that runs that model
        self.busy = False  # inside a guard, whose own SDPA calls must not come back to it

    def model_is_running(self) -> bool:
        """KeyboardInterrupt skips the hook that ends a model's scope, so look for its frame on the stack."""
        if torch.compiler.is_compiling() or self.frame is None:
            return True
        frame: Any = sys._getframe(1)
        while frame is not None and frame is not self.frame:
            frame = frame.f_back
        if frame is None:
            self.dispatch = self.sdpa = self.frame = None
        return frame is not None


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = State()


local = _Local()
