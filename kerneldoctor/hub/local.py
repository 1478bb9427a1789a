"""A Hub kernel's state, from this machine alone. Reads the Hub's cache and never alters it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.hub import cache, grants, trust, variants
from kerneldoctor.hub.cache import Build
from kerneldoctor.model.environment import Environment, HubKernel, HubRef
from kerneldoctor.model.finding import Finding, error, errors
from kerneldoctor.model.text import listing
from kerneldoctor.rules import advice


class Located(NamedTuple):
    builds: tuple[Build, ...] = ()  # dependencies first; empty unless every one is here, trusted and intact
    findings: tuple[Finding, ...] = ()


def survey(env: Environment) -> dict[str, HubKernel]:
    by_source: dict[tuple[str, str], HubKernel] = {}
    for ref in env.dispatcher.hub.values():
        if (ref.repo, ref.ref) not in by_source:
            by_source[ref.repo, ref.ref] = _summary(ref, locate(ref, env, thorough=False))
    return {name: by_source[ref.repo, ref.ref] for name, ref in env.dispatcher.hub.items()}


def _summary(ref: HubRef, located: Located) -> HubKernel:
    if not located.builds:
        return HubKernel(ref.repo, findings=located.findings)
    main = located.builds[-1]
    return HubKernel(ref.repo, main.commit, main.variant, *cache.needs(located.builds), located.findings)


def refusal(env: Environment, repo: str, decision: trust.Decision) -> Finding:
    if decision.reason == "disabled":
        message = f"{repo} is remote code, and DIFFUSERS_DISABLE_REMOTE_CODE forbids all of that"
        return error("hub-untrusted", message, advice.unset(env.python, "DIFFUSERS_DISABLE_REMOTE_CODE"))
    message = f"{repo} is remote code from a publisher that is not known to be trusted"
    return error("hub-untrusted", message, advice.own(env, "trust", repo))


def locate(ref: HubRef, env: Environment, *, thorough: bool, parents: tuple[str, ...] = ()) -> Located:
    """Trust comes first: files that may not run are not even read."""
    if ref.repo in parents or not trust.is_repo(ref.repo):
        return Located(findings=(error("api-drift", f"{ref.repo} is no repository, or depends on itself"),))
    consent, problems = grants.in_force()
    try:
        receipts = cache.read_receipts(ref.repo)
    except KernelDoctorError as exc:
        receipts, problems = cache.Receipts(), [*problems, error("hub-tampered", exc.message)]

    def decide(commit: str | None) -> trust.Decision:
        seen = receipts.publisher_trusted
        return trust.decide(ref.repo, commit, publisher_trusted=seen, grants=consent, variables=env.variables)

    granted = trust.granted_commits(ref.repo, consent)
    if not (decision := decide(next(iter(granted), None))).allowed:
        return Located(findings=(refusal(env, ref.repo, decision), *problems))
    if errors(problems):
        return Located(findings=tuple(problems))
    # Under a grant the newest granted commit is the one wanted, even while an older one is on disk.
    pinned = granted[0] if decision.reason == "grant" else None
    wanted = [b for b in receipts.builds if (b.commit == pinned if pinned else b.ref == ref.ref)]
    usable = (b for b in wanted if variants.fitting([b.variant], env) and variants.runs_on_gpu(b.metadata.archs, env))
    build = next((b for b in usable if os.path.isdir(b.folder)), None) or next(_unrecorded(ref, pinned, env), None)
    if build is None:
        return Located()
    from kerneldoctor.hub.integrity import faults

    if found := faults(build, thorough=thorough):
        message = f"the cached {ref.repo} is not what was downloaded: {listing(found, 3)} (in {build.folder})"
        return Located(findings=(error("hub-tampered", message),))
    builds: tuple[Build, ...] = ()
    for dependency in build.metadata.depends:
        below = locate(dependency, env, thorough=thorough, parents=(*parents, ref.repo))
        if not below.builds:
            return below
        builds += below.builds
    return Located((*builds, build))


def _unrecorded(ref: HubRef, pinned: str | None, env: Environment) -> Iterator[Build]:
    """Builds that `kernels` downloaded by itself."""
    for kind in ("kernels", "models"):
        root = cache.repo_folder(ref.repo, kind)
        try:
            commit = pinned or ref.ref
            if not re.fullmatch(trust.COMMIT, commit):
                with open(os.path.join(root, "refs", ref.ref), encoding="ascii") as file:
                    commit = file.read(64).strip()
            names = os.listdir(os.path.join(root, "snapshots", commit, "build"))
        except (OSError, ValueError):
            continue
        for name in variants.fitting(names, env) if re.fullmatch(trust.COMMIT, commit) else ():
            build = _vouched_for(Build(ref.repo, kind, ref.ref, commit, name))
            if build and variants.runs_on_gpu(build.metadata.archs, env):
                yield build


def _vouched_for(build: Build) -> Build | None:
    """The receipt that the cache itself implies: each blob is named after its hash. None if it implies none."""
    from kerneldoctor.hub import integrity

    files = {}
    try:
        with open(os.path.join(build.folder, "metadata.json"), "rb") as stream:
            metadata = cache.parse_metadata(stream.read())
        for path in integrity.listing(build.folder):
            full = os.path.join(build.folder, path)
            if os.path.islink(full):
                file, git_id = integrity.hashes(full)
                digest = metadata.digests.get(path)
                named = os.path.basename(os.readlink(full)) in (file.sha256, git_id)
                intact = integrity.matches_digest(file, digest) if digest else named
                files[path] = file if intact else file._replace(sha256="")
    except (OSError, ValueError):
        return None
    complete = any(path.endswith(("__init__.py", ".zip")) for path in files) and set(metadata.digests) <= set(files)
    return build._replace(metadata=metadata, files=files) if complete else None
