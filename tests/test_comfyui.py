"""Finding ComfyUI, and answering for it."""

import json
import os
import re
import runpy
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import comfy, killing, wheels
from tests.support import kitchen as kitchens
from tests.support.envs import ROOT, Venv, cli, run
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


def steps(result):
    return [step["name"] for step in result.doc["steps"]]


@pytest.fixture
def node(root):
    """Where the node's file goes in the portable build."""
    (root / "ComfyUI/custom_nodes").mkdir(parents=True)
    return root / "ComfyUI/custom_nodes/kerneldoctor_node.py"


@pytest.mark.windows
def test_install_adds_the_node_and_undo_takes_it_out(base, root, node, house, monkeypatch):
    venv = comfy.portable(root, base)
    wheels.light_sage(house)
    assert (steps(venv.cli("install", "--dry-run", "--json")), node.exists()) == (
        ["sageattention", "comfyui-node"],
        False,
    )
    result = venv.cli("install", "--yes", "--json")
    assert re.fullmatch(r".*Fast Attention \(kerneldoctor\).*mode best.*--use-sage-attention", result.doc["use"])
    assert str(ROOT) in result.doc["use_needs"]
    assert venv.cli("check", "--json").doc["use"] == result.doc["use"]
    assert list(runpy.run_path(str(node))["NODE_CLASS_MAPPINGS"]) == ["KernelDoctorAttention"]
    without_kerneldoctor = run(venv.python, node, cwd=root)
    assert (without_kerneldoctor.returncode, "node is off" in without_kerneldoctor.stderr) == (0, True)
    undone = venv.cli("undo", "--json")
    assert (undone.doc["removed"], node.exists()) == (["sageattention 2.2.0", "comfyui-node 1"], False)
    assert "--use-sage-attention" in undone.doc["findings"][0]["message"]


def test_the_node_is_offered_for_a_kernel_that_is_there(base, root, node, house):
    venv = comfy.portable(root, base)
    venv.add(wheels.light_sage(house))
    unasked = venv.cli("install", "--json")
    assert (unasked.returncode, node.exists(), unasked.status) == (0, False, {"sage": "ready"})
    assert steps(venv.cli("install", "sage", "--yes", "--json")) == ["comfyui-node"]
    assert steps(venv.cli("install", "--yes", "--json")) == []
    node.write_text(node.read_text() + "# mine\n")
    assert "so it stays" in venv.cli("undo").stdout
    assert node.read_text().endswith("# mine\n")


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="there is no second file system")
def test_custom_nodes_may_lie_on_another_drive(base, root, house):
    venv = comfy.portable(root, base)
    wheels.light_sage(house)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        (root / "ComfyUI/custom_nodes").symlink_to(elsewhere)
        assert (venv.cli("install", "--yes").returncode, os.listdir(elsewhere)) == (0, ["kerneldoctor_node.py"])
        assert (venv.cli("undo").returncode, os.listdir(elsewhere)) == (0, [])


@pytest.mark.parametrize("obstacle", ["a file of that name", "no hook"])
def test_the_kernel_is_installed_where_the_node_cannot_be(base, root, node, house, obstacle):
    venv = comfy.portable(root, base)
    mine = node if obstacle != "no hook" else root / "ComfyUI/comfy/ldm/modules/attention.py"
    mine.parent.mkdir(parents=True, exist_ok=True)
    mine.write_text("mine = 1")
    wheels.light_sage(house)
    result = venv.cli("install", "--yes", "--json")
    assert (result.returncode, steps(result), result.doc["use"][:6]) == (0, ["sageattention"], "--use-")
    assert (venv.cli("undo").returncode, mine.read_text()) == (0, "mine = 1")


@pytest.mark.windows
def test_a_killed_install_or_undo_of_the_node_is_taken_back(base, root, node, house):
    venv = comfy.portable(root, base)
    venv.add(wheels.light_sage(house))
    journal = venv.path / ".kerneldoctor/journal.json"
    killing.start(venv, "install", "--yes", before_rename=2).wait()
    assert (journal.exists(), node.exists()) == (True, True)
    assert (venv.cli("undo").returncode, node.exists()) == (0, False)
    venv.cli("install", "--yes")
    text = node.read_text()
    killing.start(venv, "undo", before_rename=3).wait()
    assert (journal.exists(), node.exists()) == (True, False)
    assert (venv.cli("undo").returncode, node.read_text()) == (0, text)
    record = next(journal.parent.glob("*/record.json"))
    record.write_text(record.read_text().replace("kerneldoctor_node.py", "other.py"))
    assert venv.cli("undo", "--json").codes == ["store-damaged"]


@pytest.mark.windows
def test_a_flag_whose_kernel_is_gone_is_a_fault(base, root, house):
    venv = comfy.portable(root, base)
    wheels.light_sage(house)
    (root / "run_nvidia_gpu.bat").write_text(f"{comfy.START} --use-sage-attention")
    checked, fixed = venv.cli("check", "--json"), venv.cli("fix", "--yes")
    assert (checked.returncode, checked.next[:2]) == (1, ["install", "sage"])
    assert (fixed.returncode, "Nothing is broken" in fixed.stdout) == (1, False)
    assert venv.cli("install", "sage", "--yes").returncode == venv.cli("check").returncode == 0
    assert "will not start without" in venv.cli("uninstall", "sage", "--dry-run").stdout
    assert "will not start without" in venv.cli("undo").stdout


