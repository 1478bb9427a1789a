"""`kerneldoctor run`."""

from __future__ import annotations

import marshal
import os
import sys
from typing import Any

import click

from kerneldoctor.cli import options
from kerneldoctor.core import child, settings
from kerneldoctor.core.errors import bad_input
from kerneldoctor.core.text import shorten
from kerneldoctor.probe import interpreter

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--backend", "backends", multiple=True, metavar="NAME", help="Repeat it for fallbacks. Default: best.")
@options.exact
@click.option("--plan", metavar="FILE", help="Follow this plan, and time nothing.")
@click.option("--save-plan", metavar="FILE", help="At exit, write what was chosen as a plan.")
@options.machine
@options.sources
@click.option("-m", "module", is_flag=True, help="SCRIPT is a module's name, as for python -m.")
@click.argument("program", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT [ARG...]")
def run_command(program: tuple[str, ...], module: bool, python: str | None, **given: Any) -> int:
    """Run a Python program with the best kernel, without editing it.

    Whatever follows SCRIPT goes to the program, and the exit status is the program's.
    """
    if not program:
        raise bad_input("name the program to run", "For example: kerneldoctor run app.py")
    if not module and program[0] != "-" and not os.path.exists(program[0]):
        raise bad_input(f"there is no script at {shorten(program[0])!r}", "Give its path, or -m and a module's name.")
    executable = interpreter.program(python)
    _check(executable, **given)
    # The program may change its folder.
    for name in ("plan", "save_plan"):
        given[name] = given[name] and os.path.abspath(given[name])
    given["find_links"] = [place if "://" in place else os.path.abspath(place) for place in given["find_links"]]
    path = os.environ.get("PYTHONPATH")
    handed = {
        "options": given,
        "folders": [os.path.dirname(_PACKAGE), *(entry for entry in sys.path[1:] if os.path.isabs(entry))],
        "launcher": interpreter.launcher(),
        "variables": {} if path is None else {"PYTHONPATH": path},
    }
    startup, argv = os.path.join(_PACKAGE, "startup"), [executable, *interpreter.flags(executable)]
    env = {**os.environ, "_KERNELDOCTOR_RUN": marshal.dumps(handed, 2).hex()}
    if len(argv) > 1:  # an embedded Python, which ignores PYTHONPATH
        argv.append(os.path.join(startup, "sitecustomize.py"))
    else:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, path]))
    try:
        return child.become([*argv, *["-m"] * module, *program], env)
    except OSError as exc:
        raise bad_input(f"{executable!r} is not a Python that can be run: {exc.strerror}") from exc


def _check(executable: str, backends: tuple[str, ...], plan: str | None, save_plan: str | None, **given: Any) -> None:
    """Refuse bad options now, and not after a model has loaded. Each import is paid for only by its option."""
    assumed = settings.load(gpu=given["gpu"]).gpu
    if plan is not None:
        from kerneldoctor.attention import plans

        plans.load(plan)
    if save_plan is not None and not os.access(os.path.dirname(os.path.abspath(save_plan)), os.W_OK):
        raise bad_input(f"the plan cannot be written to {shorten(save_plan)}: its folder is missing or read-only")
    if backends or assumed is not None or given["app"] is not None:
        from kerneldoctor.catalogue import names

        if assumed is not None:
            names.assumed_hardware(assumed)
        if given["app"] is not None:
            names.app_name(given["app"])
        for word in backends:
            try:
                names.backend_name(word, ())
            except ValueError:  # a later diffusers may know it
                from kerneldoctor.probe.machine import probe_dispatcher
                from kerneldoctor.probe.site import Site

                names.backend_name(word, probe_dispatcher(Site(interpreter.find(executable).path)).names)
