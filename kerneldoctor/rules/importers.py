"""Who imports one of torch's companions here, although nobody asked for it."""

from __future__ import annotations

import re

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import Import
from kerneldoctor.model.environment import Environment, Package
from kerneldoctor.model.versions import minor, older
from kerneldoctor.rules import apps


def of(env: Environment, package: Package) -> str | None:
    """The app, or the library of it, whose models cannot be imported without this package's import."""
    for row in rows(env, package.name):
        if not older(package.version, row.package_from):
            return label(env, row)
    return None


def is_required(env: Environment, module: str) -> bool:
    """Is it among those that the app's models are imported from? Then the app cannot do without it."""
    models = catalogue.models().get(env.app.name)
    return models is not None and any(re.split("[:.]", name)[0] == module for name in models.names)


def rows(env: Environment, name: str) -> list[Import]:
    """The catalogue's entries that hold for this app, with the installed releases of its libraries."""
    return [row for row in catalogue.imports() if row.package == name and _holds(env, row)]


def label(env: Environment, row: Import) -> str:
    """The importer, as a message names it."""
    return f"{row.by} {env.versions[row.by]}" if row.since else apps.spec(env).title


def _holds(env: Environment, row: Import) -> bool:
    if row.since is None:
        return row.by == env.app.name
    version = env.versions.get(row.by)
    if version is None or row.by not in apps.spec(env).imports:
        return False
    return not older(version, row.since) and not older(row.through, minor(version))
