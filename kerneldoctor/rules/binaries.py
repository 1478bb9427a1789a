"""Will these compiled files load beside this torch, and do they hold code for this GPU?"""

from __future__ import annotations

import re

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import ExtensionUse, LibraryChoice
from kerneldoctor.core.environment import Environment, Extension, Gpu, Package, Torch
from kerneldoctor.core.finding import Finding, Subject, note
from kerneldoctor.core.text import listing, shorten
from kerneldoctor.core.versions import minor, numbers, older
from kerneldoctor.rules import multigpu
from kerneldoctor.rules.hardware import code_runs
from kerneldoctor.rules.machine import can_jit, needs_of
from kerneldoctor.rules.requirements import applying

_TAGGED = r"\.(?:cpython-|cp)3(\d+t?)[dm]*-[\w-]+\.(?:so|pyd)$"
_PLATFORM = r"\.(?:cpython-|cp)3\d+t?[dm]*-([\w-]+)\.(?:so|pyd)$"
_MACHINES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_PYTHONS_LIBRARY = r"(?:lib)?python3\.?(\d+t?)[dm]*\.(?:so|dll)"
_CUDA_RUNTIME = r"libcudart(?:-\w+)?\.so\.(\d+)|cudart64_(\d\d)"
_HIP_RUNTIME = r"libamdhip64\.so(?:\.(\d+))?|amdhip64(?:_(\d+))?"
# Judged on their own, or supplied by the driver at run time.
_JUDGED_ELSEWHERE = r"libcudart|libamdhip|libcuda\.so|libnvidia-|libtorch|libc10|libpython|ld-linux"
_NO_LIBRARIES = ("torch", "numpy", "einops", "packaging", "ninja", "triton")


def string_abi(symbol: str) -> bool | None:
    """True if a mangled name uses the C++11 std::string, False for the old one, None if it uses neither."""
    if "__cxx11" in symbol or "B5cxx11" in symbol:
        return True
    position = 0
    # Identifiers carry their length; skip them, or "Ss" inside a name would count.
    token = re.compile(r"Ss|[ST][0-9A-Z]*_|L[a-z]n?[0-9]+E|[CD][0-9]|[0-9]{1,4}")
    while match := token.search(symbol, position):
        if match[0] == "Ss":
            return False
        position = match.end()
        if match[0].isdecimal():
            position += int(match[0])
    return None


def is_torch_symbol(symbol: str) -> bool:
    """Is this name one that torch's libraries define: in its C++ namespaces (Itanium or MSVC) or its C shim?"""
    return bool(
        re.match(
            r"aoti_torch_|torch_|THP[A-Z]"
            r"|_Z(?:T[VISHW]|GV|T[hv][n0-9_]+|Z)?N[KRO]*(?:3c10|4c10d|2at|5torch|6caffe2|8pybind116detail11type_casterIN(?:2at|3c10))"
            r"|_Z[0-9]+THP"
            r"|\?[^@]*@(?:[^@]+@)*?(?:c10|at|torch|caffe2)@@",
            symbol,
        )
    )


# Which of a package's compiled files does this backend load, with this torch and on this GPU?


@multigpu.per_gpu(multigpu.union)
def loaded(env: Environment, package: Package, backend: str | None) -> list[Extension]:
    """Only these are judged and tested. A fault in any other harms nobody here."""
    extensions = [extension for extension in package.extensions if _is_chosen(env, package, extension)]
    # A checkout that was built for several Pythons or systems holds a module once for each.
    served = {_module_of(extension) for extension in extensions if not _is_foreign(env, extension)}
    extensions = [e for e in extensions if not (_is_foreign(env, e) and _module_of(e) in served)]
    addon = catalogue.addons().get(package.name)
    if addon and addon.loads:
        return [extension for extension in extensions if re.match(addon.loads, extension.path)]
    spec = catalogue.packages().get(package.name)
    if spec is None or spec.imports_all or env.gpu is None:
        return extensions
    if absent_use(package, backend, env.gpu):  # it cannot work anyway, so everything that is wrong with it is said
        return extensions
    wanted = uses(package, backend, env.gpu)
    return [e for e in extensions if not is_specialised(package, e) or any(use.name in e.path for use in wanted)]


def other_python(env: Environment, extension: Extension) -> str | None:
    """The Python that its name or its libraries tie it to, such as 3.10 or 3.13t, if that is not this one."""
    matches = [re.search(_TAGGED, extension.path), *(re.match(_PYTHONS_LIBRARY, name) for name in extension.libraries)]
    for match in filter(None, matches):
        if env.python.abi and f"cp3{match[1]}" != env.python.abi:
            return f"3.{match[1]}"
    return None


