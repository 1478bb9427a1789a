"""Extensions that do not fit the torch beside them: undefined symbols, and what stands for them on Windows."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kerneldoctor.binary.symbols import is_torch_symbol, string_abi
from kerneldoctor.explainer.case import CHECK, Case, Clue, Weight, clue, in_stack, package_in
from kerneldoctor.explainer.clues.gpus import OTHER_BACKEND
from kerneldoctor.explainer.clues.libraries import CUDA_FIX, CUDNN_FIX, MSVC_FIX, libstdcxx_fix
from kerneldoctor.explainer.clues.triton import CACHE_FIX, LIBCUDA_FIX
from kerneldoctor.explainer.search import Hit, within
from kerneldoctor.model.versions import minor, numbers
from kerneldoctor.rules.machine import paired_torchvision

# A line that holds nothing but more of a name continues it.
_SYMBOL = r"_Z\w{0,900}(?:\n\w{1,300}(?=\n)){0,12}|\w[\w:]{0,200}(?<!:)(?![\w:])(?:\([\w:<>, &*]{0,400})?"
_OURS = r"nccl|cuda[A-Z]|cu[A-Z]|cublas|cudnn|__nvJit|iJIT_|_Z\w{0,80}N2at6Tensor"
# Every torch 2 has these, so only the spelling of their string can be what differs.
_IN_EVERY_TORCH = (
    "c10::Error",
    "c10::Error::Error",
    "c10::detail::torchCheckFail",
    "c10::detail::torchInternalAssertFail",
)


def readable(symbol: str) -> str:
    """The qualified name in a mangled one: c10::Error::what for _ZNK3c105Error4whatEv."""
    start = re.match(r"_Z(?:T[VIS])?N?[KRO]*", symbol)
    parts, rest = [], symbol[start.end() :] if start else ""
    while size := re.match(r"[1-9]\d?", rest):
        end = size.end() + int(size[0])
        parts.append(rest[size.end() : end])
        rest = rest[end:]
    return ("::".join(parts) or symbol.partition("(")[0])[:80]


def _undefined(case: Case) -> Iterator[Clue]:
    for hit in case.find(
        "undefined symbol:?", "symbol not found:", r": symbol (?=\w{1,900},? version [\w.]{1,40} not defined in file)"
    ):
        symbol = re.sub("^__Z", "_Z", hit.word(_SYMBOL))
        file = hit.before(240).rpartition("error:")[2].rpartition("-packages/")[2]
        package = package_in(file) or (None if ".so" in file else case.suspect(hit))
        # triton links these on the machine, and they are the usual callers of the driver's oldest functions.
        helper = within(hit.before(240), r"(?:cuda_utils|triton_launcher)[\w.-]{0,50}:$")
        if (helper and "TensorMap" not in symbol) or (symbol.startswith("cuModule") and ".so" not in file):
            message = f"the helper that triton compiled lacks {readable(symbol)}: it was not linked to the real libcuda"
            yield clue(hit, Weight.LIKELY, "triton-toolchain", message, f"{LIBCUDA_FIX} {CACHE_FIX}")
        elif is_torch_symbol(symbol) or symbol.startswith(("c10::", "at::", "torch::")):
            yield from _torch_symbol(case, hit, symbol, package, file)
        elif not symbol and package:
            message = f"{case.named(package)} needs a symbol that is absent, as when it was built for another torch"
            yield clue(hit, Weight.ASIDE, "torch-mismatch", message, case.reinstall(package), "the symbol's name")
        elif symbol and (package or in_stack(file) or re.match(_OURS, symbol)):
            yield _other_symbol(case, hit, symbol, package, file)


def _torch_symbol(case: Case, hit: Hit, symbol: str, package: str | None, file: str) -> Iterator[Clue]:
    name = readable(symbol)
    if not package and within(file, r"^torch/(?:lib/|_c\.)"):
        message = f"torch's own library lacks {name}, so files of two torch builds are mixed"
        fix = "Take any other libtorch out of LD_LIBRARY_PATH; if there is none, reinstall torch."
        yield clue(hit, Weight.SURE, "package-clash", message, fix)
        return
    folder = within(file, r"^([a-z_]\w{1,30})[/.]")
    what, fix = case.named(package, folder[1] if folder else "a compiled extension"), case.reinstall(package)
    wants = string_abi(symbol) if symbol.startswith("_Z") else _spelled_abi(symbol)
    has = case.torch.cxx11_abi if case.torch else None
    if wants is None and has is not None and re.fullmatch(r"_ZN3c105ErrorC\d\w{0,21}", symbol):
        wants = not has  # cut off before its string, which is all that can differ
    other_torch = f"{what} was built for another torch: it needs {name}, which {case.the_torch} lacks"
    if wants is None or (wants == has and name not in _IN_EVERY_TORCH):
        yield clue(hit, Weight.SURE, "torch-mismatch", other_torch, fix)
        return
    ours, theirs = ("C++11", "old") if wants else ("old", "C++11")
    other_abi = f"{what} asks for {name} with the {ours} C++ ABI's string, and {case.the_torch} has the {theirs} ABI"
    if has is not None or name in _IN_EVERY_TORCH:
        yield clue(hit, Weight.SURE, "cxx-abi-mismatch", other_abi, fix)
        return
    # Every torch since 2.7 has the C++11 ABI, so that is the one to expect of an unknown torch.
    abi, release = (Weight.POSSIBLE, Weight.LIKELY) if wants else (Weight.LIKELY, Weight.POSSIBLE)
    decider = "the value of torch._C._GLIBCXX_USE_CXX11_ABI"
    yield clue(hit, abi, "cxx-abi-mismatch", other_abi, fix, decider)
    yield clue(hit, release, "torch-mismatch", other_torch, fix, decider)


def _spelled_abi(demangled: str) -> bool | None:
    return True if "__cxx11" in demangled else False if "std::string" in demangled else None


def _other_symbol(case: Case, hit: Hit, symbol: str, package: str | None, file: str) -> Clue:
    name = readable(symbol)
    lacks = f"{case.named(package, 'a library of torch')} needs {name}, which"
    if "cudnn" in (file + symbol).lower():
        return clue(hit, Weight.SURE, "cudnn-mismatch", f"two cuDNN versions are mixed: {name} is undefined", CUDNN_FIX)
    if re.match(r"cu[A-Z]|nvml", symbol):
        return clue(hit, Weight.LIKELY, "driver-too-old", f"{lacks} the driver lacks", "Update the NVIDIA driver.")
    if re.match(r"_*(?:cuda|nvJit|cublas|cusparse|cusolver|cupti|nvrtc|hip)", symbol):
        return clue(hit, Weight.SURE, "cuda-mismatch", f"{lacks} the CUDA library that was loaded lacks", CUDA_FIX)
    if re.match(r"_?Py", symbol):
        message = f"{lacks} this Python lacks: it was built for another Python version"
        return clue(hit, Weight.SURE, "wheel-tag-mismatch", message, case.reinstall(package))
    if re.match(r"_Z(?:T[VIST])?N?K?St|__cxa_|__libc_", symbol):
        return clue(hit, Weight.SURE, "runtime-too-old", f"{lacks} the C++ runtime lacks", libstdcxx_fix(case))
    if case.not_nvidia and "cuda" in symbol:
        return clue(hit, Weight.LIKELY, "wrong-vendor", f"{lacks} exists only for NVIDIA GPUs", OTHER_BACKEND)
    if package or "Tensor" in symbol:
        message = f"{lacks} nothing defines: its files are incomplete or come from two builds"
        return clue(hit, Weight.LIKELY, "package-damaged", message, case.reinstall(package))
    if "nccl" in symbol and len(copies := [name for name in case.env.versions if "nccl" in name]) > 1:
        message = f"{lacks} the NCCL that was loaded lacks: {copies[0]} and {copies[1]} write the same file"
        return clue(hit, Weight.SURE, "package-clash", message, "Uninstall both, then reinstall torch.")
    library = "NCCL" if "nccl" in symbol else "MKL" if symbol.startswith("iJIT") else "library"
    fix = "Reinstall torch with its dependencies, and take other copies of them out of LD_LIBRARY_PATH."
    return clue(hit, Weight.SURE, "dependency-conflict", f"{lacks} the {library} that was loaded lacks", fix)


def _dll(case: Case) -> Iterator[Clue]:
    """Windows names neither the symbol nor the library, and words the reason in the user's language."""
    for hit in case.find("dll load failed while importing"):
        module, reason = hit.word(r"\w{1,60}").lower(), hit.after(120)
        package = package_in(f"{module}:") or (case.suspect(hit) if module.startswith("_c") else None)
        if module in ("libtriton", "cuda_utils", "__triton_launcher") or package == "triton":
            continue
        if package is None and not (module == "_c" and case.unowned and case.torch):
            if module == "_c" and "/torch/" in "".join(hit.frames()[-1:]):
                yield clue(hit, Weight.LIKELY, "runtime-too-old", "Windows cannot load torch's own DLLs", MSVC_FIX)
            continue
        what, fix = case.named(package), case.reinstall(package)
        if within(reason, "policy has blocked|access is denied"):
            yield clue(hit, Weight.SURE, "import-failed", f"Windows blocks {module} of {what}", "Allow that file.")
            continue
        if "validwin32" in reason:
            yield clue(hit, Weight.SURE, "wheel-tag-mismatch", f"{what} is built for another processor", fix)
            continue
        built = re.search(r"\+.*?cu(1\d)", case.version(package or "") or "")
        other_cuda = bool(built and case.cuda and int(built[1]) != numbers(case.cuda)[0])
        message = f"Windows cannot load {module} of {what}, as happens when it was built for another torch"
        yield clue(hit, Weight.SURE if "procedure" in reason else Weight.LIKELY, "torch-mismatch", message, fix, CHECK)
        message = f"{module} of {what} links the runtime DLL of another CUDA than torch's"
        yield clue(hit, Weight.ROOT if other_cuda else Weight.POSSIBLE, "cuda-mismatch", message, fix, CHECK)
    for hit in case.find(r"entry point ~@(?:c10|at|torch)@", r"winerror 127\]", "entry point (?:could )?not "):
        library = within(hit.after(300), r"^.{0,40}link library(.{1,240}?\.(?:dll|pyd))")
        if "@" in hit[0] or (in_stack(library[1]) if library else case.tied(hit)):
            package = package_in(library[1]) if library else case.suspect(hit)
            message = f"{case.named(package)} needs a function that the DLLs of {case.the_torch} lack"
            yield clue(hit, Weight.LIKELY, "torch-mismatch", message, case.reinstall(package))


