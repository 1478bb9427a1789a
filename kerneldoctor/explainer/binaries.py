"""Errors of compiled code: an undefined symbol, a library that is not found, no code for the GPU."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kerneldoctor import catalogue
from kerneldoctor.core.versions import canonical, numbers, older
from kerneldoctor.explainer import fixes
from kerneldoctor.explainer.case import Case, in_stack, package_in
from kerneldoctor.explainer.environment import in_group
from kerneldoctor.explainer.terms import Clue, ErrorMatch, Weight
from kerneldoctor.explainer.text import within
from kerneldoctor.rules import builds
from kerneldoctor.rules.binaries import is_torch_symbol, string_abi
from kerneldoctor.rules.hardware import code_runs

# A line that holds nothing but more of a name continues it.
_SYMBOL = r"_Z\w{0,900}(?:\n\w{1,300}(?=\n)){0,12}|\w[\w:]{0,200}(?<!:)(?![\w:])(?:\([\w:<>, &*]{0,400})?"
_OURS = r"nccl|cuda[A-Z]|cu[A-Z]|cublas|cudnn|__nvJit|iJIT_|_Z\w{0,80}N2at6Tensor"
# Every torch 2 has these, so only the spelling of their string can be what differs.
_IN_EVERY_TORCH = r"c10::(?:Error|Error::Error|detail::torchCheckFail|detail::torchInternalAssertFail)"
_FILE = r"lib[a-z][\w+-]{0,40}\.so(?:\.\d{1,2}){0,3}"
# These carry CUDA's major version in their file names; cuFFT, cuSPARSE and the rest count on their own.
_BY_CUDA_MAJOR = r"lib(?:cudart|cublas|cublaslt|nvrtc|nvrtc-builtins|nvjitlink|cupti)\.so\.(\d+)"
_OF_GPU = r"libcu(?:sparse|fft|rand|solver|file|dss|blas)|libnccl|libnv(?:shmem|tools|rtc)|libroc|libhip|libmiopen"
# What the ARM and ROCm builds of torch take from the system.
_UNDER_TORCH = r"lib(?:openblas|mpi|numa|nvpl|gomp|mkl|hsa|drm_amdgpu|amd_comgr)"


def undefined_symbol(seen: ErrorMatch) -> Iterator[Clue]:
    """The loader found no definition of the symbol that follows the match."""
    hit = seen.hit
    symbol = re.sub("^(?:__Z|Z(?=N))", "_Z", hit.word(_SYMBOL))  # macOS adds an underscore, and Markdown takes one
    file = hit.before(240).rpartition("error:")[2].rpartition("-packages/")[2]
    package = package_in(file)
    if package is None and ".so" not in file:
        package = seen.case.suspect(hit)
    seen = seen.about(package)
    # triton links these on the machine, and they are the usual callers of the driver's oldest functions.
    helper = within(hit.before(240), r"(?:cuda_utils|triton_launcher)[\w.-]{0,50}:$")
    if (helper and "TensorMap" not in symbol) or (symbol.startswith("cuModule") and ".so" not in file):
        message = f"the helper that triton compiled lacks {_readable(symbol)}: it was not linked to the real libcuda"
        yield seen.about("triton").clue(Weight.LIKELY, "triton-toolchain", message, seen.value("relink_triton"))
    elif is_torch_symbol(symbol) or symbol.startswith(("c10::", "at::", "torch::")):
        yield from _torch_symbol(seen, symbol, file)
    elif package and not symbol:
        message = seen.fill("{what} needs a symbol that is absent, as when it was built for another torch")
        yield seen.clue(Weight.ASIDE, "torch-mismatch", message, decider="the symbol's name")
    elif symbol and (package or in_stack(file) or re.match(_OURS, symbol)):
        yield _other_symbol(seen, symbol, file)


def _readable(symbol: str) -> str:
    """The qualified name in a mangled one: c10::Error::what for _ZNK3c105Error4whatEv."""
    start = re.match(r"_Z(?:T[VIS])?N?[KRO]*", symbol)
    rest = symbol[start.end() :] if start else ""
    parts = []
    while size := re.match(r"[1-9]\d?", rest):
        end = size.end() + int(size[0])
        parts.append(rest[size.end() : end])
        rest = rest[end:]
    return ("::".join(parts) or symbol.partition("(")[0])[:80]


def _wants_cxx11(symbol: str, torch_has: bool | None) -> bool | None:
    if not symbol.startswith("_Z"):
        return "__cxx11" in symbol if re.search("__cxx11|std::string", symbol) else None
    wants = string_abi(symbol)
    if wants is None and torch_has is not None and re.fullmatch(r"_ZN3c105ErrorC\d\w{0,21}", symbol):
        return not torch_has  # cut off before its string, which is all that can differ
    return wants


def _torch_symbol(seen: ErrorMatch, symbol: str, file: str) -> Iterator[Clue]:
    case, name = seen.case, _readable(symbol)
    if not seen.package and within(file, r"^torch/(?:lib/|_c\.)"):
        message = f"torch's own library lacks {name}, so files of two torch builds are mixed"
        yield seen.clue(Weight.SURE, "package-clash", message, seen.value("one_libtorch"))
        return
    folder = within(file, r"^([a-z_]\w{1,30})[/.]")
    what = case.named(seen.package, folder[1] if folder else "a compiled extension")
    has = case.torch.cxx11_abi if case.torch else None
    wants, in_every_torch = _wants_cxx11(symbol, has), re.fullmatch(_IN_EVERY_TORCH, name)
    ours, theirs = ("C++11", "old") if wants else ("old", "C++11")
    other_torch = f"{what} was built for another torch: it needs {name}, which {case.the_torch} lacks"
    other_abi = f"{what} asks for {name} with the {ours} C++ ABI's string, and {case.the_torch} has the {theirs} ABI"
    if wants is None or (wants == has and not in_every_torch):
        yield seen.clue(Weight.SURE, "torch-mismatch", other_torch)
    elif has is not None or in_every_torch:
        yield seen.clue(Weight.SURE, "cxx-abi-mismatch", other_abi)
    else:
        # Every recent torch has the C++11 ABI, so that is the one to expect of an unknown torch.
        abi, release = (Weight.POSSIBLE, Weight.LIKELY) if wants else (Weight.LIKELY, Weight.POSSIBLE)
        decider = "the value of torch._C._GLIBCXX_USE_CXX11_ABI"
        yield seen.clue(abi, "cxx-abi-mismatch", other_abi, decider=decider)
        yield seen.clue(release, "torch-mismatch", other_torch, decider=decider)


def _other_symbol(seen: ErrorMatch, symbol: str, file: str) -> Clue:
    case, name = seen.case, _readable(symbol)
    needs = f"{case.named(seen.package, 'a library of torch')} needs {name}, which"
    if "cudnn" in (file + symbol).lower():
        message = f"two cuDNN versions are mixed: {name} is undefined"
        return seen.about(None).clue(Weight.SURE, "cudnn-mismatch", message, seen.value("one_cudnn"))
    if re.match(r"cu[A-Z]|nvml", symbol):
        return seen.clue(Weight.LIKELY, "driver-too-old", f"{needs} the driver lacks", seen.value("update_driver"))
    if re.match(r"_*(?:cuda|nvJit|cublas|cusparse|cusolver|cupti|nvrtc|hip)", symbol):
        message = f"{needs} the CUDA library that was loaded lacks"
        return seen.clue(Weight.SURE, "cuda-mismatch", message, seen.value("one_cuda"))
    if re.match(r"_?Py", symbol):
        message = f"{needs} this Python lacks: it was built for another Python version"
        return seen.clue(Weight.SURE, "wheel-tag-mismatch", message)
    if re.match(r"_Z(?:T[VIST])?N?K?St|__cxa_|__libc_", symbol):
        return seen.clue(Weight.SURE, "runtime-too-old", f"{needs} the C++ runtime lacks", seen.value("libstdcxx"))
    if case.not_nvidia and "cuda" in symbol:
        message = f"{needs} exists only for NVIDIA GPUs"
        return seen.clue(Weight.LIKELY, "wrong-vendor", message, seen.value("to_native"))
    if seen.package or "Tensor" in symbol:
        message = f"{needs} nothing defines: its files are incomplete or come from two builds"
        return seen.clue(Weight.LIKELY, "package-damaged", message)
    copies = [name for name in case.env.versions if "nccl" in name]
    if "nccl" in symbol and len(copies) > 1:
        message = f"{needs} the NCCL that was loaded lacks: {copies[0]} and {copies[1]} write the same file"
        return seen.clue(Weight.SURE, "package-clash", message, seen.value("same_torch"))
    library = next((name for sign, name in (("nccl", "NCCL"), ("iJIT", "MKL")) if sign in symbol), "library")
    message = f"{needs} the {library} that was loaded lacks"
    return seen.clue(Weight.SURE, "dependency-conflict", message, seen.value("torch_dependencies_only"))


def missing_library(seen: ErrorMatch) -> Iterator[Clue]:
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


def missing_cuda(seen: ErrorMatch) -> Iterator[Clue]:
    """The match is the name of CUDA's runtime on Windows, and its group the major version."""
    needs = seen.fill("{what|the program} needs {match}, which Windows cannot find")
    return _cuda(seen, needs, seen.hit[0], int(seen.hit[1]))


