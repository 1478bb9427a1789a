"""diffusers' context parallelism over two real processes. Run as a module, this file is one of them."""

import json
import os
import subprocess
import sys

import pytest

from tests.adapter.conftest import STANDINS
from tests.adapter.helpers import backend, diffusers, models, torch
from tests.support import envs

pytestmark = pytest.mark.torch
# Backend, kind of parallelism, dtype, and the calls expected of the kernel and of native attention.
CASES = [
    ("sage", "ulysses_degree", "bfloat16", 2, {}),
    ("flash", "ring_degree", "bfloat16", 2, {}),
    ("sage", "ulysses_degree", "float32", 0, {"dtype": 2}),
    ("sage_varlen", "ulysses_degree", "bfloat16", 0, {"parallel": 2}),
]


def rank_main(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    # diffusers takes the device from these, which a CUDA build of torch answers with "cuda" and 0.
    torch._C._get_accelerator, torch.accelerator.device_count = (lambda: torch.device("cpu")), (lambda: 1)
    results = []
    for name, degree, dtype, *_ in CASES:
        model, inputs = models.tiny_flux(getattr(torch, dtype))
        inputs |= {"encoder_hidden_states": inputs["encoder_hidden_states"][:, :6], "txt_ids": inputs["txt_ids"][:6]}
        expected = models.forward(model, inputs)
        config = diffusers.ContextParallelConfig(**{degree: 2})
        if name == "sage_varlen":  # diffusers refuses to start with it, so it comes second
            model.enable_parallelism(config=config)
        report = backend(name).apply(model)
        if name != "sage_varlen":
            model.enable_parallelism(config=config)
        error = float((models.forward(model, inputs) - expected).abs().max())
        results.append([error, report.kernel_calls, report.native_calls])
    torch.distributed.destroy_process_group()
    print(json.dumps(results))


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
@pytest.mark.slow
def test_two_ranks_match_one_process(tmp_path):
    env = {**os.environ, "PYTHONPATH": str(STANDINS), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    options = {"env": env, "cwd": envs.ROOT, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-m", __name__, rank, tmp_path / "store"], **options) for rank in "01"]
    try:
        outputs = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    for output in outputs:
        results = json.loads(output.splitlines()[-1])
        assert max(error for error, *_ in results) < 0.03
        assert [counts for _, *counts in results] == [list(case[3:]) for case in CASES]


if __name__ == "__main__":
    rank_main(int(sys.argv[1]), sys.argv[2])
