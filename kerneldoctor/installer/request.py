"""The request: what was typed, and the commands that repeat it with other sources or another kernel."""

from __future__ import annotations

import itertools
import os
import pathlib
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast
from urllib.parse import unquote

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from kerneldoctor import catalogue
from kerneldoctor.catalogue.names import backend_name
from kerneldoctor.catalogue.types import PackageSpec, SourceSpec
from kerneldoctor.core.environment import Environment, Python
from kerneldoctor.core.errors import UsageError, bad_input
from kerneldoctor.core.finding import Command, Finding, note, unique
from kerneldoctor.core.plan import Approve, Candidate, Progress, Rejection
from kerneldoctor.core.settings import InstallPolicy, Settings
from kerneldoctor.core.text import redact, shorten
from kerneldoctor.hub.trust import Offer
from kerneldoctor.installer.candidates import parse_name
from kerneldoctor.installer.finder import Finder
from kerneldoctor.installer.planner import Constraints
from kerneldoctor.probe.machine import Machine
from kerneldoctor.rules import apps, best, fixes, steps, triton
from kerneldoctor.rules.status import verdict
from kerneldoctor.scan import backend_names, wants_best

if TYPE_CHECKING:
    from kerneldoctor.installer.proposal import Proposal


Consent = Callable[[str, Sequence[SourceSpec]], Sequence[SourceSpec]]  # a package and its publishers, to those allowed
Fix = TypeVar("Fix", bound=str | None)
_LONGEST_RANGE = 200


class Request(NamedTuple):
    """What the pipeline is asked to do. A fix may repeat it as a command, with changes."""

    verb: str  # "install", "fix" or "download"
    words: tuple[str, ...]  # options of that verb, as a fix repeats them
    options: Settings
    here: Python | None = None  # the one that runs the command, where the environment is another machine's
    typed: Mapping[str, str] = {}  # by package: the argument that named its version or its file
    names: tuple[str, ...] = ()  # the backends that those arguments stand for
    is_stocked: Callable[[str], bool] = lambda backend: False  # by the wheelhouses
    backends: tuple[str, ...] = ()  # as they were typed; with none, the best
    exact: bool = False
    upgrade: bool = False
    dry_run: bool = False
    dest: str | None = None  # the folder that `download` saves to
    policy: InstallPolicy | None = None  # inside an app, what it allows
    confirm: Callable[[Proposal], bool] | None = None
    consent: Consent | None = None
    approve: Approve | None = None
    vouch: Callable[[Offer], bool] | None = None  # asks a person about a Hub kernel from a wheelhouse
    progress: Progress | None = None

    @property
    def in_app(self) -> bool:
        """Then nobody is there to read a warning."""
        return self.policy is not None

    @property
    def changes_environment(self) -> bool:
        """May it? Then it takes the lock."""
        return not self.dry_run and self.verb != "download"

    def spelled(self, env: Environment) -> Environment:
        """The same, with kerneldoctor's own commands spelled for where this one runs."""
        if self.here is None:
            return env
        launch = {name: getattr(self.here, name) for name in ("shell", "launcher", "launcher_flags", "foreign")}
        return env._replace(python=env.python._replace(**launch))

    def command(self, env: Environment, backend: str, publishers: Sequence[SourceSpec] = ()) -> Command:
        """The same command, for this backend if that was not named, with these further publishers."""
        # A publisher needs --source, which replaces the variable's sources; so the others are named beside it.
        sources = _showable(self.options) if not publishers else _without_masked(self.options.sources, self.options)
        if sources or publishers:
            named = {source.partition("=")[0].lower() for source in sources}
            if "pip" not in named:  # dependencies come from there
                sources.append("pip")
            further = list(publishers)
            if self.verb != "download" and triton.header_users(env, [backend]) and triton.headers_addable(env):
                further.append(headers_source())
            sources += dict.fromkeys(item.name for item in further if named.isdisjoint([item.name, *item.aliases]))
        options = self.options._replace(sources=tuple(sources), no_index=self.options.no_index and not publishers)
        words = (self._word(env, name) for name in (self.names if backend in self.names else [backend]))
        verb = "install" if self.verb == "fix" else self.verb
        fix = fixes.own(self.spelled(env), verb, *dict.fromkeys(words), *self.words, *_source_words(options))
        return self.repeating(fix)

    def _word(self, env: Environment, backend: str) -> str:
        spec = catalogue.package_of(backend)
        return self.typed.get(spec.name if spec else "") or fixes.word_among(env, backend)

    def repeating(self, fix: Fix) -> Fix:
        """A command that fetches wheels, with each option of this request that it lacks and can take."""
        if not isinstance(fix, Command) or fix.verb not in steps.FIXING:
            return fix
        action, known = fix.action, catalogue.backends()
        is_exact = all(spec.exact for name, spec in known.items() if fixes.word_for(name) in action.args)
        flags = {
            "--upgrade": self.upgrade and fix.verb == "install",
            "--exact": self.exact and fix.verb != "fix" and is_exact,
        }
        more = [flag for flag, applies in flags.items() if applies and not action.has(flag)]
        names = [*itertools.takewhile(lambda word: not word.startswith("--"), action.args)]
        sources = () if action.has("--source", "--find-links", "--no-index") else _source_words(self.options)
        args = (*names, *more, *action.args[len(names) :])
        return cast(Fix, fixes.render(action._replace(args=args, options=(*action.options, *sources))))

    def repeated_in(self, findings: Iterable[Finding]) -> tuple[Finding, ...]:
        """Every report's findings pass through here, so that no printed command loses what the user gave."""
        return unique(item._replace(fix=self.repeating(_with_somewhere(item.fix, self.options))) for item in findings)


