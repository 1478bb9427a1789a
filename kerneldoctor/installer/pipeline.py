"""The one way that kernels are installed: candidates, plan, confirm, stage, test, commit.

`install`, `fix`, `download` and `ensure_backend()` each make a `Request` and call `run`. `_Pipeline.run` chooses the
candidates and `_Pipeline._install` takes them through the other steps. If they fail, the next get their turn.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
from collections.abc import Sequence
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core import failures
from kerneldoctor.core.environment import Environment, Package
from kerneldoctor.core.errors import KernelDoctorError, UsageError
from kerneldoctor.core.finding import Finding, errors, note, outages, unique
from kerneldoctor.core.plan import Plan
from kerneldoctor.core.report import GpuReport, InstallReport
from kerneldoctor.core.settings import InstallPolicy
from kerneldoctor.installer import journal, planner, proposal, request, stage, transaction, wheelhouse
from kerneldoctor.installer.finder import DownloadDeclined, Finder
from kerneldoctor.installer.planner import Constraints
from kerneldoctor.installer.proposal import DECLINED, Proposal
from kerneldoctor.installer.request import Request
from kerneldoctor.installer.stage import FailedTest
from kerneldoctor.probe import results
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import best, multigpu, steps
from kerneldoctor.rules.backends import is_absence
from kerneldoctor.rules.diagnosis import upgrade_key
from kerneldoctor.rules.status import verdict
from kerneldoctor.scan import rescan
from kerneldoctor.selftest import imports, runner, verdicts

log = logging.getLogger("kerneldoctor")
# No other kernel would fare better, so ending at native after one of these is a failure.
_OF_THE_ENVIRONMENT = ("install-refused", "install-failed")


class InstallResult(NamedTuple):
    """What came of a request."""

    report: InstallReport
    machine: Machine  # as it is now
    request: Request  # with what its arguments stand for
    names: tuple[str, ...] | None = ()  # the backends that were named; None where the best was asked for
    constraints: Constraints = Constraints()
    committed: Proposal | None = None
    declined: bool = False  # the user said no, to the plan or to a download
    recovered: tuple[Finding, ...] = ()  # about an earlier install that was interrupted


class _Target(NamedTuple):
    """The candidates: what one transaction is to do."""

    names: tuple[str, ...] = ()
    constraints: Constraints = Constraints()
    why: str = ""
    remarks: tuple[Finding, ...] = ()  # on what `fix` removes, or has to leave
    choices: tuple[InstallReport, ...] = ()  # where `best` has come to, for each GPU


def run(machine: Machine, request: Request) -> InstallResult:
    """Do all that is asked for, or change nothing. Raises only UsageError."""
    with Finder(machine, request.options, request.progress, request.approve, unattended=request.in_app) as finder:
        pipeline = _Pipeline(machine, request, finder)
        try:
            with transaction.as_findings(), pipeline.locks:
                report = pipeline.run()
        except UsageError:
            raise
        except KernelDoctorError as exc:
            report = InstallReport(False, exc.findings)
        except DownloadDeclined as exc:
            pipeline.declined, report = True, InstallReport(False, (DECLINED._replace(message=str(exc)),))
    return pipeline.result(report)


class _Pipeline:
    """One request on its way. It scans the environment again after a commit, or if another process has changed it."""

    def __init__(self, machine: Machine, request: Request, finder: Finder) -> None:
        self.machine, self.finder = machine, finder
        self.request = request._replace(is_stocked=finder.is_stocked)
        self.hardware = machine.env.hardware  # as asked for, before each GPU may get its own kernel
        self.names: tuple[str, ...] | None = ()
        self.constraints = Constraints()
        self.locks, self.is_locked = contextlib.ExitStack(), False
        self.plans: dict[str, Proposal | InstallReport] = {}  # for each kernel that `best` has come to
        self.blocked: set[str] = set()  # backends that were not even tried
        self.failed_repairs: dict[str, Sequence[Finding]] = {}  # by package: why its replacement failed the test
        self.committed: Proposal | None = None
        self.recovered: tuple[Finding, ...] = ()
        self.declined = False

    def run(self) -> InstallReport:
        """Install the first candidates that pass."""
        self.names, self.constraints = request.parse_backends(self.machine, self.request, self.finder)
        vouch = None if self.request.dry_run else self.request.vouch  # asked once, though backends share kernels
        self.request = self.request._replace(
            typed=self.constraints.typed, names=self.names or (), vouch=vouch and functools.cache(vouch)
        )
        if self.request.changes_environment and not self.request.in_app:  # an app has done this already
            self.recovered = tuple(journal.recover(self.machine.interpreter))
            if self.recovered or self.machine.env.interrupted_install:
                self.machine = rescan(self.machine)
        if not self.names:
            self.machine = self.machine.with_env(multigpu.shared_out(self.machine.env))
        while True:
            target = self._candidates()
            report = InstallReport(all(choice.ok for choice in target.choices))
            if report.ok and target.why:
                report = self._install(target)._replace(why=target.why)
                self._remember(target.names, report)
            if not self._rule_out(target, report):
                return _summary(self.machine.env, target, report)

    def _install(self, target: _Target) -> InstallReport:
        """Plan, confirm, stage, test, commit. Where a dependency fails the test, start again with an older one."""
        failed: list[Package] = []
        first: tuple[FailedTest, Proposal] | None = None
        plan = self.plans.get(target.names[0]) if len(target.names) == 1 else None
        plan = plan or self._plan(target.names, target.constraints)
        while isinstance(plan, Proposal):
            plan = self._with_node(plan)
            plan = plan._replace(why=target.why, repeats=bool(first and plan.differs_in_versions_only(first[1])))
            try:
                report = self._execute(plan)
            except FailedTest as failure:
                first = first or (failure, plan)
                suspect = proposal.suspect(self.machine.env, plan, failure)
                failed += [suspect] if suspect else []
                if suspect is None or len(failed) > planner.MAX_RETRIES:
                    break
                log.info("The test failed with %s %s; trying an older one", suspect.name, suspect.version)
                plan = self._plan(target.names, target.constraints, failed=failed)
                continue
            if first and not report.changed:
                first[1].discard(first[0].backend)
            return report._replace(findings=(*report.findings, *_tried(failed)))
        if first is None:
            assert isinstance(plan, InstallReport)
            return self._add_node(plan, target) if plan.ok else plan
        first[1].discard(first[0].backend)
        return first[1].refused(*first[0].findings, *_tried(failed))

    def _with_node(self, plan: Proposal) -> Proposal:
        app = self.machine.env.app
        if self.request.verb != "install" or app.node is None or app.has_node:
            return plan
        obstacle = proposal.node_obstacle(self.machine, app.node, self.request)
        return plan._replace(remarks=(*plan.remarks, obstacle)) if obstacle else plan.with_node(app.node)

    def _add_node(self, ready: InstallReport, target: _Target) -> InstallReport:
        """Where the kernel is there already. It works without the node, so a no is not a failure."""
        if not any(map(catalogue.package_of, target.names)):
            return ready
        nothing = Proposal((), (), Plan(), target.why)
        plan = self._with_node(nothing)
        if plan.steps and self._lock():
            plan = self._with_node(nothing)
        report = self._execute(plan) if plan.steps else plan.report
        if self.declined:
            self.declined = False
            report = InstallReport(True, (note("install-refused", "the ComfyUI node is not added", DECLINED.fix),))
        return report._replace(findings=unique([*report.findings, *ready.findings]), backends=ready.backends)

    def _execute(self, plan: Proposal) -> InstallReport:
        """Raises FailedTest. After any failure the environment is as it was."""
        if self.request.dry_run:
            return plan.report
        refusals = self._confirm(plan)
        if refusals:
            return plan.refused(*refusals)
        try:
            with transaction.as_findings():
                if self.request.dest is None:
                    report = self._stage_test_commit(plan)
                else:
                    report = wheelhouse.save(plan, self.request.dest, self.request.progress)
        except (UsageError, FailedTest):
            raise
        except KernelDoctorError as exc:
            return plan.refused(*exc.findings)
        self.committed = plan
        return report

    # 1. Candidates

    def _candidates(self) -> _Target:
        if self.request.verb == "fix":
            return self._repairs()
        if self.names:
            why = ", ".join(f"{name} ({best.precision(name)})" for name in self.names) + ", as named"
            return _Target(self.names, self.constraints, why)
        choices = tuple(self._best(env) for env in self.machine.env.each_gpu())
        names = tuple(dict.fromkeys(choice.best for choice in choices if choice.best and choice.best != "native"))
        why = "\n".join(str(choice.why) for choice in choices) if names else ""
        return _Target(names, self.constraints, why, choices=choices)

    def _best(self, env: Environment) -> InstallReport:
        """The first kernel in one GPU's fallback order for which there is a plan, or else native."""
        pick, tried = self._first_with_plan(env)
        better = None if self.request.verb == "download" else best.better_than(env, pick.backend)
        if better and not tried[pick.backend].steps:  # its old generation stays
            pick, more = self._first_with_plan(env, first=better)
            tried |= more
        rejected = tuple(item for report in tried.values() for item in report.rejected)
        faults: Sequence[Finding] = ()
        if pick.backend == "native":
            faults = [f for report in tried.values() for f in errors(report.findings) if f.code in _OF_THE_ENVIRONMENT]
            if self.request.verb != "download":
                faults = errors(verdict(env, "native").findings) or faults
        faults = faults or best.outage_errors(pick)
        if faults:
            return InstallReport(False, unique(faults), rejected=rejected)
        plan = self.plans.get(pick.backend) or InstallReport(True, backends=(verdict(env, "native"),))
        report = InstallReport(True) if isinstance(plan, Proposal) else plan  # a proposal reports for itself
        findings = unique([*report.findings, *pick.findings])
        return report._replace(findings=findings, rejected=rejected, best=pick.backend, why=pick.why)

    def _first_with_plan(self, env: Environment, first: str = "") -> tuple[best.Pick, dict[str, InstallReport]]:
        tried = {}
        for name in best.fallback_order(env, exact=self.request.exact, first=first):
            plan = self.plans[name] = self.plans.get(name) or self._plan((name,), self.constraints)
            tried[name] = plan.report if isinstance(plan, Proposal) else plan
            if plan is tried[name]:  # there is nothing to install, or no way to
                self._remember([name], tried[name])
            if not errors(tried[name].findings):
                break
        found = {name: report.findings for name, report in tried.items()}
        return best.first_available(env, found.__getitem__, exact=self.request.exact, first=first), tried

    def _repairs(self) -> _Target:
        """A wheel for each broken package, or else its removal.

        Each is judged without the packages that earlier repairs take away, which may have been its cause.
        """
        if steps.repairs(self.machine.env):  # else not even a lock file is written
            self._lock()
        names: list[str] = []
        replace: list[str] = []
        remove: list[str] = []
        reasons: list[str] = []
        remarks: list[Finding] = []
        handled: set[str] = set()
        env = self.machine.env
        while repair := next((item for item in steps.repairs(env) if item.package not in handled), None):
            handled.add(repair.package)
            replaced = () if is_absence(repair.cause) or repair.package not in env.packages else (repair.package,)
            why_not = self.failed_repairs.get(repair.package) or self._why_no_wheel(env, repair, replaced)
            if repair.replaceable and not errors(why_not):
                names += repair.backends
                replace += replaced
            elif (why_kept := proposal.why_kept(self.machine, repair, why_not)) is None:
                remove.append(repair.package)
                remarks += proposal.on_removal(self.machine, repair, why_not)
            else:
                remarks += why_kept
                continue
            reasons.append(repair.cause.message)
            env = steps.without(env, [*replace, *remove])
        constraints = Constraints(replace=tuple(replace), remove=tuple(remove), fixing=True)
        return _Target(tuple(names), constraints, "\n".join(reasons), tuple(remarks))

    def _why_no_wheel(self, env: Environment, repair: steps.Repair, replaced: tuple[str, ...]) -> Sequence[Finding]:
        conda = transaction.by_conda(self.machine, repair.package) if replaced else None
        if conda or not repair.replaceable:
            return [conda] if conda else []
        plan = self._plan(repair.backends, Constraints(replace=replaced, fixing=True), env=env)
        return () if isinstance(plan, Proposal) or plan.ok else plan.findings

    def _rule_out(self, target: _Target, report: InstallReport) -> bool:
        """After a failure, are there other candidates? A no from the user is not a wish for the next kernel."""
        if report.changed or self.declined or self.names or not errors(report.findings):
            return False
        tested = [f.facts.package for f in errors(report.findings) if f.facts.stage in ("load", "run")]
        if self.request.verb == "fix":  # a replacement that fails its test counts as no wheel
            if not (tested and tested[0]) or tested[0] in self.failed_repairs:
                return False
            self.failed_repairs[tested[0]] = report.findings
            return True
        culprits = [name for name in target.names if (spec := catalogue.package_of(name)) and spec.name in tested]
        if len(target.names) == 1:
            culprits = list(target.names)
        for name in culprits:
            self.plans[name] = report
        return bool(culprits)

    # 2. Plan

    def _plan(
        self,
        names: Sequence[str],
        constraints: Constraints,
        *,
        env: Environment | None = None,
        failed: Sequence[Package] = (),
    ) -> Proposal | InstallReport:
        """What would have to change. It is a report where nothing need change, or nothing can."""
        try:
            with transaction.as_findings():
                while True:
                    machine = self.machine.with_env(env or self.machine.env)
                    answer = proposal.without_plan(machine, names, constraints, self.request)
                    if answer:
                        self.blocked.update(() if answer.ok else names)
                        return answer
                    if not self._lock():  # else whoever held it before may have done the work
                        break
                earlier = self.request.in_app and failures.reasons(machine.env, self.request.options, self._app_key())
                if earlier:
                    self.blocked.update(names)
                    return InstallReport(False, earlier)
                if self.request.in_app and not failed:
                    log.info("Installing the %s attention backend", names[0])
                return proposal.propose(machine, names, constraints, self.request, self.finder, failed)
        except UsageError:
            raise
        except KernelDoctorError as exc:
            return InstallReport(False, exc.findings)

    def _lock(self) -> bool:
        """Hold the environment's lock from now on. True if the environment had to be scanned again."""
        if self.is_locked or not self.request.changes_environment:
            return False
        disturbed = self.locks.enter_context(journal.exclusive(self.machine.interpreter))
        self.is_locked = True
        if not (disturbed or self.machine.is_stale()):
            return False
        self.machine = rescan(self.machine)
        return True

    # 3. Confirm

    def _confirm(self, plan: Proposal) -> list[Finding]:
        """Why the plan may not go ahead. A person is asked; in an app, its policy decides."""
        if self.request.policy:
            refusals = proposal.refused_in_app(self.machine.env, plan, self.request.policy)
            self.blocked.update(plan.backends if refusals else ())
            return refusals
        self.declined = bool(self.request.confirm and not self.request.confirm(plan))
        return [DECLINED] if self.declined else []

    # 4. Stage, 5. test and 6. commit

    def _stage_test_commit(self, plan: Proposal) -> InstallReport:
        machine, wheels, removed = self.machine, plan.plan.wheels, plan.constraints.remove
        builds = plan.download(self.request.progress)
        tested = plan.backends or ("native",) * bool(wheels)  # `kernels` may be replaced for no backend's sake
        with contextlib.ExitStack() as stack:
            # The child imports torch while pip unpacks.
            python = machine.env.python.executable
            child = stack.enter_context(runner.start(python, "selftest.kernels:main")) if tested else None
            change = None
            if plan.steps:
                log.info("Staging %s", ", ".join(f"{step.name} {step.version}" for step in plan.steps))
            if plan.steps or removed:
                files = plan.plan.headers.folders if plan.plan.headers else {}
                change = stack.enter_context(transaction.begin(machine, wheels, files, removed))
            staged, departing = (change.staged, change.departing) if change else (stage.NOTHING, [])

            future = stage.environment_after(machine.env, staged, wheels, builds, removed)
            outcomes, problems = stage.run_tests(machine.env, future, tested, builds, staged, departing, child)

            if change:
                problems += change.commit(plan.steps, plan.files)
            else:
                transaction.record_download(machine.interpreter, plan.hub)
        problems += plan.record(builds)

        self.machine = machine = rescan(machine)
        if any(key in machine.env.failed_trials for name in tested for key in results.load_keys(machine.env, name)):
            problems += verdicts.remember_loads(machine, machine.env, outcomes)  # the same build, which has now passed
            machine.env = results.with_results(machine.env, machine.site)
        for name in plan.backends:
            if outcomes[name].finding is None:
                imports.note_pass(machine, name, builds.get(name, ()))
        judged = [
            verdicts.after_selftest(machine.env, verdict(machine.env, name), outcomes[name]) for name in plan.backends
        ]
        return plan.finished(judged, problems, share=True)._replace(changed=True)

    # Afterwards

    def _remember(self, names: Sequence[str], report: InstallReport) -> None:
        """Keep what has just failed from being suggested, and an app's restart from repeating it."""
        env = self.machine.env._replace(hardware=self.hardware)
        options, constraints = self.request.options, self.constraints
        if self.request.verb != "install" or self.request.dry_run or self.declined or self.blocked.intersection(names):
            return
        if self.request.in_app:
            if not report.ok:
                failures.record(env, options, [self._app_key()], report.findings)
            return
        answered = not outages(report.findings)
        if report.ok:
            failures.forget(env, options, names)
        elif answered and len(names) == 1 and not constraints.names_a_build:  # else it says nothing of the backend
            failures.record(env, options, names)
        searched = constraints.upgrade or any(step.name in catalogue.packages() for step in report.steps)
        if searched and answered and not constraints.names_a_build:  # there is nothing later in these sources
            failures.record(env, options, [upgrade_key(name) for name in names])

    def _app_key(self) -> str:
        asked = (self.names, self.request.policy and self.request.policy.gate, self.constraints.no_legacy)
        places = [self.machine.interpreter.site, *(source.url for source in self.finder.wheelhouses)]
        return failures.app_key(asked, self.machine.env, places)

    def result(self, report: InstallReport) -> InstallResult:
        """With what has been stored since the last scan."""
        machine = self.machine.with_env(self.machine.env._replace(hardware=self.hardware))
        if self.request.changes_environment:
            env = results.with_results(machine.env, machine.site)
            machine.env = env._replace(passed_over=failures.recent(env, self.request.options))
        return InstallResult(
            report, machine, self.request, self.names, self.constraints, self.committed, self.declined, self.recovered
        )


