"""The interpreter to work on, which need hold neither kerneldoctor nor pip."""

from __future__ import annotations

import contextlib
import glob
import importlib.util
import json
import os
import pkgutil
import re
import site
import sys
from typing import NamedTuple

from kerneldoctor.core import child
from kerneldoctor.core.environment import Python
from kerneldoctor.core.errors import bad_input
from kerneldoctor.core.serial import from_json
from kerneldoctor.core.settings import StrPath
from kerneldoctor.core.storage import real_paths
from kerneldoctor.core.versions import numbers
from kerneldoctor.probe import comfyui, self_report
from kerneldoctor.probe.site import read_text

STATE = ".kerneldoctor"
JOURNAL = "journal.json"
_ANSWER_PREFIX = "kerneldoctor-interpreter "
# Under `run`, where this is a lent copy: what starts the kerneldoctor that lent it.
_LENDER: str | None = vars(sys.modules[__name__.partition(".")[0]]).get("launcher")
_LEGACY_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


class Interpreter(NamedTuple):
    """What a Python says about itself. `foreign` is set when kerneldoctor was started from another one."""

    executable: str
    version: str
    abi: str
    platform: str
    glibc: str | None
    prefix: str
    base_prefix: str
    path: tuple[str, ...]
    site: str
    purelib: str
    user_site: str | None
    include: str
    stdlib: str
    foreign: bool = False

    @property
    def is_venv(self) -> bool:
        """False for a conda environment, which has its own Python."""
        return self.prefix != self.base_prefix


class Layout(NamedTuple):
    """One place to install to. All its paths are real ones, with no links."""

    root: str  # the environment, or the user's base folder
    site: str
    state: str  # on the same file system as `site`, so that a rename can move files between them
    user: bool = False

    @property
    def journal(self) -> str:
        """This file exists only while a swap is unfinished."""
        return os.path.join(self.state, JOURNAL)

    @property
    def lock(self) -> str:
        """In a venv, this is the file that uv locks too."""
        return os.path.join(os.path.dirname(self.state), ".lock")

    def relative(self, path: str) -> str:
        """The path as a journal names it: from the root, or in full where a link leads to another drive."""
        try:
            return os.path.relpath(path, self.root)
        except ValueError:
            return path


def layouts(interpreter: Interpreter) -> list[Layout]:
    """Every place that an install for this interpreter may have used, best first."""
    places = [(interpreter.prefix, interpreter.site, False)]
    if interpreter.user_site and not interpreter.is_venv:
        places.append((os.path.dirname(interpreter.user_site), interpreter.user_site, True))
    found = []
    for root, folder, user in places:
        root, folder = os.path.realpath(root), os.path.realpath(folder)
        found += [Layout(root, folder, os.path.join(home, STATE), user) for home in (root, folder)]
    return found


def running() -> Interpreter:
    """This process's interpreter, with its import path as it is now."""
    return from_json(Interpreter, {**self_report.report(), "executable": _this_python(), "foreign": bool(_LENDER)})


def _this_python() -> str:
    """As commands name it. Those of a frozen app are for the Python that it is built with."""
    return child.own_python() or Python().executable


def find(given: StrPath | None, *, needed: bool = True) -> Interpreter:
    """The one named, else that of the app whose folder this is, else under pipx or uvx the user's, else this.

    Raises UsageError where one is `needed`, and there is only the tool's own.
    """
    given = _named(given, needed)
    if given is not None:
        return _ask(_executable(os.fspath(given)), os.fspath(given))
    this = running()
    if this.user_site and _is_embedded(this.executable):  # this process sees more than the app does
        return _ask(this.executable, this.executable)._replace(foreign=False)
    # An app's path starts with its own folder, most likely the current one, and not with this script's.
    return this._replace(path=("", *this.path))


def program(given: str | None) -> str:
    """The executable of the one that `find` gives, without starting it."""
    named = _named(given, needed=True)
    return _this_python() if named is None else _executable(os.fspath(named))


