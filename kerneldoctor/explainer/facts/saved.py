"""kerneldoctor's own JSON, alone or pasted inside other text."""

from __future__ import annotations

import json
import re
from itertools import islice
from typing import Any, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core.environment import App, Environment
from kerneldoctor.core.errors import bad_input
from kerneldoctor.core.report import SCHEMA, CheckReport
from kerneldoctor.core.serial import from_json
from kerneldoctor.core.text import shorten
from kerneldoctor.explainer.cleaning import without_prefixes
from kerneldoctor.explainer.facts.disarming import disarmed, without_fix
from kerneldoctor.rules import apps
from kerneldoctor.rules.machine import with_rocm_gpu

_KEYS = "|".join(("schema", *CheckReport._fields))  # a tool that passed the report on may have put any of them first
_START = re.compile(rf'\{{\s{{0,200}}"(?:{_KEYS})"\s{{0,9}}:')
_TRIES = 20
_AGAIN = "Save it again with kerneldoctor check --json."


class Saved(NamedTuple):
    """A saved `check --json` inside a text."""

    env: Environment
    named: tuple[str, ...]  # the backends that the check was asked about; none for a bare one
    rest: str  # the text around the document


def find_saved(text: str, *, last_try: bool = False) -> Saved | None:
    """On the last try, a document that does not parse is refused: read as a log, its notes would pass for errors."""
    if '"environment"' not in text or '"dispatcher"' not in text:
        return None
    saved = _first_in(text) or _first_in(text := without_prefixes(f"\n{text}"))
    if saved is None and last_try and _START.search(text):
        raise bad_input("the saved report is not valid JSON: it was cut short or edited", _AGAIN)
    return saved


def _first_in(text: str) -> Saved | None:
    for start in islice(_START.finditer(text), _TRIES):
        window = text[start.start() :]
        try:
            # Line breaks mean nothing in JSON, and a terminal may have put some inside its strings.
            document, size = json.JSONDecoder(object_hook=without_fix).raw_decode(
                window.replace("\n", "").replace("\r", "")
            )
        except (ValueError, RecursionError):
            continue
        if isinstance(document.get("environment"), dict) and "dispatcher" in document["environment"]:
            if document.get("schema", SCHEMA) != SCHEMA:
                message = f"the saved report has schema {shorten(repr(document['schema']), 20)}, not {SCHEMA}"
                raise bad_input(message, "Upgrade kerneldoctor.")
            env = disarmed(with_rocm_gpu(_environment(document["environment"])))
            if "app" not in document["environment"]:  # 0.1.0 knew only diffusers
                env = apps.with_app(
                    env, App("comfyui" if env.python.installer == "embedded" else apps.detect(env.versions))
                )
            rest = text[: start.start()] + "\n" + text[start.start() + _with_breaks(window, size) :]
            return Saved(env, _named(document, env), rest)
    return None


def _environment(value: object) -> Environment:
    try:
        env = from_json(Environment, value)
        # The rules rely on these, and no probe writes anything else.
        if not env.dispatcher.names:
            raise ValueError("it lists no backend")
        if any(name != package.name for name, package in env.packages.items()):
            raise ValueError("a package is listed under another's name")
        if re.search(r"[0-9]{200}", json.dumps(value)):
            raise ValueError("a number is too long")
    except ValueError as fault:
        message = f"the saved report is damaged: {shorten(str(fault), 200)}"
        raise bad_input(message, _AGAIN) from None
    return env


def _with_breaks(window: str, size: int) -> int:
    """The length of the start of `window` that has `size` characters besides its line breaks."""
    for line in re.finditer(r"[^\r\n]+", window):
        size -= len(line[0])
        if size <= 0:
            return line.end() + size
    return len(window)


def _named(document: dict[str, Any], env: Environment) -> tuple[str, ...]:
    rows = document.get("backends")
    names = [row.get("name") for row in rows if isinstance(row, dict)] if isinstance(rows, list) else []
    named = tuple(dict.fromkeys(name for name in names if isinstance(name, str)))
    return () if set(named) >= set(map(catalogue.from_diffusers, env.dispatcher.names)) else named
