"""Shared libraries that are absent or of the wrong version: CUDA's, cuDNN and the system's runtimes."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kerneldoctor.explainer.case import CHECK, Case, Clue, Weight, clue, in_stack, package_in
from kerneldoctor.explainer.clues.triton import LIBCUDA_FIX
from kerneldoctor.explainer.search import Hit, within
from kerneldoctor.model.versions import numbers, older

CUDNN_FIX = "Take other cuDNN folders out of LD_LIBRARY_PATH (PATH on Windows), so that torch loads its own."
CUDA_FIX = "Take other CUDA folders out of LD_LIBRARY_PATH, and use builds for torch's CUDA version."
MSVC_FIX = "Install the latest Visual C++ Redistributable, and replace any msvcp140.dll beside python.exe."
_RESTORE = "Reinstall torch with its dependencies, or put the library's folder on LD_LIBRARY_PATH."
# These carry CUDA's major version in their file names; cuFFT, cuSPARSE and the rest count on their own.
_BY_CUDA_MAJOR = r"lib(?:cudart|cublas|cublaslt|nvrtc|nvrtc-builtins|nvjitlink|cupti)\.so\.(\d+)"
# What the ARM and ROCm builds of torch take from the system.
_UNDER_TORCH = r"lib(?:openblas|mpi|numa|nvpl|gomp|mkl|hsa|drm_amdgpu|amd_comgr)"


def libstdcxx_fix(case: Case) -> str:
    if case.env.python.installer == "conda" or case.first("conda"):
        return "conda install -c conda-forge libstdcxx-ng"
    return "Install a newer libstdc++, or use a build made on an older system."


def _absent(case: Case) -> Iterator[Clue]:
    for hit in case.find(r"error in dlopen for library (lib[a-z-]{3,20}\.so(?:\.\d{1,2})?)"):
        yield from _library(case, hit, hit[1])
    for hit in case.find("cannot find -l(amdhip64|cudart)"):
        message = f"a kernel is compiled on this machine, and the linker finds no lib{hit[1]}.so"
        yield clue(hit, Weight.ASIDE, "dependency-missing", message, "Put the toolkit's lib folder on LIBRARY_PATH.")
    for hit in case.find("cannot open shared object file", "not found in the system path"):
        names = re.findall(r"lib[a-z][\w+-]{0,40}\.so(?:\.\d{1,2}){0,3}", hit.before(70))
        # TensorFlow reports each library that it could do without.
        if names and not within(hit.before(200), "dso_loader|dlerror"):
            yield from _library(case, hit, "lib" + names[-1].rpartition("librarylib")[2].removeprefix("lib"))


def _absent_dll(case: Case) -> Iterator[Clue]:
    for hit in case.find(r"cudart64_(1\d)\d?\.dll"):
        if within(hit.around(80), "not find|not found|missing|not locate") and not within(
            hit.before(200), "dso_loader|dlerror"
        ):
            package = case.suspect(hit)
            needs = f"{case.named(package, 'the program')} needs {hit[0]}, which Windows cannot find"
            yield from _cuda_library(case, hit, needs, int(hit[1]), package, hit[0])


def _library(case: Case, hit: Hit, name: str) -> Iterator[Clue]:
    package = case.suspect(hit)
    written = re.sub(r"(?<=blas)lt|(?<=sparse)lt", "Lt", name).replace("jitlink", "JitLink")
    needs = f"{case.named(package, 'the program')} needs {written}, which the loader cannot find"
    if runtime := re.match(_BY_CUDA_MAJOR, name):
        yield from _cuda_library(case, hit, needs, int(runtime[1]), package, name)
    elif name.startswith("libcudnn"):
        yield from _cudnn_library(case, hit, needs, name)
    elif name.startswith("libcuda.so") and package == "triton":
        yield clue(hit, Weight.LIKELY, "triton-toolchain", needs, LIBCUDA_FIX)
    elif name.startswith(("libcuda.so", "libnvidia-ml")):
        fix = "Install the NVIDIA driver; start a container with --gpus all."
        yield clue(hit, Weight.LIKELY, "no-gpu", f"{needs}; it is part of the NVIDIA driver", fix)
    elif re.match(r"libtorch_cuda_c(?:u|pp)\.", name):
        yield clue(hit, Weight.SURE, "torch-mismatch", f"{needs}: only torch 1 had it", case.reinstall(package))
    elif re.match(r"lib(?:torch|c10)_(?:cuda|hip)\.", name):
        other = "hip" in name or bool(case.torch and case.torch.hip)
        code, why = ("wrong-vendor", "is for another make of GPU") if other else ("torch-cpu-only", "has no CUDA")
        yield clue(hit, Weight.LIKELY, code, f"{needs}, so {case.the_torch} {why}", case.other_torch())
    elif re.match(r"libtorch|libc10", name):
        yield clue(hit, Weight.LIKELY, "import-failed", f"{needs} until torch is loaded", "Import torch first.")
    elif name.startswith("libamdhip") and case.gpu and case.gpu.vendor == "nvidia":
        yield clue(hit, Weight.SURE, "wrong-vendor", f"{needs}: it is a ROCm build", case.reinstall(package))
    elif name.startswith("libamdhip"):
        yield clue(hit, Weight.LIKELY, "cuda-mismatch", f"{needs}: it is for another ROCm", case.reinstall(package))
    elif re.match(
        r"libcu(?:sparse|fft|rand|solver|file|dss|blas)|libnccl|libnv(?:shmem|tools|rtc)|libroc|libhip|libmiopen", name
    ) or (
        case.culprit(hit) or "/torch/" in "".join(hit.frames()[-1:]) or (case.of_stack and re.match(_UNDER_TORCH, name))
    ):
        yield clue(hit, Weight.SURE, "dependency-missing", needs, _RESTORE)


def _cudnn_library(case: Case, hit: Hit, needs: str, name: str) -> Iterator[Clue]:
    """An absent file means another cuDNN only where another major is known to be there. 9 came with torch 2.4."""
    major = re.search(r"(?:\.so\.|64_)(\d)", name)
    brought = case.facts.cudnn or (case.torch and ("8" if older(case.torch.version, "2.4") else "9"))
    differs = bool(major and brought and major[1] != brought)
    other, absent = (Weight.LIKELY, Weight.POSSIBLE) if differs else (Weight.POSSIBLE, Weight.LIKELY)
    fix = "Use builds made for the cuDNN that torch brings, or reinstall torch with its dependencies."
    decider = "the nvidia-cudnn line of `pip list`"
    yield clue(hit, other, "cudnn-mismatch", f"{needs}: another cuDNN is installed", fix, decider)
    yield clue(hit, absent, "dependency-missing", needs, _RESTORE, decider)


def _cuda_library(case: Case, hit: Hit, needs: str, major: int, package: str | None, name: str) -> Iterator[Clue]:
    have = numbers(case.cuda)[0] if case.cuda else None
    fix = case.reinstall(package)
    if case.not_nvidia:
        yield clue(hit, Weight.SURE, "wrong-vendor", f"{needs}: it is a CUDA build, and the GPU is not NVIDIA's", fix)
    elif have and have != major:
        yield clue(hit, Weight.SURE, "cuda-mismatch", f"{needs}: it is for CUDA {major}, and this is {case.cuda}", fix)
    else:
        # A kernel links the runtime itself. The other libraries are loaded by torch, which should have brought them.
        sure_of_torch = case.torch and case.torch.cuda and not package
        linked = "cudart" in name and not sure_of_torch and "/torch/" not in "".join(hit.frames()[-1:])
        other, absent = (Weight.LIKELY, Weight.POSSIBLE) if linked else (Weight.POSSIBLE, Weight.SURE)
        decider = "the value of torch.version.cuda"
        yield clue(hit, other, "cuda-mismatch", f"{needs}: it is for CUDA {major}, and torch is not", fix, decider)
        yield clue(hit, absent, "dependency-missing", needs, _RESTORE, decider)


def _runtimes(case: Case) -> Iterator[Clue]:
    for hit in case.find(*(rf"{name}_?([\d.]{{3,10}})' not found" for name in ("glibc", "glibcxx", "cxxabi"))):
        needed = f"{hit[0].partition(hit[1])[0].rstrip('_').upper()}_{hit[1]}"
        user = within(hit.after(400), r"^\(required by ([^)]{1,380})")
        if not (in_stack(user[1]) if user else case.may_be_ours(hit)):
            continue
        package = package_in(user[1]) if user else case.suspect(hit)
        message = f"{case.named(package)} needs {needed}, which is newer than this system's"
        if not needed.startswith("GLIBC_"):
            yield clue(hit, Weight.ROOT, "runtime-too-old", f"{message} libstdc++", libstdcxx_fix(case))
        else:
            have = f"{message} glibc {case.env.python.glibc or ''}".strip()
            yield clue(hit, Weight.ROOT, "runtime-too-old", have, case.reinstall(package))
    for hit in case.find(
        r"c\+\+ redistributable is not installed", r"vcruntime140[\w.]{0,8}dll", r"msvcp140[\w.]{0,14}dll"
    ):
        if "redist" in hit[0] or (case.may_be_ours(hit) and within(hit.around(80), "not found|missing|faulting")):
            yield clue(hit, Weight.LIKELY, "runtime-too-old", "the Visual C++ runtime is absent or too old", MSVC_FIX)
    for hit in case.find(r"nothing provides __glibc >=([\d.]{3,4})"):
        if case.may_be_ours(hit):
            message = f"the package needs glibc {hit[1]}, which is newer than this system's"
            yield clue(hit, Weight.ROOT, "runtime-too-old", message, "Use a newer system, or a container.")
    for hit in case.find("dll load failed while importing libtriton"):
        message = "Windows cannot load libtriton, as happens with an old Visual C++ runtime"
        yield clue(hit, Weight.LIKELY, "runtime-too-old", message, MSVC_FIX)
    for hit in case.find(r"error loading '~/torch/lib/([\w.-]{1,60}\.dll)"):
        if within(hit.before(160), "winerror 1455|paging file"):  # out of memory
            continue
        if "cudnn" in hit[1]:
            yield clue(hit, Weight.SURE, "cudnn-mismatch", f"Windows cannot load torch's {hit[1]}", CUDNN_FIX)
            continue
        old, absent = (Weight.POSSIBLE, Weight.SURE) if "fbgemm" in hit[1] else (Weight.SURE, Weight.POSSIBLE)
        message = f"Windows cannot load torch's {hit[1]}"
        yield clue(hit, old, "runtime-too-old", f"{message}, as with an old Visual C++ runtime", MSVC_FIX, CHECK)
        yield clue(hit, absent, "dependency-missing", f"{message}: a DLL that it needs is absent", case.other_torch())


def _zluda(case: Case) -> Iterator[Clue]:
    """ZLUDA shows an AMD card to a CUDA torch, which then takes cuDNN for usable."""
    if case.first("zluda") and (hit := case.first("cudnn_frontend", "cudnn_status_", "unable to find an engine")):
        message = "torch calls cuDNN, which is for NVIDIA GPUs, and this one runs through ZLUDA"
        fix = "Set torch.backends.cudnn.enabled = False, and call torch.backends.cuda.enable_cudnn_sdp(False)."
        yield clue(hit, Weight.SURE, "wrong-vendor", message, fix)


def _cudnn(case: Case) -> Iterator[Clue]:
    triple = r"\((\d{1,2},\d{1,2},\d{1,3})\)"
    for hit in case.find(rf"cudnn version incompatibility~against {triple}~{triple}"):
        built, found = (hit[n].replace(",", ".") for n in (1, 2))
        message = f"torch was built with cuDNN {built}, and {found} was loaded"
        yield clue(hit, Weight.ROOT, "cudnn-mismatch", message, CUDNN_FIX)
    for hit in case.find(
        "cudnn version (?:incompatibility|mismatch)",
        "cudnn_status_(?:sublibrary_)?version_mismatch",
        "cudnn_status_sublibrary_loading_failed",
        r"could not load symbol cudnn~error code 127",
        "contains incompatible version of cudnn",
        "loaded runtime cudnn library",
    ):
        message = "the parts of cuDNN that were loaded are not those of the version that torch needs"
        yield clue(hit, Weight.LIKELY, "cudnn-mismatch", message, CUDNN_FIX)
    for hit in case.find(
        r"unable to load any of \{(libcudnn\w{0,30}\.so\.\d)",
        r"could not (?:load|locate) (?:library )?((?:lib)?cudnn\w{0,30}(?:\.so\.\d|\.dll))",
        "could not load symbol (cudnn)",
        "cannot load symbol (cudnn)",
    ):
        yield from _cudnn_library(case, hit, f"the program needs {hit[1]}, which the loader cannot find", hit[1])
    for hit in case.find(
        r"with cudnn version below", "cudnn version is too old", r"requires cudnn (?:version)?[>=v]{0,2}\d"
    ):
        message = f"this call needs a newer cuDNN than {case.the_torch} loaded"
        yield clue(hit, Weight.LIKELY, "cudnn-mismatch", message, f"Upgrade torch. {CUDNN_FIX}")
    for hit in case.find(r"cudnn version \d{4,6} is not compatible with devices"):
        message = f"the cuDNN of {case.the_torch} has dropped {case.the_gpu}"
        yield clue(hit, Weight.SURE, "cudnn-mismatch", message, case.other_torch())
    for hit in case.find("no (?:valid )?execution plans (?:support the graph|built)", "no valid engine configs"):
        fix, decider = "Use the native backend instead of cuDNN.", "the log that CUDNN_LOGLEVEL_DBG=2 writes"
        message = "cuDNN has no plan for this attention call"
        if case.gpu and 0 < case.gpu.sm < 80:
            yield clue(hit, Weight.SURE, "gpu-unsupported", f"{message}: it needs Ampere or later", fix)
        yield clue(
            hit, Weight.ASIDE, "cudnn-mismatch", f"{message}; its version may not suit torch", CUDNN_FIX, decider
        )
        yield clue(hit, Weight.POSSIBLE, "dependency-missing", f"{message}; it may not find NVRTC", _RESTORE, decider)
        yield clue(hit, Weight.POSSIBLE, "call-unsupported", f"{message}; it may not take these shapes", fix, decider)
    for hit in case.find("multiple libcudart libraries found", "compilationresult != nvrtc_success"):
        message = "cuDNN met libraries of two CUDA versions"
        yield clue(hit, Weight.LIKELY, "cuda-mismatch", message, CUDA_FIX)
    for hit in case.find("cudnn_status_not_initialized"):
        message = "cuDNN did not start, as happens when the one that was loaded is not torch's"
        yield clue(hit, Weight.SYMPTOM, "cudnn-mismatch", message, CUDNN_FIX)
    for hit in case.find(r"nvrtc: error: failed to open ((?:lib)?nvrtc-builtins)"):
        yield clue(hit, Weight.SURE, "dependency-missing", f"NVRTC cannot find its {hit[1]} library", _RESTORE)


READERS = (_absent, _absent_dll, _runtimes, _zluda, _cudnn)
