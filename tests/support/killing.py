"""Kills an install at a chosen moment, and says what state that left."""

import contextlib
import os
import signal
import subprocess
import sys

from tests.support import wheels
from tests.support.envs import ON_WINDOWS, ROOT, run

# Dies, with its whole process group, just before its Nth change to a name in the environment.
_SUICIDAL = """
import os, runpy, signal, sys
root, left = os.environ["KILL_UNDER"], [int(os.environ["KILL_BEFORE"])]
def hook(event, args):
    if event == "os.rename" and str(args[0]).startswith(root):
        left[0] -= 1
        if left[0] == 0 and sys.platform == "win32":
            os.kill(os.getpid(), 9)
        elif left[0] == 0:
            os.killpg(0, signal.SIGKILL)
sys.addaudithook(hook)
runpy.run_module("kerneldoctor", run_name="__main__")
"""
_LOOK = """
import importlib, sys
try:
    import sageattention
except ModuleNotFoundError as exc:
    assert exc.name == "sageattention", exc
    print("absent")
else:
    import sage_support
    parts = [importlib.import_module(f"sageattention.part{n}") for n in range(20)]
    print(*{module.VERSION for module in (sageattention, sage_support, *parts)})
"""


def versioned_wheel(folder, version, then=""):
    """Several top-level entries and a script, every file stamped with its version."""
    files = {f"sageattention/part{n}.py": f"VERSION = {version!r}" for n in range(20)}
    files |= {"sage_support.py": f"VERSION = {version!r}", f"sageattention/only_in_{version[0]}.py": ""}
    return wheels.light_sage(folder, version, files=files, then=then, scripts="sage-tool = sageattention:sageattn")


def importable_version(venv):
    """ "absent" or one version. Fails if the package imports with mixed or missing files."""
    result = run(venv.python, "-B", "-c", _LOOK)
    assert result.returncode == 0, result.stderr
    (version,) = result.stdout.split()
    return version


def start(venv, *args, before_rename=0):
    command = [sys.executable, "-c", _SUICIDAL, *map(str, args), "--python", venv.python]
    env = {**os.environ, "KILL_UNDER": str(venv.path), "KILL_BEFORE": str(before_rename)}
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, env=env, cwd=ROOT, start_new_session=True, **quiet)


def killed(venv, *args, before_rename=0, after_seconds=None):
    """False if the command finished first."""
    process = start(venv, *args, before_rename=before_rename)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(after_seconds or 120)
    if ON_WINDOWS:
        if process.poll() is None:
            os.kill(process.pid, 9)  # there the number becomes its exit status
        return process.wait() == 9
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    return process.wait() == -signal.SIGKILL


def alive(pid):
    if not ON_WINDOWS:
        return os.path.exists(f"/proc/{pid}/exe")
    import _winapi

    try:
        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
    except OSError:
        return False
    running = _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_TIMEOUT
    _winapi.CloseHandle(handle)
    return running


def contents(venv):
    """The environment apart from kerneldoctor's backups; bytecode holds timestamps, so only its name counts."""
    files = venv.snapshot()
    return {
        path: path.endswith(".pyc") or value for path, value in files.items() if not path.startswith(".kerneldoctor")
    }


def litter(venv):
    """Whatever the state folder holds besides committed installs and their backups."""
    state = venv.path / ".kerneldoctor"
    strays = [path for path in state.glob("*") if not (path / "record.json").exists()]
    return strays + [path for path in state.glob("*/*") if path.name not in ("record.json", "old")]
