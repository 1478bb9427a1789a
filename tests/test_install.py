"""`install` and `undo` with real pip in real venvs."""

import json
import os
import sys

import pytest

from tests.support import drivers, killing, wheels
from tests.support.envs import ON_WINDOWS, Venv, cli, registry_wheel, run, site_packages
from tests.support.facts import paper_torch
from tests.support.windows import posix_only


def install(venv, *backends, **options):
    return venv.cli("install", *(backends or ["sage"]), "--yes", "--json", **options)


@pytest.mark.torch
@pytest.mark.smoke
def test_the_one_good_binary_wins_and_each_other_has_its_reason(venv, house):
    def build(number, files=None, **options):
        extension = wheels.extension(**{"code": ("sm_90a",), **options})
        files = {"sageattention/_qattn_sm90.so": extension, **(files or {})}
        return wheels.sage(house, f"2.2.0+cu130torch2.14.post{number}", files=files)

    faulty = {
        build(5, symbols=(wheels.GONE_SYMBOL,)).name: "torch-mismatch",
        build(4, links=("libcudart.so.12",)).name: "cuda-mismatch",
        build(3, code=("sm_80", "sm_120")).name: "arch-missing",
        build(2, {"sageattention/sm90_compile.py": wheels.HOPPER_FAULT}).name: "known-bad-build",
    }
    good = build(1, {"sageattention/sm90_compile.py": "def attend(): pass\ndef attend_fake(): pass\n"})
    result = install(venv, env={"KERNELDOCTOR_GPU": "H100"})
    assert (result.returncode, result.doc["steps"][0]["sha256"]) == (0, wheels.sha256(good))
    assert {item["candidate"]: item["reasons"][0]["code"] for item in result.doc["rejected"]} == faulty
    assert result.codes == list(faulty.values())


@pytest.mark.interpreter
def test_pip_and_uv_see_an_ordinary_package(light, house):
    before = killing.contents(light)
    killing.versioned_wheel(house, "2.2.0")
    assert install(light).returncode == 0
    assert "sageattention 2.2.0" in run(sys.executable, "-m", "uv", "pip", "list", "--python", light.python).stdout
    assert run(light.program("sage-tool")).returncode == 0  # so it names this Python, not one in the staging folder
    light.pip("uninstall", "-y", "sageattention")
    assert killing.contents(light) == before


def test_a_dry_run_or_no_confirmation_changes_nothing(light, house):
    wheels.light_sage(house)
    before = light.snapshot()
    dry = light.cli("install", "sage", "--dry-run", "--json")
    assert (dry.returncode, len(dry.doc["steps"]), (light.path / ".lock").exists()) == (0, 1, False)
    unconfirmed = light.cli("install", "sage", "--json")
    assert (unconfirmed.returncode, unconfirmed.codes, light.snapshot()) == (1, ["install-refused"], before)


def test_pip_settings_do_not_redirect_the_install(light, house, tmp_path):
    wheels.light_sage(house)
    assert install(light, env={"PIP_TARGET": tmp_path / "elsewhere", "PIP_USER": "1"}).returncode == 0
    assert (light.site / "sageattention").exists()


@pytest.mark.parametrize(
    ("then", "files", "code", "says"),
    [
        ("raise RuntimeError('\\x1b[2Jboom')", {}, "import-failed", "RuntimeError: boom"),
        (wheels.CRASH, {}, "import-failed", "access violation" if ON_WINDOWS else "Segmentation fault"),
        ("import time; time.sleep(999)", {}, "import-failed", "did not finish"),
        ("import os; os._exit(0)", {}, "import-failed", "exited"),
        ("del sageattn_varlen", {}, "api-drift", "no sageattn_varlen"),
        (
            "",
            {f"sageattention/_fused{wheels.MODULE}": {"symbols": ("nowhere",), "links": ()}},
            "import-failed",
            "cannot be loaded" if ON_WINDOWS else "undefined symbol",
        ),
    ],
)
@pytest.mark.windows
def test_a_wheel_that_fails_its_test_never_arrives(light, house, then, files, code, says):
    wheels.light_sage(house, then=then, files={path: wheels.extension(**how) for path, how in files.items()})
    before = light.snapshot()
    result = install(light, env={"KERNELDOCTOR_CHILD_TIMEOUT": 4})
    assert (result.returncode, result.codes[0], light.snapshot()) == (1, code, before)
    assert says in result.doc["findings"][0]["message"]


