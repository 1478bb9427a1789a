"""What `kerneldoctor check` printed, as text or Markdown, alone or pasted inside other text."""

from __future__ import annotations

import re
from typing import NamedTuple

from kerneldoctor.core.finding import CODES, Finding, error, unique, warning
from kerneldoctor.explainer.search import Text

_CODE = "|".join(" ".join(CODES.values()).split())
_STATUS = "ready|missing|broken|untrusted|unsupported"
_FIX = r"(?:\n {0,60}(?:- )?fix: [^\n]{0,2000})?"
_FINDING = re.compile(
    rf"\n {{0,12}}(?:- \*\*)?(error|warning|note)(?:\*\*)? [\[`]({_CODE})[\]`]:? "
    rf"([^\n]{{1,2000}}(?:\n {{4,16}}(?!fix:|error \[|warning \[|note \[|File )[^\s][^\n]{{0,400}}){{0,8}}){_FIX}"
)
_ROW = re.compile(
    rf"\n(?:\| `| {{0,8}})\w{{3,40}}(?: \+\d{{1,2}})?(?:` \| | {{2,40}})(?:{_STATUS})\b[^\n]{{0,400}}{_FIX}"
)
_LABEL = re.compile(r"\n {0,8}(?:- \*\*)?(GPU|Python|Packages)(?::\*\*)? {1,8}")
_ANSWER = re.compile(
    r"\n {0,8}(?:(?:Best|Ready|Broken) {3,5}|Use: (?:import kerneldoctor|--use-|no flag|model = ))[^\n]{0,600}"
)
_SIGNS = (
    "backend status evidence cause",
    r"ready \((?:read from files|\d{1,3} really ran)",
    *(rf"{severity} [\[\x27](?:{_CODE})[\]\x27]" for severity in ("error", "warning")),
)
_MOST = 20
_SEE = "Use the fix that the report gives under this finding."


class Printed(NamedTuple):
    """A report of `check` inside a text."""

    findings: tuple[Finding, ...]
    rest: Text  # without the findings and the table, whose remarks would pass for errors


def find_printed(text: Text) -> Printed | None:
    """The report's findings and the rest of the text; None where there is no report."""
    cleaned = text.lines
    if not text.first(*_SIGNS):
        return None
    findings: list[Finding] = []
    for match in _FINDING.finditer(cleaned):
        if match[1] != "note" and len(findings) < _MOST:
            message = " ".join(re.sub(r"\\([\\*<>\[\]|@])", r"\1", match[3]).split())
            # Anybody can write such a line, so its command is not repeated as ours.
            findings.append((error if match[1] == "error" else warning)(match[2], f"check reported: {message}", _SEE))
    rest = _LABEL.sub(r"\n\1: ", _ROW.sub("", _FINDING.sub("", _ANSWER.sub("", cleaned))))
    return Printed(unique(sorted(findings, key=lambda finding: finding.severity != "error")), Text(rest))
