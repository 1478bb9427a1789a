"""Puts facts through the rules of `check`, without taking silence for absence."""

from __future__ import annotations

from kerneldoctor import catalogue
from kerneldoctor.core.finding import Finding, unique
from kerneldoctor.core.versions import older
from kerneldoctor.explainer.case import ATTENTION, Case, backend_of
from kerneldoctor.explainer.fixes import reinstall, to_native
from kerneldoctor.rules import apps, fixes
from kerneldoctor.rules.diagnosis import diagnose, general_findings
from kerneldoctor.rules.machine import gpu_blocker
from kerneldoctor.rules.status import verdict

# What the rules conclude from something not being there. A paste shows only part of an environment.
_FROM_ABSENCE = ("no-gpu", "torch-missing", "package-missing", "dependency-missing", "triton-missing", "import-failed")


def rule_findings(case: Case) -> tuple[Finding, ...]:
    """The faults that the facts show, whatever the error is."""
    facts, env = case.facts, case.env
    if facts.complete:
        return diagnose(env, facts.wanted).findings
    if facts.reported is not None:
        return facts.reported
    installed = [backend_of(name) for name in ATTENTION if name in env.packages and name in catalogue.packages()]
    found = general_findings(env)
    # Many pastes come from programs that do not use diffusers' dispatcher, so its floors say nothing of them.
    diffusers = env.versions.get("diffusers") if apps.dispatches(env) else None
    dispatches = diffusers and not older(diffusers, catalogue.floor("diffusers"))
    if not dispatches:
        env = env._replace(
            dispatcher=env.dispatcher._replace(floors={}),
            versions={name: version for name, version in env.versions.items() if name != "diffusers"},
        )
        found = [finding for finding in found if finding.code != "torch-too-old"]
    for name in dict.fromkeys([*facts.wanted, *filter(None, installed)]):
        findings = [_with_fix(case, name, finding) for finding in verdict(env, name).findings]
        # That the GPU cannot run a package is no fault until somebody wants it.
        unasked = () if name in facts.wanted else ("gpu-unsupported", "wrong-vendor", "cuda-mismatch")
        of_dispatcher = () if dispatches else ("package-too-old", "api-drift")
        found += [finding for finding in findings if finding.code not in (*unasked, *of_dispatcher)]
    kept = [finding for finding in found if finding.code not in _FROM_ABSENCE and finding.severity != "note"]
    return unique(sorted(kept, key=lambda finding: finding.severity != "error"))


def _with_fix(case: Case, backend: str, finding: Finding) -> Finding:
    """The rules leave it to an install to learn that there is no wheel, and to `check` to list other backends."""
    spec = catalogue.package_of(backend)
    if spec and spec.name != "kernels" and finding.command == fixes.install(case.env, backend).argv:
        return finding._replace(fix=reinstall(case, spec.name, finding.code))
    if finding.code in ("gpu-unsupported", "wrong-vendor") and finding != gpu_blocker(case.env):
        return finding._replace(fix=to_native(case))
    return finding
