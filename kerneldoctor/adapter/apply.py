"""Applies a backend to all of a target's models, or to none of them."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.adapter import binding, dispatcher, routing, schedule, scope, targets
from kerneldoctor.adapter.changes import ABSENT, Changes, Sync
from kerneldoctor.adapter.report import Report
from kerneldoctor.attention import kernels, marks, sdpa
from kerneldoctor.attention.state import State, local
from kerneldoctor.attention.tally import Tally, log
from kerneldoctor.errors import KernelDoctorError, bad_input
from kerneldoctor.model.finding import Finding, error, warning

if TYPE_CHECKING:
    from kerneldoctor.backend import Backend

# A compiled model recompiles for each new mark, so applying a backend to it again uses the same one.
_marks: weakref.WeakKeyDictionary[Any, dict[tuple[str, str | None, bool], Any]] = weakref.WeakKeyDictionary()


class _Slot(NamedTuple):
    """An attribute that holds a backend."""

    holder: Any
    name: str
    sync: Sync | None = None


class _Switch(NamedTuple):
    """A slot in a step schedule. The scheduler holds these, and must not keep a model in memory."""

    holder: weakref.ref[Any]
    name: str
    values: list[Any]  # at the ends, and in the middle


def to_models(backend: Backend, target: Any, components: Iterable[str] | None, patch: bool) -> Report:
    """Switch a model, or a pipeline's denoisers. `patch` also serves their own SDPA calls."""
    return _Application([backend], targets.models(target, components), patch).run()


def to_block(backend: Backend) -> Report:
    """Serve every SDPA call on this thread."""
    return _Application([backend], {"": local.state}, patch=True).run()


def by_step(
    ends: Backend, middle: Backend, pipeline: Any, first: int, last: int, components: Iterable[str] | None, patch: bool
) -> Report:
    """Use `ends` for the first and last steps of each run, and `middle` between them."""
    if not all(isinstance(count, int) and count >= 0 for count in (first, last)):
        raise bad_input(f"first and last count steps, so they cannot be {first!r} and {last!r}")
    models = targets.models(pipeline, components)
    return _Application([ends, middle], models, patch).run((schedule.scheduler_of(pipeline), first, last))


