"""`check` over many ranks or saved reports, for a person: the odd ones first."""

from __future__ import annotations

from collections.abc import Sequence

from kerneldoctor.cli import output
from kerneldoctor.cli.output import say
from kerneldoctor.core.report import Group, GroupedReport
from kerneldoctor.core.text import listing
from kerneldoctor.rules.groups import ABSENT, ASSUMED


def show(report: GroupedReport, *, of_ranks: bool, show_all: bool) -> None:
    """`of_ranks` is false for saved reports, which are named by their files."""
    usual = report.groups[-1]
    for group in report.groups:
        _heading(group, of_ranks=of_ranks, whole=show_all or group is not usual or not group.ok)
        if group is usual:
            _usual(group)
        else:
            _differences(group, usual)
        if show_all:
            for name, status in group.backends.items():
                say(f"  {name}: ", (status, output.COLOURS.get(status)))
        output.findings([item for item in group.findings if show_all or item.severity != "note"], indent="  ")
        if group.next and not report.next:
            say("  Next, there: ", (output.command(group.next), "bold"))
        say()
    _close(report, "rank" if of_ranks else "report")


def _heading(group: Group, *, of_ranks: bool, whole: bool) -> None:
    names = ", ".join(group.hosts) if whole else listing(group.hosts)
    if of_ranks:
        ranks = f"{'rank' if len(group.ranks) == 1 else 'ranks'} {_spans(group.ranks)}"
        names = f"{ranks} on {names}" if names else ranks
    say(("ok      ", "green") if group.ok else ("FAILED  ", "red"), (names, "bold"))


def _spans(ranks: Sequence[int]) -> str:
    """As in "0-3, 6"."""
    spans: list[list[int]] = []
    for rank in ranks:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def _usual(group: Group) -> None:
    for name, value in group.facts.items():
        say(f"  {name}: {value}")
    ready = [name for name, status in group.backends.items() if status == "ready"]
    if ready:
        say(f"  ready: {listing(ready)}")


def _differences(group: Group, usual: Group) -> None:
    for name, value in group.differs.items():
        say(f"  {name}: ", (value, "yellow"), f", against {usual.facts.get(name, ABSENT)}")
    changed: dict[str, list[str]] = {}
    for name, status in group.backends.items():
        if status != usual.backends.get(name):
            changed.setdefault(status, []).append(name)
    for label, names in changed.items():
        say("  ", (label, output.COLOURS.get(label)), f" here: {listing(names, 4)}")


def _close(report: GroupedReport, noun: str) -> None:
    total = sum(len(group.ranks) for group in report.groups)
    passed = sum(len(group.ranks) for group in report.groups if group.ok)
    ran = sum(len(group.ranks) for group in report.groups if group.ran)
    basis = f"kernels really ran on {ran}" if ran else "read from files; no kernel was run"
    if any(group.ran and group.facts.get("GPU", "").endswith(ASSUMED) for group in report.groups):
        basis = f"kernels ran on {ran}, under an assumed GPU"
    likeness = "all alike" if len(report.groups) == 1 else f"in {len(report.groups)} groups"
    say((f"{passed} of {total} {noun}{'' if total == 1 else 's'} ok", "bold"), f", {likeness} ({basis}).")
    if report.next:
        say("Next, on each machine: ", (output.command(report.next), "bold"))
