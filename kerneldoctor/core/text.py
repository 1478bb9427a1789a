"""Makes text from users, wheels and servers safe to show and to store."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import pairwise

# A user and password with their @. A password may hold anything unescaped, but a port and a path are none.
USERINFO = r"(?<=://)(?:[^/\s]*@|[^/\s:\[]*:(?!\d+[/,\s])(?:(?!://)[^@])*@)"

_PUBLIC_HOST = (
    r"(?i)(?:[\w-]+\.)*(?:github\.com|github\.io|huggingface\.co|pythonhosted\.org|pytorch\.org|astral\.sh|nuget\.org)"
)
_BEFORE_TOKEN = ("t", "token", "tokens", "priv", "key", "auth")
_FILE = r"(?i).*\.(?:whl|nupkg|html?|json)"
_DIGEST = r"[0-9a-f]{40}|[0-9a-f]{60}|[0-9a-f]{64}"
_BUILD_TAG = (
    r"(?i)(?:cu|cuda|rocm|torch|py|cp|sm|cxx|gfx)\d{1,4}|x86|\{channel\}|%2B"
    r"|20\d{6}T\d{4,6}Z?|[it]2[iv]\b|\bw\da\d\d?\b"  # a time, a model's task, a quantisation
    # Hardware and clusters, as a word of their own: k8s, 8xh100, a100x8, 80gb, 24xlarge, dgx.
    r"|(?<![a-z\d])(?:(?:\d\d?x)?[a-z]{0,3}\d{1,4}(?:[a-z]|gb|ti|xlarge)?(?:x\d\d?)?"
    r"|[cgt]pus?|[dh]gx|[gr]tx|sxm|hpc|aws|gcp|gke)(?![a-z\d])"
)
_SHORTEST = 8
# Evidence that text is random, roughly as log odds: each letter by its rarity in names, and the patterns below.
_LETTERS = {"etaoinsr": -0.6, "hldcump": -0.1, "fgwybvk": 0.8, "xjqz": 1.8}
_PATTERNS = {
    r"(?i)(?<=[b-df-hj-np-tv-xz]{3})[b-df-hj-np-tv-xz]|q(?!u)": 1.0,  # hard to pronounce
    r"(?<=\d)[A-Za-z]|(?<=[A-Za-z])(?<![a-z]{4})\d": 1.5,
    r"(?<=[a-z])[A-Z](?![a-z]{3})|(?<=[A-Z]{2})[a-z]": 2.0,  # a change of case that starts no word
    r"[A-Za-z\d]{20}": 2.0,
}
_RANDOM = 5.0


_ESCAPES = r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)"
_CONTROLS = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
_SECRET_QUERY = r"(?i)([?&][\w-]{0,40}(?:token|key|sig|signature|secret|password|credential|auth)=)[^&#\s]+"
_ADDRESS = r"(?:https?://|url: /)\S+"  # urllib3's errors give only the path
_concealed: dict[str, str] = {}  # each token, and the characters after which it is one


def printable(text: str) -> str:
    """Drop terminal escapes and control characters, keeping newlines and tabs."""
    return text if text.isprintable() else re.sub(_CONTROLS, "", re.sub(_ESCAPES, "", text))


def conceal(url: str, *, listed: bool = False) -> None:
    """Have `redact` hide the tokens in this address from now on, also in other addresses, such as its files'."""
    from urllib.parse import quote, unquote

    for token in tokens_in(url, listed=listed):
        # A query's short value, such as 2, says nothing about a path.
        after = "/=?&" if len(token) >= 8 or f"/{token}/" in url.partition("?")[0] + "/" else "=?&"
        for spelling in (token, unquote(token), quote(unquote(token))):
            _concealed[spelling] = max(after, _concealed.get(spelling, ""), key=len)


def redact(text: str) -> str:
    """Hide the credentials that URLs carry."""
    if "://" not in text and "url: /" not in text:
        return text
    text = re.sub(_SECRET_QUERY, r"\1****", re.sub(r"://[^/\s]{1,2048}@", "://****@", text))
    return re.sub(_ADDRESS, _without_tokens, text) if _concealed else text


def _without_tokens(address: re.Match[str]) -> str:
    text = address[0]
    for token in sorted(_concealed, key=len, reverse=True):
        if token in text:
            text = re.sub(rf"(?<=[{_concealed[token]}])(?<!://){re.escape(token)}(?![\w-])", "****", text)
    return text


def shorten(text: str, limit: int = 300) -> str:
    """One line of at most `limit` characters."""
    line = " ".join(redact(printable(text)).split())
    if len(line) <= limit:
        return line
    end = line.rfind(" ", limit // 2, limit - 2)  # between words, unless one is very long
    return (line[:end].rstrip(".,:;") if end > 0 else line[: limit - 3]) + "..."


def listing(items: Iterable[str], limit: int = 8) -> str:
    """Join with commas, counting what does not fit."""
    names = list(items)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


# The secrets in an address. No syntax marks a token in a path, so whatever looks random counts as one.


def tokens_in(url: str, *, listed: bool = False) -> set[str]:
    """Those in its path and query. In a link that a server `listed`, a hash names the file and is no secret."""
    parts = re.match(r"(?i)https?://([^/?#]*)([^?#]*)\??([^#]*)", re.sub(USERINFO, "", url))
    if parts is None:
        return set()
    values = {item.split("=", 1)[-1] for item in parts[3].split("&")} - {""}
    if re.fullmatch(_PUBLIC_HOST, parts[1]):
        return set(filter(_looks_secret, values))
    # A GitHub API address names an owner and a repository.
    segments = re.sub(r"/repos/[^/]+/[^/]+/releases", "", parts[2]).split("/")
    for before, segment in pairwise(segments):
        if re.fullmatch(_FILE, segment) or (listed and re.fullmatch(_DIGEST, segment)):
            continue
        if _looks_secret(segment) or (segment and before in _BEFORE_TOKEN):
            values.add(segment)
    return values


def _looks_secret(text: str) -> bool:
    if len(text) < _SHORTEST:
        return False
    if re.search(r"(?i)secret(?!ar)|token(?!i[sz])|passw|\d{15}|(?=[a-f]*\d)(?=\d*[a-f])[\da-f]{12}", text):
        return True
    text = re.sub(_BUILD_TAG, "-", text)
    # Also piece by piece, so that words beside a token do not outweigh it.
    pieces = [piece for piece in re.split(r"[-_.+]", text) if len(piece) >= _SHORTEST]
    return max(map(_randomness, [text, *pieces])) >= _RANDOM


def _randomness(text: str) -> float:
    letters = sum(weight for char in text.lower() for group, weight in _LETTERS.items() if char in group)
    return letters + sum(weight * len(re.findall(pattern, text)) for pattern, weight in _PATTERNS.items())
