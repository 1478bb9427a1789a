"""`check --run`: verdicts from kernels that really ran."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Environment, Package
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import USABLE, Evidence, Finding, Verdict, error, note, unique
from kerneldoctor.core.report import CheckReport
from kerneldoctor.core.text import listing
from kerneldoctor.core.versions import canonical
from kerneldoctor.hub.local import locate
from kerneldoctor.probe import results
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.packages import altered_files, outline
from kerneldoctor.probe.results import all_packages, cache_key, load_keys, record_selftests
from kerneldoctor.probe.site import Dist, Site, dists_in, record_rows
from kerneldoctor.rules import addons, apps, builds, conflicts, fixes
from kerneldoctor.rules.backends import instead, own_verdict
from kerneldoctor.rules.diagnosis import combine, summarise
from kerneldoctor.rules.status import all_verdicts, verdict
from kerneldoctor.selftest import runner
from kerneldoctor.selftest.loading import needs_driver
from kerneldoctor.selftest.runner import Outcome, complete, start


def run_checks(machine: Machine, names: Sequence[str]) -> CheckReport:
    """Judge afresh, forgetting earlier failures, import the app's models, and run what is ready."""
    env = machine.env
    if env.several_gpus:
        reports = [run_checks(machine.with_env(one), names) for one in env.each_gpu()]
        return combine(results.with_results(env, machine.site), reports, names)
    models, remarks = try_models(env)
    fresh = env._replace(failed_trials=models)
    verdicts = [verdict(fresh, name) for name in names] or all_verdicts(fresh)
    tried, _, problems = run_selftests(fresh, verdicts, machine)
    problems += _test_culprits(machine, fresh, verdicts)
    env = env._replace(failed_trials={**results.failed_selftests(env, machine.site), **models})
    unrun = {}
    for before, after in zip(verdicts, tried, strict=True):
        if after.status == "ready" and after.evidence == "files" and (names or _is_expected_to_run(env, after)):
            unrun[after.name] = _not_run(env, before, after)
    reasons = unique(item.findings[0] for item in unrun.values())
    report = summarise(env, [unrun.get(item.name, item) for item in tried], named=bool(names), unrun=reasons)
    said = {finding.identity for finding in report.findings}
    rest = [finding for finding in unique([*remarks, *problems]) if finding.identity not in said]
    return report._replace(findings=(*report.findings, *rest))


def _is_expected_to_run(env: Environment, judged: Verdict) -> bool:
    """Unnamed, under an assumed GPU, most cannot run and that says nothing."""
    return bool(env.gpu and not env.gpu.assumed and apps.can_call(env, judged.name))


def _not_run(env: Environment, before: Verdict, after: Verdict) -> Verdict:
    """To be asked to run a backend, and to be unable to, is a no."""
    known = {finding.identity for finding in before.findings}
    unexplained = note("unknown", f"{after.name} was not run")
    why = next((finding for finding in after.findings if finding.identity not in known), unexplained)
    fix = "Run this again once that is fixed."
    if env.gpu and env.gpu.assumed:
        fix = "Run this on the GPU itself, or leave out --run."
    reason = why._replace(severity="error", fix=why.fix or fix)
    return Verdict(after.name, "unsupported", (reason, *(finding for finding in after.findings if finding != why)))


def _test_culprits(machine: Machine, env: Environment, verdicts: Sequence[Verdict]) -> list[Finding]:
    """A kernel that stops the models is not run. Where only this command knows of that, its load is remembered."""
    culprit = conflicts.passing_culprit(env)
    for item in verdicts:
        spec = catalogue.package_of(item.name)
        if spec and spec.name == culprit and own_verdict(env, item.name).status == "ready":
            return remember_loads(machine, env, runner.try_backends(env, [runner.job(env, item.name)], run=False))
    return []


def run_selftests(
    env: Environment, verdicts: Sequence[Verdict], machine: Machine
) -> tuple[list[Verdict], list[dict[str, Any]], list[Finding]]:
    """Run those that may work. Returns the new verdicts, the jobs that passed, and any trouble storing the result."""
    jobs, outcomes = [], {}
    for name in (item.name for item in verdicts if item.status in USABLE):
        located = locate(env.dispatcher.hub[name], env, thorough=True) if name in env.dispatcher.hub else None
        if located and not located.builds:
            outcomes[name] = Outcome(next(iter(located.findings), None))
        else:
            jobs.append(runner.job(env, name, located.builds if located else ()))
    outcomes.update(runner.try_backends(env, jobs, run=True))
    problems = remember(env, {results.key(env, name): (name, outcome) for name, outcome in outcomes.items()})
    problems += remember_loads(machine, env, outcomes) + _remember_passes(machine, env, outcomes)
    tried = [after_selftest(env, item, outcomes[item.name]) if item.name in outcomes else item for item in verdicts]
    return tried, [job for job in jobs if outcomes[job["backend"]].error is not None], problems


