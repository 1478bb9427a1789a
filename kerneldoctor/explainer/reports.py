"""kerneldoctor's own reports inside a text: a saved `check --json`, or what `check` printed.

Anybody can write such a report, so no command is taken from one, whole or in part.
"""

from __future__ import annotations

import json
import re
from itertools import islice
from typing import Any, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core.environment import App, Environment, HubKernel, Python
from kerneldoctor.core.errors import bad_input
from kerneldoctor.core.finding import CODES, Finding, error, unique, warning
from kerneldoctor.core.report import SCHEMA, CheckReport
from kerneldoctor.core.serial import from_json
from kerneldoctor.core.text import shorten
from kerneldoctor.explainer.interpreter import is_python
from kerneldoctor.explainer.text import Text, without_prefixes
from kerneldoctor.hub import local, trust
from kerneldoctor.rules import apps, fixes
from kerneldoctor.rules.machine import with_rocm_gpu

_PACKAGER = r"conda|uv|(?:sudo )?(?:apt-get|dnf|zypper)"
# Where no quotes guard them.
_IN_SENTENCES = ("version", "shadowed_by", "cudnn_shadow", "base_python", "launcher", "checkout", "location")
_LAUNCH = r'"?([^"]+?\.exe|python)"?(?: -[sIBu])* "?[\w .:\\/-]+\.py"?(?: [\w.:=,\\/-]+)*'
_KEYS = "|".join(("schema", *CheckReport._fields))  # a tool that passed the report on may have put any of them first
_START = re.compile(rf'\{{\s{{0,200}}"(?:{_KEYS})"\s{{0,9}}:')
_TRIES = 20
_AGAIN = "Save it again with kerneldoctor check --json."
_CODE = "|".join(" ".join(CODES.values()).split())
_STATUS = "ready|missing|broken|untrusted|unsupported"
_FIX = r"(?:\n {0,60}(?:- )?fix: [^\n]{0,2000})?"
_FINDING = re.compile(
    rf"\n {{0,12}}(?:- \*\*)?(error|warning|note)(?:\*\*)? [\[`]({_CODE})[\]`]:? "
    rf"([^\n]{{1,2000}}(?:\n {{4,16}}(?!fix:|error \[|warning \[|note \[|File )[^\s][^\n]{{0,400}}){{0,8}}){_FIX}"
)
_MARK = "[\u2713\u2717\u2022!?+x*]"
_SEVERITIES = {"\u2717": "error", "x": "error", "!": "warning"}
_MARKED_FINDING = re.compile(
    rf"\n( {{0,12}})({_MARK}) (\[(?:{_CODE})\] [^\n]{{1,2000}}(?:\n\1  (?!fix:|File )\S[^\n]{{0,400}}){{0,20}})"
    r"(?:\n\1  fix: [^\n]{0,2000}(?:\n\1 {4,7}\S[^\n]{0,400}){0,20})?"
)
_MARKED_LABEL = re.compile(
    rf"\n {{0,8}}{_MARK} (Best|Ready|Unknown|Broken|App|GPU|Python|Packages) {{2,7}}"
    r"([^\n]{1,2000}(?:\n {12,22}\S[^\n]{0,400}){0,20})"
)
_ROW = re.compile(
    rf"\n(?:\| `| {{0,8}}(?:{_MARK} )?)\w{{3,40}}(?: \+\d{{1,2}})?"
    rf"(?:` \| | {{2,40}})(?:{_STATUS})\b[^\n]{{0,400}}{_FIX}"
)
_LABEL = re.compile(r"\n {0,8}(?:- \*\*)?(GPU|Python|Packages)(?::\*\*)? {1,8}")
_ANSWER = re.compile(
    r"\n {0,8}(?:(?:Best|Ready|Unknown|Broken) {3,5}|Use: (?:import kerneldoctor|--use-|no flag|model = "
    r"|[^\n]{0,300}kerneldoctor run ))[^\n]{0,600}"
)
_SIGNS = (
    "backend status evidence cause",
    r"ready \((?:read from files|\d{1,3} really ran)",
    *(rf"{severity} [\[\x27](?:{_CODE})[\]\x27]" for severity in ("error", "warning")),
)
_MOST = 20
_SEE = "Use the fix that the report gives under this finding, or else its last line."


