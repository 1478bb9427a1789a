"""Packages that come with torch, and fit only some of its releases."""

from __future__ import annotations

import re

from kerneldoctor.model.environment import Environment, Package, Torch
from kerneldoctor.model.finding import Finding, warning
from kerneldoctor.model.versions import minor, numbers
from kerneldoctor.rules import advice
from kerneldoctor.rules.machine import paired_torchvision


def torchvision_findings(env: Environment, torch: Torch) -> list[Finding]:
    """A warning for one that was built for another torch."""
    vision, paired = env.packages.get("torchvision"), paired_torchvision(torch.version)
    if vision is None:
        return []
    fits = _declares(vision, torch)
    if fits is None:
        fits = paired is None or minor(vision.version) == paired
    if fits:
        return []
    message = f"torchvision {vision.version} was built for another torch than {torch.version}"
    # --upgrade, as 0.29.0 is for one torch and 0.29.1 for later ones too.
    options = ["--upgrade"] if paired is None or minor(vision.version) == paired else []
    wanted = f"torchvision=={paired}.*" if paired else "torchvision"
    return [warning("torch-mismatch", message, advice.pip(env, "install", *options, "--no-deps", wanted))]


def _declares(package: Package, torch: Torch) -> bool | None:
    """Does its own metadata take this torch's release? None if it names none."""
    for line in package.requires:
        match = re.match(r"torch ?\(?(==|>=) ?([\d.]+)\S*\)?$", line)
        if match:
            theirs, ours = numbers(match[2], 2), numbers(torch.version, 2)
            return ours == theirs if match[1] == "==" else ours >= theirs
    return None
