"""Puts backends into one model, and keeps them there when its attention processors are replaced."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kerneldoctor.adapter import binding, dispatcher, routing, scope, targets
from kerneldoctor.adapter.changes import ABSENT, Changes, Sync, around
from kerneldoctor.attention import kernels, marks, sdpa
from kerneldoctor.attention.context import State
from kerneldoctor.attention.counters import Counters, Setup
from kerneldoctor.core.errors import KernelDoctorError

_BACKEND = "_attention_backend"


class Config(NamedTuple):
    """What a mark is made from."""

    setup: Setup
    dispatched: bool  # it was judged for diffusers' dispatcher

    @property
    def has_guard(self) -> bool:
        """Plain native attention has none."""
        return self.setup.name != "native" or bool(self.setup.rivals)


class Policy(NamedTuple):
    """What one application asks of each of its models."""

    configs: Sequence[Config]  # one; or for a step schedule, that of the ends and that of the middle
    patch_sdpa: bool  # serve the model's own SDPA calls
    patch_if_needed: bool  # the same, where the dispatcher does not reach every layer
    counters: Counters


class _Slot(NamedTuple):
    """An attribute that holds a backend."""

    holder: Any
    name: str
    sync: Sync | None = None


class _Record:
    """What is known of a model between applications."""

    def __init__(self) -> None:
        # A compiled model recompiles for each new mark, so applying a backend to it again uses the same one.
        self.marks: dict[tuple[Config, bool], Any] = {}
        self.patch: Patch | None = None  # the one in force
        self.layers: weakref.WeakSet[Any] = weakref.WeakSet()  # those that have a processor
        self.replaced: weakref.WeakSet[Any] = weakref.WeakSet()  # those that got another under a patch
        self.late = Changes()  # what was done for them

    def hand_over(self) -> None:
        """Hand the new processors over to the patch that is now in force."""
        self.late.undo()
        self.late = Changes()
        if self.patch:
            for layer in list(self.replaced):
                self.patch.follow(layer)


_records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()


class Patch:
    """One application's hold on one model. It must not keep the model in memory."""

    def __init__(self, name: str, model: Any, policy: Policy) -> None:
        self.name, self.model = name, weakref.ref(model)
        self.layers = 0  # how many it reached
        self._policy = policy
        self._record = _records.setdefault(model, _Record())
        self._values: list[Any] = []  # a mark for each config
        self._routed = False
        self._phase = 0  # which of them is in its slots
        self._filled: dict[tuple[int, str], weakref.ref[Any]] = {}

    @property
    def in_force(self) -> bool:
        """Not once it is undone, or another has been applied."""
        return self._record.patch is self

    def put(self, changes: Changes) -> bool:
        """Switch the model. False if it has no place for a backend."""
        model: Any = self.model()
        if isinstance(model, State):
            return self._put_slots(model, [_Slot(model, sdpa.ATTRIBUTE, sdpa.sync)], changes)
        layers = targets.layers(model)
        slots = self._dispatcher_slots(model, layers)
        self.layers = layers.passing + layers.silent
        # transformers has no other way in, and a text encoder is here only because it was named.
        if self._needs_sdpa(layers) or (self._policy.patch_if_needed and not slots):
            slots += _scopes(model, scope.SDPA)
            self.layers += layers.direct
        if not slots:
            return False
        changes.set(self._record, "patch", self, _Record.hand_over)
        for module in model.modules():
            if hasattr(type(module), "set_processor"):
                around(type(module), "set_processor", _set_processor)
                self._record.layers.add(module)
        return self._put_slots(model, slots, changes)

    def _dispatcher_slots(self, model: Any, layers: targets.Layers) -> list[_Slot]:
        slots = [_Slot(holder, _BACKEND) for holder in layers.holders] if layers.passing or layers.silent else []
        return slots + _scopes(model, scope.DISPATCH) if layers.silent else slots

    def _needs_sdpa(self, layers: targets.Layers) -> bool:
        return self._policy.patch_sdpa or layers.by_config or (self._policy.patch_if_needed and layers.direct > 0)

    def _put_slots(self, model: Any, slots: list[_Slot], changes: Changes) -> bool:
        configs = self._policy.configs
        # Where nothing has imported diffusers' dispatcher, it need not be installed.
        self._routed = (
            (binding.DISPATCH in sys.modules and all(config.dispatched for config in configs))
            or any(slot.name != sdpa.ATTRIBUTE for slot in slots)
            or not all(kernels.has_caller(config.setup.name) for config in configs)
        )
        self._values = [self._mark(config, changes) for config in configs]
        # An earlier report knows nothing of these processors, and undoing it must clear them all the same.
        for layer in list(self._record.replaced):
            self.follow(layer)
        self._fill([slot for slot in slots if (id(slot.holder), slot.name) not in self._filled], changes)
        return True

    def _mark(self, config: Config, changes: Changes) -> Any:
        if not config.has_guard:
            return routing.native() if self._routed else marks.Mark()
        fresh = routing.marked(config.setup) if self._routed else marks.marked(config.setup)
        known, key = self._record.marks, (config, self._routed)
        if key not in known or not known[key]._kerneldoctor.calls_like(fresh._kerneldoctor):
            known[key] = fresh
        guard = known[key]._kerneldoctor
        changes.set(guard, "memory", guard.new_memory(self._policy.counters, self.name, self.model()))
        return known[key]

    def _fill(self, slots: list[_Slot], changes: Changes) -> None:
        for slot in slots:
            changes.set(slot.holder, slot.name, self._values[self._phase], slot.sync)
            self._filled[id(slot.holder), slot.name] = weakref.ref(slot.holder)

    def holds(self, holder: Any, name: str) -> bool:
        """Is one of its marks in this slot?"""
        return any(getattr(holder, name, None) is value for value in self._values)

    def follow(self, layer: Any) -> None:
        """Reach a layer's new processor too. Where that fails, `reached` shows it."""
        if not self._values:
            return
        model, layers = self.model(), targets.layers(layer)
        slots = self._dispatcher_slots(model, layers) if self._routed else []
        if self._needs_sdpa(layers):
            slots += _scopes(model, scope.SDPA)
        with contextlib.suppress(AttributeError, TypeError):
            self._fill([slot for slot in slots if not self.holds(slot.holder, slot.name)], self._record.late)

    def guards(self) -> list[Any]:
        """Those of its marks."""
        return [guard for value in self._values if (guard := getattr(value, "_kerneldoctor", None))]

    def at_step(self, step: int, steps: int, *, middle: bool) -> None:
        """Tell its guards which step comes next. Under a step schedule, put in the mark for that step."""
        if not self.in_force:
            return
        for guard in self.guards():
            guard.at_step(step, steps)
        if len(self._values) < 2:
            return
        self._phase = int(middle)
        for (_, name), reference in self._filled.items():
            holder = reference()
            if self.holds(holder, name):
                setattr(holder, name, self._values[middle])

    def reached(self) -> int:
        """How many layers it reaches now."""
        model = self.model()
        layers = targets.layers(model, counts=lambda holder: self.holds(holder, _BACKEND))
        silent = layers.silent if self.holds(model, scope.DISPATCH) else 0
        return layers.passing + silent + (layers.direct if self.holds(model, scope.SDPA) else 0)

    def clear(self, changes: Changes) -> None:
        """Back to native attention. It must work with a broken diffusers."""
        model: Any = self.model()
        if isinstance(model, State):
            changes.set(model, sdpa.ATTRIBUTE, None, sdpa.sync)
            return
        changes.set(self._record, "patch", None, _Record.hand_over)
        layers, native = targets.layers(model), None
        with contextlib.suppress(KernelDoctorError, AttributeError):
            # With no backend of its own a layer follows the process-wide one, which is not ours to change.
            if (layers.holders or layers.silent) and not dispatcher.default_is_native():
                native = dispatcher.member("native")
        for holder in layers.holders:
            if holder._attention_backend is not native:
                inherits = native is None and hasattr(type(holder), _BACKEND)
                changes.set(holder, _BACKEND, ABSENT if inherits else native)
        for entry in targets.entries(model):
            changes.set(entry, scope.SDPA, ABSENT, scope.sync)
            changes.set(entry, scope.DISPATCH, ABSENT, scope.sync)
            if native is not None and layers.silent:
                with contextlib.suppress(KernelDoctorError):
                    changes.set(entry, scope.DISPATCH, routing.native(), scope.sync)
        self.layers = layers.passing + layers.silent


def _scopes(model: Any, name: str) -> list[_Slot]:
    return [_Slot(entry, name, scope.sync) for entry in targets.entries(model)]


def _chosen_by_app(processor: Any) -> bool:
    backend = getattr(processor, _BACKEND, None)
    return backend is not None and backend != "native" and getattr(backend, "_kerneldoctor", None) is None


def _set_processor(method: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """`set_attn_processor()`, `load_ip_adapter()` and `fuse_qkv_projections()` all end here."""
    before = getattr(layer, "processor", None)
    result = method(layer, *args, **kwargs)
    for record in list(_records.values()):
        if _chosen_by_app(before) or _chosen_by_app(layer.processor):
            record.replaced.discard(layer)
        elif record.patch and layer in record.layers:
            record.replaced.add(layer)
            record.patch.follow(layer)
    return result
