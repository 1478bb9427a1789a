"""Carries out a confirmed plan: download, stage, prove in a child process, swap."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from kerneldoctor import catalogue
from kerneldoctor.core.environment import HubKernel
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import Finding, Verdict
from kerneldoctor.core.plan import Progress
from kerneldoctor.hub.cache import Build
from kerneldoctor.installer import transaction
from kerneldoctor.installer.journal import writable_layout
from kerneldoctor.installer.stage import Staged
from kerneldoctor.probe import results
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.site import record_rows
from kerneldoctor.rules.backends import served
from kerneldoctor.rules.conflicts import model_blockers
from kerneldoctor.rules.status import verdict
from kerneldoctor.rules.steps import without
from kerneldoctor.scan import rescan
from kerneldoctor.selftest import imports, runner, verdicts
from kerneldoctor.workflow.planning import Proposal

if TYPE_CHECKING:
    from kerneldoctor.hub.fetch import Remote

log = logging.getLogger("kerneldoctor")


class FailedTest(KernelDoctorError):
    """The staged packages did not work."""

    backend = ""
    involved: tuple[str, ...] = ()  # those of them whose code had a part in it, the likeliest first


def carry_out(
    machine: Machine,
    names: Sequence[str],
    proposal: Proposal,
    remotes: Mapping[str, Sequence[Remote]],
    progress: Progress | None,
    removed: Sequence[str],
) -> tuple[list[Verdict], list[Finding]]:
    """The verdicts afterwards, and what else there is to say. If it raises, the environment is as it was."""
    env, wheels, headers = machine.env, proposal.plan.wheels, proposal.plan.headers
    builds = _download(remotes, progress)
    tested = names or ["native"] * bool(wheels)  # `kernels` may be replaced for no backend's sake
    outcomes: dict[str, runner.Outcome] = {}
    problems: list[Finding] = []

    def prove(staged: Staged | None, departing: list[str]) -> None:
        roots = {dist.name: dist.root for dist in staged.dists} if staged else {}
        arriving = {w.package.name: w.package._replace(location=roots[w.package.name]) for w in wheels}
        kernels = {
            name: HubKernel(chain[-1].repo, chain[-1].commit, chain[-1].variant) for name, chain in builds.items()
        }
        future = without(env, removed)
        future = future._replace(
            packages={**future.packages, **arriving},
            versions={**future.versions, **{name: package.version for name, package in arriving.items()}},
            hub={**env.hub, **kernels},
        )
        jobs = [runner.job(served(future, name), name, builds.get(name, ())) for name in tested]
        unblocks = "kernels" in arriving or bool(model_blockers(env))
        real_gpu = bool(env.gpu and not env.gpu.assumed)
        sites = list(dict.fromkeys(roots.values()))
        outcomes.update(
            runner.try_backends(
                future,
                jobs,
                run=real_gpu,
                staged=sites,
                folders=staged.folders if staged else {},
                hidden=departing,
                started=child,
                models=unblocks and not model_blockers(future),
            )
        )
        problems.extend(verdicts.remember(future, {results.key(future, n): (n, o) for n, o in outcomes.items()}))
        for name, outcome in outcomes.items():
            if outcome.failure:
                code, _, message, fix = verdicts.with_fix(env, name, outcome.failure)
                failure = FailedTest(code, f"{name} failed its test, so nothing was installed: {message}", fix)
                spec = catalogue.package_of(name)
                stage = "run" if outcome.in_kernel else "load"
                failure.findings = (failure.finding.about(package=spec.name if spec else "kernels", stage=stage),)
                failure.backend, failure.involved = name, _owners(staged, outcome.files)
                raise failure

    with runner.start(env.python.executable, "selftest.kernels:main") if tested else contextlib.nullcontext() as child:
        if proposal.steps:
            log.info("Staging %s", ", ".join(f"{step.name} {step.version}" for step in proposal.steps))
        if proposal.steps or removed:
            layout, folders = writable_layout(machine.interpreter), headers.folders if headers else {}
            transaction.install(machine, layout, wheels, proposal.steps, prove, folders, removed)
        else:
            prove(None, [])
            with contextlib.suppress(KernelDoctorError, OSError):  # a read-only environment has nothing to undo
                transaction.record_download(writable_layout(machine.interpreter), proposal.hub)
    try:
        for name, chain in remotes.items():
            for remote, build in zip(chain, builds[name], strict=True):
                from kerneldoctor.hub.fetch import record

                record(remote, build)
    except KernelDoctorError as exc:
        problems.append(exc.finding)
    machine = rescan(machine)
    after = machine.env
    if any(key in after.failed_trials for name in names for key in results.load_keys(after, name)):
        problems += verdicts.remember_loads(machine, after, outcomes)  # the same build, which has now passed
        after = rescan(machine).env
    for name in names:
        if outcomes[name].finding is None:
            imports.note_pass(machine, name, builds.get(name, ()))
    return [verdicts.after_trial(after, verdict(after, name), outcomes[name]) for name in names], problems


def _owners(staged: Staged | None, files: Sequence[str]) -> tuple[str, ...]:
    owner = {}
    for dist in staged.dists if staged else ():
        for path, _, _ in record_rows(dist.record()):
            owner[os.path.normpath(os.path.join(dist.root, path))] = dist.name
    return tuple(owner[path] for path in map(os.path.normpath, files) if path in owner)


def _download(remotes: Mapping[str, Sequence[Remote]], progress: Progress | None) -> dict[str, list[Build]]:
    if not remotes:
        return {}
    from kerneldoctor.hub import fetch

    return {name: [fetch.download(remote, progress) for remote in chain] for name, chain in remotes.items()}


def discard(chain: Sequence[Remote]) -> None:
    """A build that failed its test must not look ready."""
    for remote in chain:
        if remote.entries:
            shutil.rmtree(remote.build.folder, ignore_errors=True)
