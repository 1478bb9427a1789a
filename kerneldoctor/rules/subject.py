"""Findings about one build, which carry it as a fact beside their text."""

from __future__ import annotations

from typing import NamedTuple

from kerneldoctor.model import finding
from kerneldoctor.model.environment import Package
from kerneldoctor.model.finding import Finding
from kerneldoctor.model.text import printable, redact


class Subject(NamedTuple):
    """A package, or one of its files. Each `predicate` completes a sentence that begins with it."""

    name: str
    version: str
    path: str | None = None

    @staticmethod
    def of(package: Package, path: str | None = None) -> Subject:
        """This package, or with a path that file of it."""
        return Subject(package.name, package.version, path)

    @property
    def label(self) -> str:
        """As a message names it."""
        whole = f"{self.name} {self.version}"
        return f"{whole} ({self.path})" if self.path else whole

    def error(self, code: str, predicate: str, fix: str = "") -> Finding:
        """An error that says this of it."""
        made = finding.error(code, f"{self.label} {predicate}", fix)
        return made.about(package=self.name, path=self.path, predicate=redact(printable(predicate)))

    def warning(self, code: str, predicate: str, fix: str = "") -> Finding:
        """A warning that says this of it."""
        return self.error(code, predicate, fix)._replace(severity="warning")

    def note(self, code: str, predicate: str, fix: str = "") -> Finding:
        """A note that says this of it."""
        return self.error(code, predicate, fix)._replace(severity="note")
