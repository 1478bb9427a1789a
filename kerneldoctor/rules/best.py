"""What `best` and `auto` stand for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.finding import Finding, errors, outages, unique
from kerneldoctor.core.report import Timing
from kerneldoctor.rules import apps, machine, multigpu, ranking
from kerneldoctor.rules.ranking import candidates, listed, ranked, row_for
from kerneldoctor.rules.status import obstacles, verdict

# What `auto` stands for.


def auto(env: Environment, timings: Sequence[Timing]) -> str:
    """The fastest exact backend that is ready, if it beats the default by more than the noise on every shape."""
    row = ranking.row_for(env)
    default = row.auto if row and verdict(env, row.auto).status == "ready" else "native"
    exact = filter(ranking.is_exact, catalogue.backends())
    leaders = ranking.ahead(ranking.by_shape(timings), exact, default, "native")
    return next((name for name in leaders if verdict(env, name).status == "ready"), default)


# What `best` stands for: the first kernel in the catalogue's order for this GPU that is ready or can be had.

Obtain = Callable[[str], Sequence[Finding]]  # tries to make a backend ready; an error among the findings means no
_UP_TO_THE_USER = ("source-consent", "install-refused")


class Pick(NamedTuple):
    """Where the walk ended."""

    backend: str
    why: str  # one line
    findings: tuple[Finding, ...] = ()  # about the kernels that were passed over


def first_ready(env: Environment, *, exact: bool = False) -> str | None:
    """The first listed kernel that is ready and is not torch's own. With one here, only `install` looks higher."""
    for name in listed(env, exact=exact):
        if catalogue.package_of(name) and verdict(env, name).status == "ready":
            return name
    return None


def takes_legacy(env: Environment) -> bool:
    """May the walk settle for a kernel's old generation? Not while one that fits any torch is still to come."""
    return _for_any_torch(env) is None


def _for_any_torch(env: Environment) -> str | None:
    for name in listed(env):
        package = catalogue.package_of(name)
        if package and package.any_torch and _may_be_had(env, name):
            return name
    return None


def better_than(env: Environment, backend: str) -> str | None:
    """For a kernel that works in its old generation, the one that fits any torch, if an install might add that."""
    spec = catalogue.package_of(backend)
    if not spec or not catalogue.legacy_of(backend, env.versions.get(spec.name)):
        return None
    return _for_any_torch(env) if verdict(env, backend).status == "ready" else None


def outage_errors(pick: Pick) -> tuple[Finding, ...]:
    """The errors of a walk that got no kernel while a source was down. Torch's own is then not known to be best."""
    found = [] if catalogue.package_of(pick.backend) else outages(pick.findings)
    return unique(finding._replace(severity="error") for finding in found)


def to_install(env: Environment) -> list[str]:
    """The listed kernels that an install might add, unless one is here already or they have just failed."""
    absent = dict.fromkeys(name for one in env.each_gpu() for name in _absent(one))
    return [name for name in absent if name not in env.passed_over]


def _absent(env: Environment) -> list[str]:
    if first_ready(env):
        return []
    return [name for name in listed(env) if verdict(env, name).status != "ready" and _may_be_had(env, name)]


def _may_be_had(env: Environment, name: str) -> bool:
    return verdict(env, name).status != "untrusted" and not obstacles(env, [name])


def current(env: Environment) -> Pick:
    """The best with nothing more installed."""
    pick = _by_catalogue(env)
    return measured(env, pick.backend) or pick


def in_effect(env: Environment) -> Pick:
    """For `check`. `best` may start from native attention, and still give a kernel the calls that matter most."""
    pick = current(env)
    return (pick.backend == "native" and _for_long_calls(env, exact=False)) or pick


def _for_long_calls(env: Environment, *, exact: bool) -> Pick | None:
    """Only where kerneldoctor does the calling, and so can choose for each call."""
    row = row_for(env)
    if exact or row is None or apps.spec(env).switched_by == "flag":
        return None
    for name in row.for_long_calls:
        if name in candidates(env) and verdict(env, name).status == "ready":
            return Pick(name, f"{name} ({precision(name)}) serves long calls, as in video, and native the short ones")
    return None


def measured(env: Environment, instead_of: str, *, exact: bool = False) -> Pick | None:
    """The ready backend that `bench` found fastest, if it beat this one on every shape."""
    if not env.bench:
        return None
    for name in ranking.ahead(env.bench, ["native", *candidates(env, exact=exact)], instead_of):
        if apps.can_call(env, name) and verdict(env, name).status == "ready":
            return Pick(name, f"{name} ({precision(name)}) beat {instead_of} on every shape that bench has timed")
    return None


