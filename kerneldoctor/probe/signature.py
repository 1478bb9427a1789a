"""Is a package's function as expected? Read from its source, since importing it would load torch."""

from __future__ import annotations

import ast
from collections.abc import Callable

from kerneldoctor.catalogue.types import Signature

_MAX_HOPS = 4


def drift(expected: Signature, read: Callable[[str], bytes | None]) -> str | None:
    """How it differs, or None if it does not or that cannot be told. `read` gives a file of the package, or None."""
    module, name = expected.module, expected.name
    for _ in range(_MAX_HOPS):
        path = module.replace(".", "/")
        package_source = read(f"{path}/__init__.py")
        source = package_source or read(f"{path}.py")
        if source is None:
            return None
        if name.encode() not in source and b"*" not in source and b"__getattr__" not in source:
            return f"has no {expected.name}"
        try:
            statements = ast.parse(source).body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None
        definition = _last_definition(statements, name)
        if isinstance(definition, ast.FunctionDef):
            return _compare(expected, definition.args)
        if definition is None:
            return None
        name = next(alias.name for alias in definition.names if (alias.asname or alias.name) == name)
        module = _imported_module(definition, module if package_source else module.rpartition(".")[0])
    return None


def _last_definition(statements: list[ast.stmt], name: str) -> ast.FunctionDef | ast.ImportFrom | None:
    for node in reversed(statements):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and any((alias.asname or alias.name) == name for alias in node.names):
            return node
    return None


def _imported_module(node: ast.ImportFrom, package: str) -> str:
    parents = package.split(".")
    start = parents[: len(parents) - node.level + 1] if node.level else []
    return ".".join([*start, *filter(None, [node.module])])


def _compare(expected: Signature, found: ast.arguments) -> str | None:
    positional = [argument.arg for argument in (*found.posonlyargs, *found.args)]
    if len(positional) < expected.positional and found.vararg is None:
        return f"has an {expected.name} that does not take {expected.positional} tensors"
    keywords = [*positional[expected.positional :], *(argument.arg for argument in found.kwonlyargs)]
    for name in expected.keywords:
        if name not in keywords and found.kwarg is None:
            return f"has an {expected.name} that does not take {name}"
    required = positional[expected.positional : len(positional) - len(found.defaults)]
    for argument, default in zip(found.kwonlyargs, found.kw_defaults, strict=True):
        if default is None:
            required.append(argument.arg)
    for name in required:
        if name not in expected.keywords:
            return f"has an {expected.name} that also needs {name}"
    return None
