"""The errors whose cause takes parsing or many branches. errors.json holds their patterns, and names these."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from kerneldoctor.explainer.readers import builds, hosts, libraries, modules, names, symbols
from kerneldoctor.explainer.sighting import Clue, Sighting

READERS: dict[str, Callable[[Sighting], Iterator[Clue]]] = {
    "undefined_symbol": symbols.undefined_symbol,
    "missing_library": libraries.missing_library,
    "missing_cuda": libraries.missing_cuda,
    "missing_cudnn": libraries.missing_cudnn,
    "missing_module": modules.missing_module,
    "missing_name": names.missing_name,
    "other_signature": names.other_signature,
    "host_fault": hosts.host_fault,
    "no_gpu_code": builds.no_gpu_code,
    "kernels_conflict": builds.kernels_conflict,
    "backend_not_usable": builds.backend_not_usable,
}
