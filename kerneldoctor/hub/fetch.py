"""Finds the build of a Hub kernel that fits, here, in a wheelhouse or on the Hub. Nothing here imports it."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable
from typing import NamedTuple

from kerneldoctor.core import storage
from kerneldoctor.core.environment import Environment, HubRef
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import note
from kerneldoctor.core.plan import Progress
from kerneldoctor.core.storage import lock
from kerneldoctor.core.text import listing
from kerneldoctor.hub import cache, grants, local, saved, trust, variants
from kerneldoctor.hub.cache import Build, File, Metadata
from kerneldoctor.hub.client import Hub, RepoFile, Revision
from kerneldoctor.hub.saved import SavedBuild
from kerneldoctor.hub.trust import Offer
from kerneldoctor.rules import fixes, multigpu

_SAVE_IT = (
    "Leave out --no-index and KERNELDOCTOR_NO_INDEX to ask the Hub. "
    "Or, on a machine with a network, run `kerneldoctor download` with --replay and this machine's `check --json`."
)


class Remote(NamedTuple):
    """A build that was chosen, and the files that the Hub lists for it."""

    build: Build
    entries: tuple[RepoFile, ...] = ()  # none when the build is already on disk
    publisher_trusted: bool | None = None
    saved_in: str | None = None  # the folder of its files in a wheelhouse, where it does not come from the Hub
    confirmed: bool = False  # a person has just said yes to it, which becomes a grant once it is installed

    @property
    def label(self) -> str:
        """As a plan names it."""
        build = self.build
        size = sum(entry.size for entry in self.entries) or sum(file.size for file in build.files.values())
        origin = ", from a wheelhouse" if build.carried else ""
        return f"{build.repo} at {build.commit}, {build.variant} ({size / 2**20:.1f} MiB){origin}"


def from_hub(ref: HubRef, env: Environment) -> Remote:
    """The Hub's best build for this machine. It is judged for trust before anything of it is fetched."""
    pinned, publisher_trusted = _consent(ref.repo, env)
    hub = Hub()
    revision = hub.revision(ref.repo, pinned or ref.ref)
    entries = _by_variant(hub.files(revision))
    lacks_gpu = ""
    for variant in variants.fitting(entries, env):
        metadata = _metadata(hub, revision, f"build/{variant}/metadata.json", entries[variant])
        if variants.runs_on_gpu(metadata.archs, env):
            build = Build(ref.repo, revision.kind, ref.ref, revision.commit, variant, metadata)
            return Remote(build, tuple(entries[variant]), publisher_trusted)
        lacks_gpu = f"its build {variant} has code only for {', '.join(metadata.archs)}"
    raise _no_variant(ref, env, list(entries), lacks_gpu)


def _by_variant(files: list[RepoFile]) -> dict[str, list[RepoFile]]:
    entries: dict[str, list[RepoFile]] = {}
    for entry in files:
        parts = entry.path.split("/")
        if len(parts) > 2 and parts[0] == "build" and not cache.is_bytecode_cache(entry.path):
            entries.setdefault(parts[1], []).append(entry)
    return entries


def _machine(env: Environment) -> str:
    return f"torch {env.torch.version if env.torch else ''} on the {multigpu.label(env) if env.gpu else 'CPU'}"


def _no_variant(ref: HubRef, env: Environment, names: list[str], lacks_gpu: str) -> KernelDoctorError:
    why = lacks_gpu or f"it has builds for: {variants.on_offer(names, env)}"
    message = f"{ref.repo} {ref.ref} has no build for {_machine(env)}; {why}"
    alternatives = []
    newest = None if lacks_gpu else fixes.newest_torch(env, variants.built_for(names, env))
    if newest:
        alternatives.append(
            note("advice", f"the newest torch that has a build of {ref.repo} is {newest[0]}", newest[1])
        )
    return KernelDoctorError(
        "hub-no-variant", message, "Use one of those torch builds, or else native attention.", alternatives
    )


