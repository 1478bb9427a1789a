"""`check --run`: verdicts from kernels that really ran."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import USABLE, Evidence, Finding, Verdict, note, unique
from kerneldoctor.core.report import CheckReport
from kerneldoctor.hub.local import locate
from kerneldoctor.probe import results
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.results import all_packages, cache_key, load_keys, record_selftests
from kerneldoctor.rules import apps, conflicts, fixes
from kerneldoctor.rules.backends import instead, own_verdict
from kerneldoctor.rules.diagnosis import combine, summarise
from kerneldoctor.rules.status import all_verdicts, verdict
from kerneldoctor.selftest import runner
from kerneldoctor.selftest.models import try_models
from kerneldoctor.selftest.runner import Outcome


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
