"""The last look at the fixes: does each command reach the Python that failed?"""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from kerneldoctor.core.environment import Environment
from kerneldoctor.core.finding import CODES, Command, Finding, note
from kerneldoctor.explainer.case import Case
from kerneldoctor.explainer.facts.gather import Facts
from kerneldoctor.explainer.fixes import OLDEST_PYTHON, python_too_old, to_native
from kerneldoctor.rules import fixes, steps

_UNNAMED = "the text does not name the Python that failed, so these commands may reach another one"
_HOW = (
    "Add --python PATH to kerneldoctor's commands, and put PATH in place of python in pip's. "
    "PATH is the Python that runs the app; --python also takes its venv, or ComfyUI's folder."
)


def aimed(case: Case, findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """The findings, with last notes where it is left to the user to aim their commands."""
    if case.facts.complete:
        return steps.without_failed(case.env, findings)
    found = [finding._replace(fix=_usable(case, finding.fix)) for finding in findings]
    if case.env.python.os is None and any(_installs_triton(finding) for finding in found):
        found.append(
            note("advice", "the text does not name the system", "On Windows, triton is called triton-windows.")
        )
    if not case.env.python.foreign and any(_needs_python(finding.fix) for finding in found):
        found.append(note("advice", _UNNAMED, _HOW))
    return tuple(found)


def next_command(env: Environment, first: Finding) -> tuple[str, ...] | None:
    """The kerneldoctor command that mends this finding, if a script may run it."""
    if Facts(env).complete and first.code in CODES["binary"].split() and steps.can_help(env, first.facts.package):
        return fixes.own(env, "fix").argv
    if isinstance(first.fix, Command) and first.fix.verb == "uninstall":
        return first.fix.argv
    return steps.words(steps.unattended(first))


def _installs_triton(finding: Finding) -> bool:
    return any(re.fullmatch(r"triton(?:[<>=].*)?", word) for word in finding.command or ())


def _needs_python(fix: str) -> bool:
    if not isinstance(fix, Command):
        return False
    return "pip" in fix.argv or fix.verb not in (None, "trust")


def _usable(case: Case, fix: str) -> str:
    if not isinstance(fix, Command):
        return fix
    if fix.ours and python_too_old(case):
        needs = f"kerneldoctor needs Python {OLDEST_PYTHON} or later, and this is {case.env.python.version}"
        return f"{needs}. Install the app again with a newer Python. Until then: {to_native(case)}"
    if fix.ours or not any(word.startswith("~/") for word in fix.argv):
        return fix
    # A notebook shortens the home folder, and a shell expands that only outside quotes.
    words = (f"~/{shlex.quote(word[2:])}" if word.startswith("~/") else shlex.quote(word) for word in fix.argv)
    spelled = Command(" ".join(words))
    spelled.argv = fix.argv
    return spelled
