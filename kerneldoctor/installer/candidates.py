"""The wheels on offer: what their names claim, which are worth a download, and why the others are not."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from packaging.tags import Tag
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Environment, Package, Python, Torch
from kerneldoctor.core.finding import Finding, error, errors, note
from kerneldoctor.core.plan import BuiltFor, Candidate, Rejection
from kerneldoctor.core.versions import canonical, numbers, older
from kerneldoctor.rules.requirements import allows, applying, supported_tags, version

_FAR = ("wheel-tag-mismatch", "package-too-old")
_SHOWN = 12


class Claims(NamedTuple):
    """What a local version, such as cu128torch2.9.0andhigher.post4, says about the build.

    Names lie, so this only narrows and orders the candidates.
    """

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


# Turns candidates down by what their listing says, and orders the rest. Nothing is downloaded for this.


def _tag_rank(filename: str, python: Python) -> int | None:
    name, supported = parse_name(filename), supported_tags(python)
    return min((supported[tag] for tag in name.tags if tag in supported), default=None) if name else 0


def platform_fault(filename: str, requires_python: str | None, python: Python) -> Finding | None:
    """The error for a wheel that pip would not take on this interpreter."""
    if _tag_rank(filename, python) is None:
        theirs = "-".join(filename.removesuffix(".whl").split("-")[-3:])
        ours = f"{python.abi} on {python.platforms[0] if python.platforms else python.os}"
        return error("wheel-tag-mismatch", f"it is built for {theirs}, and this Python is {ours}")
    if requires_python and python.version and not allows(requires_python, python.version):
        return error("wheel-tag-mismatch", f"it needs Python {requires_python}, and this is {python.version}")
    return None


def listed_faults(candidate: Candidate, env: Environment) -> list[Finding]:
    """What rules a wheel out before it is downloaded."""
    fault = platform_fault(candidate.filename, candidate.requires_python, env.python)
    if fault:
        return [fault]
    if candidate.version == catalogue.version_table("placeholders").get(candidate.name):
        return [error("no-wheel", "it is an empty placeholder")]
    found = _claim_faults(_claims(candidate), env.torch) if env.torch and not candidate.named else []
    if candidate.needs_hash and not candidate.sha256 and not found:
        message = f"{candidate.source} publishes no hash for it, and was not named as a source"
        found.append(error("unverified-wheel", message))
    return found


def _claims(candidate: Candidate) -> Claims:
    """xformers' names omit torch; its known pins spare a download of 100 MB for each release."""
    remote_xformers = candidate.name == "xformers" and candidate.rank
    pin = catalogue.version_table("xformers_torch").get(candidate.version) if remote_xformers else None
    return Claims(torch=(pin,)) if pin else claims(candidate.version)


def built_for(candidate: Candidate, package: Package | None, python: Python) -> BuiltFor | None:
    """The torch that a wheel is for, by its name, or else by the `package` that was read from it."""
    said = _claims(candidate)
    spec = catalogue.packages().get(candidate.name)
    cuda = said.cuda or (spec.unlabelled_cuda if spec else None)
    if said.torch:
        return BuiltFor(said.torch[0], said.and_higher, cuda)
    declared = [item for item in applying(package.requires, python) if item.name == "torch"] if package else []
    for rule in (rule for item in declared for rule in item.specifier if rule.operator in ("==", ">=")):
        release = ".".join(map(str, version(rule.version.removesuffix(".*")).release[:3]))
        return BuiltFor(release, rule.operator == ">=", cuda)
    return None


def _claim_faults(said: Claims, torch: Torch) -> list[Finding]:
    found = []
    if said.torch and not any(_torch_fits(reading, said.and_higher, torch.version) for reading in said.torch):
        wanted = said.torch[0] + (" or later" if said.and_higher else "")
        found.append(error("torch-mismatch", f"it is for torch {wanted}, and this is {torch.version}"))
    for label, theirs, ours in (("CUDA", said.cuda, torch.cuda), ("ROCm", said.rocm, torch.hip)):
        if theirs and not ours:
            found.append(error("wrong-vendor", f"it is for {label}, and torch {torch.version} is not"))
        elif theirs and numbers(theirs)[0] != numbers(ours)[0]:
            found.append(error("cuda-mismatch", f"it is for {label} {theirs}, and torch has {ours}"))
    if None not in (said.cxx11_abi, torch.cxx11_abi) and said.cxx11_abi != torch.cxx11_abi:
        found.append(error("cxx-abi-mismatch", f"it has cxx11abi {said.cxx11_abi}, and torch has {torch.cxx11_abi}"))
    return found


