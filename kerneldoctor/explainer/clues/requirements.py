"""Requirements that a package or an installer checked, and found unmet."""

from __future__ import annotations

from collections.abc import Iterator

from kerneldoctor.explainer.case import Case, Clue, Weight, clue, package_in
from kerneldoctor.explainer.clues.triton import triton_fix
from kerneldoctor.explainer.facts.statements import VERSION
from kerneldoctor.explainer.search import Hit, within
from kerneldoctor.model.versions import older
from kerneldoctor.rules import triton
from kerneldoctor.rules.dependencies import kernels_conflict

_NAME = r"([a-z][\w-]{2,30})"
_RANGE = r"[=<>!\x7e][^,]{1,120}(?:,[<>!][^,]{1,90})?"
# What every pipeline imports, and kernels is tied to.
_BESIDE = r"^\W?(?:diffusers|transformers|kernels|quack-kernels|nvidia-cutlass-dsl)[\d.a-z+]{1,30}$"


def _declared(case: Case) -> Iterator[Clue]:
    """A package checked a version itself."""
    for hit in case.find(r"requires flash-attention version >?=([\d.]{3,9}), ?<=([\d.]{3,9}) but got"):
        message = f"xformers accepts flash-attn {hit[1]} to {hit[2]}, and fails to import beside {hit.word(VERSION)}"
        yield clue(hit, Weight.ROOT, "package-clash", message, case.pip("uninstall", "xformers"))
    for hit in case.find("either a revision or a version must be specified", "a kernel version or revision must be"):
        message = "kernels 0.15 and later demand a version, which this caller does not give"
        found = clue(hit, Weight.SURE, "dependency-conflict", message, case.pip("install", "kernels<0.15"))
        yield found._replace(finding=kernels_conflict(case.env) or found.finding)
    for hit in case.find("unsupported type for field '(?:import_name|pkg)", "validation error for field 'import_name"):
        message = f"{case.named('kernels')} needs a newer huggingface_hub than this one"
        yield clue(hit, Weight.SURE, "dependency-conflict", message, case.pip("install", "kernels<0.13"))
    for hit in case.find(r"is required for a normal functioning of this module, but found huggingface[-_]hub"):
        if case.version("kernels"):
            message = (
                f"{case.named('kernels')} and {case.named('transformers')} need different huggingface_hub versions"
            )
            yield clue(
                hit,
                Weight.LIKELY,
                "dependency-conflict",
                message,
                case.pip("install", "kernels<0.13", "huggingface_hub<1"),
            )
    for hit in case.find("compiled using numpy 1.x cannot be run in numpy 2", "initialize numpy: _array_api not found"):
        if case.may_be_ours(hit) or "/torch/" in hit.after(3000):
            message = "torch or a kernel was built for NumPy 1, and NumPy 2 is installed"
            yield clue(hit, Weight.ASIDE, "dependency-conflict", message, case.pip("install", "numpy<2"))
    for hit in case.find("with a 'kernels' version of at least", r"requires kernels>=(?=[\d.]{3,9}, but version)"):
        least = hit.word(r"\d{1,3}(?:\.\d{1,3}){1,2}") or "0.12"
        message = f"{case.named('kernels')} is too old: {least} or later is needed"
        yield clue(hit, Weight.SURE, "package-too-old", message, case.pip("install", f"kernels>={least}"))
    for hit in case.find("you need flash_attn package version to be greater", "requires flash[-_]attn ?>="):
        fix = case.reinstall("flash-attn")
        yield clue(
            hit, Weight.LIKELY, "package-too-old", f"{case.named('flash-attn')} is older than its caller needs", fix
        )
    for hit in case.find(r"requires? triton ?>=([\d.]{3,7}),? (?:but )?(?:found|got|have)"):
        message = (
            f"{case.named(package_in(hit.before(80).replace('triton', '')), 'a kernel')} needs triton {hit[1]} or later"
        )
        fix = "Upgrade torch, which brings a newer triton, or use an older release of the kernel."
        yield clue(hit, Weight.ASIDE, "dependency-conflict", message, fix)
    for hit in case.find(
        r"requires (?:py)?torch (?:version )?>=",
        r"upgrade torch to at least v",
        r"pytorch >=(?=[\d.]{3,6} is required)",
    ):
        least = hit.word(r"\d\.\d{1,2}")
        if (
            least
            and within(hit.around(160), "error|but found|but you have")
            and not (case.torch and not older(case.torch.version, least))
        ):
            message = f"torch {least} or later is needed, and {case.the_torch} is older"
            yield clue(hit, Weight.LIKELY, "torch-too-old", message, case.other_torch(at_least=least))


def _unmet(case: Case) -> Iterator[Clue]:
    """As pip, uv and pkg_resources word it."""
    verbs = ("requires", "has requirement")
    for hit in case.find(*(f"{verb} '{_NAME}{_RANGE}, but (?:you(?:'ll)? have|'\\d)" for verb in verbs)):
        who, needed = hit.words_before(2), hit[1]
        user = package_in(who)
        if needed == "torch" and (user or within(who, "torchvision|torchaudio")):
            message = f"{case.named(user, 'torchvision or torchaudio')} asks for another torch than {case.the_torch}"
            yield clue(hit, Weight.LIKELY, "torch-mismatch", message, case.reinstall(user))
        elif package_in(needed) == "triton" and "torch" in who:
            yield clue(hit, Weight.ASIDE, "triton-mismatch", f"torch asks for another {needed}", triton_fix(case))
        elif user or package_in(needed) or needed == "kernels" or within(who, _BESIDE):
            message = f"{user or 'a package'} asks for another {needed} than the installed one"
            yield clue(hit, Weight.ASIDE, "dependency-conflict", message, case.pip("check"))
    for hit in case.find(
        f"requires '{_NAME}(?:{_RANGE})?', (?:which is|but it's) not installed",
        f"the '{_NAME}(?:{_RANGE})?' distribution was not found",
    ):
        user, needed = package_in(hit.words_before(2)) or package_in(hit.after(50)), hit[1]
        if needed == "torch":
            yield _no_torch(case, hit)
        elif needed == "triton":
            yield Clue(triton.missing(case.env, user or "a package"), Weight.ASIDE, hit.at)
        elif package := package_in(needed):
            yield clue(hit, Weight.ASIDE, "package-missing", f"a package needs {package}", case.reinstall(package))
        elif user:
            message = f"{case.named(user)} needs {needed}, which is absent"
            yield clue(hit, Weight.ASIDE, "dependency-missing", message, case.reinstall(user))
    for hit in case.find(
        "requires the pytorch library but it was not found",
        "none of pytorch, tensorflow",
        "pytorch (?:was not found|is not installed)",
    ):
        yield _no_torch(case, hit)


def _no_torch(case: Case, hit: Hit) -> Clue:
    return clue(hit, Weight.ASIDE, "torch-missing", "the Python that ran has no torch", case.other_torch())


READERS = (_declared, _unmet)