class SavedReport(NamedTuple):
    """A saved `check --json` inside a text."""

    env: Environment
    named: tuple[str, ...]  # the backends that the check was asked about; none for a bare one
    rest: str  # the text around the document


class PrintedReport(NamedTuple):
    """A report of `check` inside a text."""

    findings: tuple[Finding, ...]
    rest: Text  # without the findings and the table, whose remarks would pass for errors


def find_saved(text: str, *, last_try: bool = False) -> SavedReport | None:
    """On the last try, a document that does not parse is refused: read as a log, its notes would pass for errors."""
    if '"environment"' not in text or '"dispatcher"' not in text:
        return None
    saved = _first_in(text) or _first_in(text := without_prefixes(f"\n{text}"))
    if saved is None and last_try and _START.search(text):
        raise bad_input("the saved report is not valid JSON: it was cut short or edited", _AGAIN)
    return saved


def _first_in(text: str) -> SavedReport | None:
    for start in islice(_START.finditer(text), _TRIES):
        window = text[start.start() :]
        try:
            # Line breaks mean nothing in JSON, and a terminal may have put some inside its strings.
            document, size = json.JSONDecoder(object_hook=_without_fix).raw_decode(
                window.replace("\n", "").replace("\r", "")
            )
        except (ValueError, RecursionError):
            continue
        if isinstance(document.get("environment"), dict) and "dispatcher" in document["environment"]:
            if document.get("schema", SCHEMA) != SCHEMA:
                message = f"the saved report has schema {shorten(repr(document['schema']), 20)}, not {SCHEMA}"
                raise bad_input(message, "Upgrade kerneldoctor.")
            env = _sanitised(with_rocm_gpu(_environment(document["environment"])))
            if "app" not in document["environment"]:  # 0.1.0 knew only diffusers
                env = apps.with_app(
                    env, App("comfyui" if env.python.installer == "embedded" else apps.detect(env.versions))
                )
            rest = text[: start.start()] + "\n" + text[start.start() + _with_breaks(window, size) :]
            return SavedReport(env, _named(document, env), rest)
    return None


def _environment(value: object) -> Environment:
    try:
        env = from_json(Environment, value)
        # The rules rely on these, and no probe writes anything else.
        if not env.dispatcher.names:
            raise ValueError("it lists no backend")
        if any(name != package.name for name, package in env.packages.items()):
            raise ValueError("a package is listed under another's name")
        if re.search(r"[0-9]{200}", json.dumps(value)):
            raise ValueError("a number is too long")
    except ValueError as fault:
        message = f"the saved report is damaged: {shorten(str(fault), 200)}"
        raise bad_input(message, _AGAIN) from None
    return env


def _with_breaks(window: str, size: int) -> int:
    """The length of the start of `window` that has `size` characters besides its line breaks."""
    for line in re.finditer(r"[^\r\n]+", window):
        size -= len(line[0])
        if size <= 0:
            return line.end() + size
    return len(window)


def _named(document: dict[str, Any], env: Environment) -> tuple[str, ...]:
    rows = document.get("backends")
    names = [row.get("name") for row in rows if isinstance(row, dict)] if isinstance(rows, list) else []
    named = tuple(dict.fromkeys(name for name in names if isinstance(name, str)))
    return () if set(named) >= set(map(catalogue.from_diffusers, env.dispatcher.names)) else named


def _without_fix(fields: dict[str, Any]) -> dict[str, Any]:
    """For each object of the JSON. Its text stays on one line, where it cannot pass for a line of ours."""
    if "severity" in fields:
        fields.pop("fix", None)
    for name in _IN_SENTENCES:
        if isinstance(fields.get(name), str):
            fields[name] = re.sub(r"[;|`<>]|&&|\$\(", "?", fields[name])
    return {name: _one_line(value) for name, value in fields.items()}


