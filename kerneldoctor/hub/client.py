"""The few Hub routes that kernels need.

Not huggingface_hub: its 0.x releases, which transformers 4 holds in place, cannot download a kernel repository.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import quote

from kerneldoctor.core import child, deadline
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.http import Http, HttpError, origin
from kerneldoctor.core.plan import Progress
from kerneldoctor.core.serial import MALFORMED
from kerneldoctor.core.settings import is_true, network_timeout
from kerneldoctor.core.text import conceal
from kerneldoctor.hub.cache import hf_home, is_plain_path
from kerneldoctor.hub.trust import COMMIT
from kerneldoctor.probe.site import read_text

_PATIENCE = 31  # timeouts that a rate limit may last; by default just over the Hub's window of five minutes
_GET_TOKEN = (
    "import sys; sys.path[:] = filter(None, sys.path); "  # nothing in the current folder runs
    "from huggingface_hub import get_token; print('\\ntoken', get_token() or '')"
)


class RepoFile(NamedTuple):
    """One file as the Hub lists it."""

    path: str
    size: int
    git_id: str
    sha256: str | None  # published for large files only


class Revision(NamedTuple):
    """A repository at one commit. `kind` is the Hub's type of repository, as its routes spell it."""

    repo: str
    kind: str
    commit: str


def _unreachable(why: str, fix: str = "") -> KernelDoctorError:
    fix = fix or "Try again later, or check HF_ENDPOINT, HF_TOKEN and HF_HUB_OFFLINE."
    return KernelDoctorError("hub-unreachable", f"the Hub cannot be used: {why}", fix)


@contextlib.contextmanager
def _as_finding() -> Iterator[None]:
    try:
        yield
    except HttpError as exc:
        if exc.asked_wait:
            raise _unreachable(f"{exc}, and asks to wait {exc.asked_wait} s") from exc
        login = "Check the repository's name. For a private one, run `hf auth login`, or renew HF_TOKEN."
        raise _unreachable(str(exc), login if exc.status == 401 else "") from exc
    except MALFORMED as exc:
        raise _unreachable("its answer is not in the expected form") from exc


def _token() -> str:
    if is_true(os.environ.get("HF_HUB_DISABLE_IMPLICIT_TOKEN")):
        return ""  # in huggingface_hub this withholds HF_TOKEN too
    path = os.environ.get("HF_TOKEN_PATH") or f"{hf_home()}/token"
    given = os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN") or ""
    stored = "" if given else read_text(path, 4096)
    if stored or os.environ.get("HF_PROFILE") or os.environ.get("HF_OIDC_RESOURCE"):
        variables = sorted(item for item in os.environ.items() if item[0].startswith("HF_"))
        renewed = _renewed((stored, *variables, time.monotonic() // 60))
        if renewed is not None:
            return renewed
    return (given or stored).strip()


@functools.lru_cache(maxsize=1)
def _renewed(_state: object) -> str | None:
    """huggingface_hub's token, since it renews a login that has expired. None where it cannot say.

    In a child: that gives its request a deadline, and an import here would fix the app's HF_* settings too early.
    """
    python = child.own_python()
    if python is None or importlib.util.find_spec("huggingface_hub") is None:
        return None
    try:
        result = child.run([python, "-B", "-c", _GET_TOKEN], timeout=min(3 * network_timeout(), deadline.time_left()))
    except OSError:
        return None
    answer = re.search(r"(?m)^token (\S*)$", result.stdout)
    return answer[1] if answer else None


def _newest_version(names: Iterable[str]) -> str:
    versions = [name for name in names if re.fullmatch(r"v[0-9]{1,6}", name)]
    return max(versions, key=lambda name: int(name[1:]), default="main")


class Hub:
    """The Hub at HF_ENDPOINT, reached with the user's token."""

    def __init__(self) -> None:
        """Raises `hub-unreachable` in offline mode, as every method does on any failure."""
        for variable in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
            if is_true(os.environ.get(variable)):
                raise _unreachable(f"{variable} is set")
        self._endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        conceal(self._endpoint)
        with _as_finding():
            home = origin(self._endpoint)
        self._http = Http({home: _token()}, patience=_PATIENCE * network_timeout())

    def publisher_trusted(self, repo: str) -> bool:
        """Does the Hub mark the repository's owner as a trusted publisher of kernels?"""
        with _as_finding():
            try:
                page = self._http.get(f"{self._endpoint}/api/organizations/{repo.partition('/')[0]}/overview")
            except HttpError as exc:
                if exc.status == 404:  # a person, not an organisation
                    return False
                raise
            return json.loads(page.body).get("trustedKernelPublisher") is True

    def revision(self, repo: str, ref: str | None) -> Revision:
        """The commit that a branch, tag or commit stands for. With none, the newest version branch."""
        with _as_finding():
            # Kernels moved from model repositories to a type of their own.
            for kind in ("kernels", "models"):
                try:
                    refs = json.loads(self._http.get(f"{self._endpoint}/api/{kind}/{repo}/refs").body)
                except HttpError as exc:
                    if exc.status == 404 or (exc.status == 401 and kind == "kernels"):
                        continue
                    raise
                commits = {row["name"]: row["targetCommit"] for row in (*refs.get("tags", ()), *refs["branches"])}
                name = ref or _newest_version(commits)
                commit = name if re.fullmatch(COMMIT, name) else commits.get(name, "")
                if re.fullmatch(COMMIT, commit):
                    return Revision(repo, kind, commit)
        message = f"the Hub has no kernel {repo}"
        if ref:
            message += f" with a revision {ref}"
        raise KernelDoctorError("hub-no-variant", message, "Check its name and revision on the Hub.")

    def files(self, revision: Revision) -> list[RepoFile]:
        """Every file of the commit. Raises `hub-tampered` if a build's path could leave its folder."""
        url = f"{self._endpoint}/api/{revision.kind}/{revision.repo}/tree/{revision.commit}?recursive=true"
        entries = []
        with _as_finding():
            for page in self._http.pages(url):
                for row in json.loads(page.body):
                    if row["type"] == "file":
                        sha256 = (row.get("lfs") or {}).get("oid")
                        entries.append(RepoFile(row["path"], int(row["size"]), row.get("oid", ""), sha256))
            for entry in entries:
                if entry.path.startswith("build/") and not is_plain_path(entry.path):
                    message = f"{revision.repo} lists a path that is not safe: {entry.path!r}"
                    raise KernelDoctorError("hub-tampered", message)
        return entries

    def _url(self, revision: Revision, path: str) -> str:
        prefix = "/kernels" if revision.kind == "kernels" else ""
        return f"{self._endpoint}{prefix}/{revision.repo}/resolve/{revision.commit}/{quote(path)}"

    def read(self, revision: Revision, path: str) -> bytes:
        """A small file's bytes, without touching the cache."""
        with _as_finding():
            return self._http.get(self._url(revision, path)).body

    def download(self, revision: Revision, entry: RepoFile, partial: str, progress: Progress | None) -> None:
        """Fill `partial`, resuming from what it holds, with no more bytes than the Hub lists."""
        with _as_finding():
            self._http.download(self._url(revision, entry.path), partial, entry.size, progress, entry.path)
