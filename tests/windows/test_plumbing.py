"""Paths, pipes and child processes, where Windows differs."""

import os
import subprocess
import sys
import time

import pytest

from kerneldoctor.core import child
from kerneldoctor.probe.site import local_path
from tests.support import killing, wheels
from tests.support.envs import ROOT, Venv, run, shell
from tests.support.facts import paper_torch

# Prints its own id and that of a process that it starts. The real Python, since a venv's launcher has a job of its own.
PARENT = """
import os, subprocess, sys, time
helper = subprocess.Popen([sys._base_executable, "-c", "import time; time.sleep(120)"], stdout=subprocess.DEVNULL)
print(os.getpid(), helper.pid, flush=True)
time.sleep(120)
"""


def all_end(pids):
    deadline = time.monotonic() + 30
    while any(map(killing.alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(killing.alive, pids))


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("file://nas/wheels/my%20house/a.whl", r"\\nas\wheels\my house\a.whl"),
        ("file:////nas/wheels/a.whl", r"\\nas\wheels\a.whl"),
        ("file:///C:/wheels/a%2Bcu128.whl", r"C:\wheels\a+cu128.whl"),
        ("file://localhost/C:/wheels/a.whl", r"C:\wheels\a.whl"),
    ],
)
def test_the_path_of_a_file_url(url, path):
    assert local_path(url) == path


def test_a_wheelhouse_on_a_network_share(light, tmp_path):
    wheel = wheels.light_sage(tmp_path / "house")
    drive, rest = os.path.splitdrive(wheel.parent)
    share = rf"\\127.0.0.1\{drive[0]}${rest}"
    if not os.path.isdir(share):
        pytest.skip("this user cannot reach the share of the drive")
    result = light.cli("install", "sage", "--no-index", "--find-links", share, "--yes", "--json")
    assert result.returncode == 0, result.stdout
    assert result.doc["steps"][0]["sha256"] == wheels.sha256(wheel)


def test_a_piped_command_keeps_the_letters_of_its_path(tmp_path, house):
    venv = Venv(tmp_path / "Jörg 李")
    paper_torch(venv.site)
    wheels.light_sage(house)
    printed = venv.cli("check", "sage", "--gpu", "sm_86", env={"PYTHONUTF8": "0"}).stdout
    fix = next(line.partition("fix: ")[2] for line in printed.splitlines() if "kerneldoctor install" in line)
    assert str(venv.python) in fix
    assert shell(f"{fix} --yes", env={"PYTHONPATH": ROOT}).returncode == 0
    assert (venv.site / "sageattention").exists()


def test_nul_is_not_asked_questions(light, house):
    wheels.light_sage(house)
    result = light.cli("install", "sage", "--json", stdin=subprocess.DEVNULL)
    assert (result.returncode, result.codes, "Install?" in result.stderr) == (1, ["install-refused"], False)


@pytest.mark.parametrize(
    ("program", "failure"),
    [
        (wheels.CRASH, "crashed (access violation, 0xC0000005)"),
        ("import ctypes; ctypes.windll.kernel32.ExitProcess(0xC0000135)", "crashed (a DLL was not found, 0xC0000135)"),
        ("import ctypes; ctypes.windll.kernel32.ExitProcess(0xC0000096)", "crashed (Windows error, 0xC0000096)"),
        ("import os; os._exit(-1)", "exited with status 4294967295"),
    ],
)
def test_a_crash_is_named(program, failure):
    assert child.run([sys.executable, "-c", program], timeout=60).failure == failure


def test_a_deadline_ends_the_child_and_what_it_started():
    result = child.run([sys.executable, "-c", PARENT], timeout=8)
    pids = [int(word) for word in result.stdout.split()]
    assert (result.timed_out_after, len(pids), all_end(pids)) == (8, 2, True)


def test_children_end_when_kerneldoctor_is_killed():
    program = f"""if True:
        import os, sys
        from kerneldoctor.core.child import Child
        def die(line):
            print(line, flush=True)
            os.kill(os.getpid(), 9)
        Child([sys.executable, "-c", {PARENT!r}]).finish(timeout=60, on_line=die)
    """
    result = run(sys.executable, "-c", program, cwd=ROOT)
    pids = [int(word) for word in result.stdout.split()]
    assert (result.returncode, len(pids), all_end(pids)) == (9, 2, True)
