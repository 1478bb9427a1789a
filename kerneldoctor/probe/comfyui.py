"""Finds ComfyUI: the portable build, a checkout or the Desktop app, with the Python that runs it."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.probe.site import entries, read_text

_PYTHONS = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")


class Install(NamedTuple):
    """One copy of ComfyUI."""

    kind: str  # portable, checkout or desktop
    folder: str  # the one that its user knows
    source: str | None  # the one that holds its code
    environments: tuple[str, ...]  # those that may run it, the likeliest first


def python_in(folder: str) -> str | None:
    """The interpreter of a venv, a conda environment or a Windows Python."""
    return next(filter(os.path.isfile, (_join(folder, name) for name in _PYTHONS)), None)


def at(folder: str) -> Install | None:
    """The copy that this very folder is."""
    layout, parent = catalogue.comfy_layout(), os.path.dirname(folder)
    if not is_source(folder):
        return _desktop(folder)
    embedded = _environments(parent, layout.embedded)
    own = _environments(folder, layout.venvs)
    if embedded:
        return Install("portable", parent, folder, embedded + own)
    return Install("checkout", folder, folder, own or _environments(parent, layout.venvs))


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
    return tuple(filter(python_in, (os.path.join(folder, name) for name in names)))


def _children(folder: str) -> list[str]:
    return [os.path.join(folder, name) for name in entries(folder) if name.lower().startswith("comfyui")]


def _desktop(folder: str, program: str | None = None) -> Install | None:
    """The Desktop app keeps its Python with the user's files, and its code elsewhere."""
    layout = catalogue.comfy_layout()
    environments = _environments(folder, (layout.desktop_venv,))
    if not environments or not os.path.isdir(_join(folder, layout.desktop_marker)):
        return None
    programs = [program] if program else [_expanded(place) for place in layout.desktop_programs]
    sources = (_join(place, name) for place in programs for name in layout.desktop_sources)
    return Install("desktop", folder, next(filter(is_source, sources), None), environments)


def _desktop_of_program(folder: str) -> Install | None:
    layout = catalogue.comfy_layout()
    if not any(is_source(_join(folder, name)) for name in layout.desktop_sources):
        return None
    for config in layout.desktop_configs:
        try:
            return _desktop(json.loads(read_text(_expanded(config)).encode())["basePath"], folder)
        except (ValueError, KeyError, TypeError, RecursionError):
            continue
    return None


def _expanded(place: str) -> str:
    return os.path.normpath(os.path.expanduser(os.path.expandvars(place)))
