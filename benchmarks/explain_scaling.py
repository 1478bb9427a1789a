"""How `explain` scales: a 30 MiB log may take at most twelve times as long as a 3 MiB one.

python benchmarks/explain_scaling.py            an ordinary log
python benchmarks/explain_scaling.py --hostile  also texts that are made to be slow
"""

from __future__ import annotations

import argparse
import itertools
import sys
import time
from collections.abc import Callable

from kerneldoctor.api.explaining import explain

MIB = 2**20
GOAL = 12
ERROR = "\nImportError: /opt/venv/flash_attn_2_cuda.so: undefined symbol: _ZN3c104cuda9SetDeviceEi\n"
LINES = (
    "2026-03-01 12:00:{s:02d},{n} INFO [rank0]: step {n} loss=0.{n} lr=1e-05",
    "\x1b[32m{s}%|####      | {n}/900000 [00:{s:02d}<01:12, 3.41it/s]\x1b[0m",
    '  File "/opt/venv/lib/python3.12/site-packages/torch/nn/modules/module.py", line {n}, in forward',
    "[12:00:{s:02d}] saved checkpoint-{n} to /data/runs/flux, device: cuda:0, dtype: bfloat16",
)
HOSTILE = {
    "one line": "x",
    "one error, repeated": ERROR,
    "short lines": "ab\n",
    "starts of patterns": "cannot import name 'error: assert failed to build no module named ",
    "facts": "torch: 2.9.1, gpu: RTX 4090\n",
}


def log(size: int) -> str:
    lines, length = [], 0
    for n, line in enumerate(itertools.cycle(LINES)):
        lines.append(line.format(n=n, s=n % 60))
        length += len(lines[-1]) + 1
        if length >= size:
            break
    return "\n".join(lines)


def ratio(name: str, make: Callable[[int], str], rounds: int) -> float:
    texts = [(make(size * MIB) + ERROR).encode() for size in (3, 30)]
    best = [float("inf")] * 2
    for _, (place, text) in itertools.product(range(rounds), enumerate(texts)):
        start = time.process_time()
        report = explain(text)
        best[place] = min(best[place], time.process_time() - start)
        if report.findings[0].code != "torch-mismatch":
            sys.exit(f"{name}: the error at the end was not found")
    print(f"{name:20} 3 MiB {best[0]:5.2f} s   30 MiB {best[1]:5.2f} s   ratio {best[1] / best[0]:4.1f}", flush=True)
    return best[1] / best[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hostile", action="store_true")
    hostile = HOSTILE if parser.parse_args().hostile else {}
    explain(ERROR)  # compiles the patterns, which would flatter the ratio
    ratios = [ratio("log", log, 3)]
    for name, unit in hostile.items():
        ratios.append(ratio(name, lambda size, unit=unit: unit * (size // len(unit)), 2))
    return int(max(ratios) > GOAL)


if __name__ == "__main__":
    sys.exit(main())
