"""The one judgement of whether a backend can be used here. Every command and `ensure_backend()` ask this."""

from __future__ import annotations

from collections.abc import Sequence

from kerneldoctor import catalogue
from kerneldoctor.core.environment import App, Environment
from kerneldoctor.core.finding import USABLE, Finding, Verdict, error, errors, unique
from kerneldoctor.rules import apps, backends, builds, conflicts, fixes, triton


def verdict(env: Environment, name: str) -> Verdict:
    """The backend's own verdict, unless no model can even be imported."""
    own = backends.own_verdict(env, name)
    if own.status in USABLE and env.damaged_stores:
        own = own._replace(findings=(*own.findings, *fixes.damaged_stores(env)))
    fatal = conflicts.model_blockers(env)
    if not fatal or own.status == "unsupported":
        return own
    if own.status in USABLE:
        return Verdict(name, "broken", (*fatal, *own.findings))
    said = {finding.identity for finding in own.findings}
    return own._replace(findings=(*own.findings, *(finding for finding in fatal if finding.identity not in said)))


def all_verdicts(env: Environment) -> list[Verdict]:
    """For each backend that this diffusers has, and for kerneldoctor's own."""
    order = {name: place for place, name in enumerate(catalogue.backends())}
    names = dict.fromkeys([*map(catalogue.from_diffusers, env.dispatcher.names), *filter(catalogue.is_ours, order)])
    return [verdict(env, name) for name in sorted(names, key=lambda name: order.get(name, len(order)))]


def obstacles(env: Environment, names: Sequence[str]) -> list[Finding]:
    """What stands in the way of these backends, and that an install of them cannot fix."""
    packages = catalogue.package_names(names)
    found: list[Finding] = []
    fixable: set[tuple[str, str]] = set()
    for name in names:
        own = backends.own_verdict(env, name)
        found += _own_obstacles(env, own)
        fixable.update(finding.identity for finding in own.findings)
    for finding in conflicts.model_blockers(env):
        if finding.facts.package not in packages and finding.identity not in fixable:
            found.append(finding)
    return list(unique(found))


def _own_obstacles(env: Environment, own: Verdict) -> list[Finding]:
    faults = errors(own.findings)
    spec = catalogue.package_of(own.name)
    if own.status == "unsupported" or spec is None or not faults:
        return faults
    if not spec.installable:
        message = f"kerneldoctor installs only wheels, and {spec.name} has none: {spec.advice or 'see its own guide'}"
        return [error("no-wheel", message, faults[0].fix), *faults]
    package = env.packages.get(spec.name)
    unfixable = ["torch-missing", "store-damaged"]
    pin = env.app.pins.get(spec.name, "")
    too_old = builds.too_old(env, own.name, spec.name, pin[2:].strip()) if pin.startswith("==") else None
    if too_old:
        message = f"{too_old.message}. ComfyUI chooses its version, so kerneldoctor does not change it"
        return [error("package-too-old", message, "Update ComfyUI, with its requirements.")]
    if package and package.shadowed_by:
        unfixable.append("package-clash")
    elif package and backends.is_out_of_reach(package, spec.modules[0]):
        unfixable.append("import-failed")
    found = [finding for finding in faults if finding.code in unfixable]
    if spec.needs_triton and triton.installed(env):
        found += triton.for_kernel(backends.served(env, own.name), spec.name)
    return found


def is_sound(env: Environment, names: Sequence[str]) -> bool:
    """Is the package of these backends installed, and in need of nothing but additions?"""
    spec = catalogue.package_of(names[0])
    if spec is None or spec.name not in env.packages:
        return False
    for name in names:
        faults = errors(backends.installed_findings(env, spec, env.packages[spec.name], name))
        if not all(map(backends.is_absence, faults)):
            return False
    return True


def needs_replacing(env: Environment, name: str) -> bool:
    """Would an install have to take away something that is here?"""
    faults = errors(backends.own_verdict(env, name).findings)
    return any(not backends.is_absence(fault) and fault.code != "hub-untrusted" for fault in faults)


def concerns_app(env: Environment, judged: Verdict) -> bool:
    """Can the app call it? A broken wheel counts too, as something was installed to import it."""
    if apps.can_call(env, judged.name):
        return True
    spec = catalogue.package_of(judged.name)
    if spec is None or catalogue.usual_backend(spec.name) != judged.name:
        return False
    return is_fault(backends.own_verdict(env, judged.name))


def is_fault(judged: Verdict) -> bool:
    """Is it broken? A package that an app installed for other uses may be older than its attention kernel.

    A backend that the catalogue lacks may fail only for being sparse, or meant for another GPU.
    """
    if judged.status != "broken" or judged.name not in catalogue.backends():
        return False
    package = catalogue.package_of(judged.name)
    return not (package and package.shared and judged.findings[0].code == "package-too-old")


def attn_implementation(env: Environment, backend: str) -> str:
    """The value with which transformers runs this ready backend, or else its own SDPA."""
    env = apps.with_app(env, App("transformers"))
    own, spec = apps.switch(env, backend), catalogue.package_of(backend)
    package = env.packages.get(spec.name) if spec else None
    too_old = package and builds.too_old(env, backend, package.name, package.version)
    refused = backend in env.dispatcher.hub and (
        apps.is_from_wheelhouse(env, backend) or builds.kernels_out_of_range(env)
    )
    if own is None or too_old or refused or not apps.can_call(env, backend):
        own = apps.switch(env, "native")
    assert own
    return apps.switch_value(env, own)
