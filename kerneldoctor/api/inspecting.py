"""`inspect`: will this wheel work here?"""

from __future__ import annotations

import os

from kerneldoctor import catalogue
from kerneldoctor.errors import KernelDoctorError, bad_input
from kerneldoctor.model.environment import Environment, Package
from kerneldoctor.model.finding import Finding, error, errors, note, unique, warning
from kerneldoctor.model.report import InspectReport
from kerneldoctor.planner.names import parse_name
from kerneldoctor.planner.shortlist import platform_fault
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import advice, builds, triton
from kerneldoctor.rules.backends import hardware_findings
from kerneldoctor.rules.machine import gpu_blocker, torch_missing
from kerneldoctor.rules.ranges import allows, applying
from kerneldoctor.sources.wheelfile import bad_wheel, read_wheel
from kerneldoctor.system import settings
from kerneldoctor.workflow.looking import look


def inspect(
    wheel: settings.StrPath, *, python: settings.StrPath | None = None, gpu: str | None = None
) -> InspectReport:
    """Judge any wheel by its content, without installing or loading it."""
    path = os.fspath(wheel)
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise bad_input(f"there is no readable file at {path!r}")
    machine = look(settings.load(python, gpu))
    env, filename = machine.env, os.path.basename(path)
    try:
        package, requires_python = read_wheel(path, machine, always_binaries=True)
    except KernelDoctorError as exc:
        return InspectReport(False, exc.findings)
    except OSError as exc:
        raise bad_input(f"{path} cannot be unpacked into the temporary folder: {exc.strerror}") from exc
    found = []
    if (name := parse_name(filename)) is None or name.name != package.name:
        fix = f"Rename it to {package.name.replace('-', '_')}-{package.version}-PYTHON-ABI-PLATFORM.whl."
        found.append(bad_wheel(f"pip will refuse the file name {filename!r}").finding._replace(fix=fix))
    if fault := platform_fault(filename, requires_python, env.python):
        found.append(fault)
    # A kernel's wheel is judged for the backend that most people want of it.
    backend = next((spec.name for spec in catalogue.backends().values() if spec.package == package.name), None)
    backend = None if package.name == "kernels" else backend
    found += _machine(env, package, backend) + builds.build_findings(env, package, backend)
    codes = {finding.code for finding in found}
    found += [f for f in _requirements(machine, package) if f.code != "torch-mismatch" or f.code not in codes]
    fix = advice.install(env, backend) if backend else "Use a build for this torch, CUDA and GPU."
    found = [f._replace(fix=fix) if f.severity == "error" and not f.fix else f for f in found]
    return InspectReport(not errors(found), unique(sorted(found, key=lambda f: f.severity != "error")), package)


def _machine(env: Environment, package: Package, backend: str | None) -> list[Finding]:
    if env.torch is None and (backend or any(extension.torch_symbols for extension in package.extensions)):
        return [torch_missing(env)]
    if not backend and all(extension.gpu_code == () for extension in package.extensions):
        return []
    if env.gpu is None:
        return [note("no-gpu", "no GPU is visible, so its GPU code was not judged", "Name one with --gpu.")]
    return hardware_findings(env, backend) if backend else list(filter(None, [gpu_blocker(env)]))


def _requirements(machine: Machine, package: Package) -> list[Finding]:
    env, found = machine.env, []
    spec = catalogue.packages().get(package.name)
    if spec and spec.needs_triton and not triton.installed(env):
        found.append(triton.missing(env, package.name)._replace(severity="note"))
    for item in applying(package.requires, env.python):
        have = (
            (env.torch.version if env.torch else None) if item.name == "torch" else machine.installed_version(item.name)
        )
        empty = catalogue.version_table("placeholders").get(item.name)
        if empty and have in (None, empty):
            message = f"it needs {item}, and PyPI's {item.name} {empty} is an empty placeholder; PyTorch's index has it"
            found.append((error if have else warning)("dependency-missing", message))
        elif have is None:
            found.append(note("dependency-missing", f"it needs {item}, which can be added"))
        elif not allows(item.specifier, have):
            code = "torch-mismatch" if item.name == "torch" else "dependency-conflict"
            found.append(error(code, f"it asks for {item}, and {have} is installed"))
    return found
