"""diffusers' context parallelism over two real processes. Run as a module, this file is one of them."""

import json
import os
import subprocess
import sys

import pytest

from tests.adapter.conftest import STANDINS
from tests.adapter.helpers import Layer, backend, diffusers, models, qkv, reference, torch
from tests.support import envs
from tests.support.paced import Pace

pytestmark = pytest.mark.torch
# Backend, kind of parallelism, dtype, and the calls expected of the kernel and of native attention.
CASES = [
    ("sage", "ulysses_degree", "bfloat16", 2, {}),
    ("flash", "ring_degree", "bfloat16", 2, {}),
    ("sage", "ulysses_degree", "float32", 0, {"dtype": 2}),
    ("flash", "ring_degree", "float32", 0, {"dtype": 2}),
    ("sage_varlen", "ulysses_degree", "bfloat16", 0, {"parallel": 2}),
]
# Kind of parallelism; on the second rank alone, Sage's time, its factor in one layer and its rivals; what both must do.
TUNED = [
    ("ulysses_degree", 1, 1, ("flash",), "sage", {"sage": 6}),
    ("ulysses_degree", 20, 1, ("flash",), "flash", {"flash": 6}),
    ("ulysses_degree", 20, 1, (), "native", {"slower": 6}),
    ("ulysses_degree", 1, float("nan"), ("flash",), "sage", {"sage": 3, "flash": 3}),
    ("ring_degree", 20, 1, ("flash",), "flash", {"flash": 6}),
    ("ring_degree", 1, float("nan"), (), "sage", {"sage": 3, "wrong-output": 3}),
]


def flux(dtype):
    model, inputs = models.tiny_flux(getattr(torch, dtype))
    inputs |= {"encoder_hidden_states": inputs["encoder_hidden_states"][:, :6], "txt_ids": inputs["txt_ids"][:6]}
    return model, inputs


def rank_main(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    # diffusers takes the device from these, which a CUDA build of torch answers with "cuda" and 0.
    torch._C._get_accelerator, torch.accelerator.device_count = (lambda: torch.device("cpu")), (lambda: 1)
    results = []
    for name, degree, dtype, *_ in CASES:
        model, inputs = flux(dtype)
        expected = models.forward(model, inputs)
        config = diffusers.ContextParallelConfig(**{degree: 2})
        if name == "sage_varlen":  # diffusers refuses to start with it, so it comes second
            model.enable_parallelism(config=config)
        report = backend(name).apply(model)
        if name != "sage_varlen":
            model.enable_parallelism(config=config)
        error = float((models.forward(model, inputs) - expected).abs().max())
        results.append([error, report.kernel_calls, report.native_calls])
    tuned = [tuned_case(rank, f"{store}-{rank}-{place}", *case[:-2]) for place, case in enumerate(TUNED)]
    named = [named_case(rank, degree) for degree in ("ulysses_degree", "ring_degree")]
    torch.distributed.destroy_process_group()
    print(json.dumps([results, tuned, named]))


def named_case(rank, degree):
    """The first rank's own V is tiny, so no bound for its output. In the third call the second rank's kernel fails."""
    model, _ = flux("bfloat16")
    model.enable_parallelism(config=diffusers.ContextParallelConfig(**{degree: 2}))
    query, key, value = qkv(queries=8, keys=8)
    value[:, :4] /= 100
    own = slice(4 * rank, 4 * rank + 4)
    with pytest.MonkeyPatch.context() as patch:
        pace, errors = Pace(patch.setattr), []
        report = backend("sage").apply(layer := Layer())
        for call in range(4):
            pace.factor = float("nan") if rank and call == 2 else 1
            out = layer(*(x[:, own].contiguous() for x in (query, key, value)), parallel_config=model._parallel_config)
            errors.append(float((out - reference(query, key, value)[:, own]).abs().max()))
    return [sum(errors) / len(errors), report.kernel_calls, report.native_calls]


def tuned_case(rank, home, degree, second_ms, second_factor, second_rivals):
    os.environ["KERNELDOCTOR_HOME"] = home
    with pytest.MonkeyPatch.context() as patch:
        pace = Pace(patch.setattr)
        pace.ms["flash"], pace.faulty = (lambda keys: 3), {"sage"}
        best = backend("sage", best=True)
        best.find_rivals = lambda: second_rivals if rank else ("flash",)
        model, inputs = flux("bfloat16")
        expected = models.forward(model, inputs)
        model.enable_parallelism(config=diffusers.ContextParallelConfig(**{degree: 2}))
        if rank:
            pace.ms["sage"] = lambda keys: second_ms
            pace.spoil_in(model.single_transformer_blocks[0], second_factor)
        report = best.apply(model)
        error = max(float((models.forward(model, inputs) - expected).abs().max()) for _ in range(3))
    served = {name: calls for name, calls in report.calls_by_backend.items() if calls}
    return [error, report.choices[0].kernel, served | report.native_calls]


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
@pytest.mark.slow
@pytest.mark.essential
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
        results, tuned, named = json.loads(output.splitlines()[-1])
        assert all(error < 0.03 for error, *_ in results + tuned + named)
        assert [counts for _, *counts in named] == [[2, {"wrong-output": 2}]] * 2
        assert [outcome for _, *outcome in tuned] == [list(case[-2:]) for case in TUNED]
        assert [counts for _, *counts in results] == [list(case[3:]) for case in CASES]


if __name__ == "__main__":
    rank_main(int(sys.argv[1]), sys.argv[2])
