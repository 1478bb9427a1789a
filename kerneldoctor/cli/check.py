"""`kerneldoctor check`."""

from __future__ import annotations

import json
import os
import signal
import sys
from typing import NoReturn

import click

from kerneldoctor.api.checking import check, check_cluster, is_refused
from kerneldoctor.cli import options, output, overview
from kerneldoctor.core.errors import bad_input
from kerneldoctor.core.report import GroupedReport, document


@click.command()
@options.backends(required=False)
@click.option("--run", is_flag=True, help="Also execute each ready backend and compare it with a reference.")
@click.option("--all", "show_all", is_flag=True, help="List every backend, with every finding.")
@click.option("--markdown", is_flag=True, help="Print Markdown for a bug report, without user or host names.")
@click.option(
    "--replay",
    multiple=True,
    metavar="FILE...",
    help="Judge a saved `check --json` instead of this machine. Several, or a folder of them, are compared.",
)
@click.option(
    "--cluster",
    is_flag=True,
    help="Check every rank of a job, and print one report. Start it with srun, or torchrun ... -m -- kerneldoctor.",
)
@options.python
@options.gpu
@options.app
@options.as_json
def command(
    backends: tuple[str, ...],
    run: bool,
    show_all: bool,
    markdown: bool,
    replay: tuple[str, ...],
    cluster: bool,
    python: str | None,
    gpu: str | None,
    app: str | None,
    as_json: bool,
) -> None:
    """Say which kernel is best here, what is broken, and what to do next."""
    if markdown and as_json:
        raise bad_input("choose one of --json and --markdown")
    if replay:  # the shell turns `--replay *.json` into one value and many arguments
        replay += tuple(filter(_is_path, backends))
        backends = tuple(word for word in backends if not _is_path(word))
    if markdown and (cluster or len(replay) > 1 or any(map(os.path.isdir, replay))):
        raise bad_input("--markdown describes one machine, without its name", "Use --json, or check one by itself.")
    if cluster and not replay:
        _as_rank(backends, run=run, python=python, gpu=gpu, app=app, as_json=as_json, show_all=show_all)
    if run:
        from kerneldoctor.cli.terminal import narrating

        with narrating():
            report = check(*backends, run=True, python=python, gpu=gpu, app=app, replay=replay or None)
    else:
        report = check(*backends, python=python, gpu=gpu, app=app, replay=replay or None, cluster=cluster)
    if isinstance(report, GroupedReport):
        from kerneldoctor.cli import groups

        output.finish(report, as_json, lambda: groups.show(report, of_ranks=False, show_all=show_all))
    shown = overview.for_app(report, named=bool(backends))
    if markdown:
        from kerneldoctor.cli.markdown import render

        output.finish(report, False, lambda: output.say(render(shown)))
    output.finish(report, as_json, lambda: overview.show(shown, named=bool(backends), show_all=show_all, run=run))


def _is_path(word: str) -> bool:
    """No backend's name has a dot or a slash."""
    return word == "-" or any(sign in word for sign in "./\\") or os.path.isfile(word)


def _as_rank(
    backends: tuple[str, ...],
    *,
    run: bool,
    python: str | None,
    gpu: str | None,
    app: str | None,
    as_json: bool,
    show_all: bool,
) -> NoReturn:
    from kerneldoctor.cli import groups
    from kerneldoctor.cli.terminal import narrating

    def show(report: GroupedReport) -> None:
        if as_json:
            click.echo(json.dumps(document(report), indent=2))
        else:
            groups.show(report, of_ranks=True, show_all=show_all)

    with narrating():
        # torchrun signals the other ranks as soon as one exits with a failure. They are to keep their status.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        report = check_cluster(backends, show, run=run, python=python, gpu=gpu, app=app)
    status = 0 if report.ok else 1
    sys.stdout.flush()
    os._exit(2 if is_refused(report) else status)  # a thread that is stuck in torch would abort an orderly exit