def _consent(repo: str, env: Environment) -> tuple[str | None, bool | None]:
    """The commit that a grant pins, if a grant is what allows it, and what the Hub says of the publisher."""
    consent, problems = grants.in_force()
    decision, pinned = trust.decide_newest(repo, consent, env.variables, publisher_trusted=False)
    hub_says = None
    if decision.reason == "no-consent":
        try:
            hub_says = Hub().publisher_trusted(repo)
            decision, pinned = trust.decide_newest(repo, consent, env.variables, publisher_trusted=hub_says)
        except KernelDoctorError as exc:  # unknown is no
            problems.append(exc.finding._replace(severity="note"))
    if not decision.allowed:
        raise KernelDoctorError.of([local.refusal(env, repo, decision), *problems])
    return pinned, hub_says


def _metadata(hub: Hub, revision: Revision, path: str, entries: list[RepoFile]) -> Metadata:
    if all(entry.path != path for entry in entries):
        return Metadata()  # the oldest builds have none
    try:
        return cache.parse_metadata(hub.read(revision, path))
    except ValueError as exc:
        raise KernelDoctorError("api-drift", f"{path} of {revision.repo} cannot be read: {exc}") from exc


def download(remote: Remote, progress: Progress | None) -> Build:
    """Make the build's folder hold exactly its files, and return it with their hashes."""
    build = remote.build
    if not remote.entries:
        return build
    if remote.saved_in:
        with contextlib.suppress(OSError):  # it lies beside the grants, where not everyone may write
            storage.make_folder(os.path.dirname(build.folder))
        _check_writable(os.path.dirname(build.folder), "kerneldoctor's own folder", "KERNELDOCTOR_HOME")
        with lock(f"{build.folder}.lock"):
            saved.put_in_place(build, remote.saved_in)
        return build
    root = cache.repo_folder(build.repo, build.kind)
    _check_writable(root, "the Hub's cache", "HF_HOME")
    with lock(os.path.join(os.path.dirname(root), ".locks", os.path.basename(root), "kerneldoctor.lock")):
        return _fill(remote, build.folder, os.path.join(root, "blobs"), progress)


def save(remote: Remote, wheelhouse: str, progress: Progress | None) -> None:
    """Put the build in a wheelhouse, whole or not at all. The Hub's cache here is left as it is."""
    build = remote.build
    with saved.scratch(wheelhouse) as scratch:
        files = os.path.join(scratch, "files")
        if remote.entries and not remote.saved_in:
            build = _fill(remote, files, scratch, progress)
        else:
            saved.copy(build, remote.saved_in or build.folder, files)
        saved.keep(build, files, wheelhouse)


def _fill(remote: Remote, folder: str, partials: str, progress: Progress | None) -> Build:
    build = remote.build
    wanted = {entry.path.removeprefix(f"build/{build.variant}/"): entry for entry in remote.entries}
    for path in cache.list_files(folder):
        if path not in wanted:
            os.unlink(os.path.join(folder, path))
    # The module that Python looks for comes last, so that a build is not importable before it is whole.
    order = sorted(wanted, key=lambda path: (path.endswith("__init__.py"), -path.count("/")))
    files, git_ids = {}, {}
    for path in order:
        target, digest = os.path.join(folder, path), build.metadata.digests.get(path)
        files[path], git_ids[path] = _fetch_file(build, wanted[path], digest, target, partials, progress)
    # Small files are listed by their git id. A mirror that makes up its own ids matches none, and proves nothing.
    small = [path for path in order if not wanted[path].sha256]
    wrong = [path for path in small if git_ids[path] != wanted[path].git_id]
    if 0 < len(wrong) < len(small):
        shutil.rmtree(folder)
        raise _not_as_published(build, wanted[wrong[0]])
    return build._replace(files=files)


