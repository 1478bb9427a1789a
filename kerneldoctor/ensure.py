"""`ensure_backend()`: scan once, then take the first of the named backends that works, installing it where allowed."""

from __future__ import annotations

import functools
import importlib
import logging
import os
import sys
import threading
from collections.abc import Sequence

from kerneldoctor import catalogue
from kerneldoctor.backend import Backend
from kerneldoctor.catalogue.names import app_name, backend_name
from kerneldoctor.core import deadline, settings, storage
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import KernelDoctorError, is_the_apps, with_callbacks
from kerneldoctor.core.finding import USABLE, Finding, error, errors, note, unique, warning
from kerneldoctor.core.plan import Progress
from kerneldoctor.core.settings import InstallPolicy
from kerneldoctor.core.text import shorten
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
        from kerneldoctor.agreement import agree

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

        return agree(group, names, attempt, exact=exact, strict=strict)
    policy = InstallPolicy(
        settings.load(None, gpu, sources, find_links, no_index), settings.install_limit(install), progress
    )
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
        return [builds.remembered(self.machine.env, name, failure), *found] if failure else found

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
        if as_best:  # their imports are tested at `.apply()`, so that an app's start stays quick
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
    packages = {spec.name for spec in map(catalogue.package_of, names) if spec}
    return packages | {word.replace("_", "-") for word in words}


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
    why = shorten(reason.message, _LONGEST_REASON).rstrip(".")
    log.warning("Using native attention instead of %s: %s. Run: %s", " or ".join(words), why, command)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # the thread that held it does not exist in the child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
