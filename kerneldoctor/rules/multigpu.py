"""Several GPUs at once. A rule judges one GPU; `per_gpu` asks it about each, and combines the answers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from kerneldoctor.core.environment import Environment, Gpu
from kerneldoctor.core.finding import Finding, Status, Verdict, unique

T = TypeVar("T")
P = ParamSpec("P")

# What no install fixes comes first, unless the question is what is wrong.
WORST_FIRST: tuple[Status, ...] = ("unsupported", "broken", "untrusted", "missing", "unknown", "ready")
FAULT_FIRST: tuple[Status, ...] = ("broken", "unsupported", "untrusted", "missing", "unknown", "ready")
# Where a finding with one of these codes depends on the GPU, its rule names that GPU.
_NAME_THEIR_GPU = (
    "gpu-unsupported",
    "wrong-vendor",
    "torch-cpu-only",
    "torch-lacks-arch",
    "cuda-mismatch",
    "arch-missing",
    "unknown",
    "advice",
)


def per_gpu(
    combine: Callable[[Sequence[tuple[Gpu, T]]], T],
) -> Callable[[Callable[Concatenate[Environment, P], T]], Callable[Concatenate[Environment, P], T]]:
    """Lets a rule for one GPU take an environment with several. `combine` makes one answer of theirs."""

    def decorate(rule: Callable[Concatenate[Environment, P], T]) -> Callable[Concatenate[Environment, P], T]:
        @functools.wraps(rule)
        def for_all(env: Environment, /, *args: P.args, **kwargs: P.kwargs) -> T:
            if not env.several_gpus:
                return rule(env, *args, **kwargs)
            return combine([(gpu, rule(env.on(gpu), *args, **kwargs)) for gpu in env.hardware.gpus])

        return for_all

    return decorate


def first(by_gpu: Sequence[tuple[Gpu, Finding | None]]) -> Finding | None:
    """The first fault that any GPU has."""
    return next((finding for _, finding in by_gpu if finding), None)


def same(by_gpu: Sequence[tuple[Gpu, T | None]]) -> T | None:
    """`common`, for `per_gpu`."""
    return common(answer for _, answer in by_gpu)


def union(by_gpu: Sequence[tuple[Gpu, list[T]]]) -> list[T]:
    """Each item once. The oldest GPU comes first: its kernels are the likeliest to run on them all."""
    oldest_first = sorted(by_gpu, key=lambda pair: pair[0].sm)
    return list(dict.fromkeys(item for _, items in oldest_first for item in items))


def findings(by_gpu: Sequence[tuple[Gpu, Sequence[Finding]]]) -> list[Finding]:
    """Each once. One that holds for only some of the GPUs says for which."""
    holds_for: dict[tuple[str, str], dict[Gpu, None]] = {}
    kept: dict[tuple[str, str], Finding] = {}
    for gpu, found in by_gpu:
        for finding in found:
            holds_for.setdefault(finding.identity, {})[gpu] = None
            earlier = kept.setdefault(finding.identity, finding)
            if finding.severity == "error" != earlier.severity:
                kept[finding.identity] = finding
    merged = []
    for identity, finding in kept.items():
        gpus = holds_for[identity]
        if len(gpus) == len(by_gpu) or finding.code in _NAME_THEIR_GPU:
            merged.append(finding)
        else:
            merged.append(finding._replace(message=f"on the {labels(gpus)}: {finding.message}"))
    return merged


def verdict(by_gpu: Sequence[tuple[Gpu, Verdict]], order: Sequence[Status] = WORST_FIRST) -> Verdict:
    """One backend on all of these GPUs: the worst status, led by the findings that gave it."""
    ranked = sorted(by_gpu, key=lambda pair: order.index(pair[1].status))
    worst = ranked[0][1]
    rows = []
    for gpu, judged in ranked:
        # To install it does not help, where one of the GPUs cannot run it.
        beside_the_point = worst.status == "unsupported" and judged.status in ("missing", "untrusted")
        rows.append((gpu, () if beside_the_point else judged.findings))
    found = sorted(findings(rows), key=lambda finding: finding.severity != "error")
    read = worst.status == "ready" and any(judged.evidence == "files" for _, judged in by_gpu)
    return Verdict(worst.name, worst.status, unique(found), "files" if read else worst.evidence)


def labels(gpus: Iterable[Gpu]) -> str:
    """As a message names them."""
    *others, last = (gpu.label for gpu in gpus)
    return f"{', '.join(others)} and {last}" if others else last


def label(env: Environment) -> str:
    """The GPU that decides, or all of those that were listed."""
    return labels(one.gpu for one in env.each_gpu() if one.gpu)


def common(answers: Iterable[T | None]) -> T | None:
    """The answer, if it is the same for every GPU."""
    distinct = set(answers)
    return distinct.pop() if len(distinct) == 1 else None


def shared_out(env: Environment) -> Environment:
    """The same, where no kernel need serve a GPU that cannot run it."""
    return env._replace(hardware=env.hardware._replace(shared_out=True)) if env.several_gpus else env
