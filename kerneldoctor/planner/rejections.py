"""Why there is no wheel, told through those that came nearest."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kerneldoctor.model.environment import Environment
from kerneldoctor.model.finding import Finding, error, errors, note
from kerneldoctor.model.plan import Rejection
from kerneldoctor.model.versions import canonical, numbers

_FAR = ("wheel-tag-mismatch", "package-too-old")
_SHOWN = 12


def no_wheel(env: Environment, name: str, rejected: Sequence[Rejection]) -> Finding:
    """The error for a package of which every wheel was turned down."""
    if not rejected:
        return error("no-wheel", f"the sources in use have no wheel of {name} for this Python and platform")
    nearest = _nearest_first(env, rejected)[0]
    reason = nearest.reasons[0]
    if reason.code == "bad-wheel":  # whether it would have fitted is unknown
        return reason._replace(message=_turned_down(nearest, reason))
    return error("no-wheel", f"no wheel of {name} fits; the nearest is {_turned_down(nearest, reason)}")


def reasons(env: Environment, rejected: Iterable[Rejection]) -> list[Finding]:
    """Why the nearest wheels were turned down. A report's `rejected` holds them all."""
    nearest = _nearest_first(env, rejected)
    too_old = [item for item in nearest if item.reasons[0].code == "package-too-old"]
    shown = [item for item in nearest if item not in too_old[1:]][:_SHOWN]
    return [note(reason.code, _turned_down(item, reason)) for item in shown for reason in item.reasons]


def _nearest_first(env: Environment, rejected: Iterable[Rejection]) -> list[Rejection]:
    """Those that were read before those turned down by name; then by their torch, and by how many reasons."""

    def distance(item: Rejection) -> tuple[bool, bool, int, int]:
        first = item.reasons[0]
        unread = first.facts.stage == "listing"
        return first.code in _FAR, unread, _releases_apart(env, item), len(errors(item.reasons))

    return sorted(rejected, key=distance)


def _releases_apart(env: Environment, item: Rejection) -> int:
    if env.torch is None or item.built_for is None:
        return 0
    ours, theirs = numbers(env.torch.version, 2), numbers(item.built_for.torch, 2)
    if item.built_for.and_later and ours >= theirs:
        return 0
    return abs(100 * (ours[0] - theirs[0]) + ours[1] - theirs[1])


def _turned_down(item: Rejection, reason: Finding) -> str:
    """The reason, led by the candidate, which it need not then name again."""
    facts = reason.facts
    if (
        facts.package
        and facts.predicate
        and canonical(item.candidate.replace(" ", "-")).startswith(f"{facts.package}-")
    ):
        return f"{item.candidate}: {facts.path or 'it'} {facts.predicate}"
    return f"{item.candidate}: {reason.message}"
