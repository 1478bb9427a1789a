"""Whole denoisers with random weights: diffusers' own backends and `best`, as speed-ups against native attention.

On a GPU they have real widths and lengths, and all but Flux and SDXL are cut short. On a CPU they are tiny.

A first job is 20 steps in a fresh process with an empty data folder, and so is native's, since cuDNN builds a plan
for each new shape. Both find the disk cache and Triton's warm. Set-up is ensure_backend() and apply(), in seconds.
Later steps take turns in one process, so SDXL's native ones pass through the idle SDPA patch, which flatters `best`.
`sparse` is a step with 16% of the key blocks kept wherever that is faster; a job also has its dense steps.

Exits 1 if `best`, once tuned, is under 0.97x of native or behind another backend by more than noise;
and at full depth on a GPU, if its first job is under 0.97x.
"""

import argparse
import copy
import functools
import math
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import diffusers
import torch
from measuring import Goals

import kerneldoctor
from kerneldoctor import catalogue
from kerneldoctor.attention.clock import seconds
from tests.support import models as tiny

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
GOAL, JOB, WARM_UP = 0.97, 20, 3
# On a GPU, a mean, since a median would hide the check in every 16th call. Tiny steps have none, and are noisy.
STEPS, typical = (16, statistics.mean) if ON_GPU else (400, statistics.median)
if ON_GPU:
    BACKENDS = ["_native_cudnn", "flash", "_flash_3", "sage", "comfy_kitchen_int8", "comfy_kitchen_sol"]
else:
    BACKENDS = ["_native_flash", "_native_math"]


def prompts(length, *tokens):
    return (torch.arange(length) < torch.tensor(tokens)[:, None]).long()


def flux(full):
    """1024 x 1024."""
    return diffusers.FluxTransformer2DModel(), {
        "hidden_states": torch.randn(1, 4096, 64),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
        "pooled_projections": torch.randn(1, 768),
        "img_ids": torch.randn(4096, 3),
        "txt_ids": torch.zeros(512, 3),
        "timestep": torch.rand(1),
    }


def sdxl(full):
    """1024 x 1024, with guidance."""
    model = diffusers.UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),  # the number of heads, despite its name
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    return model, {
        "sample": torch.randn(2, 4, 128, 128),
        "encoder_hidden_states": torch.randn(2, 77, 2048),
        "added_cond_kwargs": {"text_embeds": torch.randn(2, 1280), "time_ids": torch.randn(2, 6)},
        "timestep": torch.rand(2),
    }


def qwen(full):
    """1328 x 1328, with two prompts."""
    return diffusers.QwenImageTransformer2DModel(num_layers=60 if full else 12), {
        "hidden_states": torch.randn(2, 83 * 83, 64),
        "encoder_hidden_states": torch.randn(2, 200, 3584),
        "encoder_hidden_states_mask": prompts(200, 200, 50),
        "img_shapes": [[(1, 83, 83)]] * 2,
        "timestep": torch.rand(2),
    }


def wan(height, width, **config):
    """81 frames."""
    return diffusers.WanTransformer3DModel(**config), {
        "hidden_states": torch.randn(1, 16, 21, height // 8, width // 8),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
        "timestep": torch.rand(1),
    }


def wan_small(full):
    return wan(480, 832, num_attention_heads=12, ffn_dim=8960, num_layers=30 if full else 10)


def wan_large(full):
    return wan(720, 1280, num_attention_heads=40, ffn_dim=13824, num_layers=40 if full else 2)


def hunyuan(full):
    """65 frames of 960 x 544."""
    double = 20 if full else 1
    return diffusers.HunyuanVideoTransformer3DModel(num_layers=double, num_single_layers=2 * double), {
        "hidden_states": torch.randn(1, 16, 17, 68, 120),
        "encoder_hidden_states": torch.randn(1, 256, 4096),
        "encoder_attention_mask": prompts(256, 64),
        "pooled_projections": torch.randn(1, 768),
        "guidance": torch.rand(1),
        "timestep": torch.rand(1),
    }


MODELS = {
    "flux": (flux, tiny.tiny_flux),
    "sdxl": (sdxl, tiny.tiny_unet),
    "qwen": (qwen, tiny.tiny_qwen),
    "wan-1.3b": (wan_small, tiny.tiny_wan),
    "hunyuan": (hunyuan, tiny.tiny_hunyuan_video),
    "wan-14b": (wan_large, tiny.tiny_wan),
}


def build(name, full, device=DEVICE):
    real, small = MODELS[name]
    if device.type == "cpu":
        torch.set_num_threads(1)
        return small()
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)  # drawing the weights on the CPU would take minutes
    with device:
        model, inputs = real(full)
    torch.set_default_dtype(torch.float32)
    return model.eval(), inputs


