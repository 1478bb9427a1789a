"""`ensure_backend()`: scan once, then take the first of the named backends that works, installing it where allowed."""

from __future__ import annotations

import functools
import importlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from kerneldoctor import catalogue
from kerneldoctor.backend import Backend
from kerneldoctor.catalogue.names import app_name, backend_name
from kerneldoctor.core import deadline, settings, storage
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import (
    CallbackRaised,
    KernelDoctorError,
    UsageError,
    bad_input,
    is_the_apps,
    with_callbacks,
)
from kerneldoctor.core.finding import USABLE, Finding, error, errors, note, unique, warning
from kerneldoctor.core.plan import Progress
from kerneldoctor.core.settings import InstallPolicy
from kerneldoctor.core.text import listing, shorten
from kerneldoctor.installer.journal import recover
from kerneldoctor.probe import interpreter, results
from kerneldoctor.probe.app import CallingApp
from kerneldoctor.probe.gpus import probe_gpus
from kerneldoctor.probe.machine import probe_dispatcher
from kerneldoctor.probe.site import Site
from kerneldoctor.rules import apps, best, builds, fixes
from kerneldoctor.rules.status import attn_implementation, verdict
from kerneldoctor.scan import backend_names, scan_python
from kerneldoctor.selftest import imports

log = logging.getLogger("kerneldoctor")
_Attempt = Callable[[str, bool], Backend]  # a rank's answer for one name, and whether it may install; or it raises
_LONGEST_REASON = 140  # characters in the log; the findings hold all of it
_lock = threading.RLock()  # one thread at a time, so that a kernel is installed once


@with_callbacks
def ensure_backend(
    *backends: str,
    exact: bool = False,
    strict: bool = False,
    sources: settings.Many = None,
    find_links: settings.Many = None,
    no_index: bool = False,
    gpu: settings.Gpus = None,
    app: str | None = None,
    install: bool | str | None = None,
    progress: Progress | None = None,
    group: object = None,
) -> Backend:
    """The first of these backends that can work here, installing it as far as KERNELDOCTOR_INSTALL allows.

    With no argument, "auto"; "best" may install, and may be an 8-bit kernel unless `exact` is set. Falls back to
    native, with the reasons in `.findings`. Raises ValueError for an unknown backend or app, and otherwise only
    with `strict`, which raises KernelDoctorError instead of falling back.

    `install` narrows the variable: False installs nothing, and "auto" replaces nothing. `progress` is called with
    a file's name, the bytes so far and their total; what it raises ends the call. With `group`, a torch.distributed
    process group, every rank gets the first that works on all of them.
    """
    names = backends or ("auto",)
    if group is not None:

        def attempt(name: str, may_install: bool) -> Backend:
            return ensure_backend(
                name,
                exact=exact,
                strict=True,
                sources=sources,
                find_links=find_links,
                no_index=no_index,
                gpu=gpu,
                app=app,
                install=install if may_install else False,
                progress=progress,
            )

        return _agree(group, names, attempt, exact=exact, strict=strict)
    options = settings.load(None, gpu, sources, find_links, no_index)
    policy = InstallPolicy(options, settings.install_limit(install), progress)
    _check_names(names, app)
    words = [str(name).strip().lower() for name in names]
    search = _Search(policy, exact=exact)
    with deadline.deadline(), _lock:
        try:
            search.scan(words, app)
            backend = search.first_working(words)
            if backend:
                backend.strict = strict
                return backend
        except KernelDoctorError as exc:
            search.findings += exc.findings
        except Exception as exc:  # an app must start even where kerneldoctor itself fails
            if is_the_apps(exc):
                raise
            log.debug("ensure_backend() failed", exc_info=True)
            search.findings.append(error("unknown", f"kerneldoctor failed: {type(exc).__name__}: {shorten(str(exc))}"))
    if strict:
        raise KernelDoctorError.of(search.findings)
    _log_fallback(search.env, words, errors(search.findings)[0])
    return Backend("native", False, unique(search.findings))


def _check_names(typed: Sequence[str], app: str | None) -> None:
    """Raises UsageError, which is a ValueError."""
    try:
        installed = probe_dispatcher(Site(interpreter.running().path)).names
    except Exception:  # as in a bundle that lacks the catalogue; the scan meets it too, and reports it
        return
    for word in typed:
        backend_name(word, installed)
    if app is not None:
        app_name(app)


