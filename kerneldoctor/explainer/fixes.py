"""The steps that get a kernel or a torch, or do without one. None is a command that the facts say must fail."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Literal, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import PackageSpec
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.finding import CODES, Command, Finding, note
from kerneldoctor.core.versions import minor, older
from kerneldoctor.explainer import data
from kerneldoctor.explainer.case import ATTENTION, KITCHEN, NVIDIA_ONLY, Case, backend_of, package_in
from kerneldoctor.explainer.environment import TextFacts
from kerneldoctor.explainer.text import Hit, within
from kerneldoctor.rules import apps, builds, fixes, steps, triton
from kerneldoctor.rules.hardware import accepts

OLDEST_PYTHON = "3.10"  # that kerneldoctor can act on
_FROM_THE_HUB = r"packages/kernels/|kernels--|_hub\b"
# The files show nothing wrong after these, so a plain install would keep them.
_NEEDS_NEWER = ("package-too-old", "api-drift", "known-bad-build")
# What a node that patches attention prints, and its name in ComfyUI's report.
_PATCHED = (
    "patching comfy attention",
    "using sage attention mode",
    "sage attention patch",
    r"node type:\w{0,40}sageatt",
)
_STALE = ("torch-mismatch", "cxx-abi-mismatch", "cuda-mismatch")
# After any other, the program has asked for more than a package's old generation has.
_ANY_RELEASE_HELPS = ("", "package-missing", "package-damaged", "import-failed")
_NODE = re.compile(r"custom_nodes[\\/]{1,2}(\w[\w .+-]{0,80})[\\/]")
_UNLOADED = re.compile(r"custom_nodes[\\/]{1,2}(\w[\w .+-]{0,80}) module for custom nodes: [^\n]*$")
_LIBRARY = re.compile(r"packages/([a-z_]\w{0,40})[/.]")
_UNNAMED = "the text does not name the Python that failed, so these commands may reach another one"
_HOW = (
    "Add --python PATH to kerneldoctor's commands, and put PATH in place of python in pip's. "
    "PATH is the Python that runs the app; --python also takes its venv, or ComfyUI's folder."
)


class Caller(NamedTuple):
    """Code that is neither torch nor a kernel."""

    kind: Literal["node", "comfyui", "library", "model", "file"]
    name: str

    @property
    def label(self) -> str:
        """As a message names it."""
        labels = {"node": f"the custom node {self.name}", "model": f"the model's own {self.name}"}
        return labels.get(self.kind, self.name)


def setting(case: Case, name: str) -> str:
    """How one of errors.json's settings is made in this app."""
    ways = data.errors().settings[name]
    return ways.get(case.app or "", ways["any"])


def to_native(case: Case) -> str:
    """How this app does without any kernel."""
    usual = apps.spec(case.env).to_native or setting(case, "native")
    if case.app != "comfyui" or not (case.patching_node or case.text.first(*_PATCHED)):
        return usual
    node = f"the node of {case.patching_node}" if case.patching_node else "the node"
    bypass = f"Bypass {node} that patches attention, or choose sdpa or disabled in it. No flag overrides a node."
    return f"{bypass} {usual}" if case.text.first("use-(?:sage|flash|ck)-attention") else bypass


def python_too_old(case: Case) -> bool:
    """Would a kerneldoctor command refuse this Python?"""
    return older(case.env.python.version, OLDEST_PYTHON)


def reinstall(case: Case, package: str | None, code: str = "") -> str:
    """The step that gets a build of this package that fits, after an error with this code."""
    if package is None:
        return _for_unnamed(case, code)
    if package.startswith("torch") and package in catalogue.related_packages():
        return same_torch(case)
    if package == "triton":
        return install_triton(case, "--force-reinstall", "--no-deps")
    pinned = case.app == "comfyui" or (case.app is None and code in _NEEDS_NEWER)
    if package == KITCHEN and pinned and code in ("package-missing", *_NEEDS_NEWER):
        return _comfyui_requirements(case, code)
    backend = _backend(case, package)
    spec = catalogue.package_of(backend) if backend else None
    if backend is None or spec is None:
        return f"Install a build of {package} that was made for {case.the_torch}, with --no-deps."
    obstacle = _obstacle(case, spec, backend, code)
    stale = code in _STALE and spec.installable and spec.name != "kernels"
    # A probe tells whether `fix` would find the fault.
    fixable = not case.facts.complete or steps.can_help(case.env, spec.name)
    if obstacle is None and stale and fixable and not python_too_old(case):
        return fixes.own(case.env, "fix")  # where no wheel fits this torch, the kernel must go
    if obstacle is None:
        return _install(case, spec, backend, code)
    # Programs import a stale kernel whatever their setting, and use xformers whenever it imports.
    if stale or (package == "xformers" and code not in ("package-missing", *CODES["wheel"].split())):
        return remove(case, package)
    return f"{obstacle}. {to_native(case)}"