def _named(given: StrPath | None, needed: bool) -> StrPath | None:
    if given is None:
        given = _of_app_here(needed=needed)
    if given is None and _is_tool_environment():
        given = _of_user()
        if given is None and needed and importlib.util.find_spec("torch") is None:
            fix = "Name the Python or venv that runs your models with --python PATH, or activate it."
            raise bad_input("kerneldoctor runs in a tool's own environment, and found no project's here", fix)
    return given


def _of_app_here(*, needed: bool) -> str | None:
    install = comfyui.here()
    if needed and install and install.kind == "desktop" and not install.environments:  # it never runs on another
        fix = "Name its .venv folder with --python PATH. After a migration that is in the old app's folder."
        raise bad_input(f"the Python of the Comfy Desktop in {install.folder!r} was not found", fix)
    if install is None or not install.environments or os.path.realpath(sys.prefix) in real_paths(install.environments):
        return None
    return install.environments[0] if _is_ours(install.environments[0]) else None


def _is_ours(environment: str) -> bool:
    """It is about to be run unasked, so it must not be one that another user left in a shared folder."""
    if sys.platform != "win32":
        return os.lstat(environment).st_uid in (0, os.geteuid())
    return True


def _of_user() -> str | None:
    """The activated environment, else the project's. conda's base comes last, as most shells activate it unasked."""
    conda = os.environ.get("CONDA_PREFIX") or None
    chosen = None if os.environ.get("CONDA_DEFAULT_ENV") == "base" else conda
    return os.environ.get("VIRTUAL_ENV") or chosen or _of_project() or conda


def _of_project() -> str | None:
    """The nearest venv in or above the current folder, up to the project's root."""
    from pathlib import Path

    named = os.environ.get("UV_PROJECT_ENVIRONMENT")
    with contextlib.suppress(OSError):
        for folder in (Path.cwd(), *Path.cwd().parents):
            for environment in (folder / name for name in ([named] if named else [".venv", "venv"])):
                if (environment / "pyvenv.cfg").is_file() and _is_ours(str(environment)):
                    return str(environment)
            if (folder / "uv.lock").exists() or (folder / ".git").exists():
                break
    return None


def _is_embedded(executable: str) -> bool:
    return bool(glob.glob("python3*._pth", root_dir=os.path.dirname(executable)))


def flags(executable: str) -> tuple[str, ...]:
    """ComfyUI starts an embedded Python with -s, which hides the user's site."""
    return ("-s",) if _is_embedded(executable) else ()


def _is_in_user_site() -> bool:
    return bool(site.ENABLE_USER_SITE and site.USER_SITE and __file__.startswith(site.USER_SITE + os.sep))


def _is_tool_environment() -> bool:
    receipts = ("pipx_metadata.json", "uv-receipt.toml")
    in_uv_cache = re.search(r"[\\/](archive|environments)-v\d+[\\/]", os.path.realpath(sys.prefix))
    return bool(in_uv_cache) or any(os.path.exists(os.path.join(sys.prefix, name)) for name in receipts)


def _executable(given: str) -> str:
    import shutil

    path = os.path.expanduser(given)
    if os.path.isdir(path):
        found = (
            comfyui.python_in(path) or _of_app(os.path.abspath(path)) or comfyui.python_in(os.path.join(path, ".venv"))
        )
    else:
        found = path if os.path.isfile(path) else shutil.which(path)
    if not found:
        raise bad_input(f"there is no Python at {given!r}")
    return os.path.abspath(found)  # not realpath: a venv's Python is a link, and its place is what makes the venv


def _of_app(folder: str) -> str | None:
    install = comfyui.named(folder)
    if install and not install.environments:
        fix = "Activate the environment that runs it, then run kerneldoctor in that folder, without --python."
        raise bad_input(f"the ComfyUI in {install.folder!r} has no Python in or beside it", fix)
    return comfyui.python_in(install.environments[0]) if install else None


