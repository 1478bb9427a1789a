"""The command: its input, its exit status, and what it leaves alone."""

import gzip
import os
import random
import sys

import pytest

from kerneldoctor.explainer.text import LIMIT
from tests.explain.samples import NO_STRING, undefined
from tests.support.envs import ROOT, Venv, cli, run

ERROR = undefined(NO_STRING)


@pytest.mark.smoke
def test_a_file_and_standard_input(tmp_path):
    (tmp_path / "log.txt").write_text(ERROR, encoding="utf-16")
    result = cli("explain", tmp_path / "log.txt")
    assert result.returncode == 0
    assert "[torch-mismatch]" in result.stdout
    assert "fix: kerneldoctor fix --python /opt/venv/bin/python" in result.stdout
    for args in ((), ("-",)):
        result = cli("explain", *args, "--json", input=ERROR)
        assert (result.returncode, result.doc["schema"], result.doc["ok"]) == (0, 1, True)
        assert result.codes == ["torch-mismatch"]


def test_no_cause_is_exit_1():
    result = cli("explain", "--json", input="KeyError: 'prompt'")
    assert (result.returncode, result.doc["ok"], result.codes) == (1, False, ["unknown"])


def _sparse(path):
    with open(path, "wb") as file:
        file.truncate(LIMIT + 1)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda path: None, "cannot read"),
        (os.mkdir, "is a folder"),
        (_sparse, "larger than 32 MiB"),
        (lambda path: path.write_bytes(gzip.compress(ERROR.encode())), "binary"),
        (lambda path: path.write_bytes(random.Random(0).randbytes(4096)), "binary"),
    ],
)
def test_unreadable_input_is_exit_2(tmp_path, make, complaint):
    make(tmp_path / "input")
    result = cli("explain", tmp_path / "input", "--json")
    assert (result.returncode, result.codes) == (2, ["bad-input"])
    assert complaint in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/zero and yes")
@pytest.mark.parametrize(("line", "complaint"), [('"$@" /dev/zero', "binary"), ('yes | "$@"', "larger than")])
def test_endless_input_is_refused(line, complaint):
    result = run("sh", "-c", line, "sh", sys.executable, "-m", "kerneldoctor", "explain", env={"PYTHONPATH": ROOT})
    assert result.returncode == 2
    assert complaint in result.stderr


def test_the_machine_counts_only_when_asked(tmp_path):
    empty = Venv(tmp_path / "venv")
    assert (
        cli("explain", "--json", input="it fails", env={"KERNELDOCTOR_GPU": "T4"}).doc["environment"]["hardware"][
            "gpus"
        ]
        == []
    )
    result = empty.cli("explain", "--json", "--gpu", "T4", input="it fails")
    assert (result.returncode, result.codes[0]) == (0, "torch-missing")
    assert str(empty.python) in result.doc["findings"][0]["fix"]


def test_nothing_heavy_is_imported():
    code = (
        "import sys; from kerneldoctor.api.explaining import explain; assert explain(sys.argv[1]).ok;"
        "print([name for name in ('torch', 'diffusers', 'requests', 'kerneldoctor.probe') if name in sys.modules])"
    )
    assert run(sys.executable, "-c", code, ERROR, env={"PYTHONPATH": ROOT}).stdout.strip() == "[]"
