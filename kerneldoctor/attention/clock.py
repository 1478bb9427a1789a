"""Times calls as their device sees them."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kerneldoctor.attention import candidate
from kerneldoctor.attention.candidate import Refusal
from kerneldoctor.core.environment import Time
from kerneldoctor.rules import ranking

_MOST_ROUNDS = 6
_FAR_BEHIND = 1.2
_BATCH_MS = 20  # `bench` batches calls up to this, so that the clock's grain does not show
_LARGEST_BATCH = 200


def seconds(call: Callable[[], Any], device: Any, count: int = 1) -> float:
    """Of one call, out of `count` in a row."""
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream.synchronize()
        start.record(stream)
        for _ in range(count):
            call()
        end.record(stream)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / count
    wait = getattr(getattr(torch, device.type, None), "synchronize", lambda: None)
    wait()
    began = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - began) / count


def now_ms() -> float:
    """By the host's clock, which counts imports and compiling too."""
    return 1000 * time.perf_counter()


def summary(samples_ms: list[float]) -> Time:
    """From two or more samples."""
    low, median, high = statistics.quantiles(samples_ms, n=4, method="inclusive")
    return Time(median, high - low)


def race(
    calls: Mapping[str, Callable[[], Any]],
    device: Any,
    repeats: int | None = None,
    before_sample: Callable[[str, int], None] = lambda name, turn: None,
) -> tuple[dict[str, Time], dict[str, Refusal]]:
    """Each one's time, and why those that raised twice have none. Running out of memory is raised.

    With `repeats`, as for `bench`, each gets that many samples. Without, as inside a model, it ends as soon as the
    winner is clear.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    batch = dict.fromkeys(calls, 1)
    running, stumbled, lost = list(calls), set(), {}
    for turn in range(1 + (repeats or _MOST_ROUNDS)):  # the first only warms up
        # Each round in another order, so that a warming GPU or a busy machine is fair to all.
        running = running[1:] + running[:1]
        for name in list(running):
            before_sample(name, turn)
            try:
                took = 1000 * seconds(calls[name], device, batch[name])
            except Exception as exc:
                if not candidate.recoverable(exc):
                    raise
                if name in stumbled:
                    lost[name] = candidate.describe_error(exc)
                    running.remove(name)
                stumbled.add(name)
                continue
            if turn:
                samples[name].append(took)
            elif repeats:
                batch[name] = max(1, min(_LARGEST_BATCH, int(_BATCH_MS / max(took, 1e-4))))
        if turn and not repeats and all(len(samples[name]) >= 2 for name in running):
            front = min((max(samples[name]) for name in running), default=0)
            running = [name for name in running if min(samples[name]) <= _FAR_BEHIND * front]
            # Two samples may agree by chance, so a close race takes a third.
            if len(running) < 2 or (turn > 2 and ranking.is_clear({name: summary(samples[name]) for name in running})):
                break
    return {name: summary(times) for name, times in samples.items() if name not in lost}, lost
