"""What the shapes in data.py cannot say: that ids are unique, and that every code, term and reader exists."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache

from kerneldoctor import catalogue
from kerneldoctor.core.finding import CODES
from kerneldoctor.explainer import data, terms
from kerneldoctor.explainer.readers import READERS
from kerneldoctor.explainer.sighting import PLACEHOLDER

_CODES = " ".join(CODES.values()).split()


@cache
def validate() -> None:
    """Raise ValueError for the first fault in errors.json or guesses.json."""
    errors, guesses = data.errors(), data.guesses()
    shared = {*terms.NAMES, *errors.terms, *errors.phrases}
    used = _names_in([*errors.terms.values(), *_placeholders(errors.phrases.values())])
    _require("errors.json", "term", used, shared)
    for name, ways in errors.settings.items():
        _require(f"errors.json: {name}", "app", ways, ["any", *catalogue.apps()])
    for entry in errors.errors:
        where = f"errors.json: {entry.id}"
        readings = _with_rivals(entry.readings)
        used = _names_in([entry.package, *entry.when, *entry.terms.values(), *_expressions(readings)])
        _require(where, "term", used, {*shared, *entry.terms, "detail"})
        _require(where, "reader", [entry.reader], ["", *READERS])
        _require(where, "code", [reading.code for reading in readings], _CODES)
        possible = _CODES if entry.reader else [reading.code for reading in readings]
        _require(where, "code", [pattern.code for pattern in entry.patterns], possible)

    _require("guesses.json", "term", _names_in(_expressions(guesses.readings)), {*shared, "complaint", "areas"})
    _require("guesses.json", "code", [reading.code for reading in guesses.readings], _CODES)
    for rule in guesses.rules:
        where = f"guesses.json: {rule.id}"
        _require(where, "code", [rule.code], [reading.code for reading in guesses.readings])
        _require(where, "vocabulary", re.findall(r"<(\w+)>", " ".join(rule.words)), guesses.vocabulary)

    ids = [pattern.id for entry in errors.errors for pattern in entry.patterns]
    for name, count in Counter([*ids, *(rule.id for rule in guesses.rules)]).items():
        if count > 1:
            raise ValueError(f"two patterns have the id {name}")


def _require(where: str, kind: str, used: Iterable[str], known: Iterable[str]) -> None:
    unknown = set(used).difference(known)
    if unknown:
        raise ValueError(f"{where} has the unknown {kind} {min(unknown)}")


def _with_rivals(readings: Iterable[data.Reading]) -> list[data.Reading]:
    return [each for reading in readings for each in (reading, *reading.rivals)]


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
