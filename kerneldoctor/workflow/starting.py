"""`check --run`: whether the app's models really import, and how to mend them if they do not."""

from __future__ import annotations

from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.model.environment import Environment, Package
from kerneldoctor.model.finding import Finding, error, note
from kerneldoctor.model.text import listing
from kerneldoctor.probe.packages import altered_files, outline
from kerneldoctor.probe.site import Dist, Site
from kerneldoctor.rules import apps, importers, model_trials, neighbours, replacing, requirements
from kerneldoctor.trial import memory
from kerneldoctor.trial.starting import Start, import_models, top_levels


def try_models(env: Environment) -> tuple[dict[str, Finding], list[Finding]]:
    """The outcome, as entries for `failed_trials`, and what else there is to say. It is stored where that is safe."""
    start = import_models(env)
    if start.passed:
        outcome = lasting = _disproved(env)
    elif start.finding and start.finding.severity == "error":
        outcome, lasting = _failed(env, start, start.finding)
    else:
        return model_trials.outcomes(env), [start.finding] if start.finding else []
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


def _failed(env: Environment, start: Start, failure: Finding) -> tuple[dict[str, Finding], dict[str, Finding]]:
    """The outcome, and the part of it to store: a failure must not outlast what mends it."""
    culprit = start.culprit.name if start.culprit else None
    others = (guess for guess in neighbours.guessed_blockers(env) if guess.facts.package != culprit)
    keys = (model_trials.pass_key(env, guess) for guess in others)
    passes = {key: env.failed_trials[key] for key in keys if key in env.failed_trials}
    altered = altered_files(start.culprit) if start.culprit else []
    if start.culprit and altered:
        fix = replacing.reinstallation(env, outline(start.culprit.name, start.culprit))
        failure = error(failure.code, f"{failure.message}. Missing or changed: {listing(altered)}", fix)
    elif _is_its_build(env, start):
        key = model_trials.failure_key(env, culprit, stored=True)
        stored = failure._replace(message=f"in the last `check --run`, {failure.message}")
        return {**passes, key: failure}, {**passes, key: stored}
    else:
        failure = failure._replace(fix=_declared_fix(env, start) or _last_resort(env, start))
    return {**passes, model_trials.failure_key(env, culprit, stored=False): failure}, passes


def _is_its_build(env: Environment, start: Start) -> bool:
    """Would whatever mends it change the key? An absent module, or a package that is not read, would not."""
    package = env.packages.get(start.culprit.name) if start.culprit else None
    return bool(package and model_trials.is_read(package.name) and package.build and not start.absent)


def _declared_fix(env: Environment, start: Start) -> str | None:
    """Where the culprit lacks something that it declares, or is not the release that the app's libraries ask for."""
    if start.culprit is None or start.site is None:
        return None
    name = start.culprit.name
    package = outline(name, start.culprit)
    libraries = [outline(dist.name, dist) for dist in map(start.site.dist, apps.spec(env).imports) if dist]
    for needer in [package, *libraries]:
        lacking = _lacking(env, needer, start.site, only=None if needer == package else name)
        if lacking:
            return replacing.addition(env, needer, lacking)
    return None


def _last_resort(env: Environment, start: Start) -> str:
    """A package of which nothing is known is removed only if a second import shows that this would do."""
    if start.culprit is None:
        return "Start the app, and give its traceback to `kerneldoctor explain`."
    package = outline(start.culprit.name, start.culprit)
    if model_trials.is_read(package.name) and package.name in env.packages:
        return model_trials.fix_for(env, env.packages[package.name])
    if not importers.is_required(env, package.name) and import_models(env, _modules(start.culprit)).passed:
        return replacing.removal(env, package)
    return replacing.later_release(env, package)


def _lacking(env: Environment, package: Package, site: Site, only: str | None) -> list[str]:
    """Its declared requirements that do not hold, other than torch."""

    def version(name: str) -> str | None:
        dist = site.dist(name)
        return dist.version() if dist else None

    unmet = [item.requirement for item in requirements.unmet(env, package, version)]
    return [str(item) for item in unmet if item.name != "torch" and not item.url and only in (None, item.name)]


def _modules(dist: Dist) -> list[str]:
    names = {entry.removesuffix(".py") for entry in top_levels(dist)} or {dist.name.replace("-", "_")}
    return sorted(filter(str.isidentifier, names))
