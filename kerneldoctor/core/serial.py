"""Frozen data to and from JSON values."""

from __future__ import annotations

import collections.abc
import types
from functools import cache
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from kerneldoctor.core.finding import Finding

T = TypeVar("T")
# What reading a document of the wrong shape may raise.
MALFORMED = (AssertionError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)
_hints = cache(get_type_hints)


def to_json(value: object, *, commands: bool = False) -> Any:
    """Named tuples become objects, and other tuples lists. `commands` adds each finding's; stored files have none."""
    if commands and isinstance(value, Finding):
        value = {**value._asdict(), "command": value.command}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, collections.abc.Mapping):
        return {key: to_json(item, commands=commands) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [to_json(item, commands=commands) for item in value]
    return str(value) if isinstance(value, str) else value


def from_json(kind: type[T], value: object, where: str = "", *, strict: bool = False) -> T:
    """Build a `kind`, raising ValueError that names the field.

    Unknown fields are ignored, so that newer files open, unless `strict` makes them an error.
    """
    return cast(T, _build(kind, value, where or kind.__name__.lower(), strict))


def _build(kind: Any, value: Any, where: str, strict: bool) -> Any:
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return None if value is None else _build(args[0], value, where, strict)
    if origin is Literal and value in args:
        return value
    if origin is tuple and isinstance(value, list):
        return tuple(_build(args[0], item, f"{where}[{index}]", strict) for index, item in enumerate(value))
    if origin is collections.abc.Mapping and isinstance(value, dict):
        return {key: _build(args[1], item, f"{where}.{key}", strict) for key, item in value.items()}
    if hasattr(kind, "_fields") and isinstance(value, dict):
        return _record(kind, value, where, strict)
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"{where} has the wrong type")


def _record(kind: Any, value: dict[str, Any], where: str, strict: bool) -> Any:
    for name in kind._fields:
        if name not in value and name not in kind._field_defaults:
            raise ValueError(f"{where} lacks {name}")
    hints, fields = _hints(kind), {}
    for name, item in value.items():
        if name in hints:
            fields[name] = _build(hints[name], item, f"{where}.{name}", strict)
        elif strict:
            raise ValueError(f"{where} has the unknown key {name}")
    return kind(**fields)
