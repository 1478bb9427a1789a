"""Which app is answered for, its floors, and the packages that only other apps import."""

import json
import os
import shutil

import pytest

from kerneldoctor import UsageError, check, document, ensure_backend
from kerneldoctor.core.environment import App, Hardware, Package, Torch
from kerneldoctor.rules import apps, best
from kerneldoctor.rules.diagnosis import diagnose
from kerneldoctor.rules.status import attn_implementation, verdict
from tests.support import wheels
from tests.support.envs import Venv, cli, registry_wheel, run
from tests.support.facts import LINUX, WINDOWS, codes, environment, paper_package, paper_torch

SAGE_1 = Package("sageattention", "1.0.6", location="/site")


def for_app(name, *args, **fields):
    return apps.with_app(environment(*args, **fields), App(name))


@pytest.fixture
def plain(tmp_path, monkeypatch):
    paper_torch(tmp_path / "base", archs="sm_86 sm_90 sm_120")
    monkeypatch.setenv("KERNELDOCTOR_GPU", "sm_120")
    return Venv(tmp_path / "plain", tmp_path / "base")


def test_detection_goes_by_what_is_installed_unless_an_app_is_named(plain):
    def detected(*args, **env):
        result = plain.cli("check", "--json", *args, env=env)
        return result.doc["environment"]["app"]["name"], "--app" in result.next

    assert detected() == ("torch", False)
    paper_package(plain.site, "transformers", "5.24.1")
    assert detected() == ("transformers", False)
    paper_package(plain.site, "diffusers", "0.43.0")
    assert detected() == ("diffusers", False)
    assert detected(KERNELDOCTOR_APP="torch") == ("torch", True)
    assert detected("--app", "ComfyUI", KERNELDOCTOR_APP="torch") == ("comfyui", True)


def test_an_unknown_app_is_refused_with_a_hint():
    for command in ("check", "install", "explain", "bench"):
        result = cli(command, "--app", "comfy-ui", input="")
        assert (result.returncode, "did you mean comfyui?" in result.stderr) == (2, True)
    with pytest.raises(UsageError, match="use one of comfyui, diffusers, transformers, torch"):
        ensure_backend(app="vllm")


@pytest.mark.parametrize("app", ["comfyui", "torch", "transformers"])
@pytest.mark.parametrize(
    "machine",
    [{"gpu": "4090"}, {"gpu": "4090", "cuda": "12.1", "torch": "2.5.1"}, {"gpu": "gfx1100"}],
    ids=["ada", "a cuda too old for sage 2", "amd"],
)
def test_sage_1_works_outside_diffusers(app, machine):
    env = for_app(app, machine["gpu"], SAGE_1, **{key: value for key, value in machine.items() if key != "gpu"})
    if env.gpu.vendor == "amd":
        env = env._replace(torch=Torch("2.9.1", hip="6.4"))
    report = diagnose(env)
    assert (report.ok, verdict(env, "sage").status) == (True, "ready")
    assert "broken" not in [item.status for item in report.backends]
    better = [finding for finding in report.findings if finding.command and "--upgrade" in finding.command]
    assert codes(better, "note") == (["advice"] if machine == {"gpu": "4090"} and app != "transformers" else [])


def test_sage_1_is_too_old_for_diffusers_and_for_the_later_variants():
    assert verdict(environment("4090", SAGE_1), "sage").status == "broken"
    later = verdict(for_app("torch", "4090", SAGE_1), "_sage_qk_int8_pv_fp16_cuda")
    assert (later.status, codes(later.findings)) == ("missing", ["package-too-old"])
    assert verdict(for_app("torch", "4090", SAGE_1._replace(version="1.0.3")), "sage").status == "broken"


