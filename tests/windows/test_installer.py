"""The installer on Windows: triton's own compiler, MAX_PATH, drives, rights, held files and the embedded Python."""

import contextlib
import ctypes
import importlib.util
import os
import shutil
import string
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from kerneldoctor.core import settings, storage
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.plan import Step
from kerneldoctor.installer import transaction
from kerneldoctor.probe.site import record_rows
from kerneldoctor.scan import scan
from kerneldoctor.selftest import runner
from tests.support import killing, wheels
from tests.support.envs import ROOT, cli, registry_wheel, run
from tests.support.facts import paper_package, paper_torch
from tests.windows.portable import COMPILES, FULL_PYTHON, STEM, in_code_page, portable

INSTALL = ("install", "sage", "--yes", "--json")
TRITON = "triton-windows==3.5.1.post24"
TOOL = {"scripts": "sage-tool = sageattention:tool", "then": "def tool(): print('the tool ran')"}

# As with access rights, which Wine lacks: nothing can be made below the folder, and os.access cannot tell.
DENY = """
import os, sys
def deny(event, args):
    writes = event == "os.mkdir" or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
    if writes and not isinstance(args[0], int) and os.fsdecode(args[0]).lower().startswith({folder!a}):
        if not os.path.isdir(args[0]):
            raise PermissionError(13, "Access is denied", args[0])
sys.addaudithook(deny)
"""


def denying(tmp_path, folder):
    (tmp_path / "deny").mkdir(exist_ok=True)
    (tmp_path / "deny/sitecustomize.py").write_text(DENY.format(folder=str(folder).lower()))
    return {"PYTHONPATH": f"{tmp_path / 'deny'}{os.pathsep}{ROOT}"}


@pytest.fixture
def comfy():
    with portable() as made:
        yield made


@pytest.fixture
def comfy_with_triton(comfy):
    """For tests in which triton is never imported."""
    paper_package(comfy.site, "triton-windows", "3.5.1")
    return comfy


def recorded(site):
    rows = record_rows(next(site.glob("sageattention-*/RECORD")).read_text(encoding="utf-8"))
    return [Path(os.path.normpath(site / row[0])) for row in rows]


@pytest.mark.parametrize(
    ("torch", "triton"),
    [
        ("2.9.1", TRITON),
        pytest.param("2.6.0", "triton-windows==3.2.0.post21", marks=pytest.mark.slow),
        pytest.param("2.8.0", "triton-windows==3.4.0.post21", marks=pytest.mark.slow),
        pytest.param("2.14.1", "triton-windows==3.8.0.post29", marks=pytest.mark.slow),
    ],
)
def test_a_triton_that_is_only_staged_compiles_and_leaves_nothing(comfy, house, torch, triton):
    comfy.add_headers()
    comfy.claim_torch(torch)
    if torch in ("2.6.0", "2.8.0"):  # their tritons need it, and a real torch brings it
        shutil.unpack_archive(registry_wheel("setuptools"), comfy.site, "zip")
    shutil.copy(registry_wheel(triton), house)
    wheels.light_sage(house, then=COMPILES)
    before = comfy.snapshot()
    result = comfy.cli(*INSTALL)
    assert result.returncode == 0, result.stdout
    assert [step["name"] for step in result.doc["steps"]] == ["sageattention", "triton-windows"]
    assert (comfy.variables["TRITON_CACHE_DIR"].exists(), list(comfy.temp.iterdir())) == (False, [])
    assert comfy.run("import sageattention").returncode == 0
    assert (comfy.cli("undo").returncode, comfy.snapshot()) == (0, before)


def test_triton_compiles_with_headers_that_are_only_staged(comfy, house, monkeypatch):
    shutil.unpack_archive(registry_wheel(TRITON), comfy.site, "zip")
    shutil.unpack_archive(wheels.light_sage(house, then=COMPILES), comfy.site, "zip")
    (comfy.path / "Include/greenlet").mkdir(parents=True)  # pip put it there; ComfyUI's own zip has it too
    (comfy.path / "Include/greenlet/greenlet.h").touch()
    monkeypatch.delenv("TMPDIR", raising=False)
    monkeypatch.setenv("TEMP", str(comfy.temp))
    before, machine = comfy.snapshot(), scan(settings.load(str(comfy.python), "sm_86", None, None, None))

    def add(*names):
        def prove(staged, departing):
            jobs = [runner.job(machine.env, "sage")]
            failure = runner.try_backends(machine.env, jobs, run=False, folders=staged.folders)["sage"].failure
            if failure:
                raise KernelDoctorError.of([failure])

        folders = {str(comfy.path / name): str(FULL_PYTHON / name) for name in names}
        steps = [Step("python-headers", "3", "file:///headers", "0" * 64)]
        with transaction.begin(machine, folders=folders) as change:
            prove(change.staged, change.departing)
            change.commit(steps)

    with pytest.raises(KernelDoctorError, match=r"Python\.h") as refusal:
        add("libs")
    assert (refusal.value.code, comfy.snapshot()) == ("triton-toolchain", before)
    assert "include and libs" in refusal.value.fix
    add("include", "libs")
    found = comfy.run("import sageattention, triton.windows_utils as w; assert w.find_python()")
    assert found.returncode == 0, found.stderr
    assert (comfy.cli("undo").returncode, comfy.snapshot()) == (0, before)


