"""One install gives an embedded Python a triton that can compile, and `undo` takes all of it out."""

import contextlib
import json
import os
import platform
import re
import shutil
import sys
import zipfile

import pytest

from tests.support import nuget, wheels
from tests.support.envs import ASK, ROOT, TEST_SITE, cli, registry_wheel, run, shell
from tests.windows.portable import COMPILES, FULL_PYTHON, portable

VERSION = platform.python_version()
TRITON = "triton-windows==3.5.1.post24"
# Wine sets some of these variables anew in each process, so the process itself drops them.
NO_OTHER_PYTHON = r"""
for name in ("LOCALAPPDATA", "APPDATA", "PROGRAMFILES", "SYSTEMDRIVE", "PATH", "UV_PYTHON_INSTALL_DIR"):
    os.environ[name] = sys.prefix

def hide(event, args):
    if event == "winreg.OpenKey" and args[1] == r"Software\Python":
        raise FileNotFoundError

sys.addaudithook(hide)
"""


@pytest.fixture
def comfy():
    with portable() as made:
        yield made


@pytest.fixture
def alone(comfy):
    """Runs kerneldoctor in the embedded Python itself, on a machine that seems to have no other."""
    (comfy.site / "kerneldoctor.pth").write_text(f"{ROOT}\n{TEST_SITE}\n", encoding="utf-8")
    with open(comfy.site / "sitecustomize.py", "a") as file:
        file.write(NO_OTHER_PYTHON)

    def start(*args, **variables):
        env = {**comfy.variables, "KERNELDOCTOR_GPU": "sm_86", **variables}
        result = run(comfy.python, "-s", "-m", "kerneldoctor", *args, "--json", env=env)
        assert result.stdout, result.stderr
        return json.loads(result.stdout)

    return start


def contents(comfy):
    def counts(path):
        return not {"__pycache__", ".kerneldoctor"} & set(path.split(os.sep))

    return {path: digest for path, digest in comfy.snapshot().items() if counts(path)}


def steps(document):
    return [(step["name"], step["source"]) for step in document["steps"]]


def add(comfy, *files):
    for file in files:
        with zipfile.ZipFile(file) as archive:
            archive.extractall(comfy.site)


def add_light_triton(comfy, folder):
    add(comfy, wheels.wheel(folder, "triton-windows", "3.5.1.post24", {"triton/__init__.py": ""}))


def compiles(comfy):
    return comfy.run("import sageattention; sageattention.COMPILED")


def test_one_install_adds_triton_the_headers_and_sage(comfy, house):
    assert len(str(comfy.path)) == 90
    shutil.copy(registry_wheel(TRITON), house)
    wheels.light_sage(house, then=COMPILES)
    before = contents(comfy)
    result = comfy.cli("install", "sage", "--yes")
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"add python-headers {VERSION}, from this machine" in result.stderr
    assert f"Installed python-headers {VERSION}, sageattention 2.2.0, triton-windows 3.5" in result.stdout
    assert result.stdout.splitlines()[-1].endswith("main.py --windows-standalone-build --use-sage-attention")
    assert compiles(comfy).returncode == 0
    assert comfy.cli("check", "sage", "--json").status == {"sage": "ready"}
    assert f"python-headers {VERSION}" in comfy.cli("undo", "--json").doc["removed"]
    assert contents(comfy) == before


