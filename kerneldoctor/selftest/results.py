"""What self-tests and benches found, stored against the GPU, driver and versions that it holds for."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.core import storage
from kerneldoctor.core.environment import Environment, GpuState, Package
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import Finding, error
from kerneldoctor.core.report import Timing
from kerneldoctor.core.serial import from_json, to_json
from kerneldoctor.core.settings import Settings, load
from kerneldoctor.probe.gpus import probe_gpus
from kerneldoctor.probe.site import Site, read_text, record_rows
from kerneldoctor.probe.torch_build import entries
from kerneldoctor.rules import multigpu, ranking

# What a failed load rests on. The failure is held against a build only while all of that stays the same.

_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def cache_key(
    env: Environment, site: Site, package: Package | None, blamed: Sequence[str], absent: str | None
) -> dict[str, Any]:
    """To store beside the failure: the files that had a part in it, and the module that was not found."""
    files = [*_sources(package, site), *(file for file in blamed if os.path.isabs(file))]
    kept = sorted({file for file in files if not file.startswith(_OURS + os.sep)})
    return {"files": kept, "absent": absent, "state": _state(env, site, kept, absent)}


def still_hold(env: Environment, site: Site, stored: Mapping[str, Any]) -> bool:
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


# What trials and benches found, stored against the GPU, driver and versions that it holds for.

TRIALS = "trials.json"
BENCH = "bench.json"
FORMAT = 1
_PASSED_OVER_SECONDS = 3600
_SOURCE_VARIABLES = (
    "PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_NO_INDEX PIP_CONFIG_FILE PIP_CONSTRAINT HF_ENDPOINT HF_TOKEN"
)
_IMPORTS = ("import:", "models:")  # the keys of failures in which no kernel ran, and no file was chosen by the GPU
_SETTING = r"(?s)(.*?)(?:, driver ([^,]*))?((?:, (?:torch|cuDNN|triton|diffusers) [^,]*)*)"


def setting(env: Environment) -> str:
    """The conditions of a measurement. An assumed GPU is never the same as a real one."""
    gpu, torch = env.gpu, env.torch
    device = f"CPU ({env.python.machine})"
    if gpu:
        device = f"assumed {multigpu.label(env)}" if gpu.assumed else gpu.label
    parts = {
        "driver": env.hardware.driver,
        "torch": torch.version if torch else None,
        "cuDNN": _version(env, "nvidia-cudnn"),
        "triton": _version(env, "triton"),
        "diffusers": env.versions.get("diffusers"),
    }
    return ", ".join([device, *(f"{name} {value}" for name, value in parts.items() if value)])


def _version(env: Environment, word: str) -> str:
    return "/".join(version for name, version in env.versions.items() if word in name)


def key(env: Environment, backend: str) -> str:
    """The trial key of a backend as it is installed."""
    spec = catalogue.package_of(backend)
    return env.trial_key(backend, env.packages.get(spec.name) if spec else None)


def load_keys(env: Environment, backend: str) -> tuple[str, ...]:
    """Those of its package as it is installed; none for a backend of torch's own."""
    spec = catalogue.package_of(backend)
    return env.load_keys(backend, env.packages[spec.name]) if spec and spec.name in env.packages else ()


def read(name: str, env: Environment) -> dict[str, Any]:
    """This setting's entries. Raises `store-damaged`."""
    entries: dict[str, Any] = _settings(name, env).get(setting(env), {})
    return entries


def _settings(name: str, env: Environment) -> dict[str, Any]:
    path = storage.data_path(name)
    stored = (storage.read_document(path, FORMAT) or {}).get("settings", {})
    if not isinstance(stored, dict) or not isinstance(stored.get(setting(env), {}), dict):
        raise storage.damaged(path, "its settings are not a table")
    return stored


class _Setting(NamedTuple):
    """A `setting`, taken apart."""

    real: bool
    arch: str
    driver: str | None
    software: str

    @staticmethod
    def of(text: str) -> _Setting:
        match = re.fullmatch(_SETTING, text)
        assert match
        device = match[1].removeprefix("assumed ")
        real = device == match[1] and not device.startswith("CPU (")
        return _Setting(real, device.rpartition("(")[2].rstrip(")"), match[2], match[3])


