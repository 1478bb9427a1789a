"""The text of a report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kerneldoctor.attention.choices import Choice

_HEADINGS = ("batch x queries x keys", "kernel", "kernel ms", "native ms", "error", "calls")
_MAX_ROWS = 12


def table(choices: Sequence[Choice], kernel_calls: Mapping[str, int], native_calls: Mapping[str, int]) -> list[str]:
    """Lines: who served how many calls, a row for each of the kinds that take longest, and the time saved."""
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
    return [*lines, f"Attention time saved: {_saved(choices)}"]


def _losers(choice: Choice) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, why in choice.lost.items():
        by_reason.setdefault(why, []).append(name)
    return [f"  not {', '.join(names)}: {why}" for why, names in by_reason.items()]


def _saved(choices: Sequence[Choice]) -> str:
    total = sum(choice.native_total_ms for choice in choices)
    if not total:
        return "not measured; tune=True measures it" if choices else "none"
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