def _xformers(case: Case) -> Iterator[Clue]:
    fix = case.reinstall("xformers")
    for hit in case.find(
        r"xformers can't load c\+\+/cuda extensions",
        r"with cuda \w{1,6} \(you have",
        "xformers was built for",
        r"need to compile c\+\+ extensions to",
    ):
        rest = hit.around(260)
        torch = within(rest, r"pytorch (\d[\w.+]{1,44}?) with cuda \w{1,6} \(you have (\d[\w.+]{1,44})\)")
        torch = torch or within(rest, r"built for: pytorch (\d[\d.]{1,8}\+cu\d{3})()")  # cut short by its reporter
        python = within(rest, r"python (3\.\d{1,2})[\d.]{0,4} \(you have (3\.\d{1,2})")
        code, message = "torch-mismatch", "xformers was built for another torch, and runs without its operators"
        if torch and (have := torch[2] or (case.torch.version if case.torch else "")):
            built = torch[1]
            (release, _, build), (own_release, _, own_build) = built.partition("+"), have.partition("+")
            message = f"xformers was built for torch {built}, and this is {have}"
            if own_build == "cpu":
                code, fix = "torch-cpu-only", case.other_torch()
            elif (case.not_nvidia or own_build.startswith(("rocm", "xpu"))) and within(
                rest, r"with cuda \d|for:pytorch[\d.]{3,8}\+cu"
            ):
                code, message = "wrong-vendor", f"{message}; it is a CUDA build, and the GPU is not NVIDIA's"
            elif release == own_release and build and own_build and build != own_build:
                code = "cuda-mismatch"
            elif built == have and python and python[1] != python[2]:
                code, message = "wheel-tag-mismatch", f"xformers was built for Python {python[1]}, not {python[2]}"
        yield clue(hit, Weight.LIKELY, code, message, fix)


