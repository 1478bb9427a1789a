"""HTTP with deadlines and bounded retries. Proxies, certificates and .netrc come from the usual variables."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from typing import NamedTuple, TypeVar
from urllib.parse import urljoin, urlsplit

import requests
import urllib3

from kerneldoctor import __version__
from kerneldoctor.model.plan import Progress
from kerneldoctor.model.text import redact, shorten
from kerneldoctor.system.settings import network_timeout
from kerneldoctor.system.storage import sha256_of

T = TypeVar("T")
MAX_LISTING = 64 << 20
_ATTEMPTS = 3
_MAX_PAGES = 100
_SLOWEST = 1024  # bytes a second; anything slower is a stall


class HttpError(Exception):
    def __init__(self, url: str, why: str, status: int | None = None, *, retry: bool = False) -> None:
        super().__init__(f"{redact(url.partition('?')[0])} {why}")
        self.status, self.retry = status, retry


class TooLarge(HttpError):
    pass


class Page(NamedTuple):
    url: str
    body: bytes
    next: str | None


def in_background(work: Callable[[], T]) -> futures.Future[T]:
    """A daemon thread, so that a server that drips bytes for ever cannot keep the process alive."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as exc:  # handed to whoever asks for the result
            future.set_exception(exc)

    threading.Thread(target=run, daemon=True).start()
    return future


def origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.rpartition("@")[2].lower()


class Http:
    def __init__(self, tokens: Mapping[tuple[str, str], str] | None = None) -> None:
        """`tokens` are by origin, and go nowhere else: requests drops them when a redirect leaves the host."""
        self._tokens = tokens or {}
        self._timeout = network_timeout()

    def get(self, url: str, accept: str = "*/*") -> Page:
        def attempt() -> Page:
            with self._open(url, {"Accept": accept}, MAX_LISTING) as response:
                body = bytearray()
                for block in self._blocks(url, response):
                    body += block
                    if len(body) > MAX_LISTING:
                        raise _too_large(url, MAX_LISTING)
                link = response.links.get("next", {}).get("url")
                return Page(response.url, bytes(body), urljoin(response.url, link) if link else None)

        return self._retrying(attempt)

    def pages(self, url: str, accept: str = "*/*") -> Iterator[Page]:
        """Follows `Link` headers, but only on the same host: consent to one publisher is not consent to another."""
        for _ in range(_MAX_PAGES):
            page = self.get(url, accept)
            yield page
            if page.next is None:
                return
            if origin(page.next) != origin(page.url):
                raise HttpError(url, "continues on another host")
            url = page.next
        raise HttpError(url, f"has more than {_MAX_PAGES} pages")

    def download(self, url: str, partial: str, limit: int, progress: Progress | None, label: str) -> str:
        """Fill `partial`, resuming from what it holds, and return its sha256."""

        def attempt() -> None:
            done = start = os.path.getsize(partial) if os.path.exists(partial) else 0
            headers = {"Accept-Encoding": "identity", **({"Range": f"bytes={done}-"} if done else {})}
            try:
                with self._open(url, headers, limit) as response:
                    if not response.headers.get("Content-Range", "").startswith(f"bytes {done}-"):
                        done = start = 0
                    length = response.headers.get("Content-Length", "")
                    total = done + int(length) if length.isdecimal() else None
                    with open(partial, "ab" if done else "wb") as file:
                        for block in self._blocks(url, response):
                            if (done := done + len(block)) > limit:
                                raise _too_large(url, limit)
                            file.write(block)
                            if progress:
                                progress(label, done, total)
                    if total is not None and done < total:
                        raise HttpError(url, "cut the connection", retry=True)
            except HttpError as exc:
                if (exc.status == 416 or isinstance(exc, TooLarge)) and os.path.exists(partial):
                    os.unlink(partial)
                exc.retry |= exc.status == 416 or (done - start > 1 << 20 and not isinstance(exc, TooLarge))
                raise

        self._retrying(attempt)
        return sha256_of(partial)

    def _retrying(self, attempt: Callable[[], T]) -> T:
        for tried in range(1, _ATTEMPTS):
            try:
                return attempt()
            except HttpError as exc:
                if not exc.retry:
                    raise
                time.sleep(0.25 * tried)
        return attempt()

    @contextlib.contextmanager
    def _open(self, url: str, headers: dict[str, str], limit: int) -> Iterator[requests.Response]:
        headers = {"User-Agent": f"kerneldoctor/{__version__}", **headers}
        try:
            if token := self._tokens.get(origin(url)):
                headers["Authorization"] = f"Bearer {token}"
            future = in_background(lambda: requests.get(url, headers=headers, stream=True, timeout=self._timeout))
            response = future.result(2 * self._timeout)
        except (requests.Timeout, futures.TimeoutError) as exc:
            raise HttpError(url, f"did not answer within {self._timeout:g} s") from exc
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as exc:  # requests' own errors are OSErrors
            retry = isinstance(exc, requests.ConnectionError)
            raise HttpError(url, f"cannot be reached ({_root_cause(exc)})", retry=retry) from exc
        with response:
            status, length = response.status_code, response.headers.get("Content-Length", "")
            if status not in (200, 206):
                limited = status == 429 or (status == 403 and response.headers.get("X-RateLimit-Remaining") == "0")
                long_wait = response.headers.get("Retry-After", "0") not in ("0", "1")
                retry = (status == 429 or status >= 500) and not long_wait
                raise HttpError(url, f"answered {status}{' (rate-limited)' if limited else ''}", status, retry=retry)
            if length.isdecimal() and (len(length) > 18 or int(length) > limit):
                raise _too_large(url, limit)
            yield response

    def _blocks(self, url: str, response: requests.Response) -> Iterator[bytes]:
        # read1 returns what has arrived, so a drip is noticed; older urllib3 lacks it.
        read = getattr(response.raw, "read1", response.raw.read)
        since, received = time.monotonic(), 0
        try:
            while block := read(1 << 18, decode_content=True):
                yield block
                received += len(block)
                if (waited := time.monotonic() - since) > self._timeout:
                    if received < _SLOWEST * waited:
                        raise HttpError(url, "stalled")
                    since, received = time.monotonic(), 0
        except urllib3.exceptions.ReadTimeoutError as exc:
            raise HttpError(url, f"stalled for {self._timeout:g} s") from exc
        except urllib3.exceptions.HTTPError as exc:
            raise HttpError(url, "cut the connection", retry=True) from exc


def _too_large(url: str, limit: int) -> TooLarge:
    return TooLarge(url, f"is larger than the limit of {limit >> 20:,} MiB")


def _root_cause(exc: BaseException) -> str:
    if isinstance(exc, requests.exceptions.InvalidHeader):
        return "the token is malformed"  # the error itself would quote it
    while cause := exc.__cause__ or exc.__context__:
        exc = cause
    return shorten(str(exc) or type(exc).__name__, 120)
