"""Facts from compiled files, read from a stream without loading them."""

from __future__ import annotations

from typing import IO

from kerneldoctor.binary.elf import Elf
from kerneldoctor.binary.pe import Pe
from kerneldoctor.binary.reader import BadBinary, Needs, Reader

__all__ = ["BadBinary", "Elf", "Needs", "Pe", "open_binary"]


def open_binary(stream: IO[bytes]) -> Elf | Pe:
    """Raises BadBinary for anything but a 64-bit ELF or PE file, as do the methods of what it returns."""
    reader = Reader(stream)
    return Pe(reader) if reader.read(0, 2) == b"MZ" else Elf(reader)
