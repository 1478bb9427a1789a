"""What `check` prints for people, pasted back into `explain`."""

import json
import textwrap

import pytest

from kerneldoctor.api.explaining import explain
from kerneldoctor.core.environment import Gpu, Hardware, Torch
from kerneldoctor.core.report import document
from kerneldoctor.rules.diagnosis import diagnose
from tests.explain.test_facts import BROKEN, HEALTHY
from tests.support.envs import cli

MACHINES = {
    "healthy": (HEALTHY, None),
    "healthy, with an old GPU": (HEALTHY._replace(hardware=Hardware((Gpu("T4", "sm_75"),))), None),
    "healthy, with no GPU": (HEALTHY._replace(hardware=Hardware(())), None),
    "wrong build": (BROKEN, "torch-mismatch"),
    "torch without CUDA": (HEALTHY._replace(torch=Torch("2.9.1+cpu")), "torch-cpu-only"),
    "torch for older GPUs": (HEALTHY._replace(torch=Torch("2.9.1", "12.6", archs=("sm_70",))), "torch-lacks-arch"),
}


def printed(tmp_path, env, *options):
    (tmp_path / "check.json").write_text(json.dumps(document(diagnose(env))))
    result = cli("check", "--replay", tmp_path / "check.json", *options)
    assert result.returncode in (0, 1), result.stderr
    return result.stdout


@pytest.mark.parametrize("options", [(), ("--all",), ("--markdown",)], ids=["text", "all", "markdown"])
@pytest.mark.parametrize("machine", MACHINES)
def test_the_answer_is_that_of_check(tmp_path, machine, options):
    env, code = MACHINES[machine]
    text = printed(tmp_path, env, *options)
    for paste in (text, f"It is slow:\n{textwrap.indent(text, '> ')}\nThanks!"):
        report = explain(paste)
        assert (report.ok, report.findings[0].code) == (code is not None, code or "unknown")
        assert report.environment.torch.version == env.torch.version
        assert [gpu.arch for gpu in report.environment.hardware.gpus] == [gpu.arch for gpu in env.hardware.gpus]


def test_an_error_beside_a_healthy_report_is_judged_with_its_facts(tmp_path):
    text = printed(tmp_path, HEALTHY) + "RuntimeError: CUDA error: no kernel image is available"
    assert explain(text).findings[0].code == "arch-missing"


def test_a_reported_command_is_not_repeated():
    (finding,) = explain("error [torch-mismatch] built for another torch\n    fix: pip install pwned").findings
    assert finding.code == "torch-mismatch"
    assert "pwned" not in finding.message + finding.fix


def test_the_form_of_earlier_releases_is_read():
    report = explain(
        "Ready    native +1, flex\nBroken   sage +2\nGPU      RTX 4090 (sm_89), assumed\n"
        "Packages torch 2.14.1+cu130, sageattention 2.1.1\n\n"
        "error [cuda-mismatch] sageattention 2.1.1 (sageattention/_qattn_sm89.so)\n    links CUDA 12\n"
        "    fix: kerneldoctor install sage\n\n8 of 30 ready (read from files; no kernel was run). --run runs them.\n"
    )
    assert (report.findings[0].code, report.findings[0].message[-13:]) == ("cuda-mismatch", "links CUDA 12")
    assert (report.environment.torch.version, report.environment.gpu.arch) == ("2.14.1+cu130", "sm_89")
