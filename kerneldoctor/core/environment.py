"""Everything that the rules know about a Python environment. `None` always means "unknown"."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Literal, NamedTuple

from kerneldoctor.core.finding import Finding

SOME_AMD = "gfx"  # the architecture of an AMD GPU whose model is unknown
_LEAST_NOISE = 0.02  # of the time: repeats within one run can agree better than two runs do


class Gpu(NamedTuple):
    """One device, seen or assumed."""

    name: str
    arch: str  # sm_89 or gfx942
    memory_mib: int | None = None
    assumed: bool = False

    @property
    def vendor(self) -> Literal["nvidia", "amd"]:
        """Its maker, by the form of its architecture."""
        return "amd" if self.arch.startswith("gfx") else "nvidia"

    @property
    def sm(self) -> int:
        """Compute capability as one number, such as 89 or 120; 0 for AMD."""
        digits = self.arch.removeprefix("sm_")
        return int(digits) if digits.isdecimal() and len(digits) < 5 else 0

    @property
    def label(self) -> str:
        """As a message names it."""
        return self.name if self.arch in (self.name, SOME_AMD) else f"{self.name} ({self.arch})"


class Hardware(NamedTuple):
    """The GPUs that torch will see, and their driver."""

    gpus: tuple[Gpu, ...] = ()  # visible ones, in CUDA's order
    driver: str | None = None
    driver_cuda: str | None = None  # the newest CUDA that the driver supports
    driver_fault: str | None = None  # a driver is installed, but it failed or hung
    hidden_by: str | None = None  # the variable that hides every GPU
    order_known: bool = True
    origin: str = ""
    wsl: bool = False
    fleet: tuple[Gpu, ...] = ()  # the whole list, where --gpu names several; `gpus` are those being judged
    shared_out: bool = False  # each of those may have its own kernel, so none need run on them all

    @property
    def other_kinds(self) -> list[Gpu]:
        """One GPU of each architecture that is not the first one's."""
        return list({gpu.arch: gpu for gpu in self.gpus if gpu.arch != self.gpus[0].arch}.values())

    @property
    def spec(self) -> str | None:
        """As a printed --gpu names the GPU, or the whole list."""
        return ",".join(dict.fromkeys(gpu.arch for gpu in self.fleet or self.gpus[:1])) or None


class Time(NamedTuple):
    """Of one call."""

    median_ms: float
    spread_ms: float  # the range of the middle half

    def leads(self, other: Time) -> bool:
        """Is it shorter by more than the noise, or by more than half?"""
        noise = max(self.spread_ms, other.spread_ms, _LEAST_NOISE * other.median_ms)
        return other.median_ms - self.median_ms > min(noise, other.median_ms / 2)


class Python(NamedTuple):
    """The interpreter, and how commands are spelled for it."""

    executable: str = "python"
    version: str | None = None
    os: str | None = None  # linux, windows or macos
    machine: str | None = None
    glibc: str | None = None
    abi: str | None = None  # cp311, cp313t
    platforms: tuple[str, ...] = ()  # wheel platform tags, best first
    installer: str = "pip"  # pip, uv, conda or embedded
    has_pip: bool = True
    shell: str = "posix"  # or cmd, or in old reports powershell; both get commands that work in either
    launcher: str = "kerneldoctor"  # how to start kerneldoctor here
    foreign: bool = False  # commands need --python to reach it
    has_kerneldoctor: bool = True  # an app there can import it
    launcher_flags: tuple[str, ...] = ()  # for the interpreter that starts kerneldoctor


