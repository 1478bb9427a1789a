"""Chooses one wheel for each kernel package, and one for each dependency that is missing.

Candidates are judged one at a time. A resolver would stop at any conflict in the environment, however unrelated.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from packaging.requirements import Requirement

from kerneldoctor import catalogue
from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.model.environment import Environment, Package
from kerneldoctor.model.finding import Finding, error, errors, unique
from kerneldoctor.model.plan import Candidate, Plan, Rejection, Wheel
from kerneldoctor.model.versions import canonical, minor, numbers
from kerneldoctor.planner.shortlist import best_first, built_for, listed_faults
from kerneldoctor.rules import builds, dependencies, triton
from kerneldoctor.rules.extensions import load_findings
from kerneldoctor.rules.hardware import TRITON_NAMES
from kerneldoctor.rules.ranges import allows, applying

MAX_DOWNLOADS = 12  # for one package


class Listing(NamedTuple):
    candidates: Sequence[Candidate] = ()
    findings: Sequence[Finding] = ()  # about sources that could not be listed


class Supply(Protocol):
    """Where wheels come from. A later tier is listed only if the earlier ones do not serve."""

    def tiers(self, name: str) -> Iterable[Listing]: ...

    def fetch(self, candidate: Candidate) -> Wheel:
        """Raises KernelDoctorError."""


class Want(NamedTuple):
    package: str
    backends: tuple[str, ...]
    keep: bool = False  # the installed version is sound, and only dependencies are missing
    floor: str | None = None
    also: tuple[str, ...] = ()  # further distributions, which a Hub kernel asks for


class _Unmet(Exception):
    def __init__(self, *findings: Finding) -> None:
        self.findings = findings


def plan(
    env: Environment,
    wants: Sequence[Want],
    supply: Supply,
    installed: Callable[[str], str | None],
    failed: Sequence[Package] = (),
) -> Plan:
    """`installed` gives a distribution's version, or None. Those in `failed` have just failed their test."""
    planner = _Planner(env, supply, installed, failed)
    for want in wants:
        try:
            planner.kernel(want)
        except _Unmet as unmet:
            said = {finding.message for finding in unmet.findings}
            remarks = (finding for finding in planner.remarks if finding.message not in said)
            return Plan((), tuple(planner.rejected), unique([*unmet.findings, *remarks]), want.package)
    return Plan(tuple(planner.chosen.values()), tuple(planner.rejected), unique(planner.remarks))


