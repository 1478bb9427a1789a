"""Which of a kernel's builds fits this torch, by the folder names that `kernels` defines. Pure."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from kerneldoctor.model.environment import Environment
from kerneldoctor.model.plan import BuiltFor
from kerneldoctor.model.text import listing
from kerneldoctor.model.versions import numbers
from kerneldoctor.rules.hardware import code_runs

_COMPILED = (
    r"(?:(?P<kind>torch(?:-stable-abi)?)(?:(?P<major>\d)(?P<minor>\d{1,2})|-(?P<dotted>\d{1,2}\.\d{1,2}))|tvm-ffi-?[\d.]+)"
    r"(?:-(?P<abi>cxx11|cxx98))?-(?P<device>[a-z]+)-?(?P<toolkit>\d{2,5}|\d{1,4}\.\d{1,2})?"
    r"(?:-cpython-(?P<python>\d\.\d{1,2})-(?P<limited>abi3t?))?-(?P<machine>\w+)-(?P<os>[a-z]+)"
)
_KINDS = ("torch-stable-abi", "torch", "tvm-ffi", "python", "universal")  # best first


class Variant(NamedTuple):
    name: str
    kind: str
    device: str = ""
    torch: tuple[int, ...] = ()
    toolkit: tuple[int, ...] = ()
    abi: str | None = None
    python: tuple[int, ...] = ()
    free_threaded: bool = False
    machine: str = ""
    os: str = ""


def parse(name: str) -> Variant | None:
    if match := re.fullmatch(r"torch-([a-z]+)", name):
        return Variant(name, "universal") if match[1] == "universal" else Variant(name, "python", match[1])
    match = re.fullmatch(_COMPILED, name, re.ASCII)
    if not match:
        return None
    device, toolkit = {"cu": "cuda"}.get(match["device"], match["device"]), match["toolkit"]
    if toolkit and "." not in toolkit:
        cut = 1 if device == "rocm" else len(toolkit) - 1  # rocm714 is 7.14, cu128 is 12.8
        toolkit = f"{toolkit[:cut]}.{toolkit[cut:]}"
    return Variant(
        name,
        match["kind"] or "tvm-ffi",
        device,
        numbers(match["dotted"] or f"{match['major']}.{match['minor']}", 2) if match["kind"] else (),
        numbers(toolkit, 2) if toolkit else (),
        match["abi"],
        numbers(match["python"], 2) if match["python"] else (),
        match["limited"] == "abi3t",
        match["machine"],
        {"darwin": "macos"}.get(match["os"], match["os"]),
    )


def _device(env: Environment) -> tuple[str, tuple[int, ...]]:
    torch = env.torch
    if torch and (torch.cuda or torch.hip):
        return "cuda" if torch.cuda else "rocm", numbers(torch.cuda or torch.hip, 2)
    return "xpu" if torch and torch.xpu else "metal" if env.python.os == "macos" else "cpu", ()


def _for_this_machine(variant: Variant, env: Environment) -> bool:
    python = env.python
    threads = (python.abi or "").endswith("t")
    return (
        variant.device in ("", _device(env)[0])
        and variant.machine in ("", python.machine)
        and variant.os in ("", python.os)
        and variant.python <= numbers(python.version, 2)
        and (variant.free_threaded or not threads or not variant.machine)
    )


def _fits(variant: Variant, env: Environment) -> bool:
    if env.torch is None or not _for_this_machine(variant, env):
        return False
    torch, toolkit = numbers(env.torch.version, 2), _device(env)[1]
    return (
        (variant.torch == torch if variant.kind == "torch" else variant.torch <= torch)
        and (not variant.toolkit or not toolkit or (variant.toolkit[0] == toolkit[0] and variant.toolkit <= toolkit))
        and (variant.abi is None or env.torch.cxx11_abi in (None, variant.abi == "cxx11"))
    )


def fitting(names: Iterable[str], env: Environment) -> list[str]:
    """Those that this torch can load, best first."""
    variants = [variant for name in names if (variant := parse(name)) and _fits(variant, env)]
    variants.sort(key=lambda variant: (-_KINDS.index(variant.kind), variant.torch, variant.toolkit), reverse=True)
    return [variant.name for variant in variants]


def on_offer(names: Iterable[str], env: Environment) -> str:
    """In words, the torch and CUDA versions that have a build for this kind of machine."""
    toolkits: dict[tuple[tuple[int, ...], str], set[tuple[int, ...]]] = {}
    for variant in filter(None, map(parse, names)):
        if variant.torch and _for_this_machine(variant, env):
            toolkits.setdefault((variant.torch, "" if variant.kind == "torch" else "+"), set()).add(variant.toolkit)
    label = {"cuda": "CUDA", "rocm": "ROCm"}.get(_device(env)[0], "")
    rows = [
        f"torch {_dotted(torch)}{later}" + (f" with {label} {'/'.join(map(_dotted, sorted(found)))}" if label else "")
        for (torch, later), found in sorted(toolkits.items(), reverse=True)
    ]
    return listing(rows) or "none for this kind of machine"


def built_for(names: Iterable[str], env: Environment) -> list[BuiltFor]:
    """The builds of torch that these are for, on this kind of machine."""
    found = [variant for name in names if (variant := parse(name)) and _for_this_machine(variant, env)]
    return [
        BuiltFor(_dotted(variant.torch), variant.kind != "torch", _dotted(variant.toolkit) or None)
        for variant in found
        if variant.torch and variant.abi != "cxx98"
    ]


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def runs_on_gpu(archs: Iterable[str], env: Environment) -> bool:
    """False only when the metadata's architectures (9.0a, 8.0+PTX, gfx942) surely leave this GPU out."""
    code = []
    for arch in archs:
        bare = arch.removesuffix("+PTX").replace(".", "")
        code += [arch] if arch.startswith("gfx") else [f"sm_{bare}", *([f"compute_{bare}"] if "+PTX" in arch else [])]
    return env.gpu is None or code_runs(code, env.gpu) != "no"