class _Search:
    """One call's search for a backend. `findings` collects why those that were skipped do not work."""

    def __init__(self, policy: InstallPolicy, *, exact: bool) -> None:
        self.policy, self.exact = policy, exact
        self.findings: list[Finding] = []
        self.env: Environment | None = None  # as first scanned; None if that failed

    def scan(self, words: Sequence[str], app: str | None) -> None:
        caller, hardware = CallingApp.of(app, in_process=True), probe_gpus(self.policy.options.gpu)
        value = os.environ.get("KERNELDOCTOR_INSTALL", "")
        gate = settings.install_gate(value)
        if gate is None:
            message = f"KERNELDOCTOR_INSTALL={shorten(value, 40)!r} is not a known value, so nothing is installed"
            self.findings.append(warning("bad-input", message, "Set it to auto, 1 or 0."))
            log.warning("%s", message)
        allowed = settings.narrower(gate or "off", self.policy.gate)
        self.policy = self.policy._replace(gate=allowed, narrowed=allowed != (gate or "off"))
        python = interpreter.running()
        try:
            self.recovered = recover(python)
        except KernelDoctorError as exc:  # no reason to give up a backend that works
            self.recovered = [exc.finding._replace(severity="warning")]
        self.machine = scan_python(python, hardware, caller, _packages_to_read(words), self.policy.options)
        self.env = self.machine.env

    def first_working(self, words: Sequence[str]) -> Backend | None:
        for place, word in enumerate(words, 1):
            if word == "best":
                name, found = self._best()
                if name != "native" or place == len(words):
                    return self._backend(name, found, as_best=True)
            else:
                (name,) = backend_names(self.machine.env, [word])
                found = self._prepare(name, self.policy._replace(gate="off") if word == "auto" else self.policy)
                # A failure at `.apply()` would be too late for the next name to get its turn.
                if not errors(found) and set(words[place:]) - {"native", "sdpa"}:
                    found = self._test_import(name, found)
                if not errors(found):
                    return self._backend(name, found)
            self.findings += found
        self.findings += self.recovered
        return None

    def _best(self) -> tuple[str, list[Finding]]:
        env, tried = self.machine.env, {}
        policy = self.policy._replace(no_legacy=not best.takes_legacy(env))

        def obtain(name: str) -> list[Finding]:
            found = self._prepare(name, policy)
            # At `.apply()` a failure would be too late for the next kernel's turn, and a crash would kill the app.
            tried[name] = found if errors(found) else self._test_import(name, found)
            return tried[name]

        pick = best.first_available(env, obtain, exact=self.exact, first=best.first_ready(env, exact=self.exact))
        faster = best.measured(self.machine.env, pick.backend, exact=self.exact)
        if faster and not errors(obtain(faster.backend)):
            return faster.backend, [*tried[faster.backend], note("advice", faster.why), *pick.findings]
        if pick.backend != "native":
            return pick.backend, [*tried[pick.backend], *pick.findings]
        faults = errors(verdict(env, "native").findings)
        if faults:
            raise KernelDoctorError.of(faults)
        # Silence is for a machine on which nothing could be done about it.
        fixable = [finding for finding in pick.findings if finding.fix]
        if fixable and env.gpu:
            _log_fallback(env, ["best"], fixable[0])
        return "native", [note("advice", pick.why), *pick.findings]

    def _prepare(self, name: str, policy: InstallPolicy) -> list[Finding]:
        """Install it if need be, and make it usable in this process. It is, unless a finding is an error."""
        if self.exact and not getattr(catalogue.backends().get(name), "exact", False):
            return [error("call-unsupported", f"{name} is {best.precision(name)}, and exact=True rules that out")]
        judged = verdict(self.machine.env, name)
        found = list(judged.findings)
        if judged.status not in (*USABLE, "unsupported") and catalogue.package_of(name):
            from kerneldoctor.installer.pipeline import run_in_app

            self.machine, found = run_in_app(self.machine, name, policy)
        if not errors(found):
            try:
                _activate(self.machine.env, name)
            except KernelDoctorError as exc:
                found = list(exc.findings)
                self._test_import(name, found)  # so that a start which imports less gives the same answer
        return found

    def _test_import(self, name: str, found: list[Finding]) -> list[Finding]:
        """These findings, led by the failure if its package cannot be imported."""
        spec = catalogue.package_of(name)
        if spec is None or (not errors(found) and sys.modules.get(spec.modules[0])):
            return found
        failure = imports.try_import(self.machine, name).failure
        if failure is None:
            return found
        env = self.machine.env
        # Now it is stored, so tuning's candidates leave this kernel out without another test.
        self.machine = self.machine.with_env(results.with_results(env, self.machine.site))
        return [builds.remembered(env, name, failure), *found]

    def _backend(self, name: str, found: list[Finding], *, as_best: bool = False) -> Backend:
        env = self.machine.env
        skipped = [f._replace(severity="note") if f.severity == "error" else f for f in self.findings]
        backend = Backend(
            name,
            findings=unique([*found, *skipped, *self.recovered]),
            gpu=env.gpu,
            best=as_best,
            dispatched=apps.dispatches(env),
            attn_implementation=attn_implementation(env, name),
        )
        if env.app.name == "transformers" and name != "native" and backend.attn_implementation == "sdpa":
            message = f'transformers has no name for {name}, so attn_implementation is "sdpa"'
            unnamed = note("advice", message, f"To run {name}, call backend.apply() on the model or its pipeline.")
            backend.findings += (unnamed,)
            log.log(logging.WARNING if env.app.option else logging.INFO, "%s. %s", unnamed.message, unnamed.fix)
        if as_best or name == "sparse":  # their imports are tested at `.apply()`, so that an app's start stays quick
            backend.find_rivals = functools.partial(imports.candidates, self.machine, exact=self.exact)
        for finding in fixes.damaged_stores(env):
            log.warning("%s. %s", finding.message, finding.fix)
        log.info("Using the %s attention backend", name)
        return backend


