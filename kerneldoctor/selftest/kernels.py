"""In the child: load each backend, optionally from a staging folder, and optionally run it."""

from __future__ import annotations

import importlib.util
import os
import re
import site
import subprocess
import sys
import sysconfig
import tempfile
import traceback
from typing import Any, NamedTuple

import torch  # before the payload arrives, while the parent is still busy

from kerneldoctor import catalogue
from kerneldoctor.attention.importing import import_module
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import Finding, error, note
from kerneldoctor.core.text import shorten
from kerneldoctor.probe.site import read_text
from kerneldoctor.selftest.loading import (
    Emit,
    absent_module,
    causes,
    files_behind,
    needs_driver,
    prepare,
    through_diffusers,
)

_MODELS = {"diffusers": "FluxTransformer2DModel", "transformers": "CLIPTextModel"}
_UNUSABLE_FIX = (
    "Fix the driver, or start the container with access to the GPU's compute functions; "
    "torch.cuda.is_available() must be true first."
)


class _Attempt(NamedTuple):
    finding: Finding | None = None
    error: float | None = None  # the largest relative error, if the kernel ran and passed
    cause: Exception | None = None


def main(payload: dict[str, Any], emit: Emit) -> None:
    """Ends at the first backend that fails: a failed kernel may have left CUDA or its modules unusable."""
    for folder in filter(os.path.isdir, payload["staged"]):
        sys.path.insert(0, folder)
        site.addsitedir(folder)
    if "triton_cache" in payload:
        _set_triton_cache(payload["triton_cache"])
        _show_to_triton(payload["staged"], payload["folders"])
    for name in payload["hidden"]:
        sys.modules[name] = None  # type: ignore[assignment]  # makes its import fail
    for job in payload["jobs"]:
        emit({"backend": job["backend"], "doing": f"loading {job['backend']}"})
        finding, worst, cause = _try(job, payload, emit)
        blame = {"files": files_behind(cause), "absent": absent_module(cause)}
        emit({"done": job["backend"], "finding": finding, "error": worst, **blame})
        if finding and finding.severity == "error":
            return


def _set_triton_cache(folder: str) -> None:
    os.environ["TRITON_CACHE_DIR"] = folder
    if sys.platform == "win32" and not folder.isascii():
        # Since 3.5 triton reads its variables in C, and fails on any letter but ASCII. Python's copy stays whole.
        os.chdir(folder)
        os.putenv("TRITON_CACHE_DIR", os.curdir)


def _show_to_triton(sites: list[str], folders: dict[str, str]) -> None:
    """triton asks the interpreter where its own compiler and Python's headers lie, so give it the staged ones."""
    moved = {}
    for folder in filter(_has_tritons_compiler, sites):
        moved["platlib"] = folder
    include = os.path.normcase(os.path.realpath(sysconfig.get_path("include")))
    for live, preview in folders.items():
        live = os.path.normcase(os.path.realpath(live))
        if f"{include}{os.sep}".startswith(f"{live}{os.sep}"):
            moved["include"] = preview + include[len(live) :]
        if os.path.basename(live) == "libs":
            sys.base_exec_prefix = os.path.dirname(preview)  # one of its places for the import library
    get_paths = sysconfig.get_paths

    def staged_paths(*args: Any, **kwargs: Any) -> dict[str, str]:
        return {**get_paths(*args, **kwargs), **moved}

    if moved:
        sysconfig.get_paths = staged_paths


def _has_tritons_compiler(folder: str) -> bool:
    """Is a triton staged here that will take its compiler or CUDA from its own package?"""
    builder = os.path.join(folder, "triton", "runtime", "build.py")
    if sys.platform != "win32" or not os.path.exists(builder):
        return False
    # Later releases prefer ROCm's clang, which they seek in the same folder, and which is not staged.
    rocm = "_rocm_sdk_core"
    return not (os.path.isdir(os.path.join(sysconfig.get_path("platlib"), rocm)) and rocm in read_text(builder))


def _try(job: dict[str, Any], payload: dict[str, Any], emit: Emit) -> _Attempt:
    try:
        prepare(job, emit)
        if payload["models"]:
            _import_models(emit)
    except KernelDoctorError as exc:
        if job["assumed_gpu"] and needs_driver(str(exc.__cause__)):
            return _Attempt(
                note("unknown", f"{job['backend']} cannot be imported without a GPU driver, so it is untested")
            )
        failure = _compiler_failure(exc.__cause__)
        if failure:
            return _Attempt(_could_not_compile(job["backend"], failure))
        return _Attempt(exc.finding, cause=exc)
    return _run(job, emit) if payload["run"] else _Attempt()


def _import_models(emit: Emit) -> None:
    """A wrong `kernels` breaks these, although a bare import of either library still works."""
    for library, model in _MODELS.items():
        if importlib.util.find_spec(library):
            emit({"doing": f"importing {model}"})
            try:
                getattr(import_module(library), model)
            except Exception as exc:  # lazy imports wrap whatever went wrong in an error of their own
                cause = exc.__cause__ or exc
                message = f"importing {library}'s {model} fails: {type(cause).__name__}: {shorten(str(cause))}"
                raise KernelDoctorError("import-failed", message) from exc