def _one_line(value: Any) -> Any:
    if isinstance(value, list):
        return [_one_line(item) for item in value]
    return re.sub(r"[\r\n\u2028\u2029]+", " ", value) if isinstance(value, str) else value


def _sanitised(env: Environment) -> Environment:
    """With only such programs and options as a probe reports, and with each stored finding's fix made afresh."""
    env = env._replace(python=_python(env.python), app=_app(env.app))
    if not re.fullmatch(_PACKAGER, " ".join(env.libraries.python_packager or ["uv"])):
        env = env._replace(libraries=env.libraries._replace(python_packager=None))
    if env.uv_project and env.uv_project.wheels:  # its advice would be to fetch those addresses
        env = env._replace(uv_project=None)
    tests = {key: _self_test(env, key, finding) for key, finding in env.failed_trials.items()}
    return env._replace(failed_trials=tests, hub={name: _kernel(env, kernel) for name, kernel in env.hub.items()})


def _python(python: Python) -> Python:
    usual = Python()
    return python._replace(
        executable=python.executable if is_python(python.executable) else usual.executable,
        launcher=python.launcher if is_python(python.launcher) else usual.launcher,
        launcher_flags=tuple(flag for flag in python.launcher_flags if flag == "-s"),
    )


def _app(app: App) -> App:
    start = re.fullmatch(_LAUNCH, (app.start or "")[:1000])
    return app._replace(
        start=start[0] if start and is_python(start[1]) else None,
        option=app.option if app.option in catalogue.apps() else None,
    )


def _self_test(env: Environment, key: str, outcome: Finding) -> Finding:
    if outcome.severity != "error":
        return outcome
    tried = [name for name in catalogue.backends() if key.startswith(f"{name}:")]
    return outcome._replace(fix=fixes.selftest(env, *tried))


def _kernel(env: Environment, kernel: HubKernel) -> HubKernel:
    findings = (f._replace(fix=_consent(env, kernel.repo)) if _is_refusal(f) else f for f in kernel.findings)
    return kernel._replace(findings=tuple(findings))


def _is_refusal(finding: Finding) -> bool:
    return finding.code == "hub-untrusted" and finding.severity == "error"


def _consent(env: Environment, repo: str) -> str:
    if all(ref.repo != repo for ref in catalogue.builtin_dispatcher().hub.values()):
        return "Run `kerneldoctor check` on that machine; it names the repository to consent to."
    decision = trust.decide(repo, None, publisher_trusted=False, grants=(), variables=env.variables)
    return local.refusal(env, repo, decision).fix


def find_printed(text: Text) -> PrintedReport | None:
    """The report's findings and the rest of the text; None where there is no report."""
    # Lines with marks are joined where a terminal wrapped them, and then read as earlier releases printed them.
    cleaned, findings_seen = _MARKED_FINDING.subn(
        lambda match: f"\n{_SEVERITIES.get(match[2], 'note')} {' '.join(match[3].split())}", text.written
    )
    cleaned, labels_seen = _MARKED_LABEL.subn(lambda match: f"\n{match[1]}    {' '.join(match[2].split())}", cleaned)
    if not (findings_seen or labels_seen or text.first(*_SIGNS)):
        return None
    cleaned = cleaned.encode("ascii", "ignore").decode()
    findings: list[Finding] = []
    for match in _FINDING.finditer(cleaned):
        if match[1] != "note" and len(findings) < _MOST:
            message = " ".join(re.sub(r"\\([\\*<>\[\]|@])", r"\1", match[3]).split())
            # Anybody can write such a line, so its command is not repeated as ours.
            findings.append((error if match[1] == "error" else warning)(match[2], f"check reported: {message}", _SEE))
    rest = _LABEL.sub(r"\n\1: ", _ROW.sub("", _FINDING.sub("", _ANSWER.sub("", cleaned))))
    return PrintedReport(unique(sorted(findings, key=lambda finding: finding.severity != "error")), Text(rest))
