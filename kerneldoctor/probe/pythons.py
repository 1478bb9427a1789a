"""The folders in which a Windows machine may have another Python. Nothing is run to find them."""

from __future__ import annotations

import contextlib
import glob
import os
import sys
from collections.abc import Iterator

from kerneldoctor.system.watch import real_paths

# A variable, and where below its folder an installer puts each Python.
_USUAL_PLACES = (
    ("LOCALAPPDATA", "Programs/Python/*"),  # python.org's installer, for one user
    ("PROGRAMFILES", "Python3*"),  # and for all
    ("LOCALAPPDATA", "Python/*"),  # the Python install manager
    ("SYSTEMDRIVE", "Python3*"),  # Chocolatey
    ("UV_PYTHON_INSTALL_DIR", "*"),
    ("APPDATA", "uv/python/*"),
    ("APPDATA", "uv/data/python/*"),
)


def folders() -> list[str]:
    """The one that runs kerneldoctor, PATH, the registry's, and the usual places. Any of them may hold no Python."""
    return real_paths([sys.base_prefix, *filter(None, os.get_exec_path()), *_registered(), *_usual()])


def _usual() -> Iterator[str]:
    for variable, pattern in _USUAL_PLACES:
        parent = os.environ.get(variable)
        if parent:
            yield from sorted(glob.glob(f"{glob.escape(parent)}/{pattern}"))


def _registered() -> list[str]:
    """PEP 514: Software/Python/COMPANY/TAG/InstallPath."""
    found: list[str] = []
    if sys.platform == "win32":
        import winreg

        def children(hive: int, path: str) -> Iterator[str]:
            with contextlib.suppress(OSError), winreg.OpenKey(hive, path) as key:
                for index in range(winreg.QueryInfoKey(key)[0]):
                    yield f"{path}\\{winreg.EnumKey(key, index)}"

        for hive in (winreg.HKEY_CURRENT_USER, winreg.HKEY_LOCAL_MACHINE):
            for company in children(hive, r"Software\Python"):
                for tag in children(hive, company):
                    with contextlib.suppress(OSError):
                        found.append(winreg.QueryValue(hive, rf"{tag}\InstallPath"))
    return [folder for folder in found if folder]
