"""Tests backends in child processes, so that a crash or a hang is a finding."""

from __future__ import annotations

import json
import logging
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core import child
from kerneldoctor.core.child import Child, Result
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.finding import Finding, Stage, error
from kerneldoctor.core.settings import child_timeout
from kerneldoctor.core.text import shorten
from kerneldoctor.hub.cache import Build
from kerneldoctor.probe import interpreter
from kerneldoctor.rules import apps
from kerneldoctor.rules.binaries import loaded
from kerneldoctor.rules.conflicts import model_blockers
from kerneldoctor.rules.machine import gpu_blocker
from kerneldoctor.selftest import boot

Event = dict[str, Any]
Emit = Callable[[Event], None]
log = logging.getLogger("kerneldoctor")


def start(python: str, task: str) -> Child:
    """`task` is `module:function` in this package. Starting it early hides the wait for its import of torch."""
    child.check_can_spawn()
    # The child is no rank of the caller's job, fetches nothing, and writes no bytecode into the environment.
    dropped = ("DIFFUSERS_ATTN_BACKEND", "DIFFUSERS_ATTN_CHECKS", "RANK", "LOCAL_RANK", "WORLD_SIZE")
    env = {name: value for name, value in os.environ.items() if name not in dropped}
    env.update(HF_HUB_OFFLINE="1", PYTHONDONTWRITEBYTECODE="1")
    # -B too, since an embedded Python need not heed PYTHON variables.
    return Child([python, *interpreter.flags(python), "-B", boot.__file__, task], env)


def complete(child: Child, payload: dict[str, Any], on_event: Emit | None = None) -> tuple[list[Event], Result]:
    """Call the task with `(payload, emit)`. Each event renews the deadline, and survives a crash."""
    events: list[Event] = []

    def on_line(line: str) -> bool:
        if not (line.startswith(boot.MARK) and line.endswith("}\n")):
            return False
        events.append(json.loads(line[len(boot.MARK) :]))
        if on_event:
            on_event(events[-1])
        return True

    with child:
        return events, child.finish(json.dumps(payload), timeout=child_timeout(), on_line=on_line)


class Activity(NamedTuple):
    """What a child said that it was about to do."""

    doing: str
    stage: Stage = "load"
    of_package: bool = False  # it imports the kernel's package, which all of its backends need
    of_backend: bool = False  # it loads what only some of them need

    @staticmethod
    def of(event: Event) -> Activity:
        """From an event that has "doing"."""
        return Activity(event["doing"], event.get("stage", "load"), "of_package" in event, "of_backend" in event)


class Outcome(NamedTuple):
    """How one backend's test went."""

    finding: Finding | None = None  # a note when it could not be tested
    error: float | None = None  # the largest relative error, if the kernel ran and passed
    files: tuple[str, ...] = ()  # those whose code had a part in a failure, the likeliest first
    step: Activity = Activity("")  # the last
    absent: str | None = None  # the module for want of which it failed
    timed_out: bool = False

    @property
    def in_kernel(self) -> bool:
        """Did it fail in a call of the kernel, and not on loading it?"""
        return self.finding is not None and self.finding.facts.stage == "run"

    @property
    def failure(self) -> Finding | None:
        """The finding, if it is an error."""
        return self.finding if self.finding and self.finding.severity == "error" else None


def job(env: Environment, backend: str, builds: Sequence[Build] = ()) -> dict[str, Any]:
    """What the child needs to load one backend."""
    spec = catalogue.package_of(backend)
    package = env.packages.get(spec.name) if spec else None
    readable = [e.path for e in loaded(env, package, backend) if not e.unreadable] if package else []
    return {
        "backend": backend,
        "extensions": [os.path.join(package.checkout or package.location, path) for path in readable]
        if package
        else [],
        "location": package.location if package else None,
        "hub": [[build.repo, build.folder] for build in builds],
        "assumed_gpu": bool(env.gpu and env.gpu.assumed),
        "real_gpu": env.gpu.label if env.gpu and not env.gpu.assumed and not gpu_blocker(env) else None,
        # What else keeps diffusers from importing is no fault of this backend's.
        "diffusers": apps.dispatches(env) and not model_blockers(env),
    }


def try_backends(
    env: Environment,
    jobs: Sequence[Mapping[str, Any]],
    *,
    run: bool,
    staged: Sequence[str] = (),
    hidden: Sequence[str] = (),
    models: bool = False,
    started: Child | None = None,
    folders: Mapping[str, str] = {},
) -> dict[str, Outcome]:
    """Load each backend and perhaps run it, as if the `staged` sites and `Staged.folders` were in place."""
    payload = {"run": run, "staged": list(staged), "hidden": list(hidden), "models": models, "folders": dict(folders)}
    if not staged and not folders:
        return _in_children(env, jobs, payload, started)
    # What triton compiles now would name the staging folder, and what it compiled earlier would prove nothing.
    with tempfile.TemporaryDirectory(prefix="kd", ignore_cleanup_errors=True) as cache:
        return _in_children(env, jobs, {**payload, "triton_cache": cache}, started)


def _in_children(
    env: Environment, jobs: Sequence[Mapping[str, Any]], payload: dict[str, Any], started: Child | None
) -> dict[str, Outcome]:
    """One child serves as many backends as it survives, because starting one costs seconds."""
    outcomes: dict[str, Outcome] = {}

    def on_event(event: Event) -> None:
        if "backend" in event:
            log.info("Testing %s", event["backend"])

    while left := [item for item in jobs if item["backend"] not in outcomes]:
        child = started or start(env.python.executable, "selftest.kernels:main")
        events, result = complete(child, {**payload, "jobs": left}, on_event)
        started = None
        current, step = left[0]["backend"], Activity("importing torch")
        for event in events:
            current = event.get("backend", current)
            if "doing" in event:
                step = Activity.of(event)
            if "done" in event:
                finding = Finding(*event["finding"]).about(stage=step.stage) if event["finding"] else None
                if finding and finding.code == "triton-toolchain":
                    finding = _with_compilers_words(finding, result)
                outcomes[current] = Outcome(finding, event["error"], tuple(event["files"]), step, event["absent"])
        if current not in outcomes:
            outcomes[current] = Outcome(death(step, result), step=step, timed_out=result.timed_out_after is not None)
        # A backend of torch's own can fail to load only for a reason that stops all the others too.
        outcome = outcomes[current]
        of_torch = current in catalogue.backends() and catalogue.package_of(current) is None
        if outcome.failure and not outcome.in_kernel and of_torch:
            outcomes.update({item["backend"]: outcome for item in left if item["backend"] not in outcomes})
    return outcomes


def _with_compilers_words(finding: Finding, result: Result) -> Finding:
    """triton's exception holds only the command; the compiler wrote its reason to the child's output."""
    reason = re.search(r"\b(?:fatal )?error(?: [A-Z]+\d+)?: .+", f"{result.stderr}\n{result.stdout}")
    if reason is None:
        return finding
    return finding._replace(message=f"{finding.message}; the compiler said: {shorten(reason[0])}")


def death(step: Activity, result: Result) -> Finding:
    """The finding for a child that crashed or hung during this step."""
    code = "wrong-output" if step.stage == "run" else "import-failed"
    return error(code, f"{step.doing}: the process {result.failure}").about(stage=step.stage)
