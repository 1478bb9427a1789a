"""Where no Python can be started, `ensure_backend()` judges what is there and installs nothing."""

import json
import shutil
import sys
import zipfile

import pytest

from tests.support import wheels
from tests.support.envs import ASK, ROOT, Venv, layer, run
from tests.support.facts import paper_torch
from tests.support.windows import posix_only

WATCHED = """
import json, sys
{}
started = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and started.append(args[1]))
import kerneldoctor
answers = [kerneldoctor.ensure_backend(*names) for names in (["sage"], ["flash", "cudnn"], ["best"])]
try:
    refused = kerneldoctor.install("sage").findings[0].code
except kerneldoctor.KernelDoctorError as exc:
    refused = exc.code
print(json.dumps([[b.name for b in answers[:2]], [f.code for f in answers[0].findings], refused, started]))
"""
HOSTS = {
    "frozen": "sys.frozen = True",
    "no executable": "sys.executable = '' if sys.platform == 'win32' else None",
    "embedded in a server": "sys.executable = sys.prefix + '/uwsgi'",
    "zip": "sys.path.insert(0, '../kerneldoctor.zip')",
}


def zip_package(folder, *suffixes):
    with zipfile.ZipFile(folder / "kerneldoctor.zip", "w") as archive:
        for path in (ROOT / "kerneldoctor").rglob("*"):
            if path.suffix in suffixes:
                archive.write(path, path.relative_to(ROOT))


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.interpreter
def test_it_judges_and_starts_nothing(app, house, tmp_path, host):
    wheels.light_sage(house)
    with zipfile.ZipFile(wheels.flash(tmp_path)) as wheel:
        wheel.extractall(app.site)
    if host == "zip":
        zip_package(tmp_path, ".py", ".json")
    answer = app.script(WATCHED.format(HOSTS[host]))
    assert answer == [["native", "flash"], ["package-missing", "install-refused"], "install-refused", []]


def test_a_bundle_without_the_catalogue_still_starts(app, tmp_path):
    zip_package(tmp_path, ".py")
    assert app.script(f"import sys; {HOSTS['zip']}{ASK.format('')}") == ["native", False, ["unknown"]]


@pytest.mark.slow
@posix_only("PyInstaller is fetched for Linux")
@pytest.mark.essential
def test_a_pyinstaller_app(house, tmp_path):
    needs = ("pyinstaller", "setuptools", "charset-normalizer", "click", "filelock", "platformdirs", "requests", "tqdm")
    venv = Venv(tmp_path / "venv", layer(*needs, deps=True))
    source = tmp_path / "source"
    shutil.copytree(ROOT / "kerneldoctor", source / "kerneldoctor", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", cwd=source, check=True)
    venv.add(*source.glob("dist/*.whl"), wheels.flash(tmp_path))
    paper_torch(venv.site)
    wheels.light_sage(house)
    (tmp_path / "app.py").write_text("print('started')" + ASK.format('"sage", "flash"'), encoding="utf-8")
    (tmp_path / "hook-torch.py").touch()  # PyInstaller's own needs a real torch
    bundled = ["--collect-all=flash_attn", "--collect-all=torch"]
    built = run(venv.python, "-m", "PyInstaller", "app.py", *bundled, "--additional-hooks-dir=.", cwd=tmp_path)
    assert built.returncode == 0, built.stderr
    result = run(tmp_path / "dist/app/app", env={"KERNELDOCTOR_GPU": "sm_86"})
    started, answer = result.stdout.splitlines()
    name, ok, codes = json.loads(answer)
    assert (started, name, ok, "install-refused" in codes) == ("started", "flash", True, True), result.stderr
