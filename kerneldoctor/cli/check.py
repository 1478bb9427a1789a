"""`kerneldoctor check`, and its report as text: for one machine, for many, and as Markdown."""

from __future__ import annotations

import getpass
import os
import re
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from kerneldoctor import __version__, catalogue
from kerneldoctor.api.checking import check, check_cluster, is_refused
from kerneldoctor.cli import options, output
from kerneldoctor.cli.output import is_verbose, item, say, wrapped
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import bad_input
from kerneldoctor.core.finding import Command, Finding, Verdict
from kerneldoctor.core.report import CheckReport, GpuReport, Group, GroupedReport
from kerneldoctor.core.text import listing
from kerneldoctor.rules import apps, steps
from kerneldoctor.rules.apps import caveats
from kerneldoctor.rules.diagnosis import general_findings
from kerneldoctor.rules.groups import ABSENT, ASSUMED
from kerneldoctor.rules.status import concerns_app, is_fault

_EVIDENCE = {
    "files": "",
    "ran": "ran, output correct",
    "ran-on-assumed-gpu": "ran under an assumed GPU, output correct",
}
_LABEL = 10


@click.command("check")
@options.backends(required=False)
@click.option("--run", is_flag=True, help="Also run each ready backend, and check its output.")
@click.option("--all", "show_all", is_flag=True, help="The same as --verbose.")
@click.option("--markdown", is_flag=True, help="Print Markdown for a bug report, without user or host names.")
@click.option(
    "--replay",
    multiple=True,
    metavar="FILE...",
    help="Check a saved `check --json` instead of this machine. Several, or a folder of them, are compared.",
)
@click.option(
    "--cluster",
    is_flag=True,
    help="Check every rank of a job, and print one report. Start it with srun, or torchrun ... -m -- kerneldoctor.",
)
@options.machine
@options.printing
def check_command(
    backends: tuple[str, ...], show_all: bool, markdown: bool, replay: tuple[str, ...], cluster: bool, **given: Any
) -> None:
    """Say what works here, what is broken, and what to do next."""
    click.get_current_context().meta["verbose"] |= show_all
    if markdown and output.is_json():
        raise bad_input("choose one of --json and --markdown")
    if replay:  # the shell turns `--replay *.json` into one value and many arguments
        replay += tuple(filter(_is_path, backends))
        backends = tuple(word for word in backends if not _is_path(word))
    if markdown and (cluster or len(replay) > 1 or any(map(os.path.isdir, replay))):
        raise bad_input("--markdown describes one machine, without its name", "Use --json, or check one by itself.")
    if cluster and not replay:
        _check_as_rank(backends, given)
    with output.showing_progress():
        report = check(*backends, replay=replay or None, cluster=cluster, **given)
    if isinstance(report, GroupedReport):
        output.finish(report, lambda report: show_groups(report, of_ranks=False))
    shown = _for_app(report, named=bool(backends))
    if markdown:
        output.finish(report, lambda _: say(_markdown(shown)))
    output.finish(report, lambda _: _show(shown, named=bool(backends), run=given["run"]))


def _is_path(word: str) -> bool:
    """No backend's name has a dot or a slash."""
    return word == "-" or any(sign in word for sign in "./\\") or os.path.isfile(word)


def _check_as_rank(backends: tuple[str, ...], given: dict[str, Any]) -> NoReturn:
    def show(report: GroupedReport) -> None:
        output.result(report, lambda report: show_groups(report, of_ranks=True))

    with output.showing_progress():
        # torchrun signals the other ranks as soon as one exits with a failure. They are to keep their status.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        report = check_cluster(backends, show, **given)
    status = 0 if report.ok else 1
    sys.stdout.flush()
    os._exit(2 if is_refused(report) else status)  # a thread that is stuck in torch would abort an orderly exit


# One machine


def _for_app(report: CheckReport, *, named: bool) -> CheckReport:
    """Without the backends that the app cannot use, unless they were asked about."""
    env = report.environment
    shown = tuple(verdict for verdict in report.backends if named or concerns_app(env, verdict))
    names = {verdict.name for verdict in shown}
    rows = [row._replace(backends=tuple(v for v in row.backends if v.name in names)) for row in report.gpus]
    return report._replace(backends=shown, gpus=tuple(rows))


