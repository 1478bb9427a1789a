"""A backend by itself: its hardware, its package, and its Hub kernel."""

from __future__ import annotations

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import BackendSpec, HardwareSpec, PackageSpec
from kerneldoctor.core.environment import Environment, Gpu, Package
from kerneldoctor.core.finding import Finding, Status, Subject, Verdict, error, errors, note, unique
from kerneldoctor.core.text import listing
from kerneldoctor.core.versions import older
from kerneldoctor.rules import addons, apps, builds, fixes, machine, multigpu, ranking, triton
from kerneldoctor.rules.hardware import accepts, least_cuda

# What an install fixes by adding something. Any other error in an installed package makes it broken.
_ADDABLE = ("package-missing", "dependency-missing", "triton-missing", "triton-toolchain", "torch-missing")


def shadowed(package: Package, module: str) -> Finding:
    """The error for a package that has a `shadowed_by`."""
    message = f"`import {module}` finds {package.shadowed_by} instead of the installed {Subject.of(package).label}"
    return error("package-clash", message, f"Rename or remove {package.shadowed_by}.")


def denied(package: Package, module: str) -> list[Finding]:
    """About the files that this user may not read. Only the module's own is surely needed."""
    if not package.denied_files:
        return []
    subject, stem = Subject.of(package), module.replace(".", "/")
    predicate = f"has files that this user may not read: {listing(package.denied_files, 3)}"
    fix = f"Ask their owner to make them readable. They are in {package.checkout or package.location}."
    if {f"{stem}/__init__.py", f"{stem}.py"} & set(package.denied_files):
        return [subject.error("import-failed", predicate, fix)]
    return [subject.warning("unknown", f"{predicate}; its import fails if it needs them", fix)]


def of_library(env: Environment, package: Package) -> Finding | None:
    """Why torch, or a library that models come from, does not import. Only files that it surely needs are listed."""
    label, place = Subject.of(package).label, package.checkout or package.location
    if package.denied_files:
        message = f"{label} is installed, but this user may not read {listing(package.denied_files, 3)} in {place}"
        how = "" if env.python.os == "windows" else " (chmod -R a+rX)"
        fix = f"Ask the owner of {place} to make {package.name} readable{how}."
        return error("import-failed", message, fix)
    if not package.missing_files:
        return None
    if package.checkout:
        message = f"the torch in {place} has not been built: it has no {listing(package.missing_files)}"
        return error("import-failed", message, fixes.rebuild_torch(env) or "")
    message = f"{label} has lost files: {listing(package.missing_files)}"
    return error("package-damaged", message, addons.reinstallation(env, package))


def torch_fault(env: Environment) -> Finding | None:
    """`of_library` for torch. While there is one, what its build is cannot be told."""
    return of_library(env, env.packages["torch"]) if "torch" in env.packages else None


def is_out_of_reach(package: Package, module: str) -> bool:
    """Does another file hide it, or is it unreadable?"""
    return bool(package.shadowed_by or errors(denied(package, module)))


def own_verdict(env: Environment, name: str) -> Verdict:
    """By the backend's hardware and packages alone. `status.verdict` adds the rest of the environment."""
    return _judge(served(env, name), name)


@multigpu.per_gpu(multigpu.verdict)
def _judge(env: Environment, name: str) -> Verdict:
    barriers = _diffusers_findings(env, name) or hardware_findings(env, name)
    software = _software_findings(env, name)
    status = _status(errors(barriers), errors(software))
    if status == "broken" and _came_later(env, name):
        status = "missing"
    if status == "ready" and name not in catalogue.backends():
        passed = env.failed_trials.get(env.pass_key(name))
        if passed and passed.severity == "note":
            barriers = [passed]
        else:
            status = "unknown"
            barriers = [finding._replace(fix=fixes.selftest(env, name)) for finding in barriers]
    if status == "unsupported":
        # What is absent does not matter where it could not run anyway; what is installed and faulty still does.
        software = [finding for finding in software if finding.code not in (*_ADDABLE, "hub-untrusted")]
        other_fix = errors(barriers)[0].fix
        software = [item._replace(fix=other_fix) if fixes.installs(env, item, name) else item for item in software]

    def place(finding: Finding) -> tuple[bool, bool]:
        """Errors first, and among them those that gave the status."""
        if status == "untrusted":
            return finding.severity != "error", finding.code != "hub-untrusted"
        return finding.severity != "error", status == "broken" and finding.code in _ADDABLE

    others = _other_gpus(env, name, status) if name in catalogue.backends() else []
    return Verdict(name, status, unique([*sorted(barriers + software, key=place), *others]))


def served(env: Environment, name: str) -> Environment:
    """With only the GPUs that a build of this backend must fit: all of them, unless each may have its own kernel.

    Even then a wheel must fit every GPU that the backend takes, as it would be broken there. A Hub kernel is only
    absent where it does not fit, so it need serve just the GPUs that it is listed for.
    """
    if not (env.several_gpus and env.hardware.shared_out):
        return env
    able = [gpu for gpu in env.hardware.gpus if not errors(hardware_findings(env.on(gpu), name))]
    if name in env.dispatcher.hub:
        able = [gpu for gpu in able if name in ranking.listed(env.on(gpu))] or able
    return env.on(*able) if able else env


