"""Shows and confirms the plan of `install`, `fix` or `uninstall`."""

from __future__ import annotations

from collections.abc import Callable

from kerneldoctor.cli import output, terminal
from kerneldoctor.cli.output import say
from kerneldoctor.core.plan import HEADERS
from kerneldoctor.core.report import InstallReport
from kerneldoctor.installer.proposal import Proposal


def confirmation(question: str, *, yes: bool) -> Callable[[Proposal], bool]:
    """The plan goes to stderr, so that stdout holds only the result."""

    def confirm(proposal: Proposal) -> bool:
        show(proposal, err=True)
        if not yes:
            output.ahead([finding for finding in proposal.plan.findings if finding.severity == "warning"])
        return yes or terminal.ask(question)

    return confirm


def show(plan: Proposal | InstallReport, *, err: bool = False) -> None:
    """Every change, with where each wheel comes from."""
    terms = "wheels only, no dependency resolution; " if plan.steps or plan.hub else ""
    say(("Plan", "bold"), f" ({terms}every other package stays as it is):", err=err)
    for line in (plan.why or "").splitlines():
        say(f"  {line}", err=err)
    for label in plan.removed:
        say(f"  remove {label}", err=err)
    for step in plan.steps:
        change = f"replace {step.name} {step.replaces} with" if step.replaces else f"add {step.name}"
        say(f"  {change} {step.version}, from {step.source}\n    {step.url}\n    sha256 {step.sha256}", err=err)
        if step.name == HEADERS:
            what = "Python's own include and libs folders, which triton compiles with; they go beside python.exe"
            say(f"    {what}", err=err)
    for build in plan.hub:
        say(f"  download {build}", err=err)
    for remark in plan.remarks if isinstance(plan, Proposal) else ():  # a report has them among its findings
        say(f"  {remark.message}", err=err)


def show_dry_run(report: InstallReport) -> None:
    """The plan as the result."""
    show(report)
    say("Dry run: nothing was changed.")


def show_done(report: InstallReport) -> None:
    """What was changed, and how far each kernel was proved."""
    if report.removed:
        say((f"Removed {', '.join(report.removed)}.", "bold"))
    added = ", ".join([*(f"{step.name} {step.version}" for step in report.steps), *report.hub])
    ready = [verdict for verdict in report.backends if verdict.status == "ready"]
    ran = all(verdict.evidence == "ran" for verdict in ready)
    proof = "it ran on this GPU and its output is correct" if ran else "it loads; no kernel was run"
    names = ", ".join(verdict.name for verdict in ready)
    if added:
        say((f"Installed {added}.", "bold"), f" Ready: {names} ({proof})." if ready else "")
