"""Inside an app: whether a kernel that looks ready can be imported, asked once of a child process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.hub.cache import Build
from kerneldoctor.model.finding import Finding
from kerneldoctor.probe.machine import Machine
from kerneldoctor.system import host, storage
from kerneldoctor.trial import loads, memory


class ImportTest(NamedTuple):
    """A child that hung, or failed for a reason outside the package, has shown nothing either way."""

    failure: Finding | None = None
    inconclusive: bool = False


def try_import(machine: Machine, name: str, builds: Sequence[Build] = ()) -> ImportTest:
    """The answer is remembered for this build. Where no child can be started, nothing speaks against it."""
    env, spec = machine.env, catalogue.package_of(name)
    if spec is None or (name in env.dispatcher.hub and not builds) or not _can_start_child():
        return ImportTest()
    passed = storage.recall(_pass_entry(machine, name, builds))
    if passed and loads.still_hold(env, machine.site, passed):
        return ImportTest(inconclusive=bool(passed.get("inconclusive")))
    from kerneldoctor.trial import runner
    from kerneldoctor.workflow import trials

    job = runner.job(env, name, builds)
    outcome = runner.try_backends(env, [job if builds else {**job, "import_with": machine.site.path}], run=False)[name]
    # A slow disk is no fault of the build's, and nobody is here to run the test again.
    if outcome.failure and outcome.step.of_package and not outcome.timed_out:
        trials.remember_loads(machine, env, {name: outcome})
        return ImportTest(outcome.failure if outcome.failure.code != "triton-toolchain" else None, inconclusive=True)
    note_pass(machine, name, builds, inconclusive=outcome.finding is not None)
    return ImportTest(inconclusive=outcome.finding is not None)


def note_pass(machine: Machine, name: str, builds: Sequence[Build] = (), *, inconclusive: bool = False) -> None:
    """Spare the next start this test, for as long as the package stays as it is."""
    env, spec = machine.env, catalogue.package_of(name)
    if spec and spec.name in env.packages:
        grounds = loads.grounds(env, machine.site, env.packages[spec.name], (), None)
        storage.remember(_pass_entry(machine, name, builds), {**grounds, "inconclusive": inconclusive})


def _pass_entry(machine: Machine, name: str, builds: Sequence[Build]) -> str:
    env = machine.env
    parts = memory.load_keys(env, name)[0], [build.folder for build in builds], env.torch, sorted(env.versions.items())
    return f"imports/{storage.digest(*parts)}.json"


def _can_start_child() -> bool:
    try:
        host.check_can_spawn()
    except KernelDoctorError:
        return False
    return True
