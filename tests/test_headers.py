"""A kernel that needs triton, where Python's headers are absent. tests/windows has the install that adds them."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from kerneldoctor.core.environment import Libraries, Package
from kerneldoctor.core.settings import Settings
from kerneldoctor.installer.request import Request
from kerneldoctor.rules.diagnosis import diagnose
from kerneldoctor.rules.status import needs_replacing, verdict
from tests.support import kitchen, wheels
from tests.support.envs import run
from tests.support.facts import LINUX, WINDOWS, environment

SAGE = Package("sageattention", "2.2.0")


def without_headers(*packages, python=LINUX, **facts):
    return environment("8.6", *packages, python=python, libraries=Libraries(python_headers=False, **facts))


@pytest.mark.parametrize(
    ("packager", "fix"),
    [
        (("sudo", "apt-get"), "sudo apt-get install python3.12-dev"),
        (("dnf",), "dnf install python3.12-devel"),
        (("zypper",), "zypper install python312-devel"),
        (("conda",), "conda install --prefix /env --force-reinstall python=3.12.4"),
        (("uv",), "uv python install --reinstall 3.12.4"),
        (None, "python3.12-dev with apt, python3.12-devel with dnf"),
    ],
)
def test_the_system_package_is_named(packager, fix):
    report = diagnose(without_headers(SAGE, python_packager=packager), ["sage"])
    assert (report.ok, report.next, [f.code for f in report.findings]) == (False, None, ["triton-toolchain"])
    assert fix in report.findings[0].fix


def test_on_windows_the_fix_is_an_install_that_replaces_nothing():
    env = without_headers(SAGE, python=WINDOWS)
    assert diagnose(env).findings[0].command == ("kerneldoctor", "install", "sage")
    assert diagnose(env, ["sage"]).next == ("kerneldoctor", "fix")
    assert not needs_replacing(env, "sage")
    assert verdict(env, "native").status == "ready"


def test_unknown_headers_do_not_block():
    assert verdict(environment("8.6", SAGE), "sage").status == "ready"


def test_a_printed_list_of_sources_has_the_one_for_the_headers():
    def printed(env, backend, *sources, verb="install"):
        return Request(verb, (), Settings(sources=sources)).command(env, backend).argv[4::2]

    env = without_headers(python=WINDOWS)
    assert printed(env, "sage", "woct0rdho") == ("woct0rdho", "pip", "nuget")
    assert printed(env, "sage", "pip", "python=http://mirror") == ("pip", "python=http://mirror")
    assert printed(env, "sage") == ()
    assert printed(env, "kitchen", "pip") == printed(env, "sage", "pip", verb="download") == ("pip",)
    assert printed(without_headers(), "sage", "pip") == printed(environment(python=WINDOWS), "sage", "pip") == ("pip",)


@pytest.fixture
def bare(app, tmp_path, monkeypatch):
    """The venv, moved onto a real Python that lacks its include folder, as a distribution's does."""
    if sys.platform == "win32":
        pytest.skip("Windows has no system package")
    for name in ("CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    base = tmp_path / "runtime"
    (base / "bin").mkdir(parents=True)
    (base / "lib").symlink_to(Path(sys.base_prefix, "lib"))
    python = shutil.copy(Path(sys.executable).resolve(), base / "bin")
    shutil.rmtree(app.path / "bin")
    run(python, "-m", "venv", "--without-pip", app.path, check=True)
    app.include = base / "include" / Path(sysconfig.get_path("include")).name
    return app


@pytest.mark.interpreter
def test_nothing_calls_it_ready_until_the_headers_are_there(bare, house):
    bare.add(wheels.light_sage(house))
    for verb in ("check", "install"):
        result = bare.cli(verb, "sage", "--json")
        assert (result.returncode, result.status) == (1, {"sage": "missing"})
        assert "triton-toolchain" in result.codes
    assert bare.ask() == ["native", False, ["triton-toolchain"]]
    assert bare.cli("check", "sage", env={"CPATH": sysconfig.get_path("include")}).returncode == 0
    bare.include.mkdir(parents=True)
    (bare.include / "Python.h").touch()
    assert bare.ask()[:2] == ["sage", True]
    (bare.include / "Python.h").unlink()
    assert bare.ask()[:2] == ["native", False]


def test_install_changes_nothing_and_download_still_works(bare, house, tmp_path):
    wheels.light_sage(house)
    before = bare.snapshot()
    result = bare.cli("install", "sage", "--yes", "--json")
    assert (result.returncode, result.codes[0]) == (1, "triton-toolchain")
    assert bare.ask()[:2] == ["native", False]
    assert bare.snapshot() == before
    saved = bare.cli("download", "sage", "--dest", tmp_path / "saved", "--json")
    assert [step["name"] for step in saved.doc["steps"]] == ["sageattention"]


def test_a_bare_install_walks_on_to_a_kernel_without_triton(bare, house):
    wheels.light_sage(house)
    kitchen.light(house)
    result = bare.cli("install", "--yes", "--json")
    assert (result.returncode, result.doc["best"]) == (0, "kitchen")
    assert "triton-toolchain" in result.codes
