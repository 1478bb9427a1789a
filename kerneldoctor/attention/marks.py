"""A mark is what a model or a thread holds to say which guard serves its calls."""

from __future__ import annotations

from typing import Any

from kerneldoctor.attention import kernels
from kerneldoctor.attention.counters import Setup, log
from kerneldoctor.attention.guard import Guard
from kerneldoctor.core.errors import KernelDoctorError


class Mark:
    """With no guard it stands for native attention. A copy or a pickle of it gets a guard of its own."""

    def __init__(self, guard: Guard | None = None) -> None:
        self._kerneldoctor = guard

    def __reduce__(self) -> tuple[Any, ...]:
        guard = self._kerneldoctor
        return (_revive, tuple(guard.setup)) if guard else (Mark, ())


def marked(setup: Setup) -> Mark:
    """A mark with a new guard. Raises KernelDoctorError."""
    return Mark(Guard(setup, lambda name: (kernels.load(name), None), kernels.load("native")))


def _revive(*fields: Any) -> Mark:
    """Pickles name this function."""
    try:
        return marked(Setup(*fields))
    except KernelDoctorError as exc:
        log_loss(fields[0], exc)
        return Mark()


def log_loss(name: str, cause: KernelDoctorError) -> None:
    """Say that a pickle's backend is not available here."""
    log.warning("a model that was saved with %s will use native attention: %s", name, cause.message)