def test_a_letter_that_tritons_compiler_cannot_read_is_named_as_the_cause(house):
    if in_code_page("ก"):
        pytest.skip("this Windows' code page has that letter")
    shutil.copy(registry_wheel(TRITON), house)
    wheels.light_sage(house, then=COMPILES)
    with portable(letter="ก") as comfy:
        comfy.add_headers()
        finding = comfy.cli(*INSTALL).doc["findings"][0]
        assert finding["code"] == "triton-toolchain"
        assert f"letters of {comfy.path}" in finding["fix"]


@pytest.mark.parametrize("longest", [170, 259])
def test_whatever_fits_max_path_in_place_is_installed_replaced_and_undone(house, longest):
    with portable(letter="李") as comfy:
        paper_package(comfy.site, "triton-windows", "3.5.1")
        module = "m" * (longest - len(str(comfy.site / "sageattention/.py")))
        options = {**TOOL, "files": {f"sageattention/{module}.py": ""}}
        options["then"] += f"\nfrom . import {module}"
        before = comfy.snapshot()
        for version in ("2.1.1", "2.2.0"):
            wheels.light_sage(house, version, **options)
            (comfy.site / "sageattention/__init__.py").unlink(missing_ok=True)  # so that it is to be replaced
            first = comfy.snapshot()
            result = comfy.cli(*INSTALL)
            assert (result.returncode, result.doc["changed"]) == (0, True), result.stdout
        assert run(comfy.path / "Scripts/sage-tool.exe").stdout.strip() == "the tool ran"
        assert comfy.path / "Scripts/sage-tool.exe" in recorded(comfy.site)
        assert all(path.exists() for path in recorded(comfy.site) if path.suffix != ".pyc")
        loaded = comfy.run("import sageattention as s; print(s.tool.__code__.co_filename == s.__file__)")
        assert loaded.stdout.strip() == "True"
        assert Path(importlib.util.cache_from_source(comfy.site / "sageattention/__init__.py")).exists()
        assert (comfy.cli("undo").returncode, comfy.snapshot()) == (0, first)
        shutil.unpack_archive(next(house.glob("*2.1.1*")), comfy.temp, "zip")
        shutil.copy(comfy.temp / "sageattention/__init__.py", comfy.site / "sageattention")
        assert (comfy.cli("undo").returncode, comfy.snapshot()) == (0, before)


@pytest.mark.parametrize("source", ["pip", "mine"])
def test_a_long_wheel_name_fits_in_a_deep_cache(comfy_with_triton, tmp_path, server, source):
    comfy = comfy_with_triton
    server.html_index("/simple/sageattention/", wheels.light_sage(tmp_path, "2.2.0+cu128torch2.9.1.post" + "1" * 40))
    env = {"KERNELDOCTOR_CACHE": comfy.temp / ("李" + "c" * 90)}
    result = comfy.cli(*INSTALL, "--source", f"{source}={server.url}/simple", env=env)
    assert result.returncode == 0, result.stdout


@contextlib.contextmanager
def linked_from_another_drive(folder):
    """With `subst`. Wine resolves no link of Windows', but does those of its host, whose files are drive Z:."""
    to_host = getattr(ctypes.windll.kernel32, "wine_get_unix_file_name", None)
    if to_host is None:
        drive = next(f"{letter}:" for letter in string.ascii_uppercase[12:] if not os.path.exists(f"{letter}:/"))
        run("subst", drive, folder, check=True)
        try:
            yield Path(f"{drive}/")
        finally:
            run("subst", drive, "/d")
        return
    to_host.restype = ctypes.c_char_p
    link = f"/tmp/kerneldoctor-link-{os.urandom(4).hex()}"
    run("start", "/unix", "/bin/ln", "-s", to_host(str(folder)).decode(), link)
    deadline = time.monotonic() + 30
    while not os.path.exists(f"Z:{link}"):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    try:
        yield Path(f"Z:{link}")
    finally:
        run("start", "/unix", "/bin/rm", link)


def test_an_environment_that_is_a_link_to_another_drive(comfy_with_triton, house):
    comfy = comfy_with_triton
    wheels.light_sage(house, **TOOL)
    before = comfy.snapshot()
    with linked_from_another_drive(comfy.folder) as link:
        comfy.python = link / "python_embeded/python.exe"
        assert comfy.python.resolve().drive != link.drive
        result = comfy.cli(*INSTALL)
        assert result.returncode == 0, result.stdout
        assert run(comfy.path / "Scripts/sage-tool.exe").stdout.strip() == "the tool ran"
        assert (comfy.cli("undo").returncode, comfy.snapshot()) == (0, before)


