"""Errors of Python code: a missing module, a missing name, or a call with other arguments."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kerneldoctor import catalogue
from kerneldoctor.core.versions import numbers, older
from kerneldoctor.explainer import data
from kerneldoctor.explainer.case import ATTENTION, CHECK, KITCHEN, backend_of, package_in
from kerneldoctor.explainer.fixes import (
    caller_label,
    calling_kernel,
    calling_node,
    find_caller,
    other_torch,
    same_torch,
    update_node,
)
from kerneldoctor.explainer.terms import Clue, ErrorMatch, Weight
from kerneldoctor.explainer.text import within
from kerneldoctor.rules import builds, fixes, triton

_MODULE = r"(?<=['\"`])[\w.\s-]{1,80}(?=['\"`])|[\w.-]{1,80}"  # between quotes, it may have been wrapped
_HARMLESS = (
    r"warning|fall(?:ing)? ?back|proceeding without|will not be (?:enabled|available)|caught was|optional|skipping"
)
CUTE = ("cutlass", "quack", "tvm_ffi")
_KITCHEN_CALL = r"(?:[=(.]|return)ck\.\w|comfy_kitchen|int8_attention|sol_attn"
_SETUP_NEEDS = ("packaging", "wheel", "psutil", "ninja", "pkg_resources")
_OF_ATTENTION = r"(?i)attention|attn|sdpa|flash|sage(?!s\b)|xformers"
# The parts of torch that grow with each release. A name that they lack is rarely a typo.
_YOUNG_PARTS = (
    r"^torch\.(?:library|compiler|nn\.attention|backends\.cud|_dynamo|_inductor|_higher_order|distributed|amp|version"
    r"|serialization|utils\._)"
)
_IN_EVERY_TORCH = ("Tensor", "nn", "cuda", "version", "__version__", "device", "dtype", "_C", "LongTensor")
# A torch that has torch.distributed at all has these.
_ALWAYS_DISTRIBUTED = ("Work", "ProcessGroup", "ReduceOp", "group", "is_initialized", "_all_gather_base")


def missing_module(seen: ErrorMatch) -> Iterator[Clue]:
    """The module is the word after the match."""
    hit = seen.hit
    went_on = within(hit.before(120) + hit.after(80), _HARMLESS)
    for clue in _module(seen, "".join(hit.word(_MODULE).split())):
        yield clue._replace(weight=min(clue.weight, Weight.ASIDE)) if went_on else clue


def no_distributed(seen: ErrorMatch) -> Clue:
    """torch was built without torch.distributed, as on some Windows and ARM systems."""
    seen = seen.about(seen.case.suspect(seen.hit))
    message = seen.fill("{what|a package} needs torch.distributed to import, and {torch} has none")
    fix = seen.fill("{is_attention AND remove {package}|Use a torch built with USE_DISTRIBUTED=1.}")
    return seen.clue(Weight.LIKELY, "import-failed", message, fix)


def remove_copy(seen: ErrorMatch, module: str) -> str:
    """The step for a module that a file or folder of its name hides."""
    check = fixes.own(seen.case.env, "check")
    return f"Rename the other file or folder called {module}, or run from another folder; `{check}` shows its path."


def _owner(module: str) -> str | None:
    listed = (spec.name for spec in catalogue.packages().values() if module in spec.modules)
    return data.history().module_owners.get(module) or next(listed, None)


def _module(seen: ErrorMatch, name: str) -> Iterator[Clue]:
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


def _dependency(seen: ErrorMatch, name: str) -> Iterator[Clue]:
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


def _is_setup(seen: ErrorMatch, module: str) -> bool:
    """Programs use psutil too; the others are mostly what a setup script misses."""
    typical = module != "psutil" or within(seen.hit.around(300), seen.value("build_words"))
    return seen.package == "flash-attn" or bool(typical and seen.case.of_stack)


def _hidden(seen: ErrorMatch, name: str, weight: Weight) -> Clue:
    message = f"{name} is hidden by another {name.partition('.')[0]} that comes first on the path"
    return seen.clue(weight, "package-clash", message, remove_copy(seen, name.partition(".")[0]), CHECK)


def _lost(seen: ErrorMatch, name: str) -> Iterator[Clue]:
    if seen.package == "flash-attn" and seen.case.version("flash-attn-4"):
        message = f"flash-attn-4 makes a flash_attn folder without {name}, and the caller takes it for flash-attn 2"
        yield seen.clue(Weight.SURE, "package-clash", message)
        return
    message = f"{seen.value('what')} has lost its {name}, which every release has"
    fix = seen.value("reinstall_triton" if seen.package == "triton" else "reinstall")
    yield seen.clue(Weight.LIKELY, "package-damaged", message, fix, CHECK)
    yield _hidden(seen, name, Weight.POSSIBLE)


def _extension(seen: ErrorMatch, name: str) -> Clue:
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


def _part_of_torch(seen: ErrorMatch, name: str) -> Iterator[Clue]:
    if name == "torch._C._distributed_c10d":
        yield no_distributed(seen)
    elif name.startswith(("torch._C", "torch.version")) and not seen.value("not_a_package"):
        yield seen.clue(Weight.LIKELY, "package-damaged", f"torch has lost its {name}", seen.value("same_torch"))
    elif not name.startswith("torch._six"):  # that one was removed, not added
        message = f"{seen.case.the_torch} has no {name}; unless that is a typo, it came in a later release"
        yield seen.clue(Weight.LIKELY, "torch-too-old", message, seen.value("newer_torch"))


def _no_torch(seen: ErrorMatch) -> Iterator[Clue]:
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


def _kernel(seen: ErrorMatch, name: str) -> Iterator[Clue]:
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
    elif package == KITCHEN and "._C" not in name:
        yield seen.clue(Weight.LIKELY, "package-too-old", f"{what} is older than its caller: it has no {name}")
    elif re.match(r"_C|_qattn|_fused", inner):
        yield seen.clue(Weight.LIKELY, "package-damaged", f"{what} lacks its compiled {name}")
    else:
        message = f"{what} has no {name}, which {seen.fill('{caller|the program}')} expects"
        yield seen.clue(Weight.LIKELY, "api-drift", message, seen.value("update_caller"))


def host_fault(seen: ErrorMatch) -> Iterator[Clue]:
    """A mistake of Python's own kinds, raised in the attention code of a custom node or a library."""
    found = find_caller(seen.hit)
    if found is None:
        return
    if found.kind == "node" and within(seen.hit.frames(1) + seen.hit.source_line(), "(?<!mes)(?<!u)sage"):
        seen = seen.about(seen.package or "sageattention")
    case, what = seen.case, seen.case.named(seen.package)
    other_gpu = case.not_nvidia or case.answer(seen.package, case.gpu) == "no"
    # Such a patch has a branch for each GPU that it knows.
    if found.kind == "node" and seen.package in ATTENTION and other_gpu:
        code = "wrong-vendor" if case.not_nvidia else "gpu-unsupported"
        message = f"{found.label} calls the kernels of {what} itself, and has none for {case.the_gpu}"
        yield seen.clue(Weight.ASIDE, code, message, seen.value("to_native"))
        return
    message = f"{seen.case.named(found.label)} fails in its own attention code, and not in the kernel"
    yield seen.clue(Weight.SYMPTOM, "api-drift", message, seen.value("update_caller"))


