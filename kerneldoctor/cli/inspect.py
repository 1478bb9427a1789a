"""`kerneldoctor inspect`."""

from __future__ import annotations

import click

from kerneldoctor.api.inspecting import inspect
from kerneldoctor.cli import options, output
from kerneldoctor.cli.output import say
from kerneldoctor.core.report import InspectReport


@click.command()
@click.argument("wheel", type=click.Path())
@options.python
@options.gpu
@options.app
@options.as_json
def command(wheel: str, python: str | None, gpu: str | None, app: str | None, as_json: bool) -> None:
    """Say whether anything in a wheel file rules it out here."""
    report = inspect(wheel, python=python, gpu=gpu, app=app)
    output.finish(report, as_json, lambda: _show(report))


def _show(report: InspectReport) -> None:
    package = report.package
    if package:
        say((f"{package.name} {package.version}", "bold"), "" if package.extensions else " (no compiled code)")
        for extension in package.extensions:
            code = "unknown" if extension.gpu_code is None else " ".join(extension.gpu_code) or "none"
            facts = f"{extension.torch_symbols} torch symbols, GPU code: {code}"
            say(f"  {extension.path}: {'unreadable' if extension.unreadable else facts}")
    output.findings(report.findings)
    if report.ok:
        unsure = any(finding.code in ("unknown", "no-gpu") for finding in report.findings)
        say(("Nothing in the file rules it out", "bold"), ", though not all of it could be judged" * unsure, ".")
        say("Nothing was run, and a wheel whose symbols match can still fail to load: only a test of it tells.")
    else:
        say(("It does not fit", "bold"), " (read from the file; nothing was run).")
    output.next_step(report.next if report.ok else None)
