"""Many ranks or machines to one report: which agree, which differ, and in what."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core.environment import SOME_AMD, Environment
from kerneldoctor.core.finding import Command, Finding, Status, error, errors, note, unique
from kerneldoctor.core.report import CheckReport, Group, GroupedReport
from kerneldoctor.rules import fixes
from kerneldoctor.rules.status import concerns_app

_NOT_SEEN_UNDER_GPU = ("wrong-output", "driver-too-old")  # with --gpu, a command would find nothing to fix
_Peer = tuple[str, frozenset[str]]  # an architecture, and the words for the backends that it cannot run
ABSENT = "none"
ASSUMED = ", assumed"  # ends the fact of such a GPU


class HostSetup(NamedTuple):
    """Which interpreter uses which GPUs. Hosts that have it at one path may share it, and nothing tells."""

    python: str
    shell: str
    archs: tuple[str, ...]


def _setup(env: Environment) -> HostSetup | None:
    """None where the GPU was assumed, since commands then name it already."""
    archs = tuple(sorted({gpu.arch for gpu in env.hardware.gpus if gpu.arch != SOME_AMD}))
    if not archs or (env.gpu and env.gpu.assumed):
        return None
    return HostSetup(env.python.executable, env.python.shell, archs)


def _peers_by_python(everyone: Iterable[tuple[HostSetup | None, Mapping[str, Status]]]) -> dict[str, set[_Peer]]:
    """By the path of their interpreter."""
    found: dict[str, set[_Peer]] = {}
    for place, statuses in everyone:
        if place:
            unable = frozenset(fixes.word_for(name) for name, status in statuses.items() if status == "unsupported")
            found.setdefault(place.python, set()).update((arch, unable) for arch in place.archs)
    return found


def _for_shared_environment(group: Group, own: HostSetup, others: Collection[_Peer]) -> Group:
    """Adds the GPUs of all that may share its environment to its commands, which could otherwise break the others."""
    if any(fault.code in _NOT_SEEN_UNDER_GPU for fault in errors(group.findings)):
        return group

    def widened(words: Sequence[str]) -> Command | None:
        fix = fixes.from_words(words, own.shell)
        if fix.verb not in ("install", "fix") or fix.action.has("--gpu"):
            return None
        able = [arch for arch, unable in others if unable.isdisjoint(fix.action.args[:1])]
        vendor = own.archs[0][:2]  # one torch does not serve two
        archs = sorted({arch for arch in (*own.archs, *able) if arch.startswith(vendor)})
        return fixes.with_options(fix, "--gpu", ",".join(archs)) if len(archs) > 1 else None

    findings = tuple(item._replace(fix=widened(item.command or ()) or item.fix) for item in group.findings)
    step = widened(group.next or ())
    changed = group._replace(findings=findings, next=step.argv if step else group.next)
    if changed == group:
        return group
    message = "other hosts use this Python's path too, so --gpu names their GPUs as well"
    why = note("advice", message, "If each host has its own environment, name only that host's GPUs.")
    return changed._replace(findings=(*changed.findings, why))


class Summary(NamedTuple):
    """What is compared of one check."""

    ok: bool
    findings: tuple[Finding, ...] = ()
    facts: Mapping[str, str] = {}
    backends: Mapping[str, Status] = {}
    ran: tuple[str, ...] = ()
    next: tuple[str, ...] | None = None
    setup: HostSetup | None = None


class Member(NamedTuple):
    """A rank, or a saved report and its place in the list."""

    rank: int
    hosts: tuple[str, ...]  # several where it is only known to be one of them
    summary: Summary


def summary(report: CheckReport, *, named: bool = False) -> Summary:
    """Without the backends that the app cannot use, unless they were `named`."""
    env = report.environment
    verdicts = [item for item in report.backends if named or concerns_app(env, item)]
    statuses = {item.name: item.status for item in verdicts}
    ran = tuple(item.name for item in verdicts if item.evidence != "files")
    return Summary(report.ok, report.findings, _facts(env), statuses, ran, report.next, _setup(env))


def without_verdict(why: Finding, known: Summary | None = None) -> Summary:
    """For one that gave none. What was `known` of it until then stays."""
    if known is None:
        return Summary(False, (why,))
    return known._replace(ok=False, findings=(why, *known.findings), next=None)


def _facts(env: Environment) -> dict[str, str]:
    """Those that should be the same all over a job. Paths are not among them."""
    gpus = []
    for gpu in dict.fromkeys(env.hardware.gpus):
        count = env.hardware.gpus.count(gpu)
        gpus.append(f"{count} x {gpu.label}" if count > 1 else gpu.label)
    facts = {"GPU": ", ".join(gpus) or ABSENT, "driver": env.hardware.driver or ABSENT, "torch": _torch(env)}
    if env.gpu and env.gpu.assumed:
        facts["GPU"] += ASSUMED
    for name in (*catalogue.triton_names(), "diffusers", "transformers"):
        if name in env.versions:
            facts[name] = env.versions[name]
    for name in catalogue.packages():
        package = env.packages.get(name)
        if package:
            facts[name] = f"{package.version} (build {package.build[:8]})" if package.build else package.version
    for name, kernel in env.hub.items():
        if kernel.commit and kernel.variant:
            facts[name] = f"{kernel.commit[:8]} ({kernel.variant})"
    return facts


def _torch(env: Environment) -> str:
    """PyPI's builds for two CUDA releases can have one version."""
    torch = env.torch
    if torch is None:
        return ABSENT
    if torch.cuda and "+" not in torch.version:
        return f"{torch.version} (CUDA {torch.cuda})"
    return torch.version


