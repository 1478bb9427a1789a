"""Chooses one wheel for each kernel package, and one for each dependency that is missing.

Candidates are judged one at a time. A resolver would stop at any conflict in the environment, however unrelated.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from packaging.requirements import Requirement

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Environment, Package
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import Finding, Subject, error, note, unique
from kerneldoctor.core.plan import Candidate, Plan, Rejection, Wheel
from kerneldoctor.core.versions import canonical, minor
from kerneldoctor.installer.candidates import best_first, built_for, listed_faults, no_wheel
from kerneldoctor.rules import builds, steps, triton
from kerneldoctor.rules.backends import served
from kerneldoctor.rules.binaries import load_findings
from kerneldoctor.rules.conflicts import behind_pin
from kerneldoctor.rules.requirements import allows, applying, version
from kerneldoctor.rules.status import is_sound

MAX_DOWNLOADS = 12  # for one package
Limit = tuple[str, str]  # a range of versions, and who asks for it
MAX_RETRIES = 8  # with an older dependency, after a failed test


class Listing(NamedTuple):
    """What some sources offer of one package."""

    candidates: Sequence[Candidate] = ()
    findings: Sequence[Finding] = ()  # about sources that could not be listed


class WheelFinder(Protocol):
    """Where wheels come from. A later tier is listed only if the earlier ones do not serve."""

    def tiers(self, name: str) -> Iterable[Listing]:
        """The wheelhouses, then the indexes."""

    def fetch(self, candidate: Candidate) -> Wheel:
        """Raises KernelDoctorError."""


class KernelRequirement(NamedTuple):
    """A kernel package that needs a plan."""

    package: str
    backends: tuple[str, ...]
    keep: bool = False  # the installed version is sound, and only dependencies are missing
    limits: tuple[Limit, ...] = ()
    newer_than: str | None = None  # look for a later version than this, and keep it if there is none
    also: tuple[str, ...] = ()  # further distributions, which a Hub kernel asks for


class _Unmet(Exception):
    def __init__(self, *findings: Finding) -> None:
        self.findings = findings


def plan(
    env: Environment,
    kernels: Sequence[KernelRequirement],
    finder: WheelFinder,
    installed: Callable[[str], str | None],
    failed: Sequence[Package] = (),
) -> Plan:
    """`installed` gives a distribution's version, or None. Those in `failed` have just failed their test."""
    planner = _Planner(env, finder, installed, failed)
    for kernel in kernels:
        try:
            planner.add_kernel(kernel)
        except _Unmet as unmet:
            said = {finding.identity for finding in unmet.findings}
            remarks = (finding for finding in planner.remarks if finding.identity not in said)
            return Plan((), tuple(planner.rejected), unique([*unmet.findings, *remarks]), kernel.package)
    wheels = tuple(planner.chosen.values())
    return Plan(wheels, tuple(planner.rejected), unique(planner.remarks), second_best=tuple(planner.second_best))


def _age(text: str) -> tuple[object, ...]:
    """A rebuild of a release is later than that release, whatever torch its label names."""
    return version(version(text).public), builds.post_release(text), version(text)


