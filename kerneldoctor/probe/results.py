"""The stored results of self-tests, `bench` and tuning, each under the fingerprint of the machine that it holds for."""

from __future__ import annotations

import contextlib
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core import storage
from kerneldoctor.core.environment import Environment, GpuState, Package, Time
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import Finding, error
from kerneldoctor.core.report import Timing
from kerneldoctor.core.serial import from_json, to_json
from kerneldoctor.probe.gpus import probe_gpus
from kerneldoctor.probe.site import Site, entries, read_text, record_rows
from kerneldoctor.rules import multigpu, ranking

SELFTESTS = "trials.json"  # failed self-tests
BENCH = "bench.json"
SPEEDS = "speeds.json"  # tuning's times
FORMAT = 1
_IMPORTS = ("import:", "models:")  # the keys of failures in which no kernel ran, and no file was chosen by the GPU
_LOADS = (*_IMPORTS, "load:")
_PARTS = ("driver", "torch", "cuDNN", "triton", "diffusers", "assumed")  # of a fingerprint's label, in order
_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class Fingerprint(NamedTuple):
    """The conditions of a result. An assumed GPU is never the same as a real one."""

    device: str  # as a message names it
    arch: str = ""
    real_gpu: bool = False
    driver: str | None = None
    torch: str | None = None
    cudnn: str | None = None
    triton: str | None = None
    diffusers: str | None = None
    assumed: str | None = None  # the GPU that tuning's device stands in for

    @staticmethod
    def of(env: Environment) -> Fingerprint:
        """For the GPU that decides."""
        gpu, device = env.gpu, f"CPU ({env.python.machine})"
        if gpu:
            device = f"assumed {multigpu.label(env)}" if gpu.assumed else gpu.label

        def versions(word: str) -> str | None:
            return "/".join(version for name, version in env.versions.items() if word in name) or None

        return Fingerprint(
            device,
            arch=gpu.arch if gpu else str(env.python.machine),
            real_gpu=bool(gpu and not gpu.assumed),
            driver=env.hardware.driver,
            torch=env.torch.version if env.torch else None,
            cudnn=versions("nvidia-cudnn"),
            triton=versions("triton"),
            diffusers=env.versions.get("diffusers"),
        )

    @property
    def label(self) -> str:
        """As a report shows it, and as it heads its results in a file."""
        values = {name: getattr(self, name.lower()) for name in _PARTS}
        return ", ".join([self.device, *(f"{name} {value}" for name, value in values.items() if value)])

    @property
    def software(self) -> tuple[str | None, ...]:
        """The versions that an import depends on."""
        return self.torch, self.cudnn, self.triton, self.diffusers


# The files. Each holds a table of rows for every fingerprint.


class _Table(NamedTuple):
    machine: Fingerprint
    rows: dict[str, Any]


def _read(name: str) -> dict[str, _Table]:
    """By label. Raises `store-damaged`."""
    document = storage.read_document(storage.data_path(name), FORMAT) or {}
    settings, machines = document.get("settings", {}), document.get("machines", {})
    with _parsing(name):
        parts = [machines, *settings.values()] if isinstance(settings, dict) else [settings]
        if not all(isinstance(part, dict) for part in parts):
            raise ValueError("its settings are not a table")
        tables = [_Table(_fingerprint(machines.get(label, label)), rows) for label, rows in settings.items()]
    return {table.machine.label: table for table in tables}


def _fingerprint(stored: object) -> Fingerprint:
    """Files from before 0.2.0 have only the label. They get the fields when they are next written."""
    if not isinstance(stored, str):
        return from_json(Fingerprint, stored)
    pieces = stored.split(", ")
    fields: dict[str, Any] = {}
    while len(pieces) > 1 and pieces[-1].partition(" ")[0] in _PARTS:
        name, _, value = pieces.pop().partition(" ")
        fields[name.lower()] = value
    device = ", ".join(pieces)
    arch = device.removeprefix("assumed ").rpartition("(")[2].rstrip(")")
    return Fingerprint(device, arch, not device.lower().startswith(("assumed ", "cpu (")), **fields)


