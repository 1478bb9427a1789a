"""From a case to its causes: match the known errors, apply the rules of `check`, and rank what both found."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import zip_longest

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import Cure
from kerneldoctor.core.environment import App
from kerneldoctor.core.finding import CODES, Command, Finding, error, errors, note, unique
from kerneldoctor.core.versions import older
from kerneldoctor.explainer import binaries, data, fixes, imports, runtime, terms
from kerneldoctor.explainer.case import ATTENTION, CHECK, KITCHEN, NVIDIA_ONLY, Case, backend_of
from kerneldoctor.explainer.fixes import for_failed_python, reinstall, to_native
from kerneldoctor.explainer.terms import PLACEHOLDER, Clue, ErrorMatch, Weight
from kerneldoctor.rules import apps, builds
from kerneldoctor.rules.diagnosis import diagnose, general_findings
from kerneldoctor.rules.fixes import installs
from kerneldoctor.rules.machine import gpu_blocker
from kerneldoctor.rules.status import verdict

# For errors whose cause takes parsing or many branches. errors.json holds their patterns, and names these.
READERS: dict[str, Callable[[ErrorMatch], Iterator[Clue]]] = {
    "undefined_symbol": binaries.undefined_symbol,
    "missing_library": binaries.missing_library,
    "missing_cuda": binaries.missing_cuda,
    "missing_cudnn": binaries.missing_cudnn,
    "missing_module": imports.missing_module,
    "missing_name": imports.missing_name,
    "other_signature": imports.other_signature,
    "host_fault": imports.host_fault,
    "no_gpu_code": binaries.no_gpu_code,
    "kernels_conflict": binaries.kernels_conflict,
    "bad_flag": runtime.bad_flag,
    "kitchen_unavailable": runtime.kitchen_unavailable,
    "slow": runtime.slow,
    "false_out_of_memory": runtime.false_out_of_memory,
    "backend_not_usable": binaries.backend_not_usable,
}
_CODES = " ".join(CODES.values()).split()
# What a kernel does on a GPU that it was never made for. No reinstall fixes any of them.
_ON_FOREIGN_GPU = (
    *("package-missing", "package-too-old", "import-failed", "torch-mismatch", "cuda-mismatch"),
    *("arch-missing", "gpu-unsupported", "call-unsupported", "no-gpu"),
)
# What the rules conclude from something not being there. A paste shows only part of an environment.
_FROM_ABSENCE = ("no-gpu", "torch-missing", "package-missing", "dependency-missing", "triton-missing", "import-failed")
# The errors that follow when torch cannot use the GPU, by the reason.
_NO_CUDA = (
    "no-gpu torch-cpu-only torch-mismatch cuda-mismatch dependency-missing import-failed wrong-vendor gpu-unsupported "
    "call-unsupported dtype-unsupported triton-toolchain source-build hub-no-variant"
)
_FOLLOWS = {
    "torch-cpu-only": _NO_CUDA,
    "wrong-vendor": _NO_CUDA + " driver-too-old",
    "driver-too-old": "no-gpu driver-too-old import-failed",
    "torch-lacks-arch": "torch-lacks-arch arch-missing gpu-unsupported triton-toolchain",
}
_OUT_OF_MEMORY = ("out of memory", "outofmemoryerror", "cublas_status_alloc_failed", "allocation on device")
_MOST = 8
_OF_A_BUILD = (
    "gpu-unsupported",
    "head-dim-unsupported",
    "call-unsupported",
    "mask-unsupported",
    "wrong-output",
    "known-bad-build",
)
_OF_THE_GPU = ("gpu-unsupported", "wrong-vendor")
_WHICH_GPU = note(
    "unknown", "which of these GPUs the text is about is unknown, so each has its cause", "Name that one with --gpu."
)


def causes(cases: Sequence[Case]) -> tuple[Finding, ...]:
    """The root cause first. There is one case for each GPU; those whose facts support their cause are preferred."""
    answers, supported = [], []
    for case in cases:
        judged = rule_findings(case)
        found = for_failed_python(case, rank(case, read_clues(case), judged))
        answers.append(found)
        if found and found[0].code in (*_OF_THE_GPU, *(fault.code for fault in errors(judged))):
            supported.append(found)
    if len(answers) == 1:
        return answers[0]
    merged = unique(finding for row in zip_longest(*(supported or answers)) for finding in row if finding)
    roots = {found[0].identity for found in answers if found}
    return merged if supported or len(roots) < 2 else (*merged, _WHICH_GPU)


def read_clues(case: Case) -> list[Clue]:
    """Every cause that the text's errors point to."""
    validate()
    clues: list[Clue] = []
    for entry in data.errors().errors:
        for pattern in entry.patterns:
            clues += read_pattern(case, entry, pattern)
    clues += runtime.integrated_gpu(case, clues)
    return [_with_newer_build(case, _for_this_vendor(case, clue)) for clue in clues]


