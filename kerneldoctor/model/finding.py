"""Findings, and the verdict that they add up to."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from kerneldoctor.model.text import printable, redact

Severity = Literal["error", "warning", "note"]
Status = Literal["ready", "missing", "broken", "untrusted", "unsupported"]
Evidence = Literal["files", "ran", "ran-on-assumed-gpu"]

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
    "general": "bad-input store-damaged unknown advice",
}


class Command(str):
    """A kerneldoctor command as it is pasted, which also knows its words."""

    argv: tuple[str, ...] = ()


class Finding(NamedTuple):
    """One thing that was found. `fix` is a command to paste where there is one, else a sentence."""

    code: str
    severity: Severity
    message: str
    fix: str = ""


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
    return _finding("error", code, message, fix)


def warning(code: str, message: str, fix: str = "") -> Finding:
    return _finding("warning", code, message, fix)


def note(code: str, message: str, fix: str = "") -> Finding:
    return _finding("note", code, message, fix)


def errors(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def unique(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(dict.fromkeys(findings))
