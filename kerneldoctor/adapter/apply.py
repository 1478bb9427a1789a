"""Applies a backend to all of a target's models, or to none of them."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.adapter import binding, schedule, targets
from kerneldoctor.adapter.changes import Changes
from kerneldoctor.adapter.patch import Config, Patch, Policy
from kerneldoctor.adapter.report import Report
from kerneldoctor.adapter.schedule import Schedule
from kerneldoctor.attention import marks, plans, sdpa
from kerneldoctor.attention.call import Call
from kerneldoctor.attention.context import State, local
from kerneldoctor.attention.counters import Counters, Setup, backend_of, log
from kerneldoctor.core import errors
from kerneldoctor.core.errors import KernelDoctorError, bad_input
from kerneldoctor.core.finding import Finding, error, warning
from kerneldoctor.core.text import shorten

if TYPE_CHECKING:
    from kerneldoctor.backend import Backend

_NEW_PLAN = "Install that kernel and apply the backend that the plan was saved from, or save a new plan here."
_AGAIN = "Apply the backend again, after that change."
observers: list[Callable[[list[Any]], None]] = []  # `run` steps aside from the models that an app switches itself


class Reach(NamedTuple):
    """What an application reached when it was made. An app may since have replaced a part of it."""

    backend: str
    pipeline: weakref.ref[Any] | None
    patches: Mapping[str, Patch]
    schedule: Schedule | None

    def findings(self) -> list[Finding]:
        """An error for each model that has lost it altogether, and a warning for one that has in part."""
        pipeline = self.pipeline() if self.pipeline else None
        standing = {name: patch for name, patch in self.patches.items() if patch.in_force}
        found = []
        for name, patch in standing.items():
            model, present = patch.model(), targets.unwrap(getattr(pipeline, name, None))
            if present is not None and present is not model:
                message = f"{name} was replaced by a model that {self.backend} was not applied to"
                found.append(error("no-effect", message, _AGAIN))
            elif model is not None and (reached := patch.reached()) < patch.layers:
                lost = f"{patch.layers - reached} of {patch.layers} attention layers of {name}"
                message = f"{self.backend} is gone from {lost}: their processors, or their backend, were replaced"
                fix = f"{_AGAIN} Processors that call torch's SDPA themselves need backend.patch_sdpa()."
                found.append((warning if reached else error)("no-effect", message, fix))
        if standing and pipeline is not None and self.schedule and not self.schedule.follows(pipeline):
            message = f"the step schedule is gone, since the scheduler was replaced; {self.backend} serves every step"
            found.append(error("no-effect", message, "Make the schedule again."))
        return found


class Options(NamedTuple):
    """The keywords of `Backend.apply`."""

    tune: bool | None = None
    verify: bool = True
    max_error: float = 0.1
    dense_steps: float = 0.2
    plan: str | os.PathLike[str] | None = None

    def config(self, backend: Backend) -> Config:
        """Raises TypeError or UsageError for an option that makes no sense."""
        tune, verify, max_error, dense_steps, path = self
        if tune not in (None, True, False):
            raise TypeError(f"tune is True, False or None, not {tune!r}")
        if verify not in (True, False):
            raise TypeError(f"verify is True or False, not {verify!r}")
        if type(max_error) is bool or not isinstance(max_error, (int, float)) or not max_error > 0:
            raise bad_input(f"max_error is a relative error above 0, not {max_error!r}")
        if not (
            (type(dense_steps) is int and dense_steps >= 0)
            or (isinstance(dense_steps, float) and 0 <= dense_steps <= 1)
        ):
            raise bad_input(f"dense_steps is a share from 0.0 to 1.0, or a whole number of steps, not {dense_steps!r}")
        plan = None if path is None else plans.load(os.fspath(path))
        rivals = None
        if tune or plan is not None or (tune is None and (backend.best or backend.name == "sparse")):
            rivals = tuple(name for name in backend.rivals if name != backend.name)
        assumed = backend.gpu.arch if backend.gpu and backend.gpu.assumed else None
        return Config(Setup(backend.name, assumed, rivals, verify, max_error, dense_steps, plan), backend.dispatched)


def to_models(
    backend: Backend,
    target: Any,
    components: Iterable[str] | None,
    options: Options,
    *,
    patch_sdpa: bool = False,
    shared: Counters | None = None,
) -> Report:
    """Switch a model, or a pipeline's denoisers. `patch_sdpa` also serves their own SDPA calls.

    `shared` is for `run`, which has one report, and no way to ask for the SDPA patch where a model needs it.
    """
    return _Application([backend], target, targets.models(target, components), options, patch_sdpa, shared).run()


def to_threads(backend: Backend, options: Options, shared: Counters) -> tuple[Any, Report]:
    """For `run`: the mark that serves every thread's SDPA calls, or None for native attention."""
    holder = State()  # that of no thread
    report = _Application([backend], None, {"": holder}, options, True, shared).run()
    return vars(holder).get(sdpa.ATTRIBUTE), report


