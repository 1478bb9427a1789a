"""`ensure_backend()` inside real programs."""

import pytest
from filelock import FileLock

import kerneldoctor
from tests.support import drivers, killing, kitchen, wheels
from tests.support.envs import ASK, ROOT, Venv, run, shell
from tests.support.windows import posix_only

FLUX = """
import json, sys, torch, kerneldoctor
from tests.support.models import tiny_flux
model, inputs = tiny_flux()
torch.set_grad_enabled(False)
native = model(**inputs)[0]
backend = kerneldoctor.ensure_backend("sage")
backend.apply(model)
assert torch.allclose(model(**inputs)[0], native, atol=0.02)
if backend.ok:
    tiny_flux()[0].set_attention_backend(backend.name)  # diffusers' own setter knows it too
calls = len(getattr(sys.modules.get("sageattention"), "CALLS", ()))
print(json.dumps([backend.name, calls, [finding.code for finding in backend.findings]]))
"""


@pytest.mark.torch
def test_a_model_that_is_already_built_calls_the_kernel_after_a_late_install(venv, house):
    wheels.sage(house)
    before, env = venv.snapshot(), {"KERNELDOCTOR_GPU": "sm_86"}
    off = venv.script(FLUX, env={**env, "KERNELDOCTOR_INSTALL": "0"})
    assert (off, venv.snapshot()) == (["native", 0, ["package-missing", "install-refused"]], before)
    assert venv.script(FLUX, env=env) == ["sage", 2, []]


@pytest.mark.torch
@pytest.mark.slow
def test_after_a_bare_import_of_diffusers(venv, house):
    wheels.sage(house)
    program = """
        import json, diffusers, kerneldoctor
        name = kerneldoctor.ensure_backend("sage", gpu="8.6").name
        from diffusers.models import attention_dispatch
        print(json.dumps([name, attention_dispatch._CAN_USE_SAGE_ATTN]))
    """
    assert venv.script(program) == ["sage", True]


@pytest.mark.smoke
def test_the_first_that_can_work_wins_and_says_why_not_the_others(app, house):
    wheels.light_sage(house)
    name, ok, codes = app.ask('"sage3", "flash", "sage", "native"')
    assert (name, ok, codes[:2]) == ("sage", True, ["gpu-unsupported", "no-wheel"])


def test_auto_installs_nothing(app, house):
    wheels.light_sage(house)
    before = app.snapshot()
    assert [app.ask("", KERNELDOCTOR_GPU=gpu)[0] for gpu in ("8.6", "T4", None)] == [
        "_native_cudnn",
        "native",
        "native",
    ]
    assert app.snapshot() == before


@pytest.mark.parametrize(
    ("gate", "name"), [("auto", "native"), ("off", "native"), ("maybe", "native"), ("YES", "sage")]
)
def test_only_the_gate_allows_a_replacement(app, house, tmp_path, gate, name):
    app.add(wheels.light_sage(tmp_path, "1.0.6"))
    wheels.light_sage(house)
    answer, _, codes = app.ask(KERNELDOCTOR_INSTALL=gate)
    assert (answer, "bad-input" in codes, "package-too-old" in codes) == (name, gate == "maybe", name == "native")


def test_an_imported_package_is_never_replaced(app, house, tmp_path):
    app.add(wheels.light_sage(tmp_path, "1.0.6"))
    wheels.light_sage(house)
    name, _, codes = app.script("import sageattention" + ASK.format('"sage"'), env={"KERNELDOCTOR_INSTALL": "1"})
    assert (name, codes[0]) == ("native", "restart-needed")
    assert app.ask(KERNELDOCTOR_INSTALL="1")[0] == "sage"


@pytest.mark.parametrize("then", ["1 / 0", wheels.CRASH, "import time; time.sleep(99)"])
def test_the_app_goes_on_and_the_failure_is_not_repeated(app, house, tmp_path, then):
    tries, before = tmp_path / "tries", app.snapshot()
    wheels.light_sage(house, then=f"open({str(tries)!r}, 'a').write('x')\n{then}")
    for _ in range(2):
        name, ok, codes = app.ask(KERNELDOCTOR_CHILD_TIMEOUT=3)
        assert (name, ok, codes[0]) == ("native", False, "import-failed")
    assert (tries.read_text(), app.snapshot()) == ("x", before)
    wheels.light_sage(house)  # a changed wheelhouse is tried at once
    assert app.ask(KERNELDOCTOR_CHILD_TIMEOUT=3)[0] == "sage"


