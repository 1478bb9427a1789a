"""Faults around a kernel, and faults that raise nothing, each with the cause and a part of the fix."""

import pytest

from kerneldoctor.api.explaining import explain
from tests.explain.samples import NO_IMAGE, NO_STRING, SITE, traceback, undefined

FLASH_UTILS = "transformers/modeling_flash_attention_utils.py"
NO_TO = "AttributeError: 'NoneType' object has no attribute 'to'"
RTX_50 = "gpu: RTX 5080\ntorch: 2.9.1+cu130\nsageattention: 2.2.0\n"
SKIPPED = "UserWarning: Flash attention kernel not used because:\n"
NVCC = "error: command '/usr/local/cuda/bin/nvcc' failed with exit code 1"


def in_node(error, source="run()", file="Video-Pack/nodes.py"):
    return f'  File "D:/ComfyUI/custom_nodes/{file}", line 3, in patch\n    {source}\n{error}'


def logged(line):
    return f"Loading the model\n{line}\nDone in 3 s"


HOSTS = [
    (traceback("transformers/integrations/flash_attention.py", NO_TO), "api-drift", "transformers>=5.6.1"),
    (
        traceback("transformers/utils/import_utils.py", "KeyError: 'flash_attn_interface'"),
        "dependency-conflict",
        "5.10",
    ),
    ("transformers: 5.20.0\nKeyError: 'flash_attn'", "package-clash", "Remove the stub"),
    (traceback(FLASH_UTILS, "NameError: name '_flash_flags' is not defined"), "api-drift", "--upgrade transformers"),
    (traceback(FLASH_UTILS, "UnboundLocalError: cannot access 'flags'"), "api-drift", "--upgrade transformers"),
    (
        traceback(FLASH_UTILS, "ValueError: too many values to unpack (expected 4)", "a, b, c, d = unpad_input(q)"),
        "api-drift",
        "--upgrade transformers",
    ),
    ("cannot import name 'Qwen2FlashAttention2' from 'transformers.models.qwen2'", "api-drift", "transformers<4.48"),
    (
        "transformers: 4.31.0\nTypeError: Tiny.__init__() got an unexpected keyword argument 'attn_implementation'",
        "package-too-old",
        "transformers>=4.36",
    ),
    (
        "Cannot import /a/custom_nodes/Old-Pack module for custom nodes: "
        "cannot import name 'attention_old' from 'comfy.ldm.modules.attention'",
        "api-drift",
        "Old-Pack",
    ),
    ("ValueError: TinyModel does not support Flash Attention 2 yet.", "call-unsupported", '"sdpa"'),
    (traceback("diffusers/models/attention_dispatch.py", "KeyError: 'lse'"), "api-drift", "--upgrade diffusers"),
    (in_node("TypeError: attention_flash() takes 4 positional arguments but 5 were given"), "api-drift", "Video-Pack"),
    (in_node("TypeError: run() got an unexpected keyword argument 'transformer_options'"), "api-drift", "Video-Pack"),
    (in_node("cannot import name 'attention_sage' from 'comfy.ldm.modules.attention'"), "api-drift", "Video-Pack"),
    (in_node("TypeError: sageattn() got an unexpected keyword argument 'k'"), "api-drift", "Video-Pack"),
    (in_node("KeyError: 'blocks'", file="Video-Pack/sage_patch.py"), "api-drift", "Video-Pack"),
    ("TypeError: Loader.patch.<locals>.attention_sage() got an unexpected keyword argument 'a'", "api-drift", "Loader"),
]
WITHOUT_EXCEPTION = [
    (logged("[Pack] SageAttention is not ready, using SDPA"), "package-missing", "install sage"),
    (logged("flash_attn not found, fallback to torch.nn.functional"), "package-missing", "install flash"),
    (logged("xformers is not installed, using SDPA"), "package-missing", "install xformers"),
    (logged("flash-attn unavailable; defaulting to eager") + "\nflash-attn: 2.8.3", "import-failed", "install flash"),
    (logged("flash-attn unavailable; defaulting to eager") + "\ngpu: T4", "gpu-unsupported", "sdpa"),
    (logged("SageAttention is not supported on this GPU, skipping the patch"), "gpu-unsupported", "sdpa"),
    (logged(f"{SKIPPED}Flash Attention does not support non-null attn_mask."), "mask-unsupported", "sdpa_kernel()"),
    (
        logged(f"{SKIPPED}It is still experimental. Enable it with TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1."),
        "gpu-unsupported",
        "Set TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1",
    ),
    (logged("Chosen attention: sageattn3") + "\ngpu: RTX 4090", "gpu-unsupported", "sdpa"),
    (logged("Using flash_attention_3") + "\ngpu: RTX 5090", "gpu-unsupported", "sdpa"),
    (logged('attn_implementation="flash_attention_2"') + "\ngpu: V100", "gpu-unsupported", "sdpa"),
]
CRASHES_AND_BUILDS = [
    (
        f"{RTX_50}With sageattn_qk_int8_pv_fp8_cuda:\nWindows fatal exception: access violation",
        "known-bad-build",
        "auto",
    ),
    (f"{RTX_50}sageattn_qk_int8_pv_fp16_cuda: Segmentation fault (core dumped)", "known-bad-build", "auto"),
    (RTX_50 + traceback("sageattention/core.py", NO_IMAGE, "sageattn_qk_int8_pv_fp16_cuda(q)"), "arch-missing", "auto"),
    ("ModuleNotFoundError: No module named 'aiter.jit.module_norm'", "source-build", "hipcc"),
    (f"csrc/qattn/a.cu(3): error: expected a type\n{NVCC}", "source-build", "install sage"),
    (f"csrc/flash_attn/b.cu(3): error: expected a type\n{NVCC}", "source-build", "install flash"),
    (f"instantiations/flash_fwd_hdim64_sm90.cu(3): error: expected a type\n{NVCC}", "source-build", "install _flash_3"),
    (f"{RTX_50}I chose sageattn_qk_int8_pv_fp16_triton.\nSegmentation fault", "known-bad-build", "auto"),
    (undefined(NO_STRING.removeprefix("_")), "torch-mismatch", "kerneldoctor fix"),
    (undefined(NO_STRING, "sageattention/_fused.so"), "torch-mismatch", "kerneldoctor fix"),
    (undefined(NO_STRING) + "\ntorch: 2.9.1+rocm6.4", "torch-mismatch", "uninstall flash-attn"),
    (
        "Building wheel for flash-attn\nRuntimeError: The detected CUDA version (11.8) mismatches the version that was "
        "used to compile PyTorch (12.8).",
        "cuda-mismatch",
        "install flash",
    ),
    ("No module named 'cutlass.gone'\nflash-attn-4: 4.0.0b4", "dependency-conflict", "flash-attn-4>="),
    ("No module named 'cutlass.gone'\nflash-attn: 2.8.3", "dependency-conflict", "nvidia-cutlass-dsl<"),
    (undefined(NO_STRING, "vllm/_C.abi3.so"), "torch-mismatch", "vllm"),
    (undefined(NO_STRING, "xformers/_C.so"), "torch-mismatch", "kerneldoctor fix"),
    ("tcc.exe -o cuda_utils.cp311-win_amd64.pyd\nerror: include file 'Python.h' not found", "triton-toolchain", "3.11"),
]
NO_WHEEL = [
    ("No module named 'flash_attn'\ntorch: 2.9.1+rocm6.4", "package-missing", "sdpa"),
    ("No module named 'flash_attn'\ngpu: T4\ntransformers: 5.20.0", "package-missing", 'attn_implementation="sdpa"'),
    ("No module named 'flash_attn.cute'\nos: Windows", "package-missing", "sdpa"),
    ("No module named 'xformers'\ngpu: RTX 5090\ntorch: 2.8.0+cu128", "package-missing", "torch 2.9"),
    (f"xformers/ops/a.py:3\n{NO_IMAGE}\ngpu: RTX 5090\ntorch: 2.7.1+cu128", "arch-missing", "uninstall xformers"),
    (f"xformers/ops/a.py:3\n{NO_IMAGE}\ngpu: RTX 5090\ntorch: 2.9.1+cu128", "arch-missing", "doctor install xformers"),
]
CASES = [*HOSTS, *WITHOUT_EXCEPTION, *CRASHES_AND_BUILDS, *NO_WHEEL]


