"""Which sources to use, given the options. Naming a source is the consent to contact it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from kerneldoctor import catalogue
from kerneldoctor.catalogue.names import suggestion
from kerneldoctor.catalogue.types import SourceSpec
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import UsageError, bad_input
from kerneldoctor.core.settings import Settings
from kerneldoctor.core.storage import expand_home
from kerneldoctor.core.text import shorten
from kerneldoctor.core.versions import channel
from kerneldoctor.probe.site import local_path

if TYPE_CHECKING:
    from kerneldoctor.core.http import Http
_SIMPLE = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"


def _checked_url(url: str, option: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except ValueError:
        pass
    raise bad_input(f"{option}: {_shown(url)} is not an http or https address")


def _shown(text: str) -> str:
    """In a malformed address, anything before an @ may be a password."""
    return repr(shorten(re.sub(r"(?s)^.*@", "****@", text), 200))


def _cut_at_comma(kind: str) -> UsageError:
    """What follows an address may be the rest of its token, so it is not repeated."""
    return bad_input(f"what follows an address is no {kind}", "Write a comma that is part of an address as %2C.")


def wheelhouses(settings: Settings) -> list[SourceSpec]:
    """Raises UsageError for one that does not exist or is no address."""
    found = []
    for before, place in pairwise(("", *settings.find_links)):
        if "://" in place and not place.startswith("file:"):
            place = _checked_url(place, "--find-links")
        else:
            place = local_path(place) if place.startswith("file:") else expand_home(place)
            if not os.path.exists(place):
                if "://" in before and not os.path.isabs(place):
                    raise _cut_at_comma("wheelhouse")
                raise bad_input(f"the wheelhouse {_shown(place)} does not exist")
        found.append(SourceSpec("wheelhouse", "your wheelhouse", "links", place, as_given=place))
    return found


def indexes(settings: Settings) -> list[SourceSpec]:
    """A source that was named has `default` cleared, which is what lets it serve a wheel with no published hash."""
    named = [_named(text, before) for before, text in pairwise(("", *settings.sources))]
    if settings.no_index:
        return []
    return named or [source for source in catalogue.sources() if source.default]


def _named(text: str, before: str) -> SourceSpec:
    name, has_url, url = text.partition("=")
    known = {source.name: source for source in catalogue.sources()}
    word = name.lower().replace("_", "-")
    source = next((item for item in known.values() if word in (item.name, *item.aliases)), None)
    if source is None and not (has_url and re.fullmatch(r"[a-z0-9][\w.-]{0,40}", word)):
        hint = suggestion(word, known)
        if "://" in before and not hint:
            raise _cut_at_comma("source")
        hint = hint or f"; use one of {', '.join(known)}, or NAME=URL for your own"
        raise bad_input(f"unknown source {_shown(name)}{hint}")
    if source and not has_url:
        return source._replace(default=False)
    url = _checked_url(url, f"--source {word}").rstrip("/")
    if source is None:
        github = re.search(r"/repos/[^/]+/[^/]+/releases$", urlsplit(url).path)
        return SourceSpec(word, word, "github" if github else "simple", url, as_given=url)
    return source._replace(url=_mirrored(source.url, url), default=False, systems=(), cuda_only=False, as_given=url)


def _mirrored(original: str, mirror: str) -> str:
    """A mirror may be given as its host or as any longer part of the address; the publisher's path completes it."""
    theirs, given = urlsplit(original).path.strip("/").split("/"), urlsplit(mirror).path.strip("/").split("/")
    if not original or "{channel}" in mirror or re.fullmatch(r"cpu|cu\d+|rocm[\d.]+|releases", given[-1]):
        return mirror
    for length in range(len(theirs), 0, -1):
        if given[-length:] == theirs[:length]:
            return "/".join([mirror, *theirs[length:]])
    if given == [""] or theirs[-1] == "releases":
        return "/".join([mirror, *theirs])
    return f"{mirror}/{{channel}}" if "{channel}" in original else mirror


def serves(source: SourceSpec, name: str, env: Environment) -> bool:
    """Might this source have a wheel of this package for this machine?"""
    if source.reader == "nuget":
        return False
    right_system = not source.systems or env.python.os in source.systems
    right_gpu = not source.cuda_only or bool(env.torch and env.torch.cuda)
    return right_system and right_gpu and (not source.packages or name in source.packages)


