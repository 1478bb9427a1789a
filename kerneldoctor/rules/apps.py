"""The app that calls the kernel: which backends it can call, and how each is switched on."""

from __future__ import annotations

import ntpath
import re
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import AppSpec, Switch
from kerneldoctor.core.environment import App, Environment
from kerneldoctor.core.finding import Finding, note, warning
from kerneldoctor.core.text import printable, redact
from kerneldoctor.core.versions import older
from kerneldoctor.rules import fixes

PLAIN = "torch"


def detect(installed: Container[str]) -> str:
    """The app, where no folder tells: the first whose distribution is installed."""
    found = (spec.name for spec in catalogue.apps().values() if spec.distribution and spec.distribution in installed)
    return next(found, PLAIN)


def with_app(env: Environment, app: App) -> Environment:
    """The same machine, for this app. Outside diffusers, its release does not limit which backends there are."""
    env, installed, newest = env._replace(app=app), env.dispatcher, catalogue.builtin_dispatcher()
    if dispatches(env):
        return env
    names = tuple(dict.fromkeys([*installed.names, *(name for name in newest.names if name in catalogue.backends())]))
    hub, version = {**newest.hub, **installed.hub}, env.versions.get(spec(env).distribution or "")
    for item in spec(env).calls:
        for since, ref in item.refs.items():
            if version and not older(version, since):
                hub[item.backend] = hub[item.backend]._replace(ref=ref)
    return env._replace(dispatcher=installed._replace(names=names, hub=hub))


def as_named(env: Environment, name: str | None) -> Environment:
    """A saved or pasted environment, for the app that --app names."""
    return with_app(env, env.app._replace(name=name, option=name)) if name else env


def spec(env: Environment) -> AppSpec:
    """The app's entry. One that only a later kerneldoctor knows is taken for plain torch."""
    return catalogue.apps().get(env.app.name) or catalogue.apps()[PLAIN]


def dispatches(env: Environment) -> bool:
    """Do its kernels go through diffusers' dispatcher?"""
    return env.app.name == "diffusers"


def floors(env: Environment) -> Mapping[str, str]:
    """The oldest versions that it accepts, by a backend's `floor`."""
    if dispatches(env):
        return env.dispatcher.floors
    return {**catalogue.apps()[PLAIN].floors, **spec(env).floors}


def switch(env: Environment, backend: str) -> Switch | None:
    """How some release of the app is told to use this backend."""
    return next((item for item in spec(env).calls if item.backend == backend), None)


def can_call(env: Environment, backend: str) -> bool:
    """Can this copy of the app use the backend by itself? A switch that cannot be checked is assumed to exist."""
    app, found = spec(env), switch(env, backend)
    if not app.calls:
        listed = catalogue.backends().get(backend)
        return dispatches(env) or bool(listed and listed.caller)
    if found is None:
        return False
    if app.switched_by == "flag":
        return not found.value or env.app.flags is None or found.value in env.app.flags
    return not older(env.versions.get(app.distribution or ""), found.since)


def lack(env: Environment, backend: str) -> str:
    """Why it cannot call this backend."""
    app, found = spec(env), switch(env, backend)
    if found is None:
        return f"{app.title} cannot call {backend}"
    since = f", from {found.since}" if found.since else ""
    return f"only a newer {app.title} can call {backend}{since}"


# How a kernel is switched on in each app: a line of code, a flag, or an argument.


class Use(NamedTuple):
    """What a report says about switching a kernel on."""

    line: str | None = None
    needs: str | None = None  # what that line lacks in this environment


def how_to_use(env: Environment, backends: Sequence[str], *, as_best: bool = False, exact: bool = False) -> Use:
    """For the first of these. `as_best` says that `best` chose it, so code may simply ask for "best"."""
    app = spec(env)
    switches = [switch(env, name) for name in backends if can_call(env, name) and not is_from_wheelhouse(env, name)]
    own = next(filter(None, switches), None)
    if app.switched_by == "flag":
        flag = _flag_line(env, own) if own else None
        served = [name for name in backends if name != "native" and _node_calls(env, name)]
        return _node_use(env, ("exact" if exact else "best") if as_best else served[0], flag) if served else Use(flag)
    if own:
        return Use(app.use.format(f'"{switch_value(env, own)}"'))
    names = [f'"{name}"' for name in backends if name != "native"]
    if not names:
        return Use()
    if not env.python.has_kerneldoctor:
        chosen = ["--exact"] * exact if as_best else [f"--backend={name}" for name in backends if name != "native"]
        needs = (
            f"app.py stands for your script. To call it from code, install kerneldoctor for {env.python.executable}."
        )
        return Use(fixes.run(env, *chosen), needs)
    arguments = ['"best"', *(["exact=True"] if exact else [])] if as_best else names
    if env.app.option and env.app.option != detect(env.versions):
        arguments.append(f'app="{env.app.option}"')
    # What an app cannot call by itself, kerneldoctor calls for it.
    template = app.use if app.switched_by == "code" else catalogue.apps()[PLAIN].use
    return Use(template.format(", ".join(arguments)))