def _run(job: dict[str, Any], emit: Emit) -> _Attempt:
    name = job["backend"]
    spec = catalogue.backends().get(name)
    if not through_diffusers(name) and not (spec and spec.caller):
        return _Attempt(note("package-missing", f"{name} was not run: that needs diffusers"))
    if not hasattr(torch, "cuda"):
        return _Attempt(note("unknown", f"{name} was not run: this torch cannot compute"))
    from kerneldoctor.selftest import numerics

    if job["real_gpu"] and numerics.device() == "cpu":  # a pass on the CPU would say nothing of this machine
        return _Attempt(_gpu_unusable(job["real_gpu"]))
    off_gpu = numerics.device() == "cpu" and not (spec and catalogue.hardware()[spec.hardware].cpu)
    if off_gpu and spec and not (job["assumed_gpu"] and catalogue.package_of(name)):
        return _Attempt(note("no-gpu", f"{name} was not run: torch finds no real GPU here"))
    try:
        return _Attempt(error=numerics.check(name, emit))
    except KernelDoctorError as exc:
        return _Attempt(exc.finding)
    except Exception as exc:  # whatever a kernel raises is the result of its test
        failure = _compiler_failure(exc)
        if failure:  # it names no cause, since an older triton would not cure it
            return _Attempt(_could_not_compile(name, failure))
        return _Attempt(_raised(name, exc, off_gpu=off_gpu), cause=exc)


def _gpu_unusable(label: str) -> Finding:
    message = f"the driver shows the {label}, but torch cannot use it, so nothing was run"
    try:
        torch.cuda.init()
    except Exception as exc:  # only this tells why
        message += f": {_said(exc)}"
    return note("no-gpu", message, _UNUSABLE_FIX)


def _said(exc: BaseException) -> str:
    return f"{type(exc).__name__}: {shorten(str(exc))}"


def _raised(name: str, exc: Exception, *, off_gpu: bool) -> Finding:
    said = _said(exc)
    if re.search("(?i)out of memory|busy or unavailable", said):
        return note("unknown", f"{name} was not run: the GPU is busy or has no free memory")
    if re.search(r"C compiler|Python\.h|ptxas|cuda_utils|CalledProcessError", said):
        return _could_not_compile(name, said)
    if off_gpu and re.search("(?i)cuda|device|driver|gpu", said):
        return note("no-gpu", f"{name} was not run: it needs a real GPU ({said})")
    return error("arch-missing" if "no kernel image" in said else "wrong-output", f"{name} raised {said}")


def _compiler_failure(raised: BaseException | None) -> str | None:
    """What went wrong, if this error or one that it wraps came of building C."""
    for exc in reversed(causes(raised)):
        if isinstance(exc, subprocess.CalledProcessError) and re.search(r"\.c\b", str(exc.cmd)):
            program = exc.cmd if isinstance(exc.cmd, str) else os.path.basename(exc.cmd[0])
            return f"{shorten(program)} exited with status {exc.returncode}"
        if _raised_in_tritons_builder(exc) or re.search(r"C compiler|Python\.h", str(exc)):
            return _said(exc)
    return None


def _raised_in_tritons_builder(exc: BaseException) -> bool:
    for frame, _ in traceback.walk_tb(exc.__traceback__):
        if frame.f_globals.get("__name__") == "triton.runtime.build" and frame.f_code.co_name == "_build":
            return True
    return False


def _could_not_compile(name: str, said: str) -> Finding:
    return error("triton-toolchain", f"{name} could not compile: {said}", _toolchain_advice())


def _toolchain_advice() -> str:
    release = sysconfig.get_python_version()
    # Debian's own scheme names a folder under /usr/local, which triton skips too.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    has_headers = os.path.exists(os.path.join(sysconfig.get_path("include", scheme), "Python.h"))
    if not has_headers and sys.platform == "win32":
        return f"Copy the include and libs folders of a full Python {release} beside python.exe."
    if not has_headers:
        return f"Install Python's headers: python{release}-dev on Debian and Ubuntu, python3-devel on Fedora."
    if "CC" in os.environ:
        return "The variable CC chooses triton's compiler: unset it, or name one that works."
    if sys.platform == "win32":
        if not _in_code_page(sys.prefix):
            return f"triton's compiler cannot read some letters of {sys.prefix}: move it to a path in English letters."
        if not _in_code_page(tempfile.gettempdir()):
            return (
                f"triton's compiler cannot read some letters of {tempfile.gettempdir()}: set the variables TMP and "
                "TEMP to a folder whose path has only English letters, for the app too."
            )
        return "triton-windows brings its own compiler, tcc.exe: check that no virus scanner blocks it."
    return "Install a C compiler such as gcc, or name one in CC."


def _in_code_page(path: str) -> bool:
    """TinyCC gets its arguments in Windows' code page, which turns any other letter into a different one."""
    return path.encode("mbcs", "replace").decode("mbcs") == path
