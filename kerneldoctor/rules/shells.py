"""Commands for Windows, where nothing tells whether they will be pasted into cmd or into PowerShell."""

from __future__ import annotations

import re
from collections.abc import Sequence

_BARE = r"[\w.:/\\+=-][\w.:/\\+=@-]*"
# Even between double quotes, PowerShell acts on all of these but the last, and cmd on a pair of percent signs.
_NEVER_PLAIN = '[$`"\u201c-\u201e]|%[^%]*%'
_ROOT = r"[A-Za-z]:\\|\\\\|\.\\"


def for_windows(argv: Sequence[str]) -> str:
    """One line that means the same in both shells, or where there is none, one for each."""
    program, *arguments = argv
    root = re.match(_ROOT, program)
    if re.search(_NEVER_PLAIN, " ".join(argv)) or not (root or re.fullmatch(_BARE, program)):
        literal = ("'{}'".format(re.sub("(['\u2018-\u201b])", r"\1\1", word)) for word in argv)
        return for_each(" ".join(_quoted(word).replace("%", '"^%"') for word in argv), f"& {' '.join(literal)}")
    # PowerShell takes a line that begins with a quote for a string, so the quote opens after the drive.
    start = root[0] if root else ""
    return " ".join([start + _quoted(program[len(start) :]), *map(_quoted, arguments)])


def for_each(cmd: str, powershell: str) -> str:
    """Two commands that do the same."""
    return f"In cmd: {cmd}\nIn PowerShell: {powershell}"


def _quoted(word: str) -> str:
    if re.fullmatch(_BARE, word):
        return word
    # A backslash before the closing quote would escape it.
    return '"{}"'.format(re.sub(r"(\\+)$", r"\1\1", word.replace('"', "")))
