"""`check --run`: whether the app's models really import, and the fix if they do not."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Environment, Package
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import Finding, error, note
from kerneldoctor.core.text import listing
from kerneldoctor.core.versions import canonical
from kerneldoctor.probe import results
from kerneldoctor.probe.packages import altered_files, outline
from kerneldoctor.probe.site import Dist, Site, dists_in, record_rows
from kerneldoctor.rules import addons, apps, builds, conflicts
from kerneldoctor.selftest.loading import needs_driver
from kerneldoctor.selftest.runner import complete, start


class _ModelImport(NamedTuple):
    """How the import went. With neither `passed` nor a finding, there was nothing to try."""

    passed: bool = False
    finding: Finding | None = None  # a note when the outcome says nothing about the packages
    culprit: Dist | None = None
    site: Site | None = None  # the child's import path
    absent: bool = False  # it failed for want of a module


def _import_models(env: Environment, hidden: Sequence[str] = ()) -> _ModelImport:
    """Import them as if the `hidden` modules were not installed."""
    models = catalogue.models().get(env.app.name)
    if models is None or env.torch is None:
        return _ModelImport()
    payload = {"names": models.names, "hidden": list(hidden)}
    events, result = complete(start(env.python.executable, "selftest.loading:load_models"), payload)
    said = {key: value for event in events for key, value in event.items()}
    if "doing" not in said:
        return _ModelImport()
    if "passed" in said:
        return _ModelImport(passed=True)
    if result.timed_out_after is not None:
        return _ModelImport(finding=note("unknown", f"{said['doing']}: the process {result.failure}"))
    what = said.get("error") or f"the process {result.failure}"
    if env.gpu and env.gpu.assumed and needs_driver(what):
        return _ModelImport(finding=note("unknown", f"{said['doing']} needs a GPU driver, so it is untested"))
    site = Site(said["path"])
    culprit = _culprit(said.get("files") or _crashed_in(result.stderr, said["path"]), site)
    where = f" in {culprit.name} {culprit.version()}" if culprit else ""
    finding = error("import-failed", f"{said['doing']} fails{where}: {what}")
    return _ModelImport(False, finding, culprit, site, said.get("absent", False))


def _crashed_in(stderr: str, path: Sequence[str]) -> list[str]:
    """The files in faulthandler's report, innermost first."""
    report = stderr.rpartition("Current thread")[2]
    # It escapes letters outside ASCII but not backslashes, so only known folders can be read back.
    for folder in sorted(path, key=len, reverse=True):
        escaped = folder.encode("ascii", "backslashreplace").decode()
        report = report.replace(f'File "{escaped}', f'File "{folder}')
    return re.findall(r'(?m)^  File "(.+)", line \d+ in ', report)


def _culprit(files: Sequence[str], site: Site) -> Dist | None:
    """The owner of the likeliest file. torch and its triton stay as they are, so their callers must fit them."""
    fixed = ("torch", "kerneldoctor", *catalogue.triton_names())
    owners: dict[tuple[str, str], Dist | None] = {}
    for file in map(os.path.abspath, files):
        folder = _folder_of(file, site)
        if folder is None:
            continue
        top = os.path.relpath(file, folder).split(os.sep)[0]
        if (folder, top) not in owners:
            owners[folder, top] = _owner(top, folder)
        owner = owners[folder, top]
        if owner and owner.name not in fixed:
            return owner
    return None


def _folder_of(file: str, site: Site) -> str | None:
    """The nearest folder above it that is on the import path."""
    folder = os.path.dirname(file)
    while os.path.realpath(folder) not in site.path:
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    return folder


def _owner(top: str, folder: str) -> Dist | None:
    """The distribution that put this entry into the folder; most often the one of the same name."""
    dists = list(dists_in(folder))
    for dist in dists:
        if dist.name == canonical(top.removesuffix(".py")):
            return dist
    return next((dist for dist in dists if top in _top_levels(dist)), None)


def _top_levels(dist: Dist) -> set[str]:
    """The files and folders that it put directly on the import path."""
    return {path.partition("/")[0] for path, _, _ in record_rows(dist.record())}