def _status(barriers: list[Finding], faults: list[Finding]) -> Status:
    if barriers:
        return "unsupported"
    if any(fault.code == "hub-untrusted" for fault in faults):
        return "untrusted"
    if not faults:
        return "ready"
    return "missing" if all(map(is_absence, faults)) else "broken"


def _came_later(env: Environment, name: str) -> bool:
    """Is it a variant that a release which serves the app does not have yet?"""
    spec = catalogue.package_of(name)
    package = env.packages.get(spec.name) if spec else None
    usual = catalogue.usual_backend(package.name) if package else None
    if package is None or usual is None or builds.too_old(env, usual, package.name, package.version):
        return False
    return builds.too_old(env, name, package.name, package.version) is not None


def is_absence(finding: Finding) -> bool:
    """Would adding a package fix it? A library that a binary links is not something that an install can add."""
    return finding.code in _ADDABLE and finding.facts.path is None


def _diffusers_findings(env: Environment, name: str) -> list[Finding]:
    if catalogue.is_ours(name) or not apps.dispatches(env):
        return []
    version = env.versions.get("diffusers")
    upgrade = fixes.pip(env, "install", "--upgrade", "diffusers")
    checkout = env.packages["diffusers"].checkout if "diffusers" in env.packages else None
    if checkout:  # pip would replace the user's own work, or leave it in the way
        upgrade = f"Update the diffusers in {checkout}. Python imports that copy."
    least = catalogue.floor("diffusers")
    if older(version, least) and name != "native":
        message = f"diffusers {version} has no attention backends; they need {least} or later"
        message += ". If your program calls the kernel without diffusers, name it with --app"
        return [error("package-too-old", message, upgrade)]
    if name in env.dispatcher.names:
        return []
    if name in catalogue.builtin_dispatcher().names:
        return [error("package-too-old", f"diffusers {version} has no {name} backend yet", upgrade)]
    return [error("api-drift", f"this diffusers no longer has the {name} backend", instead(env, name))]


@multigpu.per_gpu(multigpu.findings)
def hardware_findings(env: Environment, name: str) -> list[Finding]:
    """What the GPU, its driver and this torch have against the backend, whichever build of it is used."""
    spec = catalogue.backends().get(name)
    if spec is None:
        return [note("unknown", f"{name} is newer than this kerneldoctor, so its requirements are unknown")]
    # An old generation that is refused anyway will be replaced, so it does not decide.
    version = env.versions.get(spec.package or "")
    hardware = catalogue.hardware_of(name, None if older(version, builds.floor(env, name)) else version)
    least = builds.floor(env, name)
    if spec.package is None and env.torch and older(env.torch.version, least):
        message = f"{name} needs torch {least} or later, and this is {env.torch.version}"
        return [error("torch-too-old", message, fixes.another_torch(env, at_least=least))]
    if not (hardware.nvidia or hardware.amd):  # an NPU or TPU, which only its torch plug-in can see
        if spec.package in env.packages:
            return [note("unknown", f"cannot tell if this machine has the device for {name}")]
        return [error("wrong-vendor", f"{name} needs {hardware.needs}")]
    if env.gpu is None:
        return [] if hardware.cpu else [machine.no_gpu(env)]
    blocker = machine.gpu_blocker(env)
    if blocker and hardware.cpu:
        return [
            blocker._replace(severity="note", message=f"it runs on the CPU only: {blocker.message}").about(
                cause=blocker
            )
        ]
    found = _on_gpu(env, spec, hardware, env.gpu)
    # Another torch fixes a blocker and a low CUDA alike; it cannot change the GPU.
    hopeless = any(finding.code != "cuda-mismatch" for finding in errors(found))
    if hopeless:
        return found
    unmet = machine.unmet_needs(env, name)
    if blocker:  # but no torch fixes a driver that the kernel itself is too new for
        return [*(finding for finding in unmet if finding.code == "driver-too-old"), blocker]
    return unmet + found


def _on_gpu(env: Environment, spec: BackendSpec, hardware: HardwareSpec, gpu: Gpu) -> list[Finding]:
    answer = accepts(hardware, gpu, env.python.os)
    if answer == "no":
        of_this_maker = hardware.amd if gpu.vendor == "amd" else hardware.nvidia
        code = "gpu-unsupported" if of_this_maker else "wrong-vendor"
        return [error(code, f"{spec.name} needs {hardware.needs}, not the {gpu.label}", instead(env, spec.name))]
    least, torch = least_cuda(hardware, gpu, env.python.os), env.torch
    if torch and older(torch.cuda, least):
        message = f"on the {gpu.label}, {spec.name} needs CUDA {least} or later, and torch has {torch.cuda}"
        return [error("cuda-mismatch", message, fixes.another_torch(env, cuda_from=least))]
    if answer == "unknown":
        message = f"cannot tell if {spec.name} runs on the {gpu.label}: that depends on the build"
        return [note("unknown", message, fixes.selftest(env, spec.name))]
    return []


