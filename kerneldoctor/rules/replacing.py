"""Commands that replace or remove a package which stops an app's models. None of them changes torch."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment, Package, Torch
from kerneldoctor.model.versions import minor, numbers, older
from kerneldoctor.rules import advice, importers
from kerneldoctor.rules.extensions import is_released

_INDEX_BUILD = r"cu\d+|rocm[\d.]+|cpu|xpu"


def companion(env: Environment, package: Package) -> str:
    """The fix for an installed companion that does not work."""
    command = replacement(env, package)
    if command:
        return command
    if package.missing_files:
        return reinstallation(env, package)
    if not catalogue.companions()[package.name].with_torch:
        return removal(env, package)
    version = env.torch.version if env.torch else ""
    other = f"Install another build of {package.name} than this {package.version}, made for torch {version}"
    if importers.is_required(env, package.name):
        return f"{other}, from where that torch came."
    return f"{other}, from where that torch came. Or do without it: {removal(env, package)}"


def replacement(env: Environment, package: Package) -> str | None:
    """Installs the build of this companion that goes with this torch, if one is known and it is not this one."""
    torch = env.torch
    if torch is None:
        return None
    if not catalogue.companions()[package.name].with_torch:
        return _another_release(env, package, torch)
    wanted = _series(package.name, torch)
    if wanted is None:
        return None
    if torch.conda:  # its C++ libraries are conda's own, so only conda's builds fit them
        is_that = package.conda and minor(package.version) == paired(package.name, torch)
        return None if is_that else _conda(env, [wanted])
    build = _index_build(env, torch)
    if not is_released(torch) or (build and not re.fullmatch(_INDEX_BUILD, build)):
        return None
    words = _in_place_of(env, package, torch, wanted, build)
    return advice.pip(env, "install", *words, *_index(build)) if words else None


def _series(name: str, torch: Torch) -> str | None:
    """The requirement for the releases that go with this torch."""
    series = paired(name, torch)
    if series:
        return f"{name}=={series}.*"
    floor = catalogue.companions()[name].any_torch_from
    is_later = older([*catalogue.version_table(name)][-1], torch.version)
    return f"{name}>={floor}" if floor and is_later else None


def _in_place_of(env: Environment, package: Package, torch: Torch, wanted: str, build: str) -> list[str]:
    """pip's arguments. It does nothing where the installed release already meets them."""
    floor = catalogue.companions()[package.name].any_torch_from
    series = paired(package.name, torch)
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
    """Where a companion pins torch, their last numbers go in step."""
    pin = _declared_torch(env, package)
    if pin is None or pin[0] != "==":
        return False
    return numbers(pin[1])[2] == numbers(package.version)[2] != numbers(torch.version)[2]


def _another_release(env: Environment, package: Package, torch: Torch) -> str | None:
    series = paired(package.name, torch)
    for row in importers.rows(env, package.name):
        if series and row.fails_from and not older(series, row.fails_from):
            earlier = [
                other for other in catalogue.version_table(package.name).values() if older(other, row.fails_from)
            ]
            series = max(earlier, key=numbers, default=None)
    if series is None or series == minor(package.version):
        return None
    wanted = f"{package.name}=={series}.*"
    return _conda(env, [wanted]) if package.conda else advice.pip(env, "install", "--no-deps", wanted)


def removal(env: Environment, package: Package) -> str:
    """Takes this package away, and no other."""
    if package.conda:
        return advice.conda_remove(env, package.name)
    return advice.pip(env, "uninstall", package.name)


def reinstallation(env: Environment, package: Package) -> str:
    """Writes the files of this very release again. A kernel's may be on no index, so that is taken away."""
    if package.name in catalogue.packages():
        return removal(env, package)
    if package.name == "torch" and (rebuild := advice.rebuild_torch(env)):
        return rebuild
    release, _, build = package.version.partition("+")
    is_pytorchs = package.name in catalogue.companions() and re.fullmatch(_INDEX_BUILD, build)
    index = _index(build) if is_pytorchs else []
    if "dev" in release or (build and not index):
        return f"Install {package.name} {package.version} again, from where it came."
    if package.conda:
        return _conda(env, ["--force-reinstall", f"{package.name}=={release}"])
    return advice.pip(env, "install", "--force-reinstall", "--no-deps", f"{package.name}=={release}", *index)


def addition(env: Environment, needer: Package, requirements: Sequence[str]) -> str:
    """Installs these with what they need. torch is named too, so that pip keeps it."""
    if needer.conda:
        return _conda(env, requirements)
    pin = [f"torch=={env.versions['torch']}"] if "torch" in env.versions else []
    return advice.pip(env, "install", *requirements, *pin)


def later_release(env: Environment, package: Package) -> str:
    """A sentence and no bare command, since there may be no such release."""
    if package.name == "torch" and (rebuild := advice.rebuild_torch(env)):
        return rebuild
    command = addition(env, package, [f"{package.name}>{package.version.partition('+')[0]}"])
    return f"No release of {package.name} is known to mend this. If there is a later one, try it: {command}"


def paired(name: str, torch: Torch) -> str | None:
    """The series of a companion that was released for this torch, where that is known."""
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
    from kerneldoctor.rules.ranges import applying, bound

    for item in applying(package.requires, env.python):
        if item.name == "torch" and not bound(item, "<", "<="):
            return bound(item, "==", ">=")
    return None


def _index_build(env: Environment, torch: Torch) -> str:
    """Such as cu128. PyPI's torch has it in torch/version.py too, but not in its metadata."""
    return env.versions.get("torch", torch.version).partition("+")[2]


def _index(build: str) -> list[str]:
    source = next(source for source in catalogue.sources() if source.name == "pytorch")
    return ["--index-url", source.url.format(channel=build)] if build else []


def _conda(env: Environment, words: Sequence[str]) -> str:
    """A pin of pytorch's version would still let the solver take another build of it."""
    return advice.conda(env, "--freeze-installed", *words)
