"""An image is built by root and run by another user, who may have no home."""

import importlib.util
import json
import os
import shutil
import stat
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from kerneldoctor import install, trust
from kerneldoctor.core import storage
from kerneldoctor.core.finding import error
from kerneldoctor.core.settings import Settings
from kerneldoctor.hub import cache, fetch
from kerneldoctor.probe import results
from kerneldoctor.scan import scan
from tests.support import wheels
from tests.support.envs import ASK, ON_WINDOWS, run, site_packages
from tests.support.facts import paper_torch

pytestmark = pytest.mark.skipif(ON_WINDOWS, reason="users and modes are POSIX's")
NOBODY = {"user": 54321, "group": 54321, "extra_groups": []}  # in no passwd file, as under `docker run --user`
SAGE = "SageAttention/sage-attention"
NO_FOLDERS = dict.fromkeys(
    ["HOME", "KERNELDOCTOR_HOME", "KERNELDOCTOR_CACHE", "HF_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"]
)


def python_for_all():
    for python in (os.path.realpath(sys.executable), "/usr/bin/python3"):
        try:
            if run(python, "-c", "import sys, venv; sys.exit(sys.version_info < (3, 10))", **NOBODY).returncode == 0:
                return python
        except OSError:
            continue
    return pytest.skip("no Python here is open to another user")


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


@pytest.fixture
def image(monkeypatch, umask):
    """A venv with kerneldoctor and a paper torch, in a folder that all may enter and only root may write to."""
    if os.geteuid() != 0:
        pytest.skip("needs root")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        root.chmod(0o755)
        run(python_for_all(), "-m", "venv", "--without-pip", root / "venv", check=True)
        site, python = site_packages(root / "venv"), root / "venv/bin/python"
        paper_torch(site)
        for name in ("kerneldoctor", "click", "packaging", "filelock"):
            shutil.copytree(Path(importlib.util.find_spec(name).origin).parent, site / name)
        (root / "work").mkdir()
        (root / "work").chmod(0o777)
        for name, value in {"HOME": root / "home", "CACHE": root / "cache", "GPU": "sm_90", "APP": "diffusers"}.items():
            monkeypatch.setenv(f"KERNELDOCTOR_{name}", str(value))
        monkeypatch.setenv("HF_HOME", str(root / "hf"))

        def other(*args, **env):
            result = run(python, *args, env={"HOME": root, **env}, cwd=root / "work", **NOBODY)
            assert "Traceback" not in result.stderr, result.stderr
            return json.loads(result.stdout)

        yield SimpleNamespace(root=root, python=python, other=other)


def test_what_root_stored_holds_for_another_user(image, house, hub):
    wheels.light_sage(house)
    assert install("sage", python=image.python).ok
    commit = hub.publish(SAGE, "v3")
    assert trust(SAGE, python=image.python).ok
    env = scan(Settings(str(image.python), "sm_90")).env
    remote = fetch.from_hub(env.dispatcher.hub["sage_hub"], env)
    cache.record(SAGE, fetch.download(remote, None), False)
    assert image.other("-c", ASK.format('"sage"'))[:2] == ["sage", True]

    results.record_selftests(env, {results.key(env, "sage"): error("wrong-output", "it returned NaN")})
    name, _, codes = image.other("-c", ASK.format('"sage"'))
    assert (name, codes[0]) == ("native", "wrong-output")
    check = ("-m", "kerneldoctor", "check", "sage_hub", "--json")
    kernel = image.other(*check)["environment"]["hub"]["sage_hub"]
    assert (kernel["commit"], kernel["findings"]) == (commit, [])
    stored = [path for path in image.root.rglob("*") if not path.is_symlink()]
    assert [path for path in stored if not path.stat().st_mode & stat.S_IROTH] == []

    next(image.root.glob("home/hub/*.json")).chmod(0o600)  # as 0.1.0 left it
    (finding,) = image.other(*check)["environment"]["hub"]["sage_hub"]["findings"]
    assert (finding["code"], "chmod" in finding["fix"]) == ("store-damaged", True)


def test_a_user_with_no_home_gets_no_folder_named_tilde(image):
    program = """if True:
        import json, sys, kerneldoctor
        from kerneldoctor.hub import cache
        from kerneldoctor.core import child
        backend = kerneldoctor.ensure_backend("cudnn")
        homes = [child.run([sys.executable, "-c", "import os; print(os.path.expanduser('~'))"], timeout=60).stdout]
        homes.append(cache.hf_home())
        print(json.dumps([backend.ok, [f.code for f in backend.findings], [home[0] for home in homes]]))
    """
    (image.root / "closed").mkdir(mode=0o700)
    for variables in ({}, {"KERNELDOCTOR_CACHE": "~/cache"}, {"HOME": image.root / "closed"}):
        ok, codes, starts = image.other("-c", program, **{**NO_FOLDERS, **variables})
        assert (ok, "store-damaged" in codes, starts) == (True, False, ["/", "/"])
        assert os.listdir(image.root / "work") == []


@pytest.mark.parametrize(("mask", "file", "folder"), [(0o077, 0o600, 0o700), (0o027, 0o640, 0o750), (0, 0o644, 0o775)])
def test_the_umask_decides_who_reads_and_never_lets_all_write(umask, tmp_path, mask, file, folder):
    umask(mask)
    path = tmp_path / "home/hub/receipt.json"
    with storage.locked(str(path)):
        storage.write_document(str(path), 1, {})
    assert [stat.S_IMODE(item.stat().st_mode) for item in (path, *path.parents[:2])] == [file, folder, folder]
