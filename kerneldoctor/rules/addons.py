"""Torch's add-ons (torchvision, torchaudio, torchao): whether each imports, whom that stops, and the fix."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import Import
from kerneldoctor.core.environment import Environment, Extension, Package, Torch
from kerneldoctor.core.finding import Finding, Subject, error, errors
from kerneldoctor.core.text import listing
from kerneldoctor.core.versions import minor, numbers, older
from kerneldoctor.rules import apps, binaries, fixes
from kerneldoctor.rules.binaries import is_released, load_findings, source_findings
from kerneldoctor.rules.requirements import applying, bound

_INDEX_BUILD = r"cu\d+|rocm[\d.]+|cpu|xpu"
_TORCHS_GPU_LIBRARY = r"(c10|torch)_(cuda|hip)"


def importers_of(env: Environment, package: Package) -> str | None:
    """The app, or the library of it, whose models cannot be imported without this package's import."""
    for row in import_rows(env, package.name):
        if not older(package.version, row.package_from):
            return importer_label(env, row)
    return None


def is_required(env: Environment, module: str) -> bool:
    """Is it among those that the app's models are imported from? Then the app cannot do without it."""
    models = catalogue.models().get(env.app.name)
    return models is not None and any(re.split("[:.]", name)[0] == module for name in models.names)


def import_rows(env: Environment, name: str) -> list[Import]:
    """The catalogue's entries that hold for this app, with the installed releases of its libraries."""
    return [row for row in catalogue.imports() if row.package == name and _holds(env, row)]


def importer_label(env: Environment, row: Import) -> str:
    """The importer, as a message names it."""
    return f"{row.by} {env.versions[row.by]}" if row.since else apps.spec(env).title


def _holds(env: Environment, row: Import) -> bool:
    if row.since is None:
        return row.by == env.app.name
    version = env.versions.get(row.by)
    if version is None or row.by not in apps.spec(env).imports:
        return False
    return not older(version, row.since) and not older(row.through, minor(version))


# Commands that replace or remove a package which stops an app's models. None of them changes torch.


def addon_fix(env: Environment, package: Package) -> str:
    """The fix for an installed add-on that does not work."""
    command = replacement(env, package)
    if command:
        return command
    if package.missing_files:
        return reinstallation(env, package)
    if not catalogue.addons()[package.name].with_torch:
        return removal(env, package)
    version = env.torch.version if env.torch else ""
    other = f"Replace {package.name} {package.version} with a build for torch {version}, from that torch's source."
    return other if is_required(env, package.name) else f"{other} Or remove it: {removal(env, package)}"


def replacement(env: Environment, package: Package) -> str | None:
    """Installs the build of this add-on that goes with this torch, if one is known and it is not this one."""
    torch = env.torch
    if torch is None:
        return None
    if not catalogue.addons()[package.name].with_torch:
        return _another_release(env, package, torch)
    wanted = _series(package.name, torch)
    if wanted is None:
        return None
    if torch.conda:  # its C++ libraries are conda's own, so only conda's builds fit them
        series, floor = _paired_release(package.name, torch), catalogue.addons()[package.name].any_torch_from
        is_that = minor(package.version) == series if series else not older(package.version, floor or "")
        return None if package.conda and is_that else _conda(env, [wanted])
    build = _index_build(env, torch)
    if not is_released(torch) or (build and not re.fullmatch(_INDEX_BUILD, build)):
        return None
    words = _in_place_of(env, package, torch, wanted, build)
    return fixes.pip(env, "install", *words, *fixes.torch_index(build)) if words else None


def _series(name: str, torch: Torch) -> str | None:
    """The requirement for the releases that go with this torch."""
    series = _paired_release(name, torch)
    if series:
        return f"{name}=={series}.*"
    floor = catalogue.addons()[name].any_torch_from
    is_later = older([*catalogue.version_table(name)][-1], torch.version)
    return f"{name}>={floor}" if floor and is_later else None


