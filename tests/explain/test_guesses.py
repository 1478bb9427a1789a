"""Errors in words that no program is known to use get a cause from their structure, and say that it is a guess."""

import textwrap

import pytest

from kerneldoctor.api.explaining import explain
from kerneldoctor.explainer import data
from tests.explain.samples import traceback

INVENTED = {
    "no-gpu": ["RuntimeError: the sampler found no usable GPU available", "RuntimeError: k must be on CUDA"],
    "wrong-vendor": ["NotImplementedError: the sageattn path cannot run on MPS"],
    "gpu-unsupported": ["AssertionError: sliding windows are not supported on SM 8.6", "KeyError: 'gfx1036'"],
    "driver-too-old": ["RuntimeError: this build needs NVIDIA driver 570 or later"],
    "runtime-too-old": ["OSError: sageattention could not start without msvcp140.dll"],
    "torch-too-old": ["ImportError: the fast processor needs PyTorch 2.6"],
    "torch-cpu-only": ["RuntimeError: this is the CPU build of PyTorch, but turbo mode was asked for"],
    "torch-lacks-arch": ["ValueError: Unknown CUDA arch (13.0)"],
    "cudnn-mismatch": ["RuntimeError: cuDNN error: CUDNN_STATUS_BAD_PARAM"],
    "package-missing": ["RuntimeError: turbo mode is off because xformers could not be found"],
    "package-too-old": ["RuntimeError: turbo mode wants sageattention version 2.2 or newer"],
    "package-damaged": ["ERROR: no RECORD file was found for xformers"],
    "package-clash": ["ValueError: xformers.__spec__ is not set", "ImportError: 'triton' is not a package"],
    "dependency-missing": ["RuntimeError: Ninja is required for this operator"],
    "dependency-conflict": ["TypeError: cute.make_tile() got multiple values for argument 'x'"],
    "import-failed": [
        "RuntimeError: xformers could not be found\nxformers: 0.0.33.post2",
        traceback("xformers/utils.py", "TypeError: 'type' object is not subscriptable"),
    ],
    "api-drift": [
        traceback("flash_attn/layers/rotary.py", "KeyError: 'window'"),
        "RuntimeError: Unknown keyword argument 'sink' for operator 'flash_attn::fwd'",
    ],
    "torch-mismatch": ["OSError: unable to load /opt/venv/site-packages/sageattention/_ops.so"],
    "cuda-mismatch": ["RuntimeError: this sageattention is for CUDA 13.0, but the toolkit is another"],
    "arch-missing": ["RuntimeError: this flash-attn was not built for sm_86"],
    "no-wheel": ["error: xformers 0.0.99 only has wheels for other systems"],
    "wheel-tag-mismatch": ["error: xformers-0.0.30-cp39-abi3-win_amd64.whl cannot be installed in this environment"],
    "bad-wheel": ["error: Failed to unpack xformers-0.0.30-cp39-abi3-win_amd64.whl\n  Caused by: corrupt stream"],
    "source-build": ["kernel.cu(12): error: expected a type", "fatal error: cublas_v2.h: No such file or directory"],
    "source-unreachable": ["fatal: cloning flash-attention failed: could not resolve host"],
    "triton-missing": ["RuntimeError: turbo mode requires triton"],
    "triton-mismatch": [traceback("triton/compiler/code_generator.py", "IndexError: map::at")],
    "triton-toolchain": [traceback("triton/runtime/cache.py", "PermissionError: [Errno 13] Permission denied")],
    "hub-untrusted": ["ValueError: get_kernel() will not run remote code here"],
    "hub-no-variant": ["FileNotFoundError: nothing in kernels-community/example is a variant for this system"],
    "hub-unreachable": ["OSError: fetching kernels-community/example timed out"],
    "mask-unsupported": ["ValueError: attn_mask has to be boolean, and floats cannot be used"],
    "dtype-unsupported": [traceback("sageattention/quant.py", "RuntimeError: expected scalar type Half")],
    "head-dim-unsupported": ["ValueError: this kernel cannot take hdim 40"],
    "call-unsupported": [
        "NotImplementedError: the ring attention backend does not implement dropout",
        "AssertionError: the forward pass with head_dim=192 does not support sinks",
    ],
    "known-bad-build": ["RuntimeError: CUDA error: invalid configuration argument\nxformers: 0.0.33.post2"],
    "no-effect": ["TypeError: 'NoneType' object is not callable\nbackend: flash_hub"],
    "wrong-output": ["AssertionError: sageattn returned a NaN"],
}
CASES = [(code, text) for code, texts in INVENTED.items() for text in texts]


def test_every_cause_that_can_be_guessed_has_an_example():
    assert {rule.code for rule in data.guesses().rules} == set(INVENTED)


@pytest.mark.parametrize(("code", "text"), CASES, ids=[code for code, _ in CASES])
def test_a_guess_is_hedged_and_has_a_fix(code, text):
    wrapped = "\n".join(textwrap.fill(line, 64) for line in text.split("\n"))
    for paste in (text, wrapped, f"Loading the model\nStep 1 of 20\n{text}\nos: Linux"):
        first = explain(paste).findings[0]
        assert first.code == code
        assert "suggest" in first.message
        assert first.fix


def test_other_readings_are_ranked_below():
    first, second, *_, last = explain("ValueError: flash-attn cannot take a float32 mask").findings
    assert (first.code, second.code, second.severity) == ("mask-unsupported", "dtype-unsupported", "note")
    assert "would decide" in last.message


def test_an_exception_counts_for_more_than_a_remark():
    text = "Could not load xformers\nStep 1 of 20\nValueError: this kernel cannot take hdim 40"
    assert explain(text).findings[0].code == "head-dim-unsupported"


def test_a_remark_is_the_error_only_when_it_is_all_that_was_pasted():
    assert explain("flash_attn is not installed.\nos: Linux").findings[0].code == "package-missing"
    assert not explain("flash_attn is not installed.\nServing on port 7860 with two workers").ok


def test_a_fault_in_the_facts_counts_for_more_than_a_guess():
    text = "RuntimeError: k must be on CUDA\ngpu: RTX 4090\ntorch: 2.9.1+cpu"
    assert explain(text).findings[0].code == "torch-cpu-only"
