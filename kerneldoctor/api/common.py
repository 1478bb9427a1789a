"""What every command starts with."""

from __future__ import annotations

from collections.abc import Iterable

from kerneldoctor.catalogue.names import backend_name
from kerneldoctor.model.environment import Environment
from kerneldoctor.probe import interpreter
from kerneldoctor.probe.gpus import probe_gpus
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import auto
from kerneldoctor.settings import Settings
from kerneldoctor.trial import memory


def look(settings: Settings) -> Machine:
    return Machine(interpreter.find(settings.python), probe_gpus(settings.gpu))


def resolve(env: Environment, typed: Iterable[str]) -> list[str]:
    """The dispatcher's names, each once. Raises UsageError for one that is unknown."""
    names = [backend_name(word, env.dispatcher.names) for word in typed]
    return list(dict.fromkeys(auto.choose(env, memory.timings(env)) if name == "auto" else name for name in names))
