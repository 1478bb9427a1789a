"""The kernels that compete when `best` is tuned: all that are ready here, with nothing installed or fetched."""

from __future__ import annotations

import functools
import logging
import sys

from kerneldoctor import catalogue
from kerneldoctor.attention.importing import HubBuild, hub_builds
from kerneldoctor.core import errors
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.hub.local import verified_builds
from kerneldoctor.probe import interpreter
from kerneldoctor.probe.app import CallingApp
from kerneldoctor.probe.gpus import probe_gpus
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import ranking
from kerneldoctor.rules.status import verdict
from kerneldoctor.scan import scan_python
from kerneldoctor.selftest.verdicts import try_import
from kerneldoctor.workflow.selecting import load_verified

log = logging.getLogger("kerneldoctor")


def ready_rivals(gpu: str | None, app: str | None, exact: bool) -> tuple[str, ...]:
    """None is imported here: that waits until it is to race."""
    try:
        machine = scan_python(interpreter.running(), probe_gpus(gpu), CallingApp.of(app, in_process=True))
        ready = [n for n in ranking.candidates(machine.env, exact=exact) if verdict(machine.env, n).status == "ready"]
        return tuple(name for name in ready if _is_safe_to_import(machine, name))
    except Exception as exc:  # the backend itself works, and must not be lost for the sake of its rivals
        if errors.is_the_apps(exc):
            raise
        log.warning("No other kernel competes, since looking for them failed: %s", exc)
        return ()


def _is_safe_to_import(machine: Machine, name: str) -> bool:
    """Only if a child process has done so, since a crash would kill an app that never asked for this kernel."""
    env, package = machine.env, catalogue.package_of(name)
    on_hub = name in env.dispatcher.hub
    if name in hub_builds or (package and not on_hub and sys.modules.get(package.modules[0])):
        return True
    try:
        builds = verified_builds(env, name) if on_hub else ()
    except KernelDoctorError as exc:
        log.info("%s does not compete: %s", name, exc.message)
        return False
    test = try_import(machine, name, builds)
    if test.failure or test.inconclusive:
        why = test.failure.message if test.failure else "its import could not be tested"
        log.warning("%s is not used: %s. See `kerneldoctor check %s --run`", name, why, name)
        return False
    if on_hub:
        hub_builds[name] = HubBuild(builds[-1].folder, functools.partial(load_verified, env, name))
    return True
