"""The full path of `ensure_backend()`: judge each backend in turn, installing where the gate allows."""

from __future__ import annotations

import itertools
import logging
import os
import sys
import threading
from collections.abc import Sequence

from kerneldoctor import catalogue
from kerneldoctor.backend import Backend
from kerneldoctor.catalogue.names import app_name, backend_name
from kerneldoctor.core import settings, storage
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import KernelDoctorError, is_the_apps
from kerneldoctor.core.finding import Finding, error, errors, note, unique, warning
from kerneldoctor.core.text import shorten
from kerneldoctor.hub.local import verified_builds
from kerneldoctor.installer.journal import recover
from kerneldoctor.probe import interpreter
from kerneldoctor.probe.app import CallingApp
from kerneldoctor.probe.gpus import probe_gpus
from kerneldoctor.probe.machine import probe_dispatcher
from kerneldoctor.probe.site import Site
from kerneldoctor.rules import apps, best, builds, fixes, ranking
from kerneldoctor.rules.status import attn_implementation, verdict
from kerneldoctor.scan import backend_names, scan_python
from kerneldoctor.selftest import results
from kerneldoctor.selftest.verdicts import try_import
from kerneldoctor.workflow import ready
from kerneldoctor.workflow.activating import activate
from kerneldoctor.workflow.unattended import Terms, make_ready

log = logging.getLogger("kerneldoctor")
_turn = threading.RLock()


def _after_fork() -> None:
    global _turn
    _turn = threading.RLock()  # the thread that held it does not exist in the child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _check_names(typed: Sequence[str], app: str | None) -> None:
    """Raises UsageError, which is a ValueError."""
    try:
        installed = probe_dispatcher(Site(interpreter.running().path)).names
    except Exception:  # as in a bundle that lacks the catalogue; the search meets it too, and reports it
        return
    for word in typed:
        backend_name(word, installed)
    if app is not None:
        app_name(app)


def _with_fixes(findings: Sequence[Finding]) -> str:
    return "; ".join(f"{f.message} (fix: {f.fix})" if f.fix else f.message for f in unique(findings))


def _fall_back(typed: Sequence[str], findings: list[Finding], *, strict: bool) -> Backend:
    if strict:
        raise KernelDoctorError.of(findings)
    reasons = _with_fixes(errors(findings))
    log.warning("Using native attention instead of %s: %s", " or ".join(typed), reasons)
    return Backend("native", False, unique(findings))


def select(typed: Sequence[str], terms: Terms, app: str | None, key: str, *, strict: bool, exact: bool) -> Backend:
    """The first of these that works, else native. A ready answer is stored under `key`."""
    _check_names(typed, app)
    findings: list[Finding] = []
    with _turn:
        try:
            backend = _Search(typed, terms, CallingApp.of(app, in_process=True), key, findings, exact=exact).run()
            if backend:
                backend.strict = strict
                return backend
        except KernelDoctorError as exc:
            findings += exc.findings
        except Exception as exc:  # an app must start even where kerneldoctor itself trips
            if is_the_apps(exc):
                raise
            log.debug("ensure_backend() failed", exc_info=True)
            findings.append(error("unknown", f"kerneldoctor failed: {type(exc).__name__}: {shorten(str(exc))}"))
    return _fall_back(typed, findings, strict=strict)


def _packages(typed: Sequence[str]) -> set[str]:
    """Those that these names may stand for, in any app and beside any diffusers."""
    words = [word.replace("-", "_") for word in typed]
    names = [name for word in words for name in (word, f"_{word}", *catalogue.aliases().get(word, ()))]
    packages = {spec.name for spec in map(catalogue.package_of, names) if spec}
    return packages | {word.replace("_", "-") for word in words}


