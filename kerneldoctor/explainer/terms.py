"""The terms of errors.json: what it asks about a match, and the fixes that it names.

A term is `name`, `name argument` or either with `: pattern`, which gives the pattern's group in that value. Terms
combine with `not`, `<` (an older version), `AND` and `OR`, as in Python. In wording, arguments and patterns, `{term}`
is the term's value, and `{term|text}` has a fallback.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import BadBuild
from kerneldoctor.core.environment import App, Package
from kerneldoctor.core.finding import CODES, Finding, error
from kerneldoctor.core.versions import numbers, older
from kerneldoctor.explainer import data
from kerneldoctor.explainer.case import ATTENTION, CHECK, Case, in_stack, package_in
from kerneldoctor.explainer.environment import in_group
from kerneldoctor.explainer.fixes import (
    caller_label,
    calling_library,
    for_cute,
    install_triton,
    never_runs,
    newer_torch,
    other_torch,
    reinstall,
    remove,
    same_torch,
    setting,
    to_native,
    update_caller,
)
from kerneldoctor.explainer.text import Hit, within
from kerneldoctor.rules import addons, builds, fixes, triton
from kerneldoctor.rules.hardware import accepts

_REPO = r"[a-z0-9][\w.-]{0,60}/[\w.-]{1,80}"
_TORCH_AND_ITS_PARTS = r"torch(?:vision|audio)?|kernels|mslk|nvidia-cutlass-dsl|nvidia-[a-z-]{3,20}-cu\d\d"


def _distribution(name: str) -> str | None:
    if re.fullmatch(_TORCH_AND_ITS_PARTS, name):
        return name
    return package_in(name)


def _repository(case: Case, hit: Hit) -> str | None:
    for found in case.text.find(rf"kernel repository \x27({_REPO})\x27", rf"loads \x27({_REPO})\x27"):
        if abs(hit.at - found.at) < 200:
            return found.written(1)
    return None


def _being_installed(hit: Hit) -> str:
    requests = re.split("pip3?install|collecting|installingcollectedpackages", hit.before(4000))
    return requests[-1][:200] if len(requests) > 1 else ""


def _in_conflict(hit: Hit) -> str:
    asked = hit.before(600).rpartition("cannotinstall")[2]
    return asked + "".join(re.findall(r".{1,40}dependson", hit.after(600)))


def _bad_build(case: Case, mark: str) -> BadBuild | None:
    for bad in catalogue.bad_builds():
        on_gpu = case.gpu and any(span.holds(case.gpu.sm) for span in bad.gpus)
        if on_gpu and mark in ("", bad.mark) and (bad.cuda_below is None or older(case.cuda, bad.cuda_below)):
            return bad
    return None


def _gpu_takes(case: Case, hardware: str) -> str:
    if case.gpu is None:
        return "unknown"
    return accepts(catalogue.hardware()[hardware], case.gpu, case.env.python.os)


def _extension_runs(case: Case, extension: str) -> str:
    hardware = next(spec.hardware for spec in catalogue.backends().values() if spec.extension == extension)
    return _gpu_takes(case, hardware)


def _other_build_failed(case: Case) -> bool:
    """Then the compiler's errors are that package's, whatever kernels are listed beside it."""
    return {package_in(hit.word().lower()) for hit in case.text.find("failed building wheel for")} == {None}


def _refused_gpu(case: Case, package: str | None) -> str | None:
    """A further GPU that the package does not run on, where it runs on the first."""
    if case.answer(package, case.gpu) != "yes":
        return None
    return next((gpu.label for gpu in case.env.hardware.gpus if case.answer(package, gpu) == "no"), None)


def _triton(case: Case, part: str) -> str | None:
    return next((getattr(copy, part) for copy in triton.installed(case.env)), None)


def _last_triton(case: Case) -> str | None:
    return catalogue.architecture(case.gpu).triton_below if case.gpu else None


def _older_triton(case: Case) -> str:
    name = "triton-windows" if case.env.python.os == "windows" else "triton"
    return fixes.pip(case.env, "install", "--no-deps", f"{name}<{_last_triton(case)}")


def _python_headers(case: Case) -> str:
    env, python = case.env, case.env.python
    if python.os == "windows" and python.installer == "embedded" and case.text.first("sage"):
        return f"{triton.headers_by_hand(env)} `{fixes.install(env, 'sage')}` offers to do that."
    if python.os == "windows":
        return triton.headers_by_hand(env)
    if python.version is None:
        return "Install Python's headers: python3-dev with apt, python3-devel with dnf."
    packager: tuple[str, ...] | None = None
    if python.installer == "conda":
        packager = ("conda",)
    elif case.text.first("ubuntu", "debian", "dist-packages", "/lib/x86_64-linux-gnu"):
        packager = ("sudo", "apt-get")
    return triton.headers_by_hand(env._replace(libraries=env.libraries._replace(python_packager=packager)))


def _reinstall(case: Case, hit: Hit, package: str | None, code: str) -> str:
    """A file that does not load may be of a package that is no kernel."""
    if package is None and code in (*CODES["binary"].split(), "package-damaged", "runtime-too-old"):
        package = calling_library(hit)
        if package and (package in data.history().safe_to_upgrade or code == "arch-missing"):
            package = None  # they hold no GPU code, and a GPU's error surfaces anywhere
    return reinstall(case, package, code)


def _paired_torchvision(case: Case) -> str | None:
    # The error shows that one is installed, even where the text gives no version.
    installed = Package("torchvision", case.version("torchvision") or "0.0")
    return addons.replacement(case.env, installed)


def _kernels_without_versions(case: Case) -> str:
    """Below the release that demands versions, and within what `check` allows beside this transformers."""
    caps = [catalogue.floor("kernels-demands-version")]
    if case.version("transformers"):
        caps += [limit[1:] for limit, _ in builds.kernels_limits(case.env) if re.fullmatch(r"<[\d.]+", limit)]
    else:
        caps += catalogue.version_table("kernels_below").values()
    return fixes.pip(case.env, "install", f"kernels<{min(caps, key=numbers)}")


# Each gets the case, the match and the rest of the term.
ABOUT_MATCH: dict[str, Callable[[Case, Hit, str], object]] = {
    "match": lambda case, hit, _: hit[0],
    "group": lambda case, hit, number: hit[int(number)],
    "word": lambda case, hit, shape: hit.word(shape) if shape else hit.word(),
    "words_before": lambda case, hit, count: hit.words_before(int(count)),
    "before": lambda case, hit, size: hit.before(int(size)),
    "after": lambda case, hit, size: hit.after(int(size)),
    "around": lambda case, hit, size: hit.around(int(size)),
    "onward": lambda case, hit, size: hit[0] + hit.after(int(size)),
    "frames": lambda case, hit, count: hit.frames(int(count)) if count else hit.frames(),
    "source_line": lambda case, hit, _: hit.source_line(),
    "culprit": lambda case, hit, _: case.culprit(hit),
    "suspect": lambda case, hit, _: case.suspect(hit),
    "tied": lambda case, hit, _: case.tied(hit),
    "caller": lambda case, hit, _: caller_label(case, hit),
    "repository": lambda case, hit, _: _repository(case, hit),
    "being_installed": lambda case, hit, _: _being_installed(hit),
    "in_conflict": lambda case, hit, _: _in_conflict(hit),
}
# Each gets the case and the rest of the term.
ABOUT_CASE: dict[str, Callable[[Case, str], object]] = {
    "is": lambda case, text: text,
    "floor": lambda case, name: catalogue.floor(name),
    "backend_floor": lambda case, backend: builds.floor(case.env._replace(app=App()), backend),
    "other_build_failed": lambda case, _: _other_build_failed(case),
    "kernels_conflict": lambda case, _: builds.kernels_conflict(case.env) is not None,
    "anywhere": lambda case, pattern: case.text.first(pattern) is not None,
    "excerpt": lambda case, _: case.excerpt,
    "unowned": lambda case, _: case.unowned,
    "of_stack": lambda case, _: case.of_stack,
    "wanted": lambda case, _: bool(case.facts.wanted),
    "app": lambda case, _: case.app,
    "os": lambda case, _: case.env.python.os,
    "python": lambda case, _: case.env.python.version,
    "installer": lambda case, _: case.env.python.installer,
    "cuda": lambda case, _: case.cuda,
    "oldest_torch_cuda": lambda case, _: next(iter(catalogue.torch_releases().values())).cuda[0],
    "vendor": lambda case, _: case.vendor,
    "not_nvidia": lambda case, _: case.not_nvidia,
    "cuda_is_foreign": lambda case, _: case.cuda_is_foreign,
    "driver": lambda case, _: case.env.hardware.driver,
    "driver_cuda": lambda case, _: case.env.hardware.driver_cuda,
    "newest_driver": lambda case, _: max(catalogue.version_table("drivers").values()),
    "gpu": lambda case, _: case.the_gpu,
    "has_gpu": lambda case, _: case.gpu is not None,
    "gpu_in": lambda case, group: in_group(case.gpu, group),
    "all_gpus_in": lambda case, group: all(in_group(gpu, group) for gpu in case.env.hardware.gpus),
    "gpu_takes": _gpu_takes,
    "extension_runs": _extension_runs,
    "torch": lambda case, _: case.the_torch,
    "torch_cuda": lambda case, _: case.torch_cuda,
    "torch_hip": lambda case, _: case.torch_hip,
    "version": lambda case, name: case.version(name),
    "named": lambda case, name: case.named(name),
    "triton": _triton,
    "last_triton": lambda case, _: _last_triton(case),
    "bad_build": lambda case, mark: getattr(_bad_build(case, mark), "message", None),
    "instead_of_bad_build": lambda case, mark: getattr(_bad_build(case, mark), "instead", None),
    "check": lambda case, _: CHECK,
    # Fixes
    "to_native": lambda case, _: to_native(case),
    "setting": setting,
    "command": lambda case, words: fixes.command(case.env.python, *words.split()),
    "conda": lambda case, words: fixes.conda(case.env, *words.split()),
    "remove": remove,
    "pip": lambda case, words: fixes.pip(case.env, *words.split()),
    "kerneldoctor": lambda case, words: fixes.own(case.env, *words.split()),
    "other_torch": lambda case, least: other_torch(case, least or None),
    "newer_torch": lambda case, _: newer_torch(case),
    "same_torch": lambda case, _: same_torch(case),
    "install_triton": lambda case, flags: install_triton(case, *flags.split()),
    "older_triton": lambda case, _: _older_triton(case),
    "python_headers": lambda case, _: _python_headers(case),
    "paired_torchvision": lambda case, _: _paired_torchvision(case),
    "kernels_without_versions": lambda case, _: _kernels_without_versions(case),
}
# Each gets the case and the package at fault.
ABOUT_PACKAGE: dict[str, Callable[[Case, str | None], object]] = {
    "package": lambda case, package: package,
    "what": lambda case, package: case.named(package, ""),
    "package_version": lambda case, package: case.version(package),
    "is_attention": lambda case, package: package in ATTENTION,
    "runs": lambda case, package: case.answer(package, case.gpu),
    "refused_gpu": _refused_gpu,
    "never_runs": never_runs,
    "wheel": lambda case, package: reinstall(case, package, "source-build"),
    "for_cute": for_cute,
}
# Each gets the case, the match, the package at fault and the finding's code.
ABOUT_FAULT: dict[str, Callable[[Case, Hit, str | None, str], object]] = {
    "reinstall": _reinstall,
    "update_caller": lambda case, hit, package, _: update_caller(case, hit, package),
}
# Each gets the value of the term that follows it.
ABOUT_TERM: dict[str, Callable[[str], object]] = {
    "kernel_in": package_in,
    "stack_in": in_stack,
    "distribution": _distribution,
    "hub_dependency": lambda name: catalogue.version_table("hub_python").get(name),
    "attention_in": lambda text: package_in(text.replace("triton", "")),
}
NAMES = {*ABOUT_MATCH, *ABOUT_CASE, *ABOUT_PACKAGE, *ABOUT_FAULT, *ABOUT_TERM}


# One level of nesting, as in {pip install kernels<{floor NAME}}.
PLACEHOLDER = re.compile(r"\{([a-z](?:[^{}|]|\{[^{}]*\})*)(?:\|((?:[^{}]|\{[^{}]*\})*))?\}")


class Weight(IntEnum):
    """How much a clue says."""

    SYMPTOM = 1  # says little more than that something failed; any other cause replaces it
    POSSIBLE = 2  # another reading of the same line
    ASIDE = 3  # a real fault, but the program went on
    LIKELY = 4
    SURE = 5
    ROOT = 6  # sure, and other errors follow from it


class Clue(NamedTuple):
    """A cause that one place in the text points to."""

    finding: Finding
    weight: Weight
    at: int
    package: str | None  # the one at fault
    decider: str  # what would tell this reading from the others


class ErrorMatch(NamedTuple):
    """A match, with the package that it is taken to be about."""

    case: Case
    hit: Hit
    given: Mapping[str, str]  # plain values, such as a pattern's detail
    own_terms: Mapping[str, str]
    package: str | None = None
    code: str = ""  # of the reading whose fix is being filled in

    def about(self, package: str | None) -> ErrorMatch:
        """The same match, blamed on this package."""
        return self._replace(package=package)

    def value(self, expression: str) -> str:
        """The value of the first alternative that holds; empty when none does."""
        for alternative in expression.split(" OR "):
            for term in alternative.split(" AND "):
                found = self._term(term)
                if not found:
                    break
            if found:
                return found
        return ""

    def holds(self, conditions: Iterable[str]) -> bool:
        """Do all of these have a value?"""
        return all(self.value(condition) for condition in conditions)

    def fill(self, wording: str) -> str:
        """The wording with its placeholders replaced."""
        whole = PLACEHOLDER.fullmatch(wording)
        if whole:  # a command keeps its words
            return self._placeholder(whole)
        return PLACEHOLDER.sub(self._placeholder, wording).strip()

    def clue(self, weight: Weight, code: str, message: str, fix: str = "", decider: str = "") -> Clue:
        """A clue at this match. Without a fix, the package is to be reinstalled."""
        finding = error(code, message, fix or self._replace(code=code).value("reinstall"))
        return Clue(finding, weight, self.hit.at, self.package, decider)

    def read(self, readings: Iterable[data.Reading]) -> Iterator[Clue]:
        """The first reading that applies, and those of its alternatives that do."""
        first = next((reading for reading in readings if self.holds(reading.when)), None)
        if first is None:
            return
        for reading in (first, *(other for other in first.alternatives if self.holds(other.when))):
            message, fix, decider = map(
                self._replace(code=reading.code).fill, (reading.message, reading.fix, reading.decider)
            )
            yield self.clue(Weight[reading.weight.upper()], reading.code, message, fix, decider)

    def _placeholder(self, match: re.Match[str]) -> str:
        return self.value(match[1]) or self.fill(match[2] or "")

    def _term(self, term: str) -> str:
        if term.startswith("not "):
            return "" if self._term(term.removeprefix("not ")) else "true"
        subject, _, pattern = term.partition(": ")
        if pattern:
            match = within(self._term(subject).lower(), self.fill(pattern))
            return match[match.lastindex or 0] if match else ""
        version, _, than = term.partition(" < ")
        if than:
            return "true" if older(self._term(version), self._term(than)) else ""
        found = self._look_up(*term.split(" ", 1))
        if found is True:
            return "true"
        return found if isinstance(found, str) else ""

    def _look_up(self, name: str, argument: str = "") -> object:
        shared = data.errors()
        if name in self.given:
            return self.given[name]
        if name in self.own_terms or name in shared.terms:
            return self.value(self.own_terms.get(name) or shared.terms[name])
        if name in shared.phrases:
            return self.fill(shared.phrases[name])
        if name in ABOUT_TERM:
            return ABOUT_TERM[name](self._term(argument).lower())
        if name in ABOUT_PACKAGE:
            return ABOUT_PACKAGE[name](self.case, self.package)
        if name in ABOUT_FAULT:
            return ABOUT_FAULT[name](self.case, self.hit, self.package, self.code)
        if name in ABOUT_MATCH:
            return ABOUT_MATCH[name](self.case, self.hit, argument)
        return ABOUT_CASE[name](self.case, argument if name == "anywhere" else self.fill(argument))
