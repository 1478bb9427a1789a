"""What `download` does for a machine that it cannot reach: read its report, and find its Hub kernels."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Environment, HubRef
from kerneldoctor.core.errors import KernelDoctorError, bad_input
from kerneldoctor.core.finding import Command, Finding, note, warning
from kerneldoctor.core.plan import Wheel
from kerneldoctor.core.text import listing, shorten
from kerneldoctor.hub.fetch import HubSources, Remote, resolve
from kerneldoctor.installer.alternatives import Request
from kerneldoctor.probe.machine import AbsentMachine
from kerneldoctor.rules import fixes, triton
from kerneldoctor.rules.backends import served
from kerneldoctor.workflow.replaying import read_saved

_TAG = r"[A-Za-z0-9]\w{0,60}"
_MOST_PLATFORMS = 500
_TRUST_VARIABLES = ("DIFFUSERS_DISABLE_REMOTE_CODE", "DIFFUSERS_TRUST_REMOTE_KERNELS")


def saved_machine(path: str, gpu: str | None, app: str | None) -> AbsentMachine:
    """The machine of a saved `check --json`. Raises UsageError unless it says which wheels its Python takes."""
    fix = "Give --replay the file that `kerneldoctor check --json` wrote on the machine that the wheels are for."
    if os.path.isdir(path):
        raise bad_input(f"{shorten(path, 200)} is a folder, and a download is for one machine", fix)
    env = read_saved(path, gpu, app)
    python = env.python
    has_tags = all(re.fullmatch(_TAG, tag, re.ASCII) for tag in (python.abi or "", *python.platforms))
    has_version = re.match(r"3\.[0-9]{1,2}\b", python.version or "")
    if not (has_tags and has_version and 0 < len(python.platforms) <= _MOST_PLATFORMS):
        raise bad_input(f"{shorten(path, 200)} does not say which Python and platform it is of", fix)
    return AbsentMachine(env)


def hub_kernels(env: Environment, names: Sequence[str], request: Request) -> dict[str, list[Remote]]:
    """Each Hub backend's builds. Whether they may be downloaded is for this machine to say, never for a report."""
    variables = {name: os.environ[name] for name in _TRUST_VARIABLES if name in os.environ}
    env = request.spelled(env)._replace(variables=variables)
    reach = HubSources.of(request.options)
    remotes = {}
    for name in (name for name in names if name in env.dispatcher.hub):
        ref = env.dispatcher.hub[name]
        try:
            remotes[name] = resolve(ref, served(env, name), reach)
        except KernelDoctorError as exc:
            found = (_with_branch(env, ref, finding).about(stage="listing") for finding in exc.findings)
            raise KernelDoctorError.of(found) from exc
    return remotes


def _with_branch(env: Environment, ref: HubRef, finding: Finding) -> Finding:
    """A bare `trust` would take the branch that this machine's diffusers asks for, which may not be the target's."""
    if not finding.runs("trust", ref.repo):
        return finding
    is_known = any(known.repo == ref.repo for known in catalogue.builtin_dispatcher().hub.values())
    if not (is_known and re.fullmatch(r"v[0-9]{1,6}|main", ref.ref)):
        return finding._replace(fix="If you know that repository, consent to it here with `kerneldoctor trust`.")
    return finding._replace(fix=fixes.own(env, "trust", f"{ref.repo}@{ref.ref}"))


def unchecked(env: Environment, names: Sequence[str], wheels: Sequence[Wheel]) -> list[Finding]:
    """What a saved report cannot tell about these wheels, and what they cannot bring."""
    found = [_not_checked(env, names, wheels)]
    unsure = [wheel.package.name for wheel in wheels if not _is_always_reported(wheel.package.name)]
    if env.installed is None and unsure:
        message = (
            f"the report does not say whether that machine lacks {listing(unsure)}, so each was saved. "
            "`kerneldoctor install` leaves what is installed as it is, and pip would replace it"
        )
        found.append(warning("unknown", message, "Save the report again with this release of kerneldoctor."))
    for lack in triton.headers_lacking(env, names):
        found.append(warning(lack.code, f"on that machine, {lack.message}", triton.headers_by_hand(env)))
    return found


def _not_checked(env: Environment, names: Sequence[str], wheels: Sequence[Wheel]) -> Finding:
    hub = list(dict.fromkeys(env.dispatcher.hub[name].repo for name in names if name in env.dispatcher.hub))
    compiled = [wheel.package for wheel in wheels if wheel.package.extensions]
    linking = [package.name for package in compiled if any(file.torch_symbols for file in package.extensions)]
    open_points = []
    if linking:
        open_points.append(f"that it has the symbols that {listing(linking)} needs, in the same C++ ABI")
    if compiled:
        open_points.append(f"that the system's libraries will do for {listing(item.name for item in compiled)}")
    if hub:
        open_points.append(f"that {listing(hub)} fits as its build's name and metadata say")
    open_points.append("that the kernel imports and runs")
    torch = f"torch {env.torch.version}" if env.torch else "torch"
    message = f"not checked without that machine's {torch}: {'; '.join(open_points)}"
    return (warning if linking else note)("unknown", f"{message}. `kerneldoctor install` tests it there; pip does not")


def _is_always_reported(name: str) -> bool:
    return name in (
        *catalogue.packages(),
        *catalogue.related_packages(),
        *catalogue.version_table("hub_python").values(),
    )


def told_apart(env: Environment, findings: Iterable[Finding], request: Request) -> tuple[Finding, ...]:
    """A command for the other machine becomes a sentence, so that neither a person nor a script runs it here.

    That machine cannot fetch another kernel by itself, so the advice to install one becomes a download.
    """
    names = {fixes.word_for(name): name for name in catalogue.backends()}
    told = []
    for finding in findings:
        fix = finding.fix
        is_for_here = isinstance(fix, Command) and (fix.verb == "download" or _is_refusal(finding))
        backend = next((name for word, name in names.items() if finding.runs("install", word)), None)
        if backend:
            finding = finding._replace(fix=request.command(env, backend))
        elif isinstance(fix, Command) and not is_for_here:
            finding = finding._replace(fix=fixes.on_other_machine(fix))
        told.append(finding)
    return tuple(told)


def _is_refusal(finding: Finding) -> bool:
    """Of this download, and not one that the report holds."""
    return finding.code == "hub-untrusted" and finding.facts.stage == "listing"


def on_target(
    env: Environment, words: Sequence[str], remotes: Mapping[str, Sequence[Remote]], folder: str
) -> tuple[Command, ...]:
    """The commands that install from the folder there: a grant for each Hub kernel, and then `install` with `words`."""
    builds = [remote.build for chain in remotes.values() for remote in chain]
    commits = dict.fromkeys(f"{build.repo}@{build.commit}" for build in builds)
    commands = [fixes.own(env, "trust", commit, "--find-links", folder) for commit in commits]
    commands.append(fixes.own(env, "install", *words, "--no-index", "--find-links", folder))
    return tuple(commands)
