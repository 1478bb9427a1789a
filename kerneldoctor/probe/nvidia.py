"""NVIDIA GPUs, through NVML, which does not initialise CUDA.

It is called directly: every app's start asks it, and importing nvidia-ml-py would double that wait.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from typing import NamedTuple

from kerneldoctor.model.gpu import Gpu, Hardware
from kerneldoctor.system.settings import seconds

_LIBRARY = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
# nvmlReturn_t, from nvml.h.
_NO_DRIVER = (9, 12)
_FUNCTION_NOT_FOUND = 13
_FAULTS = {
    4: "Insufficient Permissions",
    15: "GPU is lost",
    17: "The operating system has blocked the request.",
    18: "RM has detected an NVML/RM version mismatch.",
    999: "Unknown Error",
}


class Card(NamedTuple):
    """A GPU, and the UUID by which CUDA_VISIBLE_DEVICES may name it."""

    gpu: Gpu
    uuid: str


class _Question(NamedTuple):
    thread: threading.Thread
    answers: list[Hardware]
    until: float


_turn = threading.Lock()
_question: _Question | None = None


def probe() -> Hardware:
    """Asks in a thread, because a wedged driver blocks for ever. Callers share the question that is under way."""
    global _question
    try:
        nvml = _Nvml(ctypes.CDLL(_LIBRARY))
    except OSError:
        return Hardware()
    deadline = seconds("KERNELDOCTOR_DRIVER_TIMEOUT", 10)
    with _turn:
        if _question is None or not _question.thread.is_alive():
            answers: list[Hardware] = []
            thread = threading.Thread(target=lambda: answers.append(nvml.ask()), daemon=True)
            _question = _Question(thread, answers, time.monotonic() + deadline)
            thread.start()
        question = _question
    question.thread.join(max(0, question.until - time.monotonic()))
    if question.answers:
        return question.answers[0]
    return Hardware(driver_fault=f"it did not answer within {deadline:g} s", origin="NVML")


class _Nvml(NamedTuple):
    library: ctypes.CDLL

    def ask(self) -> Hardware:
        status = self._call("InitWithFlags", 0)
        if status in _NO_DRIVER:
            return Hardware()
        if status:
            return _faulty(status)
        try:
            return self._hardware()
        finally:
            self._call("Shutdown")

    def _hardware(self) -> Hardware:
        count, cuda = ctypes.c_uint(), ctypes.c_int()
        status = self._call("DeviceGetCount_v2", ctypes.byref(count))
        if status:
            return _faulty(status)
        cards = [card for card in map(self._card, range(count.value)) if card]
        if self._call("SystemGetCudaDriverVersion", ctypes.byref(cuda)):
            self._call("SystemGetCudaDriverVersion_v2", ctypes.byref(cuda))
        hardware = visible(cards, os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))
        return hardware._replace(
            driver=self._text("SystemGetDriverVersion") or None,
            driver_cuda=f"{cuda.value // 1000}.{cuda.value % 1000 // 10}" if cuda.value else None,
            driver_fault="it lists GPUs but cannot reach them" if count.value and not cards else None,
        )

    def _card(self, index: int) -> Card | None:
        handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
        if self._call("DeviceGetHandleByIndex_v2", index, ctypes.byref(handle)):
            return None
        if self._call("DeviceGetCudaComputeCapability", handle, ctypes.byref(major), ctypes.byref(minor)):
            return None
        memory = (ctypes.c_ulonglong * 3)()  # total, free, used
        self._call("DeviceGetMemoryInfo", handle, memory)
        arch = f"sm_{major.value}{minor.value}"
        gpu = Gpu(self._text("DeviceGetName", handle) or arch, arch, memory[0] >> 20 or None)
        return Card(gpu, self._text("DeviceGetUUID", handle))

    def _text(self, name: str, *arguments: object) -> str:
        buffer = ctypes.create_string_buffer(256)
        failed = self._call(name, *arguments, buffer, len(buffer))
        # Some drivers under WSL fill a name with bytes that are no text.
        return buffer.value.decode() if not failed and buffer.value.isascii() else ""

    def _call(self, name: str, *arguments: object) -> int:
        function = getattr(self.library, f"nvml{name}", None)
        return int(function(*arguments)) if function else _FUNCTION_NOT_FOUND


def _faulty(status: int) -> Hardware:
    return Hardware(driver_fault=_FAULTS.get(status, f"NVML error {status}"), origin="NVML")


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
