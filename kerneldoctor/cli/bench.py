"""`kerneldoctor bench`."""

from __future__ import annotations

from typing import Any

import click

from kerneldoctor import catalogue
from kerneldoctor.api.benching import SHAPES, bench
from kerneldoctor.cli import options, output
from kerneldoctor.cli.output import is_verbose, item, say, wrapped
from kerneldoctor.core.report import BenchReport, Timing
from kerneldoctor.rules import ranking

_BAR = 10


@click.command("bench")
@options.backends(required=False)
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    default=["flux"],
    metavar="SHAPE",
    help=f"{', '.join(SHAPES)}, or BATCH,TOKENS,HEADS,HEAD_SIZE. May be repeated. Default: flux.",
)
@click.option("--dtype", type=click.Choice(["bfloat16", "float16"]), default="bfloat16", show_default=True)
@click.option("--repeats", type=click.IntRange(3, 1000), default=15, show_default=True)
@options.machine
@options.printing
def bench_command(backends: tuple[str, ...], **given: Any) -> None:
    """Measure the speed and accuracy of each ready backend."""
    with output.showing_progress(unit=" rounds") as progress:
        report = bench(*backends, progress=progress, **given)
    output.finish(report, _show)


def _show(report: BenchReport) -> None:
    if report.setting:
        item("note", report.setting)
    for shape in dict.fromkeys(timing.shape for timing in report.results):
        _table(sorted((t for t in report.results if t.shape == shape), key=lambda timing: timing.median_ms))
    say()
    output.findings(report.findings)
    if report.results:
        for line in _on_quantised(report.results):
            item("note", line)
        item("ready", f"auto stands for {report.auto or 'native'}. It takes only exact backends.")
        item("ready", f"best starts from {report.best or 'native'}: {report.why}.")
        if is_verbose():
            item("note", "In an app, best also times every ready kernel on the model's own calls.")
    if not report.ok:
        item("error", "A backend that you named was not timed; see above." if report.results else "Nothing was timed.")
        output.next_step(report.next)


def _on_quantised(results: tuple[Timing, ...]) -> list[str]:
    """For each family of 8-bit kernels, whether it pays."""
    bench, lines = ranking.by_shape(results), []
    for name in dict.fromkeys(timing.backend for timing in results):
        spec = catalogue.backends().get(name)
        if spec is None or spec.bits != 8 or spec.sparse or spec.family != name:
            continue
        gains = []
        for shape, run in bench.items():
            exact = [time for other, time in run.items() if ranking.is_exact(other)]
            if name in run and exact and run[name].leads(min(exact)):
                gains.append(f"{min(exact).median_ms / run[name].median_ms:.2f}x on {shape}")
        if gains:
            lines.append(f"{name} (8-bit) beats every exact backend: {', '.join(gains)}. best uses it on such calls.")
        else:
            lines.append(f"{name} (8-bit) is no faster than an exact backend here. It gains most on long sequences.")
    return lines


def _table(rows: list[Timing]) -> None:
    first = rows[0]
    shrunk = ", shrunk for the CPU" if SHAPES.get(first.shape, first.dims) != first.dims else ""
    say()
    wrapped("{}: batch {}, {} tokens, {} heads of {}, ".format(first.shape, *first.dims) + first.dtype + shrunk)
    column = max(len("backend"), *(len(row.backend) for row in rows))
    detail = f" {'spread':>8} {'peak MiB':>9}" if is_verbose() else ""
    say(f"  {'backend':<{column}} {'ms':>9}{detail} {'error':>8} vs native")
    for row in rows:
        peak = "-" if row.peak_mib is None else f"{row.peak_mib:.0f}"
        detail = f" {row.spread_ms:8.3f} {peak:>9}" if is_verbose() else ""
        speedup = f"{row.speedup:.2f}x" if row.speedup else "-"
        bar = "" if is_verbose() else " " + "#" * max(1, round(_BAR * first.median_ms / row.median_ms))
        is_exact = getattr(catalogue.backends().get(row.backend), "exact", False)
        numbers = f"{row.median_ms:9.3f}{detail} {row.error:8.1e} {speedup:>9}"
        say(f"  {row.backend:<{column}} {numbers}", (bar, "green"), "" if is_exact else " inexact")
