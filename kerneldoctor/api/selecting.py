"""The full path of `ensure_backend()`: judge each backend in turn, installing where the gate allows."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Sequence

from kerneldoctor import advice, catalogue, ready, settings, storage
from kerneldoctor.api.activating import activate
from kerneldoctor.api.common import resolve
from kerneldoctor.api.unattended import make_ready
from kerneldoctor.backend import Backend
from kerneldoctor.catalogue.names import backend_name
from kerneldoctor.errors import KernelDoctorError
from kerneldoctor.installer.recovery import recover
from kerneldoctor.model.environment import Environment
from kerneldoctor.model.finding import Finding, error, errors, unique, warning
from kerneldoctor.model.gpu import Hardware
from kerneldoctor.probe import interpreter
from kerneldoctor.probe.dispatcher import probe_dispatcher
from kerneldoctor.probe.gpus import probe_gpus
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.site import Site
from kerneldoctor.rules.backends import verdict
from kerneldoctor.text import shorten
from kerneldoctor.trial import memory

log = logging.getLogger("kerneldoctor")
_turn = threading.RLock()


def _after_fork() -> None:
    global _turn
    _turn = threading.RLock()  # the thread that held it does not exist in the child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _known_names(typed: Sequence[str]) -> list[str]:
    """Raises UsageError, which is a ValueError."""
    installed = probe_dispatcher(Site(interpreter.running().path)).names
    return [backend_name(word, installed) for word in typed]


def _fall_back(typed: Sequence[str], findings: list[Finding], *, strict: bool) -> Backend:
    if strict:
        raise KernelDoctorError.of(findings)
    reasons = "; ".join(f.message + (f" (fix: {f.fix})" if f.fix else "") for f in unique(errors(findings)))
    log.warning("Using native attention instead of %s: %s", " or ".join(typed), reasons)
    return Backend("native", False, unique(findings))


def select(typed: Sequence[str], options: settings.Settings, key: str, *, strict: bool) -> Backend:
    names = _known_names(typed)
    findings: list[Finding] = []
    with _turn:
        try:
            if backend := _first_working(names, options, probe_gpus(options.gpu), key, findings):
                backend.strict = strict
                return backend
        except KernelDoctorError as exc:
            findings += exc.findings
        except Exception as exc:  # an app must start even where kerneldoctor itself trips
            log.debug("ensure_backend() failed", exc_info=True)
            findings.append(error("unknown", f"kerneldoctor failed: {type(exc).__name__}: {shorten(str(exc))}"))
    return _fall_back(typed, findings, strict=strict)


def _first_working(
    names: Sequence[str], options: settings.Settings, hardware: Hardware, key: str, findings: list[Finding]
) -> Backend | None:
    value = os.environ.get("KERNELDOCTOR_INSTALL", "")
    if (gate := settings.install_gate(value)) is None:
        message = f"KERNELDOCTOR_INSTALL={shorten(value, 40)!r} is not a known value, so nothing is installed"
        findings.append(warning("bad-input", message, "Set it to auto, 1 or 0."))
        log.warning("%s", message)
    python = interpreter.running()
    # Would the same files give the same answer with no work at all?
    repeatable = gate is not None and bool(key) and not hardware.driver_fault
    try:
        settled = recover(python)
    except KernelDoctorError as exc:  # no reason to give up a backend that works
        settled = [exc.finding._replace(severity="warning")]
    # `auto` may stand for any package, but only by a stored bench.
    benched = "auto" in names and os.path.exists(storage.data_path(memory.BENCH))
    focus = None if benched else {spec.name for name in names if (spec := catalogue.package_of(name))}
    machine = Machine(python, hardware, focus)
    for typed in names:
        (name,) = resolve(machine.env, [typed])
        machine, faults = make_ready(machine, name, options, "off" if typed == "auto" else gate or "off")
        env = machine.env
        if not errors(faults):
            passed_over = [
                finding._replace(severity="note") if finding in errors(findings) else finding for finding in findings
            ]
            backend = Backend(name, True, unique([*faults, *passed_over, *settled]), gpu=env.gpu)
            try:
                _activate(env, backend)
            except KernelDoctorError as exc:
                faults = list(exc.findings)
            else:
                if repeatable and name not in env.dispatcher.hub and not (settled or env.interrupted_install):
                    ready.remember(key, machine.site.watch, name, env.gpu, list(backend.findings))
                log.info("Using the %s attention backend", name)
                return backend
        findings += faults
        repeatable &= verdict(env, name).status == "unsupported"
    findings += settled
    return None


def _activate(env: Environment, backend: Backend) -> None:
    name = backend.name
    if name not in env.dispatcher.hub:
        activate(backend)
        return
    from kerneldoctor.hub.load import load
    from kerneldoctor.hub.local import locate

    located = locate(env.dispatcher.hub[name], env, thorough=True)
    if not located.builds:
        found = located.findings or [error("hub-tampered", f"{env.dispatcher.hub[name].repo} has just vanished")]
        raise KernelDoctorError.of(f._replace(fix=f.fix or advice.install(env, name)) for f in found)
    load(name, [(build.repo, build.folder) for build in located.builds])