def remember(env: Environment, outcomes: dict[str, tuple[str, Outcome]]) -> list[Finding]:
    """What the kernel itself did is held against its build, wherever that is installed."""
    results: dict[str, Finding | None] = {}
    for key, (name, outcome) in outcomes.items():
        if outcome.failure and outcome.in_kernel and outcome.failure.code != "triton-toolchain":
            results[key] = _as_stored(env, name, outcome.failure)
        elif outcome.error is not None:
            results[key] = None
    return _record(env, results, {})


def remember_loads(machine: Machine, env: Environment, outcomes: Mapping[str, Outcome]) -> list[Finding]:
    """A failed load is held against this installed copy. One in torch, diffusers or the compiler is not its fault."""
    results: dict[str, Finding | None] = {}
    cache_keys = {}
    for name, outcome in outcomes.items():
        spec, keys, failure = catalogue.package_of(name), load_keys(env, name), outcome.failure
        if not (spec and keys):
            continue
        if failure is None or outcome.in_kernel:
            results = {**dict.fromkeys(keys), **results}
        elif (outcome.step.of_package or outcome.step.of_backend) and failure.code in ("import-failed", "api-drift"):
            key = keys[0] if outcome.step.of_package and failure.code == "import-failed" else keys[1]
            results[key] = _as_stored(env, name, failure)
            cache_keys[key] = cache_key(env, machine.site, env.packages[spec.name], outcome.files, outcome.absent)
    return _record(env, results, cache_keys)


def _remember_passes(machine: Machine, env: Environment, outcomes: Mapping[str, Outcome]) -> list[Finding]:
    """Of backends that the catalogue lacks. Their packages are unknown, so a pass holds until any package changes."""
    results: dict[str, Finding | None] = {}
    for name, outcome in outcomes.items():
        if name not in catalogue.backends() and (outcome.failure or outcome.error is not None):
            passed = note("advice", f"{name} is newer than this kerneldoctor, and has passed its self-test here")
            results[env.pass_key(name)] = None if outcome.failure else passed
    return _record(env, results, dict.fromkeys(results, all_packages(machine.site))) if results else []


def _as_stored(env: Environment, name: str, failure: Finding) -> Finding:
    message = f"in its last self-test, {failure.message}"
    return failure._replace(message=message, fix=fixes.selftest(env, name))


def _record(
    env: Environment, results: Mapping[str, Finding | None], cache_keys: Mapping[str, dict[str, Any]]
) -> list[Finding]:
    try:
        record_selftests(env, results, cache_keys)
    except KernelDoctorError as exc:
        return [exc.finding._replace(severity="warning")]
    return []


def with_fix(env: Environment, backend: str, failure: Finding) -> Finding:
    """A failed self-test with the advice that goes with it."""
    if failure.code == "triton-toolchain":
        return failure
    return failure._replace(fix=instead(env, backend))


def after_selftest(env: Environment, before: Verdict, outcome: Outcome) -> Verdict:
    """The verdict, now that the backend has been tested."""
    evidence: Evidence = "ran-on-assumed-gpu" if env.gpu and env.gpu.assumed else "ran"
    if outcome.failure:
        found = (with_fix(env, before.name, outcome.failure), *before.findings)
        if outcome.failure.code == "package-missing" and before.name not in catalogue.backends():
            return Verdict(before.name, "missing", (outcome.failure,))
        return Verdict(before.name, "broken", found, evidence if outcome.in_kernel else "files")
    if evidence != "ran":  # another run here would tell no more
        before = before._replace(findings=tuple(f._replace(fix="") if f.runs("check") else f for f in before.findings))
    if outcome.finding:
        return before._replace(findings=(*before.findings, outcome.finding))
    # It ran, so what the files could not tell is now known.
    kept = tuple(finding for finding in before.findings if finding.code != "unknown" or evidence != "ran")
    if outcome.error is None:
        return before
    return Verdict(before.name, "ready" if before.status == "unknown" else before.status, kept, evidence)


# `check --run`: whether the app's models really import, and the fix if they do not.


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
    return outcome, _record(env, {**dict.fromkeys(conflicts.own_keys(env)), **lasting}, {})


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
