"""What is staged beside the wheels, what the proof sees of it, and files that another program holds."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from kerneldoctor.core import settings
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.plan import Step
from kerneldoctor.installer import transaction
from kerneldoctor.scan import scan
from tests.support import killing, wheels
from tests.support.envs import ROOT

INSTALL = ("install", "sage", "--yes", "--json")
HEADERS = Step("python-headers", "3", "file:///headers", "0" * 64)

# A scanner: it refuses each change to a path that the pattern matches, the first TIMES times that it is tried.
SCANNER = """
import collections, os, re, sys
tries = collections.Counter()
def scanner(event, args):
    if event in {events!r}:
        paths = " > ".join(str(arg).replace(os.sep, "/") for arg in args[:2] if isinstance(arg, str))
        if re.search({pattern!r}, paths):
            tries[paths] += 1
            if tries[paths] <= {times}:
                raise PermissionError(13, "Access is denied", args[0])
sys.addaudithook(scanner)
"""


def scanning(tmp_path, pattern, times=10**6, events=("os.rename",)):
    """The variables under which kerneldoctor meets that scanner, and its children do not."""
    folder = tmp_path / "scanner"
    folder.mkdir(exist_ok=True)
    hook = SCANNER.format(pattern=pattern, times=times, events=events)
    (folder / "sitecustomize.py").write_text(f"{hook}\ndel os.environ['PYTHONPATH']\n")
    return {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}


@pytest.fixture
def upgrade(light, house, tmp_path):
    light.add(killing.versioned_wheel(tmp_path, "1.0.6"))
    killing.versioned_wheel(house, "2.2.0")
    return light


def folder_of(path, files):
    for name, text in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(text)
    return str(path)


def texts(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def add_folders(venv, folders, prove=lambda staged, departing: None):
    machine = scan(settings.load(str(venv.python), None, None, None, None))
    with transaction.begin(machine, folders=folders) as change:
        prove(change.staged, change.departing)
        change.commit([HEADERS])


def test_plain_folders_merge_without_overwriting_and_are_undone(light, tmp_path):
    folder_of(light.path / "headers", {"config.h": "theirs", "sub/theirs.h": "theirs"})
    ready = {"Python.h": "new", "config.h": "new", "sub/new.h": "new", "deep/er/new.h": "new"}
    folders = {
        str(light.path / "headers"): folder_of(tmp_path / "a", ready),
        str(light.path / "libs"): folder_of(tmp_path / "b", {"python.lib": "new"}),
    }
    before, previews = light.snapshot(), {}

    def prove(staged, departing):
        assert killing.contents(light) == before
        previews.update({live: texts(preview) for live, preview in staged.folders.items()})

    add_folders(light, folders, prove)
    assert texts(light.path / "headers") == {**ready, "config.h": "theirs", "sub/theirs.h": "theirs"}
    assert previews == {live: texts(live) for live in folders}
    assert (texts(tmp_path / "a"), killing.litter(light)) == (ready, [])
    assert (light.cli("undo", "--json").doc["removed"], light.snapshot()) == (["python-headers 3"], before)


def test_a_folder_that_fails_its_proof_or_lies_outside_never_arrives(light, tmp_path):
    ready, before = folder_of(tmp_path / "ready", {"Python.h": ""}), light.snapshot()

    def fail(staged, departing):
        raise KernelDoctorError("triton-toolchain", "it does not compile")

    with pytest.raises(KernelDoctorError, match="does not compile"):
        add_folders(light, {str(light.path / "headers"): ready}, fail)
    with pytest.raises(KernelDoctorError, match="lies outside"):
        add_folders(light, {str(tmp_path / "elsewhere"): ready})
    with pytest.raises(FileNotFoundError):
        add_folders(light, {str(light.path / "headers"): str(tmp_path / "absent")})
    assert (light.snapshot(), (tmp_path / "elsewhere").exists()) == (before, False)


def test_the_proof_has_a_triton_cache_of_its_own(light, house, tmp_path):
    theirs, seen = tmp_path / "triton-cache", tmp_path / "seen"
    caching = "import os; cache = os.environ['TRITON_CACHE_DIR']; os.makedirs(os.path.join(cache, 'entry'))"
    wheels.light_sage(house, then=f"{caching}; open({str(seen)!a}, 'wb').write(os.fsencode(cache))")
    assert light.cli(*INSTALL, env={"TRITON_CACHE_DIR": theirs}).returncode == 0
    assert (theirs.exists(), os.path.exists(seen.read_bytes())) == (False, False)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler on PATH")
def test_a_compiler_that_fails_during_the_import_is_a_toolchain_fault(light, house, tmp_path):
    (tmp_path / "launcher.c").write_text("#include <absent.h>\n")
    command = ["cc", "-fsyntax-only", str(tmp_path / "launcher.c")]
    wheels.light_sage(house, then=f"import subprocess; subprocess.check_call({command!a})")
    before = light.snapshot()
    finding = light.cli(*INSTALL, env={"CC": "cc"}).doc["findings"][0]
    assert (finding["code"], light.snapshot()) == ("triton-toolchain", before)
    assert "absent.h" in finding["message"]
    assert "variable CC" in finding["fix"]


def test_another_program_that_fails_during_the_import_is_not(light, house):
    wheels.light_sage(house, then="import subprocess, sys; subprocess.check_call([sys.executable, '-c', '1/0'])")
    assert light.cli(*INSTALL).codes[0] == "import-failed"


@pytest.mark.windows
def test_a_scanner_that_holds_every_file_for_a_moment_is_outwaited(upgrade, house, server, tmp_path):
    server.html_index("/simple/sageattention/", *house.iterdir())
    before = upgrade.snapshot()
    env = {**scanning(tmp_path, ".", times=2), "KERNELDOCTOR_FIND_LINKS": f"{server.url}/simple/sageattention/"}
    assert (upgrade.cli(*INSTALL, env=env).returncode, killing.importable_version(upgrade)) == (0, "2.2.0")
    assert (upgrade.cli("undo", env=env).returncode, upgrade.snapshot()) == (0, before)


def test_a_file_that_stays_held_leaves_the_old_environment(upgrade, tmp_path):
    before = upgrade.snapshot()
    result = upgrade.cli(*INSTALL, env=scanning(tmp_path, r"record\.json$"))
    assert (result.codes[0], upgrade.snapshot()) == ("install-failed", before)
    assert result.doc["findings"][0]["fix"].startswith("Close the app")


def test_a_swap_that_cannot_be_taken_back_yet_says_so_and_the_next_run_does_it(upgrade, tmp_path):
    before = upgrade.snapshot()
    result = upgrade.cli(*INSTALL, env=scanning(tmp_path, r"site-packages/sageattention$"))
    assert (result.returncode, result.codes[0]) == (1, "install-interrupted")
    assert result.doc["findings"][0]["fix"].startswith("Close the app")
    assert killing.importable_version(upgrade) == "absent"
    assert (upgrade.cli("undo").returncode, upgrade.snapshot()) == (0, before)


def test_leftovers_that_cannot_be_deleted_are_no_interrupted_install(upgrade, house, tmp_path):
    before = upgrade.snapshot()
    assert upgrade.cli(*INSTALL).returncode == 0
    wheels.wheel(house, "flash-attn", "2.8.3", {"flash_attn/__init__.py": "__getattr__ = id", "flash_attn/held": ""})
    assert upgrade.cli("install", "flash", "--yes").returncode == 0
    env = scanning(tmp_path, "held$", events=("os.remove",))
    answers = [upgrade.cli("undo", "--json", env=env) for _ in range(3)]
    assert [answer.doc["removed"] for answer in answers] == [["flash-attn 2.8.3"], ["sageattention 2.2.0"], []]
    assert (answers[2].returncode, answers[2].codes) == (1, ["undo-refused"])
    assert list(upgrade.path.glob(".kerneldoctor/**/held"))
    assert (upgrade.cli("undo", "--json").codes, upgrade.snapshot()) == (["undo-refused"], before)


@pytest.mark.skipif(sys.platform == "win32", reason="symlinks are for administrators there")
def test_an_environment_that_is_reached_through_a_link(upgrade, tmp_path):
    before = upgrade.snapshot()
    (tmp_path / "link").symlink_to(upgrade.path)
    upgrade.python = tmp_path / "link/bin/python"
    assert (upgrade.cli(*INSTALL).returncode, killing.importable_version(upgrade)) == (0, "2.2.0")
    add_folders(upgrade, {str(tmp_path / "link/libs"): folder_of(tmp_path / "ready", {"python.lib": "new"})})
    assert texts(upgrade.path / "libs") == {"python.lib": "new"}
    assert (upgrade.cli("undo").returncode, upgrade.cli("undo").returncode, upgrade.snapshot()) == (0, 0, before)
