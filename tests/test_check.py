"""`check` through the command line, with stand-in drivers."""

import getpass
import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

from tests.support import drivers, wheels
from tests.support.envs import ON_WINDOWS, ROOT, Venv, cli, run
from tests.support.facts import paper_package, paper_torch
from tests.support.windows import posix_only

SHOWN = (
    "sage",
    "flash",
    "_flash_3_hub",
    "flash_4_hub",
    "sage_blackwell_hub",
    "xformers",
    "_native_cudnn",
    "aiter_fa2_hub",
)


@pytest.fixture
def machine(tmp_path):
    def make(**torch):
        venv = Venv(tmp_path / "venv")
        paper_torch(venv.site, **torch)
        return venv

    return make


def initials(result):
    return "".join(
        {"unsupported": "-", "untrusted": "t"}.get(result.status[name], result.status[name][0]) for name in SHOWN
    )


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("T4", "m----m--" if ON_WINDOWS else "-----m--"),  # a fork builds Sage for it there
        ("3090", "mmmm-mr-"),
        ("4090", "mmmm-mr-"),
        ("H100", "mmmm-mr-"),
        ("B200", "-m-m-mr-"),
        ("5090", "mm-mtmr-"),
    ],
)
@pytest.mark.windows
def test_nvidia_cards(machine, tmp_path, card, expected):
    result = machine().cli("check", "--json", env=drivers.nvidia(tmp_path, card))
    assert (result.returncode, initials(result)) == (0, expected)
    assert {finding["severity"] for finding in result.doc["findings"]} == {"note"}
    hardware = result.doc["environment"]["hardware"]
    assert (hardware["gpus"][0]["memory_mib"], hardware["driver_cuda"]) == (drivers.CARDS[card][3], "13.0")


@posix_only("sysfs")
def test_mi300x(machine, tmp_path):
    venv = machine(version="2.9.1+rocm6.4", cuda=None, hip="6.4.43484", archs="gfx90a gfx942")
    env = drivers.amd(tmp_path, 90010, 90402)
    result = venv.cli("check", "--json", env={**env, "HIP_VISIBLE_DEVICES": "1"})
    assert (result.returncode, initials(result)) == (0, "-m---m-m")
    assert result.doc["environment"]["hardware"]["gpus"] == [
        {"name": "gfx942", "arch": "gfx942", "memory_mib": 192 * 1024, "assumed": False}
    ]
    assert venv.cli("check", "aiter", "--json", env=env).status == {"aiter_fa2_hub": "unsupported"}  # gfx90a is first


@pytest.mark.parametrize(
    ("variables", "status", "says"),
    [
        ({}, "missing", "their order is unknown"),
        ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "unsupported", "on the other GPU, the NVIDIA GeForce RTX 4090"),
        (
            {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "1,0"},
            "missing",
            "on the other GPU, the Tesla T4",
        ),
        ({"CUDA_VISIBLE_DEVICES": "GPU-0a"}, "unsupported", "not the Tesla T4"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "unsupported", "hides every GPU"),
        ({"CUDA_VISIBLE_DEVICES": "-1,0"}, "unsupported", "hides every GPU"),
    ],
)
def test_unlike_gpus(machine, tmp_path, variables, status, says):
    result = machine().cli("check", "flash", "--json", env={**drivers.nvidia(tmp_path, "T4", "4090"), **variables})
    assert result.status == {"flash": status}
    assert says in result.stdout


@pytest.mark.parametrize(
    ("torch", "card", "driver", "code"),
    [
        ({"version": "2.9.1+cu130", "cuda": "13.0"}, "4090", {"driver": "550.54.14", "cuda": 12040}, "driver-too-old"),
        ({"version": "2.9.1+cpu", "cuda": None}, "4090", {}, "torch-cpu-only"),
        ({"version": "2.9.1+cu126", "cuda": "12.6", "archs": "sm_50 sm_80 sm_90"}, "5090", {}, "torch-lacks-arch"),
        ({}, "4090", {"init": "return 18"}, "no-gpu"),
        ({}, "4090", {"init": "sleep(1000); return 0"}, "no-gpu"),
        ({}, "4090", {"init": "return *(volatile int *)0"}, "no-gpu"),
        ({}, "4090", {"init": 'void exit(int); puts("noise"); exit(0)'}, "no-gpu"),
    ],
)
def test_torch_cannot_use_the_gpu(machine, tmp_path, torch, card, driver, code):
    env = {**drivers.nvidia(tmp_path, card, **driver), "KERNELDOCTOR_DRIVER_TIMEOUT": 2}
    result = machine(**torch).cli("check", "--json", env=env)
    assert (result.returncode, result.codes[0], initials(result)) == (1, code, "--------")
    assert result.codes.count(code) == 1
    assert result.status["native"] == "ready"