def _by_catalogue(env: Environment) -> Pick:
    name = first_ready(env)
    if name:
        return Pick(name, _why(env, name, "that is ready", exact=False))
    pick = first_available(env, lambda name: verdict(env, name).findings)
    absent, wanted = _absent(env), to_install(env)
    if not absent:
        return pick
    if len(wanted) > 1:
        outlook = f"an install takes the first that fits of {_each(wanted)}"
    elif wanted:
        outlook = f"an install tries {_each(wanted)}"
    else:
        outlook = f"an install could not get {_each(absent)} within the last hour; run it again to see why"
    return Pick(pick.backend, "; ".join([f"{pick.backend} for now", outlook, *_held_back(env)]))


def first_available(env: Environment, obtain: Obtain, *, exact: bool = False, first: str | None = None) -> Pick:
    """Go down the list until `obtain` succeeds. `first` is tried out of its turn. It ends at native, never in error."""
    passed: dict[str, Sequence[Finding]] = {}
    for name in sorted(listed(env, exact=exact), key=lambda name: name != first):
        judged = verdict(env, name)
        found = judged.findings if judged.status == "unsupported" else obtain(name)
        if not errors(found):
            return Pick(name, why(env, name, exact=exact), _remarks(passed))
        passed[name] = found
    obstacle = _obstacle(env)
    if obstacle:
        reason = f"native is all there is until this is mended: {obstacle.message}"
        return Pick("native", reason, (obstacle._replace(severity="warning"),))
    return Pick("native", _why_native(env, passed, exact=exact), _remarks(passed))


def _held_back(env: Environment) -> list[str]:
    """What a newer driver, torch or app would add."""
    unmet = [finding.message for name in listed(env) for finding in machine.unmet_needs(env, name)]
    later = [name for name in ranked(env) if apps.switch(env, name) and not apps.can_call(env, name)]
    return [*unmet, *(apps.lack(env, name) for name in later)]


def precision(backend: str) -> str:
    """ "exact", "8-bit", "4-bit" or "sparse"."""
    spec = catalogue.backends().get(backend)
    if spec is None:
        return "of unknown precision"
    if spec.sparse:
        return "sparse"
    return "exact" if spec.exact else f"{spec.bits}-bit"


def why(env: Environment, backend: str, *, exact: bool) -> str:
    """Why the walk has come to this kernel."""
    old = next((name for name in listed(env) if better_than(env, name) == backend), None)
    if old:
        return f"{backend} ({precision(backend)}) comes before the old release of {old}, for the {multigpu.label(env)}"
    return _why(env, backend, "that can be had", exact=exact)


def _why(env: Environment, backend: str, condition: str, *, exact: bool) -> str:
    names = listed(env, exact=exact)
    kind = "exact choice" if exact else "choice"
    gpu = multigpu.label(env)
    if backend == names[0]:
        return f"{backend} ({precision(backend)}) is the first {kind} for the {gpu}"
    return f"{backend} ({precision(backend)}) is the first {condition} of {', '.join(names)}, for the {gpu}"


def _each(names: Sequence[str]) -> str:
    return ", ".join(f"{name} ({precision(name)})" for name in names)


def _obstacle(env: Environment) -> Finding | None:
    """What keeps every kernel off the GPU."""
    for fault in errors(verdict(env, "native").findings):
        return fault
    return machine.no_gpu(env) if env.gpu is None else machine.gpu_blocker(env)


def _why_native(env: Environment, passed: dict[str, Sequence[Finding]], *, exact: bool) -> str:
    gpu, partly = multigpu.label(env), _for_long_calls(env, exact=exact)
    if partly:
        return partly.why
    if not passed:
        caller = f" that {apps.spec(env).title} can call" if ranked(env, exact=exact) else ""
        answer = f"native is the best here: no faster {'exact ' * exact}kernel{caller} is known for the {gpu}"
        return "; ".join([answer, *([] if exact else _held_back(env))])
    causes = {name: errors(found)[0].code for name, found in passed.items()}
    when = "for now" if any(map(outages, passed.values())) else "here"
    reasons = ", ".join(f"{name} [{code}]" for name, code in causes.items())
    answer = f"native is the best {when}: no kernel for the {gpu} can be had: {reasons}"
    return "; ".join([answer, *([] if exact else _held_back(env))])


def _remarks(passed: dict[str, Sequence[Finding]]) -> tuple[Finding, ...]:
    """For each kernel its first error, which is no error now, any outage, and any consent that would get it."""
    remarks = []
    for name, found in passed.items():
        cause = errors(found)[0]
        offers = [finding._replace(severity="warning") for finding in outages(found) if finding is not cause]
        offers += [finding for finding in found if finding.code in _UP_TO_THE_USER and finding is not cause]
        remark = cause._replace(severity="note", message=f"passed over {name}: {cause.message}")
        if outages([cause]):  # something better may be had another time
            remark = remark._replace(severity="warning")
        elif cause.code in ("no-wheel", "hub-no-variant"):  # its fix is another kernel, and the walk is that
            remark = remark._replace(fix="")
        remarks += [remark, *offers]
    return tuple(remarks)
