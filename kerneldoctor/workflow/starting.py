"""`check --run`: whether the app's models really import, and how to mend them if they do not."""

from __future__ import annotations

from kerneldoctor import catalogue
from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.model.environment import Environment, Package
from kerneldoctor.model.finding import Finding, note
from kerneldoctor.probe.packages import outline
from kerneldoctor.probe.site import Dist, Site
from kerneldoctor.rules import apps, model_trials, neighbours, replacing, requirements
from kerneldoctor.trial import memory
from kerneldoctor.trial.starting import Start, import_models, top_levels


def try_models(env: Environment) -> tuple[dict[str, Finding], list[Finding]]:
    """The outcome, as entries for `failed_trials`, and what else there is to say. It is stored where that is safe."""
    start = import_models(env)
    if not start.passed and (start.finding is None or start.finding.severity != "error"):
        earlier = {key: env.failed_trials[key] for key in model_trials.own_keys(env)}
        return earlier, [start.finding] if start.finding else []
    if start.finding:
        key = model_trials.failure_key(env, start.culprit.name if start.culprit else None)
        outcome = {key: start.finding._replace(fix=_fix(env, start))}
        message = f"in the last `check --run`, {start.finding.message}"
        lasting = {key: start.finding._replace(message=message)} if _can_be_keyed(env, start) else {}
    else:
        outcome = lasting = _disproved(env)
    try:
        memory.record_trials(env, {**dict.fromkeys(model_trials.own_keys(env)), **lasting})
    except KernelDoctorError as exc:
        return outcome, [exc.finding._replace(severity="warning")]
    return outcome, []


def _disproved(env: Environment) -> dict[str, Finding]:
    """The guesses about packages. The child does not see the variable that the other guess is about."""
    found = {}
    for guess in neighbours.guessed_blockers(env):
        if guess.facts.package:
            found[model_trials.pass_key(env, guess)] = note("advice", f"the models import beside {guess.facts.package}")
    return found


def _can_be_keyed(env: Environment, start: Start) -> bool:
    """Would whatever mends it change the key? An absent module, or a package that is not read, would not."""
    package = env.packages.get(start.culprit.name) if start.culprit else None
    return bool(package and model_trials.is_read(package.name) and package.build and not start.absent)


def _fix(env: Environment, start: Start) -> str:
    if start.culprit is None or start.site is None:
        return "Start the app, and give its traceback to `kerneldoctor explain`."
    name = start.culprit.name
    package = outline(name, start.culprit)
    is_read = model_trials.is_read(name) and name in env.packages
    if is_read and not start.absent:
        return model_trials.fix_for(env, env.packages[name])
    libraries = [dist for library in apps.spec(env).imports if (dist := start.site.dist(library))]
    for needer in [package, *(outline(dist.name, dist) for dist in libraries)]:
        lacking = _lacking(env, needer, start.site, only=None if needer == package else name)
        if lacking:
            return replacing.addition(env, needer, lacking)
    if is_read:
        return model_trials.fix_for(env, env.packages[name])
    if not _is_needed(env, name) and import_models(env, _modules(start.culprit)).passed:
        return replacing.removal(env, package)
    return replacing.upgrade(env, package)


def _lacking(env: Environment, package: Package, site: Site, only: str | None) -> list[str]:
    """Its declared requirements that do not hold, other than torch."""

    def version(name: str) -> str | None:
        dist = site.dist(name)
        return dist.version() if dist else None

    unmet = [item.requirement for item in requirements.unmet(env, package, version)]
    return [str(item) for item in unmet if item.name != "torch" and not item.url and only in (None, item.name)]


def _is_needed(env: Environment, name: str) -> bool:
    """Is it one of those that were being imported? Hiding that would only skip the test."""
    return any(wanted.partition(":")[0].partition(".")[0] == name for wanted in catalogue.models()[env.app.name].names)


def _modules(dist: Dist) -> list[str]:
    names = {entry.removesuffix(".py") for entry in top_levels(dist)} or {dist.name.replace("-", "_")}
    return sorted(filter(str.isidentifier, names))