def _ask(executable: str, given: str) -> Interpreter:
    source = (pkgutil.get_data("kerneldoctor.probe", "self_report.py") or b"").decode()
    # The current folder stays off the path while the script imports, so nothing in it runs.
    program = (
        "import sys; here = [p for p in sys.path if not p]; sys.path[:] = [p for p in sys.path if p]\n"
        f"exec({source!r})\nimport json; facts = report(); facts['path'][:0] = here\n"
        f"print('\\n{_ANSWER_PREFIX}' + json.dumps(facts))"
    )
    try:
        result = child.run([executable, *flags(executable), "-B", "-c", program], timeout=20)
    except OSError as exc:
        raise bad_input(f"{given!r} is not a Python that can be run: {exc.strerror}") from exc
    try:
        answer = json.loads(result.stdout.rpartition(f"\n{_ANSWER_PREFIX}")[2].partition("\n")[0])
        interpreter = from_json(Interpreter, answer)._replace(foreign=True)
    except ValueError as exc:
        why = result.failure if result.status else "did not answer as one"
        raise bad_input(f"{given!r} is not a working Python: it {why}") from exc
    if numbers(interpreter.version) < (3, 10):
        raise bad_input(f"{given!r} is Python {interpreter.version}; kerneldoctor needs 3.10 or later")
    return interpreter


def describe(interpreter: Interpreter, *, has_pip: bool) -> Python:
    """The facts that rules and reports use: platform, wheel tags, and how to write commands for it."""
    system, _, rest = interpreter.platform.partition("-")
    machine = rest.rpartition("-")[2]
    os_name = {"win": "windows", "win32": "windows", "macosx": "macos"}.get(system, system)
    return Python(
        executable=interpreter.executable,
        version=interpreter.version,
        os=os_name,
        machine={"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine),
        glibc=interpreter.glibc,
        abi=interpreter.abi,
        platforms=_platforms(interpreter, system, machine),
        installer=_installer(interpreter),
        has_pip=has_pip,
        shell="cmd" if os_name == "windows" else "posix",
        launcher=_LENDER or launcher(),
        foreign=interpreter.foreign,
        launcher_flags=() if _is_in_user_site() else flags(_this_python()),
    )


def _platforms(interpreter: Interpreter, system: str, machine: str) -> tuple[str, ...]:
    if system == "macosx":
        from packaging.tags import mac_platforms

        major, minor = numbers(interpreter.platform.split("-")[1], 2)
        return tuple(mac_platforms((major, minor), machine))
    tags = []
    if interpreter.glibc:
        for minor in range(numbers(interpreter.glibc)[1], 4, -1):
            tags.append(f"manylinux_2_{minor}_{machine}")
            if minor in _LEGACY_MANYLINUX:
                tags.append(f"{_LEGACY_MANYLINUX[minor]}_{machine}")
    elif system == "linux":
        tags = [f"musllinux_1_2_{machine}", f"musllinux_1_1_{machine}"]
    return (*tags, re.sub("[-.]", "_", interpreter.platform))


def _installer(interpreter: Interpreter) -> str:
    if _is_embedded(interpreter.executable):
        return "embedded"
    if os.path.isdir(os.path.join(interpreter.prefix, "conda-meta")):
        return "conda"
    return "uv" if re.search(r"(?m)^uv\s*=", read_text(os.path.join(interpreter.prefix, "pyvenv.cfg"))) else "pip"


def launcher() -> str:
    """The bare command when that starts this very installation, else this interpreter's path."""
    script = "kerneldoctor.exe" if sys.platform == "win32" else "kerneldoctor"
    found = next(filter(os.path.isfile, (os.path.join(folder, script) for folder in os.get_exec_path())), None)
    if found is None:
        return _this_python()
    started_by_it = real_paths(sys.argv[:1]) == real_paths([found])
    if started_by_it or os.path.realpath(found).startswith(os.path.realpath(sys.prefix) + os.sep):
        return "kerneldoctor"
    return _this_python()
