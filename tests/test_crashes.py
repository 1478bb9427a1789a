"""Kills, signals, full disks and other installers."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support import killing, wheels
from tests.support.envs import ON_WINDOWS, ROOT, Venv, run
from tests.support.facts import paper_torch
from tests.support.windows import posix_only

INSTALL = ("install", "sage", "--yes")


@pytest.fixture
def upgrade(light, house, tmp_path):
    light.add(killing.versioned_wheel(tmp_path, "1.0.6"))
    killing.versioned_wheel(house, "2.2.0")
    return light


@pytest.mark.slow
@pytest.mark.essential
def test_a_kill_before_any_rename_is_taken_back(upgrade):
    old, seen = upgrade.snapshot(), set()
    for moment in range(1, 99):
        if not killing.killed(upgrade, *INSTALL, before_rename=moment):
            break
        seen.add(killing.importable_version(upgrade))
        if moment == 4:
            midway = upgrade.snapshot()
            assert upgrade.cli("check", "--json").codes.count("install-interrupted") == 1
            assert upgrade.snapshot() == midway
            assert killing.killed(upgrade, "undo", before_rename=2)  # the recovery is killed too
        upgrade.cli("undo")
        assert upgrade.snapshot() == old
    assert seen == {"1.0.6", "absent", "2.2.0"}
    assert (killing.importable_version(upgrade), killing.litter(upgrade)) == ("2.2.0", [])


@pytest.mark.slow
def test_kills_at_seeded_moments_and_the_next_install_finishes(upgrade):
    chance = random.Random(4)
    for _ in range(4):
        killing.killed(upgrade, *INSTALL, after_seconds=chance.uniform(0.2, 1.5))
        assert killing.importable_version(upgrade) in ("1.0.6", "absent", "2.2.0")
        assert upgrade.cli(*INSTALL).returncode == 0
        assert (killing.importable_version(upgrade), killing.litter(upgrade)) == ("2.2.0", [])
        assert upgrade.cli("undo").returncode == 0


def test_a_killed_undo_leaves_the_install_whole_and_undoable(upgrade):
    old = upgrade.snapshot()
    upgrade.cli(*INSTALL)
    new = upgrade.snapshot()
    assert killing.killed(upgrade, "undo", before_rename=9)
    assert (upgrade.cli(*INSTALL).returncode, upgrade.snapshot()) == (0, new)
    assert (upgrade.cli("undo").returncode, upgrade.snapshot()) == (0, old)


def test_recovery_keeps_what_pip_installed_in_the_meantime(upgrade, tmp_path):
    assert killing.killed(upgrade, *INSTALL, before_rename=8)
    upgrade.add(killing.versioned_wheel(tmp_path, "3.0.0"))
    assert "install-interrupted" in upgrade.cli(*INSTALL, "--json").codes
    assert killing.importable_version(upgrade) == "3.0.0"


@pytest.mark.parametrize(
    "text",
    ["{", '{"format": 2}', json.dumps({"format": 1, "folder": "1", "moves": [{"source": "../a", "target": "b"}]})],
)
def test_a_journal_that_cannot_be_trusted_stops_the_install_and_is_kept(upgrade, text):
    (upgrade.path / ".kerneldoctor").mkdir()
    (upgrade.path / ".kerneldoctor/journal.json").write_text(text)
    before = upgrade.snapshot()
    assert (upgrade.cli(*INSTALL, "--json").codes, upgrade.snapshot()) == (["store-damaged"], before)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@posix_only("signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_children_and_cleans_up(light, house, tmp_path, number):
    pid = tmp_path / "pid"
    wheels.light_sage(house, then=f"import os, time; open({str(pid)!r}, 'w').write(str(os.getpid())); time.sleep(99)")
    before, process = light.snapshot(), killing.start(light, *INSTALL)
    wait_for(lambda: pid.exists() and pid.read_text())
    process.send_signal(number)
    assert process.wait(30) == 128 + number
    assert (light.snapshot(), Path("/proc", pid.read_text()).exists()) == (before, False)


def test_a_test_that_hangs_dies_with_its_parent_and_undo_stops_at_that_install(upgrade, house, tmp_path):
    assert upgrade.cli(*INSTALL).returncode == 0
    before, pid = upgrade.snapshot(), tmp_path / "pid"
    hang = f"import os, time; open({str(pid)!r}, 'w').write(str(os.getpid())); time.sleep(999)"
    wheels.wheel(house, "flash-attn", "2.8.3", {"flash_attn/__init__.py": hang})
    process = killing.start(upgrade, "install", "flash", "--yes")
    wait_for(lambda: pid.exists() and pid.read_text())
    process.kill(), process.wait()
    wait_for(lambda: not killing.alive(int(pid.read_text())))
    assert (upgrade.cli("undo", "--json").codes, upgrade.snapshot()) == (["install-interrupted"], before)


@pytest.mark.windows
def test_a_file_that_cannot_be_moved_ends_in_a_rollback(upgrade):
    """As on Windows, when a program has the extension loaded."""
    program = """if True:
        import os, runpy, sys
        def hook(event, args):
            if event == "os.rename" and args[0] == os.environ["HELD"]:
                raise PermissionError(13, "Access is denied", args[0])
        sys.addaudithook(hook)
        runpy.run_module("kerneldoctor", run_name="__main__")
    """
    before = upgrade.snapshot()
    env = {"HELD": upgrade.site / "sage_support.py"}
    result = run(sys.executable, "-c", program, *INSTALL, "--python", upgrade.python, env=env, cwd=ROOT)
    assert (result.returncode, upgrade.snapshot()) == (1, before)
    assert "close every program" in result.stdout


@pytest.mark.windows
def test_a_waiter_says_so_has_a_deadline_and_shares_its_lock_with_uv(upgrade, house):
    with FileLock(upgrade.path / ".lock"):
        result = upgrade.cli(*INSTALL, "--json", env={"KERNELDOCTOR_LOCK_TIMEOUT": 0.3})
        assert (result.codes, "Waiting" in result.stderr) == (["install-refused"], True)
        command = [sys.executable, "-m", "uv", "pip", "uninstall", "-v", "--python", upgrade.python, "absent"]
        uv = subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8")
        assert any("Waiting to acquire" in line for line in uv.stderr)
    uv.communicate()


@contextlib.contextmanager
def mounted(folder, *options):
    folder.mkdir(exist_ok=True)
    if ON_WINDOWS or os.geteuid() or run("mount", *options, folder).returncode:
        pytest.skip("mounting a file system needs root on Linux")
    try:
        yield folder
    finally:
        run("umount", "--lazy", folder)


FILL = """
def fill(folder):
    import contextlib, itertools
    with contextlib.suppress(OSError):
        for number in itertools.count():
            with open(f"{folder}/filler{number}", "wb") as file:
                file.write(bytes(4096))
