"""The folder that `download` writes, and what to say of it where it is for another machine."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from kerneldoctor import catalogue
from kerneldoctor.core import storage
from kerneldoctor.core.environment import Environment
from kerneldoctor.core.errors import KernelDoctorError, bad_input
from kerneldoctor.core.finding import Command, Finding, note, warning
from kerneldoctor.core.plan import Progress, Wheel
from kerneldoctor.core.report import InstallReport
from kerneldoctor.core.text import listing
from kerneldoctor.hub.saved import place_for
from kerneldoctor.installer.proposal import Proposal
from kerneldoctor.installer.request import Request
from kerneldoctor.probe.site import read_text
from kerneldoctor.rules import fixes, triton

if TYPE_CHECKING:
    from kerneldoctor.hub.fetch import Remote

REQUIREMENTS = "requirements.txt"
PINS = "pins.txt"
_HEADER = "# Written by kerneldoctor. Install with: pip install --no-deps --require-hashes -r requirements.txt\n"
_PINS_HEADER = "# Written by kerneldoctor. Include it with -r, and give pip this folder with --find-links.\n"


def check_folder(folder: str) -> None:
    """Raises UsageError unless a download may be saved there."""
    requirements = os.path.join(folder, REQUIREMENTS)
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise bad_input(f"{folder} is not a folder")
    if os.path.exists(requirements) and not read_text(requirements).startswith(_HEADER):
        raise bad_input(f"{requirements} exists and is not kerneldoctor's; choose another --dest")


def pins_in(folder: str) -> str | None:
    """The path of the plain pins, unless a file of the user's lies there."""
    path = os.path.join(folder, PINS)
    return path if read_text(path).startswith(_PINS_HEADER) else None


def save(proposal: Proposal, folder: str, progress: Progress | None) -> InstallReport:
    """Add the wheels, the Hub builds and their pins to whatever the folder holds."""
    try:
        _write(proposal.plan.wheels, proposal.builds, folder, progress)
    except OSError as exc:
        message = f"{exc.filename or folder} cannot be written: {exc.strerror}"
        raise KernelDoctorError("install-failed", message, "Choose another --dest, or free some space.") from exc
    return proposal.report


def _target(wheel: Wheel, folder: str, earlier_pin: str) -> str:
    """Where it is saved. Raises UsageError rather than overwrite a file that no download has put there."""
    # Some publishers rename a wheel without changing its METADATA, and pip refuses to pick such a file.
    parts = wheel.candidate.filename.split("-")
    target = os.path.join(folder, "-".join([parts[0], wheel.package.version, *parts[2:]]))
    if os.path.isfile(target):
        present = storage.sha256_of(target)
        if present != wheel.sha256 and present not in earlier_pin:
            raise bad_input(f"{target} exists and is another build; move it away, or choose another --dest")
    return target


def _write(wheels: Sequence[Wheel], remotes: Sequence[Remote], folder: str, progress: Progress | None) -> None:
    from kerneldoctor.hub import fetch

    requirements = os.path.join(folder, REQUIREMENTS)
    os.makedirs(folder, exist_ok=True)
    # An earlier download's pins stay, unless this one has the same package.
    pins = {line.partition("==")[0]: line for line in read_text(requirements).splitlines() if "==" in line}
    targets = [_target(wheel, folder, pins.get(wheel.package.name, "")) for wheel in wheels]
    for remote in remotes:
        place_for(remote.build, folder)  # as for the wheels, a refusal comes before anything is written
    for remote in remotes:
        fetch.save(remote, folder, progress)
    for wheel, target in zip(wheels, targets, strict=True):
        package = wheel.package
        if not (os.path.exists(target) and os.path.samefile(wheel.path, target)):
            partial = os.path.join(folder, f"{os.urandom(6).hex()}.part")
            try:
                shutil.copyfile(wheel.path, partial)
                os.replace(partial, target)
            finally:
                if os.path.exists(partial):
                    os.unlink(partial)
        pins[package.name] = f"{package.name}=={package.version} --hash=sha256:{wheel.sha256}"
    with open(requirements, "w", encoding="utf-8") as file:
        # pip reads the folder "." as relative to this file.
        file.write(_HEADER + "\n".join(["--no-index", "--find-links .", *pins.values(), ""]))
    plain = os.path.join(folder, PINS)
    if os.path.exists(plain) and not pins_in(folder):
        return
    with open(plain, "w", encoding="utf-8") as file:
        file.write(_PINS_HEADER + "".join(f"{line.split()[0]}\n" for line in pins.values()))


def commands_on_target(env: Environment, words: Sequence[str], proposal: Proposal, folder: str) -> tuple[Command, ...]:
    """Those that install from the folder there: a grant for each Hub kernel, and then `install` with `words`."""
    commits = dict.fromkeys(f"{remote.build.repo}@{remote.build.commit}" for remote in proposal.builds)
    commands = [fixes.own(env, "trust", commit, "--find-links", folder) for commit in commits]
    commands.append(fixes.own(env, "install", *words, "--no-index", "--find-links", folder))
    return tuple(commands)


# For a machine that is known only from its saved report.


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


def for_other_machine(env: Environment, findings: Iterable[Finding], request: Request) -> tuple[Finding, ...]:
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
