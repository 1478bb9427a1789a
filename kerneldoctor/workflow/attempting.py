"""One attempt to make some backends work: plan, confirm, carry out. Shared by `install` and `ensure_backend()`."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core import storage
from kerneldoctor.core.environment import Environment, Package
from kerneldoctor.core.errors import KernelDoctorError, UsageError
from kerneldoctor.core.finding import USABLE, Finding, Verdict, error, errors, note, unique, warning
from kerneldoctor.core.plan import Progress
from kerneldoctor.core.report import InstallReport
from kerneldoctor.hub import cache
from kerneldoctor.hub.trust import Offer
from kerneldoctor.installer import alternatives, headers, journal, planner, transaction
from kerneldoctor.installer.finder import Finder
from kerneldoctor.installer.journal import writable_layout
from kerneldoctor.installer.planner import Constraints, KernelRequirement, kernel_requirements
from kerneldoctor.probe import interpreter, results
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import conflicts, triton
from kerneldoctor.rules.backends import served
from kerneldoctor.rules.conflicts import model_blockers
from kerneldoctor.rules.status import obstacles, verdict
from kerneldoctor.rules.steps import without
from kerneldoctor.scan import rescan
from kerneldoctor.workflow import executing, planning
from kerneldoctor.workflow.planning import Consent, Proposal

if TYPE_CHECKING:
    from kerneldoctor.hub.fetch import Remote

log = logging.getLogger("kerneldoctor")
DECLINED = error("install-refused", "the plan was not confirmed", "Run the same command with --yes.")


class Manner(NamedTuple):
    """How to go about an install."""

    dry_run: bool = False
    confirm: Callable[[Proposal], bool] | None = None
    consent: Consent | None = None
    progress: Progress | None = None
    unattended: bool = False  # inside an app: nobody is there to read a warning
    why: str = ""  # for the plan
    order: Constraints = Constraints()
    vouch: Callable[[Offer], bool] | None = None  # asks a person about a Hub kernel from a wheelhouse


@contextlib.contextmanager
def as_findings() -> Iterator[None]:
    """Turn the file system's errors into KernelDoctorError."""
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
    with storage.lock(layout.lock) if layout else contextlib.nullcontext():
        if layout:
            journal.recover_locked(layout)
        yield rescan(machine)


def without_work(machine: Machine, names: Sequence[str], order: Constraints) -> InstallReport | None:
    """The answer, where it needs no plan: all is ready, or something stands in the way that no install cures."""
    env = without(machine.env, order.remove)
    verdicts = tuple(verdict(env, name) for name in names)
    blocked = obstacles(env, names)
    if order.fixing:
        blocked = [finding for finding in blocked if finding not in model_blockers(env)]
    if not blocked and not triton.headers_addable(
        env
    ):  # no obstacle to `download`, whose wheels may be for another machine
        blocked = triton.headers_lacking(env, names)
        if blocked and not all(want.keep for want in kernel_requirements(env, names, order)):
            writable_layout(machine.interpreter)  # its refusal comes first, since the headers would not cure that
    if blocked:
        return InstallReport(False, unique(blocked), backends=verdicts)
    if order.remove or any(not want.keep or want.newer_than for want in kernel_requirements(env, names, order)):
        return None
    if all(item.status in USABLE and item.name not in env.dispatcher.hub for item in verdicts):
        return InstallReport(True, unique(f for item in verdicts for f in item.findings), backends=verdicts)
    return None


def attempt(machine: Machine, names: Sequence[str], supply: Finder, manner: Manner) -> InstallReport:
    """Plan and, unless it is a dry run, carry out. The caller holds the lock."""
    report = without_work(machine, names, manner.order)
    if report:
        return report
    env = without(machine.env, manner.order.remove)
    if not manner.unattended:  # asked for by a person, a build that once failed gets another trial
        current = {*(results.key(env, name) for name in names), *conflicts.own_keys(env)}
        current.update(key for name in names for key in results.load_keys(env, name))
        env = env._replace(failed_trials={key: f for key, f in env.failed_trials.items() if key in current})
    request = alternatives.Request("install", (), supply.settings, typed=manner.order.typed)
    remotes = _hub_kernels(env, names, request, manner)
    if not manner.dry_run and machine.interpreter.abi != interpreter.running().abi:
        for remote in (remote for chain in remotes.values() for remote in chain):
            for path in cache.bytecode(remote.build.folder):  # another Python's, which cannot be verified here
                os.unlink(path)
    needed = planning.with_hub_needs(env, kernel_requirements(env, names, manner.order), remotes)
    if manner.order.remove or any(not want.keep for want in needed):
        writable_layout(machine.interpreter)  # refuse before downloading anything
    if triton.header_users(env, names):
        headers.check_writable(machine)
    report = _Attempt(machine, env, names, needed, remotes, supply, manner, request).run()
    if report.ok and not manner.dry_run:
        report = report._replace(findings=(*report.findings, *_share(remotes)))
    return report


