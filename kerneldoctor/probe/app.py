"""Which app will call the kernel, and what its own files say."""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.catalogue.names import app_name
from kerneldoctor.core.environment import App, Environment
from kerneldoctor.core.text import printable, redact
from kerneldoctor.probe import comfyui
from kerneldoctor.probe.interpreter import Interpreter
from kerneldoctor.probe.site import Site, read_text
from kerneldoctor.rules import apps
from kerneldoctor.rules.requirements import applying

_COMFYUI = "comfyui"
_LARGEST_LAUNCHER = 1 << 20


class CallingApp(NamedTuple):
    """Who wants to know."""

    app: str | None = None  # as --app named it
    in_process: bool = False  # the app itself, through ensure_backend()

    @staticmethod
    def of(app: str | None, *, in_process: bool = False) -> CallingApp:
        """With KERNELDOCTOR_APP filling in. Raises UsageError for an app that is unknown."""
        typed = os.environ.get("KERNELDOCTOR_APP", "").strip() or None if app is None else app
        return CallingApp(None if typed is None else app_name(typed), in_process)


def probe_app(caller: CallingApp, interpreter: Interpreter, site: Site, env: Environment) -> App:
    """ComfyUI by its folder, else the app by its distribution, unless one is named."""
    homes = dict.fromkeys([interpreter.prefix, os.path.dirname(interpreter.executable)])
    own = next(filter(None, map(comfyui.around, homes)), None)
    if caller.in_process:
        install = own or next(map(comfyui.at, filter(comfyui.is_source, site.path)), None)
    else:
        install = own or comfyui.here()
    libraries = [name for name in catalogue.apps() if name in env.packages or site.module(name)]
    name = caller.app or (_COMFYUI if install else apps.detect(libraries))
    app = App(name, option=caller.app or (name if install and not own else None))
    if install or name == _COMFYUI:
        app = app._replace(pins=_pins(install, env))
    if name != _COMFYUI:
        return app
    if caller.in_process:  # kerneldoctor does the calling, so ComfyUI's switches do not limit it
        return app._replace(name=apps.PLAIN)
    return _described(app, install, env) if install else app


def _pins(install: comfyui.Install | None, env: Environment) -> dict[str, str]:
    """The version that is installed stays; for one that is absent, ComfyUI's requirements decide."""
    owned, pins = catalogue.apps()[_COMFYUI].owns, {}
    if install and install.source:
        path = os.path.join(install.source, catalogue.comfy_layout().requirements)
        lines = (line.partition("#")[0].strip("\ufeff \t\\") for line in read_text(path).splitlines())
        pins = {
            item.name: str(item.specifier)
            for item in applying(lines, env.python)
            if item.name in owned and item.specifier
        }
    return {**pins, **{name: f"=={env.versions[name]}" for name in owned if name in env.versions}}


def _described(app: App, install: comfyui.Install, env: Environment) -> App:
    layout = catalogue.comfy_layout()
    app = app._replace(kind=install.kind, folder=install.folder)
    if install.source:
        source = read_text(os.path.join(install.source, layout.marker))
        declared = re.findall(rf"""(?m)^[^#\n]*?add_argument\(\s*["']({layout.flag})["']""", source)
        app = app._replace(flags=tuple(declared) if declared else None)
    if install.kind == "desktop":
        return app._replace(launcher=os.path.normpath(os.path.join(install.folder, layout.desktop_settings)))
    if install.kind != "portable":
        return app
    vendors = [env.gpu.vendor] if env.gpu else []
    launchers = [os.path.join(install.folder, layout.launcher.format(vendor=v)) for v in (*vendors, "nvidia", "amd")]
    launcher = next(filter(os.path.isfile, launchers), launchers[0])
    return app._replace(launcher=launcher, start=_start(launcher) or layout.start)


def _start(launcher: str) -> str | None:
    """The command that starts ComfyUI, without others on its line: those may set a token."""
    from charset_normalizer import from_bytes

    text = ""
    with contextlib.suppress(OSError), open(launcher, "rb") as file:
        text = str(from_bytes(file.read(_LARGEST_LAUNCHER)).best() or "")
    for line in re.sub(r"\^\r?\n\s*", " ", text).splitlines():
        if re.match(r"(?i)\s*@?(rem\b|::|echo\b)", line):
            continue
        for command in re.findall(r'(?:"[^"]*"|(?!\d>)[^&|<>"])+', line):
            if catalogue.comfy_layout().entry in command:
                return redact(printable(re.sub(r"  +", " ", command.strip())))
    return None
