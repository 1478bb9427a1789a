"""What a package declares that it needs, against the other packages in the environment."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from packaging import tags
from packaging.markers import UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Environment, Package, Python
from kerneldoctor.core.finding import Finding, error, errors, warning
from kerneldoctor.core.versions import canonical, minor, numbers, older
from kerneldoctor.rules import apps, fixes
from kerneldoctor.rules.binaries import load_findings, mark_values
from kerneldoctor.rules.fixes import Subject

if TYPE_CHECKING:
    from packaging.requirements import Requirement

# Requirements and wheel tags, judged for an interpreter that may not be the running one. Pure.

_SYSTEMS = {"linux": ("linux", "Linux"), "windows": ("win32", "Windows"), "macos": ("darwin", "Darwin")}


def applying(lines: Iterable[str], python: Python, extras: Iterable[str] = ()) -> list[Requirement]:
    """The requirements whose markers hold here, with canonical names. A line that cannot be read is left out."""
    platform, system = _SYSTEMS.get(python.os or "linux", _SYSTEMS["linux"])
    machine = python.machine or "x86_64"
    renamed = {("windows", "x86_64"): "AMD64", ("windows", "aarch64"): "ARM64", ("macos", "aarch64"): "arm64"}
    markers = {
        "sys_platform": platform,
        "platform_system": system,
        "os_name": "nt" if python.os == "windows" else "posix",
        "platform_machine": renamed.get((python.os or "", machine), machine),
    }
    if python.version:
        markers.update(python_version=minor(python.version), python_full_version=python.version)
    found = []
    for line in lines:
        try:
            item = Requirement(line)
            if not item.marker or any(item.marker.evaluate({**markers, "extra": extra}) for extra in ("", *extras)):
                item.name, item.marker = canonical(item.name), None
                found.append(item)
        except (ValueError, RecursionError, UndefinedEnvironmentName):
            continue
    return found


def name_of(line: str) -> str:
    """The canonical name that a requirement has, whatever its marker; empty if it cannot be read."""
    try:
        return canonical(Requirement(line).name)
    except (ValueError, RecursionError):
        return ""


def bound(item: Requirement, *operators: str) -> tuple[str, str] | None:
    """The operator and version of its clause with the first of these operators that it has."""
    clauses = sorted(item.specifier, key=str)
    return next(((sign, clause.version) for sign in operators for clause in clauses if clause.operator == sign), None)


def version(text: str) -> Version:
    """Even for the odd versions of nightlies and containers."""
    try:
        return Version(text)
    except ValueError:  # also for a number that is too long for int()
        return Version(".".join(map(str, numbers(text))))


def allows(specifier: SpecifierSet | str, text: str) -> bool:
    """A specifier that cannot be read forbids nothing."""
    try:
        return SpecifierSet(str(specifier)).contains(version(text), prereleases=True)
    except ValueError:
        return True


def too_old_for(specifier: SpecifierSet, text: str) -> bool:
    """Is this version below a lower bound, and not merely outside the range?"""
    return any(not allows(f">={item.version}", text) for item in specifier if item.operator in (">=", ">", "~="))


@cache
def supported_tags(python: Python) -> Mapping[tags.Tag, int]:
    """Each tag that this interpreter takes, with its rank; lower is better."""
    release = numbers(python.version, 2)
    ranked = [
        *tags.cpython_tags(release, [python.abi or "none"], python.platforms),
        *tags.compatible_tags(release, f"cp{release[0]}{release[1]}", python.platforms),
    ]
    return {tag: rank for rank, tag in reversed(list(enumerate(ranked)))}


# The one judgement of what a package declares that it needs, for `check`, `inspect` and the planner alike.

Versions = Callable[[str], "str | None"]  # a distribution's version here, or None


class Unmet(NamedTuple):
    """A requirement that does not hold."""

    requirement: Requirement
    finding: Finding  # an error
    addable: bool = False  # adding a wheel would meet it
    harmless: bool = False  # not known to break anything


def unmet(env: Environment, package: Package, versions: Versions, extras: Iterable[str] = ()) -> list[Unmet]:
    """Each of the package's requirements that does not hold here."""
    if not package.requires:
        return []
    # `packaging` is slow to import

    judged = (judge(env, package, item, versions) for item in applying(package.requires, env.python, extras))
    return [item for item in judged if item]


def needed_among(names: Collection[str], lines: Iterable[str], python: Python) -> set[str]:
    """Those of the names that these requirements ask for here. Only lines that mention one are parsed."""

    likely = (line for line in lines if any(name in canonical(line) for name in names))
    return {item.name for item in applying(likely, python) if item.name in names}


def judge(env: Environment, package: Package, item: Requirement, versions: Versions) -> Unmet | None:
    """None if this requirement of the package holds."""

    subject = Subject.of(package)
    have = env.torch.version if item.name == "torch" and env.torch else versions(item.name)
    if have is None and (item.name == "torch" or item.url):
        return Unmet(item, subject.error("dependency-missing", f"needs {item}, which kerneldoctor will not fetch"))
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
    required = [item for item in applying(transformers.requires, env.python) if item.name == "kernels"]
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

    declared = env.packages["transformers"].requires if "transformers" in env.packages else ()
    for item in applying(declared, env.python, ["kernels", "hub-kernels"]):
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
