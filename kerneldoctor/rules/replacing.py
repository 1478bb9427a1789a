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
    if catalogue.companions()[package.name].with_torch:
        version = env.torch.version if env.torch else ""
        return f"Install the {package.name} that was built for torch {version}, from where that torch came."
    return removal(env, package)


def replacement(env: Environment, package: Package) -> str | None:
    """Installs the release of this companion that goes with this torch, if one is known."""
    torch = env.torch
    if torch is None:
        return None
    if not catalogue.companions()[package.name].with_torch:
        return _another_release(env, package, torch)
    series = paired(package.name, torch)
    newest = [*catalogue.version_table(package.name).values()][-1]
    wanted = f"{package.name}=={series}.*" if series else f"{package.name}>={newest}"
    if series is None and older(torch.version, [*catalogue.version_table(package.name)][-1]):
        return None
    if torch.conda:  # its C++ libraries are conda's own, so only conda's builds fit them
        return _conda(env, [wanted])
    build = _index_build(env, torch)
    if not is_released(torch) or (build and not re.fullmatch(_INDEX_BUILD, build)):
        return None
    options = []
    if series is None or minor(package.version) == series:
        # A later release of the same series may take more torches; else it is this build that is wrong.
        options = ["--upgrade" if declares(package, torch) is False else "--force-reinstall"]
    index = ["--index-url", _torch_index(build)] if build else []
    return advice.pip(env, "install", *options, "--no-deps", wanted, *index)


def _another_release(env: Environment, package: Package, torch: Torch) -> str | None:
    series = paired(package.name, torch)
    if series is None or series == minor(package.version):
        return None
    if any(row.fails_from and not older(series, row.fails_from) for row in importers.rows(env, package.name)):
        return None
    wanted = f"{package.name}=={series}.*"
    if package.conda and torch.conda:
        return _conda(env, [wanted])
    return advice.pip(env, "install", "--no-deps", wanted)


def removal(env: Environment, package: Package) -> str:
    """Takes this package away, and no other."""
    if not package.conda:
        return advice.pip(env, "uninstall", package.name)
    words = ["remove" if word == "install" else word for word in advice.conda(env).argv]
    return advice.command(env.python, *words, "--force", package.name)


def addition(env: Environment, needer: Package, requirements: Sequence[str]) -> str:
    """Installs what a package declares and lacks. torch is named too, so that the installer keeps it."""
    if needer.conda and env.torch and env.torch.conda:
        return _conda(env, requirements)
    pin = [f"torch=={env.versions['torch']}"] if "torch" in env.versions else []
    return advice.pip(env, "install", *requirements, *pin)


def upgrade(env: Environment, package: Package) -> str:
    """Installs a later release of this package alone."""
    wanted = f"{package.name}>{package.version.partition('+')[0]}"
    if package.conda and env.torch and env.torch.conda:
        return _conda(env, [wanted])
    return advice.pip(env, "install", "--no-deps", wanted)


def paired(name: str, torch: Torch) -> str | None:
    """The series of a companion that was released for this torch, where that is known."""
    return catalogue.version_table(name).get(minor(torch.version))


def declares(package: Package, torch: Torch) -> bool | None:
    """Does its own metadata take this torch's series? None if it names none. It spares the import of `packaging`."""
    for line in package.requires:
        match = re.match(r"torch ?\(?(==|>=) ?([\d.]+)\S*\)?$", line)
        if match:
            theirs, ours = numbers(match[2], 2), numbers(torch.version, 2)
            return ours == theirs if match[1] == "==" else ours >= theirs
    return None


def _index_build(env: Environment, torch: Torch) -> str:
    """Such as cu128. PyPI's torch has it in torch/version.py too, but not in its metadata."""
    return env.versions.get("torch", torch.version).partition("+")[2]


def _torch_index(build: str) -> str:
    source = next(source for source in catalogue.sources() if source.name == "pytorch")
    return source.url.format(channel=build)


def _conda(env: Environment, specs: Sequence[str]) -> str:
    assert env.torch
    release = ".".join(map(str, numbers(env.torch.version)))
    return advice.conda(env, *specs, f"pytorch=={release}")
