"""The interpreter that a text names, in a start-up log or by the paths of its packages.

Anybody can write such a path, so it is only ever a quoted word of a command, and one that looks odd is not taken.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.explainer import data

_KEPT = 60  # paths that are weighed, from each end of the text
_LONGEST = 400
_WRAPPED = 60  # no narrower line was broken for lack of room
_STATED = re.compile(r"(?:ython executable|sys\.executable)\*{0,2} ?[:=][ *`'\"]{1,6}([^\n]{1,400})")
# ComfyUI's errors at start-up end with a command for its own Python.
_ADVISED = re.compile(r"(?:command|by running):\s{0,40}([^\n]{1,400}?) (?:-s )?-m pip install")
_IN_CHECK = re.compile(r"ython[:* ]{1,8}3\.[\w.]{1,10}, \w{3,9} \w{3,9}(?:, glibc [\d.]{3,5})?, ([^\n]{1,400})")
_PROGRAM = re.compile(r"(?i)(.*[\\/]python[\d.]{0,5}?[tw]?(?:\.exe)?)(?:['\"` ]|$)")
_PYTHON = r"(?i)(?:[\w./\\~].*[\\/]|/)?(?:platform-)?(?:python|pypy)[\d.]*[tw]?(?:\.exe)?"
# ComfyUI's portable build, by the prompt that starts it, or by its folder's usual name in a traceback.
_PORTABLE = re.compile(
    r"(?i)\b([a-z]:\\[^\n:\"]{0,300}?)(?:> ?(?:\.\\)?(python_embedd?ed)\\python|(?<=_portable)\\{1,2}ComfyUI\\)"
)
_PACKAGES = re.compile(r"-\n?packages\b")
# Undoing a wrap may have taken the space before a path.
_ROOT = re.compile(
    r"(?:(?<![^\s\"'`(\[=:])|(?<=required by))(?:(?<![A-Za-z]:)/|[A-Za-z]:[\\/]|~[\\/]|\.{1,2}[\\/]|\\\\)"
)
_POSIX_SITE = re.compile(r"(.+)/(lib|lib64)/python(3(?:\.\d{1,2}t?)?)/(site|dist)")
_WINDOWS_SITE = re.compile(r"(?i)(.+)\\lib\\site")
# What a shell acts on, what stands for a part that was left out, prose, and another machine's share.
_ODD = re.compile(r"[$`;|<>*?\"%!^{}\t\u2026\ufffd]|\.\.\.|: |, |^[\\/]{2}|://|^~\\")


class Evidence(IntEnum):
    """How surely a path is that of the Python that failed."""

    OF_PIP = 1  # where pip put a package, which is often not where the program looks
    USER_SITE = 2  # every Python of that version reads it
    PORTABLE = 3  # another Python can start that ComfyUI too
    IN_ERROR = 4
    EMBEDDED = 5
    STATED = 6


class NamedPython(NamedTuple):
    """A Python, as commands name it."""

    executable: str
    windows: bool
    installer: str
    evidence: Evidence


def read_interpreter(written: str, *, lacks_module: bool) -> NamedPython | None:
    """The best evidence wins, and then the last mention. Where a module is absent, pip's own folder says nothing."""
    found = [*_by_packages(written), *_portable(written), *_stated(written)]
    if lacks_module:
        found = [item for item in found if item.evidence > Evidence.OF_PIP]
    return max(
        reversed(found), key=lambda item: (item.evidence, not item.executable.startswith((".", "~"))), default=None
    )


def is_python(path: str) -> bool:
    """May a command start this? It is named like a Python, and nothing in it looks odd."""
    return bool(_spelled(path) and re.fullmatch(_PYTHON, path))


def _stated(written: str) -> Iterator[NamedPython]:
    for line in (line for form in (_ADVISED, _STATED, _IN_CHECK) for line in islice(form.finditer(written), _KEPT)):
        program = _PROGRAM.match(line[1])
        path = _spelled(program[1]) if program and _ROOT.match(program[1]) else None
        if path:
            yield NamedPython(path, "\\" in path, _installer(path), Evidence.STATED)