@pytest.mark.parametrize("distribution", ["aiter", "amd-aiter"])
def test_aiter_is_found_under_either_name(machine, distribution):
    venv = machine()
    paper_package(venv.site, distribution, "0.1.7")
    assert venv.cli("check", "--json").doc["environment"]["versions"]["aiter"] == "0.1.7"


@pytest.mark.smoke
def test_no_torch_and_no_driver_are_findings(tmp_path):
    venv = Venv(tmp_path / "empty")
    result = venv.cli("check", "--json", env=drivers.nvidia(tmp_path, "4090"))
    assert (result.returncode, result.codes[0], result.status["native"]) == (0, "torch-missing", "missing")
    result = venv.cli("check", "--json", env=drivers.nvidia(tmp_path, "4090", init="return 9"))
    assert (result.returncode, result.codes[:2]) == (0, ["torch-missing", "no-gpu"])


@pytest.mark.parametrize(
    ("args", "says"),
    [
        (["check", "saeg"], "did you mean sage"),
        (["check", "--gpu", "banana"], "unknown GPU"),
        (["check", "--python", "/no/such"], "no Python at"),
        (["check", "--python", shutil.which("hostname")], "not a working Python"),
        (["check", "--python", __file__], "not a Python that can be run"),
        (["install", "sage", "--find-links", "/no/such"], "does not exist"),
        (["install", "sage", "--source", "astrall"], "did you mean astral"),
        (["install", "sage", "--source", "mine=--pre"], "not an http"),
        (["install", "sage", "--find-links", "ftp://me:se/cret@127.0.0.1/x"], "'****@127.0.0.1/x' is not"),
        (["download", "native", "--dest", "/no/such"], "nothing to download"),
        (["download", "--dest", "x"], "Missing argument"),
        (["inspect", "/no/such.whl"], "no readable file"),
        (["trust", "../etc"], "not a Hub repository"),
        (["bench", "--shape", "1,2"], "unknown shape"),
        (["check", "\x1b[31mred"], "unknown backend"),
        (["chekc"], "No such command 'chekc'. Did you mean check?"),
        (["remove", "sage"], "Did you mean uninstall?"),
        (["sage"], "The commands are check, install"),
        (["install", "--dryrun"], "--dry-run"),
        (["--verison"], "--version"),
        (["--gpu", "T4", "install"], "Put install first"),
    ],
)
@pytest.mark.smoke
def test_bad_input_is_one_line_and_status_2(args, says):
    result = cli(*args)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert says in result.stderr
    assert "\x1b" not in result.stderr


def test_bad_input_with_json_is_still_a_document():
    assert cli("check", "saeg", "--json").codes == ["bad-input"]


@pytest.mark.smoke
def test_the_default_view_fits_a_screen_and_names_the_next_command(light):
    lines = light.cli("check").stdout.splitlines()
    assert len(lines) <= 40
    assert lines[-1].startswith("Next: ")
    assert (
        lines[-1].replace('"', "").endswith(f"kerneldoctor install --python {light.python} --gpu sm_86 --app diffusers")
    )


@pytest.mark.xfail(" " in getpass.getuser(), reason="a name with a space is missed outside the home folder")
def test_markdown_names_no_user_host_or_password(tmp_path, monkeypatch):
    user, host = getpass.getuser(), socket.gethostname()
    venv = Venv(tmp_path / f"{user}/{host}/venv")
    paper_torch(venv.site)
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:hunter2@127.0.0.1/simple")
    text = venv.cli("check", "sage", "--markdown", "--gpu", "H100").stdout
    assert "| `sage` | missing | files | package-missing |" in text
    assert re.search(r"[/\\]USER[/\\]", text)
    assert not any(secret in text for secret in (user, host, "hunter2"))


