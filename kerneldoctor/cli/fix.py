"""`kerneldoctor fix`."""

from __future__ import annotations

import click

from kerneldoctor.api.fixing import fix
from kerneldoctor.cli import options, output, plans, terminal
from kerneldoctor.cli.output import say
from kerneldoctor.core.report import InstallReport


@click.command()
@options.dry_run
@options.yes
@options.sources
@options.python
@options.gpu
@options.app
@options.as_json
def command(
    dry_run: bool,
    yes: bool,
    sources: tuple[str, ...],
    find_links: tuple[str, ...],
    no_index: bool,
    python: str | None,
    gpu: str | None,
    app: str | None,
    as_json: bool,
) -> None:
    """Replace or remove the kernels that are broken, and add what they lack."""
    with terminal.narrating() as progress:
        report = fix(
            dry_run=dry_run,
            python=python,
            gpu=gpu,
            app=app,
            sources=sources,
            find_links=find_links,
            no_index=no_index,
            confirm=plans.confirmation("Go ahead?", yes=yes),
            consent=None if yes else terminal.consent,
            progress=progress,
            approve=terminal.approval(yes=yes),
        )
    output.finish(report, as_json, lambda: _show(report, dry_run=dry_run))


def _show(report: InstallReport, *, dry_run: bool) -> None:
    output.findings(report.findings)
    if report.changed:
        plans.show_done(report)
        say("`undo` takes this back." if report.ok else "What is left is not for kerneldoctor to change; see above.")
    elif dry_run and (report.steps or report.hub or report.removed):
        plans.show_dry_run(report)
    else:
        say(("Nothing is broken." if report.ok else "Nothing was changed.", "bold"))
    output.next_step(report.next)
    output.use(report)
