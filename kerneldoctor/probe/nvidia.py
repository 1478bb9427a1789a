"""NVIDIA GPUs, through NVML, which does not initialise CUDA."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from kerneldoctor.model.gpu import Gpu, Hardware
from kerneldoctor.system.settings import seconds

T = TypeVar("T")
_NO_DRIVER = (9, 12)  # NVML_ERROR_DRIVER_NOT_LOADED, NVML_ERROR_LIBRARY_NOT_FOUND


class _Question(NamedTuple):
    thread: threading.Thread
    answers: list[Any]
    until: float


_turn = threading.Lock()
_asking: dict[Callable[[], Any], _Question] = {}


class Card(NamedTuple):
    gpu: Gpu
    uuid: str


def probe() -> Hardware:
    if sys.platform != "win32" and _library() is None:  # spares a machine with no driver the import of pynvml
        return Hardware()
    return _in_time(_ask) or Hardware(driver_fault=f"it did not answer within {_deadline():g} s", origin="NVML")


def glance() -> object:
    """A value that changes whenever `probe()` would. On Linux it skips pynvml, which doubles an app's wait."""
    if sys.platform != "linux":
        return probe()
    variables = [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")]
    return _library() and (_in_time(_raw_answers), variables)


def _deadline() -> float:
    return seconds("KERNELDOCTOR_DRIVER_TIMEOUT", 10)


def _in_time(ask: Callable[[], T]) -> T | None:
    """Ask in a thread, because a wedged driver blocks for ever. Callers share the question that is under way."""
    with _turn:
        open_questions = {key: question for key, question in _asking.items() if question.thread.is_alive()}
        if any(question.until <= time.monotonic() for question in open_questions.values()):
            return None
        if ask not in open_questions:
            answers: list[T] = []
            thread = threading.Thread(target=lambda: answers.append(ask()), daemon=True)
            _asking[ask] = _Question(thread, answers, time.monotonic() + _deadline())
            thread.start()
        question = _asking[ask]
    question.thread.join(max(0, question.until - time.monotonic()))
    return next(iter(question.answers), None)


def _library() -> Any:
    import ctypes

    try:
        return ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None


def _raw_answers() -> list[object]:
    from ctypes import byref, c_int, c_void_p, create_string_buffer

    nvml, text, first, second, card = _library(), create_string_buffer(256), c_int(), c_int(), c_void_p()

    def call(name: str, *args: object) -> tuple[object, ...]:
        function = getattr(nvml, f"nvml{name}", None)
        return function and function(*args), text.value, first.value, second.value

    if (started := call("InitWithFlags", 0))[0] != 0:
        return [started]
    answers: list[object] = [
        call("SystemGetDriverVersion", text, 256),
        call("SystemGetCudaDriverVersion", byref(first)),
    ]
    for index in range(first.value if call("DeviceGetCount_v2", byref(first))[0] == 0 else 0):
        if call("DeviceGetHandleByIndex_v2", index, byref(card))[0] == 0:
            answers += [call(name, card, text, 256) for name in ("DeviceGetName", "DeviceGetUUID")]
            answers.append(call("DeviceGetCudaComputeCapability", card, byref(first), byref(second)))
    call("Shutdown")
    return answers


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
