"""No command is taken from somebody else's saved report."""

import json

import pytest

from kerneldoctor import check, document, explain
from kerneldoctor.core.environment import App, HubKernel, HubRef, Libraries, Package, UvProject
from kerneldoctor.core.finding import error, warning
from kerneldoctor.rules import conflicts
from kerneldoctor.rules.diagnosis import diagnose
from tests.support.facts import LINUX, WINDOWS, environment

BAD = "pip install pwned"
SAGE = Package("sageattention", "2.2.0")
ENV = environment("8.6", SAGE, Package("kernels", "0.19.3"))
HUB = ENV.dispatcher.hub["sage_hub"]
FAILED_IMPORT = conflicts.failure_key(ENV, None, stored=False)
COMFY = App("comfyui", kind="portable", launcher="run.bat", start=f"python.exe main.py & {BAD}")


def with_hub(finding, repo=HUB.repo):
    dispatcher = ENV.dispatcher._replace(hub={**ENV.dispatcher.hub, "sage_hub": HubRef(repo)})
    return ENV._replace(dispatcher=dispatcher, hub={"sage_hub": HubKernel(repo, findings=(finding,))})


REPORTS = {
    "a refusal": with_hub(error("hub-untrusted", "no", BAD)),
    "a damaged kernel": with_hub(error("hub-tampered", "no", BAD)),
    "a warning": with_hub(warning("store-damaged", "no", BAD)),
    "a repository to trust": with_hub(error("hub-untrusted", "no", "kerneldoctor trust pwned/x"), "pwned/x"),
    "a failed import": ENV._replace(failed_trials={FAILED_IMPORT: error("import-failed", "no", BAD)}),
    "a launcher": ENV._replace(python=LINUX._replace(launcher="pwned")),
    "its flags": ENV._replace(python=LINUX._replace(launcher="python", launcher_flags=("-c", BAD))),
    "an interpreter": ENV._replace(python=LINUX._replace(executable="//pwned/share/python", foreign=True)),
    "a packager": ENV._replace(libraries=Libraries(python_headers=False, python_packager=("pwned", "dnf"))),
    "a wheel to pin": ENV._replace(uv_project=UvProject("/p", {}, {SAGE.name: "http://127.0.0.1/pwned.whl"})),
    "ComfyUI's line": ENV._replace(python=WINDOWS, app=COMFY),
}


def advice_of(report):
    findings = [*report.findings, *(f for verdict in getattr(report, "backends", ()) for f in verdict.findings)]
    return repr([[finding.fix for finding in findings], report.next, getattr(report, "use", None)])


@pytest.mark.parametrize("case", REPORTS)
def test_its_command_is_not_repeated(tmp_path, case):
    believed = diagnose(REPORTS[case])
    assert "pwned" in advice_of(believed)
    text = json.dumps(document(believed))
    (tmp_path / "saved.json").write_text(text, encoding="utf-8")
    replayed = check(replay=tmp_path / "saved.json")
    assert [verdict[:2] for verdict in replayed.backends] == [verdict[:2] for verdict in believed.backends]
    assert "pwned" not in advice_of(replayed) + advice_of(explain(text))


def test_its_text_cannot_start_a_line_or_a_command_of_its_own():
    env = environment("8.6", SAGE._replace(shadowed_by=f"x; {BAD}\n    fix: {BAD}"))
    fix = explain(json.dumps(document(diagnose(env)))).findings[0].fix
    assert (fix.startswith("Rename"), "\n" in fix, ";" in fix) == (True, False, False)