class _Planner:
    def __init__(
        self, env: Environment, supply: Supply, installed: Callable[[str], str | None], failed: Sequence[Package]
    ) -> None:
        self.env, self.supply, self.installed, self.failed = env, supply, installed, failed
        self.read: dict[Candidate, Package] = {}
        self.chosen: dict[str, Wheel] = {}
        self.rejected: list[Rejection] = []
        self.remarks: list[Finding] = []
        self.hopeless: dict[str, _Unmet] = {}

    def kernel(self, want: Want) -> None:
        if want.keep:
            self._add_dependencies(self.env.packages[want.package])
        else:
            limits = [(f">={want.floor}", "the Hub kernel")] if want.floor else []
            prefer = ""
            if want.package == "kernels":
                limits += dependencies.kernels_limits(self.env)
                # transformers uses `kernels` only within the range of its extra, so that is the best choice.
                declared = getattr(self.env.packages.get("transformers"), "requires", ())
                extra = [
                    r for r in applying(declared, self.env.python, ["kernels", "hub-kernels"]) if r.name == "kernels"
                ]
                prefer = str(extra[0].specifier) if extra else ""
            wheel = self._choose(want.package, limits, want.backends, prefer=prefer)
            self.env = self.env._replace(packages={**self.env.packages, want.package: wheel.package})
        extra_lines = list(want.also)
        if catalogue.packages()[want.package].needs_triton and not any(map(self._version, TRITON_NAMES)):
            extra_lines.append(triton.requirement(self.env))
        for item in applying(extra_lines, self.env.python):
            self._satisfy(item, want.backends[0])

    def _version(self, name: str) -> str | None:
        if name == "torch":
            return self.env.torch.version if self.env.torch else None
        return self.chosen[name].package.version if name in self.chosen else self.installed(name)

    def _add_dependencies(self, package: Package, extras: Iterable[str] = ()) -> None:
        items = applying(package.requires, self.env.python, extras)
        if package.location:  # installed: what is there stays, whatever it asks for
            items = [item for item in items if self._version(item.name) is None]
        # Conflicts first: they cost nothing to find.
        for item in sorted(items, key=lambda item: self._version(item.name) is None):
            self._satisfy(item, f"{package.name} {package.version}")

    def _satisfy(self, item: Requirement, asker: str) -> None:
        have = self._version(item.name)
        if have is None and item.name != "torch" and not item.url:
            if str(item) not in self.hopeless:
                try:
                    self._choose(item.name, [(str(item.specifier), asker)], (), extras=item.extras)
                    return
                except _Unmet as unmet:
                    self.hopeless[str(item)] = unmet
            why = self.hopeless[str(item)].findings[0]
            code = why.code if why.code == "source-unreachable" else "dependency-missing"
            raise _Unmet(error(code, f"{asker} needs {item}: {why.message}", why.fix))
        if have is None:
            raise _Unmet(error("dependency-missing", f"{asker} needs {item}, which kerneldoctor will not fetch"))
        if have == catalogue.version_table("placeholders").get(item.name):
            raise _Unmet(
                error("dependency-missing", f"{asker} needs {item}, and the installed {have} is a placeholder")
            )
        if item.name not in self.chosen and (fault := dependencies.unloadable(self.env, item.name, asker)):
            raise _Unmet(fault)
        if not allows(item.specifier, have):
            code = "torch-mismatch" if item.name == "torch" else "dependency-conflict"
            raise _Unmet(error(code, f"{asker} needs {item}, and {item.name} {have} is here to stay"))

    def _choose(
        self,
        name: str,
        limits: list[tuple[str, str]],
        backends: tuple[str, ...],
        *,
        prefer: str = "",
        extras: Iterable[str] = (),
    ) -> Wheel:
        outages: list[Finding] = []
        mine: list[Rejection] = []
        downloads = 0
        # What a release took away is rarely back in its patches, so the series before it is tried first.
        series = [f"!={minor(package.version)}.*" for package in self.failed if package.name == name]
        prefer = ",".join(filter(None, [prefer, *series]))
        for listing in self.supply.tiers(name):
            outages += [finding for finding in listing.findings if finding.code == "source-unreachable"]
            self.remarks += listing.findings
            for candidate in best_first(listing.candidates, self.env, prefer):
                reasons = self._by_listing(candidate, limits, backends)
                if not reasons and candidate.rank and (downloads := downloads + 1) > MAX_DOWNLOADS:
                    reasons = [error("unknown", f"it was not tried, as {MAX_DOWNLOADS} downloads had not fitted")]
                reasons = reasons or self._try(candidate, backends, extras)
                if not reasons:
                    self.rejected += mine if backends else ()
                    return self.chosen[name]
                outages += [reason for reason in reasons if reason.code == "source-unreachable"]
                target = built_for(candidate, self.read.get(candidate), self.env.python)
                mine.append(Rejection(candidate.label, candidate.source, unique(reasons), target))
        self.rejected += mine if backends else ()
        if outages:  # what a source that is down would have offered is unknown
            raise _Unmet(*(finding._replace(severity="error") for finding in unique(outages)))
        raise _Unmet(_no_wheel(self.env, name, mine))

    def _by_listing(
        self, candidate: Candidate, limits: list[tuple[str, str]], backends: tuple[str, ...]
    ) -> list[Finding]:
        for backend in backends:
            if old := builds.too_old(self.env, backend, candidate.name, candidate.version):
                return [old]
        if any((package.name, package.version) == (candidate.name, candidate.version) for package in self.failed):
            return [error("import-failed", "it failed the test")]
        for specifier, who in limits:
            if not allows(specifier, candidate.version):
                return [error("dependency-conflict", f"{who} needs {candidate.name}{specifier}")]
        return listed_faults(candidate, self.env)

    def _try(self, candidate: Candidate, backends: tuple[str, ...], extras: Iterable[str]) -> list[Finding]:
        """Add it to the plan, with its dependencies, or return why not."""
        try:
            wheel = self.supply.fetch(candidate)
        except KernelDoctorError as exc:
            return [exc.finding]
        package, name = wheel.package, canonical(candidate.name)
        self.read[candidate] = package
        found = [f for backend in backends for f in builds.build_findings(self.env, package, backend)]
        found = found if backends else load_findings(self.env, package)
        # A second CUDA runtime that happens to be on this machine is nothing to build on.
        if faults := [f for f in found if f.severity == "error" or f.code == "cuda-mismatch"]:
            return faults
        before = dict(self.chosen)
        self.chosen[name] = wheel  # before its dependencies, which may depend on it in turn
        try:
            self._add_dependencies(package, extras)
        except _Unmet as unmet:
            self.chosen = before
            return list(unmet.findings)
        self.chosen[name] = self.chosen.pop(name)
        self.remarks += found
        return []


_FAR = ("wheel-tag-mismatch", "package-too-old")


def nearest_first(env: Environment, rejected: Iterable[Rejection]) -> list[Rejection]:
    """Those that were read before those turned down by name; then by their torch, and by how many reasons."""

    def distance(item: Rejection) -> tuple[bool, bool, int, int]:
        first = item.reasons[0]
        return (
            first.code in _FAR,
            first.message.startswith("it "),
            _releases_apart(env, item),
            len(errors(item.reasons)),
        )

    return sorted(rejected, key=distance)


def _releases_apart(env: Environment, item: Rejection) -> int:
    if env.torch is None or item.built_for is None:
        return 0
    ours, theirs = numbers(env.torch.version, 2), numbers(item.built_for.torch, 2)
    if item.built_for.and_later and ours >= theirs:
        return 0
    return abs(100 * (ours[0] - theirs[0]) + ours[1] - theirs[1])


def turned_down(item: Rejection, reason: Finding) -> str:
    """The reason, led by the candidate, which many reasons would otherwise name twice."""
    name = canonical(item.candidate.replace(" ", "-").partition("-")[0])
    why = re.sub(rf"^{re.escape(name)}\S* \S+ (?:\((\S+)\) )?", lambda match: f"{match[1] or 'it'} ", reason.message)
    return f"{item.candidate}: {why}"


def _no_wheel(env: Environment, name: str, rejected: list[Rejection]) -> Finding:
    if not rejected:
        return error("no-wheel", f"the sources in use have no wheel of {name} for this Python and platform")
    nearest = nearest_first(env, rejected)[0]
    reason = nearest.reasons[0]
    if reason.code == "bad-wheel":  # whether it would have fitted is unknown
        return reason._replace(message=turned_down(nearest, reason))
    return error("no-wheel", f"no wheel of {name} fits; the nearest is {turned_down(nearest, reason)}")
