"""NVIDIA GPUs, through NVML, which does not initialise CUDA."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from kerneldoctor.model.gpu import Gpu, Hardware
from kerneldoctor.settings import seconds

_NO_DRIVER = (9, 12)  # NVML_ERROR_DRIVER_NOT_LOADED, NVML_ERROR_LIBRARY_NOT_FOUND


class _Question(NamedTuple):
    thread: threading.Thread
    answers: list[Hardware]
    until: float


_turn = threading.Lock()
_asking: list[_Question] = []


class Card(NamedTuple):
    gpu: Gpu
    uuid: str


def probe() -> Hardware:
    """Ask in a thread, because a wedged driver blocks for ever."""
    if not _library_loads():
        return Hardware()
    deadline = seconds("KERNELDOCTOR_DRIVER_TIMEOUT", 10)
    # Threads share the question that is under way, so a wedged driver costs one thread and one wait.
    with _turn:
        if not _asking or not _asking[0].thread.is_alive():
            answers: list[Hardware] = []
            thread = threading.Thread(target=lambda: answers.append(_ask()), daemon=True)
            thread.start()
            _asking[:] = [_Question(thread, answers, time.monotonic() + deadline)]
        question = _asking[0]
    question.thread.join(max(0, question.until - time.monotonic()))
    silent = Hardware(driver_fault=f"it did not answer within {deadline:g} s", origin="NVML")
    return question.answers[0] if question.answers else silent


def _library_loads() -> bool:
    """Spares machines with no driver the import of pynvml."""
    if sys.platform != "linux":
        return sys.platform == "win32"
    import ctypes

    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def _ask() -> Hardware:
    import pynvml

    def optional(call: Callable[..., Any], *args: object) -> Any:
        try:
            value = call(*args)
        except (pynvml.NVMLError, UnicodeDecodeError):
            return None
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def card(handle: object) -> Card | None:
        capability = optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
        if not capability:
            return None
        arch = f"sm_{capability[0]}{capability[1]}"
        memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
        gpu = Gpu(optional(pynvml.nvmlDeviceGetName, handle) or arch, arch, memory.total >> 20 if memory else None)
        return Card(gpu, optional(pynvml.nvmlDeviceGetUUID, handle) or "")

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as exc:
        return Hardware() if exc.value in _NO_DRIVER else Hardware(driver_fault=_reason(exc), origin="NVML")
    try:
        count = pynvml.nvmlDeviceGetCount()
        handles = [optional(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
        cards = [found for handle in handles if handle is not None and (found := card(handle))]
        cuda = optional(pynvml.nvmlSystemGetCudaDriverVersion) or optional(pynvml.nvmlSystemGetCudaDriverVersion_v2)
        return visible(cards, os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))._replace(
            driver=optional(pynvml.nvmlSystemGetDriverVersion),
            driver_cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
            driver_fault="it lists GPUs but cannot reach them" if count and not cards else None,
        )
    except pynvml.NVMLError as exc:
        return Hardware(driver_fault=_reason(exc), origin="NVML")
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _reason(exc: Any) -> str:
    return str(exc._errcode_to_string.get(exc.value, f"NVML error {exc.value}"))


def visible(cards: list[Card], selection: str | None, order: str | None) -> Hardware:
    """The cards that CUDA will show, given NVML's (which come in PCI order)."""
    order_known = order == "PCI_BUS_ID" or len({card.gpu.arch for card in cards}) < 2
    if not order_known:
        # CUDA puts the fastest first, by a rule that NVIDIA does not publish. The newest is the likeliest.
        cards = sorted(cards, key=lambda card: -card.gpu.sm)
    if selection is not None:
        words = [word.strip() for word in selection.split(",")]
        chosen = select(words, [card.uuid for card in cards])
        if words[0].startswith("MIG-") and not chosen:
            chosen = [0] if cards else []  # a slice has its own UUID, which no card's begins with
        elif not any(word.isdecimal() for word in words):
            order_known = True
        hidden_by = "CUDA_VISIBLE_DEVICES" if cards and not chosen else None
        gpus = tuple(cards[index].gpu for index in chosen)
        return Hardware(gpus, hidden_by=hidden_by, order_known=order_known, origin="NVML")
    return Hardware(tuple(card.gpu for card in cards), order_known=order_known, origin="NVML")


def select(words: list[str], uuids: list[str]) -> list[int]:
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
