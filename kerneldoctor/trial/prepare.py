"""In the child: load a backend the way an app will, saying before each step what is about to run."""

from __future__ import annotations

import ctypes
import importlib.util
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from kerneldoctor import catalogue
from kerneldoctor.adapter import binding
from kerneldoctor.attention.importing import import_module, resolve
from kerneldoctor.catalogue.types import PackageSpec
from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.hub import integrity
from kerneldoctor.hub.load import load
from kerneldoctor.model.text import shorten
from kerneldoctor.system.watch import real_paths

Emit = Callable[[dict[str, Any]], None]


def prepare(job: dict[str, Any], emit: Emit) -> None:
    """Raises KernelDoctorError."""
    name = job["backend"]
    package = catalogue.package_of(name)
    if not job["diffusers"]:  # one that is installed is no concern of this app
        sys.modules["diffusers"] = None  # type: ignore[assignment]
    if "import_with" in job:  # the package alone, on the app's own path
        sys.path[:] = job["import_with"]
    elif job["location"] and os.path.realpath(job["location"]) not in real_paths(sys.path):
        sys.path.insert(0, job["location"])  # the copy that was judged lies in the working folder
    if package:
        _import_package(package, name, emit, dispatched=job["diffusers"])
        if "import_with" in job:
            return
        for path in job["extensions"]:
            emit({"doing": f"loading {os.path.basename(path)}", "of_backend": True})
            _load_extension(path, assumed_gpu=job["assumed_gpu"])
    if through_diffusers(name):
        emit({"doing": "importing diffusers' dispatcher"})
    if job["hub"]:
        # Only this interpreter can read its own bytecode; the parent may be another version.
        for path in (path for _, folder in job["hub"] for path in integrity.bytecode(folder)):
            if integrity.foreign_bytecode(path):
                raise KernelDoctorError("hub-tampered", f"{path} was not compiled from its source")
        if through_diffusers(name):
            import_module(binding.DISPATCH)
        emit({"doing": f"loading {job['hub'][-1][0]}", "of_backend": True})
        load(name, job["hub"], dispatched=job["diffusers"])
    if through_diffusers(name):
        emit({"doing": f"setting {name} in diffusers"})
        _set_in_diffusers(name)


def through_diffusers(backend: str) -> bool:
    """Is there a diffusers here that may have a name for it?"""
    return not catalogue.is_ours(backend) and importlib.util.find_spec("diffusers") is not None


def _import_package(package: PackageSpec, backend: str, emit: Emit, *, dispatched: bool) -> None:
    module = package.bindings[0].module if package.bindings else package.modules[0]
    emit({"doing": f"importing {module}", "of_package": True})
    if "." in package.modules[0]:  # while staged, it is not yet inside the folder that it shares with another package
        parent = import_module(module.partition(".")[0])
        parent.__path__ = pkgutil.extend_path(list(parent.__path__), parent.__name__)
    loaded = import_module(module)
    if dispatched and not catalogue.is_ours(backend):  # diffusers imports them all, whichever is used
        for path in (*package.calls, *(item.attr for item in package.bindings if item.module == module and item.attr)):
            resolve(loaded, path)
    spec = catalogue.backends().get(backend)
    if spec and spec.function:
        resolve(loaded, spec.function.partition(":")[2])
    expected = package.signature
    if expected:
        function = resolve(loaded, expected.name)
        try:
            inspect.signature(function).bind(*[None] * expected.positional, **dict.fromkeys(expected.keywords))
        except TypeError as exc:
            raise KernelDoctorError("api-drift", f"{module}.{expected.name} is not as expected: {exc}") from exc


def _set_in_diffusers(name: str) -> None:
    binding.bind(name)
    try:
        with import_module(binding.DISPATCH).attention_backend(name):
            pass
    except (AttributeError, RuntimeError, ValueError) as exc:
        # Only diffusers knows what a later backend needs, and this is how it says that something is absent.
        absent = isinstance(exc, RuntimeError) and name not in catalogue.backends()
        code = "package-missing" if absent else "api-drift"
        raise KernelDoctorError(code, f"diffusers will not set {name}: {shorten(str(exc))}") from exc


def _load_extension(path: str, *, assumed_gpu: bool) -> None:
    """Packages swallow the failure of their own extension, so the loader is asked directly."""
    try:
        ctypes.CDLL(path, mode=getattr(os, "RTLD_NOW", 0))
    except OSError as exc:
        if not (assumed_gpu and needs_driver(str(exc))):
            message = f"{os.path.basename(path)} cannot be loaded: {shorten(str(exc).replace(f'{path}: ', ''))}"
            raise KernelDoctorError("import-failed", message) from exc


def needs_driver(message: str) -> bool:
    """Does this error of the loader's or torch's mean only that no GPU driver is here?"""
    return "libcuda.so" in message or "no NVIDIA driver" in message
