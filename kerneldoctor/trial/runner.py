"""Tests backends in child processes, so that a crash or a hang is a finding."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.hub.cache import Build
from kerneldoctor.model.environment import Environment
from kerneldoctor.model.finding import Finding, error
from kerneldoctor.rules.loading import loaded
from kerneldoctor.system.child import Child, Result
from kerneldoctor.trial.launch import Event, complete, start

log = logging.getLogger("kerneldoctor")


class Outcome(NamedTuple):
    finding: Finding | None = None  # a note when it could not be tested
    error: float | None = None  # the largest relative error, if the kernel ran and passed
    in_kernel: bool = False  # it got as far as calling the kernel
    files: tuple[str, ...] = ()  # those whose code had a part in a failure, the likeliest first

    @property
    def failure(self) -> Finding | None:
        return self.finding if self.finding and self.finding.severity == "error" else None


def job(env: Environment, backend: str, builds: Sequence[Build] = ()) -> dict[str, Any]:
    """What the child needs to load one backend."""
    spec = catalogue.package_of(backend)
    package = env.packages.get(spec.name) if spec else None
    readable = [e.path for e in loaded(env, package, backend) if not e.unreadable] if package else []
    return {
        "backend": backend,
        "extensions": [os.path.join(package.location, path) for path in readable] if package else [],
        "hub": [[build.repo, build.folder] for build in builds],
        "assumed_gpu": bool(env.gpu and env.gpu.assumed),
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
) -> dict[str, Outcome]:
    """One child serves as many backends as it survives, because starting one costs seconds."""
    outcomes: dict[str, Outcome] = {}

    def on_event(event: Event) -> None:
        if "backend" in event:
            log.info("Testing %s", event["backend"])

    while left := [item for item in jobs if item["backend"] not in outcomes]:
        payload = {"jobs": left, "run": run, "staged": list(staged), "hidden": list(hidden), "models": models}
        events, result = complete(started or start(env.python.executable, "proof"), payload, on_event)
        started = None
        current, doing = left[0]["backend"], "importing torch"
        for event in events:
            current, doing = event.get("backend", current), event.get("doing", doing)
            if "done" in event:
                finding = Finding(*event["finding"]) if event["finding"] else None
                outcomes[current] = Outcome(finding, event["error"], doing.startswith("running"), tuple(event["files"]))
        if current not in outcomes:
            outcomes[current] = Outcome(death(doing, result), None, doing.startswith("running"))
        # A backend of torch's own can fail to load only for a reason that stops all the others too.
        outcome = outcomes[current]
        if outcome.failure and not outcome.in_kernel and catalogue.package_of(current) is None:
            outcomes.update({item["backend"]: outcome for item in left if item["backend"] not in outcomes})
    return outcomes


def death(doing: str, result: Result) -> Finding:
    code = "wrong-output" if doing.startswith("running") else "import-failed"
    return error(code, f"{doing}: the process {result.failure}")
