"""triton: is it there, does it pair with this torch, and can it compile?"""

from __future__ import annotations

import re
from collections.abc import Sequence

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Environment, Package
from kerneldoctor.core.finding import Finding, error, warning
from kerneldoctor.core.versions import minor, numbers, older
from kerneldoctor.rules import fixes, multigpu
from kerneldoctor.rules.requirements import bound, declared_by

_SYSTEM_PACKAGES = {"apt-get": "python{0}.{1}-dev", "dnf": "python{0}.{1}-devel", "zypper": "python{0}{1}-devel"}
_WITHOUT = "Use a kernel that needs no triton, such as kitchen, and leave torch.compile off."


def header_users(env: Environment, names: Sequence[str]) -> list[str]:
    """Those of these backends that cannot work without the headers, whether they are installed or not."""
    if env.libraries.python_headers is not False:
        return []
    return [name for name in names if (spec := catalogue.package_of(name)) and spec.needs_triton]


def headers_addable(env: Environment) -> bool:
    """Can an install add them? Those of a venv belong to its base, which lies outside the environment."""
    return env.python.os == "windows" and env.libraries.base_python is None


def headers_lacking(env: Environment, names: Sequence[str]) -> list[Finding]:
    """The error, if one of these backends needs the headers and they are absent."""
    return [headers_missing(env, name) for name in header_users(env, names)[:1]]


def headers_missing(env: Environment, backend: str | None) -> Finding:
    """The error for absent headers. Where it can, an install of `backend` adds them."""
    what = "Python.h or Python's import library" if env.python.os == "windows" else "Python.h"
    fix = fixes.install(env, backend) if backend and headers_addable(env) else headers_by_hand(env)
    return error("triton-toolchain", f"triton compiles C on first use, and {what} is missing", fix)


def headers_by_hand(env: Environment) -> str:
    """How the user gets them without kerneldoctor."""
    python, base, packager = env.python, env.libraries.base_python, env.libraries.python_packager
    version = python.version or "3"
    if python.os == "windows":
        place = f"into {base}, on which this venv is based" if base else "beside python.exe"
        return f"Copy the include and libs folders of a full Python {version} {place}."
    packages = {tool: name.format(*minor(version).split(".")) for tool, name in _SYSTEM_PACKAGES.items()}
    if packager and packager[-1] in packages:
        return fixes.command(python, *packager, "install", packages[packager[-1]])
    # These two ship the headers with Python itself, so it is damaged.
    if packager == ("conda",):
        prefix = base or python.executable.rpartition("/bin/")[0]
        return fixes.command(python, "conda", "install", "--prefix", prefix, "--force-reinstall", f"python={version}")
    if packager == ("uv",):
        return fixes.command(python, "uv", "python", "install", "--reinstall", version)
    return (
        f"Install this Python's headers ({packages['apt-get']} with apt, {packages['dnf']} with dnf), or reinstall it."
    )


def installed(env: Environment) -> list[Package]:
    """Every distribution here that provides triton."""
    return [env.packages[name] for name in catalogue.triton_names() if name in env.packages]


def _declared(env: Environment) -> tuple[str, str, str] | None:
    """The name, operator and version of the triton that torch asks for on Linux."""
    for item in declared_by(env, "torch") if env.python.os == "linux" else ():
        if "triton" in item.name and (pin := bound(item, "==", "~=")):
            return item.name, *pin
    return None


def _paired_minor(env: Environment) -> str | None:
    declared = _declared(env)
    if declared:
        return minor(declared[2])
    # A nightly may pair with the release before or after.
    released = env.torch and not re.search(r"dev|a0", env.torch.version)
    release = catalogue.torch_releases().get(minor(env.torch.version)) if env.torch and released else None
    return release.triton if release else None


def requirement(env: Environment) -> str:
    """The triton to install beside this torch."""
    declared = _declared(env)
    if declared:
        return "".join(declared)
    name = "triton-windows" if env.python.os == "windows" else "triton"
    paired = _paired_minor(env)
    if not paired:
        return name
    major, number = numbers(paired, 2)
    return f"{name}>={paired},<{major}.{number + 1}"  # every triton-windows version has a .postN


