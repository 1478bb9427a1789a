"""The GPU's architecture against torch and the kernels."""

from __future__ import annotations

from collections.abc import Iterator

from kerneldoctor import catalogue
from kerneldoctor.explainer.case import ATTENTION, CHECK, Case, Clue, Weight, backend_of, clue, package_in
from kerneldoctor.explainer.clues.drivers import DRIVER_FIX
from kerneldoctor.explainer.search import Hit, within
from kerneldoctor.model.environment import Torch
from kerneldoctor.model.versions import older
from kerneldoctor.rules.hardware import accepts, code_runs

OTHER_BACKEND = "Use another backend, such as native; `kerneldoctor check` lists those that this GPU runs."
_FLOAT16 = "Load the model in torch.float16."


def runs_on(case: Case, package: str | None) -> bool | None:
    """Does any build of this package run on the GPU?"""
    name = backend_of(package) if package and package != "kernels" else None
    if name is None or case.gpu is None:
        return None
    spec = catalogue.backends()[catalogue.aliases().get(name, [name])[-1]]
    answer = accepts(catalogue.hardware()[spec.hardware], case.gpu, case.env.python.os)
    return None if answer == "unknown" else answer == "yes"


def _is_preview(torch: Torch) -> bool:
    return "dev" in torch.version or "a0" in torch.version


def torch_has_code(case: Case) -> bool | None:
    gpu, torch = case.gpu, case.torch
    if gpu is None:
        return None
    if torch and torch.archs:
        return code_runs(torch.archs, gpu) != "no"
    if gpu.sm >= 100:
        known_from = "13.0" if gpu.sm == 110 else "12.8"
        if older(case.cuda, known_from) or (torch and older(torch.version, "2.6" if _is_preview(torch) else "2.7")):
            return False
        return True if torch and torch.cuda else None
    return True if 75 <= gpu.sm <= 90 else None


def _no_code(case: Case) -> Iterator[Clue]:
    for hit in case.find(
        "no kernel image is available",
        "cudaerrornokernelimagefordevice",
        "invalid device function",
        "hiperrornobinaryforgpu",
        "hip error: device kernel image is invalid",
        "cuda error: device kernel image is invalid",
        r"fatal: kernel '?\w{1,80}'? is for sm\d",
        r"kernel (?:was )?built for sm_?\d",
        r"fatal: (?:this function is for|flashattention requires building with) sm",
        r"without cute_arch_\w{1,60}_enabled",
        "cutlass[fb]: no kernel found to launch",
        r"hopper/flash_\w{1,30}\.h:\d{1,4}\): invalid argument",
        "arch conditional mma instruction used without targeting",
        "no device code compatible with",
    ):
        sm = case.gpu.sm if case.gpu else None
        if hit[0].startswith("cudaerror:device") and not case.not_nvidia:
            # The code is there, and the driver cannot read it: newer toolkits compress it in another way.
            message = f"the driver cannot read the GPU code of {case.named(case.suspect(hit), 'a kernel')}"
            if older(case.env.hardware.driver or "0", max(catalogue.version_table("drivers").values())):
                yield clue(hit, Weight.LIKELY, "driver-too-old", message, DRIVER_FIX)
                continue
        if hit[0].startswith("cutlass") and (sm or 0) < 100:
            yield from _no_instance(case, hit)
            continue
        hopper = "hopper/flash_" in hit.before(80) + hit[0]
        if hit[0].startswith("hopper") and sm == 90:
            continue
        source = within(hit.after(160), r"^.{0,120}/csrc/")  # some kernels name their file after the error
        package = case.culprit(hit) or (package_in(source[0]) if source else None)
        package = package if package != "triton" else package_in("".join(hit.frames()).replace("triton", ""))
        has_code = torch_has_code(case)
        package = package or case.suspect(hit)
        what = case.named(package, "a compiled extension")
        in_torch = clue(
            hit,
            Weight.LIKELY,
            "torch-lacks-arch",
            f"{case.the_torch} has no code for {case.the_gpu}",
            _other_torch(case),
        )
        in_kernel = clue(
            hit,
            Weight.LIKELY,
            "arch-missing",
            f"{what} was built without code for {case.the_gpu}",
            case.reinstall(package),
        )
        if has_code is False:
            yield in_torch._replace(weight=Weight.ROOT)
        elif hopper and sm != 90:
            # Many packages bundle this kernel, and choose it for every newer GPU.
            message = f"FlashAttention 3's Hopper kernel, in {what}, has no code for {case.the_gpu}"
            fix = in_kernel.finding.fix if package == "xformers" else OTHER_BACKEND
            yield clue(hit, Weight.SURE, "arch-missing", message, fix)
        elif runs_on(case, package) is False:
            yield clue(hit, Weight.SURE, "gpu-unsupported", f"no build of {what} runs on {case.the_gpu}", OTHER_BACKEND)
        elif has_code:
            yield in_kernel._replace(weight=Weight.SURE)
        else:
            decider = "the GPU's name, with torch.cuda.get_arch_list(),"
            # torch's own checks name no source file, and NVIDIA builds its torch for every GPU that it sells.
            own_check = within(hit.around(120), r"\.(?:cuh?|h)\W?\d|in file") or hit[0].startswith("kernel")
            extension = package or own_check or (case.torch and ".nv" in case.torch.version)
            first, second = (in_kernel, in_torch) if extension else (in_torch, in_kernel)
            yield first._replace(decider=decider)
            yield second._replace(weight=Weight.POSSIBLE)
    for hit in case.find(
        "is not compatible with the current pytorch installation",
        "pytorch no longer supports this gpu",
        "minimum and maximum cuda capability supported by this version of pytorch",
        "the minimum cuda capability supported by this library",
        "the ccs this version of pytorch was built for",
        "does not include kernels for this gpu",
        "nvrtc: error: invalid value for --gpu-architecture",
        r"cannot read ~tensilelibrary\w{0,30}\.dat",
    ):
        listed = within(hit.after(), r"supports cuda capabilities ((?:(?:sm|compute)_\d{2,3}a?){1,20})")
        has = f"; it has {listed[1].replace('sm', ' sm').replace('compute', ' compute').strip()}" if listed else ""
        message = f"{case.the_torch} has no code for {case.the_gpu}{has}"
        yield clue(hit, Weight.ROOT, "torch-lacks-arch", message, _other_torch(case))


