"""From a bare `install` to a model that calls the kernel, with the registry's comfy-kitchen and torch."""

import pytest

from kerneldoctor import catalogue
from kerneldoctor.probe import contents
from tests.support import drivers, kitchen
from tests.support.envs import TEST_SITE, Venv, registry_wheel

GPU = ("--gpu", "RTX 4090")
LAUNCH = """
import json, torch, comfy_kitchen.sage_attention as real
from tests.support import kitchen
real._int8_attention_cuda = kitchen.launch(calls := [])
from kerneldoctor.rules import ranking
ranking.SHORT_MS = 0  # so that a tiny call is raced
"""
# How often a tuned model calls the kernel depends on the clock.
UNTUNED = """
tuned = sorted(set(calls))
calls.clear()
kerneldoctor.ensure_backend("best").apply(pipe, tune=False)
models.forward(pipe, inputs)
print(json.dumps([tuned, calls]))
"""


@pytest.mark.torch
@pytest.mark.parametrize("which", ["venv", "venv_291"])
def test_one_command_and_one_line(request, which):
    venv = request.getfixturevalue(which)
    assert venv.cli("check", *GPU, "--json").next == [
        "install",
        *("--python", str(venv.python), "--gpu", "sm_89"),
    ]
    before = set(venv.pip("freeze").split())
    result = venv.cli("install", *GPU, "--source", "pip", "--yes")
    (added,) = set(venv.pip("freeze").split()) ^ before
    assert (result.returncode, added.partition("==")[0]) == (0, "comfy-kitchen")
    assert "kitchen (8-bit) is the best available kernel" in result.stderr
    assert "Not contacted without your consent: Astral" in result.stdout
    checked = venv.cli("check", *GPU, "--json").doc
    assert (checked["ok"], checked["best"], checked["next"]) == (True, "kitchen", None)
    assert result.stdout.splitlines()[-1] == f"Use: {checked['use']}"
    model = "from tests.support import models\npipe, inputs = models.tiny_flux()\n"
    (venv.site / "tools.pth").write_text(str(TEST_SITE))  # kerneldoctor itself, without which `use` is a command
    line = venv.cli("check", *GPU, "--json").doc["use"]
    program = f"{LAUNCH}{model}{line}\nmodels.forward(pipe, inputs)\n{UNTUNED}"
    assert venv.script(program, env={"KERNELDOCTOR_GPU": "4090"}) == [["plain"], ["plain"] * 2]


@pytest.mark.torch
@pytest.mark.parametrize("which", ["venv", "venv_291"])
def test_an_old_driver_is_judged_before_any_download(request, which, tmp_path, server):
    old = drivers.nvidia(tmp_path, "4090", driver="570.133.07", cuda=12080)
    result = request.getfixturevalue(which).cli(
        "install", "kitchen", "--source", f"pip={server.url}", "--yes", "--json", env=old
    )
    assert (result.returncode, set(result.codes), server.requests) == (1, {"driver-too-old"}, [])
    assert result.doc["findings"][0]["fix"] == "Update the NVIDIA driver to 580 or later."


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.essential
def test_run_and_bench_call_it(tmp_path):
    venv = Venv.over_tests(tmp_path / "venv", kitchen.real())
    assert venv.cli("check", "ck", "--run", *GPU, "--json").codes == ["no-gpu"]  # the real launch needs one
    hook = tmp_path / "hook"
    hook.mkdir()
    (hook / "sitecustomize.py").write_text(f"import sys\nif 'boot' in str(sys.orig_argv):\n    exec({LAUNCH!r})")
    (venv.site / "hook.pth").write_text(str(hook))
    result = venv.cli("bench", "kitchen", "--repeats", "3", *GPU, "--json")
    assert (result.returncode, [row["backend"] for row in result.doc["results"]]) == (0, ["native", "kitchen"])


@pytest.mark.torch
@pytest.mark.parametrize(
    ("release", "options", "code"),
    [("0.2.28", (), "package-too-old"), ("0.2.44", ("--platform", "macosx_14_0_arm64"), "arch-missing")],
    ids=["before attention came", "the pure-Python build"],
)
@pytest.mark.slow
def test_wheels_that_have_no_kernel(venv, release, options, code):
    result = venv.cli("inspect", registry_wheel(f"comfy-kitchen=={release}", *options), *GPU, "--json")
    assert (result.returncode, result.codes) == (1, [code])


@pytest.mark.parametrize(
    "changed",
    [
        "def int8_attention(q, k, v, *, sm_scale=None, attn_mask=None): ...",
        "def int8_attention(q, k, v, layout, *, scale=None, attn_mask=None): ...",
        "def renamed(q, k, v): ...",
        "int8_attention = lambda qkv: qkv",  # which only importing it shows
    ],
)
def test_the_newest_release_whose_function_is_as_expected(light, house, changed):
    kitchen.light(house, "0.2.45", changed)
    kitchen.light(house, "0.2.44")
    result = light.cli("install", "comfy-kitchen", "--yes", "--json")
    assert (result.returncode, [step["version"] for step in result.doc["steps"]]) == (0, ["0.2.44"])


@pytest.mark.parametrize(
    "source",
    [
        "def int8_attention(q, k, v, scale=None, attn_mask=None, later=False): ...",
        "def int8_attention(*args, **options): ...",
        "from .kernels import *",
        "from comfy_kitchen import int8_attention",
        "def int8_attention(",
    ],
)
def test_a_function_that_may_fit_is_not_refused(source):
    expected = catalogue.packages()["comfy-kitchen"].signature
    assert contents.signature_drift(expected, {"comfy_kitchen/__init__.py": source.encode()}.get) is None


def test_an_apps_older_copy_is_no_fault_and_install_replaces_it(light, house, tmp_path):
    light.add(kitchen.light(tmp_path, "0.2.7"))
    result = light.cli("check", "--json")
    assert (result.returncode, result.status["kitchen"], result.next[0]) == (0, "broken", "install")
    kitchen.light(house)
    (step,) = light.cli("install", "--yes", "--json").doc["steps"]
    assert (step["replaces"], step["version"]) == ("0.2.7", "0.2.44")
