"""Will these compiled files load beside this torch, and do they hold code for this GPU?"""

from __future__ import annotations

import re

from kerneldoctor import catalogue
from kerneldoctor.binary.symbols import string_abi
from kerneldoctor.model.environment import Environment, Extension, Package, Torch
from kerneldoctor.model.finding import Finding, error, note, warning
from kerneldoctor.model.gpu import Gpu
from kerneldoctor.model.text import listing, shorten
from kerneldoctor.model.versions import numbers, older
from kerneldoctor.rules import loading
from kerneldoctor.rules.hardware import code_runs
from kerneldoctor.rules.machine import can_jit
from kerneldoctor.rules.needs import needs_of

_CUDA_RUNTIME = r"libcudart(?:-\w+)?\.so\.(\d+)|cudart64_(\d\d)"
_HIP_RUNTIME = r"libamdhip64\.so(?:\.(\d+))?|amdhip64(?:_(\d+))?"
# Judged on their own, or supplied by the driver at run time.
_JUDGED_ELSEWHERE = r"libcudart|libamdhip|libcuda\.so|libnvidia-|libtorch|libc10|libpython|ld-linux"
_NO_LIBRARIES = r"(?i)(torch|numpy|einops|packaging|ninja|triton)(?![\w.-])"


def load_findings(env: Environment, package: Package, backend: str | None = None) -> list[Finding]:
    """One finding for each kind of fault, however many files share it."""
    if choice := loading.absent_choice(env, package):
        toolkit = (env.torch.cuda or env.torch.hip) if env.torch else None
        build = " ".join(filter(None, [{"cuda": "CUDA", "rocm": "ROCm"}.get(choice.torch, choice.torch), toolkit]))
        code = "cuda-mismatch" if package.extensions else "arch-missing"
        return [error(code, f"{package.name} {package.version} holds no compiled kernels for a torch with {build}")]
    by_kind: dict[tuple[str, str], Finding] = {}
    for extension in loading.loaded(env, package, backend):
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
    if getattr(catalogue.backends().get(backend or ""), "extension", None) == "":
        return []
    what = f"{package.name} {package.version}"
    if absent := loading.absent_use(package, backend, gpu):
        return [error("arch-missing", f"{what} was built without {absent.name}, which the {gpu.label} uses")]
    used, found = loading.uses(package, backend, gpu), []
    needs = needs_of(env, catalogue.packages().get(package.name))
    jit = can_jit(env, needs.cuda if needs else None)
    for extension in loading.loaded(env, package, backend):
        own = next((use for use in used if use.name in extension.path), None)
        idle = own is None and loading.is_specialised(package, extension)  # loaded, but never called on this GPU
        if extension.unreadable or extension.gpu_code == () or idle:
            continue
        answer = code_runs(extension.gpu_code, gpu, jit=jit, oldest=own.oldest_code if own else 0)
        if answer == "no":
            has = listing(extension.gpu_code or ())
            return [error("arch-missing", f"{what} ({extension.path}) has no code for the {gpu.label}, only {has}")]
        if answer == "unknown":
            found = [note("unknown", f"whether {what} ({extension.path}) has code for the {gpu.label} is unknown")]
    return found
