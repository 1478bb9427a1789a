"""The plan for some backends, as it is shown for confirmation: wheels, Hub builds, headers and removals."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core import child, storage
from kerneldoctor.core.environment import Environment, HubRef, Package
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import USABLE, Finding, Verdict, error, errors, note, outages, unique, warning
from kerneldoctor.core.plan import NODE, Plan, Progress, Step
from kerneldoctor.core.report import InstallReport
from kerneldoctor.core.settings import InstallPolicy
from kerneldoctor.core.text import redact
from kerneldoctor.core.versions import older
from kerneldoctor.hub import cache
from kerneldoctor.hub.cache import Build
from kerneldoctor.installer import candidates, headers, planner, transaction
from kerneldoctor.installer.finder import Finder
from kerneldoctor.installer.journal import writable_layout
from kerneldoctor.installer.planner import Constraints, KernelRequirement, kernel_requirements
from kerneldoctor.installer.request import Request, for_missing_wheel, later_release, other_kernels
from kerneldoctor.installer.sources import third_parties
from kerneldoctor.installer.stage import FailedTest
from kerneldoctor.probe import interpreter, results
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import conflicts, fixes, triton
from kerneldoctor.rules.backends import served
from kerneldoctor.rules.conflicts import model_blockers
from kerneldoctor.rules.status import needs_replacing, obstacles, verdict
from kerneldoctor.rules.steps import Repair, without

if TYPE_CHECKING:
    from kerneldoctor.hub.fetch import Remote

DECLINED = error("install-refused", "the plan was not confirmed", "Run the same command with --yes.")
_TRUST_VARIABLES = ("DIFFUSERS_DISABLE_REMOTE_CODE", "DIFFUSERS_TRUST_REMOTE_KERNELS")
_WAYS_BACK = ("source-consent", "source-build")
_NODE_TEXT = """\
# kerneldoctor's node. `kerneldoctor install` wrote this file, and it is safe to delete.
try:
    from kerneldoctor.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
except Exception as error:
    import logging

    logging.warning("kerneldoctor's node is off (%s). Install kerneldoctor here, or delete %s", error, __file__)
    NODE_CLASS_MAPPINGS = {}
