"""Packages that import, but lack a name or take other arguments than their callers expect."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kerneldoctor import catalogue
from kerneldoctor.core.versions import numbers, older
from kerneldoctor.explainer import data, fixes
from kerneldoctor.explainer.case import ATTENTION, CHECK, backend_of, package_in
from kerneldoctor.explainer.readers import hosts
from kerneldoctor.explainer.readers.modules import CUTE, no_distributed, remove_copy
from kerneldoctor.explainer.search import within
from kerneldoctor.explainer.sighting import Clue, Sighting, Weight
from kerneldoctor.rules import builds

# The parts of torch that grow with each release. A name that they lack is rarely a typo.
_YOUNG_PARTS = (
    r"^torch\.(?:library|compiler|nn\.attention|backends\.cud|_dynamo|_inductor|_higher_order|distributed|amp|version"
    r"|serialization|utils\._)"
)
_IN_EVERY_TORCH = ("Tensor", "nn", "cuda", "version", "__version__", "device", "dtype", "_C", "LongTensor")
# A torch that has torch.distributed at all has these.
_ALWAYS_DISTRIBUTED = ("Work", "ProcessGroup", "ReduceOp", "group", "is_initialized", "_all_gather_base")


def missing_name(seen: Sighting) -> Iterator[Clue]:
    """`cannot import name` has the name and the module as groups; `has no attribute` has only the module."""
    case, hit = seen.case, seen.hit
    if hit[0].startswith("cannot"):
        name, module = hit.written(1), seen.value("partial_module") or hit[2]
    else:
        name, module = hit.word(r"\w{1,80}"), hit[1]
    top, lacks = module.partition(".")[0], f"{module} has no {name}"
    of_kernels = package_in(hit.frames(1)) == "kernels" or (case.version("kernels") and not hit.frames())
    if top == "triton":
        yield from _of_triton(seen, module, name)
    elif top == "torch":
        yield from _of_torch(seen, module, name)
    elif top in ("comfy", "transformers"):
        yield from hosts.missing_in_host(seen, module, name)
    elif top in CUTE or (top == "huggingface_hub" and of_kernels):
        fix = seen.about(case.suspect(hit)).value("for_cute" if top in CUTE else "kernels_for_old_hub")
        yield seen.clue(Weight.SURE, "dependency-conflict", f"{lacks}, which the kernel package needs", fix)
    elif package_in(module) in ATTENTION and package_in(top):
        yield from _of_kernel(seen.about(package_in(module)), module, name)
    elif top == "kernels" and "kernel" in name and within(hit.after(200), r"^'\((?!.*-packages/).{1,180}\.py\)"):
        message = f"{lacks}: a folder of the program's hides the kernels package"
        yield seen.clue(Weight.LIKELY, "package-clash", message, "Rename the program's kernels folder.")
    elif top == "kernels" and (case.version(top) or "packages/kernels/" in hit.after(200)):
        message = f"{lacks}: its caller needs another version"
        yield seen.clue(Weight.LIKELY, "dependency-conflict", message, seen.value("kernels_for_caller"))
    elif top == "diffusers" and re.search(r"(?i)attention_?backend|dispatch_attention", name):
        yield seen.clue(Weight.LIKELY, "package-too-old", seen.value("old_diffusers"), seen.value("upgrade_diffusers"))


def _of_triton(seen: Sighting, module: str, name: str) -> Iterator[Clue]:
    hit, lacks, fix = seen.hit, f"{module} has no {name}", seen.value("reinstall_triton")
    if "unknownlocation" in hit.after(20):
        message = f"{lacks}, and is a bare folder: uninstalling another triton took its files"
        yield seen.clue(Weight.SURE, "package-damaged", message, fix)
    elif module == "triton" and name in ("language", "jit"):  # every release has these
        message = f"{lacks}: another project's package or a folder has that name"
        yield seen.clue(Weight.LIKELY, "package-clash", message, fix, "the value of triton.__path__")
        yield seen.clue(Weight.POSSIBLE, "package-damaged", f"{lacks}: only a bare folder is left", fix)
    elif module.startswith("triton._c.libtriton") and name in ("intel", "amd", "nvidia"):
        message = f"{lacks}: two triton distributions have written to one folder"
        yield seen.clue(Weight.SURE, "package-clash", message, fix)
    elif hit[0].startswith("cannot") and hit.frames(1).startswith("packages/triton/"):
        message = f"{lacks}, which triton itself imports: files of two releases are mixed"
        yield seen.clue(Weight.SURE, "package-damaged", message, fix)
    else:
        message = f"{seen.value('the_triton')} does not pair with its caller: {lacks}"
        yield seen.clue(Weight.SURE, "triton-mismatch", message, fix)


def _of_torch(seen: Sighting, module: str, name: str) -> Iterator[Clue]:
    case, hit, lacks = seen.case, seen.hit, f"{module} has no {name}"
    caller, arrived = package_in(hit.frames(1)), data.history().torch_names.get(name)
    basic = module == "torch" and name in _IN_EVERY_TORCH
    of_library = caller or within(hit.frames(1), "/(?:diffusers|transformers)/")
    no_typo = not hit.frames() and (hit[0].startswith("cannot") or within(module, _YOUNG_PARTS))
    if module == "torch.distributed" and name in _ALWAYS_DISTRIBUTED and (caller or case.excerpt):
        yield no_distributed(seen)
    elif arrived and (case.torch is None or older(case.torch.version, arrived)):
        fix = fixes.other_torch(case, at_least=max(arrived, catalogue.floor("torch"), key=numbers))
        yield seen.clue(Weight.SURE, "torch-too-old", f"{lacks} in {case.the_torch}; it came in {arrived}", fix)
    elif basic and "circularimport" in hit.after(80):
        message = f"{lacks}: a file or folder of the program's is called torch, and hides it"
        yield seen.clue(Weight.LIKELY, "package-clash", message, remove_copy(seen, "torch"))
    elif basic and (case.excerpt or case.tied(hit)):
        message = f"{lacks}, which every release has"
        fix = fixes.same_torch(case)
        yield seen.clue(Weight.LIKELY, "package-damaged", f"{message}: files are missing", fix, CHECK)
        yield seen.clue(Weight.POSSIBLE, "package-clash", f"{message}: a folder hides it", remove_copy(seen, "torch"))
    elif (of_library or no_typo) and not name.startswith("_cuda_"):
        message = f"{lacks} in {case.the_torch}, and {caller or 'the library that calls it'} expects it"
        yield seen.about(caller).clue(Weight.LIKELY, "torch-too-old", message, seen.value("newer_torch"))
        if caller:
            yield seen.about(caller).clue(Weight.POSSIBLE, "torch-mismatch", message)


def _of_kernel(seen: Sighting, module: str, name: str) -> Iterator[Clue]:
    lacks = f"{module} has no {name}"
    package, what, near = seen.package, seen.value("what"), seen.hit.around(240)
    version, with_mslk = seen.case.version(package), catalogue.floor("xformers-mslk")
    if within(near, "partially initialized|unknown location|circular import|consider renaming"):
        message = f"{lacks}: Python found a source folder or leftovers instead of the installed {package}"
        local = "-packages/" not in seen.hit.after(240) and "unknownlocation" not in near
        first, second = ("package-clash", "package-damaged") if local else ("package-damaged", "package-clash")
        steps = {"package-clash": remove_copy(seen, module.partition(".")[0]), "package-damaged": ""}
        yield seen.clue(Weight.LIKELY, first, message, steps[first], CHECK)
        yield seen.clue(Weight.POSSIBLE, second, message, steps[second])
    elif re.match(r"_C|_qattn|_fused", name):
        yield seen.clue(Weight.LIKELY, "package-damaged", f"{what} lacks its compiled {name}")
    elif package == "xformers" and name == "memory_efficient_attention" and not older(version, with_mslk):
        message = f"{lacks}: from {with_mslk} that comes from mslk, which is absent or an empty placeholder"
        yield seen.clue(Weight.LIKELY, "dependency-missing", message)
    else:
        # These came with SageAttention 2 and flash-attn 2.
        newer = re.match(r"sageattn_(?:qk|varlen)|_wrapped_flash|flash_attn_(?!unpadded)", name)
        if package == "flash-attn" and version and not older(version, catalogue.floor("flash-attn-wrapped")):
            newer = None
        old, drift = (Weight.LIKELY, Weight.POSSIBLE) if newer else (Weight.POSSIBLE, Weight.LIKELY)
        decider = f"the version of {package} that the caller asks for"
        yield seen.clue(old, "package-too-old", f"{what} is too old: {lacks}", decider=decider)
        yield seen.clue(drift, "api-drift", f"{what} has changed: {lacks}", seen.value("update_caller"), decider)


def other_signature(seen: Sighting) -> Iterator[Clue]:
    """A kernel's function takes or returns other values. Either side may be the newer one."""
    case, package, keyword = seen.case, seen.package, seen.value("keyword")
    if seen.value("of_comfyui"):
        lacks = f"takes no {keyword}" if keyword else "takes other arguments"
        yield hosts.node_and_comfyui(seen, f"a function that one of them calls {lacks}")
        return
    if not seen.value("of_kernel"):
        return
    what, version, backend = case.named(package, "the kernel"), case.version(package), backend_of(package)
    arrived = data.history().flash_arguments.get(keyword) if package == "flash-attn" else None
    least = builds.floor(case.env, backend) if backend and backend in catalogue.backends() else None
    # A function that wants more may be newer than its caller, unless it is of an earlier major.
    may_be_older = within(seen.hit[0], "keyword|unpack|but|at most") or (version or "").startswith("0.")
    if keyword in ("attn_mask", "attention_mask", "mask"):
        yield seen.clue(Weight.LIKELY, "mask-unsupported", f"{what} takes no attention mask", seen.value("native"))
    elif arrived and (not version or older(version, arrived)):
        yield seen.clue(Weight.SURE, "package-too-old", f"{what} is too old: {keyword} came in {arrived}")
    elif may_be_older and older(version, least):
        yield seen.clue(Weight.SURE, "package-too-old", f"{what} is older than the interface that its caller uses")
    else:
        message = f"{seen.fill('{caller|the program}')} expects other arguments or results than those of {what}"
        yield seen.clue(Weight.LIKELY, "api-drift", message, seen.value("update_caller"))
