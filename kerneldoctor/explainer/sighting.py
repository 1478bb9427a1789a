"""One match in one case. It answers the conditions and fills in the wording of errors.json.

A term is `name`, `name argument` or either with `: pattern`, which gives the pattern's group in that value. Terms
combine with `not`, `<` (an older version), `AND` and `OR`, as in Python. In wording, arguments and patterns, `{term}`
is the term's value, and `{term|text}` has a fallback.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple

from kerneldoctor.core.finding import Finding, error
from kerneldoctor.core.versions import older
from kerneldoctor.explainer import data, terms
from kerneldoctor.explainer.case import Case
from kerneldoctor.explainer.search import Hit, within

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


class Sighting(NamedTuple):
    """A match, with the package that it is taken to be about."""

    case: Case
    hit: Hit
    given: Mapping[str, str]  # plain values, such as a pattern's detail
    own_terms: Mapping[str, str]
    package: str | None = None
    code: str = ""  # of the reading whose fix is being filled in

    def about(self, package: str | None) -> Sighting:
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
        """The first reading that applies, and those of its rivals that do."""
        first = next((reading for reading in readings if self.holds(reading.when)), None)
        if first is None:
            return
        for reading in (first, *(rival for rival in first.rivals if self.holds(rival.when))):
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
        if name in terms.ABOUT_TERM:
            return terms.ABOUT_TERM[name](self._term(argument).lower())
        if name in terms.ABOUT_PACKAGE:
            return terms.ABOUT_PACKAGE[name](self.case, self.package)
        if name in terms.ABOUT_FAULT:
            return terms.ABOUT_FAULT[name](self.case, self.hit, self.package, self.code)
        if name in terms.ABOUT_MATCH:
            return terms.ABOUT_MATCH[name](self.case, self.hit, argument)
        return terms.ABOUT_CASE[name](self.case, argument if name == "anywhere" else self.fill(argument))