def missing_cudnn(seen: ErrorMatch) -> Iterator[Clue]:
    """The match's group is the part of cuDNN that was not found."""
    return _cudnn(seen, seen.fill("the program needs {group 1}, which the loader cannot find"), seen.hit[1])


def _of_torch(seen: ErrorMatch, needs: str, name: str) -> Clue:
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


def _cudnn(seen: ErrorMatch, needs: str, name: str) -> Iterator[Clue]:
    """An absent file means another cuDNN only where another major is known to be there."""
    case = seen.case
    wanted, present = re.search(r"(?:\.so\.|64_)(\d)", name), case.facts.cudnn
    if present is None and case.torch:
        present = "8" if older(case.torch.version, catalogue.floor("torch-cudnn-9")) else "9"
    differs = wanted and present and wanted[1] != present
    other, absent = (Weight.LIKELY, Weight.POSSIBLE) if differs else (Weight.POSSIBLE, Weight.LIKELY)
    user = case.named(seen.package or fixes.calling_library(seen.hit), "the library that asks for it")
    fix = f"Replace {user} with a build for cuDNN {present or 9}, which {case.the_torch} brings."
    decider = "the nvidia-cudnn line of `pip list`"
    yield seen.clue(other, "cudnn-mismatch", f"{needs}: another cuDNN is installed", fix, decider)
    yield seen.clue(absent, "dependency-missing", needs, seen.value("same_torch"), decider)


