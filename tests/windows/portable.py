"""An embedded Python, laid out like ComfyUI's portable build, on a Windows that has long paths switched off."""

import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

from filelock import FileLock

from tests.support.envs import CACHE, ROOT, cli, run
from tests.support.facts import paper_package

FULL_PYTHON = Path(sys.base_prefix)  # has the `include` and `libs` that the embedded one lacks
STEM = f"python{sys.version_info[0]}{sys.version_info[1]}"

# Wine has no MAX_PATH, and Windows may have it switched off, so each Python imposes it on itself.
MAX_PATH = r"""
import os, sys

EVENTS = {"open", "os.listdir", "os.scandir", "os.mkdir", "os.rmdir", "os.remove", "os.rename", "os.utime", "os.chmod"}

def impose(event, args):
    if event in EVENTS:
        for path in args[: 2 if event == "os.rename" else 1]:
            if isinstance(path, (str, os.PathLike)) and not os.fspath(path).startswith("\\\\?\\"):
                if len(os.path.abspath(path)) > (247 if event == "os.mkdir" else 259):
                    raise OSError(None, "The filename or extension is too long", os.fspath(path), 206)

sys.addaudithook(impose)
"""

# For `wheels.light_sage(then=...)`: what triton does when a kernel first runs, short of needing a GPU.
COMPILES = r'''
import pathlib, tempfile
from triton.runtime import build, cache
from triton.windows_utils import find_cuda

_, includes, libraries = find_cuda()
source = pathlib.Path(tempfile.mkdtemp(), "standin.c")
source.write_text("""
#include <Python.h>
#include "cuda.h"
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "standin", NULL, -1, NULL};
PyMODINIT_FUNC PyInit_standin(void) { return PyModule_Create(&module); }
""")
flags = [[]] if "ccflags" in build._build.__code__.co_varnames[: build._build.__code__.co_argcount] else []
built = build._build("standin", str(source), str(source.parent), list(libraries), list(includes), [], *flags)
import importlib.util, shutil
kept = cache.get_cache_manager("ab" * 32).put(pathlib.Path(built).read_bytes(), "standin.pyd")
shutil.rmtree(source.parent)
COMPILED = importlib.util.module_from_spec(importlib.util.spec_from_file_location("standin", kept))
'''


def _standard_library():
    """Bytecode in one archive, as the embedded distribution has it. Built once."""
    archive = CACHE / f"embedded-{sys.hexversion:x}.zip"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{archive}.lock"):
        if not archive.exists():
            left_out = ("test", "site-packages", "idlelib", "tkinter", "turtledemo", "lib2to3", "ensurepip", "venv")
            with zipfile.PyZipFile(archive.with_suffix(".partial"), "w") as packed:
                for entry in (FULL_PYTHON / "Lib").iterdir():
                    if entry.name not in left_out and (entry.suffix == ".py" or (entry / "__init__.py").exists()):
                        packed.writepy(entry)
            archive.with_suffix(".partial").rename(archive)
    return archive


class Portable:
    """`folder` holds ComfyUI and python_embeded, which is `path`. It has a paper torch, and neither pip nor triton."""

    def __init__(self, parent, length, letter):
        tail = Path("ComfyUI_windows_portable", "python_embeded")
        self.folder = Path(parent, f"{letter} ".ljust(length - len(str(parent / tail)) - 1, "x"), tail.parent)
        self.path = self.folder / tail.name
        self.python = self.path / "python.exe"
        self.site = self.path / "Lib" / "site-packages"
        self.site.mkdir(parents=True)
        for file in (FULL_PYTHON / "python.exe", *FULL_PYTHON.glob("*.dll"), *FULL_PYTHON.glob("DLLs/*.*")):
            shutil.copyfile(file, self.path / file.name)
        shutil.copyfile(_standard_library(), self.path / f"{STEM}.zip")
        (self.path / f"{STEM}._pth").write_text(f"../ComfyUI\n{STEM}.zip\n.\nimport site\n")
        (self.site / "sitecustomize.py").write_text(MAX_PATH)
        self.hooks = Path(parent, "hooks")  # for the Python that runs kerneldoctor
        self.hooks.mkdir()
        (self.hooks / "sitecustomize.py").write_text(MAX_PATH)
        self.temp = Path(parent, "temp µ" if in_code_page("µ") else "temp")  # as under a user's name
        self.temp.mkdir()
        self.variables = {"TMP": self.temp, "TEMP": self.temp, "TMPDIR": None, "TRITON_CACHE_DIR": parent / "triton"}
        self._add_comfyui()
        self.claim_torch("2.9.1")

    def _add_comfyui(self):
        (self.folder / "ComfyUI/comfy").mkdir(parents=True)
        (self.folder / "ComfyUI/main.py").touch()
        flags = ("--use-pytorch-cross-attention", "--use-sage-attention", "--use-flash-attention")
        lines = [f'attn_group.add_argument("{flag}", action="store_true")\n' for flag in flags]
        (self.folder / "ComfyUI/comfy/cli_args.py").write_text("".join(lines))
        launcher = ".\\python_embeded\\python.exe -s ComfyUI\\main.py --windows-standalone-build\npause\n"
        (self.folder / "run_nvidia_gpu.bat").write_text(launcher)

    def claim_torch(self, version):
        """Put a paper torch of this release in the place of any other."""
        for folder in self.site.glob("torch*"):
            shutil.rmtree(folder)
        (self.site / "torch").mkdir()
        (self.site / "torch/__init__.py").touch()
        (self.site / "torch/version.py").write_text(f"__version__ = '{version}+cu128'\ncuda = '12.8'\nhip = None\n")
        paper_package(self.site, "torch", f"{version}+cu128")

    def add_headers(self):
        for name in ("include", "libs"):
            shutil.copytree(FULL_PYTHON / name, self.path / name, dirs_exist_ok=True)

    def cli(self, *args, env=None, **options):
        """kerneldoctor, working on this Python for an assumed RTX 3090."""
        env = {"PYTHONPATH": f"{ROOT}{os.pathsep}{self.hooks}", "KERNELDOCTOR_GPU": "sm_86", **(env or {})}
        return cli(*args, "--python", self.python, env={**self.variables, **env}, **options)

    def run(self, code, env=None):
        """A program, started as ComfyUI is."""
        return run(self.python, "-s", "-B", "-c", code, env={**self.variables, **(env or {})}, errors="replace")

    def snapshot(self):
        """Every file and folder apart from the lock, with a hash of its bytes."""
        return {
            str(path.relative_to(self.folder)): path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
            for path in self.folder.rglob("*")
            if path.name != ".lock"
        }


@contextlib.contextmanager
def portable(length=90, letter=None):
    """One whose `path` has this many characters, a space and a non-Latin letter.

    By default that is a letter of this Windows' code page: triton's TinyCC can open no path with any other.
    """
    letter = letter or next(letter for letter in "李Жλµ" if in_code_page(letter))
    # pytest's tmp_path is too long, and holds the user's name.
    with tempfile.TemporaryDirectory(prefix="", dir=os.environ["PUBLIC"], ignore_cleanup_errors=True) as parent:
        yield Portable(Path(parent).resolve(), length, letter)


def in_code_page(text):
    return text.encode("mbcs", "replace").decode("mbcs") == text
