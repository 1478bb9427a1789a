"""Facts from compiled files, read from a stream without loading them."""

from __future__ import annotations

import bisect
import itertools
import re
import struct
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from kerneldoctor.rules.binaries import is_torch_symbol

# Bounded reads from a file whose offsets and sizes cannot be trusted.

MAX_ROWS = 4_000_000
_MAX_READ = 16 << 20
_MAX_NAME = 16 << 10


class BadBinary(ValueError):
    """The one error for every file that cannot be read."""


class BinaryNeeds(NamedTuple):
    """What a binary asks of the dynamic loader."""

    libraries: tuple[str, ...]
    torch_symbols: tuple[str, ...]
    search_path: tuple[str, ...] = ()
    versioned: tuple[tuple[str, str], ...] = ()  # a library and a version of its symbols, such as GLIBC_2.32

    @property
    def versions(self) -> tuple[str, ...]:
        """Those of every library."""
        return tuple(version for _, version in self.versioned)


class Reader:
    """A seekable stream whose every read is checked. Each method raises BadBinary."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.size = stream.seek(0, 2)
        self._text_left = 4 * self.size + _MAX_NAME  # a million entries may all point at one long name

    def read(self, offset: int, size: int) -> bytes:
        """Exactly this many bytes."""
        if not (offset >= 0 and 0 <= size <= _MAX_READ and offset + size <= self.size):
            raise BadBinary("it is cut short, or a table points outside it")
        self._stream.seek(offset)
        data = self._stream.read(size)
        if len(data) != size:
            raise BadBinary("it is cut short")
        return data

    def unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        """One record, in the notation of `struct`."""
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout)))

    def rows(self, layout: str, offset: int, count: int) -> Iterator[tuple[Any, ...]]:
        """A table, read in pieces so that memory does not grow with it."""
        if count > MAX_ROWS:
            raise BadBinary("a table is too large")
        width = struct.calcsize(layout)
        for start in range(0, count, 4096):
            yield from struct.iter_unpack(layout, self.read(offset + start * width, min(4096, count - start) * width))

    def string(self, offset: int) -> str:
        """A name that ends in a zero byte."""
        for size in (256, _MAX_NAME):
            text, ended, _ = self.read(offset, min(size, self.size - offset)).partition(b"\0")
            if ended:
                self._text_left -= len(text) // 8
                if self._text_left < 0:
                    break
                return text.decode("ascii", "replace")
        raise BadBinary("its names are too long")


# The GPU code inside a binary. None means unknown: neither vendor promises to keep its format.

_CONTAINER = 0xBA55ED50
_KINDS = {1: "compute", 2: "sm"}
_SUFFIXES = {0: "", 0x100000: "a", 0x200000: "f"}
_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"


def nvidia_code(reader: Reader, offset: int, size: int) -> tuple[str, ...] | None:
    """The cubins (sm_86) and PTX (compute_80) in a section of containers. Only headers are read."""
    found = set()
    end = container_end = offset + size
    inside = False
    try:
        for _ in range(MAX_ROWS):
            if inside and offset < container_end:
                kind, header, payload, arch, flags = reader.unpack("<H2xIQ12xI8xQ", offset)
                suffix = _SUFFIXES.get(flags & 0x300000)
                offset += header + payload
                if kind not in _KINDS or suffix is None or header < 48 or not 20 <= arch < 1000:
                    return None
                found.add((_KINDS[kind], arch, suffix))
            elif offset > container_end:
                return None
            elif offset + 16 > end:
                return tuple(f"{kind}_{arch}{suffix}" for kind, arch, suffix in sorted(found, key=_order)) or None
            else:
                magic, header, length = reader.unpack("<I2xHQ", offset)
                inside = magic == _CONTAINER and header >= 16
                if inside:
                    offset += header
                    container_end = offset + length
                    if container_end > end:
                        return None
                elif magic & 0xFF == 0:  # the linker aligns containers
                    block = reader.read(offset, min(4096, end - offset))
                    offset += len(block) - len(block.lstrip(b"\0"))
                    container_end = end
                else:
                    return None
    except BadBinary:
        return None
    return None


def _order(code: tuple[str, int, str]) -> tuple[bool, int, str]:
    return code[0] != "sm", code[1], code[2]


def amd_code(reader: Reader, offset: int, size: int) -> tuple[str, ...] | None:
    """The targets of the first offload bundle; one build gives every bundle the same. Compressed ones are unknown."""
    try:
        head = reader.read(offset, min(size, 4096))
    except BadBinary:
        return None
    targets = re.findall(rb"amdgcn-amd-amdhsa--(gfx[0-9a-f]{3,4}|gfx[0-9-]{1,5}generic)", head)
    return tuple(sorted({name.decode() for name in targets})) if head.startswith(_BUNDLE) and targets else None


# 64-bit little-endian ELF: what a shared object needs, defines and carries.

_DYNAMIC, _DYNSYM, _GNU_HASH, _VERDEF, _VERNEED = 6, 11, 0x6FFFFFF6, 0x6FFFFFFD, 0x6FFFFFFE
_NEEDED, _RPATH, _RUNPATH = 1, 15, 29
_SYMBOL, _SYMBOL_SIZE, _GLOBAL = "<IBxH16x", 24, 1
_WEAK_VERSION = 2
_ELF_MACHINES = {62: "x86_64", 183: "aarch64", 21: "ppc64le"}


class Section(NamedTuple):
    """A row of the section table. `name` is an offset into the table of names."""

    name: int
    kind: int
    offset: int
    size: int
    link: int
    info: int


class Elf:
    """Reads only the section table at first, and the rest when asked."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        if reader.read(0, 6) != b"\x7fELF\x02\x01":
            raise BadBinary("it is not a 64-bit ELF or PE file")
        machine, table, width, count, self._names = reader.unpack("<18xH20xQ10xHHH", 0)
        if width != 64 or not count:
            raise BadBinary("it has no section table")
        self.machine = _ELF_MACHINES.get(machine, f"machine {machine}")
        self._sections = [Section(*row) for row in reader.rows("<II16xQQII16x", table, count)]

    def needs(self) -> BinaryNeeds:
        """Its libraries, search path and symbol versions, and the symbols that it expects from torch."""
        libraries, search_path = self.links()
        symbols = tuple(name for name in self._symbols(defined=False) if is_torch_symbol(name))
        return BinaryNeeds(libraries, symbols, search_path, tuple(self._needed_versions()))

    def links(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The libraries that it links, and the folders that it tells the loader to search."""
        libraries, folders = [], []
        dynamic = self._of_kind(_DYNAMIC)
        if dynamic:
            for tag, value in self._reader.rows("<qQ", dynamic.offset, min(dynamic.size // 16, 4096)):
                if tag == _NEEDED:
                    libraries.append(self._string(dynamic.link, value))
                elif tag in (_RPATH, _RUNPATH):
                    folders += self._string(dynamic.link, value).split(":")
        return tuple(libraries), tuple(folders)

    def defines(self, names: Iterable[str]) -> set[str]:
        """Which of these it exports. The hash table answers without reading torch's 100,000 other names."""
        table, symbols = self._of_kind(_GNU_HASH), self._of_kind(_DYNSYM)
        if not table or not symbols:
            return set(names).intersection(self._symbols(defined=True))
        return {name for name in names if self._look_up(table, symbols, name)}

    def defined_versions(self) -> list[str]:
        """The symbol versions that it provides, such as GLIBCXX_3.4.30."""
        versions = []
        section = self._of_kind(_VERDEF)
        if section:
            for offset in self._chain(section.offset, section.info, 16):
                (first,) = self._reader.unpack("<12xI", offset)
                versions.append(self._string(section.link, self._reader.unpack("<I", offset + first)[0]))
        return versions

    def gpu_code(self) -> tuple[str, ...] | None:
        """The architectures that it has code for: empty with no GPU code, None if that cannot be read."""
        for name, read in ((".nv_fatbin", nvidia_code), (".hip_fatbin", amd_code)):
            section = self.section(name)
            if section:
                return read(self._reader, section.offset, section.size)
        return ()

    def section(self, name: str) -> Section | None:
        """The first with this name, such as ".rodata"."""
        return next((section for section in self._sections if self._string(self._names, section.name) == name), None)

    def _of_kind(self, kind: int) -> Section | None:
        return next((section for section in self._sections if section.kind == kind), None)

    def _string(self, table: int, offset: int) -> str:
        if table >= len(self._sections) or offset >= self._sections[table].size:
            raise BadBinary("a name lies outside its table")
        return self._reader.string(self._sections[table].offset + offset)

    def _symbols(self, *, defined: bool) -> Iterator[str]:
        table = self._of_kind(_DYNSYM)
        if table:
            for name, info, index in self._reader.rows(_SYMBOL, table.offset, table.size // _SYMBOL_SIZE):
                # An undefined weak symbol may stay unresolved.
                if bool(index) == defined and (defined or info >> 4 == _GLOBAL):
                    yield self._string(table.link, name)

    def _look_up(self, table: Section, symbols: Section, name: str) -> bool:
        buckets, first, bloom = self._reader.unpack("<III", table.offset)
        if not buckets:
            return False
        code = 5381
        for byte in name.encode("ascii", "replace"):
            code = (code * 33 + byte) & 0xFFFFFFFF
        start = table.offset + 16 + 8 * bloom
        (head,) = self._reader.unpack("<I", start + 4 * (code % buckets))
        if not head or head < first:
            return False
        for index in range(head, symbols.size // _SYMBOL_SIZE):
            (entry,) = self._reader.unpack("<I", start + 4 * (buckets + index - first))
            if entry | 1 == code | 1:
                offset, _, section = self._reader.unpack(_SYMBOL, symbols.offset + index * _SYMBOL_SIZE)
                if section and self._string(symbols.link, offset) == name:
                    return True
            if entry & 1:
                break
        return False

    def _needed_versions(self) -> Iterator[tuple[str, str]]:
        section = self._of_kind(_VERNEED)
        if section:
            for library in self._chain(section.offset, section.info, 12):
                count, file, first = self._reader.unpack("<2xHII", library)
                name = self._string(section.link, file)
                for entry in self._chain(library + first, count, 12):
                    flags, version = self._reader.unpack("<4xH2xI", entry)
                    if not flags & _WEAK_VERSION:  # the loader only warns of those
                        yield name, self._string(section.link, version)

    def _chain(self, offset: int, count: int, link_at: int) -> Iterator[int]:
        """The offsets of records that each say how far away the next one is."""
        for _ in range(min(count, 256)):
            yield offset
            (step,) = self._reader.unpack("<I", offset + link_at)
            if not step:
                return
            offset += step


# 64-bit Windows PE: what a DLL imports, exports and carries.
#
# Not pefile, which cuts imported names at 512 bytes, and parses all of torch's exports to find one.

_PE_MACHINES = {0x8664: "x86_64", 0xAA64: "aarch64"}
_BY_ORDINAL = 1 << 63
_GPU_SECTIONS = {b".nv_fatb": nvidia_code, b".hip_fat": amd_code}  # PE cuts these names at 8 bytes


class Pe:
    """Reads only the headers at first, and the rest when asked."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        (header,) = reader.unpack("<I", 0x3C)
        signature, machine, count, optional_size, magic = reader.unpack("<4sHH12xH2xH", header)
        if signature != b"PE\0\0" or magic != 0x20B or count > 96:
            raise BadBinary("it is not a 64-bit ELF or PE file")
        self.machine = _PE_MACHINES.get(machine, f"machine {machine}")
        self._exports, self._imports = reader.unpack("<I4xI", header + 24 + 112)
        self._sections = list(reader.rows("<8sIIII16x", header + 24 + optional_size, count))

    def needs(self) -> BinaryNeeds:
        """The DLLs that it imports, and the names that it takes from torch's."""
        libraries = []
        symbols: list[str] = []
        for library, thunks in self._imported():
            libraries.append(library)
            if re.fullmatch(r"(?i)(c10|torch)(_cpu|_cuda|_hip|_python)?\.dll", library):
                symbols += itertools.islice(self._names(thunks), 20_000 - len(symbols))
        return BinaryNeeds(tuple(libraries), tuple(symbols))

    def defines(self, names: Iterable[str]) -> set[str]:
        """Which of these it exports. The name table is sorted, so each is a binary search."""
        if not self._exports:
            return set()
        count, table = self._reader.unpack("<24xI4xI", self._offset(self._exports))

        def export(index: int) -> str:
            (address,) = self._reader.unpack("<I", self._offset(table) + 4 * index)
            return self._reader.string(self._offset(address))

        places = {name: bisect.bisect_left(range(count), name, key=export) for name in names}
        return {name for name, index in places.items() if index < count and export(index) == name}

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


def open_binary(stream: IO[bytes]) -> Elf | Pe:
    """Raises BadBinary for anything but a 64-bit ELF or PE file, as do the methods of what it returns."""
    reader = Reader(stream)
    return Pe(reader) if reader.read(0, 2) == b"MZ" else Elf(reader)