def _portable(written: str) -> Iterator[NamedPython]:
    for mention in islice(re.finditer(r"_portable\\|>\S{0,3}python_embed", written), _KEPT):
        match = _PORTABLE.search(written, max(0, mention.start() - _LONGEST), mention.end() + 20)
        folder = _spelled(match[1]) if match else None
        if match and folder:
            embedded = match[2] or catalogue.comfy_layout().embedded[0]
            yield NamedPython(rf"{folder}\{embedded}\python.exe", True, "embedded", Evidence.PORTABLE)


def _by_packages(written: str) -> Iterator[NamedPython]:
    matches = _PACKAGES.finditer(written)
    for match in (*islice(matches, _KEPT), *deque(matches, maxlen=_KEPT)):
        line = _last_line(written[max(0, match.start() - _LONGEST) : match.start()])
        site = _spelled(_path_at_end(line))
        if site is None or _is("temporary", site):
            continue
        found = _on_windows(site) if "\\" in site else _on_posix(site)
        if found and re.search(r"Requirement already satisfied|Location: ", line):
            found = found._replace(evidence=Evidence.OF_PIP)
        if found:
            yield found


def _last_line(text: str) -> str:
    """With the start of a path that was wrapped into it."""
    above, _, line = text.rpartition("\n")
    start = above.rpartition("\n")[2]
    unfinished = re.search(r"[\\/][\w.-]*$", start) and not re.search(r"-packages|\.py$", start)
    if unfinished and len(start) >= _WRAPPED and not re.match(r"\s|File |[A-Za-z]:|\w+: ", line):
        return start + line
    return line


def _path_at_end(line: str) -> str:
    """It starts at the last root, as it may hold spaces. Without a root, it is the last word."""
    roots = [root.start() for root in _ROOT.finditer(line)]
    if roots and '"' not in line[roots[-1] :]:
        return line[roots[-1] :]
    relative = re.search(r"(?:^ *|File \"|File | in )([\w.][\w.\\/-]*)$", line)
    return f"./{relative[1]}" if relative else ""


def _spelled(path: str) -> str | None:
    """With the separators of its system, each once. A repr doubles them."""
    if not path or _ODD.search(path) or not path.isprintable():
        return None
    if "\\" in path or re.match(r"[A-Za-z]:", path):
        return re.sub(r"[\\/]+", r"\\", path)
    return re.sub("/+", "/", path)


def _is(kind: str, path: str) -> bool:
    return bool(re.search(data.history().python_folders[kind], path.lower().replace("\\", "/") + "/"))


def _installer(path: str) -> str:
    if set(path.lower().split("\\")).intersection(catalogue.comfy_layout().embedded):
        return "embedded"
    return "conda" if _is("conda", path) else "pip"


def _on_windows(site: str) -> NamedPython | None:
    match = _WINDOWS_SITE.fullmatch(site)
    if match is None:
        return None
    prefix, installer = match[1], _installer(match[1])
    if _is("venv", prefix) and not _is("conda_environment", prefix):
        installer = "pip"
    elif installer != "pip" or _is("windows_python", prefix):
        evidence = Evidence.EMBEDDED if installer == "embedded" else Evidence.IN_ERROR
        return NamedPython(rf"{prefix}\python.exe", True, installer, evidence)
    return NamedPython(rf"{prefix}\Scripts\python.exe", True, installer, Evidence.IN_ERROR)


def _on_posix(site: str) -> NamedPython | None:
    match = _POSIX_SITE.fullmatch(site)
    if match is None:
        return None
    prefix, lib, version, kind = match.groups()
    if prefix.endswith("/.local"):
        return NamedPython(f"python{version}", False, "pip", Evidence.USER_SITE)
    # Debian's and Fedora's Python lies in /usr, and has pip install into /usr/local.
    if prefix == "/usr/local" and (kind == "dist" or lib == "lib64"):
        prefix = "/usr"
    program = f"python{version}" if _is("system", prefix) else "python"
    return NamedPython(f"{prefix}/bin/{program}", False, _installer(prefix), Evidence.IN_ERROR)
