"""The installed distributions that bear on attention."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
from collections.abc import Collection, Iterable

from kerneldoctor import catalogue
from kerneldoctor.catalogue.types import Addon, PackageSpec
from kerneldoctor.core.environment import Package, Python
from kerneldoctor.core.versions import canonical, numbers
from kerneldoctor.probe import contents, torch_build
from kerneldoctor.probe.site import (
    Dist,
    Site,
    belongs_to,
    comes_before,
    declared_version,
    denied_root,
    entries,
    is_as_recorded,
    is_denied,
    is_payload,
    is_within,
    linked_folders,
    modified,
    read_text,
    record_rows,
    root_of,
    size_of,
)
from kerneldoctor.probe.torch_build import Loader
from kerneldoctor.rules.requirements import applying, name_of

_RELEVANT = r"kernels|diffusers|torch|.*triton.*|nvidia-cudnn.*|huggingface-hub"
# These state their release in their source, which stays true when a checkout moves on.
_SELF_DECLARED = ("diffusers", "transformers", "huggingface-hub")


def probe_packages(python: Python, site: Site, loader: Loader, focus: Collection[str] | None) -> dict[str, Package]:
    """Kernel packages are read file by file; `focus` spares those that no model imports unasked."""
    packages = {}
    for name in catalogue.related_packages():
        package = _related(name, site)
        if package:
            packages[name] = _with_access(package, site)
    for addon in catalogue.addons().values():
        dist = site.dist(addon.name)
        if dist:
            packages[addon.name] = _addon(addon, dist, site, loader)
    for name, spec in catalogue.packages().items():
        copies = site.copies(spec.distribution or name) or site.copies(name)
        if copies:
            thorough = focus is None or name in focus or spec.imported_with_models
            packages[name] = _kernel(spec, copies, site, loader if thorough else None)
    packages.update(_linked_dependencies(python, packages, site, loader))
    return packages


def _related(name: str, site: Site) -> Package | None:
    """As the code that `import` finds describes it, where that is not what the metadata was written for."""
    dist, package = site.dist(name), None
    if dist:
        package = outline(name, dist)
        likely = (line for line in package.requires if re.match(_RELEVANT, canonical(line)))  # parsing is slow
        package = package._replace(requires=tuple(line for line in likely if re.fullmatch(_RELEVANT, name_of(line))))
    is_triton = name in catalogue.triton_names()
    if not (name in _SELF_DECLARED or (dist and (is_triton or name == "torch"))):
        return package
    imported_as = "triton" if is_triton else name.replace("-", "_")
    module = site.module(imported_as)
    if module is None:
        return package
    root, declared = root_of(module, imported_as), declared_version(module)
    if dist is None or package is None:
        return Package(name, declared, location=root, checkout=root) if declared else None
    if belongs_to(module, imported_as, dist, site):
        if name in _SELF_DECLARED and declared and numbers(declared) != numbers(package.version):
            package = package._replace(version=declared)
        is_developed = dist.info.endswith(".egg-info") and not os.path.basename(root).endswith("-packages")
        return package._replace(checkout=root if root != dist.root or is_developed else None)
    if not comes_before(module, imported_as, dist, site) and not dist.editable_folder():
        return package
    if declared and name in _SELF_DECLARED:
        return Package(name, declared, location=root, checkout=root)
    if declared or os.path.exists(os.path.join(module, "version.py")):
        return package._replace(checkout=root)
    return package._replace(shadowed_by=module)  # it only bears the name


def _with_access(package: Package, site: Site) -> Package:
    """For torch and the libraries that models come from: with what keeps this user from importing it."""
    dist = site.dist(package.name)
    if dist is None or package.shadowed_by or package.name not in ("torch", *_SELF_DECLARED):
        return package
    name = package.name.replace("-", "_")
    module = site.module(name)
    if module is None:
        root = denied_root(name, dist)
        return package._replace(denied_files=(name,), checkout=None if root == dist.root else root) if root else package
    if is_denied(os.path.join(module, "__init__.py")):
        package = package._replace(denied_files=(f"{name}/__init__.py",))
    return torch_build.with_faults(package, dist, site) if name == "torch" else package


def _kernel(spec: PackageSpec, copies: list[Dist], site: Site, loader: Loader | None) -> Package:
    """Without a loader, its files are not read."""
    dist, names = copies[0], tuple(module.replace(".", os.sep) for module in spec.modules)
    found = {name: module for name in names if (module := site.module(name))}
    foreign = [module for name, module in found.items() if not belongs_to(module, name, dist, site)]
    module, checkout = found.get(names[0]), None
    if module and not foreign:
        checkout = root_of(module, names[0])
        if not module.removesuffix(".py").endswith(names[0]):  # an import hook may give a folder another name
            names = (os.path.basename(module),)
    elif module is None:
        checkout = dist.editable_folder()
    package = outline(spec.name, dist)._replace(
        shadowed_by=next(iter(foreign), None),
        hides=tuple(copy.info for copy in copies[1:] if not _is_same_checkout(dist, copy)),
        checkout=None if checkout == dist.root else checkout,
    )
    return _with_files(package, dist, names, loader, importable=bool(module)) if loader else package


def _is_same_checkout(one: Dist, other: Dist) -> bool:
    """An editable install leaves a second copy of its metadata in the checkout."""
    pairs = ((one, other), (other, one))
    return any(is_within(inner.info, linked_folders(outer)) for inner, outer in pairs)


def _addon(spec: Addon, dist: Dist, site: Site, loader: Loader) -> Package:
    """Only the few files that decide whether it imports are read, since every start of an app reads them."""
    package = outline(spec.name, dist)
    if site.module(spec.name) != os.path.join(dist.root, spec.name):  # these are not the files that would be imported
        return package
    rows = record_rows(dist.record())
    paths = [path for path, _, _ in rows] or _module_files(dist.root, (spec.name,))
    marked = {mark.file for mark in catalogue.marks() if mark.package == spec.name}
    loads = re.compile(spec.loads) if spec.loads else None
    wanted = [path for path in paths if path in marked or (loads and loads.match(path))]
    present = [path for path in wanted if os.path.exists(os.path.join(dist.root, path))]
    opener = _opener(dist.root)
    try:
        marks = contents.read_marks(spec.name, present, opener)
        extensions = contents.read_extensions(present, opener, loader, dist.root)
    except OSError:  # it went away, or cannot be read
        return package
    absent = [path for path in wanted if path not in present and path not in marked]
    missing = _lost(package, dist, absent)
    build = contents.build_id(rows) if rows else ""
    return package._replace(build=build, marks=marks, extensions=extensions, missing_files=missing)


def altered_files(dist: Dist) -> list[str]:
    """Those that are gone, and the sources that are not as installed. It reads them all, so no scan asks."""
    found = []
    for path, digest, _ in record_rows(dist.record()):
        full = os.path.join(dist.root, path)
        try:
            if path.endswith(".py") and is_payload(path) and not is_as_recorded(full, digest):
                found.append(path)
            elif is_payload(path):
                os.stat(full)
        except PermissionError:
            continue
        except OSError:
            found.append(path)
    return list(_lost(outline(dist.name, dist), dist, found))


def _lost(package: Package, dist: Dist, absent: list[str]) -> tuple[str, ...]:
    """Of the files that RECORD lists and that were not found, those that ought to be there."""
    absent = [path for path in absent if not is_denied(os.path.join(package.checkout or dist.root, path))]
    if not (absent and package.conda):
        return tuple(absent)
    # One build may be split into several conda packages, and RECORD still lists the files of them all.
    record = _conda_record(dist)
    if record is None:  # then only what no split of a package would part with is known to be its own
        return tuple(path for path in absent if re.fullmatch(r"[^/]+/__init__\.py", path) and _is_main(package, path))
    return tuple(path for path in absent if path in record[1])


def _is_main(package: Package, path: str) -> bool:
    spec = catalogue.packages().get(package.name)
    return path.partition("/")[0] in (spec.modules if spec else (package.name,))


def _linked_dependencies(
    python: Python, packages: dict[str, Package], site: Site, loader: Loader
) -> dict[str, Package]:
    """What the kernel packages require, where that links torch."""
    kernels = [package for package in packages.values() if package.build and package.name in catalogue.packages()]
    names = _required_names(python, kernels) | set(catalogue.version_table("placeholders"))
    found = {}
    for name in sorted(names - {"torch", *catalogue.triton_names(), *catalogue.packages(), *catalogue.addons()}):
        dist = site.dist(name)
        if dist is None:
            continue
        listed = (path for path, _, _ in record_rows(dist.record()) if contents.is_binary(path))
        files = [path for path in listed if os.path.exists(os.path.join(dist.root, path))]
        opener = _opener(dist.root)
        with contextlib.suppress(OSError):
            if contents.links_torch(files, opener):
                extensions = contents.read_extensions(files, opener, loader, dist.root)
                found[name] = (packages.get(name) or outline(name, dist))._replace(extensions=extensions)
    return found


def _required_names(python: Python, packages: Iterable[Package]) -> set[str]:
    return {item.name for package in packages for item in applying(package.requires, python)}


def _opener(root: str) -> contents.Opener:
    return lambda path: open(os.path.join(root, path), "rb")


def required_versions(python: Python, packages: dict[str, Package], site: Site) -> dict[str, str]:
    """The versions of these packages, and of the installed ones that they or a Hub kernel require."""
    versions = {name: package.version for name, package in packages.items()}
    names = _required_names(python, packages.values())
    for name in (names | set(catalogue.version_table("hub_python").values())) - set(versions):
        dist = site.dist(name)
        if dist:
            versions[name] = dist.version()
    return dict(sorted(versions.items()))


def outline(name: str, dist: Dist) -> Package:
    """What its metadata says, without reading its other files."""
    fields = dist.metadata()
    version = fields["version"][0] if "version" in fields else dist.version()
    return Package(name, version, tuple(fields.get("requires-dist", ())), dist.root, conda=dist.installer() == "conda")


def _with_files(package: Package, dist: Dist, modules: tuple[str, ...], loader: Loader, *, importable: bool) -> Package:
    root = package.checkout or dist.root
    rows = [] if package.checkout else record_rows(dist.record())
    if not rows:  # editable, egg and distro installs list no files
        rows = [[path, f"mtime={modified(os.path.join(root, path))}", ""] for path in _module_files(root, modules)]
    sizes = {
        path: int(size) if size.isdecimal() and len(size) < 20 else 0 for path, _, size in rows if is_payload(path)
    }
    found = {path: size_of(os.path.join(root, path)) for path in sizes}
    entry = f"{modules[0]}/__init__.py".replace(os.sep, "/")
    code = [path for path in dict.fromkeys([entry, *sizes]) if path.endswith(".py") or contents.is_binary(path)]
    denied = [path for path in code if is_denied(os.path.join(root, path))]
    # A patched source file is its owner's business; an emptied or absent one is damage.
    emptied = [path for path, size in found.items() if size == 0 and sizes[path]]
    missing = [] if importable or entry in denied else [modules[0]]
    missing += [*_lost(package, dist, [path for path, size in found.items() if size is None]), *emptied]
    present = [path for path, size in found.items() if size is not None and path not in (*emptied, *denied)]
    package = package._replace(denied_files=tuple(denied))
    opener = _opener(root)
    try:
        drift = contents.read_drift(package.name, present, opener)
        marks = contents.read_marks(package.name, present, opener)
        extensions = contents.read_extensions(present, opener, loader, root)
    except PermissionError as exc:  # on Windows, only an attempt tells
        path = os.path.relpath(exc.filename, root).replace(os.sep, "/")
        return package._replace(build=contents.build_id(rows), missing_files=tuple(missing), denied_files=(path,))
    except OSError as exc:  # it went away
        return package._replace(missing_files=(*missing, str(exc.filename)))
    missing += [e.path for e in extensions if e.unreadable and sizes[e.path] > (found[e.path] or 0)]
    return package._replace(
        build=contents.build_id(rows), marks=marks, extensions=extensions, missing_files=tuple(missing), drift=drift
    )


def _module_files(root: str, modules: tuple[str, ...]) -> list[str]:
    """The files of these modules, and extensions beside them such as flash_attn_2_cuda."""
    beside = [name for name in entries(root) if name.startswith(modules) and contents.is_binary(name)]
    paths = [os.path.join(root, name) for name in (*beside, *(f"{module}.py" for module in modules))]
    for module in modules:
        for folder, inner, names in os.walk(os.path.join(root, module)):
            inner[:] = sorted(set(inner) - {"__pycache__"})
            paths += [os.path.join(folder, name) for name in sorted(names)]
    return [os.path.relpath(path, root).replace(os.sep, "/") for path in paths if os.path.exists(path)]


# What conda knows of a distribution that it installed.


def package_of(dist: Dist) -> str | None:
    """The name of the conda package that holds it. conda's recipes run pip, so INSTALLER may say either."""
    record = _conda_record(dist)
    if record:
        return os.path.basename(record[0]).rsplit("-", 2)[0]
    return dist.name if dist.installer() == "conda" else None


def _conda_record(dist: Dist) -> tuple[str, set[str]] | None:
    """The file in conda-meta that lists its metadata, and all that is listed there."""
    prefix = _conda_prefix(dist.root)
    if prefix is None:
        return None
    folder, info = os.path.join(prefix, "conda-meta"), os.path.basename(dist.info)
    inside = os.path.relpath(dist.root, prefix).replace(os.sep, "/") + "/"
    # Most often the two packages are named alike, so that one is read first.
    for name in sorted(glob.glob("*.json", root_dir=folder), key=lambda name: not name.startswith(dist.name)):
        text = read_text(os.path.join(folder, name))
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            paths = json.loads(text)["files"] if info in text else ()
            files = {path.replace("\\", "/").removeprefix(inside) for path in paths}
            if any(info in path.split("/") for path in files):
                return os.path.join(folder, name), files
    return None


def _conda_prefix(folder: str) -> str | None:
    for _ in range(3):  # lib/python3.12/site-packages
        folder = os.path.dirname(folder)
        if os.path.isdir(os.path.join(folder, "conda-meta")):
            return folder
    return None
