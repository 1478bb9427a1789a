"""What a guard chose for each kind of call, and how many calls went each way."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from kerneldoctor.attention.call import Call
from kerneldoctor.core.environment import Time
from kerneldoctor.core.finding import Finding, warning

if TYPE_CHECKING:  # a Report's class loads without torch
    from kerneldoctor.attention.candidate import Refusal
    from kerneldoctor.attention.masks import MaskPlan

log = logging.getLogger("kerneldoctor")
TuningPlan = tuple[tuple[str, tuple[str, ...]], ...]  # each kind of call in words, with the kernels to try in turn


class Setup(NamedTuple):
    """What a guard is made from. Pickles hold these fields, in this order."""

    name: str  # the backend that was applied; with rivals it may be "native"
    assumed: str | None  # the architecture of an assumed GPU
    rivals: tuple[str, ...] | None = None  # the other kernels that compete with it; None for no tuning
    verify: bool = True
    max_error: float = 0.1  # these two are for `sparse`
    dense_steps: float = 0.2  # a share, or as an int a count
    plan: TuningPlan | None = None  # to follow, in place of timing


def backend_of(kernel: str) -> str:
    """Each setting of a backend is a kernel of its own, named like "sparse 8%"."""
    return kernel.partition(" ")[0]


class Kind(NamedTuple):
    """What the speed of a call depends on."""

    dtype: str
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    head_size: int
    mask: str
    kept: int  # of the keys, under padding
    runs: int  # of samples with the same padding; most kernels are called once for each

    @staticmethod
    def of(call: Call, plan: MaskPlan) -> Kind:
        """`plan` is what its mask amounts to."""
        batch, queries, heads, size = call.query.shape
        keys, key_heads = call.key.shape[1:3]
        mask = "causal" if call.causal else "" if plan.kind in ("all", "keys") else "masked"
        dtype = str(call.query.dtype).removeprefix("torch.")
        return Kind(dtype, batch, queries, keys, heads, key_heads, size, mask, plan.kept, len(plan.groups))

    def rounded(self) -> Kind:
        """Sizes go up to a power of two, so that each new prompt shares a selection with earlier ones."""
        batch, queries, keys, kept, runs = map(_round, (self.batch, self.queries, self.keys, self.kept, self.runs))
        return self._replace(batch=batch, queries=queries, keys=keys, kept=kept, runs=runs)

    def __str__(self) -> str:
        heads = f"{self.heads}" if self.heads == self.key_heads else f"{self.heads}/{self.key_heads}"
        shape = f"{self.batch} x {self.queries} x {self.keys}, {heads} heads of {self.head_size}"
        padding = [self.kept and f"{self.kept} keys kept", self.runs > 1 and f"{self.runs} runs"]
        return ", ".join(part for part in [shape, self.dtype, self.mask, *padding] if isinstance(part, str) and part)


def _round(size: int) -> int:
    return size and 1 << (size - 1).bit_length()


class Choice(NamedTuple):
    """One row of `Report.choices`."""

    kind: str  # its first call in words: batch x queries x keys, heads, dtype and mask
    kernel: str  # the backend that serves it; "native" where no kernel led
    kernel_ms: float | None  # of the kernel that won, or else of the fastest that lost
    native_ms: float | None
    error: float | None  # the largest among the outputs that were compared and kept
    calls: int  # those that `kernel` served
    queries: int
    keys: int
    times_ms: Mapping[str, float]  # of every backend that raced, with its checks
    remembered: bool  # the times are from an earlier run
    fallbacks: int  # its calls that native attention or the next kernel served in place of `kernel`
    lost: Mapping[str, str]  # why each other candidate does not serve it
    measuring_ms: float  # what deciding took, imports and first calls included
    saved_ms: float  # over all its calls, less `measuring_ms`

    @property
    def native_total_ms(self) -> float:
        """What all its calls would have taken on native attention."""
        return (self.calls + self.fallbacks) * (self.native_ms or 0.0)


@dataclass(eq=False)
class Selection:
    """A choice while the model runs. Without tuning it has no times."""

    kind: Kind
    kernel: str
    tuned: bool
    order: tuple[str, ...] = ()  # the kernels to try in turn, before native attention
    times: Mapping[str, Time] = field(default_factory=dict)
    remembered: bool = False
    lost: dict[str, str] = field(default_factory=dict)
    measuring_ms: float = 0.0
    reason: str = "slower"  # under which its calls count, if native attention won
    error: float | None = None
    calls: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))  # by the kernel that served

    def choice(self) -> Choice:
        """As it stands now."""
        times, calls = {name: time.median_ms for name, time in self.times.items()}, self.calls.copy()
        kernels = {name: time for name, time in times.items() if name != "native"}
        own = [name for name, count in calls.items() if count and backend_of(name) == self.kernel]
        usual, served = max(own, key=calls.__getitem__, default=self.kernel), sum(calls[name] for name in own)
        saved = sum(calls[name] * (times["native"] - time) for name, time in kernels.items())
        return Choice(
            kind=str(self.kind),
            kernel=self.kernel,
            kernel_ms=kernels.get(usual, min(kernels.values(), default=None)),
            native_ms=times.get("native"),
            error=self.error,
            calls=served,
            queries=self.kind.queries,
            keys=self.kind.keys,
            times_ms=times,
            remembered=self.remembered,
            fallbacks=sum(calls.values()) - served,
            lost=dict(self.lost),
            measuring_ms=self.measuring_ms,
            saved_ms=saved - self.measuring_ms,
        )


_CODES = {
    "mask": "mask-unsupported",
    "dtype": "dtype-unsupported",
    "head-dim": "head-dim-unsupported",
    "wrong-output": "wrong-output",
}


class Counters:
    """The calls of one application, with a finding for each reason that kept some from a kernel."""

    def __init__(self) -> None:
        self.selections: dict[object, Selection] = {}  # by kind of call; each counts the calls that it decided
        self.native: defaultdict[str, int] = defaultdict(int)  # the others that went native, by reason
        self.on_selection: Callable[[], None] = lambda: None
        self.sparse_layers: dict[object, str] = {}  # the setting that each layer had last
        self.findings: list[Finding] = []
        self._explained: dict[tuple[str, str], object] = {}

    def keep(self, key: object, selection: Selection) -> None:
        """Add a selection, unless another thread was first."""
        if self.selections.setdefault(key, selection) is selection:
            self.on_selection()

    def refused(self, backend: str, why: Refusal, query: Any) -> None:
        """Count a call that went native, and say why."""
        self.native[why.reason] += 1
        self.explain(backend, why, query)

    def explain(self, backend: str, why: Refusal, query: Any) -> None:
        """Only the first call for each reason gets a finding. Where native attention was applied, none does."""
        mine = object()
        if backend != "native" and self._explained.setdefault((backend, why.reason), mine) is mine:
            first = f"the first had a query of {list(query.shape)}, {query.dtype}, on {query.device}"
            message = f"{backend} does not serve some calls: {why.detail} ({first})"
            self.add(warning(_CODES.get(why.reason, "call-unsupported"), message))

    def blame(self, backend: str, message: str) -> None:
        """Each layer in which a kernel is wrong gets a finding. The calls that it loses then need no other."""
        self._explained[backend, "wrong-output"] = None
        self.add(warning("wrong-output", message))

    def keep_blame(self, earlier: Counters) -> None:
        """Take over what it found of layers that went wrong, which has been logged."""
        self.findings += [finding for finding in earlier.findings if finding.code == "wrong-output"]
        self._explained.update({key: None for key in earlier._explained if key[1] == "wrong-output"})

    def add(self, finding: Finding) -> None:
        """Keep and log it, once."""
        if finding not in self.findings:
            self.findings.append(finding)
            log.log(logging.INFO if finding.severity == "note" else logging.WARNING, "%s", finding.message)
