"""Imports that fail in other ways, or for a reason that the program does not show."""

from __future__ import annotations

from collections.abc import Iterator

from kerneldoctor import catalogue
from kerneldoctor.explainer.case import ATTENTION, CHECK, Case, Clue, Weight, clue, package_in
from kerneldoctor.explainer.clues.gpus import OTHER_BACKEND
from kerneldoctor.explainer.search import within
from kerneldoctor.model.versions import canonical, older
from kerneldoctor.rules import advice, builds, triton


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
        if case.make == "nvidia" and within(hit.after(60), "torch_npu|torch_xla"):
            yield clue(hit, Weight.SURE, "wrong-vendor", "this backend is for another maker's device", OTHER_BACKEND)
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
            if package == "kernels":
                message = "transformers takes a kernels outside its range for absent"
                fix = case.pip("install", "transformers[kernels]")
                yield clue(hit, Weight.POSSIBLE, "dependency-conflict", message, fix)
    for hit in case.find(r"name '((?:flash_attn|sageattn|xformers)\w{0,40})' is not defined"):
        package = package_in(hit[1])
        message = f"the program's import of {hit[1]} from {case.named(package)} failed in silence"
        fix = case.reinstall(package)
        if hit[1] in ("sageattn", "xformers", "flash_attn", "flash_attn_func") and case.version(package or ""):
            yield clue(hit, Weight.ASIDE, "import-failed", message, fix, CHECK)  # every version has these
            continue
        changed = clue(hit, Weight.ASIDE, "api-drift", f"{message}: this version has no such name", fix, CHECK)
        if not case.version(package or ""):
            yield clue(hit, Weight.ASIDE, "package-missing", f"{message}: it is not installed", fix, CHECK)
            changed = changed._replace(weight=Weight.POSSIBLE)
        yield changed
    for hit in case.find(
        "dropout_add_layer_norm is not installed", "fused_dense is not installed", "rotary_emb is not installed"
    ):
        message = "flash-attn's wheels leave out the extension that this layer needs"
        yield clue(hit, Weight.LIKELY, "dependency-missing", message, "Turn the model's fused layers off.")
    for hit in case.find("requires python dependency"):
        needed = hit.word()
        known = catalogue.version_table("hub_python").get(needed)
        fix = case.pip("install", known) if known else "Install that package."
        yield clue(hit, Weight.SURE, "dependency-missing", f"the Hub kernel needs {needed}, which is absent", fix)


def _damaged(case: Case) -> Iterator[Clue]:
    for hit in case.find(
        ": invalid elf header",
        ": file too short",
        "elf load command (?:past end|address)",
        "cannot contain null bytes",
        "bad marshal data",
        "marshal data too short",
    ):
        if case.tied(hit):
            package = case.culprit(hit)
            message = f"a file of {case.named(package, 'torch or its libraries')} is cut short or corrupt"
            yield clue(hit, Weight.SURE, "package-damaged", message, case.reinstall(package))
    for hit in case.find(r"ignoring invalid distribution [-\x7e](orch|formers|lash[-_]attn|ageattention|riton)"):
        message = "an interrupted pip left half of a package behind, in a folder whose name starts with ~"
        yield clue(hit, Weight.SYMPTOM, "package-damaged", message, "Delete that folder, and reinstall the package.")
    for hit in case.find("cannot enable executable stack", "cannot allocate memory in static tls block"):
        if case.tied(hit) or (case.of_stack and "tls" in hit[0]):
            message = f"the system's loader refuses a library of {case.named(case.suspect(hit), 'torch')}"
            fix = "Preload that library with LD_PRELOAD." if "tls" in hit[0] else "Use a newer build of it."
            yield clue(hit, Weight.LIKELY, "import-failed", message, fix)
    for hit in case.find(
        "with the same name and overload name multiple times",
        "only a single torch_library can be used to register the namespace",
    ):
        message = "two loaded extensions register the same torch operators"
        fix = "Keep one copy: uninstall the standalone package or the one that bundles it, such as xformers."
        yield clue(hit, Weight.SURE, "package-clash", message, fix)


def _bare_folder(case: Case) -> Iterator[Clue]:
    """transformers gives N/A as the version of a module that no distribution of that name owns."""
    for hit in case.find("invalid version: 'n/a"):
        if (package := package_in(hit.around(300))) in ATTENTION:
            message = f"{package} is not installed, and another package or a leftover has a folder of its name"
            yield clue(
                hit, Weight.LIKELY, "package-clash", message, f"Remove that folder, or: {case.reinstall(package)}"
            )


def _cute_builds(case: Case) -> Iterator[Clue]:
    """CuTe DSL's two library wheels write the same files, so its Python part may meet the other's compiler."""
    both = all(case.version(f"nvidia-cutlass-dsl-libs-{kind}") for kind in ("base", "cu13"))
    signs = [r"llvm\.mlir\.\w{1,30}' op requires attribute", r"__init__\(self, operation: object\)"]
    for hit in case.find(*signs, *(["nvptx compiler invocation failed"] if both else [])):
        if both or case.excerpt or "cutlass" in hit.around(2000):
            message = "files of nvidia-cutlass-dsl-libs-base and nvidia-cutlass-dsl-libs-cu13 are mixed"
            fix = "Reinstall nvidia-cutlass-dsl-libs-cu13 last, with --force-reinstall and --no-deps."
            yield clue(hit, Weight.LIKELY, "package-clash", message, fix)


def _other_python(case: Case) -> Iterator[Clue]:
    for hit in case.find(r"module was compiled for python 3\.\d", r"module use of python3\d{1,2}\.dll conflicts"):
        package = case.suspect(hit) or ("triton" if triton.installed(case.env) and not hit.frames() else None)
        if package or case.unowned:
            message = f"{case.named(package)} was built for another Python version"
            yield clue(hit, Weight.SURE, "wheel-tag-mismatch", message, case.reinstall(package))


READERS = (_not_usable, _asked_for, _damaged, _bare_folder, _cute_builds, _other_python)
