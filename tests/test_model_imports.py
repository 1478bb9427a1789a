"""`check --run` imports the app's models, and what it saw overrules what the files suggest."""

import json
import shutil

import pytest

import kerneldoctor
from tests.support import wheels
from tests.support.envs import cli, run

# As the real one does: lazily, whatever is installed, and with the cause wrapped.
DIFFUSERS = """
import importlib, importlib.util
def __dir__():
    return ["FluxTransformer2DModel"]
def __getattr__(name):
    if name not in __dir__():
        raise AttributeError(name)
    try:
        {first}
        for module in ("xformers", "torchao", "peft"):
            if importlib.util.find_spec(module):
                importlib.import_module(module)
    except Exception as exc:
        raise RuntimeError("Failed to import diffusers.models") from exc
"""
RAISES = "from torch import NoSuchName"


@pytest.fixture
def put(light, tmp_path):
    """Installs a package of one module, beside a diffusers that imports it."""

    def put(name, version, source="", files=None, **options):
        files = {f"{name}/__init__.py": source, **(files or {})}
        shutil.unpack_archive(wheels.wheel(tmp_path, name, version, files, **options), light.site, "zip")

    put("diffusers", "0.43.0", DIFFUSERS.format(first="pass"))
    return put


def tried(venv, **options):
    """The findings of a run. The backend is absent, since this torch can run none."""
    result = venv.cli("check", "flash", "--run", "--json", **options)
    return result, [finding for finding in result.doc["findings"] if finding["code"] != "package-missing"]


def is_ready(venv):
    return kerneldoctor.check("cudnn", python=venv.python).ok


def follow(finding, house):
    env = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": house.as_uri(), "PIP_CONSTRAINT": None}  # its versions are made up
    result = run(*finding["command"], input="y\n", env=env)
    assert result.returncode == 0, result.stderr


def stale_xformers(put, version, source):
    """Its files say that it takes diffusers down."""
    library = wheels.extension(symbols=(wheels.GONE_SYMBOL,), links=())
    put("xformers", version, source, {f"xformers/_C_flashattention{wheels.MODULE}": library})


def test_a_pass_overrules_the_guess_for_that_build_alone(light, put, tmp_path):
    stale_xformers(put, "0.0.32", "")
    assert not is_ready(light)
    assert "import-failed" not in tried(light)[0].codes
    assert is_ready(light)
    (tmp_path / "saved.json").write_text(light.cli("check", "--json").stdout, encoding="utf-8")
    assert cli("check", "cudnn", "--replay", tmp_path / "saved.json").returncode == 0

    put("peft", "0.20.0", RAISES)
    assert "fails in peft 0.20.0" in tried(light)[1][0]["message"]
    assert is_ready(light)  # that failure said nothing of xformers
    stale_xformers(put, "0.0.32", "changed = True")
    assert not is_ready(light)


def test_a_failure_overrules_the_guess_until_fix_has_mended_it(light, put, house, tmp_path):
    put("xformers", "0.0.32", RAISES)
    assert is_ready(light)
    assert "fails in xformers 0.0.32: ImportError" in tried(light)[1][0]["message"]
    later = light.cli("check", "--json")
    assert (later.returncode, later.codes[0], later.next[0]) == (1, "import-failed", "fix")
    assert later.doc["findings"][0]["command"] == later.doc["next"]
    assert json.loads((tmp_path / "kd-home/trials.json").read_text())["format"] == 1
    assert light.cli("install", "xformers", "--yes").returncode == 1

    assert light.cli("fix", "--yes", "--json").doc["removed"] == ["xformers 0.0.32"]
    assert is_ready(light)


def test_a_failure_that_was_foreseen_is_one_error(light, put):
    stale_xformers(put, "0.0.32", RAISES)
    found = [finding["severity"] for finding in tried(light)[1] if finding["code"] == "import-failed"]
    assert found == ["error", "note"]


def test_a_companion_that_crashes_is_named_and_replaced(light, put, house):
    put("torchao", "0.17.0", wheels.CRASH)
    wheels.wheel(house, "torchao", "0.15.0", {"torchao/__init__.py": ""})
    assert "fails in torchao 0.17.0: the process" in tried(light)[1][0]["message"]
    later = light.cli("check", "--json")
    assert (later.returncode, later.doc["next"]) == (1, None)
    follow(later.doc["findings"][0], house)
    assert is_ready(light)
    assert tried(light)[1] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "source", "requires", "damaged", "words"),
    [
        ("peft", RAISES, (), False, ["uninstall", "peft"]),
        ("peft", "import lacking", ("lacking>=1",), False, ["install", "lacking>=1", "torch==2.9.1+cu128"]),
        ("xformers", "import lacking", (), False, ["uninstall", "xformers"]),
        ("torchao", "import torchao.core", (), True, ["--force-reinstall", "--no-deps", "torchao==0.30.0"]),
    ],
)
def test_a_failure_whose_cure_would_not_show_is_not_stored(light, put, house, name, source, requires, damaged, words):
    put(name, "0.30.0", source, {f"{name}/core.py": ""}, requires=requires)
    wheels.wheel(house, name, "0.30.0", {f"{name}/__init__.py": source, f"{name}/core.py": ""})
    wheels.wheel(house, "lacking", "1.0", {"lacking.py": ""})
    if damaged:
        (light.site / name / "core.py").write_text(RAISES)
    result, (finding,) = tried(light)
    assert finding["command"][-len(words) :] == words
    assert result.next[:1] != ["fix"]  # it would find nothing to do
    assert light.cli("check", "--json").doc["environment"]["failed_trials"] == {}
    follow(finding, house)
    assert tried(light)[1] == []


def test_the_app_is_never_told_to_remove_its_own_library(light, put):
    put("diffusers", "0.43.0", DIFFUSERS.format(first=RAISES))
    (finding,) = tried(light)[1]
    assert (finding["command"], "diffusers>0.43.0" in finding["fix"]) == (None, True)


@pytest.mark.slow
def test_an_import_that_does_not_end_is_unknown(light, put):
    put("torchao", "0.15.0", "import time; time.sleep(60)")
    (finding,) = tried(light, env={"KERNELDOCTOR_CHILD_TIMEOUT": 3})[1]
    assert (finding["code"], finding["severity"], is_ready(light)) == ("unknown", "note", True)


def test_a_plain_check_imports_nothing(light, put, tmp_path):
    put("torchao", "0.15.0", f"open({str(tmp_path / 'imported')!r}, 'w')")
    assert (is_ready(light), (tmp_path / "imported").exists()) == (True, False)
    tried(light)
    assert (tmp_path / "imported").exists()


@pytest.mark.parametrize("name", ["Jörg", "李", "\U0001f3a8", "xf6"])
def test_a_crash_is_traced_to_its_package_under_any_folder_name(light, put, tmp_path, name):
    folder = tmp_path / name
    crashing = wheels.wheel(tmp_path, "torchao", "0.17.0", {"torchao/__init__.py": wheels.CRASH})
    shutil.unpack_archive(crashing, folder, "zip")
    (light.site / "more.pth").write_text(f"import sys; sys.path.append({str(folder)!a})\n")
    assert "fails in torchao 0.17.0: the process" in tried(light)[1][0]["message"]
