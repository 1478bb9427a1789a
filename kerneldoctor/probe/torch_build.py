"""What kind of torch is installed, and what the dynamic loader would find beside it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from kerneldoctor.core.environment import Package, Torch
from kerneldoctor.core.versions import numbers
from kerneldoctor.probe.binaries import BadBinary, Elf, Pe, open_binary
from kerneldoctor.probe.interpreter import Interpreter
from kerneldoctor.probe.site import Dist, Site, denied_root, entries, is_denied, read_text

_NVIDIA = rb"(?:sm|compute)_[0-9]{2,3}[af]?"
_AMD = rb"gfx[0-9a-f]{3,4}"
_PYTHON_LIBRARIES = ("libtorch_python.so", "torch_python.dll")
_VITAL_LIBRARIES = (*_PYTHON_LIBRARIES, "libc10.so", "libtorch_cpu.so", "libtorch_cuda.so")
_TORCH_LIBRARY = r"(lib)?(c10|torch)(_cpu|_cuda|_hip|_xpu|_python|_cuda_cu|_cuda_cpp)?\.(so|dll)"
_LOADER_CACHE = "/etc/ld.so.cache"
# Those that come with the compiler or the system, and that a process holds only once.
_RUNTIME_LIBRARY = r"lib(stdc\+\+|gcc_s|gomp|atomic|gfortran|c|m|mvec|dl|rt|pthread)\.so\.\d+"


def _built_folder(site: Site) -> str | None:
    """The folder with torch's version.py and lib. An editable install may keep those apart from the checkout."""
    folder, dist = site.module("torch"), site.dist("torch")
    if folder is None or dist is None or os.path.exists(os.path.join(folder, "version.py")):
        return folder
    installed = os.path.join(dist.root, "torch")
    apart = dist.editable_folder() and os.path.exists(os.path.join(installed, "version.py"))
    return installed if apart else folder


def probe_torch(site: Site) -> Torch | None:
    """The torch that `import torch` would find, or None if there is none."""
    folder = _built_folder(site)
    if folder is None:
        dist = site.dist("torch")
        return Torch(dist.version(), build_known=False) if dist and denied_root("torch", dist) else None
    path = os.path.join(folder, "version.py")
    values = dict(re.findall(r"""(?m)^(\w+)(?:\s*:[^=\n]+)?\s*=\s*["']([^"'\n]+)["']""", read_text(path)))
    if "__version__" not in values:
        dist = site.dist("torch")
        return Torch(dist.version(), build_known=False) if dist else None
    torch = Torch(values["__version__"], values.get("cuda"), values.get("hip"), values.get("xpu"))
    lib = os.path.join(folder, "lib")
    archs = None
    if torch.cuda:
        archs = _archs(lib, b"sm_", _NVIDIA)
    elif torch.hip:
        archs = _archs(lib, b"gfx", _AMD)
    return torch._replace(cxx11_abi=_cxx11_abi(lib), archs=archs)


def with_faults(package: Package, dist: Dist, site: Site) -> Package:
    """With those of the files that `import torch` needs which this user may not read, or which are not there."""
    folder = _built_folder(site)
    if folder is None:
        return package
    version, lib = os.path.join(folder, "version.py"), os.path.join(folder, "lib")
    denied = ["torch/version.py"] if is_denied(version) else []
    libraries = [name for name in _VITAL_LIBRARIES if is_denied(os.path.join(lib, name))]
    # In a closed folder, even the names of another system are refused.
    denied += ["torch/lib"] if len(libraries) == len(_VITAL_LIBRARIES) else [f"torch/lib/{name}" for name in libraries]
    # A frozen app may hold it as bytecode alone, and has no RECORD to go by.
    is_lost = not (denied or os.path.exists(version) or os.path.exists(f"{version}c"))
    is_lost = is_lost and bool(package.checkout or "torch/version.py," in dist.record())
    missing = ("torch/version.py",) if is_lost else ()
    return package._replace(denied_files=(*package.denied_files, *denied), missing_files=missing)


def find_bytes(path: str, needle: bytes, section: str | None = None) -> Iterator[bytes]:
    """The text around each occurrence, read in pieces so that memory stays flat."""
    try:
        with open(path, "rb") as file:
            start, end = 0, os.path.getsize(path)
            try:
                binary = open_binary(file)
                found = binary.section(section) if section and isinstance(binary, Elf) else None
                if found:
                    start, end = found.offset, found.offset + found.size
            except BadBinary:
                pass  # then the whole file is searched
            for offset in range(start, min(end, os.path.getsize(path)), 1 << 20):
                file.seek(offset)
                block = file.read((1 << 20) + 512)
                at = block.find(needle)
                while 0 <= at < 1 << 20:
                    yield block[at : at + 512]
                    at = block.find(needle, at + 1)
    except OSError:
        return


