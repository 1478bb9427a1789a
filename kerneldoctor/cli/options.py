"""The options that several commands share. Their variables are read by `settings`, for the library's sake."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from kerneldoctor.core.settings import gpu_list

F = TypeVar("F", bound=Callable[..., Any])

python = click.option(
    "--python", metavar="PATH", help="The interpreter, virtual environment or ComfyUI folder to work on."
)
gpu = click.option(
    "--gpu",
    multiple=True,
    callback=lambda _context, _parameter, typed: gpu_list(typed),
    metavar="SPEC[,SPEC...]",
    help="Assume this GPU: sm_89, 8.9, gfx942, 'RTX 4090'. A list, or the option repeated, means all of them.",
)
app = click.option(
    "--app", metavar="NAME", help="What calls the kernel: diffusers, comfyui, transformers or torch. Default: detected."
)
yes = click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
dry_run = click.option("--dry-run", is_flag=True, help="Show the plan and change nothing.")
exact = click.option("--exact", is_flag=True, help="Rule out kernels that quantise to 8 or 4 bits.")


def _complete(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    from kerneldoctor import catalogue

    return sorted(
        {name for name in ("auto", "best", *catalogue.backends(), *catalogue.aliases()) if name.startswith(typed)}
    )


def backends(*, required: bool) -> Callable[[F], F]:
    """The names of backends, with shell completion."""
    metavar = "BACKEND..." if required else "[BACKEND...]"
    return click.argument("backends", nargs=-1, required=required, metavar=metavar, shell_complete=_complete)


def sources(function: F) -> F:
    """The three options that say where wheels come from."""
    for option in (
        click.option("--no-index", is_flag=True, help="Use nothing but the wheelhouses: no index, and no Hub."),
        click.option("--find-links", multiple=True, metavar="DIR_OR_URL", help="A wheelhouse, tried first."),
        click.option(
            "--source",
            "sources",
            multiple=True,
            metavar="NAME[=URL]",
            help="Use only these sources, and consent to them: pip, pytorch, dao-ailab, astral, comfy-org, "
            "woct0rdho, mjun0812, nuget, or your own.",
        ),
    ):
        function = option(function)
    return function


def machine(function: F) -> F:
    """The three options that say what to work on."""
    return python(gpu(app(function)))


def printing(function: F) -> F:
    """These do not reach the command: `output` reads them from the context."""

    def remember(context: click.Context, parameter: click.Parameter, value: bool) -> None:
        context.meta[str(parameter.name)] = value

    for names, text in ((["--json"], "Print one JSON document."), (["--verbose", "-v"], "Show every detail.")):
        function = click.option(*names, is_flag=True, expose_value=False, callback=remember, help=text)(function)
    return function
