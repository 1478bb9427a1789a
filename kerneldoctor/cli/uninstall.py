"""`kerneldoctor uninstall`."""

from __future__ import annotations

import click

from kerneldoctor.api.uninstalling import uninstall
from kerneldoctor.cli import options, output, plans


@click.command()
@options.backends(required=True)
@options.dry_run
@options.yes
@options.python
@options.gpu
@options.app
@options.as_json
def command(
    backends: tuple[str, ...],
    dry_run: bool,
    yes: bool,
    python: str | None,
    gpu: str | None,
    app: str | None,
    as_json: bool,
) -> None:
    """Remove kernel packages, so that `undo` can bring them back."""
    confirm = plans.confirmation("Remove?", yes=yes)
    report = uninstall(*backends, dry_run=dry_run, python=python, gpu=gpu, app=app, confirm=confirm)

    def show() -> None:
        output.findings(report.findings)
        if report.changed:
            plans.show_done(report)
        elif dry_run and report.removed:
            plans.show_dry_run(report)
        else:
            output.say(("Nothing was changed.", "bold"))

    output.finish(report, as_json, show)
