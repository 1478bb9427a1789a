"""The cost of judging a large installed extension. Needs 4 GB of free disk."""

import os
import struct
import sys
import tempfile
import zipfile
from pathlib import Path

from measuring import Goals, inside, medians

from kerneldoctor.probe.binaries import open_binary
from tests.support import wheels
from tests.support.envs import ROOT, Venv, registry_wheel

JUDGE = """
import kerneldoctor
(extension,) = kerneldoctor.check("sage", gpu="8.6").environment.packages["sageattention"].extensions
assert "sm_80" in extension.gpu_code and extension.torch_symbols
"""


def enlarge(path, times):
    """Repeat the real GPU code at the end of the file, and point its section there."""
    with open(path, "r+b") as file:
        section = open_binary(file).section(".nv_fatbin")
        file.seek(section.offset)
        code = file.read(section.size)
        start = file.seek(0, os.SEEK_END)
        for _ in range(times - 1):
            file.write(code)
        file.seek(0x28)
        (table,) = struct.unpack("<Q", file.read(8))
        file.seek(table)
        file.seek(table + file.read(64 * 64).index(struct.pack("<QQ", section.offset, section.size)))
        file.write(struct.pack("<QQ", start, section.size * (times - 1)))


def main():
    goals = Goals()
    real = zipfile.ZipFile(registry_wheel("xformers==0.0.33.post2")).read("xformers/flash_attn_3/_C.so")
    with tempfile.TemporaryDirectory() as name:
        folder, measures = Path(name), {}
        env = {"PYTHONPATH": ROOT, "KERNELDOCTOR_HOME": folder}
        for label in ("real", "tenfold"):
            venv = Venv.over_tests(folder / label)
            venv.add(wheels.sage(folder, files={"sageattention/_fused.so": "x"}))
            (path := venv.site / "sageattention/_fused.so").write_bytes(real)
            if label == "tenfold":
                enlarge(path, 11)
            print(f"{label}: {path.stat().st_size / 1e6:.0f} MB")
            measures[label] = lambda python=venv.python: inside(python, JUDGE, env=env)
        got = medians(5, torch=lambda: inside(sys.executable, "import torch"), **measures)
    goals.ratio("the whole check / import torch", got["real"][0], got["torch"][0], 0.25)
    goals.ratio("its peak memory / 100 MiB", got["real"][1], 100, 1, "MiB")
    goals.ratio("ten times the GPU code, time", got["tenfold"][0], got["real"][0], 10)
    # The kernel counts resident memory to within a few pages, so two equal runs differ a little.
    goals.ratio("ten times the GPU code, memory", got["tenfold"][1], got["real"][1], 1.02, "MiB")
    return bool(goals.missed)


if __name__ == "__main__":
    sys.exit(main())