def test_the_readmes_lines_and_the_printed_ones_can_be_pasted(comfy, house, tmp_path, monkeypatch):
    add(comfy, registry_wheel("pip"))
    add_light_triton(comfy, tmp_path)
    wheels.light_sage(house)
    project = comfy.folder / "kerneldoctor"
    shutil.copytree(ROOT / "kerneldoctor", project / "kerneldoctor", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    lines = re.search(r"(?s)```bat\n(.+?)\n +```", (ROOT / "README.md").read_text(encoding="utf-8"))[1].splitlines()
    env = {**comfy.variables, "KERNELDOCTOR_GPU": "sm_86"}
    with monkeypatch.context() as patch:
        patch.chdir(comfy.folder)
        for line in (*lines[:-1], f"{lines[-1]} --yes"):
            result = shell(line.strip(), env)
            assert result.returncode == 0, result.stdout + result.stderr
        assert result.stdout.splitlines()[-1].endswith("--use-sage-attention")
        shutil.rmtree(comfy.site / "sageattention")
        checked = shell(lines[-1].strip().replace("install", "check"), env)
    step = re.search(r"(?m)^Next: (.+)$", checked.stdout)[1]
    assert shell(f"{step} --yes", env).returncode == 0 and (comfy.site / "sageattention").exists()


def test_the_package_mends_an_installed_sage_whose_python_has_other_headers(comfy, alone, server, tmp_path):
    add(comfy, registry_wheel(TRITON), wheels.light_sage(tmp_path, then=COMPILES))
    (comfy.path / "Include/greenlet").mkdir(parents=True)  # where pip puts a wheel's own headers
    (comfy.path / "Include/greenlet/greenlet.h").write_text("int greenlet;")
    assert "Python.h" in compiles(comfy).stderr
    package = nuget.package(tmp_path, VERSION, nuget.real_files(FULL_PYTHON))
    url, before = nuget.publish(server, package), contents(comfy)
    mirror = {"KERNELDOCTOR_SOURCES": f"nuget={server.url}"}

    printed = alone("check", "sage")["next"]
    command = printed[printed.index("kerneldoctor") + 1 :]
    (step,) = alone(*command, "--dry-run", **mirror)["steps"]
    assert (step["name"], step["url"], step["sha256"]) == ("python-headers", url, wheels.sha256(package))
    assert alone(*command, **mirror)["findings"][0]["code"] == "install-refused"
    assert contents(comfy) == before

    done = alone(*command, "--yes", **mirror)
    assert (done["ok"], steps(done)) == (True, [("python-headers", "nuget")]), done["findings"]
    assert compiles(comfy).returncode == 0
    assert (comfy.path / "Include/greenlet/greenlet.h").exists()
    assert alone("undo")["ok"]
    assert contents(comfy) == before


def test_headers_that_do_not_compile_are_not_added(comfy, alone, house, tmp_path):
    add(comfy, registry_wheel(TRITON), wheels.light_sage(tmp_path, then=COMPILES))
    nuget.package(house, VERSION, nuget.real_files(FULL_PYTHON) | {"include/object.h": b"#error damaged\n"})
    before = contents(comfy)
    failed = alone("install", "sage", "--yes")
    assert (failed["findings"][0]["code"], steps(failed)) == ("triton-toolchain", [("python-headers", "wheelhouse")])
    assert "damaged" in failed["findings"][0]["message"]
    assert contents(comfy) == before


def test_without_the_headers_nothing_is_installed_and_there_is_a_way_on(comfy, alone, server, tmp_path):
    add_light_triton(comfy, tmp_path)
    house = wheels.light_sage(tmp_path / "house").parent
    before, install = contents(comfy), ("install", "sage", "--yes", "--find-links", house)

    left_out = alone(*install, "--source", "pip")["findings"][0]
    assert left_out["code"] == "triton-toolchain"
    assert "install sage --source pip --source nuget --find-links" in left_out["fix"]
    failed = alone(*install, "--source", f"nuget={server.url}")
    assert [finding["code"] for finding in failed["findings"][:2]] == ["triton-toolchain", "source-unreachable"]
    assert f"python.{VERSION}.nupkg" in failed["findings"][0]["fix"]
    assert contents(comfy) == before

    nuget.package(house, VERSION, nuget.real_files(FULL_PYTHON))
    done = alone(*install, "--no-index")
    assert (done["ok"], steps(done)) == (True, [("python-headers", "wheelhouse"), ("sageattention", "wheelhouse")])


@pytest.mark.usefixtures("alone")
def test_an_app_never_adds_the_headers(comfy, house, tmp_path):
    add_light_triton(comfy, tmp_path)
    wheels.light_sage(house)
    nuget.package(house, VERSION, nuget.real_files(FULL_PYTHON))
    before = contents(comfy)
    answer = comfy.run(ASK.format('"sage"'), env={"KERNELDOCTOR_GPU": "sm_86", "KERNELDOCTOR_INSTALL": "1"})
    assert json.loads(answer.stdout) == ["native", False, ["triton-toolchain", "package-missing"]]
    assert "kerneldoctor install sage" in answer.stderr
    assert contents(comfy) == before


def test_only_tinycc_does_without_the_import_library(comfy, tmp_path):
    add(comfy, registry_wheel(TRITON), wheels.light_sage(tmp_path, then=COMPILES))
    shutil.copytree(FULL_PYTHON / "include", comfy.path / "include")
    assert compiles(comfy).returncode == 0
    assert comfy.cli("check", "sage", "--json").status == {"sage": "ready"}
    assert comfy.cli("check", "sage", "--json", env={"CC": "cl"}).status == {"sage": "missing"}


def test_a_python_in_the_registry_is_found(tmp_path):
    import winreg

    from kerneldoctor.probe import libraries

    company = rf"Software\Python\kerneldoctor-tests-{os.getpid()}"
    with contextlib.ExitStack() as cleanup:
        for key in (company, rf"{company}\3.12", rf"{company}\3.12\InstallPath"):
            winreg.CreateKey(winreg.HKEY_CURRENT_USER, key).Close()
            cleanup.callback(winreg.DeleteKey, winreg.HKEY_CURRENT_USER, key)
        winreg.SetValue(winreg.HKEY_CURRENT_USER, key, winreg.REG_SZ, str(tmp_path))
        assert os.path.realpath(tmp_path) in libraries.python_folders()


def test_a_venv_is_told_to_mend_its_base(comfy, house, tmp_path):
    base, venv = tmp_path / "base", tmp_path / "venv"
    shutil.copytree(comfy.path, base, ignore=shutil.ignore_patterns("*._pth"))
    run(sys.executable, "-m", "venv", "--without-pip", venv, check=True)
    (venv / "pyvenv.cfg").write_text(f"home = {base}\ninclude-system-site-packages = true\n", encoding="utf-8")
    wheels.light_sage(house)
    result = cli("install", "sage", "--yes", "--json", "--gpu", "sm_86", "--python", venv)
    assert (result.returncode, result.codes[0]) == (1, "triton-toolchain")
    assert str(base) in result.doc["findings"][0]["fix"]


@pytest.mark.slow
def test_kitchen_comes_from_the_registry(comfy):
    """comfy-kitchen's import needs a real torch. PyPI's for Windows is a CPU build, so it is made to claim CUDA."""
    shutil.rmtree(comfy.site / "torch-2.9.1+cu128.dist-info")
    with zipfile.ZipFile(registry_wheel("torch==2.9.1")) as archive:
        kept = (name for name in archive.namelist() if not name.startswith("torch/include/"))
        archive.extractall(comfy.site, [name for name in kept if not name.endswith(".lib")])
    with open(comfy.site / "torch/version.py", "a") as file:
        file.write("cuda = '12.8'\n")
    # What torch imports, and packaging, which comfy-kitchen imports without declaring it.
    add(comfy, *map(registry_wheel, ("filelock", "mpmath<1.4", "packaging", "sympy", "typing-extensions")))
    result = comfy.cli("install", "kitchen", "--yes", "--json")
    assert (result.returncode, steps(result.doc)) == (0, [("comfy-kitchen", "pip")]), result.doc["findings"]
    assert result.doc["steps"][0]["url"].endswith("win_amd64.whl")
    assert comfy.run("from comfy_kitchen import int8_attention").returncode == 0