class _Planner:
    def __init__(
        self, env: Environment, finder: WheelFinder, installed: Callable[[str], str | None], failed: Sequence[Package]
    ) -> None:
        self.env, self.finder, self.installed, self.failed = env, finder, installed, failed
        self.read: dict[Candidate, Package] = {}
        self.chosen: dict[str, Wheel] = {}
        self.rejected: list[Rejection] = []
        self.remarks: list[Finding] = []
        self.hopeless: dict[str, _Unmet] = {}
        self.second_best: list[str] = []

    def add_kernel(self, kernel: KernelRequirement) -> None:
        needs_triton = catalogue.packages()[kernel.package].needs_triton
        if needs_triton and triton.unpublished(self.env) and not any(map(self._version, catalogue.triton_names())):
            self._add_unpublished_triton(kernel)
        package = self._upgrade(kernel) if kernel.keep else self._replace(kernel)
        if package is None:
            package = self.env.packages[kernel.package]
            self._add_dependencies(package)
        undeclared = list(kernel.also)
        if needs_triton and not any(map(self._version, catalogue.triton_names())):
            undeclared.append(triton.requirement(self.env))
        self._add_dependencies(package._replace(requires=tuple(undeclared)))

    def _add_unpublished_triton(self, kernel: KernelRequirement) -> None:
        """A source may have it by now. If none does, the kernel is not worth a download."""
        item = Requirement(triton.requirement(self.env))
        try:
            self._choose(item.name, [(str(item.specifier), "torch")], ())
        except _Unmet as unmet:
            if unmet.findings[0].code == "source-unreachable":
                raise
            raise _Unmet(triton.missing(self.env, kernel.package)) from unmet

    def _upgrade(self, kernel: KernelRequirement) -> Package | None:
        if kernel.newer_than is None:
            return None
        try:
            return self._replace(kernel)
        except _Unmet as unmet:
            if unmet.findings[0].code == "source-unreachable":
                raise
            message = f"{kernel.package} {kernel.newer_than} is the newest that fits, of those in the sources in use"
            self.remarks.append(note("no-wheel", message).about(package=kernel.package))
            self.second_best.append(kernel.package)
            return None

    def _replace(self, kernel: KernelRequirement) -> Package:
        limits, prefer = list(kernel.limits), ""
        if kernel.package == "kernels":
            limits += builds.kernels_limits(self.env)
            prefer = builds.kernels_preference(self.env)
        package = self._choose(kernel.package, limits, kernel.backends, prefer=prefer, above=kernel.newer_than).package
        self.env = self.env._replace(packages={**self.env.packages, kernel.package: package})
        if any(catalogue.legacy_of(backend, package.version) for backend in kernel.backends):
            self.second_best.append(kernel.package)
        return package

    def _version(self, name: str) -> str | None:
        return self.chosen[name].package.version if name in self.chosen else self.installed(name)

    def _add_dependencies(self, package: Package, extras: Iterable[str] = ()) -> None:
        unmet = builds.unmet(self.env, package, self._version, extras)
        if package.location:  # installed: what is there stays, whatever it asks for
            unmet = [item for item in unmet if item.addable]
        # Conflicts first: they cost nothing to find.
        for item in sorted(unmet, key=lambda item: item.addable):
            # Judged again, since a wheel that was added for an earlier one may have brought it.
            still = builds.judge(self.env, package, item.requirement, self._version)
            if still and not still.addable:
                raise _Unmet(still.finding)
            if still:
                self._add(item.requirement, Subject.of(package))

    def _add(self, item: Requirement, caller: Subject) -> None:
        if str(item) not in self.hopeless:
            try:
                self._choose(item.name, [(str(item.specifier), caller.label)], (), extras=item.extras)
                return
            except _Unmet as unmet:
                self.hopeless[str(item)] = unmet
        why = self.hopeless[str(item)].findings[0]
        code = why.code if why.code == "source-unreachable" else "dependency-missing"
        raise _Unmet(caller.error(code, f"needs {item}: {why.message}", why.fix))

    def _choose(
        self,
        name: str,
        limits: list[Limit],
        backends: tuple[str, ...],
        *,
        prefer: str = "",
        extras: Iterable[str] = (),
        above: str | None = None,
    ) -> Wheel:
        outages: list[Finding] = []
        mine: list[Rejection] = []
        downloads = 0
        # What a release took away is rarely back in its patches, so the series before it is tried first.
        series = [f"!={minor(package.version)}.*" for package in self.failed if package.name == name]
        prefer = ",".join(filter(None, [prefer, *series]))
        for listing in self.finder.tiers(name):
            outages += [finding for finding in listing.findings if finding.code == "source-unreachable"]
            self.remarks += listing.findings
            newer = [item for item in listing.candidates if above is None or _age(item.version) > _age(above)]
            for candidate in best_first(newer, self.env, prefer):
                reasons = self._by_listing(candidate, limits, backends)
                if not reasons and candidate.rank:
                    downloads += 1
                    if downloads > MAX_DOWNLOADS:
                        reasons = [error("unknown", f"it was not tried, as {MAX_DOWNLOADS} downloads had not fitted")]
                reasons = [reason.about(stage="listing") for reason in reasons]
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
        raise _Unmet(no_wheel(self.env, name, mine))

    def _by_listing(self, candidate: Candidate, limits: list[Limit], backends: tuple[str, ...]) -> list[Finding]:
        for backend in backends:
            old = builds.too_old(self.env, backend, candidate.name, candidate.version)
            if old:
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
            wheel = self.finder.fetch(candidate)
        except KernelDoctorError as exc:
            return [exc.finding]
        package, name = wheel.package, canonical(candidate.name)
        self.read[candidate] = package
        found = [f for backend in backends for f in builds.build_findings(served(self.env, backend), package, backend)]
        found = found if backends else load_findings(self.env, package)
        # A second CUDA runtime that happens to be on this machine is nothing to build on.
        faults = [f for f in found if f.severity == "error" or f.code == "cuda-mismatch"]
        if faults:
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