def instead(env: Environment, name: str) -> str:
    """What to use in place of this backend: a kernel that this GPU and app can run, or else native attention."""
    for other in ranking.listed(env):
        refused = env.gpu and accepts(catalogue.hardware_of(other, None), env.gpu, env.python.os) == "no"
        if other == name or refused or other in env.passed_over:
            continue
        status = own_verdict(env, other).status
        if status == "ready":
            return f"Use {other}, which is ready here."
        if status == "missing" and not triton.header_users(env, [other]):
            return fixes.install(env, other)
    return apps.spec(env).to_native or "Use the native backend."


def _other_gpus(env: Environment, name: str, status: Status) -> list[Finding]:
    """A note for each other kind of GPU on which the answer differs."""
    notes = []
    for gpu in env.hardware.other_kinds:
        there = own_verdict(env._replace(hardware=env.hardware._replace(gpus=(gpu,))), name)
        if there.status != status:
            cause = next(iter(errors(there.findings)), note("gpu-unsupported", "no problem was found"))
            message = f"on the other GPU, the {gpu.label}, {name} is {there.status}: {cause.message}"
            notes.append(note(cause.code, message, "Choose the GPU with CUDA_VISIBLE_DEVICES.").about(cause=cause))
    return notes


def _software_findings(env: Environment, name: str) -> list[Finding]:
    found = [] if env.torch else [machine.torch_missing(env)]
    spec = catalogue.package_of(name) or (catalogue.packages()["kernels"] if name in env.dispatcher.hub else None)
    if spec is None:
        if name == "_native_cudnn":
            found += machine.cudnn_findings(env)
        failure = env.failed_trials.get(env.result_key(name, None))
        return [*found, builds.remembered(env, name, failure)] if failure else found
    fix = ""
    if spec.installable:
        fix = fixes.install(env, name)
    elif spec.guide:
        fix = fixes.build_guide(env, spec.name)
    found += triton.headers_lacking(env, [name])
    package = env.packages.get(spec.name)
    if package is None:
        found.append(error("package-missing", f"{spec.name} is not installed"))
    else:
        found += installed_findings(env, spec, package, name)
    if name in env.dispatcher.hub:
        found += _hub_findings(env, name)
    # For a mere warning, an install would answer that all is well.
    return [finding if finding.fix or finding.severity != "error" else finding._replace(fix=fix) for finding in found]


def installed_findings(env: Environment, spec: PackageSpec, package: Package, backend: str) -> list[Finding]:
    """What is wrong with this installed package, for this backend."""
    env = served(env, backend)
    subject = Subject.of(package)
    if package.shadowed_by:
        return [shadowed(package, spec.modules[0])]
    found = builds.build_findings(env, package, backend)
    if found and found[0].code == "package-too-old":
        return found
    if package.missing_files:
        where = f" from its checkout {package.checkout}" if package.checkout else ""
        found.insert(0, subject.error("package-damaged", f"has lost files{where}: {listing(package.missing_files, 3)}"))
    found += denied(package, spec.modules[0])
    if not errors(found):  # else the files already tell why it does not load
        found += builds.failed_load(env, package, backend)
    codes = {finding.code for finding in errors(found)}
    found += [item for item in builds.of_installed(env, package) if item.code not in codes]
    if spec.needs_triton:
        found += triton.for_kernel(env, package.name)
    if spec.name == "kernels" and (conflict := builds.kernels_conflict(env)):
        found.append(conflict._replace(fix=""))
    if spec.name == "kernels" and env.app.name == "transformers" and (unused := builds.kernels_out_of_range(env)):
        found.append(unused)
    if package.hides:
        predicate = f"in {package.location} hides another copy: {listing(package.hides)}"
        found.append(subject.warning("package-clash", predicate, "Remove the copy that you do not want."))
    return found


def _hub_findings(env: Environment, name: str) -> list[Finding]:
    kernel = env.hub.get(name)
    if kernel is None:
        return [note("unknown", f"cannot tell if {env.dispatcher.hub[name].repo} is trusted and downloaded")]
    found = list(kernel.findings)
    if kernel.variant is None and not errors(found):
        found.append(error("package-missing", f"{kernel.repo} is not downloaded for this torch and GPU"))
    for dependency in kernel.python_depends:
        if dependency not in env.versions:
            found.append(error("dependency-missing", f"{kernel.repo} needs {dependency}, which is not installed"))
    version = env.versions.get("kernels")
    if older(version, kernel.kernels_floor):
        found.append(error("package-too-old", f"{kernel.repo} needs kernels {kernel.kernels_floor}, not {version}"))
    return found