def read_pattern(case: Case, entry: data.KnownError, pattern: data.ErrorPattern) -> Iterator[Clue]:
    """The causes that the matches of one pattern point to."""
    for hit in case.text.find(pattern.match):
        seen = ErrorMatch(case, hit, {"detail": pattern.detail}, entry.terms)
        if entry.package:
            seen = seen.about(seen.value(entry.package) or None)
        if not seen.holds(entry.when):
            continue
        clues = list(seen.read(entry.readings))
        if entry.reader and not clues:
            clues = list(READERS[entry.reader](seen))
        yield from clues


def _for_this_vendor(case: Case, clue: Clue) -> Clue:
    code, package = clue.finding.code, clue.package
    if code == "driver-too-old" and case.cuda_is_foreign:
        message = f"{case.the_torch} looks for an NVIDIA GPU, and {case.the_gpu} is of another make"
        return clue._replace(finding=error("wrong-vendor", message, fixes.other_torch(case)), package=None)
    if not case.not_nvidia or package not in ATTENTION or code not in _ON_FOREIGN_GPU:
        return clue
    if package == KITCHEN and code.startswith("package-"):  # ComfyUI needs it on any machine
        return clue
    if case.vendor == "apple":
        message = f"{package} has no kernels for Apple's GPUs"
    elif package in NVIDIA_ONLY or "+cu" in (case.version(package) or ""):
        message = f"{case.named(package)} is made for NVIDIA GPUs, and {case.the_gpu} is of another make"
    else:
        return clue
    return clue._replace(finding=error("wrong-vendor", message, _without(case, package, code)))


def _with_newer_build(case: Case, clue: Clue) -> Clue:
    """Switching a kernel off is the last step, where a newer build may be the cure."""
    finding, package = clue.finding, clue.package
    if finding.code not in _OF_A_BUILD or package not in ATTENTION or not finding.fix.startswith(to_native(case)):
        return clue
    upgrade = reinstall(case, package, "known-bad-build")
    if not isinstance(upgrade, Command) or upgrade.verb != "install":
        return clue
    cure = _cure(case, clue)
    if cure:
        finding = finding._replace(message=f"{finding.message}; {cure.message}")
    old = older(case.version(package), builds.floor(case.env._replace(app=App()), backend_of(package) or "native"))
    if cure and cure.error:
        finding = finding._replace(fix=upgrade)
    elif cure or old or finding.code in ("wrong-output", "known-bad-build"):
        finding = finding._replace(fix=f"Take a newer build with `{upgrade}`. If that does not help: {finding.fix}")
    return clue._replace(finding=finding)


def _cure(case: Case, clue: Clue) -> Cure | None:
    words = case.text.flat[clue.at : clue.at + 32]
    cures = builds.cures(case.env, clue.package or "", case.version(clue.package) or "0")
    return next((cure for cure in cures if clue.finding.code in cure.codes and cure.error in words), None)


def _without(case: Case, package: str, code: str) -> str:
    if package == "xformers" and code != "package-missing":  # programs use it whenever it imports
        return fixes.remove(case, package)
    return fixes.to_native(case)


