"""`kerneldoctor explain`."""

from __future__ import annotations

import sys

import click

from kerneldoctor.cli import options, output
from kerneldoctor.core.environment import Environment
from kerneldoctor.rules import apps, multigpu


@click.command("explain")
@click.argument("file", default="-", metavar="[FILE | -]")
@click.option("--local", is_flag=True, help="The text is from this machine: take the facts from here.")
@options.python
@options.gpu
@options.app
@options.as_json
def command(file: str, local: bool, python: str | None, gpu: str | None, app: str | None, as_json: bool) -> None:
    """Name the cause behind a pasted error or environment report.

    Reads FILE, or standard input. This machine is looked at only with --local or --python.
    """
    from kerneldoctor.api.explaining import explain_file

    if file == "-" and sys.stdin and sys.stdin.isatty():
        end = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
        output.say(f"Paste the error and any environment report, then press {end}.", err=True)
    report = explain_file(file, local=local, python=python, gpu=gpu, app=app)

    def render() -> None:
        output.findings(report.findings)
        if facts := _facts(report.environment):
            output.say()
            output.say("Judged for: ", ", ".join(facts))

    output.finish(report, as_json, render)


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
