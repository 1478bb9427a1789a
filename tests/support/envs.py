"""Real virtual environments that are cheap to make: each is empty, and sees large packages through a .pth file."""

import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import jsonschema
from filelock import FileLock
from platformdirs import user_cache_path

from tests.support import pins

ON_WINDOWS = sys.platform == "win32"
ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("KD_TEST_CACHE") or user_cache_path("kerneldoctor-tests"))
SCHEMA = json.loads((ROOT / "kerneldoctor/schema.json").read_text())
TEST_SITE = Path(sysconfig.get_path("purelib"))
# What `pip --python` starts. Calling it directly saves the start of a first pip.
PIP_RUNNER = Path(importlib.util.find_spec("pip").origin).with_name("__pip-runner__.py")
ASK = """
import json, kerneldoctor
backend = kerneldoctor.ensure_backend({})
print(json.dumps([backend.name, backend.ok, [finding.code for finding in backend.findings]]))
"""


def _cached(name, *pip_args, constraints=""):
    key = hashlib.sha256(f"{name}{constraints}".encode()).hexdigest()[:12]
    folder = CACHE / f"{sys.implementation.cache_tag}-{key}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial, bounds = folder.with_suffix(".partial"), folder.with_suffix(".txt")
            shutil.rmtree(partial, ignore_errors=True)
            bounds.write_text(constraints, encoding="utf-8")
            env = {"PIP_CONSTRAINT": bounds.as_uri()}
            result = run(sys.executable, "-m", "pip", "-q", *pip_args, partial, env=env, timeout=None)
            assert result.returncode == 0, result.stderr
            partial.rename(folder)
    return folder


def layer(*requirements, deps=False):
    """A folder with these packages from the registry, installed once and shared by all tests. Never write to it."""
    requirements = tuple(map(pins.exact, requirements))
    args = ["install", *requirements, *([] if deps else ["--no-deps"]), "--target"]
    constraints = pins.ceilings(but=set(map(pins.name_of, requirements))) if deps else ""
    return _cached(f"{requirements}{deps}", *args, constraints=constraints)


def second_torch():
    """The largest layer, which `.ci/release` fetches ahead of the slow tests."""
    return layer("torch==2.9.1", "diffusers", deps=True)


def registry_wheel(requirement, *options):
    """A real wheel from the registry, downloaded once."""
    requirement = pins.exact(requirement)
    args = ["download", "--no-deps", "--only-binary", ":all:", *options, requirement, "--dest"]
    return next(_cached(f"wheel {requirement}{options}", *args).glob("*.whl"))


def run(*argv, env=None, **options):
    """Run a command with extra variables; a value of None removes one."""
    merged = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
    options.setdefault("stdin", None if "input" in options else subprocess.DEVNULL)
    if options.setdefault("text", True):
        options.setdefault("encoding", "utf-8")
        options.setdefault("errors", "replace")  # on Windows, other programs write in the code page
    options.setdefault("timeout", 600)
    return subprocess.run([str(arg) for arg in argv], env=merged, capture_output=True, **options)


def shell(line, env=None):
    """Run a printed command as it stands, in sh or cmd."""
    if ON_WINDOWS:  # by way of a variable, since a list of arguments would be quoted once more
        return run("cmd", "/d", "/c", "%PASTED%", env={**(env or {}), "PASTED": line})
    return run("sh", "-c", line, env=env)


def cli(*args, env=None, **options):
    """Run the command line. With --json the document must fit the schema; see `.doc`, `.codes` and `.status`."""
    result = run(sys.executable, "-m", "kerneldoctor", *args, env={"PYTHONPATH": ROOT, **(env or {})}, **options)
    assert "Traceback (most recent" not in str(result.stderr), result.stderr
    if "--json" in args:
        result.doc = json.loads(result.stdout)
        jsonschema.Draft202012Validator(SCHEMA).validate(result.doc)
        result.codes = [finding["code"] for finding in result.doc["findings"]]
        argv = result.doc.get("next") or ["kerneldoctor"]
        result.next = argv[argv.index("kerneldoctor") + 1 :]  # however it is started here
        result.status = {backend["name"]: backend["status"] for backend in result.doc.get("backends", ())}
    return result


def link(path, target):
    """Make `path` show what `target` holds. Windows keeps symlinks for administrators, so there it is a copy."""
    if not ON_WINDOWS:
        path.symlink_to(target)
    elif target.is_dir():
        shutil.copytree(target, path)
    else:
        shutil.copy(target, path)


def site_packages(prefix):
    """That of the venv in this folder."""
    return next(Path(prefix).glob("Lib/site-packages" if ON_WINDOWS else "lib/*/site-packages"))


class Venv:
    def __init__(self, path, *layers):
        self.path = Path(path)
        venv.create(self.path, symlinks=not ON_WINDOWS)
        self.python = self.program("python")
        self.site = site_packages(self.path)
        (self.site / "layers.pth").write_text("".join(f"{folder}\n" for folder in layers), encoding="utf-8")

    def program(self, name):
        return self.path / (f"Scripts/{name}.exe" if ON_WINDOWS else f"bin/{name}")

    @classmethod
    def over_tests(cls, path, *layers):
        """The given layers win over the test environment's own packages."""
        return cls(path, *layers, TEST_SITE)

    def cli(self, *args, **options):
        return cli(*args, "--python", self.python, **options)

    def pip(self, *args):
        result = run(self.python, PIP_RUNNER, *args, env={"PYTHONIOENCODING": "utf-8"})
        assert result.returncode == 0, result.stderr
        return result.stdout

    def add(self, *wheels):
        self.pip("install", "--no-index", "--no-deps", *wheels)

    def script(self, code, env=None):
        """Run a program that can import kerneldoctor and tests.support; returns the JSON on its last line."""
        result = run(self.python, "-c", textwrap.dedent(code), env={"PYTHONPATH": ROOT, **(env or {})}, cwd=self.path)
        assert result.returncode == 0, result.stdout + result.stderr
        return json.loads(result.stdout.splitlines()[-1])

    def snapshot(self):
        """Every file and folder of the environment, with a hash of its bytes."""
        return {
            path.relative_to(self.path).as_posix(): path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
            for path in self.path.rglob("*")
            if not path.is_symlink() and path.name != ".lock"
        }
