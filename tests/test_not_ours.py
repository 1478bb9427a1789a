"""Files that kerneldoctor did not make are not deleted, overwritten or run, and other packages are not added to."""

import contextlib
import os
import time
import zipfile

import pytest

from kerneldoctor import KernelDoctorError, UsageError, download
from kerneldoctor.core import storage
from kerneldoctor.core.settings import Settings
from kerneldoctor.installer.finder import WheelStore
from kerneldoctor.installer.journal import writable_layout
from kerneldoctor.installer.stage import Staged
from kerneldoctor.installer.swap import plan_swap
from kerneldoctor.probe.site import dists_in
from kerneldoctor.scan import scan
from tests.support import wheels
from tests.support.envs import link
from tests.support.facts import paper_torch

INSTALL = ("install", "sage", "--yes")


def put(path, text="theirs"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def open_store_after(days, root):
    then = time.time() - days * 24 * 3600
    for entry in root.iterdir():
        os.utime(entry, (then, then))
    with contextlib.ExitStack() as cleanup:
        WheelStore(cleanup)


def cached_wheel(tmp_path):
    download = str(put(tmp_path / "download", "ours"))
    with contextlib.ExitStack() as cleanup:
        return WheelStore(cleanup).keep(download, storage.sha256_of(download), "a-1-py3-none-any.whl")


def test_the_wheel_cache_drops_its_own_old_files(tmp_path):
    root = tmp_path / "kd-cache/wheels"
    kept = cached_wheel(tmp_path)
    put(root / storage.sha256_of(kept) / "as-0.1.0-kept-it.whl", "ours")
    put(root / storage.digest("a url") / "partial")
    put(root / storage.digest("a url") / "lock")
    with contextlib.ExitStack() as cleanup, WheelStore(cleanup).scratch() as scratch:
        pass
    put(root / scratch / "left-by-a-killed-run.whl")

    open_store_after(29, root)
    assert len(os.listdir(root)) == 4
    open_store_after(31, root)
    assert os.listdir(root) == []


@pytest.mark.parametrize(
    "name",
    ["mine.whl", "mine/a.whl", "mine/lock", "tmpabcd1234/a.whl", f"{'ab' * 8}/a.whl", f"{'ab' * 32}/deep/a.whl"],
)
def test_the_wheel_cache_leaves_the_files_of_others(tmp_path, name):
    theirs = put(tmp_path / "kd-cache/wheels" / name)
    open_store_after(31, tmp_path / "kd-cache/wheels")
    assert theirs.read_text() == "theirs"


def test_the_wheel_cache_leaves_a_file_put_beside_its_own(tmp_path):
    folder = tmp_path / os.path.dirname(cached_wheel(tmp_path))
    put(folder / "mine.whl")
    open_store_after(31, folder.parent)
    assert os.listdir(folder) == ["mine.whl"]


@pytest.mark.skipif(os.name == "nt", reason="needs symlinks")
def test_the_wheel_cache_follows_no_link(tmp_path):
    theirs = put(tmp_path / "elsewhere/lock")
    root = tmp_path / "kd-cache/wheels"
    root.mkdir(parents=True)
    link(root / ("ab" * 8), theirs.parent)
    open_store_after(31, root)
    assert theirs.exists()


def test_what_shares_the_state_folder_outlives_check_install_and_undo(light, house):
    wheels.light_sage(house)
    state = light.path / ".kerneldoctor"
    names = ("trust.json", "trust.json.0a1b.tmp", "notes/mine.txt")
    theirs = [put(state / name) for name in names]
    ours = [put(state / "1/stage-0a1b2c/file"), put(state / "journal.json.0a1b.tmp")]
    for command in (("install", "sage", "--dry-run"), INSTALL, ("check", "sage"), ("undo", "--yes")):
        assert light.cli(*command).returncode == 0
        assert [path.read_text() for path in theirs] == ["theirs"] * len(names)
    assert not any(path.exists() for path in ours)


def test_ensure_backend_keeps_a_home_that_is_the_state_folder(app):
    home = app.path / ".kerneldoctor"
    trust = put(home / "trust.json", '{"format": 1, "grants": []}')
    app.ask(KERNELDOCTOR_HOME=str(home))
    assert trust.exists()


@pytest.mark.parametrize("module", ["pip.py", "pip/__init__.py"])
def test_install_runs_nothing_from_the_working_folder(light, house, tmp_path, module):
    wheels.light_sage(house)
    ran = tmp_path / "ran"
    put(tmp_path / "work" / module, f"open({str(ran)!r}, 'w').close()\n")
    assert light.cli(*INSTALL, cwd=tmp_path / "work").returncode == 0
    assert (light.site / "sageattention").is_dir()
    assert not ran.exists()


def test_download_overwrites_no_wheel_of_the_users(light, house, tmp_path):
    dest = tmp_path / "dest"
    theirs = put(dest / wheels.light_sage(house).name)
    partial = put(dest / f"{theirs.name}.part")
    with pytest.raises(UsageError, match="another build"):
        download("sage", dest=dest, python=light.python)
    assert theirs.read_text() == "theirs"
    theirs.unlink()
    assert download("sage", dest=dest, python=light.python).ok
    rebuilt = wheels.light_sage(house, then="rebuilt = True")
    assert download("sage", dest=dest, python=light.python).ok  # the earlier one is its own
    assert (theirs.read_bytes(), partial.read_text()) == (rebuilt.read_bytes(), "theirs")


NEIGHBOURS = {
    "other/__init__.py": "import os",
    "plain/__init__.py": "",
    "plain/module.py": "",
    "single.py": "",
    "other.libs/a.so": "",
    "nvidia/__init__.py": "",
    "nvidia/cudnn/__init__.py": "",
    "nvidia/cudnn/a.so": "",
    "flash_attn/__init__.py": "import os",
}


def swap_for(light, tmp_path, name, files):
    """Plans the swap for these files as pip would stage them, beside a distribution that has the NEIGHBOURS."""
    staging = tmp_path / "staging"
    for wheel, folder in ((("other", "1", NEIGHBOURS), light.site), ((name, "2", files), staging)):
        with zipfile.ZipFile(wheels.wheel(tmp_path, *wheel)) as archive:
            archive.extractall(folder)
    machine = scan(Settings(str(light.python)))
    layout = writable_layout(machine.interpreter)
    return plan_swap(machine, layout, Staged({str(staging): layout.site}, tuple(dists_in(str(staging))), {}), ())


@pytest.mark.parametrize(
    "paths",
    [
        "torch/extra.py",  # which lies in another folder of the path
        "other/sub/extra.py",
        "other/__init__.py other/extra.py",
        "plain/extra.py",
        "single/__init__.py",
        "other.libs/extra.so",
        "nvidia/cudnn/extra.so",
    ],
)
def test_a_wheel_adds_nothing_to_another_package(light, tmp_path, paths):
    with pytest.raises(KernelDoctorError, match="not its own"):
        swap_for(light, tmp_path, "sageattention", {path: NEIGHBOURS.get(path, "") for path in paths.split()})


@pytest.mark.parametrize(
    ("name", "path"),
    [("nvidia-cutlass", "nvidia/cutlass/__init__.py"), ("flash-attn-4", "flash_attn/cute/a.py"), ("a", "single/a.txt")],
)
def test_a_wheel_may_join_a_namespace(light, tmp_path, name, path):
    arriving = [target for _, target in swap_for(light, tmp_path, name, {path: ""}).arriving]
    assert os.path.realpath((light.site / path).parent) in arriving


@pytest.mark.slow
@pytest.mark.essential
def test_install_adds_nothing_to_torch(light, house):
    paper_torch(light.site)
    wheels.light_sage(house, files={"torch/__init__.py": "", "torch/lib/extra.py": ""})
    (light.site / "torch-2.9.1+cu128.dist-info/RECORD").write_text("torch/__init__.py,,\n", encoding="utf-8")
    before = light.snapshot()
    assert (light.cli(*INSTALL, "--json").codes[0], light.snapshot()) == ("package-clash", before)
