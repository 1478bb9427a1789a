"""The user's consent to Hub kernels: a file of grants, and those that variables give, as in a container."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable

from kerneldoctor.core import storage
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import Finding, warning
from kerneldoctor.core.serial import from_json, to_json
from kerneldoctor.core.text import shorten
from kerneldoctor.hub.trust import COMMIT, Grant, is_repo

FORMAT = 1


def store_path() -> str:
    """The file that `trust` writes."""
    return storage.data_path("trust.json")


def _read(path: str) -> list[Grant]:
    document = storage.read_document(path, FORMAT)
    if document is None:
        return []
    if sys.platform != "win32" and os.stat(path).st_mode & 0o002:
        raise storage.damaged(path, "anyone may write to it")
    try:
        grants = [from_json(Grant, row) for row in document["grants"]]
    except (KeyError, TypeError, ValueError) as exc:
        raise storage.damaged(path, f"its grants are malformed ({exc})") from exc
    if not all(is_repo(grant.repo) and re.fullmatch(COMMIT, grant.commit) for grant in grants):
        raise storage.damaged(path, "a grant names no repository or no full commit")
    return grants


def in_force() -> tuple[list[Grant], list[Finding]]:
    """Every grant, newest first. What cannot be read grants nothing, and says so."""
    grants: list[Grant] = []
    problems = []
    for word in os.environ.get("KERNELDOCTOR_TRUST", "").replace(",", " ").split():
        repo, _, commit = word.partition("@")
        if is_repo(repo) and re.fullmatch(COMMIT, commit):
            grants.append(Grant(repo, commit, "KERNELDOCTOR_TRUST"))
        else:
            message = (
                f"KERNELDOCTOR_TRUST: {shorten(word, 80)!r} is not REPO@COMMIT with all 40 digits; it grants nothing"
            )
            problems.append(warning("bad-input", message))
    shared = storage.expand_home(os.environ.get("KERNELDOCTOR_TRUST_FILE", ""))
    if shared and not os.path.exists(shared):
        problems.append(warning("bad-input", f"KERNELDOCTOR_TRUST_FILE: there is no file {shared}"))
    for path in filter(None, (shared, store_path())):
        try:
            stored = _read(path)
        except KernelDoctorError as exc:
            problems.append(exc.finding._replace(severity="warning"))
            continue
        if path == shared:
            stored = [grant._replace(granted="KERNELDOCTOR_TRUST_FILE") for grant in stored]
        grants += stored
    return grants, problems


def add(repo: str, commit: str) -> None:
    """Store a grant, as the newest."""
    grant = Grant(repo, commit, time.strftime("%Y-%m-%d"))
    update(lambda before: [grant, *(old for old in before if old[:2] != grant[:2])])


def update(change: Callable[[list[Grant]], list[Grant]]) -> list[Grant]:
    """Rewrite the store, and return the grants that the change removed. A damaged store is left as it is."""
    with storage.locked(store_path()):
        before = _read(store_path())
        after = change(before)
        if after != before:
            storage.write_document(store_path(), FORMAT, {"grants": to_json(after)})
    return [grant for grant in before if grant not in after]