def other_platform(env: Environment, extension: Extension) -> str | None:
    """The platform that its suffix names, if this Python surely does not look for that suffix."""
    python, match = env.python, re.search(_PLATFORM, extension.path)
    if python.os not in ("linux", "windows", "macos"):
        return None
    if match is None:
        return "Windows" if extension.path.endswith(".pyd") and python.os != "windows" else None
    tag = match[1]
    system = "windows" if tag.startswith("win") else "macos" if tag == "darwin" else "linux" if "linux" in tag else None
    machine = next((name for word, name in _MACHINES.items() if word in tag), None)
    # Before 3.11, a Python on musl named its extensions as on glibc.
    on_musl = any(name.startswith("musllinux") for name in python.platforms) and not older(python.version, "3.11")
    other_libc = ("musl" in tag and python.glibc) or ("linux-gnu" in tag and on_musl)
    other_machine = machine and python.machine in _MACHINES and machine != python.machine
    return tag if system not in (None, python.os) or other_libc or other_machine else None


def _is_foreign(env: Environment, extension: Extension) -> bool:
    return bool(other_python(env, extension) or other_platform(env, extension))


def _module_of(extension: Extension) -> str:
    return re.sub(r"\.[^/]*$", "", extension.path)


def uses(package: Package, backend: str | None, gpu: Gpu) -> list[ExtensionUse]:
    """The GPU-specific extensions that this backend calls on this GPU."""
    named = getattr(catalogue.backends().get(backend or ""), "extension", None)
    if named is not None:
        return [use for use in _special(package) if use.name == named]
    return [use for use in _special(package) if _serves(use, gpu, package)]


def absent_use(package: Package, backend: str | None, gpu: Gpu) -> ExtensionUse | None:
    """One that it needs and was built without."""
    built = [extension.path for extension in package.extensions if is_specialised(package, extension)]
    for use in uses(package, backend, gpu):
        if built and not use.optional and not any(use.name in path for path in built):
            return use
    return None


def is_specialised(package: Package, extension: Extension) -> bool:
    """Do only some GPUs use this extension?"""
    return any(use.name in extension.path for use in _special(package))


def absent_choice(env: Environment, package: Package) -> LibraryChoice | None:
    """The library that it needs for this build of torch, if it has none."""
    present = [_choice_of(package, e) for e in package.extensions if _is_chosen(env, package, e)]
    for choice in catalogue.choices():
        needed = choice.package == package.name and choice.required and choice.torch == _torch_kind(env)
        if needed and choice not in present and package.build:  # with no `build`, its files were never read
            return choice
    return None


def mark_values(package: Package, prefix: str) -> list[str]:
    """What the catalogue's marks of this name found in its files."""
    return [mark[len(prefix) :] for mark in package.marks if mark.startswith(prefix)]


def _special(package: Package) -> tuple[ExtensionUse, ...]:
    spec = catalogue.packages().get(package.name)
    return spec.extensions if spec else ()


def _serves(use: ExtensionUse, gpu: Gpu, package: Package) -> bool:
    in_version = use.below_version is None or older(package.version, use.below_version)
    return in_version and any(span.holds(gpu.sm) for span in use.gpus)


def _choice_of(package: Package, extension: Extension) -> LibraryChoice | None:
    for choice in catalogue.choices():
        if choice.package == package.name and re.search(choice.path, extension.path):
            return choice
    return None


def _torch_kind(env: Environment) -> str:
    torch = env.torch
    if torch is None or not torch.build_known:
        return {"nvidia": "cuda", "amd": "rocm"}[env.gpu.vendor] if env.gpu else "cpu"
    for kind, version in (("cuda", torch.cuda), ("rocm", torch.hip), ("xpu", torch.xpu)):
        if version:
            return kind
    return "cpu"


def _is_chosen(env: Environment, package: Package, extension: Extension) -> bool:
    choice = _choice_of(package, extension)
    if choice is None:
        return True
    if choice.torch != _torch_kind(env):
        return False
    if choice.gpus and env.gpu and not any(span.holds(env.gpu.sm) for span in choice.gpus):
        return False
    floors = mark_values(package, choice.torch_from) if choice.torch_from else []
    if env.torch and any(older(env.torch.version, floor) for floor in floors):
        return False
    if choice.by_release and env.torch:
        return minor(env.torch.version).replace(".", "") in re.findall(choice.path, extension.path)
    toolkit = _toolkit(choice, extension)
    ours = (env.torch.cuda or env.torch.hip) if env.torch else None
    return toolkit is None or ours is None or toolkit == _nearest_toolkit(package, choice, numbers(ours, 2))


