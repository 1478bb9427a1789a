"""The GPUs to judge by."""

from __future__ import annotations

import marshal
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, NamedTuple

from kerneldoctor.catalogue.names import assumed_hardware
from kerneldoctor.core import child
from kerneldoctor.core.environment import Gpu, Hardware
from kerneldoctor.core.settings import seconds
from kerneldoctor.probe.site import entries, read_text

if TYPE_CHECKING:
    from kerneldoctor.probe.nvml import Answer

_LIBRARY = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
# nvmlReturn_t, from nvml.h.
_NO_DRIVER = (9, 12)
_FAULTS = {
    4: "Insufficient Permissions",
    15: "GPU is lost",
    17: "The operating system has blocked the request.",
    18: "RM has detected an NVML/RM version mismatch.",
    999: "Unknown Error",
}
_MARK = "kerneldoctor-nvml"
# Nothing in the current folder runs, a crash leaves no core there, and a child that is orphaned still ends.
# marshal, since importing json would double the child's time.
_PROGRAM = """
import sys
sys.path[:] = filter(None, sys.path)
import faulthandler, marshal
faulthandler.dump_traceback_later({patience}, exit=True)
if sys.platform != "win32":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
exec({source!a})
print({mark!a}, flush=True)
print({mark!a}, marshal.dumps(ask({library!a})).hex(), {mark!a}, flush=True)
"""
_NODES = ("class/kfd/kfd/topology/nodes", "devices/virtual/kfd/kfd/topology/nodes")


class Card(NamedTuple):
    """A GPU, and the UUID by which CUDA_VISIBLE_DEVICES may name it."""

    gpu: Gpu
    uuid: str


class _Query(NamedTuple):
    thread: threading.Thread
    answers: list[Hardware]
    until: float


_lock = threading.Lock()
_query: _Query | None = None


def probe_gpus(assume: str | None) -> Hardware:
    """Assumed GPUs win, then NVML, then sysfs. The local driver says nothing about assumed ones."""
    if assume is not None:
        return assumed_hardware(assume)
    first, second = probe_nvidia(), _probe_amd()
    if first.gpus:
        first = first._replace(gpus=first.gpus + second.gpus)
    elif second.gpus or (second.hidden_by and not first.origin):
        return second
    # WSL gives a GPU as this device, also to its containers.
    return first._replace(wsl="WSL_DISTRO_NAME" in os.environ or os.path.exists("/dev/dxg"))


# NVIDIA GPUs, through NVML, which does not initialise CUDA. A broken driver may crash or block whoever asks it, so a
# child asks wherever one can be started.


def probe_nvidia() -> Hardware:
    """Waits in a thread, because a wedged driver blocks for ever. Callers share the query that is under way."""
    global _query
    library = _library()
    if library is None:
        return Hardware()
    deadline = seconds("KERNELDOCTOR_DRIVER_TIMEOUT", 10)
    with _lock:
        if _query is None or not _query.thread.is_alive():
            answers: list[Hardware] = []
            thread = threading.Thread(target=lambda: answers.append(_ask(library, deadline)), daemon=True)
            _query = _Query(thread, answers, time.monotonic() + deadline + 1)  # with time to end the child
            thread.start()
        query = _query
    query.thread.join(max(0, query.until - time.monotonic()))
    return query.answers[0] if query.answers else _silent(deadline)


def _library() -> str | None:
    """On Windows a process is dear, and has its own folders to search, so the file is found here."""
    if sys.platform == "win32":
        import _winapi
        import ctypes

        try:
            return str(vars(_winapi)["GetModuleFileName"](ctypes.CDLL(_LIBRARY)._handle))
        except OSError:
            return None
    return None if sys.platform == "darwin" else _LIBRARY


def _ask(library: str, deadline: float) -> Hardware:
    result = _in_child(library, deadline)
    said = result.stdout.split(_MARK) if result else []
    if len(said) > 3:
        return _hardware(marshal.loads(bytes.fromhex(said[2])))
    if result and result.timed_out_after:
        return _silent(deadline)
    if result and len(said) > 1:
        return _faulty(f"a process that asked it {result.failure}")
    from kerneldoctor.probe import nvml  # no child got as far as the driver

    return _hardware(nvml.ask(library))


