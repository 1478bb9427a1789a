"""`check` for a person: the machine, one line for each backend, the faults, and what to do next."""

from __future__ import annotations

from collections.abc import Sequence

from kerneldoctor import advice, catalogue
from kerneldoctor.cli.output import COLOURS, findings, say, width
from kerneldoctor.compat import TRITON_NAMES
from kerneldoctor.model.environment import Environment
from kerneldoctor.model.finding import Finding, Verdict, errors
from kerneldoctor.model.report import CheckReport
from kerneldoctor.rules.diagnosis import general_findings
from kerneldoctor.text import shorten

_EVIDENCE = {
    "files": "",
    "ran": "ran, output correct",
    "ran-on-assumed-gpu": "ran under an assumed GPU, output correct",
}
_WORTH_INSTALLING = ("sage", "_flash_3_hub", "flash_hub", "flash", "aiter_fa2_hub", "xformers")


def machine_lines(env: Environment) -> list[tuple[str, str]]:
    python, torch, hardware = env.python, env.torch, env.hardware
    gpus = []
    for gpu in dict.fromkeys(hardware.gpus):
        count, memory = hardware.gpus.count(gpu), f", {gpu.memory_mib / 1024:.0f} GiB" if gpu.memory_mib else ""
        gpus.append((f"{count} x " if count > 1 else "") + gpu.label + (", assumed" if gpu.assumed else memory))
    if hardware.driver:
        gpus.append(f"driver {hardware.driver}" + (f" (CUDA {hardware.driver_cuda})" if hardware.driver_cuda else ""))
    stack = [f"torch {torch.version}"] if torch else []
    shown = ("diffusers", *TRITON_NAMES, "transformers", *catalogue.packages())
    stack += [f"{name} {env.versions[name]}" for name in shown if name in env.versions]
    system = f"{python.os} {python.machine}" + (f", glibc {python.glibc}" if python.glibc else "")
    return [
        ("GPU", "; ".join(gpus) or "none"),
        ("Python", f"{python.version}, {system}, {python.executable}"),
        ("Packages", ", ".join(stack) or "none"),
    ]


def _families(verdicts: Sequence[Verdict]) -> list[list[Verdict]]:
    """Variants share their family's line, unless they are broken where it is not or ready where it is broken."""
    groups: dict[tuple[str, str], list[Verdict]] = {}
    heads: dict[str, Verdict] = {}
    for verdict in verdicts:
        family = getattr(catalogue.backends().get(verdict.name), "family", verdict.name)
        head = heads.setdefault(family, verdict)
        apart = verdict.status != head.status and verdict.status != "unsupported"
        groups.setdefault((family, verdict.status if apart else head.status), []).append(verdict)
    return list(groups.values())


def _remark(verdict: Verdict, general: Sequence[Finding]) -> str:
    if verdict.status == "ready":
        doubts = [f.message for f in verdict.findings if f.code in ("unknown", "no-gpu")]
        on_cpu = any(f.severity == "note" and f.code in {g.code for g in errors(general)} for f in verdict.findings)
        return _EVIDENCE[verdict.evidence] or ("on the CPU only" if on_cpu else doubts[0] if doubts else "")
    cause = verdict.findings[0]
    if any(cause.message == finding.message for finding in general):
        return f"see [{cause.code}] above"
    if verdict.status == "broken":
        return f"see [{cause.code}] below"
    if verdict.status == "unsupported":
        return cause.message.removeprefix(f"{verdict.name} ")
    return f"{cause.message}\nfix: {cause.fix}"


def show(report: CheckReport, *, named: bool, show_all: bool) -> None:
    env, detailed = report.environment, named or show_all
    for label, text in machine_lines(env):
        say((f"{label:<9}", "bold"), text)
    general = general_findings(env)
    if general:
        say()
        findings(general)
    say()
    groups = [[verdict] for verdict in report.backends] if detailed else _families(report.backends)
    labels = [
        g[0].name + (f" +{count}" if (count := sum(v.status == g[0].status for v in g) - 1) else "") for g in groups
    ]
    column = max(map(len, labels)) + 2
    said = {finding.message for finding in general}
    for label, (verdict, *_) in zip(labels, groups, strict=True):
        own = [finding for finding in verdict.findings if finding.message not in said]
        remark, _, fix = ("" if detailed and own else _remark(verdict, general)).partition("\n")
        remark = _EVIDENCE[verdict.evidence] if verdict.status == "ready" and not remark else remark
        line = shorten(remark, max(30, width() - column - 15))
        say(
            f"  {label:<{column}}",
            (verdict.status, COLOURS.get(verdict.status)),
            " " * (13 - len(verdict.status)) + line if line else "",
        )
        if fix:
            say(" " * (column + 15), fix)
        if detailed:
            findings(own, indent="      ")
    faults = [finding for finding in report.findings if finding.severity != "note" and finding.message not in said]
    if faults and not detailed:
        say()
        findings(faults)
    say()
    _close(report, named=named)


def _close(report: CheckReport, *, named: bool) -> None:
    env, verdicts = report.environment, {verdict.name: verdict for verdict in report.backends}
    count = sum(verdict.status == "ready" for verdict in verdicts.values())
    ran = sum(verdict.evidence != "files" for verdict in verdicts.values())
    basis = f"{ran} really ran" if ran else "read from files; no kernel was run"
    say((f"{count} of {len(verdicts)} ready", "bold"), f" ({basis}).")
    missing = [name for name in _WORTH_INSTALLING if name in verdicts and verdicts[name].status == "missing"]
    if faults := [finding for finding in errors(report.findings) if finding.fix]:
        step = faults[0].fix
    elif missing and not named:
        step = advice.install(env, missing[0])
    elif not ran:
        step = advice.own(env, "check", *(verdicts if named else ()), "--run")
    else:
        step = advice.own(env, "bench")
    say("Next: ", (step, "bold"))
