"""triton: absent, of another version than torch expects, or unable to compile."""

from __future__ import annotations

from collections.abc import Iterator

from kerneldoctor.explainer.case import Case, Clue, Weight, clue
from kerneldoctor.explainer.clues.gpus import OTHER_BACKEND
from kerneldoctor.explainer.search import within
from kerneldoctor.model.versions import minor, older
from kerneldoctor.rules.triton import installed, requirement

# The C file that triton compiles on first use, and the tools that it does that with.
_HELPER = (
    r"cuda_utils|triton_launcher|hip_utils|triton/{1,2}(?:backends|runtime|third_party|common)|tcc(?:\.exe|:)|inductor"
    r"|/tmp\w{1,12}/{1,2}main\.c"
)
LIBCUDA_FIX = "Point TRITON_LIBCUDA_PATH at the folder that holds the driver's libcuda.so."
CACHE_FIX = "Delete the .triton/cache folder in your home folder, and torchinductor_* in the temporary folder."


def triton_fix(case: Case) -> str:
    return case.pip("install", "--force-reinstall", "--no-deps", requirement(case.env))


def the_triton(case: Case) -> str:
    return next((f"{copy.name} {copy.version}" for copy in installed(case.env)), "the installed triton")


def _missing(case: Case) -> Iterator[Clue]:
    fix = case.pip("install", "--no-deps", requirement(case.env))
    for hit in case.find("cannot find a working triton installation", "torch._inductor.exc.tritonmissing"):
        yield clue(hit, Weight.SURE, "triton-missing", "torch.compile finds no working triton", fix)
    for hit in case.find("a matching triton is not available", "triton not installed or not compatible"):
        yield clue(hit, Weight.SYMPTOM, "triton-missing", "the program finds no triton, and runs without it", fix)


def _toolchain(case: Case) -> Iterator[Clue]:
    windows, release = case.env.python.os == "windows", minor(case.env.python.version or "3").removesuffix(".0")
    compiler = (
        "Upgrade triton-windows, which brings a compiler, or name one in CC." if windows else "sudo apt-get install gcc"
    )
    headers = f"sudo apt-get install python{release}-dev"
    if windows:
        headers = f"Copy the include and libs folders of a full Python {release} beside python.exe."
    ptxas = "Point TRITON_PTXAS_PATH at the ptxas of a CUDA toolkit that knows this GPU, or upgrade torch."
    own = (
        (r"failed to find c(?:\+\+)? compiler", "finds no C compiler", compiler),
        ("failed to find python libs", "cannot find Python's headers and libraries", headers),
        ("failed to find (?:msvc|windows sdk)", "finds no C compiler", compiler),
        (r"failed to find cuda\.", "finds no CUDA toolkit", triton_fix(case)),
        ("rocm linker ~ not found", "cannot find ROCm's linker", "Point TRITON_HIP_LLD_PATH at ld.lld."),
        ("libcuda.so cannot found", "cannot find libcuda.so", LIBCUDA_FIX),
        ("cannot find (?:ptxas|cuobjdump)", "cannot find its assembler", ptxas),
        (
            "dll load failed while importing (?:cuda_utils|__triton_launcher)",
            "cannot load a helper that it compiled, perhaps for another Python",
            CACHE_FIX,
        ),
        ("triton only support cuda 10.0 or higher", "does not know this CUDA toolkit's version", triton_fix(case)),
    )
    for pattern, trouble, fix in own:
        for hit in case.find(pattern):
            yield clue(hit, Weight.SURE, "triton-toolchain", f"triton {trouble}", fix)
    for hit in case.find(r"winerror (?:5|32|183)\]~(?:torchinductor_|\.triton/)", r"errno (?:13|30)\]~/\.triton"):
        yield clue(hit, Weight.LIKELY, "triton-toolchain", "triton cannot write to its cache", CACHE_FIX)
    shared = (
        ("python.h'(?:: no such file|not found|file not found)", "cannot find Python.h", headers),
        ("cannot open include file: 'python.h", "cannot find Python.h", headers),
        ("find 'python.h", "cannot find Python.h", headers),
        ("vcruntime.h'(?:: no such file|not found|file not found)", "cannot find MSVC's headers", compiler),
        (r"cannot open (?:input )?file 'python3\d{0,2}.lib", "cannot find Python's import library", headers),
        ("library 'python3\\d{0,2}' not found", "cannot find Python's import library", headers),
        ("no such file or directory: '(?:/sbin/)?ldconfig", "looks for libcuda.so with an ldconfig", LIBCUDA_FIX),
        ("stdatomic.h: no such file", "needs a newer C compiler", compiler),
        ("cuda.h: no such file", "cannot find cuda.h", triton_fix(case)),
        ("py_ssize_t_clean macro must be defined", "loads a helper that was compiled for another Python", CACHE_FIX),
        ("cannot find -lcuda", "cannot link against libcuda.so", LIBCUDA_FIX),
        ("returned non-zero exit status", "failed to compile its C helper", f"Check the compiler, then: {headers}"),
        ("compiler: cl is not found", "needs a C++ compiler for torch.compile", "Install MSVC, and put cl on PATH."),
        (
            "no working c\\+\\+ compiler found",
            "needs a C++ compiler for torch.compile",
            "Install g++, or name one in CXX.",
        ),
    )
    for pattern, trouble, fix in shared:
        for hit in case.find(pattern):
            helper = within(hit.around(900), _HELPER)
            bare = not (pattern.startswith("returned") or hit.frames() or case.first("building wheel"))
            typical = within(pattern, "lcuda|ldconfig") or (case.of_stack and within(pattern, "python|vcruntime"))
            if helper or (bare and (installed(case.env) or case.suspect(hit) or typical)):
                weight = Weight.LIKELY if pattern.startswith("returned") else Weight.SURE
                yield clue(hit, weight, "triton-toolchain", f"triton {trouble}", fix)
    for hit in case.find(
        r"value '(sm_\d{2,3}[af]?)' is not defined for option 'gpu-name",
        r"ptx .version [\d.]{3,4} does not support .target (sm_\d{2,3}[af]?)",
    ):
        message = f"the ptxas that triton runs is older than {hit[1]}"
        yield clue(hit, Weight.SURE, "triton-toolchain", message, ptxas)
    for hit in case.find(r"unsupported .version [\d.]{3,4}; current version is"):
        yield clue(hit, Weight.SURE, "triton-toolchain", "the ptxas that triton runs is older than its PTX", ptxas)