def _tried(failed: Sequence[Package]) -> list[Finding]:
    versions = ", ".join(f"{package.name} {package.version}" for package in failed)
    return [note("dependency-conflict", f"the test failed with {versions}")] if failed else []


def _summary(env: Environment, target: _Target, report: InstallReport) -> InstallReport:
    """The report on the transaction, with why these candidates were chosen."""
    choices = target.choices
    remarks = [*target.remarks, *(finding for choice in choices for finding in choice.findings)]
    report = report._replace(findings=unique([*report.findings, *remarks]))
    if not choices:
        return report
    report = report._replace(rejected=tuple(dict.fromkeys(item for choice in choices for item in choice.rejected)))
    if not all(choice.ok for choice in choices):
        return report
    report = report._replace(
        best=multigpu.common(choice.best for choice in choices), why="\n".join(str(choice.why) for choice in choices)
    )
    if not env.several_gpus:
        return report._replace(backends=report.backends or choices[0].backends)
    rows = []
    for gpu, choice in zip(env.hardware.gpus, choices, strict=True):
        own = tuple(item for item in report.backends if item.name == choice.best)
        rows.append(GpuReport(gpu.name, gpu.arch, report.ok, choice.best, choice.why, backends=own or choice.backends))
    return report._replace(gpus=tuple(rows))


