"""Installed packages that stop an app's models from importing, as their files tell. Each printed command is run."""

import shutil

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from packaging.requirements import Requirement

from kerneldoctor.core.environment import App, Extension, Package
from kerneldoctor.rules import addons
from kerneldoctor.rules.diagnosis import diagnose
from tests.support import wheels
from tests.support.envs import layer, registry_wheel, run, shell
from tests.support.facts import environment, paper_package

TRANSFORMERS = ("transformers==5.24.1", "tokenizers>=0.23.1,<0.24", "typer")
STALE = Extension("torchvision/_C.so", torch_symbols=100, missing_symbols=(wheels.GONE_SYMBOL,))
AUDIO_12 = Extension(
    "torchaudio/lib/libtorchaudio.so", libraries=("libcudart.so.12",), missing_libraries=("libcudart.so.12",)
)


def vision(version="0.23.0", extension=STALE, *requires, **fields):
    return Package("torchvision", version, requires, extensions=(extension,), marks=("needs-its-binaries",), **fields)


def machine(*packages, torch="2.9.1", cuda="12.8", conda=False, app="diffusers"):
    env = environment("8.6", Package("torch", torch), *packages, torch=torch, cuda=cuda, triton=None, app=App(app))
    return env._replace(torch=env.torch._replace(conda=conda))


def said(env, name):
    """Whether native attention counts as ready, and the one finding about this package."""
    report = diagnose(env, ["native"])
    found = [finding for finding in report.findings if finding.facts.package == name]
    assert len(found) <= 1
    return report.ok, found[0] if found else None


AUDIO = Package("torchaudio", "2.9.1", extensions=(AUDIO_12,), marks=("needs-its-binaries",))
AO = Package("torchao", "0.18.0", marks=("needs-torch-2.10",))
OLD_AO = Package("torchao", "0.12.0", marks=("fails-from-torch-2.9",))
NEW = {"torch": "2.14.1", "cuda": "13.0"}


@pytest.mark.parametrize(
    ("env", "name", "severity"),
    [
        (machine(vision()), "torchvision", "error"),
        (machine(vision(), app="comfyui"), "torchvision", "error"),
        (machine(vision(), app="torch"), "torchvision", "warning"),
        (machine(vision(), Package("diffusers", "0.99.0")), "torchvision", "warning"),  # never measured
        (machine(vision()._replace(marks=())), "torchvision", "warning"),  # it may go on without its library
        (machine(vision(extension=STALE._replace(missing_symbols=None))), "torchvision", "warning"),
        (machine(vision(extension=STALE._replace(torch_symbols=1))), "torchvision", "warning"),
        (machine(vision("0.24.1", STALE._replace(missing_symbols=()))), "torchvision", None),
        (machine(Package("torchvision", "0.25.0", conda=True), conda=True), "torchvision", None),
        (machine(AUDIO, Package("transformers", "5.17.0"), **NEW), "torchaudio", "error"),
        (machine(AUDIO, Package("transformers", "4.57.6"), **NEW), "torchaudio", "warning"),
        (machine(AUDIO, Package("transformers", "5.17.0"), app="comfyui", **NEW), "torchaudio", "warning"),
        (machine(AUDIO, **NEW), "torchaudio", "warning"),
        (machine(AO), "torchao", "error"),
        (machine(AO, **NEW), "torchao", None),
        (machine(OLD_AO), "torchao", "warning"),  # diffusers takes it for absent
        (machine(OLD_AO, Package("diffusers", "0.41.0")), "torchao", "error"),
        (machine(AO, Package("diffusers", "0.36.0"), **NEW), "torchao", "error"),
    ],
)
def test_only_a_sure_failure_that_the_app_imports_is_an_error(env, name, severity):
    ok, finding = said(env, name)
    assert (ok, finding and finding.severity) == (severity != "error", severity)


INDEX = "--index-url https://download.pytorch.org/whl/cu128"
CONDA = "conda install --prefix /env -c conda-forge --freeze-installed"


