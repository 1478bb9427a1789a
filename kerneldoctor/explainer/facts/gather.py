"""Puts what a text says together, as the Environment that the rules take."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core.environment import App, Environment, Python
from kerneldoctor.core.finding import Finding
from kerneldoctor.explainer.facts import machine, software
from kerneldoctor.explainer.facts.printed import find_printed
from kerneldoctor.explainer.facts.statements import statements
from kerneldoctor.explainer.search import Text

_ORIGIN = {"facts": "pasted text; whatever it leaves out is unknown"}


class Facts(NamedTuple):
    """An environment, and what else a text says that an Environment has no place for."""

    env: Environment
    absent: frozenset[str] = frozenset()  # packages that the text says are not installed
    toolkit: str | None = None  # a CUDA version that the text does not tie to torch
    wanted: tuple[str, ...] = ()  # backends that were asked for
    vendor: str | None = None  # of a GPU whose model is not known
    reported: tuple[Finding, ...] | None = None  # by a pasted `check`, which saw more than it printed
    cudnn: str | None = None  # the major version of the cuDNN that is said to be there
    app_known: bool = True  # false where nothing shows the app, and the environment's is only the default
    app_given: bool = False  # the user named it

    @property
    def complete(self) -> bool:
        """True when a probe made the environment, so that what it lacks is really absent."""
        return "facts" not in self.env.origins


def gather(text: Text) -> Facts:
    """All that a cleaned text says about its environment."""
    printed = find_printed(text)
    text = printed.rest if printed else text
    lower = text.lines.lower()
    said = statements(lower)
    python, hardware = machine.read_python(text, said), machine.read_hardware(text, said, lower)
    if python.machine is None and any(machine.is_on_arm(gpu) for gpu in hardware.gpus):
        python = python._replace(machine="aarch64")
    versions = software.read_versions(text, said, lower)
    app = _app(text, versions, python)
    env = Environment(
        python,
        hardware,
        software.read_torch(text, said, versions, python),
        catalogue.builtin_dispatcher(),
        {name: software.package(name, version, python) for name, version in versions.items()},
        versions,
        origins=_ORIGIN,
        app=app or App(),
    )
    absent = software.read_absent(said) - set(versions)
    toolkit = machine.stated(said, "cuda", r"v?(1\d\.\d)")
    wanted = _backends(said.get("wanted", [])[:20])
    wheels = (version[0] for name, version in versions.items() if name.startswith("nvidia-cudnn"))
    cudnn = next(wheels, None) or machine.stated(said, "cudnn", r"v?([789])")
    reported = printed.findings if printed else None
    return Facts(env, absent, toolkit, wanted, machine.read_vendor(said), reported, cudnn, app is not None)


def _app(text: Text, versions: Mapping[str, str], python: Python) -> App | None:
    """A text shows only a part of what is installed, so one that shows no app is not taken for plain torch."""
    for spec in catalogue.apps().values():
        if spec.traces and text.first(*spec.traces):
            # A command finds diffusers by itself, and ComfyUI beside its embedded Python.
            found_again = spec.name == App().name or python.installer == "embedded"
            return App(spec.name, option=None if found_again else spec.name)
        if spec.distribution in versions:
            return App(spec.name)
    return None


def _backends(values: list[str]) -> tuple[str, ...]:
    spelled = re.sub(r"flash[-_ ]?att(?:n|ention)[-_ ]?([234])\b", r"flash\1", " ".join(values))
    words = (word.replace("-", "_") for word in re.findall(r"[\w-]+", spelled))
    names = (catalogue.aliases().get(word, [word])[-1] for word in words)
    return tuple(dict.fromkeys(name for name in names if name in catalogue.backends()))