def _check_writable(folder: str, what: str, variable: str) -> None:
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    if not storage.writable(folder):
        fix = f"Set {variable} to a folder that this user may write to."
        raise KernelDoctorError("install-refused", f"{what} cannot be written: {folder}", fix)


def record(remote: Remote, build: Build) -> None:
    """Store the receipt of a build that has passed its test, and the grant that was given for it."""
    if remote.entries:
        cache.record(build.repo, build, remote.publisher_trusted)
    if remote.confirmed:
        grants.add(build.repo, build.commit)


def share(remote: Remote) -> None:
    """Let plain `kernels` find the build offline, and `hf cache prune` keep it, by writing the ref of its branch.

    Only for a trusted publisher: offline, `kernels` loads whatever a ref names, and a grant can be withdrawn.
    """
    build = remote.build
    if build.carried:
        return
    seen = remote.publisher_trusted if remote.entries else cache.read_receipts(build.repo).publisher_trusted
    decision = trust.decide(build.repo, build.commit, publisher_trusted=bool(seen), grants=(), variables={})
    if decision.reason == "publisher":
        cache.write_ref(build, replace=bool(remote.entries))


def _not_as_published(build: Build, entry: RepoFile) -> KernelDoctorError:
    message = f"{entry.path} of {build.repo} arrived with another size or hash than the Hub publishes"
    return KernelDoctorError("hub-tampered", message, "Try again; if it stays so, tell the publisher.")


def _fetch_file(
    build: Build, entry: RepoFile, digest: str | None, target: str, partials: str, progress: Progress | None
) -> tuple[File, str]:
    if os.path.isfile(target):
        file, git_id = cache.hashes(target)
        if entry.sha256 == file.sha256 or (git_id == entry.git_id and _as_published(file, entry, digest)):
            return file, git_id
    partial = os.path.join(partials, f"{storage.digest(build.commit, entry.path)}.incomplete")
    for folder in (os.path.dirname(partial), os.path.dirname(target)):
        os.makedirs(folder, exist_ok=True)
    Hub().download(Revision(build.repo, build.kind, build.commit), entry, partial, progress)
    file, git_id = cache.hashes(partial)
    if not _as_published(file, entry, digest):
        os.unlink(partial)
        raise _not_as_published(build, entry)
    if os.path.isdir(target) and not os.path.islink(target):
        shutil.rmtree(target)
    os.replace(partial, target)
    return file, git_id


def _as_published(file: File, entry: RepoFile, digest: str | None) -> bool:
    listed = file.size == entry.size and entry.sha256 in (None, file.sha256)
    return listed and (digest is None or cache.matches_digest(file, digest))


# Where each build of a Hub kernel comes from: this machine, a wheelhouse, or the Hub.


class HubSources(NamedTuple):
    """The wheelhouses that hold Hub kernels, and how they may be used."""

    wheelhouses: tuple[str, ...] = ()
    no_index: bool = False  # then the Hub is not asked
    vouch: Callable[[Offer], bool] | None = None  # asks a person about a kernel that has no grant


def resolve(ref: HubRef, env: Environment, sources: HubSources, parents: tuple[str, ...] = ()) -> list[Remote]:
    """What to fetch, dependencies first. Each is judged for trust before anything of it is fetched."""
    if ref.repo in parents or not trust.is_repo(ref.repo):
        raise KernelDoctorError("api-drift", f"{ref.repo} is no repository, or depends on itself")
    granted = trust.granted_commits(ref.repo, grants.in_force()[0])
    on_disk = local.locate(ref, env, thorough=True).builds
    if on_disk and not _is_superseded(on_disk[-1], env, sources, granted):
        return [Remote(build) for build in on_disk]
    remote = _choose(ref, env, sources, granted)
    dependencies = []
    for dependency in remote.build.metadata.depends:
        dependencies += resolve(dependency, env, sources, (*parents, ref.repo))
    return [*dependencies, remote]


