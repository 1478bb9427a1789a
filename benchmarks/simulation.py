"""A simulation: an H100's measured costs, replayed through the real guard and tuner at each model's full depth.

The tensors have real shapes and no data. Each piece of GPU work moves a clock on by what docs/measuring.md gives for
it. The CPU time of kerneldoctor's own Python is added as measured here, as if the GPU always waited for it.
Exits 1 if a first job of 20 steps is under 0.97x of native, or keeps less than half of a tuned gain over 1.1x;
and if `sparse`, with every layer ending at 16%, is under 1.5x on Wan 14B.
"""

import argparse
import contextlib
import functools
import math
import os
import statistics
import sys
import tempfile
import time
import types
from typing import NamedTuple
from unittest import mock

import numpy
import torch

from kerneldoctor.attention import callers, candidate, clock, kernels, masks, sparse, verifier
from kerneldoctor.backend import Backend
from kerneldoctor.core.environment import Gpu

STEPS, H100 = 20, Gpu("H100", "sm_90", assumed=True)
# By the number of keys: native attention's TFLOP/s, and each kernel's speed against it.
KEYS = [4096, 4608, 16896, 32760, 75600]
TFLOPS = [430, 636, 688, 599, 577]  # the last on all of Wan 14B's 40 heads: 203 ms
SPEED = {
    "native": [1] * 5,
    "_native_cudnn": [1] * 5,
    "_native_flash": [0.63, 0.53, 0.50, 0.55, 0.60],
    "_native_efficient": [0.3] * 5,
    "kitchen": [0.59, 0.56, 0.59, 0.70, 0.80],
    "sage": [0.62, 0.72, 1.11, 1.42, 1.44],
    "_flash_3": [0.91, 1.05, 1.12, 1.28, 1.20],
}
# In ms: a first call after a self-test, and each further new shape. cuDNN's is --plan-ms.
FIRST = {"sage": (400, 200), "kitchen": (27, 0), "_native_flash": (14, 10), "_flash_3": (2, 0)}
# By the output's size: the ms of a check alone, and of one with a comparison.
ELEMENTS, CHECK_MS, COMPARISON_MS = [14e6, 50e6, 387e6], [0.16, 0.5, 1.6], [0.26, 0.8, 1.9]
# The whole sparse call at 8%, 16% and 30%, with a batched solver, by tokens and heads.
SPARSE_MS = {(32760, 12): (7.4, 8.7, 10.9), (75600, 40): (46.4, 69.5, 112)}
TORCHS = ("_native_cudnn", "_native_flash", "_native_efficient")
SETUPS = {
    "torch alone": ("native", TORCHS),
    "Sage and kitchen": ("native", (*TORCHS, "sage", "kitchen")),
    "FlashAttention 3": ("_flash_3", TORCHS),
}


class Model(NamedTuple):
    step_ms: float  # with native attention
    calls: list[tuple[int, tuple[int, ...]]]  # how many in a step, of this batch, queries, keys, heads and head size
    hidden: tuple[slice, ...] = ()  # each sample's padding
    masked_ms: float = 0  # a call of native attention with that mask
    unpadding_ms: float = 0  # what dropping the padded keys adds to a kernel's own time


# The two costs of padding follow from attention's share of a step, and from the gain with torch alone.
MODELS = {
    "Flux": Model(177, [(57, (1, 4608, 4608, 24, 128))]),
    "SDXL": Model(
        70,
        [
            (10, (2, 4096, 4096, 10, 64)),
            (10, (2, 4096, 77, 10, 64)),
            (60, (2, 1024, 1024, 20, 64)),
            (60, (2, 1024, 77, 20, 64)),
        ],
    ),
    "Qwen-Image": Model(163 * 5, [(60, (2, 7089, 7089, 24, 128))], (slice(0), slice(50, 200)), 5.4, 1.45),
    "Wan 1.3B": Model(216 * 3, [(30, (1, 32760, 32760, 12, 128)), (30, (1, 32760, 512, 12, 128))]),
    "HunyuanVideo": Model(188 * 20, [(60, (1, 34936, 34936, 24, 128))], (slice(-192, None),), 38.9, 3.7),
    "Wan 14B": Model(647 * 20, [(40, (1, 75600, 75600, 40, 128)), (40, (1, 75600, 512, 40, 128))]),
}


