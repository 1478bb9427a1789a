"""`install` and `undo`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kerneldoctor import settings
from kerneldoctor.api import executing, planning
from kerneldoctor.api.common import look, resolve
from kerneldoctor.api.planning import Consent, Proposal
from kerneldoctor.errors import KernelDoctorError, UsageError, bad_input
from kerneldoctor.hub import integrity
from kerneldoctor.installer import journal, lock, transaction
from kerneldoctor.installer.layout import layouts, writable_layout
from kerneldoctor.installer.recovery import recover
from kerneldoctor.model.finding import Finding, error, errors, note, unique
from kerneldoctor.model.plan import Progress
from kerneldoctor.model.report import InstallReport, UndoReport
from kerneldoctor.planner.wants import obstacles, wants
from kerneldoctor.probe import interpreter
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules.backends import verdict
from kerneldoctor.sources.supply import Sources
from kerneldoctor.trial import memory

if TYPE_CHECKING:
    from kerneldoctor.hub.fetch import Remote


class Manner(NamedTuple):
    """How to go about an install."""

    dry_run: bool = False
    confirm: Callable[[Proposal], bool] | None = None
    consent: Consent | None = None
    progress: Progress | None = None
    unattended: bool = False  # inside an app: nobody is there to read a warning


def install(
    *backends: str,
    dry_run: bool = False,
    python: settings.StrPath | None = None,
    gpu: str | None = None,
    sources: settings.Many = None,
    find_links: settings.Many = None,
    no_index: bool = False,
    confirm: Callable[[Proposal], bool] | None = None,
    consent: Consent | None = None,
    progress: Progress | None = None,
) -> InstallReport:
    """Make all of these backends work, or change nothing. `confirm` may veto the plan; `consent` allows publishers."""
    if not backends:
        raise bad_input("name a backend to install, such as sage")
    options = settings.load(python, gpu, sources, find_links, no_index)
    machine = look(options)
    names = resolve(machine.env, backends)
    manner = Manner(dry_run, confirm, None if options.sources or options.no_index else consent, progress)
    try:
        with Sources(machine, options, progress, unattended=False) as supply, as_findings():
            if dry_run:
                return attempt(machine, names, supply, manner)
            settled = recover(machine.interpreter)
            machine = machine.again() if settled or machine.env.interrupted_install else machine
            if (report := without_work(machine, names)) is None:
                with exclusive(machine) as machine:
                    report = attempt(machine, names, supply, manner)
            return report._replace(findings=(*report.findings, *settled))
    except UsageError:
        raise
    except KernelDoctorError as exc:
        return InstallReport(False, exc.findings)


@contextlib.contextmanager
def as_findings() -> Iterator[None]:
    try:
        yield
    except OSError as exc:
        raise transaction.explained(exc) from exc


@contextlib.contextmanager
def exclusive(machine: Machine) -> Iterator[Machine]:
    """Hold the environment's lock, and look again: whoever held it before may have done the work."""
    try:
        layout = writable_layout(machine.interpreter)
    except KernelDoctorError:
        layout = None  # a Hub kernel can still be fetched for a read-only environment
    with lock.hold(layout.lock) if layout else contextlib.nullcontext():
        if layout:
            journal.settle(layout)
        yield machine.again()


def without_work(machine: Machine, names: Sequence[str]) -> InstallReport | None:
    """The answer, where it needs no plan: all is ready, or something stands in the way that no install cures."""
    env = machine.env
    verdicts = tuple(verdict(env, name) for name in names)
    if blocked := [finding for item in verdicts for finding in obstacles(env, item)]:
        return InstallReport(False, unique(blocked), backends=verdicts)
    if all(item.status == "ready" and item.name not in env.dispatcher.hub for item in verdicts):
        return InstallReport(True, unique(f for item in verdicts for f in item.findings), backends=verdicts)
    return None


