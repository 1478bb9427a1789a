"""`trust`: list, grant and withdraw consent for Hub kernels."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from kerneldoctor.core import settings
from kerneldoctor.core.environment import Hardware
from kerneldoctor.core.errors import KernelDoctorError, UsageError, bad_input
from kerneldoctor.core.finding import Command, Finding, error, errors, note, warning
from kerneldoctor.core.settings import Settings, is_true
from kerneldoctor.core.text import shorten
from kerneldoctor.hub import grants, saved
from kerneldoctor.hub.trust import COMMIT, Grant, Offer, granted_commits, is_repo
from kerneldoctor.installer import sources
from kerneldoctor.probe import interpreter
from kerneldoctor.probe.app import CallingApp
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import apps, fixes, steps
from kerneldoctor.rules.status import verdict
from kerneldoctor.scan import scan


class TrustReport(NamedTuple):
    """What `trust` answers; `offer` is set when a grant was asked for."""

    ok: bool
    findings: tuple[Finding, ...] = ()
    grants: tuple[Grant, ...] = ()  # those in force afterwards
    offer: Offer | None = None
    next: tuple[str, ...] | None = None  # after a grant, the install that it allows


def trust(
    repo: str | None = None,
    *,
    revoke: bool = False,
    python: settings.StrPath | None = None,
    find_links: settings.Many = None,
    confirm: Callable[[Offer], bool] | None = None,
) -> TrustReport:
    """With no repository, list. Else grant `OWNER/NAME[@REVISION]` at one commit, or with `revoke` withdraw it.

    A kernel that `download` saved in one of `find_links` is granted with no request to the Hub.
    """
    name, _, revision = (repo or "").partition("@")
    if (repo is not None or revoke) and not is_repo(name):
        raise bad_input(f"{shorten(name, 80)!r} is not a Hub repository; name one like SageAttention/sage-attention")
    offer, found = None, []
    try:
        if revoke:
            found = _revoke(name, revision)
        elif repo is not None:
            offer = _offer(name, revision, python, find_links)
            found = _grant(offer, confirm)
    except UsageError:
        raise
    except KernelDoctorError as exc:
        found = list(exc.findings)
    in_force, problems = grants.in_force()
    # A damaged store that stopped the change is already among the errors.
    problems = [problem for problem in problems if problem._replace(severity="error") not in found]
    ok = not errors(found) and all(problem.code != "store-damaged" for problem in problems)
    step = _install_for(offer, python) if offer and ok else None
    return TrustReport(ok, (*found, *problems), tuple(in_force), offer, steps.words(step))


def _install_for(offer: Offer, python: settings.StrPath | None) -> Command | None:
    env = scan(settings.load(python), needed=False).env
    where = ["--no-index", "--find-links", offer.folder] if offer.folder else []
    for name, ref in env.dispatcher.hub.items():
        if ref.repo != offer.repo or not apps.can_call(env, name):
            continue
        status = verdict(env, name).status
        if status == "missing" or (where and status == "ready" and env.hub[name].commit != offer.commit):
            return fixes.own(env, "install", fixes.word_for(name), *where)
    return None


def _offer(repo: str, revision: str, python: settings.StrPath | None, find_links: settings.Many) -> Offer:
    # The branch that the app asks for is the one that will be loaded.
    target = interpreter.find(python, needed=False)
    dispatcher = Machine(target, Hardware(), (), CallingApp.of(None)).env.dispatcher
    used = next((ref for ref in dispatcher.hub.values() if ref.repo.lower() == repo.lower()), None)
    if used:
        repo = used.repo
        revision = revision or used.ref
    offer = _saved_offer(repo, revision, settings.load(find_links=find_links))
    if offer:
        return offer
    if find_links:
        message = f"no folder given to --find-links holds {repo} {shorten(revision, 80)}".rstrip()
        raise KernelDoctorError("hub-no-variant", message, "Name the folder that `kerneldoctor download` wrote.")
    try:
        return _hub_offer(repo, revision)
    except KernelDoctorError as exc:
        if exc.code != "hub-unreachable":
            raise
        if re.fullmatch(COMMIT, revision):  # a full commit needs no Hub to say what is granted
            return Offer(repo, repo.partition("/")[0], False, revision, ())
        fix = "Give --find-links the folder that `kerneldoctor download` wrote, or name REPO@COMMIT with all 40 digits."
        raise KernelDoctorError.of([*exc.findings, note("advice", "a grant needs no network", fix)]) from exc


def _hub_offer(repo: str, revision: str) -> Offer:
    from kerneldoctor.hub.client import Hub

    if settings.load().no_index:
        raise KernelDoctorError("hub-unreachable", "KERNELDOCTOR_NO_INDEX rules out the Hub", "Unset it to ask there.")
    hub = Hub()
    found = hub.revision(repo, revision or None)
    files = tuple(entry.path for entry in hub.files(found))
    return Offer(found.repo, found.repo.partition("/")[0], hub.publisher_trusted(found.repo), found.commit, files)


def _saved_offer(repo: str, revision: str, options: Settings) -> Offer | None:
    """The last saved commit that this revision names, with the files of all its builds, verified."""
    items = saved.find(saved.holding_kernels(source.url for source in sources.wheelhouses(options)), repo)
    named = [item for item in items if revision in ("", item.manifest.ref, item.manifest.commit)]
    if not named:
        return None
    offer = named[0].offer
    files: list[str] = []
    for item in items:
        if item.manifest.commit == offer.commit:
            saved.verified(item)
            files += item.offer.files
    return offer._replace(files=tuple(dict.fromkeys(files)))


def _grant(offer: Offer, confirm: Callable[[Offer], bool] | None) -> list[Finding]:
    if confirm and not confirm(offer):
        return [error("hub-untrusted", "nothing was granted, as it was not confirmed", "Run it again with --yes.")]
    grants.add(offer.repo, offer.commit)
    if is_true(os.environ.get("DIFFUSERS_DISABLE_REMOTE_CODE")):
        return [note("hub-untrusted", "DIFFUSERS_DISABLE_REMOTE_CODE is set, and overrules every grant")]
    return []


def _revoke(repo: str, commit: str) -> list[Finding]:
    def matches(grant: Grant) -> bool:
        return grant.repo.lower() == repo.lower() and grant.commit.startswith(commit)

    removed = grants.update(lambda before: [grant for grant in before if not matches(grant)])
    remaining, _ = grants.in_force()
    for grant in remaining:
        if matches(grant):
            return [error("hub-untrusted", f"{grant.granted} still grants {repo}", "Remove it there too.")]
    if removed:
        return []
    others = granted_commits(repo, remaining)
    if others:
        message = f"nothing was revoked: {repo} is granted at {', '.join(others)}, not at {shorten(commit, 40)}"
        return [error("hub-untrusted", message, "Name one of those commits, or none to revoke them all.")]
    return [warning("hub-untrusted", f"there was no grant for {repo}")]
