"""From backends to a plan, asking the sources and the Hub. Shared by `install`, `download` and `ensure_backend()`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import SourceSpec
from kerneldoctor.core.environment import Environment, Package
from kerneldoctor.core.finding import Finding, errors, unique, warning
from kerneldoctor.core.plan import Plan, Step
from kerneldoctor.core.text import redact
from kerneldoctor.core.versions import older
from kerneldoctor.hub import cache
from kerneldoctor.installer import candidates
from kerneldoctor.installer.alternatives import Request, for_missing_wheel, later_release
from kerneldoctor.installer.finder import Finder
from kerneldoctor.installer.planner import KernelRequirement, plan
from kerneldoctor.installer.sources import third_parties
from kerneldoctor.probe.machine import Machine

if TYPE_CHECKING:
    from kerneldoctor.hub.fetch import Remote

Consent = Callable[[str, Sequence[SourceSpec]], Sequence[SourceSpec]]  # a package and its publishers, to those allowed


class Proposal(NamedTuple):
    """What an install is about to do."""

    steps: tuple[Step, ...]
    hub: tuple[str, ...]  # each Hub build to download, in words
    plan: Plan
    why: str = ""  # why this kernel, and whether it is exact
    removed: tuple[str, ...] = ()  # the packages that leave with nothing in their place, with their versions
    remarks: tuple[Finding, ...] = ()  # on the user's own files and checkouts


def make_plan(
    machine: Machine,
    env: Environment,
    wants: Sequence[KernelRequirement],
    sources: Finder,
    consent: Consent | None,
    request: Request,
    failed_tests: Sequence[Package] = (),
    removed: Sequence[str] = (),
) -> Plan:
    """When the sources in use cannot serve, `consent` is asked about third parties, and the plan is made again."""

    def installed(name: str) -> str | None:
        return None if name in removed else machine.installed_version(name)

    def is_stocked(name: str) -> bool:
        from kerneldoctor.hub import saved

        if name in env.dispatcher.hub:
            return bool(saved.find(saved.holding_kernels(request.options), env.dispatcher.hub[name].repo))
        spec = catalogue.package_of(name)
        return spec is None or any(listing.candidates for listing in sources.tiers(spec.name))

    asked: set[str] = set()
    while True:
        result = plan(env, wants, sources, installed, failed_tests)
        lacking = result.failed or next(iter(result.second_best), None)
        unasked = third_parties(lacking, env, sources.indexes) if lacking and lacking not in sources.only else []
        if result.failed and result.findings[0].code == "triton-missing":  # no publisher of kernels has that
            unasked = []
        if not (lacking and unasked and consent) or lacking in asked:
            break
        allowed = consent(lacking, unasked)
        if not allowed:
            break
        asked.add(lacking)
        sources.indexes += allowed
    found = [*result.findings, *candidates.reasons(env, result.rejected)]
    backend = next((name for want in wants if want.package == lacking for name in want.backends), None)
    if backend and result.failed:
        found += for_missing_wheel(env, backend, request, unasked, result.rejected, is_stocked)
    elif backend and unasked:
        found.append(later_release(env, backend, request, unasked))
    for wheel in result.wheels:
        if not wheel.candidate.sha256 and not wheel.candidate.url.startswith("file:"):
            message = (
                f"{wheel.candidate.source} publishes no hash for {wheel.candidate.filename}; it has {wheel.sha256}"
            )
            found.append(warning("unverified-wheel", message))
    return result._replace(findings=unique(_with_fix(found)))


def _with_fix(found: list[Finding]) -> list[Finding]:
    """The first way out is the fix of the error that leads the list."""
    way = next((finding.fix for finding in found if finding.severity == "note" and finding.fix), "")
    return [finding._replace(fix=way) if finding in errors(found) and not finding.fix else finding for finding in found]


def with_hub_needs(
    env: Environment, wants: list[KernelRequirement], remotes: Mapping[str, Sequence[Remote]]
) -> list[KernelRequirement]:
    """Add what the Hub kernels' own metadata demands to the want for `kernels`."""
    also, floor = cache.needs(remote.build for chain in remotes.values() for remote in chain)
    recent = not older(env.versions.get("kernels"), floor)
    limits = [(f">={floor}", "the Hub kernel")] if floor else []
    return [
        want._replace(also=also, limits=(*want.limits, *limits), keep=want.keep and recent)
        if want.package == "kernels"
        else want
        for want in wants
    ]


def steps_of(machine: Machine, result: Plan) -> tuple[Step, ...]:
    """The plan as reports and the journal hold it."""
    steps = tuple(
        Step(
            wheel.package.name,
            wheel.package.version,
            redact(wheel.candidate.url),
            wheel.sha256,
            wheel.candidate.source,
            _replaced(machine, wheel.package.name),
        )
        for wheel in result.wheels
    )
    return (result.headers.step, *steps) if result.headers else steps


def _replaced(machine: Machine, name: str) -> str | None:
    spec = catalogue.packages().get(name)
    unregistered = "(a copy with no metadata)" if spec and machine.site.module(spec.modules[0]) else None
    return machine.installed_version(name) or unregistered
