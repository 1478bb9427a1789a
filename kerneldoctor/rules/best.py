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

Obtain = Callable[[str], Sequence[Finding]]  # tries to make a backend ready; an error among the findings means no
_TOO_OLD = {"driver-too-old": "driver", "torch-too-old": "torch", "cuda-mismatch": "ROCm"}  # for `unmet_needs`
_UP_TO_THE_USER = ("source-consent", "install-refused")


def auto(env: Environment, timings: Sequence[Timing]) -> str:
    """The fastest exact backend that is ready, if it beats the default by more than the noise on every shape."""
    row = ranking.row_for(env)
    default = row.auto if row and verdict(env, row.auto).status == "ready" else "native"
    exact = filter(ranking.is_exact, catalogue.backends())
    leaders = ranking.ahead(ranking.by_shape(timings), exact, default, "native")
    return next((name for name in leaders if verdict(env, name).status == "ready"), default)


class Pick(NamedTuple):
    """What `best` came to."""

    backend: str
    why: str  # one line
    findings: tuple[Finding, ...] = ()  # about the kernels that were skipped


def first_ready(env: Environment, *, exact: bool = False) -> str | None:
    """The first listed kernel that is ready and is not torch's own. Only `install` tries for a better one."""
    for name in listed(env, exact=exact):
        if catalogue.package_of(name) and verdict(env, name).status == "ready":
            return name
    return None


def takes_legacy(env: Environment) -> bool:
    """Will a kernel's old generation do? Not while one that fits any torch is still to come."""
    return _for_any_torch(env) is None


def _for_any_torch(env: Environment) -> str | None:
    for name in listed(env):
        package = catalogue.package_of(name)
        if package and package.any_torch and _is_installable(env, name):
            return name
    return None


def better_than(env: Environment, backend: str) -> str | None:
    """For a kernel that works in its old generation, the one that fits any torch, if an install might add that."""
    spec = catalogue.package_of(backend)
    if not spec or not catalogue.legacy_of(backend, env.versions.get(spec.name)):
        return None
    return _for_any_torch(env) if verdict(env, backend).status == "ready" else None


def outage_errors(pick: Pick) -> tuple[Finding, ...]:
    """The errors of a search that got no kernel while a source was down. Torch's own is then not known to be best."""
    found = [] if catalogue.package_of(pick.backend) else outages(pick.findings)
    return unique(finding._replace(severity="error") for finding in found)


def to_install(env: Environment) -> list[str]:
    """The listed kernels that an install might add, unless one is here already or they have just failed."""
    absent = dict.fromkeys(name for one in env.each_gpu() for name in _absent(one))
    return [name for name in absent if name not in env.passed_over]


def _absent(env: Environment) -> list[str]:
    if first_ready(env):
        return []
    return [name for name in listed(env) if verdict(env, name).status != "ready" and _is_installable(env, name)]


def _is_installable(env: Environment, name: str) -> bool:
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
            return Pick(name, f"{_with_precision(name)} for long calls (video), native for short ones")
    return None


def measured(env: Environment, instead_of: str, *, exact: bool = False) -> Pick | None:
    """The ready backend that `bench` found fastest, if it beat this one on every shape."""
    if not env.bench:
        return None
    for name in ranking.ahead(env.bench, ["native", *candidates(env, exact=exact)], instead_of):
        if apps.can_call(env, name) and verdict(env, name).status == "ready":
            return Pick(name, f"{_with_precision(name)} beat {instead_of} on every shape in bench")
    return None


def _by_catalogue(env: Environment) -> Pick:
    name = first_ready(env)
    if name:
        return Pick(name, _why(env, name, "ready", exact=False))
    pick = first_available(env, lambda name: verdict(env, name).findings)
    absent, wanted = _absent(env), to_install(env)
    if not absent:
        return pick
    if wanted:
        more = ", then others" if len(wanted) > 2 else ""
        outlook = f"an install tries {', '.join(map(_with_precision, wanted[:2]))}{more}"
    else:
        outlook = f"{', '.join(absent)} failed to install in the last hour"
    return Pick(pick.backend, "; ".join([f"{pick.backend} for now", outlook, *_held_back(env)]))


def fallback_order(env: Environment, *, exact: bool = False, first: str | None = None) -> list[str]:
    """The kernels that `first_available` tries, in its order."""
    names = sorted(listed(env, exact=exact), key=lambda name: name != first)
    return [name for name in names if verdict(env, name).status != "unsupported"]


