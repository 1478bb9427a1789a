"""`ensure_backend()`. This file is the quick path, and imports as little as it can."""

from __future__ import annotations

import sys

from kerneldoctor.backend import Backend
from kerneldoctor.errors import UsageError
from kerneldoctor.probe.gpus import probe_gpus
from kerneldoctor.system import settings
from kerneldoctor.workflow import ready


def ensure_backend(
    *backends: str,
    exact: bool = False,
    strict: bool = False,
    sources: settings.Many = None,
    find_links: settings.Many = None,
    no_index: bool = False,
    gpu: str | None = None,
    app: str | None = None,
) -> Backend:
    """The first of these backends that can work here, installing it as far as KERNELDOCTOR_INSTALL allows.

    With no argument, "auto"; "best" may install, and may be an 8-bit kernel unless `exact` is set. Falls back to
    native, with the reasons in `.findings`. Raises ValueError for an unknown backend or app, and otherwise only
    with `strict`, which raises KernelDoctorError instead of falling back.
    """
    names = backends or ("auto",)
    best = any(str(name).strip().lower() == "best" for name in names)
    options = settings.load(None, gpu, sources, find_links, no_index)
    try:
        key = ready.key(names, exact, app, probe_gpus(None) if options.gpu is None else options.gpu)
    except UsageError:  # a malformed variable, which the full path meets too, and reports
        key = ""
    backend = ready.recall(key)
    if backend:
        backend.strict, backend.best = strict, best
        if "diffusers" not in sys.modules:
            return backend
        from kerneldoctor.workflow.activating import still_works

        if still_works(backend):
            return backend
    from kerneldoctor.workflow.selecting import select

    backend = select(names, options, app, key, strict=strict, exact=exact)
    backend.best = best
    return backend
