"""Errors that fit several causes, where the facts say which."""

from __future__ import annotations

from collections.abc import Iterator

from kerneldoctor import catalogue
from kerneldoctor.core.versions import canonical, older
from kerneldoctor.explainer.case import Case, package_in
from kerneldoctor.explainer.facts.machine import in_group
from kerneldoctor.explainer.search import within
from kerneldoctor.explainer.sighting import Clue, Sighting, Weight
from kerneldoctor.rules import builds
from kerneldoctor.rules.hardware import code_runs


def no_gpu_code(seen: Sighting) -> Iterator[Clue]:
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


def kernels_conflict(seen: Sighting) -> Iterator[Clue]:
    """The rules already object to this `kernels`, and say more than the error does."""
    finding = builds.kernels_conflict(seen.case.env)
    if finding:
        yield Clue(finding, Weight.SURE, seen.hit.at, None, "")


def backend_not_usable(seen: Sighting) -> Iterator[Clue]:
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
