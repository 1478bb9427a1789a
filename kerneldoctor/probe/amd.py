"""AMD GPUs, from the kernel's KFD topology."""

from __future__ import annotations

import os

from kerneldoctor.model.gpu import Gpu, Hardware
from kerneldoctor.probe.nvidia import select

_NODES = ("class/kfd/kfd/topology/nodes", "devices/virtual/kfd/kfd/topology/nodes")


def probe() -> Hardware:
    """The GPUs that ROCm would show this process, without loading ROCm."""
    root = os.environ.get("KERNELDOCTOR_SYSFS") or "/sys"
    folder = next(filter(os.path.isdir, (os.path.join(root, nodes) for nodes in _NODES)), None)
    if folder is None:
        return Hardware()
    cards = list(filter(None, (_card(root, node) for node in _numbered(folder))))
    hidden_by = None
    # ROCr filters first; HIP then picks from what is left, with CUDA's variable standing in for its own.
    hip = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    for variable in ("ROCR_VISIBLE_DEVICES", hip):
        if cards and variable in os.environ:
            words = [word.strip() for word in os.environ[variable].split(",")]
            cards = [cards[index] for index in select(words, [uuid for _, uuid in cards])]
            hidden_by = None if cards else variable
    driver = _text(os.path.join(root, "module/amdgpu/version")) or None
    return Hardware(tuple(gpu for gpu, _ in cards), driver, hidden_by=hidden_by, origin="sysfs")


def _card(root: str, node: str) -> tuple[Gpu, str] | None:
    values = _properties(node)
    target = values.get("gfx_target_version", 0)
    if not target:  # a CPU, or a GPU that this container may not use
        return None
    major, minor, step = target // 10000, target // 100 % 100, target % 100
    override = os.environ.get("HSA_OVERRIDE_GFX_VERSION", "").split(".")
    if len(override) == 3 and all(part.isdecimal() and len(part) < 3 for part in override):
        major, minor, step = map(int, override)
    arch = f"gfx{major}{minor:x}{step:x}"
    name = _text(os.path.join(root, f"class/drm/renderD{values.get('drm_render_minor')}/device/product_name"))
    memory = sum(_properties(bank).get("size_in_bytes", 0) for bank in _numbered(os.path.join(node, "mem_banks")))
    return Gpu(name or arch, arch, memory >> 20 or None), f"GPU-{values.get('unique_id', 0):016x}"


def _numbered(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in sorted(filter(str.isdecimal, os.listdir(folder)), key=int)]
    except OSError:
        return []


def _properties(folder: str) -> dict[str, int]:
    rows = (line.split() for line in _text(os.path.join(folder, "properties")).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}


def _text(path: str) -> str:
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""
