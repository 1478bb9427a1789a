"""Makes text from users, wheels and servers safe to show and to store."""

from __future__ import annotations

import re
from collections.abc import Iterable

_ESCAPES = r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)"
_CONTROLS = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
_SECRET_QUERY = r"(?i)([?&][\w-]{0,40}(?:token|key|sig|signature|secret|password|credential|auth)=)[^&#\s]+"


def printable(text: str) -> str:
    """Drop terminal escapes and control characters, keeping newlines and tabs."""
    return text if text.isprintable() else re.sub(_CONTROLS, "", re.sub(_ESCAPES, "", text))


def redact(text: str) -> str:
    """Hide the credentials that URLs carry."""
    if "://" not in text:
        return text
    return re.sub(_SECRET_QUERY, r"\1****", re.sub(r"://[^/\s]{1,2048}@", "://****@", text))


def shorten(text: str, limit: int = 300) -> str:
    """One line of at most `limit` characters."""
    line = " ".join(redact(printable(text)).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def listing(items: Iterable[str], limit: int = 8) -> str:
    """Join with commas, counting what does not fit."""
    names = list(items)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
