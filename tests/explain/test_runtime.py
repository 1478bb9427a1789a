"""Faults of ComfyUI's kernels, flags and nodes, and those that a newer build cures: the cause and a part of the fix."""

import pytest

from kerneldoctor.api.explaining import explain
from tests.explain.samples import traceback

COMFY = 'File "/opt/ComfyUI/comfy/quant_ops.py", line 8, in run\n'
NO_KITCHEN = "Comfy Kitchen attention is unavailable. Install a build with attention support to use --use-ck-attention."
USAGE = "usage: main.py [-h] [--lowvram] [--use-sage-attention | --use-flash-attention]\nmain.py: error: "
SAGE = "os: Windows 10\ngpu: RTX 3090\ntorch: 2.9.1+cu128\nsageattention: 2.2.0+cu128torch2.9.0andhigher.post{}\n"
HEADS = "Error running sage attention: Unsupported head_dim: {}, using pytorch attention instead."
NODE = '  File "/c/ComfyUI/custom_nodes/Fast-Pack/patch.py", line 7, in sage_forward\n    out = run(q)\n'
NO_CODE = "RuntimeError: HIP error: invalid device function"
NO_SAGE = "ModuleNotFoundError: No module named 'sageattention'"
PINNED, UPGRADE = "-r requirements.txt", "install sage --upgrade"


def out_of_memory(asked, free):
    error = f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked}. GPU 0 has a total capacity of "
    return traceback("sageattention/core.py", f"{error}23.99 GiB of which {free} is free.")


KINDS = {
    "kitchen": [
        (
            traceback("comfy_kitchen/a.py", "module 'torch.library' has no attribute 'custom_op'"),
            "torch-too-old",
            "2.7",
        ),
        (f"{COMFY}ImportError: cannot import name 'NewLayout' from 'comfy_kitchen.tensor'", "package-too-old", PINNED),
        ("AttributeError: module 'comfy_kitchen' has no attribute 'sol_attn'", "package-too-old", PINNED),
        (f"{COMFY}No module named 'comfy_kitchen.tensor'\nos: macOS", "package-too-old", PINNED),
        (f"{COMFY}No module named 'comfy_kitchen'\ngpu: GTX 1080", "package-missing", PINNED),
        (
            f"{COMFY}    return ck.rope(x, split=1)\nTypeError: rope() got an unexpected keyword argument 'split'",
            "package-too-old",
            PINNED,
        ),
        (
            "** Python executable: D:\\c\\python_embeded\\python.exe\nplease update comfy_kitchen.",
            "package-too-old",
            "-r D:\\c\\ComfyUI\\requirements.txt",
        ),
        ("diffusers: 0.44.0\nmodule 'comfy_kitchen' has no attribute 'sol_attn'", "package-too-old", "install kitchen"),
        (f"{NO_KITCHEN}\ngpu: GTX 1080", "gpu-unsupported", "--use-pytorch-cross-attention"),
        (f"{NO_KITCHEN}\ngpu: RTX 4090\ncomfy-kitchen version: 0.2.20", "package-too-old", PINNED),
        (f"{NO_KITCHEN}\ngpu: RTX 4090\ndriver: 566.36", "driver-too-old", "driver"),
        (f"{NO_KITCHEN}\ngpu: RTX 4090\ntorch: 2.9.1+cu128", "cuda-mismatch", "cu130"),
    ],
    "integrated GPU": [
        (f"Device: cuda:0 AMD Radeon(TM) Graphics\nI have an RX 7800 XT.\n{NO_CODE}", "gpu-unsupported", "HIP_VISIBLE"),
        ("AMD arch: gfx1103\ngpu: RX 7600", "gpu-unsupported", "HIP_VISIBLE"),
        (f"AMD arch: gfx1036\n{NO_KITCHEN}", "gpu-unsupported", "Without a card"),
    ],
    "flag": [
        (
            f"{USAGE}unrecognized arguments: --lowvram--use-sage-attention",
            "bad-input",
            "--lowvram --use-sage-attention",
        ),
        (f"{USAGE}unrecognized arguments: --use_flash_attention", "bad-input", "to --use-flash-attention"),
        (f"{USAGE}unrecognized arguments: --use-ck-attention", "bad-input", "Update ComfyUI"),
        (f"{USAGE}unrecognized arguments: --triton", "bad-input", "--help"),
        ("run.sh: line 3: --use-sage-attention: command not found", "bad-input", "after main.py"),
    ],
    "newer build": [
        ("gpu: RTX 3090\nsageattention: 1.0.6\nout of resource: shared memory", "gpu-unsupported", UPGRADE),
        (SAGE.format(3) + HEADS.format(256), "head-dim-unsupported", UPGRADE),
        (
            "gpu: A100\nflash-attn: 2.1.0\nFlashAttention only supports head dimension 128",
            "head-dim-unsupported",
            "install flash --upgrade",
        ),
    ],
    "no exception": [
        (SAGE.format(5) + "Every picture comes out scrambled since last week.", "wrong-output", UPGRADE),
        ("gpu: RTX 4090\nSage attention is slower than sdpa for me.", "no-effect", "check sage --run"),
        ("gpu: RTX 4090\ntorch: 2.9.1+cu128\nIn ComfyUI my int8 model runs at half speed.", "cuda-mismatch", "cu130"),
    ],
    "false out of memory": [
        (out_of_memory("64.00 MiB", "15.10 GiB"), "known-bad-build", UPGRADE),
        (out_of_memory("more than 1EB memory", "1.10 GiB"), "known-bad-build", UPGRADE),
    ],
    "who must update": [
        (
            traceback("flash_attn/cute/softmax.py", "TypeError: exp2() missing 1 required positional argument: 'b'"),
            "dependency-conflict",
            "nvidia-cutlass-dsl",
        ),
        (
            traceback("flash_attn/cute/mask.py", "AttributeError: 'Tensor' object has no attribute 'fill'"),
            "dependency-conflict",
            "nvidia-cutlass-dsl",
        ),
        (
            traceback("xformers/ops/fmha/flash.py", "TypeError: fwd() takes 9 positional arguments but 10 were given"),
            "api-drift",
            "install xformers --upgrade",
        ),
    ],
    "a node's patch": [
        (
            f"gpu: RX 7900 XTX\n{NODE}NameError: name 'scale' is not defined",
            "wrong-vendor",
            "Bypass the node of Fast-Pack",
        ),
        (f"gpu: GTX 1080\n{NODE}KeyError: 'sm61'", "gpu-unsupported", "Bypass the node of Fast-Pack"),
        ("Patching comfy attention to use sageattn\nUnsupported CUDA architecture: sm70", "gpu-unsupported", "Bypass"),
    ],
    "prose": [
        (f"I'm on a Mac and get {NO_SAGE}", "wrong-vendor", "sdpa"),
        (f"I use a Mac mini and get\n{NO_SAGE}", "wrong-vendor", "sdpa"),
        ("It works on an A100, but on my Colab T4 I get\nNo module named 'flash_attn'", "package-missing", "sdpa"),
        ("With my 7900XTX I get\nNo module named 'sageattn3'", "wrong-vendor", "sdpa"),
        ("I am on Windows 11.\nNo module named 'triton'", "triton-missing", "triton-windows"),
    ],
}


