"""Where each build of a Hub kernel comes from: this machine, a wheelhouse, or the Hub."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.hub import cache, fetch, grants, local, saved, trust, variants
from kerneldoctor.hub.cache import Build
from kerneldoctor.hub.client import Entry
from kerneldoctor.hub.fetch import Remote
from kerneldoctor.hub.saved import Saved
from kerneldoctor.hub.trust import Offer
from kerneldoctor.model.environment import Environment, HubRef
from kerneldoctor.model.settings import Settings
from kerneldoctor.model.text import listing
from kerneldoctor.rules import fleet

_SAVE_IT = (
    "Leave out --no-index and KERNELDOCTOR_NO_INDEX to ask the Hub. "
    "Or, on a machine with a network, run `kerneldoctor download` with --replay and this machine's `check --json`."
)


class Reach(NamedTuple):
    """The wheelhouses that hold Hub kernels, and the terms of their use."""

    wheelhouses: tuple[str, ...] = ()
    no_index: bool = False  # then the Hub is not asked
    vouch: Callable[[Offer], bool] | None = None  # asks a person about a kernel that has no grant

    @staticmethod
    def of(options: Settings, vouch: Callable[[Offer], bool] | None = None) -> Reach:
        """What these options allow."""
        return Reach(saved.holding_kernels(options), options.no_index, vouch)


def resolve(ref: HubRef, env: Environment, reach: Reach, parents: tuple[str, ...] = ()) -> list[Remote]:
    """What to fetch, dependencies first. Each is judged for trust before anything of it is fetched."""
    if ref.repo in parents or not trust.is_repo(ref.repo):
        raise KernelDoctorError("api-drift", f"{ref.repo} is no repository, or depends on itself")
    granted = trust.granted_commits(ref.repo, grants.in_force()[0])
    on_disk = local.locate(ref, env, thorough=True).builds
    if on_disk and not _is_superseded(on_disk[-1], env, reach, granted):
        return [Remote(build) for build in on_disk]
    remote = _choose(ref, env, reach, granted)
    dependencies = []
    for dependency in remote.build.metadata.depends:
        dependencies += resolve(dependency, env, reach, (*parents, ref.repo))
    return [*dependencies, remote]


def _is_superseded(build: Build, env: Environment, reach: Reach, granted: list[str]) -> bool:
    """A grant for another commit, which a wheelhouse holds, is how a site with no network moves on."""
    if not granted or granted[0] == build.commit:
        return False
    fitting = _fitting(saved.find(reach.wheelhouses, build.repo), env)
    return any((item.manifest.ref, item.manifest.commit) == (build.ref, granted[0]) for item, _ in fitting)


def _fitting(items: list[Saved], env: Environment) -> list[tuple[Saved, Build]]:
    """Those that this torch and GPU can load, verified."""
    builds = [(item, saved.verified(item)) for item in items if variants.fitting([item.manifest.variant], env)]
    return [(item, build) for item, build in builds if variants.runs_on_gpu(build.metadata.archs, env)]


def _choose(ref: HubRef, env: Environment, reach: Reach, granted: list[str]) -> Remote:
    items = saved.find(reach.wheelhouses, ref.repo)
    pinned = _pinned(ref.repo, env) if items else None
    fitting = _fitting([item for item in items if ref.ref == item.manifest.ref or pinned == item.manifest.commit], env)
    for commit in [pinned] if pinned else granted:
        for item, build in fitting:
            if build.commit == commit:
                return _remote(ref, item, build, confirmed=False)
    if not reach.no_index:
        try:
            return fetch.from_hub(ref, env)  # which, unlike a folder, can vouch for a publisher
        except KernelDoctorError as exc:
            if exc.code not in ("hub-unreachable", "hub-untrusted") or not fitting:
                raise
    if not fitting:
        raise _not_saved(ref, env, items)
    return _confirmed(ref, env, reach, *fitting[0])


def _pinned(repo: str, env: Environment) -> str | None:
    """The one commit that would be loaded, where only a grant allows the repository. Raises if none may be."""
    consent, _ = grants.in_force()
    newest = next(iter(trust.granted_commits(repo, consent)), None)
    try:
        seen = cache.read_receipts(repo).publisher_trusted
    except KernelDoctorError:
        seen = False
    decision = trust.decide(repo, newest, publisher_trusted=seen, grants=consent, variables=env.variables)
    if decision.reason == "disabled":
        raise KernelDoctorError.of([local.refusal(env, repo, decision)])
    return newest if decision.reason == "grant" else None


def _confirmed(ref: HubRef, env: Environment, reach: Reach, item: Saved, build: Build) -> Remote:
    consent, problems = grants.in_force()
    first = next((grant for grant in consent if grant.repo.lower() == ref.repo.lower()), None)
    if first and first.granted.startswith("KERNELDOCTOR_TRUST") and _pinned(ref.repo, env):
        # A stored grant comes after that one, and so would change nothing.
        message = f"{first.granted} holds {ref.repo} at {first.commit}, and {item.wheelhouse} has another commit"
        raise KernelDoctorError("hub-untrusted", message, f"Put {ref.repo}@{build.commit} there in its place.")
    if reach.vouch is None or not reach.vouch(item.offer):
        raise KernelDoctorError.of([local.needs_grant(env, build, item.wheelhouse), *problems])
    return _remote(ref, item, build, confirmed=True)


def _remote(ref: HubRef, item: Saved, build: Build, *, confirmed: bool) -> Remote:
    entries = tuple(Entry(path, file.size, "", file.sha256) for path, file in build.files.items())
    return Remote(build._replace(repo=ref.repo), entries, saved_in=item.files_folder, confirmed=confirmed)


def _not_saved(ref: HubRef, env: Environment, items: list[Saved]) -> KernelDoctorError:
    message = f"--no-index allows only the wheelhouses, and they hold no {ref.repo}"
    if items:
        torch = env.torch.version if env.torch else ""
        gpu = fleet.label(env) if env.gpu else "CPU"
        others = listing(f"{item.manifest.ref} as {item.manifest.variant}" for item in items)
        message += f" {ref.ref} for torch {torch} on the {gpu}; they hold {others}"
    return KernelDoctorError("hub-no-variant", message, _SAVE_IT)
