"""Facts that change, kept as data beside this file and checked when loaded. An unknown key fails the load."""

from __future__ import annotations

import json
import pkgutil
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, TypeVar

from kerneldoctor.catalogue.types import (
    Addon,
    AppSpec,
    Architecture,
    BackendSpec,
    BadBuild,
    BuildMark,
    CallLimits,
    ComfyLayout,
    Cure,
    HardwareSpec,
    Import,
    Legacy,
    LibraryChoice,
    Models,
    PackageSpec,
    Ranking,
    SourceSpec,
    SparseFacts,
    TorchRelease,
)
from kerneldoctor.core.environment import Dispatcher, Gpu, HubRef
from kerneldoctor.core.serial import from_json
from kerneldoctor.core.versions import older

T = TypeVar("T")


_KEYS = {
    "apps": ("apps", "comfyui"),
    "backends": (
        "source",
        "backends",
        "retired",
        "tritons",
        "related_packages",
        "aliases",
        "floors",
        "hub",
        "hardware",
        "packages",
    ),
    "builds": ("marks", "choices", "cures", "bad_builds", "addons", "imports", "models"),
    "calls": ("limits", "sparse"),
    "gpus": ("source", "architectures"),
    "ranking": ("rankings",),
    "sources": ("sources",),
}


def read(filename: str) -> Any:
    """The content of one of these files. The importer reads it, since the package may lie in a zip."""
    return json.loads(pkgutil.get_data(__name__, filename) or b"")


@cache
def _file(name: str) -> dict[str, Any]:
    content = dict(read(f"{name}.json"))
    # versions.json may hold any table whose source it names.
    known = _KEYS.get(name) or ("sources", *content["sources"])
    for key in content:
        if key not in known:
            raise ValueError(f"{name}.json has the unknown key {key}")
    return content


def _rows(kind: type[T], file: str, key: str) -> list[T]:
    rows = enumerate(_file(file)[key])
    return [from_json(kind, row, f"{file}.json: {key}[{index}]", strict=True) for index, row in rows]


def _table(kind: type[T], file: str, key: str) -> dict[str, T]:
    rows = _file(file)[key].items()
    return {name: from_json(kind, row, f"{file}.json: {key}.{name}", strict=True) for name, row in rows}


@cache
def backends() -> Mapping[str, BackendSpec]:
    """kerneldoctor's own backends and those that any supported diffusers has, in the order they are shown."""
    return {spec.name: spec for spec in _rows(BackendSpec, "backends", "backends")}


@cache
def hardware() -> Mapping[str, HardwareSpec]:
    """By the name that backends refer to."""
    return _table(HardwareSpec, "backends", "hardware")


@cache
def packages() -> Mapping[str, PackageSpec]:
    """By the name of the distribution."""
    return {spec.name: spec for spec in _rows(PackageSpec, "backends", "packages")}


def package_of(backend: str) -> PackageSpec | None:
    """The package that a backend needs. A Hub backend, even one from a later diffusers, needs `kernels`."""
    spec = backends().get(backend)
    if spec is None:
        return packages()["kernels"] if backend.endswith("_hub") else None
    return packages()[spec.package] if spec.package else None


def package_names(backends: Iterable[str]) -> list[str]:
    """Those of the packages that these backends need."""
    return [spec.name for spec in map(package_of, backends) if spec]


def usual_backend(package: str) -> str | None:
    """The one that most people want of a kernel package. `kernels` holds no kernel."""
    users = (spec.name for spec in backends().values() if spec.package == package)
    return None if package == "kernels" else next(users, None)


def legacy_of(backend: str, version: str | None) -> Legacy | None:
    """The old generation of the backend's package, if this version belongs to it."""
    package = package_of(backend)
    return package.legacy if package and package.legacy and older(version, package.legacy.below) else None


def hardware_of(backend: str, version: str | None) -> HardwareSpec:
    """The devices that a listed backend takes, with this version of its package."""
    return hardware()[(legacy_of(backend, version) or backends()[backend]).hardware]


def is_ours(backend: str) -> bool:
    """Is it kerneldoctor's own, so that it does not go through diffusers' dispatcher?"""
    return backend in backends() and backends()[backend].ours


def from_diffusers(name: str) -> str:
    """The backend that one of diffusers' names stands for."""
    return next((spec.name for spec in backends().values() if spec.diffusers_name == name), name)