@pytest.mark.parametrize(
    ("env", "ending"),
    [
        (machine(vision()), "pip install --no-deps torchvision==0.24.*"),
        (machine(vision(), torch="2.9.1+cu128"), f"pip install --no-deps torchvision==0.24.* {INDEX}"),
        (machine(vision("0.24.1+cu130"), torch="2.9.1+cu128"), f"-reinstall --no-deps torchvision==0.24.* {INDEX}"),
        (machine(vision("0.24.1", STALE, "torch==2.9.1"), torch="2.9.0"), "install --no-deps torchvision==0.24.0"),
        (machine(vision("0.29.0"), **NEW), "pip install --upgrade --no-deps torchvision==0.29.*"),
        (machine(vision(), torch="2.19.0"), "pip install --no-deps torchvision>=0.29.1"),
        (machine(vision(), conda=True), f"{CONDA} torchvision==0.24.*"),
        (machine(AO), "pip install --no-deps torchao==0.15.*"),
        (machine(AO._replace(conda=True), conda=True), f"{CONDA} torchao==0.15.*"),
        (machine(AO, Package("diffusers", "0.36.0"), **NEW), "pip install --no-deps torchao==0.15.*"),
        (machine(AO, torch="2.7.1"), "pip uninstall torchao"),
        (machine(AO._replace(conda=True), torch="2.7.1", conda=True), "conda remove --prefix /env --force torchao"),
    ],
)
def test_the_command(env, ending):
    (blocker,) = addons.blockers(env)
    assert " ".join(blocker.command).endswith(ending)


@pytest.mark.parametrize(
    "env",
    [
        machine(vision("0.24.1")),  # the index would give this very file again
        machine(vision(), torch="2.10.0.dev20251001+cu128"),
        machine(vision(), torch="2.9.0a0+145a3a7bda.nv25.10"),
    ],
)
def test_no_command_is_made_up_where_no_index_has_another_build(env):
    (blocker,) = addons.blockers(env)
    assert blocker.command is None
    assert f"a build for torch {env.torch.version}" in blocker.fix
    assert blocker.fix.endswith("pip uninstall torchvision")
    assert "uninstall" not in addons.blockers(env._replace(app=App("comfyui")))[0].fix


BUILDS = st.sampled_from(["", "+cu128", "+cu130", "+cpu"])


@given(
    st.sampled_from(["2.6.0", "2.9.0", "2.9.1", "2.11.0", "2.14.1", "2.16.0", "2.19.0"]),
    st.sampled_from(
        [("torchvision", version) for version in ("0.21.0", "0.24.0", "0.24.1", "0.29.0", "0.29.1")]
        + [("torchaudio", version) for version in ("2.9.0", "2.9.1", "2.11.0", "2.11.1")]
        + [("torchao", version) for version in ("0.12.0", "0.15.0", "0.18.0")]
    ),
    BUILDS,
    BUILDS,
    st.booleans(),
)
@example("2.19.0", ("torchvision", "0.29.1"), "", "", True)
def test_a_command_changes_the_package_and_never_torch(torch, release, torch_build, build, conda):
    package = Package(release[0], release[1] + build, conda=conda)
    fix = addons.addon_fix(machine(package, torch=torch + torch_build, conda=conda), package)
    words = getattr(fix, "argv", ())
    assert package.name in fix
    assert not [word for word in words if word.split("=")[0] in ("torch", "pytorch")]
    assert not words or (words[0] == "conda") == conda
    if "install" in words:
        assert "--no-deps" in words or "--freeze-installed" in words
        wanted = Requirement(next(word for word in words if word.startswith(package.name)))
        if wanted.specifier.contains(release[1]):
            assert "--upgrade" in words or ("--force-reinstall" in words and build != torch_build)


def paper_vision(folder, version, symbol):
    files = {
        "torchvision/__init__.py": "",
        "torchvision/_meta_registrations.py": '@torch.library.register_fake("torchvision::nms")\n',
        f"torchvision/_C{wheels.MODULE}": wheels.extension(symbols=(wheels.REAL_SYMBOL, symbol), links=()),
    }
    return wheels.wheel(folder, "torchvision", version, files)


