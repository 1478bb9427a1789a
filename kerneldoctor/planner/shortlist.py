"""Turns candidates down by what their listing says, and orders the rest. Nothing is downloaded for this."""

from __future__ import annotations

from collections.abc import Iterable

from packaging.version import Version

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment, Package, Python, Torch
from kerneldoctor.model.finding import Finding, error
from kerneldoctor.model.plan import BuiltFor, Candidate
from kerneldoctor.model.versions import numbers, older
from kerneldoctor.planner.names import Claims, claims, parse_name
from kerneldoctor.rules.ranges import allows, applying, supported_tags, version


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