def _packages_to_read(words: Sequence[str]) -> set[str] | None:
    """The kernel packages that these names may stand for, in any app and beside any diffusers. None means all."""
    # `auto` may stand for any package, but only by a stored bench.
    if "best" in words or ("auto" in words and os.path.exists(storage.data_path(results.BENCH))):
        return None
    words = [word.replace("-", "_") for word in words]
    names = [name for word in words for name in (word, f"_{word}", *catalogue.aliases().get(word, ()))]
    if "sparse" in names:  # any kernel may serve its dense calls
        return None
    return {*catalogue.package_names(names), *(word.replace("_", "-") for word in words)}


def _activate(env: Environment, name: str) -> None:
    """Load a Hub kernel, or tell a diffusers that is already imported about a package. A later import finds it."""
    importlib.invalidate_caches()  # it may have been installed since this process began
    package = catalogue.package_of(name)
    if name in env.dispatcher.hub:
        imports.load_hub_kernel(env, name)
    elif package and apps.dispatches(env) and "diffusers" in sys.modules:
        from kerneldoctor.adapter import binding

        torch = sys.modules.get("torch")
        real_gpu = env.gpu is not None and not env.gpu.assumed
        # Then `.apply()` binds it, by which time the app has done its forking.
        would_wake_cuda = package.wakes_cuda and real_gpu and not (torch and torch.cuda.is_initialized())
        if binding.DISPATCH in sys.modules and not would_wake_cuda:
            binding.bind(name)
        else:
            binding.notice(package)


def _log_fallback(env: Environment | None, words: Sequence[str], reason: Finding) -> None:
    """One line with one command: the fix if that is one, or else the check that tells the rest."""
    command = fixes.own(env, "check", *(word for word in words if word != "best")) if env else "kerneldoctor check"
    if reason.command and "****" not in reason.fix:
        command = reason.fix
    why = shorten(reason.message, _LONGEST_REASON)
    log.warning("Using native attention instead of %s: %s. Run: %s", " or ".join(words), why.removesuffix("."), command)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # the thread that held it does not exist in the child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


# With `group`, the ranks of a job take one backend, since different ones would hang it or disagree.