class App(NamedTuple):
    """The program that will call the kernel."""

    name: str = "diffusers"
    option: str | None = None  # what --app must say, where a command would not find it again by itself
    kind: str | None = None  # of a ComfyUI: portable, checkout or desktop
    folder: str | None = None
    flags: tuple[str, ...] | None = None  # the attention flags that this copy declares
    launcher: str | None = None  # the file in which a flag goes
    start: str | None = None  # the command in that file
    pins: Mapping[str, str] = {}  # the range that it holds a kernel package to
    requires: Mapping[str, str] = {}  # the kernel packages that it imports at its start, with the range it asks for
    node: str | None = None  # the file for kerneldoctor's node, if it can load one
    has_node: bool = False
    node_needs: str | None = None  # what pip takes to add kerneldoctor, where its Python lacks that


class Torch(NamedTuple):
    """The installed build, as its files describe it."""

    version: str
    cuda: str | None = None
    hip: str | None = None
    xpu: str | None = None
    cxx11_abi: bool | None = None
    archs: tuple[str, ...] | None = None  # sm_80, compute_120, gfx942
    build_known: bool = True  # False when only the version is known, so no CUDA does not mean CPU-only
    conda: bool = False  # conda installed it, so pip must not replace it

    @property
    def cpu_only(self) -> bool:
        """Is it known to have no GPU support?"""
        return self.build_known and not (self.cuda or self.hip or self.xpu)


class Extension(NamedTuple):
    """A compiled file, already compared with this torch and this machine's libraries."""

    path: str
    unreadable: str | None = None
    machine: str | None = None
    libraries: tuple[str, ...] = ()
    missing_libraries: tuple[str, ...] = ()
    torch_symbols: int = 0
    missing_symbols: tuple[str, ...] | None = ()
    glibc: str | None = None
    glibcxx: str | None = None
    system_glibcxx: str | None = None
    gpu_code: tuple[str, ...] | None = ()  # sm_86, sm_90a, compute_80, gfx942
    missing_versions: tuple[str, ...] = ()  # that the system's libraries lack, as in "libstdc++.so.6 CXXABI_1.3.15"


class Package(NamedTuple):
    """A distribution, installed or still in its wheel."""

    name: str
    version: str
    requires: tuple[str, ...] = ()
    location: str = ""
    build: str = ""  # a digest of its files, the same for a wheel and what it installs
    extensions: tuple[Extension, ...] = ()
    marks: tuple[str, ...] = ()  # the catalogue's content marks that its files bear
    missing_files: tuple[str, ...] = ()
    shadowed_by: str | None = None  # what `import` finds instead
    hides: tuple[str, ...] = ()  # other copies further down the path
    drift: str | None = None  # how its function differs from the one that is expected
    conda: bool = False  # conda installed it
    checkout: str | None = None  # where its code is imported from, if it is editable or a copy that no installer knows
    denied_files: tuple[str, ...] = ()  # those that this user may not read


class HubRef(NamedTuple):
    """Where diffusers takes a Hub backend from."""

    repo: str
    ref: str = "main"
    functions: tuple[str, ...] = ()


class Dispatcher(NamedTuple):
    """What the installed diffusers says about its backends."""

    names: tuple[str, ...]
    floors: Mapping[str, str]
    hub: Mapping[str, HubRef]
    origin: str = "built-in"


class HubKernel(NamedTuple):
    """What is known locally about one Hub kernel and the kernels that it depends on."""

    repo: str
    commit: str | None = None
    variant: str | None = None  # None until a build for this torch is on disk
    python_depends: tuple[str, ...] = ()
    kernels_floor: str | None = None
    findings: tuple[Finding, ...] = ()  # trust and integrity
    carried: bool = False  # it came from a wheelhouse, and only kerneldoctor can load it


class Libraries(NamedTuple):
    """What the dynamic loader and triton will find at run time."""

    cudnn: str | None = None  # the version that belongs to this environment
    cudnn_shadow: str | None = None  # another cuDNN that LD_LIBRARY_PATH puts first
    cudnn_shadow_version: str | None = None
    missing: tuple[str, ...] = ()  # libraries that torch needs and the loader cannot find
    compiler: bool | None = None
    python_headers: bool | None = None
    ptxas_cuda: str | None = None
    msvc_runtime: str | None = None
    base_python: str | None = None  # where a venv's headers belong, if they are absent
    python_packager: tuple[str, ...] | None = None  # starts the package manager that has them, if they are absent


