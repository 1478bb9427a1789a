"""Findings, and the verdict that they add up to."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from kerneldoctor.core.text import printable, redact

if TYPE_CHECKING:
    from kerneldoctor.core.environment import Package

Severity = Literal["error", "warning", "note"]
Status = Literal["ready", "unknown", "missing", "broken", "untrusted", "unsupported"]
USABLE = ("ready", "unknown")  # nothing is known to stand in the way
Evidence = Literal["files", "ran", "ran-on-assumed-gpu"]
# When it showed, or will: in a source's listing, on loading a backend, on calling it, or on importing any model.
Stage = Literal["listing", "load", "run", "models"]

CODES = {
    "machine": "no-gpu wrong-vendor gpu-unsupported driver-too-old runtime-too-old",
    "torch": "torch-missing torch-cpu-only torch-lacks-arch torch-too-old cudnn-mismatch",
    "package": "package-missing package-too-old package-damaged package-clash dependency-missing "
    "dependency-conflict import-failed api-drift",
    "binary": "torch-mismatch cxx-abi-mismatch cuda-mismatch arch-missing known-bad-build",
    "wheel": "no-wheel wheel-tag-mismatch bad-wheel source-build source-unreachable source-consent unverified-wheel",
    "triton": "triton-missing triton-mismatch triton-toolchain",
    "Hub": "hub-untrusted hub-no-variant hub-unreachable hub-tampered",
    "call": "mask-unsupported dtype-unsupported head-dim-unsupported call-unsupported wrong-output no-effect",
    "install": "install-refused install-failed install-interrupted restart-needed undo-refused",
    "cluster": "rank-missing rank-failed",
    "general": "bad-input store-damaged unknown advice",
}


class Action(NamedTuple):
    """A command as data. `rules/fixes.py` makes it, changes it and renders it."""

    program: tuple[str, ...]  # the words that start kerneldoctor, or all the words of another program's command
    verb: str | None = None  # kerneldoctor's command, such as "install"
    args: tuple[str, ...] = ()  # what it acts on
    options: tuple[str, ...] = ()  # for which Python, GPU and app, and from which sources
    shell: str = "posix"

    @property
    def argv(self) -> tuple[str, ...]:
        """All of its words."""
        return (*self.program, *filter(None, [self.verb]), *self.args, *self.options)

    def has(self, *flags: str) -> bool:
        """Is any of these among its arguments or options?"""
        return any(word in flags for word in (*self.args, *self.options))


class Command(str):
    """An `Action` as it is pasted."""

    action: Action

    @property
    def argv(self) -> tuple[str, ...]:
        """Its words, without quotes."""
        return self.action.argv

    @property
    def verb(self) -> str | None:
        """Which of kerneldoctor's commands it runs, if any."""
        return self.action.verb


class Facts(NamedTuple):
    """What a finding is about, for code to act on. Its message is for people alone."""

    package: str | None = None
    path: str | None = None  # a file of that package
    stage: Stage | None = None
    predicate: str | None = None  # what the message says of that package or file, without naming it
    cause: Finding | None = None  # the finding that this one follows from


class _Text(NamedTuple):
    code: str
    severity: Severity
    message: str
    fix: str = ""


class Finding(_Text):
    """One thing that was found. `fix` is a command to paste where there is one, else a sentence.

    It is a tuple of those four. Its facts take no part in comparisons or in JSON.
    """

    @property
    def facts(self) -> Facts:
        """Empty for a finding that was read from a file."""
        facts: Facts = vars(self).get("_facts", Facts())
        return facts

    @property
    def command(self) -> tuple[str, ...] | None:
        """The words of the fix, where that is a command."""
        return self.fix.argv if isinstance(self.fix, Command) else None

    def runs(self, verb: str, *args: str) -> bool:
        """Is the fix this kerneldoctor command? With `args`, it must have just those arguments."""
        return isinstance(self.fix, Command) and self.fix.verb == verb and args in ((), self.fix.action.args)

    @property
    def identity(self) -> tuple[str, str]:
        """Equal for two reports of one thing, whatever their severity and fix."""
        return self.code, self.message

    def about(self, **facts: Any) -> Finding:
        """A copy with these facts added."""
        copy = Finding(*self)
        vars(copy)["_facts"] = self.facts._replace(**facts)
        return copy

    def _replace(self, **changes: Any) -> Finding:
        return Finding(*super()._replace(**changes)).about(**self.facts._asdict())


class Verdict(NamedTuple):
    """A backend's status, why, and whether that was read from files or a kernel really ran."""

    name: str
    status: Status
    findings: tuple[Finding, ...] = ()
    evidence: Evidence = "files"


def _finding(severity: Severity, code: str, message: str, fix: str) -> Finding:
    clean = fix if isinstance(fix, Command) else redact(printable(fix))  # a Command is made of clean words
    return Finding(code, severity, redact(printable(message)), clean)


def error(code: str, message: str, fix: str = "") -> Finding:
    """Something that stands in the way. Its text is made safe to show."""
    return _finding("error", code, message, fix)


def warning(code: str, message: str, fix: str = "") -> Finding:
    """Something that may stand in the way."""
    return _finding("warning", code, message, fix)


def note(code: str, message: str, fix: str = "") -> Finding:
    """Something that only informs."""
    return _finding("note", code, message, fix)


def errors(findings: Iterable[Finding]) -> list[Finding]:
    """Those that stand in the way."""
    return [finding for finding in findings if finding.severity == "error"]


def outages(findings: Iterable[Finding]) -> list[Finding]:
    """Those of a source that did not answer. What it has is unknown, so a failure beside one proves nothing."""
    return [finding for finding in findings if finding.code in ("source-unreachable", "hub-unreachable")]


def unique(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Each once, in the order of first mention."""
    return tuple(dict.fromkeys(findings))


class Subject(NamedTuple):
    """A package, or one of its files. Each `predicate` completes a sentence that begins with it."""

    name: str
    version: str
    path: str | None = None

    @staticmethod
    def of(package: Package, path: str | None = None) -> Subject:
        """This package, or with a path that file of it."""
        return Subject(package.name, package.version, path)

    @property
    def label(self) -> str:
        """As a message names it."""
        whole = f"{self.name} {self.version}"
        return f"{whole} ({self.path})" if self.path else whole

    def error(self, code: str, predicate: str, fix: str = "") -> Finding:
        """An error that says this of it."""
        made = error(code, f"{self.label} {predicate}", fix)
        return made.about(package=self.name, path=self.path, predicate=redact(printable(predicate)))

    def warning(self, code: str, predicate: str, fix: str = "") -> Finding:
        """A warning that says this of it."""
        return self.error(code, predicate, fix)._replace(severity="warning")

    def note(self, code: str, predicate: str, fix: str = "") -> Finding:
        """A note that says this of it."""
        return self.error(code, predicate, fix)._replace(severity="note")
