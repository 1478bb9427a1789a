"""The planner's view of the sources: candidates by tier, and wheels fetched and read."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from urllib.parse import urlsplit

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import SourceSpec
from kerneldoctor.core import storage
from kerneldoctor.core.deadline import in_background
from kerneldoctor.core.errors import KernelDoctorError, UsageError, bad_input
from kerneldoctor.core.finding import Finding, note, warning
from kerneldoctor.core.plan import Approve, Candidate, Progress, Wheel
from kerneldoctor.core.serial import MALFORMED, from_json, to_json
from kerneldoctor.core.settings import Settings
from kerneldoctor.core.text import conceal, redact, shorten, tokens_in
from kerneldoctor.hub import saved
from kerneldoctor.installer import sources
from kerneldoctor.installer.candidates import parse_name, platform_fault
from kerneldoctor.installer.pip import PipIndex
from kerneldoctor.installer.planner import Listing
from kerneldoctor.installer.sources import Link
from kerneldoctor.installer.wheels import MAX_WHEEL, bad_wheel, check_size, read_wheel
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.site import local_path
from kerneldoctor.rules.builds import too_old

log = logging.getLogger("kerneldoctor")
_LISTING_SECONDS = 300
LARGE = 50_000_000  # bytes
_KEEP_SECONDS = 30 * 24 * 3600
_SCRATCH = ".kd-"
_KEY = re.compile("[0-9a-f]{16}|[0-9a-f]{24}|[0-9a-f]{64}")


class _Large(Exception):
    """Stops a download whose size has just become known, so that the user can be asked."""

    def __init__(self, size: int) -> None:
        self.size = size


class DownloadDeclined(Exception):
    """Not a KernelDoctorError, after which the planner would go on to the next wheel."""


class Finder(contextlib.ExitStack):
    """Use it in a `with` block: fetched wheels may not outlive it."""

    def __init__(
        self,
        machine: Machine,
        settings: Settings,
        progress: Progress | None,
        approve: Approve | None = None,
        *,
        unattended: bool,
    ) -> None:
        """`approve` is asked before the first large download. If it says no, DownloadDeclined is raised."""
        super().__init__()
        self._machine, self._progress, self._unattended, self._approve = machine, progress, unattended, approve
        self.settings = settings
        self.only: dict[str, Candidate] = {}  # by package: a file that takes the place of every source
        self.wheelhouses = sources.wheelhouses(settings)
        self.hub_folders = saved.holding_kernels(source.url for source in self.wheelhouses)
        self.indexes = sources.indexes(settings)
        self.asked_about: set[str] = set()  # the packages whose third parties the user has been asked about
        self._listed: dict[tuple[SourceSpec, str], Listing] = {}
        self._fetched: dict[Candidate, Wheel] = {}
        self._down: dict[str, KernelDoctorError] = {}

    @cached_property
    def _store(self) -> WheelStore:
        return WheelStore(self)

    def tiers(self, name: str) -> Iterator[Listing]:
        """A package's candidates in the wheelhouses, then on the indexes, which are asked only if that is needed."""
        if name in self.only:
            yield Listing([self.only[name]])
            return
        yield self._tier(name, [(source, 0) for source in self.wheelhouses])
        yield self._tier(name, [(source, rank) for rank, source in enumerate(self.indexes, 1)])

    def is_stocked(self, backend: str) -> bool:
        """Does a wheelhouse hold a build of this backend that may fit, to judge by its name?"""
        env, spec = self._machine.env, catalogue.package_of(backend)
        if backend in env.dispatcher.hub:
            return bool(saved.find(self.hub_folders, env.dispatcher.hub[backend].repo))
        return spec is None or any(
            not platform_fault(item.filename, item.requires_python, env.python)
            and not too_old(env, backend, item.name, item.version)
            for item in next(self.tiers(spec.name)).candidates
        )

    def _tier(self, name: str, ranked: list[tuple[SourceSpec, int]]) -> Listing:
        serving = [(source, rank) for source, rank in ranked if sources.serves(source, name, self._machine.env)]
        unlisted = [(source, rank) for source, rank in serving if (source, name) not in self._listed]
        indexes = [source.publisher for source, rank in unlisted if rank]
        if indexes:
            log.info("Looking for %s in: %s", name, ", ".join(indexes))
        self._list_side_by_side(name, unlisted)
        candidates: list[Candidate] = []
        findings: list[Finding] = []
        for source, _ in serving:
            candidates += self._listed[source, name].candidates
            findings += self._listed[source, name].findings
        return Listing(candidates, findings)

    def _list_side_by_side(self, name: str, ranked: list[tuple[SourceSpec, int]]) -> None:
        pending = {}
        for source, rank in ranked:
            if source.reader != "pip" and "://" in source.url:
                pending[source] = in_background(partial(self._list, source, name, rank))
        # pip runs in this thread, so that Ctrl-C stops it.
        for source, rank in ranked:
            if source not in pending:
                self._listed[source, name] = self._list(source, name, rank)
        for source, future in pending.items():
            self._listed[source, name] = future.result()

    def _list(self, source: SourceSpec, name: str, rank: int) -> Listing:
        if source.reader == "pip":
            versions, problem = PipIndex(self._machine, source.url).versions(name)
            found = [problem.finding._replace(severity="warning")] if problem else []
            return Listing([Candidate(name, version, source.name, rank=rank) for version in versions], found)
        links, found = self.links(source, name)
        needs_hash = self._unattended and source.default
        candidates = []
        for link in links:
            parsed = parse_name(link.filename)
            if parsed and parsed.name == name:
                candidates.append(Candidate(name, str(parsed.version), source.name, *link, rank, needs_hash))
        return Listing(candidates, found)

    def links(self, source: SourceSpec, name: str) -> tuple[list[Link], list[Finding]]:
        """The files that a source other than pip lists when asked for this package, or why it lists none."""
        url = sources.address(source, self._machine.env)
        try:
            links, found = _remote_links(source, url, name) if "://" in url else (sources.local_links(url), [])
            return self._within_wheelhouses(url, links, found) if self.settings.no_index else (links, found)
        except UsageError:
            raise
        except (OSError, *MALFORMED) as exc:
            why = exc.strerror if isinstance(exc, OSError) else "its answer is not a list of wheels"
            return [], [warning("source-unreachable", f"{source.publisher} ({url}) cannot be read: {why}")]

    def _within_wheelhouses(
        self, url: str, links: list[Link], found: list[Finding]
    ) -> tuple[list[Link], list[Finding]]:
        """A page may link to any host, and --no-index allows only those that were given."""
        given = {_host(source.url) for source in self.wheelhouses} | {""}
        others = ", ".join(sorted({_host(link.url) for link in links} - given))
        if others:
            message = f"{redact(url)} links to files on {shorten(others, 120)}, which --no-index rules out"
            found = [*found, warning("source-consent", message, "Give --find-links an address on that host too.")]
        return [link for link in links if _host(link.url) in given], found

    def fetch(self, candidate: Candidate) -> Wheel:
        """Download, check and read a wheel, once. Raises KernelDoctorError for one that is unavailable or unusable."""
        if candidate not in self._fetched:
            if candidate.source in self._down and not candidate.url.startswith("file:"):
                raise self._down[candidate.source]
            check_size(candidate.size or 0)
            self._fetched[candidate] = self._read(*self.obtain(candidate))
        return self._fetched[candidate]

    def _read(self, candidate: Candidate, path: str, sha256: str) -> Wheel:
        package, requires_python = read_wheel(path, self._machine)
        if package.name != candidate.name:
            raise bad_wheel(f"it is named {candidate.name}, and holds {package.name}")
        fault = platform_fault(candidate.filename, requires_python, self._machine.env.python)
        if fault:
            raise KernelDoctorError.of([fault])
        return Wheel(candidate, path, sha256, package)

    def obtain(self, candidate: Candidate) -> tuple[Candidate, str, str]:
        """What is now known of it, its file on disk, and that file's sha256. Raises KernelDoctorError."""
        if candidate.url.startswith("file:"):
            path = local_path(candidate.url)
            try:
                check_size(os.path.getsize(path))
                sha256 = storage.sha256_of(path)
            except OSError as exc:
                raise bad_wheel(f"it cannot be read: {exc.strerror}") from exc
            if candidate.sha256 not in (None, sha256):
                raise bad_wheel(f"its sha256 is {sha256}, and its page says {candidate.sha256}")
            return candidate, path, sha256
        conceal(candidate.url, listed=True)
        log.info("Fetching %s", candidate.label)
        download = self._download if candidate.url else self._through_pip
        try:
            return download(candidate)
        except _Large as large:
            approve, self._approve = self._approve, None
            if approve and not approve(candidate.label, large.size):
                raise DownloadDeclined(f"the download of {candidate.label} was not confirmed") from None
        return download(candidate)

    def _on_progress(self, label: str, done: int, total: int | None) -> None:
        if self._approve and total and done < total and total > LARGE:
            raise _Large(total)
        if self._progress:
            self._progress(label, done, total)

    def _through_pip(self, candidate: Candidate) -> tuple[Candidate, str, str]:
        mirror = next(source.url for source in self.indexes if source.reader == "pip")
        with self._store.scratch() as folder:
            try:
                index = PipIndex(self._machine, mirror)
                path, url, checked = index.download(candidate.name, candidate.version, folder, self._on_progress)
            except KernelDoctorError as exc:
                if exc.code == "source-unreachable":
                    self._down[candidate.source] = exc
                raise
            sha256, filename = storage.sha256_of(path), os.path.basename(path)
            path = self._store.keep(path, sha256, filename)
        url = url or Path(path).as_uri()
        return candidate._replace(filename=filename, url=url, sha256=sha256 if checked else None), path, sha256

    def _download(self, candidate: Candidate) -> tuple[Candidate, str, str]:
        from kerneldoctor.core.http import HttpError, TooLarge

        try:
            return candidate, *self._store.download(candidate, self._on_progress)
        except TooLarge as exc:
            raise bad_wheel(str(exc)) from exc
        except HttpError as exc:
            failure = KernelDoctorError("source-unreachable", f"{candidate.source}: {exc}", "Try again later.")
            if exc.status != 404:  # do not wait for the same outage once for every wheel
                self._down[candidate.source] = failure
            raise failure from exc