def _toolkit(choice: LibraryChoice, extension: Extension) -> tuple[int, ...] | None:
    """The CUDA or ROCm in a library's name: cuda128 is 12.8, and rocm714 is 7.14."""
    match = re.search(choice.path, extension.path)
    if match is None or not match.groups():
        return None
    cut = 1 if choice.torch == "rocm" else 2
    return int(match[1][:cut]), int(match[1][cut:])


def _nearest_toolkit(package: Package, choice: LibraryChoice, ours: tuple[int, ...]) -> tuple[int, ...] | None:
    """Within the same major version: the newest that is not newer than torch's, else the oldest."""
    offered = (_toolkit(choice, extension) for extension in package.extensions)
    same_major = [toolkit for toolkit in offered if toolkit and toolkit[0] == ours[0]]
    return max((toolkit for toolkit in same_major if toolkit <= ours), default=min(same_major, default=None))


def load_findings(env: Environment, package: Package, backend: str | None = None) -> list[Finding]:
    """One finding for each kind of fault, however many files share it."""
    choice = absent_choice(env, package)
    if choice:
        toolkit = (env.torch.cuda or env.torch.hip) if env.torch else None
        build = " ".join(filter(None, [{"cuda": "CUDA", "rocm": "ROCm"}.get(choice.torch, choice.torch), toolkit]))
        code = "cuda-mismatch" if package.extensions else "arch-missing"
        return [Subject.of(package).error(code, f"holds no compiled kernels for a torch with {build}")]
    by_kind: dict[tuple[str, str], Finding] = {}
    for extension in loaded(env, package, backend):
        for finding in _one(env, package, extension):
            by_kind.setdefault((finding.code, finding.severity), finding)
    for finding in source_findings(env, package):
        by_kind.setdefault((finding.code, finding.severity), finding)
    return list(by_kind.values())


def source_findings(env: Environment, package: Package) -> list[Finding]:
    """Why its own Python code stops its import beside this torch, as the catalogue's marks tell."""
    torch, subject, found = env.torch, Subject.of(package), []
    if torch is None:
        return []
    for floor in mark_values(package, "needs-torch-"):
        if older(torch.version, floor):
            predicate = f"needs torch {floor} or later: it imports names that torch {torch.version} lacks"
            found.append(subject.error("torch-mismatch", predicate))
    for limit in mark_values(package, "fails-from-torch-"):
        if not older(torch.version, limit) and not _is_prerelease_of(torch, limit):
            predicate = f"needs a torch before {limit}: it imports names that torch {torch.version} no longer has"
            found.append(subject.error("torch-mismatch", predicate))
    for digits in mark_values(package, "built-for-cu"):
        cuda = f"{digits[:2]}.{digits[2:]}"
        for mark, parts in (("same-cuda-major", 1), ("same-cuda-minor", 2)):
            if torch.cuda and mark in package.marks and numbers(cuda, parts) != numbers(torch.cuda, parts):
                predicate = f"was built with CUDA {cuda}, and refuses torch {torch.version}, which has {torch.cuda}"
                found.append(subject.error("cuda-mismatch", predicate))
    return found


def _is_prerelease_of(torch: Torch, release: str) -> bool:
    """It may come from before the change."""
    return minor(torch.version) == release and not is_released(torch)


def is_released(torch: Torch) -> bool:
    """False for a nightly, a container's own build and one from source."""
    return re.fullmatch(r"[\d.]+(\.post\d+)?", torch.version.partition("+")[0]) is not None


def _one(env: Environment, package: Package, extension: Extension) -> list[Finding]:
    file, python, found = Subject.of(package, extension.path), env.python, []
    if extension.machine and python.machine and extension.machine != python.machine:
        return [file.error("wheel-tag-mismatch", f"is built for {extension.machine}, and this is {python.machine}")]
    platform = other_platform(env, extension)
    if platform:
        return [file.error("wheel-tag-mismatch", f"is named for {platform}, so this Python does not import it")]
    if extension.unreadable:
        return [note("unknown", f"cannot tell if {file.label} loads: {extension.unreadable}")]
    other = other_python(env, extension)
    if other:
        return [file.error("wheel-tag-mismatch", f"is built for Python {other}, and this is {python.version}")]
    if env.torch:
        found += _runtime(file, extension, env.torch) + _symbols(file, extension, env.torch)
    if older(python.glibc, extension.glibc):
        found.append(file.error("runtime-too-old", f"needs glibc {extension.glibc}, and this is {python.glibc}"))
    conda = "conda install -c conda-forge libstdcxx-ng" if python.installer == "conda" else ""
    if older(extension.system_glibcxx, extension.glibcxx):
        predicate = f"needs libstdc++ with GLIBCXX_{extension.glibcxx}, and this has {extension.system_glibcxx}"
        found.append(file.error("runtime-too-old", predicate, conda))
    elif extension.missing_versions:
        library, _, version = extension.missing_versions[0].partition(" ")
        predicate = f"needs {library} with {version}, and the installed one lacks that"
        found.append(file.error("runtime-too-old", predicate, "" if version.startswith("GLIBC_") else conda))
    absent = [name for name in extension.missing_libraries if not re.match(_JUDGED_ELSEWHERE, name)]
    if absent:
        # One of its dependencies may load the library first.
        sure = all(item.name in _NO_LIBRARIES for item in applying(package.requires, env.python))
        say = file.error if sure else file.note
        found.append(say("dependency-missing", f"links {listing(absent)}, which the loader cannot find"))
    return found


