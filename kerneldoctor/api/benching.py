"""`bench`: the speed and accuracy of each ready backend."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from kerneldoctor.catalogue.names import suggestion
from kerneldoctor.core import settings
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import KernelDoctorError, bad_input
from kerneldoctor.core.finding import Finding, note, unique
from kerneldoctor.core.plan import Progress
from kerneldoctor.core.report import BenchReport, Timing
from kerneldoctor.core.serial import from_json
from kerneldoctor.core.text import shorten
from kerneldoctor.probe import results
from kerneldoctor.rules import best, conflicts, ranking, steps
from kerneldoctor.rules.status import all_verdicts, verdict
from kerneldoctor.scan import backend_names, scan
from kerneldoctor.selftest import runner
from kerneldoctor.selftest.runner import Event, complete, start
from kerneldoctor.selftest.verdicts import run_selftests

# Batch, tokens, heads, head size.
SHAPES = {
    "flux": (1, 4608, 24, 128),  # 1024 x 1024: 4,096 image and 512 text tokens
    "wan": (1, 32760, 12, 128),  # Wan 2.1 1.3B, 81 frames of 832 x 480
    "sdxl": (2, 4096, 10, 64),  # 1024 x 1024 with guidance, its largest self-attention
}
_MAX_ELEMENTS = 1 << 31


def bench(
    *backends: str,
    shapes: str | Iterable[str] = "flux",
    dtype: str = "bfloat16",
    repeats: int = 15,
    python: settings.StrPath | None = None,
    gpu: settings.Gpus = None,
    app: str | None = None,
    progress: Progress | None = None,
) -> BenchReport:
    """Time these backends, or all that are ready, beside native, and store the result for `auto` and `best`."""
    sizes = dict(map(_shape, [shapes] if isinstance(shapes, str) else shapes))
    if dtype not in ("float16", "bfloat16") or not 3 <= repeats <= 1000 or not sizes:
        raise bad_input("bench needs a shape, float16 or bfloat16, and 3 to 1000 repeats")
    machine = scan(settings.load(python, gpu), app)
    env = machine.env
    names, fresh = backend_names(env, backends), env._replace(failed_trials=conflicts.import_outcomes(env))
    # What `auto` and `best` would be without results always run too, as the ones to beat.
    baselines = ["native", best.auto(fresh, ()), best.current(fresh._replace(bench={})).backend]
    verdicts = [verdict(fresh, name) for name in dict.fromkeys([*baselines, *names])] if names else all_verdicts(fresh)
    verdicts = [item for item in verdicts if names or best.precision(item.name) != "approximate"]
    tried, jobs, findings = run_selftests(env, verdicts, machine)
    for before, after in zip(verdicts, tried, strict=True):
        if after.evidence == "files" or after.status != "ready":
            findings += after.findings if before.status == "ready" or after.name in (*names, "native") else ()
    payload = {"shapes": sizes, "shrinkable": [*SHAPES], "dtype": dtype, "repeats": repeats}
    measured = _time(env, jobs, payload, findings, progress)
    try:
        if measured:
            results.record_timings(env, measured)
    except KernelDoctorError as exc:
        findings.append(exc.finding._replace(severity="warning"))
    env = env._replace(failed_trials=results.failed_selftests(env, machine.site))
    stored = results.timings(env)
    ok = bool(measured) and set(names) <= {timing.backend for timing in measured}
    found, chosen = unique(steps.without_failed(env, findings)), best.auto(env, stored)
    step = steps.words(steps.after_check(env, found, names))
    pick = best.current(env._replace(bench=ranking.by_shape(stored)))
    return BenchReport(
        ok, found, results.Fingerprint.of(env).label, tuple(measured), chosen, step, pick.backend, pick.why
    )


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    word = text.strip().lower()
    if word in SHAPES:
        return word, SHAPES[word]
    if not re.fullmatch(r"([1-9][0-9]{0,8}\s*[,x]\s*){3}[1-9][0-9]{0,3}", word):
        hint = suggestion(word, SHAPES) or f"; use {', '.join(SHAPES)}, or BATCH,TOKENS,HEADS,HEAD_SIZE"
        raise bad_input(f"unknown shape {shorten(text, 60)!r}{hint}")
    batch, tokens, heads, size = map(int, re.split("[,x]", word))
    if batch * tokens * heads * size > _MAX_ELEMENTS:
        raise bad_input(f"the shape {word} has more than the limit of {_MAX_ELEMENTS:,} elements")
    return f"{batch}x{tokens}x{heads}x{size}", (batch, tokens, heads, size)


def _time(
    env: Environment,
    jobs: list[dict[str, Any]],
    payload: dict[str, Any],
    findings: list[Finding],
    progress: Progress | None,
) -> list[Timing]:
    def on_event(event: Event) -> None:
        if progress and "progress" in event:
            progress(*event["progress"])

    while jobs:
        events, result = complete(
            start(env.python.executable, "selftest.numerics:time_backends"), {**payload, "jobs": jobs}, on_event
        )
        if any("finished" in event for event in events):
            break
        # Time the rest again without it: times from different processes cannot be compared.
        last = next(
            (e for e in reversed(events) if "backend" in e), {"backend": jobs[0]["backend"], "doing": "starting"}
        )
        findings.append(runner.death(runner.Activity.of(last), result))
        jobs = [job for job in jobs if job["backend"] != last["backend"]]
    else:
        return []
    for event in (event for event in events if "skipped" in event):
        findings.append(
            note("call-unsupported", f"{event['skipped']} was left out on {event['shape']}: {event['why']}")
        )
    timings = [from_json(Timing, event["timing"]) for event in events if "timing" in event]
    native = {timing.shape: timing.median_ms for timing in timings if timing.backend == "native"}
    return [
        timing._replace(
            speedup=native[timing.shape] / timing.median_ms if timing.shape in native else None,
            build=results.key(env, timing.backend),
        )
        for timing in timings
    ]
