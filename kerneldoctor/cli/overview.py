"""`check` for a person: the answer, the machine, the faults, and what to do next."""

from __future__ import annotations

from collections.abc import Sequence

from kerneldoctor import catalogue
from kerneldoctor.cli.output import COLOURS, findings, say, use
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.finding import Finding, Verdict
from kerneldoctor.core.report import CheckReport, GpuReport
from kerneldoctor.rules import apps, steps
from kerneldoctor.rules.apps import not_callable
from kerneldoctor.rules.diagnosis import general_findings
from kerneldoctor.rules.status import concerns_app, is_fault

_EVIDENCE = {
    "files": "",
    "ran": "ran, output correct",
    "ran-on-assumed-gpu": "ran under an assumed GPU, output correct",
}


def machine_lines(env: Environment) -> list[tuple[str, str]]:
    """The GPU, Python and packages, each with its label."""
    python, torch, hardware = env.python, env.torch, env.hardware
    gpus = []
    for gpu in dict.fromkeys(hardware.gpus):
        count, memory = hardware.gpus.count(gpu), f", {gpu.memory_mib / 1024:.0f} GiB" if gpu.memory_mib else ""
        gpus.append((f"{count} x " if count > 1 else "") + gpu.label + (", assumed" if gpu.assumed else memory))
    if hardware.driver:
        gpus.append(f"driver {hardware.driver}" + (f" (CUDA {hardware.driver_cuda})" if hardware.driver_cuda else ""))
    stack = [f"torch {torch.version}"] if torch else []
    app = apps.spec(env)
    kernels = [name for name in catalogue.packages() if name != "kernels" or _calls_hub(env)]
    shown = (*app.imports[:1], *catalogue.triton_names(), *app.imports[1:], *kernels)
    stack += [f"{name} {env.versions[name]}" for name in shown if name in env.versions]
    system = f"{python.os} {python.machine}" + (f", glibc {python.glibc}" if python.glibc else "")
    where = f", {env.app.kind}, in {env.app.folder}" if env.app.name == "comfyui" and env.app.folder else ""
    return [
        *([] if apps.dispatches(env) else [("App", app.title + where)]),
        ("GPU", "; ".join(gpus) or "none"),
        ("Python", f"{python.version}, {system}, {python.executable}"),
        ("Packages", ", ".join(stack) or "none"),
    ]


def _calls_hub(env: Environment) -> bool:
    return any(apps.can_call(env, name) for name in env.dispatcher.hub)


def for_app(report: CheckReport, *, named: bool) -> CheckReport:
    """Without the backends that the app cannot use, unless they were asked about."""
    env = report.environment
    shown = tuple(item for item in report.backends if named or concerns_app(env, item))
    names = {item.name for item in shown}
    rows = [row._replace(backends=tuple(item for item in row.backends if item.name in names)) for row in report.gpus]
    return report._replace(backends=shown, gpus=tuple(rows))


def show(report: CheckReport, *, named: bool, show_all: bool, run: bool) -> None:
    """The table of backends is for `show_all` and for those that are `named`."""
    env, detailed = report.environment, named or show_all
    for label, text in [*([] if named or report.gpus else _answer(report)), *machine_lines(env)]:
        say((f"{label:<9}", "bold"), text)
    if report.gpus:
        say()
        _each_gpu(report.gpus, named=named)
    general = list(steps.without_failed(env, general_findings(env)))
    if named:
        general += not_callable(env, [verdict.name for verdict in report.backends])
    said = {finding.identity for finding in general}
    faults = [finding for finding in report.findings if finding.severity != "note" and finding.identity not in said]
    shown = general if detailed else general + faults
    if shown:
        say()
        findings(shown)
    if detailed:
        say()
        _table(report.backends, general, report.gpus)
    say()
    _close(report, detailed=detailed, run=run)


def _each_gpu(rows: Sequence[GpuReport], *, named: bool) -> None:
    column = max(len(row.name) for row in rows) + 2
    for row in rows:
        name, status = (f"{row.name:<{column}}", "bold"), (gpu_status(row), "green" if row.ok else "red")
        if named:
            statuses = ", ".join(f"{verdict.name} is {verdict.status}" for verdict in row.backends)
            say(name, status, f": {statuses}")
            continue
        say(name, status)
        for label, text in _answer(row):
            say((f"  {label:<6} ", "bold"), text)


def gpu_status(row: GpuReport) -> str:
    """In one word."""
    return "ok" if row.ok else "fails"


def _answer(report: CheckReport | GpuReport) -> list[tuple[str, str]]:
    lines = [("Best", report.why or "")]
    ready = _families([verdict for verdict in report.backends if verdict.status == "ready"])
    broken = _families([verdict for verdict in report.backends if is_fault(verdict)])
    unknown = _families([verdict for verdict in report.backends if verdict.status == "unknown"])
    rows = (("Ready", ready), ("Unknown", unknown), ("Broken", broken))
    return lines + [(label, text) for label, text in rows if text]


def _families(verdicts: Sequence[Verdict]) -> str:
    """Variants are counted after the first of their family, as in "sage +4"."""
    groups: dict[str, list[str]] = {}
    for verdict in verdicts:
        family = getattr(catalogue.backends().get(verdict.name), "family", verdict.name)
        groups.setdefault(family, []).append(verdict.name)
    return ", ".join(f"{first} +{len(rest)}" if rest else first for first, *rest in groups.values())


def _table(verdicts: Sequence[Verdict], general: Sequence[Finding], rows: Sequence[GpuReport] = ()) -> None:
    column = max(len(verdict.name) for verdict in verdicts) + 2
    said = {finding.identity for finding in general}
    for place, verdict in enumerate(verdicts):
        own = [finding for finding in verdict.findings if finding.identity not in said]
        remark = _EVIDENCE[verdict.evidence] if verdict.status == "ready" else ""
        if verdict.findings and not own and not remark:
            remark = f"see [{verdict.findings[0].code}] above"
        if len({row.backends[place].status for row in rows}) > 1:
            remark = ", ".join(f"{row.backends[place].status} on {row.name}" for row in rows)
        gap = " " * (13 - len(verdict.status)) if remark else ""
        say(f"  {verdict.name:<{column}}", (verdict.status, COLOURS.get(verdict.status)), gap, remark)
        findings(own, indent="      ")


def _close(report: CheckReport, *, detailed: bool, run: bool) -> None:
    count = sum(verdict.status == "ready" for verdict in report.backends)
    ran = sum(verdict.evidence != "files" for verdict in report.backends)
    basis = f"{ran} really ran" if ran else "read from files; no kernel was run"
    hints = "" if run else " --run runs them."
    if run and any(verdict.name == report.best and verdict.evidence == "files" for verdict in report.backends):
        hints += f" {report.best} was not run."
    if not detailed:
        hints += " --all lists the rest."
    where = " on every GPU" if report.gpus else ""
    say((f"{count} of {len(report.backends)} ready{where}", "bold"), f" ({basis}).{hints}")
    step = steps.next_step(report)
    if step:
        say("Next: ", (step, "bold"))
    use(report)
