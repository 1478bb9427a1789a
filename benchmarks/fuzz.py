"""Fuzzes one parser with atheris (pip install atheris): python benchmarks/fuzz.py elf|pe|fatbin|names [SECONDS]"""

import contextlib
import io
import struct
import sys
import tempfile
from pathlib import Path

import atheris
import measuring  # noqa: F401

with atheris.instrument_imports(include=["kerneldoctor"]):
    from kerneldoctor.hub import variants
    from kerneldoctor.installer.candidates import claims, parse_name
    from kerneldoctor.probe import binaries
    from kerneldoctor.probe.binaries import BadBinary, Reader, open_binary
    from kerneldoctor.rules.binaries import string_abi

from tests.support import wheels


def binary(data):
    with contextlib.suppress(BadBinary):
        parsed = open_binary(io.BytesIO(data))
        for read in (parsed.needs, parsed.gpu_code, lambda: parsed.defines(["p0", "name", "x"])):
            with contextlib.suppress(BadBinary):
                read()
        list(map(string_abi, parsed.needs().torch_symbols))
        getattr(parsed, "defined_versions", list)()


def gpu_code(data):
    for read in (binaries.nvidia_code, binaries.amd_code):
        read(Reader(io.BytesIO(data)), 0, len(data))


def names(data):
    text = data.decode(errors="replace")
    claims(text), variants.parse(text)
    if name := parse_name(text):
        claims(str(name.version))


def small_pe():
    """Headers and one section that holds an import, an export and GPU code."""
    image = bytearray(1024)
    for offset, layout, *values in (
        (0, "<2s58xI", b"MZ", 64),
        (64, "<4sHH12xH2xH", b"PE", 0x8664, 2, 128, 0x20B),
        (200, "<I4xI", 400, 460),
        (216, "<8sIIII", b".rdata", 400, 400, 400, 400),
        (256, "<8sIIII", b".nv_fatb", 88, 800, 88, 800),
        (400, "<24xI4xI4xI", 1, 440, 562),
        (460, "<I8xII", 520, 540, 520),
        (520, "<Q12x20s2x8s", 560, b"c10.dll", b"name"),
        (800, "88s", wheels.fatbin("sm_86")),
    ):
        struct.pack_into(layout, image, offset, *values)
    assert open_binary(io.BytesIO(image)).needs().torch_symbols == ("name",)
    return bytes(image)


def main(target, seconds="600"):
    versioned = wheels.compile_c("void name(void) {}", "-Wl,--default-symver,--hash-style=sysv,-soname,a")
    test, seeds = {
        "elf": (binary, [wheels.extension(glibc="2.99"), versioned]),
        "pe": (binary, [small_pe()]),
        "fatbin": (gpu_code, [wheels.fatbin("sm_90a", "compute_80") + bytes(8) + wheels.fatbin("sm_100f")]),
        "names": (
            names,
            [b"a-2.2+cu128torch2.9.0andhigher.post4-cp39-abi3-win_amd64.whl", b"torch29-cxx11-rocm714-x86_64-linux"],
        ),
    }[target]
    corpus = tempfile.mkdtemp()
    for number, seed in enumerate(seeds):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup(
        [sys.argv[0], corpus, f"-max_total_time={seconds}", "-timeout=10", f"-artifact_prefix={corpus}/"], test
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
