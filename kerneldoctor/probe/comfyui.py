"""Finds ComfyUI: the portable build, a checkout or the Desktop app, with the Python that runs it."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core.storage import real_paths
from kerneldoctor.probe.site import entries, read_text

_PYTHONS = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")


class Install(NamedTuple):
    """One copy of ComfyUI."""

    kind: str  # portable, checkout or desktop
    folder: str  # the one that its user knows
    source: str | None  # the one that holds its code
    environments: tuple[str, ...]  # those that may run it, the likeliest first
    base: str | None = None  # the one that holds its custom nodes, where that is not `source`
    arguments: str | None = None  # those that today's Desktop starts it with; None for any other copy


def python_in(folder: str) -> str | None:
    """The interpreter of a venv, a conda environment or a Windows Python."""
    return next(filter(os.path.isfile, (_join(folder, name) for name in _PYTHONS)), None)


def at(folder: str) -> Install | None:
    """The copy that this very folder is."""
    layout, parent = catalogue.comfy_layout(), os.path.dirname(folder)
    if not is_source(folder):
        inner = os.path.join(folder, "ComfyUI")
        return (_managed(folder) if is_source(inner) else None) or _desktop(folder)
    embedded = _environments(parent, layout.embedded)
    own = _environments(folder, layout.venvs)
    if embedded:
        return Install("portable", parent, folder, embedded + own)
    managed = _managed(parent) if os.path.basename(folder) == "ComfyUI" else None
    return managed or Install("checkout", folder, folder, own or _environments(parent, layout.venvs))


def is_source(folder: str) -> bool:
    """Does it hold ComfyUI's code?"""
    return os.path.isfile(_join(folder, catalogue.comfy_layout().marker))


def named(folder: str) -> Install | None:
    """The copy that a user means by this folder. The portable zip unpacks to two folders, one inside the other."""
    inner = _children(folder)
    candidates = [folder, *inner, *(child for outer in inner for child in _children(outer))]
    return next(filter(None, map(at, candidates)), None) or _desktop_of_program(folder)


def around(environment: str) -> Install | None:
    """The copy that this environment lies in or beside."""
    parent = os.path.dirname(environment)
    if is_source(parent):
        return at(parent)
    for install in filter(None, map(at, [parent, *_children(parent)])):
        if environment in install.environments:
            return install
    return None


def here() -> Install | None:
    """The copy that the current folder is in."""
    try:
        folder = start = os.getcwd()
    except OSError:
        return None
    while True:
        install = at(folder)
        if install:
            return install
        for inner in filter(None, map(at, _children(folder))):
            # A folder that merely holds ComfyUI, such as the home folder, is not inside it.
            shares_python = any(os.path.dirname(environment) == folder for environment in inner.environments)
            if inner.kind == "portable" or (shares_python and folder == start):
                return inner
        if os.path.dirname(folder) == folder:
            return None
        folder = os.path.dirname(folder)


def _join(folder: str, name: str) -> str:
    return os.path.join(folder, *name.split("/"))


def _environments(folder: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(python_in, (_join(folder, name) for name in names)))


def _children(folder: str) -> list[str]:
    return [os.path.join(folder, name) for name in entries(folder) if name.lower().startswith("comfyui")]


def _managed(folder: str) -> Install | None:
    """An install of today's Desktop app. One that was migrated keeps the old app's Python and nodes."""
    layout, record = catalogue.comfy_layout(), _record("installPath", folder)
    if not (record or _is_marked(folder)):
        return None
    own, base = _environments(folder, layout.managed_venvs), record.get("adoptedBaseDir")
    base = base or (None if record or own else _old_base())
    environments = _environments(base, (layout.desktop_venv,)) if base else own
    source = os.path.join(folder, "ComfyUI")
    return Install("desktop", folder, source, environments, base, record.get("launchArgs", ""))


def _is_marked(folder: str) -> bool:
    return any(os.path.exists(_join(folder, name)) for name in catalogue.comfy_layout().managed_markers)


def _record(key: str, folder: str) -> dict[str, str]:
    """The texts of Desktop's record that names this folder under this key."""
    for place in catalogue.comfy_layout().managed_records:
        records = read_json(_expanded(place))
        for record in records if isinstance(records, list) else ():
            fields = record.items() if isinstance(record, dict) else ()
            texts = {name: text for name, text in fields if isinstance(text, str) and "\0" not in text}
            if texts.get(key) and real_paths([texts[key]]) == real_paths([folder]):
                return texts
    return {}


def read_json(path: str) -> Any:
    """None for a file that is absent or damaged."""
    try:
        return json.loads(read_text(path).encode())
    except (ValueError, RecursionError):
        return None


def _old_base() -> str | None:
    configs = (read_json(_expanded(place)) for place in catalogue.comfy_layout().desktop_configs)
    bases = (config.get("basePath") for config in configs if isinstance(config, dict))
    return next((base for base in bases if isinstance(base, str)), None)


def _desktop(folder: str, program: str | None = None) -> Install | None:
    """The old Desktop app keeps its Python with the user's files, and its code elsewhere."""
    layout = catalogue.comfy_layout()
    environments = _environments(folder, (layout.desktop_venv,))
    if not environments or not os.path.isdir(_join(folder, layout.desktop_marker)):
        return None
    moved_to = _record("adoptedBaseDir", folder).get("installPath")
    if moved_to:
        return _managed(moved_to)
    if _is_marked(folder):  # migrated, to a place that no record tells
        return Install("desktop", folder, None, environments, folder, "")
    programs = [program] if program else [_expanded(place) for place in layout.desktop_programs]
    sources = (_join(place, name) for place in programs for name in layout.desktop_sources)
    return Install("desktop", folder, next(filter(is_source, sources), None), environments, folder)


def _desktop_of_program(folder: str) -> Install | None:
    layout = catalogue.comfy_layout()
    if not any(is_source(_join(folder, name)) for name in layout.desktop_sources):
        return None
    base = _old_base()
    return _desktop(base, folder) if base else None


def _expanded(place: str) -> str:
    return os.path.normpath(os.path.expanduser(os.path.expandvars(place)))