def test_the_note_on_sage_1_gives_a_command_that_upgrades_it(plain, house):
    wheels.light_sage(house, "1.0.6")
    first = plain.cli("install", "sage", "--yes", "--json")
    assert (first.returncode, [step["version"] for step in first.doc["steps"]]) == (0, ["1.0.6"])
    newest = plain.cli("install", "sage", "--upgrade", "--yes", "--json")
    assert (newest.returncode, newest.doc["changed"]) == (0, False)
    assert not any("--upgrade" in f["fix"] and "--source" not in f["fix"] for f in newest.doc["findings"])
    wheels.light_sage(house, "2.2.0")
    assert not plain.cli("install", "sage", "--yes", "--json").doc["changed"]
    shutil.rmtree(os.environ["KERNELDOCTOR_CACHE"])  # an hour later
    (note,) = (finding for finding in check(python=plain.python).findings if finding.code == "advice")
    upgraded = cli(*note.command[note.command.index("install") :], "--yes", "--json")
    assert [(step["version"], step["replaces"]) for step in upgraded.doc["steps"]] == [("2.2.0", "1.0.6")]
    assert "advice" not in plain.cli("check", "--json").codes


def test_sage_1_yields_to_a_kitchen_that_is_here_and_stands_in_for_one_that_comfyui_holds_back():
    both = for_app("comfyui", "8.9", SAGE_1, Package("comfy-kitchen", "0.2.44"))
    assert [best.current(env).backend for env in (both, for_app("comfyui", "8.9", SAGE_1))] == ["kitchen", "sage"]
    empty = for_app("comfyui", "8.9")
    held = empty._replace(app=empty.app._replace(pins={"comfy-kitchen": "==0.2.10"}))
    assert [best.takes_legacy(env) for env in (empty, held)] == [False, True]


def test_what_stops_diffusers_does_not_stop_plain_torch():
    facts = {"variables": {"DIFFUSERS_ATTN_BACKEND": "SAGE"}}
    assert verdict(environment("4090", **facts), "native").status == "broken"
    assert diagnose(for_app("torch", "4090", **facts)).ok


def test_a_broken_wheel_is_reported_though_the_app_cannot_call_it():
    damaged = Package("sageattention", "2.2.0", location="/site", missing_files=("sageattention/core.py",))
    report = diagnose(for_app("transformers", "4090", damaged))
    assert (report.ok, codes(report.findings, "error")) == (False, ["package-damaged"])
    assert diagnose(for_app("comfyui", "4090", Package("kernels", "0.4.0", location="/site"))).ok


@pytest.mark.parametrize(
    ("release", "backend", "value"),
    [
        ("5.24.1", "native", "sdpa"),
        ("5.24.1", "sage", "sdpa"),
        ("5.24.1", "flex", "flex_attention"),
        ("4.52.4", "flash", "flash_attention_2"),
        ("4.52.4", "_flash_3", "sdpa"),
        ("4.53.0", "_flash_3", "flash_attention_3"),
        ("5.3.0", "flash4_local", "sdpa"),
        ("5.4.0", "flash4_local", "flash_attention_4"),
        ("4.55.4", "flash_hub", "sdpa"),
    ],
)
def test_attn_implementation_is_one_that_this_transformers_has(release, backend, value):
    assert attn_implementation(environment("H100", Package("transformers", release)), backend) == value


def sageattn3(folder):
    return wheels.wheel(folder, "sageattn3", "1.0.0", {"sageattn3/__init__.py": "sageattn3_blackwell = print\n"})


def flash4(folder):
    return wheels.wheel(
        folder, "flash-attn-4", "4.0.0b43", {"flash_attn/cute/__init__.py": "flash_attn_func = print\n"}
    )


