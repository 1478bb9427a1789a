"""`best`: the walk on every kind of machine, and what `install`, `check` and `download` make of it."""

import itertools
import time

import pytest

import kerneldoctor
from kerneldoctor import catalogue
from kerneldoctor.catalogue.names import find_gpu
from kerneldoctor.core.environment import Extension, Hardware, Package, Torch
from kerneldoctor.core.finding import error, errors
from kerneldoctor.core.versions import channel, older
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import best
from kerneldoctor.rules.diagnosis import diagnose
from kerneldoctor.rules.status import obstacles
from tests.support import drivers, gpu_table, kitchen, wheels
from tests.support.envs import ROOT, shell
from tests.support.facts import LINUX, WINDOWS, environment
from tests.support.windows import posix_only
from tests.test_planner import Shelf, make

GPUS = ["T4", "RTX 3090", "RTX 4090", "A100", "H100", "B200", "RTX 5090", "RX 7900", "MI300X"]
TORCHES = [f"2.{minor}" for minor in range(7, 17)]
DRIVERS = {"570.133.07": "12.8", "595.58.03": "13.2"}
# What comfy-kitchen 0.2.44's Linux wheel holds.
KITCHEN = Package(
    "comfy-kitchen",
    "0.2.44",
    build="read",
    extensions=(
        Extension("comfy_kitchen/backends/cuda/_C.so", gpu_code=("sm_75", "sm_80", "sm_89", "sm_90a", "sm_120f")),
        Extension("comfy_kitchen/backends/hip/_C.so", libraries=("libamdhip64.so.7",), gpu_code=("gfx1100",)),
    ),
)
HUB_SYSTEMS = ("linux",)


def machines(gpu, python):
    """Every published build of every torch, under each driver. ROCm's list is not known for the last two."""
    for release, (driver, supports) in itertools.product(TORCHES, DRIVERS.items()):
        row, card = catalogue.torch_releases()[release], find_gpu(gpu)
        if card.vendor == "amd":
            builds, hardware = [(None, hip) for hip in row.rocm or ["7.2"]], Hardware((card,))
        else:
            builds, hardware = [(cuda, None) for cuda in row.cuda], Hardware((card,), driver, supports)
        for cuda, hip in builds:
            archs = None if hip else ("sm_75", "sm_80", "sm_90", *(() if older(cuda, "12.8") else ("sm_100", "sm_120")))
            torch = Torch(f"{release}.0+{channel(cuda, hip)}", cuda, hip, archs=archs)
            yield environment(gpu, python=python, hardware=hardware)._replace(torch=torch)


def walk(env, *, exact=False):
    """With no third party: the index has comfy-kitchen, and the Hub has builds for Linux."""

    def obtain(name):
        if blocked := obstacles(env, [name]):
            return blocked
        if name in env.dispatcher.hub:
            return [] if env.python.os in HUB_SYSTEMS else [error("hub-no-variant", "no build for Windows")]
        return make(env, name, Shelf(KITCHEN)).findings

    return best.first_available(env, obtain, exact=exact)


def expected(gpu, env):
    torch, linux = env.torch, env.python.os == "linux"
    new_driver = env.hardware.driver_cuda == "13.2"
    if torch.cuda and torch.cuda.startswith("13") and not new_driver:
        return "native"
    if gpu in ("B200", "RTX 5090") and older(torch.cuda, "12.8"):
        return "native"
    if gpu == "RX 7900":
        return "native" if older(torch.hip, "7") else "kitchen"
    if gpu in ("H100", "B200", "MI300X"):
        if not linux or (gpu == "H100" and torch.cuda == "11.8"):
            return "native"
        return {"H100": "_flash_3_hub", "B200": "flash_4_hub", "MI300X": "aiter_fa2_hub"}[gpu]
    if new_driver:
        return "kitchen"
    if linux and gpu != "T4":
        return "flash_hub"
    return "_native_cudnn" if gpu == "RTX 5090" else "native"


@pytest.mark.parametrize("python", [LINUX, WINDOWS], ids=["linux", "windows"])
@pytest.mark.parametrize("gpu", GPUS)
def test_every_machine_ends_with_a_kernel_or_a_reason(gpu, python):
    for env in machines(gpu, python):
        pick, exact = walk(env), walk(env, exact=True)
        assert pick.backend == expected(gpu, env), (env.torch, env.hardware.driver, pick)
        assert not errors(pick.findings + exact.findings)
        assert catalogue.backends()[exact.backend].exact
        if pick.backend == "native":
            assert pick.why.startswith(("native is the best here", "native for now: ")) and pick.findings
            assert len(pick.why) <= 80
        else:
            assert pick.why.startswith(f"{pick.backend} ({'8-bit' if pick.backend == 'kitchen' else 'exact'})")


