"""torchvision, torchaudio and torchao: whether each can be imported beside this torch, and whom that stops."""

from __future__ import annotations

import re

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment, Extension, Package, Torch
from kerneldoctor.model.finding import Finding, error, errors
from kerneldoctor.model.text import listing
from kerneldoctor.model.versions import minor, older
from kerneldoctor.rules import importers, loading, replacing
from kerneldoctor.rules.extensions import load_findings, source_findings
from kerneldoctor.rules.subject import Subject

_TORCHS_GPU_LIBRARY = r"(c10|torch)_(cuda|hip)"


def blockers(env: Environment) -> list[Finding]:
    """An error for each one that surely fails, and that this app's models surely import."""
    found = []
    for package in _installed(env):
        importer = importers.of(env, package)
        fault = _sure_fault(env, package) if importer else None
        if fault:
            fault = error(fault.code, f"{fault.message}. {importer} imports it, so no model loads")
        else:
            fault = _conflict(env, package)
        if fault:
            fix = replacing.companion(env, package)
            found.append(fault._replace(fix=fix).about(package=package.name, stage="models"))
    return found


def doubts(env: Environment) -> list[Finding]:
    """A warning for each one that does not fit this torch, whether or not that stops anything."""
    found = []
    for package in _installed(env):
        faults = [_sure_fault(env, package), *errors(load_findings(env, package)), _declared_mismatch(env, package)]
        fault = next(filter(None, faults), None)
        if fault:
            found.append(fault._replace(severity="warning", fix=replacing.companion(env, package)))
    return found


def of_wheel(env: Environment, package: Package, found: list[Finding]) -> list[Finding]:
    """What was found in a companion's wheel, weighed as it would be once that is installed."""
    if catalogue.companions()[package.name].loads is None:  # it goes on without a library that does not load
        weighed = []
        for finding in found:
            survived = finding.severity == "error" and finding.facts.path is not None
            weighed.append(finding._replace(severity="warning") if survived else finding)
        found = [*weighed, *source_findings(env, package)]
    conflict = _conflict(env, package)
    return [*found, conflict] if conflict else found


def _installed(env: Environment) -> list[Package]:
    return [env.packages[name] for name in catalogue.companions() if env.torch and name in env.packages]


def _sure_fault(env: Environment, package: Package) -> Finding | None:
    """Why importing it fails. A wrong answer would call every backend broken, so a doubtful fault is none."""
    if "needs-its-binaries" in package.marks:
        if package.missing_files:
            return Subject.of(package).error("package-damaged", f"lacks {listing(package.missing_files)}")
        extensions = {extension.path: extension for extension in loading.loaded(env, package, None)}
        for fault in errors(load_findings(env, package)):
            extension = extensions.get(fault.facts.path or "")
            if extension and _surely_stops(fault, extension):
                return fault
    return next(iter(source_findings(env, package)), None)


def _surely_stops(fault: Finding, extension: Extension) -> bool:
    """The loader may find more than can be seen from outside, so what is merely not found does not count."""
    if fault.code in ("torch-mismatch", "cxx-abi-mismatch"):
        # Where most are missing, torch may keep its libraries in another folder.
        return len(extension.missing_symbols or ()) * 2 <= extension.torch_symbols
    if fault.code in ("torch-cpu-only", "wrong-vendor"):
        return any(re.search(_TORCHS_GPU_LIBRARY, name) for name in extension.libraries)
    return fault.code in ("cuda-mismatch", "wheel-tag-mismatch")


def _conflict(env: Environment, package: Package) -> Finding | None:
    """The error for one that imports, and lacks what the app's library takes from it."""
    for row in importers.rows(env, package.name):
        if row.fails_from and not older(package.version, row.fails_from):
            predicate = f"is too new for {importers.label(env, row)}, whose models import only below {row.fails_from}"
            return Subject.of(package).error("dependency-conflict", predicate)
    return None


def _declared_mismatch(env: Environment, package: Package) -> Finding | None:
    """By its own metadata, or else by the table of the releases that were made together."""
    torch = env.torch
    if torch is None or not catalogue.companions()[package.name].with_torch:
        return None
    if _fits(env, package, torch):
        return None
    return Subject.of(package).error("torch-mismatch", f"was built for another torch than {torch.version}")


def _fits(env: Environment, package: Package, torch: Torch) -> bool:
    if package.conda and torch.conda:  # conda-forge builds a release for other torches than its makers do
        return True
    declared = replacing.declares(env, package, torch)
    if declared is not None:
        return declared
    paired = replacing.paired(package.name, torch)
    return paired is None or minor(package.version) == paired
