"""The calls to NVML. A child runs this source at every app's start, so it imports next to nothing.

Not nvidia-ml-py, whose import would slow that start. A child, because a broken driver can crash its caller.
"""

import ctypes

_FUNCTION_NOT_FOUND = 13
_LIBRARY_NOT_FOUND = 12

Row = tuple[str, str, int, str]  # a card's name, architecture, MiB and UUID
Answer = tuple[int, list[Row | None], str, int]  # nvmlReturn_t, the cards, the driver's version and its CUDA


def ask(path: str) -> Answer:
    """What this library says. A card that it lists and cannot reach is None."""
    try:
        library = ctypes.CDLL(path)
    except OSError:
        return _LIBRARY_NOT_FOUND, [], "", 0

    def call(name: str, *arguments: object) -> int:
        function = getattr(library, f"nvml{name}", None)
        return int(function(*arguments)) if function else _FUNCTION_NOT_FOUND

    def text(name: str, *arguments: object) -> str:
        buffer = ctypes.create_string_buffer(256)
        failed = call(name, *arguments, buffer, len(buffer))
        # Some drivers under WSL fill a name with bytes that are no text.
        return buffer.value.decode() if not failed and buffer.value.isascii() else ""

    def card(index: int) -> Row | None:
        handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
        if call("DeviceGetHandleByIndex_v2", index, ctypes.byref(handle)):
            return None
        if call("DeviceGetCudaComputeCapability", handle, ctypes.byref(major), ctypes.byref(minor)):
            return None
        memory = (ctypes.c_ulonglong * 3)()  # total, free, used
        call("DeviceGetMemoryInfo", handle, memory)
        arch = f"sm_{major.value}{minor.value}"
        return text("DeviceGetName", handle), arch, memory[0] >> 20, text("DeviceGetUUID", handle)

    status = call("InitWithFlags", 0)
    if status:
        return status, [], "", 0
    try:
        count, cuda = ctypes.c_uint(), ctypes.c_int()
        status = call("DeviceGetCount_v2", ctypes.byref(count))
        if call("SystemGetCudaDriverVersion", ctypes.byref(cuda)):
            call("SystemGetCudaDriverVersion_v2", ctypes.byref(cuda))
        return status, list(map(card, range(count.value))), text("SystemGetDriverVersion"), cuda.value
    finally:
        call("Shutdown")
