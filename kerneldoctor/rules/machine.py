"""Can this torch use this GPU? What is wrong here blocks every GPU backend, so it is said first."""

from __future__ import annotations

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import Needs, PackageSpec
from kerneldoctor.core.environment import SOME_AMD, Environment, Gpu, Hardware, Torch
from kerneldoctor.core.finding import Finding, error, note, warning
from kerneldoctor.core.text import listing
from kerneldoctor.core.versions import minor, numbers, older
from kerneldoctor.rules import apps, fixes, multigpu
from kerneldoctor.rules.hardware import code_runs, driver_floor, driver_lacks
from kerneldoctor.rules.requirements import bound, declared_by

_ASSUME = "To check for another machine, name its GPU with --gpu."


def no_gpu(env: Environment) -> Finding:
    """Why no GPU is visible."""
    hardware = env.hardware
    if hardware.driver_fault:
        message = f"the NVIDIA driver is installed, but {hardware.driver_fault}"
        return error("no-gpu", message, "Reboot or reinstall the driver; nvidia-smi must work first.")
    if hardware.hidden_by:
        return error("no-gpu", f"{hardware.hidden_by} hides every GPU", fixes.unset(env.python, hardware.hidden_by))
    if _lacks_kfd(env):
        message = "no NVIDIA GPU is visible. On this system, an AMD GPU shows only with a ROCm torch"
        return error("no-gpu", message, "If you have an AMD GPU, name it with --gpu.")
    return error("no-gpu", "no NVIDIA or AMD GPU is visible", _ASSUME)


def _lacks_kfd(env: Environment) -> bool:
    return env.python.os == "windows" or env.hardware.wsl


def with_rocm_gpu(env: Environment) -> Environment:
    """Windows and WSL have no KFD to ask, so there a ROCm torch is the sign of an AMD GPU."""
    torch, hardware = env.torch, env.hardware
    seen = any(gpu.assumed or gpu.vendor == "amd" for gpu in hardware.gpus)
    if seen or hardware.hidden_by or not (torch and torch.hip and _lacks_kfd(env)):
        return env
    gpu = Gpu("AMD GPU of unknown model", SOME_AMD)
    if torch.archs and len(torch.archs) == 1:
        gpu = Gpu(torch.archs[0], torch.archs[0])
    return env._replace(hardware=Hardware((gpu,), origin="the ROCm torch", wsl=hardware.wsl))


def torch_missing(env: Environment) -> Finding:
    """The error for an environment with no torch."""
    message = "torch is not installed, and every kernel needs it"
    if not env.python.foreign:
        message += ". If your models run in another environment, name it with --python"
    return error("torch-missing", message, fixes.another_torch(env))


@multigpu.per_gpu(multigpu.first)
def gpu_blocker(env: Environment) -> Finding | None:
    """The one reason why the installed torch cannot use the GPU that is there."""
    gpu, torch = env.gpu, env.torch
    if gpu is None or torch is None:
        return None
    if torch.cpu_only:
        message = f"torch {torch.version} is a CPU-only build, so it cannot use the {gpu.label}"
        return error("torch-cpu-only", message, fixes.another_torch(env))
    toolkits = {"nvidia": torch.cuda, "amd": torch.hip, "intel": torch.xpu}
    made_for = next((vendor for vendor, version in toolkits.items() if version), gpu.vendor)
    if made_for != gpu.vendor:
        message = f"torch {torch.version} is built for {made_for.upper()} GPUs, and this is a {gpu.label}"
        return error("wrong-vendor", message, fixes.another_torch(env))
    return _driver_too_old(env, torch) or _lacks_arch(env, torch, gpu)


def can_jit(env: Environment, cuda: str | None = None) -> bool:
    """A driver compiles PTX only from a toolkit that is no newer than itself: torch's, unless `cuda` is given."""
    return not older(env.hardware.driver_cuda, cuda or (env.torch.cuda if env.torch else None))


def _driver_label(env: Environment) -> str:
    """The driver, as a message names it."""
    hardware = env.hardware
    return " ".join(filter(None, [hardware.driver, hardware.driver_cuda and f"(up to CUDA {hardware.driver_cuda})"]))


def _driver_too_old(env: Environment, torch: Torch) -> Finding | None:
    if not driver_lacks(env.hardware, torch.cuda):
        return None
    floor, major = driver_floor(torch.cuda), numbers(torch.cuda)[0]
    message = f"torch {torch.version} needs a driver for CUDA {major}, and this one is {_driver_label(env)}"
    hint = f". Driver {floor} or later would work" if floor else ""
    return error("driver-too-old", message + hint, fixes.another_torch(env))


def _lacks_arch(env: Environment, torch: Torch, gpu: Gpu) -> Finding | None:
    if code_runs(torch.archs, gpu, jit=can_jit(env)) != "no":
        return None
    message = f"torch {torch.version} has no code for the {gpu.label}; it has {listing(torch.archs or (), 12)}"
    if gpu.vendor == "amd":
        fix = "Install a ROCm torch built for this GPU, or set HSA_OVERRIDE_GFX_VERSION to a similar GPU in that list."
        return error("torch-lacks-arch", message, fixes.rebuild_torch(env) or fix)
    return error("torch-lacks-arch", message, fixes.another_torch(env))


