"""HTTP with deadlines and bounded retries. Proxies, certificates and .netrc come from the usual variables."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from typing import NamedTuple, TypeVar
from urllib.parse import urljoin, urlsplit

import requests
import urllib3

from kerneldoctor import __version__
from kerneldoctor.core import deadline
from kerneldoctor.core.plan import Progress
from kerneldoctor.core.settings import network_timeout
from kerneldoctor.core.storage import sha256_of
from kerneldoctor.core.text import redact, shorten

log = logging.getLogger("kerneldoctor")
T = TypeVar("T")
MAX_LISTING = 64 << 20
_ATTEMPTS = 3
_RATE_LIMITED_ATTEMPTS = 6  # as in huggingface_hub
_MAX_PAGES = 100
_TICK = 0.1  # seconds between two checks of a transfer that sends nothing


class HttpError(Exception):
    """A failed request. Its text holds neither credentials nor the URL's query."""

    def __init__(self, url: str, why: str, status: int | None = None, *, retry: bool = False) -> None:
        super().__init__(f"{redact(url.partition('?')[0])} {why}")
        self.status = status
        self.retry = retry
        self.asked_wait: int | None = None  # seconds, where the server named them


class TooLarge(HttpError):
    """An answer past its size limit: the file is at fault, not the connection."""


class Page(NamedTuple):
    """One answer, with its address after redirects and that of the page that follows it."""

    url: str
    body: bytes
    next: str | None


def origin(url: str) -> tuple[str, str]:
    """The scheme and the host with its port, without any credentials."""
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.rpartition("@")[2].lower()


class Http:
    """Every method raises HttpError, and none waits without a bound."""

    def __init__(self, tokens: Mapping[tuple[str, str], str] | None = None, *, patience: float = 0) -> None:
        """`tokens` are by origin, and go nowhere else: requests drops them when a redirect leaves the host.
        A request whose token is refused is tried once without it, as what is public needs none.

        `patience` is how many seconds one request may spend waiting for a rate limit to end.
        """
        self._tokens = dict(tokens or {})
        self._patience = patience
        self._timeout = network_timeout()

    def get(self, url: str, accept: str = "*/*") -> Page:
        """The whole answer in memory, up to MAX_LISTING bytes."""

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
            headers = {"Accept-Encoding": "identity"}
            if done:
                headers["Range"] = f"bytes={done}-"
            try:
                with self._open(url, headers, limit) as response:
                    if not response.headers.get("Content-Range", "").startswith(f"bytes {done}-"):
                        done = start = 0
                    length = response.headers.get("Content-Length", "")
                    total = done + int(length) if length.isdecimal() else None
                    with open(partial, "ab" if done else "wb") as file:
                        for block in self._blocks(url, response):
                            done += len(block)
                            if done > limit:
                                raise _too_large(url, limit)
                            file.write(block)
                            if progress:
                                progress(label, done, total)
                    if total is not None and done < total:
                        raise HttpError(url, "cut the connection", retry=True)
            except HttpError as exc:
                too_large = isinstance(exc, TooLarge)
                cannot_resume = exc.status == 416
                if (cannot_resume or too_large) and os.path.exists(partial):
                    os.unlink(partial)
                made_progress = done - start > 1 << 20 and deadline.time_left() > 0
                if cannot_resume or (made_progress and not too_large):
                    exc.retry = True
                raise

        self._retrying(attempt)
        return sha256_of(partial)

    def _retrying(self, attempt: Callable[[], T]) -> T:
        tried = 0
        waited = 0
        while True:
            tried += 1
            try:
                return attempt()
            except HttpError as exc:
                if exc.status == 429 and self._patience:
                    pause = _rate_limit_pause(exc, tried)
                    waited += pause
                    if tried >= _RATE_LIMITED_ATTEMPTS or waited > self._patience or pause > deadline.time_left():
                        raise
                    log.warning("Waiting %d s, because %s", pause, exc)
                    time.sleep(pause)
                elif exc.retry and tried < _ATTEMPTS:
                    time.sleep(0.25 * tried)
                else:
                    raise

    @contextlib.contextmanager
    def _open(self, url: str, headers: dict[str, str], limit: int) -> Iterator[requests.Response]:
        headers = {"User-Agent": f"kerneldoctor/{__version__}", **headers}

        def request(token: str | None) -> requests.Response:
            sent = {**headers, "Authorization": f"Bearer {token}"} if token else headers
            hooks = {"response": _drop_redirect_body}
            response = requests.get(url, headers=sent, stream=True, timeout=self._timeout, hooks=hooks)
            if token and response.status_code == 401:
                response.close()
                response = request(None)
                if response.ok:
                    self._tokens.pop(origin(url), None)
            return response

        _check_deadline(url)
        try:
            token = self._tokens.get(origin(url))
            response = deadline.in_background(lambda: request(token)).result(
                min(2 * self._timeout, deadline.time_left())
            )
        except (requests.Timeout, futures.TimeoutError) as exc:
            _check_deadline(url)
            raise HttpError(url, f"did not answer within {self._timeout:g} s") from exc
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as exc:  # requests' own errors are OSErrors
            retry = isinstance(exc, requests.ConnectionError)
            raise HttpError(url, f"cannot be reached ({_root_cause(exc)})", retry=retry) from exc
        try:
            if response.status_code not in (200, 206):
                raise _refusal(url, response)
            length = response.headers.get("Content-Length", "")
            if length.isdecimal() and (len(length) > 18 or int(length) > limit):
                raise _too_large(url, limit)
            yield response
        finally:
            deadline.in_background(response.close)  # it waits for a read that is under way

    def _blocks(self, url: str, response: requests.Response) -> Iterator[bytes]:
        speed, received = deadline.Pace(self._timeout), 0
        try:
            for block in _arriving(response):
                received += len(block)
                _check_deadline(url)
                if speed.is_too_slow(received):
                    raise HttpError(url, deadline.TOO_SLOW)
                if block:
                    yield block
        except urllib3.exceptions.ReadTimeoutError as exc:
            raise HttpError(url, f"stalled for {self._timeout:g} s") from exc
        except urllib3.exceptions.HTTPError as exc:
            raise HttpError(url, "cut the connection", retry=True) from exc


