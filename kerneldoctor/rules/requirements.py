"""Requirements and wheel tags, read for an interpreter that may not be the running one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import cache

from packaging import tags
from packaging.markers import UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from kerneldoctor.core.environment import Environment, Python
from kerneldoctor.core.versions import canonical, minor, numbers

_SYSTEMS = {"linux": ("linux", "Linux"), "windows": ("win32", "Windows"), "macos": ("darwin", "Darwin")}


def applying(lines: Iterable[str], python: Python, extras: Iterable[str] = ()) -> list[Requirement]:
    """The requirements whose markers hold here, with canonical names. A line that cannot be read is left out."""
    platform, system = _SYSTEMS.get(python.os or "linux", _SYSTEMS["linux"])
    machine = python.machine or "x86_64"
    renamed = {("windows", "x86_64"): "AMD64", ("windows", "aarch64"): "ARM64", ("macos", "aarch64"): "arm64"}
    markers = {
        "sys_platform": platform,
        "platform_system": system,
        "os_name": "nt" if python.os == "windows" else "posix",
        "platform_machine": renamed.get((python.os or "", machine), machine),
    }
    if python.version:
        markers.update(python_version=minor(python.version), python_full_version=python.version)
    found = []
    for line in lines:
        try:
            item = Requirement(line)
            if not item.marker or any(item.marker.evaluate({**markers, "extra": extra}) for extra in ("", *extras)):
                item.name, item.marker = canonical(item.name), None
                found.append(item)
        except (ValueError, RecursionError, UndefinedEnvironmentName):
            continue
    return found


def declared_by(env: Environment, name: str, extras: Iterable[str] = ()) -> list[Requirement]:
    """What this installed package requires here; nothing if it is absent."""
    return applying(env.packages[name].requires, env.python, extras) if name in env.packages else []


def name_of(line: str) -> str:
    """The canonical name that a requirement has, whatever its marker; empty if it cannot be read."""
    try:
        return canonical(Requirement(line).name)
    except (ValueError, RecursionError):
        return ""


def bound(item: Requirement, *operators: str) -> tuple[str, str] | None:
    """The operator and version of its clause with the first of these operators that it has."""
    clauses = sorted(item.specifier, key=str)
    return next(((sign, clause.version) for sign in operators for clause in clauses if clause.operator == sign), None)


def version(text: str) -> Version:
    """Even for the odd versions of nightlies and containers."""
    try:
        return Version(text)
    except ValueError:  # also for a number that is too long for int()
        return Version(".".join(map(str, numbers(text))))


def allows(specifier: SpecifierSet | str, text: str) -> bool:
    """A specifier that cannot be read forbids nothing."""
    try:
        return SpecifierSet(str(specifier)).contains(version(text), prereleases=True)
    except ValueError:
        return True


def too_old_for(specifier: SpecifierSet, text: str) -> bool:
    """Is this version below a lower bound, and not merely outside the range?"""
    return any(not allows(f">={item.version}", text) for item in specifier if item.operator in (">=", ">", "~="))


def is_behind(specifier: str, text: str) -> bool:
    """The same, where a pin counts as a lower bound too."""
    floors = (item.version for item in SpecifierSet(specifier) if item.operator in ("==", ">=", ">", "~="))
    return any(not allows(f">={floor.removesuffix('.*')}", text) for floor in floors)


@cache
def supported_tags(python: Python) -> Mapping[tags.Tag, int]:
    """Each tag that this interpreter takes, with its rank; lower is better."""
    release = numbers(python.version, 2)
    ranked = [
        *tags.cpython_tags(release, [python.abi or "none"], python.platforms),
        *tags.compatible_tags(release, f"cp{release[0]}{release[1]}", python.platforms),
    ]
    return {tag: rank for rank, tag in reversed(list(enumerate(ranked)))}


def needed_among(names: Collection[str], lines: Iterable[str], python: Python) -> set[str]:
    """Those of the names that these requirements ask for here. Only lines that mention one are parsed."""
    likely = (line for line in lines if any(name in canonical(line) for name in names))
    return {item.name for item in applying(likely, python) if item.name in names}
