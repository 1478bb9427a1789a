"""Works out the renames that turn the old environment into the new one. Ownership comes from RECORD."""

from __future__ import annotations

import filecmp
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.text import listing
from kerneldoctor.core.versions import canonical
from kerneldoctor.installer.ownership import Listed, inside, origin, recorded, resolved, sort_out, top_names
from kerneldoctor.installer.stage import Staged
from kerneldoctor.probe import packages
from kerneldoctor.probe.interpreter import STATE, Layout
from kerneldoctor.probe.machine import Machine
from kerneldoctor.probe.site import Dist, dists_in, read_text, record_rows
from kerneldoctor.rules import fixes

_ANOTHER_BUILD = "Use another build of it, and tell its publisher."


class Swap(NamedTuple):
    """In the order of the renames. What `import` looks for leaves first and arrives last, so it is never partial."""

    leaving: list[str]
    arriving: list[tuple[str, str]]  # staged path, live path
    replaced: list[str]  # names and versions
    kept: list[str]  # the user's own, in folders that leave
    displaced: list[str]  # the user's files that stay in the backup


def _files(dist: Dist) -> Iterator[str]:
    return recorded(dist.root, dist.record())


def _files_below(folder: str) -> Iterator[str]:
    return (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)


def plan_swap(machine: Machine, layout: Layout, staged: Staged, removed: Sequence[str]) -> Swap:
    """The renames for what is staged and `removed`; nothing moves yet. Raises where they would harm a package."""
    return _Swapper(machine, layout, staged, removed).swap()