def test_it_raises_only_for_an_unknown_name_or_when_strict(monkeypatch, capsys):
    for gpu in ("T4", "banana"):
        monkeypatch.setenv("KERNELDOCTOR_GPU", gpu)
        with pytest.raises(ValueError, match="did you mean sage"):
            kerneldoctor.ensure_backend("native", "saeg")
        assert not kerneldoctor.ensure_backend("sage").ok
        with pytest.raises(kerneldoctor.KernelDoctorError):
            kerneldoctor.ensure_backend("sage", strict=True)
    assert capsys.readouterr().out == ""


def test_a_missing_wheelhouse_is_a_fallback(app):
    assert app.ask('"sage", find_links="/no/such"')[2][0] == "bad-input"


@pytest.mark.smoke
def test_it_settles_an_interrupted_install(app, house, tmp_path):
    app.add(killing.versioned_wheel(tmp_path, "1.0.6"))
    before = app.snapshot()
    killing.versioned_wheel(house, "2.2.0")
    assert killing.killed(app, "install", "sage", "--yes", before_rename=4)
    assert "install-interrupted" in app.ask()[2]
    assert app.snapshot() == before


def test_a_ready_environment_needs_no_child_or_network_and_every_change_shows(app, house, tmp_path):
    wheel = wheels.light_sage(tmp_path, files={"sageattention/core.py": "x = 1"})
    app.add(wheel)
    program = """
        import json, sys
        def hook(name, args):
            assert name not in ("os.fork", "socket.connect", "socket.getaddrinfo"), name
            assert name != "subprocess.Popen" or "kerneldoctor-nvml" in str(args), args
        sys.addaudithook(hook)
        import kerneldoctor
        name = kerneldoctor.ensure_backend("sage").name
        print(json.dumps([name, sorted({"torch", "requests", "filelock", "click"} & set(sys.modules))]))
    """

    def ask(card="3090", visible=None, **driver):
        env = {"KERNELDOCTOR_GPU": None, "KERNELDOCTOR_INSTALL": "0", **drivers.nvidia(tmp_path, card, **driver)}
        env |= {"CUDA_VISIBLE_DEVICES": visible, "KERNELDOCTOR_DRIVER_TIMEOUT": 2}
        return app.script(program, env=env)

    assert ask() == ["sage", []]
    changes = ({"card": "T4"}, {"visible": ""}, {"cuda": 11080}, {"init": "return 18"}, {"init": "sleep(999)"})
    assert [ask(**change)[0] for change in changes] == ["native"] * 5
    (app.site / "sageattention/core.py").unlink()
    assert ask()[0] == "native"
    app.add("--force-reinstall", wheel)
    assert ask()[0] == "sage"
    app.pip("uninstall", "-y", "sageattention")
    assert ask()[0] == "native"


def test_a_copy_with_no_metadata_counts_as_installed(app, house):
    (app.site / "sageattention").mkdir()
    (app.site / "sageattention/__init__.py").write_text("mine = True")
    wheels.light_sage(house)
    before = app.snapshot()
    assert (app.ask()[0], app.snapshot()) == ("native", before)
    assert app.ask(KERNELDOCTOR_INSTALL="1")[0] == "sage"


def test_a_ready_backend_does_not_wait_for_or_suffer_from_another_install(app):
    (app.path / ".kerneldoctor/1/stage").mkdir(parents=True)
    with FileLock(app.path / ".lock"):
        assert app.ask('"cudnn"', KERNELDOCTOR_LOCK_TIMEOUT=1) == ["_native_cudnn", True, []]
    (app.path / ".kerneldoctor/journal.json").write_text("{")
    assert app.ask('"cudnn"') == ["_native_cudnn", True, ["store-damaged"]]


@posix_only("Windows does not let the current folder be deleted")
def test_in_a_folder_that_was_deleted(app):
    program = "import os; os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')" + ASK.format('"cudnn"')
    assert app.script(program)[0] == "_native_cudnn"


def serve(server, wheel, monkeypatch):
    server.html_index("/links/", wheel, hashes=False)
    monkeypatch.setenv("KERNELDOCTOR_FIND_LINKS", f"{server.url}/links/")
    monkeypatch.setenv("KERNELDOCTOR_GPU", "sm_86")