def address(source: SourceSpec, env: Environment) -> str:
    """The source's URL, for this build of torch."""
    torch = env.torch
    build = torch.version.partition("+")[2] if torch else ""
    if not re.fullmatch(r"cu\d+|rocm[\d.]+", build):
        build = channel(torch.cuda, torch.hip) if torch else "cpu"
    return source.url.replace("{channel}", build)


def lacks_project(url: str, status: int | None, source: SourceSpec | None = None) -> bool:
    """Does this answer mean that the index has no such project? PyTorch's index is also known by its path."""
    if re.search(r"/whl/(?:nightly/|test/)?(?:cpu|xpu|cu\d+|rocm[\d.]+)(?:/|$)", url):
        source = next(known for known in catalogue.sources() if known.name == "pytorch")
    return status in (source.absent if source else (404,))


def third_parties(name: str, env: Environment, in_use: list[SourceSpec]) -> list[SourceSpec]:
    """Those that publish this package for this system and have not been given consent."""
    used = {source.name for source in in_use}
    return [s for s in catalogue.sources() if not s.default and s.name not in used and serves(s, name, env)]


# The three listing formats, each to the same links.


class Link(NamedTuple):
    """A file on offer, with whatever its listing says about it."""

    filename: str
    url: str
    sha256: str | None = None
    size: int | None = None
    requires_python: str | None = None


def _link(base: str, href: str, sha256: Any = None, size: Any = None, python: Any = None) -> Iterator[Link]:
    """The name comes from the address, never from the link's text, which publishers get wrong."""
    url, fragment = urldefrag(urljoin(base, href))
    parts = urlsplit(url)
    # A remote page must not point at this machine's files.
    if parts.scheme in ("http", "https") or parts.scheme == urlsplit(base).scheme == "file":
        digest = str(sha256 or fragment.partition("sha256=")[2].partition("&")[0]).lower()
        yield Link(
            unquote(parts.path.rpartition("/")[2]),
            url,
            digest or None,
            size if type(size) is int else None,
            python if isinstance(python, str) else None,
        )


def parse_page(url: str, body: bytes) -> list[Link]:
    """A simple index in JSON or HTML, or any page of links. Told apart by content: servers mislabel them."""
    text = body.decode("utf-8-sig", "replace").lstrip()
    links: list[Link] = []
    if text.startswith("{"):
        for file in json.loads(text)["files"]:
            if not file.get("yanked"):
                sha256 = file.get("hashes", {}).get("sha256")
                links += _link(url, file["url"], sha256, file.get("size"), file.get("requires-python"))
        return links
    anchors = _Anchors()
    anchors.feed(text)
    base = urljoin(url, anchors.base)
    for anchor in anchors.found:
        if "data-yanked" not in anchor:
            links += _link(base, anchor["href"] or "", python=anchor.get("data-requires-python"))
    return links


class _Anchors(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.base = ""
        self.found: list[dict[str, str | None]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        values = dict(attrs)
        if tag == "a" and values.get("href"):
            self.found.append(values)
        elif tag == "base":
            self.base = self.base or values.get("href") or ""


def links_page(http: Http, url: str) -> list[Link]:
    """The links on a page and those that follow it. A wheel's own URL stands for itself, with no request."""
    if urlsplit(url).path.endswith(".whl"):
        return list(_link(url, url))
    return [link for page in http.pages(url, _SIMPLE) for link in parse_page(page.url, page.body)]


def github_releases(http: Http, url: str) -> list[Link]:
    """Every release, pre-releases too: the newest tags are often another product's."""
    links: list[Link] = []
    separator = "&" if "?" in url else "?"
    for page in http.pages(f"{url}{separator}per_page=100", "application/vnd.github+json"):
        releases = json.loads(page.body)
        if not isinstance(releases, list):
            raise ValueError("not a list of releases")
        for release in releases:
            if release.get("draft"):
                continue
            for asset in release["assets"]:
                digest = (asset.get("digest") or "").partition("sha256:")[2]
                links += _link(page.url, asset["browser_download_url"], digest, asset.get("size"))
    return links


def local_links(path: str) -> list[Link]:
    """A folder of wheels, one wheel, or a saved page of links."""
    place = Path(path).absolute()
    if place.is_file() and place.suffix in (".html", ".htm"):
        return parse_page(place.as_uri(), place.read_bytes())
    files = [place / name for name in sorted(os.listdir(place))] if place.is_dir() else [place]
    return [Link(file.name, file.as_uri()) for file in files if file.is_file()]
