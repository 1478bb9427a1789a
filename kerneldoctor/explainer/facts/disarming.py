"""Anybody can write a saved report, so no command is taken from one, whole or in part."""

from __future__ import annotations

import re
from typing import Any

from kerneldoctor import catalogue
from kerneldoctor.core.environment import App, Environment, HubKernel, Python
from kerneldoctor.core.finding import Finding
from kerneldoctor.explainer.facts.interpreter import is_python
from kerneldoctor.hub import local, trust
from kerneldoctor.rules import fixes

_PACKAGER = r"conda|uv|(?:sudo )?(?:apt-get|dnf|zypper)"
# Where no quotes guard them.
_IN_SENTENCES = ("version", "shadowed_by", "cudnn_shadow", "base_python", "launcher", "checkout", "location")
_START = r'"?([^"]+?\.exe|python)"?(?: -[sIBu])* "?[\w .:\\/-]+\.py"?(?: [\w.:=,\\/-]+)*'


def without_fix(fields: dict[str, Any]) -> dict[str, Any]:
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


def disarmed(env: Environment) -> Environment:
    """With only such programs and options as a probe reports, and with each stored finding's fix made afresh."""
    env = env._replace(python=_python(env.python), app=_app(env.app))
    if not re.fullmatch(_PACKAGER, " ".join(env.libraries.python_packager or ["uv"])):
        env = env._replace(libraries=env.libraries._replace(python_packager=None))
    if env.uv_project and env.uv_project.wheels:  # its advice would be to fetch those addresses
        env = env._replace(uv_project=None)
    trials = {key: _trial(env, key, finding) for key, finding in env.failed_trials.items()}
    return env._replace(failed_trials=trials, hub={name: _kernel(env, kernel) for name, kernel in env.hub.items()})


def _python(python: Python) -> Python:
    usual = Python()
    return python._replace(
        executable=python.executable if is_python(python.executable) else usual.executable,
        launcher=python.launcher if is_python(python.launcher) else usual.launcher,
        launcher_flags=tuple(flag for flag in python.launcher_flags if flag == "-s"),
    )


def _app(app: App) -> App:
    start = re.fullmatch(_START, (app.start or "")[:1000])
    return app._replace(
        start=start[0] if start and is_python(start[1]) else None,
        option=app.option if app.option in catalogue.apps() else None,
    )


def _trial(env: Environment, key: str, outcome: Finding) -> Finding:
    if outcome.severity != "error":
        return outcome
    tried = [name for name in catalogue.backends() if key.startswith(f"{name}:")]
    return outcome._replace(fix=fixes.own(env, "check", *tried, "--run"))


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