def sharing_weights(model):
    """It shares the weights. With one for each backend, `best` is applied once and still takes turns with the rest."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in [*model.parameters(), *model.buffers()]})


def apply_best(model):
    return kerneldoctor.ensure_backend("best", install=False, strict=True).apply(model)


def apply_sparse(model):
    """At one share on every step, and with no limit, since random weights give no usable error."""
    facts = catalogue.sparse()._replace(shares=(catalogue.sparse().usual_share,))
    backend = kerneldoctor.ensure_backend("sparse", install=False)
    with mock.patch.object(catalogue, "sparse", lambda: facts):
        return backend.ok and backend.apply(model, max_error=math.inf).ok


def first_job(name, full, with_best):
    """The seconds of the job, and of setting up."""
    model, inputs = build(name, full)
    began = time.perf_counter()
    if with_best:
        apply_best(model)
    set_up = time.perf_counter() - began
    return JOB * seconds(functools.partial(tiny.forward, model, inputs), DEVICE, JOB), set_up


def steady(name, full):
    """The seconds of each step by backend, the backends that raised, and the kernels that `best` used."""
    model, inputs = build(name, full)
    copies, raised = {}, {}
    dispatched = any(hasattr(processor, "_attention_backend") for processor in model.attn_processors.values())
    for backend in BACKENDS if dispatched else []:
        other = sharing_weights(model)
        try:
            other.set_attention_backend(backend)
        except (ValueError, RuntimeError):  # it is not installed, or this diffusers lacks it
            continue
        try:
            tiny.forward(other, inputs)
            copies[backend] = other
        except Exception as exc:
            raised[backend] = f"{type(exc).__name__}: {exc}".splitlines()[0][:100]
    model.set_attention_backend("native")  # in some releases the calls above also set the process-wide backend
    copies |= {"native": model, "best": sharing_weights(model)}
    report = apply_best(copies["best"])
    if apply_sparse(other := sharing_weights(model)):
        copies["sparse"] = other
    times, order = {backend: [] for backend in copies}, list(copies)
    for _ in range(WARM_UP + STEPS):
        random.shuffle(order)  # so that none always follows the same one
        for backend in order:
            times[backend].append(seconds(functools.partial(tiny.forward, copies[backend], inputs), DEVICE))
    served = [backend for backend, calls in report.calls_by_backend.items() if calls]
    return {backend: samples[WARM_UP:] for backend, samples in times.items()}, raised, served


def _quietly(function, *arguments):
    diffusers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")  # torch warns at length before it refuses a kernel
    return function(*arguments)


def afresh(function, *arguments):
    """In a new process, with no stored time."""
    with (
        tempfile.TemporaryDirectory() as os.environ["KERNELDOCTOR_HOME"],
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child,
    ):
        return child.submit(_quietly, function, *arguments).result()


def noise(samples):
    """Two standard errors of the ratio of two such means, and at least what is allowed against native."""
    return max(2 * statistics.stdev(samples) / statistics.mean(samples) * (2 / len(samples)) ** 0.5, 1 / GOAL - 1)


def measure(name, full):
    """A row of the table, its notes, and its goals."""
    times, raised, served = afresh(steady, name, full)  # first, so that both jobs find the caches warm
    (native_job, _), (job, set_up) = (afresh(first_job, name, full, with_best) for with_best in (False, True))
    step = {backend: 1000 * typical(samples) for backend, samples in times.items()}
    cells = {backend: f"{step['native'] / ms:.2f}" for backend, ms in step.items()} | dict.fromkeys(raised, "raises")
    row = [name, f"{step['native']:.1f}", *(cells.get(backend, "-") for backend in BACKENDS), cells["best"]]
    row += [f"{native_job / job:.2f}", cells.get("sparse", "-"), f"{set_up:.1f}", ", ".join(served) or "native"]
    goals = [(f"{name}, tuned against native", step["best"], step["native"], 1 / GOAL, "ms")]
    fastest = min((backend for backend in step if backend not in ("best", "sparse")), key=step.get)
    if fastest != "native":
        goals.append((f"{name}, tuned against {fastest}", step["best"], step[fastest], 1 + noise(times[fastest]), "ms"))
    if ON_GPU and (full or name in ("flux", "sdxl")):  # a model cut short overstates the share that timing takes
        goals.append((f"{name}, first job against native's", job, native_job, 1 / GOAL, "s"))
    return row, [f"{name}, {backend}: {why}" for backend, why in raised.items()], goals


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--full-depth", action="store_true", help="on a GPU, build every block")
    options = parser.parse_args()
    titles = [
        "model   ",
        "native ms",
        *(f"{name:>6}" for name in BACKENDS),
        "tuned",
        "first job",
        "sparse",
        "set-up s",
        "served by",
    ]
    print(f"{torch.cuda.get_device_name() if ON_GPU else 'CPU, tiny models'}; - is not installed, or does not apply")
    print(*titles, sep="  ")
    notes, limits, goals = [], [], Goals()
    for name in options.models:
        row, more_notes, more_limits = measure(name, options.full_depth)
        print(*(cell.ljust(len(title)) for cell, title in zip(row, titles, strict=True)), sep="  ", flush=True)
        notes += more_notes
        limits += more_limits
    print("", *notes, sep="\n")
    for limit in limits:
        goals.ratio(*limit)
    return int(goals.missed > 0)


if __name__ == "__main__":
    sys.exit(main())