def kernel_ms(name, batch, queries, keys, heads, size):
    tflops, speed = (numpy.interp(math.log(keys), numpy.log(KEYS), table) for table in (TFLOPS, SPEED[name]))
    return 4 * batch * queries * keys * heads * size / (tflops * speed * 1e9)


class Device:
    """A process that has just started, with one model."""

    def __init__(self, model, plan_ms):
        self.model, self.plan_ms = model, plan_ms
        self.ms, self.shapes, self.error = 0.0, {}, 0.0
        self.outside, self.depth = 0.0, 0  # real seconds spent in the stand-ins
        self.mask = torch.ones(len(model.hidden), 1, 1, model.calls[0][1][2], dtype=torch.bool)
        for row, hidden in zip(self.mask, model.hidden, strict=True):
            row[..., hidden] = False

    def stand_in(self, function):
        def paused(*arguments, **options):
            began, self.depth = time.process_time(), self.depth + 1
            out = function(*arguments, **options)
            self.depth -= 1
            self.outside += (time.process_time() - began) * (self.depth == 0)
            return out

        return paused

    def launch(self, name, query, key, value, attn_mask=None, **options):
        batch, heads, queries, size = query.shape
        shape, on_cudnn = (batch, queries, key.shape[2], heads, size), name in ("native", "_native_cudnn")
        seen = self.shapes.setdefault("cudnn" if on_cudnn else name, set())
        if (shape, attn_mask is None) not in seen:
            self.ms += self.plan_ms if on_cudnn else FIRST.get(name, (0, 0))[bool(seen)]
            seen.add((shape, attn_mask is None))
        self.ms += self.model.masked_ms if attn_mask is not None and on_cudnn else kernel_ms(name, *shape)
        return query

    def check(self, call, output, reference=None, ranks=None):
        self.ms += numpy.interp(output.numel(), ELEMENTS, COMPARISON_MS if reference else CHECK_MS)
        for keys in (reference.plan.lengths or [call.key.shape[1]]) if reference else ():
            seen = self.shapes.setdefault("_native_flash", set())  # which computes the reference
            if (keys, call.query.shape) not in seen:
                self.ms += FIRST["_native_flash"][bool(seen)]
                seen.add((keys, call.query.shape))
        error, self.error = self.error, 0.0
        return verifier.Figures(1, 1, error)

    def sparse_launch(self, setting, call, plan):
        """8% is past the limit, so each layer tries that first in every job."""
        level = ["sparse 8%", "sparse 16%", "sparse 30%"].index(setting.name)
        self.ms, self.error = self.ms + SPARSE_MS[call.query.shape[1:3]][level], 0.05 if level else 0.2
        return call.query

    def unpad(self, run, call, plan, real=masks.without_padding):
        self.ms += self.model.unpadding_ms
        return real(run, call, plan)

    @contextlib.contextmanager
    def installed(self):
        launches = types.SimpleNamespace(
            **{name: self.stand_in(functools.partial(self.launch, name)) for name in SPEED}
        )
        loaded = {name: kernels.DirectKernel(callers.sdpa, launches, name) for name in SPEED}
        plan = masks._read(self.mask) if self.model.hidden else None
        with contextlib.ExitStack() as stack:
            for home, name, value in [
                (torch.nn.functional, "scaled_dot_product_attention", launches.native),
                (kernels, "load", lambda name: loaded.get(name, loaded["kitchen"])),
                (sparse.SparseSetting, "run", lambda *given: self.sparse_launch(*given)),
                (callers, "BY_BACKEND", {name: callers.Operator(loaded[name].run) for name in TORCHS}),
                (candidate, "gpu_of", lambda device, assumed: H100),
                (masks, "_read", lambda mask: plan),
                (masks, "without_padding", self.stand_in(self.unpad)),
                (verifier, "measure", self.stand_in(self.check)),
                (clock, "time", types.SimpleNamespace(perf_counter=lambda: self.ms / 1000)),
                (torch.cuda, "is_current_stream_capturing", lambda: False),
                (torch.cuda, "current_stream", lambda: None),
                (torch.cuda, "default_stream", lambda: None),
            ]:
                stack.enter_context(mock.patch.object(home, name, value))
            yield