@pytest.mark.parametrize(("text", "code", "part"), CASES, ids=[f"{code}-{part}" for _, code, part in CASES])
def test_the_cause_and_its_fix(text, code, part):
    first = explain(text).findings[0]
    assert first.code == code
    assert part in first.fix


@pytest.mark.parametrize(
    "text",
    [
        in_node("ModuleNotFoundError: No module named 'cv2'", file="ComfyUI-SageAttention/nodes.py"),
        in_node("KeyError: 'seed'"),
        traceback("transformers/generation/utils.py", NO_TO),
        "ImportError: cannot import name 'Trainer' from 'transformers'",
        logged("flash-attn is not available, using SDPA") + "\nKeyError: 'prompt'",
        logged("xformers not available\nUsing pytorch attention"),
        logged("Using flash_attention_3") + "\ngpu: H100",
        logged("Not using flash attention") + "\ngpu: T4",
        f'Fatal Python error: Aborted\nStack (most recent call first):\n  File "{SITE}/cv2/io.py", line 3 in read\n'
        + logged("step ok\n" * 99)
        + "\nsageattention: 2.2.0",
    ],
)
def test_no_kernel_is_blamed(text):
    assert not explain(text).ok


@pytest.mark.parametrize(
    ("text", "system"),
    [
        ("ERROR: sageattention-2.2.0-cp311-cp311-win_amd64.whl is not a supported wheel on this platform.", None),
        ("The wheel is compatible with Linux (`linux_x86_64`), but you're on Windows (`win_amd64`)", "windows"),
        ("Downloading xformers-0.0.30-cp311-cp311-win_amd64.whl", "windows"),
    ],
)
def test_a_refused_wheel_does_not_give_the_system(text, system):
    python = explain(text).environment.python
    assert (python.os, python.version) == (system, None)