class _Search:
    """Looks for the first backend that works. `findings` collects why the others do not."""

    def __init__(
        self, typed: Sequence[str], terms: Terms, caller: CallingApp, key: str, findings: list[Finding], *, exact: bool
    ) -> None:
        self.names = names = [str(word).strip().lower() for word in typed]
        self.key, self.findings, self.exact = key, findings, exact
        hardware = probe_gpus(terms.options.gpu)
        value = os.environ.get("KERNELDOCTOR_INSTALL", "")
        gate = settings.install_gate(value)
        if gate is None:
            message = f"KERNELDOCTOR_INSTALL={shorten(value, 40)!r} is not a known value, so nothing is installed"
            findings.append(warning("bad-input", message, "Set it to auto, 1 or 0."))
            log.warning("%s", message)
        allowed = settings.narrower(gate or "off", terms.gate)
        self.terms = terms._replace(gate=allowed, narrowed=allowed != (gate or "off"))
        # Would the same files give the same answer with no work at all?
        self.repeatable = gate is not None and bool(key) and not hardware.driver_fault
        python = interpreter.running()
        try:
            self.settled = recover(python)
        except KernelDoctorError as exc:  # no reason to give up a backend that works
            self.settled = [exc.finding._replace(severity="warning")]
        # `auto` may stand for any package, but only by a stored bench.
        benched = "auto" in names and os.path.exists(storage.data_path(results.BENCH))
        focus = None if benched or "best" in names else _packages(names)
        self.machine = scan_python(python, hardware, caller, focus, terms.options)

    def run(self) -> Backend | None:
        for place, typed in enumerate(self.names, 1):
            if typed == "best":
                name, found = self._best()
                if name != "native" or place == len(self.names):
                    return self._chosen(name, found, as_best=True)
            else:
                (name,) = backend_names(self.machine.env, [typed])
                found = self._obtain(name, self.terms._replace(gate="off") if typed == "auto" else self.terms)
                # A failure at `.apply()` would be too late for the next name to get its turn.
                if not errors(found) and set(self.names[place:]) - {"native", "sdpa"}:
                    found = self._test_import(name, found)
                if not errors(found):
                    return self._chosen(name, found)
            self.findings += found
        self.findings += self.settled
        return None

    def _best(self) -> tuple[str, list[Finding]]:
        env, results = self.machine.env, {}
        terms = self.terms._replace(no_legacy=not best.takes_legacy(env))

        def obtain(name: str) -> list[Finding]:
            results[name] = found = self._obtain(name, terms)
            # At `.apply()` a failure would be too late for the next kernel's turn, and a crash would kill the app.
            if not errors(found):
                results[name] = self._test_import(name, found)
            return results[name]

        pick = best.first_available(env, obtain, exact=self.exact, first=best.first_ready(env, exact=self.exact))
        # A Hub kernel may become ready with no change to a file that is watched.
        higher = itertools.takewhile(lambda name: name != pick.backend, ranking.listed(env, exact=self.exact))
        self.repeatable &= not any(name in env.dispatcher.hub for name in higher)
        faster = best.measured(self.machine.env, pick.backend, exact=self.exact)
        if faster and not errors(obtain(faster.backend)):
            return faster.backend, [*results[faster.backend], note("advice", faster.why), *pick.findings]
        if pick.backend != "native":
            return pick.backend, [*results[pick.backend], *pick.findings]
        faults = errors(verdict(env, "native").findings)
        if faults:
            raise KernelDoctorError.of(faults)
        # Silence is for a machine on which nothing could be done about it.
        if any(finding.fix for finding in pick.findings) and env.gpu:
            log.warning("Using native attention: %s", _with_fixes(pick.findings))
        return "native", [note("advice", pick.why), *pick.findings]

    def _obtain(self, name: str, terms: Terms) -> list[Finding]:
        """Make it ready and usable in this process. It is, unless a finding is an error."""
        if self.exact and not getattr(catalogue.backends().get(name), "exact", False):
            return [error("call-unsupported", f"{name} is {best.precision(name)}, and exact=True rules that out")]
        self.machine, found = make_ready(self.machine, name, terms)
        env = self.machine.env
        if not errors(found):
            try:
                if name in env.dispatcher.hub:
                    load_verified(env, name)
                else:
                    activate(Backend(name, gpu=env.gpu, dispatched=apps.dispatches(env)))
            except KernelDoctorError as exc:
                found = list(exc.findings)
                self._test_import(name, found)  # so that a start which imports less gives the same answer
        if errors(found):
            self.repeatable &= verdict(env, name).status == "unsupported"
        return found

    def _test_import(self, name: str, found: list[Finding]) -> list[Finding]:
        """These findings, led by the failure if its package cannot be imported."""
        spec = catalogue.package_of(name)
        if spec is None or (not errors(found) and sys.modules.get(spec.modules[0])):
            return found
        failure = try_import(self.machine, name).failure
        if failure is None:
            return found
        self.repeatable = False
        return [builds.remembered(self.machine.env, name, failure), *found]

    def _chosen(self, name: str, found: list[Finding], *, as_best: bool = False) -> Backend:
        env = self.machine.env
        passed_over = [f._replace(severity="note") if f.severity == "error" else f for f in self.findings]
        backend = Backend(
            name,
            findings=unique([*found, *passed_over, *self.settled]),
            gpu=env.gpu,
            best=as_best,
            dispatched=apps.dispatches(env),
            attn_implementation=attn_implementation(env, name),
        )
        for finding in fixes.damaged_stores(env):
            self.repeatable = False  # it is said at every start
            log.warning("%s", _with_fixes([finding]))
        if self.repeatable and name not in env.dispatcher.hub and not (self.settled or env.interrupted_install):
            ready.remember(self.key, self.machine.site.watch, backend)
        log.info("Using the %s attention backend", name)
        return backend


def load_verified(env: Environment, name: str) -> object:
    """Hash a ready Hub kernel, and import it. Raises KernelDoctorError."""
    from kerneldoctor.hub.load import load

    folders = [(build.repo, build.folder) for build in verified_builds(env, name)]
    return load(name, folders, dispatched=apps.dispatches(env))