def test_several_backends_are_all_or_nothing(light, house):
    wheels.light_sage(house)
    before = light.snapshot()
    assert (install(light, "sage", "flash").returncode, light.snapshot()) == (1, before)


@pytest.mark.smoke
def test_undo_gives_back_sageattention_1_byte_for_byte(light, house):
    light.add(registry_wheel("sageattention==1.0.6"))
    before = light.snapshot()
    killing.versioned_wheel(house, "2.2.0")
    assert install(light).doc["steps"][0]["replaces"] == "1.0.6"
    assert not (light.site / "sageattention/core.py").exists()
    assert (
        run(light.python, "-c", "import sageattention, sage_support", env={"PYTHONDONTWRITEBYTECODE": None}).returncode
        == 0
    )
    result = light.cli("undo", "--json")
    assert (result.doc["restored"], light.snapshot()) == (["sageattention 1.0.6"], before)
    assert light.cli("undo", "--json").codes == ["undo-refused"]


@pytest.mark.parametrize("change", ["edit", "reinstall", "uninstall"])
def test_undo_refuses_after_something_else_changed_the_package(light, house, tmp_path, change):
    killing.versioned_wheel(house, "2.2.0")
    install(light)
    if change == "edit":
        (light.site / "sageattention/part3.py").write_text("VERSION = '2.2.1'")
    elif change == "reinstall":
        light.add(wheels.light_sage(tmp_path, "2.3.0"))
    else:
        light.pip("uninstall", "-y", "sageattention")
    before = light.snapshot()
    assert (light.cli("undo", "--json").codes, light.snapshot()) == (["undo-refused"], before)


def test_damage_is_repaired_and_old_backups_are_pruned(light, house):
    killing.versioned_wheel(house, "2.2.0")
    record = "../sageattention-2.2.0.dist-info/RECORD"
    for lost in ([], ["part1.py"], ["__init__.py"], ["__init__.py", record]):
        for name in lost:
            (light.site / "sageattention" / name).unlink()
        assert (install(light).doc["changed"], killing.importable_version(light)) == (True, "2.2.0")
    assert len(list((light.path / ".kerneldoctor").iterdir())) == 3


def test_only_what_is_missing_is_added_to_a_sound_package(light, house):
    light.add(wheels.light_sage(house, requires=["einops"]))
    wheels.wheel(house, "einops", "0.8", {"einops.py": ""})
    assert [step["name"] for step in install(light).doc["steps"]] == ["einops"]


@pytest.mark.parametrize(
    "path",
    [
        "shared/theirs.py",
        "torch/__init__.py",
        "layers.pth",
        "sageattention-2.2.0.data/scripts/python" + ".exe" * ON_WINDOWS,
    ],
)
@pytest.mark.windows
def test_nothing_that_is_not_its_own_is_overwritten_or_hidden(light, house, tmp_path, path):
    light.add(wheels.wheel(tmp_path, "other", "1", {"shared/theirs.py": "theirs"}))
    wheels.light_sage(house, files={path: "ours"})
    before = light.snapshot()
    assert (install(light).codes[0], light.snapshot()) == ("package-clash", before)


def test_a_shared_folder_keeps_the_other_packages_files(light, house, tmp_path):
    light.add(wheels.wheel(tmp_path, "other", "1", {"shared/theirs.py": ""}))
    light.add(wheels.light_sage(tmp_path, "1.0", files={"shared/old.py": ""}))
    before = light.snapshot()
    wheels.light_sage(house, files={"shared/new.py": ""})
    assert install(light).returncode == 0
    assert {path.name for path in light.site.glob("shared/*.py")} == {"theirs.py", "new.py"}
    assert (light.cli("undo").returncode, light.snapshot()) == (0, before)