def rule_findings(case: Case) -> tuple[Finding, ...]:
    """The faults that the rules of `check` find in the facts, whatever the error is. Silence is not absence."""
    facts, env = case.facts, case.env
    if facts.complete:
        return diagnose(env, facts.wanted).findings
    if facts.reported is not None:
        return facts.reported
    installed = [backend_of(name) for name in case.kernels if name in catalogue.packages()]
    found = general_findings(env)
    # Many pastes come from programs that do not use diffusers' dispatcher, so its floors say nothing of them.
    diffusers = env.versions.get("diffusers") if apps.dispatches(env) else None
    dispatches = diffusers and not older(diffusers, catalogue.floor("diffusers"))
    if not dispatches:
        env = env._replace(
            dispatcher=env.dispatcher._replace(floors={}),
            versions={name: version for name, version in env.versions.items() if name != "diffusers"},
        )
        found = [finding for finding in found if finding.code != "torch-too-old"]
    for name in dict.fromkeys([*facts.wanted, *filter(None, installed)]):
        findings = [_with_fix(case, name, finding) for finding in verdict(env, name).findings]
        # That the GPU cannot run a package is no fault until somebody wants it.
        unasked = () if name in facts.wanted else ("gpu-unsupported", "wrong-vendor", "cuda-mismatch")
        of_dispatcher = () if dispatches else ("package-too-old", "api-drift")
        found += [finding for finding in findings if finding.code not in (*unasked, *of_dispatcher)]
    kept = [finding for finding in found if finding.code not in _FROM_ABSENCE and finding.severity != "note"]
    return unique(sorted(kept, key=lambda finding: finding.severity != "error"))


def _with_fix(case: Case, backend: str, finding: Finding) -> Finding:
    """The rules leave it to an install to learn that there is no wheel, and to `check` to list other backends."""
    spec = catalogue.package_of(backend)
    if spec and spec.name != "kernels" and installs(case.env, finding, backend):
        return finding._replace(fix=reinstall(case, spec.name, finding.code))
    if finding.code in ("gpu-unsupported", "wrong-vendor") and finding != gpu_blocker(case.env):
        return finding._replace(fix=to_native(case))
    return finding


def rank(case: Case, clues: Sequence[Clue], ruled: Sequence[Finding]) -> tuple[Finding, ...]:
    """The causes, the root first. Empty when no cause is known."""
    faults = [finding for finding in ruled if finding.severity != "note"]
    if not clues:
        # A fault in the dump is worth naming, but not as the reason for running out of memory.
        return tuple(ruled) if faults and not out_of_memory(case) else ()
    confirmed = {finding.code for finding in faults}
    ordered = _one_each(sorted(clues, key=lambda clue: _order(clue, confirmed)))
    best = ordered[0]
    if best.weight > Weight.SYMPTOM:
        ordered = [clue for clue in ordered if clue.weight > Weight.SYMPTOM]
    if best.weight >= Weight.SURE or best.finding.code in confirmed:
        ordered = [best, *(c for c in ordered[1:] if c.weight > Weight.POSSIBLE and not _same_line(c, best))]
    found = [best.finding, *(_lesser(clue, best) for clue in ordered[1:_MOST])]
    if any(_same_line(clue, best) for clue in ordered[1:]):
        found.append(note("unknown", f"the text fits several causes; {best.decider or CHECK} would decide"))
    return unique(_with_rules(case, best, found, faults))


def out_of_memory(case: Case) -> bool:
    """Does the text say that memory ran out?"""
    return case.text.first(*_OUT_OF_MEMORY) is not None


def _order(clue: Clue, confirmed: set[str]) -> tuple[int, bool, int]:
    # Of two readings of one line, the one that the rules also found is the right one.
    backed = clue.finding.code in confirmed
    weight = Weight.LIKELY if backed and clue.weight == Weight.POSSIBLE else clue.weight
    return -weight, not backed, clue.at


def _one_each(clues: Sequence[Clue]) -> list[Clue]:
    kept: dict[str, Clue] = {}
    for clue in clues:
        kept.setdefault(clue.finding.code, clue)
    return list(kept.values())


def _same_line(clue: Clue, best: Clue) -> bool:
    return clue.at == best.at


