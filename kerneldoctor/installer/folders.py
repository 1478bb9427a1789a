"""Stages plain folders of files, such as Python's headers, that belong to no distribution."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping

from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.installer.layout import Layout, inside, resolved


def stage_folders(layout: Layout, folders: Mapping[str, str], staged_root: str, preview_root: str) -> dict[str, str]:
    """Copy what each live folder lacks to below `staged_root`. Returns, for each, a copy of how it will then look."""
    previews = {}
    for given, ready in folders.items():
        live = resolved(given)
        if not inside(live, layout.root):
            message = f"{given} lies outside {layout.root}, where this install goes"
            raise KernelDoctorError("install-refused", message, "Run it as a user who may write to that folder.")
        name = os.path.relpath(live, layout.root)
        preview = os.path.join(preview_root, name)
        for file in _files(ready):
            if not os.path.lexists(os.path.join(live, file)):
                _copy(ready, os.path.join(staged_root, name), file)
                _copy(ready, preview, file)
        if os.path.isdir(live):
            for file in _files(live):
                _copy(live, preview, file)
        previews[live] = preview
    return previews


def _files(folder: str) -> list[str]:
    """By their paths within the folder. Raises where a part of it cannot be listed."""

    def fail(exc: OSError) -> None:
        raise exc

    paths = [os.path.join(parent, name) for parent, _, names in os.walk(folder, onerror=fail) for name in names]
    return [os.path.relpath(path, folder) for path in paths if os.path.isfile(path)]


def _copy(source_folder: str, target_folder: str, file: str) -> None:
    target = os.path.join(target_folder, file)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    shutil.copyfile(os.path.join(source_folder, file), target)  # not its mode: Windows cannot delete a read-only file