class Layer(torch.nn.Module):
    def __init__(self, shape, mask):
        super().__init__()
        batch, queries, keys, heads, size = shape
        empty = functools.partial(torch.empty, device="meta", dtype=torch.bfloat16)
        self.tensors = [empty(batch, tokens, heads, size).transpose(1, 2) for tokens in (queries, keys, keys)]
        self.mask = mask

    def forward(self):
        torch.nn.functional.scaled_dot_product_attention(*self.tensors, self.mask)


class Denoiser(torch.nn.ModuleList):
    def forward(self):
        for layer in self:
            layer()


class Scheduler:
    timesteps, step_index = range(STEPS), 0

    def set_timesteps(self):
        self.step_index = 0

    def step(self):
        self.step_index += 1


def two_jobs(model, setup, plan_ms):
    """The ms of a first job and of a second, from an empty store. With no setup, on native attention."""
    device = Device(model, plan_ms)
    mask = device.mask.to("meta") if model.hidden else None
    denoiser = Denoiser(Layer(shape, mask) for count, shape in model.calls for _ in range(count))
    pipe = types.SimpleNamespace(components={"transformer": denoiser}, scheduler=Scheduler())
    attention_ms = sum(count * (model.masked_ms or kernel_ms("native", *shape)) for count, shape in model.calls)

    def job():
        before = device.ms + 1000 * (time.process_time() - device.outside)
        pipe.scheduler.set_timesteps()
        for _ in range(STEPS):
            denoiser()
            pipe.scheduler.step()
            device.ms += model.step_ms - attention_ms
        return device.ms + 1000 * (time.process_time() - device.outside) - before

    with device.installed(), tempfile.TemporaryDirectory() as os.environ["KERNELDOCTOR_HOME"]:
        name, rivals = setup or ("native", ())
        best = Backend(name, gpu=H100, strict=True, best=True, dispatched=False)
        best.find_rivals = lambda: rivals
        with best.patch_sdpa(pipe) as report:
            times = job(), job()
    assert all(finding.severity == "note" for finding in report.findings), report.findings
    return times


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plan-ms", type=float, default=300, help="cuDNN's cost for a new shape: 45 to 550 were seen")
    plan_ms, missed = parser.parse_args().plan_ms, 0
    print(f"{'first job / once tuned':<24}" + "".join(f"{label:>20}" for label in SETUPS))
    for label, model in MODELS.items():
        cells = []
        for setup in SETUPS.values():
            runs = [numpy.divide(two_jobs(model, None, plan_ms), two_jobs(model, setup, plan_ms)) for _ in range(3)]
            first, tuned = map(statistics.median, zip(*runs, strict=True))
            met = first >= (1 + (tuned - 1) / 2 if tuned > 1.1 else 0.97)
            missed += not met
            cells.append(f"{'' if met else 'MISSED '}{first:.2f} / {tuned:.2f}")
        print(f"{label:<24}" + "".join(f"{cell:>20}" for cell in cells))
    for label, goal in (("Wan 1.3B", 0.97), ("Wan 14B", 1.5)):
        setups = None, ("sparse", SETUPS["Sage and kitchen"][1])
        first, later = numpy.divide(*(two_jobs(MODELS[label], setup, plan_ms) for setup in setups))
        missed += first < goal
        print(f"{label}, sparse at 16%: {first:.2f} / {later:.2f}{'' if first >= goal else ' MISSED'}")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
