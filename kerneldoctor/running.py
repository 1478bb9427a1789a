"""Inside a program under `kerneldoctor run`, from its import of torch: serves its threads, then its pipelines."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kerneldoctor.adapter import apply, binding, dispatcher, targets
from kerneldoctor.adapter.changes import Changes, around
from kerneldoctor.adapter.report import Report
from kerneldoctor.attention import plans, sdpa
from kerneldoctor.attention.context import State
from kerneldoctor.attention.counters import Counters, log
from kerneldoctor.backend import Backend
from kerneldoctor.core.errors import KernelDoctorError, is_the_apps
from kerneldoctor.core.finding import Finding, error, unique
from kerneldoctor.core.text import shorten

_OWN_CHOICE = "the program chose its own attention backend"


class _Undecided:
    """The mark of every thread until the first call. By then the program has set CUDA_VISIBLE_DEVICES."""

    def __init__(self, decide: Callable[[], None]) -> None:
        self._decide = decide

    @property
    def _kerneldoctor(self) -> Any:
        if torch.compiler.is_compiling():
            return None
        self._decide()
        mark = State._kerneldoctor_sdpa
        return None if mark is self else getattr(mark, "_kerneldoctor", None)


class _Call:
    """Stands for a pipeline class's `__call__`. It acts on the lookup, so it leaves no frame in a traceback."""

    def __init__(self, method: Any, before: Callable[[Any], None]) -> None:
        self._method, self._before = method, before

    def __get__(self, pipeline: Any, kind: type | None = None) -> Any:
        if pipeline is not None and not torch.compiler.is_dynamo_compiling():
            self._before(pipeline)
        return self._method.__get__(pipeline, kind)


