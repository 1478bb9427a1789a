"""Makes a ready backend usable in this very process."""

from __future__ import annotations

import sys

from kerneldoctor import catalogue
from kerneldoctor.adapter import binding
from kerneldoctor.backend import Backend
from kerneldoctor.core.errors import KernelDoctorError


def activate(backend: Backend) -> None:
    """Tell a diffusers that is already imported about the package. One imported later finds it by itself."""
    package = catalogue.package_of(backend.name)
    if package is None or not backend.dispatched:
        return
    torch = sys.modules.get("torch")
    real_gpu = backend.gpu is not None and not backend.gpu.assumed
    # Then `.apply()` binds it, by which time the app has done its forking.
    would_wake_cuda = package.wakes_cuda and real_gpu and not (torch and torch.cuda.is_initialized())
    if binding.DISPATCH in sys.modules and not would_wake_cuda:
        binding.bind(backend.name)
    else:
        binding.notice(package)


def still_works(backend: Backend) -> bool:
    """Can a backend that was ready before be activated now?"""
    try:
        activate(backend)
    except KernelDoctorError:
        return False  # the full search finds the same fault, and says why
    return True
