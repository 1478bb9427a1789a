"""One build of a package against this machine and its other packages. For the planner, `inspect` and `check`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from packaging.requirements import Requirement

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import Cure
from kerneldoctor.core.environment import Environment, Gpu, Package
from kerneldoctor.core.finding import Finding, Subject, error, errors, warning
from kerneldoctor.core.versions import numbers, older
from kerneldoctor.rules import apps, fixes, multigpu
from kerneldoctor.rules.binaries import arch_findings, load_findings, mark_values
from kerneldoctor.rules.machine import needs_of
from kerneldoctor.rules.requirements import allows, applying, declared_by, too_old_for

Versions = Callable[[str], "str | None"]  # a distribution's version here, or None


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


@multigpu.per_gpu(multigpu.findings)
def build_findings(env: Environment, package: Package, backend: str | None) -> list[Finding]:
    """These carry no fix where the fix is simply another build; whoever asks knows how to get one."""
    old = too_old(env, backend, package.name, package.version) if backend else None
    if old:
        return [old]
    found = load_findings(env, package, backend)
    if backend and package.drift:
        found.append(Subject.of(package).error("api-drift", package.drift))
    if env.gpu:
        found += _gpu_findings(env, package, backend, env.gpu)
    if backend and env.result_key(backend, package) in env.failed_trials:
        found.append(remembered(env, backend, env.failed_trials[env.result_key(backend, package)]))
    return found + clashes(env, package)


def cures(env: Environment, name: str, version: str) -> list[Cure]:
    """The known cures that this build lacks."""
    post, release = post_release(version), version.partition("+")[0]
    own = [cure for cure in catalogue.cures() if cure.package == name and not older(cure.release, release)]
    return [cure for cure in own if post < cure.post and (env.python.os == cure.os or cure.label in version)]


def post_release(version: str) -> int:
    """Some publishers put it after the +, where it takes no part in the order of versions."""
    post = re.search(r"\.post(\d{1,4})", version)
    return int(post[1]) if post else 0


def remembered(env: Environment, backend: str, failure: Finding) -> Finding:
    """A stored self-test failure. It may have been stored for another interpreter, so its command is made again."""
    if failure.code == "store-damaged":
        return failure._replace(fix=fixes.damaged_store_fix(env, backend))
    return failure._replace(fix=fixes.selftest(env, backend))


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


class Unmet(NamedTuple):
    """A requirement that does not hold."""

    requirement: Requirement
    finding: Finding  # an error
    addable: bool = False  # adding a wheel would meet it
    harmless: bool = False  # not known to break anything


def unmet(env: Environment, package: Package, versions: Versions, extras: Iterable[str] = ()) -> list[Unmet]:
    """Each of the package's requirements that does not hold here."""
    judged = (judge(env, package, item, versions) for item in applying(package.requires, env.python, extras))
    return [item for item in judged if item]


def judge(env: Environment, package: Package, item: Requirement, versions: Versions) -> Unmet | None:
    """None if this requirement of the package holds."""
    subject = Subject.of(package)
    have = env.torch.version if item.name == "torch" and env.torch else versions(item.name)
    if have is None and (item.name == "torch" or item.url):
        return Unmet(item, subject.error("dependency-missing", f"needs {item}, which kerneldoctor does not install"))
    if have is None:
        return Unmet(item, subject.error("dependency-missing", f"needs {item}, which is not installed"), addable=True)
    if have == catalogue.version_table("placeholders").get(item.name):
        fault = subject.error(
            "package-damaged" if package.location else "dependency-missing",
            f"needs {item.name}, and {have} is an empty placeholder",
        )
        return Unmet(item, fault)
    for cause in _load_errors(env, item.name):
        predicate = f"needs {item.name}, and {cause.message}; remove it, then install again"
        return Unmet(item, subject.error(cause.code, predicate, fixes.pip(env, "uninstall", item.name)))
    if allows(item.specifier, have):
        return None
    predicate = f"asks for {item}, and {item.name} {have} is installed"
    if item.name == "torch":
        symbols_fit = bool(package.extensions) and all(e.missing_symbols == () for e in package.extensions)
        return Unmet(item, subject.error("torch-mismatch", predicate), harmless=symbols_fit)
    return Unmet(item, subject.error("dependency-conflict", predicate), harmless=not too_old_for(item.specifier, have))


def of_installed(env: Environment, package: Package) -> list[Finding]:
    """Real environments are rarely consistent, so of an installed package only sure harm is an error."""
    spec = catalogue.packages().get(package.name)
    unneeded = spec.unneeded if spec else ()
    found = []
    for item in unmet(env, package, env.versions.get):
        absent_torch = item.requirement.name == "torch" and env.torch is None  # said once, for the whole machine
        if item.requirement.name in unneeded or absent_torch:
            continue
        found.append(item.finding._replace(severity="warning") if item.harmless else item.finding)
    return found


def of_wheel(env: Environment, package: Package, versions: Versions) -> list[Finding]:
    """An install adds what is absent, and never makes a conflict, even a harmless one."""
    subject, found = Subject.of(package), []
    for item in unmet(env, package, versions):
        needed = item.requirement
        placeholder = catalogue.version_table("placeholders").get(needed.name)
        if not item.addable:
            found.append(item.finding)
        elif placeholder:
            why = f"PyPI's {needed.name} {placeholder} is an empty placeholder; PyTorch's index has it"
            found.append(subject.warning("dependency-missing", f"needs {needed}, and {why}"))
        else:
            found.append(subject.note("dependency-missing", f"needs {needed}, which can be added"))
    return found


