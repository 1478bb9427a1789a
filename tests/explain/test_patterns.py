"""The patterns are data: each matches its own example, a new one needs no code, and a mistake fails the load."""

import json
import pkgutil
import shutil
import sys

import pytest

from kerneldoctor import explainer
from kerneldoctor.api.explaining import explain
from kerneldoctor.explainer import data
from kerneldoctor.explainer.case import Case
from kerneldoctor.explainer.causes import READERS, read_pattern
from kerneldoctor.explainer.environment import gather
from kerneldoctor.explainer.text import Text, clean
from tests.support.envs import ROOT, run

PATTERNS = [(entry, pattern) for entry in data.errors().errors for pattern in entry.patterns]
ERROR = "RuntimeError: the flux capacitor is flat"
NEW = {
    "id": "flat-capacitor",
    "package": "suspect",
    "readings": [{"code": "package-damaged", "weight": "sure", "message": "{what} is {word}", "fix": "{reinstall}"}],
    "patterns": [
        {"id": "flat", "match": "flux capacitor is", "code": "package-damaged", "example": ERROR, "source": "a test"}
    ],
}


def case_of(pasted):
    text = Text(clean(pasted))
    return Case(text, gather(text))


@pytest.mark.parametrize(("entry", "pattern"), PATTERNS, ids=[pattern.id for _, pattern in PATTERNS])
def test_a_pattern_matches_its_example_and_gives_its_code(entry, pattern):
    pasted = f"{pattern.context}\n{pattern.example}"
    assert Text(clean(pattern.example)).first(pattern.match)
    assert pattern.code in [clue.finding.code for clue in read_pattern(case_of(pasted), entry, pattern)]
    first = explain(pasted).findings[0]
    assert first.code == pattern.code
    assert first.fix
    assert pattern.source


def test_every_reader_has_a_pattern():
    assert {entry.reader for entry, _ in PATTERNS if entry.reader} == set(READERS)


def explain_with(tmp_path, entry, text):
    """Runs a copy of the package whose errors.json has one more entry."""
    shutil.copytree(ROOT / "kerneldoctor", tmp_path / "kerneldoctor", ignore=shutil.ignore_patterns("__pycache__"))
    path = tmp_path / "kerneldoctor/catalogue/errors.json"
    content = json.loads(path.read_text())
    content["errors"].append(entry)
    path.write_text(json.dumps(content))
    code = "import json, sys, kerneldoctor; print(json.dumps(kerneldoctor.explain(sys.argv[1]).findings))"
    return run(sys.executable, "-c", code, text, cwd=tmp_path, env={"PYTHONPATH": tmp_path})


def test_a_pattern_is_added_by_data_alone(tmp_path):
    text = f"{ERROR}\nsageattention: 2.2.0"
    assert not explain(text).ok
    assert json.loads(explain_with(tmp_path, NEW, text).stdout)[0] == [
        "package-damaged",
        "error",
        "sageattention 2.2.0 is flat",
        "kerneldoctor install sage",
    ]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"wehn": []}, "wehn"),
        ({"patterns": [{**NEW["patterns"][0], "exmaple": ""}]}, "exmaple"),
        ({"patterns": [{"id": "flat", "match": "flat", "code": "package-damaged", "source": ""}]}, "lacks example"),
        ({"patterns": NEW["patterns"] * 2}, "two patterns have the id flat"),
        ({"readings": [{**NEW["readings"][0], "code": "flat"}]}, "unknown code flat"),
        ({"readings": [{**NEW["readings"][0], "fix": "{pip install {pakage}}"}]}, "unknown term pakage"),
        ({"when": ["tied OR not kernel_in befor 20"]}, "unknown term befor"),
        ({"reader": "flat"}, "unknown reader flat"),
    ],
)
def test_a_mistake_fails_the_load(tmp_path, change, complaint):
    result = explain_with(tmp_path, {**NEW, **change}, "any text")
    assert result.returncode == 1
    assert "ValueError" in result.stderr
    assert complaint in result.stderr


@pytest.mark.parametrize(
    ("facts", "cap"), [("", "0.14"), ("transformers: 4.57.1", "0.14"), ("transformers: 5.20.0", "0.15")]
)
def test_the_kernels_that_is_advised_is_one_that_check_accepts(facts, cap):
    finding = explain(f"ValueError: Either a revision or a version must be specified.\n{facts}").findings[0]
    assert finding.command[-1] == f"kernels<{cap}"


@pytest.mark.parametrize(
    "module", [found.name for found in pkgutil.walk_packages(explainer.__path__, f"{explainer.__name__}.")]
)
def test_each_module_can_be_imported_first(module):
    result = run(sys.executable, "-c", f"import {module}", env={"PYTHONPATH": ROOT})
    assert result.returncode == 0, result.stderr