def _cuda(seen: ErrorMatch, needs: str, name: str, major: int) -> Iterator[Clue]:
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


def no_gpu_code(seen: ErrorMatch) -> Iterator[Clue]:
    """A kernel has no code for the GPU. It is either torch's or an extension's."""
    case, hit = seen.case, seen.hit
    has_code, package = _torch_has_code(case), seen.package
    what = case.named(package)
    no_code = f"{case.the_torch} has no code for {case.the_gpu}"
    in_torch = seen.about(None).clue(Weight.ROOT, "torch-lacks-arch", no_code, seen.value("torch_for_gpu"))
    in_kernel = seen.clue(Weight.SURE, "arch-missing", f"{what} was built without code for {case.the_gpu}")
    if has_code is False:
        yield in_torch
    elif "hopper/flash_" in hit.before(80) + hit[0] and not in_group(case.gpu, "hopper"):
        # Many packages bundle this kernel, and choose it for every newer GPU.
        message = f"FlashAttention 3's Hopper kernel, in {what}, has no code for {case.the_gpu}"
        fix = "" if package == "xformers" else seen.value("to_native")
        yield seen.clue(Weight.SURE, "arch-missing", message, fix)
    elif case.answer(package, case.gpu) == "no":
        message = f"no build of {what} runs on {case.the_gpu}"
        yield seen.clue(Weight.SURE, "gpu-unsupported", message, seen.value("to_native"))
    elif has_code:
        yield in_kernel
    else:
        # torch's own checks name no source file, and NVIDIA builds its torch for every GPU that it sells.
        own_check = within(hit.around(120), r"\.(?:cuh?|h)\W?\d|in file")
        extension = package or own_check or (case.torch and ".nv" in case.torch.version)
        first, second = (in_kernel, in_torch) if extension else (in_torch, in_kernel)
        yield first._replace(weight=Weight.LIKELY, decider="the GPU's name, with torch.cuda.get_arch_list(),")
        yield second._replace(weight=Weight.POSSIBLE)


def _torch_has_code(case: Case) -> bool | None:
    gpu, torch = case.gpu, case.torch
    if gpu is None:
        return None
    if torch and torch.archs:
        return code_runs(torch.archs, gpu) != "no"
    if in_group(gpu, "in-every-torch"):
        return True
    if not in_group(gpu, "blackwell-on"):
        return None
    preview = torch and within(torch.version, "dev|a0")
    least_torch = catalogue.floor("torch-blackwell-preview" if preview else "torch-blackwell")
    if older(case.cuda, catalogue.architecture(gpu).cuda) or (torch and older(torch.version, least_torch)):
        return False
    return True if case.torch_cuda else None


def kernels_conflict(seen: ErrorMatch) -> Iterator[Clue]:
    """The rules already object to this `kernels`, and say more than the error does."""
    finding = builds.kernels_conflict(seen.case.env)
    if finding:
        yield Clue(finding, Weight.SURE, seen.hit.at, None, "")


def backend_not_usable(seen: ErrorMatch) -> Iterator[Clue]:
    """diffusers words an absent package and an old one alike."""
    case, backend = seen.case, seen.value("backend")
    spec = catalogue.package_of(backend)
    package = spec.name if spec else canonical(seen.value("asked")) or package_in(seen.hit.before(80))
    if package not in catalogue.packages():
        package = None
    seen = seen.about(package)
    least = seen.value("least") or builds.floor(case.env, backend)
    version, what = case.version(package), case.named(package, "the backend's package")
    if older(version, least):
        yield seen.clue(Weight.SURE, "package-too-old", f"{what} is too old: diffusers needs {least}")
    elif version:
        message = f"{what} is new enough, so it failed to import, or came after diffusers was imported"
        yield seen.clue(Weight.ASIDE, "import-failed", message)
    else:
        weight = Weight.SURE if case.facts.complete or package in case.facts.absent else Weight.ASIDE
        decider = f"`pip show {package or 'NAME'}`"
        yield seen.clue(weight, "package-missing", f"diffusers finds no {what}", decider=decider)
        yield seen.clue(Weight.POSSIBLE, "package-too-old", f"{what} is older than diffusers needs")
