"""Would this wheel work here? The judgement of `inspect`, from the same rules as a backend's verdict."""

from __future__ import annotations

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment, Package
from kerneldoctor.model.finding import Command, Finding, errors, note
from kerneldoctor.rules import advice, builds, requirements, triton
from kerneldoctor.rules.backends import hardware_findings
from kerneldoctor.rules.machine import gpu_blocker, torch_missing


def wheel_findings(env: Environment, package: Package, versions: requirements.Versions) -> list[Finding]:
    """About the machine, the build and its requirements."""
    backend = catalogue.usual_backend(package.name)
    found = _machine_findings(env, package, backend) + builds.build_findings(env, package, backend)
    if (
        package.name in catalogue.packages()
        and catalogue.packages()[package.name].needs_triton
        and not triton.installed(env)
    ):
        found.append(triton.missing(env, package.name)._replace(severity="note"))
    codes = {finding.code for finding in found}
    for finding in requirements.of_wheel(env, package, versions):
        if finding.code != "torch-mismatch" or finding.code not in codes:
            found.append(finding)
    return found


def another_build(env: Environment, package: Package) -> str:
    """The fix for a wheel that does not fit."""
    backend = catalogue.usual_backend(package.name)
    if backend is None:
        return "Use a build for this torch, CUDA and GPU."
    if env.gpu and errors(hardware_findings(env, backend)):  # no build of it would do
        return advice.own(env, "install")
    return advice.install(env, backend)


def to_install(env: Environment, package: Package, path: str) -> Command | None:
    """The next step for a wheel that fits, if it is a kernel's and is not the installed build."""
    spec, installed = catalogue.packages().get(package.name), env.packages.get(package.name)
    if not (spec and spec.installable and catalogue.usual_backend(spec.name) and env.gpu):
        return None
    return None if installed and installed.build == package.build else advice.own(env, "install", path)


def _machine_findings(env: Environment, package: Package, backend: str | None) -> list[Finding]:
    if env.torch is None and (backend or any(extension.torch_symbols for extension in package.extensions)):
        return [torch_missing(env)]
    if not backend and all(extension.gpu_code == () for extension in package.extensions):
        return []
    if env.gpu is None:
        return [note("no-gpu", "no GPU is visible, so its GPU code was not judged", "Name one with --gpu.")]
    if backend:
        return hardware_findings(env, backend)
    blocker = gpu_blocker(env)
    return [blocker] if blocker else []
