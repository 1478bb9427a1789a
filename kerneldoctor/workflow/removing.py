"""Which installed packages kerneldoctor may take out, and what depends on them."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from kerneldoctor.installer.layout import writable_layout
from kerneldoctor.model.finding import Finding, error, warning
from kerneldoctor.model.text import listing
from kerneldoctor.model.versions import canonical
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.site import read_text
from kerneldoctor.rules import advice, uv


def labels(machine: Machine, names: Sequence[str]) -> tuple[str, ...]:
    """Each with its installed version."""
    return tuple(f"{name} {machine.installed_version(name)}" for name in names)


def by_conda(machine: Machine, name: str) -> Finding | None:
    """The refusal for a package that conda installed."""
    dist = machine.site.dist(name)
    if dist is None or read_text(os.path.join(dist.info, "INSTALLER")).strip() != "conda":
        return None
    fix = advice.conda_remove(machine.env, name)
    return error("install-refused", f"conda installed {name}, and would not know that it was gone", fix)


def refusal(machine: Machine, name: str) -> Finding | None:
    """Why this installed package cannot be taken out through the journal. Raises for a read-only environment."""
    dist, conda = machine.site.dist(name), by_conda(machine, name)
    if conda:
        return conda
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
        for required in {canonical(re.split(r"[^\w.-]", line)[0]) for line in lines if "extra" not in line}:
            needed_by.setdefault(required, []).append(other)
    for name in machine.env.app.pins:
        needed_by.setdefault(name, []).append("ComfyUI")
    return uv.coming_back(machine.env, names) + [
        warning("dependency-missing", f"{name} is required by {listing(sorted(needed_by[name]))}")
        for name in names
        if name in needed_by
    ]
