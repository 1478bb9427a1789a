"""A user's files in kernel folders and in the state folder outlive every command."""

import errno
import json
import os
import random
import shutil
import sys

import pytest
from uv import find_uv_bin

import kerneldoctor
from kerneldoctor.core import storage
from kerneldoctor.core.settings import Settings
from kerneldoctor.installer import journal, transaction
from kerneldoctor.installer.journal import writable_layout
from kerneldoctor.scan import scan
from tests.support import killing, wheels
from tests.support.envs import ON_WINDOWS, run
from tests.support.windows import posix_only
from tests.test_not_ours import put

MINE = ("my_kernel.py", "sub/mine.txt", "configs/deep/a.json", "__pycache__/notes.txt", "mine.pyc")


def sage(folder, version, **files):
    return wheels.light_sage(folder, version, files={"sageattention/sub/part.py": version, **files})


def scatter(venv):
    return [put(venv.site / "sageattention" / name) for name in MINE]


def intact(paths):
    return all(path.is_file() and path.read_text() == "theirs" for path in paths)


def churn(venv):
    """As many changes as make every earlier backup an old one."""
    for _ in range(3):
        transaction.record_download(scan(Settings(python=str(venv.python))).interpreter, ["a build"])


def backed_up(venv):
    return sorted(path.name for path in venv.path.glob(".kerneldoctor/*/old/**/*") if path.is_file())


@pytest.fixture
def old(light, house, tmp_path):
    light.add(sage(tmp_path, "2.1.1"))
    sage(house, "2.2.0", **{"sageattention/configs/theirs.json": ""})
    return light


@pytest.mark.windows
@pytest.mark.parametrize("command", ["install sage --upgrade", "fix", "uninstall sage"])
def test_they_are_named_in_the_plan_and_stay_through_the_change_and_its_undo(old, command):
    mine = scatter(old)
    if command == "fix":
        (old.site / "sageattention/sub/part.py").unlink()
    before = old.snapshot()
    assert "my_kernel.py" in old.cli(*command.split(), "--dry-run").stdout
    done = old.cli(*command.split(), "--yes")
    assert (done.returncode, "my_kernel.py" in done.stderr, intact(mine)) == (0, True, True)
    later = put(old.site / "sageattention/later.py")
    assert (old.cli("undo").returncode, intact([later])) == (0, True)
    later.unlink()
    assert old.snapshot() == before


def test_a_folder_with_only_the_users_files_is_no_kernel(old):
    mine = scatter(old)
    assert kerneldoctor.uninstall("sage", python=old.python).ok
    checked = old.cli("check", "sage", "--json")
    assert (checked.status["sage"], checked.next[0]) == ("missing", "install")
    assert not kerneldoctor.fix(python=old.python).changed
    report = kerneldoctor.install("sage", python=old.python)
    assert (report.ok, report.steps[0].replaces, intact(mine)) == (True, None, True)
    assert all(kerneldoctor.undo(python=old.python).ok and intact(mine) for _ in range(2))
    assert (old.site / "sageattention/sub/part.py").read_text() == "2.1.1"


@pytest.mark.parametrize("name", ["configs/theirs.json", "configs", "configs/theirs.json/a", "sub/part.abi3.so"])
def test_a_file_in_the_way_of_the_new_wheel_stops_the_install(old, name):
    put(old.site / "sageattention" / name)
    before = old.snapshot()
    report = kerneldoctor.install("sage", upgrade=True, python=old.python)
    assert (report.findings[0].code, old.snapshot()) == ("package-clash", before)


def test_a_file_in_the_way_of_the_old_version_stops_the_undo(old):
    put(old.site / "sageattention/mine.py")
    assert kerneldoctor.uninstall("sage", python=old.python).ok
    put(old.site / "sageattention/sub/part.py")
    before = old.snapshot()
    assert (kerneldoctor.undo(python=old.python).findings[0].code, old.snapshot()) == ("undo-refused", before)


def test_of_a_copy_with_no_record_nothing_is_deleted(old):
    mine = scatter(old)
    shutil.rmtree(old.site / "sageattention-2.1.1.dist-info")
    assert kerneldoctor.install("sage", python=old.python).changed
    churn(old)
    assert (intact(mine), backed_up(old)) == (True, ["__init__.py", "part.py"])


def test_an_old_backup_loses_only_what_its_record_lists(old):
    """Earlier releases moved the user's files there with the package."""
    assert kerneldoctor.uninstall("sage", python=old.python).ok
    state = old.path / ".kerneldoctor"
    names = ("1/old/0/sub/mine.py", "1/old/notes", "1/p/notes", "2024/old/0/a", "2025", "journal.json.mine.tmp")
    mine = [put(state / name) for name in names]
    churn(old)
    assert (intact(mine), backed_up(old)) == (True, ["a", "mine.py", "notes"])
    assert not journal._has_leftovers(writable_layout(scan(Settings(python=str(old.python))).interpreter))