"""


class Proposal(NamedTuple):
    """What an install is about to do. `hub.fetch` is imported only for a Hub kernel, as it brings in requests."""

    steps: tuple[Step, ...]
    hub: tuple[str, ...]  # each Hub build to download, in words
    plan: Plan
    why: str = ""  # why this kernel, and whether it is exact
    removed: tuple[str, ...] = ()  # the packages that leave with nothing in their place, with their versions
    remarks: tuple[Finding, ...] = ()  # on the user's own files and checkouts
    repeats: bool = False  # it was confirmed already, but for the version of a package that it adds
    backends: tuple[str, ...] = ()
    constraints: Constraints = Constraints()
    remotes: Mapping[str, Sequence[Remote]] = {}  # each Hub backend's builds, dependencies first
    files: Mapping[str, str] = {}  # the ComfyUI node's path and text

    @property
    def builds(self) -> list[Remote]:
        """Those of all its Hub backends, each once."""
        return list({remote.label: remote for chain in self.remotes.values() for remote in chain}.values())

    @property
    def report(self) -> InstallReport:
        """As a dry run answers."""
        plan = self.plan
        report = InstallReport(not plan.failed, (*plan.findings, *self.remarks), self.steps, plan.rejected)
        return report._replace(hub=self.hub, removed=() if plan.failed else self.removed)

    def refused(self, *reasons: Finding) -> InstallReport:
        """The report where it was not executed."""
        return self.report._replace(ok=False, findings=(*reasons, *self.report.findings))

    def finished(self, verdicts: Sequence[Verdict], problems: Sequence[Finding], *, share: bool) -> InstallReport:
        """The report where nothing is left to do. With `share`, plain `kernels` gets to see the Hub builds."""
        found = [*(finding for item in verdicts for finding in item.findings), *problems, *self.report.findings]
        for remote in self.builds if share and not errors(found) else ():
            from kerneldoctor.hub import fetch

            try:
                fetch.share(remote)
            except (KernelDoctorError, OSError) as exc:
                message = f"without kerneldoctor, {remote.build.repo} will not load offline: {exc}"
                found.append(warning("store-damaged", message, "Make the Hub's cache writable, and install again."))
        return self.report._replace(ok=not errors(found), findings=unique(found), backends=tuple(verdicts))

    def with_node(self, path: str) -> Proposal:
        """The same plan, which also writes the ComfyUI node."""
        step = Step(NODE, "1", Path(path).as_uri(), hashlib.sha256(_NODE_TEXT.encode()).hexdigest(), "kerneldoctor")
        return self._replace(steps=(*self.steps, step), files={path: _NODE_TEXT})

    def differs_in_versions_only(self, other: Proposal) -> bool:
        """Are the same packages added and replaced, from the same sources, and with nothing new to warn of?"""
        mine, theirs = ({(step.name, step.source, step.replaces) for step in one.steps} for one in (self, other))
        warnings = {finding for finding in self.plan.findings if finding.severity == "warning"}
        return mine <= theirs and set(self.hub) <= set(other.hub) and warnings <= set(other.plan.findings)

    def download(self, progress: Progress | None) -> dict[str, list[Build]]:
        """Fetch the Hub builds into the Hub's cache."""
        if not self.remotes:
            return {}
        from kerneldoctor.hub import fetch

        return {name: [fetch.download(remote, progress) for remote in chain] for name, chain in self.remotes.items()}

    def record(self, builds: Mapping[str, Sequence[Build]]) -> list[Finding]:
        """Store the receipts of the Hub builds, which have passed their test. Returns why that failed, if it did."""
        try:
            for name, chain in self.remotes.items():
                from kerneldoctor.hub import fetch

                for remote, build in zip(chain, builds[name], strict=True):
                    fetch.record(remote, build)
        except KernelDoctorError as exc:
            return [exc.finding]
        return []

    def discard(self, backend: str) -> None:
        """A Hub build that failed its test must not look ready."""
        for remote in self.remotes.get(backend, ()):
            if remote.entries:
                shutil.rmtree(remote.build.folder, ignore_errors=True)


def without_plan(
    machine: Machine, names: Sequence[str], constraints: Constraints, request: Request
) -> InstallReport | None:
    """The answer, where it needs no plan: all is ready, or something stands in the way that no install cures."""
    env = without(machine.env, constraints.remove)
    verdicts = tuple(verdict(env, name) for name in names)
    blocked = obstacles(env, names)
    if constraints.fixing:
        blocked = [finding for finding in blocked if finding not in model_blockers(env)]
    if request.verb == "download":  # its wheels may be for another machine, which has the headers
        has_work = not blocked and any(map(catalogue.package_of, names))
        return None if has_work else InstallReport(not blocked, unique(blocked))
    if request.policy and verdicts[0].status not in USABLE:
        blocked = refusals_before_plan(machine, names[0], request.policy)
    kernels = kernel_requirements(env, names, constraints)
    if not blocked and not triton.headers_addable(env):
        blocked = triton.headers_lacking(env, names)
        if blocked and not all(kernel.keep for kernel in kernels):
            writable_layout(machine.interpreter)  # its refusal comes first, since the headers would not cure that
    if blocked:
        return InstallReport(False, unique(blocked), backends=verdicts)
    if constraints.remove or any(not kernel.keep or kernel.newer_than for kernel in kernels):
        return None
    if all(item.status in USABLE and (request.in_app or item.name not in env.dispatcher.hub) for item in verdicts):
        return InstallReport(True, unique(f for item in verdicts for f in item.findings), backends=verdicts)
    return None


