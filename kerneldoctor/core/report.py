"""What the commands answer. Each is one JSON document."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from kerneldoctor.core.environment import Environment, Package
from kerneldoctor.core.finding import Finding, Status, Verdict
from kerneldoctor.core.plan import Rejection, Step
from kerneldoctor.core.serial import to_json

SCHEMA = 1


def document(report: object) -> dict[str, Any]:
    """The JSON document of any report, of a `Backend`, or of what applying one did."""
    content = to_json(report, commands=True)
    return {"schema": SCHEMA, **content, "next": content.get("next")}


class GpuReport(NamedTuple):
    """The answer for one GPU, where --gpu names several."""

    name: str
    arch: str
    ok: bool
    best: str | None = None
    why: str | None = None
    use: str | None = None
    backends: tuple[Verdict, ...] = ()


class CheckReport(NamedTuple):
    """The answer of `check`."""

    ok: bool
    findings: tuple[Finding, ...]  # all of them, root causes first
    backends: tuple[Verdict, ...]
    environment: Environment
    best: str | None = None  # what `best` stands for with nothing more installed
    why: str | None = None  # in one line, with whether the kernel is exact
    use: str | None = None  # the line of code that switches the kernel on
    use_needs: str | None = None  # what that line lacks in this environment
    next: tuple[str, ...] | None = None  # the kerneldoctor command that fixes or adds something
    gpus: tuple[GpuReport, ...] = ()  # where several were named; `best` and `use` are then None if theirs differ


class Group(NamedTuple):
    """Ranks, or saved reports, that agree."""

    ranks: tuple[int, ...]  # for saved reports, their places in the list
    hosts: tuple[str, ...]  # for saved reports, their files
    ok: bool
    findings: tuple[Finding, ...]
    facts: Mapping[str, str] = {}  # GPU, driver, torch, and each kernel's build
    differs: Mapping[str, str] = {}  # those in which it is unlike the last group
    backends: Mapping[str, Status] = {}
    ran: tuple[str, ...] = ()  # the backends whose status is from a kernel that really ran
    next: tuple[str, ...] | None = None  # to be run on its hosts


class GroupedReport(NamedTuple):
    """The answer of `check --cluster`, and of `check --replay` with several reports."""

    ok: bool
    findings: tuple[Finding, ...]  # the errors and warnings of all groups
    groups: tuple[Group, ...]  # the odd ones first, and the usual one last
    next: tuple[str, ...] | None = None  # where it is the same for all


class InstallReport(NamedTuple):
    """The answer of `install`, `fix` and `uninstall`."""

    ok: bool
    findings: tuple[Finding, ...] = ()
    steps: tuple[Step, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    backends: tuple[Verdict, ...] = ()
    hub: tuple[str, ...] = ()  # the Hub builds that were, or would be, downloaded
    changed: bool = False
    best: str | None = None  # where the fallback order ended, if `best` was asked for; the rest are as in CheckReport
    why: str | None = None
    use: str | None = None
    use_needs: str | None = None
    next: tuple[str, ...] | None = None
    removed: tuple[str, ...] = ()  # the packages that were, or would be, taken out, with their versions
    gpus: tuple[GpuReport, ...] = ()  # each one's kernel, where `best` was asked for several


class DownloadReport(NamedTuple):
    """The answer of `download`."""

    ok: bool
    findings: tuple[Finding, ...] = ()
    steps: tuple[Step, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    requirements: str | None = None  # the file that was written
    next: tuple[str, ...] | None = None
    pins: str | None = None  # the same without options and hashes, which another requirements file can include
    hub: tuple[str, ...] = ()  # the Hub builds that were saved
    on_target: tuple[str, ...] = ()  # the commands that install it all there, in its shell: any grants, then `install`


class InspectReport(NamedTuple):
    """The answer of `inspect`."""

    ok: bool
    findings: tuple[Finding, ...]
    package: Package | None = None
    next: tuple[str, ...] | None = None


class UndoReport(NamedTuple):
    """The answer of `undo`."""

    ok: bool
    findings: tuple[Finding, ...] = ()
    removed: tuple[str, ...] = ()
    restored: tuple[str, ...] = ()


class Timing(NamedTuple):
    """One backend's result on one shape."""

    backend: str
    shape: str
    dims: tuple[int, ...]  # batch, tokens, heads, head size, as run
    dtype: str
    median_ms: float
    spread_ms: float  # the range of the middle half of the repeats
    error: float  # relative, against float64
    peak_mib: float | None = None  # measured on a GPU only
    speedup: float | None = None  # over native
    build: str = ""


class BenchReport(NamedTuple):
    """The answer of `bench`."""

    ok: bool
    findings: tuple[Finding, ...] = ()
    setting: str = ""  # the device, driver and versions that the results hold for
    results: tuple[Timing, ...] = ()
    auto: str | None = None  # what `auto` now stands for
    next: tuple[str, ...] | None = None
    best: str | None = None  # and `best`, which may be an 8-bit kernel
    why: str | None = None  # in one line