def _source_words(options: Settings) -> list[str]:
    words = [word for source in _showable(options) for word in ("--source", source)]
    words += [word for place in _without_masked(options.find_links, options) for word in ("--find-links", place)]
    return [*words, "--no-index"] if options.no_index else words


def _without_masked(words: Sequence[str], options: Settings) -> list[str]:
    """With **** in it an option would not work, and the variable that gave it still does."""
    return [word for word in words if word not in options.inherited or redact(word) == word]


def _showable(options: Settings) -> list[str]:
    """All the sources or none, since any --source replaces the whole variable."""
    kept = _without_masked(options.sources, options)
    return kept if len(kept) == len(options.sources) else []


def _with_somewhere(fix: str, options: Settings) -> str:
    """Under --no-index with no wheelhouse, a command for a kernel has nowhere to look."""
    if not options.no_index or options.find_links or not isinstance(fix, Command):
        return fix
    if fix.verb not in ("install", "download") or fix.action.has("--source", "--find-links"):
        return fix
    return fixes.with_network(fix)


def headers_source() -> SourceSpec:
    """The source that has Python's headers."""
    return next(source for source in catalogue.sources() if source.reader == "nuget")


# The alternatives when a backend that was named has no wheel, best first. It is never swapped for one of them.


def for_missing_wheel(
    env: Environment,
    backend: str,
    request: Request,
    unasked: Sequence[SourceSpec],
    rejected: Iterable[Rejection],
) -> list[Finding]:
    """A publisher to consent to, the Hub equivalent, a kernel that fits any torch, another torch, and compiling it."""
    spec = catalogue.package_of(backend)
    if spec is None or not spec.guide:
        return []
    if unasked:
        publishers = ", ".join(source.publisher for source in unasked)
        message = f"{spec.name}: {spec.advice}. Not contacted without your consent: {publishers}"
        found = [note("source-consent", message, request.command(env, backend, unasked))]
    else:
        found = [note("advice", f"{spec.name}: {spec.advice}")]
        if request.options.no_index:
            fix = f"Leave out --no-index, or save {spec.name} there with `download` on a machine that has a network."
            found.append(note("advice", "--no-index allows only the wheelhouses", fix))
    found += other_kernels(env, backend, request)
    found += _other_torch(env, spec, rejected)
    return [*found, note("source-build", f"or compile {spec.name} yourself", fixes.build_guide(env, spec.name))]