# From the backends that were asked for to the packages that need a plan.


class Constraints(NamedTuple):
    """What is asked for, beyond that some backends work. Each name here is a package's."""

    ranges: Mapping[str, str] = {}  # as in sageattention==2.2.0
    replace: tuple[str, ...] = ()  # even where the installed build looks sound
    remove: tuple[str, ...] = ()
    upgrade: bool = False
    no_legacy: bool = False  # a kernel's old generation will not do, since another kernel is better
    fixing: bool = False  # what else stops the app is dealt with too, or told
    typed: Mapping[str, str] = {}  # the argument that gave its range or its file

    @property
    def names_a_build(self) -> bool:
        """Is one version or file asked for, where another might do?"""
        return bool(self.ranges or self.replace)


def kernel_requirements(
    env: Environment, names: Sequence[str], constraints: Constraints, *, fresh: bool = False
) -> list[KernelRequirement]:
    """`fresh` asks for the kernel's wheel even where it is installed."""
    by_package: dict[str, list[str]] = {name: [] for name in constraints.replace}
    for name in names:
        spec = catalogue.package_of(name)
        if spec:
            by_package.setdefault(spec.name, []).append(name)
    found = []
    for name, users in by_package.items():
        keep = not fresh and name not in constraints.replace and is_sound(env, users)
        keep = keep and allows(constraints.ranges.get(name, ""), env.packages[name].version)
        keep = keep and all(fault.facts.package != name for fault in behind_pin(env))
        newer_than = env.packages[name].version if keep and constraints.upgrade else None
        found.append(KernelRequirement(name, tuple(users), keep, _limits(env, name, users, constraints), newer_than))
    return found


def _limits(env: Environment, name: str, users: Sequence[str], constraints: Constraints) -> tuple[Limit, ...]:
    legacy, limits = catalogue.packages()[name].legacy, []
    if name in constraints.ranges:
        limits.append((constraints.ranges[name], "the command"))
    if name in env.app.pins:
        limits.append((env.app.pins[name], "ComfyUI"))
    if legacy and constraints.no_legacy:
        limits.append((f">={legacy.below}", "best"))
    if name == "kernels" and not users:
        limits.append((f">={steps.kernels_floor(env)}", "diffusers"))
    return tuple(limits)


# After a failed test: which package to try an older version of.


def suspect_package(
    env: Environment, wheels: Sequence[Wheel], involved: Sequence[str], kernels: Collection[str]
) -> Package | None:
    """The first dependency that the plan adds and whose code was involved, or whatever pins it to that version."""
    added = {wheel.package.name: wheel.package for wheel in wheels if wheel.package.name not in kernels}
    name = next((name for name in involved if name in added), None)
    if name is None:
        return None
    package = added.pop(name)
    while parent := next((other for other in added.values() if _pins(env, other, package)), None):
        package = added.pop(parent.name)
    return package


def _pins(env: Environment, parent: Package, package: Package) -> bool:
    for item in applying(parent.requires, env.python):
        if item.name == package.name and any(rule.operator in ("==", "===") for rule in item.specifier):
            return True
    return False