def propose(
    machine: Machine,
    names: Sequence[str],
    constraints: Constraints,
    request: Request,
    finder: Finder,
    failed: Sequence[Package] = (),
) -> Proposal | InstallReport:
    """A report where there is no plan, or it changes nothing. Those in `failed` have just failed their test."""
    env, removed, to_save = without(machine.env, constraints.remove), constraints.remove, request.verb == "download"
    if not (request.in_app or to_save):  # asked for by a person, a build that once failed is tested again
        current = {*(results.key(env, name) for name in names), *conflicts.own_keys(env)}
        current.update(key for name in names for key in results.load_keys(env, name))
        env = env._replace(failed_trials={key: f for key, f in env.failed_trials.items() if key in current})
    remotes = {name: _hub_builds(machine, env, name, request, finder) for name in names if name in env.dispatcher.hub}
    kernels = _with_hub_needs(env, kernel_requirements(env, names, constraints, fresh=to_save), remotes)
    header_users = [] if to_save else triton.header_users(env, names)
    if not to_save and (removed or any(not kernel.keep for kernel in kernels)):
        writable_layout(machine.interpreter)  # refuse before downloading anything
    if header_users:
        headers.check_writable(machine)

    plan = _choose_wheels(machine, env, kernels, finder, request, failed, removed)
    if header_users and not plan.failed:
        plan = headers.with_headers(machine, plan, header_users[0], finder, request)
    proposal = Proposal(
        _steps(machine, plan), (), plan, backends=tuple(names), constraints=constraints, remotes=remotes
    )
    if to_save:
        return proposal.report if plan.failed else proposal._replace(hub=tuple(item.label for item in proposal.builds))

    touched = [] if plan.failed else [*(step.name for step in proposal.steps), *removed]
    proposal = proposal._replace(
        hub=tuple(remote.label for remote in proposal.builds if remote.entries),
        removed=transaction.labels(machine, removed),
        remarks=transaction.remarks(machine, touched),
    )
    verdicts = [verdict(env, name) for name in names]
    if plan.failed:  # what is wrong with the installed build has its own fix
        broken = [finding for item in verdicts if item.status == "broken" for finding in item.findings]
        return proposal.report._replace(findings=unique([*plan.findings, *broken]))
    if proposal.steps or proposal.hub or proposal.removed:
        return proposal
    return proposal.finished(verdicts, (), share=not request.dry_run)


def node_obstacle(machine: Machine, path: str, request: Request) -> Finding | None:
    """Why the ComfyUI node cannot be added. The kernel is still worth having."""
    folder = os.path.dirname(path)
    if os.path.lexists(path):
        why, fix = f"{path} is another file", "Rename that file, then install again."
    elif request.changes_environment and not storage.writable(folder):
        why, fix = f"{folder} is read-only", "Run it as a user who may write to that folder."
    else:
        try:
            writable_layout(machine.interpreter)  # for the journal
            return None
        except KernelDoctorError as exc:
            why, fix = exc.message, exc.fix
    return warning("install-refused", f"the ComfyUI node is not added: {why}", fix)


def _choose_wheels(
    machine: Machine,
    env: Environment,
    kernels: Sequence[KernelRequirement],
    finder: Finder,
    request: Request,
    failed_tests: Sequence[Package] = (),
    removed: Sequence[str] = (),
) -> Plan:
    """When the sources in use cannot serve, the user is asked about third parties, and the plan is made again."""

    def installed(name: str) -> str | None:
        return None if name in removed else machine.installed_version(name)

    while True:
        result = planner.plan(env, kernels, finder, installed, failed_tests)
        lacking = result.failed or next(iter(result.second_best), None)
        unasked = third_parties(lacking, env, finder.indexes) if lacking and lacking not in finder.only else []
        if result.failed and result.findings[0].code == "triton-missing":  # no publisher of kernels has that
            unasked = []
        named = request.options.sources or request.options.no_index  # then the user has chosen the sources
        if not (lacking and unasked and request.consent) or named or lacking in finder.asked_about:
            break
        finder.asked_about.add(lacking)
        allowed = request.consent(lacking, unasked)
        if not allowed:
            break
        finder.indexes += allowed
    found = [*result.findings, *candidates.reasons(env, result.rejected)]
    backend = next((name for kernel in kernels if kernel.package == lacking for name in kernel.backends), None)
    if backend and result.failed:
        found += for_missing_wheel(env, backend, request, unasked, result.rejected)
    elif backend and unasked:
        found.append(later_release(env, backend, request, unasked))
    for wheel in result.wheels:
        if not wheel.candidate.sha256 and not wheel.candidate.url.startswith("file:"):
            message = (
                f"{wheel.candidate.source} publishes no hash for {wheel.candidate.filename}; it has {wheel.sha256}"
            )
            found.append(warning("unverified-wheel", message))
    return result._replace(findings=unique(_with_fix(found)))


