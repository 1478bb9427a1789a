"""`kerneldoctor check`."""

from __future__ import annotations

import click

from kerneldoctor.api.checking import check
from kerneldoctor.cli import options, output, overview
from kerneldoctor.errors import bad_input


@click.command()
@options.backends(required=False)
@click.option("--run", is_flag=True, help="Also execute each ready backend and compare it with a reference.")
@click.option("--all", "show_all", is_flag=True, help="List every backend, with every finding.")
@click.option("--markdown", is_flag=True, help="Print Markdown for a bug report, without user or host names.")
@click.option("--replay", metavar="FILE", help="Judge a saved `check --json` instead of this machine.")
@options.python
@options.gpu
@options.app
@options.as_json
def command(
    backends: tuple[str, ...],
    run: bool,
    show_all: bool,
    markdown: bool,
    replay: str | None,
    python: str | None,
    gpu: str | None,
    app: str | None,
    as_json: bool,
) -> None:
    """Say which kernel is best here, what is broken, and what to do next."""
    if markdown and as_json:
        raise bad_input("choose one of --json and --markdown")
    if run:
        from kerneldoctor.cli.terminal import narrating

        with narrating():
            report = check(*backends, run=True, python=python, gpu=gpu, app=app, replay=replay)
    else:
        report = check(*backends, python=python, gpu=gpu, app=app, replay=replay)
    shown = overview.for_app(report, named=bool(backends))
    if markdown:
        from kerneldoctor.cli.markdown import render

        output.finish(report, False, lambda: output.say(render(shown)))
    output.finish(report, as_json, lambda: overview.show(shown, named=bool(backends), show_all=show_all, run=run))
