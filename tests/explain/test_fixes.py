"""Whatever the error, the app and the machine, a fix names what to change and is no command that must fail."""

import re
import shlex

import pytest

from kerneldoctor import catalogue
from kerneldoctor.api.explaining import explain
from kerneldoctor.catalogue.names import backend_name
from kerneldoctor.core.versions import minor
from kerneldoctor.explainer import data
from kerneldoctor.rules import apps
from kerneldoctor.rules.hardware import accepts
from tests.explain.samples import NO_IMAGE

EXAMPLES = [f"{row.context}\n{row.example}" for entry in data.errors().errors for row in entry.patterns]
PYTHON = "/srv/my env/bin/python"
CONDA_ROW = "[conda] pytorch     2.5.1      py3.12_cuda12.4_cudnn9.1.0_0    pytorch"
MACHINES = {
    "unknown": "",
    "T4": f"** Python executable: {PYTHON}\npython: 3.12\ngpu: T4\ntorch: 2.9.1+cu128",
    "RTX 50": f"** Python executable: {PYTHON}\npython: 3.12\ngpu: RTX 5080\ntorch: 2.8.0+cu128",
    "Radeon": f"** Python executable: {PYTHON}\npython: 3.12\ngpu: gfx1100\ntorch: 2.9.1+rocm6.4",
    "conda": f"gpu: A100\nPyTorch version: 2.5.1\n{CONDA_ROW}",
    "Windows": "** Python executable: C:\\a\\python_embeded\\python.exe\ngpu: RTX 4090\ntorch: 2.9.1+cu128",
}
VAGUE = (
    r"that package|the caller|another backend|other backends|uninstall (?:-y )?torch\b|pip check|[{}]|None\b(?!:| is)"
)
# Where torch's own files or dependencies are at fault, installing it again is the cure.
RESTORES_TORCH = ("package-damaged", "package-clash", "dependency-missing", "torch-mismatch", "cuda-mismatch")


def faults(finding, env):
    """What is wrong with one fix."""
    if not finding.fix or re.search(VAGUE, finding.fix):
        yield "vague"
    if 'set_attention_backend("' in finding.fix and env.app.name in ("comfyui", "transformers"):
        yield "a setting of another app"
    argv = finding.command
    if argv is None:
        if re.match(r"(?:kerneldoctor|sudo|conda) (?!needs)|\S*python\S* -", finding.fix):
            yield "a command without its words"
        return
    if env.python.shell == "posix" and tuple(shlex.split(finding.fix)) != argv:
        yield "other words than those that are printed"
    if (
        env.python.foreign
        and argv[0] not in ("sudo", "conda")
        and argv[1] != "trust"
        and env.python.executable not in argv
    ):
        yield "not aimed"
    if argv[:2] == ("kerneldoctor", "install"):
        yield from install_faults(backend_name(argv[2], env.dispatcher.names, packages=True), env)
    if env.torch and env.torch.conda and "pip" in argv and any(re.match(r"torch\b|torchvision", word) for word in argv):
        yield "pip over conda's torch"
    if env.torch and f"torch=={minor(env.torch.version)}.*" in argv and finding.code not in RESTORES_TORCH:
        build = env.torch.version.partition("+")[2]
        if argv[-1].endswith(f"/{build}") and "triton" not in finding.code + finding.message:  # torch brings it
            yield "the same torch"


def install_faults(backend, env):
    if not apps.can_call(env, backend):
        yield "the app cannot call it"
    releases = [catalogue.hardware_of(backend, version) for version in (None, "1.0")]
    if env.gpu and all(accepts(hardware, env.gpu, env.python.os) == "no" for hardware in releases):
        yield "the GPU cannot run it"
    if env.torch and env.torch.hip and backend in ("flash", "_flash_3"):
        yield "no wheel for ROCm"
    if backend == "xformers" and env.gpu and env.gpu.sm == 120 and env.torch and minor(env.torch.version) == "2.8":
        yield "no release for this torch runs on this GPU"


def cases():
    for app in catalogue.apps():
        for machine in MACHINES:
            usual = machine == "unknown" or (app, machine) in (("comfyui", "Radeon"), ("diffusers", "T4"))
            yield pytest.param(app, machine, marks=() if usual else pytest.mark.slow)


@pytest.mark.parametrize(("app", "machine"), list(cases()))
def test_every_example_gets_a_fix_that_can_be_followed(app, machine):
    wrong, judged = set(), 0
    for example in EXAMPLES:
        report = explain(f"{MACHINES[machine]}\n{example}", app=app)
        causes = [finding for finding in report.findings if finding.code not in ("unknown", "advice")]
        judged += bool(causes)
        wrong.update(
            (fault, finding.code, finding.fix) for finding in causes for fault in faults(finding, report.environment)
        )
    assert sorted(wrong) == []
    assert judged > 0.9 * len(EXAMPLES)


@pytest.mark.parametrize(("torch", "program"), [("2.5.1", "conda"), ("2.6.0+cu124", "/opt/conda/envs/a/bin/python")])
def test_torch_is_replaced_by_the_installer_that_put_it_there(torch, program):
    facts = f"gpu: RTX 5090\nPyTorch version: {torch}\n{CONDA_ROW}"
    frame = 'File "/opt/conda/envs/a/lib/python3.12/site-packages/torch/nn/a.py", line 1'
    first = explain(f"{facts}\n{frame}\n{NO_IMAGE}").findings[0]
    assert (first.code, first.command[0]) == ("torch-lacks-arch", program)
    assert "/opt/conda/envs/a" in first.fix


def test_an_old_gpu_gets_a_torch_that_still_has_its_code():
    first = explain(f"gpu: Tesla K80\ntorch: 2.9.1+cu128\n{NO_IMAGE}").findings[0]
    assert (first.code, first.command[-1]) == ("torch-lacks-arch", "https://download.pytorch.org/whl/cu118")


CU126 = "--index-url https://download.pytorch.org/whl/cu126"


@pytest.mark.parametrize(
    ("facts", "arguments"),
    [
        ("torch: 2.9.1+cu126\ntorchvision: 0.23.0", f"--no-deps torchvision==0.24.* {CU126}"),
        ("torch: 2.9.1+cu126", f"--no-deps torchvision==0.24.* {CU126}"),
        ("torch: 2.9.1+cu126\ntorchvision: 0.24.1+cpu", f"--force-reinstall --no-deps torchvision==0.24.* {CU126}"),
        ("torch: 2.9.1\ntorchvision: 0.23.0", "--no-deps torchvision==0.24.*"),
    ],
)
def test_torchvision_comes_from_the_index_that_torch_came_from(facts, arguments):
    first = explain(f"{facts}\nRuntimeError: operator torchvision::nms does not exist").findings[0]
    assert " ".join(first.command).partition(" install ")[2] == arguments
