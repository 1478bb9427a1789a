"""ensure_backend(group=) over real processes, whose environments differ."""

import json
import subprocess
import sys

import pytest

from tests.support import wheels
from tests.support.envs import ROOT, Venv

pytestmark = [pytest.mark.torch, pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it names lo")]

RANK = """
import json, sys, torch, kerneldoctor
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)

def ask(*names, group=torch.distributed.group.WORLD, gpu="8.9", app="torch", **options):
    try:
        backend = kerneldoctor.ensure_backend(*names, group=group, gpu=gpu, app=app, **{"install": False} | options)
    except kerneldoctor.KernelDoctorError as exc:
        return [type(exc).__name__, exc.code]
    except ZeroDivisionError:
        return ["its own"]
    odd = [finding.code for finding in backend.findings if "on rank 1" in finding.message]
    return [backend.name, backend.ok, odd, [name for name in backend.rivals if not name.startswith("_")]]

print(json.dumps([
    ask("sage", "flash"),
    ask("flash", "sage", gpu=["8.9", "T4"][rank]),
    ask("xformers", "flash"),
    ask("sage", strict=True),
    ask("best"),
    ask("auto", gpu=["8.9", "T4"][rank]),
    ask("sgae"),
    ask("flash", app=["torch", "trch"][rank]),
    ask(["sage", "flash"][rank]),
    ask("sage", group="world"),
    ask("sage", install=True, no_index=True, find_links=sys.argv[3], progress=lambda *_: 1 / 0),
]))
torch.distributed.destroy_process_group()
"""


@pytest.mark.essential
def test_every_rank_gets_the_first_that_works_on_all(tmp_path, server, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    first, second = (Venv.over_tests(tmp_path / name) for name in ("first", "second"))
    first.add(wheels.sage(tmp_path), wheels.flash(tmp_path))
    second.add(wheels.flash(tmp_path))
    # Ready by its files on both, and on the second it does not import.
    for venv, code in [(first, "memory_efficient_attention = print"), (second, "raise OSError('no such library')")]:
        venv.add(wheels.wheel(tmp_path, "xformers", "0.0.35", {"xformers/__init__.py": "", "xformers/ops.py": code}))
    server.html_index("/wheels", wheels.sage(tmp_path))
    places = [tmp_path / "store", f"{server.url}/wheels"]
    commands = [[venv.python, "-c", RANK, str(rank), *places] for rank, venv in enumerate([first, second])]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path) for command in commands]
    try:
        answers = [json.loads(rank.communicate(timeout=300)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    expected = [
        ["flash", True, ["package-missing"], []],
        ["native", False, ["gpu-unsupported", "gpu-unsupported"], []],
        ["flash", True, ["import-failed"], []],
        ["KernelDoctorError", "package-missing"],
        ["flash", True, ["package-missing"], ["flash", "xformers"]],
        ["native", True, ["gpu-unsupported"], []],
        *[["UsageError", "bad-input"]] * 4,
    ]
    assert answers == [[*expected, ["UsageError", "bad-input"]], [*expected, ["its own"]]]