def _companions(case: Case) -> Iterator[Clue]:
    """torchvision and torchaudio, which are left behind when installing a kernel replaces torch."""
    fix = together = "Reinstall torch, torchvision and torchaudio together, from one index."
    paired = paired_torchvision(case.torch.version) if case.torch else None
    if paired and minor(case.version("torchvision") or "") != paired:
        fix = case.pip("install", "--no-deps", f"torchvision=={paired}.*")
    for hit in case.find(
        r"operator torchvision::\w{1,30}? does not exist",
        r"could not load this library:~libtorchaudio",
        r"couldn't load custom c\+\+ ops",
        "partially initialized module 'torchvision'~has no attribute 'extension",
        r"could not run 'torchvision::\w{1,30}' with arguments from the 'cuda",
    ):
        name = "torchaudio" if "audio" in hit[0] else "torchvision"
        message = f"{case.named(name)} cannot load its operators: it does not pair with {case.the_torch}"
        yield clue(hit, Weight.SURE, "torch-mismatch", message, fix if name == "torchvision" else together)
    for hit in case.find("detected that pytorch and (torch[a-z]{5,6}) were compiled with different cuda"):
        yield clue(
            hit, Weight.SURE, "cuda-mismatch", f"torch and {hit[1]} were built for different CUDA versions", together
        )


READERS = (_undefined, _dll, _xformers, _companions)