def _no_instance(case: Case, hit: Hit) -> Iterator[Clue]:
    """The memory-efficient kernel has an instance for every GPU from Maxwell on, but bfloat16 only from Ampere."""
    sm, decider = case.gpu.sm if case.gpu else None, "the GPU's name, with the model's dtype,"
    dtype = clue(hit, Weight.LIKELY, "dtype-unsupported", _no_bfloat16(case), _FLOAT16, decider)
    message = f"the memory-efficient attention has no kernel for {case.the_gpu}"
    if sm and sm < 50:
        yield clue(hit, Weight.SURE, "gpu-unsupported", message, OTHER_BACKEND)
    elif sm and sm >= 80:
        yield clue(hit, Weight.LIKELY, "arch-missing", message, case.reinstall(case.suspect(hit)))
    else:
        yield dtype
        yield clue(hit, Weight.POSSIBLE, "arch-missing", message, OTHER_BACKEND)


def _no_bfloat16(case: Case) -> str:
    return f"the kernel was asked for bfloat16, which needs compute capability 8.0, on {case.the_gpu}"


def _instructions(case: Case) -> Iterator[Clue]:
    """The assembler met an instruction that this GPU lacks."""
    for hit in case.find(r"requires \.target sm_(\d{2,3})"):
        package = case.suspect(hit)
        message = f"{case.named(package, 'the kernel')} uses an instruction of sm_{hit[1]}, which {case.the_gpu} lacks"
        too_old = clue(hit, Weight.LIKELY, "gpu-unsupported", message, OTHER_BACKEND, "a run in float16")
        if "bf16" in hit.before(30) and runs_on(case, package) is not False:
            yield clue(hit, Weight.LIKELY, "dtype-unsupported", _no_bfloat16(case), _FLOAT16, too_old.decider)
            too_old = too_old._replace(weight=Weight.POSSIBLE)
        yield too_old


def _other_torch(case: Case) -> str:
    if case.gpu and case.gpu.vendor == "amd":
        return "Install a ROCm torch built for this GPU, or set HSA_OVERRIDE_GFX_VERSION to a close one that it has."
    return case.other_torch()