def attempt(machine: Machine, names: Sequence[str], supply: Sources, manner: Manner) -> InstallReport:
    """Plan and, unless it is a dry run, carry out. The caller holds the lock."""
    if report := without_work(machine, names):
        return report
    env = machine.env
    if not manner.unattended:  # asked for by a person, a build that once failed gets another trial
        current = {memory.key(env, name) for name in names}
        env = env._replace(failed_trials={key: f for key, f in env.failed_trials.items() if key in current})
    remotes = _hub_kernels(machine, names)
    if not manner.dry_run and machine.interpreter.abi != interpreter.running().abi:
        for remote in (remote for chain in remotes.values() for remote in chain):
            for path in integrity.bytecode(remote.build.folder):  # another Python's, which cannot be verified here
                os.unlink(path)
    needed = planning.with_hub_needs(env, wants(env, names), remotes)
    if any(not want.keep for want in needed):
        writable_layout(machine.interpreter)  # refuse before downloading anything
    plan = planning.make_plan(machine, env, needed, supply, manner.consent, ["install"])
    downloads = dict.fromkeys(_describe(remote) for chain in remotes.values() for remote in chain if remote.entries)
    proposal = Proposal(planning.steps_of(machine, plan), tuple(downloads), plan)
    report = InstallReport(not plan.failed, plan.findings, proposal.steps, plan.rejected, hub=proposal.hub)
    if plan.failed:  # what is wrong with the installed build has its own way out
        broken = (item for item in (verdict(env, name) for name in names) if item.status == "broken")
        return report._replace(findings=unique([*report.findings, *(f for item in broken for f in item.findings)]))
    if manner.dry_run and (proposal.steps or proposal.hub):
        return report
    found: list[Finding] = []
    if proposal.steps or proposal.hub:
        if manner.confirm and not manner.confirm(proposal):
            refusal = error("install-refused", "the plan was not confirmed", "Run the same command with --yes.")
            return report._replace(ok=False, findings=(refusal, *report.findings))
        try:
            with as_findings():
                verdicts, found = executing.carry_out(machine, names, proposal, remotes, manner.progress)
        except UsageError:
            raise
        except KernelDoctorError as exc:
            return report._replace(ok=False, findings=(*exc.findings, *report.findings))
    else:
        verdicts = [verdict(env, name) for name in names]
    found = [*(finding for item in verdicts for finding in item.findings), *found, *report.findings]
    changed = bool(proposal.steps or proposal.hub)
    return report._replace(ok=not errors(found), findings=unique(found), backends=tuple(verdicts), changed=changed)


def _hub_kernels(machine: Machine, names: Sequence[str]) -> dict[str, list[Remote]]:
    refs = {name: machine.env.dispatcher.hub[name] for name in names if name in machine.env.dispatcher.hub}
    if not refs:
        return {}
    from kerneldoctor.hub import fetch

    return {name: fetch.resolve(ref, machine.env) for name, ref in refs.items()}


def _describe(remote: Remote) -> str:
    build, size = remote.build, sum(entry.size for entry in remote.entries)
    return f"{build.repo} at {build.commit}, {build.variant} ({size / 2**20:.1f} MiB)"


def undo(*, python: settings.StrPath | None = None) -> UndoReport:
    """Take back the last install, or one that was interrupted. Needs no network."""
    target = interpreter.find(None if python is None else os.fspath(python))
    try:
        with as_findings():
            if settled := recover(target):
                return UndoReport(settled[0].severity == "note", tuple(settled))
            for layout in filter(journal.records, layouts(target)):
                with lock.hold(layout.lock):
                    journal.settle(layout)
                    for record in journal.records(layout)[-1:]:
                        return _undone(transaction.undo(layout, record))
    except UsageError:
        raise
    except KernelDoctorError as exc:
        return UndoReport(False, exc.findings)
    return UndoReport(False, (error("undo-refused", "kerneldoctor has no install to undo in this environment"),))


def _undone(done: journal.Journal) -> UndoReport:
    kept = (
        note("advice", f"the last install only downloaded {build}, which stays cached") for build in done.downloaded
    )
    return UndoReport(True, tuple(kept), tuple(f"{step.name} {step.version}" for step in done.steps), done.replaced)
