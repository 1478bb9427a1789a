"""Kernels that the next `uv sync` would take away or bring back, and the line that prevents it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment, Package, UvProject
from kerneldoctor.model.finding import Finding, warning
from kerneldoctor.rules import advice
from kerneldoctor.rules.backends import own_verdict
from kerneldoctor.rules.subject import Subject


def unlocked(env: Environment) -> list[Finding]:
    """A note for each kernel that works, and that the project's lock lacks or holds at another version."""
    project, found = env.uv_project, []
    if project is None:
        return []
    for name, package in env.packages.items():
        if name not in catalogue.packages() or package.version in project.locked.get(name, ()):
            continue
        users = [spec.name for spec in catalogue.backends().values() if spec.package == name]
        if not any(own_verdict(env, user).status == "ready" for user in users):
            continue
        fate = "replace" if name in project.locked else "remove"
        predicate = f"is not in uv.lock, so the next `uv sync` will {fate} it"
        pins = [_pin(project, item) for item in (package, *_undeclared(env, project, name))]
        # Without --no-sync, uv would also act at once on whatever else differs from the lock, torch included.
        fix = advice.command(env.python, "uv", "add", "--project", project.folder, "--no-sync", *pins)
        found.append(Subject.of(package).note("advice", predicate, fix))
    return found


def coming_back(
    env: Environment, names: Sequence[str], declared: Mapping[str, Sequence[Sequence[str]]]
) -> list[Finding]:
    """For those about to be removed that the lock holds, a warning for each place that declares them."""
    project, found = env.uv_project, []
    if project is None:
        return []
    for name in filter(project.locked.__contains__, names):
        message = f"{name} is in uv.lock, so the next `uv sync` will bring it back"
        for options in declared.get(name, ()):
            fix = advice.command(env.python, "uv", "remove", "--project", project.folder, "--no-sync", *options, name)
            found.append(warning("advice", f"{message} ({' '.join(options)})" if options else message, fix))
        if name not in declared:
            fix = advice.command(
                env.python, "uv", "tree", "--project", project.folder, "--frozen", "--invert", "--package", name
            )
            found.append(warning("advice", f"{message}; this shows what requires it", fix))
    return found


def _undeclared(env: Environment, project: UvProject, name: str) -> list[Package]:
    """What the kernel needs without saying so."""
    tritons = catalogue.triton_names() if catalogue.packages()[name].needs_triton else ()
    return [env.packages[item] for item in tritons if item in env.packages and item not in project.locked]


def _pin(project: UvProject, package: Package) -> str:
    url = project.wheels.get(package.name)
    return f"{package.name} @ {url}" if url else f"{package.name}=={package.version}"
