"""Times whole commands side by side. Every figure is a ratio of medians from one interleaved run."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # for tests.support

# A forked child starts with its parent's peak memory, so the peak is read by a small program in between.
_PEAK = """
import os, sys, time
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
open(sys.argv[1], "w").write(f"{time.perf_counter() - began} {usage.ru_maxrss / 1024} {status}")
"""


def whole(*argv, env=None, check=True):
    """The seconds and peak MiB of a command."""
    with tempfile.NamedTemporaryFile("r") as answer:
        command = [sys.executable, "-S", "-c", _PEAK, answer.name, *map(str, argv)]
        merged = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
        result = subprocess.run(command, env=merged, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        seconds, peak, status = answer.read().split()
    assert not check or status == "0", result.stdout + result.stderr
    return float(seconds), float(peak)


def inside(python, code, *, setup="", timer="time.perf_counter()", env=None):
    """The seconds of `code` alone in a fresh interpreter, and that process's peak MiB."""
    with tempfile.NamedTemporaryFile("r") as answer:
        program = (
            f"import resource, time\n{setup}\nbegan = {timer}\n{code}\n"
            f"took = {timer} - began\nopen({answer.name!r}, 'w').write(str(took))"
        )
        _, peak = whole(python, "-c", program, env=env)
        return float(answer.read()), peak


def medians(repeats, **measures):
    """Each measure returns seconds and MiB. The first round only warms the disk cache."""
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(repeats + 1)][1:]
    return {name: [statistics.median(row[name][part] for row in rounds) for part in (0, 1)] for name in measures}


class Goals:
    def __init__(self):
        self.missed = 0

    def ratio(self, label, ours, theirs, limit, unit="s"):
        met = ours / theirs <= limit
        self.missed += not met
        verdict = "met" if met else "MISSED"
        print(f"{label}: {ours:.3f} / {theirs:.3f} {unit} = {ours / theirs:.3f} (at most {limit:.3g}: {verdict})")
