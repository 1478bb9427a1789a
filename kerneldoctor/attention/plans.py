"""Tuning's choices as a file, which another machine can follow without timing anything."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable

from kerneldoctor.attention.counters import Selection, TuningPlan
from kerneldoctor.core import storage
from kerneldoctor.core.errors import bad_input
from kerneldoctor.core.text import shorten

FORMAT = 1
_MAX_BYTES = 1 << 20
_FIX = "Make a new one with report.save(path)."


def save(path: str | os.PathLike[str], selections: Iterable[Selection], followed: TuningPlan | None) -> None:
    """For each kind of call, the kernels to try in turn. Raises UsageError."""
    kinds: dict[str, list[str]] = {}
    # A kind may have raced twice, as on a side stream with fewer kernels. The fullest race comes first.
    for selection in sorted(selections, key=lambda each: (each.kernel != "sparse", -len(each.times))):
        kernels = kinds.setdefault(str(selection.kind.rounded()), [])
        kernels += [name for name in selection.order if name not in (*kernels, "native")]
    kinds.update({kind: list(kernels) for kind, kernels in followed or ()})
    if not kinds:
        raise bad_input("there is no plan to save yet", "Run the model first.")
    try:
        storage.write_document(os.path.abspath(path), FORMAT, {"kernels": dict(sorted(kinds.items()))})
    except OSError as exc:
        raise bad_input(f"the plan cannot be written to {shorten(os.fspath(path))}: {exc.strerror}") from exc


def load(path: str | os.PathLike[str]) -> TuningPlan:
    """Raises UsageError."""
    name = f"the plan {shorten(os.fspath(path))}"
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError("it is larger than 1 MiB")
        document = json.loads(data)
    except OSError as exc:
        raise bad_input(f"{name} cannot be read: {exc.strerror}") from exc
    except (ValueError, RecursionError) as exc:
        raise bad_input(f"{name} is damaged: {exc}", _FIX) from exc
    if not isinstance(document, dict) or "format" not in document:
        raise bad_input(f"{name} is damaged: it has no format version", _FIX)
    if document["format"] != FORMAT:
        message = f"{name} has format {shorten(repr(document['format']))}, and this kerneldoctor reads format {FORMAT}"
        raise bad_input(message, "Upgrade kerneldoctor.")
    kinds = document.get("kernels")
    if not isinstance(kinds, dict) or not all(map(_is_names, kinds.values())):
        raise bad_input(f'{name} is damaged: "kernels" must give a list of names for each kind of call', _FIX)
    return tuple((kind, tuple(kernels)) for kind, kernels in kinds.items())


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)
