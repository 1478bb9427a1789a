"""The torch build and the packages that a text describes, with what their version numbers imply."""

from __future__ import annotations

import re
from collections.abc import Mapping

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Package, Python, Torch
from kerneldoctor.core.versions import minor, older
from kerneldoctor.explainer import data
from kerneldoctor.explainer.facts.machine import Said, stated
from kerneldoctor.explainer.facts.statements import PACKAGES, VERSION, reported_installs, version_in
from kerneldoctor.explainer.search import Text

_RELEASE = r"(\d\d?\.\d\d?)"
# A row of `conda list`, also in collect_env. It calls pip's copy torch, and gives that the build pypi_0.
_CONDA_TORCH = re.compile(r"\n(?:\[conda\] )?pytorch {1,60}(\d[\d.]{2,10})\S{0,20} {1,60}(?:py3|cuda|cpu|gpu)\S{0,60}_")


def read_versions(text: Text, said: Said, lower: str) -> dict[str, str]:
    """The version of each package that bears on attention."""
    versions = {}
    for name in PACKAGES:
        found = list(filter(None, map(version_in, said.get(name, ()))))
        if found:
            # collect_env gives torch twice, and only one of the two names the build.
            versions[name] = next((item for item in found if item.startswith(f"{found[0]}+")), found[0])
    for name, version in reported_installs(lower):
        if not versions.get(name, "").startswith(f"{version}+"):
            versions[name] = version
    hit = text.first(r"with cuda \w{1,6} \(you have", "your installed torch==", r"environment torch version \(")
    running = hit.word(VERSION) if hit else ""
    if not versions.get("torch", "").startswith(running):
        versions["torch"] = running
    if "torch" not in versions and (prose := re.search(rf"torch[ =]{{1,2}}({VERSION})(?<=\+cpu)", lower)):
        versions["torch"] = prose[1]
    return versions


def read_absent(said: Said) -> frozenset[str]:
    """The packages that the text says are not installed."""
    return frozenset(name for name in PACKAGES if stated(said, name, r"(not installed|not found|none)\b"))


def read_torch(text: Text, said: Said, versions: Mapping[str, str], python: Python) -> Torch | None:
    """The torch build, with what its version implies where the text does not say."""
    version = versions.get("torch")
    if version is None:
        return None
    label = version.partition("+")[2]
    tag = re.search(r"cu(1\d)(\d)", label)
    rocm = re.search(rf"rocm{_RELEASE}", label)
    cuda = f"{tag[1]}.{tag[2]}" if tag else stated(said, "torch-cuda", _RELEASE)
    hip = rocm[1] if rocm else None
    if not (hip or cuda or "cpu" in label):
        hip = stated(said, "torch-hip", _RELEASE)
    xpu = "xpu" if "xpu" in label else None
    cpu = "cpu" in label or bool(stated(said, "torch-cuda", "(none)"))
    if not (cuda or hip or xpu or cpu):
        cuda = _implied_cuda(said, versions, version)
    torch = Torch(version, cuda, hip, xpu, build_known=bool(cuda or hip or xpu or cpu))
    flag = stated(said, "cxx11-abi", "(true|false|1|0)")
    abi = flag in ("true", "1") if flag else _published_abi(torch)
    row = _CONDA_TORCH.search(text.lines)
    conda = bool(row and not label and version.startswith(row[1]))  # else pip has put another over it
    archs = _listed_archs(text, said) or _published_archs(torch, python)
    return torch._replace(cxx11_abi=abi, archs=archs, conda=conda)


def _implied_cuda(said: Said, versions: Mapping[str, str], version: str) -> str | None:
    runtimes = [found for name, found in versions.items() if name.startswith("nvidia-cuda-runtime")]
    # A bare "cuda" may be the toolkit's or the driver's, so it counts only if this release has such a build.
    cuda = minor(runtimes[0]) if len(runtimes) == 1 else stated(said, "cuda", _RELEASE)
    release = catalogue.torch_releases().get(minor(version))
    return cuda if release and cuda in release.cuda else None


def _official(torch: Torch) -> bool:
    """NVIDIA's containers and source builds, such as 2.6.0a0+df5bbc0, choose their own flags."""
    return bool(re.fullmatch(r"[\d.]+(?:dev\d*)?(?:\+(?:cu\d+|cpu|rocm[\d.]+))?", torch.version))


def _published_abi(torch: Torch) -> bool | None:
    if not older(torch.version, catalogue.floor("torch-cxx11-abi")):
        return True
    early = data.history().early_cxx11_abi.get(minor(torch.version))
    if not _official(torch) or (early and not torch.cuda):
        return None
    return torch.cuda in (early or ())


def _listed_archs(text: Text, said: Said) -> tuple[str, ...] | None:
    hit = text.first(r"supports cuda capabilities ((?:(?:sm|compute)_\d{2,3}a?){1,30})")
    listed = hit[1] if hit else next(iter(said.get("archs", ())), "")
    return tuple(re.findall(r"(?:sm|compute)_\d{2,3}a?", listed)) or None


def _published_archs(torch: Torch, python: Python) -> tuple[str, ...] | None:
    """What pytorch.org's x86-64 builds hold, from its build scripts. Where builds differ, the widest list."""
    if not torch.cuda or not _official(torch) or python.machine == "aarch64":
        return None
    for build in data.history().torch_builds:
        if older(torch.cuda, build.cuda_from) or older(torch.version, build.torch_from):
            continue
        if build.os in (None, python.os):
            return tuple(f"sm_{sm}" for sm in build.archs) or None
    return None


def package(name: str, version: str, python: Python) -> Package:
    """A package with the torch that its version, or its build label, ties it to."""
    requires: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()
    label = version.partition("+")[2]
    built = re.search(r"torch\.?(2\.\d{1,2})(?!\d)", label)
    pinned = catalogue.version_table("xformers_torch").get(version)
    if built:
        requires = (f"torch>={built[1]}" if "andhigher" in label else f"torch=={built[1]}.*",)
    elif name == "xformers" and pinned:
        requires = (f"torch=={minor(pinned)}.*",)
    accepted = data.history().xformers_flash.get(version)
    if name == "xformers" and accepted and python.os != "windows":
        marks = (f"flash-attn-from-{accepted[0]}", f"flash-attn-to-{accepted[1]}")
    return Package(name, version, requires, marks=marks)
