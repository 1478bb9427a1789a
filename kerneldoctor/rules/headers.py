"""triton compiles C against Python's headers. Are they there, and if not, how does one get them?"""

from __future__ import annotations

from collections.abc import Sequence

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment
from kerneldoctor.model.finding import Finding, error
from kerneldoctor.model.versions import minor
from kerneldoctor.rules import advice

_SYSTEM_PACKAGES = {"apt-get": "python{0}.{1}-dev", "dnf": "python{0}.{1}-devel", "zypper": "python{0}{1}-devel"}


def users(env: Environment, names: Sequence[str]) -> list[str]:
    """Those of these backends that cannot work for want of the headers, whether they are installed or not."""
    if env.libraries.python_headers is not False:
        return []
    return [name for name in names if (spec := catalogue.package_of(name)) and spec.needs_triton]


def addable(env: Environment) -> bool:
    """Can an install add them? Those of a venv belong to its base, which lies outside the environment."""
    return env.python.os == "windows" and env.libraries.base_python is None


def lacking(env: Environment, names: Sequence[str]) -> list[Finding]:
    """The error, if one of these backends needs the headers and they are absent."""
    return [missing(env, name) for name in users(env, names)[:1]]


def missing(env: Environment, backend: str | None) -> Finding:
    """The error for absent headers. Where it can, an install of `backend` adds them."""
    what = "Python.h or Python's import library" if env.python.os == "windows" else "Python.h"
    fix = advice.install(env, backend) if backend and addable(env) else by_hand(env)
    return error("triton-toolchain", f"triton compiles C on first use, and {what} is missing", fix)


def by_hand(env: Environment) -> str:
    """How the user gets them without kerneldoctor."""
    python, base, packager = env.python, env.libraries.base_python, env.libraries.python_packager
    version = python.version or "3"
    if python.os == "windows":
        place = f"into {base}, on which this venv is based" if base else "beside python.exe"
        return f"Copy the include and libs folders of a full Python {version} {place}."
    packages = {tool: name.format(*minor(version).split(".")) for tool, name in _SYSTEM_PACKAGES.items()}
    if packager and packager[-1] in packages:
        return advice.command(python, *packager, "install", packages[packager[-1]])
    # These two ship the headers with Python itself, so it is damaged.
    if packager == ("conda",):
        prefix = base or python.executable.rpartition("/bin/")[0]
        return advice.command(python, "conda", "install", "--prefix", prefix, "--force-reinstall", f"python={version}")
    if packager == ("uv",):
        return advice.command(python, "uv", "python", "install", "--reinstall", version)
    return (
        f"Install this Python's headers ({packages['apt-get']} with apt, {packages['dnf']} with dnf), or reinstall it."
    )