class _Application:
    def __init__(self, backends: Sequence[Backend], models: Mapping[str, Any], patch: bool) -> None:
        self.backends, self.models, self.patch = backends, models, patch
        self.strict = any(backend.strict for backend in backends)
        self.patch_if_needed = any(backend.best or catalogue.is_ours(backend.name) for backend in backends)
        self.tallies = {backend.name: Tally(backend.name) for backend in backends if backend.name != "native"}
        self.changes = Changes()
        self.layers: dict[str, int] = {}
        self.switches: list[_Switch] = []

    def run(self, steps: tuple[Any, int, int] | None = None) -> Report:
        earlier = [finding for backend in self.backends for finding in backend.findings]
        try:
            found = self._set_all(steps)
        except Exception as exc:  # this walks through diffusers' objects, and whatever they raise means a fallback
            self.changes.undo()
            failure = exc if isinstance(exc, KernelDoctorError) else binding.drift(f"{type(exc).__name__}: {exc}")
            if self.strict:
                raise failure from exc.__cause__ if failure is exc else exc
            log.warning("using native attention instead of %s: %s", self.backends[0].name, failure.message)
            for model in self.models.values():
                # The finding already says that it is not as expected.
                with contextlib.suppress(AttributeError, TypeError):
                    self._clear(model)
            return Report("native", False, [*earlier, *failure.findings], dict.fromkeys(self.models, 0), self.changes)
        for finding in found:
            log.warning("%s", finding.message)
        ok = all(backend.ok for backend in self.backends)
        return Report(self.backends[0].name, ok, earlier + found, self.layers, self.changes, self.tallies.values())

    def _set_all(self, steps: tuple[Any, int, int] | None) -> list[Finding]:
        """Raises if the backend would reach nothing; else returns a warning for each model that it does not reach."""
        missed, unsure = [], []
        for name, model in self.models.items():
            if not self.tallies:
                count = self._clear(model)
            else:
                slots, count = self._slots(model)
                self._fill(model, slots)
                if not slots:
                    missed.append(name)
                elif not count and not isinstance(model, State):
                    message = f"no layer of {name} was seen to call torch.nn.functional.scaled_dot_product_attention"
                    fix = "Run it, and see whether report.kernel_calls grows."
                    if targets.implementation(model) not in (None, "sdpa"):
                        fix = 'Load it with attn_implementation="sdpa", if transformers offers that for this model.'
                    unsure.append(warning("no-effect", message, fix))
            if not isinstance(model, State):
                self.layers[name] = count
        if self.tallies and len(missed) == len(self.models):
            nothing = error("no-effect", "the pipeline has no loaded denoiser", "Name a model with components=[...].")
            raise KernelDoctorError.of([error(*self._no_effect(name)) for name in missed] or [nothing])
        if steps:
            switch = functools.partial(_switch, self.switches, [*self.tallies.values()])
            schedule.Steps(*steps, switch).follow(self.changes)
        return [warning(*self._no_effect(name)) for name in missed] + unsure

    def _no_effect(self, name: str) -> tuple[str, str, str]:
        way = "pass patch_sdpa=True" if len(self.backends) > 1 else "call backend.patch_sdpa() on it"
        message = f"{name} does not use diffusers' attention dispatcher, so setting a backend changes nothing in it"
        return "no-effect", message, f"To run the kernel through torch's SDPA function, {way}."

    def _slots(self, model: Any) -> tuple[list[_Slot], int]:
        """Where the backend goes, and how many layers that reaches."""
        if isinstance(model, State):
            return [_Slot(model, sdpa.ATTRIBUTE, sdpa.sync)], 0
        layers = targets.layers(model)
        count = layers.passing + layers.silent
        slots = [_Slot(holder, "_attention_backend") for holder in layers.holders] if count else []
        if layers.silent:
            slots += [_Slot(entry, scope.DISPATCH, scope.sync) for entry in targets.entries(model)]
        # transformers has no other way in, and a text encoder is here only because it was named.
        if self.patch or layers.by_config or (self.patch_if_needed and (layers.direct or not slots)):
            slots += [_Slot(entry, scope.SDPA, scope.sync) for entry in targets.entries(model)]
            count += layers.direct
        return slots, count

    def _fill(self, model: Any, slots: list[_Slot]) -> None:
        if not slots:
            return
        # Where nothing has imported diffusers' dispatcher, it need not be installed.
        routed = (
            (binding.DISPATCH in sys.modules and all(backend.dispatched for backend in self.backends))
            or any(slot.name != sdpa.ATTRIBUTE for slot in slots)
            or not all(kernels.has_caller(backend.name) for backend in self.backends)
        )
        values = [self._mark(model, backend, routed=routed) for backend in self.backends]
        for slot in slots:
            self.changes.set(slot.holder, slot.name, values[0], slot.sync)
            self.switches.append(_Switch(weakref.ref(slot.holder), slot.name, values))

    def _mark(self, model: Any, backend: Backend, *, routed: bool) -> Any:
        if backend.name == "native":
            return routing.native() if routed else marks.Mark()
        assumed = backend.gpu.arch if backend.gpu and backend.gpu.assumed else None
        fresh = routing.marked(backend.name, assumed) if routed else marks.marked(backend.name, assumed)
        known, key = _marks.setdefault(model, {}), (backend.name, assumed, routed)
        if key not in known or not known[key]._kerneldoctor.calls_like(fresh._kerneldoctor):
            known[key] = fresh
        self.changes.set(known[key]._kerneldoctor, "tally", self.tallies[backend.name])
        return known[key]

    def _clear(self, model: Any) -> int:
        """Back to native attention. Returns how many layers that holds for. It must work with a broken diffusers."""
        if isinstance(model, State):
            self.changes.set(model, sdpa.ATTRIBUTE, None, sdpa.sync)
            return 0
        layers, native = targets.layers(model), None
        with contextlib.suppress(KernelDoctorError, AttributeError):
            # With no backend of its own a layer follows the process-wide one, which is not ours to change.
            if (layers.holders or layers.silent) and not dispatcher.default_is_native():
                native = dispatcher.member("native")
        for holder in layers.holders:
            if holder._attention_backend is not native:
                inherits = native is None and hasattr(type(holder), "_attention_backend")
                self.changes.set(holder, "_attention_backend", ABSENT if inherits else native)
        for entry in targets.entries(model):
            self.changes.set(entry, scope.SDPA, ABSENT, scope.sync)
            self.changes.set(entry, scope.DISPATCH, ABSENT, scope.sync)
            if native is not None and layers.silent:
                with contextlib.suppress(KernelDoctorError):
                    self.changes.set(entry, scope.DISPATCH, routing.native(), scope.sync)
        return layers.passing + layers.silent


def _switch(switches: list[_Switch], tallies: list[Tally], middle: bool) -> None:
    for reference, name, values in switches:
        holder = reference()
        held = getattr(holder, name, None)
        guard = getattr(held, "_kerneldoctor", None)
        if held is values[not middle] and (guard is None or guard.tally in tallies):  # else a later apply() owns it
            setattr(holder, name, values[middle])
