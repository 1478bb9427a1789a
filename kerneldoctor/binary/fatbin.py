"""The GPU code inside a binary. None means unknown: neither vendor promises to keep its format."""

from __future__ import annotations

import re

from kerneldoctor.binary.reader import MAX_ROWS, BadBinary, Reader

_CONTAINER = 0xBA55ED50
_KINDS = {1: "compute", 2: "sm"}
_SUFFIXES = {0: "", 0x100000: "a", 0x200000: "f"}
_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"


def nvidia(reader: Reader, offset: int, size: int) -> tuple[str, ...] | None:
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


def amd(reader: Reader, offset: int, size: int) -> tuple[str, ...] | None:
    """The targets of the first offload bundle; one build gives every bundle the same. Compressed ones are unknown."""
    try:
        head = reader.read(offset, min(size, 4096))
    except BadBinary:
        return None
    targets = re.findall(rb"amdgcn-amd-amdhsa--(gfx[0-9a-f]{3,4}|gfx[0-9-]{1,5}generic)", head)
    return tuple(sorted({name.decode() for name in targets})) if head.startswith(_BUNDLE) and targets else None
