"""Python's headers and import library: whether triton will find them, and who could supply them."""

from __future__ import annotations

import contextlib
import os
import re
import sys

from kerneldoctor.model.environment import Libraries
from kerneldoctor.probe.interpreter import Interpreter
from kerneldoctor.probe.site import Site

_PACKAGERS = {"debian": "apt-get", "ubuntu": "apt-get", "fedora": "dnf", "rhel": "dnf", "suse": "zypper"}


def with_headers(libraries: Libraries, interpreter: Interpreter, site: Site) -> Libraries:
    """These facts, and those about the headers. They count before triton is installed, since an install may add it."""
    present = any(site.watch.exists(os.path.join(folder, "Python.h")) for folder in _include_path(interpreter))
    if present and interpreter.platform.startswith("win"):
        present = any(map(site.watch.exists, _import_libraries(interpreter, site)))
    if present:
        return libraries._replace(python_headers=True)
    base = interpreter.base_prefix if interpreter.is_venv else None
    return libraries._replace(python_headers=False, base_python=base, python_packager=_packager(interpreter))


def library_name(interpreter: Interpreter) -> str:
    """The import library of a Windows Python, such as python312.lib or python313t.lib."""
    return f"python{interpreter.abi.removeprefix('cp')}.lib"


def _include_path(interpreter: Interpreter) -> list[str]:
    """The folder that triton names (triton/runtime/build.py), and those that the compiler adds by itself."""
    # triton takes Debian's posix_local scheme for posix_prefix.
    local = os.path.join(interpreter.base_prefix, "local", "include")
    named = interpreter.include.replace(local, os.path.join(interpreter.base_prefix, "include"))
    added = [folder for name in ("CPATH", "C_INCLUDE_PATH") for folder in os.environ.get(name, "").split(os.pathsep)]
    return [named, *filter(None, added)]


def _import_libraries(interpreter: Interpreter, site: Site) -> list[str]:
    """Any of these will do (triton/windows_utils.py)."""
    name = library_name(interpreter)
    homes = (interpreter.prefix, interpreter.base_prefix, os.path.dirname(interpreter.executable))
    paths = [os.path.join(home, "libs", name) for home in homes]
    triton = site.module("triton")
    if triton and not {"CC", "VCINSTALLDIR"} & set(os.environ):
        # With no other compiler chosen, triton-windows uses its TinyCC, which has its own list of Python's exports.
        paths.append(os.path.join(triton, "runtime", "tcc", "lib", name.replace(".lib", ".def")))
    return paths


def _packager(interpreter: Interpreter) -> tuple[str, ...] | None:
    """The words that start the package manager which installed this Python."""
    home = interpreter.base_prefix
    if sys.platform == "win32":
        return None
    if os.path.isdir(os.path.join(home, "conda-meta")):
        return ("conda",)
    if re.search(r"/uv/python/[^/]+$", home):
        return ("uv",)
    if home != "/usr":
        return None
    import platform

    with contextlib.suppress(OSError):
        release = platform.freedesktop_os_release()
        for family in f"{release['ID']} {release.get('ID_LIKE', '')}".split():
            if family in _PACKAGERS:
                # A container's build runs as root, and has no sudo.
                return (_PACKAGERS[family],) if os.geteuid() == 0 else ("sudo", _PACKAGERS[family])
    return None
