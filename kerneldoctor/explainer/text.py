"""Pasted text: reading it, undoing what terminals and loggers did to it, and searching it.

Patterns run on a lower-case copy without white space, so no wrapping can split a phrase. A pattern is a regular
expression, fastest when it starts with a literal. Its spaces are ignored, `'` is any quote or none, `/` is either
slash, and `~` is a gap of up to 240 characters. All repetition is bounded, which keeps the time linear.
"""

from __future__ import annotations

import math
import os
import re
import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import accumulate, islice
from typing import BinaryIO

from kerneldoctor.core.errors import UsageError, bad_input
from kerneldoctor.core.settings import StrPath
from kerneldoctor.core.text import shorten

LIMIT = 32 * 2**20
_HEAD = 8192
# All evidence is ASCII, which the other code pages share with these two.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "cp850"]
_MAGIC = (b"\x7fELF", b"PK\x03\x04", b"\x1f\x8b", b"\x89PNG", b"\xff\xd8\xff", b"%PDF-", b"GIF8", b"MZ\x90")
_CONTROLS = re.compile("[\x01-\x06\x10-\x19\x1c-\x1f]")
_ESCAPES = re.compile(
    r"\x1b(?:\[[0-?]{0,40}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|\(B)"
    r"|(?:\u241b|\u2190|\ufffd|\^\[|\\u001b|\\x1b|\\033)\[[0-9;]{0,40}[mK]"
)
_BARE_COLOUR = re.compile(r"\[[0-9]{1,2}(?:;[0-9]{1,3}){0,6}m")  # a clipboard dropped the escape character
_PLAIN = {
    **dict.fromkeys(("\r\n", "\r", "\u2028"), "\n"),
    **dict.fromkeys(("\xa0", "\u202f", "\u2009", "\u3000", "&nbsp;"), " "),
    **dict.fromkeys(("\u2018", "\u2019", "&#39;", "&#x27;", "\\'"), "'"),
    **dict.fromkeys(("\u201c", "\u201d", "&quot;", '\\"'), '"'),
    **dict.fromkeys(("\u2010", "\u2011", "\u2013", "\u2212"), "-"),
    "\uff1a": ": ",
    "\u2502": "|",
    "&gt;": ">",
    "&lt;": "<",
    "\ufeff": "",
    "\0": "",
}
_WRITTEN_NEWLINE = re.compile(r"\\(?:r\\)?n(?![a-z_\n])")  # in JSON or a repr, but not in C:\nodes
# ComfyUI's report stamps each piece that was printed, so also in the middle of a line.
_STAMP = re.compile(r"20\d\d-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6} - ")
_CONTROL_BYTES = bytes([*range(9), *range(11, 32), 127])
_TIME = r"\d\d?:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z| ?[+-]\d\d:?\d\d| UTC| [AP]M)?"
_DATE = r"(?:\d{4}[-/]\d\d[-/]\d\d|\d\d[-/.]\d\d(?:[-/.]\d{4})?)[T ]"
_PREFIX = "|".join(
    (
        r">(?!=)",
        rf"[A-Z][a-z]{{2}} [ \d]\d {_TIME} \S{{1,64}} [^\s:]{{1,64}}:",  # syslog
        rf"[IWEF]\d{{4}} {_TIME} [^\]\n]{{1,160}}\]",  # glog, as torchrun writes it
        rf"\[(?:{_DATE})?{_TIME}(?: [^\]\n]{{1,80}})?\]:?",
        rf"(?:{_DATE})?{_TIME}(?: [-|]|:)?",
        r"\[(?:rank ?\d{1,6}|default\d{1,3}|\d{1,6}| *\d{1,6}\.\d{1,9}|INFO|DEBUG|stdout|stderr)\]:?",
        r"\([\w .-]{0,40}pid=\d{1,9}[^)\n]{0,40}\)",  # Ray, vLLM
        rf"(?:ERROR|WARNING|INFO) \d\d-\d\d {_TIME} \[?[\w.]{{1,60}}:\d{{1,6}}\]",  # vLLM
        r"#\d{1,3} \d{1,5}\.\d{1,3}(?= )",  # docker build
        r"[\w.-]{1,40}[-_]\d{1,2} {1,20}\|(?= )",  # docker compose
        r"\[pod/[\w./-]{1,320}\]",  # kubectl logs --prefix
        r"\d{1,4}:(?= )",  # srun --label
        r"(?:INFO|DEBUG)(?::[\w.]{1,40}:|:| {1,8}[-|]|(?= ))",
    )
)
_PREFIXES = re.compile(rf"\n(?: {{0,4}}(?:{_PREFIX}) ?){{1,8}}")
# What starts a line of its own, and so is not the rest of a wrapped one.
_FRESH = (
    rf"\s\s|\n|```|[|+#>]|[-*] |\*\* |{_PREFIX}|[A-Z][a-z]+ [a-z(]|[\w.]{{0,60}}(?:Error|Warning|ERROR|WARNING)\b"
    r"|[!?\u2713\u2717\u2022] |x (?:\[|Broken )|(?:error|warning|note) \["  # as `check` prints
    r"|(?i:os|gpu|cuda|python|(?:py)?torch|driver|wanted|backend|machine|platform|packages|hip)\b ?\w{0,8}:"
    r"|[A-Za-z][\w-]{2,40}(?:==|: | {2,60})\d|Using |[\w/.-]{1,80}:\d{1,5}:\d{1,3}: "
)
# A line that ends in an interpreter is whole, though it is often the longest.
_UNFINISHED = r"(?<!python\.exe\n)(?<!/bin/python\n)(?<!/bin/python3\n)(?<!/bin/python3\.\d\d\n)"
_NARROWEST, _WIDEST = 40, 250
_DROPPED = " \t\n*|"
_SQUEEZE = str.maketrans('"`\\', "''/", _DROPPED)
_BLOCK = 1024
_KEPT = 60  # matches of one pattern that are weighed, from each end of the text
_FRAMES = 12
_TRACEBACK = "traceback(mostrecentcalllast)"
# As Python, IPython, pytest and rich write a frame. A warning's location looks alike, and is none.
_FRAME = re.compile(r"\.py(?:'?,line\d|:\d{1,6}(?!\d|:[a-z]{0,20}warning))")