def with_driver(known: Summary, driver: str | None) -> Summary:
    """Under an assumed GPU the driver is not judged, but hosts may still differ in it."""
    return known._replace(facts={**known.facts, "driver": driver or ABSENT})


def as_job(members: Sequence[Member], noun: str = "rank") -> Sequence[Member]:
    """A machine by itself may do without a GPU, but not where the others have one."""
    if all(member.summary.facts.get("GPU", ABSENT) == ABSENT for member in members):
        return members
    fix = "Get nvidia-smi or rocm-smi working on that host, and check that the job gets its GPUs."
    why = error("no-gpu", f"this {noun} sees no GPU, and other {noun}s do", fix)
    judged = []
    for member in members:
        if member.summary.ok and member.summary.facts.get("GPU") == ABSENT:
            member = member._replace(summary=without_verdict(why, member.summary))
        judged.append(member)
    return judged


def grouped(members: Iterable[Member]) -> GroupedReport:
    """The odd groups come first, those that fail before those that only differ. The last is the usual one."""
    alike: dict[object, list[Member]] = {}
    for member in members:
        alike.setdefault(_identity(member.summary), []).append(member)
    usual = max(alike.values(), key=_usualness)
    odd = [same for same in alike.values() if same is not usual]
    odd.sort(key=lambda same: (same[0].summary.ok, len(same), same[0].rank))
    peers = _peers_by_python(
        (setup, same[0].summary.backends) for same in alike.values() for setup in {item.summary.setup for item in same}
    )
    groups = []
    for same in (*odd, usual):
        group, own = _group(same, usual[0].summary), same[0].summary.setup
        groups.append(_for_shared_environment(group, own, peers[own.python]) if own else group)
    faults = unique(finding for group in groups for finding in _faults(group.findings))
    steps = {group.next for group in groups}
    step = steps.pop() if len(steps) == 1 else None  # only one that is right on every machine
    return GroupedReport(all(group.ok for group in groups), faults, tuple(groups), step)


def _identity(summary: Summary) -> object:
    """Notes are left out: they follow from the rest."""
    return (
        summary.ok,
        frozenset(_faults(summary.findings)),
        frozenset(summary.facts.items()),
        frozenset(summary.backends.items()),
        frozenset(summary.ran),
    )


def _faults(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity != "note"]


def _usualness(same: Sequence[Member]) -> tuple[bool, int, bool]:
    """Those of which nothing is known are no measure for the others."""
    first = same[0].summary
    return bool(first.facts), len(same), first.ok


def _group(same: Sequence[Member], usual: Summary) -> Group:
    own = same[0].summary
    differs = {}
    if own.facts:
        for name in {**usual.facts, **own.facts}:
            if own.facts.get(name) != usual.facts.get(name):
                differs[name] = own.facts.get(name, ABSENT)
    ranks = tuple(member.rank for member in same)
    hosts = tuple(dict.fromkeys(host for member in same for host in member.hosts))
    return Group(ranks, hosts, own.ok, own.findings, own.facts, differs, own.backends, own.ran, own.next)
