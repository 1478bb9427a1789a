"""Names tuning's measurements for the store: by the device, the kind of call, and the builds that competed."""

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
from kerneldoctor.probe import results
from kerneldoctor.probe.gpus import probe_gpus
from kerneldoctor.probe.results import Fingerprint

_NOT_CODE = (".dist-info/", ".pyc,", "../")


class Key(NamedTuple):
    """Where one measurement is kept."""

    home: str  # of the store, which a process may change
    machine: Fingerprint
    name: str  # the kind of call, and the builds that competed

    @staticmethod
    def of(device: Any, assumed: str | None, kind: Kind, backends: Iterable[str], *, verify: bool) -> Key:
        """Other competitors make another entry, since only times from one run can be compared."""
        builds = ", ".join(sorted(map(_build, backends)))
        name = f"{kind.rounded()}{'' if verify else ', unverified'}: {builds}"
        return Key(storage.data_path(), _fingerprint(device, assumed), name)


_unsaved: dict[Key, Mapping[str, Time]] = {}  # too noisy to store, or the file cannot be written


def recall(entry: Key) -> Mapping[str, Time] | None:
    """Raises `store-damaged`."""
    return _unsaved.get(entry) or results.speeds(entry.machine, entry.name)


def keep_for_now(entry: Key, times: Mapping[str, Time]) -> None:
    """For this process only."""
    _unsaved[entry] = times


def remember(entry: Key, times: Mapping[str, Time]) -> Mapping[str, Time]:
    """The times to go by. Raises `store-damaged`, and then keeps them for this process."""
    keep_for_now(entry, times)
    stored = results.record_speeds(entry.machine, entry.name, times)
    del _unsaved[entry]
    return stored


def _fingerprint(device: Any, assumed: str | None) -> Fingerprint:
    """From the running torch, since a call may be on another device than the one that a scan judges by."""
    triton = _versions(_installed(*catalogue.triton_names())) or None
    machine = Fingerprint(device.type, driver=_driver(), torch=str(torch.__version__), triton=triton)
    if device.type == "cuda":
        cudnn = str(torch.backends.cudnn.version() or "") or None
        return machine._replace(device=torch.cuda.get_device_name(device), real_gpu=True, cudnn=cudnn)
    name = f"{device.type} ({platform.machine()}, {torch.get_num_threads()} threads)"
    return machine._replace(device=name, assumed=assumed)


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