def _show(report: CheckReport, *, named: bool, run: bool) -> None:
    """The answer, the machine, the faults and one step. The list of backends is for those `named`, or --verbose."""
    env, detailed = report.environment, named or is_verbose()
    if not (named or report.gpus):
        _answer(report)
    for label, entries in _machine(env).items():
        is_lacking = entries == "none" or (label == "Packages" and env.torch is None)
        item("warning" if is_lacking else "note", entries, label=label.ljust(_LABEL))
    if report.gpus:
        say()
        _each_gpu(report.gpus, named=named)
    general = list(steps.without_failed(env, general_findings(env)))
    if named:
        general += caveats(env, [verdict.name for verdict in report.backends])
    said = {finding.identity for finding in general}
    faults = [finding for finding in report.findings if finding.severity != "note" and finding.identity not in said]
    shown = general if detailed else general + _in_brief(faults, report.next)
    if shown:
        say()
        output.findings(shown)
    if detailed:
        say()
        _each_backend(report.backends, general, report.gpus)
    say()
    _close(report, detailed=detailed, run=run)


def _in_brief(faults: Sequence[Finding], step: Sequence[str] | None) -> list[Finding]:
    """One finding of a kind for each package, and no fix that the closing `kerneldoctor fix` does anyway."""
    closes_with_fix = step is not None and "fix" in step
    firsts: dict[object, Finding] = {}
    for fault in faults:
        is_covered = closes_with_fix and isinstance(fault.fix, Command) and fault.fix.verb in ("install", "fix")
        kind = fault.code, fault.facts.package or fault.message
        firsts.setdefault(kind, fault._replace(fix="") if is_covered else fault)
    return list(firsts.values())


def _answer(report: CheckReport | GpuReport, indent: int = 0) -> None:
    item("note" if report.best == "native" else "ready", report.why or "", label="Best".ljust(_LABEL), indent=indent)
    for status in ("ready", "unknown", "broken"):
        verdicts = [v for v in report.backends if (is_fault(v) if status == "broken" else v.status == status)]
        if verdicts:
            item(status, _without_variants(verdicts), label=status.title().ljust(_LABEL), indent=indent)


def _without_variants(verdicts: Sequence[Verdict]) -> list[str]:
    """The first of each family stands for the rest."""
    firsts: dict[str, str] = {}
    for verdict in verdicts:
        firsts.setdefault(getattr(catalogue.backends().get(verdict.name), "family", verdict.name), verdict.name)
    return list(firsts.values())


def _machine(env: Environment) -> dict[str, str | list[str]]:
    """The app, GPUs, Python and packages, by their labels."""
    python, torch, hardware = env.python, env.torch, env.hardware
    gpus = []
    for gpu in dict.fromkeys(hardware.gpus):
        count, memory = hardware.gpus.count(gpu), f", {gpu.memory_mib / 1024:.0f} GiB" if gpu.memory_mib else ""
        gpus.append((f"{count} x " if count > 1 else "") + gpu.label + (", assumed" if gpu.assumed else memory))
    if hardware.driver:
        gpus.append(f"driver {hardware.driver}" + (f" (CUDA {hardware.driver_cuda})" if hardware.driver_cuda else ""))
    stack = [f"torch {torch.version}"] if torch else []
    app = apps.spec(env)
    calls_hub = any(apps.can_call(env, name) for name in env.dispatcher.hub)
    kernels = [name for name in catalogue.packages() if name != "kernels" or calls_hub]
    shown = (*app.imports[:1], *catalogue.triton_names(), *app.imports[1:], *kernels)
    stack += [f"{name} {env.versions[name]}" for name in shown if name in env.versions]
    system = f"{python.os} {python.machine}" + (f", glibc {python.glibc}" if python.glibc else "")
    where = [env.app.kind, f"in {env.app.folder}"] if env.app.name == "comfyui" and env.app.folder else []
    return {
        **({} if apps.dispatches(env) else {"App": [app.title, *map(str, where)]}),
        "GPU": "; ".join(gpus) or "none",
        "Python": [str(python.version), system, python.executable],
        "Packages": stack or "none",
    }