def _in_child(library: str, deadline: float) -> child.Result | None:
    python = child.own_python()
    if python is None:
        return None
    try:
        # By the loader, which also reads from a zip.
        source = globals()["__loader__"].get_data(os.path.join(os.path.dirname(__file__), "nvml.py")).decode()
        program = _PROGRAM.format(patience=deadline + 5, source=source, mark=_MARK, library=library)
        return child.run([python, "-S", "-B", "-c", program], timeout=deadline)
    except (OSError, AttributeError):
        return None


def _hardware(answer: Answer) -> Hardware:
    status, rows, driver, cuda = answer
    if status in _NO_DRIVER:
        return Hardware()
    if status:
        return _faulty(_FAULTS.get(status, f"NVML error {status}"))
    cards = [Card(Gpu(name or arch, arch, mib or None), uuid) for name, arch, mib, uuid in filter(None, rows)]
    hardware = visible(cards, os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))
    return hardware._replace(
        driver=driver or None,
        driver_cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        driver_fault="it lists GPUs but cannot reach them" if rows and not cards else None,
    )


def _silent(deadline: float) -> Hardware:
    return _faulty(f"it did not answer within {deadline:g} s")


def _faulty(why: str) -> Hardware:
    return Hardware(driver_fault=why, origin="NVML")


def visible(cards: list[Card], selection: str | None, order: str | None) -> Hardware:
    """The cards that CUDA will show, given NVML's (which come in PCI order)."""
    order_known = order == "PCI_BUS_ID" or len({card.gpu.arch for card in cards}) < 2
    if not order_known:
        # CUDA puts the fastest first, by a rule that NVIDIA does not publish. The newest is the likeliest.
        cards = sorted(cards, key=lambda card: -card.gpu.sm)
    if selection is not None:
        words = [word.strip() for word in selection.split(",")]
        chosen = _select(words, [card.uuid for card in cards])
        if words[0].startswith("MIG-") and not chosen:
            chosen = [0] if cards else []  # a slice has its own UUID, which no card's begins with
        elif not any(word.isdecimal() for word in words):
            order_known = True
        hidden_by = "CUDA_VISIBLE_DEVICES" if cards and not chosen else None
        gpus = tuple(cards[index].gpu for index in chosen)
        return Hardware(gpus, hidden_by=hidden_by, order_known=order_known, origin="NVML")
    return Hardware(tuple(card.gpu for card in cards), order_known=order_known, origin="NVML")


def _select(words: list[str], uuids: list[str]) -> list[int]:
    """A *_VISIBLE_DEVICES list: indices or UUID prefixes, up to the first that names no device."""
    chosen: list[int] = []
    for word in words:
        if word.isdecimal() and len(word) < 9:
            matches = [int(word)] if int(word) < len(uuids) else []
        else:
            matches = [index for index, uuid in enumerate(uuids) if word.startswith("GPU-") and uuid.startswith(word)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []  # CUDA refuses a list that repeats a device
        chosen += matches
    return chosen


# AMD GPUs, from the kernel's KFD topology.


def _probe_amd() -> Hardware:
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
            cards = [cards[index] for index in _select(words, [uuid for _, uuid in cards])]
            hidden_by = None if cards else variable
    driver = read_text(os.path.join(root, "module/amdgpu/version")).strip() or None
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
    device = os.path.join(root, f"class/drm/renderD{values.get('drm_render_minor')}/device")
    name = read_text(os.path.join(device, "product_name")).strip()
    memory = sum(_properties(bank).get("size_in_bytes", 0) for bank in _numbered(os.path.join(node, "mem_banks")))
    return Gpu(name or arch, arch, memory >> 20 or None), f"GPU-{values.get('unique_id', 0):016x}"


def _numbered(folder: str) -> list[str]:
    return [os.path.join(folder, name) for name in sorted(filter(str.isdecimal, entries(folder)), key=int)]


def _properties(folder: str) -> dict[str, int]:
    rows = (line.split() for line in read_text(os.path.join(folder, "properties")).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}
