"""`explain`: the cause behind a pasted error or environment report."""

from __future__ import annotations

import re
from itertools import islice
from typing import Any, NamedTuple

from kerneldoctor.catalogue.names import app_name, assumed_hardware
from kerneldoctor.core import settings
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.finding import Finding, note
from kerneldoctor.core.settings import StrPath
from kerneldoctor.core.text import conceal
from kerneldoctor.explainer.case import Case
from kerneldoctor.explainer.causes import causes, out_of_memory
from kerneldoctor.explainer.environment import TextFacts, gather
from kerneldoctor.explainer.fixes import for_any_kernel, next_command, to_native
from kerneldoctor.explainer.reports import find_saved
from kerneldoctor.explainer.runtime import why_not_full
from kerneldoctor.explainer.text import Text, clean, decode, read_file
from kerneldoctor.rules import apps, fixes

_ADDRESSES = 200


class _Answer(NamedTuple):
    ok: bool  # a cause is named
    findings: tuple[Finding, ...]  # the root cause first; with no cause, one `unknown` note
    environment: Environment  # the facts that were used


class ExplainReport(_Answer):
    """What `explain` made of a text. It unpacks to `ok`, `findings` and `environment`."""

    @property
    def next(self) -> tuple[str, ...] | None:
        """The kerneldoctor command that fixes the first finding."""
        return next_command(self.environment, self.findings[0])

    def _asdict(self) -> dict[str, Any]:
        return {**super()._asdict(), "next": self.next}


def explain(
    text: str | bytes,
    *,
    local: bool = False,
    python: StrPath | None = None,
    gpu: settings.Gpus = None,
    app: str | None = None,
) -> ExplainReport:
    """Name the cause in a traceback, log or bug report.

    The facts come from the text, unless `local` or `python` says that it is about this machine.
    `gpu` and `app` replace those of either. Raises UsageError for binary input and for more than 32 MiB.
    """
    gpu = settings.gpu_list(gpu)
    decoded = decode(text)
    saved = find_saved(decoded)
    cleaned = clean(saved.rest if saved else decoded)
    if saved is None:  # it may have been escaped, or wrapped
        saved = find_saved(cleaned, last_try=True)
        cleaned = saved.rest if saved else cleaned
    for address in islice(re.finditer(r"https?://[^\s'\"<>()]{1,500}(?<![,:.])", cleaned), _ADDRESSES):
        conceal(address[0], listed=True)  # a cause may quote pip, and pip the index
    searchable = Text(cleaned)
    if local or python is not None:
        facts = TextFacts(_this_machine(python, gpu, app))
    else:
        facts = TextFacts(saved.env, wanted=saved.named) if saved else gather(searchable)
        if gpu is not None:
            assumed = assumed_hardware(gpu)
            hardware = facts.env.hardware._replace(gpus=assumed.gpus, fleet=assumed.fleet)
            facts = facts._replace(env=facts.env._replace(hardware=hardware))
        if app is not None:
            facts = facts._replace(env=apps.as_named(facts.env, app_name(app)), app_known=True)
    cases = [Case(searchable, facts._replace(env=env, app_given=app is not None)) for env in facts.env.each_gpu()]
    findings = causes(cases)
    if not findings:
        return ExplainReport(False, (_no_cause(cases[0]),), facts.env)
    return ExplainReport(True, findings, facts.env)


def explain_file(
    path: StrPath,
    *,
    local: bool = False,
    python: StrPath | None = None,
    gpu: settings.Gpus = None,
    app: str | None = None,
) -> ExplainReport:
    """`explain` for a file, or for standard input when `path` is "-"."""
    return explain(read_file(path), local=local, python=python, gpu=gpu, app=app)


def _this_machine(python: StrPath | None, gpu: str | None, app: str | None) -> Environment:
    from kerneldoctor.scan import scan

    return scan(settings.load(python=python, gpu=gpu), app).env


def _no_cause(case: Case) -> Finding:
    why = next(filter(None, map(why_not_full, case.text.find("out of memory"))), None)
    if why:
        fix = f"Update the GPU's driver, and on Windows enlarge the page file. If a kernel is on: {to_native(case)}"
        return note("unknown", f"no cause recognised, but the GPU's memory is not full: {why}", fix)
    if out_of_memory(case):
        message = "no cause recognised: running out of memory is not a fault of a kernel's installation"
        return note("unknown", message, "Use a smaller size or batch, or offload the model.")
    package = case.named_kernel() if case.facts.reported is None else None
    if package:
        message = f"no cause recognised, but the text names {package}"
        return note("unknown", message, for_any_kernel(case, package))
    if case.facts.complete:
        return note("unknown", "no cause recognised, in the text or in the environment")
    if not case.text.flat:
        return note("unknown", "the text is empty", "Errors go to standard error; capture it with 2>&1.")
    check = fixes.own(case.env, "check", "--json")
    return note("unknown", "no cause recognised", f"Give the whole traceback, with the output of `{check}`.")
