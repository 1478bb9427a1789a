"""`Machine` puts the probes together. Those of diffusers' dispatcher and of a uv project are here too."""

from __future__ import annotations

import ast
import contextlib
import copy
import glob
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from kerneldoctor import catalogue
from kerneldoctor.core import storage
from kerneldoctor.core.environment import Dispatcher, Environment, Hardware, HubRef, UvProject
from kerneldoctor.core.settings import Settings
from kerneldoctor.core.text import conceal, redact
from kerneldoctor.probe import interpreter
from kerneldoctor.probe.app import CallingApp, probe_app
from kerneldoctor.probe.binaries import Elf, Pe
from kerneldoctor.probe.interpreter import Interpreter, describe
from kerneldoctor.probe.libraries import probe_libraries
from kerneldoctor.probe.packages import probe_packages, required_versions
from kerneldoctor.probe.site import Site, read_source, read_text
from kerneldoctor.probe.torch_build import Loader, probe_torch
from kerneldoctor.rules import apps
from kerneldoctor.rules.machine import with_rocm_gpu
from kerneldoctor.rules.requirements import name_of

# Only these go into a report: none holds a path, a host or a secret.
_VARIABLES = (
    "DIFFUSERS_ATTN_BACKEND",
    "DIFFUSERS_ATTN_CHECKS",
    "DIFFUSERS_DISABLE_REMOTE_CODE",
    "DIFFUSERS_TRUST_REMOTE_KERNELS",
    "HF_HUB_OFFLINE",
    "TRANSFORMERS_OFFLINE",
    "XFORMERS_IGNORE_FLASH_VERSION_CHECK",
    "KERNELDOCTOR_INSTALL",
    "KERNELDOCTOR_TRUST",
)
_WANTED = r"(?m)^(?:_REQUIRED_\w+_VERSION\b|class AttentionBackendName\b|_HUB_KERNELS_REGISTRY\b)"
_FUNCTIONS = ("function_attr", "wrapped_forward_attr", "wrapped_backward_attr")
# uv alone writes the lock, always in this form, and a TOML reader is slow on a large one.
_LOCKED = r'(?m)^\[\[package\]\]\nname = "([^"]+)"\nversion = "([^"]+)"'


class Machine:
    """One scan of an environment: the facts, and the means to judge a wheel against it."""

    is_here = True  # False for one that is known only from a saved report
    options: Settings | None = None  # the command's, whose sources decide which earlier failures count

    def __init__(
        self,
        interpreter: Interpreter,
        hardware: Hardware,
        focus: Collection[str] | None,
        caller: CallingApp,
    ) -> None:
        """`focus` names the kernel packages that will be asked about; None means all."""
        self.interpreter = interpreter
        self._stamps = _stamps(interpreter)
        self.focus, self.caller = focus, caller
        self.site = site = Site(interpreter.path)
        self.loader = Loader(interpreter, site)
        torch = probe_torch(site)
        if torch and _by_conda(interpreter, site):
            torch = torch._replace(conda=True)
        if torch and torch.hip:  # with cards of both makes, torch sees only its own
            hardware = hardware._replace(gpus=tuple(sorted(hardware.gpus, key=lambda gpu: gpu.vendor != "amd")))
        dispatcher = probe_dispatcher(site)
        python = describe(interpreter, has_pip=site.dist("pip") is not None)
        packages = probe_packages(python, site, self.loader, focus)
        if interpreter.foreign:
            python = python._replace(has_kerneldoctor=site.dist("kerneldoctor") is not None)
        env = Environment(
            python,
            hardware,
            torch,
            dispatcher,
            packages,
            required_versions(python, packages, site),
            variables={name: os.environ[name] for name in _VARIABLES if name in os.environ},
            uv_project=_probe_uv(interpreter.prefix, site, packages),
            origins={
                "python": "a child process" if interpreter.foreign else "this process",
                "gpus": hardware.origin or "neither NVML nor sysfs shows one",
                "torch": "torch/version.py, libtorch_python and libc10",
                "packages": "dist-info, and the files that RECORD lists",
                "libraries": "torch's requirements, PATH, LD_LIBRARY_PATH and the loader's cache",
                "dispatcher": dispatcher.origin,
                "hub": "the Hub cache, receipts and grants",
            },
        )
        env = with_rocm_gpu(env)
        env = apps.with_app(env, probe_app(caller, interpreter, site, env))
        newest = max(hardware.gpus, key=lambda gpu: gpu.sm) if env.several_gpus else env.gpu
        self.env = env._replace(libraries=probe_libraries(interpreter, site, self.loader, torch, packages, newest))

    def with_env(self, env: Environment) -> Machine:
        """The same scan, with these facts in place of its own."""
        other = copy.copy(self)
        other.env = env
        return other

    def installed_version(self, name: str) -> str | None:
        """Of any distribution, or None if it is absent."""
        dist = self.site.dist(name)
        return self.env.versions.get(name) or (dist.version() if dist else None)

    def is_stale(self) -> bool:
        """Has anything been installed or removed since the scan began?"""
        return self._stamps != _stamps(self.interpreter)

    def inventory(self) -> dict[str, str]:
        """The version of every distribution, so that a saved report can tell what any wheel would lack here."""
        return {name: self.installed_version(name) or "0" for name in sorted(self.site.names())}


