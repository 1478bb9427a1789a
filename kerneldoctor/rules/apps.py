"""Who will call the kernel: which app that is, which backends it can call, and what it accepts."""

from __future__ import annotations

from collections.abc import Container, Mapping

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import AppSpec, Switch
from kerneldoctor.core.environment import App, Environment
from kerneldoctor.core.versions import older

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
    """Can this copy of the app use the backend by itself? A switch that cannot be looked for is taken to be there."""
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
