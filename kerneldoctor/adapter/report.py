"""What applying a backend did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from kerneldoctor.adapter.changes import Changes
from kerneldoctor.adapter.table import table
from kerneldoctor.attention.choices import Choice, Decision
from kerneldoctor.attention.tally import Tally
from kerneldoctor.model.finding import Finding, errors, unique


class Report:
    """Its counts and findings grow as the model runs. As a context manager it undoes itself on exit."""

    def __init__(
        self,
        backends: Sequence[str],
        ok: bool,
        findings: Iterable[Finding],
        layers: Mapping[str, int],
        changes: Changes,
        tally: Tally,
        lapses: Callable[[], list[Finding]] = list,
    ) -> None:
        self.name = backends[0]  # the backend in effect; "native" after a fallback
        self.layers = dict(layers)  # attention layers changed, by component
        self._findings, self._changes, self._tally = tuple(findings), changes, tally
        self._backends, self._ok, self._lapses = tuple(backends), ok, lapses

    @property
    def ok(self) -> bool:
        """False after a fallback, when nothing could be changed, and once a model has lost the backend."""
        return self._ok and not errors(self._lapses())

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Those of the backend, those of applying it, and one for each reason that sent calls to native attention."""
        return unique([*self._findings, *self._lapses(), *self._tally.findings])

    @property
    def kernel_calls(self) -> int:
        """Attention calls that a kernel served."""
        return sum(self.calls_by_backend.values())

    @property
    def calls_by_backend(self) -> dict[str, int]:
        """`kernel_calls` by backend. A step schedule has two, and a tuned `best` may have more."""
        counts = Counter(dict.fromkeys(self._backends, 0))
        for made in self._decisions():
            counts.update({name: calls for name, calls in made.calls.copy().items() if calls})
        return {name: calls for name, calls in counts.items() if name != "native"}

    @property
    def native_calls(self) -> dict[str, int]:
        """Attention calls that the guard sent to native attention, by reason."""
        counts = [Counter({made.reason: made.calls["native"]}) for made in self._decisions() if made.kernel == "native"]
        return dict(sum(counts, Counter(self._tally.native.copy())))

    @property
    def choices(self) -> tuple[Choice, ...]:
        """What tuning chose for each kind of call, in the order in which they came."""
        return tuple(made.choice() for made in self._decisions() if made.tuned)

    def _decisions(self) -> list[Decision]:
        return list(self._tally.decisions.copy().values())

    def undo(self) -> None:
        """Restore the state from before. A second call does nothing."""
        self._changes.undo()

    def __enter__(self) -> Report:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def _asdict(self) -> dict[str, object]:
        """For `document()`."""
        names = ("ok", "findings", "name", "layers", "kernel_calls", "calls_by_backend", "native_calls", "choices")
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        faults = [f"{finding.severity}: {finding.message}" for finding in self.findings if finding.severity != "note"]
        choices = [made.choice() for made in self._decisions()]
        return "\n".join([*faults, *table(choices, self.calls_by_backend, self.native_calls)])

    def __repr__(self) -> str:
        return (
            f"Report({self.name!r}, ok={self.ok}, layers={self.layers}, kernel_calls={self.kernel_calls}, "
            f"native_calls={self.native_calls}, findings={[finding.code for finding in self.findings]})"
        )