def to_block(backend: Backend, options: Options) -> Report:
    """Serve every SDPA call on this thread."""
    return _Application([backend], None, {"": local.state}, options, patch_sdpa=True).run()


def by_step(
    ends: Backend,
    middle: Backend,
    pipeline: Any,
    first: int,
    last: int,
    components: Iterable[str] | None,
    patch_sdpa: bool,
) -> Report:
    """Use `ends` for the first and last steps of each run, and `middle` between them."""
    if not all(isinstance(count, int) and count >= 0 for count in (first, last)):
        raise bad_input(f"first and last count steps, so they cannot be {first!r} and {last!r}")
    models = targets.models(pipeline, components)
    schedule.scheduler_of(pipeline)
    return _Application([ends, middle], pipeline, models, Options(False, dense_steps=0), patch_sdpa).run((first, last))


class Attention:
    """A guarded function with the signature of torch's SDPA, which patches nothing. `report` counts its calls."""

    def __init__(self, backend: Backend, options: Options) -> None:
        config = options.config(backend)
        name, ok, findings = backend.name, backend.ok, [*backend.findings, *_unplanned(config.setup, backend.strict)]
        self._guard = None
        try:
            self._guard = marks.marked(config.setup)._kerneldoctor if config.has_guard else None
        except KernelDoctorError as exc:
            if backend.strict:
                raise
            log.warning("using native attention instead of %s: %s", name, exc.message)
            name, ok, findings = "native", False, [*findings, *exc.findings]
        self._new_report = functools.partial(Report, [name], ok, findings, {}, Changes(), plan=config.setup.plan)
        self.next_run(same_weights=False)

    def next_run(self, *, same_weights: bool) -> None:
        """Start a new report, and check every layer anew. With `same_weights`, a layer that went wrong stays exact."""
        counters = Counters()
        if self._guard:
            before, self._guard.memory = self._guard.memory, self._guard.new_memory(counters)
            if same_weights:
                self._guard.memory.verifier.wrong = before.verifier.wrong
                counters.keep_blame(before.counters)
        self.report = self._new_report(counters)

    def __call__(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        """Tensors are (..., heads, tokens, head size)."""
        call = Call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        out = self.by_kernel(call)
        return sdpa.unpatched(call) if out is None else out

    def by_kernel(self, call: Call) -> Any:
        """The same, but None where no kernel serves the call: for an app that has attention of its own."""
        return sdpa.attend(self._guard, call) if self._guard else None

    def at_step(self, step: int, steps: int) -> None:
        """For `sparse`: which step of a run comes next, counting from 0."""
        if self._guard:
            self._guard.at_step(step, steps)


def _unplanned(setup: Setup, strict: bool) -> list[Finding]:
    """For each kernel that the plan names and that is no candidate here. Raises them if `strict`."""
    named = dict.fromkeys(backend_of(kernel) for _, kernels in setup.plan or () for kernel in kernels)
    found = [
        warning("package-missing", f"the plan names {shorten(name, 40)}, which this backend cannot use here", _NEW_PLAN)
        for name in named
        if name not in ("native", setup.name, *(setup.rivals or ()))
    ]
    if found and strict:
        raise KernelDoctorError.of(finding._replace(severity="error") for finding in found)
    return found


class _Application:
    def __init__(
        self,
        backends: Sequence[Backend],
        target: Any,
        models: Mapping[str, Any],
        options: Options,
        patch_sdpa: bool,
        shared: Counters | None = None,
    ) -> None:
        self.backends, self.target, self.models = backends, target, models
        self.strict = any(backend.strict for backend in backends)
        if_needed = bool(shared) or any(backend.best or catalogue.is_ours(backend.name) for backend in backends)
        configs = [options.config(backend) for backend in backends]
        self.policy = Policy(configs, patch_sdpa, if_needed, shared or Counters())
        for observer in () if shared else observers:
            observer(list(models.values()))
        self.changes = Changes()
        self.patches = {name: Patch(name, model, self.policy) for name, model in models.items()}

    def run(self, steps: tuple[int, int] | None = None) -> Report:
        earlier = [finding for backend in self.backends for finding in backend.findings]
        setup = self.policy.configs[0].setup
        if setup.name == "sparse" and schedule.has_scheduler(self.target):
            steps = steps or (0, 0)
        try:
            found = _unplanned(setup, self.strict) + self._set_all()
            planned = None
            if steps:
                planned = schedule.Schedule(self.patches.values(), self.policy, *steps, self.changes)
                planned.attach(self.target)
        except Exception as exc:  # this walks through diffusers' objects, and whatever they raise means a fallback
            self.changes.undo()
            if errors.is_the_apps(exc):
                raise
            failure = exc if isinstance(exc, KernelDoctorError) else binding.drift(f"{type(exc).__name__}: {exc}")
            if self.strict:
                raise failure from exc.__cause__ if failure is exc else exc
            return self._fall_back(failure, earlier)
        for finding in found:
            log.warning("%s", finding.message)
        ok = all(backend.ok for backend in self.backends)
        layers = {name: patch.layers for name, patch in self.patches.items() if self.target is not None}
        losses = Reach(self.backends[0].name, self._pipeline(), self.patches, planned)
        names = [backend.name for backend in self.backends]
        return Report(
            names, ok, earlier + found, layers, self.changes, self.policy.counters, losses.findings, setup.plan
        )

    def _pipeline(self) -> weakref.ref[Any] | None:
        if targets.is_pipeline(self.target) and hasattr(self.target, "__weakref__"):
            return weakref.ref(self.target)
        return None

    def _fall_back(self, failure: KernelDoctorError, earlier: list[Finding]) -> Report:
        log.warning("using native attention instead of %s: %s", self.backends[0].name, failure.message)
        for patch in self.patches.values():
            # The finding already says that it is not as expected.
            with contextlib.suppress(AttributeError, TypeError):
                patch.clear(self.changes)
        return Report(
            ["native"], False, [*earlier, *failure.findings], dict.fromkeys(self.models, 0), self.changes, Counters()
        )

    def _set_all(self) -> list[Finding]:
        """Raises if the backend would reach nothing; else returns a warning for each model that it does not reach."""
        if not any(config.has_guard for config in self.policy.configs):
            for patch in self.patches.values():
                patch.clear(self.changes)
            return []
        missed, unsure = [], []
        for name, patch in self.patches.items():
            model = self.models[name]
            if not patch.put(self.changes):
                missed.append(name)
            elif not patch.layers and not isinstance(model, State):
                message = f"no layer of {name} was seen to call torch.nn.functional.scaled_dot_product_attention"
                fix = "Run it, and see whether report.kernel_calls grows."
                if targets.implementation(model) not in (None, "sdpa"):
                    fix = 'Load it with attn_implementation="sdpa", if transformers offers that for this model.'
                unsure.append(warning("no-effect", message, fix).about(stage="run"))
        if len(missed) == len(self.models):
            nothing = error("no-effect", "the pipeline has no loaded denoiser", "Name a model with components=[...].")
            raise KernelDoctorError.of([error(*self._no_effect(name)) for name in missed] or [nothing])
        return [warning(*self._no_effect(name)) for name in missed] + unsure

    def _no_effect(self, name: str) -> tuple[str, str, str]:
        way = "pass patch_sdpa=True" if len(self.backends) > 1 else "call backend.patch_sdpa() on it"
        message = f"{name} does not use diffusers' attention dispatcher, so setting a backend changes nothing in it"
        return "no-effect", message, f"To run the kernel through torch's SDPA function, {way}."