def _rows(name: str, machine: Fingerprint) -> dict[str, Any]:
    table = _read(name).get(machine.label)
    return table.rows if table else {}


@contextlib.contextmanager
def _parsing(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as exc:
        raise storage.damaged(storage.data_path(name), str(exc)) from exc


@contextlib.contextmanager
def _editing(name: str, machine: Fingerprint) -> Iterator[dict[str, _Table]]:
    """The tables, one for this machine among them. Raises `store-damaged` rather than overwrite what it cannot read."""
    path = storage.data_path(name)
    with storage.locked(path):
        tables = _read(name)
        tables.setdefault(machine.label, _Table(machine, {}))
        yield tables
        settings = {label: table.rows for label, table in tables.items() if table.rows}
        machines = {label: to_json(tables[label].machine) for label in settings}
        storage.write_document(path, FORMAT, {"settings": settings, "machines": machines})


def with_results(env: Environment, site: Site) -> Environment:
    """The probed facts, with the stored results that hold for them."""
    env = env._replace(
        failed_trials=failed_selftests(env, site),
        damaged_stores=_damage(env),
        bench=ranking.by_shape(timings(env)),
    )
    states = {}
    for gpu in env.hardware.gpus if env.several_gpus else ():
        one = env.on(gpu)
        failed = failed_selftests(one, site)
        spared = tuple(key for key in env.failed_trials if key not in failed)
        states[gpu.name] = GpuState(one.hub, spared, ranking.by_shape(timings(one)))
    return env._replace(by_gpu=states)


def _damage(env: Environment) -> tuple[str, ...]:
    """Why the stored self-tests or timings cannot be read."""
    messages = []
    for reader in (_test_results, _timings):
        try:
            reader(env)
        except KernelDoctorError as exc:
            messages.append(exc.message)
    return tuple(messages)


# Self-tests.


def key(env: Environment, backend: str) -> str:
    """The key of the results for a backend as it is installed."""
    spec = catalogue.package_of(backend)
    return env.result_key(backend, env.packages.get(spec.name) if spec else None)


def load_keys(env: Environment, backend: str) -> tuple[str, ...]:
    """Those of its package as it is installed; none for a backend of torch's own."""
    spec = catalogue.package_of(backend)
    return env.load_keys(backend, env.packages[spec.name]) if spec and spec.name in env.packages else ()


def failed_selftests(env: Environment, site: Site | None = None) -> dict[str, Finding]:
    """By key, for this GPU, driver and torch. A failed load counts while its cache key holds in `site`."""
    if env.several_gpus:
        return {name: failure for one in env.each_gpu() for name, failure in failed_selftests(one, site).items()}
    try:
        stored = _test_results(env)
    except KernelDoctorError:
        return _salvaged(env)
    current = {key for name in catalogue.backends() for key in load_keys(env, name)} if stored else set()
    found = {}
    for name, failure, files in stored:
        if name.startswith("passed:"):
            if site and files == all_packages(site):
                found[name] = failure
        elif files is None or (site and name in current and _still_holds(env, site, files)):
            found[name] = failure
    return found


def _test_results(env: Environment) -> list[tuple[str, Finding, Any]]:
    """Each key, its finding, and its cache key if it has one."""
    rows = [(name, table.rows[name]) for table, name in _holding(_read(SELFTESTS), Fingerprint.of(env))]
    with _parsing(SELFTESTS):
        return [(name, from_json(Finding, row), row.get("grounds")) for name, row in rows]


def _holding(tables: Mapping[str, _Table], here: Fingerprint) -> list[tuple[_Table, str]]:
    """The table and key of each row that holds here. This machine's own come last, and so prevail."""
    own, found = tables.get(here.label), []
    for table in tables.values():
        found += [(table, name) for name in table.rows if table is not own and _carries_over(table, name, here)]
    return [*found, *((own, name) for name in own.rows)] if own else found


def _carries_over(table: _Table, name: str, here: Fingerprint) -> bool:
    """Is this row of another machine's a failure to load that holds here too?"""
    filed, row = table.machine, table.rows[name]
    if not (name.startswith(_LOADS) and isinstance(row, dict) and row.get("severity") == "error"):
        return False
    if filed.software != here.software:
        return False
    if name.startswith("load:") and filed.arch != here.arch:  # which extensions it loads depends on that
        return False
    if not here.real_gpu:
        return not filed.real_gpu or filed.arch == here.arch
    with _parsing(SELFTESTS):
        seen = _fingerprint(row["seen_on"]) if "seen_on" in row else filed
    # With no driver, or another, an import may fail that works here.
    return seen.real_gpu and (seen.arch, seen.driver) == (here.arch, here.driver)


def _salvaged(env: Environment) -> dict[str, Finding]:
    """Only failures are stored, so a build that the damaged file still names is not to be trusted."""
    path = storage.data_path(SELFTESTS)
    text = read_text(path)
    if json.dumps(Fingerprint.of(env).label) not in text:
        return {}
    failure = error("store-damaged", f"{path} names this build as one that failed a self-test, and cannot be read")
    return dict.fromkeys(re.findall(r'"((?:import:|load:)?[\w-]+:[\w./-]+(?::\w+)?)"', text), failure)


def record_selftests(
    env: Environment, results: Mapping[str, Finding | None], cache_keys: Mapping[str, dict[str, Any]] = {}
) -> None:
    """Store each failure under its key, with any cache key for it, and forget it on a pass (None)."""
    if env.several_gpus:
        for one in env.each_gpu():
            record_selftests(one, results, cache_keys)
        return
    here = Fingerprint.of(env)
    try:
        known = {name for _, name in _holding(_read(SELFTESTS), here)}
    except KernelDoctorError:
        known = set()  # then there is nothing to forget, and `_editing` raises for a failure
    if not (any(results.values()) or results.keys() & known):
        return
    rows = {name: to_json(failure) for name, failure in results.items() if failure}
    for name in rows.keys() & cache_keys.keys():
        rows[name]["grounds"] = cache_keys[name]
    loads = [row for name, row in rows.items() if name.startswith(_LOADS)]
    # Whatever GPU is assumed, the import met the one that is really here.
    if loads and env.gpu and env.gpu.assumed and (actual := probe_gpus(None)).gpus:
        for row in loads:
            row["seen_on"] = to_json(Fingerprint.of(env._replace(hardware=actual)))
    with _editing(SELFTESTS, here) as tables:
        for table, name in _holding(tables, here):
            # A pass with no GPU says nothing against a failure on one.
            if name in results and (here.real_gpu or not table.machine.real_gpu):
                del table.rows[name]
        tables[here.label].rows.update(rows)


def import_pass(env: Environment, site: Site, backend: str, folders: Sequence[str]) -> dict[str, Any] | None:
    """What `record_import_pass` stored, while it holds. `folders` are those of a Hub kernel's builds."""
    passed = storage.recall(_import_entry(env, backend, folders))
    return passed if passed and _still_holds(env, site, passed) else None


def record_import_pass(
    env: Environment, site: Site, backend: str, folders: Sequence[str], *, inconclusive: bool = False
) -> None:
    """Spare an app's next start the import test. This goes to the cache, since to lose it only costs time."""
    spec = catalogue.package_of(backend)
    if spec and spec.name in env.packages:
        files = cache_key(env, site, env.packages[spec.name], (), None)
        storage.remember(_import_entry(env, backend, folders), {**files, "inconclusive": inconclusive})


def _import_entry(env: Environment, backend: str, folders: Sequence[str]) -> str:
    parts = load_keys(env, backend)[0], list(folders), env.torch, sorted(env.versions.items())
    return f"imports/{storage.digest(*parts)}.json"


# Cache keys: what a result rests on. It is held against a build only while all of that stays the same.


def all_packages(site: Site) -> dict[str, Any]:
    """The cache key of a result that may depend on any installed package."""
    return {"packages": storage.digest(sorted(dist.info for name in site.names() for dist in site.copies(name)))}


def cache_key(
    env: Environment, site: Site, package: Package | None, blamed: Sequence[str], absent: str | None
) -> dict[str, Any]:
    """To store beside the failure: the files that had a part in it, and the module that was not found."""
    files = [*_sources(package, site), *(file for file in blamed if os.path.isabs(file))]
    kept = sorted({file for file in files if not file.startswith(_OURS + os.sep)})
    return {"files": kept, "absent": absent, "state": _state(env, site, kept, absent)}


def _still_holds(env: Environment, site: Site, stored: Mapping[str, Any]) -> bool:
    """False after an edit, a reinstall over damage, or the arrival of what was absent."""
    try:
        return bool(stored["state"] == _state(env, site, stored["files"], stored["absent"]))
    except (KeyError, TypeError, AttributeError):
        return True


def _sources(package: Package | None, site: Site) -> list[str]:
    """RECORD, which names a build, does not notice an edit. A checkout is named by its files themselves."""
    dist = site.dist(package.name) if package and not package.checkout else None
    if dist is None:
        return []
    return [os.path.join(dist.root, path) for path, _, _ in record_rows(dist.record()) if path.endswith(".py")]


def _state(env: Environment, site: Site, files: Sequence[str], absent: str | None) -> str:
    variables = sorted(item for item in env.variables.items() if item[0].startswith("XFORMERS_"))
    contents = [_content(file) for file in files]
    facts = (env.python.version, variables, contents, absent and _is_there(absent, site))
    return f"{zlib.crc32(ascii(facts).encode()):08x}"


def _content(path: str) -> int | None:
    """Not its time, which changes when an image is built or copied."""
    try:
        if not path.endswith(".py"):
            return os.path.getsize(path)
        with open(path, "rb") as file:
            return zlib.crc32(file.read())
    except OSError:
        return None


def _is_there(module: str, site: Site) -> bool:
    """As a package, a bare folder, a source file or an extension."""
    *parents, name = module.split(".")
    if site.module(os.path.join(*parents, name)):
        return True
    folders = [os.path.join(folder, *parents) for folder in site.path if folder.endswith("-packages")]
    return any(entry.partition(".")[0] == name for folder in folders for entry in entries(folder))


# Times, from `bench` and from tuning.


def timings(env: Environment) -> list[Timing]:
    """The stored results that still hold: same machine, and the same build of the kernel."""
    try:
        stored = _timings(env)
    except KernelDoctorError:
        return []
    return [timing for timing in stored if timing.build == key(env, timing.backend) and timing.median_ms > 0]


def _timings(env: Environment) -> list[Timing]:
    by_shape = _rows(BENCH, Fingerprint.of(env))
    with _parsing(BENCH):
        return [from_json(Timing, row) for rows in by_shape.values() for row in rows]


def record_timings(env: Environment, results: Sequence[Timing]) -> None:
    """A run replaces earlier ones of its shape, since only times from one run can be compared."""
    here = Fingerprint.of(env)
    with _editing(BENCH, here) as tables:
        for shape in {timing.shape for timing in results}:
            tables[here.label].rows[shape] = to_json([timing for timing in results if timing.shape == shape])


def speeds(machine: Fingerprint, name: str) -> Mapping[str, Time] | None:
    """Tuning's times for one kind of call, by backend. Raises `store-damaged`."""
    return _times(_rows(SPEEDS, machine).get(name))


def record_speeds(machine: Fingerprint, name: str, times: Mapping[str, Time]) -> Mapping[str, Time]:
    """The times to go by: another process's, if it was first, so that both make the same images."""
    with _editing(SPEEDS, machine) as tables:
        rows = tables[machine.label].rows
        earlier = _times(rows.get(name))
        rows[name] = to_json(earlier or times)
    return earlier or times


def _times(row: object) -> Mapping[str, Time] | None:
    with _parsing(SPEEDS):
        return None if row is None else from_json(Mapping[str, Time], row, "a time")  # type: ignore[type-abstract]