def _stamps(python: Interpreter) -> list[object]:
    return [storage.stamp(path) for layout in interpreter.layouts(python) for path in (layout.site, layout.state)]


def _by_conda(interpreter: Interpreter, site: Site) -> bool:
    """pip's metadata says who wrote it. Older conda packages have an egg's, which does not."""
    dist = site.dist("torch")
    installer = dist.installer() if dist else ""
    if installer:
        return installer == "conda"
    return bool(glob.glob("pytorch-[0-9]*.json", root_dir=os.path.join(interpreter.prefix, "conda-meta")))


# A machine that is known only from its saved report.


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
        self.focus, self.caller = None, CallingApp()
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


# diffusers' backends, version floors and Hub repositories, from its source. Importing it would freeze its flags.


def probe_dispatcher(site: Site) -> Dispatcher:
    """That of the installed diffusers, or the catalogue's where there is none to read."""
    folder = site.module("diffusers")
    if folder is None:
        return catalogue.builtin_dispatcher()
    path = os.path.join(folder, "models", "attention_dispatch.py")
    return parse_dispatcher(read_source(path))


def parse_dispatcher(source: str) -> Dispatcher:
    """Reads attention_dispatch.py. What its text does not say is filled in from the catalogue."""
    names: list[str] = []
    floors: dict[str, str] = {}
    hub: dict[str, HubRef] = {}
    members: dict[str, str] = {}
    for node in _statements(source):
        if isinstance(node, ast.ClassDef):
            members = {name: value for item in node.body for name, value in _text_constant(item)}
            names = list(dict.fromkeys(members.values()))
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and isinstance(node.value, ast.Dict):
            for key, call in zip(node.value.keys, node.value.values, strict=True):
                ref = _hub_ref(call)
                if ref and isinstance(key, ast.Attribute) and key.attr in members:
                    hub[members[key.attr]] = ref
        else:
            floors.update((name[len("_REQUIRED_") : -len("_VERSION")], value) for name, value in _text_constant(node))
    builtin = catalogue.builtin_dispatcher()
    if not names:
        return builtin
    known = {name: ref for name, ref in builtin.hub.items() if name in names}
    return Dispatcher(tuple(names), {**builtin.floors, **floors}, {**known, **hub}, "diffusers' source")


def _statements(source: str) -> Iterator[ast.stmt]:
    """Only the wanted top-level statements: parsing the whole file costs ten times as much."""
    for match in re.finditer(_WANTED, source):
        end = re.compile(r"\n[\w@]").search(source, match.end())
        try:
            yield from ast.parse(source[match.start() : end.start() if end else None]).body[:1]
        except (SyntaxError, ValueError, RecursionError):
            continue


