"""Kernels on a torch that has no diffusers beside it."""

import pytest

from tests.support import kitchen, wheels
from tests.support.envs import TEST_SITE, Venv, cli, layer

pytestmark = pytest.mark.torch
PROGRAM = """
import copy, importlib.util, json, pickle, torch, kerneldoctor
import comfy_kitchen.sage_attention as real
from tests.support import kitchen
real._int8_attention_cuda = kitchen.launch([])
assert importlib.util.find_spec("diffusers") is None

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)

x, calls = torch.randn(2, 2, 9, 64).bfloat16(), {}
native = Model()(x)
for name in ("best", "kitchen", "sage_varlen", "flash", "flash_varlen", "flash3", "_native_math"):
    model = Model()
    with kerneldoctor.ensure_backend(name, strict=True).patch_sdpa(model, tune=False) as report:
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        for runner in (model, compiled, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert torch.allclose(runner(x), native, atol=0.02)
    torch.compiler.reset()
    calls[report.name] = [report.kernel_calls, report.native_calls]
print(json.dumps(calls))
"""


@pytest.fixture
def rest(tmp_path, monkeypatch):
    """The test environment's packages, less diffusers."""
    monkeypatch.setenv("KERNELDOCTOR_GPU", "sm_86")
    rest = tmp_path / "rest"
    rest.mkdir()
    for entry in TEST_SITE.iterdir():
        if not entry.name.startswith("diffusers") and entry.suffix != ".pth":
            (rest / entry.name).symlink_to(entry)
    return rest


def test_a_kernel_that_returns_zeros_is_found_out_and_a_right_one_is_timed(rest, tmp_path, house):
    venv = Venv(tmp_path / "venv", rest)
    venv.add(wheels.sage(tmp_path, "2.1.1", then="sageattn = lambda q, *args, **options: torch.zeros_like(q)"))
    wrong = venv.cli("check", "sage", "--run", "--json")
    assert (wrong.returncode, wrong.codes[0], wrong.next[0]) == (1, "wrong-output", "fix")
    wheels.sage(house)
    assert cli(*wrong.next, "--yes").returncode == 0
    timed = venv.cli("bench", "sage", "--shape", "1,64,2,64", "--repeats", "3", "--json").doc["results"]
    assert {timing["backend"] for timing in timed} == {"native", "sage"}


@pytest.mark.slow
def test_every_kind_of_kernel_installs_runs_and_applies(rest, tmp_path, house, hub):
    venv = Venv(tmp_path / "venv", kitchen.real(), layer("kernels", "tomlkit"), rest)
    wheels.sage(house)
    wheels.flash(house)
    hub.publish("kernels-community/flash-attn3", "v1")
    result = venv.cli("install", "sage", "flash", "flash3", "--yes", "--json")
    assert result.doc["use"].endswith('ensure_backend("sage", "flash", "_flash_3_hub").patch_sdpa(model)')
    ran = venv.cli("check", "sage", "flash", "flash3", "native", "--run", "--json").doc["backends"]
    assert [(item["status"], item["evidence"]) for item in ran] == [("ready", "ran-on-assumed-gpu")] * 4
    names = ["sage", "kitchen", "sage_varlen", "flash", "flash_varlen", "_flash_3_hub", "_native_math"]
    assert venv.script(PROGRAM) == {name: [2, {}] for name in names}
