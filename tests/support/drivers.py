"""Stand-ins for what a machine with no GPU cannot have: NVIDIA's management library and AMD's sysfs tree."""

import os
from functools import cache
from pathlib import Path

from tests.support.envs import ON_WINDOWS, ROOT
from tests.support.wheels import compile_c

CARDS = {
    "T4": ("Tesla T4", 7, 5, 15360),
    "3090": ("NVIDIA GeForce RTX 3090", 8, 6, 24576),
    "4090": ("NVIDIA GeForce RTX 4090", 8, 9, 24564),
    "H100": ("NVIDIA H100 80GB HBM3", 9, 0, 81559),
    "B200": ("NVIDIA B200", 10, 0, 183359),
    "5090": ("NVIDIA GeForce RTX 5090", 12, 0, 32607),
    "1080": ("NVIDIA GeForce GTX 1080", 6, 1, 8192),
}
_NVML = """
#include <stdio.h>
#include <string.h>
#ifdef _WIN32
void Sleep(unsigned milliseconds);
#define sleep(seconds) Sleep(1000 * (seconds))
#define usleep(microseconds) Sleep((microseconds) / 1000)
#else
#include <unistd.h>
#endif
struct card { const char *name; int major, minor; unsigned long long mib; } cards[] = { %(cards)s };
int nvmlInitWithFlags(unsigned flags) { %(init)s; }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = sizeof cards / sizeof *cards; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct card **card) { *card = cards + index; return 0; }
int nvmlDeviceGetName(struct card *card, char *out, unsigned size) { strcpy(out, card->name); return 0; }
int nvmlDeviceGetUUID(struct card *card, char *out) { sprintf(out, "GPU-%%dabc", (int)(card - cards)); return 0; }
int nvmlDeviceGetCudaComputeCapability(struct card *c, int *a, int *b) { *a = c->major; *b = c->minor; return 0; }
int nvmlDeviceGetMemoryInfo(struct card *card, unsigned long long *total) { *total = card->mib << 20; return 0; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { strcpy(out, "%(driver)s"); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = %(cuda)d; return 0; }
"""


@cache
def _library(cards, driver, cuda, init):
    rows = ", ".join('{{"{}", {}, {}, {}}}'.format(*CARDS[card]) for card in cards)
    return compile_c(_NVML % {"cards": rows, "driver": driver, "cuda": cuda, "init": init})


def nvidia(folder, *cards, driver="580.95.05", cuda=13000, init="return 0"):
    """The variables under which a process sees these cards."""
    folder = Path(folder, "driver")
    folder.mkdir(exist_ok=True)
    library = folder / ("nvml.dll" if ON_WINDOWS else "libnvidia-ml.so.1")
    library.write_bytes(_library(cards, driver, cuda, init))
    if ON_WINDOWS:
        # No variable adds to Python's search for DLLs, but one that is already loaded is found by its name.
        (folder / "sitecustomize.py").write_text(f"import ctypes\nctypes.CDLL({str(library)!a})\n")
        return {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "CUDA_VISIBLE_DEVICES": None}
    return {"LD_LIBRARY_PATH": folder, "CUDA_VISIBLE_DEVICES": None}


def amd(folder, *targets):
    root = Path(folder, "sys")
    for number, target in enumerate((0, *targets)):  # node 0 is the CPU
        node = root / f"class/kfd/kfd/topology/nodes/{number}"
        (node / "mem_banks/0").mkdir(parents=True)
        (node / "properties").write_text(
            f"simd_count 1216\ngfx_target_version {target}\ndrm_render_minor {127 + number}\n"
        )
        (node / "mem_banks/0/properties").write_text(f"heap_type 1\nsize_in_bytes {192 << 30}\n")
    return {"KERNELDOCTOR_SYSFS": root, "CUDA_VISIBLE_DEVICES": None}