def _arriving(response: requests.Response) -> Iterator[bytes]:
    """The body in pieces, with an empty one for each tick in which none came.

    Another thread reads, since a server can keep one read going for ever, as with endless trailers.
    """
    # read1 returns what has arrived; older urllib3 lacks it.
    read = getattr(response.raw, "read1", response.raw.read)
    pieces: queue.Queue[bytes] = queue.Queue(16)
    unwanted = threading.Event()

    def pump() -> None:
        try:
            while not unwanted.is_set() and (block := read(1 << 16, decode_content=True)):
                pieces.put(block)
        finally:
            pieces.put(b"")

    reader = deadline.in_background(pump)
    try:
        while True:
            try:
                piece = pieces.get(timeout=_TICK)
            except queue.Empty:
                yield b""
                continue
            if not piece:
                reader.result()  # raises what the read raised
                return
            yield piece
    finally:
        unwanted.set()
        while not pieces.empty():  # it may be waiting for room
            pieces.get()


def _drop_redirect_body(response: requests.Response, **_options: object) -> None:
    """requests would read all of it into memory, whatever its size."""
    if response.is_redirect:
        response.close()


def _check_deadline(url: str) -> None:
    if deadline.time_left() <= 0:
        raise HttpError(url, deadline.too_late())


def _refusal(url: str, response: requests.Response) -> HttpError:
    status, headers = response.status_code, response.headers
    why = f"answered {status}"
    if status == 429 or (status == 403 and headers.get("X-RateLimit-Remaining") == "0"):
        why += " (rate-limited)"
    long_wait = headers.get("Retry-After", "0") not in ("0", "1")
    refusal = HttpError(url, why, status, retry=(status == 429 or status >= 500) and not long_wait)
    if status == 429:
        refusal.asked_wait = _asked_wait(headers)
    return refusal


def _asked_wait(headers: Mapping[str, str]) -> int | None:
    """The Hub sends `RateLimit: "api";r=0;t=55` with every answer; it is the reason only when no request remains."""
    match = re.search(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})", headers.get("RateLimit", ""))
    if not match:
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*", headers.get("Retry-After", ""))
    return int(match[1]) if match else None


def _rate_limit_pause(refusal: HttpError, tried: int) -> int:
    if refusal.asked_wait is None:
        return min(1 << (tried - 1), 8)
    return refusal.asked_wait + 1  # the server rounds down


def _too_large(url: str, limit: int) -> TooLarge:
    return TooLarge(url, f"is larger than the limit of {limit >> 20:,} MiB")


def _root_cause(exc: BaseException) -> str:
    if isinstance(exc, requests.exceptions.InvalidHeader):
        return "the token is malformed"  # the error itself would quote it
    while cause := exc.__cause__ or exc.__context__:
        exc = cause
    return shorten(str(exc) or type(exc).__name__, 120)
