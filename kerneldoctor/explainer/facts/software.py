"""The torch build and the packages that a text describes, with what their version numbers imply."""

from __future__ import annotations

import re
from collections.abc import Mapping

from kerneldoctor import catalogue
from kerneldoctor.explainer.facts.machine import Said, stated
from kerneldoctor.explainer.facts.statements import PACKAGES, VERSION, reported_installs, version_in
from kerneldoctor.explainer.search import Text
from kerneldoctor.model.environment import Package, Python, Torch
from kerneldoctor.model.versions import minor, numbers, older

# The newest flash-attn that each xformers accepts: xformers/ops/fmha/flash.py at each tag.
_FLASH_CEILINGS = {"0.0.30": "2.7.4", "0.0.31.post1": "2.8.0", "0.0.32.post2": "2.8.2"}
_RELEASE = r"(\d\d?\.\d\d?)"


def read_versions(text: Text, said: Said, lower: str) -> dict[str, str]:
    versions = {}
    for name in PACKAGES:
        if found := [version for value in said.get(name, ()) if (version := version_in(value))]:
            # collect_env gives torch twice, and only one of the two names the build.
            versions[name] = next((item for item in found if item.startswith(f"{found[0]}+")), found[0])
    for name, version in reported_installs(lower):
        if not versions.get(name, "").startswith(f"{version}+"):
            versions[name] = version
    if hit := text.first(r"with cuda \w{1,6} \(you have", "your installed torch==", r"environment torch version \("):
        running = hit.word(VERSION)
        if running and not versions.get("torch", "").startswith(running):
            versions["torch"] = running
    if "torch" not in versions and (prose := re.search(rf"torch[ =]{{1,2}}({VERSION})(?<=\+cpu)", lower)):
        versions["torch"] = prose[1]
    return versions


def read_absent(said: Said) -> frozenset[str]:
    return frozenset(name for name in PACKAGES if stated(said, name, r"(not installed|not found|none)\b"))


def read_torch(text: Text, said: Said, versions: Mapping[str, str], python: Python) -> Torch | None:
    version = versions.get("torch")
    if version is None:
        return None
    label = version.partition("+")[2]
    tag = re.search(r"cu(1\d)(\d)", label)
    rocm = re.search(rf"rocm{_RELEASE}", label)
    cuda = f"{tag[1]}.{tag[2]}" if tag else stated(said, "torch-cuda", _RELEASE)
    hip = rocm[1] if rocm else None if cuda or "cpu" in label else stated(said, "torch-hip", _RELEASE)
    xpu = "xpu" if "xpu" in label else None
    cpu = "cpu" in label or bool(stated(said, "torch-cuda", "(none)"))
    if not (cuda or hip or xpu or cpu):
        cuda = _implied_cuda(said, versions, version)
    torch = Torch(version, cuda, hip, xpu, build_known=bool(cuda or hip or xpu or cpu))
    flag = stated(said, "cxx11-abi", "(true|false|1|0)")
    abi = flag in ("true", "1") if flag else _published_abi(torch)
    return torch._replace(cxx11_abi=abi, archs=listed_archs(text, said) or _published_archs(torch, python))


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
    if not older(torch.version, "2.7"):
        return True
    if not _official(torch) or (minor(torch.version) == "2.6" and not torch.cuda):
        return None
    return torch.cuda == "12.6"


def listed_archs(text: Text, said: Said) -> tuple[str, ...] | None:
    hit = text.first(r"supports cuda capabilities ((?:(?:sm|compute)_\d{2,3}a?){1,30})")
    listed = hit[1] if hit else next(iter(said.get("archs", ())), "")
    return tuple(re.findall(r"(?:sm|compute)_\d{2,3}a?", listed)) or None


def _published_archs(torch: Torch, python: Python) -> tuple[str, ...] | None:
    """What pytorch.org's x86-64 builds hold, from its build scripts. Where builds differ, the widest list."""
    if not torch.cuda or not _official(torch) or python.machine == "aarch64" or older(torch.cuda, "11.8"):
        return None
    if older(torch.cuda, "12.8"):
        return tuple(f"sm_{sm}" for sm in (*([37] if numbers(torch.cuda)[0] == 11 else []), 50, 60, 70, 75, 80, 86, 90))
    if older(torch.version, "2.8") and python.os != "linux":
        return None
    volta = older(torch.cuda, "13.0") and minor(torch.version) in ("2.8", "2.9", "2.10")
    return tuple(f"sm_{sm}" for sm in (*([70] if volta else []), 75, 80, 86, 90, 100, 120))


def package(name: str, version: str, python: Python) -> Package:
    """A package with the torch that its version, or its build label, ties it to."""
    requires: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()
    label = version.partition("+")[2]
    if built := re.search(r"torch\.?(2\.\d{1,2})(?!\d)", label):
        requires = (f"torch>={built[1]}" if "andhigher" in label else f"torch=={built[1]}.*",)
    elif name == "xformers" and (pinned := catalogue.version_table("xformers_torch").get(version)):
        requires = (f"torch=={minor(pinned)}.*",)
    if name == "xformers" and version in _FLASH_CEILINGS and python.os != "windows":
        marks = ("flash-attn-from-2.7.1", f"flash-attn-to-{_FLASH_CEILINGS[version]}")
    return Package(name, version, requires, marks=marks)