def _carries_over(name: str, filed: _Setting, seen: _Setting, here: _Setting) -> bool:
    """Does a failure to load that was `filed` under one setting, and `seen` on that hardware, hold `here`?"""
    if filed.software != here.software or not name.startswith((*_IMPORTS, "load:")):
        return False
    if name.startswith("load:") and filed.arch != here.arch:  # which extensions it loads depends on that
        return False
    if here.real:  # with no driver, or another, an import may fail that works here
        return seen.real and (seen.arch, seen.driver) == (here.arch, here.driver)
    return not filed.real or filed.arch == here.arch


def _holding(stored: dict[str, Any], env: Environment) -> list[tuple[str, str]]:
    """The setting and key of each entry that holds here. Its own come last, and so prevail."""
    own, found = setting(env), []
    for place, rows in stored.items():
        for name, row in rows.items() if place != own and isinstance(rows, dict) else ():
            if isinstance(row, dict) and row.get("severity") == "error":
                seen = _Setting.of(str(row.get("seen_on", place)))
                found += [(place, name)] if _carries_over(name, _Setting.of(place), seen, _Setting.of(own)) else []
    return [*found, *((own, name) for name in stored.get(own, ()))]


def with_results(env: Environment, site: Site, options: Settings | None) -> Environment:
    """The probed facts, with the stored results that hold for them."""
    env = env._replace(
        failed_trials=failed_trials(env, site),
        damaged_stores=damage(env),
        passed_over=passed_over(env, options or load()),
        bench=ranking.by_shape(timings(env)),
    )
    states = {}
    for gpu in env.hardware.gpus if env.several_gpus else ():
        one = env.on(gpu)
        failed = failed_trials(one, site)
        spared = tuple(key for key in env.failed_trials if key not in failed)
        states[gpu.name] = GpuState(one.hub, spared, ranking.by_shape(timings(one)))
    return env._replace(by_gpu=states)


def damage(env: Environment) -> tuple[str, ...]:
    """Why the stored trials or timings cannot be read."""
    messages = []
    for reader in (_trials, _timings):
        try:
            reader(env)
        except KernelDoctorError as exc:
            messages.append(exc.message)
    return tuple(messages)


@contextlib.contextmanager
def editing(name: str, env: Environment) -> Iterator[dict[str, Any]]:
    """This setting's entries, to change in place. Raises `store-damaged` rather than overwrite what it cannot read."""
    with _editing_all(name, env) as stored:
        yield stored.setdefault(setting(env), {})


@contextlib.contextmanager
def _editing_all(name: str, env: Environment) -> Iterator[dict[str, Any]]:
    path = storage.data_path(name)
    with storage.locked(path):
        stored = _settings(name, env)
        yield stored
        storage.write_document(path, FORMAT, {"settings": {name: rows for name, rows in stored.items() if rows}})


def failed_trials(env: Environment, site: Site | None = None) -> dict[str, Finding]:
    """By trial key, for this GPU, driver and torch. A failed load counts while its grounds hold in `site`."""
    if env.several_gpus:
        return {name: failure for one in env.each_gpu() for name, failure in failed_trials(one, site).items()}
    try:
        trials = _trials(env)
    except KernelDoctorError:
        return _salvaged(env)
    current = {key for name in catalogue.backends() for key in load_keys(env, name)} if trials else set()
    found = {}
    for name, failure, grounds in trials:
        if name.startswith("passed:"):
            if site and grounds == all_packages(site):
                found[name] = failure
        elif grounds is None or (site and name in current and still_hold(env, site, grounds)):
            found[name] = failure
    return found


def all_packages(site: Site) -> dict[str, Any]:
    """The grounds of a result that may depend on any installed package."""
    return {"packages": storage.digest(sorted(dist.info for name in site.names() for dist in site.copies(name)))}


def _trials(env: Environment) -> list[tuple[str, Finding, Any]]:
    try:
        stored = _settings(TRIALS, env)
        rows = [(name, stored[place][name]) for place, name in _holding(stored, env)]
        return [(name, from_json(Finding, row), row.get("grounds")) for name, row in rows]
    except ValueError as exc:
        raise storage.damaged(storage.data_path(TRIALS), str(exc)) from exc


