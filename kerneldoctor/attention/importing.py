"""Imports other people's code, turning whatever goes wrong into a finding. Does not import torch."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core import errors
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.text import shorten

GET_ANOTHER = "A bare `kerneldoctor install` gets the best kernel that works here."


class HubBuild(NamedTuple):
    """A Hub kernel that this process has verified, and may run."""

    folder: str
    load: Callable[[], Any]  # imports it once, and returns its module


hub_builds: dict[str, HubBuild] = {}  # by backend


def import_module(name: str) -> Any:
    """Raises `import-failed`."""
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as exc:
        if errors.is_the_apps(exc):
            raise
        message = f"importing {name} failed: {type(exc).__name__}: {shorten(str(exc), 500)}"
        raise KernelDoctorError("import-failed", message, "kerneldoctor check") from exc


def legacy_version(backend: str) -> str | None:
    """The installed version of its package, where that has an old generation to be told apart."""
    package = catalogue.package_of(backend)
    if package is None or package.legacy is None:
        return None
    from importlib import metadata  # its import would be a fifth of ensure_backend()'s time

    try:
        return metadata.version(package.name)
    except metadata.PackageNotFoundError:
        return None


def resolve(module: Any, path: str) -> Any:
    """The attribute at a dotted path of a kernel's module. Raises `api-drift`."""
    try:
        return operator.attrgetter(path)(module)
    except AttributeError as exc:
        message = f"{module.__name__} has no {path}, which attention is called through"
        raise KernelDoctorError("api-drift", message, GET_ANOTHER) from exc


def not_loaded(backend: str) -> KernelDoctorError:
    """The error for a Hub kernel that is wanted before it has been loaded."""
    message = f"the Hub kernel for {backend} has not been loaded, and applying a backend never downloads one"
    return KernelDoctorError("package-missing", message, f'Get it from kerneldoctor.ensure_backend("{backend}").')