def _with_fix(found: list[Finding]) -> list[Finding]:
    """The first alternative is the fix of the error that leads the list."""
    way = next((finding.fix for finding in found if finding.severity == "note" and finding.fix), "")
    return [finding._replace(fix=way) if finding in errors(found) and not finding.fix else finding for finding in found]


def _with_hub_needs(
    env: Environment, kernels: list[KernelRequirement], remotes: Mapping[str, Sequence[Remote]]
) -> list[KernelRequirement]:
    """Add what the Hub kernels' own metadata demands to the requirement for `kernels`."""
    also, floor = cache.needs(remote.build for chain in remotes.values() for remote in chain)
    recent = not older(env.versions.get("kernels"), floor)
    limits = [(f">={floor}", "the Hub kernel")] if floor else []
    return [
        kernel._replace(also=also, limits=(*kernel.limits, *limits), keep=kernel.keep and recent)
        if kernel.package == "kernels"
        else kernel
        for kernel in kernels
    ]


def _steps(machine: Machine, result: Plan) -> tuple[Step, ...]:
    """The plan as reports and the journal hold it."""
    steps = tuple(
        Step(
            wheel.package.name,
            wheel.package.version,
            redact(wheel.candidate.url),
            wheel.sha256,
            wheel.candidate.source,
            _replaced(machine, wheel.package.name),
        )
        for wheel in result.wheels
    )
    return (result.headers.step, *steps) if result.headers else steps


def _replaced(machine: Machine, name: str) -> str | None:
    spec = catalogue.packages().get(name)
    unregistered = "(a copy with no metadata)" if spec and machine.site.module(spec.modules[0]) else None
    return machine.installed_version(name) or unregistered


def _hub_builds(machine: Machine, env: Environment, name: str, request: Request, finder: Finder) -> list[Remote]:
    """Whether they may be downloaded is for this machine to say, never for a saved report."""
    from kerneldoctor.hub.fetch import HubSources, resolve

    ref, sources = env.dispatcher.hub[name], HubSources(finder.hub_folders, request.options.no_index, request.vouch)
    if request.verb == "download":
        variables = {variable: os.environ[variable] for variable in _TRUST_VARIABLES if variable in os.environ}
        env = request.spelled(env)._replace(variables=variables)
    try:
        chain = resolve(ref, served(env, name), sources)
    except KernelDoctorError as exc:
        if request.verb == "download":
            raise KernelDoctorError.of(_with_branch(env, ref, f).about(stage="listing") for f in exc.findings) from exc
        if exc.code != "hub-no-variant":
            raise
        others = [*other_kernels(env, name, request), *exc.findings[1:]]
        fix = next((other.fix for other in others if other.fix and not request.options.no_index), exc.fix)
        raise KernelDoctorError(exc.code, exc.message, fix, others) from exc
    if request.changes_environment and machine.interpreter.abi != interpreter.running().abi:
        for remote in chain:
            for path in cache.bytecode(remote.build.folder):  # another Python's, which cannot be verified here
                os.unlink(path)
    return chain


