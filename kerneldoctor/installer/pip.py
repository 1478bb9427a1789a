"""The user's own index, reached only through pip, so that its configuration and credentials apply as they are."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import re
import sys
import tempfile
import time
from urllib.parse import unquote

from kerneldoctor.core import child, deadline
from kerneldoctor.core.environment import Python
from kerneldoctor.core.errors import KernelDoctorError, UsageError
from kerneldoctor.core.plan import Progress
from kerneldoctor.core.settings import network_timeout
from kerneldoctor.core.text import conceal, redact, shorten
from kerneldoctor.core.versions import numbers, older
from kerneldoctor.installer.sources import lacks_project
from kerneldoctor.installer.wheels import check_size
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.site import read_text
from kerneldoctor.rules.requirements import version as parse

_FIX = "Check your network and pip's index settings (pip config list), then try again."

# `-m pip` would run a pip.py in the working folder, and `-P` needs Python 3.11.
_RUN_PIP = (
    "-c",
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_module('pip', run_name='__main__', alter_sys=True)",
)


def pip_command(machine: Machine) -> list[str]:
    """The target's own pip if it is recent enough, else the one beside kerneldoctor."""
    if child.own_python() is None:
        child.check_can_spawn()
    if not machine.is_here:
        return [sys.executable, "-B", *_RUN_PIP]
    target, version = machine.interpreter.executable, machine.installed_version("pip")
    is_recent = bool(version) and not older(version, "22.3")
    if machine.env.python.installer == "embedded":
        # Its app starts it with -s, which `pip --python` would not pass on to the script that it runs there.
        runner = _pip_runner()
        if is_recent:
            return [target, "-s", "-B", *_RUN_PIP]
        if runner:
            return [target, "-s", "-B", runner]
    if target == sys.executable and not version and (runner := _pip_runner()):  # one that `run` lent
        return [target, "-B", runner]
    if target == sys.executable or is_recent:
        return [target, "-B", *_RUN_PIP]
    return [sys.executable, "-B", *_RUN_PIP, "--python", target]


def _pip_runner() -> str | None:
    """The script with which the pip beside kerneldoctor runs in another interpreter."""
    try:
        import pip
    except ImportError:
        return None
    path = os.path.join(os.path.dirname(pip.__file__ or ""), "__pip-runner__.py")
    return path if os.path.exists(path) else None


def _as_target(python: Python) -> list[str]:
    """The options with which pip chooses wheels for another interpreter than the one that runs it."""
    version = ".".join(map(str, numbers(python.version)))
    platforms = [f"--platform={platform}" for platform in python.platforms]
    return ["--implementation=cp", f"--python-version={version}", f"--abi={python.abi}", *platforms]


class PipIndex:
    """The index that pip is configured with, or `mirror` in its place."""

    def __init__(self, machine: Machine, mirror: str) -> None:
        self._pip = pip_command(machine)
        self._env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", "PIP_QUIET": "0", "PIP_REQUIRE_HASHES": "0"}
        self._options = ["--only-binary", ":all:", "--no-input", "--disable-pip-version-check", "--retries", "1"]
        if not machine.is_here:
            self._options += _as_target(machine.env.python)
        if mirror:  # through the environment, where its password is not on show in the process list
            self._env["PIP_INDEX_URL"] = mirror
        if "KERNELDOCTOR_TIMEOUT" in os.environ:
            self._options += ["--timeout", str(network_timeout())]

    def _run(self, *args: str, dest: str = "", progress: Progress | None = None) -> tuple[child.Result, str]:
        """Only pip's log tells an index that is down from one that lacks the project. Raises where pip is too slow."""
        with tempfile.TemporaryDirectory(prefix="kerneldoctor-", ignore_cleanup_errors=True) as folder:
            log = os.path.join(folder, "pip.log")
            watch = _Download(folder, dest, progress)
            with child.Child([*self._pip, *args, *self._options, "--log", log], {**self._env, "TMPDIR": folder}) as pip:
                result = pip.finish(timeout=math.inf, on_line=watch.hear, on_tick=watch.poll)
            if result.status == 0:
                watch.finish()
            text = read_text(log)
        # pip's configuration is pip's to read, so its addresses are learnt from the log.
        for line in re.findall(r"(?m)(?:Looking in \w+:|Getting page|Could not fetch URL) (.+)$", text):
            for url in re.findall(r"https?://\S+(?<![,:])", line):
                conceal(url)
        return result, text

    def versions(self, name: str) -> tuple[list[str], KernelDoctorError | None]:
        """The versions that have a wheel for this interpreter, and the failure of any index that did not answer."""
        try:
            result, log = self._run("index", "versions", name, "--pre")
        except UsageError:
            raise
        except KernelDoctorError as exc:
            return [], exc
        match = re.search(r"(?m)^Available versions: (.+)$", result.stdout)
        failed = re.findall(r"Could not fetch URL (https?://\S+): (.+?)(?: - skipping)?\n", log)
        failed = [(url, why) for url, why in failed if not (why[:3].isdecimal() and lacks_project(url, int(why[:3])))]
        failed += re.findall(r"Skipping page (https?://\S+) because (.+?)\. ", log)
        problem = None
        if failed:
            why = re.sub(r"^.*\(Caused by |<[^>]*>[:,]? ?", "", failed[0][1])
            problem = _unreachable(f"{redact(failed[0][0])} did not answer: {shorten(why, 160)}")
        elif not match and "No matching distribution" not in result.stderr:
            problem = _unreachable(f"pip {result.failure}")
        versions = match[1].strip().split(", ") if match else []
        # An older pip lists source releases here in spite of --only-binary; its log tells them apart.
        links = re.findall(r"(?m)Found link (\S+) .*?version: (\S+)$", log)
        wheels = {parse(version) for url, version in links if ".whl" in url}
        if links:
            versions = [text for text in versions if parse(text) in wheels]
        # As in pip itself, pre-releases count only for a project that has nothing else.
        return [text for text in versions if not parse(text).is_prerelease] or versions, problem

    def download(self, name: str, version: str, folder: str, progress: Progress) -> tuple[str, str, bool]:
        """The file, its URL, and whether the index had a hash for pip to check it against."""
        args = ["download", "--no-deps", "--dest", folder, f"{name}==={version}"]
        result, log = self._run(*args, dest=folder, progress=progress)
        files = os.listdir(folder)
        if result.status or len(files) != 1:
            if re.search("DO NOT MATCH THE HASHES|is invalid|inconsistent version|invalid metadata", log):
                raise KernelDoctorError(
                    "bad-wheel", "pip refused it: it was cut short, or is not the file that is listed"
                )
            if re.search("ResolutionImpossible|conflicting dependencies", log):
                raise KernelDoctorError("dependency-conflict", "a constraint in your pip configuration rules it out")
            raise _unreachable(f"pip {result.failure}")
        url = _url_in_log(log, files[0])
        # The log shows the hash in an HTML page's link, and nothing of a JSON page, which always has one.
        unhashed = re.search(r"Fetched page http\S+ as \S*html", log) and f"{url}#" not in log
        conceal(url, listed=True)
        return os.path.join(folder, files[0]), redact(url), not unhashed