class _Attempt(NamedTuple):
    machine: Machine
    env: Environment
    names: Sequence[str]
    needed: Sequence[KernelRequirement]
    remotes: Mapping[str, Sequence[Remote]]
    supply: Finder
    manner: Manner
    request: alternatives.Request

    def run(self) -> InstallReport:
        """Where a package that was added fails the test, plan again with an older one."""
        failed: list[Package] = []
        first_failure: tuple[executing.FailedTest, Proposal] | None = None
        while True:
            proposal = self._propose(failed)
            if first_failure and proposal.plan.failed:
                return self._give_up(*first_failure, failed)
            try:
                report = self._carry_out(proposal)
            except executing.FailedTest as failure:
                first_failure = first_failure or (failure, proposal)
                package = self._suspect(failure, proposal)
                failed += [package] if package else []
                if package is None or len(failed) > planner.MAX_RETRIES:
                    return self._give_up(*first_failure, failed)
                log.info("The test failed with %s %s; trying an older one", package.name, package.version)
                continue
            if first_failure and not report.changed:
                executing.discard(self.remotes.get(first_failure[0].backend, ()))
            return report._replace(findings=(*report.findings, *_tried(failed)))

    def _propose(self, failed: Sequence[Package]) -> Proposal:
        machine, manner = self.machine, self.manner
        removed = manner.order.remove
        plan = planning.make_plan(
            machine, self.env, self.needed, self.supply, manner.consent, self.request, failed, removed
        )
        users = triton.header_users(self.env, self.names)
        if users and not plan.failed:
            plan = headers.with_headers(machine, plan, users[0], self.supply, self.request)
        remotes = (remote for chain in self.remotes.values() for remote in chain)
        downloads = dict.fromkeys(remote.label for remote in remotes if remote.entries)
        steps = planning.steps_of(machine, plan)
        remarks = () if plan.failed else transaction.remarks(machine, [*(step.name for step in steps), *removed])
        return Proposal(steps, tuple(downloads), plan, manner.why, transaction.labels(machine, removed), remarks)

    def _carry_out(self, proposal: Proposal) -> InstallReport:
        """Raises FailedTest."""
        manner, report = self.manner, _as_report(proposal)
        verdicts: Sequence[Verdict] = [verdict(self.env, name) for name in self.names]
        if proposal.plan.failed:  # what is wrong with the installed build has its own way out
            broken = [finding for item in verdicts if item.status == "broken" for finding in item.findings]
            return report._replace(findings=unique([*report.findings, *broken]))
        changes = bool(proposal.steps or proposal.hub or proposal.removed)
        if manner.dry_run and changes:
            return report
        found: list[Finding] = []
        if changes:
            if manner.confirm and not manner.confirm(proposal):
                return report._replace(ok=False, findings=(DECLINED, *report.findings))
            try:
                with as_findings():
                    verdicts, found = executing.carry_out(
                        self.machine, self.names, proposal, self.remotes, manner.progress, manner.order.remove
                    )
            except (UsageError, executing.FailedTest):
                raise
            except KernelDoctorError as exc:
                return report._replace(ok=False, findings=(*exc.findings, *report.findings))
        found = [*(finding for item in verdicts for finding in item.findings), *found, *report.findings]
        return report._replace(ok=not errors(found), findings=unique(found), backends=tuple(verdicts), changed=changes)

    def _suspect(self, failure: executing.FailedTest, proposal: Proposal) -> Package | None:
        wheels, spec = proposal.plan.wheels, catalogue.package_of(failure.backend)
        if spec and spec.signature and failure.code == "api-drift":
            return next((wheel.package for wheel in wheels if wheel.package.name == spec.name), None)
        return planner.suspect_package(self.env, wheels, failure.involved, [want.package for want in self.needed])

    def _give_up(self, failure: executing.FailedTest, proposal: Proposal, failed: Sequence[Package]) -> InstallReport:
        executing.discard(self.remotes.get(failure.backend, ()))
        report = _as_report(proposal)
        return report._replace(ok=False, findings=(*failure.findings, *_tried(failed), *report.findings))


def _as_report(proposal: Proposal) -> InstallReport:
    plan = proposal.plan
    found = (*plan.findings, *proposal.remarks)
    report = InstallReport(not plan.failed, found, proposal.steps, plan.rejected, hub=proposal.hub)
    return report._replace(removed=() if plan.failed else proposal.removed)


def _tried(failed: Sequence[Package]) -> list[Finding]:
    versions = ", ".join(f"{package.name} {package.version}" for package in failed)
    return [note("dependency-conflict", f"the test failed with {versions}")] if failed else []


def _hub_kernels(
    env: Environment, names: Sequence[str], request: alternatives.Request, manner: Manner
) -> dict[str, list[Remote]]:
    remotes = {}
    vouch = functools.cache(manner.vouch) if manner.vouch and not manner.dry_run else None  # backends share kernels
    for name in (name for name in names if name in env.dispatcher.hub):
        from kerneldoctor.hub.fetch import HubSources, resolve

        try:
            remotes[name] = resolve(env.dispatcher.hub[name], served(env, name), HubSources.of(request.options, vouch))
        except KernelDoctorError as exc:
            if exc.code != "hub-no-variant":
                raise
            others = [*alternatives.other_kernels(env, name, request), *exc.findings[1:]]
            fix = next((way.fix for way in others if way.fix and not request.options.no_index), exc.fix)
            raise KernelDoctorError(exc.code, exc.message, fix, others) from exc
    return remotes


def _share(remotes: Mapping[str, Sequence[Remote]]) -> list[Finding]:
    problems = []
    for remote in (remote for chain in remotes.values() for remote in chain):
        from kerneldoctor.hub import fetch

        try:
            fetch.share(remote)
        except (KernelDoctorError, OSError) as exc:
            message = f"without kerneldoctor, {remote.build.repo} will not load offline: {exc}"
            problems.append(warning("store-damaged", message, "Make the Hub's cache writable, and install again."))
    return problems
