"""Sparse attention within a measured error: each layer keeps as few blocks of keys as its limit allows."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kerneldoctor import catalogue
from kerneldoctor.attention import callers, context, masks, tuning, verifier
from kerneldoctor.attention.call import Call, Runner
from kerneldoctor.attention.candidate import (
    Failures,
    KernelCandidate,
    Loader,
    Refusal,
    WrongShape,
    is_the_kernels,
    out_of_memory,
    refusal,
    runs_on,
)
from kerneldoctor.attention.counters import Counters, Kind, Selection, Setup
from kerneldoctor.attention.router import Route
from kerneldoctor.core.finding import note, warning
from kerneldoctor.core.versions import older

NAME = "sparse"
_RETRY = 60  # calls between two tries of a sparser setting; a try wastes less than one call, so under 2%
_HEAD = 5  # times the layer's limit, for one head of one sample: on a trained model the worst had 4 times its error
_LOST_HEAD = 0.5  # and never less than this, since the limit is meant for the layer
_CAPTURED = Refusal("unchecked", "its error cannot be measured in a CUDA graph, so those calls stay dense")
_PARALLEL = Refusal("parallel", "calls stay dense under context parallelism")


def is_long(call: Call) -> bool:
    """Is it self-attention over enough tokens to be worth a try?"""
    query, key = call[:2]
    return bool(query.ndim == key.ndim == 4 and catalogue.sparse().from_tokens <= query.shape[1] == key.shape[1])


def suggest(counters: Counters, call: Call, plan: masks.MaskPlan, assumed: str | None) -> None:
    """For `best`, which never takes it unasked."""
    if not is_long(call) or plan.kind not in ("all", "keys") or not runs_on(NAME, assumed, call.query.device):
        return
    if refusal(catalogue.limits_of(NAME), ("scale",), call) is None:
        message = 'ensure_backend("sparse") may speed up this model\'s long calls further, but it changes the picture'
        counters.add(note("advice", message))


class SparseSetting(KernelCandidate):
    """The sparse kernel, keeping one share of the key blocks."""

    def __init__(self, share: float, assumed: str | None, loader: Loader, native: Runner) -> None:
        super().__init__(NAME, assumed, loader, tuned=False)
        self.name, self._share, self._native = f"{NAME} {share:.0%}", share, native

    def run(self, call: Call, plan: masks.MaskPlan) -> Any:
        """The kernel takes no mask, and keeps only its first rows exact. So the rows are picked and put in order."""
        query, key, value = call[:3]
        start, stop = context.text_rows(query.shape[1]) or (0, 0)
        if plan.kind == "all" and start == 0:
            return self._attend(call, query, key, value, stop)
        out = torch.empty(query.shape, dtype=query.dtype, device=query.device)
        positions = torch.arange(query.shape[1], device=query.device)
        is_text = (positions >= start) & (positions < stop)
        for samples, kept in plan.groups or [(slice(None), slice(None))]:
            is_kept = torch.zeros_like(is_text).index_fill(0, positions[kept], True)
            text, padding = positions[is_kept & is_text], positions[~is_kept]
            order = torch.cat([text, positions[is_kept & ~is_text]])
            queries, keys, values = (tensor[samples].index_select(1, order) for tensor in (query, key, value))
            out[samples, order] = self._attend(call, queries, keys, values, len(text))
            if len(padding):  # no key, but a model may still read what it gets as a query
                rest = Call(query[samples, padding], keys, values, scale=call.scale)
                out[samples, padding] = callers.quick_reference(rest, self._native)
        return out

    def _attend(self, call: Call, query: Any, key: Any, value: Any, exact_rows: int) -> Any:
        out = self.kernel.run(
            Call(query, key, value, scale=call.scale, extras={"share": self._share, "exact_rows": exact_rows})
        )
        if not isinstance(out, torch.Tensor) or out.shape != query.shape or out.dtype != query.dtype:
            raise WrongShape
        return out


@dataclass
class _LayerState:
    level: int = 0  # the place of its setting among all, sparsest first; past the last, it is dense
    calls: int = 0  # since it last tried a sparser one


class _Run(threading.local):
    """A thread's run of the scheduler. Nothing passes from one to the next, so that a seed gives one video."""

    def __init__(self) -> None:
        self.is_dense_step: bool | None = None  # until it hears of a step
        self.start()

    def start(self) -> None:
        self.layers: dict[verifier.Layer, _LayerState] = {}
        self.generator = random.Random(0)