"""


@pytest.fixture(params=["size=1m", "nr_inodes=300"])
def cramped(request, tmp_path, house, monkeypatch):
    """A venv with sageattention 1 on a small, real file system."""
    monkeypatch.setenv("KERNELDOCTOR_GPU", "sm_86")
    monkeypatch.setenv("KERNELDOCTOR_APP", "diffusers")  # for which that release is too old
    paper_torch(tmp_path / "base")
    with mounted(tmp_path / "small", "-t", "tmpfs", "-o", request.param, "tmpfs") as disk:
        venv = Venv(disk / "venv", tmp_path / "base")
        venv.add(killing.versioned_wheel(tmp_path, "1.0.6"))
        yield venv


@pytest.mark.slow
def test_a_disk_that_fills_up_to_and_during_staging(cramped, house):
    wheels.light_sage(house)
    before, disk, failures = cramped.snapshot(), cramped.path.parent, 0
    run(sys.executable, "-c", f"{FILL}\nfill({str(disk)!r})")
    fillers = list(disk.glob("filler*"))
    # A little more room each time, so that each write gets its turn to be the one that fails.
    while (result := cramped.cli(*INSTALL, "--json")).returncode:
        assert (result.codes[0], cramped.snapshot()) == ("install-failed", before)
        assert "disk space" in result.doc["findings"][0]["fix"]
        failures += 1
        fillers.pop().unlink(), fillers.pop().unlink()
    assert failures > 2


@pytest.mark.slow
def test_a_disk_that_fills_before_the_journal_or_between_renames(cramped, house):
    before, disk = cramped.snapshot(), cramped.path.parent
    wheels.light_sage(house, then=f"{FILL}\nfill({str(disk)!r})")
    assert (cramped.cli(*INSTALL, "--json").codes[0], cramped.snapshot()) == ("install-failed", before)
    wheels.light_sage(house)
    for moment in (2, 5, 8):
        run("find", disk, "-maxdepth", "1", "-type", "f", "-delete")
        program = FILL + (
            "import runpy, sys\nseen = []\n"
            f"def hook(event, args):\n if event == 'os.rename' and not seen.append(1) and len(seen) == {moment}:"
            f" fill({str(disk)!r})\n"
            "sys.addaudithook(hook)\nrunpy.run_module('kerneldoctor', run_name='__main__')"
        )
        result = run(sys.executable, "-c", program, *INSTALL, "--python", cramped.python, cwd=ROOT)
        assert list(disk.glob("filler*"))
        run("find", disk, "-maxdepth", "1", "-type", "f", "-delete")
        # Renames need no room on some file systems; then the backup must hold the old version instead.
        assert result.returncode == 1 or cramped.cli("undo").returncode == 0
        assert cramped.snapshot() == before


@posix_only("mounts")
def test_a_read_only_environment_is_refused(upgrade):
    with mounted(upgrade.path, "--bind", "-o", "ro", upgrade.path):
        result = upgrade.cli(*INSTALL, "--json")
    assert (result.codes, "read-only" in result.stdout) == (["install-refused"], True)


def test_a_folder_that_vanishes_during_the_install(light, house):
    wheels.light_sage(house, then=f"import shutil; shutil.rmtree({str(light.path / '.kerneldoctor')!r})")
    before = light.snapshot()
    assert (light.cli(*INSTALL, "--json").codes[0], light.snapshot()) == ("install-failed", before)


@posix_only("mounts")
def test_a_package_from_an_earlier_docker_layer_is_replaced(upgrade, tmp_path):
    shutil.move(upgrade.path, tmp_path / "lower")
    for name in ("upper", "work"):
        (tmp_path / name).mkdir()
    layers = f"lowerdir={tmp_path}/lower,upperdir={tmp_path}/upper,workdir={tmp_path}/work,redirect_dir=off"
    with mounted(upgrade.path, "-t", "overlay", "-o", layers, "overlay"):
        before = upgrade.snapshot()
        assert (upgrade.cli(*INSTALL).returncode, killing.importable_version(upgrade)) == (0, "2.2.0")
        assert (upgrade.cli("undo").returncode, upgrade.snapshot()) == (0, before)


@posix_only("mounts")
@pytest.mark.interpreter
def test_a_read_only_system_python_installs_for_the_user(tmp_path, house, monkeypatch):
    python, user = Path(os.path.realpath(sys.executable)), tmp_path / "user"
    site = user / f"lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"
    paper_torch(site)
    wheels.light_sage(house)
    if os.geteuid() or run("unshare", "-m", "true").returncode:
        pytest.skip("a private mount needs root")
    script = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    command = ["unshare", "-m", "sh", "-c", script, sys.base_prefix, sys.executable, "-m", "kerneldoctor"]
    env = {"PYTHONUSERBASE": user, "KERNELDOCTOR_GPU": "8.6", "PIP_BREAK_SYSTEM_PACKAGES": "1"}
    result = run(*command, *INSTALL, "--python", python, env=env, cwd=ROOT)
    assert (result.returncode, (site / "sageattention").exists()) == (0, True), result.stdout
    assert run(*command, "undo", "--python", python, env=env, cwd=ROOT).returncode == 0
    assert not (site / "sageattention").exists()
