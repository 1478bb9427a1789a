"""Why torch cannot reach the GPU at all: the driver, the device, or a build for none."""

from __future__ import annotations

from collections.abc import Iterator

from kerneldoctor.explainer.case import Case, Clue, Weight, clue
from kerneldoctor.explainer.search import Hit, within
from kerneldoctor.model.versions import older

NO_GPU_FIX = "Make nvidia-smi (or rocminfo) work, check CUDA_VISIBLE_DEVICES, and give a container --gpus all."
DRIVER_FIX = "Update the NVIDIA driver, or install a torch built for an older CUDA."


def other_make(case: Case) -> tuple[str, str, str]:
    message = f"{case.the_torch} looks for an NVIDIA GPU, and {case.the_gpu} is of another make"
    return "wrong-vendor", message, case.other_torch()


def _driver(case: Case) -> Iterator[Clue]:
    for hit in case.find(
        "nvidia driver on your system is too old",
        "driver version is insufficient for cuda runtime",
        "cuda_?error_?insufficient_?driver",
        "ptx was compiled with an unsupported toolchain",
        "cudaerrorunsupportedptxversion",
        "cuda_error_unsupported_ptx_version",
        "forward compatibility was attempted on non supported",
        "api call is not supported in the installed cuda driver",
        r"unsatisfied condition: cuda>=",
        r"nothing provides __cuda >=",
        r"triton error \[cuda\]: device kernel image is invalid",
    ):
        limit = case.env.hardware.driver_cuda
        message = (
            f"the NVIDIA driver{f', which goes up to CUDA {limit},' if limit else ''} is older than this build's CUDA"
        )
        fix = case.other_torch() if case.gpu and limit and "ptx" not in hit[0] and older("11.7", limit) else DRIVER_FIX
        yield clue(hit, Weight.ROOT, "driver-too-old", message, fix)
    for hit in case.find("unsupported display driver / cuda driver combination", "cuda_error_system_driver_mismatch"):
        message = "the libcuda that was loaded is not of the running driver's version, so no GPU can be used"
        fix = "Take CUDA's compat folder out of LD_LIBRARY_PATH and ld.so.conf.d; after a driver update, reboot."
        yield clue(hit, Weight.SURE, "no-gpu", message, fix)


def _no_device(case: Case) -> Iterator[Clue]:
    for hit in case.find(
        "torch not compiled with cuda enabled",
        "pytorch was compiled without cuda support",
        "module 'torch._c' has no attribute '_cuda_",
        r"could not run 'aten::empty[\w.]{0,20}' with arguments from the 'cuda",
        "torch is not linked with support for cuda",
        r"cannot import name '_cuda_\w{1,40}' from 'torch._c",
        "device type cuda is not supported for torch.generator",
        "tried to instantiate dummy base class (?:_?cuda|stream|event)",
        "cannot (?:get|initialize) cuda ~without aten_cuda",
    ):
        # A ROCm torch answers to "cuda", so on Linux another torch is all that an AMD card needs.
        if case.not_nvidia and (case.make != "amd" or case.env.python.os == "windows"):
            message = "the program asks for CUDA, and this machine has another kind of GPU"
            yield clue(hit, Weight.ROOT, "wrong-vendor", message, "Use the torch build and the device for this GPU.")
        else:
            yield clue(
                hit, Weight.ROOT, "torch-cpu-only", f"{case.the_torch} is built without CUDA", case.other_torch()
            )
    for hit in case.find("torch not compiled with xpu enabled"):
        if case.make == "intel" and not (case.torch and case.torch.cuda):
            fix = "Install the XPU build of torch."
            yield clue(hit, Weight.ROOT, "torch-cpu-only", f"{case.the_torch} is built without XPU support", fix)
    for hit in case.find(
        "found no nvidia driver",
        "no (?:cuda|hip) gpus are available",
        "no (?:cuda|rocm)-capable device is detected",
        "nvidia-smi has failed because",
        "driver/library version mismatch",
        "cuda driver initialization failed",
        "cuda unknown error - this may be due",
        r"error 802: system not yet initialized",
        r"0 active drivers \(\[\]\)",
        "nvidia driver was not detected",
        "nvidia-container-cli: initialization error",
        "nvml shared library not found",
        "rock module is not loaded",
        "no gfx arch found",
        "no supported gpu backend found",
        "failed to infer device type",
    ):
        if case.cuda_is_foreign and within(hit[0], "nvidia|cuda|nvml|active"):
            yield clue(hit, Weight.ROOT, *other_make(case))
        elif case.make == "nvidia" and within(hit[0], "hip|rocm"):
            message = f"the torch that ran is a ROCm build, and {case.the_gpu} is NVIDIA's"
            yield clue(hit, Weight.ROOT, "wrong-vendor", message, case.other_torch())
        else:
            yield clue(hit, Weight.SURE, "no-gpu", "the GPU runtime finds no usable device or driver", NO_GPU_FIX)
    for hit in case.find("nvidia-smi':? (?:is not recognized|command not found|not found)"):
        if case.excerpt and not case.not_nvidia and not case.first("cuda:0"):  # scripts try it, and go on
            yield clue(hit, Weight.SYMPTOM, "no-gpu", "there is no nvidia-smi, which the driver brings", NO_GPU_FIX)
    for hit in case.find(
        "torch is not able to (?:use|access) (?:the )?(?:gpu|cuda)",
        r"torch.cuda.is_available\(\) (?:should be true but )?is false",
    ):
        yield from _cuda_unavailable(case, hit)


def _cuda_unavailable(case: Case, hit: Hit) -> Iterator[Clue]:
    if case.cuda_is_foreign:
        yield clue(hit, Weight.LIKELY, *other_make(case))
        return
    built = bool(case.torch and (case.torch.cuda or case.torch.hip))
    cpu, absent = (Weight.POSSIBLE, Weight.ASIDE) if built or not case.gpu else (Weight.ASIDE, Weight.POSSIBLE)
    decider = "torch.__version__, with the output of nvidia-smi,"
    yield clue(
        hit, absent, "no-gpu", "torch sees no GPU", "Make nvidia-smi work, and check CUDA_VISIBLE_DEVICES.", decider
    )
    if not built:
        yield clue(
            hit, cpu, "torch-cpu-only", "torch sees no GPU, as a CPU-only build does", case.other_torch(), decider
        )


READERS = (_driver, _no_device)
