"""What every command starts with."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kerneldoctor import catalogue
from kerneldoctor.catalogue.names import backend_name
from kerneldoctor.errors import bad_input
from kerneldoctor.model.environment import Environment
from kerneldoctor.probe import interpreter
from kerneldoctor.probe.gpus import probe_gpus
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import auto, best
from kerneldoctor.settings import Settings
from kerneldoctor.trial import memory


def look(settings: Settings) -> Machine:
    return Machine(interpreter.find(settings.python), probe_gpus(settings.gpu))


def resolve(env: Environment, typed: Iterable[str]) -> list[str]:
    """The dispatcher's names, each once. Raises UsageError for one that is unknown."""
    names = [backend_name(word, env.dispatcher.names) for word in typed]
    return list(dict.fromkeys(_meaning(env, name) for name in names))


def _meaning(env: Environment, name: str) -> str:
    if name == "auto":
        return auto.choose(env, memory.timings(env))
    return best.current(env).backend if name == "best" else name


def wants_best(env: Environment, typed: Sequence[str], *, exact: bool) -> bool:
    """Is a command that fetches kernels to walk the list? Raises UsageError for a mixture that means nothing."""
    names = {backend_name(word, env.dispatcher.names) for word in typed}
    if "best" in names and len(names) > 1:
        raise bad_input("best chooses one kernel by itself, so it cannot be named beside another")
    for name in sorted(names):
        if exact and name in catalogue.backends() and not catalogue.backends()[name].exact:
            raise bad_input(f"{name} is {best.precision(name)}, and --exact rules that out")
    return names <= {"best"}
