"""From a file, a stream or bytes to text, refusing what is too large or is not text."""

from __future__ import annotations

import codecs
import os
import re
import sys
from typing import BinaryIO

from kerneldoctor.errors import UsageError, bad_input
from kerneldoctor.model.text import shorten
from kerneldoctor.system.settings import StrPath

LIMIT = 32 * 2**20
_HEAD = 8192
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_MAGIC = (b"\x7fELF", b"PK\x03\x04", b"\x1f\x8b", b"\x89PNG", b"\xff\xd8\xff", b"%PDF-", b"GIF8", b"MZ\x90")


def read(path: StrPath) -> bytes:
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
    _refuse_binary(head, name)
    # A short read was the end; asking a terminal again would wait for a second Ctrl-D.
    data = head + stream.read(LIMIT + 1 - _HEAD) if len(head) == _HEAD else head
    if len(data) > LIMIT:
        raise _too_large(name)
    return data


def decode(data: str | bytes) -> str:
    if len(data) > LIMIT:
        raise _too_large("the text")
    if isinstance(data, str):
        return data
    _refuse_binary(data[:_HEAD], "the input")
    if wide := _wide_encoding(data[:_HEAD]):
        return data.decode(wide, "replace")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        # All evidence is ASCII, which every code page shares. This one also gets quotes and hard spaces right.
        return data.decode("cp1252", "replace")


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) * 0.4 and min(even, odd) <= len(head) * 0.05:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _refuse_binary(head: bytes, name: str) -> None:
    text = head.decode(_wide_encoding(head) or "latin-1", "replace")
    controls = len(re.findall("[\x01-\x06\x10-\x19\x1c-\x1f]", text))
    # Some NULs are text: PowerShell's >> appends UTF-16 to a file of any encoding.
    if head.startswith(_MAGIC) or controls > len(text) / 50 or text.count("\0") > len(text) * 0.55:
        raise bad_input(f"{name} is binary, not text", "Give the error as text. For a wheel, use kerneldoctor inspect.")


def _too_large(name: str) -> UsageError:
    return bad_input(f"{name} is larger than {LIMIT // 2**20} MiB", "Keep the part of the log around the first error.")
