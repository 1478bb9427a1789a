"""Everything that `check` has to say about an Environment."""

from __future__ import annotations

from collections.abc import Sequence

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment
from kerneldoctor.model.finding import Finding, Verdict, errors, unique
from kerneldoctor.model.report import CheckReport
from kerneldoctor.rules import best, steps
from kerneldoctor.rules.backends import verdict
from kerneldoctor.rules.machine import gpu_blocker, machine_findings
from kerneldoctor.rules.neighbours import neighbour_findings
from kerneldoctor.rules.triton import triton_findings


def general_findings(env: Environment) -> list[Finding]:
    """What does not belong to one backend, root causes first."""
    return machine_findings(env) + triton_findings(env) + neighbour_findings(env)


def all_verdicts(env: Environment) -> list[Verdict]:
    order = {name: place for place, name in enumerate(catalogue.backends())}
    names = dict.fromkeys([*env.dispatcher.names, *filter(catalogue.is_ours, order)])
    return [verdict(env, name) for name in sorted(names, key=lambda name: order.get(name, len(order)))]


def diagnose(env: Environment, names: Sequence[str] = ()) -> CheckReport:
    return summarise(env, [verdict(env, name) for name in names] or all_verdicts(env), named=bool(names))


def summarise(env: Environment, verdicts: Sequence[Verdict], *, named: bool) -> CheckReport:
    general = general_findings(env)
    if named:
        # Asked whether one can be used, the answer is no while no model can even be imported.
        if fatal := tuple(finding for finding in errors(general) if finding.code == "import-failed"):
            verdicts = [
                Verdict(v.name, "broken", (*fatal, *v.findings)) if v.status == "ready" else v for v in verdicts
            ]
        ok = all(item.status == "ready" for item in verdicts)
    else:
        cannot_use_gpu = gpu_blocker(env) or (env.torch and env.hardware.driver_fault)
        ok = not cannot_use_gpu and not any(map(is_fault, verdicts))
        verdicts = [_unasked(item, general) for item in verdicts]
    findings = unique([*general, *(finding for item in verdicts for finding in item.findings)])
    # One cause, said once: not again at another severity, nor as the reason why something runs on the CPU.
    said = {finding.code: finding.message for finding in reversed(general)}
    kept: dict[tuple[str, str], Finding] = {}
    for finding in sorted(findings, key=lambda finding: ("error", "warning", "note").index(finding.severity)):
        cause = said.get(finding.code)
        # There is one driver, so a kernel's own floor for it is left to that kernel's verdict.
        same = cause and (cause in finding.message or (finding.code == "driver-too-old" and not named))
        kept.setdefault((finding.code, cause if cause and same else finding.message), finding)
    findings = tuple(kept.values())
    pick = best.current(env)
    if named:
        use = steps.use_line(env, [item.name for item in verdicts if item.status == "ready"])
    else:
        use = steps.use_line(env, ["best"]) if pick.backend != "native" else None
    after = steps.after_check(env, findings, named=named)
    return CheckReport(
        ok, findings, tuple(verdicts), env, pick.backend, pick.why, use, steps.use_needs(env, use), after
    )


def is_fault(item: Verdict) -> bool:
    """Is it broken? A package that an app installed for other uses may be older than its attention kernel."""
    package = catalogue.package_of(item.name)
    merely_old = package and package.shared and item.findings and item.findings[0].code == "package-too-old"
    return item.status == "broken" and not merely_old


def _unasked(item: Verdict, general: list[Finding]) -> Verdict:
    """A healthy machine lacks most backends. That is no fault until one of them is asked for."""
    if is_fault(item):
        return item
    findings = (f._replace(severity="note") if f.severity == "error" and f not in general else f for f in item.findings)
    return item._replace(findings=tuple(findings))