def _comfyui_requirements(case: Case, code: str) -> str:
    """ComfyUI pins its comfy-kitchen, and a git pull changes only the pin."""
    python, file = case.env.python, catalogue.comfy_layout().requirements
    if python.installer == "embedded":
        path = PureWindowsPath(python.executable).parent.parent / "ComfyUI" / file
        step = f"run `{fixes.pip(case.env, 'install', '-r', str(path))}`"
    else:
        step = f"run `{fixes.pip(case.env, 'install', '-r', file)}` in ComfyUI's folder"
    start = "Update ComfyUI, and install" if code == "known-bad-build" else "Install"
    return f"{start} the {KITCHEN} that ComfyUI pins: {step}."


def remove(case: Case, package: str) -> str:
    """Takes a kernel package out."""
    if package not in catalogue.packages() or python_too_old(case):
        return fixes.pip(case.env, "uninstall", package)
    return fixes.own(case.env, "uninstall", package)


def never_runs(case: Case, package: str | None, code: str = "") -> bool:
    """Does every release that the app accepts refuse this GPU?"""
    backend = catalogue.usual_backend(package or "")
    if backend is None or case.gpu is None:
        return False
    releases = [catalogue.hardware_of(backend, None)]
    if _takes_legacy(case, backend, code):
        releases.append(catalogue.hardware_of(backend, _floor(case, backend)))
    return all(accepts(hardware, case.gpu, case.env.python.os) == "no" for hardware in releases)


def _floor(case: Case, backend: str) -> str | None:
    return builds.floor(apps.as_named(case.env, case.app or apps.PLAIN), backend)


def _takes_legacy(case: Case, backend: str, code: str) -> bool:
    return code in _ANY_RELEASE_HELPS and catalogue.legacy_of(backend, _floor(case, backend)) is not None


def _for_unnamed(case: Case, code: str) -> str:
    if code not in CODES["wheel"].split():
        return fixes.own(case.env, "fix")
    wheel = fixes.own(case.env, "install", "NAME")
    return (
        f"The text does not say which kernel this is. With sage, flash or xformers for NAME, `{wheel}` takes a wheel."
    )


def _backend(case: Case, package: str) -> str | None:
    backend = backend_of(package)
    on_hub = catalogue.backends()[backend].hub_equivalent if backend else None
    if backend and on_hub and catalogue.is_ours(backend) and case.text.first(_FROM_THE_HUB):
        return on_hub
    return backend


def _obstacle(case: Case, spec: PackageSpec, backend: str, code: str) -> str | None:
    """Why no install of it can succeed."""
    os = case.env.python.os
    if spec.name == "kernels":
        runs = accepts(catalogue.hardware_of(backend, None), case.gpu, os) if case.gpu else "unknown"
        return f"{backend} does not run on {case.the_gpu}" if runs == "no" else None
    vendors = (None, "nvidia") if spec.name in NVIDIA_ONLY else (None, "nvidia", "amd")
    if never_runs(case, spec.name, code) or case.vendor not in vendors:
        return f"{spec.name} does not run on {case.the_gpu}"
    if spec.installable and not _has_wheels(case, spec, backend, code):
        system = "ROCm" if case.not_nvidia else (os or "").capitalize()
        return f"No source has a wheel of {spec.name} for {system} (its own guide is {spec.guide})"
    needed = _xformers_torch(case) if spec.name == "xformers" else None
    if needed:
        return f"On {case.the_gpu}, xformers needs torch {needed} or later"
    return None


def _has_wheels(case: Case, spec: PackageSpec, backend: str, code: str) -> bool:
    os = case.env.python.os
    if os and os not in data.history().systems.get(spec.name, (os,)):
        return False
    if not case.not_nvidia or spec.any_torch or _takes_legacy(case, backend, code):
        return True
    # pytorch.org's ROCm builds are for Linux.
    listing = [source for source in catalogue.sources() if spec.name in source.packages]
    return os != "windows" and any(not source.cuda_only for source in listing)


def _xformers_torch(case: Case) -> str | None:
    """Each xformers is for one torch. The oldest torch whose xformers runs on this GPU, where this one is older."""
    pairs = catalogue.version_table("xformers_torch")
    torch = case.torch.version if case.torch else pairs.get(case.version("xformers") or "")
    for use in catalogue.packages()["xformers"].extensions:
        on_gpu = case.gpu and any(span.holds(case.gpu.sm) for span in use.gpus)
        if on_gpu and use.below_version and older(torch, pairs[use.below_version]):
            return minor(pairs[use.below_version])
    return None


