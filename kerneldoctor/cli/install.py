"""`kerneldoctor install`."""

from __future__ import annotations

from collections.abc import Sequence

import click

from kerneldoctor.api.installing import install
from kerneldoctor.cli import options, output, terminal
from kerneldoctor.cli.output import say
from kerneldoctor.model.plan import HEADERS, Step
from kerneldoctor.model.report import InstallReport
from kerneldoctor.workflow.planning import Proposal


@click.command()
@options.backends(required=False)
@options.exact
@click.option("--dry-run", is_flag=True, help="Show the plan and change nothing.")
@options.yes
@options.sources
@options.python
@options.gpu
@options.as_json
def command(
    backends: tuple[str, ...],
    exact: bool,
    dry_run: bool,
    yes: bool,
    sources: tuple[str, ...],
    find_links: tuple[str, ...],
    no_index: bool,
    python: str | None,
    gpu: str | None,
    as_json: bool,
) -> None:
    """Install the best kernel for this GPU, or those named, without touching torch."""

    def confirm(proposal: Proposal) -> bool:
        _show_plan(proposal.steps, proposal.hub, proposal.why, err=True)
        if not yes:
            output.findings((f for f in proposal.plan.findings if f.severity == "warning"), err=True)
        return yes or terminal.ask("Install?")

    with terminal.narrating() as progress:
        report = install(
            *backends,
            exact=exact,
            dry_run=dry_run,
            python=python,
            gpu=gpu,
            sources=sources,
            find_links=find_links,
            no_index=no_index,
            confirm=confirm,
            consent=None if yes else terminal.consent,
            progress=progress,
        )
    output.finish(report, as_json, lambda: _show(report, dry_run=dry_run))


def _show_plan(steps: Sequence[Step], hub: Sequence[str], why: str | None, *, err: bool = False) -> None:
    say(("Plan", "bold"), " (wheels only, no dependency resolution; every other package stays as it is):", err=err)
    say(f"  {why}", err=err)
    for step in steps:
        change = f"replace {step.name} {step.replaces} with" if step.replaces else f"add {step.name}"
        say(f"  {change} {step.version}, from {step.source}\n    {step.url}\n    sha256 {step.sha256}", err=err)
        if step.name == HEADERS:
            say(
                "    Python's own include and libs folders, which triton compiles with; they go beside python.exe",
                err=err,
            )
    for build in hub:
        say(f"  download {build}", err=err)


def _show(report: InstallReport, *, dry_run: bool) -> None:
    output.findings(report.findings)
    names = ", ".join(verdict.name for verdict in report.backends)
    if not report.ok:
        say(("Installed, but not ready." if report.changed else "Nothing was changed.", "bold"))
    elif report.best == "native":
        say((f"Nothing to install: {report.why}.", "bold"))
    elif report.changed:
        ran = all(verdict.evidence == "ran" for verdict in report.backends)
        done = ", ".join([*(f"{step.name} {step.version}" for step in report.steps), *report.hub])
        proof = "it ran on this GPU and its output is correct" if ran else "it loads; no kernel was run"
        say((f"Installed {done}.", "bold"), f" Ready: {names} ({proof}).")
    elif dry_run and (report.steps or report.hub):
        _show_plan(report.steps, report.hub, report.why)
        say("Dry run: nothing was changed.")
    else:
        say(f"Already working: {names}. Nothing to do.")
        if report.best:
            say(f"{report.why}.")
    output.use(report)