def _each_gpu(rows: Sequence[GpuReport], *, named: bool) -> None:
    column = max(len(row.name) for row in rows) + 2
    for row in rows:
        statuses = ", ".join(f"{verdict.name} is {verdict.status}" for verdict in row.backends)
        text = _gpu_status(row) + (f": {statuses}" if named else "")
        item("ready" if row.ok else "error", text, label=row.name.ljust(column))
        if not named:
            _answer(row, indent=2)


def _gpu_status(row: GpuReport) -> str:
    return "ok" if row.ok else "fails"


def _each_backend(verdicts: Sequence[Verdict], general: Sequence[Finding], rows: Sequence[GpuReport]) -> None:
    column = max(len(verdict.name) for verdict in verdicts) + 2
    said = {finding.identity for finding in general}
    for place, verdict in enumerate(verdicts):
        own = [finding for finding in verdict.findings if finding.identity not in said]
        remark = _EVIDENCE[verdict.evidence] if verdict.status == "ready" else ""
        if verdict.findings and not own and not remark:
            remark = f"see [{verdict.findings[0].code}] above"
        if len({row.backends[place].status for row in rows}) > 1:
            remark = ", ".join(f"{row.backends[place].status} on {row.name}" for row in rows)
        item(verdict.status, f"{verdict.status:<13}{remark}".rstrip(), label=verdict.name.ljust(column))
        output.findings(own, indent=4)


def _close(report: CheckReport, *, detailed: bool, run: bool) -> None:
    count = sum(verdict.status == "ready" for verdict in report.backends)
    ran = sum(verdict.evidence != "files" for verdict in report.backends)
    basis = f"{ran} really ran" if ran else "read from files; no kernel was run"
    where = " on every GPU" if report.gpus else ""
    wrapped(f"{count} of {len(report.backends)} ready{where} ({basis}).")
    if run and any(verdict.name == report.best and verdict.evidence == "files" for verdict in report.backends):
        item("warning", f"{report.best} was not run.")
    hints = ["--run to test them"] * (count > 0 and not run) + ["--verbose to list all"] * (not detailed)
    if hints:
        wrapped(f"Add {', or '.join(hints)}.")
    step = steps.next_step(report)
    if step:
        output.step("Next: ", step)
    else:
        output.use(report)


# Many ranks, or saved reports


def show_groups(report: GroupedReport, *, of_ranks: bool) -> None:
    """The odd groups first. `of_ranks` is false for saved reports, which are named by their files."""
    usual, verbose = report.groups[-1], is_verbose()
    for group in report.groups:
        hosts = ", ".join(group.hosts) if verbose or group is not usual or not group.ok else listing(group.hosts)
        ranks = f"{'rank' if len(group.ranks) == 1 else 'ranks'} {_spans(group.ranks)}"
        names = hosts if not of_ranks else f"{ranks} on {hosts}" if hosts else ranks
        item("ready" if group.ok else "error", names, label="ok      " if group.ok else "FAILED  ")
        for line in _facts(group) if group is usual else _differences(group, usual):
            wrapped(line, "  ", hang=4)
        for name, status in group.backends.items() if verbose else ():
            item(status, f"{name}: {status}", indent=2)
        output.findings([finding for finding in group.findings if verbose or finding.severity != "note"], indent=2)
        if group.next and not report.next:
            say("  Next, there: ", (output.command(group.next), "bold"))
        say()
    _close_groups(report, "rank" if of_ranks else "report")


def _spans(ranks: Sequence[int]) -> str:
    """As in "0-3, 6"."""
    spans: list[list[int]] = []
    for rank in ranks:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def _facts(group: Group) -> list[str]:
    ready = [name for name, status in group.backends.items() if status == "ready"]
    return [f"{name}: {value}" for name, value in group.facts.items()] + [f"ready: {listing(ready)}"] * bool(ready)


