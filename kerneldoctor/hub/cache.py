"""Kernel builds in the Hub's cache, and the receipts that say what their files must be."""

from __future__ import annotations

import base64
import hashlib
import importlib.util
import json
import marshal
import os
import re
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core import storage
from kerneldoctor.core.environment import HubRef
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.serial import from_json, to_json
from kerneldoctor.core.versions import numbers
from kerneldoctor.hub.trust import COMMIT, is_repo

FORMAT = 1
_QUICK_LIMIT = 8 << 20
_METADATA = ("metadata.json", "metadata.json.sigstore")  # no code, and outside the digests that they carry


class File(NamedTuple):
    """What a receipt holds of one file; the hash is in hex."""

    sha256: str
    size: int


class Metadata(NamedTuple):
    """The part of a build's metadata.json that matters here."""

    python_depends: tuple[str, ...] = ()  # distribution names
    kernels_floor: str | None = None
    depends: tuple[HubRef, ...] = ()
    archs: tuple[str, ...] = ()
    digests: Mapping[str, str] = {}  # base64 sha256, by path


class Build(NamedTuple):
    """One variant of a kernel at one commit. With its `files` it is a receipt."""

    repo: str
    kind: str  # "kernels" or "models": the Hub's repository type
    ref: str
    commit: str
    variant: str
    metadata: Metadata = Metadata()
    files: Mapping[str, File] = {}
    carried: bool = False  # it came from a wheelhouse, so only a grant lets it run, whoever it names as its publisher

    @property
    def folder(self) -> str:
        """Where it lies, or will once downloaded."""
        if self.carried:  # in the Hub's cache, plain `kernels` would take it for the publisher's own files
            return storage.data_path("hub", "carried", storage.digest(self.repo.lower(), self.commit), self.variant)
        return os.path.join(repo_folder(self.repo, self.kind), "snapshots", self.commit, "build", self.variant)


class Receipts(NamedTuple):
    """All that is recorded about one repository."""

    publisher_trusted: bool = False  # as the Hub last said
    builds: tuple[Build, ...] = ()  # newest first


def hf_home() -> str:
    """huggingface_hub's own folder, found by its rules."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return os.path.expandvars(storage.expand_home(os.environ.get("HF_HOME") or default))


def repo_folder(repo: str, kind: str) -> str:
    """The repository's folder in the cache that `kernels` would use."""
    root = (
        os.environ.get("KERNELS_CACHE")
        or os.environ.get("HF_HUB_CACHE")
        or os.environ.get("HUGGINGFACE_HUB_CACHE")
        or os.path.join(hf_home(), "hub")
    )
    return os.path.abspath(os.path.join(storage.expand_home(root), f"{kind}--{repo.replace('/', '--')}"))


def parse_metadata(data: bytes) -> Metadata:
    """Raises ValueError for anything that is not metadata."""
    try:
        fields: dict[str, Any] = json.loads(data)
        depends = [
            {"repo": row["repo-id"], "ref": row.get("revision") or f"v{int(row['version'])}"}
            for row in fields.get("kernel-depends") or ()
        ]
        # Only the names that `kernels` itself allows: metadata must not be able to ask for any package it likes.
        known = catalogue.version_table("hub_python")
        digest = fields.get("digest") or {}
        values = {
            "python_depends": [known[name] for name in fields.get("python-depends") or () if name in known],
            "kernels_floor": fields.get("kernels-minver"),
            "depends": depends,
            "archs": (fields.get("backend") or {}).get("archs") or [],
            "digests": digest["files"] if digest.get("algorithm") == "sha256" else {},
        }
    except (AttributeError, KeyError, TypeError, OverflowError, RecursionError) as exc:
        raise ValueError(f"unexpected content ({exc})") from exc
    metadata = from_json(Metadata, values)
    if not all(is_repo(item.repo) for item in metadata.depends):
        raise ValueError("it depends on something that is no repository")
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)*", (metadata.kernels_floor or "0").partition("-")[0]):
        raise ValueError("its kernels-minver is no version")
    return metadata


def _receipts_path(repo: str) -> str:
    return storage.data_path("hub", f"{repo.lower().replace('/', '--')}.json")


def read_receipts(repo: str) -> Receipts:
    """Raises `store-damaged`."""
    path = _receipts_path(repo)
    try:
        receipts = from_json(Receipts, storage.read_document(path, FORMAT) or {})
    except ValueError as exc:
        raise storage.damaged(path, str(exc)) from exc
    if not all(b.repo.lower() == repo.lower() and re.fullmatch(COMMIT, b.commit) for b in receipts.builds):
        raise storage.damaged(path, "it names another repository, or no commit")
    return receipts


