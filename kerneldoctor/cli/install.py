"""`kerneldoctor install`."""

from __future__ import annotations

import click

from kerneldoctor.api.installing import install
from kerneldoctor.cli import offers, options, output, plans, terminal
from kerneldoctor.cli.output import say
from kerneldoctor.core.report import InstallReport


@click.command()
@options.backends(required=False)
@options.exact
@click.option("--upgrade", "-U", is_flag=True, help="Also replace a build that works, if a later release fits.")
@options.dry_run
@options.yes
@options.sources
@options.python
@options.gpu
@options.app
@options.as_json
def command(
    backends: tuple[str, ...],
    exact: bool,
    upgrade: bool,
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
    """Install the best kernel for this GPU, or those named, without touching torch.

    A BACKEND may also be NAME==VERSION, or a wheel file.
    """
    with terminal.narrating() as progress:
        report = install(
            *backends,
            exact=exact,
            upgrade=upgrade,
            dry_run=dry_run,
            python=python,
            gpu=gpu,
            app=app,
            sources=sources,
            find_links=find_links,
            no_index=no_index,
            confirm=plans.confirmation("Install?", yes=yes),
            consent=None if yes else terminal.consent,
            progress=progress,
            approve=terminal.approval(yes=yes),
            vouch=None if yes else offers.vouch,
        )
    output.finish(report, as_json, lambda: _show(report, dry_run=dry_run))


def _show(report: InstallReport, *, dry_run: bool) -> None:
    output.findings(report.findings)
    if not report.ok:
        say(("Installed, but not ready." if report.changed else "Nothing was changed.", "bold"))
    elif report.best == "native" and not report.gpus:
        say((f"Nothing to install: {report.why}.", "bold"))
    elif report.best == "native":
        say(("Nothing to install.", "bold"))
    elif report.changed:
        plans.show_done(report)
    elif dry_run and (report.steps or report.hub):
        plans.show_dry_run(report)
    else:
        say(f"Already working: {', '.join(verdict.name for verdict in report.backends)}. Nothing to do.")
        if report.best and not report.gpus:
            say(f"{report.why}.")
    if report.ok and not (dry_run and (report.steps or report.hub)):  # else the plan has said it
        for row in report.gpus:
            say(f"{row.why}.")
    output.next_step(report.next)
    output.use(report)
