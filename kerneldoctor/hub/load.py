"""Imports a verified Hub kernel with `kernels`, straight from its folder, and hands it to a diffusers app."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from kerneldoctor.adapter import binding
from kerneldoctor.attention import importing
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.text import shorten

_PARSER = "_parse_local_kernel_overrides"


@contextlib.contextmanager
def _variables(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _paths_kept_whole(module: ModuleType, dependencies: Sequence[tuple[str, str]]) -> Iterator[None]:
    """`kernels` splits LOCAL_KERNELS on ":", with no escape, so it cannot read a path that has a drive letter."""
    if not any(":" in path for _, path in dependencies):
        yield
        return
    paths = {name: Path(path) for name, path in dependencies}
    names = vars(module)
    parser = names[_PARSER]
    names[_PARSER] = lambda _text: paths
    try:
        yield
    finally:
        names[_PARSER] = parser


def load(backend: str, folders: Sequence[tuple[str, str]], *, dispatched: bool) -> Any:
    """`folders` holds each repository with its build's folder, dependencies first. Trust must be decided already."""
    repo, folder = folders[-1]
    has_diffusers = dispatched and importlib.util.find_spec("diffusers") is not None
    # LOCAL_KERNELS keeps `kernels` from asking the Hub about dependencies. The other variable makes torch ask NVML
    # instead of CUDA when diffusers looks for a GPU on import, so that the app can still fork.
    variables = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    if len(folders) > 1:
        variables["LOCAL_KERNELS"] = ":".join(f"{name}={path}" for name, path in folders[:-1])
    with _variables(**variables):
        if has_diffusers:
            binding.bind(backend)
        get_local_kernel = importing.import_module("kernels").get_local_kernel
        # The GPU was matched already, and doing it again there would initialise CUDA.
        known = {"package_name": repo.partition("/")[2].replace("-", "_"), "check_arch": False}
        accepted = inspect.signature(get_local_kernel).parameters
        options = {name: value for name, value in known.items() if name in accepted}
        try:
            with _paths_kept_whole(sys.modules[get_local_kernel.__module__], folders[:-1]):
                kernel = get_local_kernel(Path(folder), **options)
        except (Exception, SystemExit) as exc:  # remote code may raise anything
            message = f"loading {repo} failed: {type(exc).__name__}: {shorten(str(exc), 500)}"
            raise KernelDoctorError("import-failed", message, importing.GET_ANOTHER) from exc
    if has_diffusers:
        binding.fill_hub_entry(backend, kernel)
    importing.hub_builds[backend] = importing.HubBuild(folder, lambda: kernel)
    return kernel
