"""The install inside an app: gated, once per process for the same arguments, and remembered briefly when it fails."""

from __future__ import annotations

import importlib
import logging
import os
import sys
import time
from typing import TYPE_CHECKING, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core import child, settings, storage
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import USABLE, Action, Command, Finding, Severity, error, errors, note
from kerneldoctor.core.plan import Progress
from kerneldoctor.core.settings import Settings
from kerneldoctor.installer import sources
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.site import modified, size_of
from kerneldoctor.rules import fixes, triton
from kerneldoctor.rules.status import needs_replacing, obstacles, verdict
from kerneldoctor.scan import rescan

if TYPE_CHECKING:
    from kerneldoctor.workflow.planning import Proposal

log = logging.getLogger("kerneldoctor")
_FAILURE_SECONDS = 300
_attempts: dict[object, tuple[Finding, ...]] = {}  # by what was asked for, and how: why this process's try failed


class Terms(NamedTuple):
    """On which an app lets a kernel be installed."""

    options: Settings
    gate: settings.Gate
    progress: Progress | None = None
    narrowed: bool = False  # the gate is that of the `install` argument, which allows less than the variable
    no_legacy: bool = False


def make_ready(machine: Machine, name: str, terms: Terms) -> tuple[Machine, list[Finding]]:
    """The backend's findings after any install; it is ready if none is an error."""
    judged = verdict(machine.env, name)
    if judged.status in (*USABLE, Action, "unsupported") or catalogue.package_of(name) is None:
        return machine, list(judged.findings)
    try:
        child.check_can_spawn()
    except KernelDoctorError as exc:
        return machine, [*judged.findings, exc.finding._replace(severity="note")]
    env = machine.env
    blocked = obstacles(env, [name]) or triton.headers_lacking(env, [name])  # only a person can consent to adding those
    if blocked:
        return machine, [*blocked, *judged.findings]
    subject = env.dispatcher.hub[name].repo if name in env.dispatcher.hub else _package(name)
    # Mid-swap, a package looks broken; only the lock tells that from one that is.
    if terms.gate == "off" or (not env.interrupted_install and needs_replacing(env, name) and terms.gate != "replace"):
        return machine, [*judged.findings, *_why_not(env, name, terms)]
    asked = (subject, terms.options, terms.gate, terms.no_legacy and _has_legacy(name))
    if asked in _attempts:
        return machine, [*_attempts[asked], *judged.findings]
    failure = _install(machine, name, asked, terms)
    importlib.invalidate_caches()
    machine = rescan(machine)
    found = list(verdict(machine.env, name).findings)
    if not errors(found):
        return machine, found
    if all(finding.code != "hub-untrusted" for finding in errors(found)):  # a grant may follow at any time
        _attempts[asked] = tuple(failure)
    return machine, [*failure, *found]


def _package(name: str) -> str:
    spec = catalogue.package_of(name)
    return spec.name if spec else name


def _has_legacy(name: str) -> bool:
    spec = catalogue.package_of(name)
    return bool(spec and spec.legacy)


def _why_not(env: Environment, name: str, terms: Terms) -> list[Finding]:
    who = "the argument install=" if terms.narrowed else "KERNELDOCTOR_INSTALL"
    why = "forbids installing" if terms.gate == "off" else "is not 1, so nothing that is installed gets replaced"
    return [note("install-refused", f"{who} {why}", fixes.install(env, name))]


def _install(machine: Machine, name: str, asked: object, terms: Terms) -> list[Finding]:
    """One attempt, under the environment's lock. Returns why it failed, if it did."""
    from kerneldoctor.installer.finder import Finder
    from kerneldoctor.installer.planner import Constraints
    from kerneldoctor.workflow import attempting

    try:
        with attempting.as_findings(), attempting.exclusive(machine) as machine:
            env = machine.env
            if verdict(env, name).status in USABLE:
                return []
            if triton.header_users(env, [name]):  # they went while this process waited for the lock
                return triton.headers_lacking(env, [name])
            if needs_replacing(env, name) and terms.gate != "replace":
                return _why_not(env, name, terms)
            entry = _failure_entry(machine, name, asked, terms.options)
            failure = storage.recall(entry)
            if 0 <= time.time() - failure.get("time", 0) < _FAILURE_SECONDS:
                return [_from_row(*row) for row in failure["findings"]]
            vetoes: list[Finding] = []

            def confirm(proposal: Proposal) -> bool:
                vetoes.extend(_veto(env, name, proposal, terms))
                return not vetoes

            log.info("Installing the %s attention backend", name)
            order = Constraints(no_legacy=terms.no_legacy)
            manner = attempting.Manner(confirm=confirm, progress=terms.progress, unattended=True, order=order)
            try:
                with (
                    Finder(machine, terms.options, terms.progress, unattended=True) as supply,
                    attempting.as_findings(),
                ):
                    report = attempting.attempt(machine, [name], supply, manner)
                found = [] if report.ok else list(report.findings)
            except KernelDoctorError as exc:
                found = list(exc.findings)
            if found and not vetoes:
                storage.remember(entry, {"time": time.time(), "findings": list(map(_to_row, found))})
            return vetoes or found
    except KernelDoctorError as exc:
        return list(exc.findings)


def _veto(env: Environment, name: str, proposal: Proposal, terms: Terms) -> list[Finding]:
    """A package is replaced only when the gate says so, and never under the feet of this process."""
    for step in (step for step in proposal.steps if step.replaces):
        if terms.gate != "replace":
            return [finding._replace(severity="error") for finding in _why_not(env, name, terms)]
        modules = catalogue.packages()[step.name].modules
        if any(f"{loaded}.".startswith(f"{module}.") for loaded in list(sys.modules) for module in modules):
            message = (
                f"{step.name} {step.replaces} is already imported, so it cannot be replaced; run this, then restart"
            )
            return [error("restart-needed", message, fixes.install(env, name))]
    return []


def _failure_entry(machine: Machine, name: str, asked: object, options: Settings) -> str:
    """A failure holds only while nothing that could cure it has changed."""
    env = machine.env
    houses = [source.url for source in sources.wheelhouses(options)]
    places = [machine.interpreter.site, storage.data_path("trust.json"), *houses]
    places += [entry.path for place in houses if os.path.isdir(place) for entry in os.scandir(place)]
    variables = sorted(
        item for item in os.environ.items() if item[0].startswith(("PIP_", "HF_", "KERNELDOCTOR_", "DIFFUSERS_"))
    )
    stamps = [(place, modified(place), size_of(place)) for place in sorted(places)]
    digest = storage.digest(name, asked, env.hardware.spec, env.versions, variables, stamps)
    return f"failures/{digest}.json"


def _to_row(finding: Finding) -> list[object]:
    """For this user's own cache, with the words of its command."""
    fix = finding.fix
    return [*finding, finding.command, fix.verb if isinstance(fix, Command) else None]


def _from_row(
    code: str, severity: Severity, message: str, fix: str, argv: list[str] | None = None, verb: str | None = None
) -> Finding:
    """The finding that `_to_row` was given."""
    if argv is None:
        return Finding(code, severity, message, fix)
    command = Command(fix)
    at = argv.index(verb) if verb else len(argv)
    command.action = Action(tuple(argv[:at]), verb, tuple(argv[at + 1 :]))
    return Finding(code, severity, message, command)
