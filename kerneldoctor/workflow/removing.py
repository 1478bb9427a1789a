"""Which installed packages kerneldoctor may take out, and what depends on them."""

from __future__ import annotations

import os
from collections.abc import Sequence

from kerneldoctor import catalogue
from kerneldoctor.installer.layout import STATE, writable_layout
from kerneldoctor.installer.ownership import Listed, top_names
from kerneldoctor.model.finding import Finding, error, note, warning
from kerneldoctor.model.text import listing
from kerneldoctor.probe import conda
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.uv import declarations
from kerneldoctor.rules import advice, uv
from kerneldoctor.rules.requirements import needed_among


def labels(machine: Machine, names: Sequence[str]) -> tuple[str, ...]:
    """Each with its installed version."""
    return tuple(f"{name} {machine.installed_version(name)}" for name in names)


def remarks(machine: Machine, names: Sequence[str]) -> tuple[Finding, ...]:
    """What a plan says of the user's own work in the packages that it replaces or removes."""
    found = []
    for name in names:
        dist, spec = machine.site.dist(name), catalogue.packages().get(name)
        checkout = dist and dist.editable_folder()
        if checkout:
            found.append(
                note("advice", f"{name} is an editable install; its checkout {checkout} is kept, but not used")
            )
        root = dist.root if dist else os.path.realpath(machine.interpreter.site)
        tops = {
            *top_names([dist] if dist else []),
            *(module.partition(".")[0] for module in (spec.modules if spec else ())),
        }
        listed = Listed.under(root, tops)
        paths = (os.path.join(root, top) for top in sorted(tops - {"__pycache__"}))
        strays = [os.path.relpath(stray, root) for path in paths for stray in listed.strays(path)]
        if strays:
            movable = not (dist and dist.record()) or any(".dist-info" in stray for stray in strays)
            where = f"in place or in {STATE}" if movable else "in place"
            found.append(note("advice", f"no package lists these, so they are kept {where}: {listing(strays, 20)}"))
    return tuple(found)


def by_conda(machine: Machine, name: str) -> Finding | None:
    """The refusal for a package that conda installed."""
    dist = machine.site.dist(name)
    package = conda.package_of(dist) if dist else None
    if package is None:
        return None
    fix = advice.conda_remove(machine.env, package)
    return error("install-refused", f"conda installed {name}, and would not know that it was gone", fix)


def refusal(machine: Machine, name: str) -> Finding | None:
    """Why this installed package cannot be taken out through the journal. Raises for a read-only environment."""
    dist, refused = machine.site.dist(name), by_conda(machine, name)
    if refused:
        return refused
    if dist is None or not dist.record():
        message = f"{name} lists none of its files, so which are its own is unknown"
        return error("install-refused", message, advice.pip(machine.env, "uninstall", name))
    if dist.root != writable_layout(machine.interpreter).site:
        message = f"{name} lies in {dist.root}, outside this environment's own packages"
        return error("install-refused", message, f"Uninstall {name} with the Python that {dist.root} belongs to.")
    return None


def dependants(machine: Machine, names: Sequence[str]) -> list[Finding]:
    """A warning for each of these that a lock, or something which stays, requires."""
    needed_by: dict[str, list[str]] = {}
    for other in machine.site.names():
        dist = machine.site.dist(other)
        lines = dist.metadata().get("requires-dist", ()) if dist and other not in names else ()
        for required in needed_among(names, lines, machine.env.python):
            needed_by.setdefault(required, []).append(other)
    for name in machine.env.app.pins:
        needed_by.setdefault(name, []).append("ComfyUI")
    project = machine.env.uv_project
    declared = declarations(project.folder) if project else {}
    return uv.coming_back(machine.env, names, declared) + [
        warning("dependency-missing", f"{name} is required by {listing(sorted(needed_by[name]))}")
        for name in names
        if name in needed_by
    ]
