"""The installed distributions that bear on attention."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterable

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import Companion
from kerneldoctor.model.environment import Package
from kerneldoctor.model.versions import canonical
from kerneldoctor.probe import contents
from kerneldoctor.probe.loader import Loader
from kerneldoctor.probe.site import Dist, Site, read_text, record_rows
from kerneldoctor.system.watch import Watch

_RELEVANT = r"(?i)(kernels|diffusers|torch|[\w-]*triton[\w-]*|nvidia-cudnn[\w-]*|huggingface[-_]hub)(?![\w.-])"


def probe_packages(site: Site, loader: Loader, focus: Collection[str] | None) -> dict[str, Package]:
    """Kernel packages are read file by file; `focus` spares those that no model imports unasked."""
    packages = {}
    for name in catalogue.neighbours():
        dist = site.dist(name)
        if dist:
            package = outline(name, dist)
            wanted = (line for line in package.requires if re.match(_RELEVANT, line))
            packages[name] = package._replace(requires=tuple(wanted))
    for companion in catalogue.companions().values():
        copies = site.copies(companion.name)
        if copies:
            packages[companion.name] = _companion(companion, _current(copies), site, loader)
    for name, spec in catalogue.packages().items():
        modules = tuple(module.replace(".", os.sep) for module in spec.modules)
        module = site.module(modules[0])
        copies = site.copies(spec.distribution or name) or site.copies(name)
        if not copies:
            continue
        dist = _current(copies)
        root = dist.editable_folder() or dist.root
        ours = module is None or module.startswith((os.path.realpath(root) + os.sep, dist.root + os.sep))
        packages[name] = outline(name, dist)._replace(
            shadowed_by=None if ours else module,
            hides=tuple(copy.info for copy in copies if copy != dist),
        )
        if focus is None or name in focus or spec.imported_with_models:
            packages[name] = _examine(packages[name], dist, root, modules, site, loader)
    packages.update(_linked_dependencies(packages, site, loader))
    return packages


def _current(copies: list[Dist]) -> Dist:
    """With stale metadata beside the real one, the folder order is arbitrary; the newest tells the truth."""
    first = [copy for copy in copies if copy.root == copies[0].root]
    return max(first, key=lambda copy: Watch.signature(copy.info) or [])


def _companion(spec: Companion, dist: Dist, site: Site, loader: Loader) -> Package:
    """Only the few files that decide whether it imports are read, since every start of an app looks at them again."""
    for name in ("RECORD", "METADATA", "INSTALLER"):
        site.watch.exists(os.path.join(dist.info, name))
    package = outline(spec.name, dist)
    if site.module(spec.name) != os.path.join(dist.root, spec.name):  # these are not the files that would be imported
        return package
    rows = record_rows(dist.record())
    paths = [path for path, _, _ in rows] or _walk(dist.root, (spec.name,))
    marked = {mark.file for mark in catalogue.marks() if mark.package == spec.name}
    loads = re.compile(spec.loads) if spec.loads else None
    wanted = [path for path in paths if path in marked or (loads and loads.match(path))]
    present = [path for path in wanted if site.watch.exists(os.path.join(dist.root, path))]
    opener = _opener(dist.root)
    try:
        marks = contents.read_marks(spec.name, present, opener)
        extensions = contents.read_extensions(present, opener, loader, dist.root)
    except OSError:  # it went away, or cannot be read
        return package
    missing = tuple(path for path in wanted if path not in present and path not in marked)
    build = contents.build_id(rows) if rows else ""
    return package._replace(build=build, marks=marks, extensions=extensions, missing_files=missing)


def altered_files(dist: Dist) -> list[str]:
    """Those that are gone, and the sources that are not as installed. It reads them all, so no mere look asks."""
    import base64
    import hashlib

    found = []
    for path, digest, _ in record_rows(dist.record()):
        if path.endswith(".pyc") or path.startswith("..") or ".dist-info/" in path:
            continue
        try:
            with open(os.path.join(dist.root, path), "rb") as file:
                source = file.read() if path.endswith(".py") else None
        except OSError:
            found.append(path)
            continue
        if source is not None and digest.startswith("sha256="):
            now = base64.urlsafe_b64encode(hashlib.sha256(source).digest()).decode().rstrip("=")
            if digest.rstrip("=") != f"sha256={now}":
                found.append(path)
    return found


def _linked_dependencies(packages: dict[str, Package], site: Site, loader: Loader) -> dict[str, Package]:
    """What the kernel packages require, where that links torch."""
    kernels = [package for package in packages.values() if package.build and package.name in catalogue.packages()]
    names = _required_names(kernels) | set(catalogue.version_table("placeholders"))
    found = {}
    for name in sorted(names - {"torch", *catalogue.triton_names(), *catalogue.packages(), *catalogue.companions()}):
        dist = site.dist(name)
        if dist is None:
            continue
        files = [path for path, _, _ in record_rows(dist.record())]
        opener = _opener(dist.root)
        with contextlib.suppress(OSError):
            if contents.links_torch(files, opener):
                extensions = contents.read_extensions(files, opener, loader, dist.root)
                found[name] = (packages.get(name) or outline(name, dist))._replace(extensions=extensions)
    return found


def _required_names(packages: Iterable[Package]) -> set[str]:
    lines = [line for package in packages for line in package.requires if "extra" not in line]
    return {canonical(match[0]) for line in lines if (match := re.match(r"[\w.-]+", line))}


def _opener(root: str) -> contents.Opener:
    return lambda path: open(os.path.join(root, path), "rb")


def required_versions(packages: dict[str, Package], site: Site) -> dict[str, str]:
    """The versions of these packages, and of the installed ones that they or a Hub kernel require."""
    versions = {name: package.version for name, package in packages.items()}
    names = _required_names(packages.values())
    for name in (names | set(catalogue.version_table("hub_python").values())) - set(versions):
        dist = site.dist(name)
        if dist:
            versions[name] = dist.version()
    return dict(sorted(versions.items()))


def outline(name: str, dist: Dist) -> Package:
    """What its metadata says, without a look at its other files."""
    fields = dist.metadata()
    version = fields["version"][0] if "version" in fields else dist.version()
    conda = read_text(os.path.join(dist.info, "INSTALLER"), 100).strip() == "conda"
    return Package(name, version, tuple(fields.get("requires-dist", ())), dist.root, conda=conda)


def _examine(package: Package, dist: Dist, root: str, modules: tuple[str, ...], site: Site, loader: Loader) -> Package:
    site.watch.exists(os.path.join(dist.info, "RECORD"))
    site.watch.exists(os.path.join(dist.info, "METADATA"))
    rows = record_rows(dist.record()) if root == dist.root else []
    if not rows:  # editable, egg and distro installs list no files
        rows = [[path, f"mtime={os.path.getmtime(os.path.join(root, path))}", ""] for path in _walk(root, modules)]
    present, missing = [], []
    if root == dist.root and site.module(modules[0]) is None and not any(path.endswith(".pth") for path, _, _ in rows):
        missing.append(modules[0])
    for path, _, size in rows:
        if not (path.endswith(".pyc") or path.startswith("..") or ".dist-info/" in path):
            found = site.watch.size(os.path.join(root, path))
            # A patched source file is its owner's business; an emptied or absent one is damage.
            if found is None or (found == 0 and size not in ("", "0")):
                missing.append(path)
            else:
                present.append(path)
    opener = _opener(root)
    try:
        drift = contents.read_drift(package.name, present, opener)
        marks = contents.read_marks(package.name, present, opener)
        extensions = contents.read_extensions(present, opener, loader, root)
    except OSError as exc:  # it went away, or cannot be read
        return package._replace(missing_files=(*missing, str(exc.filename)))
    sizes = {path: size for path, _, size in rows if size.isdecimal()}
    missing += [e.path for e in extensions if e.unreadable and int(sizes.get(e.path, 0)) > _size(root, e.path, site)]
    return package._replace(
        build=contents.build_id(rows), marks=marks, extensions=extensions, missing_files=tuple(missing), drift=drift
    )


def _size(root: str, path: str, site: Site) -> int:
    return site.watch.size(os.path.join(root, path)) or 0


def _walk(root: str, modules: tuple[str, ...]) -> list[str]:
    found = []
    for module in modules:
        for folder, _, names in os.walk(os.path.join(root, module)):
            paths = (os.path.join(folder, name) for name in names)
            found += [os.path.relpath(path, root).replace(os.sep, "/") for path in paths if os.path.exists(path)]
    return found
