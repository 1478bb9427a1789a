"""Inside an app: whether a kernel that seems ready can be imported, asked once of a child process."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Sequence
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.attention.importing import HubBuild, hub_builds
from kerneldoctor.core import child
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import KernelDoctorError, is_the_apps
from kerneldoctor.core.finding import Finding
from kerneldoctor.hub.cache import Build
from kerneldoctor.hub.local import verified_builds
from kerneldoctor.probe import results
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import apps, fixes, ranking
from kerneldoctor.rules.status import verdict

log = logging.getLogger("kerneldoctor")


class ImportTest(NamedTuple):
    """A child that hung, or failed for a reason outside the package, has shown nothing either way."""

    failure: Finding | None = None
    inconclusive: bool = False


def try_import(machine: Machine, name: str, builds: Sequence[Build] = ()) -> ImportTest:
    """The answer is remembered for this build. Where no child can be started, nothing speaks against it."""
    env, spec = machine.env, catalogue.package_of(name)
    if spec is None or (name in env.dispatcher.hub and not builds) or not _can_start_child():
        return ImportTest()
    passed = results.import_pass(env, machine.site, name, [build.folder for build in builds])
    if passed:
        return ImportTest(inconclusive=bool(passed.get("inconclusive")))
    from kerneldoctor.selftest import runner, verdicts

    job = runner.job(env, name, builds)
    outcome = runner.try_backends(env, [job if builds else {**job, "import_with": machine.site.path}], run=False)[name]
    # A slow disk is no fault of the build's, and nobody is here to run the test again.
    if outcome.failure and outcome.step.of_package and not outcome.timed_out:
        verdicts.remember_loads(machine, env, {name: outcome})
        return ImportTest(outcome.failure if outcome.failure.code != "triton-toolchain" else None, inconclusive=True)
    note_pass(machine, name, builds, inconclusive=outcome.finding is not None)
    return ImportTest(inconclusive=outcome.finding is not None)


def note_pass(machine: Machine, name: str, builds: Sequence[Build] = (), *, inconclusive: bool = False) -> None:
    """Spare the next start this test, for as long as the package stays as it is."""
    folders = [build.folder for build in builds]
    results.record_import_pass(machine.env, machine.site, name, folders, inconclusive=inconclusive)


def _can_start_child() -> bool:
    try:
        child.check_can_spawn()
    except KernelDoctorError:
        return False
    return True


def candidates(machine: Machine, *, exact: bool) -> tuple[str, ...]:
    """The ready kernels that compete when `best` is tuned. None is imported here: that waits until it is timed."""
    try:
        ready = [n for n in ranking.candidates(machine.env, exact=exact) if verdict(machine.env, n).status == "ready"]
        return tuple(name for name in ready if _is_safe_to_import(machine, name))
    except Exception as exc:  # the backend itself works, and must not be lost for the sake of the others
        if is_the_apps(exc):
            raise
        log.warning("No other kernel competes, since checking them failed: %s", exc)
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
        log.warning("%s is not used: %s. Run: %s", name, why, fixes.selftest(env, name))
        return False
    if on_hub:
        hub_builds[name] = HubBuild(builds[-1].folder, functools.partial(load_hub_kernel, env, name))
    return True


def load_hub_kernel(env: Environment, name: str) -> object:
    """Hash a ready Hub kernel, and import it. Raises KernelDoctorError."""
    from kerneldoctor.hub.load import load

    folders = [(build.repo, build.folder) for build in verified_builds(env, name)]
    return load(name, folders, dispatched=apps.dispatches(env))
