"""Each kind of evidence leads to its cause, and nothing else leads to any."""

import pytest

from kerneldoctor.api.explaining import explain
from kerneldoctor.core.finding import CODES
from tests.explain.samples import CASES, NEW_ABI, NO_IMAGE, NO_STRING, UNRELATED, traceback, undefined

KNOWN = " ".join(CODES.values()).split()


def codes(text):
    return [finding.code for finding in explain(text).findings]


@pytest.mark.parametrize(("code", "text"), CASES, ids=[code for code, _ in CASES])
def test_the_cause_comes_first_with_a_fix(code, text):
    report = explain(text)
    assert report.ok
    assert report.findings[0].code == code
    assert report.findings[0].fix
    assert {finding.code for finding in report.findings} <= set(KNOWN)


@pytest.mark.parametrize("text", UNRELATED, ids=range(len(UNRELATED)))
def test_unrelated_text_names_no_cause(text):
    report = explain(text)
    assert not report.ok
    assert [(finding.code, finding.severity) for finding in report.findings] == [("unknown", "note")]


def test_an_open_case_is_ranked_and_says_what_would_decide():
    first, second, decider, _ = explain(NO_IMAGE).findings
    assert (first.code, second.code, second.severity) == ("torch-lacks-arch", "arch-missing", "note")
    assert "get_arch_list" in decider.message


def test_the_deciding_fact_removes_the_rival():
    assert codes(undefined(NEW_ABI)) == ["torch-mismatch", "cxx-abi-mismatch", "unknown"]
    assert codes(undefined(NEW_ABI) + "\ntorch: 2.6.0+cu124") == ["cxx-abi-mismatch"]
    assert codes(undefined(NEW_ABI) + "\ntorch: 2.6.0+cu126") == ["torch-mismatch"]


def test_the_message_states_the_evidence():
    (finding,) = explain(undefined(NO_STRING) + "\ntorch==2.9.1\nflash_attn==2.7.4").findings
    assert all(part in finding.message for part in ("flash-attn 2.7.4", "at::_ops::zeros_like::call", "torch 2.9.1"))
    assert finding.fix == "kerneldoctor fix --python /opt/venv/bin/python"


def test_a_wrapper_gives_way_to_the_error_that_it_wraps():
    assert codes(f"sageattention failed to import: {undefined(NO_STRING)}") == ["torch-mismatch"]


def test_a_warning_at_start_up_ranks_below_the_error_that_ended_the_run():
    warning = "Warning: No module named 'triton', falling back\n" + "step ok\n" * 40
    text = warning + traceback("sageattention/core.py", "ValueError: Unsupported head_dim: 160")
    assert codes(text) == ["head-dim-unsupported", "triton-missing"]


def test_one_error_is_found_in_a_flood_of_others():
    flood = "ModuleNotFoundError: No module named 'cv2'\n" * 2000
    assert codes(flood + undefined(NO_STRING) + "\n" + flood) == ["torch-mismatch"]
    assert codes(flood + "ModuleNotFoundError: No module named 'xformers'\n" + flood) == ["package-missing", "advice"]
    assert codes((undefined(NO_STRING) + "\n") * 2000) == ["torch-mismatch"]


def test_a_repository_keeps_its_case_in_the_command():
    text = "Backend 'sage_hub' loads `Example/Fast-Attn`, which is not published by a trusted kernel publisher"
    assert explain(text).findings[0].fix == "kerneldoctor trust Example/Fast-Attn"


@pytest.mark.parametrize(
    "text",
    [
        "Kernel repository 'a/b; touch pwned' is not from a trusted publisher.",
        "Kernel repository '--pwned/b' is not from a trusted publisher.",
        "Kernel module `k` requires Python dependency `pwned`. Please install with: pip install pwned",
        "ModuleNotFoundError: No module named 'triton'\ntorch: 2.9.1$(pwned)\npython: 3.12;pwned",
    ],
)
def test_no_command_is_taken_from_the_text(text):
    report = explain(text)
    assert report.ok
    assert not any("pwned" in finding.fix for finding in report.findings)


@pytest.mark.parametrize(
    ("text", "backend", "switch"),
    [
        (traceback("sageattention/quant.py", "RuntimeError: the moon is full") + "\nxformers: 0.0.33", "sage", "sdpa"),
        ("ComfyUI\nRuntimeError: flash_attn dislikes the moon\nsageattention: 2.2.0", "flash", "--use-pytorch"),
        ("diffusers: 0.40.0\nxformers: 0.0.33\nKeyError: 'moon'", "xformers", 'set_attention_backend("native")'),
    ],
)
def test_an_unknown_error_gets_the_steps_for_the_kernel_that_it_names(text, backend, switch):
    report = explain(text)
    (finding,) = report.findings
    assert (report.ok, finding.code) == (False, "unknown")
    assert backend in finding.message
    for step in (f"check {backend} --run", f"install {backend} --upgrade", switch):
        assert step in finding.fix


def test_an_unknown_error_gets_no_command_that_must_fail():
    fix = explain("gpu: V100\nRuntimeError: flash_attn dislikes the moon").findings[0].fix
    assert "kerneldoctor" not in fix
    assert "sdpa" in fix
