"""Hub kernels in a wheelhouse: the format that `download` writes and `install` verifies.

Each build is a folder `hub-kernels/OWNER--NAME/BUILD`, with its manifest and its files. A manifest is only a claim:
its hashes tell damage, and nothing in it decides trust.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kerneldoctor.core import storage
from kerneldoctor.core.errors import KernelDoctorError, bad_input
from kerneldoctor.core.serial import from_json, to_json
from kerneldoctor.core.text import listing, shorten
from kerneldoctor.hub import cache, variants
from kerneldoctor.hub.cache import Build, File
from kerneldoctor.hub.trust import COMMIT, Offer

FORMAT = 1
ROOT = "hub-kernels"
_MANIFEST = "kernel.json"
_FILES = "files"


class Manifest(NamedTuple):
    """What a folder says of the build in it."""

    repo: str
    kind: str
    ref: str
    commit: str
    variant: str
    saved: float  # seconds since 1970
    files: Mapping[str, File]


class SavedBuild(NamedTuple):
    """One build in a wheelhouse."""

    wheelhouse: str
    folder: str
    manifest: Manifest

    @property
    def files_folder(self) -> str:
        """Where its files lie."""
        return os.path.join(self.folder, _FILES)

    @property
    def offer(self) -> Offer:
        """What a grant would allow."""
        said = self.manifest
        files = tuple(f"build/{said.variant}/{path}" for path in said.files)
        return Offer(said.repo, said.repo.partition("/")[0], False, said.commit, files, self.wheelhouse)


def holding_kernels(wheelhouses: Iterable[str]) -> tuple[str, ...]:
    """The wheelhouses that are folders with Hub kernels in them."""
    return tuple(place for place in wheelhouses if "://" not in place and os.path.isdir(os.path.join(place, ROOT)))


def _repo_folder(wheelhouse: str, repo: str) -> str:
    return os.path.join(wheelhouse, ROOT, repo.lower().replace("/", "--"))


def _refused(folder: str, why: str) -> KernelDoctorError:
    fix = "Copy that folder again, whole; or move it away and run `kerneldoctor download` again."
    return KernelDoctorError("hub-tampered", f"the saved Hub kernel in {folder} is refused: {why}", fix)


def find(wheelhouses: Iterable[str], repo: str) -> list[SavedBuild]:
    """Every build of this repository, the last saved first. Raises for a manifest that cannot be used."""
    found = []
    for wheelhouse in wheelhouses:
        parent = _repo_folder(wheelhouse, repo)
        try:
            names = sorted(os.listdir(parent))
        except FileNotFoundError:
            continue
        except OSError as exc:
            raise _refused(parent, f"it cannot be read: {exc.strerror}") from exc
        for name in names:
            folder = os.path.join(parent, name)
            if os.path.isdir(folder) and not name.startswith("."):
                found.append(SavedBuild(wheelhouse, folder, _read_manifest(folder, repo)))
    return sorted(found, key=lambda item: item.manifest.saved, reverse=True)


def _read_manifest(folder: str, repo: str) -> Manifest:
    path = os.path.join(folder, _MANIFEST)
    if not os.path.isfile(path):
        raise _refused(folder, f"{_MANIFEST} is missing")
    try:
        manifest = from_json(Manifest, storage.read_document(path, FORMAT))
    except ValueError as exc:
        raise _refused(folder, shorten(str(exc))) from exc
    if manifest.repo.lower() != repo.lower() or manifest.kind not in ("kernels", "models"):
        raise _refused(folder, f"{_MANIFEST} names another repository than {repo}")
    if not re.fullmatch(COMMIT, manifest.commit) or variants.parse(manifest.variant) is None:
        raise _refused(folder, f"{_MANIFEST} names no commit, or no build")
    if not manifest.files:
        raise _refused(folder, f"{_MANIFEST} lists no file")
    for name in manifest.files:
        if not cache.is_plain_path(name) or cache.is_bytecode_cache(name):
            raise _refused(folder, f"the path {shorten(name, 80)!r} leaves the folder or is not a plain name")
    return manifest


def verified(item: SavedBuild) -> Build:
    """The build, once its folder is seen to hold exactly the listed files. Raises `hub-tampered`."""
    said = item.manifest
    try:
        faults = _faults(item)
        if faults:
            raise _refused(item.folder, listing(faults, 3))
        metadata = cache.Metadata()
        if "metadata.json" in said.files:
            with open(os.path.join(item.files_folder, "metadata.json"), "rb") as file:
                metadata = cache.parse_metadata(file.read())
    except OSError as exc:
        raise _refused(item.folder, f"{exc.filename} cannot be read: {exc.strerror}") from exc
    except ValueError as exc:
        raise _refused(item.folder, f"its metadata.json cannot be read: {shorten(str(exc))}") from exc
    for path, digest in metadata.digests.items():
        if path in said.files and not cache.matches_digest(said.files[path], digest):
            raise _refused(item.folder, f"{path} does not match the digest in the kernel's own metadata")
    return Build(said.repo, said.kind, said.ref, said.commit, said.variant, metadata, said.files, carried=True)


def _faults(item: SavedBuild) -> list[str]:
    expected, present = item.manifest.files, cache.list_files(item.files_folder)
    inside = os.path.join(os.path.realpath(item.wheelhouse), "")
    found = [f"{path} is missing" for path in sorted(expected.keys() - set(present))]
    for path in present:
        full = os.path.join(item.files_folder, path)
        if not os.path.realpath(full).startswith(inside):
            found.append(f"{path} leads out of the folder")
        elif path not in expected:
            found.append(f"{path} does not belong to it")
        elif not os.path.isfile(full) or cache.hashes(full)[0] != expected[path]:
            found.append(f"{path} has changed")
    return found


def copy(build: Build, source: str, target: str) -> None:
    """Copy the build's files to a new folder. It is the copies that are compared with its hashes."""
    for path, expected in build.files.items():
        file = os.path.join(target, path)
        storage.make_folder(os.path.dirname(file))
        shutil.copyfile(os.path.join(source, path), file)
        if cache.hashes(file)[0] != expected:
            raise _refused(source, f"{path} has changed")