def try_models(env: Environment) -> tuple[dict[str, Finding], list[Finding]]:
    """The outcome, as entries for `failed_trials`, and what else there is to say. It is stored where that is safe."""
    start = _import_models(env)
    if start.passed:
        outcome = lasting = _disproved(env)
    elif start.finding and start.finding.severity == "error":
        outcome, lasting = _failed(env, start, start.finding)
    else:
        return conflicts.import_outcomes(env), [start.finding] if start.finding else []
    try:
        results.record_selftests(env, {**dict.fromkeys(conflicts.own_keys(env)), **lasting})
    except KernelDoctorError as exc:
        return outcome, [exc.finding._replace(severity="warning")]
    return outcome, []


def _disproved(env: Environment) -> dict[str, Finding]:
    """The guesses about packages. The child does not see the variable that the other guess is about."""
    found = {}
    for guess in conflicts.guessed_blockers(env):
        if guess.facts.package:
            found[conflicts.pass_key(env, guess)] = note("advice", f"the models import beside {guess.facts.package}")
    return found


def _failed(env: Environment, start: _ModelImport, failure: Finding) -> tuple[dict[str, Finding], dict[str, Finding]]:
    """The outcome, and the part of it to store: a failure must not outlast what fixes it."""
    culprit = start.culprit.name if start.culprit else None
    others = (guess for guess in conflicts.guessed_blockers(env) if guess.facts.package != culprit)
    keys = (conflicts.pass_key(env, guess) for guess in others)
    passes = {key: env.failed_trials[key] for key in keys if key in env.failed_trials}
    altered = altered_files(start.culprit) if start.culprit else []
    if start.culprit and altered:
        fix = addons.reinstallation(env, outline(start.culprit.name, start.culprit))
        failure = error(failure.code, f"{failure.message}. Missing or changed: {listing(altered)}", fix)
    elif _is_its_build(env, start):
        key = conflicts.failure_key(env, culprit, stored=True)
        stored = failure._replace(message=f"in the last `check --run`, {failure.message}")
        return {**passes, key: failure}, {**passes, key: stored}
    else:
        failure = failure._replace(fix=_declared_fix(env, start) or _last_resort(env, start))
    return {**passes, conflicts.failure_key(env, culprit, stored=False): failure}, passes


def _is_its_build(env: Environment, start: _ModelImport) -> bool:
    """Would whatever fixes it change the key? An absent module, or a package that is not read, would not."""
    package = env.packages.get(start.culprit.name) if start.culprit else None
    return bool(package and conflicts.is_read(package.name) and package.build and not start.absent)


def _declared_fix(env: Environment, start: _ModelImport) -> str | None:
    """Where the culprit lacks something that it declares, or is not the release that the app's libraries ask for."""
    if start.culprit is None or start.site is None:
        return None
    name = start.culprit.name
    package = outline(name, start.culprit)
    libraries = [outline(dist.name, dist) for dist in map(start.site.dist, apps.spec(env).imports) if dist]
    for needer in [package, *libraries]:
        lacking = _lacking(env, needer, start.site, only=None if needer == package else name)
        if lacking:
            return addons.addition(env, needer, lacking)
    return None


def _last_resort(env: Environment, start: _ModelImport) -> str:
    """A package of which nothing is known is removed only if a second import shows that this would do."""
    if start.culprit is None:
        return "Start the app, and give its traceback to `kerneldoctor explain`."
    package = outline(start.culprit.name, start.culprit)
    if conflicts.is_read(package.name) and package.name in env.packages:
        return conflicts.fix_for(env, env.packages[package.name])
    if not addons.is_required(env, package.name) and _import_models(env, _modules(start.culprit)).passed:
        return addons.removal(env, package)
    return addons.later_release(env, package)


def _lacking(env: Environment, package: Package, site: Site, only: str | None) -> list[str]:
    """Its declared requirements that do not hold, other than torch."""

    def version(name: str) -> str | None:
        dist = site.dist(name)
        return dist.version() if dist else None

    unmet = [item.requirement for item in builds.unmet(env, package, version)]
    return [str(item) for item in unmet if item.name != "torch" and not item.url and only in (None, item.name)]


def _modules(dist: Dist) -> list[str]:
    names = {entry.removesuffix(".py") for entry in _top_levels(dist)} or {dist.name.replace("-", "_")}
    return sorted(filter(str.isidentifier, names))