def _load_errors(env: Environment, dependency: str) -> list[Finding]:
    """Of an installed dependency that links torch. A kernel package has a verdict of its own."""
    package = env.packages.get(dependency)
    if package is None or dependency in catalogue.packages():
        return []
    return errors(load_findings(env, package))


# A package against the other packages in the environment.


def kernels_limits(env: Environment) -> list[tuple[str, str]]:
    """The ranges that `kernels` must keep to here, each with the package that sets it."""
    if "transformers" not in env.packages:
        return []
    transformers = env.packages["transformers"]
    who = f"transformers {transformers.version}"
    caps = [
        cap for below, cap in catalogue.version_table("kernels_below").items() if older(transformers.version, below)
    ]
    required = [item for item in declared_by(env, "transformers") if item.name == "kernels"]
    limits = [*(f"<{cap}" for cap in caps[:1]), *(str(item.specifier) for item in required)]
    if env.app.name == "transformers" and _bounds_kernels(transformers):
        limits.append(kernels_preference(env))
    return [(limit, who) for limit in limits]


def _bounds_kernels(transformers: Package) -> bool:
    return not older(transformers.version, catalogue.floor("transformers-bounds-kernels"))


def kernels_out_of_range(env: Environment) -> Finding | None:
    """The error for a `kernels` with which transformers imports, and loads no Hub kernel."""
    kernels, transformers = env.packages.get("kernels"), env.packages.get("transformers")
    if not (kernels and transformers and _bounds_kernels(transformers)):
        return None
    wanted = kernels_preference(env)
    if allows(wanted, kernels.version):
        return None
    predicate = f"is not used by transformers {transformers.version}, which takes only kernels{wanted}"
    return Subject.of(kernels).error("dependency-conflict", predicate)


def kernels_preference(env: Environment) -> str:
    """transformers uses `kernels` only within the range of its extra, so that is the best choice."""
    for item in declared_by(env, "transformers", ["kernels", "hub-kernels"]):
        if item.name == "kernels":
            return str(item.specifier)
    return ""


def kernels_conflict(env: Environment) -> Finding | None:
    """A `kernels` that is too new makes transformers' models, and so every pipeline, fail to import."""
    kernels, transformers = env.packages.get("kernels"), env.packages.get("transformers")
    for below, cap in catalogue.version_table("kernels_below").items():
        if kernels and transformers and older(transformers.version, below) and not older(kernels.version, cap):
            message = (
                f"kernels {kernels.version} breaks transformers {transformers.version}, whose models then fail to "
                f"import; it needs kernels below {cap}"
            )
            fix = fixes.pip(env, "install", f"kernels<{cap}")
            return error("dependency-conflict", message, fix).about(package="kernels", stage="models")
    return None


def flash_attn_clash(env: Environment, xformers: Package | None, flash: Package | None) -> Finding | None:
    """xformers imports whatever flash-attn it finds, and raises if the version is not one it knows."""
    if not xformers or not flash or env.variables.get("XFORMERS_IGNORE_FLASH_VERSION_CHECK") == "1":
        return None
    if older(xformers.version, catalogue.floor("xformers-checks-flash")) or not uses_outside_flash(xformers):
        return None
    low, high = (mark_values(xformers, f"flash-attn-{end}-") for end in ("from", "to"))
    if not (low and high and (older(flash.version, low[0]) or older(high[0], flash.version))):
        return None
    predicate = f"accepts flash-attn {low[0]} to {high[0]} and fails to import beside {flash.version}"
    if apps.dispatches(env):
        predicate += ", taking diffusers' models with it"
    fix = fixes.pip(env, "uninstall", "xformers")
    return Subject.of(xformers).error("package-clash", predicate, fix).about(stage="models")


def uses_outside_flash(xformers: Package) -> bool:
    """Does this xformers lack a FlashAttention of its own, and so import the installed one?"""
    return not any("_C_flashattention." in extension.path for extension in xformers.extensions)


def clashes(env: Environment, package: Package) -> list[Finding]:
    """What would go wrong with this package beside those that are installed."""
    packages = {**env.packages, package.name: package}
    xformers, flash, fa4 = packages.get("xformers"), packages.get("flash-attn"), packages.get("flash-attn-4")
    found = []
    if package in (xformers, flash) and (clash := flash_attn_clash(env, xformers, flash)):
        unharmed = package == flash and package.location and not apps.dispatches(env)
        found.append(clash._replace(severity="warning") if unharmed else clash)
    if flash and fa4 and package in (flash, fa4):
        message = (
            f"flash-attn {flash.version} and flash-attn-4 {fa4.version} share the flash_attn folder, "
            "so one overwrites or hides the other's flash_attn.cute"
        )
        apart = flash.location and fa4.location and flash.location != fa4.location
        if "ships-cute" in flash.marks or apart:
            other = fa4 if package == flash else flash
            # Apart, FlashAttention 2's package hides the bare folder. Together, an install would overwrite its files.
            say = error if package == fa4 and (apart or not fa4.location) else warning
            found.append(say("package-clash", message, fixes.pip(env, "uninstall", other.name)))
    if xformers and "flash-attn-3" in packages and package.name in ("xformers", "flash-attn-3"):
        bundled = any("flash_attn_3" in extension.path for extension in xformers.extensions)
        if bundled:
            message = f"flash-attn-3 and the copy inside xformers {xformers.version} may register the same operators"
            found.append(warning("package-clash", message, fixes.pip(env, "uninstall", "xformers")))
    return found