def test_the_readme_has_the_table_that_the_catalogue_gives():
    assert gpu_table.table() in (ROOT / "README.md").read_text(encoding="utf-8"), (
        "run python -m tests.support.gpu_table"
    )


def test_the_lists_name_real_backends_and_callers():
    source = (ROOT / "kerneldoctor/attention/callers.py").read_text()
    assert all(f"def {spec.caller}(" in source for spec in catalogue.backends().values() if spec.caller)
    for row in catalogue.rankings():
        assert {*row.order, row.auto} <= set(catalogue.backends()) and row.source


@pytest.mark.parametrize("gpu", ["GTX 1080", "RX 6800", None])
def test_a_gpu_with_no_list_gets_native_and_no_suggestion(gpu):
    env = environment(gpu)
    report = diagnose(env._replace(torch=Torch("2.9.1", build_known=False)))
    assert (report.best, report.use, report.next) == ("native", None, None)
    assert report.why.startswith("native is the best here: no " if gpu else "native for now: no GPU")


def test_check_stops_at_a_ready_kernel_and_only_install_looks_higher(light, house):
    kitchen.light(house)
    assert light.cli("install", "--yes", "--json").doc["best"] == "kitchen"
    wheels.light_sage(house)
    checked = light.cli("check", "--json").doc
    assert (checked["best"], checked["next"]) == ("kitchen", None)
    result = light.cli("install", "best", "--yes", "--json")
    assert (result.doc["best"], [step["name"] for step in result.doc["steps"]]) == ("sage", ["sageattention"])
    assert light.cli("check", "best", "--json").status == {"sage": "ready"}
    again = light.cli("install")
    assert (again.returncode, again.stdout.splitlines()[0][2:]) == (0, "Already working: sage. Nothing to do.")


def test_check_is_short_and_leads_with_the_answer(light, house):
    lines = light.cli("check").stdout.splitlines()
    assert lines[0][2:].startswith("Best      native for now; an install tries sage (8-bit)")
    kitchen.light(house)
    assert shell(lines[-1].removeprefix("Next: ") + " --yes", env={"PYTHONPATH": ROOT}).returncode == 0
    lines = light.cli("check").stdout.splitlines()
    assert len(lines) <= 15 and lines[0][2:].startswith("Best      kitchen (8-bit)") and lines[-1].startswith("Use: ")
    assert "install kerneldoctor for" in lines[-2] and not any("Next" in line for line in lines)


def test_where_nothing_can_be_had_native_is_no_error_and_check_does_not_loop(light, house):
    before = light.snapshot()
    result = light.cli("install", "--yes", "--json")
    assert (result.returncode, result.doc["best"], result.doc["use"], result.doc["next"]) == (0, "native", None, None)
    assert "not available: sage, kitchen" in result.doc["why"]
    assert (light.snapshot(), light.cli("check", "--json").doc["next"]) == (before, None)


@pytest.mark.smoke
def test_a_kernel_that_fails_its_test_is_passed_over(light, house):
    wheels.light_sage(house, then="raise RuntimeError('no')")
    kitchen.light(house)
    result = light.cli("install", "--yes", "--json")
    assert (result.returncode, result.doc["best"], result.codes) == (0, "kitchen", ["import-failed"])
    assert not (light.site / "sageattention").exists()


def test_a_refused_plan_ends_the_walk(light, house):
    wheels.light_sage(house)
    kitchen.light(house)
    asked = []
    report = kerneldoctor.install(python=light.python, confirm=lambda proposal: bool(asked.append(proposal.why)))
    assert (report.ok, report.findings[0].code) == (False, "install-refused")
    assert asked == ["sage (8-bit) is the first choice for the sm_86"]
    assert light.cli("check", "--json").next[0] == "install"


def test_a_third_party_is_asked_about_and_a_no_goes_on(light, house, server, monkeypatch):
    monkeypatch.delenv("KERNELDOCTOR_NO_INDEX")
    monkeypatch.delenv("KERNELDOCTOR_SOURCES")
    mirrors = [source._replace(url=f"{server.url}/{source.name}") for source in catalogue.sources()]
    monkeypatch.setattr(catalogue, "sources", lambda: mirrors)
    kitchen.light(house)
    asked = []
    report = kerneldoctor.install(python=light.python, consent=lambda package, _: asked.append(package) or [])
    assert (report.best, asked) == ("kitchen", ["sageattention"])
    assert "source-consent" in [finding.code for finding in report.findings]
    assert not any("astral" in path for _, path, _ in server.requests)