class UvProject(NamedTuple):
    """The project whose `uv sync` decides what this environment holds."""

    folder: str
    locked: Mapping[str, tuple[str, ...]]  # the versions in its lock, of the packages that bear on attention
    wheels: Mapping[str, str]  # the address of each of those that was not installed from an index


class GpuState(NamedTuple):
    """What is stored for one GPU of a list, and may differ from the others'."""

    hub: Mapping[str, HubKernel] = {}
    spared: tuple[str, ...] = ()  # the keys of self-tests that failed only for other GPUs
    bench: Mapping[str, Mapping[str, Time]] = {}


class Environment(NamedTuple):
    """All the facts that a verdict rests on. A saved one replays anywhere."""

    python: Python
    hardware: Hardware
    torch: Torch | None
    dispatcher: Dispatcher
    packages: Mapping[str, Package] = {}  # the distributions that bear on attention
    versions: Mapping[str, str] = {}  # those, and the installed ones that they require
    libraries: Libraries = Libraries()
    variables: Mapping[str, str] = {}
    hub: Mapping[str, HubKernel] = {}  # by backend
    failed_trials: Mapping[str, Finding] = {}  # by `result_key`, for this GPU and torch
    interrupted_install: bool = False
    origins: Mapping[str, str] = {}
    passed_over: tuple[str, ...] = ()  # what failed a short while ago: backends to install, and other steps
    app: App = App()
    uv_project: UvProject | None = None
    damaged_stores: tuple[str, ...] = ()  # why stored self-tests or timings cannot be read
    bench: Mapping[str, Mapping[str, Time]] = {}  # the stored times that still hold, by shape and backend
    by_gpu: Mapping[str, GpuState] = {}  # by name, where --gpu names several
    installed: Mapping[str, str] | None = None  # every distribution's version, for `download --replay`

    @property
    def gpu(self) -> Gpu | None:
        """The GPU that decides."""
        return self.hardware.gpus[0] if self.hardware.gpus else None

    @property
    def several_gpus(self) -> bool:
        """Must an answer hold for more than one? Of the GPUs that a machine really has, the first decides."""
        return bool(self.hardware.fleet) and len(self.hardware.gpus) > 1

    def on(self, *gpus: Gpu) -> Environment:
        """The same, to be judged for only these GPUs of its list. Commands still repeat the whole list."""
        env = self._replace(hardware=self.hardware._replace(gpus=gpus))
        state = self.by_gpu.get(gpus[0].name)
        if state is None or len(gpus) > 1:
            return env
        failed = {key: failure for key, failure in self.failed_trials.items() if key not in state.spared}
        return env._replace(hub=state.hub, failed_trials=failed, bench=state.bench)

    def each_gpu(self) -> list[Environment]:
        """One for each GPU of the list, or else just this one."""
        return [self.on(gpu) for gpu in self.hardware.gpus] if self.several_gpus else [self]

    def result_key(self, backend: str, package: Package | None) -> str:
        """Names the exact code that a backend runs, so that a self-test's result stays with that build."""
        kernel = self.hub.get(backend)
        if kernel:
            return f"{backend}:{kernel.commit}/{kernel.variant}"
        return f"{backend}:{package.build if package else 'torch'}"

    def pass_key(self, backend: str) -> str:
        """For the note that a backend which the catalogue lacks has passed its self-test."""
        return f"passed:{self.result_key(backend, None)}"

    def load_keys(self, backend: str, package: Package) -> tuple[str, str]:
        """For a failure to import this installed copy, and for one to load the rest of what this backend needs."""
        place = f"{zlib.crc32(ascii(package.location).encode()):08x}"
        return f"import:{package.name}:{package.build}:{place}", f"load:{self.result_key(backend, package)}:{place}"