def _lesser(clue: Clue, best: Clue) -> Finding:
    if _same_line(clue, best) or clue.weight == Weight.POSSIBLE:
        return clue.finding._replace(severity="note", message=f"less likely: {clue.finding.message}")
    return clue.finding._replace(severity="warning")


def _cpu_torch(case: Case, best: Clue) -> Finding | None:
    """The rules need a GPU to object to a CPU-only torch. A failing GPU kernel shows that one is meant."""
    meant = best.finding.code in ("no-gpu", "torch-cpu-only") or best.package in ATTENTION
    if case.torch and case.torch.cpu_only and not case.not_nvidia and meant:
        message = f"{case.the_torch} is a CPU-only build, so no GPU kernel can be built or loaded beside it"
        return error("torch-cpu-only", message, fixes.other_torch(case))
    return None


def _with_rules(case: Case, best: Clue, found: list[Finding], faults: list[Finding]) -> list[Finding]:
    blocker, code = gpu_blocker(case.env) or _cpu_torch(case, best), best.finding.code
    roots = [fault for fault in faults if fault.code != code and fault.severity == "error"]
    if blocker and (code == blocker.code or code in _FOLLOWS[blocker.code].split()):
        follows = (blocker.code, "unknown", *_FOLLOWS[blocker.code].split())
        found = [blocker, *(finding for finding in found if finding.code not in follows)]
    elif best.weight == Weight.SYMPTOM and roots:
        found = [roots[0], *(finding._replace(severity="note") for finding in found if finding.code != "unknown")]
    said = {finding.code for finding in found}
    # A probe saw more than an error line can say, so its account of the same cause is kept too.
    more = [f for f in faults if f not in found and (case.facts.complete or f.code not in said)]
    return [*found, *(finding._replace(severity="warning") for finding in more)]


@cache
def validate() -> None:
    """Raise ValueError for the first id of errors.json that is repeated, or code, term or reader that is unknown."""
    errors = data.errors()
    shared = {*terms.NAMES, *errors.terms, *errors.phrases}
    used = _names_in([*errors.terms.values(), *_placeholders(errors.phrases.values())])
    _require("errors.json", "term", used, shared)
    for name, ways in errors.settings.items():
        _require(f"errors.json: {name}", "app", ways, ["any", *catalogue.apps()])
    for entry in errors.errors:
        where = f"errors.json: {entry.id}"
        readings = _with_alternatives(entry.readings)
        used = _names_in([entry.package, *entry.when, *entry.terms.values(), *_expressions(readings)])
        _require(where, "term", used, {*shared, *entry.terms, "detail"})
        _require(where, "reader", [entry.reader], ["", *READERS])
        _require(where, "code", [reading.code for reading in readings], _CODES)
        possible = _CODES if entry.reader else [reading.code for reading in readings]
        _require(where, "code", [pattern.code for pattern in entry.patterns], possible)

    ids = [pattern.id for entry in errors.errors for pattern in entry.patterns]
    for name, count in Counter(ids).items():
        if count > 1:
            raise ValueError(f"two patterns have the id {name}")


def _require(where: str, kind: str, used: Iterable[str], known: Iterable[str]) -> None:
    unknown = set(used).difference(known)
    if unknown:
        raise ValueError(f"{where} has the unknown {kind} {min(unknown)}")


def _with_alternatives(readings: Iterable[data.Reading]) -> list[data.Reading]:
    return [each for reading in readings for each in (reading, *reading.alternatives)]


def _expressions(readings: Iterable[data.Reading]) -> Iterator[str]:
    for reading in readings:
        yield from reading.when
        yield from _placeholders([reading.message, reading.fix, reading.decider])


def _placeholders(wordings: Iterable[str]) -> Iterator[str]:
    for wording in wordings:
        for match in PLACEHOLDER.finditer(wording):
            yield match[1]
            yield from _placeholders([match[2] or ""])


def _names_in(expressions: Iterable[str]) -> Iterator[str]:
    for expression in filter(None, expressions):
        yield from _names_in(_placeholders([expression]))
        for term in re.split(" OR | AND | < ", expression):
            for word in term.removeprefix("not ").partition(": ")[0].split():
                yield word
                if word not in terms.ABOUT_TERM:
                    break