@pytest.mark.parametrize("egg", [True, False])
def test_a_file_that_no_record_lists_does_not_leave_with_the_old_version(light, house, tmp_path, egg):
    light.add(wheels.light_sage(tmp_path, "1.0", files={"utils/old.py": ""}))
    (light.site / "utils/theirs.py").touch()
    if egg:
        (light.site / "other.egg-info").mkdir()
        (light.site / "other.egg-info/top_level.txt").write_text("utils\n")
    wheels.light_sage(house)
    assert install(light).returncode == 0
    assert [path.name for path in light.site.glob("utils/*.py")] == ["theirs.py"]


def test_the_new_version_is_tested_without_the_old_ones_modules(light, house, tmp_path):
    light.add(killing.versioned_wheel(tmp_path, "1.0.6"))
    wheels.light_sage(house, then="import sage_support")
    assert install(light).codes[0] == "import-failed"


def test_an_editable_install_is_replaced_and_its_checkout_kept(light, house, tmp_path):
    source = tmp_path / "checkout/src/sageattention/__init__.py"
    source.parent.mkdir(parents=True)
    source.touch()
    light.add(wheels.wheel(tmp_path, "sageattention", "1.0", {"editable.pth": str(source.parents[1])}))
    origin = {"url": source.parents[2].as_uri(), "dir_info": {"editable": True}}
    (light.site / "sageattention-1.0.dist-info/direct_url.json").write_text(json.dumps(origin))
    wheels.light_sage(house)
    assert (install(light).returncode, source.exists(), (light.site / "editable.pth").exists()) == (0, True, False)


def test_undo_does_not_take_away_what_a_later_package_needs(light, house, tmp_path):
    wheels.light_sage(house, requires=["einops"])
    wheels.wheel(house, "einops", "0.8", {"einops.py": ""})
    install(light)
    light.add(wheels.wheel(tmp_path, "app", "1", {"app.py": ""}, requires=["einops>=0.7"]))
    assert "app was installed since, and needs einops" in light.cli("undo").stdout


def test_a_conda_package_is_left_to_conda(light, house):
    light.add(wheels.light_sage(house.parent, "1.0"))
    (light.site / "sageattention-1.0.dist-info/INSTALLER").write_text("conda")
    wheels.light_sage(house)
    assert install(light).doc["findings"][0]["command"] == [
        *["conda", "remove", "--prefix"],
        str(light.path),
        "--force",
        "sageattention",
    ]


def test_a_uv_environment(tmp_path, house):
    run(sys.executable, "-m", "uv", "venv", "--python", sys.executable, tmp_path / "uv", check=True)
    paper_torch(site_packages(tmp_path / "uv"))
    wheels.light_sage(house)
    assert cli("install", "sage", "-y", "--python", tmp_path / "uv", "--gpu", "8.6").returncode == 0
    assert "uv pip install --python" in cli("check", "--python", tmp_path / "uv", "--app", "diffusers").stdout


@posix_only("a shell script stands for the Python of a Linux distribution")
@pytest.mark.interpreter
def test_an_externally_managed_python_is_refused(light, house, tmp_path):
    # A Python that is no venv, and whose standard library bears the marker.
    home = tmp_path / "system"
    library = home / "lib" / light.site.parent.name
    library.mkdir(parents=True)
    for entry in os.scandir(os.path.dirname(os.__file__)):
        if entry.name not in ("site-packages", "EXTERNALLY-MANAGED"):
            (library / entry.name).symlink_to(entry.path)
    (library / "EXTERNALLY-MANAGED").touch()
    paper_torch(library / "site-packages")
    wrapper = home / "python"
    wrapper.write_text(f'#!/bin/sh\nPYTHONHOME={home} exec {os.path.realpath(sys.executable)} "$@"\n')
    wrapper.chmod(0o755)
    wheels.light_sage(house)
    light.python = wrapper
    result = install(light)
    assert (result.returncode, result.codes) == (1, ["install-refused"])
    assert "externally managed" in result.stdout


@pytest.mark.torch
def test_a_gpu_that_torch_cannot_reach_does_not_pass_for_a_trial(tmp_path, house):
    venv = Venv.over_tests(tmp_path / "venv")
    wheels.sage(house)
    result = install(venv, env=drivers.nvidia(tmp_path, "3090"))
    assert (result.returncode, result.doc["backends"][0]["evidence"], result.codes) == (0, "files", ["no-gpu"])