def cudnn_findings(env: Environment) -> list[Finding]:
    """Will torch load the cuDNN that it was built with?"""
    torch, libraries = env.torch, env.libraries
    if torch is None or not torch.cuda:
        return []
    found = []
    name = f"nvidia-cudnn-cu{numbers(torch.cuda)[0]}"
    declared = declared_by(env, "torch")
    wanted = next((pin[1] for item in declared if item.name == name and (pin := bound(item, "=="))), None)
    repair = fixes.pip(env, "install", "--force-reinstall", "--no-deps", f"{name}=={wanted}" if wanted else name)
    if wanted and libraries.cudnn and numbers(libraries.cudnn, 2) != numbers(wanted, 2):
        message = f"torch {torch.version} was built with cuDNN {wanted}, and {libraries.cudnn} is installed"
        newer = older(wanted, libraries.cudnn) and numbers(wanted)[0] == numbers(libraries.cudnn)[0]
        found.append((note if newer else error)("cudnn-mismatch", message, repair))
    others = [other for other in env.packages if other.startswith("nvidia-cudnn") and other != name]
    if wanted and others:
        message = f"{others[0]} and {name} write the same files, so torch may get a cuDNN for another CUDA"
        found.append(warning("cudnn-mismatch", message, repair))
    shadow = libraries.cudnn_shadow_version
    if libraries.cudnn_shadow and not (shadow and numbers(shadow, 2) >= numbers(libraries.cudnn, 2)):
        message = (
            f"LD_LIBRARY_PATH puts cuDNN {shadow or 'of an unknown version'} in {libraries.cudnn_shadow}, "
            f"so it may load instead of torch's own {libraries.cudnn}"
        )
        fix = f"Take {libraries.cudnn_shadow} out of LD_LIBRARY_PATH."
        # Not an error: which copy wins depends on the RPATH of each of cuDNN's parts.
        found.append(warning("cudnn-mismatch", message, fix))
    return found


def machine_findings(env: Environment) -> list[Finding]:
    """What holds for the machine as a whole, root causes first."""
    found = []
    if env.interrupted_install:
        message = "an install was interrupted or is still running, so a kernel package may be missing"
        found.append(warning("install-interrupted", message, fixes.own(env, "undo")))
    torch = env.torch
    if torch is None:
        found.append(torch_missing(env))
    if env.gpu is None:
        found.append(no_gpu(env) if env.hardware.driver_fault else no_gpu(env)._replace(severity="note"))
    elif env.gpu.arch == SOME_AMD:
        message = "torch is built for ROCm, but the model of the AMD GPU is unknown"
        found.append(note("unknown", message, "Name it with --gpu, such as 'RX 7900 XTX'."))
    blocker = gpu_blocker(env)
    if blocker:
        found.append(blocker)
    elif torch and env.gpu and not can_jit(env):
        message = (
            f"the driver supports CUDA {env.hardware.driver_cuda} and torch has {torch.cuda}: "
            "that works, except for kernels that ship only PTX"
        )
        found.append(note("driver-too-old", message))
    if torch:
        found += _torch_findings(env, torch)
    if not env.hardware.order_known:
        message = "these GPUs differ and their order is unknown, so the newest is assumed to be first"
        found.append(note("unknown", message, "Set CUDA_DEVICE_ORDER=PCI_BUS_ID to make the order known."))
    return found + cudnn_findings(env)


def _torch_findings(env: Environment, torch: Torch) -> list[Finding]:
    found = []
    if apps.dispatches(env) and older(torch.version, catalogue.floor("torch")):
        message = f"diffusers' attention dispatcher uses torch.library.custom_op, which torch {torch.version} lacks"
        found.append(warning("torch-too-old", message, fixes.another_torch(env, at_least=catalogue.floor("torch"))))
    if env.libraries.missing:
        message = f"torch needs {listing(env.libraries.missing)}, which the loader cannot find"
        found.append(warning("dependency-missing", message, fixes.another_torch(env, or_same=True)))
    newest = [*catalogue.torch_releases()][-1]
    if older(newest, minor(torch.version)):
        message = f"torch {torch.version} is newer than this kerneldoctor, which knows torch up to {newest}"
        found.append(note("unknown", message, "Upgrade kerneldoctor."))
    return found


# What a package asks of the machine without declaring it. This is judged before anything is downloaded.


def needs_of(env: Environment, package: PackageSpec | None) -> Needs | None:
    """Its needs on this vendor's GPUs. With no GPU, those on NVIDIA's."""
    vendor = env.gpu.vendor if env.gpu else "nvidia"
    return package.needs.get(vendor) if package else None


def unmet_needs(env: Environment, backend: str) -> list[Finding]:
    """The floors of driver, torch and ROCm that this machine is below."""
    needs, torch, found = needs_of(env, catalogue.package_of(backend)), env.torch, []
    if needs is None:
        return []
    if needs.cuda and driver_lacks(env.hardware, needs.cuda):
        least = driver_floor(needs.cuda)
        message = (
            f"{backend} is built with CUDA {needs.cuda}, which needs driver {least} or later, "
            f"and this one is {_driver_label(env)}"
        )
        found.append(error("driver-too-old", message, f"Update the NVIDIA driver to {least} or later."))
    if torch and older(torch.version, needs.torch):
        message = f"{backend} needs torch {needs.torch} or later, and this is {torch.version}"
        found.append(error("torch-too-old", message, fixes.another_torch(env, at_least=needs.torch)))
    elif torch and needs.rocm and older(torch.hip, needs.rocm):
        message = f"{backend} links ROCm {numbers(needs.rocm)[0]}, and torch {torch.version} has ROCm {torch.hip}"
        found.append(error("cuda-mismatch", message, fixes.another_torch(env, rocm_from=needs.rocm)))
    return found
