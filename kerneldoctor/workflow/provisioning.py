"""Adds Python's headers to a plan whose kernel needs them, or says how else to get them."""

from __future__ import annotations

from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.installer.layout import writable_layout
from kerneldoctor.model.finding import Finding, note, unique
from kerneldoctor.model.plan import HEADERS, Plan
from kerneldoctor.planner import ways
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import headers
from kerneldoctor.sources import headers as origins
from kerneldoctor.sources.supply import Sources


def check_writable(machine: Machine) -> None:
    """Raises a refusal where packages would go to the user's own site: triton seeks no headers there."""
    if writable_layout(machine.interpreter).user:
        message = f"triton needs Python's headers in {machine.interpreter.base_prefix}, which is read-only"
        raise KernelDoctorError("install-refused", message, headers.by_hand(machine.env))


def with_headers(machine: Machine, plan: Plan, backend: str, supply: Sources, request: ways.Request) -> Plan:
    """The plan with the headers in it. Without them it is no plan, since the kernel could not run."""
    found, remarks = origins.find(machine.interpreter, supply)
    if found:
        return plan._replace(headers=found, findings=unique([*plan.findings, *remarks]))
    others = ways.other_kernels(machine.env, backend, request)
    findings = unique([*_not_found(machine, backend, supply, request), *remarks, *others])
    return Plan((), plan.rejected, findings, HEADERS)


def _not_found(machine: Machine, backend: str, supply: Sources, request: ways.Request) -> list[Finding]:
    env, feed = machine.env, ways.headers_source()
    url = origins.package_url(feed.url, machine.interpreter)
    manual = f"{headers.by_hand(env)} Or save {url} in a folder, and name that with --find-links."
    absent = headers.missing(env, backend)
    absent = absent._replace(message=f"{absent.message}; no full Python {env.python.version} was found here")
    if any(source.name == feed.name for source in supply.indexes):
        return [absent._replace(message=f"{absent.message}, and its package could not be had", fix=manual)]
    message = f"{absent.message}, and {feed.name}, the source of its package, is not among those in use"
    return [
        absent._replace(message=message, fix=request.command(env, backend, [feed])),
        note("advice", "or add the headers yourself", manual),
    ]