@pytest.mark.parametrize(
    ("name", "build", "module", "own", "alias", "hub"),
    [
        ("sageattn3", sageattn3, "sageattn3", "sage3_local", "sage3", "sage_blackwell_hub"),
        ("flash-attn-4", flash4, "flash_attn.cute", "flash4_local", "flash4", "flash_4_hub"),
    ],
)
def test_a_packages_name_installs_that_package(plain, house, tmp_path, name, build, module, own, alias, hub):
    wheel, before = build(house), plain.snapshot()
    for app in ("torch", "diffusers"):
        assert plain.cli("download", name, "--dest", tmp_path / app, "--app", app).returncode == 0
        assert (tmp_path / app / wheel.name).exists()
    paper_package(tmp_path / "base", "diffusers", "0.43.0")
    (tmp_path / "base/diffusers.py").touch()
    assert plain.cli("install", name, "--yes", "--json").status == {own: "ready"}
    assert run(plain.python, "-c", f"import {module}").returncode == 0
    assert list(plain.cli("check", name, "--json").status) == [hub]
    assert list(plain.cli("check", name, alias, "--app", "comfyui", "--json").status) == [own, hub]
    assert plain.cli("undo").returncode == 0
    assert plain.snapshot() == before


@pytest.mark.parametrize("ships_cute", [False, True])
def test_flash_attention_4_beside_2(plain, house, tmp_path, ships_cute):
    files = {"flash_attn/__init__.py": "", **({"flash_attn/cute/__init__.py": "# its own"} if ships_cute else {})}
    plain.add(wheels.wheel(tmp_path, "flash-attn", "2.8.3", files))
    flash4(house)
    result = plain.cli("install", "flash-attn-4", "--yes", "--json")
    assert (result.doc["changed"], "package-clash" in result.codes) == (not ships_cute, ships_cute)
    assert run(plain.python, "-c", "from flash_attn.cute import flash_attn_func").returncode == ships_cute


@pytest.mark.slow
@pytest.mark.torch
def test_pypis_flash_attention_4_installs_and_imports(venv):
    result = venv.cli("install", "flash-attn-4", "--gpu", "H100", "--yes", "--json")
    assert result.status == {"flash4_local": "ready"}, result.stdout
    assert run(venv.python, "-c", "from flash_attn.cute import flash_attn_func").returncode == 0


@pytest.mark.slow
def test_only_the_dlpack_library_of_this_torch_is_judged(venv_291):
    assert venv_291.cli("inspect", registry_wheel("torch-c-dlpack-ext==0.1.5"), "--gpu", "H100").returncode == 0


@pytest.mark.parametrize(("python", "wsl"), [(WINDOWS, False), (LINUX, True)], ids=["windows", "wsl"])
def test_an_amd_gpu_is_never_absent_where_there_is_no_kfd(tmp_path, python, wsl):
    def replayed(torch):
        env = environment(None, python=python)._replace(torch=torch, hardware=Hardware(wsl=wsl))
        (tmp_path / "saved.json").write_text(json.dumps(document(diagnose(env))))
        return check(replay=tmp_path / "saved.json")

    report = replayed(Torch("2.9.1+rocm", hip="7.1", archs=("gfx1100", "gfx1201")))
    status = {item.name: item.status for item in report.backends}
    assert "no-gpu" not in codes(report.findings) and "unknown" in codes(report.findings, "note")
    assert (status["kitchen"], status["_native_cudnn"], report.next[1]) == ("missing", "unsupported", "install")
    assert replayed(Torch("2.9.1+rocm", hip="7.1", archs=("gfx1151",))).environment.gpu.arch == "gfx1151"
    assert "an AMD GPU shows only with a ROCm torch" in replayed(Torch("2.9.1+cpu")).findings[0].message


def test_wsl_is_noticed(tmp_path):
    paper_torch(tmp_path / "base", "2.9.1+rocm7.1", None, "7.1", "gfx1100;gfx1201")
    venv, env = (
        Venv(tmp_path / "venv", tmp_path / "base"),
        {"KERNELDOCTOR_SYSFS": tmp_path, "WSL_DISTRO_NAME": "Ubuntu"},
    )
    hardware = venv.cli("check", "--json", env=env).doc["environment"]["hardware"]
    assert (hardware["wsl"], hardware["gpus"][0]["name"]) == (True, "AMD GPU of unknown model")