def _refused(case: Case) -> Iterator[Clue]:
    """A kernel looked at the GPU and said no."""
    for hit in case.find(
        "only supports? (?:ampere|hopper|blackwell|turing|sm_?\\d\\d|gpus with compute)",
        "unsupported cuda architecture",
        "unsupported compute capability",
        "gpus with compute capability below \\d.\\d are not supported",
        "must be on a cuda device with compute capability",
        "expected is_sm\\d\\d[\\w]{0,30} to be true",
        "needs target feature mai-insts",
        r"sdpa only supports mi\d",
        "one of gpu archs of ~ is invalid",
        "no target compute capabilities",
    ):
        package = case.suspect(hit)
        if not (within(hit[0], "is_sm|cuda|compute|ampere|hopper|blackwell|mi\\d|archs|mai-insts") or case.tied(hit)):
            continue
        if within(hit[0], "^expected is_sm80(?:is_sm90)?to") and (case.gpu is None or 75 <= case.gpu.sm < 90):
            # FlashAttention 1, also inside torch 2.0, checks this only in the backward pass of heads above 64.
            message = f"{case.named(package, 'the kernel')} cannot train heads larger than 64 on {case.the_gpu}"
            yield clue(hit, Weight.SURE, "head-dim-unsupported", message, "Use FlashAttention 2, or a newer torch.")
        elif "ampere" in hit[0] and all(gpu.sm >= 100 for gpu in case.env.hardware.gpus) and case.gpu:
            # Releases from before Blackwell accept only the majors 8 and 9.
            message = f"this build of {case.named(package, 'the kernel')} is older than {case.the_gpu}, and refuses it"
            yield clue(hit, Weight.SURE, "arch-missing", message, case.reinstall(package))
        elif runs_on(case, package) and package == "sageattention" and older(case.version(package), "2.1.1"):
            message = f"{case.named(package)} refuses {case.the_gpu}, which later releases run on"
            yield clue(hit, Weight.SURE, "package-too-old", message, case.reinstall(package))
        elif case.not_nvidia and not within(hit[0], r"mai-insts|archs|mi\d"):
            message = f"this build of {case.named(package, 'the kernel')} is for NVIDIA GPUs, not {case.the_gpu}"
            yield clue(hit, Weight.SURE, "wrong-vendor", message, OTHER_BACKEND)
        else:
            others = [gpu for gpu in case.env.hardware.gpus if runs_on(case, package) and gpu.sm < 80]
            card = f"the {others[0].label}" if others else case.the_gpu
            fix = "Hide that GPU with CUDA_VISIBLE_DEVICES." if others else OTHER_BACKEND
            message = f"{case.named(package, 'the kernel')} checks the compute capability, and refuses {card}"
            yield clue(hit, Weight.SURE, "gpu-unsupported", message, fix)


def _composable_kernel(case: Case) -> Iterator[Clue]:
    for hit in case.find("invalid argument for (?:fmha|batch_prefill)"):
        message = f"the ROCm build of {case.named(case.suspect(hit), 'the kernel')} has no instance for"
        yield clue(
            hit, Weight.LIKELY, "gpu-unsupported", f"{message} {case.the_gpu}", OTHER_BACKEND, "the GPU's gfx name"
        )
        yield clue(hit, Weight.POSSIBLE, "head-dim-unsupported", f"{message} this head size", OTHER_BACKEND)


def _sage_extension(case: Case) -> Iterator[Clue]:
    """SageAttention swallows the import error of each extension, and later blames the GPU."""
    for hit in case.find(r"sm(80|89|90) kernel is not available", r"name '_qattn_sm(80|89|90)' is not defined"):
        sm, what, fix = case.gpu.sm if case.gpu else None, case.named("sageattention"), case.reinstall("sageattention")
        suits = sm is None or {"80": sm >= 80, "89": sm == 89 or sm >= 100, "90": sm == 90}[hit[1]]
        if not suits:
            message = f"the SM{hit[1]} kernel of {what} was chosen, and {case.the_gpu} cannot run it"
            yield clue(hit, Weight.SURE, "gpu-unsupported", message, "Use the plain sage backend, or native.")
            continue
        decider = f"the error of `import sageattention._qattn_sm{hit[1]}`"
        message = f"{what} could not import its _qattn_sm{hit[1]} extension and hid the reason"
        yield clue(hit, Weight.ASIDE, "import-failed", message, fix, decider)
        yield clue(hit, Weight.POSSIBLE, "arch-missing", f"{what} was built without _qattn_sm{hit[1]}", fix, decider)
        yield clue(hit, Weight.POSSIBLE, "torch-mismatch", f"{what} was built for another torch", fix, decider)


def _crashes(case: Case) -> Iterator[Clue]:
    """A crash alone names no cause. One beside a kernel package may."""
    for hit in case.find(
        "unspecified launch failure",
        "an illegal (?:instruction|memory access) was encountered",
        "error: misaligned address",
    ):
        package = case.suspect(hit)
        if package == "sageattention" and case.gpu and (case.version(package) or "2.2.0").startswith("2.2.0"):
            for bad in catalogue.bad_builds():
                on_gpu = any(span.holds(case.gpu.sm) for span in bad.gpus)
                if on_gpu and (bad.cuda_below is None or older(case.cuda, bad.cuda_below)):
                    message = f"the crash fits a sageattention 2.2.0 that {bad.message}"
                    yield clue(hit, Weight.LIKELY, "known-bad-build", message, f"Use the {bad.instead} backend.", CHECK)
        if package in ATTENTION and case.culprit(hit) and runs_on(case, package) is False:
            message = f"{case.named(package)} crashed, and no build of it runs on {case.the_gpu}"
            yield clue(hit, Weight.LIKELY, "gpu-unsupported", message, OTHER_BACKEND)
        elif package in ATTENTION:
            message = f"a GPU kernel crashed, and this build of {case.named(package)} may be at fault"
            fix = f"Try the native backend; if that works, change the build: {case.reinstall(package)}"
            yield clue(hit, Weight.SYMPTOM, "known-bad-build", message, fix)


READERS = (_no_code, _instructions, _refused, _composable_kernel, _sage_extension, _crashes)
