"""Facts that change, kept as data beside this file and checked against their types when loaded."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

from kerneldoctor.catalogue.types import (
    BackendSpec,
    BadBuild,
    Choice,
    HardwareSpec,
    Mark,
    PackageSpec,
    Ranking,
    SourceSpec,
    TorchRelease,
)
from kerneldoctor.model.environment import Dispatcher, HubRef
from kerneldoctor.model.serial import from_json

T = TypeVar("T")


@cache
def _file(name: str) -> dict[str, Any]:
    with open(os.path.join(os.path.dirname(__file__), f"{name}.json"), "rb") as file:
        return dict(json.load(file))


def _rows(kind: type[T], file: str, key: str) -> list[T]:
    return [from_json(kind, row, f"{file}.json: {key}[{index}]") for index, row in enumerate(_file(file)[key])]


def _table(kind: type[T], file: str, key: str) -> dict[str, T]:
    return {name: from_json(kind, row, f"{file}.json: {key}.{name}") for name, row in _file(file)[key].items()}


@cache
def backends() -> Mapping[str, BackendSpec]:
    """kerneldoctor's own backends and those that any supported diffusers has, in the order they are shown."""
    return {spec.name: spec for spec in _rows(BackendSpec, "backends", "backends")}


@cache
def hardware() -> Mapping[str, HardwareSpec]:
    return _table(HardwareSpec, "backends", "hardware")


@cache
def packages() -> Mapping[str, PackageSpec]:
    return {spec.name: spec for spec in _rows(PackageSpec, "backends", "packages")}


def package_of(backend: str) -> PackageSpec | None:
    """The package that a backend needs. A Hub backend, even one from a later diffusers, needs `kernels`."""
    spec = backends().get(backend)
    name = spec.package if spec else "kernels" if backend.endswith("_hub") else None
    return packages()[name] if name else None


def is_ours(backend: str) -> bool:
    """Is it kerneldoctor's own, so that no diffusers has a name for it?"""
    return backend in backends() and backends()[backend].ours


def aliases() -> Mapping[str, list[str]]:
    """Each alias stands for the first of its backends that the installed diffusers has."""
    return dict(_file("backends")["aliases"])


@cache
def builtin_dispatcher() -> Dispatcher:
    """The newest diffusers' values, for when the installed one cannot be read."""
    names = tuple(name for name in backends() if name not in _file("backends")["retired"] and not is_ours(name))
    return Dispatcher(names, _table(str, "backends", "floors"), _table(HubRef, "backends", "hub"))


@cache
def marks() -> list[Mark]:
    return _rows(Mark, "builds", "marks")


@cache
def bad_builds() -> list[BadBuild]:
    return _rows(BadBuild, "builds", "bad_builds")


@cache
def choices() -> list[Choice]:
    return _rows(Choice, "builds", "choices")


@cache
def rankings() -> list[Ranking]:
    return _rows(Ranking, "ranking", "rankings")


@cache
def sources() -> list[SourceSpec]:
    return _rows(SourceSpec, "sources", "sources")


@cache
def torch_releases() -> Mapping[str, TorchRelease]:
    """By major.minor, oldest first."""
    return _table(TorchRelease, "versions", "torch")


@cache
def version_table(name: str) -> Mapping[str, str]:
    """One of the plain tables in versions.json."""
    return _table(str, "versions", name)


def gpu_names() -> Mapping[str, list[str]]:
    return dict(_file("gpus")["gpus"])
