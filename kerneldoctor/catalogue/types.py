"""The shapes of the catalogue's entries. Each has a `source` that says where its facts come from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

Answer = Literal["yes", "no", "unknown"]


class Span(NamedTuple):
    """Compute capabilities from `low` to `high`, both included."""

    low: int
    high: int
    answer: Answer = "yes"
    cuda: str | None = None  # the oldest CUDA build of torch that will do
    os: str | None = None

    def holds(self, sm: int) -> bool:
        return self.low <= sm <= self.high


class HardwareSpec(NamedTuple):
    needs: str  # in words
    source: str
    nvidia: tuple[Span, ...] = ()  # the first that holds decides; none means no
    amd: Mapping[str, Answer] = {}  # by architecture, with "*" for the rest
    cpu: bool = False


class BackendSpec(NamedTuple):
    name: str
    family: str
    hardware: str
    package: str | None = None
    exact: bool = True  # False when it quantises
    floor: str | None = None  # the X of diffusers' _REQUIRED_X_VERSION
    extension: str | None = None  # the one GPU-specific extension that it calls; "" for none; None to go by GPU


class Binding(NamedTuple):
    """`from <module> import <attr> as <name>` in diffusers' dispatcher."""

    name: str
    module: str
    attr: str = ""


class ExtensionUse(NamedTuple):
    """An extension that only some GPUs use. Any other extension serves them all."""

    name: str  # part of its path
    gpus: tuple[Span, ...]
    oldest_code: int = 0  # older GPU code loads, but with the kernels stubbed out
    below_version: str | None = None
    optional: bool = False


class PackageSpec(NamedTuple):
    name: str
    modules: tuple[str, ...]  # the one that diffusers imports first, the one that it detects last
    source: str
    flag: str = ""
    bindings: tuple[Binding, ...] = ()
    calls: tuple[str, ...] = ()
    also_bound_in: tuple[str, ...] = ()
    needs_triton: bool = False  # imports it without declaring it
    unneeded: tuple[str, ...] = ()  # declared, but attention runs without them
    wakes_cuda: bool = False  # importing it initialises CUDA
    extensions: tuple[ExtensionUse, ...] = ()
    build: str = ""  # what to give pip to compile it
    installable: bool = True
    advice: str = ""  # where its wheels come from


class Mark(NamedTuple):
    """Something to recognise in a file's text."""

    name: str
    package: str
    file: str
    pattern: str  # a group in it is appended to the name
    source: str
    unless: str | None = None


class BadBuild(NamedTuple):
    mark: str
    backends: tuple[str, ...]
    gpus: tuple[Span, ...]
    message: str
    instead: str
    source: str
    cuda_below: str | None = None


class SourceSpec(NamedTuple):
    name: str
    publisher: str
    reader: Literal["pip", "simple", "github", "links"]
    url: str = ""  # {channel} stands for torch's build, such as cu128
    packages: tuple[str, ...] = ()  # none means any
    systems: tuple[str, ...] = ()
    default: bool = False
    source: str = ""
    as_given: str = ""  # a mirror's address before the publisher's path was added, for when that finds nothing


class TorchRelease(NamedTuple):
    cuda: tuple[str, ...]
    rocm: tuple[str, ...]
    triton: str
