"""The commands on a real CUDA GPU of compute capability 8.0 or later."""

import pytest

from tests.support import wheels

pytestmark = [pytest.mark.gpu, pytest.mark.torch]


def test_the_probe_agrees_with_torch(venv):
    gpu = venv.cli("check", "--json").doc["environment"]["hardware"]["gpus"][0]
    program = (
        "import json, torch; print(json.dumps([torch.cuda.get_device_name(), torch.cuda.get_device_capability()]))"
    )
    name, (major, minor) = venv.script(program)
    assert (gpu["name"], gpu["arch"]) == (name, f"sm_{major}{minor}")


def test_torchs_kernels_pass_their_trial_and_are_timed(venv):
    result = venv.cli("bench", "cudnn", "_native_flash", "--shape", "sdxl", "--repeats", "3", "--json")
    rows = result.doc["results"]
    assert (result.returncode, {row["backend"] for row in rows}) == (0, {"native", "_native_cudnn", "_native_flash"})
    assert all(row["dims"] == [2, 4096, 10, 64] and row["peak_mib"] >= 10 for row in rows)


def test_install_ends_with_a_trial_and_takes_wrong_output_back(venv, house):
    wheels.flash(house, files={"flash_attn/__init__.py": WRONG})
    before = venv.snapshot()
    assert (venv.cli("install", "flash", "--yes", "--json").codes[0], venv.snapshot()) == ("wrong-output", before)
    wheels.flash(house)
    assert venv.cli("install", "flash", "--yes", "--json").doc["backends"][0]["evidence"] == "ran"


def test_the_real_kitchen_passes_its_trial_and_is_timed(venv):
    result = venv.cli("install", "kitchen", "--yes", "--json")
    assert (result.returncode, result.doc["backends"][0]["evidence"]) == (0, "ran"), result.doc["findings"]
    rows = venv.cli("bench", "kitchen", "--shape", "sdxl", "--repeats", "3", "--json").doc["results"]
    assert [row["error"] < 0.07 for row in rows if row["backend"] == "kitchen"] == [True]


def test_the_app_can_still_fork(venv, house):
    wheels.flash(house)
    program = """
        import json, os, kerneldoctor
        name = kerneldoctor.ensure_backend("flash").name
        if not (pid := os.fork()):
            import torch
            os._exit(int(torch.ones(7, device="cuda").sum()))
        print(json.dumps([name, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]))
    """
    assert venv.script(program) == ["flash", 7]


WRONG = "import torch\nflash_attn_func = flash_attn_varlen_func = lambda q, *args, **options: torch.empty_like(q)\n"
