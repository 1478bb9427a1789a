"""What the commands answer. Each is one JSON document."""

from __future__ import annotations

from typing import Any, NamedTuple

from kerneldoctor.model.environment import Environment, Package
from kerneldoctor.model.finding import Finding, Verdict
from kerneldoctor.model.plan import Rejection, Step
from kerneldoctor.model.serial import to_json

SCHEMA = 1


def document(report: tuple[Any, ...]) -> dict[str, Any]:
    """The JSON document of any report."""
    return {"schema": SCHEMA, **to_json(report)}


class CheckReport(NamedTuple):
    ok: bool
    findings: tuple[Finding, ...]  # all of them, root causes first
    backends: tuple[Verdict, ...]
    environment: Environment


class InstallReport(NamedTuple):
    ok: bool
    findings: tuple[Finding, ...] = ()
    steps: tuple[Step, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    backends: tuple[Verdict, ...] = ()
    changed: bool = False


class DownloadReport(NamedTuple):
    ok: bool
    findings: tuple[Finding, ...] = ()
    steps: tuple[Step, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    requirements: str | None = None  # the file that was written


class InspectReport(NamedTuple):
    ok: bool
    findings: tuple[Finding, ...]
    package: Package | None = None


class UndoReport(NamedTuple):
    ok: bool
    findings: tuple[Finding, ...] = ()
    removed: tuple[str, ...] = ()
    restored: tuple[str, ...] = ()
