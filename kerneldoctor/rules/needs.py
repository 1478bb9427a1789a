"""What a package asks of the machine without declaring it. This is judged before anything is downloaded."""

from __future__ import annotations

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import Needs, PackageSpec
from kerneldoctor.model.environment import Environment
from kerneldoctor.model.finding import Finding, error
from kerneldoctor.model.versions import numbers, older
from kerneldoctor.rules import advice, machine
from kerneldoctor.rules.hardware import driver_floor, driver_lacks


def needs_of(env: Environment, package: PackageSpec | None) -> Needs | None:
    """Its needs on this maker's GPUs. With no GPU, those on NVIDIA's."""
    vendor = env.gpu.vendor if env.gpu else "nvidia"
    return package.needs.get(vendor) if package else None


def unmet(env: Environment, backend: str) -> list[Finding]:
    """The floors of driver, torch and ROCm that this machine is below."""
    needs, torch, found = needs_of(env, catalogue.package_of(backend)), env.torch, []
    if needs is None:
        return []
    if needs.cuda and driver_lacks(env.hardware, needs.cuda):
        least = driver_floor(needs.cuda)
        message = (
            f"{backend} is built with CUDA {needs.cuda}, which needs driver {least} or later, "
            f"and this one is {machine.driver_label(env)}"
        )
        found.append(error("driver-too-old", message, f"Update the NVIDIA driver to {least} or later."))
    if torch and older(torch.version, needs.torch):
        message = f"{backend} needs torch {needs.torch} or later, and this is {torch.version}"
        found.append(error("torch-too-old", message, advice.another_torch(env, at_least=needs.torch)))
    elif torch and needs.rocm and older(torch.hip, needs.rocm):
        message = f"{backend} links ROCm {numbers(needs.rocm)[0]}, and torch {torch.version} has ROCm {torch.hip}"
        found.append(error("cuda-mismatch", message, advice.another_torch(env, rocm_from=needs.rocm)))
    return found
