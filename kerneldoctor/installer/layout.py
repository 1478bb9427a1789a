"""Where an install goes, and where its journal, staging folder and backups live."""

from __future__ import annotations

import os
from typing import NamedTuple

from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.model.settings import is_true
from kerneldoctor.probe.interpreter import Interpreter

STATE = ".kerneldoctor"
JOURNAL = "journal.json"


class Layout(NamedTuple):
    root: str  # the environment, or the user's base folder
    site: str
    state: str  # on the same file system as `site`, so that a rename can move files between them
    user: bool = False

    @property
    def journal(self) -> str:
        return os.path.join(self.state, JOURNAL)

    @property
    def lock(self) -> str:
        """In a venv, this is the file that uv locks too."""
        return os.path.join(os.path.dirname(self.state), ".lock")


def layouts(interpreter: Interpreter) -> list[Layout]:
    """Every place that an install for this interpreter may have used, best first."""
    places = [(interpreter.prefix, interpreter.site, False)]
    if interpreter.user_site and not interpreter.is_venv:
        places.append((os.path.dirname(interpreter.user_site), interpreter.user_site, True))
    real = [(os.path.realpath(root), os.path.realpath(site), user) for root, site, user in places]
    return [Layout(root, site, os.path.join(home, STATE), user) for root, site, user in real for home in (root, site)]


def journal_paths(interpreter: Interpreter) -> list[str]:
    return [layout.journal for layout in layouts(interpreter)]


def writable_layout(interpreter: Interpreter) -> Layout:
    """Like pip: the environment itself, else the user's own site. Raises a refusal where neither will do."""
    venv = "Make a virtual environment (python -m venv .venv), and install torch and the kernel there."
    managed = not interpreter.is_venv and os.path.exists(os.path.join(interpreter.stdlib, "EXTERNALLY-MANAGED"))
    if managed and not is_true(os.environ.get("PIP_BREAK_SYSTEM_PACKAGES")):
        message = f"{interpreter.executable} is externally managed: its packages belong to the system"
        raise KernelDoctorError("install-refused", message, venv)
    if interpreter.is_venv and not os.path.isdir(interpreter.site):
        raise KernelDoctorError("install-refused", f"{interpreter.site} no longer exists", venv)
    for layout in layouts(interpreter):
        site, home = _nearest(layout.site), _nearest(os.path.dirname(layout.state))
        if os.access(site, os.W_OK) and os.access(home, os.W_OK) and _mount(site) == _mount(home):
            return layout
    raise KernelDoctorError("install-refused", f"{interpreter.site} is read-only", "Install where it is writable.")


def _nearest(path: str) -> str:
    while not os.path.exists(path) and os.path.dirname(path) != path:
        path = os.path.dirname(path)
    return path


def _mount(path: str) -> str:
    while not os.path.ismount(path) and os.path.dirname(path) != path:
        path = os.path.dirname(path)
    return path
