"""Turns the most telling complaint into ranked causes that say they are guesses."""

from __future__ import annotations

from collections.abc import Iterator

from kerneldoctor.explainer.case import ATTENTION, CHECK, UPGRADE_TORCH, Case, Clue, Weight, clue
from kerneldoctor.explainer.clues.calls import TROUBLES
from kerneldoctor.explainer.clues.drivers import DRIVER_FIX, NO_GPU_FIX
from kerneldoctor.explainer.clues.gpus import runs_on
from kerneldoctor.explainer.clues.hub import ONLINE, OTHER_BUILD
from kerneldoctor.explainer.clues.libraries import CUDNN_FIX, MSVC_FIX, libstdcxx_fix
from kerneldoctor.explainer.clues.triton import triton_fix
from kerneldoctor.explainer.guess.complaints import Area, Complaint, complaints
from kerneldoctor.explainer.guess.subjects import SUBJECTS, Subject
from kerneldoctor.rules import advice

_RIVALS = 2


def guesses(case: Case) -> Iterator[Clue]:
    readings = [(complaint, fitting) for complaint in complaints(case) if (fitting := _fitting(complaint))]
    if not readings:
        return
    complaint, fitting = min(readings, key=lambda reading: (not reading[0].raised, SUBJECTS.index(reading[1][0])))
    for code in _codes(case, complaint, fitting)[: 1 + _RIVALS]:
        trouble, fix = _account(case, complaint, code)
        yield clue(complaint.hit, Weight.SYMPTOM, code, f"the error's words suggest that {trouble}", fix, CHECK)


def _fitting(complaint: Complaint) -> list[Subject]:
    return [subject for subject in SUBJECTS if subject.fits(complaint)]


def _codes(case: Case, complaint: Complaint, fitting: list[Subject]) -> list[str]:
    """The subjects' causes, corrected by the facts."""
    codes = [subject.code for subject in fitting]
    package = complaint.package
    if codes[0] == "package-missing" and package and case.version(package):
        codes.insert(0, "import-failed")  # it is there, so a guarded import hid the reason
    if codes[0] in ("call-unsupported", "arch-missing") and runs_on(case, package) is False:
        codes.insert(0, "gpu-unsupported")
    if "flashattention 3" in complaint.words and codes[0] == "call-unsupported" and case.gpu and case.gpu.sm != 90:
        codes.insert(0, "gpu-unsupported")
    if codes[0] == "no-gpu" and case.make in ("apple", "intel"):
        codes.insert(0, "wrong-vendor")
    return list(dict.fromkeys(codes))


def _account(case: Case, complaint: Complaint, code: str) -> tuple[str, str]:
    package = "kernels" if Area.HUB in complaint.named and complaint.package not in ATTENTION else complaint.package
    what, check = case.named(package, "the kernel"), advice.own(case.env, "check")
    again = advice.install(case.env, "flash_hub") if package == "kernels" else case.reinstall(package)
    if code in TROUBLES and (code != "no-gpu" or Area.CALL in complaint.named):
        trouble, fix = TROUBLES[code]
        return f"{what} {trouble.replace('this GPU', case.the_gpu)}", again if code == "arch-missing" else fix
    runtime = MSVC_FIX if "glibc" not in complaint.words else libstdcxx_fix(case)
    return {
        "no-gpu": ("no usable GPU or driver is visible", NO_GPU_FIX),
        "driver-too-old": ("the driver is older than this build's CUDA", DRIVER_FIX),
        "runtime-too-old": ("the system's C++ runtime is absent or too old", runtime),
        "torch-too-old": (f"{case.the_torch} is older than its caller needs", UPGRADE_TORCH),
        "torch-cpu-only": (f"{case.the_torch} is a CPU-only build", case.other_torch()),
        "torch-lacks-arch": (f"{case.the_torch} does not know {case.the_gpu}", case.other_torch()),
        "torch-mismatch": (f"{what} was built for another torch", again),
        "cuda-mismatch": (f"{what} needs another CUDA version", again),
        "cudnn-mismatch": ("the cuDNN that was loaded does not suit this torch or GPU", CUDNN_FIX),
        "package-missing": (f"the program cannot find {what}", again),
        "package-too-old": (f"{what} is older than its caller needs", again),
        "package-damaged": (f"files of {case.named(package, 'a package')} are missing or left over", again),
        "package-clash": (f"two copies of {case.named(package, 'a package')} are in each other's way", check),
        "dependency-missing": (f"something that {what} needs is absent", "Install what the error names."),
        "dependency-conflict": (f"{what} and a package beside it need different versions", case.pip("check")),
        "import-failed": (f"{what} fails to import", check),
        "api-drift": (f"{what} is not the version that its caller expects", "Update the caller, or the kernel."),
        "wrong-output": (f"{what} computes bad values here", advice.own(case.env, "check", "--run")),
        "known-bad-build": (f"this build of {what} launches a kernel that {case.the_gpu} rejects", again),
        "no-effect": ("the Hub kernel was never loaded", "Call set_attention_backend() on the whole model."),
        "no-wheel": (f"there is no wheel of {what} for this Python and system", again),
        "wheel-tag-mismatch": (f"the wheel of {what} is for another Python or system", again),
        "bad-wheel": (f"the wheel of {what} is damaged or misnamed", again),
        "source-build": (f"{what} is being compiled from source, and that failed", again),
        "source-unreachable": (f"the server that has {what} could not be reached", "Check the network and the proxy."),
        "triton-missing": ("the program cannot find triton", triton_fix(case)),
        "triton-mismatch": ("triton is not the version that its caller expects", triton_fix(case)),
        "triton-toolchain": ("a tool or folder that triton compiles with is absent or failed", check),
        "hub-untrusted": ("the Hub kernel needs consent", "Read its code, then run `kerneldoctor trust REPO`."),
        "hub-no-variant": (f"the Hub has no build of this kernel for {case.the_torch}", OTHER_BUILD),
        "hub-unreachable": ("the request to the Hub for a kernel failed", ONLINE),
    }[code]
