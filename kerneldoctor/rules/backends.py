"""A backend's verdict."""

from __future__ import annotations

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import BackendSpec, HardwareSpec, PackageSpec
from kerneldoctor.model.environment import Environment, Package
from kerneldoctor.model.finding import Finding, Status, Verdict, error, errors, note, unique
from kerneldoctor.model.gpu import Gpu
from kerneldoctor.model.text import listing
from kerneldoctor.model.versions import older
from kerneldoctor.rules import advice, builds, dependencies, machine, needs, triton
from kerneldoctor.rules.hardware import accepts, span_for

# What an install cures by adding something. Any other error in an installed package makes it broken.
ADDABLE = ("package-missing", "dependency-missing", "triton-missing", "torch-missing")


def verdict(env: Environment, name: str) -> Verdict:
    barriers = _diffusers_findings(env, name) or hardware_findings(env, name)
    software = _software_findings(env, name)
    status: Status = "ready"
    if errors(barriers):
        # What is absent does not matter where it could not run anyway; what is installed and faulty still does.
        status, software = "unsupported", [f for f in software if f.code not in (*ADDABLE, "hub-untrusted")]
    elif any(finding.code == "hub-untrusted" for finding in errors(software)):
        status = "untrusted"
    elif errors(software):
        status = "missing" if all(is_absence(env, name, finding) for finding in errors(software)) else "broken"
    leading = {"untrusted": ("hub-untrusted",)}.get(status, ())
    ordered = sorted(
        barriers + software,
        key=lambda f: (f.severity != "error", f.code not in leading, status == "broken" and f.code in ADDABLE),
    )
    others = _other_gpus(env, name, status) if name in catalogue.backends() else []
    return Verdict(name, status, unique([*ordered, *others]))


def is_absence(env: Environment, name: str, finding: Finding) -> bool:
    spec = catalogue.package_of(name)
    package = env.packages.get(spec.name) if spec else None
    # A library that a binary links is not something that an install can add.
    return finding.code in ADDABLE and not (package and any(e.path in finding.message for e in package.extensions))


def _diffusers_findings(env: Environment, name: str) -> list[Finding]:
    if catalogue.is_ours(name):
        return []
    version = env.versions.get("diffusers")
    upgrade = advice.pip(env, "install", "--upgrade", "diffusers")
    if older(version, "0.35") and name != "native":
        return [error("package-too-old", f"diffusers {version} has no attention backends; they came in 0.35", upgrade)]
    if name in env.dispatcher.names:
        return []
    if name in catalogue.builtin_dispatcher().names:
        return [error("package-too-old", f"diffusers {version} has no {name} backend yet", upgrade)]
    return [error("api-drift", f"this diffusers no longer has the {name} backend", advice.own(env, "check"))]


def hardware_findings(env: Environment, name: str) -> list[Finding]:
    spec = catalogue.backends().get(name)
    if spec is None:
        return [note("unknown", f"{name} is newer than this kerneldoctor, so what it needs is unknown")]
    hardware = catalogue.hardware()[spec.hardware]
    if spec.floor == "FLEX" and env.torch and older(env.torch.version, least := builds.floor(env, name)):
        message = f"{name} needs torch {least} or later, and this is {env.torch.version}"
        return [error("torch-too-old", message, advice.another_torch(env, at_least=least))]
    if not (hardware.nvidia or hardware.amd):  # an NPU or TPU, which only its torch plug-in can see
        if spec.package in env.packages:
            return [note("unknown", f"whether the device for {name} is there is unknown")]
        return [error("wrong-vendor", f"{name} needs {hardware.needs}")]
    if env.gpu is None:
        return [] if hardware.cpu else [machine.no_gpu(env)]
    blocker = machine.gpu_blocker(env)
    if blocker and hardware.cpu:
        return [blocker._replace(severity="note", message=f"it runs on the CPU only: {blocker.message}")]
    found = _on_gpu(env, spec, hardware, env.gpu)
    # Another torch cures a blocker and a low CUDA alike; it cannot cure the GPU.
    hopeless = any(finding.code != "cuda-mismatch" for finding in errors(found))
    if hopeless:
        return found
    unmet = needs.unmet(env, name)
    if blocker:  # but no torch cures a driver that the kernel itself is too new for
        return [*(finding for finding in unmet if finding.code == "driver-too-old"), blocker]
    return unmet + found


