"""Packages that import, but are not the versions that their callers were written for."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kerneldoctor import catalogue
from kerneldoctor.explainer.case import (
    ATTENTION,
    CHECK,
    NATIVE,
    UPGRADE_TORCH,
    Case,
    Clue,
    Weight,
    backend_of,
    clue,
    package_in,
)
from kerneldoctor.explainer.clues.gpus import OTHER_BACKEND
from kerneldoctor.explainer.clues.modules import FA4_PARTS, no_distributed
from kerneldoctor.explainer.clues.triton import the_triton, triton_fix
from kerneldoctor.explainer.search import Hit, within
from kerneldoctor.model.versions import older
from kerneldoctor.rules.builds import floor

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
    r"^torch\.(?:library|compiler|nn\.attention|backends\.cud|_dynamo|_inductor|_higher_order|distributed|amp|version"
    r"|serialization|utils\._)"
)
# The flash-attn release that brought each argument.
_ADDED_ARGUMENTS = {"window_size": "2.3", "alibi_slopes": "2.4", "deterministic": "2.4.1", "softcap": "2.6"}
_IN_EVERY_TORCH = ("Tensor", "nn", "cuda", "version", "__version__", "device", "dtype", "_C", "LongTensor")
# A torch that has torch.distributed at all has these.
_ALWAYS_DISTRIBUTED = ("Work", "ProcessGroup", "ReduceOp", "group", "is_initialized", "_all_gather_base")
_FUNCTIONS = (
    r"flash_?att|xformers::|sageattn|attention_(?:sage|flash|xformers)|memory_efficient_attention|varlen_fwd"
    r"|(?:fwd|bwd)(?:_\w{1,12})?\(\)|scaled_dot_product_\w{1,30}\(\)"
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
        yield clue(hit, Weight.LIKELY, "package-clash", message, triton_fix(case), "the value of triton.__path__")
        yield clue(hit, Weight.POSSIBLE, "package-damaged", f"{lacks}: only a bare folder is left", triton_fix(case))
    elif module.startswith("triton._c.libtriton") and name in ("intel", "amd", "nvidia"):
        message = f"{lacks}: two triton distributions have written to one folder"
        yield clue(hit, Weight.SURE, "package-clash", message, "Uninstall every triton, then install one.")
    elif top == "triton" and hit[0].startswith("cannot") and within("".join(hit.frames()[-1:]), "^packages/triton/"):
        message = f"{lacks}, which triton itself imports: files of two releases are mixed"
        yield clue(hit, Weight.SURE, "package-damaged", message, triton_fix(case))
    elif top == "triton":
        message = f"{the_triton(case)} does not pair with its caller: {lacks}"
        yield clue(hit, Weight.SURE, "triton-mismatch", message, triton_fix(case))
    elif module == "torch.distributed" and name in _ALWAYS_DISTRIBUTED and (caller or case.excerpt):
        yield no_distributed(case, hit)
    elif top == "torch":
        arrived = _ARRIVED.get(name)
        if arrived and (case.torch is None or older(case.torch.version, arrived)):
            message = f"{lacks} in {case.the_torch}; it came in {arrived}"
            yield clue(hit, Weight.SURE, "torch-too-old", message, case.other_torch(at_least=max(arrived, "2.4")))
        elif module == "torch" and name in _IN_EVERY_TORCH and "circularimport" in hit.after(80):
            message = f"{lacks}: a file or folder of the program's is called torch, and hides it"
            yield clue(hit, Weight.LIKELY, "package-clash", message, "Rename that file or folder.")
        elif module == "torch" and name in _IN_EVERY_TORCH and (case.excerpt or case.tied(hit)):
            message = f"{lacks}, which every release has"
            yield clue(
                hit, Weight.LIKELY, "package-damaged", f"{message}: files are missing", case.other_torch(), CHECK
            )
            yield clue(hit, Weight.POSSIBLE, "package-clash", f"{message}: a folder hides it", "Rename that folder.")
        elif not name.startswith("_cuda_") and (
            caller
            or within("".join(hit.frames()[-1:]), "/(?:diffusers|transformers)/")
            or (not hit.frames() and (hit[0].startswith("cannot") or within(module, _YOUNG_PARTS)))
        ):
            message = f"{lacks} in {case.the_torch}, and {caller or 'the library that calls it'} expects it"
            yield clue(hit, Weight.LIKELY, "torch-too-old", message, UPGRADE_TORCH)
            if caller:
                yield clue(hit, Weight.POSSIBLE, "torch-mismatch", message, case.reinstall(caller))
    elif top in FA4_PARTS or (
        top == "huggingface_hub" and (caller == "kernels" or (case.version("kernels") and not hit.frames()))
    ):
        fix = "Install the versions of these packages that were released together."
        yield clue(hit, Weight.SURE, "dependency-conflict", f"{lacks}, which the kernel package needs", fix)
    elif package in ATTENTION and package_in(top):
        yield from _kernel_name(case, hit, package, name, lacks)
    elif top == "kernels" and within(hit.after(200), r"^'\((?!.*-packages/).{1,180}\.py\)") and "kernel" in name:
        message = f"{lacks}: a folder of the program's hides the kernels package"
        yield clue(hit, Weight.LIKELY, "package-clash", message, "Rename that folder.")
    elif top == "kernels" and (case.version(top) or "packages/kernels/" in hit.after(200)):
        yield clue(
            hit, Weight.LIKELY, "dependency-conflict", f"{lacks}: its caller needs another version", case.pip("check")
        )
    elif top == "diffusers" and re.search(r"(?i)attention_?backend|dispatch_attention", name):
        yield _old_diffusers(case, hit)


def _kernel_name(case: Case, hit: Hit, package: str, name: str, lacks: str) -> Iterator[Clue]:
    what, fix, where = case.named(package), case.reinstall(package), hit.around(240)
    if within(where, "partially initialized|unknown location|circular import|consider renaming"):
        message = f"{lacks}: Python found a source folder or leftovers instead of the installed {package}"
        local = "-packages/" not in hit.after(240) and "unknownlocation" not in where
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
        newer = re.match(r"sageattn_(?:qk|varlen)|_wrapped_flash|flash_attn_(?!unpadded)", name)
        if package == "flash-attn" and (version := case.version(package)) and not older(version, "2.7"):
            newer = None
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
        "unknown to einops <class 'tuple",
        "must be tensor, not tuple",
        "unflatten: provided sizes",  # of result[0], which is no longer the whole output
    ):
        frame = "".join(hit.frames()[-1:])
        # The source line that a traceback shows, or the function that the error names.
        line = hit.before(260).rpartition(".py")[2]
        if within(hit.before(60), r"scaled_dot_product_attention\(\)$"):
            message = f"the attention of {case.the_torch} has no {hit.word()} argument yet"
            yield clue(hit, Weight.SURE, "torch-too-old", message, case.other_torch(at_least="2.5"))
        elif within(hit.before(20), r"dot\(\)$") and hit.word().startswith("trans_"):
            message = f"the kernel was written for triton 1, and tl.dot() of {the_triton(case)} has no {hit.word()}"
            yield clue(hit, Weight.SURE, "triton-mismatch", message, OTHER_BACKEND)
        elif (
            "triton" in line[-60:]
            or within(hit.before(20), r":(?:autotune|heuristics)\(\)$")
            or package_in(frame) == "triton"
            or within(frame, "_inductor/.*triton")
        ):
            message = f"{the_triton(case)} does not pair with its caller: a function's arguments differ"
            yield clue(hit, Weight.LIKELY, "triton-mismatch", message, triton_fix(case))
        elif frame.endswith("flash_attn/flash_attn_interface.py") and within(line, r"flash_attn_(?:2_)?(?:cuda|gpu)\."):
            message = "flash-attn's Python files call a compiled extension that another release left"
            yield clue(hit, Weight.SURE, "package-clash", message, case.reinstall("flash-attn"))
        elif "flash_attn/cute/" in frame and within(line, r"(?:nvvm|cute|cutlass|llvm)\.[\w.]{1,60}\("):
            message = f"{case.named('nvidia-cutlass-dsl')} takes other arguments than flash-attn-4 passes"
            yield clue(
                hit, Weight.SURE, "dependency-conflict", message, "Install versions that were released together."
            )
        elif within(line, r"(?:get_kernel|layerrepository.__init__)\(\)"):
            message = f"{case.named('kernels')} takes other arguments than its caller passes"
            yield clue(hit, Weight.LIKELY, "dependency-conflict", message, case.pip("check"))
        elif (
            within(line, _FUNCTIONS + "|unpad_input")
            or package_in(frame) in ATTENTION
            or (case.excerpt and "unflatten" in hit[0] and within(hit.after(90), r"^\[1,\d{3,}\]~of dim 0"))
            or (case.unowned and "einops" in hit[0])  # attention's result goes to rearrange() first
            or (case.facts.wanted and not frame and "()" not in line[-4:] and case.suspect(hit))
        ):
            package, keyword = case.suspect(hit), hit.word() if "keyword" in hit[0] else ""
            if keyword in ("attn_mask", "attention_mask", "mask"):
                message = f"{case.named(package, 'the kernel')} takes no attention mask"
                yield clue(hit, Weight.LIKELY, "mask-unsupported", message, NATIVE)
                continue
            if keyword in _ADDED_ARGUMENTS and package == "flash-attn":
                message = f"{case.named(package)} is too old: {keyword} came in {_ADDED_ARGUMENTS[keyword]}"
                if not case.version(package) or older(case.version(package), _ADDED_ARGUMENTS[keyword]):
                    yield clue(hit, Weight.SURE, "package-too-old", message, case.reinstall(package))
                    continue
            what, backend = case.named(package, "the kernel"), backend_of(package or "")
            if (
                # A function that wants more may be newer than its caller, unless it is of an earlier major.
                (within(hit[0], "keyword|unpack|but|at most") or older(case.version(package or ""), "1.0"))
                and backend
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
        "backend='[\\w-]{1,40}'' must be one of the following",
    ):
        if "pipeline" in hit.before(12):
            message = "a pipeline has no set_attention_backend; its models have"
            yield clue(hit, Weight.LIKELY, "api-drift", message, "Call it on pipe.transformer.")
        else:
            yield _old_diffusers(case, hit)
    for hit in case.find(r"infer_schema\(func\): (?:parameter|return)"):
        message = f"{case.the_torch} cannot read the annotations of a custom operator"
        yield clue(hit, Weight.LIKELY, "torch-too-old", message, case.other_torch(at_least="2.7"))


READERS = (_lacking, _signatures)
