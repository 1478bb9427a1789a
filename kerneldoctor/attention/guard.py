"""Gives each attention call to the first kernel that can compute it and gets it right, or else to native attention."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kerneldoctor import catalogue
from kerneldoctor.attention import context, masks, sparse, verifier
from kerneldoctor.attention.call import Call, Ranks, Runner
from kerneldoctor.attention.candidate import (
    Failures,
    KernelCandidate,
    Loader,
    Refusal,
    is_the_kernels,
    keep,
    out_of_memory,
    recoverable,
)
from kerneldoctor.attention.context import autocast, training, transformed
from kerneldoctor.attention.counters import Counters, Selection, Setup
from kerneldoctor.attention.router import CAPTURED, Route, Router
from kerneldoctor.attention.verifier import Layer, Verifier
from kerneldoctor.rules import ranking

BY_TOKEN: weakref.WeakValueDictionary[str, Guard] = weakref.WeakValueDictionary()
_serial = itertools.count()
_any_autocast = torch._C._is_any_autocast_enabled

_NO_MEMORY = Refusal("unchecked", "memory ran out while its output was checked")
_BAD_INPUT = Refusal("unchecked", "exact attention fails the same check, so the layer's input is at fault")
_WRONG = Refusal("wrong-output", "it went wrong in this layer")
_OUT_OF_SCOPE = Refusal("gradients", "this model reaches it only in a forward pass, and not for gradients")


class _Memory(NamedTuple):
    """What one application has learnt."""

    counters: Counters
    router: Router
    verifier: Verifier
    sparse: sparse.SparseAttention | None
    failures: Failures
    routes: dict[object, Route]
    native_won: dict[object, Selection]  # by `outline`


def outline(query: Any, key: Any, mask: Any, causal: bool, heads_first: bool) -> object:
    """Enough of a call to know that native attention won it. That is right for any call, so this can be coarse."""
    return query.shape, key.shape, query.dtype, query.is_cuda, mask is None, causal, heads_first, _any_autocast()


class Guard:
    """Raises KernelDoctorError if the applied backend does not import. A rival is imported only to run."""

    def __init__(
        self, setup: Setup, loader: Loader, native: Runner, ranks: Callable[[Call], Ranks] | None = None
    ) -> None:
        self.setup, self.native, self._ranks = setup, native, ranks
        self.tuned = setup.rivals is not None
        shares = catalogue.sparse().shares if setup.name == sparse.NAME else ()
        self.sparse = tuple(sparse.SparseSetting(share, setup.assumed, loader, native) for share in shares)
        self._dense = setup._replace(name="native") if self.sparse else setup  # for the calls that stay dense
        name, assumed, rivals = self._dense[:3]
        # The one that was asked for, which alone may serve calls that cannot be timed.
        self.applied = None if name == "native" and rivals else KernelCandidate(name, assumed, loader, tuned=self.tuned)
        others = [KernelCandidate(rival, assumed, loader, tuned=True, lazy=True) for rival in rivals or ()]
        self.candidates = (*filter(None, [self.applied]), *others)
        self._needs_default_stream = not all(each.follows_stream for each in self.candidates)
        self._may_wait = self.tuned or self.sparse or not self.candidates[0].part_of_torch
        self.memory = self.new_memory(Counters())
        self.token = f"{setup.name}:{next(_serial)}"  # how a compiled graph names this guard
        BY_TOKEN[self.token] = self

    def new_memory(self, counters: Counters, name: str = "", model: Any = None) -> _Memory:
        """For a new report on the model of this name."""
        verifier = Verifier(self.native, None if model is None else (name, weakref.ref(model)))
        router = Router(self._dense, self.candidates, self.native, counters)
        long = sparse.SparseAttention(self.setup, self.sparse, self.native, counters) if self.sparse else None
        return _Memory(counters, router, verifier, long, Failures(), {}, {})

    def at_step(self, step: int, steps: int) -> None:
        """Tell it which step of a run comes next, counting from 0."""
        if self.memory.sparse:
            self.memory.sparse.at_step(step, steps)

    def calls_like(self, other: Guard) -> bool:
        """Would another guard of the same setup reach the same functions?"""
        mine, theirs = self.applied, other.applied
        return not (mine and theirs) or (mine.kernel, mine.wrapped) == (theirs.kernel, theirs.wrapped)

    def refuse_gradients(self, query: Any) -> None:
        """Gradient checkpointing replays a layer after its model's scope has ended, and the replay must match."""
        if not torch.compiler.is_compiling():
            self.memory.counters.refused(self.setup.name, _OUT_OF_SCOPE, query)

    def native_has_won(self, outlined: object) -> bool:
        """Has it won calls with this `outline`? Then this one is counted, and the caller runs it."""
        selection = self.memory.native_won.get(outlined)
        if selection:
            selection.calls["native"] += 1
        return selection is not None

    def attend(self, call: Call, outlined: object = None, site: str = "") -> Any:
        """The output, or None if the caller must run native attention. `site` is the call's place in a graph.

        Where native attention wins, `outlined` is kept for `native_has_won`.
        """
        query, key, value, mask, dropout, causal, scale, gqa, extras, parallel = call
        on_gpu = query.is_cuda
        if on_gpu and query.get_device() != torch.cuda.current_device():
            with torch.cuda.device(query.device):  # kernels and streams go by the current device
                return self.attend(call, outlined, site)
        if _any_autocast():
            query, key, value = autocast(query), autocast(key), autocast(value)
            call = Call(query, key, value, *call[3:])
        captured = off_stream = False
        if (self._may_wait or mask is not None) and (on_gpu or self.setup.assumed):
            captured = context.capturing()
            off_stream = self._needs_default_stream and (captured or context.on_side_stream())
        # Everything that a route rests on, but the mask's values. Flat, to hash it quickly.
        signature: object = (
            query.shape,
            key.shape,
            value.shape,
            query.dtype,
            key.dtype,
            value.dtype,
            query.device,
            type(query),
            dropout,
            causal,
            scale,
            gqa,
            extras and tuple(extras),
            None if parallel is None else id(parallel),
            training(query, key, value),
            transformed(),
            off_stream,
        )
        memory, plan = self.memory, masks.NO_MASK
        long = memory.sparse if self.sparse and sparse.is_long(call) else None
        if mask is not None and (long or parallel is not None or not all(memory.router.refusals(call, signature))):
            plan = masks.UNKNOWN if captured else masks.plan_of(call)  # a graph is replayed with other masks
        place = signature if plan is masks.NO_MASK else (signature, plan.kind, plan.kept, plan.lengths)
        route = memory.routes.get(place)
        if route is None:
            ranks = self._ranks(call) if self._ranks and parallel is not None else None
            route = memory.router.route(call, signature, plan, ranks, off_stream=off_stream, captured=captured)
            if not captured:
                keep(memory.routes, place, route)
            if self.setup.rivals and not self.sparse:
                sparse.suggest(memory.counters, call, plan, self.setup.assumed)
        if long and (out := long.attend(call, plan, route, site, captured)) is not None:
            return out
        if route.order:
            return self._serve(route, call, plan, site, captured)
        selection = route.selection
        if selection is None or selection.kernel != "native":
            return self._leave_to_native(route, call, route.refused)
        selection.calls["native"] += 1
        # Another stream or mask may change the result, unless the call is too short for any kernel.
        if outlined and not long and (ranking.is_short(selection.times) or (mask is None and not off_stream)):
            keep(memory.native_won, outlined, selection)
        return None

    def _serve(self, route: Route, call: Call, plan: masks.MaskPlan, site: str, captured: bool) -> Any:
        """Try each kernel in turn. After one has failed a check, only exact ones compute the call again."""
        verifier, refused = self.memory.verifier, route.refused
        layer = (context.calling_layer(site) if route.checked else None, site)
        faults: dict[KernelCandidate, str] = {}
        for candidate in route.order:
            if candidate not in route.checked:
                out = self._run(candidate, route, call, plan)
            elif verifier.has_lost(candidate, layer) or (faults and not candidate.exact):
                out = _WRONG
            elif not captured:
                out = self._run_checked(candidate, route, call, plan, layer, faults)
            elif candidate.exact or verifier.has_passed(candidate, layer, route.shape):
                out = self._run(candidate, route, call, plan)
            else:
                out = CAPTURED
            if type(out) is not Refusal:
                if faults:
                    self._blame(faults, route, call, layer, out)
                assert route.selection
                route.selection.calls[candidate.name] += 1
                return out
            refused = refused if refused and out is not _WRONG else (candidate.name, out)
        if not faults:
            return self._leave_to_native(route, call, refused)
        out = self.native.run(call)
        why = _WRONG if self._blame(faults, route, call, layer, out) else _BAD_INPUT
        self._leave_to_native(route, call, (next(iter(faults)).name, why))
        return out

    def _run(self, candidate: KernelCandidate, route: Route, call: Call, plan: masks.MaskPlan) -> Any:
        """The kernel's output, or a Refusal if it raised."""
        failed = self.memory.failures
        if failed.pauses and (paused := failed.pause((candidate, route.shape))):
            return paused
        try:
            out = candidate.run(call, plan)
        except Exception as exc:
            # Under context parallelism the other ranks are inside a collective, and a retry here would hang them.
            if route.ranks or not recoverable(exc):
                raise
            why = failed.add((candidate, route.shape), exc)
            self.memory.counters.explain(candidate.name, why, call.query)
            return why
        if failed.pauses:
            failed.clear((candidate, route.shape))
        return out

    def _run_checked(
        self,
        candidate: KernelCandidate,
        route: Route,
        call: Call,
        plan: masks.MaskPlan,
        layer: Layer,
        faults: dict[KernelCandidate, str],
    ) -> Any:
        """The same, and a Refusal if the output must not be returned. What was wrong with it goes into `faults`."""
        out = self._run(candidate, route, call, plan)
        if type(out) is Refusal:
            return out
        try:
            fault, error = self.memory.verifier.check(candidate, layer, route.shape, call, plan, out, route.ranks)
        except Exception as exc:
            if route.ranks or not out_of_memory(exc) or not is_the_kernels(exc):
                raise
            return _NO_MEMORY
        if faults and not fault:  # it stands in for one that failed, so it is held to the same check
            fault = verifier.measure(call, out, None, route.ranks).fault()
        if fault:
            faults[candidate] = fault
            return _WRONG
        if error is not None and route.selection:
            route.selection.error = max(error, route.selection.error or 0.0)
        return out

    def _blame(self, faults: dict[KernelCandidate, str], route: Route, call: Call, layer: Layer, exact: Any) -> bool:
        """Take the layer from these kernels, unless the exact output fails too."""
        if verifier.measure(call, exact, None, route.ranks).fault():
            return False
        for candidate, fault in faults.items():
            where = self.memory.verifier.blame(candidate, layer)
            message = f"{candidate.name} returned {fault} in {where}, which exact attention now serves"
            self.memory.counters.blame(candidate.name, message)
        return True

    def _leave_to_native(self, route: Route, call: Call, refused: tuple[str, Refusal] | None) -> None:
        assert refused
        self.memory.counters.refused(*refused, call.query)
        if route.selection:
            route.selection.calls["native"] += 1
