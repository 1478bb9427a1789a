"""Remembers that a backend was ready, together with everything that the answer depended on.

This is what makes `ensure_backend()` cheap on an app's next start. The GPU is always asked afresh; files are compared
by their stat, so any install, removal or edit voids the answer.
"""

from __future__ import annotations

import os
import sys
import time
import zlib

from kerneldoctor import __version__
from kerneldoctor.backend import Backend
from kerneldoctor.core import storage
from kerneldoctor.core.environment import Gpu
from kerneldoctor.core.finding import Action, Command, Finding, Severity
from kerneldoctor.core.watch import Watch, real_paths

_PREFIXES = (
    "DIFFUSERS_",
    "XFORMERS_",
    "TRITON_",
    "KERNELDOCTOR_APP",
    "KERNELDOCTOR_INSTALL",
    "KERNELDOCTOR_TRUST",
    "LD_LIBRARY_PATH",
    "CC",
    "CPATH",
    "C_INCLUDE_PATH",
    "VCINSTALLDIR",
    "UV_PROJECT_ENVIRONMENT",
)
_RULES = 9  # an answer that other rules gave does not count


def key(*question: object) -> str:
    """Names a question, with all that bears on the answer and is not a file."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_PREFIXES))
    program = (__version__, _RULES, __file__, sys.executable, sys.version)
    places = (real_paths(sys.path), os.environ.get("PATH"), real_paths([storage.data_path()]))
    user = None
    if sys.platform != "win32":
        user = os.geteuid()  # another may not read the same files
    checksum = zlib.crc32(ascii(variables).encode())  # other users can read the key, and a value may be a password
    return ascii((program, places, user, checksum, question))


def _entry(key: str) -> str:
    # 256 slots bound the cache; the whole key is compared, so a collision only costs a fresh look.
    return f"ready/{zlib.crc32(key.encode()) & 0xFF:02x}.json"


def recall(key: str) -> Backend | None:
    """The backend, if no file has changed since it was stored."""
    entry = storage.recall(_entry(key))
    try:
        if entry["key"] == key and entry["files"] and not Watch(entry["files"], entry["bare"]).changed():
            findings, gpu = [from_row(*row) for row in entry["findings"]], entry["gpu"] and Gpu(*entry["gpu"])
            return Backend(str(entry["name"]), True, findings, gpu=gpu, **entry["options"])
    except (KeyError, TypeError, AttributeError):
        return None
    return None


def to_row(finding: Finding) -> list[object]:
    """For this user's own cache, with the words of its command."""
    fix = finding.fix
    return [*finding, finding.command, fix.verb if isinstance(fix, Command) else None]


def from_row(
    code: str, severity: Severity, message: str, fix: str, argv: list[str] | None = None, verb: str | None = None
) -> Finding:
    """The finding that `to_row` was given."""
    if argv is None:
        return Finding(code, severity, message, fix)
    command = Command(fix)
    at = argv.index(verb) if verb else len(argv)
    command.action = Action(tuple(argv[:at]), verb, tuple(argv[at + 1 :]))
    return Finding(code, severity, message, command)


def remember(key: str, watch: Watch, backend: Backend) -> None:
    """Store a ready answer, with the files that it rests on."""
    # Where timestamps are whole seconds, a change within the same tick would not show.
    recent = time.time_ns() - 3_000_000_000
    if any(was and was[0] > recent and was[0] % 1_000_000_000 == 0 for was in watch.seen.values()):
        return
    options = {name: getattr(backend, name) for name in ("best", "dispatched", "attn_implementation")}
    findings = [to_row(finding) for finding in backend.findings]
    answer = {"name": backend.name, "gpu": backend.gpu, "findings": findings, "options": options}
    storage.remember(_entry(key), {"key": key, "files": watch.seen, "bare": watch.bare, **answer})
