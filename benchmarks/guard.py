"""What the guard adds to a call on a tiny input, on the CPU. Exits 1 if a goal is missed.

Both sides run the same kernel, in alternating rounds of one run. What checks cost on a GPU is in simulation.py.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
import types
from pathlib import Path

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from measuring import Goals

from kerneldoctor.backend import Backend
from kerneldoctor.catalogue.names import find_gpu
from tests.support import wheels

ROUNDS, CALLS = 500, 140
GPU = find_gpu("sm_89")._replace(assumed=True)
QUERY = torch.randn(1, 4, 1, 64, dtype=torch.bfloat16)
SDPA = torch.nn.functional.scaled_dot_product_attention
# A copy from before apply(), so that the baseline holds nothing of kerneldoctor.
OWN = types.FunctionType(dispatch_attention_fn.__code__, dispatch_attention_fn.__globals__)
OWN.__defaults__, OWN.__kwdefaults__ = dispatch_attention_fn.__defaults__, dispatch_attention_fn.__kwdefaults__


class Dispatching(torch.nn.Module):
    _attention_backend = None

    def forward(self, plain=None):
        function = OWN if plain else dispatch_attention_fn
        backend = AttentionBackendName(plain) if plain else self._attention_backend
        for _ in range(CALLS):
            function(QUERY, QUERY, QUERY, backend=backend)


class Direct(torch.nn.Module):
    """Calls SDPA as a UNet does, and as often as SDXL's does in a step."""

    def forward(self, plain=None):
        function = SDPA if plain else torch.nn.functional.scaled_dot_product_attention
        for _ in range(CALLS):
            function(QUERY, QUERY, QUERY, attn_mask=None, dropout_p=0.0, is_causal=False)


def microseconds(run, *arguments):
    start = time.perf_counter()
    run(*arguments)
    return (time.perf_counter() - start) * 1e6 / CALLS


def compare(goals, label, limit, model, kernel, serving, **options):
    backend = Backend(kernel, gpu=GPU, strict=True)
    with (backend.patch_sdpa if isinstance(model, Direct) else backend.apply)(model, **options) as report:
        rounds = [(microseconds(model.forward, serving), microseconds(model)) for _ in range(ROUNDS)]
    if report.kernel_calls != (ROUNDS * CALLS if serving == kernel else 0):
        sys.exit(f"{serving} did not serve every call: {report!r}")
    plain = statistics.median(plain for plain, _ in rounds)
    goals.ratio(label, plain * statistics.median(guarded / plain for plain, guarded in rounds), plain, limit, "us")


@torch.no_grad()
def main():
    torch.set_num_threads(1)
    goals = Goals()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KERNELDOCTOR_HOME"] = folder
        shutil.unpack_archive(wheels.sage(Path(folder)), Path(folder, "site"), "zip")
        sys.path.append(str(Path(folder, "site")))
        compare(goals, "torch's flash kernel", 1.1, Dispatching(), "_native_flash", "_native_flash")
        compare(goals, "native attention won, through the dispatcher", 1.1, Dispatching(), "sage", "native", tune=True)
        compare(goals, "native attention won, through the patch", 1.25, Direct(), "sage", "native", tune=True)
    return int(goals.missed > 0)


if __name__ == "__main__":
    sys.exit(main())
