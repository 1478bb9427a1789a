"""In the child: load a backend or an app's models as the app will, and find the files behind a failure."""

from __future__ import annotations

import ctypes
import faulthandler
import importlib
import importlib.util
import inspect
import os
import pkgutil
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

from kerneldoctor import catalogue
from kerneldoctor.adapter import binding
from kerneldoctor.attention.importing import import_module, resolve
from kerneldoctor.catalogue.types import PackageSpec
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.storage import real_paths
from kerneldoctor.core.text import shorten
from kerneldoctor.hub import cache
from kerneldoctor.hub.load import load

Emit = Callable[[dict[str, Any]], None]


def prepare(job: dict[str, Any], emit: Emit) -> None:
    """Load a backend as an app will, saying before each step what is about to run. Raises KernelDoctorError."""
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
        for path in (path for _, folder in job["hub"] for path in cache.bytecode(folder)):
            if cache.foreign_bytecode(path):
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


def load_models(payload: dict[str, Any], emit: Emit) -> None:
    """Import an app's models as it does. Ends at the first failure, which leaves modules half imported."""
    importlib.import_module("torch")  # its failure is no other package's fault, so it comes before any step
    faulthandler.enable()  # a binary for another torch may crash, and then only this tells whose it was
    for name in payload["hidden"]:
        sys.modules[name] = None  # type: ignore[assignment]  # makes its import fail
    emit({"path": sys.path})
    for name in payload["names"]:
        module, _, model = name.partition(":")
        if importlib.util.find_spec(module.partition(".")[0]) is None:
            continue
        emit({"doing": f"importing {module}'s {model}" if model else f"importing {module}"})
        try:
            _import(module, model)
        except (Exception, SystemExit) as exc:
            emit(_failure(exc))
            return
    emit({"passed": True})


def _import(module: str, model: str) -> None:
    loaded = importlib.import_module(module)
    if model in dir(loaded):  # an old release may not have it yet
        getattr(loaded, model)


def _failure(exc: BaseException) -> dict[str, Any]:
    first = causes(exc)[0]  # lazy imports wrap whatever went wrong in errors of their own
    return {
        "error": f"{type(first).__name__}: {shorten(str(first))}",
        "files": files_behind(exc),
        "absent": isinstance(first, ModuleNotFoundError),
    }


# The files whose code had a part in an exception.


def causes(exc: BaseException | None) -> list[BaseException]:
    """The exception and all that led to it, the first cause first."""
    chain: list[BaseException] = []
    while exc is not None and exc not in chain:
        chain.append(exc)
        exc = exc.__cause__ or exc.__context__
    return chain[::-1]


def absent_module(exc: BaseException | None) -> str | None:
    """The module for want of which it failed."""
    return next((link.name for link in causes(exc) if isinstance(link, ModuleNotFoundError)), None)


def files_behind(exc: BaseException | None) -> list[str]:
    """The likeliest first: the first cause before what wrapped it, and inner frames before outer ones."""
    files: list[object] = []
    for link in causes(exc):
        frames = [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
        # A name that is gone, or a call that no longer fits, fails in the caller and leaves no frame of its owner.
        if isinstance(link, ImportError):
            files += [link.path, _file_of(sys.modules.get((link.name or "").rpartition(".")[0]))]
        elif isinstance(link, AttributeError):
            files.append(_file_of(link.obj))
        elif isinstance(link, TypeError) and frames:
            files += [_file_of(frames[-1].f_globals.get(name)) for name in frames[-1].f_code.co_names]
        files += [frame.f_code.co_filename for frame in reversed(frames)]
    return list(dict.fromkeys(file for file in files if isinstance(file, str)))


def _file_of(thing: object) -> object:
    if isinstance(thing, (type, types.FunctionType)):
        thing = sys.modules.get(thing.__module__)
    elif not isinstance(thing, types.ModuleType):
        thing = sys.modules.get(type(thing).__module__)
    return vars(thing).get("__file__") if thing else None
