"""What torch and triton will find at run time: CUDA libraries, a compiler, headers."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import struct
import sys
from collections.abc import Iterator

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Gpu, Libraries, Package, Torch
from kerneldoctor.core.storage import real_paths
from kerneldoctor.core.versions import numbers
from kerneldoctor.probe.binaries import BadBinary, Elf, open_binary
from kerneldoctor.probe.interpreter import Interpreter
from kerneldoctor.probe.site import Site, entries
from kerneldoctor.probe.torch_build import Loader, find_bytes, library_path

_PACKAGERS = {"debian": "apt-get", "ubuntu": "apt-get", "fedora": "dnf", "rhel": "dnf", "suse": "zypper"}
# A variable, and where below its folder an installer puts each Python.
_USUAL_PLACES = (
    ("LOCALAPPDATA", "Programs/Python/*"),  # python.org's installer, for one user
    ("PROGRAMFILES", "Python3*"),  # and for all
    ("LOCALAPPDATA", "Python/*"),  # the Python install manager
    ("SYSTEMDRIVE", "Python3*"),  # Chocolatey
    ("UV_PYTHON_INSTALL_DIR", "*"),
    ("APPDATA", "uv/python/*"),
    ("APPDATA", "uv/data/python/*"),
)


def probe_libraries(
    interpreter: Interpreter,
    site: Site,
    loader: Loader,
    torch: Torch | None,
    packages: dict[str, Package],
    gpu: Gpu | None,
) -> Libraries:
    """Each fact is probed only where torch or triton would need it."""
    libraries = Libraries()
    if torch and torch.cuda:
        cudnn = packages.get(f"nvidia-cudnn-cu{numbers(torch.cuda)[0]}")
        libraries = Libraries(cudnn=cudnn.version if cudnn else None, missing=_missing(loader))
        libraries = _with_shadow(libraries, loader)
    triton = site.module("triton")
    if triton:
        libraries = libraries._replace(
            compiler=_has_compiler(triton),
            ptxas_cuda=_ptxas(triton) if gpu and catalogue.architecture(gpu).cuda else None,
        )
    if interpreter.platform.startswith("win"):
        libraries = libraries._replace(msvc_runtime=_msvc_runtime(interpreter))
    return with_headers(libraries, interpreter, site)


def _missing(loader: Loader) -> tuple[str, ...]:
    lib = loader.torch_lib or ""
    with contextlib.suppress(OSError, BadBinary), open(os.path.join(lib, "libtorch_cuda.so"), "rb") as file:
        binary = open_binary(file)
        if isinstance(binary, Elf):
            names, folders = binary.links()
            first = [folder.replace("$ORIGIN", lib) for folder in folders]
            return tuple(name for name in names if name != "libcuda.so.1" and not loader.find(name, first))
    return ()


def _with_shadow(libraries: Libraries, loader: Loader) -> Libraries:
    soname = f"libcudnn.so.{numbers(libraries.cudnn)[0]}"
    ours = {os.path.realpath(folder) for folder in loader.bundled}
    for folder in library_path() if libraries.cudnn else ():
        if os.path.exists(path := os.path.join(folder, soname)):
            if os.path.dirname(os.path.realpath(path)) in ours:
                break
            names = (os.path.basename(os.path.realpath(path)), *entries(folder))
            version = next((name[len("libcudnn.so.") :] for name in names if name.startswith(f"{soname}.")), None)
            return libraries._replace(cudnn_shadow=folder, cudnn_shadow_version=version)
    return libraries


def _has_compiler(triton: str) -> bool:
    if os.path.exists(os.path.join(triton, "runtime", "tcc")):  # triton-windows brings its own
        return True
    suffix = ".exe" if sys.platform == "win32" else ""
    names = os.environ.get("CC", "").split()[:1] or [name + suffix for name in ("gcc", "clang", "cl")]
    paths = (os.path.join(folder, name) for folder in os.get_exec_path() for name in names)
    return any(map(os.path.isfile, paths))


def _ptxas(triton: str) -> str | None:
    folder = os.path.join(triton, "backends", "nvidia", "bin")
    paths = [os.path.join(folder, name) for name in entries(folder) if name.startswith("ptxas")]
    chosen = os.environ.get("TRITON_PTXAS_PATH")
    if chosen:
        paths.append(chosen)
    texts = (text for path in paths for text in find_bytes(path, b"tools, release ", ".rodata"))
    found = [match[1].decode() for text in texts if (match := re.match(rb"tools, release (\d+\.\d+)", text))]
    return max(found, key=numbers, default=None)


def _msvc_runtime(interpreter: Interpreter) -> str | None:
    """The version of the first msvcp140.dll: one beside python.exe wins over the system's."""
    for folder in (interpreter.base_prefix, os.path.join(os.environ.get("SYSTEMROOT", ""), "System32")):
        path = os.path.join(folder, "msvcp140.dll")
        for info in find_bytes(path, b"\xbd\x04\xef\xfe"):  # VS_FIXEDFILEINFO
            if len(info) >= 12:
                minor, major = struct.unpack_from("<HH", info, 8)
                return f"{major}.{minor}"
    return None


# Python's headers and import library: whether triton will find them, and who could supply them.


def with_headers(libraries: Libraries, interpreter: Interpreter, site: Site) -> Libraries:
    """These facts, and those about the headers. They count before triton is installed, since an install may add it."""
    present = any(os.path.exists(os.path.join(folder, "Python.h")) for folder in _include_path(interpreter))
    if present and interpreter.platform.startswith("win"):
        present = any(map(os.path.exists, _import_libraries(interpreter, site)))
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


# The folders in which a Windows machine may have another Python. Nothing is run to find them.


def python_folders() -> list[str]:
    """The one that runs kerneldoctor, PATH, the registry's, and the usual places. Any of them may hold no Python."""
    return real_paths([sys.base_prefix, *filter(None, os.get_exec_path()), *_registered(), *_usual()])


def _usual() -> Iterator[str]:
    for variable, pattern in _USUAL_PLACES:
        parent = os.environ.get(variable)
        if parent:
            yield from sorted(glob.glob(f"{glob.escape(parent)}/{pattern}"))


def _registered() -> list[str]:
    """PEP 514: Software/Python/COMPANY/TAG/InstallPath."""
    found: list[str] = []
    if sys.platform == "win32":
        import winreg

        def children(hive: int, path: str) -> Iterator[str]:
            with contextlib.suppress(OSError), winreg.OpenKey(hive, path) as key:
                for index in range(winreg.QueryInfoKey(key)[0]):
                    yield f"{path}\\{winreg.EnumKey(key, index)}"

        for hive in (winreg.HKEY_CURRENT_USER, winreg.HKEY_LOCAL_MACHINE):
            for company in children(hive, r"Software\Python"):
                for tag in children(hive, company):
                    with contextlib.suppress(OSError):
                        found.append(winreg.QueryValue(hive, rf"{tag}\InstallPath"))
    return [folder for folder in found if folder]
