"""The errors that kerneldoctor raises. Each carries a finding: a code, a message and a fix."""

from __future__ import annotations

import functools
import inspect
import itertools
import signal
import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TypeVar, cast

from kerneldoctor.core.finding import Finding, error

Function = TypeVar("Function", bound=Callable[..., Any])
_CALLBACKS = ("progress", "confirm", "consent", "approve", "vouch")


class KernelDoctorError(Exception):
    """The answer is no. `findings` holds this error's own finding first, then any that support it."""

    def __init__(self, code: str, message: str, fix: str = "", more: Iterable[Finding] = ()) -> None:
        self.finding = error(code, message, fix)
        self.code, _, self.message, self.fix = self.finding
        self.findings = (self.finding, *more)
        super().__init__(self.message)

    @staticmethod
    def of(findings: Iterable[Finding]) -> KernelDoctorError:
        """An error led by the gravest of these findings."""
        first, *rest = sorted(findings, key=lambda finding: finding.severity != "error")
        made = KernelDoctorError(first.code, first.message, first.fix, rest)
        made.finding = made.finding.about(**first.facts._asdict())
        made.findings = (made.finding, *rest)
        return made

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.code, self.message, self.fix, self.findings[1:])


class UsageError(KernelDoctorError, ValueError):
    """Bad usage or unreadable input: exit status 2."""


def bad_input(message: str, fix: str = "") -> UsageError:
    """The error for an argument, variable or file that cannot be used."""
    return UsageError("bad-input", message, fix)


class CallbackRaised(BaseException):
    """Carries the exception of a caller's callback past our own handlers, which treat it like Ctrl-C."""

    def __init__(self, raised: Exception, owner: object) -> None:
        self.raised, self.owner = raised, owner


def with_callbacks(function: Function) -> Function:
    """What a callback raises leaves this function as it is, and is never taken for a failure of ours."""

    @functools.wraps(function)
    def outer(*args: Any, **options: Any) -> Any:
        def call(callback: Callable[..., Any], *given: Any) -> Any:
            try:
                return callback(*given)
            except Exception as exc:
                raise CallbackRaised(exc, call) from None

        options.update({name: functools.partial(call, options[name]) for name in _CALLBACKS if options.get(name)})
        try:
            return function(*args, **options)
        except CallbackRaised as carrier:
            if carrier.owner is not call:
                raise
            raised = carrier.raised
        raise raised

    return cast(Function, outer)


def is_the_apps(exc: BaseException) -> bool:
    """Was it raised by a signal handler, or thrown into this thread from outside, as by the app's time limit?

    Then it is no fault of the code that it interrupted, and must not be swallowed.
    """
    frames = [frame for frame, _ in traceback.walk_tb(exc.__traceback__)]
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    for caller, frame in itertools.pairwise(frames):
        if frame.f_code in handlers or _was_handed(frame, caller):
            return True
    return _is_foreign(exc, frames)


def _was_handed(frame: FrameType, caller: FrameType) -> bool:
    """A handler gets the frame that it interrupts. That shows one which is wrapped, or has removed itself."""
    names, rest, _, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in names]
    if rest and isinstance(values.get(rest), tuple):
        given += values[rest]
    return any(value is caller for value in given)


def _is_foreign(exc: BaseException, frames: list[FrameType]) -> bool:
    """Is its class from a package that was not running? Compiled code has no frames, and raises RuntimeErrors."""
    if isinstance(exc, RuntimeError):
        return False
    running = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames}
    home = type(exc).__module__.partition(".")[0]
    return home not in running | sys.stdlib_module_names | {"torch", "kerneldoctor"}