def _host(url: str) -> str:
    """With its port; empty for a file."""
    return urlsplit(url).netloc.rpartition("@")[2].lower() if url.lower().startswith(("http:", "https:")) else ""


def _holds_secret(url: str) -> bool:
    """Other users may read the cache, so such an address stays out of it."""
    return redact(url) != url or bool(tokens_in(url, listed=True))


def _remote_links(source: SourceSpec, url: str, name: str) -> tuple[list[Link], list[Finding]]:
    from kerneldoctor.core.http import Http, HttpError, TooLarge

    # A wheelhouse is the user's own and changes at any moment, so it is never cached.
    cacheable = source.reader != "links" and not _holds_secret(url)
    entry = f"listings/{storage.digest(url, source.reader == 'simple' and name)}.json"
    if cacheable:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            stored = storage.recall(entry)
            if 0 <= time.time() - stored["time"] < _LISTING_SECONDS:
                return [from_json(Link, row) for row in stored["links"]], []
    http = Http({("https", "api.github.com"): os.environ.get("GITHUB_TOKEN", "").strip()})
    try:
        if source.reader == "github":
            links = sources.github_releases(http, url)
        elif source.reader == "simple":
            links = sources.links_page(http, f"{url.rstrip('/')}/{name}/")  # PEP 503 or PEP 691
        else:
            links = sources.links_page(http, url)
    except TooLarge as exc:
        return [], [warning("bad-wheel", f"the listing of {source.publisher} was refused: {exc}")]
    except HttpError as exc:
        absent = sources.lacks_project(url, exc.status, source)
        if absent and source.as_given not in ("", url) and "{" not in source.as_given:
            with contextlib.suppress(*MALFORMED, UsageError):
                links, findings = _remote_links(source, source.as_given, name)
                if links:
                    return links, findings
        # An index has a page for each project. Any other source is one page, which must be there.
        if source.as_given and source.reader != "simple" and (absent or exc.status == 410):
            raise bad_input(f"{source.publisher} does not exist: {exc}", "Correct its address.") from exc
        if absent:
            lack = note("no-wheel", f"{source.publisher} has no page for {name}: {exc}")
            return [], [lack.about(path=source.as_given or None)]
        limited = source.reader == "github" and exc.status in (403, 429)
        fix = "Set GITHUB_TOKEN for a higher rate limit, or try again later." if limited else "Try again later."
        return [], [warning("source-unreachable", f"{source.publisher}: {exc}", fix)]
    if cacheable and links and not any(_holds_secret(link.url) for link in links):
        storage.remember(entry, {"time": time.time(), "links": to_json(links)})
    return links, []


