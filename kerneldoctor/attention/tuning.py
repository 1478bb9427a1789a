"""Decides which kernel serves a kind of call, by timing each on that very call."""

from __future__ import annotations

import functools
import math
import random
import threading
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from kerneldoctor.attention import candidate, clock, masks, speeds, verifier
from kerneldoctor.attention.call import Call, Ranks, Runner
from kerneldoctor.attention.candidate import KernelCandidate, is_the_kernels, out_of_memory
from kerneldoctor.attention.counters import Counters, Kind, Selection, Setup, log
from kerneldoctor.attention.verifier import INTERVAL
from kerneldoctor.core.environment import Time
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import warning
from kerneldoctor.rules import ranking

turn = threading.RLock()  # two measurements at once would disturb each other
_LONG_MS = 50  # a call that takes native attention longer is raced on a few heads
_FEW_HEADS = 4  # fewer leave a large GPU partly idle, and rank wrongly


class Tuner(NamedTuple):
    """For one application."""

    setup: Setup
    native: Runner
    counters: Counters
    baseline: KernelCandidate | None = None  # the one to beat, if that is not native attention

    def decide(
        self, able: Sequence[KernelCandidate], call: Call, plan: masks.MaskPlan, ranks: Ranks | None
    ) -> Selection:
        """From a plan, from stored times, or else from new ones."""
        call = ranks.share(call) if ranks else call
        selection = Selection(Kind.of(call, plan), "native", tuned=True)
        if self.setup.plan is None:
            self._time(selection, able, call, plan, ranks)
        else:
            self._follow(selection, able, ranks)
        selection.kernel = next(iter(selection.order), "native")
        _explain(selection, able)
        return selection

    def decide_sparse(
        self, settings: Sequence[KernelCandidate], call: Call, plan: masks.MaskPlan, dense: KernelCandidate | None
    ) -> Selection:
        """Any setting may serve that beats the dense kernel. That takes native attention's place in this race."""
        selection = Selection(Kind.of(call, plan), "sparse", tuned=True)
        if self.setup.plan is None:
            self._replace(baseline=dense)._time(selection, settings, call, plan, None)
        else:
            self._follow(selection, settings, None)
        _explain(selection, [each for each in settings if each.name not in selection.order])
        return selection

    def _run_baseline(self, call: Call, plan: masks.MaskPlan) -> Any:
        return self.baseline.run(call, plan) if self.baseline else self.native.run(call)

    def _follow(self, selection: Selection, able: Sequence[KernelCandidate], ranks: Ranks | None) -> None:
        """Only among the candidates, so a plan cannot bring in a kernel that the backend would not use."""
        names = [each.name for each in able]
        order = [name for name in dict(self.setup.plan or ()).get(str(selection.kind.rounded()), ()) if name in names]
        orders = ranks.gather(order) if ranks else [order]
        selection.order = tuple(name for name in orders[0] if all(name in theirs for theirs in orders))
        selection.reason = "plan"
        selection.lost = {name: "the plan does not choose it" for name in names if name not in selection.order}

    def _time(
        self,
        selection: Selection,
        able: Sequence[KernelCandidate],
        call: Call,
        plan: masks.MaskPlan,
        ranks: Ranks | None,
    ) -> None:
        behind = ranking.far_behind(candidate.gpu_of(call.query.device, self.setup.assumed), selection.kind.queries)
        if plan.kind != "dense":  # that slows native attention, and was not measured
            left_out = [each.name for each in able if each.name in behind and each.name != self.setup.name]
            selection.lost = dict.fromkeys(left_out, "it is known to be far slower on this GPU")
        racing = [each for each in able if each.name not in selection.lost]
        try:
            with turn, torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns at length before it refuses a kernel
                self._find_times(selection, racing, call, plan)
        except Exception as exc:
            if not is_the_kernels(exc):
                raise
            log.debug("Timing failed", exc_info=True)
            selection.reason = "error"  # the call itself is at fault, and native attention is about to say how
            if out_of_memory(exc):
                selection.reason = "unchecked"
                message = f"memory ran out while kernels were timed, so native attention serves {selection.kind}"
                self.counters.add(warning("call-unsupported", message, "Free some memory, or pass tune=False."))
        if ranks:
            selection.times = _slowest(ranks.gather(dict(selection.times)))
        selection.order = tuple(ranking.fastest_first(selection.times))

    def _find_times(
        self, selection: Selection, racing: Sequence[KernelCandidate], call: Call, plan: masks.MaskPlan
    ) -> None:
        def entry_of(kernels: Iterable[KernelCandidate]) -> speeds.Key:
            names = {each.backend for each in (*kernels, self.baseline) if each}
            return speeds.Key.of(call.query.device, self.setup.assumed, selection.kind, names, verify=self.setup.verify)

        names = [each.name for each in racing]
        entry = entry_of(racing)
        try:
            stored = speeds.recall(entry)
        except KernelDoctorError:
            stored = None  # storing fails likewise, and says so
        if stored and "native" in stored and stored.keys() <= {"native", *names}:
            selection.times, selection.remembered = stored, True
            return
        # cuDNN makes its plan in this first call. The model would pay for the plan too, but not for the call.
        clock.seconds(functools.partial(self._run_baseline, call, plan), call.query.device)
        began = clock.now_ms()
        selection.times, lost = self._race(racing, call, plan)
        selection.measuring_ms = clock.now_ms() - began + selection.times["native"].median_ms
        selection.lost.update({name: why.detail for name, why in lost.items()})
        for each in racing:
            if each.backend == self.setup.name and each.name in lost:  # an error may pass, so it is not stored
                selection.reason = lost[each.name].reason
                self.counters.explain(each.backend, lost[each.name], call.query)
                return
        # Nor is it against a rival, which then races again at the next start. Torch's own kernels refuse for good.
        entry = entry_of(each for each in racing if each.part_of_torch or each.name not in lost)
        if not ranking.is_clear(selection.times):
            log.info("The times for %s are too noisy to store; the next start measures again", selection.kind)
            speeds.keep_for_now(entry, selection.times)
        else:
            try:
                selection.times = speeds.remember(entry, selection.times)
            except KernelDoctorError as exc:
                self.counters.add(
                    warning(exc.code, f"the next start will time the kernels again: {exc.message}", exc.fix)
                )

    def _race(
        self, racing: Sequence[KernelCandidate], call: Call, plan: masks.MaskPlan
    ) -> tuple[dict[str, Time], dict[str, candidate.Refusal]]:
        """The time of one whole call with its checks, for each that did not raise."""
        device, native = call.query.device, functools.partial(self._run_baseline, call, plan)
        native_ms = 1000 * clock.seconds(native, device)
        if native_ms <= _LONG_MS:  # a second sample is cheap, and one slow one must not start a race
            native_ms = min(native_ms, 1000 * clock.seconds(native, device))
        if native_ms < ranking.SHORT_MS or not racing:
            return {"native": Time(native_ms, 0.0)}, {}
        sparse = racing[0].backend == "sparse"  # much of its time is the same for any number of heads
        part = _on_few_heads(call) if native_ms > _LONG_MS and not sparse else call
        calls = {each.name: functools.partial(self._checked, each, part, plan) for each in racing}
        times, lost = clock.race({"native": functools.partial(self._run_baseline, part, plan), **calls}, device)
        if "native" in lost:
            return {"native": Time(native_ms, 0.0)}, {}
        compared = [each.name for each in racing if self.setup.verify and not each.part_of_torch and each.name in times]
        extra = self._comparison_ms(part, plan) / (1 if sparse else INTERVAL) if compared else 0.0
        scale = call.query.shape[2] / part.query.shape[2]
        return {
            name: Time(scale * (median + extra * (name in compared)), scale * spread)
            for name, (median, spread) in times.items()
        }, lost

    def _checked(self, kernel: KernelCandidate, call: Call, plan: masks.MaskPlan) -> None:
        output = kernel.run(call, plan)
        if self.setup.verify and not kernel.exact:
            verifier.measure(call, output)

    def _comparison_ms(self, call: Call, plan: masks.MaskPlan) -> float:
        reference = verifier.Reference(self.native, plan, random.Random(0))
        compare = functools.partial(verifier.measure, call, call.query, reference)
        return 1000 * min(clock.seconds(compare, call.query.device) for _ in range(2))


