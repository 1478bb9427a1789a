"""Follows a pipeline's denoising loop through its scheduler.

The scheduler runs outside any compiled model and is told of every new run, which a model's hooks are not.
"""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from kerneldoctor.adapter import changes, targets
from kerneldoctor.adapter.changes import Changes
from kerneldoctor.adapter.patch import Config, Patch, Policy
from kerneldoctor.attention import marks
from kerneldoctor.attention.counters import Counters, Setup
from kerneldoctor.core.errors import KernelDoctorError, bad_input

_ATTRIBUTE = "_kerneldoctor_schedule"  # on the pipeline


def has_scheduler(pipeline: Any) -> bool:
    """Has it one that can be followed?"""
    scheduler = getattr(pipeline, "scheduler", None)
    return all(callable(getattr(scheduler, name, None)) for name in ("set_timesteps", "step"))


def scheduler_of(pipeline: Any) -> Any:
    """Raises UsageError if the pipeline has none that can be followed."""
    if not has_scheduler(pipeline):
        raise bad_input("a step schedule needs a pipeline whose `scheduler` has set_timesteps() and step()")
    return pipeline.scheduler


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


class _Steps:
    """Before each step, calls `notify` with how many this run has done and how many are left."""

    def __init__(self, scheduler: Any, notify: Callable[[int, int], None]) -> None:
        self._scheduler, self._notify = scheduler, notify
        self._calls = 0  # of step(), in this run
        self._index = 0  # in scheduler.timesteps, of the next call

    def follow(self, changes: Changes) -> None:
        """Start observing the scheduler, until these changes are undone."""
        for name, after in (("set_timesteps", self.started), ("step", self._stepped)):
            changes.set(self._scheduler, name, _Observed(self._scheduler, name, after))

    def started(self, arguments: dict[str, Any]) -> None:
        self._calls = self._index = 0
        self._tell()

    def _stepped(self, arguments: dict[str, Any]) -> None:
        scheduler = self._scheduler
        index = getattr(scheduler, "step_index", None)
        if not isinstance(index, int):
            index = (self._index if self._calls else self._start(arguments.get("timestep"))) + 1
        self._calls, self._index = self._calls + 1, index
        if index >= len(scheduler.timesteps):  # some pipelines loop over the same timesteps again
            self._calls = self._index = 0
        self._tell()

    def _start(self, timestep: Any) -> int:
        """Image-to-image begins part of the way in."""
        if timestep is None:
            return 0
        timesteps = torch.as_tensor(self._scheduler.timesteps).cpu()
        return int((timesteps - float(torch.as_tensor(timestep).flatten()[0])).abs().argmin())

    def _tell(self) -> None:
        order = getattr(self._scheduler, "order", 1)  # model calls in a step
        left = -(-len(self._scheduler.timesteps) // order) - self._index // order
        self._notify(self._calls // order, left)


class Schedule:
    """Kept on the pipeline, so that it passes to a new scheduler, and to a copy or a pickle."""

    def __init__(self, patches: Iterable[Patch], policy: Policy, first: int, last: int, changes: Changes) -> None:
        self._patches, self._policy, self._counts = list(patches), policy, (first, last)
        self._changes = weakref.ref(changes)  # they last as long as the report, which alone can undo them
        self._scheduler: Any = None  # the pipeline's own
        self._followed: weakref.WeakSet[Any] = weakref.WeakSet()
        for guard in (guard for patch in self._patches for guard in patch.guards() if guard.memory.sparse):
            guard.memory.sparse.find_scheduler = self._follow_running

    def attach(self, pipeline: Any) -> None:
        """Follow the pipeline's scheduler, and any that takes its place."""
        self.follow(scheduler_of(pipeline))
        if hasattr(pipeline, "__weakref__"):
            (self._changes() or Changes()).set(pipeline, _ATTRIBUTE, self)
            changes.around(type(pipeline), "__setattr__", _set_attribute)

    def follow(self, scheduler: Any) -> None:
        """Switch by this scheduler's steps."""
        self._observe(scheduler)
        self._scheduler = scheduler

    def _observe(self, scheduler: Any) -> _Steps:
        steps = _Steps(scheduler, self._at_step)
        steps.follow(self._changes() or Changes())
        self._followed.add(scheduler)
        return steps

    def _follow_running(self) -> None:
        """Another pipeline may share the model, as after `from_pipe()`. Its first call shows it, in its first step."""
        frame: Any = sys._getframe(1)
        while frame is not None:
            caller: Any = frame.f_locals.get("self") if frame.f_code.co_name == "__call__" else None
            if targets.is_pipeline(caller) and has_scheduler(caller):
                if caller.scheduler not in self._followed:
                    self._observe(caller.scheduler).started({})
                return
            frame = frame.f_back

    def follows(self, pipeline: Any) -> bool:
        """Is its scheduler the one that is followed?"""
        return getattr(pipeline, "scheduler", None) is self._scheduler

    def _at_step(self, done: int, left: int) -> None:
        first, last = self._counts
        for patch in self._patches:
            patch.at_step(done, done + left, middle=done >= first and left > last)

    def __reduce__(self) -> tuple[object, ...]:
        models = [patch.model() for patch in self._patches if patch.in_force and patch.model() is not None]
        configs = [(*setup[:2], dispatched, *setup[2:]) for setup, dispatched in self._policy.configs]
        policy = configs, self._policy.patch_sdpa, self._policy.patch_if_needed
        return _revive, (models, self._scheduler, *policy, *self._counts)


def _revive(
    models: Sequence[Any], scheduler: Any, configs: Sequence[Any], sdpa: bool, if_needed: bool, first: int, last: int
) -> Schedule | None:
    """Pickles name this function."""
    policy, changes = (
        Policy([Config(Setup(*fields[:2], *fields[3:]), fields[2]) for fields in configs], sdpa, if_needed, Counters()),
        Changes(),
    )
    patches = [Patch(type(model).__name__, model, policy) for model in models]
    try:
        for patch in patches:
            patch.put(changes)
    except KernelDoctorError as exc:
        for patch in patches:
            patch.clear(changes)
        marks.log_loss("a step schedule", exc)
        return None
    schedule = Schedule(patches, policy, first, last, changes)
    schedule.follow(scheduler)
    return schedule


def _set_attribute(method: Callable[..., None], pipeline: Any, name: str, value: Any) -> None:
    method(pipeline, name, value)
    schedule = vars(pipeline).get(_ATTRIBUTE)
    if name == "scheduler" and schedule is not None and has_scheduler(pipeline):  # else the report says that it is gone
        schedule.follow(value)
