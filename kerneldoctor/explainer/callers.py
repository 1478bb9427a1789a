"""Whose code called the kernel, by the traceback: a custom node, a library, or a model's own files."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.explainer import data
from kerneldoctor.explainer.case import Case, package_in
from kerneldoctor.explainer.fixes import to_native
from kerneldoctor.explainer.search import Hit
from kerneldoctor.rules import fixes

_NODE = re.compile(r"custom_nodes[\\/]{1,2}(\w[\w .+-]{0,80})[\\/]")
_UNLOADED = re.compile(r"custom_nodes[\\/]{1,2}(\w[\w .+-]{0,80}) module for custom nodes: [^\n]*$")
_LIBRARY = re.compile(r"packages/([a-z_]\w{0,40})[/.]")


class Caller(NamedTuple):
    """Code that is neither torch nor a kernel."""

    kind: Literal["node", "comfyui", "library", "model", "file"]
    name: str

    @property
    def label(self) -> str:
        """As a message names it."""
        labels = {"node": f"the custom node {self.name}", "model": f"the model's own {self.name}"}
        return labels.get(self.kind, self.name)


def caller(hit: Hit) -> Caller | None:
    """The innermost frame's owner, past torch and the kernels."""
    for frame in reversed(hit.frame_list):
        library = _LIBRARY.match(frame)
        if library and (library[1] == "torch" or package_in(library[0])):
            continue
        if library:
            return Caller("library", library[1])
        if "custom_nodes/" in frame:
            return Caller("node", node(hit) or "in the traceback")
        if "/comfy/" in frame:
            return Caller("comfyui", "ComfyUI")
        file = re.search(r"\w{1,60}\.py$", frame)
        if file:
            return Caller("model" if "transformers_modules/" in frame else "file", file[0])
    return None


def node(hit: Hit) -> str | None:
    """The folder of the last custom node in the traceback, or of the one that ComfyUI says it cannot import."""
    unloaded = _UNLOADED.search(hit.written_before(400))
    if unloaded:
        return unloaded[1]
    if "custom_nodes/" not in hit.frames():
        return None
    names = _NODE.findall(hit.written_before(12000))
    return names[-1] if names else None


def library(hit: Hit) -> str | None:
    """The installed package that the error names a file of, or else that raised it."""
    names = _LIBRARY.findall(hit.frames(1) + hit.before(200).rpartition("error:")[2] + hit.after(200))
    return names[-1] if names else None


def label(case: Case, hit: Hit) -> str | None:
    """The caller as a message names it, with its version."""
    found = caller(hit)
    return case.named(found.label) if found else None


def update_node(name: str) -> str:
    """How a custom node is brought up to date."""
    return f"Update the custom node {name}, in ComfyUI-Manager or with git pull in custom_nodes/{name}."


def update(case: Case, hit: Hit, package: str | None) -> str:
    """The step after a caller and a kernel have drifted apart."""
    found = caller(hit)
    kernel = case.named(package, "the installed kernel")
    distribution = catalogue.apps()[case.app].distribution if case.app else None
    if found is None and distribution:
        found = Caller("library", distribution)
    if found and found.kind == "library" and found.name in data.history().safe_to_upgrade:
        return fixes.pip(case.env, "install", "--upgrade", found.name)
    if found and found.kind == "node":
        step = update_node(found.name)
    elif found and found.kind == "comfyui":
        step = "Update ComfyUI and its custom nodes."
    elif found and found.kind == "file":
        step = f"Update the program, or change the call in {found.name} to what {kernel} takes and returns."
    else:
        who = found.label if found else "the program"
        step = f"Update {who} to a version that is written for {kernel}."
    return f"{step} Until then: {to_native(case)}"