def caveats(env: Environment, backends: Sequence[str]) -> list[Finding]:
    """What to know before switching these on."""
    sparse = [name for name, item in catalogue.backends().items() if item.sparse and name in backends]
    message = "{} skips part of the attention, so it changes the picture. It is used only where it is named"
    return [*not_callable(env, backends), *(note("advice", message.format(name)) for name in sparse)]


def not_callable(env: Environment, backends: Sequence[str]) -> list[Finding]:
    """A warning for each of these that nothing can switch on in this app."""
    if spec(env).switched_by != "flag":
        return []
    found = []
    for name in backends:
        if not can_call(env, name) and not _node_calls(env, name) and catalogue.package_of(name):
            fix = f"Update {spec(env).title}." if switch(env, name) else fixes.own(env, "install")
            found.append(warning("no-effect", lack(env, name), fix))
    return found


def is_from_wheelhouse(env: Environment, backend: str) -> bool:
    """transformers cannot load such a Hub kernel: it reads only the Hub's cache."""
    return backend in env.hub and env.hub[backend].carried


def switch_value(env: Environment, item: Switch) -> str:
    """The argument that names this kernel to the app."""
    ref, kernel = env.dispatcher.hub.get(item.backend), env.hub.get(item.backend)
    if ref is None:
        return item.value
    # By commit, so that transformers loads the code that was trusted and tested.
    return item.value.format(kernel=f"{ref.repo}@{kernel.commit if kernel and kernel.commit else ref.ref}")


def _node_calls(env: Environment, backend: str) -> bool:
    return env.app.has_node and bool(getattr(catalogue.backends().get(backend), "caller", None))


def _node_use(env: Environment, mode: str, flag: str | None) -> Use:
    title, origin = catalogue.comfy_layout().node_title, env.app.node_needs
    line = f'restart ComfyUI, and add the node "{title}" just before the sampler, with mode {mode}'
    line += f". Or, with no node and no checks: {flag}" if flag else ""
    if origin is None:
        return Use(line)
    commands = [fixes.pip(env, "install", origin)]
    if env.python.installer == "embedded" and not origin.endswith(".whl") and "==" not in origin:
        # An embedded Python cannot see the tools that pip sets aside for a build.
        commands = [fixes.pip(env, "install", "hatchling"), fixes.pip(env, "install", "--no-build-isolation", origin)]
    steps = ", then ".join(f"`{command}`" for command in commands)
    return Use(line, f"The node needs this kerneldoctor in ComfyUI's Python. Run {steps}. That does not change torch.")


def flag_place(env: Environment) -> str:
    """Where ComfyUI's user puts a flag."""
    usual = catalogue.comfy_layout().managed_setting if env.app.kind == "desktop" else "the command that starts ComfyUI"
    return env.app.launcher or usual


def _flag_line(env: Environment, item: Switch) -> str | None:
    if not item.value:
        return item.how or None
    app, layout = env.app, catalogue.comfy_layout()
    flags = [item.value, *(flag for package, flag in item.beside.items() if package in env.packages)]
    said = " ".join(flags)
    if app.flags is None and item.since:
        said += f" (from ComfyUI {item.since})"
    if app.kind == "desktop" and app.launcher:
        entries = ", ".join(f'"{flag.removeprefix("--")}": ""' for flag in flags)
        return f'{said}; with ComfyUI closed, add {entries} to "{layout.desktop_key}" in {app.launcher}'
    if not (app.launcher and app.start):
        return f"{said}; add it to {flag_place(env)}, in place of any other attention flag"
    launcher, words = ntpath.basename(app.launcher), app.start.split()
    if all(flag in words for flag in flags):
        return f"{said}; {launcher} has it already"
    # ComfyUI refuses two attention flags.
    start = re.sub(rf"\s+{layout.flag}(?!\S)", "", app.start)
    line = " ".join([start, *(flag for flag in flags if flag not in start.split())])
    return redact(printable(f"{said}; in {launcher}, change the line that starts ComfyUI to: {line}"))
