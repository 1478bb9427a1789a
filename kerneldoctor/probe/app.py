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
from kerneldoctor.probe.site import Site, local_path, read_text
from kerneldoctor.rules import apps
from kerneldoctor.rules.requirements import applying, is_behind

_COMFYUI = "comfyui"
_LARGEST_FILE = 1 << 20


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
        requires, owned = _requirements(install, env), catalogue.apps()[_COMFYUI].owns
        # The version that is installed stays, unless ComfyUI is to start and asks for a later one.
        pins = {name: limit for name, limit in requires.items() if limit}
        requires = requires if name == _COMFYUI and not caller.in_process else {}
        for package in filter(env.versions.__contains__, owned):
            if not is_behind(requires.get(package, ""), env.versions[package]):
                pins[package] = f"=={env.versions[package]}"
        app = app._replace(pins=pins, requires=requires)
    if name != _COMFYUI:
        return app
    if caller.in_process:  # kerneldoctor does the calling, so ComfyUI's switches do not limit it
        return app._replace(name=apps.PLAIN)
    if install is None:
        return app
    app = _described(app, install, env)
    return (
        _with_node(app, install, site, env) if own or not install.environments else app
    )  # else another Python runs it


def _requirements(install: comfyui.Install | None, env: Environment) -> dict[str, str]:
    """The range that ComfyUI asks for, of each kernel package that it chooses itself."""
    if not (install and install.source):
        return {}
    content = b""
    path = os.path.join(install.source, catalogue.comfy_layout().requirements)
    with contextlib.suppress(OSError), open(path, "rb") as file:
        content = file.read(_LARGEST_FILE)
    # PowerShell's > writes UTF-16, and pip reads that.
    text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    lines = (line.partition("#")[0].strip(" \t\\") for line in text.splitlines())
    owned = catalogue.apps()[_COMFYUI].owns
    return {item.name: str(item.specifier) for item in applying(lines, env.python) if item.name in owned}


def _described(app: App, install: comfyui.Install, env: Environment) -> App:
    layout = catalogue.comfy_layout()
    app = app._replace(kind=install.kind, folder=install.folder)
    if install.source:
        source = read_text(os.path.join(install.source, layout.marker))
        declared = re.findall(rf"""(?m)^[^#\n]*?add_argument\(\s*["']({layout.flag})["']""", source)
        app = app._replace(flags=tuple(declared) if declared else None)
    # Of Desktop's arguments only the attention flags are kept: others may hold a token.
    if install.arguments is not None:
        return app._replace(start=" ".join(re.findall(layout.flag, install.arguments)))
    if install.kind == "desktop":
        launcher = os.path.normpath(os.path.join(install.folder, layout.desktop_settings))
        settings = comfyui.read_json(launcher)
        given = settings.get(layout.desktop_key) if isinstance(settings, dict) else None
        words = " ".join(f"--{name}" for name in given) if isinstance(given, dict) else ""
        return app._replace(launcher=launcher, start=" ".join(re.findall(layout.flag, words)))
    if install.kind != "portable":
        return app
    vendors = [env.gpu.vendor] if env.gpu else []
    launchers = [os.path.join(install.folder, layout.launcher.format(vendor=v)) for v in (*vendors, "nvidia", "amd")]
    launcher = next(filter(os.path.isfile, launchers), launchers[0])
    return app._replace(launcher=launcher, start=_start(launcher) or layout.start)


def _with_node(app: App, install: comfyui.Install, site: Site, env: Environment) -> App:
    layout = catalogue.comfy_layout()
    attention = read_text(os.path.join(install.source, layout.hook_file)) if install.source else ""
    moved = re.search(r'--base-directory[ =]+(?:"([^"]+)"|(\S+))', install.arguments or app.start or "")
    base = os.path.join(install.folder, moved[1] or moved[2]) if moved else install.base or install.source
    if not (base and os.path.isdir(os.path.join(base, layout.nodes))) or (attention and layout.hook not in attention):
        return app
    node = os.path.join(os.path.realpath(base), layout.nodes, layout.node_file)
    installed = site.module("kerneldoctor")
    is_too_old = installed and os.path.isdir(installed) and not os.path.exists(os.path.join(installed, "comfyui.py"))
    needs = None if env.python.has_kerneldoctor and not is_too_old else _own_origin()
    return app._replace(node=node, has_node="kerneldoctor.comfyui" in read_text(node), node_needs=needs)


def _own_origin() -> str:
    """Where this kerneldoctor came from, as pip takes it."""
    root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    dist = Site([root]).dist("kerneldoctor")
    if dist is None:  # it runs from its source
        return root
    origin = comfyui.read_json(os.path.join(dist.info, "direct_url.json")) or {}
    url = origin.get("url", "")
    if url.startswith("file:") and "vcs_info" not in origin:
        url = local_path(url) if os.path.exists(local_path(url)) else ""
    elif "vcs_info" in origin:
        url = "{vcs}+{url}@{commit_id}".format(url=url, **origin["vcs_info"])
    return redact(url) or f"kerneldoctor=={dist.version()}"


def _start(launcher: str) -> str | None:
    """The command that starts ComfyUI, without others on its line: those may set a token."""
    from charset_normalizer import from_bytes

    text = ""
    with contextlib.suppress(OSError), open(launcher, "rb") as file:
        text = str(from_bytes(file.read(_LARGEST_FILE)).best() or "")
    for line in re.sub(r"\^\r?\n\s*", " ", text).splitlines():
        if re.match(r"(?i)\s*@?(rem\b|::|echo\b)", line):
            continue
        for command in re.findall(r'(?:"[^"]*"|(?!\d>)[^&|<>"])+', line):
            if catalogue.comfy_layout().entry in command:
                return redact(printable(re.sub(r"  +", " ", command.strip())))
    return None
