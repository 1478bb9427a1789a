"""64-bit Windows PE: what a DLL imports, exports and carries.

Not pefile, which cuts imported names at 512 bytes (C++ names are longer) and parses all of torch's exports to find one.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator

from kerneldoctor.binary import fatbin
from kerneldoctor.binary.reader import MAX_ROWS, BadBinary, Needs, Reader

_MACHINES = {0x8664: "x86_64", 0xAA64: "aarch64"}
_BY_ORDINAL = 1 << 63
_GPU_SECTIONS = {b".nv_fatb": fatbin.nvidia, b".hip_fat": fatbin.amd}  # PE cuts these names at 8 bytes


class Pe:
    """Reads only the headers at first, and the rest when asked."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        (header,) = reader.unpack("<I", 0x3C)
        signature, machine, count, optional_size, magic = reader.unpack("<4sHH12xH2xH", header)
        if signature != b"PE\0\0" or magic != 0x20B or count > 96:
            raise BadBinary("it is not a 64-bit ELF or PE file")
        self.machine = _MACHINES.get(machine, f"machine {machine}")
        self._exports, self._imports = reader.unpack("<I4xI", header + 24 + 112)
        self._sections = list(reader.rows("<8sIIII16x", header + 24 + optional_size, count))

    def needs(self) -> Needs:
        """The DLLs that it imports, and the names that it takes from torch's."""
        libraries = []
        symbols: list[str] = []
        for library, thunks in self._imported():
            libraries.append(library)
            if re.fullmatch(r"(?i)(c10|torch)(_cpu|_cuda|_hip|_python)?\.dll", library):
                symbols += itertools.islice(self._names(thunks), 20_000 - len(symbols))
        return Needs(tuple(libraries), tuple(symbols))

    def defines(self, names: Iterable[str]) -> set[str]:
        """Which of these it exports. The name table is sorted, so each is a binary search."""
        if not self._exports:
            return set()
        count, table = self._reader.unpack("<24xI4xI", self._offset(self._exports))
        found = set()
        for name in names:
            low, high = 0, count
            while low < high:
                middle = (low + high) // 2
                (address,) = self._reader.unpack("<I", self._offset(table) + 4 * middle)
                export = self._reader.string(self._offset(address))
                if export == name:
                    found.add(name)
                    break
                if export < name:
                    low = middle + 1
                else:
                    high = middle
        return found

    def gpu_code(self) -> tuple[str, ...] | None:
        """The architectures that it has code for: empty with no GPU code, None if that cannot be read."""
        for name, used, _, stored, offset in self._sections:
            if name in _GPU_SECTIONS:
                return _GPU_SECTIONS[name](self._reader, offset, min(used or stored, stored))
        return ()

    def _offset(self, address: int) -> int:
        for _, _, start, stored, offset in self._sections:
            if start <= address < start + stored:
                return int(offset + address - start)
        raise BadBinary("an address lies in no section")

    def _imported(self) -> Iterator[tuple[str, int]]:
        for index in range(1024 if self._imports else 0):
            lookup, name, bound = self._reader.unpack("<I8xII", self._offset(self._imports) + 20 * index)
            if not name:
                return
            yield self._reader.string(self._offset(name)), lookup or bound

    def _names(self, thunks: int) -> Iterator[str]:
        for index in range(MAX_ROWS):
            (entry,) = self._reader.unpack("<Q", self._offset(thunks) + 8 * index)
            if not entry:
                return
            if not entry & _BY_ORDINAL:
                yield self._reader.string(self._offset(entry) + 2)
