"""What a run showed, or could not show, is not forgotten."""

import json
import shutil

import pytest

import kerneldoctor
from kerneldoctor.catalogue.names import assumed_hardware, find_gpu
from kerneldoctor.core.environment import Hardware
from kerneldoctor.core.finding import error
from kerneldoctor.core.settings import Settings
from kerneldoctor.probe import results
from kerneldoctor.scan import scan
from tests.support import drivers, wheels
from tests.support.envs import ASK
from tests.support.facts import codes
from tests.test_checkouts import unpack

FLASH = {
    "flash_attn/__init__.py": "flash_attn_func = flash_attn_varlen_func = print",
    "flash_attn/flash_attn_interface.py": "_wrapped_flash_attn_forward = _wrapped_flash_attn_backward = print",
}
RAISES = "raise RuntimeError('no good')"


def status(venv, backend="sage", **options):
    return kerneldoctor.check(backend, python=venv.python, **options).backends[0].status


@pytest.mark.torch
@pytest.mark.parametrize(
    "names", [("sage", "cudnn", "native", "--app=torch"), pytest.param((), marks=pytest.mark.slow)]
)
def test_a_gpu_that_torch_cannot_use_fails_the_run(venv, tmp_path, names):
    unpack(venv.site, wheels.sage(tmp_path))
    env = drivers.nvidia(tmp_path, "3090")
    assert venv.cli("check", *names, env=env).returncode == 0
    result = venv.cli("check", *names, "--run", "--json", env=env)
    assert (result.returncode, result.codes[0], result.doc["use"], result.doc["next"]) == (1, "no-gpu", None, None)
    assert "ready" not in result.status.values()
    assert "torch cannot use it" in result.doc["findings"][0]["message"]


def test_a_named_backend_that_did_not_run_is_a_no(light):
    report = kerneldoctor.check("cudnn", python=light.python, app="torch", run=True)  # this torch cannot compute
    assert (report.ok, "not run" in report.findings[0].message, status(light, "cudnn")) == (False, True, "ready")


@pytest.mark.parametrize("then", [RAISES, wheels.CRASH])
@pytest.mark.smoke
def test_a_failed_import_is_remembered_until_the_package_is_replaced(app, house, tmp_path, then):
    unpack(app.site, wheels.light_sage(tmp_path, then=then))
    assert status(app, run=True) == "broken"
    assert (status(app), status(app, "sage_varlen")) == ("broken", "broken")
    assert app.ask()[:2] == ["native", False]
    assert not kerneldoctor.install("sage", python=app.python, dry_run=True).ok
    unpack(app.site, wheels.light_sage(tmp_path))
    assert status(app) == "ready"


def test_a_failed_import_is_forgotten_once_its_cause_is_mended(light, tmp_path):
    def run():
        return codes(kerneldoctor.check("sage", python=light.python, app="torch", run=True).findings, "error")

    wheel = wheels.light_sage(tmp_path, then="import lacking")
    unpack(light.site, wheel)
    assert run() == ["import-failed"]
    (light.site / "unrelated.py").touch()
    assert status(light) == "broken"
    (light.site / "lacking.py").write_text(RAISES, encoding="utf-8")
    assert (status(light), run(), status(light)) == ("ready", ["import-failed"], "broken")
    (light.site / "lacking.py").write_text("", encoding="utf-8")
    assert status(light) == "ready"
    (light.site / "sageattention/__init__.py").write_text("sageattn = 1 / 0", encoding="utf-8")
    assert (run(), status(light)) == (["import-failed"], "broken")
    unpack(light.site, wheel)  # the same build, whole again
    assert status(light) == "ready"


def test_a_failed_import_holds_however_the_gpu_is_named(light, tmp_path, monkeypatch):
    def on(card, driver="580.95.05", failure=None):
        hardware = Hardware((find_gpu(card)._replace(assumed=False),), driver) if driver else assumed_hardware(card)
        env = machine.env._replace(hardware=hardware)
        if failure:
            results.record_selftests(env, {key: error("import-failed", "it raised") if failure == "fails" else None})
        return key in results.failed_selftests(env, machine.site)

    monkeypatch.setattr(results, "probe_gpus", lambda _: Hardware())  # as in a Docker build
    unpack(light.site, wheels.light_sage(tmp_path, then=RAISES))
    assert status(light, app="torch", gpu="sm_89", run=True) == "broken"
    machine = scan(Settings(str(light.python), "sm_89"))
    key = results.load_keys(machine.env, "sage")[0]
    assert (status(light, gpu="4090"), on("sm_86", None), on("4090")) == ("broken", True, False)
    assert (on("3090", None, "passes"), on("sm_89", None)) == (False, False)

    assert on("4090", failure="fails")
    assert (on("L40S"), on("sm_89", None), on("3090"), on("4090", "590.1")) == (True, True, False, False)
    assert (on("sm_89", None, "passes"), on("L40S", failure="passes"), on("4090")) == (True, False, False)

    card = find_gpu("4090")._replace(assumed=False)
    monkeypatch.setattr(results, "probe_gpus", lambda _: Hardware((card,), "580.95.05"))
    assert (on("sm_86", None, "fails"), on("4090"), on("3090")) == (True, True, False)