def later_release(env: Environment, backend: str, request: Request, unasked: Sequence[SourceSpec]) -> Finding:
    """For a plan that makes do with an older release than a third party may have."""
    if request.verb != "download":
        request = request._replace(upgrade=True)
    publishers = ", ".join(source.publisher for source in unasked)
    message = f"third parties may have a later {backend}. Not contacted without your consent: {publishers}"
    return note("source-consent", message, request.command(env, backend, unasked))


def other_kernels(env: Environment, backend: str, request: Request) -> list[Finding]:
    """The same kernel from the Hub, and those that fit any torch, where this machine could run them."""
    packages = {name: catalogue.package_of(name) for name, spec in catalogue.backends().items() if not spec.sparse}
    reasons = {name: "fits any torch" for name, package in packages.items() if package and package.any_torch}
    equivalent = getattr(catalogue.backends().get(backend), "hub_equivalent", None)
    if equivalent:
        reasons = {equivalent: "is the same kernel from the Hub", **reasons}
    found = []
    for name, reason in reasons.items():
        judged = verdict(env, name)
        if name == backend or judged.status == "unsupported" or name in env.passed_over or not apps.can_call(env, name):
            continue
        if request.exact and not catalogue.backends()[name].exact:
            continue
        message = f"{name} ({best.precision(name)}) {reason}"
        if judged.status == "ready" and request.verb != "download":
            found.append(note("advice", f"{message}, and is ready here"))
        elif judged.status == "untrusted" and request.verb == "download":
            found.append(note("hub-untrusted", f"{message}, and needs your consent", request.command(env, name)))
        elif judged.status == "untrusted":
            found.append(
                note("hub-untrusted", f"{message}; install it once you have consented", judged.findings[0].fix)
            )
        elif request.options.no_index and not request.options.find_links:
            fix = fixes.with_network(request._replace(options=Settings()).command(env, name))
            found.append(note("advice", f"{message}, and runs on this GPU", fix))
        elif request.options.no_index and not request.is_stocked(name):
            fix = f"Save it for --find-links with `download {name}` on a machine that has a network."
            found.append(note("advice", f"{message}, and runs on this GPU, but no wheelhouse holds it", fix))
        else:
            found.append(note("advice", f"{message}, and runs on this GPU", request.command(env, name)))
    return found


def _other_torch(env: Environment, spec: PackageSpec, rejected: Iterable[Rejection]) -> list[Finding]:
    offers = []
    for item in rejected:
        codes = {reason.code for reason in item.reasons}
        if item.built_for and codes <= {"torch-mismatch", "cuda-mismatch"}:
            offers.append(item.built_for)
    newest = fixes.newest_torch(env, offers)
    if newest is None:
        return []
    label, command = newest
    return [note("advice", f"the newest torch that has a wheel of {spec.name} is {label}", command)]


# What may be typed after `install` or `download`: a backend, one with a range of versions, or a wheel file.


def parse_backends(machine: Machine, request: Request, finder: Finder) -> tuple[tuple[str, ...] | None, Constraints]:
    """The backends that are named, or None for the best; and which of their builds will do."""
    env = machine.env
    if request.policy or request.verb == "fix":
        return request.backends, Constraints(no_legacy=bool(request.policy and request.policy.no_legacy))
    words, constraints = _read(machine, request.backends, finder)
    constraints = constraints._replace(upgrade=request.upgrade)
    if wants_best(env, words, exact=request.exact):
        return None, constraints._replace(no_legacy=not best.takes_legacy(env))
    names = backend_names(env, words, to_fetch=True)
    built_in = [name for name in names if catalogue.package_of(name) is None]
    if built_in and request.verb == "download":
        raise bad_input(f"{built_in[0]} is part of torch, so there is nothing to download")
    return tuple(names), constraints