def _text_constant(node: ast.stmt) -> Iterator[tuple[str, str]]:
    if isinstance(node, (ast.Assign, ast.AnnAssign)) and isinstance(node.value, ast.Constant):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        if isinstance(target, ast.Name) and isinstance(node.value.value, str):
            yield target.id, node.value.value


def _hub_ref(call: ast.expr) -> HubRef | None:
    if not isinstance(call, ast.Call):
        return None
    positional = zip(("repo_id", "function_attr"), call.args, strict=False)
    keywords = [(keyword.arg, keyword.value) for keyword in call.keywords]
    values = {}
    for name, node in (*positional, *keywords):
        if isinstance(node, ast.Constant) and node.value is not None:
            values[name] = str(node.value)
    if "repo_id" not in values:
        return None
    if values.get("revision"):
        ref = values["revision"]
    elif "version" in values:
        ref = f"v{values['version']}"
    else:
        ref = "main"
    return HubRef(values["repo_id"], ref, tuple(values[name] for name in _FUNCTIONS if name in values))


# The uv project that an environment belongs to.


def _probe_uv(prefix: str, site: Site, names: Collection[str]) -> UvProject | None:
    """None where `uv sync` would leave this environment alone."""
    folder = _project_folder(prefix)
    if folder is None or not os.path.exists(os.path.join(folder, "uv.lock")):
        return None
    locked: dict[str, tuple[str, ...]] = {}
    for name, version in re.findall(_LOCKED, read_text(os.path.join(folder, "uv.lock"))):
        if name in names:
            locked[name] = (*locked.get(name, ()), version)
    urls = {name: dist.wheel_url() for name in names if (dist := site.dist(name))}
    for url in filter(None, urls.values()):
        conceal(url, listed=True)
    return UvProject(folder, locked, {name: redact(url) for name, url in urls.items() if url})


def declarations(folder: str) -> dict[str, list[tuple[str, ...]]]:
    """For each package that the project or a member names, the options of `uv remove` for each place that does."""
    lock = _toml(os.path.join(folder, "uv.lock"))
    projects: dict[str, tuple[str, ...]] = {".": ()}
    for package in lock.get("package", ()):
        source = package.get("source", {})
        if package.get("name") in lock.get("manifest", {}).get("members", ()):
            projects.setdefault(source.get("editable") or source.get("virtual") or ".", ("--package", package["name"]))
    found: dict[str, list[tuple[str, ...]]] = {}
    for path, member in projects.items():
        with contextlib.suppress(AttributeError, TypeError):  # uv would refuse this file too
            for options, lines in _lists(_toml(os.path.join(folder, path, "pyproject.toml"))):
                for name in {name_of(line) for line in lines if isinstance(line, str)}:
                    found.setdefault(name, []).append((*member, *options))
    return found


def _lists(pyproject: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], list[object]]]:
    project, groups = pyproject.get("project", {}), dict(pyproject.get("dependency-groups", {}))
    yield (), project.get("dependencies", [])
    for extra, lines in project.get("optional-dependencies", {}).items():
        yield ("--optional", extra), lines
    yield ("--dev",), [*groups.pop("dev", ()), *pyproject.get("tool", {}).get("uv", {}).get("dev-dependencies", ())]
    for group, lines in groups.items():
        yield ("--group", group), lines


def _toml(path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return dict(tomllib.loads(read_text(path).removeprefix("\ufeff")))
    except (ValueError, RecursionError):
        return {}


def _project_folder(prefix: str) -> str | None:
    named = os.environ.get("UV_PROJECT_ENVIRONMENT")
    if named and os.path.realpath(named) == os.path.realpath(prefix):
        return os.getcwd()
    return os.path.dirname(prefix) if os.path.basename(prefix) == (named or ".venv") else None