class SparseAttention:
    """For one application. `settings` has the sparsest first."""

    def __init__(self, setup: Setup, settings: tuple[SparseSetting, ...], native: Runner, counters: Counters) -> None:
        self._setup, self._settings, self._native, self._counters = setup, settings, native, counters
        self._failures = Failures()
        self._run = _Run()
        self.find_scheduler: Callable[[], None] | None = None  # may call `at_step`, for a run that nobody announced

    def at_step(self, step: int, steps: int) -> None:
        """Call this before each step, counting from 0."""
        wanted = self._setup.dense_steps
        if isinstance(wanted, float):
            wanted = wanted and max(1, round(wanted * steps))
        self._run.is_dense_step = step < wanted
        if step == 0:
            self._run.start()

    def attend(self, call: Call, plan: masks.MaskPlan, dense: Route, site: str, captured: bool) -> Any:
        """The output of a long call, or None if it is to be dense. `dense` is its way then."""
        if self.find_scheduler:
            self.find_scheduler()
        why = _PARALLEL if call.parallel is not None else _CAPTURED if captured else self._settings[0].refusal(call)
        if why:
            self._counters.explain(NAME, why, call.query)
        if why or self._run.is_dense_step or plan.kind not in ("all", "keys"):
            return None
        selection = self._select(call, plan, dense)
        if not selection.order:
            return None
        if self._run.is_dense_step is None and self._setup.dense_steps:
            self._counters.add(note("advice", "sparse has no scheduler to follow, so it keeps no step dense"))
        if context.text_rows(call.query.shape[1]) is None:
            message = "sparse does not know where this model has its text tokens, so it keeps no rows exact"
            self._counters.add(note("advice", message))
        kind = selection.kind.rounded()
        if self._failures.pause(kind):
            return None
        try:
            out = self._sparsest(call, plan, selection, (context.calling_layer(site), site))
        except Exception as exc:  # its scratch memory is twice the query's size, so dense attention may still fit
            if not is_the_kernels(exc):
                raise
            failure = self._failures.add(kind, exc)
            why = Refusal("unchecked", "memory ran out, so some calls stay dense") if out_of_memory(exc) else failure
            self._counters.explain(NAME, why, call.query)
            return None
        self._failures.clear(kind)
        return out

    def _sparsest(self, call: Call, plan: masks.MaskPlan, selection: Selection, layer: verifier.Layer) -> Any:
        """From the layer's own setting on, the first output that is within the limit."""
        state = self._run.layers.setdefault(layer, _LayerState())
        usable = [level for level, setting in enumerate(self._settings) if setting.name in selection.order]
        state.calls += 1
        if state.calls >= _RETRY:
            state.level, state.calls = max((level for level in usable if level < state.level), default=0), 0
        for level in (level for level in usable if level >= state.level):
            setting = self._settings[level]
            out = setting.run(call, plan)
            figures = verifier.measure(call, out, verifier.Reference(self._native, plan, self._run.generator))
            fault = figures.fault()
            limit = self._setup.max_error
            if not fault and figures.error <= limit and figures.head_error <= max(_HEAD * limit, _LOST_HEAD):
                selection.calls[setting.name] += 1
                selection.error = max(figures.error, selection.error or 0.0)
                self._counters.sparse_layers[layer] = setting.name
                return out
            if fault:
                message = f"sparse returned {fault} in {context.layer_name(layer[1], None)}; it was computed again"
                self._counters.add(warning("wrong-output", message))
            if selection.times:
                selection.measuring_ms += selection.times[setting.name].median_ms
            state.level, state.calls = level + 1, 0
        self._counters.sparse_layers[layer] = "dense"
        return None

    def _select(self, call: Call, plan: masks.MaskPlan, dense: Route) -> Selection:
        """The settings that are faster on this kind of call than the dense kernel."""
        kind, selections = Kind.of(call, plan), self._counters.selections
        key = (kind.rounded(), call.query.device, NAME)
        with tuning.turn:
            if key not in selections and self._setup.rivals is None:
                self._counters.keep(key, Selection(kind, NAME, False, tuple(each.name for each in self._settings)))
            elif key not in selections:
                tuner = tuning.Tuner(self._setup, self._native, self._counters)
                made = tuner.decide_sparse(self._settings, call, plan, next(iter(dense.order), None))
                if made.times and dense.selection and dense.selection.times:  # time saved is against native attention
                    made.times = {**made.times, "native": dense.selection.times["native"]}
                self._counters.keep(key, made)
                if older(torch.__version__, fast := catalogue.sparse().fast_from_torch):
                    self._counters.add(note("advice", f"sparse groups keys several times faster with torch {fast}"))
        return selections[key]