class WheelStore:
    """The cache of downloaded wheels, by hash. With no writable cache it lasts until `cleanup`.

    Opening it drops its files that have lain unused for 30 days.
    """

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._root = storage.cache_path("wheels")
        with contextlib.suppress(OSError):
            storage.make_folder(self._root)
        if not storage.writable(self._root):  # a container's user may have no home
            temporary = tempfile.TemporaryDirectory(prefix="kerneldoctor-", ignore_cleanup_errors=True)
            self._root = cleanup.enter_context(temporary)
        for entry in os.scandir(self._root):
            with contextlib.suppress(OSError):
                if entry.is_dir(follow_symlinks=False) and time.time() - entry.stat().st_mtime > _KEEP_SECONDS:
                    _drop_what_is_ours(entry)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[str]:
        """A temporary folder on the store's own file system, so that `keep` is only a rename."""
        with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=self._root, ignore_cleanup_errors=True) as folder:
            yield folder

    def keep(self, path: str, sha256: str, filename: str) -> str:
        """Move a file into the store, and return its new path."""
        kept = os.path.join(self._folder(sha256), filename)
        os.makedirs(os.path.dirname(kept), exist_ok=True)
        storage.patiently(os.replace, path, kept)
        return kept

    def _folder(self, key: str) -> str:
        """Named by the start of a hash, for MAX_PATH's sake; the file's whole hash is checked before each use."""
        from_earlier_release = os.path.join(self._root, key)
        return from_earlier_release if os.path.isdir(from_earlier_release) else os.path.join(self._root, key[:16])

    def download(self, candidate: Candidate, progress: Progress | None) -> tuple[str, str]:
        """The file and its sha256. Raises HttpError, or `bad-wheel` if the hash is not the published one."""
        from kerneldoctor.core.http import Http

        expected = candidate.sha256
        if expected and not re.fullmatch("[0-9a-f]{64}", expected):
            raise bad_wheel("its published sha256 is malformed")
        folder = self._folder(expected or storage.digest(candidate.url))
        os.makedirs(folder, exist_ok=True)
        kept, partial = os.path.join(folder, candidate.filename), os.path.join(folder, "partial")
        with storage.lock(os.path.join(folder, "lock")):
            if expected and os.path.exists(kept) and storage.sha256_of(kept) == expected:
                os.utime(folder)
                return kept, expected
            # With no hash to check, bytes from an earlier day may belong to another file of the same name.
            if os.path.exists(partial) and not expected:
                storage.patiently(os.unlink, partial)
            attempts = 2 if os.path.exists(partial) else 1  # old bytes may be the wrong ones
            for _ in range(attempts):
                actual = Http().download(candidate.url, partial, MAX_WHEEL, progress, candidate.filename)
                if expected in (None, actual):
                    return self.keep(partial, actual, candidate.filename), actual
                storage.patiently(os.unlink, partial)
        raise bad_wheel(f"its sha256 is {actual}, and {candidate.source} publishes {expected}")


def _drop_what_is_ours(folder: os.DirEntry[str]) -> None:
    """The cache may be a folder that the user and other programs write to as well."""
    if folder.name.startswith(_SCRATCH):
        storage.remove_tree(folder.path)
    elif _KEY.fullmatch(folder.name):
        for file in list(os.scandir(folder)):
            if not file.is_file(follow_symlinks=False):
                continue
            if file.name in ("lock", "partial") or storage.sha256_of(file.path).startswith(folder.name):
                os.unlink(file)
        os.rmdir(folder)
