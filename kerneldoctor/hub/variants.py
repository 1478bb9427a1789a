"""Which of a kernel's builds fits this torch, by the folder names that `kernels` defines. Pure."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from kerneldoctor.core.environment import Environment
from kerneldoctor.core.plan import BuiltFor
from kerneldoctor.core.text import listing
from kerneldoctor.core.versions import numbers
from kerneldoctor.rules.hardware import code_runs

_COMPILED = (
    r"(?:(?P<kind>torch(?:-stable-abi)?)(?:(?P<major>\d)(?P<minor>\d{1,2})|-(?P<dotted>\d{1,2}\.\d{1,2}))|tvm-ffi-?[\d.]+)"
    r"(?:-(?P<abi>cxx11|cxx98))?-(?P<device>[a-z]+)-?(?P<toolkit>\d{2,5}|\d{1,4}\.\d{1,2})?"
    r"(?:-cpython-(?P<python>\d\.\d{1,2})-(?P<limited>abi3t?))?-(?P<machine>\w+)-(?P<os>[a-z]+)"
)
_KINDS = ("torch-stable-abi", "torch", "tvm-ffi", "python", "universal")  # best first


class Variant(NamedTuple):
    """What a build's folder name says. An empty field restricts nothing."""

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
    """None for a name in no form that is known."""
    if name == "torch-universal":
        return Variant(name, "universal")
    match = re.fullmatch(r"torch-([a-z]+)", name)
    if match:
        return Variant(name, "python", match[1])
    match = re.fullmatch(_COMPILED, name, re.ASCII)
    if not match:
        return None
    device = "cuda" if match["device"] == "cu" else match["device"]
    torch = match["dotted"] or f"{match['major']}.{match['minor']}"
    return Variant(
        name,
        kind=match["kind"] or "tvm-ffi",
        device=device,
        torch=numbers(torch, 2) if match["kind"] else (),
        toolkit=_toolkit(device, match["toolkit"]),
        abi=match["abi"],
        python=numbers(match["python"], 2) if match["python"] else (),
        free_threaded=match["limited"] == "abi3t",
        machine=match["machine"],
        os="macos" if match["os"] == "darwin" else match["os"],
    )


def _toolkit(device: str, written: str | None) -> tuple[int, ...]:
    if not written:
        return ()
    if "." in written:
        return numbers(written, 2)
    cut = 1 if device == "rocm" else len(written) - 1  # rocm714 is 7.14, cu128 is 12.8
    return numbers(f"{written[:cut]}.{written[cut:]}", 2)


def _device(env: Environment) -> tuple[str, tuple[int, ...]]:
    """The kind of device that this torch is built for, and its toolkit's version."""
    torch = env.torch
    if torch and torch.cuda:
        return "cuda", numbers(torch.cuda, 2)
    if torch and torch.hip:
        return "rocm", numbers(torch.hip, 2)
    if torch and torch.xpu:
        return "xpu", ()
    if env.python.os == "macos":
        return "metal", ()
    return "cpu", ()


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
    if env.torch is None:
        return False
    torch = numbers(env.torch.version, 2)
    if variant.torch > torch or (variant.kind == "torch" and variant.torch != torch):
        return False
    toolkit = _device(env)[1]
    if variant.toolkit and toolkit and (variant.toolkit[0] != toolkit[0] or variant.toolkit > toolkit):
        return False
    return variant.abi is None or env.torch.cxx11_abi in (None, variant.abi == "cxx11")


def _candidates(names: Iterable[str], env: Environment) -> list[Variant]:
    """The builds for this kind of machine, whichever torch they need."""
    parsed = [parse(name) for name in names]
    return [variant for variant in parsed if variant and _for_this_machine(variant, env)]


def fitting(names: Iterable[str], env: Environment) -> list[str]:
    """Those that this torch can load, best first."""
    variants = [variant for variant in _candidates(names, env) if _fits(variant, env)]
    variants.sort(key=lambda variant: (-_KINDS.index(variant.kind), variant.torch, variant.toolkit), reverse=True)
    return [variant.name for variant in variants]


def on_offer(names: Iterable[str], env: Environment) -> str:
    """In words, the torch and CUDA versions that have a build for this kind of machine."""
    toolkits: dict[tuple[tuple[int, ...], str], set[tuple[int, ...]]] = {}
    for variant in _candidates(names, env):
        if variant.torch:
            or_later = "" if variant.kind == "torch" else "+"
            toolkits.setdefault((variant.torch, or_later), set()).add(variant.toolkit)
    label = {"cuda": "CUDA", "rocm": "ROCm"}.get(_device(env)[0])
    rows = []
    for (torch, or_later), versions in sorted(toolkits.items(), reverse=True):
        row = f"torch {_dotted(torch)}{or_later}"
        if label:
            row += f" with {label} {'/'.join(map(_dotted, sorted(versions)))}"
        rows.append(row)
    return listing(rows) or "none for this kind of machine"


def built_for(names: Iterable[str], env: Environment) -> list[BuiltFor]:
    """The builds of torch that these are for, on this kind of machine."""
    return [
        BuiltFor(_dotted(variant.torch), variant.kind != "torch", _dotted(variant.toolkit) or None)
        for variant in _candidates(names, env)
        if variant.torch and variant.abi != "cxx98"
    ]


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def runs_on_gpu(archs: Iterable[str], env: Environment) -> bool:
    """False only when the metadata's architectures (9.0a, 8.0+PTX, gfx942) surely leave a GPU out."""
    code = []
    for arch in archs:
        if arch.startswith("gfx"):
            code.append(arch)
            continue
        number = arch.removesuffix("+PTX").replace(".", "")
        code.append(f"sm_{number}")
        if "+PTX" in arch:
            code.append(f"compute_{number}")
    return all(one.gpu is None or code_runs(code, one.gpu) != "no" for one in env.each_gpu())
