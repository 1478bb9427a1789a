"""The receipt that the Hub's cache implies for a build that `kernels` downloaded by itself."""

from __future__ import annotations

import json
import os

from kerneldoctor.hub import cache, integrity
from kerneldoctor.hub.cache import Build, File

_METADATA = ("metadata.json", "metadata.json.sigstore")  # no code, and outside the digests that they carry


def vouched_for(build: Build) -> Build | None:
    """The build with its metadata and files, or None if it is incomplete or nothing says what its files must be.

    A file that fails its hash gets a receipt that it cannot match, and a stray one gets none.
    """
    try:
        with open(os.path.join(build.folder, "metadata.json"), "rb") as stream:
            build = build._replace(metadata=cache.parse_metadata(stream.read()))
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
    for path in integrity.listing(build.folder):
        full = os.path.join(build.folder, path)
        if os.path.islink(full):
            names[path] = os.path.basename(os.readlink(full))
    return names


def _listed_hashes(build: Build) -> dict[str, str | None]:
    """The hashes in the Hub's listing of the commit, which recent huggingface_hub keeps beside the files."""
    prefix = f"build/{build.variant}/"
    hashes: dict[str, str | None] = {}
    try:
        with open(os.path.join(cache.repo_folder(build.repo, build.kind), "trees", f"{build.commit}.json"), "rb") as f:
            listing = json.load(f)
        if listing["format_version"] != 1:
            return {}
        for path, row in listing["files"].items():
            if path.startswith(prefix) and not integrity.is_bytecode_cache(path):
                hashes[path.removeprefix(prefix)] = str(row.get("lfs_sha256") or row["blob_id"])
    except (OSError, ValueError, AttributeError, KeyError, TypeError, RecursionError):
        return {}
    return hashes


def _digested_paths(build: Build) -> dict[str, str | None]:
    """With neither links nor a listing, only the metadata's own digests vouch for the code."""
    # kerneldoctor's downloads are plain files too. One that failed its import test has no ref, and must not count.
    if build.ref == build.commit or cache.read_ref(build.repo, build.kind, build.ref) != build.commit:
        return {}
    present = integrity.listing(build.folder)
    return {path: None for path in present if path in build.metadata.digests or path in _METADATA}


def _receipt(build: Build, path: str, hub_hash: str | None) -> File:
    """`hub_hash` is a sha256 or a git id, and is None only for a file that has a digest or is the metadata."""
    file, git_id = integrity.hashes(os.path.join(build.folder, path))
    digest = build.metadata.digests.get(path)
    if digest is None and hub_hash in (None, file.sha256, git_id):
        return file
    if digest is not None and integrity.matches_digest(file, digest):
        return file
    return file._replace(sha256="")