def _install(case: Case, spec: PackageSpec, backend: str, code: str) -> str:
    env = case.env
    if spec.guide and not spec.installable:
        return fixes.build_guide(env, spec.name)
    if python_too_old(case):
        source = spec.guide or "PyPI"
        return f"Install a wheel of {spec.name} for Python {env.python.version} and {case.the_torch}, from {source}."
    words = ["install", fixes.word_for(backend)]
    if code in _NEEDS_NEWER:
        words.append("--upgrade")
    no_dispatcher = apps.dispatches(env) and older(case.version("diffusers"), catalogue.floor("diffusers"))
    if apps.can_call(env, backend) and (case.facts.app_given or not no_dispatcher):
        return fixes.own(env, *words)
    # The app never calls this kernel, so other code in its environment does.
    plain = fixes.own(apps.as_named(env, apps.PLAIN), *words)
    if case.facts.app_given:
        return f"{apps.lack(env, backend)}. {to_native(case)} For other code that imports it, run `{plain}`."
    return plain


def install_triton(case: Case, *flags: str) -> str:
    """Installs the triton that pairs with this torch."""
    if case.vendor == "apple":
        return f"triton has no build for macOS, so leave torch.compile off. {to_native(case)}"
    if case.not_nvidia and not triton.installed(case.env) and case.env.python.os != "windows":
        return same_torch(case)  # it brings its own triton, which PyPI does not have
    return triton.install(case.env, *flags)


def other_torch(case: Case, at_least: str | None = None) -> str:
    """The step that gets a torch for this GPU and driver, and not the one that is there."""
    if at_least and case.torch and not older(case.torch.version, at_least):
        return newer_torch(case)
    if fixes.rebuild_torch(case.env):
        return fixes.another_torch(case.env, at_least=at_least)
    if case.gpu is None and (at_least is None or case.env.python.os == "windows"):  # PyPI's is for the CPU there
        wanted = f"torch {at_least} or later" if at_least else "torch"
        check = fixes.own(case.env, "check")
        origin = "conda-forge" if case.torch and case.torch.conda else "pytorch.org"
        return f"Install {wanted} for this GPU and driver from {origin}; `{check}` prints the command."
    return fixes.another_torch(case.env, at_least=at_least)


def torch_for(case: Case, cuda: str | None, rocm: str | None) -> str:
    """The step that gets a torch for at least this CUDA or ROCm."""
    if case.gpu:
        return fixes.another_torch(case.env, cuda_from=cuda, rocm_from=rocm)
    wanted = f"ROCm {rocm}" if case.vendor == "amd" else f"CUDA {cuda}"
    return f"Install a torch for {wanted} or later, with its torchvision and torchaudio, from pytorch.org."


def newer_torch(case: Case) -> str:
    """The step that gets a later release of torch."""
    if case.torch is None:
        return other_torch(case, catalogue.floor("torch-string-annotations"))
    later = [release for release in catalogue.torch_releases() if older(minor(case.torch.version), release)]
    if not later:
        return f"No release after {case.the_torch} is known. {to_native(case)}"
    return other_torch(case, later[0])


def same_torch(case: Case) -> str:
    """The step that restores torch's files, its dependencies, and a torchvision and torchaudio that pair with it."""
    if case.gpu or fixes.rebuild_torch(case.env):
        return fixes.another_torch(case.env, or_same=True)
    if case.torch and case.torch.conda:
        return fixes.conda(case.env, "--force-reinstall", f"pytorch={case.torch.version}")
    return (
        f"Reinstall {case.the_torch}, with any torchvision and torchaudio, from its own index with --force-reinstall."
    )


def for_cute(case: Case, package: str | None) -> str:
    """FlashAttention 4, quack and the CuTe DSL are tested together, and kerneldoctor moves only the first."""
    history = data.history()
    if case.version("flash-attn") and not case.version("flash-attn-4") and package != "flashinfer":
        return fixes.pip(case.env, "install", history.cute["flash-attn"])
    own = [history.cute["flash-attn-4"]] if package == "flash-attn-4" or case.version("flash-attn-4") else []
    return fixes.pip(case.env, "install", "--upgrade", *own, "quack-kernels", "nvidia-cutlass-dsl")


def find_caller(hit: Hit) -> Caller | None:
    """The innermost frame's owner, past torch and the kernels."""
    for frame in reversed(hit.frame_list):
        library = _LIBRARY.match(frame)
        if library and (library[1] == "torch" or package_in(library[0])):
            continue
        if library:
            return Caller("library", library[1])
        if "custom_nodes/" in frame:
            return Caller("node", calling_node(hit) or "in the traceback")
        if "/comfy/" in frame:
            return Caller("comfyui", "ComfyUI")
        file = re.search(r"\w{1,60}\.py$", frame)
        if file:
            return Caller("model" if "transformers_modules/" in frame else "file", file[0])
    return None


