"""May this downloaded code run? One pure decision, the same online and offline."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from kerneldoctor.core.settings import is_true

Reason = Literal["disabled", "publisher", "grant", "variable", "no-consent"]
REPO = r"[A-Za-z0-9](?:[\w.]|-(?!-)){0,95}/[A-Za-z0-9_](?:[\w.]|-(?!-)){0,95}"
COMMIT = r"[0-9a-f]{40}"


class Grant(NamedTuple):
    """The user's consent to one repository at one commit."""

    repo: str
    commit: str
    granted: str = ""  # when, or the variable that carries it


class Offer(NamedTuple):
    """What a grant would allow."""

    repo: str
    publisher: str
    publisher_trusted: bool
    commit: str
    files: tuple[str, ...]  # none where the Hub could not be asked
    folder: str | None = None  # the wheelhouse that claims all this, where it is not the Hub's word


class Decision(NamedTuple):
    """Whether the code may run, and the rule that said so."""

    allowed: bool
    reason: Reason


def is_repo(text: str) -> bool:
    """Is this OWNER/NAME, and safe as part of a path or URL?"""
    return bool(re.fullmatch(REPO, text, re.ASCII)) and ".." not in text


def granted_commits(repo: str, grants: Iterable[Grant]) -> list[str]:
    """In the order of the grants. Like the Hub, it ignores the case of names."""
    return [grant.commit for grant in grants if grant.repo.lower() == repo.lower()]


def decide(
    repo: str, commit: str | None, *, publisher_trusted: bool, grants: Iterable[Grant], variables: Mapping[str, str]
) -> Decision:
    """`publisher_trusted` is True only if the Hub was seen to say so: unknown is no."""
    if is_true(variables.get("DIFFUSERS_DISABLE_REMOTE_CODE")):
        return Decision(False, "disabled")
    if repo.partition("/")[0] == "kernels-community" or publisher_trusted:
        return Decision(True, "publisher")
    if commit in granted_commits(repo, grants):
        return Decision(True, "grant")
    if is_true(variables.get("DIFFUSERS_TRUST_REMOTE_KERNELS")):
        return Decision(True, "variable")
    return Decision(False, "no-consent")


def decide_newest(
    repo: str, grants: Sequence[Grant], variables: Mapping[str, str], *, publisher_trusted: bool
) -> tuple[Decision, str | None]:
    """`decide` for the newest granted commit, and that commit where only its grant allows the repository."""
    newest = next(iter(granted_commits(repo, grants)), None)
    decision = decide(repo, newest, publisher_trusted=publisher_trusted, grants=grants, variables=variables)
    return decision, newest if decision.reason == "grant" else None
