"""Wheels that are on offer, and the plan that is made from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from kerneldoctor.core.environment import Package
from kerneldoctor.core.finding import Finding

Progress = Callable[[str, int, int | None], None]  # what, how far, and of how much
Approve = Callable[[str, int], bool]  # may this file, of so many bytes, be downloaded?
HEADERS = "python-headers"  # the name of the step that adds them
NODE = "comfyui-node"  # likewise


class Candidate(NamedTuple):
    """A wheel as its source lists it. pip lists only versions, so its candidates have no file name or URL yet."""

    name: str
    version: str
    source: str
    filename: str = ""
    url: str = ""
    sha256: str | None = None
    size: int | None = None
    requires_python: str | None = None
    rank: int = 0  # the source's place in the order; wheelhouses are 0
    needs_hash: bool = False  # it may be taken only with a published hash
    named: bool = False  # the user gave this very file, so its content alone decides

    @property
    def label(self) -> str:
        """As a message names it."""
        return self.filename or f"{self.name} {self.version}"


class Wheel(NamedTuple):
    """A candidate that has been fetched and read."""

    candidate: Candidate
    path: str
    sha256: str
    package: Package


class Step(NamedTuple):
    """One distribution that an install adds or replaces, or Python's headers, or the ComfyUI node."""

    name: str
    version: str
    url: str
    sha256: str
    source: str = ""
    replaces: str | None = None  # the installed version that it takes the place of


class Headers(NamedTuple):
    """Python's headers and import libraries, checked and ready on disk."""

    step: Step
    folders: Mapping[str, str]  # where each belongs, and where it lies now


class BuiltFor(NamedTuple):
    """The torch that a build says it is for."""

    torch: str  # 2.13, or 2.9.1
    and_later: bool = False
    cuda: str | None = None  # 12.8, or 12 alone


class Rejection(NamedTuple):
    """A wheel that was turned down, and why."""

    candidate: str
    source: str
    reasons: tuple[Finding, ...]
    built_for: BuiltFor | None = None


class Plan(NamedTuple):
    """The wheels to install, or why there are none."""

    wheels: tuple[Wheel, ...] = ()  # dependencies first
    rejected: tuple[Rejection, ...] = ()
    findings: tuple[Finding, ...] = ()
    failed: str | None = None  # the kernel package for which there is no plan, or HEADERS
    headers: Headers | None = None
    second_best: tuple[str, ...] = ()  # kernel packages of which another source may have a later release