def _read(machine: Machine, typed: Sequence[str], finder: Finder) -> tuple[list[str], Constraints]:
    """A file becomes its package's only source. Raises UsageError, or `bad-wheel`."""
    words, ranges, replace, seen = [], {}, [], {}
    for text in typed:
        word, specifier = re.fullmatch(r"(?s)([^=<>!~]*)(.*)", text).groups()  # type: ignore[union-attr]
        if text.lower().endswith(".whl"):
            name, word, differs = _file(machine, text, finder)
            replace += [name] if differs else []
        elif specifier and word.strip():
            name = _package(machine, word)
            ranges[name] = _range(text, specifier)
        else:
            _refuse_folder(machine, text)
            words.append(text)
            continue
        if name in seen:
            raise bad_input(f"{name} is asked for twice")
        seen[name] = text
        words.append(word)
    return words, Constraints(ranges, tuple(replace), typed=seen)


def _refuse_folder(machine: Machine, word: str) -> None:
    try:
        backend_name(word, machine.env.dispatcher.names, packages=True)
    except UsageError as exc:
        if not os.path.isdir(word):
            raise
        raise bad_input(f"{shorten(word, 200)} is a folder; give it to --find-links, or name one wheel in it") from exc


def _package(machine: Machine, word: str) -> str:
    (backend,) = backend_names(machine.env, [word], to_fetch=True)
    spec = catalogue.package_of(backend)
    if spec is None or backend in machine.env.dispatcher.hub or word.strip().lower() in ("best", "auto"):
        raise bad_input(f"{shorten(word, 60)} is no wheel, so it has no version to choose")
    return spec.name


def _range(text: str, specifier: str) -> str:
    try:
        if len(specifier) > _LONGEST_RANGE:
            raise InvalidSpecifier
        return str(SpecifierSet(specifier))
    except InvalidSpecifier as exc:
        raise bad_input(f"{shorten(text, 80)!r} is no version; write one like sageattention==2.2.0") from exc


def _file(machine: Machine, typed: str, finder: Finder) -> tuple[str, str, bool]:
    """Its package and backend, and whether it differs from the build that is installed."""
    if "://" in typed:
        raise bad_input("a wheel's address goes after --find-links, with the backend's name")
    path = os.path.abspath(os.path.expanduser(typed))
    if not os.path.isfile(path):
        raise bad_input(f"there is no file at {shorten(typed, 200)!r}")
    # As browsers save it: "%2B" for the plus sign, and a number on a second download.
    filename = re.sub(r"(?i)( ?\(\d+\))?\.whl$", ".whl", unquote(os.path.basename(path)))
    parsed = parse_name(filename)
    if parsed is None:
        raise bad_input(f"{shorten(filename, 200)!r} is not named like a wheel", "Give it back its publisher's name.")
    backend = catalogue.usual_backend(parsed.name)
    if backend is None or not catalogue.packages()[parsed.name].installable:
        raise bad_input(f"{parsed.name} is no attention kernel, and kerneldoctor changes no other package")
    if filename != os.path.basename(path):  # pip goes by the name
        folder = finder.enter_context(tempfile.TemporaryDirectory(prefix="kerneldoctor-"))
        path = shutil.copyfile(path, os.path.join(folder, filename))
    url = pathlib.Path(path).as_uri()
    candidate = Candidate(parsed.name, str(parsed.version), "the file", filename, url, named=True)
    finder.only[parsed.name] = candidate
    installed = machine.env.packages.get(parsed.name)
    package = finder.fetch(candidate).package
    return (
        parsed.name,
        backend,
        installed is None or (installed.version, installed.build) != (package.version, package.build),
    )