def calling_kernel(hit: Hit) -> str | None:
    """The kernel package whose own call failed, unless it only passed on the program's arguments."""
    frame = hit.frames(1)
    if not frame.startswith("packages/") or within(hit.source_line(), r"args[,)]"):
        return None
    return package_in(frame, among=ATTENTION) if package_in(frame.split("/")[1]) else None


def calling_node(hit: Hit) -> str | None:
    """The folder of the last custom node in the traceback, or of the one that ComfyUI says it cannot import."""
    unloaded = _UNLOADED.search(hit.written_before(400))
    if unloaded:
        return unloaded[1]
    if "custom_nodes/" not in hit.frames():
        return None
    names = _NODE.findall(hit.written_before(12000))
    return names[-1] if names else None


def calling_library(hit: Hit) -> str | None:
    """The installed package that the error names a file of, or else that raised it."""
    names = _LIBRARY.findall(hit.frames(1) + hit.before(200).rpartition("error:")[2] + hit.after(200))
    return names[-1] if names else None


def caller_label(case: Case, hit: Hit) -> str | None:
    """The caller as a message names it, with its version."""
    found = find_caller(hit)
    return case.named(calling_kernel(hit) or (found.label if found else None), "") or None


def update_node(name: str) -> str:
    """How a custom node is brought up to date."""
    return f"Update the custom node {name}, in ComfyUI-Manager or with git pull in custom_nodes/{name}."


def update_caller(case: Case, hit: Hit, package: str | None) -> str:
    """The step after a caller and a kernel have drifted apart."""
    own = calling_kernel(hit)
    if own:
        return reinstall(case, own, "api-drift")
    found = find_caller(hit)
    kernel = case.named(package, "the installed kernel")
    distribution = catalogue.apps()[case.app].distribution if case.app else None
    if found is None and distribution:
        found = Caller("library", distribution)
    if found and found.kind == "library" and found.name in data.history().safe_to_upgrade:
        return fixes.pip(case.env, "install", "--upgrade", found.name)
    if found and found.kind == "node":
        step = update_node(found.name)
    elif found and found.kind == "comfyui":
        step = "Update ComfyUI and its custom nodes."
    elif found and found.kind == "file":
        step = f"Update the program, or change the call in {found.name} to what {kernel} takes and returns."
    else:
        who = found.label if found else "the program"
        step = f"Update {who} to a version that is written for {kernel}."
    return f"{step} Until then: {to_native(case)}"


def for_failed_python(case: Case, findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """The findings, with last notes where the text does not say which Python or system the commands are for."""
    if case.facts.complete:
        return steps.without_failed(case.env, findings)
    found = [finding._replace(fix=_usable(case, finding.fix)) for finding in findings]
    if case.env.python.os is None and any(_installs_triton(finding) for finding in found):
        found.append(
            note("advice", "the text does not name the system", "On Windows, triton is called triton-windows.")
        )
    if not case.env.python.foreign and any(_needs_python(finding.fix) for finding in found):
        found.append(note("advice", _UNNAMED, _HOW))
    return tuple(found)


def next_command(env: Environment, first: Finding) -> tuple[str, ...] | None:
    """The kerneldoctor command that fixes this finding, if a script may run it."""
    if TextFacts(env).complete and first.code in CODES["binary"].split() and steps.can_help(env, first.facts.package):
        return fixes.own(env, "fix").argv
    if first.runs("uninstall"):
        return first.command
    return steps.words(steps.unattended(first))


def _installs_triton(finding: Finding) -> bool:
    return any(re.fullmatch(r"triton(?:[<>=].*)?", word) for word in finding.command or ())


def _needs_python(fix: str) -> bool:
    if not isinstance(fix, Command):
        return False
    return "pip" in fix.argv or fix.verb not in (None, "trust")


def _usable(case: Case, fix: str) -> str:
    if not isinstance(fix, Command):
        return fix
    if fix.verb and python_too_old(case):
        needs = f"kerneldoctor needs Python {OLDEST_PYTHON} or later, and this is {case.env.python.version}"
        return f"{needs}. Install the app again with a newer Python. Until then: {to_native(case)}"
    return fixes.with_home(fix)


def for_any_kernel(case: Case, package: str) -> str:
    """The steps that help whatever is wrong with this kernel."""
    backend, off = _backend(case, package), f"switch it off: {to_native(case)}"
    if backend is None or python_too_old(case):
        return f"Take a newer build of {package}, or {off}"
    if _obstacle(case, catalogue.package_of(backend) or catalogue.packages()[package], backend, ""):
        return to_native(case)
    env = case.env if apps.can_call(case.env, backend) else apps.as_named(case.env, apps.PLAIN)
    run = fixes.own(env, "check", fixes.word_for(backend), "--run")
    newer = reinstall(case, package, "known-bad-build")
    if isinstance(newer, Command):
        newer = f"Take a newer build with `{newer}`."
    return f"Test it with `{run}`. {newer} Or {off}"
