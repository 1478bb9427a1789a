"""`kerneldoctor trust`."""

from __future__ import annotations

import click

from kerneldoctor.api.trusting import Offer, TrustReport, trust
from kerneldoctor.cli import options, output, terminal
from kerneldoctor.cli.output import say

_FILES_SHOWN = 40


@click.command()
@click.argument("repo", required=False, metavar="[REPO[@REVISION]]")
@click.option("--revoke", is_flag=True, help="Withdraw the consent for REPO.")
@options.yes
@options.python
@options.as_json
def command(repo: str | None, revoke: bool, yes: bool, python: str | None, as_json: bool) -> None:
    """List, grant or withdraw consent for a Hub kernel."""

    def confirm(offer: Offer) -> bool:
        standing = "marked as trusted" if offer.publisher_trusted else "not marked as trusted"
        say(f"Repository  {offer.repo}\nPublisher   {offer.publisher}, {standing} on the Hub", err=True)
        say(f"Commit      {offer.commit}", err=True)
        # Every build repeats the same files, so each is named once.
        builds = {path.split("/")[1] for path in offer.files if path.startswith("build/") and path.count("/") > 1}
        files = sorted({path.split("/", 2)[-1] for path in offer.files if path.startswith("build/")})
        say(f"Files       {len(offer.files)}, in {len(builds)} builds of:", err=True)
        for name in [*files[:_FILES_SHOWN], *([f"and {len(files) - _FILES_SHOWN} more"] * (len(files) > _FILES_SHOWN))]:
            say(f"  {name}", err=True)
        return yes or terminal.ask("This code will run with your rights. Trust this commit?")

    report = trust(repo, revoke=revoke, python=python, confirm=confirm)
    output.finish(report, as_json, lambda: _show(report))


def _show(report: TrustReport) -> None:
    output.findings(report.findings)
    say("Trusted:" if report.grants else "No Hub kernel has a grant.")
    for grant in report.grants:
        say(f"  {grant.repo}@{grant.commit}  ({grant.granted})")
    output.next_step(report.next)
