"""`No module named`: which package is absent, hidden, damaged or of another version."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kerneldoctor import catalogue
from kerneldoctor.core.versions import older
from kerneldoctor.explainer import data
from kerneldoctor.explainer.case import ATTENTION, CHECK, package_in
from kerneldoctor.explainer.search import within
from kerneldoctor.explainer.sighting import Clue, Sighting, Weight
from kerneldoctor.rules import fixes, triton

_MODULE = r"(?<=['\"`])[\w.\s-]{1,80}(?=['\"`])|[\w.-]{1,80}"  # between quotes, it may have been wrapped
_HARMLESS = r"warning|fall(?:ing)? ?back|proceeding without|will not be enabled|caught was|optional|skipping"
CUTE = ("cutlass", "quack", "tvm_ffi")
_SETUP_NEEDS = ("packaging", "wheel", "psutil", "ninja", "pkg_resources")


def missing_module(seen: Sighting) -> Iterator[Clue]:
    """The module is the word after the match."""
    hit = seen.hit
    went_on = within(hit.before(120) + hit.after(80), _HARMLESS)
    for clue in _module(seen, "".join(hit.word(_MODULE).split())):
        yield clue._replace(weight=min(clue.weight, Weight.ASIDE)) if went_on else clue


def no_distributed(seen: Sighting) -> Clue:
    """torch was built without torch.distributed, as on some Windows and ARM systems."""
    seen = seen.about(seen.case.suspect(seen.hit))
    message = seen.fill("{what|a package} needs torch.distributed to import, and {torch} has none")
    fix = seen.fill("{is_attention AND remove {package}|Use a torch built with USE_DISTRIBUTED=1.}")
    return seen.clue(Weight.LIKELY, "import-failed", message, fix)


def remove_copy(seen: Sighting, module: str) -> str:
    """The step for a module that a file or folder of its name hides."""
    check = fixes.own(seen.case.env, "check")
    return f"Rename the other file or folder called {module}, or run from another folder; `{check}` shows its path."


def _owner(module: str) -> str | None:
    listed = (spec.name for spec in catalogue.packages().values() if module in spec.modules)
    return data.history().module_owners.get(module) or next(listed, None)


def _module(seen: Sighting, name: str) -> Iterator[Clue]:
    case, history = seen.case, data.history()
    top = name.lower().partition(".")[0]
    owner = _owner(top)
    seen = seen.about(owner)
    if name == "torch":
        yield from _no_torch(seen)
    elif top == "torch":
        yield from _part_of_torch(seen, name)
    elif owner not in (None, "kernels") and seen.value("not_a_package"):
        yield _hidden(seen, name, Weight.LIKELY)
    elif name in history.lasting_modules and not older(case.version(owner), history.lasting_modules[name]):
        yield from _lost(seen, name)
    elif owner == "triton" and "." in name:
        message = f"{seen.value('the_triton')} has no {name}, which its caller expects"
        yield seen.clue(Weight.SURE, "triton-mismatch", message, seen.value("update_bitsandbytes OR reinstall_triton"))
    elif owner == "triton":
        user = case.culprit(seen.hit)
        finding = triton.missing(case.env, user if user and user in ATTENTION else "the program")
        finding = finding._replace(fix=seen.value("install_triton --no-deps"))
        yield Clue(finding, Weight.SURE, seen.hit.at, owner, "")
    elif top in history.extension_owners:
        yield _extension(seen.about(history.extension_owners[top]), top)
    elif owner:
        yield from _kernel(seen.about("flash-attn-4" if name.startswith("flash_attn.cute") else owner), name)
    elif name.startswith("diffusers.models.attention_dispatch"):
        message = seen.fill("{named diffusers} has no attention backends; they came in {floor diffusers}")
        yield seen.clue(Weight.SURE, "package-too-old", message, seen.value("upgrade_diffusers"))
    else:
        yield from _dependency(seen.about(case.suspect(seen.hit)), name)


def _dependency(seen: Sighting, name: str) -> Iterator[Clue]:
    case, hit, history = seen.case, seen.hit, data.history()
    top, _, inner = name.lower().partition(".")
    provider = history.kernel_dependencies.get(top)
    version = case.version(provider)
    if top in _SETUP_NEEDS and not hit.frames() and _is_setup(seen, top):
        package = seen.package or "a kernel such as flash-attn"
        message = f"{package} is being compiled from source, and its setup needs {top}"
        clue = seen.clue(Weight.ASIDE, "source-build", message)
        yield clue._replace(package=seen.package or "flash-attn")
    elif within(hit.around(1500), seen.value("build_words")):
        return
    elif top in ("cuda", "cutlass", "quack") and case.not_nvidia:
        message = f"the kernel imports {name}, which is for NVIDIA GPUs, and {case.the_gpu} is of another make"
        yield seen.clue(Weight.SURE, "wrong-vendor", message, seen.value("to_native"))
    elif provider and inner:
        message = f"the installed {provider} has no {name}: it is not the release that the kernel expects"
        fix = seen.value("for_cute") if top in CUTE else fixes.pip(case.env, "install", "--upgrade", provider)
        yield seen.clue(Weight.SURE, "dependency-conflict", message, fix if top in history.safe_to_install else "")
    elif version:
        fix = fixes.pip(case.env, "install", "--force-reinstall", "--no-deps", f"{provider}=={version}")
        yield seen.clue(
            Weight.LIKELY, "package-damaged", f"{provider} {version} is listed, and its files are gone", fix
        )
    elif inner and re.fullmatch(r"\w+_[0-9a-f]{7,16}", top) and package_in(top):  # how `kernels` names a loaded build
        message = f"the Hub kernel's build lacks its own module {inner}"
        yield seen.clue(Weight.LIKELY, "package-damaged", message, seen.value("later_hub_kernel"))
    elif provider or (top and package_in(hit.frames(1))) or (top == "einops" and seen.package):
        fix = f"Install {provider or top} for {case.env.python.executable}."
        if provider == top:  # flash-attn's source has these, and no index
            fix = seen.value("without_fused_layers")
        if top in history.safe_to_install:  # the name comes from the text
            fix = fixes.pip(case.env, "install", provider or top)
        message = f"{case.named(seen.package, 'the kernel')} imports {name}, which is absent"
        yield seen.clue(Weight.SURE, "dependency-missing", message, fix)


def _is_setup(seen: Sighting, module: str) -> bool:
    """Programs use psutil too; the others are mostly what a setup script misses."""
    typical = module != "psutil" or within(seen.hit.around(300), seen.value("build_words"))
    return seen.package == "flash-attn" or bool(typical and seen.case.of_stack)


def _hidden(seen: Sighting, name: str, weight: Weight) -> Clue:
    message = f"{name} is hidden by another {name.partition('.')[0]} that comes first on the path"
    return seen.clue(weight, "package-clash", message, remove_copy(seen, name.partition(".")[0]), CHECK)


def _lost(seen: Sighting, name: str) -> Iterator[Clue]:
    if seen.package == "flash-attn" and seen.case.version("flash-attn-4"):
        message = f"flash-attn-4 makes a flash_attn folder without {name}, and the caller takes it for flash-attn 2"
        yield seen.clue(Weight.SURE, "package-clash", message)
        return
    message = f"{seen.value('what')} has lost its {name}, which every release has"
    fix = seen.value("reinstall_triton" if seen.package == "triton" else "reinstall")
    yield seen.clue(Weight.LIKELY, "package-damaged", message, fix, CHECK)
    yield _hidden(seen, name, Weight.POSSIBLE)


def _extension(seen: Sighting, name: str) -> Clue:
    package, version, frame = seen.package, seen.case.version(seen.package), seen.hit.frames(1)
    if name == "flash_attn_cuda" and version and not version.startswith(("0.", "1.")):
        message = f"the caller imports {name} of flash-attn 1, which {version} no longer has"
        return seen.clue(Weight.LIKELY, "api-drift", message, seen.value("update_caller"))
    if within(frame, r"flash-attention[\w.-]{0,20}/flash_attn/") and "packages/" not in frame:
        message = f"Python imported the source checkout of {package}, which has no compiled {name}"
        fix = seen.fill("Run from another folder, after: {reinstall}")
        return seen.clue(Weight.LIKELY, "package-clash", message, fix)
    # Programs carry their own copy of FlashAttention 3's one Python file.
    if package == "flash-attn-3" and not version and not frame.startswith("packages/"):
        return seen.clue(Weight.LIKELY, "package-missing", f"the Python that ran has no {package}")
    return seen.clue(Weight.LIKELY, "package-damaged", f"{seen.value('what')} is there without its compiled {name}")


def _part_of_torch(seen: Sighting, name: str) -> Iterator[Clue]:
    if name == "torch._C._distributed_c10d":
        yield no_distributed(seen)
    elif name.startswith(("torch._C", "torch.version")) and not seen.value("not_a_package"):
        yield seen.clue(Weight.LIKELY, "package-damaged", f"torch has lost its {name}", seen.value("same_torch"))
    elif not name.startswith("torch._six"):  # that one was removed, not added
        message = f"{seen.case.the_torch} has no {name}; unless that is a typo, it came in a later release"
        yield seen.clue(Weight.LIKELY, "torch-too-old", message, seen.value("newer_torch"))


def _no_torch(seen: Sighting) -> Iterator[Clue]:
    case, hit = seen.case, seen.hit
    decider = "whether the error came from `pip install`"
    fix = seen.value("other_torch")
    absent = seen.clue(Weight.LIKELY, "torch-missing", "the Python that ran has no torch", fix, decider)
    seen = seen.about(package_in(hit.around(2500)) or case.suspect(hit))
    message = seen.fill("pip compiles {package|a package} in an isolated environment, where its setup finds no torch")
    fix = "" if seen.package else "Add --no-build-isolation to that pip command, with torch installed first."
    isolated = seen.clue(Weight.SURE, "source-build", message, fix, decider)
    # Whoever quotes only this line beside a kernel's installation has torch, and is puzzled by it.
    quoted = "traceback" not in hit.before(600) and "metadata" not in hit[0]
    if within(hit.around(2500), seen.value("build_words")):
        yield isolated
    elif hit.frames():
        yield absent
    elif seen.package and case.text.first("pip3? install"):
        yield isolated
    elif quoted and (case.torch or not case.facts.complete):
        yield from (isolated._replace(weight=Weight.LIKELY), absent._replace(weight=Weight.POSSIBLE))
    else:
        yield from (isolated._replace(weight=Weight.POSSIBLE), absent)


def _kernel(seen: Sighting, name: str) -> Iterator[Clue]:
    package, what = seen.package, seen.value("what")
    inner, version = name.partition(".")[2], seen.case.version(package)
    if package == "kernels" and inner and not version:  # many projects have a folder of that name
        return
    if seen.value("not_a_package") or (package == "flash-attn-4" and version):
        yield _hidden(seen, name, Weight.LIKELY)
    elif package == "flash-attn-4" or not inner:
        message = f"the Python that ran has no {package}"
        if version:
            message += f"; the listed {version} is in another environment"
        if name != name.lower():
            message += f"; its import name is {name.lower()}, in lower case"
        yield seen.clue(Weight.LIKELY, "package-missing", message)
    elif inner.startswith("_qattn_sm"):  # setup.py leaves out the GPUs that it does not see
        yield seen.clue(Weight.LIKELY, "arch-missing", f"{what} was built without {inner}")
    elif inner.startswith("jit.module_"):
        message = f"{what} compiles {inner.removeprefix('jit.')} on first use, and that failed"
        yield seen.clue(Weight.LIKELY, "source-build", message, seen.value("after_jit"))
    elif re.match(r"_C|_qattn|_fused", inner):
        yield seen.clue(Weight.LIKELY, "package-damaged", f"{what} lacks its compiled {name}")
    else:
        message = f"{what} has no {name}, which {seen.fill('{caller|the program}')} expects"
        yield seen.clue(Weight.LIKELY, "api-drift", message, seen.value("update_caller"))