def node_and_comfyui(seen: ErrorMatch, what: str) -> Clue:
    """A custom node replaces or calls ComfyUI's attention, and was written for another ComfyUI."""
    name, found = calling_node(seen.hit), find_caller(seen.hit)
    # ComfyUI's own attention functions belong to no class. The node that defines one need not be in the traceback.
    owner = re.search(r"\b([A-Z]\w{1,60})\.[\w.<>]{1,120}\(\) $", seen.hit.written_before(200))
    if owner and not (found and found.kind == "node"):
        who = f"the custom node that defines {owner[1]}"
    elif name:
        message = f"the custom node {name} was written for another ComfyUI: {what}"
        fix = f"{update_node(name)} Update ComfyUI too. Until then, bypass its nodes."
        return seen.about(None).clue(Weight.SURE, "api-drift", message, fix)
    else:
        who = "the custom node that patches attention"
    fix = f"Update {who} in ComfyUI-Manager, and ComfyUI too. Until then, bypass that node."
    return seen.about(None).clue(Weight.LIKELY, "api-drift", f"{who} was written for another ComfyUI: {what}", fix)


def missing_in_host(seen: ErrorMatch, module: str, name: str) -> Iterator[Clue]:
    """ComfyUI or transformers lacks a name of its attention code, which other code imports."""
    case, lacks = seen.case, f"{module} has no {name}"
    if not re.search(_OF_ATTENTION, module + name):
        return
    if module.startswith("comfy"):
        yield node_and_comfyui(seen, lacks)
        return
    user = caller_label(case, seen.hit) or "the program"
    message = f"{user} was written for another release of transformers: {lacks}"
    dropped = [release for ending, release in data.history().transformers_dropped.items() if name.endswith(ending)]
    words = [f"transformers<{dropped[0]}"] if dropped else ["--upgrade", "transformers"]
    yield seen.about(None).clue(Weight.SURE, "api-drift", message, fixes.pip(case.env, "install", *words))


