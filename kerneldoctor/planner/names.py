"""What a wheel's file name claims. Names lie, so this only narrows and orders the candidates."""

from __future__ import annotations

import re
from typing import NamedTuple

from packaging.tags import Tag
from packaging.utils import parse_wheel_filename
from packaging.version import Version


class Claims(NamedTuple):
    """What a local version, such as cu128torch2.9.0andhigher.post4, says about the build."""

    torch: tuple[str, ...] = ()  # each way to read it, likeliest first: torch210 is 2.10 or 2.1.0
    and_higher: bool = False
    cuda: str | None = None  # 12.8, or 12 alone
    rocm: str | None = None
    cxx11_abi: bool | None = None
    rebuild: int = 0


class WheelName(NamedTuple):
    """The parts of a wheel's file name."""

    name: str
    version: Version
    tags: frozenset[Tag]


def parse_name(filename: str) -> WheelName | None:
    """None for anything that is not a well-formed wheel name, and so for anything unsafe as a path."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.+!-]{0,250}", filename, re.ASCII):
        return None
    try:
        name, version, _, tags = parse_wheel_filename(filename)
    except ValueError:
        return None
    return WheelName(name, version, tags)


def claims(version: str) -> Claims:
    """Read the label after the plus sign, in any publisher's spelling."""
    local = version.lower().partition("+")[2][:200]
    torch = re.search(
        r"(?:torch|(?<![a-z])pt)\.?([0-9](?:\.[0-9]{1,2}){1,2}(?![0-9])|[0-9]{2,4})(\.?andhigher)?", local
    )
    abi = re.search(r"cxx11\.?abi\.?(true|false|1|0)", local)
    rebuild = re.search(r"post\.?([0-9]{1,4})", local)
    return Claims(
        torch=_torch_readings(torch[1]) if torch else (),
        and_higher=bool(torch and torch[2]),
        cuda=_cuda(local),
        rocm=_rocm(local),
        cxx11_abi=abi[1] in ("true", "1") if abi else None,
        rebuild=int(rebuild[1]) if rebuild else 0,
    )


def _cuda(local: str) -> str | None:
    match = re.search(r"cu(?:da)?\.?(1[0-9])(?:\.?([0-9])(?![0-9]))?", local)
    return ".".join(filter(None, match.groups())) if match else None


def _rocm(local: str) -> str | None:
    match = re.search(r"rocm\.?([0-9])\.?([0-9]{1,2})", local)
    return f"{match[1]}.{match[2]}" if match else None


def _torch_readings(digits: str) -> tuple[str, ...]:
    if "." in digits:
        return (digits,)
    major, rest = digits[0], digits[1:]
    if len(rest) != 2:
        return (f"{major}.{rest}",) if len(rest) == 1 else (f"{major}.{rest[:2]}.{rest[2]}",)
    as_minor, as_patch = f"{major}.{rest}", f"{major}.{rest[0]}.{rest[1]}"
    # Publishers disagree. No undotted name is as old as torch 2.1, and none yet as new as 2.20.
    return (as_minor, as_patch) if rest[0] == "1" else (as_patch, as_minor)
