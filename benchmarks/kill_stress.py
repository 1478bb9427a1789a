"""SIGKILL to the whole process group at 200 moments of a first install and an upgrade.

Before every rename, and at seeded times over the rest. After each kill the package must be absent or whole. After
the next run, `install` and `undo` by turns, the environment must be wholly the old one or the new one.
"""

import collections
import itertools
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import measuring  # noqa: F401

from tests.support import killing
from tests.support.envs import Venv
from tests.support.facts import paper_torch

INSTALL = ("install", "sage", "--yes")


def stress(folder, old_version, kills, tally):
    venv = Venv(folder / "venv", folder.parent / "base")
    if old_version:
        venv.add(killing.versioned_wheel(folder, old_version))
    shutil.copytree(venv.path, folder / "pristine", symlinks=True)
    old, began = killing.contents(venv), time.monotonic()
    assert venv.cli(*INSTALL).returncode == 0
    duration, new = time.monotonic() - began, killing.contents(venv)
    chance, renames, done = random.Random(0), itertools.count(1), 0
    while done < kills:
        shutil.rmtree(venv.path)
        shutil.copytree(folder / "pristine", venv.path, symlinks=True)
        kind = "before a rename" if renames else "at a random time"
        moment = {"before_rename": next(renames)} if renames else {"after_seconds": chance.uniform(0.05, duration)}
        if not killing.killed(venv, *INSTALL, **moment):
            renames = None
            continue
        done += 1
        seen = killing.importable_version(venv)
        assert seen in (old_version, "absent", "2.2.0"), moment
        venv.cli(*(INSTALL if done % 2 else ["undo"]))
        assert killing.contents(venv) == (new if done % 2 else old), moment
        assert killing.litter(venv) == [], moment
        tally["upgrade" if old_version else "first install", kind, seen] += 1


def main(kills=200):
    tally = collections.Counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        paper_torch(folder / "base")
        killing.versioned_wheel(folder / "house", "2.2.0")
        settings = {"GPU": "8.6", "NO_INDEX": "1", "FIND_LINKS": folder / "house", "HOME": folder, "CACHE": folder}
        os.environ.update({f"KERNELDOCTOR_{key}": str(value) for key, value in settings.items()})
        for old_version in (None, "1.0.6"):
            stress(folder / str(old_version), old_version, kills // 2, tally)
    for (case, kind, seen), count in sorted(tally.items()):
        print(f"{count:4} kills, {case}, {kind}: {seen}")
    print(f"{tally.total()} kills: none left a mixed package, and each next run settled it")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
