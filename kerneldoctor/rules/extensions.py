"""Will these compiled files load beside this torch, and do they hold code for this GPU?"""

from __future__ import annotations

import re

from kerneldoctor import catalogue
from kerneldoctor.binary.symbols import string_abi
from kerneldoctor.model.environment import Environment, Extension, Package, Torch
from kerneldoctor.model.finding import Finding, note
from kerneldoctor.model.gpu import Gpu
from kerneldoctor.model.text import listing, shorten
from kerneldoctor.model.versions import minor, numbers, older
from kerneldoctor.rules import loading
from kerneldoctor.rules.hardware import code_runs
from kerneldoctor.rules.machine import can_jit
from kerneldoctor.rules.needs import needs_of
from kerneldoctor.rules.subject import Subject

_CUDA_RUNTIME = r"libcudart(?:-\w+)?\.so\.(\d+)|cudart64_(\d\d)"
_HIP_RUNTIME = r"libamdhip64\.so(?:\.(\d+))?|amdhip64(?:_(\d+))?"
# Judged on their own, or supplied by the driver at run time.
_JUDGED_ELSEWHERE = r"libcudart|libamdhip|libcuda\.so|libnvidia-|libtorch|libc10|libpython|ld-linux"
_NO_LIBRARIES = ("torch", "numpy", "einops", "packaging", "ninja", "triton")


def load_findings(env: Environment, package: Package, backend: str | None = None) -> list[Finding]:
    """One finding for each kind of fault, however many files share it."""
    choice = loading.absent_choice(env, package)
    if choice:
        toolkit = (env.torch.cuda or env.torch.hip) if env.torch else None
        build = " ".join(filter(None, [{"cuda": "CUDA", "rocm": "ROCm"}.get(choice.torch, choice.torch), toolkit]))
        code = "cuda-mismatch" if package.extensions else "arch-missing"
        return [Subject.of(package).error(code, f"holds no compiled kernels for a torch with {build}")]
    by_kind: dict[tuple[str, str], Finding] = {}
    for extension in loading.loaded(env, package, backend):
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
    for floor in loading.mark_values(package, "needs-torch-"):
        if older(torch.version, floor):
            predicate = f"needs torch {floor} or later: it imports names that torch {torch.version} lacks"
            found.append(subject.error("torch-mismatch", predicate))
    for limit in loading.mark_values(package, "fails-from-torch-"):
        if not older(torch.version, limit) and not _is_prerelease_of(torch, limit):
            predicate = f"needs a torch before {limit}: it imports names that torch {torch.version} no longer has"
            found.append(subject.error("torch-mismatch", predicate))
    for digits in loading.mark_values(package, "built-for-cu"):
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
    platform = loading.other_platform(env, extension)
    if platform:
        return [file.error("wheel-tag-mismatch", f"is named for {platform}, so this Python does not import it")]
    if extension.unreadable:
        return [note("unknown", f"whether {file.label} loads is unknown: {extension.unreadable}")]
    other = loading.other_python(env, extension)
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
        predicate = f"needs {library} with {version}, which the one here lacks"
        found.append(file.error("runtime-too-old", predicate, "" if version.startswith("GLIBC_") else conda))
    absent = [name for name in extension.missing_libraries if not re.match(_JUDGED_ELSEWHERE, name)]
    if absent:
        from kerneldoctor.rules.ranges import applying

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
        message = f"whether {file.label} fits this torch is unknown: torch's libraries cannot be compared"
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
    absent = loading.absent_use(package, backend, gpu)
    if absent:
        predicate = f"was built without {absent.name}, which the {gpu.label} uses"
        return [Subject.of(package).error("arch-missing", predicate)]
    used, found = loading.uses(package, backend, gpu), []
    needs = needs_of(env, catalogue.packages().get(package.name))
    jit = can_jit(env, needs.cuda if needs else None)
    for extension in loading.loaded(env, package, backend):
        own = next((use for use in used if use.name in extension.path), None)
        idle = own is None and loading.is_specialised(package, extension)  # loaded, but never called on this GPU
        if extension.unreadable or extension.gpu_code == () or idle:
            continue
        file = Subject.of(package, extension.path)
        answer = code_runs(extension.gpu_code, gpu, jit=jit, oldest=own.oldest_code if own else 0)
        if answer == "no":
            has = listing(extension.gpu_code or ())
            return [file.error("arch-missing", f"has no code for the {gpu.label}, only {has}")]
        if answer == "unknown":
            found = [note("unknown", f"whether {file.label} has code for the {gpu.label} is unknown")]
    return found
