"""`No module named`: which package is absent, hidden, damaged or of another version."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kerneldoctor import catalogue
from kerneldoctor.explainer.case import ATTENTION, CHECK, UPGRADE_TORCH, Case, Clue, Weight, clue, package_in
from kerneldoctor.explainer.clues.gpus import OTHER_BACKEND
from kerneldoctor.explainer.clues.triton import the_triton, triton_fix
from kerneldoctor.explainer.search import Hit, within
from kerneldoctor.model.versions import older
from kerneldoctor.rules import advice, triton

_OWNERS = {
    **{module: spec.name for spec in catalogue.packages().values() for module in spec.modules},
    **dict.fromkeys(("sageattn", "sage_attention"), "sageattention"),
    **dict.fromkeys(("flash_attention", "flash-attn"), "flash-attn"),
    **{name: name for name in ("sageattn3", "flashinfer", "natten")},
    "spas_sage_attn": "spargeattn",
}
_EXTENSIONS = {
    **dict.fromkeys(("flash_attn_2_cuda", "flash_attn_cuda"), "flash-attn"),
    **dict.fromkeys(("flash_attn_3_cuda", "flashattn_hopper_cuda"), "flash-attn-3"),
    **dict.fromkeys(("fp4attn_cuda", "fp4quant_cuda"), "sageattn3"),
}
# What only kernels import, by the distribution that provides it.
_DEPENDENCIES = {
    "kernels_data": "kernels-data",
    "cutlass": "nvidia-cutlass-dsl",
    "quack": "quack-kernels",
    "tvm_ffi": "apache-tvm-ffi",
    "cuda": "cuda-python",
    "mslk": "mslk",
    "pyre_extensions": "pyre-extensions",
    **{name: name for name in ("rotary_emb", "dropout_layer_norm", "fused_dense_lib", "xentropy_cuda_lib")},
}
# In every release from the given one on, so their absence is no matter of version.
_ALWAYS = {
    **{f"flash_attn.{part}": "1.0" for part in ("bert_padding", "flash_attn_interface", "layers", "modules", "ops")},
    **dict.fromkeys(("triton.language", "triton.runtime", "triton.compiler", "triton._C"), "2.0"),
    **dict.fromkeys(("xformers.ops", "sageattention.core"), "0.0.16"),
}
_SETUP_NEEDS = ("packaging", "wheel", "psutil", "ninja", "pkg_resources")
FA4_PARTS = ("cutlass", "quack", "tvm_ffi")
BUILDING = (
    r"pip-build-env|build_meta|pyproject_hooks|get_requires_for_build|requirements to build wheel|egg_info"
    r"|build-isolation|failed to build|subprocess-exited-with-error|metadata-generation-failed|builds-v\d|setup\.py"
)
_MODULE = r"(?<=['\"`])[\w.\s-]{1,80}(?=['\"`])|[\w.-]{1,80}"  # between quotes, it may have been wrapped
_HARMLESS = r"warning|fall(?:ing)? ?back|proceeding without|will not be enabled|caught was|optional|skipping"


def _no_module(case: Case) -> Iterator[Clue]:
    for hit in case.find("no module named", "no such module", "no package metadata was found for"):
        name = "".join(hit.word(_MODULE).split())
        soft = within(hit.before(120) + hit.after(80), _HARMLESS)
        for found in _module(case, hit, name):
            yield found._replace(weight=min(found.weight, Weight.ASIDE)) if soft else found


def _module(case: Case, hit: Hit, name: str) -> Iterator[Clue]:
    top, _, inner = name.lower().partition(".")
    if top == "torch":
        yield from _torch(case, hit, name)
    elif (top == "triton" or top in _OWNERS) and top != "kernels" and within(hit.after(60), "is not a package"):
        yield _hidden(hit, name)
    elif name in _ALWAYS and not older(case.version(_OWNERS.get(top, top)), _ALWAYS[name]):
        yield from _lost(case, hit, name, _OWNERS.get(top, top))
    elif top == "triton" and inner:
        message = f"{the_triton(case)} has no {name}, which its caller expects"
        yield clue(hit, Weight.SURE, "triton-mismatch", message, _caller_fix(case, hit))
    elif top == "triton":
        user = case.culprit(hit)
        found = triton.missing(case.env, user if user in ATTENTION else "the program")
        yield Clue(found, Weight.SURE, hit.at)
    elif top in _EXTENSIONS:
        yield _extension(case, hit, top, _EXTENSIONS[top])
    elif top in _OWNERS:
        yield from _kernel(case, hit, name, "flash-attn-4" if name.startswith("flash_attn.cute") else _OWNERS[top])
    elif name.startswith("diffusers.models.attention_dispatch"):
        message = f"{case.named('diffusers')} has no attention backends; they came in 0.35"
        yield clue(hit, Weight.SURE, "package-too-old", message, case.pip("install", "--upgrade", "diffusers"))
    elif top in _SETUP_NEEDS and not hit.frames() and _is_setup(case, hit, top):
        package = case.suspect(hit)
        message = f"{package or 'a kernel such as flash-attn'} is being compiled from source, and its setup needs {top}"
        yield clue(hit, Weight.ASIDE, "source-build", message, case.reinstall(package))
    elif within(hit.around(1500), BUILDING):
        return
    elif top in ("cuda", "cutlass", "quack") and case.not_nvidia:
        message = f"the kernel imports {name}, which is for NVIDIA GPUs, and {case.the_gpu} is of another make"
        yield clue(hit, Weight.SURE, "wrong-vendor", message, OTHER_BACKEND)
    elif top in _DEPENDENCIES and not inner and (version := case.version(_DEPENDENCIES[top])):
        message = f"{_DEPENDENCIES[top]} {version} is listed, and its files are gone"
        fix = case.pip("install", "--force-reinstall", "--no-deps", f"{_DEPENDENCIES[top]}=={version}")
        yield clue(hit, Weight.LIKELY, "package-damaged", message, fix)
    elif top in _DEPENDENCIES and inner:
        message = f"the installed {_DEPENDENCIES[top]} has no {name}: it is not the release that the kernel expects"
        yield clue(hit, Weight.SURE, "dependency-conflict", message, "Install the version that the kernel declares.")
    elif inner and re.fullmatch(r"\w+_[0-9a-f]{7,16}", top) and package_in(top):  # how `kernels` names a loaded build
        message = f"the Hub kernel's build lacks its own module {inner}"
        yield clue(hit, Weight.LIKELY, "package-damaged", message, "Use a later revision of the kernel.")
    elif (
        top in _DEPENDENCIES
        or (top and package_in("".join(hit.frames()[-1:])))
        or (top == "einops" and case.suspect(hit))
    ):
        needed = _DEPENDENCIES.get(top, top)
        known = top in ("kernels_data", "mslk", *FA4_PARTS) or top in (
            "einops",
            "packaging",
            "setuptools",
            "numpy",
            "tomlkit",
            "sigstore",
        )
        # The name comes from the text, so only one that is known to be right goes into a command.
        fix = case.pip("install", needed) if known else f"Install the package that provides {top}."
        yield clue(
            hit,
            Weight.SURE,
            "dependency-missing",
            f"{case.named(case.suspect(hit), 'the kernel')} imports {name}, which is absent",
            fix,
        )


def _is_setup(case: Case, hit: Hit, module: str) -> bool:
    """Programs use psutil too; the others are mostly what a setup script misses."""
    typical = module != "psutil" or within(hit.around(300), BUILDING)
    return case.suspect(hit) == "flash-attn" or bool(typical and case.of_stack)


def _hidden(hit: Hit, name: str) -> Clue:
    message = f"{name} is hidden by another {name.partition('.')[0]} that comes first on the path"
    return clue(hit, Weight.LIKELY, "package-clash", message, "Remove or rename the other copy, then reinstall.", CHECK)


def _lost(case: Case, hit: Hit, name: str, package: str) -> Iterator[Clue]:
    fix = triton_fix(case) if package == "triton" else case.reinstall(package)
    if package == "flash-attn" and case.version("flash-attn-4"):
        message = f"flash-attn-4 makes a flash_attn folder without {name}, and the caller takes it for flash-attn 2"
        yield clue(hit, Weight.SURE, "package-clash", message, fix)
        return
    message = f"{case.named(package)} has lost its {name}, which every release has"
    yield clue(hit, Weight.LIKELY, "package-damaged", message, fix, CHECK)
    yield _hidden(hit, name)._replace(weight=Weight.POSSIBLE)


def _extension(case: Case, hit: Hit, name: str, package: str) -> Clue:
    version, fix = case.version(package), case.reinstall(package)
    if name == "flash_attn_cuda" and version and not older(version, "2.0"):
        message = f"the caller imports {name} of flash-attn 1, which {version} no longer has"
        return clue(hit, Weight.LIKELY, "api-drift", message, "Update the program that calls it.")
    frame = "".join(hit.frames()[-1:])
    if within(frame, "flash-attention[\\w.-]{0,20}/flash_attn/") and "packages/" not in frame:
        message = f"Python imported the source checkout of {package}, which has no compiled {name}"
        return clue(hit, Weight.LIKELY, "package-clash", message, f"Run from another folder, after: {fix}")
    # Programs carry their own copy of FlashAttention 3's one Python file.
    if package == "flash-attn-3" and not version and not frame.startswith("packages/"):
        return clue(hit, Weight.LIKELY, "package-missing", f"the Python that ran has no {package}", fix)
    message = f"{case.named(package)} is there without its compiled {name}"
    return clue(hit, Weight.LIKELY, "package-damaged", message, fix)


def _caller_fix(case: Case, hit: Hit) -> str:
    if "bitsandbytes" in "".join(hit.frames()[-2:]):
        return case.pip("install", "--upgrade", "--no-deps", "bitsandbytes")
    return triton_fix(case)


def no_distributed(case: Case, hit: Hit) -> Clue:
    package = case.suspect(hit)
    message = f"{case.named(package, 'a package')} needs torch.distributed to import, and {case.the_torch} has none"
    fix = case.pip("uninstall", package) if package else "Use a torch built with distributed support."
    return clue(hit, Weight.LIKELY, "import-failed", message, fix)


def _torch(case: Case, hit: Hit, name: str) -> Iterator[Clue]:
    if name != "torch":
        damaged = name.startswith(("torch._C", "torch.version"))
        if name == "torch._C._distributed_c10d":
            yield no_distributed(case, hit)
        elif damaged and not within(hit.after(60), "is not a package"):
            yield clue(hit, Weight.LIKELY, "package-damaged", f"torch has lost its {name}", case.other_torch())
        elif not name.startswith("torch._six"):  # that one was removed, not added
            message = f"{case.the_torch} has no {name}; unless that is a typo, it came in a later release"
            yield clue(hit, Weight.LIKELY, "torch-too-old", message, UPGRADE_TORCH)
        return
    package = package_in(hit.around(2500)) or case.suspect(hit)
    building = within(hit.around(2500), BUILDING) or (case.first("pip3? install") and package and not hit.frames())
    decider = "whether the error came from `pip install`"
    message = f"pip compiles {package or 'a package'} in an isolated environment, where its setup finds no torch"
    fix = case.reinstall(package) if package else "Use a wheel, or install torch first and add --no-build-isolation."
    # Whoever quotes only this line beside a kernel's installation has torch, and is puzzled by it.
    quoted = not hit.frames() and "traceback" not in hit.before(600) and (case.torch or not case.facts.complete)
    quoted = quoted and "metadata" not in hit[0]
    weight = Weight.SURE if building else Weight.LIKELY if quoted else Weight.POSSIBLE
    if building or not hit.frames():
        yield clue(hit, weight, "source-build", message, fix, decider)
    if not building:
        weight = Weight.POSSIBLE if weight == Weight.LIKELY else Weight.LIKELY
        yield clue(hit, weight, "torch-missing", "the Python that ran has no torch", case.other_torch(), decider)


def _kernel(case: Case, hit: Hit, name: str, package: str) -> Iterator[Clue]:
    fix, inner, version = case.reinstall(package), name.partition(".")[2], case.version(package)
    if package == "kernels":
        if inner and not version:  # many projects have a folder of that name
            return
        fix = advice.install(case.env, "flash_hub")
    if within(hit.after(60), "is not a package") or (package == "flash-attn-4" and version):
        yield _hidden(hit, name)
    elif package == "flash-attn-4" or not inner:
        message = f"the Python that ran has no {package}"
        if version:
            message += f"; the listed {version} is in another environment"
        if name != name.lower():
            message += f"; its import name is {name.lower()}, in lower case"
        yield clue(hit, Weight.LIKELY, "package-missing", message, fix)
    elif inner.startswith("_qattn_sm"):  # setup.py leaves out the GPUs that it does not see
        yield clue(hit, Weight.LIKELY, "arch-missing", f"{case.named(package)} was built without {inner}", fix)
    elif re.match(r"_C|_qattn|_fused|jit\.module_", inner):
        yield clue(hit, Weight.LIKELY, "package-damaged", f"{case.named(package)} lacks its compiled {name}", fix)
    else:
        yield clue(
            hit, Weight.LIKELY, "api-drift", f"{case.named(package)} has no {name}, which its caller expects", fix
        )


READERS = (_no_module,)
