"""--gpu with a list: one wheel for them all, a status for each, and a kernel for each under `best`."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kerneldoctor
from kerneldoctor.catalogue.names import assumed_hardware
from kerneldoctor.core.environment import Extension, Package
from kerneldoctor.core.errors import UsageError
from kerneldoctor.core.settings import load
from kerneldoctor.installer.request import Request
from kerneldoctor.rules import best, fixes, multigpu, steps
from kerneldoctor.rules.diagnosis import diagnose
from kerneldoctor.rules.status import obstacles, verdict
from tests.support import kitchen, wheels
from tests.support.envs import Venv, cli, layer
from tests.support.facts import codes, environment
from tests.support.windows import posix_only
from tests.test_planner import Shelf, chosen, make

THREE = "A100,L40S,H100"
# The cubins that each GPU runs: those of its own major version that are no newer than itself.
RUNS = {
    "A100": {"sm_80"},
    "A10": {"sm_80", "sm_86"},
    "L40S": {"sm_80", "sm_86", "sm_89"},
    "H100": {"sm_90"},
    "RTX 5090": {"sm_120"},
}


def on(gpus, *packages, **fields):
    return environment(None, *packages, hardware=assumed_hardware(gpus), **fields)


def sage(version, *code):
    return Package("sageattention", version, extensions=(Extension("sageattention/_fused.so", gpu_code=code),))


def sage_wheel(house, version, *code):
    library = wheels.extension(code, (), ())
    return wheels.light_sage(house, version, files={f"sageattention/data{wheels.LIBRARY}": library})


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("A100,L40S, h100", ["A100", "L40S", "H100"]),
        (["8.0", "RTX 4090,sm_90"], ["sm_80", "RTX 4090", "sm_90"]),
        ("A100,a100,H100,H200", ["A100", "H100", "H200"]),
        ("NVIDIA A100-SXM4-80GB, 81920 MiB, 535.104.05", ["A100"]),
        ("NVIDIA H100 PCIe, 9.0", ["H100"]),
        ("GPU 0: NVIDIA A100 (UUID: GPU-5f2c81aa-4090-3080-a100-0c1e)", ["A100"]),
        ("Quadro RTX 4000 2080 MiB", ["Quadro RTX 4000"]),
        ("Tesla T4, compute capability 7.5", ["T4"]),
        ("Advanced Micro Devices, Inc. [AMD/ATI] Navi 31 [Radeon RX 7900 XTX]", ["RX 7900"]),
        ("RTX 4090 (Ada, desktop), A100, 40GB", ["RTX 4090", "A100"]),
    ],
)
def test_a_comma_parts_gpus_unless_it_is_part_of_a_name(typed, names):
    assert [gpu.name for gpu in assumed_hardware(load(gpu=typed).gpu).gpus] == names


@pytest.mark.parametrize(("typed", "item"), [("A100,H1OO", "H1OO"), (["nope", "A100"], "nope"), ("A100,,H100", "")])
def test_every_item_must_name_a_gpu(typed, item):
    with pytest.raises(UsageError, match=f"unknown GPU '{item}' in the list"):
        kerneldoctor.check(gpu=typed)


@pytest.mark.parametrize(
    "typed", ["A100 L40S H100", "A100;H100", "T4,A100/H100", "A100\nH100", "4090+3090", "A100 sm_90"]
)
def test_gpus_that_no_comma_parts_are_not_taken_for_one(typed):
    with pytest.raises(UsageError, match="names several GPUs; separate them with commas"):
        kerneldoctor.check(gpu=typed)


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(sorted(RUNS)), min_size=2, max_size=4, unique=True),
    st.lists(st.sets(st.sampled_from(["sm_80", "sm_86", "sm_89", "sm_90", "sm_120"]), min_size=1), max_size=4),
)
def test_the_chosen_wheel_is_the_newest_that_fits_every_gpu(gpus, builds):
    offered = {f"2.2.{number}": code for number, code in enumerate(builds)}
    shelf = Shelf(*(sage(version, *sorted(code)) for version, code in offered.items()))
    fitting = [version for version, code in offered.items() if all(code & RUNS[gpu] for gpu in gpus)]
    assert chosen(make(on(",".join(gpus)), "sage", shelf)) == [f"sageattention {version}" for version in fitting[-1:]]


def test_a_named_backend_must_run_on_every_gpu_but_best_spares_those_that_cannot():
    env, shelf = on("A100,T4,H100"), Shelf(sage("2.2.0", "sm_80"), sage("2.1.1", "sm_80", "sm_90"))
    assert codes(obstacles(env, ["sage"])) == ["gpu-unsupported"]
    assert not obstacles(multigpu.shared_out(env), ["sage"])
    assert chosen(make(multigpu.shared_out(env), "sage", shelf)) == ["sageattention 2.1.1"]


def test_check_gives_each_status_and_fails_if_any_does():
    env = on(THREE, sage("2.2.0", "sm_80"))
    for names in ((), ("sage",)):
        report = diagnose(env, names)
        assert [(row.name, row.ok) for row in report.gpus] == [("A100", True), ("L40S", True), ("H100", False)]
        assert not report.ok and {item.name: item.status for item in report.backends}["sage"] == "broken"
        assert report.next == ("kerneldoctor", "fix", "--gpu", "sm_80,sm_89,sm_90")
    assert [row.best for row in report.gpus] == ["sage", "sage", "native"] and report.best is None
    assert diagnose(on("A100,L40S", sage("2.2.0", "sm_80"))).best == "sage"


def test_a_finding_that_holds_for_one_gpu_names_it():
    found = verdict(on("A100,T4", sage("2.2.0", "sm_75", "sm_80")), "sage").findings
    assert any(finding.message.startswith("on the T4 (sm_75): triton dropped") for finding in found)


def test_no_printed_command_names_a_backend_that_a_gpu_of_the_list_cannot_run():
    ampere = on("A100,T4").each_gpu()[0]
    assert fixes.install(ampere, "kitchen") == "kerneldoctor install kitchen --gpu sm_80,sm_75"
    assert fixes.install(ampere, "sage") == "kerneldoctor install best --gpu sm_80,sm_75"
    assert Request("download", (), load()).command(ampere, "sage").startswith("kerneldoctor download best ")


def test_another_torch_suits_the_whole_list():
    def advised(gpus):
        return fixes.another_torch(on(gpus, torch="2.9.1+cpu", cuda=None).each_gpu()[0])

    assert advised("A100").endswith("cu126") and advised("A100,B200").endswith("cu128")
    assert advised("P100,B200").startswith("No other known torch")
    assert advised("A100,MI300X").startswith("No torch supports both")


def test_fix_does_not_remove_a_build_that_serves_one_of_the_gpus():
    for code, removable in (("sm_80", False), ("sm_120", True)):
        flash = Package("flash-attn", "2.8.3", extensions=(Extension("flash_attn_2_cuda.so", gpu_code=(code,)),))
        assert [item.removable for item in steps.repairs(on("A100,H100", flash))] == [removable]


def test_auto_takes_only_what_is_the_default_of_every_gpu():
    assert [best.auto(on(gpus), ()) for gpus in ("A100,L40S", "A100,H100")] == ["_native_cudnn", "native"]


@posix_only("on Windows a T4 may run Sage, so the wheel would have to fit it too")
def test_a_kernel_that_fails_its_test_sends_only_its_own_gpus_further_down(light, house):
    wheels.light_sage(house, files={"sageattention/__init__.py": "raise ImportError('no')"})
    kitchen.light(house)
    options, plans = {"python": light.python, "gpu": ["T4", "A100"]}, []
    report = kerneldoctor.install(confirm=lambda plan: not plans.append(plan), **options)
    assert [plan.backends for plan in plans] == [("kitchen", "sage"), ("kitchen",)]
    assert report.ok and [row.best for row in report.gpus] == ["kitchen", "kitchen"]
    assert "sage" in kerneldoctor.check(**options).environment.passed_over


def test_explain_names_the_gpu_that_the_facts_point_to():
    saved = json.dumps(kerneldoctor.document(diagnose(on("A100", sage("2.2.0", "sm_80")))))
    text = f"{saved}\nRuntimeError: CUDA error: no kernel image is available for execution on the device"
    messages = " ".join(finding.message for finding in kerneldoctor.explain(text, gpu=["A100", "H100"]).findings)
    assert "H100" in messages and "A100" not in messages


def test_an_older_wheel_for_all_beats_a_newer_one_for_the_first(light, house, tmp_path):
    newer = sage_wheel(house, "2.2.0", "sm_80")
    sage_wheel(house, "2.1.1", "sm_80", "sm_89", "sm_90")
    assert codes(kerneldoctor.inspect(newer, python=light.python, gpu=THREE).findings, "error") == ["arch-missing"]
    result = light.cli("install", "sage", "--gpu", "A100,L40S", "--gpu", "H100", "--yes", "--json")
    assert result.returncode == 0 and [step["version"] for step in result.doc["steps"]] == ["2.1.1"]
    result = light.cli("check", "sage", "--json", env={"KERNELDOCTOR_GPU": f"{THREE},B200"})
    assert result.returncode == 1 and [row["ok"] for row in result.doc["gpus"]] == [True, True, True, False]
    saved = tmp_path / "saved.json"
    saved.write_text(result.stdout, encoding="utf-8")
    assert "B200  fails: sage is unsupported" in cli("check", "sage", "--replay", saved).stdout
    table = cli("check", "sage", "--replay", saved, "--markdown").stdout
    assert "| `sage` | unsupported | ready | ready | ready | unsupported |" in table


@posix_only("on Windows a T4 may run Sage, so the wheel would have to fit it too")
def test_best_gives_each_gpu_its_own_kernel_in_one_transaction(light, house, tmp_path):
    sage_wheel(house, "2.2.0", "sm_80")
    kitchen.light(house)
    both, plans = ["comfy-kitchen", "sageattention"], []
    options = {"python": light.python, "gpu": ["T4", "A100"]}
    assert [step.name for step in kerneldoctor.download("best", dest=tmp_path / "saved", **options).steps] == both
    report = kerneldoctor.install(confirm=lambda plan: not plans.append(plan), **options)
    assert report.ok and [[step.name for step in plan.steps] for plan in plans] == [both]
    assert [row.best for row in report.gpus] == ["kitchen", "sage"] and " run --python " in report.use
    after = kerneldoctor.check(**options)
    assert after.ok and after.next is None


@pytest.mark.torch
def test_a_hub_build_need_fit_only_the_gpu_that_it_is_best_for(tmp_path, hub, house):
    venv = Venv.over_tests(tmp_path / "venv", layer("kernels", "tomlkit"))
    hub.publish("kernels-community/flash-attn3", "v1", backend={"type": "cuda", "archs": ["9.0a"]})
    options = {"python": venv.python, "gpu": "A100,H100"}
    assert codes(kerneldoctor.install("flash3", **options).findings, "error") == ["hub-no-variant"]
    assert [row.best for row in kerneldoctor.install(**options).gpus] == ["native", "_flash_3_hub"]
    assert [row.best for row in kerneldoctor.check(**options).gpus][1] == "_flash_3_hub"
