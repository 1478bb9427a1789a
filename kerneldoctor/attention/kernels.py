"""Finds a backend's function, and pairs it with its caller."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kerneldoctor import catalogue
from kerneldoctor.attention import callers, importing
from kerneldoctor.attention.call import Call
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.versions import older


@dataclass(frozen=True)
class DirectKernel:
    """A kernel's own function. It is looked up at each call, so that a wrapper put in its place is heeded."""

    caller: Callable[[callers.Function, Call], Any]
    home: Any
    attribute: str
    takes: tuple[str, ...] = ("attn_mask", "dropout_p", "is_causal", "scale")
    extras: tuple[str, ...] = ()
    parallel: bool = False
    copies_key: bool = False  # the function writes into the one that it is given

    def run(self, call: Call) -> Any:
        """Call the function as it is now."""
        if self.copies_key:
            call = call._replace(key=call.key.clone())
        return self.caller(getattr(self.home, self.attribute), call)


def has_caller(backend: str) -> bool:
    """Can this backend be called without diffusers?"""
    spec = catalogue.backends().get(backend)
    return spec is not None and spec.caller is not None


def found_at(backend: str, home: Any, attribute: str) -> DirectKernel:
    """The backend's kernel, whose function is this attribute."""
    caller = catalogue.backends()[backend].caller
    assert caller
    legacy = catalogue.legacy_of(backend, importing.legacy_version(backend))
    return DirectKernel(getattr(callers, caller), home, attribute, copies_key=bool(legacy and legacy.overwrites_key))


def load(backend: str) -> DirectKernel:
    """Import a backend that has a caller. Nothing is downloaded. Raises KernelDoctorError."""
    require_recent_torch()
    hub = catalogue.builtin_dispatcher().hub.get(backend)
    if hub is None:
        module, _, attribute = catalogue.backends()[backend].function.partition(":")
        home = importing.import_module(module)
    elif backend in importing.hub_builds:
        home, attribute = importing.hub_builds[backend].load(), hub.functions[0]
    else:
        raise importing.not_loaded(backend)
    importing.resolve(home, attribute)
    return found_at(backend, home, attribute)


def require_recent_torch() -> None:
    """The guard is a custom operator under torch.compile, and those came in 2.4."""
    if older(torch.__version__, "2.4"):
        message = f"applying a backend needs torch 2.4 or later, and this is {torch.__version__}"
        raise KernelDoctorError("torch-too-old", message, "Upgrade torch.")
