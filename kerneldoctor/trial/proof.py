"""In the child: load each backend, optionally from a staging folder, and optionally run it."""

from __future__ import annotations

import importlib.util
import os
import re
import site
import sys
from typing import Any

import torch  # noqa: F401  (before the payload arrives, while the parent is still busy)

from kerneldoctor import catalogue
from kerneldoctor.adapter import binding
from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.model.finding import Finding, error, note
from kerneldoctor.text import shorten
from kerneldoctor.trial.prepare import Emit, needs_driver, prepare

_MODELS = {"diffusers": "FluxTransformer2DModel", "transformers": "CLIPTextModel"}


def main(payload: dict[str, Any], emit: Emit) -> None:
    """Ends at the first backend that fails: a failed kernel may have left CUDA or its modules unusable."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash here is an answer, not an accident
    for folder in filter(os.path.isdir, payload["staged"]):
        sys.path.insert(0, folder)
        site.addsitedir(folder)
    for name in payload["hidden"]:
        sys.modules[name] = None  # type: ignore[assignment]  # makes its import fail
    for job in payload["jobs"]:
        emit({"backend": job["backend"], "doing": f"loading {job['backend']}"})
        finding, worst = _try(job, payload, emit)
        emit({"done": job["backend"], "finding": finding, "error": worst})
        if finding and finding.severity == "error":
            return


def _try(job: dict[str, Any], payload: dict[str, Any], emit: Emit) -> tuple[Finding | None, float | None]:
    try:
        prepare(job, emit)
        if payload["models"]:
            _import_models(emit)
    except KernelDoctorError as exc:
        if job["assumed_gpu"] and needs_driver(exc.message):
            return note("unknown", f"{job['backend']} cannot be imported without a GPU driver, so it is untested"), None
        return exc.finding, None
    return _run(job, emit) if payload["run"] else (None, None)


def _import_models(emit: Emit) -> None:
    """A wrong `kernels` breaks these, although a bare import of either library still works."""
    for library, model in _MODELS.items():
        if importlib.util.find_spec(library):
            emit({"doing": f"importing {model}"})
            try:
                getattr(binding.import_module(library), model)
            except Exception as exc:  # lazy imports wrap whatever went wrong in an error of their own
                cause = exc.__cause__ or exc
                message = f"importing {library}'s {model} fails: {type(cause).__name__}: {shorten(str(cause))}"
                raise KernelDoctorError("import-failed", message) from exc


def _run(job: dict[str, Any], emit: Emit) -> tuple[Finding | None, float | None]:
    name = job["backend"]
    if importlib.util.find_spec("diffusers") is None:
        return note("package-missing", f"{name} was not run: that needs diffusers"), None
    from kerneldoctor.trial import numerics

    spec = catalogue.backends().get(name)
    off_gpu = numerics.device() == "cpu" and not (spec and catalogue.hardware()[spec.hardware].cpu)
    if off_gpu and not (job["assumed_gpu"] and catalogue.package_of(name)):
        return note("no-gpu", f"{name} was not run: torch finds no real GPU here"), None
    try:
        return None, numerics.check(name, emit)
    except KernelDoctorError as exc:
        return exc.finding, None
    except Exception as exc:  # whatever a kernel raises is the result of its trial
        said = f"{type(exc).__name__}: {shorten(str(exc))}"
        if re.search("(?i)out of memory|busy or unavailable", said):
            return note("unknown", f"{name} was not run: the GPU is busy or has no free memory"), None
        if re.search(r"C compiler|Python\.h|ptxas|cuda_utils|CalledProcessError", said):
            return error("triton-toolchain", f"{name} could not compile: {said}", "Install gcc and Python.h."), None
        if off_gpu and re.search("(?i)cuda|device|driver|gpu", said):
            return note("no-gpu", f"{name} was not run: it needs a real GPU ({said})"), None
        code = "arch-missing" if "no kernel image" in said else "wrong-output"
        return error(code, f"{name} raised {said}"), None
