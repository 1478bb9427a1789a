"""`check`: which backends work here, and why the others do not."""

from __future__ import annotations

import os

from kerneldoctor import settings
from kerneldoctor.api.common import look, resolve
from kerneldoctor.errors import bad_input
from kerneldoctor.model.environment import Environment
from kerneldoctor.model.report import CheckReport
from kerneldoctor.rules.diagnosis import diagnose

_MAX_REPORT = 32 << 20


def check(
    *backends: str,
    run: bool = False,
    python: settings.StrPath | None = None,
    gpu: str | None = None,
    replay: settings.StrPath | None = None,
) -> CheckReport:
    """Judge these backends, or all of them. `run` also executes each ready one; `replay` judges a saved report."""
    if replay is not None:
        if run or python is not None:
            raise bad_input("a saved report is another machine: it cannot be combined with --run or --python")
        env = _saved(os.fspath(replay), gpu)
    else:
        env = look(settings.load(python, gpu)).env
    if run:
        from kerneldoctor.api.trials import run_checks

        return run_checks(env, resolve(env, backends))
    return diagnose(env, resolve(env, backends))


def _saved(path: str, gpu: str | None) -> Environment:
    import json

    from kerneldoctor.model.serial import from_json
    from kerneldoctor.probe.gpus import probe_gpus

    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_REPORT + 1)
        if len(data) > _MAX_REPORT:
            raise ValueError("it is larger than 32 MiB")
        try:
            document = json.loads(data)  # tells UTF-8, UTF-16 and a BOM apart by itself
        except UnicodeDecodeError:
            document = json.loads(data.decode("cp1252", "replace"))
        if not isinstance(document, dict) or "environment" not in document:
            raise ValueError("it has no environment")
        if document.get("schema") != 1:
            raise ValueError(f"its schema is {document.get('schema')!r}, and this kerneldoctor reads 1")
        env = from_json(Environment, document["environment"])
        if not env.dispatcher.names:
            raise ValueError("it lists no backend")
        if any(name != package.name for name, package in env.packages.items()):
            raise ValueError("a package is filed under another's name")
    except OSError as exc:
        raise bad_input(f"{path} cannot be read: {exc.strerror}") from exc
    except (ValueError, RecursionError) as exc:
        raise bad_input(f"{path} is not the output of `check --json`: {exc}") from exc
    return env._replace(hardware=probe_gpus(gpu)) if gpu else env
