"""One build of a package against this machine. The planner, `inspect` and `check` all judge by this."""

from __future__ import annotations

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Environment, Gpu, Package
from kerneldoctor.core.finding import Finding
from kerneldoctor.core.versions import numbers, older
from kerneldoctor.rules import apps, fixes, fleet
from kerneldoctor.rules.binaries import arch_findings, load_findings, mark_values
from kerneldoctor.rules.fixes import Subject
from kerneldoctor.rules.machine import needs_of
from kerneldoctor.rules.requirements import clashes


def floor(env: Environment, backend: str) -> str | None:
    """The oldest version of its package, or of torch if it has none, that will do for this backend in this app."""
    spec, package = catalogue.backends().get(backend), catalogue.package_of(backend)
    needs = needs_of(env, package)
    if needs:
        return max(needs.version, (spec and spec.version_floor) or "0", key=numbers)
    floors = [spec.version_floor, apps.floors(env).get(spec.floor or "")] if spec else []
    if package and package.name == "kernels":
        floors.append(catalogue.floor("kernels"))
    return max(filter(None, floors), key=numbers, default=None)


def too_old(env: Environment, backend: str, name: str, version: str) -> Finding | None:
    """The error for a version of its package that is below the backend's floor."""
    least = floor(env, backend)
    # 2.1.1.dev0 and 2.1.1rc1 come before 2.1.1 for diffusers too.
    early = numbers(version) == numbers(least) and version.lstrip("0123456789.").startswith(("a", "b", "rc", "dev"))
    if least and (older(version, least) or early):
        who = "diffusers" if apps.dispatches(env) and not catalogue.is_ours(backend) else backend
        return Subject(name, version).error("package-too-old", f"is too old: {who} needs {least} or later")
    return None


def build_findings(env: Environment, package: Package, backend: str | None) -> list[Finding]:
    """These carry no fix where the fix is simply another build; whoever asks knows how to get one."""
    if env.several_gpus:
        return fleet.on_each(env, lambda one: build_findings(one, package, backend))
    old = too_old(env, backend, package.name, package.version) if backend else None
    if old:
        return [old]
    found = load_findings(env, package, backend)
    if backend and package.drift:
        found.append(Subject.of(package).error("api-drift", package.drift))
    if env.gpu:
        found += _gpu_findings(env, package, backend, env.gpu)
    if backend and env.trial_key(backend, package) in env.failed_trials:
        found.append(remembered(env, backend, env.failed_trials[env.trial_key(backend, package)]))
    return found + clashes(env, package)


def remembered(env: Environment, backend: str, failure: Finding) -> Finding:
    """A stored trial's failure. It may have been stored for another interpreter, so its command is made afresh."""
    if failure.code == "store-damaged":
        return failure._replace(fix=fixes.damaged_store_fix(env, backend))
    return failure._replace(fix=fixes.own(env, "check", backend, "--run"))


def failed_load(env: Environment, package: Package, backend: str) -> list[Finding]:
    """The stored failure of this very copy. A wheel of the same build may be sound, and gets a test of its own."""
    failures = [env.failed_trials[key] for key in env.load_keys(backend, package) if key in env.failed_trials]
    return [remembered(env, backend, failure) for failure in failures[:1]]


def _gpu_findings(env: Environment, package: Package, backend: str | None, gpu: Gpu) -> list[Finding]:
    subject, spec = Subject.of(package), catalogue.backends().get(backend or "")
    dispatched = mark_values(package, spec.dispatch_mark) if spec and spec.dispatch_mark else []
    if len(dispatched) > 2 and gpu.arch.replace("_", "") not in dispatched:
        return [subject.error("arch-missing", f"dispatches only on {', '.join(dispatched)}, not on the {gpu.label}")]
    found = arch_findings(env, package, backend, gpu)
    cuda = env.torch.cuda if env.torch else None
    for bad in catalogue.bad_builds():
        applies = bad.mark in package.marks and backend in bad.backends and any(s.holds(gpu.sm) for s in bad.gpus)
        if applies and (bad.cuda_below is None or older(cuda, bad.cuda_below)):
            found.append(subject.error("known-bad-build", f"{bad.message}; {bad.instead} avoids that path"))
    return found