def test_a_driver_that_crashes_does_not_kill_the_app(app, tmp_path):
    env = drivers.nvidia(tmp_path, "3090", init="return *(volatile int *)0")
    name, _, found = app.ask('"sage"', **env, KERNELDOCTOR_GPU=None)
    assert (name, found[0], list(app.path.glob("core*"))) == ("native", "no-gpu", [])


def test_the_driver_is_asked_in_process_where_no_child_starts(app, tmp_path):
    program = """
        import json, sys
        from kerneldoctor.probe import gpus
        sys.executable = "/no/such/python"
        print(json.dumps([gpu.arch for gpu in gpus.probe_nvidia().gpus]))
    """
    assert app.script(program, env=drivers.nvidia(tmp_path, "3090")) == ["sm_86"]


def test_sixteen_threads_and_a_slow_driver(app, server, tmp_path, monkeypatch):
    serve(server, wheels.light_sage(tmp_path), monkeypatch)
    monkeypatch.delenv("KERNELDOCTOR_GPU")
    program = """
        import json, kerneldoctor
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(16) as pool:
            print(json.dumps(list(pool.map(lambda _: kerneldoctor.ensure_backend("sage").name, range(16)))))
    """
    names = app.script(program, env=drivers.nvidia(tmp_path, "3090", init="usleep(50000); return 0"))
    assert (names, server.count(".whl")) == (["sage"] * 16, 1)


@pytest.mark.torch
@pytest.mark.slow
def test_eight_ranks_of_torchrun(server, tmp_path, monkeypatch):
    venv = Venv.over_tests(tmp_path / "venv")
    serve(server, wheels.sage(tmp_path), monkeypatch)
    (tmp_path / "rank.py").write_text(
        "import os, kerneldoctor\nname = kerneldoctor.ensure_backend('sage').name\n"
        f"open('{tmp_path}/rank-' + os.environ['RANK'], 'w').write(name)"
    )
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    torchrun = (venv.python, "-m", "torch.distributed.run", "--nproc-per-node=8", *rendezvous)
    result = run(*torchrun, tmp_path / "rank.py", env={"PYTHONPATH": ROOT})
    assert [path.read_text() for path in tmp_path.glob("rank-*")] == ["sage"] * 8, result.stderr
    assert server.count(".whl") == 1


def test_best_installs_what_can_be_had_and_then_stops_there_with_no_network(app, house, server):
    off = app.ask('"best"', KERNELDOCTOR_INSTALL=0)
    assert off[:2] == ["native", True] and "package-missing" in off[2]
    kitchen.light(house)
    assert app.ask('"best"')[:2] == ["kitchen", True]
    server.html_index("/links", wheels.light_sage(house))
    assert app.ask('"best"', KERNELDOCTOR_FIND_LINKS=f"{server.url}/links")[:2] == ["kitchen", True]
    assert (server.requests, (app.site / "sageattention").exists()) == ([], False)
    assert app.ask('"best", exact=True')[:2] == ["native", True]
    assert app.ask('"best", "cudnn", exact=True')[:2] == ["_native_cudnn", True]
    assert app.ask('"kitchen", exact=True') == ["native", False, ["call-unsupported"]]


TUNED = """
import json, sys, warnings, torch, kerneldoctor
from kerneldoctor.rules import ranking
ranking.SHORT_MS = 0  # so that a tiny call is raced
warnings.simplefilter("error")
answers = []
for options in ({}, {}, {"exact": True}):  # the second finds stored times
    backend = kerneldoctor.ensure_backend("best", gpu="H100", install=False, app="torch", **options)
    with backend.patch_sdpa() as report:
        imported = "sageattention" in sys.modules
        torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 8, 64).bfloat16())
    assert report.findings == backend.findings
    answers.append([backend.name, imported, sorted(report.choices[0].times_ms), report.choices[0].remembered])
print(json.dumps(answers))
"""


@pytest.mark.torch
def test_best_times_every_ready_kernel_even_one_that_is_not_on_the_gpus_list(venv, tmp_path):
    venv.add(wheels.sage(tmp_path))
    exact = ["_native_flash", "native"]  # torch's other kernels raise on a CPU
    assert venv.script(TUNED) == [
        ["native", False, [*exact, "sage"], False],
        ["native", True, [*exact, "sage"], True],
        ["native", True, exact, False],
    ]
    checked = venv.cli("check", "--gpu", "H100", "--json").doc
    assert (checked["best"], "long calls" in checked["why"], '"best"' in checked["use"]) == ("sage", True, True)


