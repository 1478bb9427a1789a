"""Commands to paste, spelled for this interpreter, shell and installer. Pure."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment, Python, Torch
from kerneldoctor.model.finding import Command
from kerneldoctor.model.plan import BuiltFor
from kerneldoctor.model.text import printable, redact
from kerneldoctor.model.versions import channel, minor, numbers, older
from kerneldoctor.rules.hardware import JETSONS

_TORCH_INDEX = "https://download.pytorch.org/whl/"


def command(python: Python, *words: str) -> str:
    if python.shell == "posix":
        return shlex.join(words)
    if python.shell == "cmd":
        return " ".join(w if re.fullmatch(r"[\w.:/\\+=@-]+", w) else '"{}"'.format(w.replace('"', "")) for w in words)
    quoted = [w if re.fullmatch(r"\w[\w.:/\\+=@-]*|-[\w-]+", w) else "'{}'".format(w.replace("'", "''")) for w in words]
    return ("& " if quoted[0] != words[0] else "") + " ".join(quoted)


def unset(python: Python, name: str) -> str:
    return {"posix": f"unset {name}", "cmd": f"set {name}="}.get(python.shell, f"Remove-Item Env:{name}")


def pip(env: Environment, verb: str, *args: str) -> str:
    python = env.python
    if python.installer == "uv":
        return command(python, "uv", "pip", verb, "--python", python.executable, *args)
    if not python.has_pip:
        ours = "pip" if python.launcher == "kerneldoctor" else None
        start = [ours] if ours else [python.launcher, "-m", "pip"]
        return command(python, *start, "--python", python.executable, verb, *args)
    # ComfyUI starts its embedded Python with -s, so a package in the user's site would stay invisible to it.
    return command(
        python, python.executable, *(["-s"] if python.installer == "embedded" else []), "-m", "pip", verb, *args
    )


def own(env: Environment, *args: str) -> Command:
    """A kerneldoctor command that works on this same environment and GPU."""
    python = env.python
    words = ["kerneldoctor"] if python.launcher == "kerneldoctor" else [python.launcher, "-m", "kerneldoctor"]
    words += args
    if python.foreign:
        words += ["--python", python.executable]
    if env.gpu and env.gpu.assumed and args[0] not in ("undo", "trust"):
        words += ["--gpu", env.gpu.arch]
    argv = tuple(redact(printable(word)) for word in words)
    spelled = Command(command(python, *argv))
    spelled.argv = argv
    return spelled


def install(env: Environment, backend: str) -> str:
    return own(env, "install", backend)


def another_torch(
    env: Environment, *, cuda_from: str | None = None, rocm_from: str | None = None, at_least: str | None = None
) -> str:
    """Installs a published torch that suits this GPU and driver, keeping the release where it has such a build."""
    gpu, torch = env.gpu, env.torch
    if gpu is None:
        return pip(env, "install", "--upgrade", f"torch>={at_least}" if at_least else "torch")
    # pytorch.org has no build for these.
    if gpu.vendor == "amd" and env.python.os == "windows":
        return "Install AMD's own build of torch for Windows; pytorch.org's ROCm builds are for Linux."
    if gpu.sm in JETSONS:
        return "Install NVIDIA's build of torch for this Jetson's JetPack."
    releases = catalogue.torch_releases()
    current = minor(torch.version) if torch else None
    newest_first = list(reversed([*releases]))
    for release in sorted(newest_first, key=lambda release: (release != current, _may_outrun_driver(env, release))):
        if older(release, at_least):
            continue
        rocm = releases[release].rocm
        if gpu.vendor == "amd" and rocm and not older(rocm[-1], rocm_from):
            return _torch_from_index(env, f"{release}.*", f"rocm{rocm[-1]}")
        if gpu.vendor == "nvidia" and (cuda := _best_cuda(env, releases[release].cuda, cuda_from)):
            return _torch_from_index(env, f"{release}.*", channel(cuda))
    return "Update the NVIDIA driver, then install a torch built for this GPU from pytorch.org."


def _may_outrun_driver(env: Environment, release: str) -> bool:
    """With the driver unknown, a release that has only the newest CUDA is a risk, unless that is in use already."""
    if env.hardware.driver or env.hardware.driver_cuda:
        return False
    newest = max(catalogue.version_table("drivers"), key=int)
    in_use = env.torch and env.torch.cuda and not older(env.torch.cuda, newest)
    return not in_use and not older(catalogue.torch_releases()[release].cuda[0], newest)


def newest_torch(env: Environment, offers: Sequence[BuiltFor]) -> tuple[str, str] | None:
    """The newest other torch that one of these builds is for and that suits this GPU and driver, and its command."""
    gpu, torch = env.gpu, env.torch
    if gpu is None or torch is None or gpu.vendor != "nvidia" or gpu.sm in JETSONS:
        return None
    for release, published in reversed([*catalogue.torch_releases().items()]):
        for offer in sorted(offers, key=lambda offer: (numbers(offer.torch), numbers(offer.cuda)), reverse=True):
            same_release = minor(offer.torch) == release
            if not (same_release or (offer.and_later and older(offer.torch, release))):
                continue
            cuda = _best_cuda(env, _builds_for(offer, published.cuda), None)
            if cuda is None or _claims_this(offer, torch):
                continue
            pinned = offer.torch.count(".") == 2 and not offer.and_later
            command = _torch_from_index(env, offer.torch if pinned else f"{release}.*", channel(cuda))
            return f"{offer.torch if pinned else release} with CUDA {cuda}", command
    return None


def _claims_this(offer: BuiltFor, torch: Torch) -> bool:
    """A build that says it is for the installed torch, and does not fit it, is no guide to another."""
    if offer.cuda and numbers(offer.cuda)[0] != numbers(torch.cuda)[0]:
        return False
    if offer.and_later:
        return not older(torch.version, offer.torch)
    parts = offer.torch.count(".") + 1
    return numbers(torch.version, parts) == numbers(offer.torch, parts)


def _builds_for(offer: BuiltFor, published: tuple[str, ...]) -> tuple[str, ...]:
    if offer.cuda is None:
        return published
    if offer.cuda in published:
        return (offer.cuda,)
    return tuple(
        cuda for cuda in published if numbers(cuda)[0] == numbers(offer.cuda)[0] and not older(cuda, offer.cuda)
    )


def _torch_from_index(env: Environment, version: str, build: str) -> str:
    friends = [name for name in ("torchvision", "torchaudio") if name in env.packages]
    return pip(env, "install", "--force-reinstall", f"torch=={version}", *friends, "--index-url", _TORCH_INDEX + build)


def _best_cuda(env: Environment, builds: tuple[str, ...], floor: str | None) -> str | None:
    sm = env.gpu.sm if env.gpu else 0
    driver = env.hardware.driver_cuda
    needs = catalogue.version_table("drivers")
    floors = (floor, "13.0" if sm in (103, 110, 121) else "12.8" if sm >= 100 else None)
    fitting = [
        cuda
        for cuda in builds
        if not any(older(cuda, least) for least in floors)
        and (sm >= 75 or older(cuda, "12.8"))
        and (driver is None or numbers(cuda)[0] <= numbers(driver)[0])
        and (driver or not older(env.hardware.driver, needs.get(str(numbers(cuda)[0]))))
    ]
    within = [cuda for cuda in fitting if driver and not older(driver, cuda)]
    return within[-1] if within else next(iter(fitting), None)


def build_guide(env: Environment, package: str) -> str:
    """Where a package says how to compile it. kerneldoctor holds no recipe: they break with each torch."""
    target = f", and build for {env.gpu.arch}" if env.gpu else ""
    return f"Follow {catalogue.packages()[package].guide}{target}."
