"""Makes a running diffusers see a kernel that arrived after it was imported.

diffusers decides once, at import, which kernels exist. Reloading it would replace its enum and registry under the
app's feet, so the few names that it froze are rebound instead.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import sys
from typing import Any

from kerneldoctor import catalogue
from kerneldoctor.attention.importing import import_module, resolve
from kerneldoctor.catalogue.types import PackageSpec
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.versions import older

DISPATCH = "diffusers.models.attention_dispatch"
_DRIFT_FIX = "Use a diffusers release that this kerneldoctor knows, or upgrade kerneldoctor."


def drift(what: str) -> KernelDoctorError:
    """The error for a diffusers whose internals have changed."""
    return KernelDoctorError("api-drift", f"diffusers is not as expected: {what}", _DRIFT_FIX)


def notice(package: PackageSpec) -> None:
    """Correct what a bare `import diffusers` recorded about this package. Imports neither of them."""
    importlib.invalidate_caches()
    utils: Any = sys.modules.get("diffusers.utils.import_utils")
    stem = package.modules[-1]
    if utils is None or not hasattr(utils, f"_{stem}_available"):
        return
    try:
        version = importlib.metadata.version(package.name)
    except importlib.metadata.PackageNotFoundError:
        return
    setattr(utils, f"_{stem}_available", True)
    setattr(utils, f"_{stem}_version", version)
    clear = getattr(getattr(utils, f"is_{stem}_version", None), "cache_clear", None)
    if clear:
        clear()


def bind(backend: str) -> None:
    """Import the dispatcher and give it this backend's functions. A Hub backend also needs `fill_hub_entry`."""
    package = catalogue.package_of(backend)
    if package is None:
        import_module(DISPATCH)
        return
    if catalogue.is_ours(backend):
        _bind_ours(package)
        return
    modules = {name: import_module(name) for name in dict.fromkeys(item.module for item in package.bindings)}
    for path in package.calls:
        resolve(modules[package.bindings[0].module], path)
    notice(package)  # only after the import, so that diffusers never hears of a package that cannot load
    dispatch = import_module(DISPATCH)
    if not package.flag:
        return
    if not hasattr(dispatch, package.flag):
        raise drift(f"its dispatcher has no {package.flag}")
    if not getattr(dispatch, package.flag):
        wanted = [item for item in package.bindings if hasattr(dispatch, item.name)]
        found = [resolve(modules[item.module], item.attr) if item.attr else modules[item.module] for item in wanted]
        for item, value in zip(wanted, found, strict=True):
            setattr(dispatch, item.name, value)
        setattr(dispatch, package.flag, True)
    for name in package.also_bound_in:
        module = sys.modules.get(name)
        if module is not None and getattr(module, package.modules[0], True) is None:
            setattr(module, package.modules[0], sys.modules[package.modules[0]])


def _bind_ours(package: PackageSpec) -> None:
    """The guard needs none of this. It lets the app use diffusers' own names for the kernels, where it has any."""
    dispatch = import_module(DISPATCH)
    for spec in catalogue.backends().values():
        flag, least = f"_CAN_USE_{spec.floor}_ATTN", getattr(dispatch, f"_REQUIRED_{spec.floor}_VERSION", None)
        if spec.package != package.name or not least or getattr(dispatch, flag, True):
            continue
        if not older(importlib.metadata.version(package.name), least):
            item = next(item for item in package.bindings if f"{item.module}:{item.attr}" == spec.function)
            setattr(dispatch, item.name, resolve(import_module(item.module), item.attr))
            setattr(dispatch, flag, True)
    notice(package)


def fill_hub_entry(backend: str, kernel: Any) -> None:
    """Hand a loaded Hub kernel to diffusers, which then makes no request of its own."""
    dispatch = import_module(DISPATCH)
    try:
        entry = dispatch._HUB_KERNELS_REGISTRY[dispatch.AttentionBackendName(backend)]
        paths = {"kernel_fn": entry.function_attr}
    except (AttributeError, KeyError, ValueError) as exc:
        raise drift(f"it has no Hub entry for {backend} ({exc})") from exc
    for field in ("wrapped_forward", "wrapped_backward"):
        path = getattr(entry, f"{field}_attr", None)
        if path:
            paths[f"{field}_fn"] = path
    for field, function in {field: resolve(kernel, path) for field, path in paths.items()}.items():
        setattr(entry, field, function)
