"""What every command starts with: a look at the machine, and the names that were typed."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Sequence

from kerneldoctor import catalogue
from kerneldoctor.catalogue.names import backend_name
from kerneldoctor.core import storage
from kerneldoctor.core.environment import Environment, GpuState, Hardware
from kerneldoctor.core.errors import bad_input
from kerneldoctor.core.settings import Settings, load
from kerneldoctor.core.watch import Watch
from kerneldoctor.hub.local import survey
from kerneldoctor.installer.journal import journal_paths
from kerneldoctor.probe import interpreter
from kerneldoctor.probe.app import Asker
from kerneldoctor.probe.gpus import probe_gpus
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import apps, best, multigpu, ranking
from kerneldoctor.selftest import results


def look(settings: Settings, app: str | None = None, *, needed: bool = True) -> Machine:
    """The environment, GPU and app that these options name. `needed` is as for `interpreter.find`."""
    asker = Asker.of(app)
    return examine(interpreter.find(settings.python, needed=needed), probe_gpus(settings.gpu), asker, options=settings)


def examine(
    python: interpreter.Interpreter,
    hardware: Hardware,
    asker: Asker,
    focus: Collection[str] | None = None,
    options: Settings | None = None,
) -> Machine:
    """The probed facts, with what the journal, the Hub's cache and earlier trials add to them."""
    watch = Watch()
    # Before the packages are read: an install that starts meanwhile then shows as a change.
    interrupted = any(watch.exists(path) for path in journal_paths(python))
    for name in (results.TRIALS, results.BENCH):
        watch.exists(storage.data_path(name))
    machine = Machine(python, hardware, focus, watch, asker)
    machine.options = options = options or load()
    with_hub = focus is None or "kernels" in focus
    hub = survey(machine.env) if with_hub else {}
    env = machine.env._replace(interrupted_install=interrupted, hub=hub)
    machine.env = env._replace(
        failed_trials=results.failed_trials(env, machine.site),
        damaged_stores=results.damage(env),
        passed_over=results.passed_over(env, options),
        bench=ranking.by_shape(results.timings(env)),
    )
    if env.several_gpus:
        machine.env = _with_each_gpu(machine, with_hub=with_hub)
    return machine


def _with_each_gpu(machine: Machine, *, with_hub: bool) -> Environment:
    env, states = machine.env, {}
    for gpu in env.hardware.gpus:
        one = env.on(gpu)
        one = one._replace(hub=survey(one) if with_hub else {})
        failed = results.failed_trials(one, machine.site)
        spared = tuple(key for key in env.failed_trials if key not in failed)
        states[gpu.name] = GpuState(one.hub, spared, ranking.by_shape(results.timings(one)))
    return env._replace(by_gpu=states)


def seeing(machine: Machine, env: Environment) -> Machine:
    """The same look, with these facts in place of its own."""
    other = copy.copy(machine)
    other.env = env
    return other


def shared_out(machine: Machine) -> Machine:
    """The same look, where each GPU of a list may have its own kernel."""
    return seeing(machine, multigpu.shared_out(machine.env))


def again(machine: Machine) -> Machine:
    """A fresh look, for after something changed."""
    return examine(machine.interpreter, machine.env.hardware, machine.asker, machine.focus, machine.options)


def resolve(env: Environment, typed: Iterable[str], *, to_fetch: bool = False) -> list[str]:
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
    """Is a command that fetches kernels to walk the list? Raises UsageError for a mixture that means nothing."""
    names = {backend_name(word, env.dispatcher.names, packages=True) for word in typed}
    if "best" in names and len(names) > 1:
        raise bad_input("best chooses one kernel by itself, so it cannot be named beside another")
    for name in sorted(names):
        if exact and name in catalogue.backends() and not catalogue.backends()[name].exact:
            raise bad_input(f"{name} is {best.precision(name)}, and --exact rules that out")
    return names <= {"best"}