@posix_only("symlinks")
def test_links_are_kept_and_not_followed(old, tmp_path):
    outside = [put(tmp_path / "elsewhere" / name) for name in ("a.py", "stage-0a1b2c/a", "record.json")]
    (old.path / ".kerneldoctor").mkdir()
    links = {
        old.site / "sageattention/folder": outside[0].parent,
        old.site / "sageattention/sub/file.py": outside[0],
        old.site / "sageattention/dangling": tmp_path / "nowhere",
        old.path / ".kerneldoctor/1": outside[0].parent,
    }
    for path, target in links.items():
        path.symlink_to(target)
    assert kerneldoctor.install("sage", upgrade=True, python=old.python).changed
    assert kerneldoctor.undo(python=old.python).ok and kerneldoctor.uninstall("sage", python=old.python).ok
    churn(old)
    assert ({path: path.readlink() for path in links}, intact(outside)) == (links, True)


@pytest.mark.parametrize("command", ["install sage --upgrade", "uninstall sage"])
def test_they_stay_where_a_folder_cannot_be_renamed(old, command, monkeypatch):
    """As in Docker, for one from an earlier layer."""
    mine, rename = scatter(old), storage.rename
    before = old.snapshot()

    def overlay(source, target):
        if os.path.isdir(source) and source.startswith(str(old.site)):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "rename", overlay)
        options = {"upgrade": True} if "upgrade" in command else {}
        assert getattr(kerneldoctor, command.split()[0])("sage", python=old.python, **options).changed
    assert intact(mine)
    assert (kerneldoctor.undo(python=old.python).ok, old.snapshot()) == (True, before)


@pytest.mark.parametrize(
    "command",
    ["uninstall sage", *(pytest.param(line, marks=pytest.mark.slow) for line in ("install sage --upgrade", "undo"))],
)
def test_a_kill_before_any_rename_loses_none(light, house, tmp_path, command):
    light.add(killing.versioned_wheel(tmp_path, "2.1.1"))
    killing.versioned_wheel(house, "2.2.0")
    if command == "undo":
        assert kerneldoctor.install("sage", upgrade=True, python=light.python).changed
    mine = [put(light.site / "sageattention" / name) for name in ("my_kernel.py", "__pycache__/notes.txt")]
    before, layout = light.snapshot(), writable_layout(scan(Settings(python=str(light.python))).interpreter)
    for moment in range(1, 99):
        if not killing.killed(light, *command.split(), "--yes", before_rename=moment):
            break
        if (light.site / "sageattention/__init__.py").exists():
            assert killing.importable_version(light) in ("2.1.1", "2.2.0")
        else:
            assert not list(light.site.glob("sageattention/part*"))
        journal.recover_locked(layout)
        assert light.snapshot() == before
    assert moment > 8 and intact(mine)


def test_they_come_back_though_pip_has_installed_since_the_kill(old, tmp_path):
    mine = scatter(old)
    assert killing.killed(old, "uninstall", "sage", "--yes", before_rename=4)
    assert not intact(mine)
    old.add(sage(tmp_path, "3.0.0"))
    kerneldoctor.fix(python=old.python)
    assert (intact(mine), (old.site / "sageattention/sub/part.py").read_text()) == (True, "3.0.0")


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_every_file_outlives_a_random_series_of_commands(light, house, seed):
    chance, python, mine, changes = random.Random(seed), light.python, {}, 0
    sage(house, "2.1.1", **{"sageattention/early/a.py": ""})
    sage(house, "2.2.0", **{"sageattention/late/a.py": "", "sage_tools/a.py": ""})
    kernel, state = light.site / "sageattention", light.path / ".kerneldoctor"

    def fix():
        (kernel / "sub/part.py").unlink(missing_ok=True)
        return kerneldoctor.fix(python=python).changed

    commands = [
        lambda: kerneldoctor.install("sage==2.1.1", python=python).changed,
        lambda: kerneldoctor.install("sage", upgrade=True, python=python).changed,
        lambda: kerneldoctor.uninstall("sage", python=python).changed,
        lambda: kerneldoctor.undo(python=python).ok,
        fix,
    ]
    series = commands * 4
    chance.shuffle(series)
    for number, command in enumerate(series):
        in_kernels = [
            light.site / "sage_tools",
            *(kernel / name for name in (".", "sub", "early", "late", "__pycache__")),
        ]
        in_state = [state, state / str(chance.randrange(1, 30)), *sorted(state.glob("*/old"))]
        for folder in (chance.choice(in_kernels), chance.choice(in_state)):
            name = f"mine{number}{chance.choice(('.py', '.so', ''))}"
            path = folder / chance.choice((".", "own", "own/deep")) / name
            mine[put(path, str(path))] = str(path)
        changes += command()
        assert {path: path.read_text() for path in mine} == mine
    assert changes >= 8


