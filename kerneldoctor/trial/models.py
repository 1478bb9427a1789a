"""In the child: import an app's models, as the app does when it starts."""

from __future__ import annotations

import faulthandler
import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

import torch  # noqa: F401  # a torch that does not import is no neighbour's fault, so it fails before any step

from kerneldoctor.model.text import shorten
from kerneldoctor.trial.blame import causes, files_behind

if TYPE_CHECKING:
    from kerneldoctor.trial.launch import Emit


def main(payload: dict[str, Any], emit: Emit) -> None:
    """Ends at the first failure, which leaves modules half imported."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash here is an answer, not an accident
    faulthandler.enable()  # a binary for another torch may crash, and then only this tells whose it was
    for name in payload["hidden"]:
        sys.modules[name] = None  # type: ignore[assignment]  # makes it look absent
    emit({"path": sys.path})
    for name in payload["names"]:
        module, _, model = name.partition(":")
        if importlib.util.find_spec(module.partition(".")[0]) is None:
            continue
        emit({"doing": f"importing {module}'s {model}" if model else f"importing {module}"})
        try:
            _import(module, model)
        except (Exception, SystemExit) as exc:
            emit(_failure(exc))
            return
    emit({"passed": True})


def _import(module: str, model: str) -> None:
    loaded = importlib.import_module(module)
    if model in dir(loaded):  # an old release may not have it yet
        getattr(loaded, model)


def _failure(exc: BaseException) -> dict[str, Any]:
    first = causes(exc)[0]  # lazy imports wrap whatever went wrong in errors of their own
    return {
        "error": f"{type(first).__name__}: {shorten(str(first))}",
        "files": files_behind(exc),
        "absent": isinstance(first, ModuleNotFoundError),
    }