def _agree(group: Any, names: Sequence[str], attempt: _Attempt, *, exact: bool, strict: bool) -> Backend:
    """The first that works on every rank, else native. Every rank must call this, and all return or all raise."""
    ranks = _Ranks(group, attempt)
    words = [str(name).strip().lower() for name in names]
    if len(set(ranks.gather((tuple(words), exact)))) > 1:
        raise bad_input("the ranks of the group ask for different backends; all must make the same call")
    for place, word in enumerate(words, 1):
        backend = ranks.first_for(word)
        if backend and (word != "best" or backend.name != "native" or place == len(words)):
            skipped = [finding._replace(severity="note") for finding in ranks.findings]
            backend.findings = unique([*backend.findings, *skipped])
            backend.strict = strict
            return backend
    if strict:
        raise KernelDoctorError.of(ranks.findings)
    _log_fallback(None, words, (errors(ranks.findings) or ranks.findings)[0])
    return Backend("native", False, unique(ranks.findings))


class _Ranks:
    def __init__(self, group: Any, attempt: _Attempt) -> None:
        distributed: Any = sys.modules.get("torch.distributed")
        if not isinstance(group, getattr(distributed, "ProcessGroup", ())):
            raise bad_input(f"group must be a torch.distributed process group of this rank, not {type(group).__name__}")
        self._group, self._distributed, self._attempt = group, distributed, attempt
        self._numbers: list[int] = distributed.get_process_group_ranks(group)
        self._own: Backend | None = None  # this rank's last answer
        self.findings: list[Finding] = []  # why names were skipped; the same on every rank

    def gather(self, value: Any) -> list[Any]:
        values = [None] * len(self._numbers)
        with sys.modules["torch"].inference_mode(False):  # gloo writes from a thread of its own
            self._distributed.all_gather_object(values, value, self._group)
        return values

    def first_for(self, word: str) -> Backend | None:
        """`best` and `auto` may mean another backend on each rank. Then each of those is tried on all."""
        backend, picks = self._try(word, may_install=True)
        if word not in ("best", "auto"):
            return backend
        candidates = self.gather(self._own.rivals if self._own else ())
        shared = tuple(name for name in candidates[0] if all(name in theirs for theirs in candidates))
        if backend is None:
            # A kernel that all have, and that none put first, still beats native attention.
            spare = [name for name in shared if catalogue.package_of(name)]
            for name in dict.fromkeys([*(pick for pick in picks if pick != "native"), *spare, "native"]):
                backend, _ = self._try(name, may_install=word == "best")
                if backend:
                    break
        if backend and word == "best":
            backend.best, backend.find_rivals = True, functools.partial(tuple, shared)
        return backend

    def _try(self, name: str, *, may_install: bool) -> tuple[Backend | None, list[str]]:
        """This rank's backend if all have the same, and the names of those that any rank has."""
        self._own, misused, fault = None, False, None
        try:
            backend = self._attempt(name, may_install)
            _load(backend)
            self._own = backend
        except KernelDoctorError as exc:
            misused, fault = isinstance(exc, UsageError), tuple((errors(exc.findings) or [exc.finding])[0])
        except CallbackRaised as carrier:  # the others must not wait for this rank
            refusal = error("bad-input", f"the app's progress= raised {type(carrier.raised).__name__}")
            self.gather((None, True, tuple(refusal)))
            raise
        answers = self.gather((self._own and self._own.name, misused, fault))
        refusals = {rank: fault for rank, (_, misused, fault) in zip(self._numbers, answers, strict=True) if misused}
        if refusals:
            rank, (_, _, message, fix) = next(iter(refusals.items()))
            raise bad_input(message if len(refusals) == len(answers) else f"on rank {rank}: {message}", fix)
        self._note(name, [fault for *_, fault in answers])
        picks = list(dict.fromkeys(pick for pick, *_ in answers))
        if len(picks) > 1 and None not in picks:
            self.findings.append(note("advice", f"{name} stands for {' and '.join(picks)} on different ranks"))
        return self._own if len(picks) == 1 else None, [pick for pick in picks if pick]

    def _note(self, name: str, faults: list[Any]) -> None:
        by_code: dict[str, list[int]] = {}
        for place, fault in enumerate(faults):
            if fault:
                by_code.setdefault(fault[0], []).append(place)
        for code, places in by_code.items():
            _, _, message, fix = faults[places[0]]
            named = listing(str(self._numbers[place]) for place in places)
            self.findings.append(error(code, f"{name} does not work on rank {named}: {message}", fix))


def _load(backend: Backend) -> None:
    """Import it now. A rank that failed to in `.apply()` would fall back alone."""
    from kerneldoctor.attention import kernels

    if backend.name != "native" and kernels.has_caller(backend.name):
        kernels.load(backend.name)
