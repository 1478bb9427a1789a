"""Makes text from users, wheels and servers safe to show and to store."""

from __future__ import annotations

import re
from collections.abc import Iterable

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

    from kerneldoctor.model.addresses import tokens_in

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
    return line if len(line) <= limit else line[: limit - 3] + "..."


def listing(items: Iterable[str], limit: int = 8) -> str:
    """Join with commas, counting what does not fit."""
    names = list(items)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
