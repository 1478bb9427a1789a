"""`kerneldoctor bench`."""

from __future__ import annotations

import click

from kerneldoctor import catalogue
from kerneldoctor.api.benching import SHAPES, bench
from kerneldoctor.cli import options, output, terminal
from kerneldoctor.cli.output import say
from kerneldoctor.core.report import BenchReport, Timing
from kerneldoctor.rules import ranking

_BAR = 20


@click.command()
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
@options.python
@options.gpu
@options.app
@options.as_json
def command(
    backends: tuple[str, ...],
    shapes: tuple[str, ...],
    dtype: str,
    repeats: int,
    python: str | None,
    gpu: str | None,
    app: str | None,
    as_json: bool,
) -> None:
    """Measure the speed and accuracy of each ready backend."""
    with terminal.narrating(unit=" rounds") as progress:
        report = bench(
            *backends, shapes=shapes, dtype=dtype, repeats=repeats, python=python, gpu=gpu, app=app, progress=progress
        )
    output.finish(report, as_json, lambda: _show(report))


def _show(report: BenchReport) -> None:
    say((report.setting, "bold"))
    for shape in dict.fromkeys(timing.shape for timing in report.results):
        _table(sorted((t for t in report.results if t.shape == shape), key=lambda timing: timing.median_ms))
    say()
    output.findings(report.findings)
    if report.results:
        say("auto stands for ", (report.auto or "native", "bold"), ". It never picks a quantised (*) backend.")
        say("best starts from ", (report.best or "native", "bold"), f": {report.why}.")
        say("In an app, best also times every ready kernel on the model's own calls.")
        for line in _on_quantised(report.results):
            say(line)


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
    say("\n{}: batch {}, {} tokens, {} heads of {}, ".format(first.shape, *first.dims), first.dtype, shrunk)
    column = max(len(row.backend) for row in rows) + 2
    say(f"  {'backend':<{column}} {'ms':>9} {'spread':>8} {'peak MiB':>9} {'error':>8}  speed-up over native")
    for row in rows:
        name = row.backend + ("" if getattr(catalogue.backends().get(row.backend), "exact", False) else "*")
        peak = "-" if row.peak_mib is None else f"{row.peak_mib:.0f}"
        speedup = f"{row.speedup:.2f}x" if row.speedup else "-"
        bar = "#" * max(1, round(_BAR * first.median_ms / row.median_ms))
        numbers = f"{row.median_ms:9.3f} {row.spread_ms:8.3f} {peak:>9} {row.error:8.1e}  {speedup:>6} "
        say(f"  {name:<{column}} {numbers}", (bar, "green"))
