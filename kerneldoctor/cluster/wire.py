"""What ranks tell each other, to and from bytes. The store has no passwords, so all of it is read as mere text."""

from __future__ import annotations

import json
import os
import re
import zlib
from typing import Any, NamedTuple

from kerneldoctor.core.environment import Python
from kerneldoctor.core.finding import CODES, Finding
from kerneldoctor.core.report import GroupedReport
from kerneldoctor.core.serial import from_json, to_json
from kerneldoctor.core.text import printable, redact
from kerneldoctor.rules import fixes
from kerneldoctor.rules.groups import Summary

_SHELL = Python(shell="cmd" if os.name == "nt" else "posix")
_LARGEST = 32 << 20
_KNOWN_CODES = frozenset(" ".join(CODES.values()).split())


class Record(NamedTuple):
    """What one rank has to say so far."""

    host: str
    node: int | None = None
    neighbours: tuple[int, ...] = ()
    summary: Summary | None = None
    final: bool = False


def pack(value: Record | GroupedReport) -> bytes:
    """Compressed JSON."""
    return zlib.compress(json.dumps(to_json(value, commands=True), separators=(",", ":")).encode())


def unpack_record(data: bytes) -> Record:
    """Raises ValueError."""
    document = _document(data)
    record = from_json(Record, document)
    if record.summary is None:
        return record
    return record._replace(summary=summary_of(document["summary"]))


def unpack_report(data: bytes) -> GroupedReport:
    """Raises ValueError."""
    document = _document(data)
    report = from_json(GroupedReport, document)
    groups = []
    for group, row in zip(report.groups, document["groups"], strict=True):
        groups.append(group._replace(findings=_findings(row["findings"])))
    return report._replace(findings=_findings(document["findings"]), groups=tuple(groups))


def summary_of(document: Any) -> Summary:
    """From the JSON of one, with its commands. Raises ValueError."""
    return from_json(Summary, document)._replace(findings=_findings(document.get("findings", [])))


def _document(data: bytes) -> Any:
    try:
        return _as_text(json.loads(zlib.decompressobj().decompress(data, _LARGEST)))
    except (zlib.error, RecursionError) as exc:
        raise ValueError(str(exc)) from None


def _as_text(value: Any) -> Any:
    """Each string stays on one line, where it cannot pass for a line of the report's own."""
    if isinstance(value, dict):
        return {_as_text(name): _as_text(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    if isinstance(value, str):
        return redact(printable(re.sub(r"[\r\n\u2028\u2029]+", " ", value)))
    return value


def _findings(rows: list[dict[str, Any]]) -> tuple[Finding, ...]:
    """A command is spelled anew from its words, so that a shell takes each as one word."""
    found = []
    for row in rows:
        finding = from_json(Finding, row)
        if finding.code not in _KNOWN_CODES:  # as from a later release
            finding = finding._replace(code="unknown")
        if row.get("command"):
            words = from_json(tuple[str, ...], row["command"], "command")
            finding = finding._replace(fix=fixes.command(_SHELL, *words))
        found.append(finding)
    return tuple(found)
