"""`check` for a bug report."""

from __future__ import annotations

import getpass
import os
import re
import socket

from kerneldoctor import __version__
from kerneldoctor.cli.overview import gpu_status, machine_lines
from kerneldoctor.core.report import CheckReport


def render(report: CheckReport) -> str:
    """The report as Markdown, with no user or host name."""
    lines = [f"### kerneldoctor {__version__}", ""]
    lines += [f"- **{label}:** {_inert(text)}" for label, text in machine_lines(report.environment)]
    lines += [f"- `{name}={_code(value)}`" for name, value in report.environment.variables.items()]
    faults = [finding for finding in report.findings if finding.severity != "note"]
    if faults:
        lines += ["", "#### Findings", ""]
        for finding in faults:
            lines.append(f"- **{finding.severity}** `{finding.code}`: {_inert(finding.message)}")
            lines += [f"  - fix: `{_code(finding.fix)}`"] if finding.fix else []
    if report.gpus:
        lines += ["", "| GPU | status | best |", "|---|---|---|"]
        lines += [f"| {_inert(row.name)} | {gpu_status(row)} | `{row.best}` |" for row in report.gpus]
    heads = ["backend", "status", *(_inert(row.name) for row in report.gpus), "evidence", "cause"]
    lines += ["", f"| {' | '.join(heads)} |", "|---" * len(heads) + "|"]
    for place, verdict in enumerate(report.backends):
        statuses = " | ".join([verdict.status, *(row.backends[place].status for row in report.gpus)])
        codes = ", ".join(dict.fromkeys(finding.code for finding in verdict.findings))
        lines.append(f"| `{_code(verdict.name)}` | {statuses} | {verdict.evidence} | {_inert(codes)} |")
    return "\n".join(lines)


def _code(text: str) -> str:
    return " ".join(anonymous(text).replace("`", "'").split())


def _inert(text: str) -> str:
    return re.sub(r"([\\*<>\[\]|@])", r"\\\1", " ".join(anonymous(text).split()))


def anonymous(text: str) -> str:
    """Without the home folder, the user's name or the host's."""
    home = os.path.expanduser("~")
    if len(home) > 1:
        text = re.sub(rf"(?<![\w./-]){re.escape(home)}(?![\w.-])", "~", text)
    text = re.sub(r"(?i)(/home/|/Users/|\\Users\\)[^/\\\n'\"]+", r"\1USER", text)
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = ""
    host = socket.gethostname()
    names = {
        name.lower(): word for name, word in ((host, "HOST"), (host.partition(".")[0], "HOST"), (user, "USER")) if name
    }
    pattern = re.compile(rf"(?i)(?<![a-z0-9])({'|'.join(map(re.escape, names)) or '(?!)'})(?![a-z0-9])")
    # Only within paths: a user may well be called "torch".
    words = re.split(r"(\s+)", text)
    return "".join(pattern.sub(lambda m: names[m[0].lower()], w) if re.search(r"[/\\]", w) else w for w in words)
