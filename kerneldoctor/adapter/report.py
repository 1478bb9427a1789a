"""What applying a backend did."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from kerneldoctor.adapter.changes import Changes
from kerneldoctor.attention import plans
from kerneldoctor.attention.counters import Choice, Counters, Selection, TuningPlan, backend_of
from kerneldoctor.core.finding import Finding, errors, unique

_HEADINGS = ("batch x queries x keys", "kernel", "kernel ms", "native ms", "error", "calls")
_MAX_ROWS = 12


def table(choices: Sequence[Choice], kernel_calls: Mapping[str, int], native_calls: Mapping[str, int]) -> list[str]:
    """Lines: who served how many calls, and a row for each of the kinds that take longest."""
    served = {**kernel_calls, "native": sum(native_calls.values())}
    reasons = ", ".join(f"{reason}: {count}" for reason, count in native_calls.items())
    counts = ", ".join(f"{count} by {name}" for name, count in served.items())
    lines = [f"Attention calls: {counts}" + (f" ({reasons})" if reasons else "")]
    places = sorted(range(len(choices)), key=lambda place: -choices[place].native_total_ms)[:_MAX_ROWS]
    longest = [choices[place] for place in sorted(places)]
    rows = [_HEADINGS, *map(_row, longest)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if choices:
        lines.append(_line(_HEADINGS, widths))
    for choice, row in zip(longest, rows[1:], strict=True):
        lines += [_line(row, widths), *_losers(choice)]
    if len(choices) > _MAX_ROWS:
        lines.append(f"and {len(choices) - _MAX_ROWS} more kinds of call")
    return lines


def _losers(choice: Choice) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, why in choice.lost.items():
        by_reason.setdefault(why, []).append(name)
    return [f"  not {', '.join(names)}: {why}" for why, names in by_reason.items()]


def _saved(choices: Sequence[Choice]) -> str:
    total = sum(choice.native_total_ms for choice in choices)
    if not total:
        return "not measured, since nothing was timed" if choices else "none"
    saved, measuring = sum(choice.saved_ms for choice in choices), sum(choice.measuring_ms for choice in choices)
    return f"{_duration(saved)} of {_duration(total)} ({saved / total:.0%}), after {_duration(measuring)} of measuring"


def _row(choice: Choice) -> tuple[str, ...]:
    times = ["-" if time is None else f"{time:.3f}" for time in (choice.kernel_ms, choice.native_ms)]
    error = "-" if choice.error is None else f"{choice.error:.4f}"
    calls = f"{choice.calls} of {choice.calls + choice.fallbacks}" if choice.fallbacks else str(choice.calls)
    return choice.kind, choice.kernel, *times, error, calls


def _line(row: Sequence[str], widths: Sequence[int]) -> str:
    words = [cell.ljust(width) for cell, width in zip(row[:2], widths[:2], strict=True)]
    numbers = [cell.rjust(width) for cell, width in zip(row[2:], widths[2:], strict=True)]
    return "  ".join(words + numbers)


def _duration(ms: float) -> str:
    return f"{ms:.1f} ms" if abs(ms) < 1000 else f"{ms / 1000:.2f} s"


class Report:
    """Its counts and findings grow as the model runs. As a context manager it undoes itself on exit."""

    def __init__(
        self,
        backends: Sequence[str],
        ok: bool,
        findings: Iterable[Finding],
        layers: Mapping[str, int],
        changes: Changes,
        counters: Counters,
        losses: Callable[[], list[Finding]] = list,
        plan: TuningPlan | None = None,
    ) -> None:
        self.name = backends[0]  # the backend in effect; "native" after a fallback
        self._plan = plan
        self.layers = dict(layers)  # attention layers changed, by component
        self._findings, self._changes, self._counters = tuple(findings), changes, counters
        self._backends, self._ok, self._losses = tuple(backends), ok, losses

    @property
    def ok(self) -> bool:
        """False after a fallback, when nothing could be changed, and once a model has lost the backend."""
        return self._ok and not errors(self._losses())

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Those of the backend, those of applying it, and one for each reason that sent calls to native attention."""
        is_reached = self.kernel_calls or self.native_calls  # which disproves what was guessed from a model's code
        earlier = [f for f in self._findings if not (is_reached and (f.code, f.facts.stage) == ("no-effect", "run"))]
        return unique([*earlier, *self._losses(), *self._counters.findings])

    @property
    def kernel_calls(self) -> int:
        """Attention calls that a kernel served."""
        return sum(self.calls_by_backend.values())

    @property
    def calls_by_backend(self) -> dict[str, int]:
        """`kernel_calls` by backend. A step schedule has two, and a tuned `best` may have more."""
        counts = Counter(dict.fromkeys(self._backends, 0))
        for made in self._selections():
            for kernel, calls in made.calls.copy().items():
                counts.update({backend_of(kernel): calls} if calls else {})
        return {name: calls for name, calls in counts.items() if name != "native"}

    @property
    def native_calls(self) -> dict[str, int]:
        """Attention calls that the guard sent to native attention, by reason."""
        counts = [
            Counter({made.reason: made.calls["native"]}) for made in self._selections() if made.kernel == "native"
        ]
        return dict(sum(counts, Counter(self._counters.native.copy())))

    @property
    def choices(self) -> tuple[Choice, ...]:
        """What tuning chose for each kind of call, in the order in which they came."""
        return tuple(made.choice() for made in self._selections() if made.tuned)

    @property
    def sparse_layers(self) -> dict[str, int]:
        """For `sparse`: how many layers ended at each setting, such as "sparse 8%" or "dense"."""
        settings = Counter(self._counters.sparse_layers.copy().values())
        return dict(sorted(settings.items(), key=lambda item: (item[0] == "dense", len(item[0]), item[0])))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the choices so far as a plan, which `apply(plan=path)` follows with no timing."""
        plans.save(path, self._selections(), self._plan)

    def _selections(self) -> list[Selection]:
        return list(self._counters.selections.copy().values())

    def undo(self) -> None:
        """Restore the state from before. A second call does nothing."""
        self._changes.undo()

    def __enter__(self) -> Report:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def _asdict(self) -> dict[str, object]:
        """For `document()`."""
        names = (
            "ok",
            "findings",
            "name",
            "layers",
            "kernel_calls",
            "calls_by_backend",
            "native_calls",
            "choices",
            "sparse_layers",
        )
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        shown = [f for f in self.findings if f.severity != "note" or f in self._counters.findings]
        choices = [made.choice() for made in self._selections()]
        lines = [f"{finding.severity}: {finding.message}" for finding in shown]
        lines += table(choices, self.calls_by_backend, self.native_calls)
        if settings := self.sparse_layers:
            largest = max((choice.error or 0.0 for choice in choices if choice.kernel == "sparse"), default=0.0)
            counts = ", ".join(f"{count} {setting.replace('sparse', 'at')}" for setting, count in settings.items())
            served = self.calls_by_backend.get("sparse")
            outcome = f"largest error {largest:.3f}" if served else "no setting kept within max_error"
            lines.append(f"Sparse layers: {counts}; {outcome}")
        return "\n".join([*lines, f"Attention time saved: {_saved(choices)}"])

    def __repr__(self) -> str:
        return (
            f"Report({self.name!r}, ok={self.ok}, layers={self.layers}, kernel_calls={self.kernel_calls}, "
            f"native_calls={self.native_calls}, findings={[finding.code for finding in self.findings]})"
        )