def _differences(group: Group, usual: Group) -> list[str]:
    lines = [f"{name}: {value}, against {usual.facts.get(name, ABSENT)}" for name, value in group.differs.items()]
    changed: dict[str, list[str]] = {}
    for name, status in group.backends.items():
        if status != usual.backends.get(name):
            changed.setdefault(status, []).append(name)
    return lines + [f"{status} here: {listing(names, 4)}" for status, names in changed.items()]


def _close_groups(report: GroupedReport, noun: str) -> None:
    total = sum(len(group.ranks) for group in report.groups)
    passed = sum(len(group.ranks) for group in report.groups if group.ok)
    ran = sum(len(group.ranks) for group in report.groups if group.ran)
    basis = f"kernels really ran on {ran}" if ran else "read from files; no kernel was run"
    if any(group.ran and group.facts.get("GPU", "").endswith(ASSUMED) for group in report.groups):
        basis = f"kernels ran on {ran}, under an assumed GPU"
    likeness = "all alike" if len(report.groups) == 1 else f"in {len(report.groups)} groups"
    wrapped(f"{passed} of {total} {noun}{'' if total == 1 else 's'} ok, {likeness} ({basis}).")
    if report.next:
        say("Next, on each machine: ", (output.command(report.next), "bold"))


# Markdown, for a bug report


def _markdown(report: CheckReport) -> str:
    """With no user or host name."""
    lines = [f"### kerneldoctor {__version__}", ""]
    for label, text in _machine(report.environment).items():
        lines.append(f"- **{label}:** {_inert(text if isinstance(text, str) else ', '.join(text))}")
    lines += [f"- `{name}={_code(value)}`" for name, value in report.environment.variables.items()]
    faults = [finding for finding in report.findings if finding.severity != "note"]
    if faults:
        lines += ["", "#### Findings", ""]
        for finding in faults:
            lines.append(f"- **{finding.severity}** `{finding.code}`: {_inert(finding.message)}")
            lines += [f"  - fix: `{_code(finding.fix)}`"] if finding.fix else []
    if report.gpus:
        lines += ["", "| GPU | status | best |", "|---|---|---|"]
        lines += [f"| {_inert(row.name)} | {_gpu_status(row)} | `{row.best}` |" for row in report.gpus]
    heads = ["backend", "status", *(_inert(row.name) for row in report.gpus), "evidence", "cause"]
    lines += ["", f"| {' | '.join(heads)} |", "|---" * len(heads) + "|"]
    for place, verdict in enumerate(report.backends):
        statuses = " | ".join([verdict.status, *(row.backends[place].status for row in report.gpus)])
        codes = ", ".join(dict.fromkeys(finding.code for finding in verdict.findings))
        lines.append(f"| `{_code(verdict.name)}` | {statuses} | {verdict.evidence} | {_inert(codes)} |")
    return "\n".join(lines)


def _code(text: str) -> str:
    return " ".join(_anonymous(text).replace("`", "'").split())


def _inert(text: str) -> str:
    return re.sub(r"([\\*<>\[\]|@])", r"\\\1", " ".join(_anonymous(text).split()))


def _anonymous(text: str) -> str:
    """Without the home folder, the user's name or the host's."""
    home = os.path.expanduser("~")
    if len(home) > 1:
        text = re.sub(rf"(?<![\w./-]){re.escape(home)}(?![\w.-])", "~", text)
    text = re.sub(r"(?i)(/home/|/Users/|\\Users\\)[^/\\\n'\"]+", r"\1USER", text)
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = ""
    host = socket.gethostname()
    names = {
        name.lower(): word for name, word in ((host, "HOST"), (host.partition(".")[0], "HOST"), (user, "USER")) if name
    }
    pattern = re.compile(rf"(?i)(?<![a-z0-9])({'|'.join(map(re.escape, names)) or '(?!)'})(?![a-z0-9])")
    # Only within paths: a user may well be called "torch".
    words = re.split(r"(\s+)", text)
    return "".join(pattern.sub(lambda m: names[m[0].lower()], w) if re.search(r"[/\\]", w) else w for w in words)
