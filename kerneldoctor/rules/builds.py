"""One build of a package against this machine. The planner, `inspect` and `check` all judge by this."""

from __future__ import annotations

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment, Package
from kerneldoctor.model.finding import Finding, error
from kerneldoctor.model.gpu import Gpu
from kerneldoctor.model.versions import numbers, older
from kerneldoctor.rules.dependencies import clashes
from kerneldoctor.rules.extensions import arch_findings, load_findings
from kerneldoctor.rules.loading import mark_values
from kerneldoctor.rules.needs import needs_of


def floor(env: Environment, backend: str) -> str | None:
    """The oldest version of its package that will do for this backend."""
    package = catalogue.package_of(backend)
    if needs := needs_of(env, package):
        return needs.version
    if package and package.name == "kernels":
        return "0.12.3" if backend == "flash_4_hub" else "0.12"
    return env.dispatcher.floors.get(getattr(catalogue.backends().get(backend), "floor", None) or "")


def too_old(env: Environment, backend: str, name: str, version: str) -> Finding | None:
    least = floor(env, backend)
    # 2.1.1.dev0 and 2.1.1rc1 come before 2.1.1 for diffusers too.
    early = numbers(version) == numbers(least) and version.lstrip("0123456789.").startswith(("a", "b", "rc", "dev"))
    if least and (older(version, least) or early):
        who = backend if catalogue.is_ours(backend) else "diffusers"
        return error("package-too-old", f"{name} {version} is too old: {who} needs {least} or later")
    return None


def build_findings(env: Environment, package: Package, backend: str | None) -> list[Finding]:
    """These carry no fix where the fix is simply another build; the caller knows how to get one."""
    if backend and (old := too_old(env, backend, package.name, package.version)):
        return [old]
    found = load_findings(env, package, backend)
    if backend and package.drift:
        found.append(error("api-drift", f"{package.name} {package.version} {package.drift}"))
    if env.gpu:
        found += gpu_findings(env, package, backend, env.gpu)
    if backend and (failure := env.failed_trials.get(env.trial_key(backend, package))):
        found.append(failure)
    return found + clashes(env, package)


def gpu_findings(env: Environment, package: Package, backend: str | None, gpu: Gpu) -> list[Finding]:
    what = f"{package.name} {package.version}"
    dispatched = mark_values(package, "dispatches-")
    if backend == "sage" and len(dispatched) > 2 and gpu.arch.replace("_", "") not in dispatched:
        return [error("arch-missing", f"{what} dispatches only on {', '.join(dispatched)}, not on the {gpu.label}")]
    found = arch_findings(env, package, backend, gpu)
    for bad in catalogue.bad_builds():
        applies = bad.mark in package.marks and backend in bad.backends and any(s.holds(gpu.sm) for s in bad.gpus)
        if applies and (bad.cuda_below is None or older(env.torch.cuda if env.torch else None, bad.cuda_below)):
            found.append(error("known-bad-build", f"{what} {bad.message}; {bad.instead} avoids that path"))
    return found