def missing_name(seen: ErrorMatch) -> Iterator[Clue]:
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
        yield from missing_in_host(seen, module, name)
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


def _of_triton(seen: ErrorMatch, module: str, name: str) -> Iterator[Clue]:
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


def _of_torch(seen: ErrorMatch, module: str, name: str) -> Iterator[Clue]:
    case, hit, lacks = seen.case, seen.hit, f"{module} has no {name}"
    caller, arrived = package_in(hit.frames(1)), data.history().torch_names.get(name)
    basic = module == "torch" and name in _IN_EVERY_TORCH
    of_library = caller or within(hit.frames(1), "/(?:diffusers|transformers)/")
    no_typo = not hit.frames() and (hit[0].startswith("cannot") or within(module, _YOUNG_PARTS))
    if module == "torch.distributed" and name in _ALWAYS_DISTRIBUTED and (caller or case.excerpt):
        yield no_distributed(seen)
    elif arrived and (case.torch is None or older(case.torch.version, arrived)):
        least = catalogue.packages()[KITCHEN].needs["nvidia"].torch if caller == KITCHEN else None
        fix = other_torch(case, at_least=max(arrived, least or catalogue.floor("torch"), key=numbers))
        yield seen.clue(Weight.SURE, "torch-too-old", f"{lacks} in {case.the_torch}; it came in {arrived}", fix)
    elif basic and "circularimport" in hit.after(80):
        message = f"{lacks}: a file or folder of the program's is called torch, and hides it"
        yield seen.clue(Weight.LIKELY, "package-clash", message, remove_copy(seen, "torch"))
    elif basic and (case.excerpt or case.tied(hit)):
        message = f"{lacks}, which every release has"
        fix = same_torch(case)
        yield seen.clue(Weight.LIKELY, "package-damaged", f"{message}: files are missing", fix, CHECK)
        yield seen.clue(Weight.POSSIBLE, "package-clash", f"{message}: a folder hides it", remove_copy(seen, "torch"))
    elif (of_library or no_typo) and not name.startswith("_cuda_"):
        message = f"{lacks} in {case.the_torch}, and {caller or 'the library that calls it'} expects it"
        yield seen.about(caller).clue(Weight.LIKELY, "torch-too-old", message, seen.value("newer_torch"))
        if caller:
            yield seen.about(caller).clue(Weight.POSSIBLE, "torch-mismatch", message)


def _of_kernel(seen: ErrorMatch, module: str, name: str) -> Iterator[Clue]:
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
    elif package == KITCHEN:  # it only grows
        yield seen.clue(Weight.SURE, "package-too-old", f"{what} is older than its caller: {lacks}")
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


def other_signature(seen: ErrorMatch) -> Iterator[Clue]:
    """A kernel's function takes or returns other values. Either side may be the newer one."""
    case, package, keyword = seen.case, seen.package, seen.value("keyword")
    if seen.value("of_comfyui"):
        lacks = f"takes no {keyword}" if keyword else "takes other arguments"
        yield node_and_comfyui(seen, f"a function that one of them calls {lacks}")
        return
    if keyword and not calling_kernel(seen.hit) and within(seen.hit.source_line(), _KITCHEN_CALL):
        message = f"{case.named(KITCHEN)} is older than its caller: it takes no {keyword}"
        yield seen.about(KITCHEN).clue(Weight.SURE, "package-too-old", message)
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
        called = "a package that it calls" if package and calling_kernel(seen.hit) == package else what
        message = f"{seen.fill('{caller|the program}')} expects other arguments or results than those of {called}"
        yield seen.clue(Weight.LIKELY, "api-drift", message, seen.value("update_caller"))
