"""`undefined symbol`: whose symbol it is says what does not fit."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kerneldoctor.explainer.case import in_stack, package_in
from kerneldoctor.explainer.search import within
from kerneldoctor.explainer.sighting import Clue, Sighting, Weight
from kerneldoctor.rules.binaries import is_torch_symbol, string_abi

# A line that holds nothing but more of a name continues it.
_SYMBOL = r"_Z\w{0,900}(?:\n\w{1,300}(?=\n)){0,12}|\w[\w:]{0,200}(?<!:)(?![\w:])(?:\([\w:<>, &*]{0,400})?"
_OURS = r"nccl|cuda[A-Z]|cu[A-Z]|cublas|cudnn|__nvJit|iJIT_|_Z\w{0,80}N2at6Tensor"
# Every torch 2 has these, so only the spelling of their string can be what differs.
_IN_EVERY_TORCH = r"c10::(?:Error|Error::Error|detail::torchCheckFail|detail::torchInternalAssertFail)"


def undefined_symbol(seen: Sighting) -> Iterator[Clue]:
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


def _torch_symbol(seen: Sighting, symbol: str, file: str) -> Iterator[Clue]:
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


def _other_symbol(seen: Sighting, symbol: str, file: str) -> Clue:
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
