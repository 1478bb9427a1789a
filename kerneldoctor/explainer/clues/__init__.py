"""Readers of error text, one for each area. Each looks at a Case and yields the causes that it sees."""

from __future__ import annotations

from kerneldoctor.explainer.case import Case, Clue
from kerneldoctor.explainer.clues import calls, gpus, hub, imports, installs, libraries, symbols, triton, versions

_AREAS = (symbols, libraries, gpus, triton, hub, imports, versions, installs, calls)


def read_clues(case: Case) -> list[Clue]:
    return [clue for area in _AREAS for reader in area.READERS for clue in reader(case)]
