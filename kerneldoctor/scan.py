"""What every command starts with: a scan of the environment, and the backends that the typed names mean there."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence

from kerneldoctor import catalogue
from kerneldoctor.catalogue.names import backend_name
from kerneldoctor.core import failures
from kerneldoctor.core.environment import Environment, GpuState, Hardware
from kerneldoctor.core.errors import bad_input
from kerneldoctor.core.settings import Settings, load
from kerneldoctor.hub.local import survey
from kerneldoctor.probe import interpreter, results
from kerneldoctor.probe.app import CallingApp
from kerneldoctor.probe.gpus import probe_gpus
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.site import modified
from kerneldoctor.rules import apps, best


def scan(settings: Settings, app: str | None = None, *, needed: bool = True) -> Machine:
    """The environment, GPU and app that these options name. `needed` is as for `interpreter.find`."""
    caller = CallingApp.of(app)
    return scan_python(
        interpreter.find(settings.python, needed=needed), probe_gpus(settings.gpu), caller, options=settings
    )


def scan_python(
    python: interpreter.Interpreter,
    hardware: Hardware,
    caller: CallingApp,
    focus: Collection[str] | None = None,
    options: Settings | None = None,
) -> Machine:
    """The probed facts, with what the journal, the Hub's cache and the stored results add to them."""
    before = _install_state(python)
    machine = Machine(python, hardware, focus, caller)
    if (after := _install_state(python)) != before:  # an install began or ended meanwhile, so packages were half read
        machine = Machine(python, hardware, focus, caller)
    interrupted = any(has_journal for has_journal, _ in after)
    machine.options = options or load()
    env = machine.env._replace(interrupted_install=interrupted)
    if focus is None or "kernels" in focus:
        each = env.hardware.gpus if env.several_gpus else ()
        env = env._replace(hub=survey(env), by_gpu={gpu.name: GpuState(survey(env.on(gpu))) for gpu in each})
    machine.env = results.with_results(env, machine.site)._replace(passed_over=failures.recent(env, machine.options))
    return machine


def _install_state(python: interpreter.Interpreter) -> list[tuple[bool, float]]:
    return [(os.path.exists(layout.journal), modified(layout.site)) for layout in interpreter.layouts(python)]


def rescan(machine: Machine) -> Machine:
    """A fresh scan, for after something changed."""
    return scan_python(machine.interpreter, machine.env.hardware, machine.caller, machine.focus, machine.options)


def backend_names(env: Environment, typed: Iterable[str], *, to_fetch: bool = False) -> list[str]:
    """The backends' names, each once. Raises UsageError for one that is unknown.

    A package's name means that package when it is `to_fetch`, and in any app but diffusers.
    """
    names = [backend_name(word, env.dispatcher.names, packages=to_fetch or not apps.dispatches(env)) for word in typed]
    return list(dict.fromkeys(_meaning(env, name) for name in names))


def _meaning(env: Environment, name: str) -> str:
    if name == "auto":
        return best.auto(env, results.timings(env))
    return best.current(env).backend if name == "best" else name


def wants_best(env: Environment, typed: Sequence[str], *, exact: bool) -> bool:
    """Do these names ask for the fallback order? Raises UsageError for a mixture that means nothing."""
    names = {backend_name(word, env.dispatcher.names, packages=True) for word in typed}
    if "best" in names and len(names) > 1:
        raise bad_input("best chooses one kernel by itself, so it cannot be named beside another")
    for name in sorted(names):
        if exact and name in catalogue.backends() and not catalogue.backends()[name].exact:
            raise bad_input(f"{name} is {best.precision(name)}, and --exact rules that out")
    return names <= {"best"}
