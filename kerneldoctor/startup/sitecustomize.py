"""The start of a program under `kerneldoctor run`. Python imports it by itself, so `__main__` is the program's own.

It imports next to nothing, since the program's folder may hold modules that are named like the standard library's.
"""

from __future__ import annotations

import atexit
import builtins
import marshal
import os
import sys
from importlib import import_module, machinery

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PRIVATE = "_kerneldoctor"
# kerneldoctor and what it imports inside an app.
_LENT = "kerneldoctor certifi charset_normalizer filelock idna packaging pip platformdirs requests tomli urllib3"


class _Lender:
    """Imports kerneldoctor and its dependencies as `_kerneldoctor.NAME`, apart from the program's own packages."""

    def __init__(self, folders: list[str], launcher: str) -> None:
        self._names = set(_LENT.split())
        package = sys.modules[_PRIVATE] = type(sys)(_PRIVATE)
        vars(package).update(__path__=folders, launcher=launcher)
        private = {**vars(builtins), "__import__": self._import}

        class Loader(machinery.SourceFileLoader):
            def exec_module(self, module: Any) -> None:
                module.__builtins__ = private
                super().exec_module(module)
                bundle = os.path.join(os.path.dirname(self.path), "cacert.pem")
                if self.name == f"{_PRIVATE}.certifi" and os.path.exists(bundle):  # it looks for that by its own name
                    module.where = lambda: bundle

        self._loader = Loader

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Source files only: compiled ones are for another Python, and import by the usual names."""
        for folder in path if name.startswith(f"{_PRIVATE}.") else ():
            spec = machinery.FileFinder(folder, (self._loader, [".py"])).find_spec(name)
            if spec and spec.loader:
                return spec
        return None

    def _import(self, name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        if not level and top in self._names:
            try:
                package = import_module(f"{_PRIVATE}.{top}")
            except Exception:  # ours is absent, or needs a later Python, so the program's has to do
                self._names.discard(top)
            else:
                module = __import__(f"{_PRIVATE}.{name}", fromlist=fromlist)
                return module if fromlist else package
        return __import__(name, scope, local, fromlist, level)


class _Imports:
    """Calls a function once the program has imported a module."""

    def __init__(self) -> None:
        self._waiting: dict[str, Callable[[Any], None]] = {}

    def after(self, name: str, function: Callable[[Any], None]) -> None:
        if name in sys.modules:
            function(sys.modules[name])
        else:
            self._waiting[name] = function

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._waiting:
            return None
        finders = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Watched(spec.loader, self._waiting)  # type: ignore[assignment]
        return spec


class _Watched:
    def __init__(self, loader: Any, waiting: dict[str, Callable[[Any], None]]) -> None:
        self._loader, self._waiting = loader, waiting

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name, module.__spec__.loader, module.__loader__ = module.__spec__.name, self._loader, self._loader
        try:
            self._loader.exec_module(module)
        except BaseException as exc:
            exc.__traceback__ = exc.__traceback__ and exc.__traceback__.tb_next  # without this frame
            raise
        if function := self._waiting.pop(name, None):
            function(module)


class _Process:
    """The program, or a worker that its multiprocessing started."""

    def __init__(self, given: dict[str, Any], *, is_worker: bool) -> None:
        self._given, self._pid = given, None if is_worker else os.getpid()
        self._run: Any = None
        self._why = "the program did not import torch"
        self._imports = _Imports()
        sys.meta_path[:0] = [self._imports, _Lender(given["folders"], given["launcher"])]
        atexit.register(self._finish)  # the first, so it runs last
        self._imports.after("multiprocessing.spawn", self._follow_workers)
        self._imports.after("torch", self._start)

    def _start(self, torch: Any) -> None:
        from importlib.util import find_spec

        try:
            if sys.version_info < (3, 10):  # noqa: UP036
                raise RuntimeError("it needs Python 3.10 or later")
            # A program that can import kerneldoctor must share one copy with us.
            own = getattr(find_spec("kerneldoctor"), "origin", None)
            shared = own and os.path.exists(os.path.join(os.path.dirname(own), "running.py"))
            running = import_module("kerneldoctor.running" if shared else f"{_PRIVATE}.kerneldoctor.running")
            self._run = running.Run(self._given["options"], self._imports.after)
            if own and not shared:
                self._imports.after("kerneldoctor", self._run.stop)
        except Exception as exc:
            self._why = f"kerneldoctor failed: {type(exc).__name__}: {exc}"

    def _follow_workers(self, spawn: Any) -> None:
        """A spawned worker unpickles this data first of all, and ignores a key that it does not know."""
        prepare = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: {**prepare(name), _PRIVATE: self}

    def __reduce__(self) -> tuple[Any, ...]:
        import runpy

        return runpy.run_path, (__file__, {"GIVEN": self._given}, "worker")

    def _finish(self) -> None:
        is_main = self._pid == os.getpid()
        try:
            text = self._run.finish(is_main) if self._run else is_main and f"nothing was served, since {self._why}"
            if text and sys.__stderr__:
                print(f"kerneldoctor: {text}", file=sys.__stderr__, flush=True)
        except (OSError, ValueError):  # the program has closed it
            pass


def _begin() -> None:
    """Leave the variables and the import path as they would be under `python`."""
    given = marshal.loads(bytes.fromhex(os.environ.pop("_KERNELDOCTOR_RUN")))
    os.environ.pop("PYTHONPATH", None)
    os.environ.update(given["variables"])
    here = os.path.normcase(os.path.dirname(os.path.abspath(__file__)))
    sys.path[:] = [entry for entry in sys.path if os.path.normcase(entry) != here]
    _Process(given, is_worker=False)


if __name__ == "worker":
    _Process(globals()["GIVEN"], is_worker=True)
elif __name__ == "sitecustomize":
    _begin()
    del sys.modules[__name__]
    __import__(__name__)  # the environment's own; site expects the ImportError if there is none
elif __name__ == "__main__":  # an embedded Python, which ignores PYTHONPATH
    import runpy

    _begin()
    del sys.argv[0]
    if sys.argv[0] == "-m":
        runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
