"""Keeps measured times against the device, driver and builds that they hold for."""

from __future__ import annotations

import importlib.metadata
import pathlib
import platform
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from kerneldoctor import catalogue
from kerneldoctor.attention import importing
from kerneldoctor.attention.counters import Kind
from kerneldoctor.core import storage
from kerneldoctor.core.environment import Time
from kerneldoctor.core.serial import from_json, to_json
from kerneldoctor.probe.gpus import probe_gpus

SPEEDS = "speeds.json"
FORMAT = 1
_NOT_CODE = (".dist-info/", ".pyc,", "../")


class Entry(NamedTuple):
    """Where one measurement is kept."""

    path: str
    setting: str
    name: str  # the kind of call, and the builds that competed

    @staticmethod
    def of(device: Any, assumed: str | None, kind: Kind, backends: Iterable[str], *, verify: bool) -> Entry:
        """Other competitors make another entry, since only times from one run can be compared."""
        builds = ", ".join(sorted(map(_build, backends)))
        name = f"{kind.rounded()}{'' if verify else ', unverified'}: {builds}"
        return Entry(storage.data_path(SPEEDS), _setting(device, assumed), name)


_unsaved: dict[Entry, Mapping[str, Time]] = {}  # too noisy to store, or the file cannot be written


def recall(entry: Entry) -> Mapping[str, Time] | None:
    """Raises `store-damaged`."""
    return _unsaved.get(entry) or _times(entry, _read(entry.path))


def keep_for_now(entry: Entry, times: Mapping[str, Time]) -> None:
    """For this process only."""
    _unsaved[entry] = times


def remember(entry: Entry, times: Mapping[str, Time]) -> Mapping[str, Time]:
    """The times to go by: another process's, if it was first, so that both make the same images.

    Raises `store-damaged` rather than overwrite what it cannot read.
    """
    path, setting, name = entry
    keep_for_now(entry, times)
    with storage.locked(path):
        settings = _read(path)
        earlier = _times(entry, settings)
        if not earlier:
            settings.setdefault(setting, {})[name] = to_json(times)
            storage.write_document(path, FORMAT, {"settings": settings})
    del _unsaved[entry]
    return earlier or times


def _read(path: str) -> dict[str, Any]:
    settings = (storage.read_document(path, FORMAT) or {}).get("settings", {})
    if not isinstance(settings, dict) or not all(isinstance(rows, dict) for rows in settings.values()):
        raise storage.damaged(path, "its settings are not a table")
    return settings


def _times(entry: Entry, settings: dict[str, Any]) -> Mapping[str, Time] | None:
    path, setting, name = entry
    stored = settings.get(setting, {}).get(name)
    try:
        return None if stored is None else from_json(Mapping[str, Time], stored, "a time")  # type: ignore[type-abstract]
    except ValueError as exc:
        raise storage.damaged(path, str(exc)) from exc


def _setting(device: Any, assumed: str | None) -> str:
    parts = {
        "driver": _driver(),
        "torch": torch.__version__,
        "triton": _versions(_installed(*catalogue.triton_names())),
    }
    if device.type == "cuda":
        name, parts["cuDNN"] = torch.cuda.get_device_name(device), torch.backends.cudnn.version()
    else:
        name = f"{device.type} ({platform.machine()}, {torch.get_num_threads()} threads)"
        parts["assumed"] = assumed
    return ", ".join([name, *(f"{part} {value}" for part, value in parts.items() if value)])


@cache
def _driver() -> str | None:
    return probe_gpus(None).driver


def _installed(*names: str | None) -> list[importlib.metadata.Distribution]:
    return [found for name in names if name for found in importlib.metadata.distributions(name=name)]


def _versions(installed: Iterable[importlib.metadata.Distribution]) -> str:
    return "/".join(dict.fromkeys(found.version for found in installed))


def _build(backend: str) -> str:
    """Names its code by content, so that the name is the same in an image and for another user."""
    package = catalogue.package_of(backend)
    if package is None:
        return backend
    if backend in importing.hub_builds:
        folders = pathlib.Path(importing.hub_builds[backend].folder).as_posix()
        return f"{backend} {storage.digest(folders.rpartition('/snapshots/')[2])}"  # its commit and variant
    installed = _installed(package.name, package.distribution)
    lines = [line for found in installed[:1] for line in (found.read_text("RECORD") or "").splitlines()]
    # Its own hashed files: the others differ from installer to installer.
    own = sorted(line for line in lines if "=" in line and not any(part in line for part in _NOT_CODE))
    return f"{backend} {_versions(installed[:1])} {storage.digest(own)}"
