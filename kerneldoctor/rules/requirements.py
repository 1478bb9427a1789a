"""The one judgement of what a package declares that it needs, for `check`, `inspect` and the planner alike."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment, Package, Python
from kerneldoctor.model.finding import Finding, errors
from kerneldoctor.model.versions import canonical
from kerneldoctor.rules import advice
from kerneldoctor.rules.extensions import load_findings
from kerneldoctor.rules.subject import Subject

if TYPE_CHECKING:
    from packaging.requirements import Requirement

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
    from kerneldoctor.rules.ranges import applying  # `packaging` is slow to import

    judged = (judge(env, package, item, versions) for item in applying(package.requires, env.python, extras))
    return [item for item in judged if item]


def needed_among(names: Collection[str], lines: Iterable[str], python: Python) -> set[str]:
    """Those of the names that these requirements ask for here. Only lines that mention one are parsed."""
    from kerneldoctor.rules.ranges import applying

    likely = (line for line in lines if any(name in canonical(line) for name in names))
    return {item.name for item in applying(likely, python) if item.name in names}


def judge(env: Environment, package: Package, item: Requirement, versions: Versions) -> Unmet | None:
    """None if this requirement of the package holds."""
    from kerneldoctor.rules.ranges import allows, too_old_for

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
        return Unmet(item, subject.error(cause.code, predicate, advice.pip(env, "uninstall", item.name)))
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