def _on_few_heads(call: Call) -> Call:
    """Copied, so that they lie in memory as a whole call's do."""
    group = call.query.shape[2] // call.key.shape[2]
    shared = math.ceil(_FEW_HEADS / group)
    if shared >= call.key.shape[2]:
        return call
    mask = None if call.mask is None else masks.as_4d(call.mask, call.query, call.key.shape[1])
    return call._replace(
        query=call.query[:, :, : shared * group].contiguous(),
        key=call.key[:, :, :shared].contiguous(),
        value=call.value[:, :, :shared].contiguous(),
        mask=None if mask is None else mask[:, : shared * group],
    )


def _slowest(by_rank: list[dict[str, Time]]) -> dict[str, Time]:
    """The job waits for its slowest rank, and can use only what all of them have."""
    shared = [name for name in by_rank[0] if all(name in times for times in by_rank)]
    return {name: max(times[name] for times in by_rank) for name in shared}


def _explain(selection: Selection, candidates: Sequence[KernelCandidate]) -> None:
    """Note why each of these but the winner lost, and log the result."""
    for each in candidates:
        if each.name != selection.kernel and (selection.times or each.name not in selection.order):
            selection.lost.setdefault(each.name, _why_lost(selection, each.name))
    reasons = "".join(f"; not {name}: {why}" for name, why in selection.lost.items())
    log.info("%s serves %s%s", ", then ".join(selection.order) or "native", selection.kind, reasons)


def _why_lost(selection: Selection, name: str) -> str:
    times = selection.times
    if ranking.is_short(times):
        return f"native attention takes under {ranking.SHORT_MS} ms, too little to gain from"
    return (
        _too_slow(times[name], times.get(selection.kernel, times["native"]))
        if name in times
        else "it could not be timed"
    )


def _too_slow(own: Time, best: Time) -> str:
    verdict = "it is slower" if best.leads(own) else "it is not clearly faster"
    return f"{verdict}, at {own.median_ms:.2f} ms against {best.median_ms:.2f} ms"