def _salvaged(env: Environment) -> dict[str, Finding]:
    """Only failures are stored, so a build that the damaged file still names is not to be trusted."""
    path = storage.data_path(TRIALS)
    text = read_text(path)
    if json.dumps(setting(env)) not in text:
        return {}
    failure = error("store-damaged", f"{path} names this build as one that failed a trial, and cannot be read")
    return dict.fromkeys(re.findall(r'"((?:import:|load:)?[\w-]+:[\w./-]+(?::\w+)?)"', text), failure)


def record_trials(
    env: Environment, results: Mapping[str, Finding | None], grounds: Mapping[str, dict[str, Any]] = {}
) -> None:
    """Remember each failure, by trial key and with any `grounds` for it, and forget it on a pass (None)."""
    if env.several_gpus:
        for one in env.each_gpu():
            record_trials(one, results, grounds)
        return
    try:
        known = {name for _, name in _holding(_settings(TRIALS, env), env)}
    except KernelDoctorError:
        known = set()  # then there is nothing to forget, and `editing` raises for a failure
    if not (any(results.values()) or results.keys() & known):
        return
    loaded = [name for name, failure in results.items() if failure and name.startswith((*_IMPORTS, "load:"))]
    # Whatever GPU is assumed, the import met the one that is really here.
    actual = env._replace(hardware=probe_gpus(None)) if loaded and env.gpu and env.gpu.assumed else None
    is_real = _Setting.of(setting(env)).real
    with _editing_all(TRIALS, env) as stored:
        for place, name in _holding(stored, env):
            # A pass with no GPU says nothing against a failure on one.
            if name in results and (is_real or not _Setting.of(place).real):
                del stored[place][name]
        entries = stored.setdefault(setting(env), {})
        for name, failure in results.items():
            if failure:
                entries[name] = to_json(failure)
            if failure and name in grounds:
                entries[name]["grounds"] = grounds[name]
            if actual and actual.gpu and name in loaded:
                entries[name]["seen_on"] = setting(actual)


def passed_over(env: Environment, options: Settings) -> tuple[str, ...]:
    """The backends that an install could not get from these very sources in the last hour. They are not suggested."""
    return tuple(_recent_failures(env, options))


def record_attempt(env: Environment, options: Settings, backends: Sequence[str], *, failed: bool) -> None:
    """Remember that these backends could not be had, or forget that."""
    before = _recent_failures(env, options)
    after = {name: when for name, when in before.items() if name not in backends}
    if failed:
        after.update(dict.fromkeys(backends, time.time()))
    if after != before:
        storage.remember(_attempts_entry(env, options), {"failed": after})


def _attempts_entry(env: Environment, options: Settings) -> str:
    # By the GPU's architecture, which is how printed commands name it.
    machine = (env.python.executable, env.hardware.spec, env.hardware.driver, env.torch, env.app.name)
    variables = [os.environ.get(name) for name in _SOURCE_VARIABLES.split()]
    stock = [sorted(glob.glob(f"{glob.escape(os.path.expanduser(place))}/*.whl")) for place in options.find_links]
    return f"attempts/{storage.digest(machine, options.supply, variables, stock)}.json"


def _recent_failures(env: Environment, options: Settings) -> dict[str, float]:
    try:
        failed = storage.recall(_attempts_entry(env, options))["failed"]
        return {name: when for name, when in failed.items() if 0 <= time.time() - when < _PASSED_OVER_SECONDS}
    except (AttributeError, KeyError, TypeError):
        return {}


def timings(env: Environment) -> list[Timing]:
    """The stored results that still hold: same setting, and the same build of the kernel."""
    try:
        stored = _timings(env)
    except KernelDoctorError:
        return []
    return [timing for timing in stored if timing.build == key(env, timing.backend) and timing.median_ms > 0]


def _timings(env: Environment) -> list[Timing]:
    try:
        return [from_json(Timing, row) for rows in read(BENCH, env).values() for row in rows]
    except (TypeError, ValueError) as exc:
        raise storage.damaged(storage.data_path(BENCH), str(exc)) from exc


def record_timings(env: Environment, results: Sequence[Timing]) -> None:
    """A run replaces earlier ones of its shape, since only times from one run can be compared."""
    with editing(BENCH, env) as entries:
        for shape in {timing.shape for timing in results}:
            entries[shape] = to_json([timing for timing in results if timing.shape == shape])
