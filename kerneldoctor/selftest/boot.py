"""Starts a task in the target interpreter, which need not hold kerneldoctor. Run as a script by `runner`."""

import ctypes
import importlib
import importlib.util
import json
import os
import sys

MARK = "\x1ekerneldoctor "
_SET_PARENT_DEATH_SIGNAL = 1


def main() -> None:
    """Lend this package to the interpreter, and run the task that the first argument names."""
    if sys.platform == "linux":  # die with the app, which has no chance to stop this child if it is killed
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, 9)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash here is an answer, not an accident
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(here)]
    # Only this package is lent: the folder around it may hold another environment's libraries.
    spec = importlib.util.spec_from_file_location("kerneldoctor", os.path.join(os.path.dirname(here), "__init__.py"))
    assert spec and spec.loader
    sys.modules["kerneldoctor"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)

    def emit(event: object) -> None:
        os.write(1, f"\n{MARK}{json.dumps(event)}\n".encode())

    module, _, function = sys.argv[1].partition(":")
    getattr(importlib.import_module(f"kerneldoctor.{module}"), function)(json.load(sys.stdin), emit)
    os._exit(0)  # tearing torch down takes longer than some tasks


if __name__ == "__main__":
    main()