@contextlib.contextmanager
def scratch(parent: str) -> Iterator[str]:
    """A folder to fill and then rename. Unlike tempfile's, others can read it as the umask allows."""
    folder = os.path.join(parent, f".{os.urandom(4).hex()}.part")
    storage.make_folder(folder)
    try:
        yield folder
    finally:
        storage.remove_tree(folder)


def put_in_place(build: Build, source: str) -> None:
    """Make the build's own folder a copy of the saved one."""
    with scratch(os.path.dirname(build.folder)) as folder:
        copy(build, source, os.path.join(folder, "new"))
        _swap(folder, build.folder)


def _swap(folder: str, target: str) -> None:
    """What was at the target leaves with the scratch folder."""
    if os.path.lexists(target):
        storage.rename(target, os.path.join(folder, "old"))
    storage.rename(os.path.join(folder, "new"), target)


def place_for(build: Build, wheelhouse: str) -> str:
    """Where it is saved. Raises UsageError rather than replace anything that no download has put there."""
    ref = re.sub(r"[^A-Za-z0-9]", "_", build.ref[:12])
    folder = os.path.join(_repo_folder(wheelhouse, build.repo), f"{ref}-{build.commit[:12]}-{build.variant}")
    if os.path.lexists(folder):
        try:
            ours = {_MANIFEST, *(f"{_FILES}/{path}" for path in _read_manifest(folder, build.repo).files)}
        except KernelDoctorError:
            ours = set()
        if not ours or not ours.issuperset(cache.list_files(folder)):
            raise bad_input(f"{folder} holds files that are not kerneldoctor's; move it away, or choose another --dest")
    return folder


def keep(build: Build, files: str, wheelhouse: str) -> None:
    """Move these files, which are the build's and lie on the same file system, into the wheelhouse."""
    target = place_for(build, wheelhouse)
    manifest = Manifest(build.repo, build.kind, build.ref, build.commit, build.variant, time.time(), build.files)
    with scratch(os.path.join(wheelhouse, ROOT)) as folder:
        storage.write_document(os.path.join(folder, "new", _MANIFEST), FORMAT, to_json(manifest))
        storage.rename(files, os.path.join(folder, "new", _FILES))
        storage.make_folder(os.path.dirname(target))
        _swap(folder, target)
