"""Versions and names, compared without `packaging`, whose import is slow."""

from __future__ import annotations

import re


def numbers(version: str | None, count: int = 3) -> tuple[int, ...]:
    """The leading numbers of a version, padded with zeros. Cheaper than `packaging`, and it never raises."""
    match = re.match(r"[0-9]{1,9}(?:\.[0-9]{1,9})*", version or "")
    found = [int(part) for part in match[0].split(".")] if match else []
    return tuple((found + [0] * count)[:count])


def minor(version: str) -> str:
    """2.9 for 2.9.1+cu128."""
    return ".".join(map(str, numbers(version, 2)))


def older(version: str | None, than: str | None) -> bool:
    """False when either is unknown."""
    return bool(version and than and version[0].isdigit()) and numbers(version) < numbers(than)


def canonical(name: str) -> str:
    """A distribution's name as indexes spell it."""
    return re.sub(r"[-_.]+", "-", name).lower()


def channel(cuda: str | None, hip: str | None = None) -> str:
    """PyTorch's name for a build: cu128, rocm7.1 or cpu."""
    if cuda:
        return f"cu{minor(cuda).replace('.', '')}"
    return f"rocm{minor(hip)}" if hip else "cpu"