def _on_gpu(env: Environment, spec: BackendSpec, hardware: HardwareSpec, gpu: Gpu) -> list[Finding]:
    answer = accepts(hardware, gpu, env.python.os)
    if answer == "no":
        code = "gpu-unsupported" if (hardware.amd if gpu.vendor == "amd" else hardware.nvidia) else "wrong-vendor"
        return [error(code, f"{spec.name} needs {hardware.needs}, not the {gpu.label}", "Use another backend.")]
    span, torch = span_for(hardware, gpu, env.python.os), env.torch
    if gpu.vendor == "nvidia" and span and torch and older(torch.cuda, span.cuda):
        message = f"on the {gpu.label}, {spec.name} needs CUDA {span.cuda} or later, and torch has {torch.cuda}"
        return [error("cuda-mismatch", message, advice.another_torch(env, cuda_from=span.cuda))]
    if answer == "unknown":
        message = f"whether {spec.name} runs on the {gpu.label} is unknown; it depends on the build"
        return [note("unknown", message, advice.own(env, "check", spec.name, "--run"))]
    return []


def _other_gpus(env: Environment, name: str, status: Status) -> list[Finding]:
    """A note for each other kind of GPU on which the answer differs."""
    first, notes = env.gpu, []
    for gpu in {gpu.arch: gpu for gpu in env.hardware.gpus if first and gpu.arch != first.arch}.values():
        there = verdict(env._replace(hardware=env.hardware._replace(gpus=(gpu,))), name)
        if there.status != status:
            code, _, why, _ = next(
                iter(errors(there.findings)), Finding("gpu-unsupported", "note", "nothing in its way")
            )
            message = f"on the other GPU, the {gpu.label}, {name} is {there.status}: {why}"
            notes.append(note(code, message, "Choose the GPU with CUDA_VISIBLE_DEVICES."))
    return notes


def _software_findings(env: Environment, name: str) -> list[Finding]:
    found = [] if env.torch else [machine.torch_missing(env)]
    spec = catalogue.package_of(name) or (catalogue.packages()["kernels"] if name in env.dispatcher.hub else None)
    if spec is None:
        if name == "_native_cudnn":
            found += machine.cudnn_findings(env)
        failure = env.failed_trials.get(env.trial_key(name, None))
        return [*found, failure] if failure else found
    fix = ""
    if spec.installable:
        fix = advice.install(env, name)
    elif spec.guide:
        fix = advice.build_guide(env, spec.name)
    package = env.packages.get(spec.name)
    if package is None:
        found.append(error("package-missing", f"{spec.name} is not installed"))
    else:
        found += installed_findings(env, spec, package, name)
    if name in env.dispatcher.hub:
        found += _hub_findings(env, name)
    return [finding if finding.fix or finding.severity == "note" else finding._replace(fix=fix) for finding in found]


def installed_findings(env: Environment, spec: PackageSpec, package: Package, backend: str) -> list[Finding]:
    what = f"{package.name} {package.version}"
    if package.shadowed_by:
        message = f"`import {spec.modules[0]}` finds {package.shadowed_by} instead of the installed {what}"
        return [error("package-clash", message, f"Rename or remove {package.shadowed_by}, or run from another folder.")]
    found = builds.build_findings(env, package, backend)
    if found and found[0].code == "package-too-old":
        return found
    if package.missing_files:
        found.insert(0, error("package-damaged", f"{what} has lost files: {listing(package.missing_files, 3)}"))
    codes = {finding.code for finding in errors(found)}
    found += [item for item in dependencies.requirement_findings(env, package) if item.code not in codes]
    if spec.needs_triton:
        found += triton.for_kernel(env, package.name)
    if spec.name == "kernels" and (conflict := dependencies.kernels_conflict(env)):
        found.append(conflict._replace(fix=""))
    if package.hides:
        message = f"{what} in {package.location} hides another copy: {listing(package.hides)}"
        found.append(Finding("package-clash", "warning", message, "Remove the copy that you do not want."))
    return found


def _hub_findings(env: Environment, name: str) -> list[Finding]:
    kernel = env.hub.get(name)
    if kernel is None:
        return [note("unknown", f"whether {env.dispatcher.hub[name].repo} is trusted and downloaded is unknown")]
    found = list(kernel.findings)
    if kernel.variant is None and not errors(found):
        found.append(error("package-missing", f"{kernel.repo} is not downloaded for this torch and GPU"))
    for dependency in kernel.python_depends:
        if dependency not in env.versions:
            found.append(error("dependency-missing", f"{kernel.repo} needs {dependency}, which is not installed"))
    if older(version := env.versions.get("kernels"), kernel.kernels_floor):
        found.append(error("package-too-old", f"{kernel.repo} needs kernels {kernel.kernels_floor}, not {version}"))
    return found
