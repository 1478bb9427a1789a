"""Packages that import, but are not the versions that their callers were written for."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kerneldoctor import catalogue
from kerneldoctor.compat import older
from kerneldoctor.explainer.case import ATTENTION, CHECK, Case, Clue, Weight, backend_of, clue, package_in
from kerneldoctor.explainer.clues.imports import FA4_PARTS
from kerneldoctor.explainer.clues.triton import the_triton, triton_fix
from kerneldoctor.explainer.facts.statements import VERSION
from kerneldoctor.explainer.search import Hit, within
from kerneldoctor.rules.builds import floor
from kerneldoctor.rules.dependencies import kernels_conflict

# The torch release that brought each name that attention code is known to trip over.
_ARRIVED = {
    "scaled_dot_product_attention": "2.0",
    "compiler": "2.1",
    "float8_e4m3fn": "2.1",
    "register_pytree_node": "2.2",
    "attention": "2.3",
    "xpu": "2.3",
    "uint16": "2.3",
    "custom_op": "2.4",
    "register_fake": "2.4",
    "RMSNorm": "2.4",
    "rms_norm": "2.4",
    "enable_gqa": "2.5",
    "accelerator": "2.6",
    "wrap_triton": "2.6",
    "triton_op": "2.6",
    "float8_e8m0fnu": "2.7",
    "float4_e2m1fn_x2": "2.8",
}
# The parts of torch that grow with each release. A name that they lack is rarely a typo.
_YOUNG_PARTS = (
    r"^torch\.(?:library|compiler|nn\.attention|backends\.cud|_dynamo|_inductor|_higher_order|distributed|amp)"
)
_FUNCTIONS = (
    r"flash_?att|xformers::|sageattn|attention_(?:sage|flash|xformers)|memory_efficient_attention|varlen_fwd|fwd\(\)"
)


def _lacking(case: Case) -> Iterator[Clue]:
    for hit in case.find(r"cannot import name '(\w{1,80})' from '([\w.]{1,120})"):
        partial = hit[2].startswith("partiallyinitializedmodule")
        module = within(hit.after(120), r"^'([\w.]{1,120})") if partial else None
        yield from _name(case, hit, module[1] if module else hit[2], hit.written(1))
    for hit in case.find(r"module '([\w.]{1,120})' (?:from '[^\x27]{1,240}\x27)? has no attribute"):
        yield from _name(case, hit, hit[1], hit.word(r"\w{1,80}"))
    for hit in case.find(r"_opnamespace' '(\w{1,40})' object has no attribute", r"no such operator (\w{1,40})::"):
        if package := package_in(hit[1]):
            message = f"{case.named(package)} did not register its operators, so its compiled part did not load"
            yield clue(hit, Weight.ASIDE, "torch-mismatch", message, case.reinstall(package), CHECK)
            yield clue(hit, Weight.POSSIBLE, "package-damaged", message, case.reinstall(package))


def _name(case: Case, hit: Hit, module: str, name: str) -> Iterator[Clue]:
    top, package = module.partition(".")[0], package_in(module)
    caller = package_in("".join(hit.frames()[-1:]))
    lacks = f"{module} has no {name}"
    if top == "triton" and "unknownlocation" in hit.after(20):
        message = f"{lacks}, and is a bare folder: uninstalling another triton took its files"
        yield clue(hit, Weight.SURE, "package-damaged", message, triton_fix(case))
    elif module == "triton" and name in ("language", "jit"):  # every release has these
        message = f"{lacks}: another project's package or a folder has that name"
        yield clue(hit, Weight.LIKELY, "package-clash", message, triton_fix(case))
    elif top == "triton":
        message = f"{the_triton(case)} does not pair with its caller: {lacks}"
        yield clue(hit, Weight.SURE, "triton-mismatch", message, triton_fix(case))
    elif top == "torch":
        arrived = _ARRIVED.get(name)
        if arrived and (case.torch is None or older(case.torch.version, arrived)):
            message = f"{lacks} in {case.the_torch}; it came in {arrived}"
            yield clue(hit, Weight.SURE, "torch-too-old", message, case.other_torch(at_least=max(arrived, "2.4")))
        elif not name.startswith("_cuda_") and (
            caller
            or within("".join(hit.frames()[-1:]), "/(?:diffusers|transformers)/")
            or (not hit.frames() and (hit[0].startswith("cannot") or within(module, _YOUNG_PARTS)))
        ):
            message = f"{lacks} in {case.the_torch}, and {caller or 'the library that calls it'} expects it"
            yield clue(hit, Weight.LIKELY, "torch-too-old", message, case.pip("install", "--upgrade", "torch"))
            if caller:
                yield clue(hit, Weight.POSSIBLE, "torch-mismatch", message, case.reinstall(caller))
    elif top in FA4_PARTS or (
        top == "huggingface_hub" and (caller == "kernels" or (case.version("kernels") and not hit.frames()))
    ):
        fix = "Install the versions of these packages that were released together."
        yield clue(hit, Weight.SURE, "dependency-conflict", f"{lacks}, which the kernel package needs", fix)
    elif package in ATTENTION and package_in(top):
        yield from _kernel_name(case, hit, package, name, lacks)
    elif top == "kernels" and (case.version(top) or "packages/kernels/" in hit.after(200)):
        yield clue(
            hit, Weight.LIKELY, "dependency-conflict", f"{lacks}: its caller needs another version", case.pip("check")
        )
    elif top == "diffusers" and re.search(r"(?i)attention_?backend|dispatch_attention", name):
        yield _old_diffusers(case, hit)


def _kernel_name(case: Case, hit: Hit, package: str, name: str, lacks: str) -> Iterator[Clue]:
    what, fix, where = case.named(package), case.reinstall(package), hit.around(240)
    if within(where, "partially initialized|unknown location|circular import"):
        message = f"{lacks}: Python found a source folder or leftovers instead of the installed {package}"
        local = "-packages/" not in hit.after(240)
        first, second = ("package-clash", "package-damaged") if local else ("package-damaged", "package-clash")
        yield clue(hit, Weight.LIKELY, first, message, "Run from another folder, and reinstall the package.", CHECK)
        yield clue(hit, Weight.POSSIBLE, second, message, fix)
    elif re.match(r"_C|_qattn|_fused", name):
        yield clue(hit, Weight.LIKELY, "package-damaged", f"{what} lacks its compiled {name}", fix)
    elif package == "xformers" and name == "memory_efficient_attention" and not older(case.version(package), "0.0.36"):
        message = f"{lacks}: from 0.0.36 that comes from mslk, which is absent or an empty placeholder"
        yield clue(hit, Weight.LIKELY, "dependency-missing", message, fix)
    else:
        # These came with SageAttention 2 and flash-attn 2.
        newer = re.match(r"sageattn_(?:qk|varlen)|_wrapped_flash|flash_attn_(?:varlen_|with_kv|func)", name)
        old, drift = (Weight.LIKELY, Weight.POSSIBLE) if newer else (Weight.POSSIBLE, Weight.LIKELY)
        decider = f"the version of {package} that the caller asks for"
        yield clue(hit, old, "package-too-old", f"{what} is too old: {lacks}", fix, decider)
        yield clue(
            hit, drift, "api-drift", f"{what} has changed: {lacks}", "Update the program that calls it.", decider
        )


def _old_diffusers(case: Case, hit: Hit) -> Clue:
    message = f"{case.named('diffusers')} does not have this attention backend yet"
    return clue(hit, Weight.LIKELY, "package-too-old", message, case.pip("install", "--upgrade", "diffusers"))


def _signatures(case: Case) -> Iterator[Clue]:
    for hit in case.find(
        "values to unpack \\(expected",
        "got an unexpected keyword argument",
        "required positional argument",
        "positional arguments but",
        "incompatible function arguments",
        "expected at most \\d{1,2} argument",
        "tuple' object has no attribute",
    ):
        frame = "".join(hit.frames()[-1:])
        # The source line that a traceback shows, or the function that the error names.
        line = hit.before(260).rpartition(".py")[2]
        if within(hit.before(60), r"scaled_dot_product_attention\(\)$"):
            message = f"the attention of {case.the_torch} has no {hit.word()} argument yet"
            yield clue(hit, Weight.SURE, "torch-too-old", message, case.other_torch(at_least="2.5"))
        elif "triton" in line[-60:] or package_in(frame) == "triton" or within(frame, "_inductor/.*triton"):
            message = f"{the_triton(case)} does not pair with its caller: a function's arguments differ"
            yield clue(hit, Weight.LIKELY, "triton-mismatch", message, triton_fix(case))
        elif within(line, r"(?:get_kernel|layerrepository.__init__)\(\)"):
            message = f"{case.named('kernels')} takes other arguments than its caller passes"
            yield clue(hit, Weight.LIKELY, "dependency-conflict", message, case.pip("check"))
        elif (
            within(line, _FUNCTIONS + "|unpad_input")
            or package_in(frame) in ATTENTION
            or (case.facts.wanted and not frame and "()" not in line[-4:] and case.suspect(hit))
        ):
            package = case.suspect(hit)
            what, backend = case.named(package, "the kernel"), backend_of(package or "")
            if (
                backend
                and backend in catalogue.backends()
                and older(case.version(package or ""), floor(case.env, backend))
            ):
                message = f"{what} is older than the interface that its caller uses"
                yield clue(hit, Weight.SURE, "package-too-old", message, case.reinstall(package))
                continue
            message = f"{what} takes or returns other values than its caller expects"
            yield clue(
                hit, Weight.LIKELY, "api-drift", message, "Update the caller, or use the kernel version that it names."
            )
    for hit in case.find(
        "object has no attribute 'set_attention_backend",
        "is not a valid attentionbackendname",
        "backend='[\\w-]{1,40}' must be one of the following",
    ):
        if "pipeline" in hit.before(12):
            message = "a pipeline has no set_attention_backend; its models have"
            yield clue(hit, Weight.LIKELY, "api-drift", message, "Call it on pipe.transformer.")
        else:
            yield _old_diffusers(case, hit)
    for hit in case.find(r"infer_schema\(func\): (?:parameter|return)"):
        message = f"{case.the_torch} cannot read the annotations of a custom operator"
        yield clue(hit, Weight.LIKELY, "torch-too-old", message, case.other_torch(at_least="2.7"))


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
    for hit in case.find("compiled using numpy 1.x cannot be run in numpy 2"):
        if case.suspect(hit) or "/torch/" in hit.after(3000):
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
    for hit in case.find(r"requires ([a-z][\w-]{2,30})[=<>!\x7e][^,]{1,120}(?:,[<>!][^,]{1,90})?, but you have"):
        user, needed = package_in(hit.before(50)), hit[1]
        if needed == "torch" and (user or within(hit.before(50), "torchvision|torchaudio")):
            message = f"{case.named(user, 'torchvision or torchaudio')} asks for another torch than {case.the_torch}"
            yield clue(hit, Weight.LIKELY, "torch-mismatch", message, case.reinstall(user))
        elif package_in(needed) == "triton" and "torch" in hit.before(50):
            yield clue(hit, Weight.ASIDE, "triton-mismatch", f"torch asks for another {needed}", triton_fix(case))
        elif user or package_in(needed) or needed == "kernels":
            message = f"{user or 'a package'} asks for another {needed} than the installed one"
            yield clue(hit, Weight.ASIDE, "dependency-conflict", message, case.pip("check"))


READERS = (_lacking, _signatures, _declared)