def record(repo: str, build: Build | None = None, publisher_trusted: bool | None = None) -> None:
    """Store a build's receipt, what the Hub says of its publisher, or both."""
    path = _receipts_path(repo)
    with storage.locked(path):
        try:
            receipts = read_receipts(repo)
        except KernelDoctorError:
            os.replace(path, f"{path}.unreadable")  # a download renews it; the old bytes are kept
            receipts = Receipts()
        if build:
            others = [old for old in receipts.builds if (old.ref, old.folder) != (build.ref, build.folder)]
            receipts = receipts._replace(builds=(build, *others))
        if publisher_trusted is not None:
            receipts = receipts._replace(publisher_trusted=publisher_trusted)
        storage.write_document(path, FORMAT, to_json(receipts))


def read_ref(repo: str, kind: str, ref: str) -> str | None:
    """The commit that a branch stands for in the cache, if any. A commit stands for itself."""
    if re.fullmatch(COMMIT, ref):
        return ref
    try:
        with open(os.path.join(repo_folder(repo, kind), "refs", ref), encoding="ascii") as file:
            commit = file.read(64).strip()
    except (OSError, ValueError):
        return None
    return commit if re.fullmatch(COMMIT, commit) else None


def write_ref(build: Build, *, replace: bool) -> None:
    """Record which commit the build's branch is at, as huggingface_hub does. Raises OSError."""
    if not re.fullmatch(r"\w[\w.-]{0,100}", build.ref, re.ASCII) or re.fullmatch(COMMIT, build.ref):
        return
    root = repo_folder(build.repo, build.kind)
    path = os.path.join(root, "refs", build.ref)
    if replace or not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        partial = os.path.join(root, f"ref-{os.urandom(6).hex()}.incomplete")
        with open(partial, "w", encoding="ascii") as file:
            file.write(build.commit)
        os.replace(partial, path)


def needs(builds: Iterable[Build]) -> tuple[tuple[str, ...], str | None]:
    """The Python packages that these builds need, and the oldest `kernels` that loads them all."""
    metadata = [build.metadata for build in builds]
    floors = [item.kernels_floor for item in metadata if item.kernels_floor]
    packages = dict.fromkeys(name for item in metadata for name in item.python_depends)
    return tuple(packages), max(floors, key=numbers, default=None)


# Are a kernel's files exactly those that were downloaded?


def hashes(path: str) -> tuple[File, str]:
    """The file's sha256 and size, and its git object id."""
    size = os.path.getsize(path)
    sha256, git = hashlib.sha256(), hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            sha256.update(block)
            if size <= 2 * _QUICK_LIMIT:  # the Hub keeps files above 10 MB in LFS, named by their sha256
                git.update(block)
    return File(sha256.hexdigest(), size), git.hexdigest()


def matches_digest(file: File, digest: str) -> bool:
    """Compares with a digest from metadata.json, which is in base64."""
    return base64.b64encode(bytes.fromhex(file.sha256)).decode() == digest


def list_files(folder: str) -> list[str]:
    """Every file and every link to a folder, as paths with forward slashes."""
    found = []
    for parent, folders, names in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        found += [os.path.relpath(os.path.join(parent, name), folder).replace(os.sep, "/") for name in names + links]
    return sorted(found)


def is_plain_path(path: str) -> bool:
    """Does this relative path stay inside its folder, on any system?"""
    return not re.search(r"(^|/)\.{0,2}(/|$)|[\\:\x00-\x1f]", path)


def is_bytecode_cache(path: str) -> bool:
    """Python reads these only beside their source. The digits are another process's half-written file."""
    return bool(re.search(r"(^|/)__pycache__/[^/]+\.[\w-]+\.pyc(\.\d+)?$", path))


def bytecode(folder: str) -> list[str]:
    """The full paths of the cached bytecode under a folder."""
    return [os.path.join(folder, path) for path in list_files(folder) if is_bytecode_cache(path)]


def faults(build: Build, *, thorough: bool) -> list[str]:
    """What differs from the receipt. Unless `thorough`, it compares only the size of files above 8 MiB."""
    present = list_files(build.folder)
    found = [f"{path} is missing" for path in build.files if path not in present]
    for path in present:
        full, expected = os.path.join(build.folder, path), build.files.get(path)
        try:
            if expected is None:
                if not is_bytecode_cache(path):
                    found.append(f"{path} does not belong to it")
                elif foreign_bytecode(full):
                    found.append(f"{path} was not compiled from its source")
            elif _has_changed(full, expected, thorough):
                found.append(f"{path} has changed")
        except OSError as exc:
            if expected or not isinstance(exc, FileNotFoundError):
                found.append(f"{path} cannot be read")
    return found


