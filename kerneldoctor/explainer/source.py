"""From a file, a stream or bytes to text, refusing what is too large or is not text."""

from __future__ import annotations

import math
import os
import re
import sys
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
