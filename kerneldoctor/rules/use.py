"""How a kernel is switched on in each app: a line of code, a flag, or an argument."""

from __future__ import annotations

import ntpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import Switch
from kerneldoctor.core.environment import App, Environment
from kerneldoctor.core.finding import Finding, warning
from kerneldoctor.core.text import printable, redact
from kerneldoctor.rules import apps, builds, fixes


class Use(NamedTuple):
    """What a report says about switching a kernel on."""

    line: str | None = None
    needs: str | None = None  # what that line lacks in this environment


def of(env: Environment, backends: Sequence[str], *, as_best: bool = False, exact: bool = False) -> Use:
    """For the first of these. `as_best` says that the walk chose it, so code may simply ask for "best"."""
    app = apps.spec(env)
    switches = [apps.switch(env, name) for name in backends if apps.can_call(env, name) and not _is_carried(env, name)]
    own = next(filter(None, switches), None)
    if app.switched_by == "flag":
        return Use(_flag_line(env, own) if own else None)
    if own:
        return Use(app.use.format(f'"{_value(env, own)}"'))
    names = [f'"{name}"' for name in backends if name != "native"]
    if not names:
        return Use()
    arguments = ['"best"', *(["exact=True"] if exact else [])] if as_best else names
    if env.app.option and env.app.option != apps.detect(env.versions):
        arguments.append(f'app="{env.app.option}"')
    # What an app cannot call by itself, kerneldoctor calls for it.
    template = app.use if app.switched_by == "code" else catalogue.apps()[apps.PLAIN].use
    needs = f"To switch it on, kerneldoctor itself must be installed for {env.python.executable}; it brings no torch."
    return Use(template.format(", ".join(arguments)), None if env.python.has_kerneldoctor else needs)


def out_of_reach(env: Environment, backends: Sequence[str]) -> list[Finding]:
    """A warning for each of these that nothing can switch on in this app."""
    if apps.spec(env).switched_by != "flag":
        return []
    found = []
    for name in backends:
        if not apps.can_call(env, name) and catalogue.package_of(name):
            fix = f"Update {apps.spec(env).title}." if apps.switch(env, name) else fixes.own(env, "install")
            found.append(warning("no-effect", apps.lack(env, name), fix))
    return found


def attn_implementation(env: Environment, backend: str) -> str:
    """The value with which transformers runs this ready backend, or else its own SDPA."""
    env = apps.with_app(env, App("transformers"))
    own, spec = apps.switch(env, backend), catalogue.package_of(backend)
    package = env.packages.get(spec.name) if spec else None
    too_old = package and builds.too_old(env, backend, package.name, package.version)
    refused = backend in env.dispatcher.hub and (_is_carried(env, backend) or builds.kernels_out_of_range(env))
    if own is None or too_old or refused or not apps.can_call(env, backend):
        own = apps.switch(env, "native")
    assert own
    return _value(env, own)


def _is_carried(env: Environment, backend: str) -> bool:
    """transformers seeks a Hub kernel in the Hub's cache, where one from a wheelhouse does not lie."""
    return backend in env.hub and env.hub[backend].carried


def _value(env: Environment, switch: Switch) -> str:
    ref, kernel = env.dispatcher.hub.get(switch.backend), env.hub.get(switch.backend)
    if ref is None:
        return switch.value
    # By commit, so that transformers loads the code that was trusted and tested.
    return switch.value.format(kernel=f"{ref.repo}@{kernel.commit if kernel and kernel.commit else ref.ref}")


def _flag_line(env: Environment, switch: Switch) -> str | None:
    if not switch.value:
        return switch.how or None
    app, layout = env.app, catalogue.comfy_layout()
    flags = [switch.value, *(flag for package, flag in switch.beside.items() if package in env.packages)]
    said = " ".join(flags)
    if app.flags is None and switch.since:
        said += f" (from ComfyUI {switch.since})"
    if app.kind == "desktop":
        entries = ", ".join(f'"{flag.removeprefix("--")}": ""' for flag in flags)
        return f'{said}; with ComfyUI closed, add {entries} to "{layout.desktop_key}" in {app.launcher}'
    if not (app.launcher and app.start):
        return f"{said}; add it to the command that starts ComfyUI, in place of any other attention flag"
    launcher, words = ntpath.basename(app.launcher), app.start.split()
    if all(flag in words for flag in flags):
        return f"{said}; {launcher} has it already"
    # ComfyUI refuses two attention flags.
    start = re.sub(rf"\s+{layout.flag}(?!\S)", "", app.start)
    line = " ".join([start, *(flag for flag in flags if flag not in start.split())])
    return redact(printable(f"{said}; in {launcher}, change the line that starts ComfyUI to: {line}"))
