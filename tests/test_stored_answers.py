"""Whatever happens to an environment, the answer that `ensure_backend()` stored is the one it would give afresh."""

import contextlib
import json
import os
import random
import shutil
import subprocess

import pytest

from tests.support import wheels
from tests.support.envs import ON_WINDOWS, ROOT
from tests.support.facts import paper_package
from tests.test_checkouts import STALE, editable, unpack, write

# Answers each line twice: with the cache that all steps share, and with an empty one.
PROGRAM = """
import json, logging, os, sys, kerneldoctor
from kerneldoctor.core.report import document
from kerneldoctor.workflow import selecting
logging.disable()
looks, select, path, variables = [], selecting.select, sys.path[:], dict(os.environ)
selecting.select = lambda *args, **options: looks.append(1) or select(*args, **options)
for line in sys.stdin:
    name, changed, empty = json.loads(line)
    os.environ.clear()
    os.environ.update({**variables, **changed})
    sys.path[:] = [*filter(None, [changed.get("FIRST_ON_PATH")]), *path]
    looks.clear()
    stored = document(kerneldoctor.ensure_backend(name))
    hit = not looks
    os.environ["KERNELDOCTOR_CACHE"] = empty
    print(json.dumps([stored, document(kerneldoctor.ensure_backend(name)), hit]), flush=True)
"""
EXTENSION = f"sageattention/_fused{wheels.MODULE}"


class World:
    """An environment, and the things that people do to one."""

    def __init__(self, venv, folder, rng):
        self.venv, self.folder, self.rng = venv, folder, rng
        self.checkout, self.project = folder / "checkout", folder / "project"
        self.project.mkdir()
        self.variables = {"KERNELDOCTOR_INSTALL": "0", "FIRST_ON_PATH": str(self.project)}
        self.package = venv.site
        self.install()

    def remove(self):
        for path in self.venv.site.glob("*sageattention*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.rmtree(self.checkout, ignore_errors=True)

    def install(self):
        self.remove()
        wheel = wheels.light_sage(self.folder, files={"sageattention/core.py": "x = 1"}, requires=["einops>=0.8"])
        self.package = self.rng.choice([self.venv.site, self.checkout / "src"])
        unpack(self.package, wheel)
        if self.package != self.venv.site:
            shutil.rmtree(next(self.package.glob("*.dist-info")))
            editable(self.venv, self.checkout, "sageattention", "2.2.0", "setuptools")
        if not list(self.venv.site.glob("einops-*")):
            paper_package(self.venv.site, "einops", "0.8.1")

    def harms(self):
        """Each a file and its new content, or None to remove it."""
        site, torch, project = self.venv.site, self.folder / "base/torch", self.project
        prefix = "" if ON_WINDOWS else "lib"
        return [
            (self.package / EXTENSION, wheels.extension(**STALE)),
            (self.package / "sageattention/__init__.py", None),
            (self.package / "sageattention/core.py", None),
            (site / "_sageattention_hook.py", None),
            (site / "sageattention-2.2.0.dist-info/METADATA", "Name: sageattention\nVersion: 1.0.6\n"),
            (site / "einops-0.8.1.dist-info/METADATA", "Name: einops\nVersion: 0.1.0\n"),
            (next(torch.parent.glob("triton*/METADATA")), "Name: triton\nVersion: 2.0.0\n"),
            (torch / "version.py", "__version__ = '2.9.1+cpu'\n"),
            (torch / f"lib/{prefix}torch_python{wheels.LIBRARY}", b"\0sm_90 sm_100\0"),
            (torch / f"lib/{prefix}c10{wheels.LIBRARY}", None),
            (project / "sageattention.py", ""),
            (project / "torch.py", ""),
            (project / "diffusers/__init__.py", "__version__ = '0.30.0'"),
            (project / "einops-0.1.0.egg-info", "Name: einops\nVersion: 0.1.0\n"),
            (project / "notes.txt", "nothing of note"),
            (self.folder / "kd-home/trials.json", "{"),
            (self.folder / "other-home/trials.json", "{"),
        ]

    def settings(self):
        return [
            ("KERNELDOCTOR_GPU", "T4"),
            ("KERNELDOCTOR_GPU", "sm_89"),
            ("KERNELDOCTOR_APP", "torch"),
            ("KERNELDOCTOR_HOME", str(self.folder / "other-home")),
            ("DIFFUSERS_ATTN_BACKEND", "Nonsense"),
            ("FIRST_ON_PATH", ""),
            ("UNRELATED", "1"),
        ]

    def change(self, number):
        """Makes that change, and returns the function that takes it back."""
        harms = self.harms()
        if number >= len(harms):
            before = self.variables
            self.variables = {**before, **dict([self.settings()[number - len(harms)]])}
            return lambda: setattr(self, "variables", before)
        path, content = harms[number]
        old = path.read_bytes() if path.exists() else None
        put(path, content)
        return lambda: put(path, old)


def put(path, content):
    if content is None:
        path.unlink(missing_ok=True)
    else:
        write(path.parent, {path.name: content})


@contextlib.contextmanager
def started(venv):
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([venv.python, "-c", PROGRAM], env=env, cwd=venv.path, **pipes) as process:
        yield process


@pytest.mark.parametrize(
    ("seed", "rounds", "restarts"),
    [
        (1, 2, False),
        pytest.param(2, 8, False, marks=pytest.mark.slow),
        pytest.param(3, 1, True, marks=pytest.mark.slow),
    ],
)
def test_a_stored_answer_equals_a_fresh_one(app, tmp_path, seed, rounds, restarts):
    rng = random.Random(seed)
    world, answers, hits = World(app, tmp_path, rng), [], []

    def ask(name, step):
        with started(app) if restarts else contextlib.nullcontext(running) as process:
            print(json.dumps([name, world.variables, str(tmp_path / f"empty/{len(hits)}")]), file=process.stdin)
            process.stdin.flush()
            stored, fresh, hit = json.loads(process.stdout.readline())
        assert stored == fresh, step
        answers.append(fresh["ok"])
        hits.append(hit)

    kinds = range(len(world.harms()) + len(world.settings()))
    with started(app) as running:
        for number in (number for _ in range(rounds) for number in rng.sample(kinds, len(kinds))):
            name = rng.choice(["sage", "sage", "sage", "best"])
            if rng.random() < 0.3:
                world.remove()
                ask(name, "removed")
                world.install()
            ask(name, "whole")
            if not hits[-1]:
                ask(name, "untouched")
            undoing = [world.change(number)]
            ask(name, number)
            if rng.random() < 0.3:
                undoing.append(world.change(rng.choice(kinds)))
                ask(name, (number, "and another"))
            for undo in reversed(undoing):
                undo()
    assert sum(hits) >= rounds * len(kinds), "each change must meet a stored answer"
    assert answers.count(False) > len(answers) / 10