def test_best_passes_over_a_kernel_whose_import_raises(app, tmp_path):
    unpack(app.site, wheels.light_sage(tmp_path, then=RAISES))
    unpack(app.site, wheels.wheel(tmp_path, "flash-attn", "2.8.3", FLASH))
    name, ok, found = app.ask('"best", install=False')
    assert (name, ok, "import-failed" in found) == ("flash", True, True)


def test_the_copy_that_was_judged_is_the_one_that_is_run(light, tmp_path, monkeypatch):
    unpack(light.site, wheels.light_sage(tmp_path))
    unpack(tmp_path / "project", wheels.light_sage(tmp_path, "2.2.1", then=RAISES))
    with monkeypatch.context() as inside:
        inside.chdir(tmp_path / "project")
        assert (status(light, app="torch", run=True), status(light)) == ("broken", "broken")
    assert status(light) == "ready"


def test_a_kernel_that_stops_the_models_for_want_of_a_module_stays_broken(light, tmp_path):
    unpack(light.site, wheels.wheel(tmp_path, "diffusers", "0.43.0", {"diffusers/__init__.py": "import sageattention"}))
    unpack(light.site, wheels.light_sage(tmp_path, then="import lacking"))
    assert (status(light, run=True), status(light)) == ("broken", "broken")


def test_the_next_name_gets_its_turn_and_each_build_is_tested_once(app, tmp_path):
    tries = tmp_path / "tries"
    count = f"open({str(tries)!a}, 'a').write('x')\n"
    unpack(app.site, wheels.wheel(tmp_path, "flash-attn", "2.8.3", FLASH))
    for then, expected in ((RAISES, "flash"), ("", "sage")):
        tries.write_text("", encoding="utf-8")
        unpack(app.site, wheels.light_sage(tmp_path, then=count + then))
        assert [app.ask(names)[0] for names in ('"sage", "flash"', '"sage", "flash", "cudnn"')] == [expected] * 2
        assert tries.read_text(encoding="utf-8") == "x"


@pytest.mark.torch
@pytest.mark.slow
def test_the_choice_does_not_depend_on_what_was_imported_first(venv, tmp_path):
    unpack(venv.site, wheels.sage(tmp_path, then=RAISES))
    unpack(venv.site, wheels.flash(tmp_path))
    for first in ("", "import diffusers", "import diffusers.models.attention_dispatch"):
        for folder in ("kd-home", "kd-cache"):
            shutil.rmtree(tmp_path / folder, ignore_errors=True)
        assert venv.script(first + ASK.format('"sage", "flash", gpu="8.6"'))[0] == "flash"
        assert status(venv, gpu="8.6") == "broken"


@pytest.mark.parametrize(
    ("damage", "name"),
    [
        (lambda text: text[:-40], "native"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "native"),
        (lambda text: text.replace('"severity"', '"gravity"'), "native"),
        (lambda text: text[:10], "sage"),
        (lambda text: json.dumps({"format": 1, "settings": []}), "sage"),
        (None, "sage"),
    ],
    ids=["cut late", "newer", "bad row", "cut early", "no table", "unreadable"],
)
def test_damaged_trials_are_said_and_kept(light, tmp_path, damage, name):
    unpack(light.site, wheels.light_sage(tmp_path, then=RAISES))
    assert status(light, app="torch", run=True) == "broken"
    store = tmp_path / "kd-home/trials.json"
    text = store.read_text(encoding="utf-8")
    store.unlink()
    if damage:
        store.write_text(damage(text), encoding="utf-8")
    else:
        store.mkdir()
    report = kerneldoctor.check("sage", python=light.python)
    assert (report.ok, set(codes(report.findings)) - {"package-missing"}) == (name == "sage", {"store-damaged"})
    assert report.next is None
    assert not kerneldoctor.fix(python=light.python, dry_run=True).removed
    assert store.is_dir() or store.read_text(encoding="utf-8") == damage(text)


def test_an_app_hears_of_damaged_trials_at_every_start(app, tmp_path):
    unpack(app.site, wheels.light_sage(tmp_path))
    assert app.ask() == ["sage", True, []]
    (tmp_path / "kd-home").mkdir(exist_ok=True)
    (tmp_path / "kd-home/trials.json").write_text("{", encoding="utf-8")
    logged = "import logging, sys; logging.basicConfig(filename='log', filemode='w')"
    for _ in range(2):
        assert app.script(logged + ASK.format('"sage"')) == ["sage", True, ["store-damaged"]]
        assert "trials.json" in (app.path / "log").read_text(encoding="utf-8", errors="replace")
