"""The few Hub routes that kernels need.

Not huggingface_hub: the environment that runs kerneldoctor may lack it, and its calls have no deadline.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote

from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.hub.cache import hf_home
from kerneldoctor.hub.trust import COMMIT
from kerneldoctor.model.plan import Progress
from kerneldoctor.model.settings import is_true
from kerneldoctor.probe.site import read_text
from kerneldoctor.sources.readers import MALFORMED
from kerneldoctor.system.http import Http, HttpError, origin


class Entry(NamedTuple):
    path: str
    size: int
    git_id: str
    sha256: str | None  # published for large files only


class Revision(NamedTuple):
    repo: str
    kind: str
    commit: str


def _unreachable(why: str) -> KernelDoctorError:
    fix = "Try again later, or check HF_ENDPOINT, HF_TOKEN and HF_HUB_OFFLINE."
    return KernelDoctorError("hub-unreachable", f"the Hub cannot be used: {why}", fix)


@contextlib.contextmanager
def _as_finding() -> Iterator[None]:
    try:
        yield
    except HttpError as exc:
        raise _unreachable(str(exc)) from exc
    except MALFORMED as exc:
        raise _unreachable("its answer is not in the expected form") from exc


class Hub:
    def __init__(self) -> None:
        """Raises `hub-unreachable` in offline mode, as every method does on any failure."""
        for variable in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
            if is_true(os.environ.get(variable)):
                raise _unreachable(f"{variable} is set")
        self._endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        token = os.environ.get("HF_TOKEN") or read_text(os.environ.get("HF_TOKEN_PATH") or f"{hf_home()}/token", 4096)
        with _as_finding():
            home = origin(self._endpoint)
        self._http = Http({home: token.strip()})

    def publisher_trusted(self, repo: str) -> bool:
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
                versions = [name for name in commits if re.fullmatch(r"v[0-9]{1,6}", name)]
                name = ref or max(versions, key=lambda name: int(name[1:]), default="main")
                if re.fullmatch(COMMIT, commit := name if re.fullmatch(COMMIT, name) else commits.get(name, "")):
                    return Revision(repo, kind, commit)
        message = f"the Hub has no kernel {repo}" + (f" with a revision {ref}" if ref else "")
        raise KernelDoctorError("hub-no-variant", message, "Check the name, or use another backend.")

    def files(self, revision: Revision) -> list[Entry]:
        url = f"{self._endpoint}/api/{revision.kind}/{revision.repo}/tree/{revision.commit}?recursive=true"
        with _as_finding():
            rows = [row for page in self._http.pages(url) for row in json.loads(page.body) if row["type"] == "file"]
            found = [Entry(r["path"], int(r["size"]), r.get("oid", ""), (r.get("lfs") or {}).get("oid")) for r in rows]
            unsafe = [e.path for e in found if re.search(r"(^|/)\.{0,2}(/|$)|[\\:\x00-\x1f]", e.path)]
        if unsafe := [path for path in unsafe if path.startswith("build/")]:
            raise KernelDoctorError("hub-tampered", f"{revision.repo} lists a path that is not safe: {unsafe[0]!r}")
        return found

    def _url(self, revision: Revision, path: str) -> str:
        prefix = "/kernels" if revision.kind == "kernels" else ""
        return f"{self._endpoint}{prefix}/{revision.repo}/resolve/{revision.commit}/{quote(path)}"

    def read(self, revision: Revision, path: str) -> bytes:
        with _as_finding():
            return self._http.get(self._url(revision, path)).body

    def download(self, revision: Revision, entry: Entry, partial: str, progress: Progress | None) -> None:
        with _as_finding():
            self._http.download(self._url(revision, entry.path), partial, entry.size, progress, entry.path)