def test_an_unwritable_python_installs_for_the_user(tmp_path, house):
    base = tmp_path / "user"
    site = base / STEM.capitalize() / "site-packages"
    paper_torch(site)
    wheels.light_sage(house, **TOOL)
    env = {**denying(tmp_path, FULL_PYTHON), "PYTHONUSERBASE": base, "KERNELDOCTOR_GPU": "sm_86"}
    result = cli(*INSTALL, "--python", FULL_PYTHON, env={**env, "KERNELDOCTOR_LOCK_TIMEOUT": 1})
    assert result.returncode == 0, result.stdout
    assert site.parent / "Scripts/sage-tool.exe" in recorded(site)
    assert all(path.exists() for path in recorded(site))
    assert cli("undo", "--python", FULL_PYTHON, env=env).returncode == 0
    assert {path.name for path in site.parent.iterdir()} <= {"site-packages", ".lock"}


def test_an_unwritable_embedded_python_is_refused_and_gets_no_user_install(comfy_with_triton, house, tmp_path):
    comfy = comfy_with_triton
    wheels.light_sage(house)
    env = {**denying(tmp_path, comfy.path), "PYTHONUSERBASE": tmp_path / "user", "KERNELDOCTOR_LOCK_TIMEOUT": 1}
    finding = comfy.cli(*INSTALL, env=env).doc["findings"][0]
    assert (finding["code"], "read-only" in finding["message"]) == ("install-refused", True)
    assert not (tmp_path / "user").exists()
    assert comfy.cli(*INSTALL).returncode == 0
    assert comfy.cli("undo", "--json", env=env).codes == ["undo-refused"]


def test_an_unwritable_cache_is_done_without(light, tmp_path, server):
    server.html_index("/simple/sageattention/", wheels.light_sage(tmp_path))
    (tmp_path / "kd-cache/wheels").mkdir(parents=True)
    env = denying(tmp_path, tmp_path / "kd-cache")
    assert light.cli(*INSTALL, "--source", f"pip={server.url}/simple", env=env, timeout=150).returncode == 0


def test_asking_whether_a_folder_is_writable_leaves_no_trace(tmp_path):
    os.utime(tmp_path, (10**9, 10**9))
    assert (storage.writable(str(tmp_path)), storage.writable(str(tmp_path / "absent"))) == (True, False)
    assert (tmp_path.stat().st_mtime, list(tmp_path.iterdir())) == (10**9, [])


def test_undo_twice_while_an_app_holds_the_library(light, house):
    wheels.light_sage(house, files={"sageattention/held.dll": wheels.compile_c("void function(void) {}")})
    before = light.snapshot()
    assert light.cli(*INSTALL).returncode == 0
    holding = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", holding, light.site / "sageattention/held.dll"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as app:
        app.stdout.readline()
        assert (light.cli("undo").returncode, killing.contents(light)) == (0, before)
        assert list(light.path.glob(".kerneldoctor/**/held.dll"))
        again = light.cli("undo", "--json")
        assert (again.returncode, again.codes) == (1, ["undo-refused"])
    assert (light.cli("undo", "--json").codes, light.snapshot()) == (["undo-refused"], before)


def test_a_document_that_is_open_for_a_moment_is_replaced(tmp_path):
    path = str(tmp_path / "document.json")
    storage.write_document(path, 1, {"version": "old"})
    with open(path) as held:
        threading.Timer(0.5, held.close).start()
        storage.write_document(path, 1, {"version": "new"})
    assert storage.read_document(path, 1)["version"] == "new"


def test_a_file_that_stays_open_ends_in_a_rollback(light, house, tmp_path):
    light.add(killing.versioned_wheel(tmp_path, "1.0.6"))
    killing.versioned_wheel(house, "2.2.0")
    (light.site / "sageattention/part1.py").unlink()
    before = light.snapshot()
    with open(light.site / "sage_support.py"):
        finding = light.cli(*INSTALL).doc["findings"][0]
    assert (finding["code"], light.snapshot()) == ("install-failed", before)
    assert finding["fix"].startswith("Close the app")


@pytest.mark.parametrize("has_pip", [False, True])
def test_pip_and_the_proof_do_not_see_the_users_site_from_an_embedded_python(
    comfy_with_triton, house, tmp_path, has_pip
):
    comfy, started = comfy_with_triton, tmp_path / "started"
    if has_pip:
        shutil.unpack_archive(registry_wheel("pip"), comfy.site, "zip")
    site = tmp_path / "user" / STEM.capitalize() / "site-packages"
    site.mkdir(parents=True)
    (site / "usercustomize.py").write_text(f"import sys; print(ascii(sys.argv[0]), file=open({str(started)!a}, 'a'))")
    env = {"PYTHONUSERBASE": tmp_path / "user"}
    run(comfy.python, "-B", "-c", "", env=env)
    wheels.light_sage(house)
    before = comfy.snapshot()
    assert comfy.cli(*INSTALL, env=env).returncode == 0
    assert set(started.read_text().split()) == {"'-c'"}
    assert (comfy.cli("undo").returncode, comfy.snapshot()) == (0, before)