def test_exact_and_dry_runs_and_mixtures(light, house):
    kitchen.light(house)
    files = {"flash_attn/__init__.py": "flash_attn_func = flash_attn_varlen_func = print"}
    wheels.wheel(house, "flash-attn", "2.8.3", files)
    before = light.snapshot()
    assert light.cli("install", "--dry-run", "--json").doc["best"] == "kitchen"
    planned = light.cli("install", "--exact", "--dry-run", "--json").doc
    assert (planned["best"], light.snapshot()) == ("flash", before)
    assert " run --exact " in planned["use"]
    assert [light.cli("install", *words).returncode for words in (["best", "sage"], ["sage", "--exact"])] == [2, 2]


def test_download_walks_too(light, house, tmp_path):
    kitchen.light(house)
    result = light.cli("download", "best", "--dest", tmp_path / "out", "--json")
    assert [step["name"] for step in result.doc["steps"]] == ["comfy-kitchen"]
    assert "comfy-kitchen==0.2.44 --hash" in (tmp_path / "out/requirements.txt").read_text()


@posix_only("its publishers serve Linux")
def test_a_named_backend_is_never_swapped_and_its_ways_out_are_in_order(light, house, hub, monkeypatch):
    kitchen.light(house)
    for torch in ("2.7", "2.8"):
        wheels.flash(house, f"2.8.3+cu12torch{torch}cxx11abiTRUE")
    before = light.snapshot()
    result = light.cli("install", "flash", "--yes", "--json")
    assert (result.returncode, light.snapshot()) == (1, before)
    ways = [finding["fix"] for finding in result.doc["findings"][1:] if finding["fix"]]
    signs = ["--source astral", "install flash_hub", "install kitchen", "'torch==2.8.*'", "#installation"]
    assert [sign in way for sign, way in zip(signs, ways, strict=True)] == [True] * 5
    assert "sm_86" in ways[-1] and "no-build-isolation" not in result.stdout
    assert result.next[:2] == ["install", "flash_hub"]  # consent is never a script's next step
    monkeypatch.delenv("KERNELDOCTOR_FIND_LINKS")  # the command repeats the options
    assert shell(f"{ways[2]} --yes", env={"PYTHONPATH": ROOT}).returncode == 0


def test_a_driver_below_the_floor_passes_kitchen_over(light, house, tmp_path, monkeypatch):
    monkeypatch.delenv("KERNELDOCTOR_GPU")
    kitchen.light(house)
    result = light.cli("install", "--yes", env=drivers.nvidia(tmp_path, "T4", driver="570.133.07", cuda=12080))
    assert result.returncode == 0 and "fix: Update the NVIDIA driver to 580" in result.stdout
    assert result.stdout.splitlines()[-1][2:].startswith("Nothing to install: native is the best here")


def test_a_failure_long_ago_does_not_silence_check(light, house, monkeypatch):
    assert light.cli("check", "--json").next[0] == "install"
    assert light.cli("install", "--yes").returncode == 0
    assert "sage, kitchen, flash, flash_hub failed to install" in light.cli("check", "--json").doc["why"]
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    assert "install" in kerneldoctor.check(python=light.python).next


def test_check_says_what_a_newer_driver_would_add():
    for gpu in ("T4", "4090"):
        env = environment(gpu, hardware=Hardware((find_gpu(gpu),), "570.133.07", "12.8"))
        report = diagnose(env)
        assert "kitchen needs a newer driver" in report.why
        assert any("CUDA 13.0, which needs driver 580" in finding.message for finding in report.findings)


def test_a_backend_that_this_gpu_cannot_run_points_to_one_that_it_can(light, house):
    kitchen.light(house)
    result = light.cli("install", "flash", "--gpu", "T4", "--yes", "--json")
    assert (result.codes[0], result.next[:2]) == ("gpu-unsupported", ["install", "kitchen"])


def test_a_b200_goes_on_to_the_package_when_the_hub_kernel_fails():
    env = environment("B200")
    pick = best.first_available(env, lambda name: [error("import-failed", "cutlass")] if name == "flash_4_hub" else [])
    assert pick.backend == "flash4_local"


@pytest.mark.parametrize("gpus", ["A100", "T4,A100"])
@pytest.mark.parametrize("sage_works", [True, False])
def test_a_bare_install_scans_at_most_twice(light, house, monkeypatch, gpus, sage_works):
    wheels.light_sage(house, files={} if sage_works else {"sageattention/__init__.py": "raise ImportError('no')"})
    kitchen.light(house)
    scans, probe = [], Machine.__init__
    monkeypatch.setattr(Machine, "__init__", lambda *args: scans.append(probe(*args)))
    assert kerneldoctor.install(python=light.python, gpu=gpus).changed and len(scans) == 2
    assert not kerneldoctor.install(python=light.python, gpu=gpus).changed and len(scans) == 3
