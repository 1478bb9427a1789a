"""The one memory of installs that have just failed, in the cache.

It keeps `check` from suggesting the step that failed, and an app's restart loop from repeating it. `install` itself
never heeds it. A failure counts only for the same machine and the same sources.
"""

from __future__ import annotations

import contextlib
import glob
import os
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kerneldoctor.core import storage
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.finding import Action, Command, Finding
from kerneldoctor.core.serial import from_json, to_json
from kerneldoctor.core.settings import Settings

_SUGGEST_AFTER = 3600  # seconds
_RETRY_AFTER = 300
_APP = "app "
_SOURCE_VARIABLES = (
    "PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_NO_INDEX PIP_CONFIG_FILE PIP_CONSTRAINT HF_ENDPOINT HF_TOKEN"
)

# An app tries once in a process, even with no cache to write to.
in_this_process: dict[object, tuple[Finding, ...]] = {}


class _Failure(NamedTuple):
    time: float
    findings: tuple[Finding, ...] = ()
    actions: tuple[Action | None, ...] = ()  # of each finding whose fix is a command


def recent(env: Environment, options: Settings) -> tuple[str, ...]:
    """The backends, upgrades and repairs that a command has failed at in the last hour."""
    return tuple(key for key in _read(env, options) if not key.startswith(_APP))


def reasons(env: Environment, options: Settings, key: str) -> tuple[Finding, ...]:
    """Why this failed, if it is too early to try again."""
    failure = _read(env, options).get(key)
    if failure is None or time.time() - failure.time >= _RETRY_AFTER:
        return ()
    return tuple(map(_with_action, failure.findings, failure.actions))


def record(env: Environment, options: Settings, keys: Sequence[str], findings: Sequence[Finding] = ()) -> None:
    """Remember that these have failed just now."""
    actions = tuple(finding.fix.action if isinstance(finding.fix, Command) else None for finding in findings)
    if keys:
        failed = {**_read(env, options), **dict.fromkeys(keys, _Failure(time.time(), tuple(findings), actions))}
        storage.remember(_entry(env, options), to_json(failed))


def forget(env: Environment, options: Settings, keys: Sequence[str]) -> None:
    """These have worked."""
    failed = _read(env, options)
    if failed.keys() & keys:
        storage.remember(_entry(env, options), to_json({key: failed[key] for key in failed if key not in keys}))


def app_key(asked: object, env: Environment, places: Iterable[str]) -> str:
    """Names an app's install, with all that could cure its failure: the settings, the grants and these folders."""
    paths = [storage.data_path("trust.json")]
    for place in places:
        paths += [place, *glob.glob(os.path.join(glob.escape(place), "*"))]
    prefixes = ("PIP_", "HF_", "KERNELDOCTOR_", "DIFFUSERS_")
    variables = sorted(item for item in os.environ.items() if item[0].startswith(prefixes))
    return _APP + storage.digest(asked, env.versions, variables, [(p, storage.stamp(p)) for p in sorted(paths)])


def _entry(env: Environment, options: Settings) -> str:
    # By the GPU's architecture, which is how printed commands name it.
    machine = (env.python.executable, env.hardware.spec, env.hardware.driver, env.torch, env.app.name)
    variables = [os.environ.get(name) for name in _SOURCE_VARIABLES.split()]
    stock = [sorted(glob.glob(f"{glob.escape(os.path.expanduser(place))}/*.whl")) for place in options.find_links]
    return f"failures/{storage.digest(machine, options.wheel_sources, variables, stock)}.json"


def _read(env: Environment, options: Settings) -> dict[str, _Failure]:
    failed = {}
    for key, row in storage.recall(_entry(env, options)).items():
        with contextlib.suppress(ValueError):
            failed[key] = from_json(_Failure, row)
    return {key: failure for key, failure in failed.items() if 0 <= time.time() - failure.time < _SUGGEST_AFTER}


def _with_action(finding: Finding, action: Action | None) -> Finding:
    if action is None:
        return finding
    command = Command(finding.fix)
    command.action = action
    return finding._replace(fix=command)
