"""Works out which kernels may have a call, and in what order. The answer serves all calls that are like it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from kerneldoctor.attention import masks, tuning
from kerneldoctor.attention.call import Call, Ranks, Runner
from kerneldoctor.attention.candidate import KernelCandidate, Refusal, keep
from kerneldoctor.attention.context import training, transformed
from kerneldoctor.attention.counters import Counters, Kind, Selection, Setup, log

CAPTURED = Refusal("unchecked", "nothing is measured while a CUDA graph is captured; run the model once before")
_STREAM = Refusal("stream", "it is not known to work on a side stream or in a CUDA graph")
_UNCHECKABLE = Refusal("unchecked", "its output cannot be checked in such calls; verify=False uses it all the same")
_UNTIMED = Refusal("unchecked", "such calls cannot be timed; tune=False uses it all the same")


class Route(NamedTuple):
    """The way of all calls with the same shapes and options."""

    order: tuple[KernelCandidate, ...]  # to try in turn, before native attention
    selection: Selection | None  # there is one wherever `order` is not empty
    refused: tuple[str, Refusal] | None  # the kernel that would come first, and why it does not
    checked: tuple[KernelCandidate, ...] = ()  # those whose outputs go to the verifier
    shape: object = None  # as the verifier tells shapes apart
    ranks: Ranks | None = None


class Router:
    """For one application. `candidates` begin with the applied backend, unless that is native attention."""

    def __init__(self, setup: Setup, candidates: Sequence[KernelCandidate], native: Runner, counters: Counters) -> None:
        self._setup, self._candidates, self._counters = setup, candidates, counters
        self._tuner = None if setup.rivals is None else tuning.Tuner(setup, native, counters)
        self._refusals: dict[object, list[Refusal | None]] = {}

    def refusals(self, call: Call, signature: object) -> list[Refusal | None]:
        """For each candidate, why its limits do not admit the call, whatever the mask."""
        refusals = self._refusals.get(signature)
        if refusals is None:
            keep(self._refusals, signature, refusals := [each.refusal(call) for each in self._candidates])
        return refusals

    def route(
        self,
        call: Call,
        signature: object,
        plan: masks.MaskPlan,
        ranks: Ranks | None,
        *,
        off_stream: bool,
        captured: bool,
    ) -> Route:
        """With tuning, the first call of a kind is timed here."""
        name, by_limits = self._setup.name, self.refusals(call, signature)
        # With these, a few queries alone would give another result than they do in the whole call.
        checkable = not (call.dropout or call.extras or transformed() or (ranks and call.causal))
        timeable = checkable and not training(*call[:3]) and not (ranks and plan.kind != "all")
        refusals = {
            each: refusal or each.mask_refusal(call, plan) or self._unmeasured(each, checkable, timeable)
            for each, refusal in zip(self._candidates, by_limits, strict=True)
        }
        fitting = [each for each in self._candidates if not refusals[each]]
        for each in fitting:
            if off_stream and not each.follows_stream:
                refusals[each] = _STREAM
                self._counters.explain(each.name, _STREAM, call.query)
        order = [each for each in fitting if not refusals[each]]
        why = refusals[self._candidates[0]]
        refused = (name, why) if why else None
        # Even if none takes this mask: other ranks may be waiting, and a short call need not have it read again.
        if self._tuner and timeable and (ranks or not all(by_limits)):
            selection = self._timed(self._tuner, call, plan, ranks, fitting, order, captured=captured)
            if selection is None:
                return Route((), None, refused or (name, CAPTURED))
            self._note_refusals(selection, refusals, call)
            able = {each.name: each for each in order}
            order = [able[winner] for winner in selection.order if winner in able]
            if selection.kernel not in (*able, "native"):
                refused = (selection.kernel, _STREAM)
        elif order:
            selection = self._untimed(call, plan)
        else:
            return Route((), None, refused)
        checked = [each for each in order if self._setup.verify and checkable and not each.part_of_torch]
        return Route(tuple(order), selection, refused, tuple(checked), _shape(call, plan, ranks), ranks)

    def _unmeasured(self, candidate: KernelCandidate, checkable: bool, timeable: bool) -> Refusal | None:
        """What cannot be checked needs an exact kernel, and what cannot be timed the one that was applied."""
        if self._setup.verify and not checkable and not candidate.exact:
            return _UNCHECKABLE
        if self._tuner and not timeable and not (candidate.exact and candidate.name == self._setup.name):
            return _UNTIMED
        return None

    def _untimed(self, call: Call, plan: masks.MaskPlan) -> Selection:
        """Native attention is the one here only for the calls that an untuned `sparse` leaves dense."""
        name, kind = self._setup.name, Kind.of(call, plan)
        if (kind.rounded(), name) not in self._counters.selections:
            log.info("%s serves %s, untimed", name, kind)
            self._counters.keep((kind.rounded(), name), Selection(kind, name, False, (name,), reason="dense"))
        return self._counters.selections[kind.rounded(), name]

    def _timed(
        self,
        tuner: tuning.Tuner,
        call: Call,
        plan: masks.MaskPlan,
        ranks: Ranks | None,
        fitting: Sequence[KernelCandidate],
        able: Sequence[KernelCandidate],
        *,
        captured: bool,
    ) -> Selection | None:
        """Only `able` can race on this stream, but an earlier race of all that fit will do. None inside a graph."""
        kind = Kind.of(call, plan).rounded()
        if ranks and not ranks.even:  # every rank must meet a new kind in the same call
            kind = kind._replace(queries=0, keys=0, kept=0)
        whole, key = (
            (kind, call.query.device, call.scale if ranks else tuple(each.name for each in racing))
            for racing in (fitting, able)
        )
        selections = self._counters.selections
        with contextlib.nullcontext() if ranks else tuning.turn:  # other ranks must not be waited for under a lock
            if whole not in selections and key not in selections and not (captured and self._setup.plan is None):
                self._counters.keep(key, tuner.decide(able, call, plan, ranks))
        return selections.get(whole) or selections.get(key)

    def _note_refusals(self, selection: Selection, refusals: dict[KernelCandidate, Refusal | None], call: Call) -> None:
        for each, refusal in refusals.items():
            if refusal and each.name != selection.kernel:
                selection.lost.setdefault(each.name, refusal.detail)
        why = refusals[self._candidates[0]]
        # The applied backend's own reason says more than that a rival lost.
        if selection.kernel == "native" and why and (self._setup.name != "native" or all(refusals.values())):
            selection.reason = why.reason
            self._counters.explain(self._setup.name, why, call.query)


def _shape(call: Call, plan: masks.MaskPlan, ranks: Ranks | None) -> tuple[Any, ...]:
    """Decoding has one query and ever more keys, and counts as one shape. So does all that uneven ranks hold."""
    batch, queries, heads, size = call.query.shape
    keys, key_heads = call.key.shape[1:3]
    lengths = () if queries == 1 or (ranks and not ranks.even) else (queries, keys, plan.lengths)
    return *lengths, batch, heads, key_heads, size, call.query.dtype, call.query.device, plan.kind, *call[4:8]