def aliases() -> Mapping[str, list[str]]:
    """Each alias stands for the first of its backends that the installed diffusers has."""
    return dict(_file("backends")["aliases"])


@cache
def builtin_dispatcher() -> Dispatcher:
    """The newest diffusers' values, for when the installed one cannot be read."""
    names = tuple(name for name in backends() if name not in _file("backends")["retired"] and not is_ours(name))
    names += tuple(spec.diffusers_name for spec in backends().values() if spec.diffusers_name)
    return Dispatcher(names, _table(str, "backends", "floors"), _table(HubRef, "backends", "hub"))


@cache
def apps() -> Mapping[str, AppSpec]:
    """By name, in the order in which they are detected."""
    return {spec.name: spec for spec in _rows(AppSpec, "apps", "apps")}


@cache
def comfy_layout() -> ComfyLayout:
    """How ComfyUI is recognised."""
    return from_json(ComfyLayout, _file("apps")["comfyui"], "apps.json: comfyui", strict=True)


@cache
def marks() -> list[BuildMark]:
    """What to search for in the files of a build."""
    return _rows(BuildMark, "builds", "marks")


@cache
def bad_builds() -> list[BadBuild]:
    """The builds that load, and are wrong."""
    return _rows(BadBuild, "builds", "bad_builds")


@cache
def cures() -> list[Cure]:
    """The faults that a later build ends."""
    return _rows(Cure, "builds", "cures")


@cache
def choices() -> list[LibraryChoice]:
    """The libraries that packages choose among at run time."""
    return _rows(LibraryChoice, "builds", "choices")


@cache
def addons() -> Mapping[str, Addon]:
    """By the name of the distribution."""
    return {spec.name: spec for spec in _rows(Addon, "builds", "addons")}


@cache
def imports() -> list[Import]:
    """Who imports which add-on."""
    return _rows(Import, "builds", "imports")


@cache
def models() -> Mapping[str, Models]:
    """By the name of the app."""
    return {row.app: row for row in _rows(Models, "builds", "models")}


@cache
def rankings() -> list[Ranking]:
    """The order of the kernels, for each group of GPUs."""
    return _rows(Ranking, "ranking", "rankings")


@cache
def sources() -> list[SourceSpec]:
    """The publishers of wheels, in the order that they are preferred."""
    return _rows(SourceSpec, "sources", "sources")


@cache
def torch_releases() -> Mapping[str, TorchRelease]:
    """By major.minor, oldest first."""
    return _table(TorchRelease, "versions", "torch")


@cache
def version_table(name: str) -> Mapping[str, str]:
    """One of the plain tables in versions.json."""
    return _table(str, "versions", name)


def floor(name: str) -> str:
    """One of the versions that kerneldoctor's own rules compare with."""
    return version_table("floors")[name]


@cache
def triton_names() -> tuple[str, ...]:
    """The distributions that import as `triton`."""
    return tuple(_rows(str, "backends", "tritons"))


@cache
def related_packages() -> tuple[str, ...]:
    """The distributions that are no kernel packages, and whose versions bear on them."""
    return (*_rows(str, "backends", "related_packages"), *triton_names())


@cache
def call_limits() -> Mapping[str, CallLimits]:
    """By backend, with "*" for one that a later diffusers adds."""
    return {name: entry for entry in _rows(CallLimits, "calls", "limits") for name in entry.backends}


@cache
def sparse() -> SparseFacts:
    """When and how the sparse kernel is tried."""
    return from_json(SparseFacts, _file("calls")["sparse"], "calls.json: sparse", strict=True)


def limits_of(backend: str) -> CallLimits:
    """The calls that this backend computes correctly."""
    return call_limits().get(backend) or call_limits()["*"]


@cache
def architectures() -> Mapping[str, Architecture]:
    """By name, such as sm_89 or gfx942."""
    return _table(Architecture, "gpus", "architectures")


def architecture(gpu: Gpu) -> Architecture:
    """An NVIDIA one that is not listed has at least the needs of the one before it."""
    known = architectures()
    if gpu.arch in known or gpu.vendor != "nvidia":
        return known.get(gpu.arch, Architecture())
    desktop = {Gpu(arch, arch).sm: row for arch, row in known.items() if arch.startswith("sm_") and not row.jetson}
    before = max((sm for sm in desktop if sm < gpu.sm), default=min(desktop))
    return desktop[before]._replace(cards=())
