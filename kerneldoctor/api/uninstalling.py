"""`uninstall`: take kernel packages out, through the journal."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kerneldoctor import catalogue
from kerneldoctor.core import settings
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import KernelDoctorError, UsageError, bad_input
from kerneldoctor.core.finding import note
from kerneldoctor.core.plan import Plan
from kerneldoctor.core.report import InstallReport
from kerneldoctor.core.versions import canonical
from kerneldoctor.installer import journal, transaction
from kerneldoctor.installer.proposal import DECLINED, Proposal
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import fixes
from kerneldoctor.rules.diagnosis import dead_flags
from kerneldoctor.rules.steps import without
from kerneldoctor.scan import backend_names, rescan, scan


def uninstall(
    *backends: str,
    dry_run: bool = False,
    python: settings.StrPath | None = None,
    gpu: settings.Gpus = None,
    app: str | None = None,
    confirm: Callable[[Proposal], bool] | None = None,
) -> InstallReport:
    """Remove the packages of these backends, all or none. What they depend on stays, and `undo` brings them back."""
    if not backends:
        raise bad_input("name a backend to uninstall, such as sage")
    machine = scan(settings.load(python, gpu), app)
    names = list(dict.fromkeys(_package(machine.env, word) for word in backends))
    try:
        with transaction.as_findings():
            if dry_run or not (machine.env.interrupted_install or machine.env.packages.keys() & names):
                return _remove(machine, names, confirm, dry_run=True)
            with journal.exclusive(machine.interpreter):
                return _remove(rescan(machine), names, confirm, dry_run=False)
    except UsageError:
        raise
    except KernelDoctorError as exc:
        return InstallReport(False, exc.findings)


def _package(env: Environment, word: str) -> str:
    if canonical(word.strip()) in catalogue.packages():
        name = canonical(word.strip())
    else:
        (backend,) = backend_names(env, [word], to_fetch=True)
        spec = catalogue.package_of(backend)
        if word.strip().lower() in ("best", "auto"):
            raise bad_input(f"{word} stands for {backend} here; name the backend to uninstall")
        if spec is None:
            raise bad_input(f"{backend} is part of torch, which kerneldoctor never changes")
        if backend in env.dispatcher.hub:
            repo = env.dispatcher.hub[backend].repo
            message = f"{backend} is {repo}, in the Hub's cache, which other environments share"
            raise bad_input(
                message, f"This removes what loads every Hub kernel: {fixes.own(env, 'uninstall', 'kernels')}"
            )
        name = spec.name
    if not catalogue.packages()[name].guide and name != "kernels":
        raise bad_input(f"{name} is a part of torch for its device, which kerneldoctor never changes")
    return name


def _remove(
    machine: Machine, names: Sequence[str], confirm: Callable[[Proposal], bool] | None, *, dry_run: bool
) -> InstallReport:
    env = machine.env
    found = [note("package-missing", f"{name} is not installed") for name in names if name not in env.packages]
    present = [name for name in names if name in env.packages]
    if not present:
        return InstallReport(True, tuple(found))
    refusals = [refusal for name in present if (refusal := transaction.refusal(machine, name))]
    if refusals:
        return InstallReport(False, tuple(refusals))
    found += [*transaction.dependants(machine, present), *dead_flags(without(env, present))]
    labels, remarks = transaction.labels(machine, present), transaction.remarks(machine, present)
    report = InstallReport(True, (*found, *remarks), removed=labels)
    if dry_run:
        return report
    if confirm and not confirm(Proposal((), (), Plan(findings=tuple(found)), removed=labels, remarks=remarks)):
        return report._replace(ok=False, findings=(DECLINED, *found))
    with transaction.begin(machine, removed=present) as change:
        change.commit()
    return report._replace(changed=True)