def first_available(env: Environment, obtain: Obtain, *, exact: bool = False, first: str | None = None) -> Pick:
    """Go down the list until `obtain` succeeds. `first` is tried out of its turn. It ends at native, never in error."""
    skipped: dict[str, Sequence[Finding]] = {}
    for name in sorted(listed(env, exact=exact), key=lambda name: name != first):
        judged = verdict(env, name)
        found = judged.findings if judged.status == "unsupported" else obtain(name)
        if not errors(found):
            return Pick(name, why(env, name, exact=exact), _remarks(skipped))
        skipped[name] = found
    obstacle = _obstacle(env)
    if obstacle:
        return Pick("native", f"native for now: {_in_short(env, obstacle)}", (obstacle._replace(severity="warning"),))
    return Pick("native", _why_native(env, skipped, exact=exact), _remarks(skipped))


def _held_back(env: Environment) -> list[str]:
    """What a newer driver, torch or app would add."""
    unmet = [
        f"{name} needs a newer {_TOO_OLD[item.code]}" for name in listed(env) for item in machine.unmet_needs(env, name)
    ]
    later = [name for name in ranked(env) if apps.switch(env, name) and not apps.can_call(env, name)]
    return [*unmet, *(apps.lack(env, name) for name in later)]


def precision(backend: str) -> str:
    """ "exact", "8-bit", "4-bit" or, for a sparse one, "approximate"."""
    spec = catalogue.backends().get(backend)
    if spec is None:
        return "of unknown precision"
    if spec.sparse:
        return "approximate"
    return "exact" if spec.exact else f"{spec.bits}-bit"


def why(env: Environment, backend: str, *, exact: bool) -> str:
    """Why this kernel was chosen, in one line."""
    old = next((name for name in listed(env) if better_than(env, name) == backend), None)
    if old:
        return f"{_with_precision(backend)} is a better choice than the old release of {old}"
    return _why(env, backend, "available", exact=exact)


def _why(env: Environment, backend: str, condition: str, *, exact: bool) -> str:
    kind = "exact " if exact else ""
    gpu = multigpu.label(env)
    if backend == listed(env, exact=exact)[0]:
        return f"{_with_precision(backend)} is the first {kind}choice for the {gpu}"
    return f"{_with_precision(backend)} is the best {condition} {kind}kernel for the {gpu}"


def _with_precision(name: str) -> str:
    return f"{name} ({precision(name)})"


def _obstacle(env: Environment) -> Finding | None:
    """What keeps every kernel off the GPU."""
    for fault in errors(verdict(env, "native").findings):
        return fault
    return machine.no_gpu(env) if env.gpu is None else machine.gpu_blocker(env)


def _in_short(env: Environment, obstacle: Finding) -> str:
    """The finding itself has the details."""
    if env.torch is None:
        return "torch is not installed"
    if obstacle.code == "no-gpu":
        return "no GPU is visible"
    if obstacle == machine.gpu_blocker(env):
        return "this torch cannot use the GPU"
    return "no model can be imported" if obstacle.facts.stage == "models" else "an error must be fixed first"


def _why_native(env: Environment, skipped: dict[str, Sequence[Finding]], *, exact: bool) -> str:
    partly = _for_long_calls(env, exact=exact)
    if partly:
        return partly.why
    if any(map(outages, skipped.values())):
        return "native for now: a source of kernels did not answer"
    held_back = [] if exact else _held_back(env)
    if held_back:
        return "; ".join(["native is the best here", *held_back])
    if skipped:
        return f"native is the best here; not available: {', '.join(skipped)}"
    if ranked(env, exact=exact):
        return f"native is the best here: {apps.spec(env).title} can call no faster {'exact ' * exact}kernel"
    return f"native is the best here: no faster {'exact ' * exact}kernel is known for the {multigpu.label(env)}"


def _remarks(skipped: dict[str, Sequence[Finding]]) -> tuple[Finding, ...]:
    """For each kernel its first error, which is no error now, any outage, and any consent that would get it."""
    remarks = []
    for name, found in skipped.items():
        cause = errors(found)[0]
        offers = [finding._replace(severity="warning") for finding in outages(found) if finding is not cause]
        offers += [finding for finding in found if finding.code in _UP_TO_THE_USER and finding is not cause]
        # An index that the user gave and that lacks the page may be a mistyped one.
        offers += [finding for finding in found if finding[:2] == ("no-wheel", "note") and finding.facts.path]
        remark = cause._replace(severity="note", message=f"skipped {name}: {cause.message}")
        if outages([cause]):  # something better may be available later
            remark = remark._replace(severity="warning")
        elif cause.code in ("no-wheel", "hub-no-variant"):  # its fix is another kernel, which is tried anyway
            remark = remark._replace(fix="")
        remarks += [remark, *offers]
    return tuple(remarks)
