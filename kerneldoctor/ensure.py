"""`ensure_backend()`. This file is the quick path, and imports as little as it can."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING

from kerneldoctor.backend import Backend
from kerneldoctor.core import settings
from kerneldoctor.core.errors import UsageError, with_callbacks
from kerneldoctor.probe.gpus import probe_gpus
from kerneldoctor.workflow import ready

if TYPE_CHECKING:
    from kerneldoctor.core.plan import Progress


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
        from kerneldoctor.workflow.agreeing import agree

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
    options = settings.load(None, gpu, sources, find_links, no_index)
    limit = settings.install_limit(install)
    try:
        key = ready.key(names, exact, app, probe_gpus(None) if options.gpu is None else options.gpu)
    except UsageError:  # a malformed variable, which the full path meets too, and reports
        key = ""
    backend = ready.recall(key)
    if backend:
        backend.strict = strict
        _add_rivals(backend, options.gpu, app, exact)
        if "diffusers" not in sys.modules:
            return backend
        from kerneldoctor.workflow.activating import still_works

        if still_works(backend):
            return backend
    from kerneldoctor.core import deadline
    from kerneldoctor.workflow.selecting import select
    from kerneldoctor.workflow.unattended import Terms

    with deadline.deadline():
        backend = select(names, Terms(options, limit, progress), app, key, strict=strict, exact=exact)
    _add_rivals(backend, options.gpu, app, exact)
    return backend


def _add_rivals(backend: Backend, gpu: str | None, app: str | None, exact: bool) -> None:
    if backend.best:
        backend.find_rivals = functools.partial(_rivals, gpu, app, exact)


def _rivals(gpu: str | None, app: str | None, exact: bool) -> tuple[str, ...]:
    """Not before `.apply()`, so that an app's start stays quick."""
    from kerneldoctor.workflow.rivals import ready_rivals

    return ready_rivals(gpu, app, exact)
