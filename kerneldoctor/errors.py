"""The errors that kerneldoctor raises. Each carries a finding: a code, a message and a fix."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from kerneldoctor.model.finding import Finding, error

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
