"""Will these compiled files load beside this torch, and do they hold code for this GPU?"""

from __future__ import annotations

import re

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import ExtensionUse
from kerneldoctor.compat import code_runs, numbers, older, string_abi
from kerneldoctor.model.environment import Environment, Extension, Package, Torch
from kerneldoctor.model.finding import Finding, error, note, warning
from kerneldoctor.model.gpu import Gpu
from kerneldoctor.rules.machine import can_jit
from kerneldoctor.text import listing, shorten

_CUDA_RUNTIME = r"libcudart(?:-\w+)?\.so\.(\d+)|cudart64_(\d\d)"
_HIP_RUNTIME = r"libamdhip64\.so(?:\.(\d+))?|amdhip64(?:_(\d+))?"
# Judged on their own, or supplied by the driver at run time.
_JUDGED_ELSEWHERE = r"libcudart|libamdhip|libcuda\.so|libnvidia-|libtorch|libc10|libpython|ld-linux"
_NO_LIBRARIES = r"(?i)(torch|numpy|einops|packaging|ninja|triton)(?![\w.-])"


def load_findings(env: Environment, package: Package) -> list[Finding]:
    """One finding for each kind of fault, however many files share it."""
    by_kind: dict[tuple[str, str], Finding] = {}
    for extension in package.extensions:
        for finding in _one(env, package, extension):
            by_kind.setdefault((finding.code, finding.severity), finding)
    return list(by_kind.values())


def _one(env: Environment, package: Package, extension: Extension) -> list[Finding]:
    what = f"{package.name} {package.version} ({extension.path})"
    if extension.unreadable:
        return [note("unknown", f"whether {what} loads is unknown: {extension.unreadable}")]
    python, found = env.python, []
    if extension.machine and python.machine and extension.machine != python.machine:
        return [error("wheel-tag-mismatch", f"{what} is built for {extension.machine}, and this is {python.machine}")]
    if env.torch:
        found += _runtime(what, extension, env.torch) + _symbols(what, extension, env.torch)
    if older(python.glibc, extension.glibc):
        found.append(error("runtime-too-old", f"{what} needs glibc {extension.glibc}, and this is {python.glibc}"))
    if older(extension.system_glibcxx, extension.glibcxx):
        message = f"{what} needs libstdc++ with GLIBCXX_{extension.glibcxx}, and this has {extension.system_glibcxx}"
        fix = "conda install -c conda-forge libstdcxx-ng" if python.installer == "conda" else ""
        found.append(error("runtime-too-old", message, fix))
    if absent := [name for name in extension.missing_libraries if not re.match(_JUDGED_ELSEWHERE, name)]:
        # One of its dependencies may load the library first.
        sure = all(re.match(_NO_LIBRARIES, line) or "extra" in line for line in package.requires)
        message = f"{what} links {listing(absent)}, which the loader cannot find"
        found.append((error if sure else note)("dependency-missing", message))
    return found


def _linked(pattern: str, extension: Extension) -> tuple[str, int | None] | None:
    for name in extension.libraries:
        if match := re.match(pattern, name, re.IGNORECASE):
            return name, int(major) if (major := match[1] or match[2]) else None
    return None


def _runtime(what: str, extension: Extension, torch: Torch) -> list[Finding]:
    for label, pattern, theirs in (("CUDA", _CUDA_RUNTIME, torch.cuda), ("ROCm", _HIP_RUNTIME, torch.hip)):
        linked = _linked(pattern, extension)
        suffix = "_cuda" if label == "CUDA" else "_hip"
        if not theirs and torch.build_known and (linked or any(f"c10{suffix}" in n for n in extension.libraries)):
            if torch.cpu_only:
                return [error("torch-cpu-only", f"{what} is built for {label}, and torch {torch.version} is CPU-only")]
            return [error("wrong-vendor", f"{what} is built for {label}, and torch {torch.version} is not")]
        if linked and theirs and linked[1] not in (None, numbers(theirs)[0]):
            message = f"{what} links {label} {linked[1]} ({linked[0]}), and torch {torch.version} has {label} {theirs}"
            if linked[0].endswith(".dll") or linked[0] in extension.missing_libraries:
                return [error("cuda-mismatch", message)]
            return [warning("cuda-mismatch", f"{message}; it loads only because this machine has both")]
    return []


def _symbols(what: str, extension: Extension, torch: Torch) -> list[Finding]:
    if extension.missing_symbols is None:
        return [note("unknown", f"whether {what} fits this torch is unknown: torch's libraries cannot be compared")]
    other_abi = [
        name
        for name in extension.missing_symbols
        if torch.cxx11_abi is not None and name.startswith("_Z") and string_abi(name) is (not torch.cxx11_abi)
    ]
    rest = [name for name in extension.missing_symbols if name not in other_abi]
    found = []
    if other_abi:
        ours, theirs = ("old", "C++11") if torch.cxx11_abi else ("C++11", "old")
        message = f"{what} uses the {ours} C++ ABI, and torch {torch.version} uses the {theirs} one"
        found.append(error("cxx-abi-mismatch", message))
    if rest:
        message = (
            f"{what} was built for another torch: {torch.version} lacks {len(rest)} of the "
            f"{extension.torch_symbols} symbols that it needs, such as {shorten(min(rest, key=len), 80)}"
        )
        found.append(error("torch-mismatch", message))
    return found


def arch_findings(env: Environment, package: Package, backend: str | None, gpu: Gpu) -> list[Finding]:
    """Only the extensions that this backend calls on this GPU must hold code for it."""
    spec = catalogue.packages().get(package.name)
    special = spec.extensions if spec else ()
    named = getattr(catalogue.backends().get(backend or ""), "extension", None)
    if named == "":
        return []
    used = [use for use in special if (use.name == named if named else _serves(use, gpu, package))]
    what = f"{package.name} {package.version}"
    specialised = [e for e in package.extensions if any(use.name in e.path for use in special)]
    for use in used:
        if specialised and not use.optional and not any(use.name in e.path for e in specialised):
            return [error("arch-missing", f"{what} was built without {use.name}, which the {gpu.label} uses")]
    found = []
    for extension in package.extensions:
        own = next((use for use in used if use.name in extension.path), None)
        if extension.unreadable or extension.gpu_code == () or (extension in specialised and own is None):
            continue
        answer = code_runs(extension.gpu_code, gpu, jit=can_jit(env), oldest=own.oldest_code if own else 0)
        if answer == "no":
            has = listing(extension.gpu_code or ())
            return [error("arch-missing", f"{what} ({extension.path}) has no code for the {gpu.label}, only {has}")]
        if answer == "unknown":
            found = [note("unknown", f"whether {what} ({extension.path}) has code for the {gpu.label} is unknown")]
    return found


def _serves(use: ExtensionUse, gpu: Gpu, package: Package) -> bool:
    in_version = use.below_version is None or older(package.version, use.below_version)
    return in_version and any(span.holds(gpu.sm) for span in use.gpus)
