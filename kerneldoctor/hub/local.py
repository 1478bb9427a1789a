"""A Hub kernel's state, from this machine alone. Reads the Hub's cache and never alters it."""

from __future__ import annotations

import os
from typing import NamedTuple

from kerneldoctor.core.environment import Environment, HubKernel, HubRef
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import Finding, error, errors
from kerneldoctor.core.text import listing
from kerneldoctor.hub import cache, grants, trust, variants
from kerneldoctor.hub.cache import Build
from kerneldoctor.rules import fixes


class Located(NamedTuple):
    """A kernel's builds if it can be loaded, else what stands in the way. With neither, it is just absent."""

    builds: tuple[Build, ...] = ()  # dependencies first; empty unless every one is here, trusted and intact
    findings: tuple[Finding, ...] = ()


def survey(env: Environment) -> dict[str, HubKernel]:
    """The state of each Hub backend, from a quick check of its files."""
    by_source: dict[tuple[str, str], HubKernel] = {}
    for ref in env.dispatcher.hub.values():
        if (ref.repo, ref.ref) not in by_source:
            by_source[ref.repo, ref.ref] = _summary(ref, locate(ref, env, thorough=False))
    return {name: by_source[ref.repo, ref.ref] for name, ref in env.dispatcher.hub.items()}


def _summary(ref: HubRef, located: Located) -> HubKernel:
    if not located.builds:
        return HubKernel(ref.repo, findings=located.findings)
    main = located.builds[-1]
    carried = any(build.carried for build in located.builds)
    return HubKernel(ref.repo, main.commit, main.variant, *cache.needs(located.builds), located.findings, carried)


def refusal(env: Environment, repo: str, decision: trust.Decision) -> Finding:
    """The finding for a decision against a repository, with the step that would change it."""
    if decision.reason == "disabled":
        message = f"{repo} is remote code, and DIFFUSERS_DISABLE_REMOTE_CODE forbids all of that"
        return error("hub-untrusted", message, fixes.unset(env.python, "DIFFUSERS_DISABLE_REMOTE_CODE"))
    message = f"{repo} is remote code from a publisher that is not known to be trusted"
    return error("hub-untrusted", message, fixes.own(env, "trust", repo))


def needs_grant(env: Environment, build: Build, wheelhouse: str | None = None) -> Finding:
    """The finding for a build from a wheelhouse that has no grant. Its fix needs no network."""
    message = (
        f"{build.repo} at {build.commit[:12]} is remote code from {wheelhouse or 'a wheelhouse'}, "
        "and a folder cannot prove who published it, so it needs a grant"
    )
    if wheelhouse:
        message += ", or a yes at the prompt of an install without --yes"
    where = ["--find-links", wheelhouse] if wheelhouse else []
    return error("hub-untrusted", message, fixes.own(env, "trust", f"{build.repo}@{build.commit}", *where))


def locate(ref: HubRef, env: Environment, *, thorough: bool, parents: tuple[str, ...] = ()) -> Located:
    """Trust comes first: files that may not run are not even read."""
    if ref.repo in parents or not trust.is_repo(ref.repo):
        return Located(findings=(error("api-drift", f"{ref.repo} is no repository, or depends on itself"),))
    consent, problems = grants.in_force()
    try:
        receipts = cache.read_receipts(ref.repo)
    except KernelDoctorError as exc:
        forbidden = isinstance(exc.__cause__, PermissionError)  # which says nothing against the kernel
        problems.append(exc.finding if forbidden else error("hub-tampered", exc.message))
        receipts = cache.Receipts()

    granted = trust.granted_commits(ref.repo, consent)
    # Under a grant the newest granted commit is the one wanted, even while an older one is on disk.
    decision, pinned = trust.decide_newest(
        ref.repo, consent, env.variables, publisher_trusted=receipts.publisher_trusted
    )
    recorded = [build for build in receipts.builds if _is_usable(build, env)]
    ungranted = [build for build in recorded if build.carried and build.commit not in granted]
    waiting = [needs_grant(env, build) for build in ungranted if build.ref == ref.ref][:1]
    if not decision.allowed:
        why = waiting[0] if waiting and decision.reason != "disabled" else refusal(env, ref.repo, decision)
        return Located(findings=(why, *problems))
    if errors(problems):
        return Located(findings=tuple(problems))
    allowed = [build for build in recorded if build not in ungranted]
    build = _recorded(allowed, ref, pinned) or _unrecorded(ref, pinned, env)
    if build is None:
        return Located(findings=() if pinned else tuple(waiting))
    found = cache.faults(build, thorough=thorough)
    if found:
        message = f"the cached {ref.repo} is not what was downloaded: {listing(found, 3)} (in {build.folder})"
        return Located(findings=(error("hub-tampered", message),))
    builds: tuple[Build, ...] = ()
    for dependency in build.metadata.depends:
        below = locate(dependency, env, thorough=thorough, parents=(*parents, ref.repo))
        if not below.builds:
            return below
        builds += below.builds
    return Located((*builds, build))


def _is_usable(build: Build, env: Environment) -> bool:
    """Does it fit, and is it still on disk?"""
    fits = bool(variants.fitting([build.variant], env)) and variants.runs_on_gpu(build.metadata.archs, env)
    return fits and os.path.isdir(build.folder)


def _recorded(builds: list[Build], ref: HubRef, pinned: str | None) -> Build | None:
    """The newest of those that kerneldoctor put here, at the commit or branch that is wanted."""
    for build in builds:
        wanted = build.commit == pinned if pinned else build.ref == ref.ref
        if wanted:
            return build
    return None


def _unrecorded(ref: HubRef, pinned: str | None, env: Environment) -> Build | None:
    """The best build that `kernels` downloaded by itself."""
    for kind in ("kernels", "models"):
        commit = pinned or cache.read_ref(ref.repo, kind, ref.ref)
        if commit is None:
            continue
        try:
            names = os.listdir(os.path.join(cache.repo_folder(ref.repo, kind), "snapshots", commit, "build"))
        except (OSError, ValueError):
            continue
        for name in variants.fitting(names, env):
            build = cache.implied_receipt(Build(ref.repo, kind, ref.ref, commit, name))
            if build and variants.runs_on_gpu(build.metadata.archs, env):
                return build
    return None


def verified_builds(env: Environment, backend: str) -> tuple[Build, ...]:
    """Those of a Hub backend that looked ready, hashed now. Raises KernelDoctorError."""
    located = locate(env.dispatcher.hub[backend], env, thorough=True)
    if not located.builds:
        found = located.findings or [error("hub-tampered", f"{env.dispatcher.hub[backend].repo} has just vanished")]
        raise KernelDoctorError.of(f._replace(fix=f.fix or fixes.install(env, backend)) for f in found)
    return located.builds