def run_in_app(machine: Machine, name: str, policy: InstallPolicy) -> tuple[Machine, list[Finding]]:
    """`run` for `ensure_backend()`, once in a process. The backend is ready if none of its findings is an error."""
    request = Request("install", (), policy.options, backends=(name,), progress=policy.progress, policy=policy)
    machine, found = _once(machine, name, policy, request)
    return machine, list(request.repeated_in(found))


def _once(machine: Machine, name: str, policy: InstallPolicy, request: Request) -> tuple[Machine, list[Finding]]:
    found = list(verdict(machine.env, name).findings)
    refusals = proposal.refusals_before_plan(machine, name, policy)
    if refusals:
        return machine, [*errors(refusals), *found, *(f for f in refusals if f.severity != "error")]
    spec = catalogue.package_of(name)
    assert spec
    subject = machine.env.dispatcher.hub[name].repo if name in machine.env.dispatcher.hub else spec.name
    asked = (subject, policy.options, policy.gate, policy.no_legacy and bool(spec.legacy))
    if asked in failures.in_this_process:
        return machine, [*failures.in_this_process[asked], *found]
    try:
        report, machine, *_ = run(machine, request)
    except UsageError as exc:  # such as a wheelhouse that does not exist
        report = InstallReport(False, exc.findings)
    importlib.invalidate_caches()
    machine = machine if report.changed else rescan(machine)  # another process may have done the work
    found = list(verdict(machine.env, name).findings)
    if not errors(found):
        return machine, found
    failure = () if report.ok else report.findings
    if all(finding.code != "hub-untrusted" for finding in errors(found)):  # a grant may follow at any time
        failures.in_this_process[asked] = failure
    return machine, [*failure, *found]