RIVALS = """
import json, sys, kerneldoctor
backend = kerneldoctor.ensure_backend({})
rivals = [name for name in backend.rivals if not name.startswith("_")]
imported = [name for name in ("comfy_kitchen", "sageattention") if name in sys.modules]
print(json.dumps([backend.name, backend.best, rivals, imported]))
"""


def test_a_rival_is_first_imported_by_a_child_and_once_for_each_build(app, tmp_path):
    def imports():
        return (tmp_path / "imports").read_text()

    function = f"{kitchen.FUNCTION}open({str(tmp_path / 'imports')!r}, 'a').write('x')\n"
    app.add(wheels.light_sage(tmp_path), kitchen.light(tmp_path, function=f"{function}import os; os._exit(139)"))
    for _ in range(2):
        assert (app.script(RIVALS.format('"best"')), imports()) == (["sage", True, ["sage"], []], "x")
    app.add(kitchen.light(tmp_path, "0.2.43", function))
    for _ in range(2):
        assert (app.script(RIVALS.format('"best"')), imports()) == (["sage", True, ["sage", "kitchen"], []], "xx")


def test_the_only_kernel_crashing_on_import_does_not_kill_an_app_that_asked_for_best(app, tmp_path):
    count = f"open({str(tmp_path / 'imports')!r}, 'a', buffering=1).write('x\\n')"
    app.add(kitchen.light(tmp_path, function=f"{kitchen.FUNCTION}{count}; import os; os._exit(139)"))
    assert app.script(RIVALS.format('"best", install=False')) == ["native", True, [], []]
    assert (tmp_path / "imports").read_text() == "x\n"


def test_a_name_before_best_is_a_named_backend(app, tmp_path):
    app.add(wheels.light_sage(tmp_path))
    assert app.script(RIVALS.format('"cudnn", "best"'))[:3] == ["_native_cudnn", False, []]
    assert app.script(RIVALS.format('"flash", "best", install=False'))[:3] == ["sage", True, ["sage"]]


COUNTING = """
import json, os, pickle, kerneldoctor
from kerneldoctor.probe.machine import Machine
scans, scan = [], Machine.__init__
Machine.__init__ = lambda *args: scans.append(scan(*args)) or meanwhile()
meanwhile = lambda: None
"""


@pytest.mark.torch
def test_ensure_backend_and_apply_scan_once_between_them(venv, tmp_path):
    venv.add(wheels.sage(tmp_path))
    program = """
import torch
backend = kerneldoctor.ensure_backend("best", gpu="sm_86", app="torch")
copy = pickle.loads(pickle.dumps(backend))  # as for a spawned worker
backend.apply(torch.nn.Identity())
print(json.dumps([backend.name, "sage" in backend.rivals, copy.rivals == backend.rivals, len(scans)]))
"""
    assert venv.script(COUNTING + program) == ["sage", True, True, 1]


def test_an_install_that_ends_during_the_scan_is_seen_whole(app, tmp_path):
    app.add(wheels.light_sage(tmp_path))
    package, aside = app.site / "sageattention", tmp_path / "aside"
    package.rename(aside)
    program = f"meanwhile = lambda: os.rename({str(aside)!r}, {str(package)!r}) if len(scans) == 1 else None"
    assert app.script(COUNTING + program + ASK.format('"sage", install=False')) == ["sage", True, []]


@pytest.mark.parametrize(
    ("names", "verb"), [('"sage"', "install"), ('"best"', "install"), ('"sage", exact=True', "check")]
)
def test_a_fallback_logs_one_short_line_with_one_command(app, house, names, verb):
    wheels.light_sage(house)
    env = {"PYTHONPATH": ROOT}
    (line,) = run(app.python, "-c", ASK.format(f"{names}, install=False"), env=env).stderr.splitlines()
    reason, command = line.split(". Run: ")
    assert (len(reason) < 200, f"kerneldoctor {verb}" in command) == (True, True), line
    answer = shell(f"{command} --yes" if verb == "install" else command, env)
    assert (answer.returncode, "sage" in answer.stdout) == (int(verb == "check"), True), answer.stderr