def _with_branch(env: Environment, ref: HubRef, finding: Finding) -> Finding:
    """A bare `trust` would take the branch that this machine's diffusers asks for, which may not be the target's."""
    if not finding.runs("trust", ref.repo):
        return finding
    is_known = any(known.repo == ref.repo for known in catalogue.builtin_dispatcher().hub.values())
    if not (is_known and re.fullmatch(r"v[0-9]{1,6}|main", ref.ref)):
        return finding._replace(fix="If you know that repository, consent to it here with `kerneldoctor trust`.")
    return finding._replace(fix=fixes.own(env, "trust", f"{ref.repo}@{ref.ref}"))


def suspect(env: Environment, proposal: Proposal, failure: FailedTest) -> Package | None:
    """The package to try an older version of, after a failed test."""
    wheels, spec = proposal.plan.wheels, catalogue.package_of(failure.backend)
    if spec and spec.signature and failure.code == "api-drift":
        return next((wheel.package for wheel in wheels if wheel.package.name == spec.name), None)
    kernels = catalogue.package_names(proposal.backends)
    return planner.suspect_package(env, wheels, failure.involved, [*kernels, *proposal.constraints.replace])


# `fix`: a broken package that has no wheel.


def why_kept(machine: Machine, repair: Repair, why_not: Sequence[Finding]) -> Sequence[Finding] | None:
    """Why it is not removed; None if it is. A source that is down may have a wheel, so only need overrules that."""
    faults = errors(why_not)
    refused = any(fault.code == "install-refused" for fault in faults)
    if not repair.removable or refused or (outages(faults) and not repair.stops_models):
        return [*faults[:1], *(finding for finding in why_not if finding.code in _WAYS_BACK)]
    refusal = transaction.refusal(machine, repair.package)
    return [refusal] if refusal else None


def on_removal(machine: Machine, repair: Repair, why_not: Sequence[Finding]) -> list[Finding]:
    """What needs it, why it goes, and how to get it back."""
    reason = [
        note(fault.code, f"{repair.package} cannot be replaced, so it goes: {fault.message}")
        for fault in errors(why_not)[:1]
    ]
    ways_back = [finding for finding in why_not if finding.code in _WAYS_BACK]
    return [*transaction.dependants(machine, [repair.package]), *reason, *ways_back]


# `ensure_backend()`: nobody is there to confirm, so the app's policy decides.


def refusals_before_plan(machine: Machine, name: str, policy: InstallPolicy) -> list[Finding]:
    """Why no install is tried."""
    env = machine.env
    try:
        child.check_can_spawn()
    except KernelDoctorError as exc:
        return [exc.finding._replace(severity="note")]
    blocked = obstacles(env, [name]) or triton.headers_lacking(env, [name])  # only a person can consent to adding those
    if blocked:
        return blocked
    # In the middle of a swap a package looks broken, and only the lock tells that from one that is.
    replaces = not (env.interrupted_install or machine.is_stale()) and needs_replacing(env, name)
    return [_forbidden(env, name, policy)] if policy.gate == "off" or (replaces and policy.gate != "replace") else []


def refused_in_app(env: Environment, proposal: Proposal, policy: InstallPolicy) -> list[Finding]:
    """A package is replaced only when the policy says so, and never under the feet of this process."""
    (name,) = proposal.backends
    for step in (step for step in proposal.steps if step.replaces):
        if policy.gate != "replace":
            return [_forbidden(env, name, policy)._replace(severity="error")]
        modules = catalogue.packages()[step.name].modules
        if any(f"{loaded}.".startswith(f"{module}.") for loaded in list(sys.modules) for module in modules):
            message = (
                f"{step.name} {step.replaces} is already imported, so it cannot be replaced; run this, then restart"
            )
            return [error("restart-needed", message, fixes.install(env, name))]
    return []


def _forbidden(env: Environment, name: str, policy: InstallPolicy) -> Finding:
    who = "the argument install=" if policy.narrowed else "KERNELDOCTOR_INSTALL"
    why = "forbids installing" if policy.gate == "off" else "is not 1, so nothing that is installed gets replaced"
    return note("install-refused", f"{who} {why}", fixes.install(env, name))