def unpublished(env: Environment) -> str | None:
    """Says so, if no triton is known to be published for this torch."""
    paired = _paired_minor(env)
    if env.python.os != "windows" or not (env.torch and paired):
        return None
    if older(paired, catalogue.floor("triton-windows-unpublished")):
        return None
    return f"triton-windows {paired}, which torch {minor(env.torch.version)} needs, is not published yet"


def install(env: Environment, *flags: str) -> str:
    """The command that gets the triton for this torch, or what to do where there is none."""
    absent = unpublished(env)
    if absent:
        return f"{absent}. {_WITHOUT}"
    return fixes.pip(env, "install", *flags, requirement(env))


def missing(env: Environment, user: str) -> Finding:
    """The error for something that needs triton where there is none."""
    absent = unpublished(env)
    if absent:
        return error("triton-missing", f"{user} needs triton, and {absent}", _WITHOUT)
    return error("triton-missing", f"{user} needs triton, which is not installed", install(env, "--no-deps"))


@multigpu.per_gpu(multigpu.findings)
def for_kernel(env: Environment, package: str) -> list[Finding]:
    """What stops a package whose kernels are written in triton."""
    copies = installed(env)
    if not copies:
        return [missing(env, package)]
    name, version = copies[0].name, copies[0].version
    least = catalogue.floor("triton")
    if older(version, least):
        message = f"{package} needs triton {least} or later, and {version} is installed"
        return [error("triton-mismatch", message, install(env, "--no-deps"))]
    architecture = catalogue.architecture(env.gpu) if env.gpu else None
    if architecture and architecture.triton_below and not older(version, architecture.triton_below):
        dropped = architecture.triton_below
        message = f"triton dropped {architecture.generation} in {dropped}, and {version} is installed"
        if _declared(env) and package in env.packages:
            return [error("triton-mismatch", f"{message}, as torch requires", fixes.own(env, "uninstall", package))]
        return [error("triton-mismatch", message, fixes.pip(env, "install", "--no-deps", f"{name}<{dropped}"))]
    return []


def triton_findings(env: Environment) -> list[Finding]:
    """Warnings, because only torch.compile and some kernels need triton, and its cache may spare it a compiler."""
    copies, torch = installed(env), env.torch
    if torch is None or env.gpu is None or torch.cpu_only:
        return []
    if not copies:
        return [missing(env, "torch.compile")._replace(severity="warning")] if _declared(env) else []
    found = []
    repair = install(env, "--force-reinstall", "--no-deps")
    paired = _paired_minor(env)
    if len(copies) > 1:
        message = f"{copies[0].name} and {copies[1].name} both install the triton module; uninstall both first"
        found.append(warning("package-clash", message, repair))
    elif paired and minor(copies[0].version) != paired and not (paired == "3.1" and older(torch.version, "2.5")):
        message = f"torch {torch.version} pairs with triton {paired}, and {copies[0].version} is installed"
        found.append(warning("triton-mismatch", message, repair))
    return found + _toolchain(env)


def _toolchain(env: Environment) -> list[Finding]:
    libraries, python, found = env.libraries, env.python, []
    if libraries.compiler is False:
        fix = "Install a C compiler, or name one in CC."
        fix = fixes.command(python, "sudo", "apt-get", "install", "gcc") if python.os == "linux" else fix
        fix = fixes.conda(env, "c-compiler") if python.installer == "conda" else fix
        found.append(warning("triton-toolchain", "triton compiles C on first use, and no compiler is on PATH", fix))
    if libraries.python_headers is False:
        installed_backends = [spec.name for spec in catalogue.backends().values() if spec.package in env.packages]
        user = next(iter(header_users(env, installed_backends)), None)
        found.append(headers_missing(env, user)._replace(severity="warning"))
    needed = catalogue.architecture(env.gpu).cuda if env.gpu else None
    if older(libraries.ptxas_cuda, needed):
        message = f"triton's assembler is from CUDA {libraries.ptxas_cuda}, and this GPU needs {needed} or later"
        found.append(warning("triton-toolchain", message, "Point TRITON_PTXAS_PATH at the ptxas of CUDA 13."))
    runtime = catalogue.floor("msvc-runtime")
    if older(libraries.msvc_runtime, runtime):
        message = f"triton needs the Visual C++ runtime {runtime} or later, and Python finds {libraries.msvc_runtime}"
        fix = "Update the Visual C++ Redistributable, and replace any msvcp140.dll beside python.exe."
        found.append(warning("runtime-too-old", message, fix))
    return found
