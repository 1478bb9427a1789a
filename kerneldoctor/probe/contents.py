"""What a package's files say. A wheel and an installed package go through the same code."""

from __future__ import annotations

import ast
import contextlib
import os
import posixpath
import re
import zlib
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from typing import IO

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import Signature
from kerneldoctor.core.environment import Extension
from kerneldoctor.probe.binaries import BadBinary, Elf, open_binary
from kerneldoctor.probe.torch_build import Loader, newest

Opener = Callable[[str], AbstractContextManager[IO[bytes]]]
_BINARY = r"\.(so(\.[0-9.]+)?|pyd|dll)$"
_NOT_CODE = r"^\.\.|^[^/]+\.(dist-info|data)/|\.pyc$"
_MAX_HOPS = 4


def is_binary(path: str) -> bool:
    """By its name."""
    return re.search(_BINARY, path) is not None


def build_id(rows: Iterable[list[str]]) -> str:
    """A digest of RECORD that leaves out what installing adds or moves."""
    kept = sorted(f"{path},{digest}" for path, digest, _ in rows if digest and not re.search(_NOT_CODE, path))
    checksum = zlib.crc32("\n".join(kept).encode())
    return f"{checksum:08x}"


def read_marks(package: str, files: Collection[str], opener: Opener) -> tuple[str, ...]:
    """Which of the catalogue's telltale patterns the package's source holds; rules know a build by them."""
    marks = []
    for mark in catalogue.marks():
        if mark.package != package or mark.file not in files:
            continue
        with opener(mark.file) as file:
            text = file.read(256 << 10).decode(errors="replace").replace("\r\n", "\n")
        if not (mark.unless and re.search(mark.unless, text)):
            values = (match.groupdict().get("value", "") for match in re.finditer(mark.pattern, text))
            marks += [mark.name + value.replace(", ", ".") for value in values]
    return tuple(dict.fromkeys(marks))


def read_drift(package: str, files: Collection[str], opener: Opener) -> str | None:
    """How its function differs from the one in the catalogue."""
    spec = catalogue.packages().get(package)
    if spec is None or spec.signature is None:
        return None

    def read(path: str) -> bytes | None:
        if path not in files:
            return None
        with opener(path) as file:
            return file.read(1 << 20)

    return signature_drift(spec.signature, read)


def links_torch(files: Iterable[str], opener: Opener) -> bool:
    """Does any compiled file need a symbol of torch's? Such a package is for one torch, whatever it declares."""
    for path in files:
        if is_binary(path):
            with contextlib.suppress(BadBinary, PermissionError, FileNotFoundError), opener(path) as file:
                if open_binary(file).needs().torch_symbols:
                    return True
    return False


def read_extensions(files: Collection[str], opener: Opener, loader: Loader, root: str) -> tuple[Extension, ...]:
    """Every compiled file, compared with this torch. `root` is where the files lie, or would once installed."""
    paths = list(filter(is_binary, files))
    own = {posixpath.basename(path) for path in paths}
    extensions = [_read(path, opener, loader, own, root) for path in paths]
    return tuple(_without_siblings(extension, paths, opener) for extension in extensions)


def _read(path: str, opener: Opener, loader: Loader, own: set[str], root: str) -> Extension:
    try:
        with opener(path) as file:
            binary = open_binary(file)
            needs, gpu_code = binary.needs(), binary.gpu_code()
    except (BadBinary, PermissionError) as exc:
        return Extension(path, unreadable=str(exc), missing_symbols=None, gpu_code=None)
    missing = loader.missing_from_torch(needs.torch_symbols, type(binary))
    origin = os.path.dirname(os.path.join(root, path))
    first = [folder.replace("${ORIGIN}", origin).replace("$ORIGIN", origin) for folder in needs.search_path]
    missing_libraries = []
    if isinstance(binary, Elf):  # Windows searches in ways that cannot be followed from here
        missing_libraries = [name for name in needs.libraries if name not in own and not loader.find(name, first)]
    glibcxx = newest(needs.versions, "GLIBCXX_")
    return Extension(
        path,
        machine=binary.machine,
        libraries=needs.libraries,
        missing_libraries=tuple(missing_libraries),
        torch_symbols=len(needs.torch_symbols),
        missing_symbols=None if missing is None else tuple(sorted(missing)),
        glibc=newest(needs.versions, "GLIBC_"),
        glibcxx=glibcxx,
        system_glibcxx=loader.glibcxx if glibcxx else None,
        gpu_code=gpu_code,
        missing_versions=loader.missing_versions([pair for pair in needs.versioned if pair[0] not in own], first),
    )


def _without_siblings(extension: Extension, paths: list[str], opener: Opener) -> Extension:
    """A package may define names of its own in torch's namespaces, in a library that it ships."""
    missing = set(extension.missing_symbols or ())
    for path in paths:
        if missing and path != extension.path and posixpath.basename(path) in extension.libraries:
            try:
                with opener(path) as file:
                    missing -= open_binary(file).defines(missing)
            except (BadBinary, PermissionError):
                return extension._replace(missing_symbols=None)
            extension = extension._replace(missing_symbols=tuple(sorted(missing)))
    return extension


# Is a package's function as expected? Read from its source, since importing it would load torch.


def signature_drift(expected: Signature, read: Callable[[str], bytes | None]) -> str | None:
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
