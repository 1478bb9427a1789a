"""A shared library that the loader cannot find: its name says whose it is."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kerneldoctor import catalogue
from kerneldoctor.core.versions import numbers, older
from kerneldoctor.explainer import callers
from kerneldoctor.explainer.sighting import Clue, Sighting, Weight

_FILE = r"lib[a-z][\w+-]{0,40}\.so(?:\.\d{1,2}){0,3}"
# These carry CUDA's major version in their file names; cuFFT, cuSPARSE and the rest count on their own.
_BY_CUDA_MAJOR = r"lib(?:cudart|cublas|cublaslt|nvrtc|nvrtc-builtins|nvjitlink|cupti)\.so\.(\d+)"
_OF_GPU = r"libcu(?:sparse|fft|rand|solver|file|dss|blas)|libnccl|libnv(?:shmem|tools|rtc)|libroc|libhip|libmiopen"
# What the ARM and ROCm builds of torch take from the system.
_UNDER_TORCH = r"lib(?:openblas|mpi|numa|nvpl|gomp|mkl|hsa|drm_amdgpu|amd_comgr)"


def missing_library(seen: Sighting) -> Iterator[Clue]:
    """The library is the last one that is named in or before the match."""
    case, hit = seen.case, seen.hit
    names = re.findall(_FILE, hit.before(70) + hit[0])
    if not names:
        return
    name = "lib" + names[-1].rpartition("librarylib")[2].removeprefix("lib")
    written = re.sub(r"(?<=blas)lt|(?<=sparse)lt", "Lt", name).replace("jitlink", "JitLink")
    needs = f"{case.named(seen.package, 'the program')} needs {written}, which the loader cannot find"
    runtime = re.match(_BY_CUDA_MAJOR, name)
    if runtime:
        yield from _cuda(seen, needs, name, int(runtime[1]))
    elif name.startswith("libcudnn"):
        yield from _cudnn(seen, needs, name)
    elif name.startswith("libcuda.so") and seen.package == "triton":
        yield seen.clue(Weight.LIKELY, "triton-toolchain", needs, seen.value("libcuda_path"))
    elif name.startswith(("libcuda.so", "libnvidia-ml")):
        fix = "Install the NVIDIA driver; start a container with --gpus all."
        yield seen.clue(Weight.LIKELY, "no-gpu", f"{needs}; it is part of the NVIDIA driver", fix)
    elif name.startswith(("libtorch", "libc10")):
        yield _of_torch(seen, needs, name)
    elif name.startswith("libamdhip") and case.gpu and case.gpu.vendor == "nvidia":
        yield seen.clue(Weight.SURE, "wrong-vendor", f"{needs}: it is a ROCm build")
    elif name.startswith("libamdhip"):
        yield seen.clue(Weight.LIKELY, "cuda-mismatch", f"{needs}: it is for another ROCm")
    else:
        by_name = re.match(_OF_GPU, name) or (case.of_stack and re.match(_UNDER_TORCH, name))
        if by_name or case.culprit(hit) or "/torch/" in hit.frames(1):
            yield seen.clue(Weight.SURE, "dependency-missing", needs, seen.value("same_torch"))


def missing_cuda(seen: Sighting) -> Iterator[Clue]:
    """The match is the name of CUDA's runtime on Windows, and its group the major version."""
    needs = seen.fill("{what|the program} needs {match}, which Windows cannot find")
    return _cuda(seen, needs, seen.hit[0], int(seen.hit[1]))


def missing_cudnn(seen: Sighting) -> Iterator[Clue]:
    """The match's group is the part of cuDNN that was not found."""
    return _cudnn(seen, seen.fill("the program needs {group 1}, which the loader cannot find"), seen.hit[1])


def _of_torch(seen: Sighting, needs: str, name: str) -> Clue:
    case = seen.case
    if re.match(r"libtorch_cuda_c(?:u|pp)\.", name):
        return seen.clue(Weight.SURE, "torch-mismatch", f"{needs}: only torch 1 had it")
    if not re.match(r"lib(?:torch|c10)_(?:cuda|hip)\.", name):
        return seen.clue(
            Weight.LIKELY,
            "import-failed",
            f"{needs} until torch is loaded",
            f"Put `import torch` above the import of {seen.package or 'the extension'}.",
        )
    if "hip" in name or case.torch_hip:
        message = f"{needs}, so {case.the_torch} is for another make of GPU"
        return seen.clue(Weight.LIKELY, "wrong-vendor", message, seen.value("other_torch"))
    return seen.clue(
        Weight.LIKELY, "torch-cpu-only", f"{needs}, so {case.the_torch} has no CUDA", seen.value("other_torch")
    )


def _cudnn(seen: Sighting, needs: str, name: str) -> Iterator[Clue]:
    """An absent file means another cuDNN only where another major is known to be there."""
    case = seen.case
    wanted, present = re.search(r"(?:\.so\.|64_)(\d)", name), case.facts.cudnn
    if present is None and case.torch:
        present = "8" if older(case.torch.version, catalogue.floor("torch-cudnn-9")) else "9"
    differs = wanted and present and wanted[1] != present
    other, absent = (Weight.LIKELY, Weight.POSSIBLE) if differs else (Weight.POSSIBLE, Weight.LIKELY)
    user = case.named(seen.package or callers.library(seen.hit), "the library that asks for it")
    fix = f"Replace {user} with a build for cuDNN {present or 9}, which {case.the_torch} brings."
    decider = "the nvidia-cudnn line of `pip list`"
    yield seen.clue(other, "cudnn-mismatch", f"{needs}: another cuDNN is installed", fix, decider)
    yield seen.clue(absent, "dependency-missing", needs, seen.value("same_torch"), decider)


def _cuda(seen: Sighting, needs: str, name: str, major: int) -> Iterator[Clue]:
    case = seen.case
    if case.not_nvidia:
        yield seen.clue(Weight.SURE, "wrong-vendor", f"{needs}: it is a CUDA build, and the GPU is not NVIDIA's")
    elif case.cuda and numbers(case.cuda)[0] != major:
        yield seen.clue(Weight.SURE, "cuda-mismatch", f"{needs}: it is for CUDA {major}, and this is {case.cuda}")
    else:
        # A kernel links the runtime itself. The other libraries are loaded by torch, which should have brought them.
        by_torch = (case.torch_cuda and not seen.package) or "/torch/" in seen.hit.frames(1)
        linked = "cudart" in name and not by_torch
        other, absent = (Weight.LIKELY, Weight.POSSIBLE) if linked else (Weight.POSSIBLE, Weight.SURE)
        decider = "the value of torch.version.cuda"
        yield seen.clue(other, "cuda-mismatch", f"{needs}: it is for CUDA {major}, and torch is not", decider=decider)
        yield seen.clue(absent, "dependency-missing", needs, seen.value("same_torch"), decider)
