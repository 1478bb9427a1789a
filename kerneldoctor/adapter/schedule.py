"""Follows a pipeline's denoising loop through its scheduler.

The scheduler runs outside any compiled model and is told of every new run, which a model's hooks are not.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from kerneldoctor.adapter.changes import Changes
from kerneldoctor.errors import bad_input


def scheduler_of(pipeline: Any) -> Any:
    """Raises UsageError if the pipeline has none that can be followed."""
    scheduler = getattr(pipeline, "scheduler", None)
    if not all(callable(getattr(scheduler, name, None)) for name in ("set_timesteps", "step")):
        raise bad_input("a step schedule needs a pipeline whose `scheduler` has set_timesteps() and step()")
    return scheduler


class _Observed:
    """A scheduler's method that tells someone after each call. Pipelines inspect its signature, so that is kept."""

    def __init__(self, scheduler: Any, name: str, after: Callable[[dict[str, Any]], None]) -> None:
        method = getattr(scheduler, name)
        self.__wrapped__: Any = method.__wrapped__ if isinstance(method, _Observed) else method
        self.__signature__ = inspect.signature(self.__wrapped__)
        self._plain = (getattr(type(scheduler), name), scheduler)
        self._after = after

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        self._after({**dict(zip(self.__signature__.parameters, args, strict=False)), **kwargs})
        return result

    def __reduce__(self) -> tuple[object, ...]:
        """Some pipelines step a copy of their scheduler too. Its steps must not count."""
        return functools.partial, self._plain


class Steps:
    """Calls `switch` with True before a middle step, and with False before one of the first or last."""

    def __init__(self, scheduler: Any, first: int, last: int, switch: Callable[[bool], None]) -> None:
        self._scheduler, self._first, self._last, self._switch = scheduler, first, last, switch
        self._calls = 0  # of step(), in this run
        self._index = 0  # in scheduler.timesteps, of the next call

    def follow(self, changes: Changes) -> None:
        """Start observing the scheduler, until these changes are undone."""
        for name, after in (("set_timesteps", self._started), ("step", self._stepped)):
            changes.set(self._scheduler, name, _Observed(self._scheduler, name, after))

    def _started(self, arguments: dict[str, Any]) -> None:
        self._calls = self._index = 0
        self._choose()

    def _stepped(self, arguments: dict[str, Any]) -> None:
        scheduler = self._scheduler
        index = getattr(scheduler, "step_index", None)
        if not isinstance(index, int):
            index = (self._index if self._calls else self._start(arguments.get("timestep"))) + 1
        self._calls, self._index = self._calls + 1, index
        if index >= len(scheduler.timesteps):  # some pipelines loop over the same timesteps again
            self._calls = self._index = 0
        self._choose()

    def _start(self, timestep: Any) -> int:
        """Image-to-image begins part of the way in."""
        if timestep is None:
            return 0
        timesteps = torch.as_tensor(self._scheduler.timesteps).cpu()
        return int((timesteps - float(torch.as_tensor(timestep).flatten()[0])).abs().argmin())

    def _choose(self) -> None:
        order = getattr(self._scheduler, "order", 1)  # model calls in a step
        left = -(-len(self._scheduler.timesteps) // order) - self._index // order
        self._switch(self._calls // order >= self._first and left > self._last)