class Run:
    """`options` are the command's. `after_import(name, function)` calls the function with that module."""

    def __init__(self, options: dict[str, Any], after_import: Callable[[str, Callable[[Any], None]], None]) -> None:
        self._asked = dict(options)
        self._names, self._save_plan = self._asked.pop("backends") or ["best"], self._asked.pop("save_plan")
        self._options = apply.Options(plan=self._asked.pop("plan"))
        self._lock = threading.RLock()
        self._backend: Backend | None = None
        self._pid: int | None = None  # of the process that chose it
        self._counters, self._findings = Counters(), list[Finding]()
        self._counters.on_selection = self._save  # at once, since SIGTERM and forked workers skip the exit handlers
        self._mark: Any = _Undecided(self._decide)  # that of every thread; None once a pipeline is built
        self._served: weakref.WeakKeyDictionary[Any, Report] = weakref.WeakKeyDictionary()
        self._chosen: weakref.WeakSet[Any] = weakref.WeakSet()  # modules for which the program chose
        self._pauses, self._busy, self._has_own = 0, False, False
        # The program's own log, which may be its output, stays as it is.
        self._handler = logging.StreamHandler(sys.__stderr__)
        self._handler.setFormatter(logging.Formatter("kerneldoctor: %(message)s"))
        self._handler.setLevel(logging.WARNING)
        log.addHandler(self._handler)
        log.propagate = False
        apply.observers.append(self._own_apply)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))
        self._serve_threads()
        for name, hook in {
            "diffusers.pipelines.pipeline_utils": lambda module: self._watch(module.DiffusionPipeline),
            "diffusers.modular_pipelines.modular_pipeline": lambda module: self._watch(module.ModularPipeline),
            "diffusers.models.modeling_utils": lambda module: self._watch_choices(module.ModelMixin),
            "diffusers.models.attention": lambda module: self._watch_choices(module.AttentionModuleMixin),
            binding.DISPATCH: self._watch_dispatcher,
            # Nothing can be chosen while code is traced.
            "torch._dynamo.callback": lambda module: module.on_compile_start(lambda *_: self._decide()),
        }.items():
            after_import(name, self._safely()(hook))

    @contextlib.contextmanager
    def _safely(self) -> Iterator[None]:
        """No failure of ours stops the program."""
        try:
            yield
        except Exception as exc:
            if is_the_apps(exc):
                raise
            failure = error("unknown", f"kerneldoctor failed: {type(exc).__name__}: {shorten(str(exc))}")
            self._counters.add(exc.finding if isinstance(exc, KernelDoctorError) else failure)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock, self._safely():
            busy, self._busy = self._busy, True
            try:
                yield
            finally:
                self._busy = busy

    def _ensure(self) -> Backend:
        if self._backend is None:
            from kerneldoctor.ensure import ensure_backend

            self._pid = os.getpid()
            try:
                self._backend = ensure_backend(*self._names, **self._asked)
            except Exception as exc:
                self._backend = None if is_the_apps(exc) else Backend("native", False)
                raise
            self._findings += self._backend.findings
        return self._backend

    # Until a pipeline is built.

    def _serve_threads(self) -> None:
        State._kerneldoctor_sdpa = None if self._pauses else self._mark
        sdpa.sync(State)

    def _decide(self) -> None:
        with self._lock:
            if self._busy or self._pauses or not isinstance(self._mark, _Undecided):
                return
            mark = None
            with self._working():
                mark, report = apply.to_threads(self._ensure(), self._options, self._counters)
                self._findings += report.findings
            self._mark = self._mark and mark
            self._serve_threads()

    def _leave_threads(self) -> None:
        with self._lock:
            self._mark = None
            self._serve_threads()

    # Pipelines.

    def _watch(self, base: Any) -> None:
        """`__new__` meets every subclass, also one that is copied, unpickled or has a constructor of its own."""

        def new(kind: Any, *args: Any, **kwargs: Any) -> Any:
            with self._safely():
                self._leave_threads()
                home = next((each for each in kind.__mro__ if "__call__" in vars(each)), None)
                method = home and vars(home)["__call__"]
                if home and hasattr(method, "__get__") and not isinstance(method, _Call):
                    home.__call__ = _Call(method, self._serve)
            return object.__new__(kind)

        base.__new__ = staticmethod(new)

    def _serve(self, pipeline: Any) -> None:
        with self._working():
            if self._pauses:
                return
            models = {name: model for name, model in targets.models(pipeline, None).items() if self._is_free(model)}
            if models:
                report = apply.to_models(self._ensure(), pipeline, list(models), self._options, shared=self._counters)
                self._served.update(dict.fromkeys(models.values(), report))
                self._findings = list(unique([*self._findings, *report.findings]))

    def _release(self) -> None:
        """The next call of a pipeline applies the backend again."""
        for report in reversed(list(self._served.values())):
            report.undo()
        self._served.clear()

    # The program's own choice wins.

    def _is_free(self, model: Any) -> bool:
        """Neither served already, nor given a backend by the program."""
        if model in self._served:
            return False
        named = [holder._attention_backend for holder in targets.layers(model).holders]
        own = any(each is not None and getattr(each, "_kerneldoctor", None) is None for each in named)
        own = own or any(module in self._chosen for module in model.modules())
        own = own or (binding.DISPATCH in sys.modules and not dispatcher.default_is_native())
        self._has_own |= own
        return not own

    def _choose(self, models: list[Any]) -> None:
        with self._working():
            self._leave_threads()
            self._release()
            self._chosen.update(models)
            self._has_own = True

    def _watch_choices(self, kind: type) -> None:
        def choose(method: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
            with self._working():
                self._release()
            result = method(model, *args, **kwargs)  # a program may go on without a backend that is refused
            self._choose([model])
            return result

        def reset(method: Callable[..., Any], model: Any) -> Any:
            with self._working():
                self._release()
                self._chosen.difference_update(model.modules())
            return method(model)

        around(kind, "set_attention_backend", choose)
        around(kind, "reset_attention_backend", reset)

    def _watch_dispatcher(self, module: Any) -> None:
        original = module.attention_backend

        @functools.wraps(original)
        @contextlib.contextmanager
        def attention_backend(*args: Any, **kwargs: Any) -> Iterator[None]:
            with original(*args, **kwargs):
                self.stop()
                try:
                    yield
                finally:
                    self._pause(-1)

        module.attention_backend = attention_backend
        if os.environ.get("DIFFUSERS_ATTN_BACKEND"):
            self.stop()

    def _own_apply(self, models: list[Any]) -> None:
        log.removeHandler(self._handler)
        log.propagate = True
        if any(isinstance(model, State) for model in models):
            self.stop()
        else:
            self._choose(models)

    def stop(self, _module: object = None) -> None:
        """Leave all attention to the program."""
        self._pause(1)

    def _pause(self, step: int) -> None:
        with self._working():
            self._pauses, self._has_own = self._pauses + step, True
            self._release()
            self._serve_threads()

    def _save(self) -> None:
        if self._save_plan:
            with self._safely():
                followed = None if self._options.plan is None else plans.load(self._options.plan)
                plans.save(self._save_plan, list(self._counters.selections.values()), followed)

    def finish(self, is_main: bool) -> str:
        """The report, or nothing for a worker that had no attention calls of its own."""
        if not is_main and self._pid != os.getpid():
            return ""
        backend = self._backend or Backend("native")
        report = Report([backend.name], backend.ok, self._findings, {}, Changes(), self._counters)
        if self._save_plan and not os.path.exists(self._save_plan):
            self._save()  # which says why there is none
        if not report.kernel_calls and not report.native_calls:
            why = "no pipeline was called, and no SDPA call came before one was built (workers are not counted here)"
            if self._backend:
                why = "no call reached a kernel" if backend.name != "native" else "no other kernel can be used here"
            return f"nothing was served, since {_OWN_CHOICE if self._has_own else why}"
        return "\n".join([" or ".join(self._names), str(report), *[f"Elsewhere {_OWN_CHOICE}."] * self._has_own])
