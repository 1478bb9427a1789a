"""`kerneldoctor download`."""

from __future__ import annotations

import click

from kerneldoctor.api.downloading import download
from kerneldoctor.cli import options, output, terminal


@click.command()
@options.backends(required=True)
@click.option("--dest", required=True, metavar="DIR", help="Where the wheels and requirements.txt go.")
@options.exact
@options.yes
@options.sources
@options.python
@options.gpu
@options.app
@options.as_json
def command(
    backends: tuple[str, ...],
    dest: str,
    exact: bool,
    yes: bool,
    sources: tuple[str, ...],
    find_links: tuple[str, ...],
    no_index: bool,
    python: str | None,
    gpu: str | None,
    app: str | None,
    as_json: bool,
) -> None:
    """Fetch the wheels and a hash-pinned requirements file."""
    with terminal.narrating() as progress:
        report = download(
            *backends,
            dest=dest,
            exact=exact,
            python=python,
            gpu=gpu,
            app=app,
            sources=sources,
            find_links=find_links,
            no_index=no_index,
            consent=None if yes else terminal.consent,
            progress=progress,
        )

    def show() -> None:
        output.findings(report.findings)
        for step in report.steps:
            output.say(f"Saved {step.name} {step.version}, from {step.source}")
        if not report.steps:
            output.say(("Nothing was saved.", "bold"))
        if report.requirements:
            words = ["pip", "install", "--no-deps", "--require-hashes", "-r", report.requirements]
            output.say("Install with: ", (output.command(words), "bold"))
        if report.pins:
            output.say(f"An app's own requirements can include {report.pins}; give pip its folder with --find-links.")

    output.finish(report, as_json, show)