@pytest.mark.parametrize(
    ("text", "code", "part"), [pytest.param(*case, id=kind) for kind, cases in KINDS.items() for case in cases]
)
def test_the_cause_and_its_fix(text, code, part):
    first = explain(text).findings[0]
    assert first.code == code
    assert part in first.fix


@pytest.mark.parametrize(
    "text",
    [
        out_of_memory("2.00 GiB", "1.10 GiB"),
        "AMD arch: gfx1201\nDevice: cuda:0 AMD Radeon RX 9070\nDevice: cuda:1 AMD Radeon(TM) Graphics",
        "AMD arch: gfx1103\nDevice: cuda:0 AMD Radeon 780M",
        "comfy-kitchen version: 0.2.10\nComfyUI version: 0.9.0\ngpu: GTX 1080",
        "You need pytorch with cu130 or higher to use optimized CUDA operations.\nKeyError: 'seed'",
        "The download is very slow.",
    ],
)
def test_no_cause_is_named(text):
    assert not explain(text).ok


@pytest.mark.parametrize(("post", "size"), [(5, 256), (3, 512)])
def test_no_upgrade_is_advised_where_it_is_no_cure(post, size):
    first = explain(SAGE.format(post) + HEADS.format(size)).findings[0]
    assert first.code == "head-dim-unsupported"
    assert "--upgrade" not in first.fix


@pytest.mark.parametrize(
    "text", ["RuntimeError: this only runs on an H100 with Linux", "I render at 1080 with sliding windows."]
)
def test_other_words_name_no_machine(text):
    env = explain(text).environment
    assert (env.gpu, env.python.os) == (None, None)


@pytest.mark.parametrize("python", ["/srv/my env/bin/python3", "D:\\AI\\venv\\Scripts\\python.exe"])
def test_the_python_in_comfyuis_own_error_is_used(python):
    error = "To use the `--use-sage-attention` feature, the `sageattention` package must be installed first."
    command = explain(f"{error}\ncommand:\n\t{python} -m pip install sageattention").findings[0].command
    assert command[:3] == ("kerneldoctor", "install", "sage")
    assert python in command


def test_memory_that_is_free_is_not_called_full():
    error = "CUDA out of memory. Tried to allocate 2.00 MiB (GPU 0; 24 GiB total capacity; 20.5 GiB free)"
    (finding,) = explain(error).findings
    assert "not full" in finding.message
    assert "smaller" not in finding.fix
