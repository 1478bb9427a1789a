"""`kerneldoctor undo`."""

from __future__ import annotations

import click

from kerneldoctor.api.undoing import undo
from kerneldoctor.cli import options, output, terminal


@click.command()
@click.option("--yes", "-y", is_flag=True, hidden=True, expose_value=False)  # it never asks; scripts pass this by habit
@options.python
@options.as_json
def command(python: str | None, as_json: bool) -> None:
    """Take back the last install, fix or uninstall."""
    with terminal.narrating():
        report = undo(python=python)

    def show() -> None:
        output.findings(report.findings)
        for verb, names in (("Removed", report.removed), ("Restored", report.restored)):
            if names:
                output.say(f"{verb} {', '.join(names)}.")

    output.finish(report, as_json, show)
