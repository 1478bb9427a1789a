"""`ensure_backend(group=)`: the ranks of a job take one backend, since different ones would hang it or disagree."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any

from kerneldoctor import catalogue
from kerneldoctor.backend import Backend
from kerneldoctor.core.errors import CallbackRaised, KernelDoctorError, UsageError, bad_input
from kerneldoctor.core.finding import Finding, error, errors, note, unique

log = logging.getLogger("kerneldoctor")
Ensure = Callable[[str, bool], Backend]  # this rank's answer for one name, and whether it may install; or it raises


def agree(group: Any, names: Sequence[str], attempt: Ensure, *, exact: bool, strict: bool) -> Backend:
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
    reasons = "; ".join(finding.message for finding in unique(ranks.findings))
    log.warning("Using native attention instead of %s: %s", " or ".join(words), reasons)
    return Backend("native", False, unique(ranks.findings))


class _Ranks:
    def __init__(self, group: Any, attempt: Ensure) -> None:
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
            named = ", ".join(str(self._numbers[place]) for place in places[:8])
            more = f" and {len(places) - 8} more" if len(places) > 8 else ""
            self.findings.append(error(code, f"{name} does not work on rank {named}{more}: {message}", fix))


def _load(backend: Backend) -> None:
    """Import it now. A rank that failed to in `.apply()` would fall back alone."""
    from kerneldoctor.attention import kernels

    if backend.name != "native" and kernels.has_caller(backend.name):
        kernels.load(backend.name)
