"""`check --run`: verdicts from kernels that really ran."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.hub.local import locate
from kerneldoctor.model.environment import Environment
from kerneldoctor.model.finding import Evidence, Finding, Verdict, unique
from kerneldoctor.model.report import CheckReport
from kerneldoctor.rules import advice
from kerneldoctor.rules.backends import instead
from kerneldoctor.rules.diagnosis import summarise
from kerneldoctor.rules.readiness import all_verdicts, verdict
from kerneldoctor.trial import memory, runner
from kerneldoctor.trial.runner import Outcome
from kerneldoctor.workflow.starting import try_models


def run_checks(env: Environment, names: Sequence[str]) -> CheckReport:
    """Judge afresh, forgetting earlier failures, import the app's models, and run what is ready."""
    models, remarks = try_models(env)
    fresh = env._replace(failed_trials=models)
    verdicts = [verdict(fresh, name) for name in names] or all_verdicts(fresh)
    tried, _, problems = run_trials(env, verdicts)
    env = env._replace(failed_trials={**memory.failed_trials(env), **models})
    report = summarise(env, tried, named=bool(names))
    return report._replace(findings=(*report.findings, *unique([*remarks, *problems])))


def run_trials(
    env: Environment, verdicts: Sequence[Verdict]
) -> tuple[list[Verdict], list[dict[str, Any]], list[Finding]]:
    """Run those that are ready. Returns the new verdicts, the jobs that passed, and any trouble storing the result."""
    jobs, outcomes = [], {}
    for name in (item.name for item in verdicts if item.status == "ready"):
        located = locate(env.dispatcher.hub[name], env, thorough=True) if name in env.dispatcher.hub else None
        if located and not located.builds:
            outcomes[name] = Outcome(next(iter(located.findings), None))
        else:
            jobs.append(runner.job(env, name, located.builds if located else ()))
    outcomes.update(runner.try_backends(env, jobs, run=True))
    problems = remember(env, {memory.key(env, name): (name, outcome) for name, outcome in outcomes.items()})
    tried = [after_trial(env, item, outcomes[item.name]) if item.name in outcomes else item for item in verdicts]
    return tried, [job for job in jobs if outcomes[job["backend"]].error is not None], problems


def remember(env: Environment, outcomes: dict[str, tuple[str, Outcome]]) -> list[Finding]:
    """Only what the kernel itself did is remembered: a failed import or compiler may be the machine's fault."""
    results: dict[str, Finding | None] = {}
    for key, (name, outcome) in outcomes.items():
        if outcome.failure and outcome.in_kernel and outcome.failure.code != "triton-toolchain":
            message = f"in its last trial, {outcome.failure.message}"
            results[key] = outcome.failure._replace(message=message, fix=advice.own(env, "check", name, "--run"))
        elif outcome.error is not None:
            results[key] = None
    try:
        memory.record_trials(env, results)
    except KernelDoctorError as exc:
        return [exc.finding._replace(severity="warning")]
    return []


def with_fix(env: Environment, backend: str, failure: Finding) -> Finding:
    """A failed trial with the advice that goes with it."""
    if failure.code == "triton-toolchain":
        return failure
    return failure._replace(fix=instead(env, backend))


def after_trial(env: Environment, before: Verdict, outcome: Outcome) -> Verdict:
    """The verdict, now that the backend has been tested."""
    evidence: Evidence = "ran-on-assumed-gpu" if env.gpu and env.gpu.assumed else "ran"
    if outcome.failure:
        found = (with_fix(env, before.name, outcome.failure), *before.findings)
        return Verdict(before.name, "broken", found, evidence if outcome.in_kernel else "files")
    if evidence != "ran":  # another run here would tell no more
        again = advice.own(env, "check", before.name, "--run")
        before = before._replace(findings=tuple(f._replace(fix="") if f.fix == again else f for f in before.findings))
    if outcome.finding:
        return before._replace(findings=(*before.findings, outcome.finding))
    # It ran, so what the files could not tell is now known.
    kept = tuple(finding for finding in before.findings if finding.code != "unknown" or evidence != "ran")
    return before._replace(findings=kept, evidence=evidence) if outcome.error is not None else before
