"""Finding ComfyUI, and answering for it."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support import comfy, wheels
from tests.support.envs import Venv, cli, run
from tests.support.facts import paper_package, paper_torch


@pytest.fixture
def base(tmp_path, monkeypatch):
    paper_torch(tmp_path / "base")
    monkeypatch.setenv("KERNELDOCTOR_GPU", "sm_86")
    return tmp_path / "base"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "my ComfyUI 李"


def seen(*args, **options):
    found = cli("check", "--json", *args, **options).doc["environment"]
    return found["app"]["name"], found["app"]["kind"], Path(found["python"]["executable"])


@pytest.mark.windows
def test_the_portable_build_is_found_from_each_of_its_folders(base, tmp_path):
    outer = tmp_path / "ComfyUI_windows_portable_nvidia"
    root = outer / "ComfyUI_windows_portable"
    venv = comfy.portable(root, base)
    expected = ("comfyui", "portable", venv.python)
    for place in (outer, root, root / "ComfyUI", venv.path, venv.python):
        assert seen("--python", place) == expected
    for place in (root, root / "ComfyUI/comfy", venv.path):
        assert seen(cwd=place) == expected


@pytest.mark.parametrize("where", ["ComfyUI/venv", "ComfyUI/.venv", "venv", ".venv"])
def test_a_checkout_has_its_venv_in_or_beside_it(base, root, where):
    checkout, venv = comfy.source(root / "ComfyUI"), Venv(root / where, base)
    expected = ("comfyui", "checkout", venv.python)
    assert seen("--python", checkout) == seen("--python", venv.path) == seen(cwd=checkout / "comfy") == expected


def test_a_folder_that_merely_holds_comfyui_is_not_taken_for_it(base, root):
    Venv(comfy.source(root / "ComfyUI") / "venv", base)
    other = Venv(root / ".venv", base)
    (root / "project").mkdir()
    assert seen("--python", other.path) == ("torch", None, other.python)
    for place in (root, root / "project"):
        assert seen(cwd=place)[1:] == (None, Path(sys.executable))


def test_a_checkout_with_no_python_is_served_from_inside(base, root, tmp_path):
    checkout, elsewhere = comfy.source(root / "ComfyUI"), Venv(tmp_path / "envs/comfy", base)
    refused = cli("check", "--python", checkout)
    assert (refused.returncode, "has no Python in or beside it" in refused.stderr) == (2, True)
    result = elsewhere.cli("check", "--json", cwd=checkout)
    assert result.doc["environment"]["app"]["kind"] == "checkout"
    assert result.next[-2:] == ["--app", "comfyui"]  # it may be run from another folder


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_python_is_not_run_unasked(base, root):
    venv = comfy.portable(root, base)
    os.chown(venv.path, 54321, 54321)
    assert seen(cwd=root)[2] == Path(sys.executable)
    assert seen("--python", root)[2] == venv.python


def test_desktop_is_found_by_the_users_folder_and_by_the_programs(base, root, house, tmp_path):
    venv, program = comfy.desktop(root, base), tmp_path / "local/Programs/ComfyUI"
    comfy.source(program / "resources/ComfyUI")
    (tmp_path / "roaming/ComfyUI").mkdir(parents=True)
    (tmp_path / "roaming/ComfyUI/config.json").write_text(json.dumps({"basePath": str(root)}), encoding="utf-8-sig")
    env = {"APPDATA": tmp_path / "roaming", "LOCALAPPDATA": tmp_path / "local"}
    for place in (root, program):
        assert seen("--python", place, env=env) == ("comfyui", "desktop", venv.python)
    wheels.light_sage(house)
    result = cli("install", "--yes", "--json", cwd=root / "models", env=env)
    assert '"use-sage-attention": "" to "Comfy.Server.LaunchArgs"' in result.doc["use"]
    assert result.doc["use"].endswith(str(root / "user/default/comfy.settings.json"))
    assert venv.cli("check", "--json", env=env).doc["environment"]["app"]["flags"] == list(comfy.FLAGS)


def test_an_old_diffusers_blocks_nothing_and_no_hub_kernel_is_offered(base, root, house):
    venv = comfy.portable(root, base)
    paper_package(venv.site, "diffusers", "0.27.2")
    (venv.site / "diffusers").mkdir()
    (venv.site / "diffusers/__init__.py").write_text("raise ImportError('too old for this huggingface_hub')")
    for words in (["check", "--all"], ["check", "--gpu", "H100"], ["check", "--markdown"], ["install", "sage", "-y"]):
        text = venv.cli(*words, env={"DIFFUSERS_ATTN_BACKEND": "SAGE"}).stdout
        assert not re.search(r"_hub|\bdiffusers", text)
    assert "_flash_3_hub" in venv.cli("check", "--json").status
    wheels.light_sage(house)
    launcher = (root / "run_nvidia_gpu.bat").read_bytes()
    result = cli("install", "sage", "--yes", "--python", root)
    assert result.stdout.endswith(f"starts ComfyUI to: {comfy.START} --use-sage-attention\n")
    assert (root / "run_nvidia_gpu.bat").read_bytes() == launcher
    assert venv.cli("check", "sage", "--app", "diffusers", "--json").status == {"sage": "unsupported"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "line"),
    [
        (f"{comfy.START} --fast\npause", f"{comfy.START} --fast"),
        (f"REM {comfy.START}\n{comfy.START} --use-flash-attention --lowvram", f"{comfy.START} --lowvram"),
        (
            f'@echo off\n{comfy.START} ^\n  --output-directory "D:\\R&D 图"',
            f'{comfy.START} --output-directory "D:\\R&D 图"',
        ),
        (f"set HF_TOKEN=secret && {comfy.START} 2>log.txt", comfy.START),
        ("", comfy.START),
    ],
    ids=["plain", "another flag", "continued", "several commands", "empty"],
)
@pytest.mark.windows
def test_the_line_is_the_users_own_with_one_attention_flag(base, root, text, line, encoding):
    venv = comfy.portable(root, base)
    paper_package(venv.site, "sageattention", "2.2.0")
    (venv.site / "sageattention.py").touch()
    (root / "run_nvidia_gpu.bat").write_text(text, encoding=encoding, newline="\r\n")
    result = venv.cli("check", "--json")
    assert result.doc["use"].endswith(f"to: {line} --use-sage-attention")
    assert "secret" not in result.stdout


def test_flash_needs_xformers_out_of_the_way(base, root):
    venv = comfy.portable(root, base)
    for name, version in (("flash_attn", "2.5.8"), ("xformers", "0.0.33")):
        paper_package(venv.site, name, version)
        (venv.site / f"{name}.py").touch()
    assert venv.cli("check", "--json").doc["use"].endswith(f"{comfy.START} --use-flash-attention --disable-xformers")
    (root / "run_nvidia_gpu.bat").write_text(f"{comfy.START} --disable-xformers --use-flash-attention")
    assert venv.cli("check", "--json").doc["use"].endswith("run_nvidia_gpu.bat has it already")


def kitchen(folder, version):
    source = "def int8_attention(q, k, v, scale=None, attn_mask=None): pass\n"
    files = {"comfy_kitchen/__init__.py": source, "comfy_kitchen/backends/cuda/_C.so": "not read"}
    return wheels.wheel(folder, "comfy-kitchen", version, files)


@pytest.mark.parametrize(
    ("flags", "installed"), [((), "sageattention 1.0.6"), ((comfy.KITCHEN,), "comfy-kitchen 0.2.40")]
)
def test_best_is_what_this_copy_has_a_flag_for(base, root, house, flags, installed):
    venv = comfy.portable(root, base, flags=flags, requirements="torch\r\ncomfy_kitchen==0.2.40 # its own\r\n")
    wheels.light_sage(house, "1.0.6")
    kitchen(house, "0.2.40")
    kitchen(house, "0.2.44")
    result = venv.cli("install", "--yes", "--json")
    assert [f"{step['name']} {step['version']}" for step in result.doc["steps"]] == [installed]
    assert result.doc["use"].endswith(flags[0] if flags else "--use-sage-attention")
    assert venv.cli("check", "--json").doc["next"] is None


def test_a_kernel_that_this_copy_cannot_call_says_so(base, root, house):
    venv = comfy.portable(root, base)
    kitchen(house, "0.2.44")
    result = venv.cli("install", "kitchen", "--yes", "--json")
    assert (result.returncode, result.doc["use"], "no-effect" in result.codes) == (0, None, True)
    assert "only a newer ComfyUI can call kitchen" in venv.cli("check").stdout


def test_comfyuis_own_kitchen_is_left_alone(base, root, house, tmp_path):
    venv = comfy.portable(root, base, flags=[comfy.KITCHEN])
    venv.add(kitchen(tmp_path, "0.2.10"))
    kitchen(house, "0.2.44")
    before = venv.snapshot()
    result = venv.cli("install", "kitchen", "--yes", "--json")
    assert (result.returncode, result.doc["findings"][0]["fix"]) == (1, "Update ComfyUI, with its requirements.")
    assert venv.cli("install", "--yes").returncode == venv.cli("check").returncode == 0
    assert venv.snapshot() == before


@pytest.mark.skipif(sys.platform == "win32", reason="tests/windows has a real embedded Python")
def test_an_embedded_python_does_not_see_the_users_site(base, root, tmp_path):
    venv = comfy.portable(root, base)
    config = venv.path / "pyvenv.cfg"
    config.write_text(config.read_text().replace("packages = false", "packages = true"))  # which shows the user's site
    env = {"PYTHONUSERBASE": tmp_path / "user"}
    site = Path(run(venv.python, "-m", "site", "--user-site", env=env).stdout.strip())
    paper_package(site, "sageattention", "2.2.0")
    (site / "sageattention.py").touch()
    assert venv.cli("check", "sage", "--json", env=env).status == {"sage": "ready"}
    (venv.python.parent / "python399._pth").touch()
    assert venv.cli("check", "sage", "--json", env=env).status == {"sage": "missing"}


def test_explain_answers_for_comfyui(tmp_path):
    error = "AssertionError: headdim should be in [64, 96, 128]."
    frame = 'File "D:\\ComfyUI\\comfy\\ldm\\modules\\attention.py", line 541, in attention_sage\n'
    for text, words in ((frame + error, []), (error, ["--app", "comfyui"])):
        result = cli("explain", "--json", *words, input=text)
        assert result.doc["environment"]["app"]["name"] == "comfyui"
        assert "--use-pytorch-cross-attention" in result.doc["findings"][0]["fix"]
    assert "ComfyUI" not in cli("explain", input=error).stdout