def _torch_fits(claimed: str, and_higher: bool, installed: str) -> bool:
    if and_higher:  # strict: a nightly of the floor itself is too old
        return version(installed) >= version(claimed)
    return numbers(claimed, 2) == numbers(installed, 2)


def best_first(candidates: Iterable[Candidate], env: Environment, prefer: str = "") -> list[Candidate]:
    """Releases before pre-releases, newest first; then by source, rebuild and nearness to this torch."""
    torch = env.torch or Torch("0")

    def merit(candidate: Candidate) -> tuple[object, ...]:
        said, release = _claims(candidate), Version(version(candidate.version).public)
        return (
            not release.is_prerelease,
            allows(prefer, candidate.version),
            release,
            -candidate.rank,
            said.rebuild,
            any(numbers(reading) == numbers(torch.version) for reading in said.torch),
            bool(said.torch),
            not older(torch.cuda, said.cuda),
            numbers(said.cuda),
            -(_tag_rank(candidate.filename, env.python) or 0),
            candidate.filename,
        )

    # A publisher may repeat one name in several releases; the first, which is the newest, stands for them all.
    once: dict[tuple[str, str], Candidate] = {}
    for item in candidates:
        once.setdefault((item.source, item.label if item.rank else item.url), item)
    return sorted(once.values(), key=merit, reverse=True)


# Why there is no wheel, told through those that came nearest.


def no_wheel(env: Environment, name: str, rejected: Sequence[Rejection]) -> Finding:
    """The error for a package of which every wheel was turned down."""
    if not rejected:
        return error("no-wheel", f"the sources in use have no wheel of {name} for this Python and platform")
    nearest = _nearest_first(env, rejected)[0]
    reason = nearest.reasons[0]
    if reason.code == "bad-wheel":  # whether it would have fitted is unknown
        return reason._replace(message=_turned_down(nearest, reason))
    return error("no-wheel", f"no wheel of {name} fits; the nearest is {_turned_down(nearest, reason)}")


def reasons(env: Environment, rejected: Iterable[Rejection]) -> list[Finding]:
    """Why the nearest wheels were turned down. A report's `rejected` holds them all."""
    nearest = _nearest_first(env, rejected)
    too_old = [item for item in nearest if item.reasons[0].code == "package-too-old"]
    shown = [item for item in nearest if item not in too_old[1:]][:_SHOWN]
    return [note(reason.code, _turned_down(item, reason)) for item in shown for reason in item.reasons]


def _nearest_first(env: Environment, rejected: Iterable[Rejection]) -> list[Rejection]:
    """Those that were read before those turned down by name; then by their torch, and by how many reasons."""

    def distance(item: Rejection) -> tuple[bool, bool, int, int]:
        first = item.reasons[0]
        unread = first.facts.stage == "listing"
        return first.code in _FAR, unread, _releases_apart(env, item), len(errors(item.reasons))

    return sorted(rejected, key=distance)


def _releases_apart(env: Environment, item: Rejection) -> int:
    if env.torch is None or item.built_for is None:
        return 0
    ours, theirs = numbers(env.torch.version, 2), numbers(item.built_for.torch, 2)
    if item.built_for.and_later and ours >= theirs:
        return 0
    return abs(100 * (ours[0] - theirs[0]) + ours[1] - theirs[1])


def _turned_down(item: Rejection, reason: Finding) -> str:
    """The reason, led by the candidate, which it need not then name again."""
    facts = reason.facts
    if (
        facts.package
        and facts.predicate
        and canonical(item.candidate.replace(" ", "-")).startswith(f"{facts.package}-")
    ):
        return f"{item.candidate}: {facts.path or 'it'} {facts.predicate}"
    return f"{item.candidate}: {reason.message}"
