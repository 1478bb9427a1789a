"""The catalogue files that only explain reads, and their shapes. An unknown key fails the load."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Literal, NamedTuple, TypeVar

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import Span
from kerneldoctor.core.serial import from_json

T = TypeVar("T")


class ErrorPattern(NamedTuple):
    """One wording of an error."""

    id: str
    match: str  # in the syntax of text.py
    code: str  # the first cause that the example gives
    example: str
    source: str  # where the example is from
    context: str = ""  # facts or frames that a test puts above an example which names no owner
    detail: str = ""  # its own part of the message


class Reading(NamedTuple):
    """One cause that an error can have. `message`, `fix` and `decider` may hold {terms}."""

    code: str
    weight: Literal["symptom", "possible", "aside", "likely", "sure", "root"]
    message: str
    fix: str
    when: tuple[str, ...] = ()
    decider: str = ""
    alternatives: tuple[Reading, ...] = ()  # further causes of the same line


class KnownError(NamedTuple):
    """Wordings that mean the same. The first reading that applies is the answer; with none, the reader is asked."""

    id: str
    patterns: tuple[ErrorPattern, ...]
    readings: tuple[Reading, ...] = ()
    reader: str = ""
    when: tuple[str, ...] = ()
    package: str = ""  # a term that gives the package at fault
    terms: Mapping[str, str] = {}


class KnownErrors(NamedTuple):
    """errors.json."""

    phrases: Mapping[str, str]  # sentences that several readings share
    settings: Mapping[str, Mapping[str, str]]  # how each is made, by app, and in "any" other
    terms: Mapping[str, str]
    errors: tuple[KnownError, ...]


class TorchBuild(NamedTuple):
    """The GPU code in some of pytorch.org's x86-64 builds."""

    cuda_from: str
    archs: tuple[int, ...]  # none means unknown
    torch_from: str | None = None
    os: str | None = None


class History(NamedTuple):
    """history.json: what a probe reads from the files themselves, and a pasted text does not show."""

    sources: Mapping[str, str]
    gpu_groups: Mapping[str, tuple[Span, ...]]
    torch_builds: tuple[TorchBuild, ...]  # the first that fits decides
    early_cxx11_abi: Mapping[str, tuple[str, ...]]  # the CUDA builds of a torch that had it before the rest
    torch_names: Mapping[str, str]  # the release that brought each
    flash_arguments: Mapping[str, str]  # likewise
    lasting_modules: Mapping[str, str]  # in every release from the given one on
    xformers_flash: Mapping[str, tuple[str, ...]]  # the oldest and newest flash-attn that each xformers accepts
    module_owners: Mapping[str, str]  # besides those of backends.json
    extension_owners: Mapping[str, str]
    kernel_dependencies: Mapping[str, str]  # what only kernels import, and the distribution that provides it
    safe_to_install: tuple[str, ...]  # modules whose distribution is known, so that a command may name it
    safe_to_upgrade: tuple[str, ...]  # callers of kernels whose upgrade leaves torch alone
    transformers_dropped: Mapping[str, str]  # the release that dropped the names with each ending
    systems: Mapping[str, tuple[str, ...]]  # of the packages that do not install on every one
    cute: Mapping[str, str]  # for each package that is written in the CuTe DSL, the requirement that fixes it
    integrated_gpus: Mapping[str, str]  # patterns for any of AMD's, and for those that mostly have a card beside them
    python_folders: Mapping[str, str]  # patterns for the path of each kind of environment


def _load(kind: type[T], name: str) -> T:
    return from_json(kind, catalogue.read(name), f"{name}: {kind.__name__.lower()}", strict=True)


@cache
def errors() -> KnownErrors:
    """The errors that are known by their wording."""
    return _load(KnownErrors, "errors.json")


@cache
def history() -> History:
    """What past releases of torch and the kernels hold."""
    return _load(History, "history.json")
