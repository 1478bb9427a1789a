"""A machine that is known only from its saved report."""

from __future__ import annotations

from collections.abc import Iterable

from kerneldoctor import catalogue
from kerneldoctor.binary import Elf, Pe
from kerneldoctor.model.environment import Environment
from kerneldoctor.probe import interpreter
from kerneldoctor.probe.app import Asker
from kerneldoctor.probe.loader import Loader
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.site import Site
from kerneldoctor.rules.ranges import name_of


class _NoLoader(Loader):
    """Knows no library of that machine, and must not answer with those of this one."""

    glibcxx = None

    def missing_from_torch(self, symbols: Iterable[str], kind: type[Elf | Pe]) -> set[str] | None:
        return None if set(symbols) else set()

    def find(self, name: str, first: Iterable[str] = ()) -> str | None:
        """Any library may be there. A GPU runtime is judged by torch's own, and no second one is counted on."""
        return None if name.startswith(("libcudart", "libamdhip64")) else name

    def missing_versions(self, needed: Iterable[tuple[str, str]], first: Iterable[str]) -> tuple[str, ...]:
        return ()


class AbsentMachine(Machine):
    """Wheels can be judged against it. Its `interpreter` is this one, which serves only to run pip."""

    is_here = False

    def __init__(self, env: Environment) -> None:
        self.interpreter = interpreter.running()
        self.focus, self.asker = None, Asker()
        self.site = Site(())
        self.loader = _NoLoader(self.interpreter, self.site)
        self.env = _with_known_triton(env)

    def installed_version(self, name: str) -> str | None:
        """None also where the report does not say."""
        return self.env.versions.get(name) or (self.env.installed or {}).get(name)


def _with_known_triton(env: Environment) -> Environment:
    """The triton that torch asks for is fetched by name, and a report must not get to name any package it likes."""
    torch = env.packages.get("torch")
    if torch is None:
        return env
    kept = [
        line for line in torch.requires if "triton" not in name_of(line) or name_of(line) in catalogue.triton_names()
    ]
    return env._replace(packages={**env.packages, "torch": torch._replace(requires=tuple(kept))})