class _Download:
    """Follows pip, by the size that it announces and the files that grow, and stops it at the limits."""

    def __init__(self, temporary: str, dest: str, progress: Progress | None) -> None:
        self._temporary, self._dest, self._progress = temporary, dest, progress
        self._timeout, self._started = network_timeout(), time.monotonic()
        self._speed: deadline.Pace | None = None  # until a file appears
        self._sizes: dict[str, int] = {}
        self._announced: tuple[str, int] | None = None

    def hear(self, line: str) -> bool:
        match = re.search(r"Downloading (\S+\.whl) \((\d{1,9}\.?\d?) ([kM])B\)", line)
        if match:
            size = float(match[2]) * (1e6 if match[3] == "M" else 1e3)
            self._announced = unquote(match[1].rpartition("/")[2]), round(size)
        return False

    def poll(self) -> None:
        paths = glob.glob(os.path.join(glob.escape(self._temporary), "pip-unpack-*", "*"))
        if self._dest:
            paths += glob.glob(os.path.join(glob.escape(self._dest), "*"))
        for path in paths:
            with contextlib.suppress(OSError):  # pip may have just moved it
                self._sizes[path] = os.path.getsize(path)
        done = max(self._sizes.values(), default=0)
        check_size(max(done, self._announced[1] if self._announced else 0))
        self._check_pace()
        if self._progress and self._announced:
            label, total = self._announced
            self._progress(label, min(done, total - 1), total)  # the announced size is rounded

    def _check_pace(self) -> None:
        if deadline.time_left() <= 0:
            raise _unreachable(f"pip {deadline.too_late()}")
        if self._sizes:
            # A longer stretch than for our own downloads: pip writes 256 KiB at a time, and then hashes the file.
            self._speed = self._speed or deadline.Pace(3 * self._timeout)
            if self._speed.is_too_slow(sum(self._sizes.values())):
                raise _unreachable(f"the download {deadline.TOO_SLOW}")
        elif time.monotonic() - self._started > 6 * self._timeout:
            raise _unreachable(f"pip did not finish within {6 * self._timeout:g} s")

    def finish(self) -> None:
        if self._progress and self._announced:
            label, total = self._announced
            self._progress(label, total, total)


def _url_in_log(log: str, filename: str) -> str:
    """Where pip got this file, or "" if its log does not say."""
    mentioned: list[str] = re.findall(r"(?:https?|file)://[^\s#'\"]+\.whl", log)
    urls = [url for url in mentioned if unquote(url).endswith(f"/{filename}")]
    local = [url for url in urls if url.startswith("file:")]
    if local and re.search(r"(?m) Processing (.+\.whl)$", log):
        return local[-1]
    return urls[-1] if urls else ""


def _unreachable(why: str) -> KernelDoctorError:
    return KernelDoctorError("source-unreachable", f"your pip index: {why}", _FIX)