def _in_place_of(env: Environment, package: Package, torch: Torch, wanted: str, build: str) -> list[str]:
    """pip's arguments. It does nothing where the installed release already meets them."""
    floor = catalogue.addons()[package.name].any_torch_from
    series = _paired_release(package.name, torch)
    if minor(package.version) != (series or minor(floor or "")):
        return ["--no-deps", wanted]
    if floor and minor(floor) == minor(package.version):
        if older(package.version, floor):
            return ["--upgrade", "--no-deps", wanted]
    elif _pins_another_patch(env, package, torch):
        return ["--no-deps", f"{package.name}=={series}.{numbers(torch.version)[2]}"]
    if package.conda or package.version.partition("+")[2] != build:
        return ["--force-reinstall", "--no-deps", wanted]
    return []


def _pins_another_patch(env: Environment, package: Package, torch: Torch) -> bool:
    """Where an add-on pins torch, their last numbers go in step."""
    pin = _declared_torch(env, package)
    if pin is None or pin[0] != "==":
        return False
    return numbers(pin[1])[2] == numbers(package.version)[2] != numbers(torch.version)[2]


def _another_release(env: Environment, package: Package, torch: Torch) -> str | None:
    series = _paired_release(package.name, torch)
    for row in import_rows(env, package.name):
        if series and row.fails_from and not older(series, row.fails_from):
            earlier = [
                other for other in catalogue.version_table(package.name).values() if older(other, row.fails_from)
            ]
            series = max(earlier, key=numbers, default=None)
    if series is None or series == minor(package.version):
        return None
    wanted = f"{package.name}=={series}.*"
    return _conda(env, [wanted]) if package.conda else fixes.pip(env, "install", "--no-deps", wanted)


def removal(env: Environment, package: Package) -> str:
    """Removes this package, and no other."""
    if package.conda:
        return fixes.conda_remove(env, package.name)
    return fixes.pip(env, "uninstall", package.name)


def reinstallation(env: Environment, package: Package) -> str:
    """Writes the files of this very release again. A kernel's may be on no index, so that is removed."""
    if package.name in catalogue.packages():
        return removal(env, package)
    if package.name == "torch" and (rebuild := fixes.rebuild_torch(env)):
        return rebuild
    release, _, build = package.version.partition("+")
    is_pytorchs = package.name in catalogue.addons() and re.fullmatch(_INDEX_BUILD, build)
    index = fixes.torch_index(build) if is_pytorchs else []
    if "dev" in release or (build and not index):
        return f"Install {package.name} {package.version} again, from its original source."
    if package.conda:
        return _conda(env, ["--force-reinstall", f"{package.name}=={release}"])
    return fixes.pip(env, "install", "--force-reinstall", "--no-deps", f"{package.name}=={release}", *index)


def addition(env: Environment, needer: Package, requirements: Sequence[str]) -> str:
    """Installs these with what they need. torch is named too, so that pip keeps it."""
    if needer.conda:
        return _conda(env, requirements)
    pin = [f"torch=={env.versions['torch']}"] if "torch" in env.versions else []
    return fixes.pip(env, "install", *requirements, *pin)


def later_release(env: Environment, package: Package) -> str:
    """A sentence and no bare command, since there may be no such release."""
    if package.name == "torch" and (rebuild := fixes.rebuild_torch(env)):
        return rebuild
    command = addition(env, package, [f"{package.name}>{package.version.partition('+')[0]}"])
    return f"No release of {package.name} is known to fix this. Try a later one, if there is one: {command}"


def _paired_release(name: str, torch: Torch) -> str | None:
    """The series of an add-on that was released for this torch, where that is known."""
    return catalogue.version_table(name).get(minor(torch.version))


def declares(env: Environment, package: Package, torch: Torch) -> bool | None:
    """Does its own metadata take this torch's series? None if it names none."""
    pin = _declared_torch(env, package)
    if pin is None:
        return None
    theirs, ours = numbers(pin[1], 2), numbers(torch.version, 2)
    return ours == theirs if pin[0] == "==" else ours >= theirs


