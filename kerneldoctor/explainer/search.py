"""Finds phrases in text whatever its case, spacing and line breaks.

Patterns run on a lower-case copy without white space, so no wrapping can split a phrase. A pattern is a regular
expression, fastest when it starts with a literal. Its spaces are ignored, `'` is any quote or none, `/` is either
slash, and `~` is a gap of up to 240 characters. All repetition is bounded, which keeps the time linear.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import accumulate, islice

_DROPPED = " \t\n*|"
_SQUEEZE = str.maketrans('"`\\', "''/", _DROPPED)
_BLOCK = 1024
_KEPT = 60  # matches of one pattern that are weighed, from each end of the text
_FRAMES = 12
_TRACEBACK = "traceback(mostrecentcalllast)"
# As Python, IPython, pytest and rich write a frame. A warning's location looks alike, and is none.
_FRAME = re.compile(r"\.py(?:'?,line\d|:\d{1,6}(?!\d|:[a-z]{0,20}warning))")


@cache
def _expand(pattern: str) -> str:
    return pattern.replace(" ", "").replace("'", "'?").replace("~", ".{0,240}?")


@cache
def _lead(pattern: str) -> str:
    """The literal that every match starts with."""
    literal = re.match(r"(?:[^\\.\[(){?*+|^$](?![?*{]))*", _expand(pattern))
    return literal[0] if literal else ""


def within(squeezed: str, pattern: str) -> re.Match[str] | None:
    """Search a short piece of `Text.flat`."""
    return re.search(_expand(pattern), squeezed)


class Text:
    """Cleaned text in `written`, the ASCII of it in `lines`, and a squeezed copy of that in `flat`."""

    def __init__(self, cleaned: str) -> None:
        self.written = cleaned
        self.lines = lines = cleaned if cleaned.isascii() else cleaned.encode("ascii", "ignore").decode()
        blocks = [lines[at : at + _BLOCK].translate(_SQUEEZE) for at in range(0, len(lines), _BLOCK)]
        self._starts = [0, *accumulate(map(len, blocks))]
        self.flat = "".join(blocks).lower()
        self._firsts: dict[tuple[str, ...], Hit | None] = {}

    def find(self, *patterns: str) -> Iterator[Hit]:
        """The matches of each pattern; of very many, those at both ends and some in between."""
        for pattern in patterns:
            matches = self._matches(pattern)
            first = list(islice(matches, _KEPT))
            # Of a flood, each wording counts once, so that one different line in its middle is still seen.
            rest: dict[str, re.Match[str]] = {}
            last: deque[re.Match[str]] = deque(maxlen=_KEPT)
            for match in matches:
                last.append(match)
                if len(rest) < _KEPT:
                    rest.setdefault(self.flat[match.start() : match.end() + 16], match)
            yield from (Hit(self, match) for match in (*first, *rest.values(), *last))

    def first(self, *patterns: str) -> Hit | None:
        """The first match of the first pattern that has one."""
        if patterns not in self._firsts:  # readers ask again for each of their hits
            hits = (Hit(self, match) for pattern in patterns for match in self._matches(pattern))
            self._firsts[patterns] = next(hits, None)
        return self._firsts[patterns]

    def _matches(self, pattern: str) -> Iterator[re.Match[str]]:
        start = self.flat.find(_lead(pattern))
        return iter(()) if start < 0 else re.compile(_expand(pattern)).finditer(self.flat, start)

    def has_frames(self) -> bool:
        """Is there a traceback in it?"""
        return bool(_FRAME.search(self.flat))

    def place(self, offset: int) -> int:
        """Where a character of `flat` is in `lines`."""
        if offset >= len(self.flat):
            return len(self.lines)
        block = bisect_right(self._starts, offset) - 1
        kept = re.finditer(r"[^ \t\n*|]", self.lines[block * _BLOCK : (block + 1) * _BLOCK])
        return block * _BLOCK + next(islice(kept, offset - self._starts[block], None)).start()


class Hit:
    """A match in `Text.flat`; indexing gives its groups."""

    def __init__(self, text: Text, match: re.Match[str]) -> None:
        self._text, self._match = text, match
        self.at = match.start()

    def __getitem__(self, group: int | str) -> str:
        return self._match[group] or ""

    def written(self, group: int) -> str:
        """A group in its own case."""
        start, end = self._match.span(group)
        return self._text.lines[self._text.place(start) : self._text.place(end)].translate(_SQUEEZE)

    def word(self, shape: str = r"[\w.+-]{1,120}") -> str:
        """What follows the match, as it was written. Unlike a group, it ends where the word ends."""
        start = self._text.place(self._match.end())
        found = re.match(rf"['\"`]?({shape})", self._text.lines[start : start + 2000])
        return found[1].replace("\n", "").rstrip(".") if found else ""

    def words_before(self, count: int) -> str:
        """Squeezed, and like `word` cut where the words are."""
        end = self._text.place(self.at)
        return "".join(self._text.lines[max(0, end - 200) : end].split()[-count:]).lower().translate(_SQUEEZE)

    def written_before(self, size: int) -> str:
        """The text before the match, in its own case and lines."""
        end = self._text.place(self.at)
        return self._text.lines[max(0, end - size) : end]

    def before(self, size: int = 300) -> str:
        """The squeezed text before the match."""
        return self._text.flat[max(0, self.at - size) : self.at]

    def after(self, size: int = 300) -> str:
        """The squeezed text after the match."""
        return self._text.flat[self._match.end() : self._match.end() + size]

    def around(self, size: int = 300) -> str:
        """The match with the squeezed text on both sides."""
        return self.before(size) + self[0] + self.after(size)

    def source_line(self) -> str:
        """The line of code that a traceback shows above the error, or the function that the error names."""
        return self.before(260).rpartition(".py")[2]

    def frames(self, count: int = _FRAMES) -> str:
        """The last files of the traceback that ends here, innermost last; empty without one."""
        return "".join(self.frame_list[-count:])

    @cached_property
    def frame_list(self) -> list[str]:
        """Those files, one by one."""
        trace = self.before(8000).rpartition(_TRACEBACK)[2]
        found = list(_FRAME.finditer(trace))
        if not found or len(trace) - found[-1].end() > 1200:
            return []
        paths = (trace[max(0, frame.start() - 200) : frame.start() + 3] for frame in found[-_FRAMES:])
        # The folders above site-packages say nothing about the code, and nor does the name of a custom node.
        files = (re.split(r"file'|[',()]|-(?=packages/)", path)[-1] for path in paths)
        return [re.sub(r".*custom_nodes/+[^/]+/", "custom_nodes/", file) for file in files]