def test_a_stale_torchvision_is_seen_by_every_command_and_fix_only_prints_it(light, house, tmp_path):
    paper_package(light.site, "diffusers", "0.43.0")
    stale = paper_vision(tmp_path, "0.23.0", wheels.GONE_SYMBOL)
    shutil.unpack_archive(stale, light.site, "zip")
    before = light.snapshot()
    for command in (["check"], ["fix", "--yes"], ["inspect", stale]):
        result = light.cli(*command, "--json")
        first = result.doc["findings"][0]
        assert (result.returncode, first["code"], result.doc["next"]) == (1, "torch-mismatch", None)
        assert "torchvision==0.24.*" in first["command"]
    assert light.snapshot() == before


def test_a_companion_that_lost_its_library(light, tmp_path):
    paper_package(light.site, "diffusers", "0.43.0")
    shutil.unpack_archive(paper_vision(tmp_path, "0.24.1+cu128", wheels.REAL_SYMBOL), light.site, "zip")
    assert light.cli("check").returncode == 0
    (light.site / f"torchvision/_C{wheels.MODULE}").unlink()
    first = light.cli("check", "--json").doc["findings"][0]
    assert first["code"] == "package-damaged"
    assert first["command"][-5:-2] == ["--force-reinstall", "--no-deps", "torchvision==0.24.1"]


def test_a_ready_answer_does_not_outlive_a_new_neighbour(app, tmp_path):
    paper_package(app.site, "diffusers", "0.43.0")
    assert app.ask('"cudnn"')[1]
    shutil.unpack_archive(paper_vision(tmp_path, "0.23.0", wheels.GONE_SYMBOL), app.site, "zip")
    assert app.ask('"cudnn"')[1:] == [False, ["torch-mismatch"]]


def put(venv, release):
    """The real package in the venv's own folder, where pip can replace it."""
    shutil.copytree(layer(release), venv.site, dirs_exist_ok=True)


def imports(venv, line):
    return run(venv.python, "-c", line).returncode == 0


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize(
    ("which", "release", "others", "line"),
    [
        ("venv", "torchvision==0.28.0", (), "from diffusers import FluxTransformer2DModel"),
        ("venv", "torchaudio==2.9.1", TRANSFORMERS, "from transformers import CLIPTextModel"),
        ("venv_291", "torchao==0.18.0", ("pip",), "from diffusers import FluxTransformer2DModel"),
    ],
)
def test_a_real_one_and_the_command_that_mends_it(request, monkeypatch, which, release, others, line):
    monkeypatch.setenv("KERNELDOCTOR_GPU", "sm_86")
    venv = request.getfixturevalue(which)
    if others:
        (venv.site / "a.pth").write_text(str(layer(*others)))
    put(venv, release)
    before = venv.cli("check", "--json")
    first = before.doc["findings"][0]
    assert (before.returncode, first["message"].startswith(release.replace("==", " "))) == (1, True)
    assert not imports(venv, line)
    assert venv.cli("inspect", registry_wheel(release)).returncode == 1

    assert shell(first["fix"]).returncode == 0
    after = venv.cli("check", "--json")
    assert [finding for finding in after.doc["findings"] if finding["severity"] != "note"] == []
    assert after.doc["environment"]["packages"]["torch"] == before.doc["environment"]["packages"]["torch"]
    assert imports(venv, line)


@pytest.mark.torch
@pytest.mark.parametrize(("version", "says"), [("0.0.29.post3", None), ("0.0.35", "GroupName")])
def test_a_run_with_a_real_xformers_for_another_torch(venv_291, monkeypatch, version, says):
    monkeypatch.setenv("KERNELDOCTOR_GPU", "sm_86")
    (venv_291.site / "xformers.pth").write_text(str(layer(f"xformers=={version}")))
    venv_291.cli("check", "xformers", "--run")
    later = venv_291.cli("check", "cudnn", "--json")
    remembered = [finding["message"] for finding in later.doc["environment"]["failed_trials"].values()]
    assert (later.returncode, [says in message for message in remembered]) == ((1, [True]) if says else (0, []))
