"""The commands that read one file: explain and inspect."""

from __future__ import annotations

import sys
from typing import Any

import click

from kerneldoctor.cli import options, output
from kerneldoctor.cli.output import item, wrapped
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.report import InspectReport
from kerneldoctor.rules import apps, multigpu


@click.command("explain")
@click.argument("file", default="-", metavar="[FILE | -]")
@click.option("--local", is_flag=True, help="The text is from this machine: take the facts from here.")
@options.machine
@options.printing
def explain_command(file: str, **given: Any) -> None:
    """Name the cause behind a pasted error or report.

    Reads FILE, or standard input. This machine is checked only with --local or --python.
    """
    from kerneldoctor.api.explaining import explain_file

    if file == "-" and output.can_ask():
        end = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
        wrapped(f"Paste the error and any environment report, then press {end}.", err=True)
    report = explain_file(file, **given)

    def show(_: object) -> None:
        if facts := _facts(report.environment):
            item("note", facts, label="Judged for: ")
        output.findings(report.findings)

    output.finish(report, show)


def _facts(env: Environment) -> list[str]:
    python, driver = env.python, env.hardware.driver
    machine = [
        None if apps.dispatches(env) else apps.spec(env).title,
        python.os,
        python.version and f"Python {python.version}",
        env.gpu and multigpu.label(env),
        driver and f"driver {driver}",
    ]
    packages = (f"{name} {package.version}" for name, package in env.packages.items() if not name.startswith("nvidia"))
    return [fact for fact in (*machine, *packages) if fact]


@click.command("inspect")
@click.argument("wheel", type=click.Path())
@options.machine
@options.printing
def inspect_command(wheel: str, **given: Any) -> None:
    """Say whether a wheel file fits this machine."""
    from kerneldoctor.api.inspecting import inspect

    output.finish(inspect(wheel, **given), _show_wheel)


def _show_wheel(report: InspectReport) -> None:
    package = report.package
    if package:
        item("note", "" if package.extensions else " (no compiled code)", label=f"{package.name} {package.version}")
        for extension in package.extensions:
            code = "unknown" if extension.gpu_code is None else " ".join(extension.gpu_code) or "none"
            facts = f"{extension.torch_symbols} torch symbols, GPU code: {code}"
            wrapped(f"{extension.path}: {'unreadable' if extension.unreadable else facts}", "  ", hang=4)
    output.findings(report.findings)
    if report.ok:
        unsure = any(finding.code in ("unknown", "no-gpu") for finding in report.findings)
        item("ready", "Nothing in the file rules it out" + ", though not all of it could be judged" * unsure + ".")
        item("note", "Nothing was run, and it can still fail to load. An install tests it first.")
        output.next_step(report.next)
    else:
        item("error", "It does not fit (read from the file; nothing was run).")
