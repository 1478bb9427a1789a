"""Changes to other people's objects."""

from __future__ import annotations

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

# Attribute changes that can be taken back exactly.

ABSENT: Any = object()
Sync = Callable[[Any], None]
_serial = itertools.count()
_open: weakref.WeakSet[Changes] = weakref.WeakSet()


class _Entry(NamedTuple):
    holder: weakref.ref[Any]  # a report must not keep a model in memory
    before: object
    sync: Sync | None


class Changes:
    """All that one application set, with what was there before."""

    def __init__(self) -> None:
        self._order = next(_serial)
        self._entries: dict[tuple[int, str], _Entry] = {}
        _open.add(self)

    def set(self, holder: Any, name: str, value: object, sync: Sync | None = None) -> None:
        """Set an instance attribute, or remove it with ABSENT. `sync` runs after this change and after its undoing."""
        entry = _Entry(weakref.ref(holder), vars(holder).get(name, ABSENT), sync)
        _put(holder, name, value, sync)
        earlier = self._entries.get((id(holder), name))
        if earlier is None or earlier.holder() is not holder:  # a dead holder's address may be used again
            self._entries[id(holder), name] = entry

    def undo(self) -> None:
        """Later changes to the same attributes are gone too, so undoing those afterwards brings nothing back."""
        later = [other for other in list(_open) if other._order > self._order]
        while self._entries:
            key, entry = self._entries.popitem()
            holder = entry.holder()
            if holder is not None:
                _put(holder, key[1], entry.before, entry.sync)
                for other in later:
                    other._entries.pop(key, None)


def _put(holder: Any, name: str, value: object, sync: Sync | None) -> None:
    if value is not ABSENT:
        setattr(holder, name, value)
    elif name in vars(holder):
        delattr(holder, name)
    if sync:
        sync(holder)


# Hears of the calls by which an app replaces a part of a model or a pipeline.

_WRAPPED = "_kerneldoctor_observed"


def around(kind: type, name: str, observer: Callable[..., Any]) -> None:
    """Have a method that diffusers defines go through `observer(method, self, ...)` from now on.

    It is set on the class, since an instance's attribute would follow it into copies and pickles.
    """
    for base in kind.__mro__:
        method = vars(base).get(name)
        if base.__module__.startswith("diffusers.") and inspect.isfunction(method):
            if not hasattr(method, _WRAPPED):
                setattr(base, name, _observed(method, observer))
            return


def _observed(method: Callable[..., Any], observer: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def observed(*args: Any, **kwargs: Any) -> Any:
        return observer(method, *args, **kwargs)

    setattr(observed, _WRAPPED, True)
    return observed