def _code_generation(case: Case) -> Iterator[Clue]:
    """The compiler's own failures mean that this triton does not know this GPU."""
    gpu = case.gpu
    for hit in case.find(
        "passmanager::run failed",
        "computecapability not supported",
        "llvm error: cannot select: intrinsic %llvm.nvvm",
        r"is not a recognized processor for this target",
        "unsupported conversion from",
        "failed to legalize operation 'tt",
        r"error: 'tt\.\w{1,30}?' op ",
    ):
        if "recognized" in hit[0] and not within(hit.before(20), r"sm_\d"):
            continue
        version = next((copy.version for copy in installed(case.env)), None)
        if gpu and 0 < gpu.sm < 80 and (gpu.sm < 75 or older(version, "3.3")):
            yield clue(
                hit, Weight.LIKELY, "gpu-unsupported", f"triton cannot compile this for {case.the_gpu}", OTHER_BACKEND
            )
        elif gpu and gpu.sm == 75:
            name = "triton-windows" if case.env.python.os == "windows" else "triton"
            fix = case.pip("install", "--no-deps", f"{name}<3.3")
            yield clue(hit, Weight.LIKELY, "triton-mismatch", f"triton dropped {case.the_gpu} in 3.3", fix)
        elif "conversion" not in hit[0]:
            message = f"{the_triton(case)} cannot compile for {case.the_gpu}"
            yield clue(hit, Weight.LIKELY, "triton-mismatch", message, triton_fix(case))
    for hit in case.find(
        "cannot set attribute 'src' directly", r"jitcallable\._set_src", "must be called with a dataclass type"
    ):
        if (
            "dataclass" not in hit[0]
            or within("".join(hit.frames()), "_inductor")
            or (installed(case.env) and not hit.frames())
        ):
            message = f"{the_triton(case)} is newer than its caller expects"
            yield clue(hit, Weight.SURE, "triton-mismatch", message, triton_fix(case))
    for hit in case.find("too old to be supported by the triton gpu compiler"):
        yield clue(
            hit, Weight.SURE, "gpu-unsupported", f"{case.the_gpu} is too old for triton", "Turn torch.compile off."
        )
    for hit in case.find(
        "type fp8e4nv not supported in this architecture", "fp8e4nv data type is not supported on cuda"
    ):
        message = f"triton has no float8_e4m3fn on {case.the_gpu}; it needs compute capability 8.9"
        yield clue(hit, Weight.SURE, "dtype-unsupported", message, "Use float8_e5m2, float16 or bfloat16 weights.")
        yield clue(hit, Weight.POSSIBLE, "gpu-unsupported", message, OTHER_BACKEND)
    for hit in case.find("out of resource: shared memory"):
        message = f"a triton kernel needs more shared memory than {case.the_gpu} has"
        yield clue(hit, Weight.LIKELY, "gpu-unsupported", message, OTHER_BACKEND)


READERS = (_missing, _toolchain, _code_generation)