def test_fix_says_that_it_ends_an_editable_install(light, house, tmp_path):
    source = put(tmp_path / "checkout/sageattention/__init__.py", "")
    light.add(wheels.wheel(tmp_path, "sageattention", "1.0", {"editable.pth": str(source.parents[1])}))
    origin = {"url": source.parents[1].as_uri(), "dir_info": {"editable": True}}
    (light.site / "sageattention-1.0.dist-info/direct_url.json").write_text(json.dumps(origin))
    wheels.light_sage(house)
    for command in (("fix",), ("uninstall", "sage")):
        assert f"editable install; its checkout {source.parents[1]}" in light.cli(*command).stderr


@pytest.mark.parametrize("command", ["fix", "install sage --upgrade", "uninstall sage"])
def test_what_conda_meta_lists_is_left_to_conda(old, command):
    files = [path.relative_to(old.path).as_posix() for path in old.site.glob("sageattention*/*")]
    put(old.path / "conda-meta/py-sage-2.1.1-py_0.json", json.dumps({"files": files}))
    (old.site / "sageattention/sub/part.py").unlink()
    before, result = old.snapshot(), old.cli(*command.split(), "--yes", "--json")
    refusal = next(finding for finding in result.doc["findings"] if finding["code"] == "install-refused")
    assert (result.returncode, refusal["command"][-1], old.snapshot()) == (1, "py-sage", before)


@pytest.mark.parametrize(
    ("line", "needed"),
    [
        ("SageAttention (>=2)", True),
        ("sageattention[extras]", True),
        (f"sageattention; sys_platform == '{sys.platform}' or extra == 'fast'", True),
        ("sageattention; python_version < '3'", False),
        ("sageattention; extra == 'fast'", False),
    ],
)
def test_only_a_requirement_that_applies_holds_a_kernel(light, house, line, needed):
    wheels.light_sage(house)
    assert kerneldoctor.install("sage", python=light.python).changed
    put(light.site / "app-1.dist-info/METADATA", f"Name: app\nVersion: 1\nRequires-Dist: {line}\n")
    planned = kerneldoctor.uninstall("sage", dry_run=True, python=light.python)
    assert any("required by app" in finding.message for finding in planned.findings) == needed
    assert kerneldoctor.undo(python=light.python).ok != needed


@pytest.mark.skipif(ON_WINDOWS, reason="the same on every system")
def test_the_printed_uv_commands_take_it_out_of_the_lock(old, house, tmp_path, monkeypatch):
    head = '[project]\nname = "{}"\nversion = "1"\nrequires-python = ">=3.10"\n'
    put(
        tmp_path / "pyproject.toml",
        head.format("app")
        + """dependencies = ["SageAttention>=2"]
        optional-dependencies = {fast = ["sageattention; os_name == 'posix'"]}
        [dependency-groups]
        dev = ["sageattention"]
        gpu = ["sageattention"]
        all = [{include-group = "gpu"}]
        [tool.uv.workspace]
        members = ["part"]
        """,
    )
    put(tmp_path / "part/pyproject.toml", head.format("part") + '[dependency-groups]\ngpu = ["sageattention"]')
    put(tmp_path / "uv.toml", f'no-index = true\noffline = true\nfind-links = ["{house}"]')
    monkeypatch.setenv("UV_PROJECT_ENVIRONMENT", old.path.name)
    env = {"UV_CONFIG_FILE": tmp_path / "uv.toml", "UV_CACHE_DIR": tmp_path / "uv-cache"}

    def uv(*words):
        result = run(find_uv_bin(), *words, env=env)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def printed():
        findings = kerneldoctor.uninstall("sage", dry_run=True, python=old.python).findings
        return [finding.command[1:] for finding in findings if "uv.lock" in finding.message]

    uv("lock", "--project", tmp_path)
    for command in printed():
        uv(*command)
    assert "sageattention" not in (tmp_path / "uv.lock").read_text()
    wheels.wheel(house, "needer", "1", {"needer.py": ""}, requires=["sageattention"])
    uv("add", "--project", tmp_path, "--no-sync", "needer")
    (command,) = printed()
    assert "needer" in uv(*command)


@pytest.mark.parametrize("command", ["install sage --upgrade", "uninstall sage"])
def test_each_is_named_once_with_where_it_went(old, command):
    put(old.site / "sageattention/my_kernel.py")
    put(old.site / "sageattention-2.1.1.dist-info/NOTES")
    result = old.cli(*command.split(), "--yes")
    (moved,) = old.path.glob(".kerneldoctor/**/NOTES")
    assert (result.stdout + result.stderr).count("my_kernel.py") == 1 and f"NOTES to {moved}" in result.stdout