def read_file(path: StrPath) -> bytes:
    """The bytes of a file, or of standard input for "-"."""
    stdin = path == "-"
    name = "standard input" if stdin else shorten(os.fspath(path), 200)
    if stdin and sys.stdin is None:
        raise bad_input("standard input is closed", "Name a file.")
    if not stdin and os.path.isdir(path):
        raise bad_input(f"{name} is a folder", "Name the log file inside it.")
    try:
        if stdin:
            return _drain(sys.stdin.buffer, name)
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > LIMIT:
                raise _too_large(name)
            return _drain(file, name)
    except OSError as fault:
        raise bad_input(f"cannot read {name}: {fault.strerror}", "Name a text file, or - for standard input.") from None


def _drain(stream: BinaryIO, name: str) -> bytes:
    head = stream.read(_HEAD)
    if _is_known_binary(head):
        raise _binary(name)
    # A short read was the end; asking a terminal again would wait for a second Ctrl-D.
    data = head + stream.read(LIMIT + 1 - _HEAD) if len(head) == _HEAD else head
    if len(data) > LIMIT:
        raise _too_large(name)
    return data


def decode(data: str | bytes) -> str:
    """The text in these bytes, however it was saved."""
    if len(data) > LIMIT:
        raise _too_large("the text")
    if isinstance(data, str):
        return data
    if _is_known_binary(data[:_HEAD]):
        raise _binary("the input")
    from charset_normalizer import from_bytes

    # A log is untidy text, so no reading is too untidy, and a "charset=" that it quotes is not its own.
    best = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False).best()
    # PowerShell's >> appends UTF-16 to a file of any encoding. That reads as ASCII with zeros in between.
    text = str(best).replace("\0", "")
    if best is None or len(_CONTROLS.findall(text[:_HEAD])) > len(text[:_HEAD]) / 50:
        raise _binary("the input")
    return text


def _is_known_binary(head: bytes) -> bool:
    """Spares reading the rest. Even UTF-32 is only three quarters zeros."""
    return head.startswith(_MAGIC) or head.count(0) > len(head) * 0.9


def _binary(name: str) -> UsageError:
    return bad_input(f"{name} is binary, not text", "Give the error as text. For a wheel, use kerneldoctor inspect.")


def _too_large(name: str) -> UsageError:
    return bad_input(f"{name} is larger than {LIMIT // 2**20} MiB", "Keep the part of the log around the first error.")


def clean(text: str) -> str:
    """Every line of the result follows a newline, so that patterns can start with a literal."""
    text = _BARE_COLOUR.sub("", _ESCAPES.sub("", text) if "[" in text or "\x1b" in text else text)
    for written, meant in _PLAIN.items():
        text = text.replace(written, meant)
    text = _WRITTEN_NEWLINE.sub("\n", text)
    text = _unwrap(f"\n{text}\n")
    stripped = without_prefixes(text)
    if len(stripped) != len(text):  # the lines may have been wrapped before they got their prefixes
        text = _unwrap(stripped)
    return text.encode("utf-8", "ignore").translate(None, _CONTROL_BYTES).decode()


def without_prefixes(text: str) -> str:
    """Drops what loggers and launchers put after each newline."""
    return "".join(_PREFIXES.sub("\n", _STAMP.sub("", piece)) for piece in pieces(text))


def pieces(text: str, size: int = 2**18) -> Iterator[str]:
    """Runs of whole lines, so that no step holds an object for every line of a large log."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + size, start + 2 * size)
        end = start + 2 * size if end < 0 else end  # an endless line is cut too
        yield text[start:end]
        start = end


def _unwrap(text: str) -> str:
    """A terminal breaks at its width, which is then the length of the longest lines."""
    width = max(max(map(len, piece.split("\n"))) for piece in pieces(text))
    if not _NARROWEST <= width <= _WIDEST:
        return text
    # Where every line was given a prefix and then wrapped, a line without one can only be the rest of another.
    wrapped = len(list(islice(re.finditer(rf"\n[^\n]{{{width}}}", text), 2))) == 2
    prefixed = wrapped and not re.search(rf"(?:\A|\n[^\n]{{0,{width - 1}}})\n(?!{_PREFIX}|\Z)", text)
    return re.sub(rf"\n(?<=[^\n]{{{width}}}\n){_UNFINISHED}(?!{_PREFIX if prefixed else _FRESH}|\Z)", "", text)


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

    def line(self) -> str:
        """The line that the match starts in, squeezed."""
        at = self._text.place(self.at)
        head, tail = self._text.lines[max(0, at - 300) : at], self._text.lines[at : at + 300]
        return (head.rpartition("\n")[2] + tail.partition("\n")[0]).lower().translate(_SQUEEZE)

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
