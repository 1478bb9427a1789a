"""diffusers' backends, version floors and Hub repositories, from its source. Importing it would freeze its flags."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Dispatcher, HubRef
from kerneldoctor.probe.site import Site, read_text

_WANTED = r"(?m)^(?:_REQUIRED_\w+_VERSION\b|class AttentionBackendName\b|_HUB_KERNELS_REGISTRY\b)"
_FUNCTIONS = ("function_attr", "wrapped_forward_attr", "wrapped_backward_attr")


def probe_dispatcher(site: Site) -> Dispatcher:
    folder = site.module("diffusers")
    path = os.path.join(folder or "", "models", "attention_dispatch.py")
    if folder is None or not site.watch.exists(path):
        return catalogue.builtin_dispatcher()
    return parse(read_text(path))


def parse(source: str) -> Dispatcher:
    names: list[str] = []
    floors: dict[str, str] = {}
    hub: dict[str, HubRef] = {}
    members: dict[str, str] = {}
    for node in _statements(source):
        if isinstance(node, ast.ClassDef):
            members = {name: value for item in node.body for name, value in _text_constant(item)}
            names = list(dict.fromkeys(members.values()))
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and isinstance(node.value, ast.Dict):
            for key, call in zip(node.value.keys, node.value.values, strict=True):
                if isinstance(key, ast.Attribute) and key.attr in members and (ref := _hub_ref(call)):
                    hub[members[key.attr]] = ref
        else:
            floors.update((name[len("_REQUIRED_") : -len("_VERSION")], value) for name, value in _text_constant(node))
    builtin = catalogue.builtin_dispatcher()
    if not names:
        return builtin
    known = {name: ref for name, ref in builtin.hub.items() if name in names}
    return Dispatcher(tuple(names), {**builtin.floors, **floors}, {**known, **hub}, "diffusers' source")


def _statements(source: str) -> Iterator[ast.stmt]:
    """Only the wanted top-level statements: parsing the whole file costs ten times as much."""
    for match in re.finditer(_WANTED, source):
        end = re.compile(r"\n[\w@]").search(source, match.end())
        try:
            yield from ast.parse(source[match.start() : end.start() if end else None]).body[:1]
        except (SyntaxError, ValueError, RecursionError):
            continue


def _text_constant(node: ast.stmt) -> Iterator[tuple[str, str]]:
    if isinstance(node, (ast.Assign, ast.AnnAssign)) and isinstance(node.value, ast.Constant):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        if isinstance(target, ast.Name) and isinstance(node.value.value, str):
            yield target.id, node.value.value


def _hub_ref(call: ast.expr) -> HubRef | None:
    if not isinstance(call, ast.Call):
        return None
    given = [*zip(("repo_id", "function_attr"), call.args, strict=False), *((k.arg, k.value) for k in call.keywords)]
    values = {
        name: str(node.value) for name, node in given if isinstance(node, ast.Constant) and node.value is not None
    }
    if "repo_id" not in values:
        return None
    ref = values.get("revision") or (f"v{values['version']}" if "version" in values else "main")
    return HubRef(values["repo_id"], ref, tuple(values[name] for name in _FUNCTIONS if name in values))