class _Swapper:
    def __init__(self, machine: Machine, layout: Layout, staged: Staged, removed: Sequence[str]) -> None:
        self.machine, self.layout, self.staged = machine, layout, staged
        names = [*(dist.name for dist in staged.dists), *removed]
        self.modules = [name.replace("-", "_") for name in names]
        for name in names:
            if name in catalogue.packages():
                self.modules += reversed(catalogue.packages()[name].modules)
        installed = list(dists_in(layout.site))
        self.old = [dist for dist in installed if dist.name in names]
        self.old_files = {path for dist in self.old for path in (*_files(dist), dist.info)}
        self.owners = self._owners([dist for dist in installed if dist.name not in names])
        self.shared = self._shared_folders()
        self.leaving: dict[str, None] = {}
        self.arriving: list[tuple[str, str]] = []

    def _owners(self, others: list[Dist]) -> dict[str, str]:
        """The other distributions' files that the swap might touch, each with its owner's name."""
        tops = top_names((*self.staged.dists, *self.old))
        owners: dict[str, str] = {}
        # Parsing every RECORD is slow, so only those that mention one of the same top-level names are read.
        for dist in others:
            record = dist.record()
            if any(name in record for name in tops):
                owners.update(dict.fromkeys(_files(dist), dist.name))
        # A distribution with no RECORD still names its top-level folders, and owns what nobody else lists there.
        for dist in others:
            if not dist.info.endswith(".dist-info"):
                for name in tops.intersection(read_text(os.path.join(dist.info, "top_level.txt")).split()):
                    unclaimed = set(_files_below(os.path.join(self.layout.site, name))) - self.old_files
                    owners.update(dict.fromkeys(unclaimed, dist.name))
        return owners

    def _shared_folders(self) -> set[str]:
        """Those that cannot leave whole, because they hold files that are not the old version's."""
        top_folders = {folder for path in self.old_files for folder in self._folders_of(path)[:1]}
        staying = list(self.owners)
        # Outside the package's own folders, a file that nobody lists is not for the old version to take along.
        for folder in top_folders:
            if not self._is_own(folder):
                staying += [
                    path for path in _files_below(folder) if path not in self.old_files and not path.endswith(".pyc")
                ]
        return {folder for path in staying for folder in self._folders_of(path)}

    def swap(self) -> Swap:
        for dist in self.staged.dists:
            self._check_other_copies(dist)
        for path in sorted(self.old_files):
            if path not in self.owners and inside(path, self.layout.root) and os.path.lexists(path):
                unit = self._leaves_with(path)
                if unit != path or inside(path, self.layout.site) or not os.path.isdir(path):
                    self.leaving[unit] = None
        for staged, live in self.staged.trees.items():
            self._merge(staged, live)
        for source, target in self.arriving:
            self._check_stays_out(source, target)
        return Swap(
            sorted(self.leaving, key=self._importance, reverse=True),
            sorted(self.arriving, key=lambda move: self._importance(move[1])),
            [f"{dist.name} {dist.version()}" for dist in self.old],
            *self._unlisted(),
        )

    def _unlisted(self) -> tuple[list[str], list[str]]:
        """What no RECORD lists keeps its path, except in a dist-info, which would still pass for a package."""
        listed, arriving = Listed(self.old_files), {live: staged for staged, live in self.arriving}
        infos = [dist.info for dist in self.old]
        leaving = [path for path in self.leaving if inside(path, self.layout.site) and path not in infos]
        kept, clashing = sort_out((stray for path in leaving for stray in listed.strays(path)), arriving)
        differing = [path for path in clashing if not _same_content(path, origin(path, arriving) or "")]
        if differing and not self._is_unrecorded():
            message = f"the wheel would take the place of what belongs to no package: {listing(differing)}"
            raise KernelDoctorError("package-clash", message, "Move or rename that, then try again.")
        in_infos = [stray for dist in self.old if dist.record() for stray in listed.strays(dist.info)]
        return kept, [*in_infos, *differing]

    def _is_unrecorded(self) -> bool:
        """Is there an old copy whose files nothing lists? Those that the wheel also has stay in the backup."""
        bases = [os.path.join(self.layout.site, *module.split(".")) for module in self.modules]
        entries = {path for base in bases for path in (f"{base}.py", os.path.join(base, "__init__.py"))}
        unlisted = entries - self.old_files - self.owners.keys()
        return not all(dist.record() for dist in self.old) or any(map(os.path.exists, unlisted))

    def _leaves_with(self, path: str) -> str:
        """The outermost folder that can leave whole with this file, or else the file itself."""
        for folder in self._folders_of(path):
            if folder not in self.shared and not folder.endswith("__pycache__"):
                return folder
        return path

    def _folders_of(self, path: str) -> list[str]:
        """Those between site-packages and the path, outermost first."""
        if not inside(path, self.layout.site):
            return []
        parts = path[len(self.layout.site) + 1 :].split(os.sep)[:-1]
        return [os.path.join(self.layout.site, *parts[: depth + 1]) for depth in range(len(parts))]

    def _importance(self, path: str) -> tuple[int, int]:
        """Higher for what makes a package importable: that leaves first and arrives last."""
        stem = os.path.basename(path).removesuffix(".py")
        if stem == "__init__":
            return len(self.modules) + 2, -path.count(os.sep)
        if stem in self.modules:
            return len(self.modules) + 1 - self.modules[::-1].index(stem), 0
        return int("." not in stem and inside(path, self.layout.site)), 0

    def _check_other_copies(self, new: Dist) -> None:
        """Refuse where the result would be hidden, would hide another distribution, or would confuse conda."""
        site, env = self.machine.site, self.machine.env
        earlier = site.path[: site.path.index(self.layout.site)] if self.layout.site in site.path else []
        for copy in site.copies(new.name):
            if copy.root in earlier:
                message = f"{new.name} is also installed in {copy.root}, which would hide the new one"
                raise KernelDoctorError("package-clash", message, fixes.pip(env, "uninstall", new.name))
            if copy in self.old and (package := packages.package_of(copy)):
                message = f"conda installed {new.name}, and would not know that it was replaced"
                raise KernelDoctorError("install-refused", message, fixes.conda_remove(env, package))
        homes = {self.layout.site, *(copy.root for copy in site.copies(new.name))}
        editable = [copy.editable_folder() for copy in site.copies(new.name)]
        checkouts = [os.path.realpath(folder) for folder in editable if folder]
        for path, _, _ in record_rows(new.record()):
            top = path.removesuffix("/__init__.py").removesuffix(".py")
            found = site.module(top) if top != path and top.isidentifier() else None
            folder = os.path.dirname(found or "")
            if not found or folder in homes or any(inside(found, checkout) for checkout in checkouts):
                continue
            if top in self.modules or any(dists_in(folder)):
                message = f"{new.name} provides the module {top}, and so does {found}"
                raise KernelDoctorError("package-clash", message, f"Remove or rename {found}.")

    def _merge(self, staged: str, live: str) -> None:
        for name in sorted(os.listdir(staged)):
            source, target = os.path.join(staged, name), resolved(os.path.join(live, name))
            if name == STATE:
                raise KernelDoctorError("bad-wheel", f"the wheel would write into {STATE}")
            if target in self.owners:
                self._refuse_unless_namespace(source, target)
            elif target in self.leaving or not os.path.lexists(target):
                self._arrive(source, target)
            elif self._is_leftover(target):
                self.leaving = {path: None for path in (*self.leaving, target) if not inside(path, target)}
                self._arrive(source, target)
            elif os.path.isdir(source) and os.path.isdir(target):
                self._merge(source, os.path.realpath(target))
            else:
                message = f"the wheel would overwrite {target}, which belongs to no package"
                raise KernelDoctorError("package-clash", message, "Move that file away, then try again.")

    def _arrive(self, source: str, target: str) -> None:
        if not inside(target, self.layout.root) and not inside(target, self.layout.site):
            raise KernelDoctorError("install-refused", f"{target} lies outside {self.layout.root}")
        self.arriving.append((source, target))

    def _check_stays_out(self, source: str, target: str) -> None:
        """Refuse what would become a part of another distribution's package, or take its place on import."""
        if not inside(target, self.layout.site) or self._is_own_module(target):
            return
        for folder in self._folders_of(target):
            staged_folder = source.removesuffix(target[len(folder) :])
            if self._is_closed(folder, staged_folder):
                message = f"the wheel would add {target} to the package {folder}, which is not its own"
                raise KernelDoctorError("package-clash", message, _ANOTHER_BUILD)
        name = os.path.relpath(target, self.layout.site).split(os.sep)[0]
        found = self.machine.site.module(name.partition(".")[0])
        # A stray folder such as tests/ loses to any real package, so it counts only under a distribution's name.
        is_module = name.endswith((".py", ".pyc", ".so", ".pyd")) or os.path.exists(os.path.join(source, "__init__.py"))
        counts = is_module or self.machine.site.dist(canonical(name))
        if found and counts and self._is_anothers(found) and found != os.path.join(self.layout.site, name):
            message = f"the wheel would add {target}, and that module is {found}, which is not its own"
            raise KernelDoctorError("package-clash", message, _ANOTHER_BUILD)

    def _is_own_module(self, target: str) -> bool:
        """FlashAttention 4 is flash_attn.cute, inside FlashAttention 2's package."""
        path = os.path.relpath(target, self.layout.site).replace(os.sep, ".")
        return any(f"{path}.".startswith(f"{module}.") or module.startswith(f"{path}.") for module in self.modules)

    def _is_closed(self, folder: str, staged_folder: str) -> bool:
        init = os.path.join(folder, "__init__.py")
        if init in self.old_files and init not in self.owners:
            return False
        if not os.path.exists(init):  # a namespace, unless it is such as numpy.libs or a dist-info
            return "." in os.path.basename(folder) and any(inside(path, folder) for path in self.owners)
        return not self._is_namespace(folder, os.path.join(staged_folder, "__init__.py"))

    def _is_anothers(self, module: str) -> bool:
        """An app's own modules, and those that are leaving, are no distribution's to defend."""
        if module in self.old_files or os.path.join(module, "__init__.py") in self.old_files:
            return False
        return any(dists_in(os.path.dirname(module))) and not self._is_namespace(module, "")

    def _is_namespace(self, folder: str, our_init: str) -> bool:
        """A package that is there to be shared, as nvidia is: its __init__.py does nothing else."""
        init = os.path.join(folder, "__init__.py")
        if not os.path.isfile(init) or self.machine.site.dist(canonical(os.path.basename(folder))):
            return False
        code = re.sub(r'(?s)""".*?"""|#[^\n]*', "", read_text(init)).strip()
        if code:
            return "extend_path" in code or "declare_namespace" in code
        has_modules = any(entry.is_file() and entry.name != "__init__.py" for entry in os.scandir(folder))
        return not has_modules or os.path.exists(our_init)

    def _is_leftover(self, target: str) -> bool:
        """What an interrupted pip leaves: the package's own modules and scripts, with no RECORD to claim them."""
        if not inside(target, self.layout.site):
            script = re.escape(os.path.basename(target).removesuffix(".exe"))
            declared = "\n".join(read_text(os.path.join(dist.info, "entry_points.txt")) for dist in self.old)
            return os.path.isfile(target) and bool(re.search(rf"(?m)^{script}\s*=", declared))
        if os.path.isfile(target) and (target.endswith(".pyc") or not all(dist.record() for dist in self.old)):
            return True
        return self._is_own(target) and target not in self.shared

    def _is_own(self, path: str) -> bool:
        top = path[len(self.layout.site) + 1 :].split(os.sep)[0]
        if os.path.join(self.layout.site, top) in (dist.info for dist in self.old):
            return True
        return any(top == module or top.startswith((f"{module}.", f"{module}_2_cuda.")) for module in self.modules)

    def _refuse_unless_namespace(self, source: str, target: str) -> None:
        # The packages of a namespace all ship the same __init__.py; the one that is there stays.
        name = os.path.basename(target)
        if name.startswith("__init__.") and (name.endswith(".pyc") or _same_content(source, target)):
            return
        owner = self.owners[target]
        message = f"the wheel would overwrite {target}, which belongs to {owner}"
        raise KernelDoctorError("package-clash", message, fixes.pip(self.machine.env, "uninstall", owner))


def _same_content(first: str, second: str) -> bool:
    return os.path.isfile(first) and os.path.isfile(second) and filecmp.cmp(first, second, shallow=False)