def _linked(pattern: str, extension: Extension) -> tuple[str | None, int | None]:
    """The runtime library that it links, and that library's major version."""
    for name in extension.libraries:
        match = re.match(pattern, name, re.IGNORECASE)
        if match:
            major = match[1] or match[2]
            return name, int(major) if major else None
    return None, None


def _runtime(file: Subject, extension: Extension, torch: Torch) -> list[Finding]:
    toolkits = (("CUDA", _CUDA_RUNTIME, "c10_cuda", torch.cuda), ("ROCm", _HIP_RUNTIME, "c10_hip", torch.hip))
    for label, pattern, torch_library, version in toolkits:
        library, major = _linked(pattern, extension)
        uses_toolkit = library or any(torch_library in name for name in extension.libraries)
        if uses_toolkit and torch.cpu_only:
            return [file.error("torch-cpu-only", f"is built for {label}, and torch {torch.version} is CPU-only")]
        if uses_toolkit and torch.build_known and not version:
            return [file.error("wrong-vendor", f"is built for {label}, and torch {torch.version} is not")]
        if library and version and major not in (None, numbers(version)[0]):
            predicate = f"links {label} {major} ({library}), and torch {torch.version} has {label} {version}"
            if library.endswith(".dll") or library in extension.missing_libraries:
                return [file.error("cuda-mismatch", predicate)]
            return [file.warning("cuda-mismatch", f"{predicate}; it loads only because this machine has both")]
    return []


def _symbols(file: Subject, extension: Extension, torch: Torch) -> list[Finding]:
    if extension.missing_symbols is None:
        message = f"cannot tell if {file.label} fits this torch: torch's libraries cannot be compared"
        return [note("unknown", message)]
    other_abi = [
        name
        for name in extension.missing_symbols
        if torch.cxx11_abi is not None and name.startswith("_Z") and string_abi(name) is (not torch.cxx11_abi)
    ]
    rest = [name for name in extension.missing_symbols if name not in other_abi]
    found = []
    if other_abi:
        ours, theirs = ("old", "C++11") if torch.cxx11_abi else ("C++11", "old")
        predicate = f"uses the {ours} C++ ABI, and torch {torch.version} uses the {theirs} one"
        found.append(file.error("cxx-abi-mismatch", predicate))
    if rest:
        predicate = (
            f"was built for another torch: {torch.version} lacks {len(rest)} of the "
            f"{extension.torch_symbols} symbols that it needs, such as {shorten(min(rest, key=len), 80)}"
        )
        found.append(file.error("torch-mismatch", predicate))
    return found


def arch_findings(env: Environment, package: Package, backend: str | None, gpu: Gpu) -> list[Finding]:
    """Only the extensions that this backend calls on this GPU must hold code for it."""
    if getattr(catalogue.backends().get(backend or ""), "extension", None) == "":
        return []
    absent = absent_use(package, backend, gpu)
    if absent:
        predicate = f"was built without {absent.name}, which the {gpu.label} uses"
        return [Subject.of(package).error("arch-missing", predicate)]
    used, found = uses(package, backend, gpu), []
    needs = needs_of(env, catalogue.packages().get(package.name))
    jit = can_jit(env, needs.cuda if needs else None)
    for extension in loaded(env, package, backend):
        own = next((use for use in used if use.name in extension.path), None)
        idle = own is None and is_specialised(package, extension)  # loaded, but never called on this GPU
        if extension.unreadable or extension.gpu_code == () or idle:
            continue
        file = Subject.of(package, extension.path)
        answer = code_runs(extension.gpu_code, gpu, jit=jit, oldest=own.oldest_code if own else 0)
        if answer == "no":
            has = listing(extension.gpu_code or ())
            return [file.error("arch-missing", f"has no code for the {gpu.label}, only {has}")]
        if answer == "unknown":
            found = [note("unknown", f"cannot tell if {file.label} has code for the {gpu.label}")]
    return found