def _has_changed(path: str, expected: File, thorough: bool) -> bool:
    if os.path.getsize(path) != expected.size:
        return True
    if not thorough and expected.size > _QUICK_LIMIT:
        return False
    return hashes(path)[0] != expected


def foreign_bytecode(path: str) -> bool:
    """Would this interpreter run this cached bytecode in place of the source, and is it other code?"""
    match = re.fullmatch(rf"(.+)\.{sys.implementation.cache_tag}(?:\.opt-([12]))?\.pyc", os.path.basename(path))
    if not match:
        return False
    source = os.path.join(os.path.dirname(os.path.dirname(path)), f"{match[1]}.py")
    if not os.path.exists(source):
        return False
    stat = os.stat(source)
    with open(path, "rb") as file:
        data = file.read()
    stamp = b"".join((value & 0xFFFFFFFF).to_bytes(4, "little") for value in (int(stat.st_mtime), stat.st_size))
    if data[:4] != importlib.util.MAGIC_NUMBER or (data[4:8] == bytes(4) and data[8:16] != stamp):
        return False  # Python will compile the source afresh
    with open(source, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            code = compile(file.read(), source, "exec", dont_inherit=True, optimize=int(match[2] or 0))
            return bool(marshal.loads(data[16:]) != code)
        except (EOFError, SyntaxError, TypeError, ValueError):
            return True


# The receipt that the Hub's cache implies for a build that `kernels` downloaded by itself.


def implied_receipt(build: Build) -> Build | None:
    """The build with its metadata and files, or None if it is incomplete or nothing says what its files must be.

    A file that fails its hash gets a receipt that it cannot match, and a stray one gets none.
    """
    try:
        with open(os.path.join(build.folder, "metadata.json"), "rb") as stream:
            build = build._replace(metadata=parse_metadata(stream.read()))
        expected = _blob_names(build) or _listed_hashes(build) or _digested_paths(build)
        files = {path: _receipt(build, path, name) for path, name in expected.items()}
    except (OSError, ValueError):
        return None
    has_module = any(path.endswith(("__init__.py", ".zip")) for path in files)
    if not has_module or not set(build.metadata.digests) <= set(files):
        return None
    return build._replace(files=files)


def _blob_names(build: Build) -> dict[str, str | None]:
    """Where the cache has symlinks, each file links to a blob that is named after its hash."""
    names: dict[str, str | None] = {}
    for path in list_files(build.folder):
        full = os.path.join(build.folder, path)
        if os.path.islink(full):
            names[path] = os.path.basename(os.readlink(full))
    return names


def _listed_hashes(build: Build) -> dict[str, str | None]:
    """The hashes in the Hub's listing of the commit, which recent huggingface_hub keeps beside the files."""
    prefix = f"build/{build.variant}/"
    hashes: dict[str, str | None] = {}
    try:
        with open(os.path.join(repo_folder(build.repo, build.kind), "trees", f"{build.commit}.json"), "rb") as f:
            listing = json.load(f)
        if listing["format_version"] != 1:
            return {}
        for path, row in listing["files"].items():
            if path.startswith(prefix) and not is_bytecode_cache(path):
                hashes[path.removeprefix(prefix)] = str(row.get("lfs_sha256") or row["blob_id"])
    except (OSError, ValueError, AttributeError, KeyError, TypeError, RecursionError):
        return {}
    return hashes


def _digested_paths(build: Build) -> dict[str, str | None]:
    """With neither links nor a listing, only the metadata's own digests cover the code."""
    # kerneldoctor's downloads are plain files too. One that failed its import test has no ref, and must not count.
    if build.ref == build.commit or read_ref(build.repo, build.kind, build.ref) != build.commit:
        return {}
    present = list_files(build.folder)
    return {path: None for path in present if path in build.metadata.digests or path in _METADATA}


def _receipt(build: Build, path: str, hub_hash: str | None) -> File:
    """`hub_hash` is a sha256 or a git id, and is None only for a file that has a digest or is the metadata."""
    file, git_id = hashes(os.path.join(build.folder, path))
    digest = build.metadata.digests.get(path)
    if digest is None and hub_hash in (None, file.sha256, git_id):
        return file
    if digest is not None and matches_digest(file, digest):
        return file
    return file._replace(sha256="")