@pytest.mark.parametrize(
    ("command", "have", "pin", "gpu", "encoding"),
    [
        ("fix", "0.2.31", "0.2.39", "sm_86", "utf-16"),
        ("install", "0.2.31", "0.2.39", "sm_86", "utf-8-sig"),
        ("fix", "0.2.10", "0.2.12", "sm_70", "utf-8"),
    ],
)
@pytest.mark.windows
def test_a_kitchen_behind_the_pin_is_brought_up_to_it(root, house, tmp_path, command, have, pin, gpu, encoding):
    paper_torch(tmp_path / "base", archs="sm_70 sm_86")
    venv, env = comfy.portable(root, tmp_path / "base", flags=[comfy.KITCHEN]), {"KERNELDOCTOR_GPU": gpu}
    (root / "ComfyUI/requirements.txt").write_text(f"torch\ncomfy-kitchen=={pin}\n", encoding=encoding)
    venv.add(kitchens.light(tmp_path, have))
    wheels.light_sage(house, "1.0.6")
    kitchens.light(house, "0.2.44")
    checked = venv.cli("check", "--json", env=env)
    assert (checked.returncode, checked.codes[0], checked.next[0]) == (1, "package-too-old", "fix")
    kitchens.light(house, pin)
    result = venv.cli(command, "--yes", "--json", env=env)
    assert (result.returncode, [step["version"] for step in result.doc["steps"]]) == (0, [pin])
    assert venv.cli("check", env=env).returncode == 0


@pytest.mark.parametrize(
    ("torch", "cuda", "status", "found"),
    [("2.6.0", "12.6", 1, ["torch-too-old"]), ("2.9.1", "12.8", 0, ["cuda-mismatch"]), ("2.9.1", "13.0", 0, [])],
)
def test_torch_is_judged_against_comfyuis_kitchen(root, tmp_path, torch, cuda, status, found):
    paper_torch(tmp_path / "base", f"{torch}+cu{cuda.replace('.', '')}", cuda)
    venv = comfy.portable(root, tmp_path / "base", flags=[comfy.KITCHEN], requirements="comfy-kitchen==0.2.44")
    venv.add(kitchens.light(tmp_path))
    result = venv.cli("check", "--json", "--gpu", "sm_86")
    own = [finding for finding in result.doc["findings"] if "ComfyUI" in finding["message"] and finding["command"]]
    assert (result.returncode, [finding["code"] for finding in own]) == (status, found)
    assert all(finding["message"] in venv.cli("check", "--gpu", "sm_86").stdout for finding in own)


@pytest.mark.windows
@pytest.mark.parametrize("migrated", [False, True])
def test_todays_desktop_is_found_with_its_python_nodes_and_flags(base, root, house, tmp_path, migrated):
    folder, env = tmp_path / "ComfyUI-Installs/Main", {"APPDATA": tmp_path / "roaming"}
    venv = comfy.managed(folder, *[base] * (not migrated)) or comfy.desktop(root, base)
    if migrated:
        assert "was not found" in cli("install", "--yes", cwd=folder, env=env).stderr
    record = {"installPath": str(folder), "launchArgs": "--token secret --use-sage-attention"}
    record |= {"adopted": True, "adoptedBaseDir": str(root)} if migrated else {}
    (tmp_path / "roaming/Comfy Desktop").mkdir(parents=True)
    (tmp_path / "roaming/Comfy Desktop/installations.json").write_text(json.dumps([7, {"installPath": 7}, record]))
    expected = ("comfyui", "desktop", venv.python)
    assert seen("--python", folder, env=env) == seen(cwd=folder / "ComfyUI", env=env) == expected
    checked = venv.cli("check", "--json", env=env)
    assert (checked.returncode, "secret" in checked.stdout) == (1, False)
    wheels.light_sage(house)
    assert "Startup Args" in cli("install", "--yes", "--json", cwd=folder, env=env).doc["use"]
    assert (venv.path.parent / "custom_nodes/kerneldoctor_node.py").exists()


@pytest.mark.windows
def test_a_sage_with_a_known_fault_leads_to_its_cure(base, root, house, tmp_path):
    venv = comfy.portable(root, base)
    venv.add(wheels.light_sage(tmp_path, "2.2.0+cu128torch2.9.1andhigher.post4"))
    wheels.light_sage(house, "2.2.0+cu128torch2.9.0andhigher.post6")
    checked = venv.cli("check", "--json")
    assert (checked.codes[0], checked.next[:3]) == ("known-bad-build", ["install", "sage", "--upgrade"])
    assert "Nothing is broken" not in venv.cli("fix", "--yes").stdout
    assert steps(cli(*checked.next, "--yes", "--json")) == ["sageattention"]
    assert "known-bad-build" not in venv.cli("check", "--json").codes


def test_explain_answers_for_comfyui(tmp_path):
    error = "AssertionError: headdim should be in [64, 96, 128]."
    frame = 'File "D:\\ComfyUI\\comfy\\ldm\\modules\\attention.py", line 541, in attention_sage\n'
    for text, words in ((frame + error, []), (error, ["--app", "comfyui"])):
        result = cli("explain", "--json", *words, input=text)
        assert result.doc["environment"]["app"]["name"] == "comfyui"
        assert "--use-pytorch-cross-attention" in result.doc["findings"][0]["fix"]
    assert "ComfyUI" not in cli("explain", input=error).stdout