@pytest.mark.windows
def test_output_survives_a_code_page_and_a_closed_pipe(tmp_path):
    venv = Venv(tmp_path / "\u4e2d\u6587")
    assert "\\u4e2d" in venv.cli("check", env={"PYTHONIOENCODING": "cp437"}).stdout
    read, write = os.pipe()
    os.close(read)
    for args in (["check"], ["check", "saeg", "--json"]):
        command = [sys.executable, "-m", "kerneldoctor", *args]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=write, stderr=subprocess.PIPE, cwd=ROOT)
        assert (result.returncode, result.stderr) == (1, b"")
    os.close(write)


@posix_only("a pseudo-terminal")
@pytest.mark.parametrize(("no_color", "coloured"), [(None, True), ("1", False)])
def test_colour_on_a_terminal(no_color, coloured):
    main, terminal = os.openpty()
    code = f"import os, runpy; os.dup2({terminal}, 1); runpy.run_module('kerneldoctor', run_name='__main__')"
    run(sys.executable, "-c", code, "check", "native", pass_fds=[terminal], cwd=ROOT, env={"NO_COLOR": no_color})
    assert (b"\x1b[" in os.read(main, 9999)) == coloured


def test_shell_completion():
    env = {"_KERNELDOCTOR_COMPLETE": "bash_complete", "COMP_WORDS": "kerneldoctor install xf", "COMP_CWORD": "2"}
    assert cli(env=env).stdout.split() == ["plain,xformers"]


@pytest.mark.torch
def test_looking_is_free(venv, tmp_path):
    wheel, before = wheels.sage(tmp_path), venv.snapshot()
    seen = venv.script(f"""
        import json, sys
        events = []
        sys.addaudithook(lambda name, _: name in ("socket.connect", "subprocess.Popen") and events.append(name))
        import kerneldoctor as kd
        answers = [kd.check(gpu="H100").ok, kd.inspect({str(wheel)!r}, gpu="8.6").ok, kd.explain("hello").ok]
        print(json.dumps([answers, events, [name for name in ("torch", "diffusers") if name in sys.modules]]))
    """)
    assert seen == [[True, True, False], [], []]
    assert venv.snapshot() == before


def test_under_pipx_the_activated_environment_is_the_target(venv, tmp_path):
    other = Venv(tmp_path / "other")
    command = [venv.python, "-m", "kerneldoctor", "check"]
    assert str(other.python) not in run(*command, cwd=ROOT, env={"VIRTUAL_ENV": other.path}).stdout
    (venv.path / "pipx_metadata.json").touch()
    assert str(other.python) in run(*command, cwd=ROOT, env={"VIRTUAL_ENV": other.path}).stdout


def test_under_pipx_the_projects_environment_is_found_or_asked_for(app, tmp_path):
    (app.path / "pipx_metadata.json").touch()
    shutil.rmtree(tmp_path / "base")  # its torch
    inner = tmp_path / "project/src"
    inner.mkdir(parents=True)
    (inner.parent / "uv.lock").touch()
    Venv(tmp_path / ".venv")  # not this project's

    def tool(*words, **env):
        env = {"PYTHONPATH": ROOT, "VIRTUAL_ENV": None, "CONDA_PREFIX": None, **env}
        return run(app.python, "-m", "kerneldoctor", *words, cwd=inner, env=env, input="hello")

    for words in (["check"], ["install", "--yes"]):
        result = tool(*words)
        assert (result.returncode, "--python PATH" in result.stderr, result.stdout) == (2, True, "")
    assert tool("trust", f"some/kernel@{'a' * 40}", "--yes").returncode == 0
    project = Venv(inner.parent / ".venv")
    assert str(project.python) in tool("check", CONDA_PREFIX=app.path, CONDA_DEFAULT_ENV="base").stdout
    other = Venv(inner.parent / "other")
    assert str(other.python) in tool("check", UV_PROJECT_ENVIRONMENT="other").stdout