def _declared_torch(env: Environment, package: Package) -> tuple[str, str] | None:
    """The operator and the version. A range with an upper end says nothing of one series."""
    for item in applying(package.requires, env.python):
        if item.name == "torch" and not bound(item, "<", "<="):
            return bound(item, "==", ">=")
    return None


def _index_build(env: Environment, torch: Torch) -> str:
    """Such as cu128. PyPI's torch has it in torch/version.py too, but not in its metadata."""
    return env.versions.get("torch", torch.version).partition("+")[2]


def _conda(env: Environment, words: Sequence[str]) -> str:
    """A pin of pytorch's version would still let the solver take another build of it."""
    return fixes.conda(env, "--freeze-installed", *words)


# torchvision, torchaudio and torchao: whether each can be imported beside this torch, and whom that stops.


def blockers(env: Environment) -> list[Finding]:
    """An error for each one that surely fails, and that this app's models surely import."""
    found = []
    for package in _installed(env):
        importer = importers_of(env, package)
        fault = _sure_fault(env, package) if importer else None
        if fault:
            fault = error(fault.code, f"{fault.message}. {importer} imports it, so no model loads")
        else:
            fault = _conflict(env, package)
        if fault:
            fix = addon_fix(env, package)
            found.append(fault._replace(fix=fix).about(package=package.name, stage="models"))
    return found


def doubts(env: Environment) -> list[Finding]:
    """A warning for each one that does not fit this torch, whether or not that stops anything."""
    found = []
    for package in _installed(env):
        faults = [_sure_fault(env, package), *errors(load_findings(env, package)), _declared_mismatch(env, package)]
        fault = next(filter(None, faults), None)
        if fault:
            found.append(fault._replace(severity="warning", fix=addon_fix(env, package)))
    return found


def of_wheel(env: Environment, package: Package, found: list[Finding]) -> list[Finding]:
    """What was found in an add-on's wheel, weighed as it would be once that is installed."""
    if catalogue.addons()[package.name].loads is None:  # it goes on without a library that does not load
        weighed = []
        for finding in found:
            survived = finding.severity == "error" and finding.facts.path is not None
            weighed.append(finding._replace(severity="warning") if survived else finding)
        found = [*weighed, *source_findings(env, package)]
    conflict = _conflict(env, package)
    return [*found, conflict] if conflict else found


def _installed(env: Environment) -> list[Package]:
    return [env.packages[name] for name in catalogue.addons() if env.torch and name in env.packages]


def _sure_fault(env: Environment, package: Package) -> Finding | None:
    """Why importing it fails. A wrong answer would call every backend broken, so a doubtful fault is none."""
    if "needs-its-binaries" in package.marks:
        if package.missing_files:
            return Subject.of(package).error("package-damaged", f"lacks {listing(package.missing_files)}")
        extensions = {extension.path: extension for extension in binaries.loaded(env, package, None)}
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
    for row in import_rows(env, package.name):
        if row.fails_from and not older(package.version, row.fails_from):
            predicate = f"is too new for {importer_label(env, row)}, whose models import only below {row.fails_from}"
            return Subject.of(package).error("dependency-conflict", predicate)
    return None


def _declared_mismatch(env: Environment, package: Package) -> Finding | None:
    """By its own metadata, or else by the table of the releases that were made together."""
    torch = env.torch
    if torch is None or not catalogue.addons()[package.name].with_torch:
        return None
    if _fits(env, package, torch):
        return None
    return Subject.of(package).error("torch-mismatch", f"was built for another torch than {torch.version}")


def _fits(env: Environment, package: Package, torch: Torch) -> bool:
    if package.conda and torch.conda:  # conda-forge builds a release for other torches than its makers do
        return True
    declared = declares(env, package, torch)
    if declared is not None:
        return declared
    paired = _paired_release(package.name, torch)
    return paired is None or minor(package.version) == paired
