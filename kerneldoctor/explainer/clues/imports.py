"""Modules that cannot be imported: absent, hidden, damaged, or failing for a reason that is not shown."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kerneldoctor import advice, catalogue
from kerneldoctor.compat import canonical, older
from kerneldoctor.explainer.case import ATTENTION, CHECK, Case, Clue, Weight, clue, package_in
from kerneldoctor.explainer.clues.triton import the_triton, triton_fix
from kerneldoctor.explainer.search import Hit, within
from kerneldoctor.rules import builds, triton

_OWNERS = {
    **{module: spec.name for spec in catalogue.packages().values() for module in spec.modules},
    **dict.fromkeys(("sageattn", "sage_attention"), "sageattention"),
    **dict.fromkeys(("flash_attention", "flash-attn"), "flash-attn"),
    "sageattn3": "sageattn3",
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
    "mslk": "mslk",
    **{name: name for name in ("rotary_emb", "dropout_layer_norm", "fused_dense_lib", "xentropy_cuda_lib")},
}
FA4_PARTS = ("cutlass", "quack", "tvm_ffi")
BUILDING = (
    r"pip-build-env|build_meta|pyproject_hooks|get_requires_for_build|requirements to build wheel|egg_info"
    r"|build-isolation|failed to build|subprocess-exited-with-error|metadata-generation-failed|builds-v\d|setup\.py"
)
_HARMLESS = r"warning|fall(?:ing)? ?back|proceeding without|will not be enabled|caught was|optional|skipping"


def _no_module(case: Case) -> Iterator[Clue]:
    for hit in case.find("no module named", "no such module", "no package metadata was found for"):
        name = hit.word(r"[\w.-]{1,80}")
        soft = within(hit.before(120) + hit.after(80), _HARMLESS)
        for found in _module(case, hit, name):
            yield found._replace(weight=min(found.weight, Weight.ASIDE)) if soft else found


def _module(case: Case, hit: Hit, name: str) -> Iterator[Clue]:
    top, _, inner = name.lower().partition(".")
    if top == "torch":
        yield from _torch(case, hit, name)
    elif name == "triton._C":
        yield clue(hit, Weight.SURE, "package-damaged", f"{the_triton(case)} has lost its {name}", triton_fix(case))
    elif top == "triton" and inner:
        message = f"{the_triton(case)} has no {name}, which its caller expects"
        yield clue(hit, Weight.SURE, "triton-mismatch", message, _caller_fix(case, hit))
    elif top == "triton":
        user = case.culprit(hit)
        found = triton.missing(case.env, user if user in ATTENTION else "the program")
        yield Clue(found, Weight.SURE, hit.at)
    elif top in _EXTENSIONS:
        package = _EXTENSIONS[top]
        message = f"{case.named(package)} is there without its compiled {top}"
        yield clue(hit, Weight.LIKELY, "package-damaged", message, case.reinstall(package))
    elif top in _OWNERS:
        yield from _kernel(case, hit, name, "flash-attn-4" if name.startswith("flash_attn.cute") else _OWNERS[top])
    elif name.startswith("diffusers.models.attention_dispatch"):
        message = f"{case.named('diffusers')} has no attention backends; they came in 0.35"
        yield clue(hit, Weight.SURE, "package-too-old", message, case.pip("install", "--upgrade", "diffusers"))
    elif within(hit.around(1500), BUILDING):
        return
    elif top in ("packaging", "wheel", "psutil", "ninja") and not hit.frames() and case.suspect(hit) == "flash-attn":
        message = f"flash-attn is being compiled from source, and its setup needs {top}"
        yield clue(hit, Weight.ASIDE, "source-build", message, case.reinstall("flash-attn"))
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


def _caller_fix(case: Case, hit: Hit) -> str:
    if "bitsandbytes" in "".join(hit.frames()[-2:]):
        return case.pip("install", "--upgrade", "--no-deps", "bitsandbytes")
    return triton_fix(case)


def _torch(case: Case, hit: Hit, name: str) -> Iterator[Clue]:
    if name != "torch":
        damaged = name.startswith(("torch._C", "torch.version"))
        if damaged and not within(hit.after(60), "is not a package"):
            yield clue(hit, Weight.LIKELY, "package-damaged", f"torch has lost its {name}", case.other_torch())
        elif not name.startswith("torch._six"):  # that one was removed, not added
            message = f"{case.the_torch} has no {name} yet"
            yield clue(hit, Weight.LIKELY, "torch-too-old", message, case.pip("install", "--upgrade", "torch"))
        return
    package = package_in(hit.around(2500)) or case.suspect(hit)
    building = within(hit.around(2500), BUILDING) or (case.first("pip3? install") and package and not hit.frames())
    decider = "whether the error came from `pip install`"
    message = f"pip compiles {package or 'a package'} in an isolated environment, where its setup finds no torch"
    fix = case.reinstall(package) if package else "Use a wheel, or install torch first and add --no-build-isolation."
    # Whoever quotes only this line beside a kernel's installation has torch, and is puzzled by it.
    quoted = not hit.frames() and "traceback" not in hit.before(600) and (case.torch or not case.facts.complete)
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
        message = f"{name} is hidden by another {name.partition('.')[0]} that comes first on the path"
        yield clue(
            hit, Weight.LIKELY, "package-clash", message, "Remove or rename the other copy, then reinstall.", CHECK
        )
    elif package == "flash-attn-4" or not inner:
        message = f"the Python that ran has no {package}"
        if version:
            message += f"; the listed {version} is in another environment"
        if name != name.lower():
            message += f"; its import name is {name.lower()}, in lower case"
        yield clue(hit, Weight.LIKELY, "package-missing", message, fix)
    elif re.match(r"_C|_qattn|_fused", inner):
        yield clue(hit, Weight.LIKELY, "package-damaged", f"{case.named(package)} lacks its compiled {name}", fix)
    else:
        yield clue(
            hit, Weight.LIKELY, "api-drift", f"{case.named(package)} has no {name}, which its caller expects", fix
        )


def _not_usable(case: Case) -> Iterator[Clue]:
    """diffusers words an absent package and an old one alike."""
    for hit in case.find("is not usable because of missing package or the version is too old"):
        asked = within(hit.after(80), r"^\. please (?:install '([a-z_-]{4,14})(?:>=([\d.]{3,8}\d))?|build fa3)")
        quoted = within(hit.before(60), r"backend '(\w{3,40})'$")
        spec = catalogue.package_of(quoted[1]) if quoted else None
        package = spec.name if spec else canonical(asked[1] or "flash-attn-3") if asked else package_in(hit.before(80))
        if package == "torch" or (quoted and quoted[1] == "flex"):
            fix = case.other_torch(at_least="2.5")
            yield clue(hit, Weight.SURE, "torch-too-old", "flex attention needs torch 2.5 or later", fix)
            continue
        package = package if package in catalogue.packages() else None
        least = (asked[2] if asked else None) or (builds.floor(case.env, quoted[1]) if quoted else None)
        version, fix = case.version(package or ""), case.reinstall(package)
        what = case.named(package, "the backend's package")
        if older(version, least):
            yield clue(hit, Weight.SURE, "package-too-old", f"{what} is too old: diffusers needs {least}", fix)
        elif version:
            message = f"{what} is new enough, so it failed to import, or came after diffusers was imported"
            yield clue(hit, Weight.ASIDE, "import-failed", message, fix)
        else:
            sure = case.facts.complete or package in case.facts.absent
            decider = f"`pip show {package or 'NAME'}`"
            yield clue(
                hit,
                Weight.SURE if sure else Weight.ASIDE,
                "package-missing",
                f"diffusers finds no {what}",
                fix,
                decider,
            )
            yield clue(hit, Weight.POSSIBLE, "package-too-old", f"{what} is older than diffusers needs", fix)


def _asked_for(case: Case) -> Iterator[Clue]:
    """Programs that say in their own words that a kernel package is absent."""
    names = r"(?:flash[-_]?att(?:n|ention)[-_]?[234]?|sage[-_]?att(?:ention|n)3?|xformers)"
    for hit in case.find(
        "the package flash_attn\\w{0,10} seems to be not installed",
        "package for flashattention\\d doesn't seem to be installed",
        "packages that were not found in your environment: flash_attn",
        "for more information on how to install xformers",
        "the 'sageattention' package must be installed",
        "the 'flash-attn' package must be installed",
        "the 'kernels' package isn't available",
        "kernels' is (?:either )?not installed",
        "error: kernels are not available",
        "assert flash_attn_\\d_available",
        f"error: {names} (?:library |package |module )?(?:is |was )?(?:not (?:installed|available|found)|required)",
    ):
        package = "kernels" if "kernels" in hit[0] else package_in(hit[0].replace("_2_", ""))
        fix = advice.install(case.env, "flash_hub") if package == "kernels" else case.reinstall(package)
        if package == "kernels" and case.version(package):
            message = f"{case.named('transformers')} takes {case.named(package)} for absent: it is outside its range"
            yield clue(hit, Weight.LIKELY, "dependency-conflict", message, case.pip("install", "transformers[kernels]"))
        else:
            yield clue(hit, Weight.ASIDE, "package-missing", f"the program needs {package}, and cannot import it", fix)
    for hit in case.find("requires python dependency"):
        needed = hit.word()
        known = catalogue.version_table("hub_python").get(needed)
        fix = case.pip("install", known) if known else "Install that package."
        yield clue(hit, Weight.SURE, "dependency-missing", f"the Hub kernel needs {needed}, which is absent", fix)


def _damaged(case: Case) -> Iterator[Clue]:
    for hit in case.find(": invalid elf header", ": file too short", "source code string cannot contain null bytes"):
        if case.tied(hit):
            package = case.culprit(hit)
            message = f"a file of {case.named(package, 'torch or its libraries')} is cut short or corrupt"
            yield clue(hit, Weight.SURE, "package-damaged", message, case.reinstall(package))
    for hit in case.find(
        "with the same name and overload name multiple times",
        "only a single torch_library can be used to register the namespace",
    ):
        message = "two loaded extensions register the same torch operators"
        fix = "Keep one copy: uninstall the standalone package or the one that bundles it, such as xformers."
        yield clue(hit, Weight.SURE, "package-clash", message, fix)


def _other_python(case: Case) -> Iterator[Clue]:
    for hit in case.find(r"module was compiled for python 3\.\d", r"module use of python3\d{1,2}\.dll conflicts"):
        package = case.suspect(hit) or ("triton" if triton.installed(case.env) and not hit.frames() else None)
        if package:
            message = f"{case.named(package)} was built for another Python version"
            yield clue(hit, Weight.SURE, "wheel-tag-mismatch", message, case.reinstall(package))


READERS = (_no_module, _not_usable, _asked_for, _damaged, _other_python)
