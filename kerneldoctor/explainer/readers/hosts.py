"""Faults of the code around a kernel: a custom node, ComfyUI, transformers or diffusers."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kerneldoctor.explainer import callers, data
from kerneldoctor.explainer.sighting import Clue, Sighting, Weight
from kerneldoctor.rules import fixes

_OF_ATTENTION = r"(?i)attention|attn|sdpa|flash|sage(?!s\b)|xformers"


def host_fault(seen: Sighting) -> Iterator[Clue]:
    """A mistake of Python's own kinds, raised in the attention code of a custom node or a library."""
    found = callers.caller(seen.hit)
    if found is None:
        return
    message = f"{seen.case.named(found.label)} fails in its own attention code, and not in the kernel"
    yield seen.clue(Weight.SYMPTOM, "api-drift", message, seen.value("update_caller"))


def node_and_comfyui(seen: Sighting, what: str) -> Clue:
    """A custom node replaces or calls ComfyUI's attention, and was written for another ComfyUI."""
    name, found = callers.node(seen.hit), callers.caller(seen.hit)
    # ComfyUI's own attention functions belong to no class. The node that defines one need not be in the traceback.
    owner = re.search(r"\b([A-Z]\w{1,60})\.[\w.<>]{1,120}\(\) $", seen.hit.written_before(200))
    if owner and not (found and found.kind == "node"):
        who = f"the custom node that defines {owner[1]}"
    elif name:
        message = f"the custom node {name} was written for another ComfyUI: {what}"
        fix = f"{callers.update_node(name)} Update ComfyUI too. Until then, bypass its nodes."
        return seen.about(None).clue(Weight.SURE, "api-drift", message, fix)
    else:
        who = "the custom node that patches attention"
    fix = f"Update {who} in ComfyUI-Manager, and ComfyUI too. Until then, bypass that node."
    return seen.about(None).clue(Weight.LIKELY, "api-drift", f"{who} was written for another ComfyUI: {what}", fix)


def missing_in_host(seen: Sighting, module: str, name: str) -> Iterator[Clue]:
    """ComfyUI or transformers lacks a name of its attention code, which other code imports."""
    case, lacks = seen.case, f"{module} has no {name}"
    if not re.search(_OF_ATTENTION, module + name):
        return
    if module.startswith("comfy"):
        yield node_and_comfyui(seen, lacks)
        return
    user = callers.label(case, seen.hit) or "the program"
    message = f"{user} was written for another release of transformers: {lacks}"
    dropped = [release for ending, release in data.history().transformers_dropped.items() if name.endswith(ending)]
    words = [f"transformers<{dropped[0]}"] if dropped else ["--upgrade", "transformers"]
    yield seen.about(None).clue(Weight.SURE, "api-drift", message, fixes.pip(case.env, "install", *words))
