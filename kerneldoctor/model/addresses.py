"""The secrets in an address. No syntax marks a token in a path, so whatever looks random counts as one."""

from __future__ import annotations

import re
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