def _archs(lib: str, needle: bytes, arch: bytes) -> tuple[str, ...] | None:
    """The list that `torch.cuda.get_arch_list()` returns, which is compiled in as one string."""
    pattern = re.compile(rb"%s(?:[ ;]%s)+(?=\0)" % (arch, arch))
    for name in _PYTHON_LIBRARIES:
        matches = map(pattern.match, find_bytes(os.path.join(lib, name), needle, ".rodata"))
        lists = [match[0] for match in matches if match]
        if lists:
            return tuple(re.split("[ ;]", max(lists, key=len).decode()))
    return None


def _cxx11_abi(lib: str) -> bool | None:
    path = os.path.join(lib, "libc10.so")
    if any(find_bytes(path, b"NSt7__cxx1112basic_string", ".dynstr")):
        return True
    if any(find_bytes(path, b"SourceLocationESs", ".dynstr")):
        return False
    return None


# What the dynamic loader would find in this environment.


def library_path() -> list[str]:
    """The folders in LD_LIBRARY_PATH."""
    return [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]


def newest(versions: Iterable[str], prefix: str) -> str | None:
    """2.32 from GLIBC_2.17 and GLIBC_2.32."""
    found = [name[len(prefix) :] for name in versions if name.startswith(prefix)]
    return max((version for version in found if version[:1].isdigit()), key=numbers, default=None)


class Loader:
    """Finds libraries and torch's symbols by reading files; it loads nothing."""

    def __init__(self, interpreter: Interpreter, site: Site) -> None:
        self._interpreter = interpreter
        self._site = site
        self._defined: dict[str | None, list[str]] = {}
        torch = _built_folder(site)
        self.torch_lib = os.path.join(torch, "lib") if torch else None

    def missing_from_torch(self, symbols: Iterable[str], kind: type[Elf | Pe]) -> set[str] | None:
        """Those that no library of torch exports; None if its libraries cannot be read or are another system's."""
        unresolved, compared = set(symbols), False
        if self.torch_lib is None:
            return None if unresolved else unresolved
        for name in entries(self.torch_lib):
            if unresolved and re.fullmatch(_TORCH_LIBRARY, name):
                path = os.path.join(self.torch_lib, name)
                try:
                    with open(path, "rb") as file:
                        binary = open_binary(file)
                        if isinstance(binary, kind):
                            unresolved -= binary.defines(unresolved)
                            compared = True
                except (OSError, BadBinary):
                    return None
        return unresolved if compared or not unresolved else None

    def find(self, name: str, first: Iterable[str] = ()) -> str | None:
        """Where an ELF library is. Those of torch and its NVIDIA packages count, as torch has loaded them by then."""
        for folder in (*first, *self._folders):
            path = os.path.join(folder, name)
            if os.path.exists(path):
                return path
        match = re.search(rb"\0(/[^\0]{0,300}/%s)\0" % re.escape(os.fsencode(name)), self._cache)
        return os.fsdecode(match[1]) if match and os.path.exists(os.fsdecode(match[1])) else None

    def missing_versions(self, needed: Iterable[tuple[str, str]], first: Iterable[str]) -> tuple[str, ...]:
        """The symbol versions that the runtime libraries surely lack. glibc's releases are compared by number."""
        missing = []
        for library, version in needed:
            if re.fullmatch(_RUNTIME_LIBRARY, library) and not re.match(r"GLIBC_\d", version):
                # Which copy is loaded depends on whether torch has asked for it before.
                copies = {self.find(library), self.find(library, first)}
                defined = [name for path in copies for name in self._versions_of(path)]
                if defined and version not in defined:
                    missing.append(f"{library} {version}")
        return tuple(missing)

    def _versions_of(self, path: str | None) -> list[str]:
        if path not in self._defined:
            self._defined[path] = []
            with contextlib.suppress(OSError, BadBinary), open(path or "", "rb") as file:
                binary = open_binary(file)
                if isinstance(binary, Elf):
                    self._defined[path] = binary.defined_versions()
        return self._defined[path]

    @cached_property
    def bundled(self) -> list[str]:
        """The folders of torch and of the NVIDIA packages."""
        folders = [self.torch_lib] if self.torch_lib else []
        for site in self._site.path:
            nvidia = os.path.join(site, "nvidia")
            folders += [os.path.join(nvidia, name, "lib") for name in entries(nvidia)]
        return folders

    @cached_property
    def glibcxx(self) -> str | None:
        """The newest GLIBCXX version of the libstdc++ that would be loaded, or None if that is unknown."""
        return newest(self._versions_of(self.find("libstdc++.so.6")), "GLIBCXX_")

    @cached_property
    def _folders(self) -> list[str]:
        triplet = f"{self._interpreter.platform.rpartition('-')[2]}-linux-gnu"
        prefixes = dict.fromkeys((self._interpreter.prefix, self._interpreter.base_prefix))
        conda = [os.path.join(p, "lib") for p in prefixes if os.path.isdir(os.path.join(p, "conda-meta"))]
        system = [f"/usr/lib/{triplet}", f"/lib/{triplet}", "/usr/lib64", "/lib64", "/usr/lib", "/lib"]
        return [*self.bundled, *conda, *library_path(), *system]

    @cached_property
    def _cache(self) -> bytes:
        with contextlib.suppress(OSError), open(_LOADER_CACHE, "rb") as file:
            return file.read()
        return b""
