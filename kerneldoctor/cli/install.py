"""The commands that fetch or change something: install, fix, uninstall, undo, download and trust."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

import click

from kerneldoctor.api.downloading import download
from kerneldoctor.api.installing import fix, install, undo, uninstall
from kerneldoctor.api.trusting import TrustReport, trust
from kerneldoctor.catalogue.types import SourceSpec
from kerneldoctor.cli import options, output
from kerneldoctor.cli.output import is_verbose, item, say, wrapped
from kerneldoctor.core.finding import CODES
from kerneldoctor.core.plan import HEADERS, NODE, Step
from kerneldoctor.core.report import DownloadReport, InstallReport, UndoReport
from kerneldoctor.core.text import shorten
from kerneldoctor.hub.trust import Offer
from kerneldoctor.installer.proposal import Proposal

_FILES_SHOWN = 40
_MISFITS = ("no-wheel", "wheel-tag-mismatch", *CODES["binary"].split())


@click.command("install")
@options.backends(required=False)
@options.exact
@click.option("--upgrade", "-U", is_flag=True, help="Also replace a build that works, if a later release fits.")
@options.dry_run
@options.yes
@options.sources
@options.machine
@options.printing
def install_command(backends: tuple[str, ...], yes: bool, dry_run: bool, **given: Any) -> None:
    """Install the best kernel for this GPU, or those named.

    torch is never changed. A BACKEND may also be NAME==VERSION, or a wheel file.
    """
    questions = _Questions("Install?", yes=yes, dry_run=dry_run)
    with output.showing_progress() as progress:
        vouch = None if yes else _confirm_trust
        report = install(*backends, dry_run=dry_run, progress=progress, vouch=vouch, **questions.callbacks(), **given)
    output.finish(report, lambda report: _show_install(report, dry_run=dry_run))


def _show_install(report: InstallReport, *, dry_run: bool) -> None:
    # Once there is a kernel, the wheels that did not fit are detail.
    is_brief = report.ok and report.best != "native" and not is_verbose()
    output.findings(f for f in report.findings if not (is_brief and f.severity == "note" and f.code in _MISFITS))
    is_plan = report.ok and dry_run and bool(report.steps or report.hub)
    if not report.ok:
        item("error", "Installed, but not ready." if report.changed else "Nothing was changed.")
    elif report.best == "native":
        item("note", "Nothing to install." if report.gpus else f"Nothing to install: {report.why}.")
    elif report.changed:
        _show_changes(report)
    elif is_plan:
        _show_plan(report)
    else:
        names = ", ".join(verdict.name for verdict in report.backends)
        item("ready", f"Already working: {names}." + ("" if report.next else " Nothing to do."))
        if report.best and not report.gpus:
            item("note", f"{report.why}.")
    if report.ok and not is_plan:  # else the plan has said it
        for row in report.gpus:
            item("note", f"{row.why}.")
    _close(report, is_plan=is_plan)


def _close(report: InstallReport, *, is_plan: bool) -> None:
    """How to use the kernel, and how to get further."""
    if report.ok and not is_plan and (report.use or any(row.use for row in report.gpus)):
        output.use(report)
    output.next_step(report.next)


@click.command("fix")
@options.dry_run
@options.yes
@options.sources
@options.machine
@options.printing
def fix_command(yes: bool, dry_run: bool, **given: Any) -> None:
    """Repair, replace or remove the kernels that are broken."""
    questions = _Questions("Go ahead?", yes=yes, dry_run=dry_run)
    with output.showing_progress() as progress:
        report = fix(dry_run=dry_run, progress=progress, **questions.callbacks(), **given)
    output.finish(report, lambda report: _show_fix(report, dry_run=dry_run))


def _show_fix(report: InstallReport, *, dry_run: bool) -> None:
    output.findings(report.findings)
    is_plan = dry_run and bool(report.steps or report.hub or report.removed)
    if report.changed:
        _show_changes(report)
        if report.ok:
            item("note", "`undo` takes this back.")
        else:
            item("error", "kerneldoctor cannot fix the rest; see above.")
    elif is_plan:
        _show_plan(report)
    elif report.ok:
        warned = any(finding.severity == "warning" for finding in report.findings)
        item(*(("note", "Nothing was changed; see the warning.") if warned else ("ready", "Nothing is broken.")))
    else:
        item("error", "Nothing was changed.")
    _close(report, is_plan=is_plan)


@click.command("uninstall")
@options.backends(required=True)
@options.dry_run
@options.yes
@options.machine
@options.printing
def uninstall_command(backends: tuple[str, ...], yes: bool, dry_run: bool, **given: Any) -> None:
    """Remove kernel packages; undo brings them back."""

    def show(report: InstallReport) -> None:
        output.findings(report.findings)
        if report.changed:
            _show_changes(report)
        elif dry_run and report.removed:
            _show_plan(report)
        else:
            item("note" if report.ok else "error", "Nothing was changed.")

    confirm = _Questions("Remove?", yes=yes, dry_run=dry_run).confirm
    output.finish(uninstall(*backends, dry_run=dry_run, confirm=confirm, **given), show)


@click.command("undo")
@click.option("--yes", "-y", is_flag=True, hidden=True, expose_value=False)  # it never asks; scripts pass this by habit
@options.python
@options.printing
def undo_command(python: str | None) -> None:
    """Take back the last install, fix or uninstall."""

    def show(report: UndoReport) -> None:
        output.findings(report.findings)
        for verb, names in (("Removed", report.removed), ("Restored", report.restored)):
            if names:
                item("ready", f"{verb} {', '.join(names)}.")

    with output.showing_progress():
        report = undo(python=python)
    output.finish(report, show)


@click.command("download")
@options.backends(required=True)
@click.option("--dest", required=True, metavar="DIR", help="Where the wheels, Hub kernels and requirements.txt go.")
@click.option("--replay", multiple=True, metavar="FILE", help="Choose for the machine of this saved `check --json`.")
@options.exact
@options.yes
@options.sources
@options.machine
@options.printing
def download_command(backends: tuple[str, ...], replay: tuple[str, ...], yes: bool, **given: Any) -> None:
    """Save kernels for a machine that has no network.

    It saves the wheels, the Hub kernels and a requirements file with hashes.
    """
    consent = None if yes else _ask_consent
    with output.showing_progress() as progress:
        report = download(*backends, replay=replay or None, consent=consent, progress=progress, **given)
    output.finish(report, _show_download)


def _show_download(report: DownloadReport) -> None:
    output.findings(report.findings)
    for saved in (*(f"{step.name} {step.version}, from {step.source}" for step in report.steps), *report.hub):
        item("ready", f"Saved {saved}")
    if not report.steps and not report.hub:
        item("note" if report.ok else "error", "Nothing was saved.")
    if report.pins and is_verbose():
        item("note", f"An app's own requirements can include {report.pins}; give pip its folder with --find-links.")
    if report.on_target:
        wrapped("On the target, with the path that the folder has there:")
    for line in report.on_target:
        say("  ", (line, "bold"))
    if report.requirements and not report.hub:  # pip cannot install a Hub kernel
        words = ["pip", "install", "--no-deps", "--require-hashes", "-r", report.requirements]
        say("Or with pip alone: ", (output.command(words), "bold"))
    output.next_step(report.next)


@click.command("trust")
@click.argument("repo", required=False, metavar="[REPO[@REVISION]]")
@click.option("--revoke", is_flag=True, help="Withdraw the consent for REPO.")
@click.option("--find-links", multiple=True, metavar="DIR", help="Grant what `download` saved there; needs no network.")
@options.yes
@options.python
@options.printing
def trust_command(repo: str | None, yes: bool, **given: Any) -> None:
    """List, grant or withdraw consent for a Hub kernel."""

    def confirm(offer: Offer) -> bool:
        _show_offer(offer)
        return yes or _ask_trust()

    def show(report: TrustReport) -> None:
        output.findings(report.findings)
        for grant in report.grants:
            item("ready", [f"Trusted: {grant.repo}@{grant.commit}", f"since {grant.granted}"])
        if not report.grants:
            item("note", "No Hub kernel has a grant.")
        output.next_step(report.next)

    output.finish(trust(repo, confirm=confirm, **given), show)


# Plans


def _show_plan(plan: Proposal | InstallReport) -> None:
    """Every change, and where each wheel comes from. A proposal goes to stderr; a report is that of a dry run."""
    err = isinstance(plan, Proposal)
    for line in (plan.why or "").splitlines():
        item("note", line, err=err)
    say(("Plan", "bold"), " (no other package changes):", err=err)
    for label in plan.removed:
        item("remove", f"remove {label}", indent=2, err=err)
    for step in plan.steps:
        change = f"replace {step.name} {step.replaces} with" if step.replaces else f"add {step.name}"
        item("add", f"{change} {step.version}, from {step.source}", indent=2, err=err)
        if step.name == HEADERS:
            wrapped("Python's include and libs folders, which triton needs; they go beside python.exe", "    ", err=err)
        if step.name == NODE:
            wrapped("one small file in custom_nodes; the node runs the kernel and checks its output", "    ", err=err)
        if is_verbose():
            say(f"    {step.url}\n    sha256 {step.sha256}", err=err)
    for build in plan.hub:
        item("add", f"download {build}", indent=2, err=err)
    if isinstance(plan, Proposal):
        output.findings_ahead(plan.remarks)  # a report has them among its findings
    else:
        say("Dry run: nothing was changed.")


def _show_changes(report: InstallReport) -> None:
    """What was changed, and how far each kernel was tested."""
    if report.removed:
        item("ready", f"Removed {', '.join(report.removed)}.")
    added = [*(f"{step.name} {step.version}" for step in report.steps), *report.hub]
    ready = [verdict for verdict in report.backends if verdict.status == "ready"]
    if added:
        item("ready", f"Installed {', '.join(added)}.")
    if ready and (report.hub or any(step.name != NODE for step in report.steps)):
        ran = all(verdict.evidence == "ran" for verdict in ready)
        tested = "it ran on this GPU and its output is correct" if ran else "it loads; no kernel was run"
        item("ready", f"Ready: {', '.join(verdict.name for verdict in ready)} ({tested}).")


# Questions


class _Questions:
    """The one question about a change. Where a large download comes first, it is asked then."""

    def __init__(self, question: str, *, yes: bool, dry_run: bool) -> None:
        self._question, self._yes, self._dry_run = question, yes, dry_run
        self._agreed = ""  # the label of the wheel that may be installed

    def callbacks(self) -> dict[str, Any]:
        """As `install` and `fix` take them."""
        if self._yes or not output.can_ask():
            return {"confirm": self.confirm}
        return {"confirm": self.confirm, "approve": self.approve, "consent": _ask_consent}

    def approve(self, label: str, size: int) -> bool:
        """Only the wheel itself shows whether it fits."""
        item("note", f"{shorten(label)} is {size / 1e6:.0f} MB.", err=True)
        if not output.ask("Download it, to test its fit?" if self._dry_run else "Download and install it, if it fits?"):
            return False
        self._agreed = label
        return True

    def confirm(self, proposal: Proposal) -> bool:
        """A plan that does more than add the agreed wheel is asked about anew."""
        _show_plan(proposal)
        if self._yes or proposal.repeats:
            return True
        warnings = [finding for finding in proposal.plan.findings if finding.severity == "warning"]
        output.findings_ahead(warnings)
        agreed, self._agreed = self._agreed, ""
        does_more = warnings or proposal.removed or proposal.hub or proposal.remarks or len(proposal.steps) != 1
        return (not does_more and _only_adds(proposal.steps[0], agreed)) or output.ask(self._question)


def _only_adds(step: Step, label: str) -> bool:
    filename = unquote(urlsplit(step.url).path).rpartition("/")[2]
    return bool(label) and not step.replaces and label in (filename, f"{step.name} {step.version}")


def _ask_consent(package: str, publishers: Sequence[SourceSpec]) -> list[SourceSpec]:
    """One question for all the third parties. With no terminal, none is allowed."""
    if not output.can_ask():
        return []
    item("warning", f"No official source has a {package} wheel that fits. These third parties publish some:", err=True)
    for source in publishers:
        item("note", f"{source.publisher} (--source {source.name})", indent=2, err=True)
    return list(publishers) if output.ask("Allow wheels from these third parties?") else []


def _confirm_trust(offer: Offer) -> bool:
    """For an install. With no terminal, the answer is no."""
    if output.can_ask():
        _show_offer(offer)
    return _ask_trust()


def _ask_trust() -> bool:
    return output.ask("This code will run with your rights. Trust this commit?")


def _show_offer(offer: Offer) -> None:
    """What a grant would allow: the publisher, the commit and the files."""
    say(f"Repository  {offer.repo}", err=True)
    wrapped(f"{offer.publisher}, {_standing(offer)}", "Publisher   ", err=True)
    say(f"Commit      {offer.commit}", err=True)
    if not offer.files:
        return
    # Every build repeats the same files, so each is named once.
    builds = {path.split("/")[1] for path in offer.files if path.startswith("build/") and path.count("/") > 1}
    files = sorted({path.split("/", 2)[-1] for path in offer.files if path.startswith("build/")})
    say(f"Files       {len(offer.files)}, in {len(builds)} builds of:", err=True)
    for name in files[:_FILES_SHOWN]:
        say(f"  {name}", err=True)
    if len(files) > _FILES_SHOWN:
        say(f"  and {len(files) - _FILES_SHOWN} more", err=True)


def _standing(offer: Offer) -> str:
    if offer.folder:
        return f"as {offer.folder} claims; a folder proves neither publisher nor commit"
    if not offer.files:
        return "of which nothing is known, since the Hub could not be asked"
    return "marked as trusted on the Hub" if offer.publisher_trusted else "not marked as trusted on the Hub"