def _is_superseded(build: Build, env: Environment, sources: HubSources, granted: list[str]) -> bool:
    """A grant for another commit, which a wheelhouse holds, is how a site with no network moves on."""
    if not granted or granted[0] == build.commit:
        return False
    fitting = _fitting(saved.find(sources.wheelhouses, build.repo), env)
    return any((item.manifest.ref, item.manifest.commit) == (build.ref, granted[0]) for item, _ in fitting)


def _fitting(items: list[SavedBuild], env: Environment) -> list[tuple[SavedBuild, Build]]:
    """Those that this torch and GPU can load, verified."""
    builds = [(item, saved.verified(item)) for item in items if variants.fitting([item.manifest.variant], env)]
    return [(item, build) for item, build in builds if variants.runs_on_gpu(build.metadata.archs, env)]


def _choose(ref: HubRef, env: Environment, sources: HubSources, granted: list[str]) -> Remote:
    items = saved.find(sources.wheelhouses, ref.repo)
    pinned = _pinned(ref.repo, env) if items else None
    fitting = _fitting([item for item in items if ref.ref == item.manifest.ref or pinned == item.manifest.commit], env)
    for commit in [pinned] if pinned else granted:
        for item, build in fitting:
            if build.commit == commit:
                return _remote(ref, item, build, confirmed=False)
    if not sources.no_index:
        try:
            return from_hub(ref, env)  # which, unlike a folder, can confirm a publisher
        except KernelDoctorError as exc:
            if exc.code not in ("hub-unreachable", "hub-untrusted") or not fitting:
                raise
    if not fitting:
        raise _not_saved(ref, env, items)
    return _confirmed(ref, env, sources, *fitting[0])


def _pinned(repo: str, env: Environment) -> str | None:
    """The one commit that would be loaded, where only a grant allows the repository. Raises if none may be."""
    consent, _ = grants.in_force()
    try:
        seen = cache.read_receipts(repo).publisher_trusted
    except KernelDoctorError:
        seen = False
    decision, pinned = trust.decide_newest(repo, consent, env.variables, publisher_trusted=seen)
    if decision.reason == "disabled":
        raise KernelDoctorError.of([local.refusal(env, repo, decision)])
    return pinned


def _confirmed(ref: HubRef, env: Environment, sources: HubSources, item: SavedBuild, build: Build) -> Remote:
    consent, problems = grants.in_force()
    first = next((grant for grant in consent if grant.repo.lower() == ref.repo.lower()), None)
    if first and first.granted.startswith("KERNELDOCTOR_TRUST") and _pinned(ref.repo, env):
        # A stored grant comes after that one, and so would change nothing.
        message = f"{first.granted} holds {ref.repo} at {first.commit}, and {item.wheelhouse} has another commit"
        raise KernelDoctorError("hub-untrusted", message, f"Put {ref.repo}@{build.commit} there in its place.")
    if sources.vouch is None or not sources.vouch(item.offer):
        raise KernelDoctorError.of([local.needs_grant(env, build, item.wheelhouse), *problems])
    return _remote(ref, item, build, confirmed=True)


def _remote(ref: HubRef, item: SavedBuild, build: Build, *, confirmed: bool) -> Remote:
    entries = tuple(RepoFile(path, file.size, "", file.sha256) for path, file in build.files.items())
    return Remote(build._replace(repo=ref.repo), entries, saved_in=item.files_folder, confirmed=confirmed)


def _not_saved(ref: HubRef, env: Environment, items: list[SavedBuild]) -> KernelDoctorError:
    message = f"--no-index allows only the wheelhouses, and they hold no {ref.repo}"
    if items:
        others = listing(f"{item.manifest.ref} as {item.manifest.variant}" for item in items)
        message += f" {ref.ref} for {_machine(env)}; they hold {others}"
    return KernelDoctorError("hub-no-variant", message, _SAVE_IT)
