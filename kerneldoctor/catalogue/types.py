"""The shapes of the catalogue's entries. Each has a `source` that says where its facts come from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

Answer = Literal["yes", "no", "unknown"]


class Span(NamedTuple):
    """Compute capabilities from `low` to `high`, both included."""

    low: int
    high: int
    answer: Answer = "yes"
    cuda: str | None = None  # the oldest CUDA build of torch that will do
    os: str | None = None

    def holds(self, sm: int) -> bool:
        """Is this compute capability among them?"""
        return self.low <= sm <= self.high


class Architecture(NamedTuple):
    """What holds for every GPU of one architecture."""

    cards: tuple[str, ...] = ()
    generation: str = ""
    cuda: str | None = None  # the first toolkit that compiles for it, where some supported torch has an older one
    torch_cuda_below: str | None = None  # builds of torch with this CUDA or later have dropped it
    triton_below: str | None = None  # the release of triton that dropped it
    jetson: bool = False  # it has a torch of its own, and may not take the code of its desktop siblings


class HardwareSpec(NamedTuple):
    """The devices that a kernel's own source accepts."""

    needs: str  # in words
    source: str
    nvidia: tuple[Span, ...] = ()  # the first that holds decides; none means no
    amd: Mapping[str, Answer] = {}  # by architecture, with "*" for the rest
    cpu: bool = False
    needs_gpus_cuda: bool = False  # it is built with torch's CUDA, which must know the GPU's family


class BackendSpec(NamedTuple):
    """One way to compute attention."""

    name: str
    family: str
    hardware: str
    package: str | None = None
    bits: int | None = None  # what it quantises to; None for an exact one
    floor: str | None = None  # the X of diffusers' _REQUIRED_X_VERSION
    version_floor: str | None = None  # the first release of its package that has it, whatever the app accepts
    dispatch_mark: str | None = None  # the mark that lists the architectures which its function accepts
    extension: str | None = None  # the one GPU-specific extension that it calls; "" for none; None to go by GPU
    caller: str | None = None  # its function in attention/callers.py; without one, only diffusers can call it
    function: str = ""  # module:name; a Hub kernel's is in the `hub` table
    ours: bool = False  # kerneldoctor calls it without diffusers' dispatcher, which may have no name for it
    diffusers_name: str | None = None  # what later releases of diffusers call one of ours
    sparse: bool = False  # it may skip keys, so it is used only by name
    hub_equivalent: str | None = None  # the same kernel from the Hub
    install_as: str | None = None  # the better-known name by which `install` takes it

    @property
    def exact(self) -> bool:
        """Does it keep the precision of its inputs?"""
        return self.bits is None and not self.sparse


class Binding(NamedTuple):
    """`from <module> import <attr> as <name>` in diffusers' dispatcher."""

    name: str
    module: str
    attr: str = ""


class ExtensionUse(NamedTuple):
    """An extension that only some GPUs use. Any other extension serves them all."""

    name: str  # part of its path
    gpus: tuple[Span, ...]
    oldest_code: int = 0  # older GPU code loads, but with the kernels stubbed out
    below_version: str | None = None
    optional: bool = False


class Needs(NamedTuple):
    """What a package asks of the machine and does not declare, for the GPUs of one vendor."""

    version: str  # its first release with the kernel
    torch: str
    cuda: str | None = None  # the toolkit that it carries inside, whichever torch has
    rocm: str | None = None  # the runtime that it links


class Signature(NamedTuple):
    """A function that must be as expected, in a package that changes quickly."""

    module: str
    name: str
    positional: int
    keywords: tuple[str, ...]


class Legacy(NamedTuple):
    """The old generation of a package. It works, and is slower."""

    below: str
    hardware: str
    source: str
    head_dims: Mapping[str, tuple[int, ...]] = {}  # the only sizes that it takes, by backend
    overwrites_key: bool = False
    follows_stream: bool = False


class PackageSpec(NamedTuple):
    """A distribution that backends need."""

    name: str
    modules: tuple[str, ...]  # the one that diffusers imports first, the one that it detects last
    source: str
    distribution: str | None = None  # another name that it is installed under
    imported_with_models: bool = False  # importing a diffusers model imports it, unasked
    unguarded_from: str | None = None  # the first diffusers that does so, where none catches a failure
    any_torch: bool = False  # its wheel needs no symbol of torch's
    flag: str = ""  # the variable in which diffusers' dispatcher keeps that it is usable
    bindings: tuple[Binding, ...] = ()
    calls: tuple[str, ...] = ()
    also_bound_in: tuple[str, ...] = ()
    needs_triton: bool = False  # imports it without declaring it
    unneeded: tuple[str, ...] = ()  # declared, but attention runs without them
    wakes_cuda: bool = False  # importing it initialises CUDA
    extensions: tuple[ExtensionUse, ...] = ()
    imports_all: bool = False  # it cannot do without an extension, even one that this GPU does not use
    needs: Mapping[str, Needs] = {}  # by the GPU's vendor
    signature: Signature | None = None
    shared: bool = False  # apps install it for other uses, so a copy that has no attention is no fault
    guide: str = ""  # its own instructions for compiling it
    installable: bool = True
    unlabelled_cuda: str | None = None  # the CUDA of those wheels whose version names none
    advice: str = ""  # where its wheels come from
    legacy: Legacy | None = None


class LibraryChoice(NamedTuple):
    """Libraries among which a package chooses at run time. The first entry that matches a path decides."""

    package: str
    path: str  # a pattern; its group, if any, is the toolkit's version, and only the nearest one is loaded
    source: str
    torch: Literal["cuda", "rocm", "xpu", "cpu"]  # the build of torch that gets them
    gpus: tuple[Span, ...] = ()  # none means any
    required: bool = False  # without one of these it has no kernel for that torch
    torch_from: str | None = None  # the mark that holds the oldest torch for which it loads them
    by_release: bool = False  # the group is torch's release instead, without its dot, and only that one is loaded


class Addon(NamedTuple):
    """It holds no attention kernel, fits only some releases of torch, and may be imported unasked."""

    name: str
    source: str
    loads: str | None = None  # a pattern for the compiled files that its import fails without
    with_torch: bool = False  # it is built with each torch, and published beside it
    any_torch_from: str | None = None  # from this release, one build also serves every later torch


class Import(NamedTuple):
    """An add-on that is imported whenever it is installed, with nothing to catch a failure."""

    package: str
    by: str  # an app, or a library whose models an app imports
    source: str
    since: str | None = None  # the first and the last series of that library in which this was seen
    through: str | None = None
    package_from: str | None = None  # an older release of the add-on is left alone
    fails_from: str | None = None  # the importer itself fails on the add-on's releases from this one


class Models(NamedTuple):
    """What to import, to see whether an app can start."""

    app: str
    names: tuple[str, ...]  # module, or module:name
    source: str


class BuildMark(NamedTuple):
    """Something to recognise in a file's text."""

    name: str
    package: str
    file: str
    pattern: str  # a group in it is appended to the name
    source: str
    unless: str | None = None


class BadBuild(NamedTuple):
    """A build that bears a mark, and is known to be wrong on some GPUs."""

    mark: str
    backends: tuple[str, ...]
    gpus: tuple[Span, ...]
    message: str
    instead: str
    source: str
    cuda_below: str | None = None


class SourceSpec(NamedTuple):
    """A place that lists wheels."""

    name: str
    publisher: str
    reader: Literal["pip", "simple", "github", "links", "nuget"]
    url: str = ""  # {channel} stands for torch's build, such as cu128
    packages: tuple[str, ...] = ()  # none means any
    systems: tuple[str, ...] = ()  # none means any
    default: bool = False
    source: str = ""
    absent: tuple[int, ...] = (404,)  # what it answers for a project that it lacks
    as_given: str = ""  # a mirror's address before the publisher's path was added, for when that finds nothing
    cuda_only: bool = False
    aliases: tuple[str, ...] = ()


class TorchRelease(NamedTuple):
    """One minor release of torch."""

    cuda: tuple[str, ...]  # the builds that are known to be published
    rocm: tuple[str, ...]
    triton: str


class Behind(NamedTuple):
    """Kernels that are not worth timing on some GPUs."""

    backends: tuple[str, ...]
    source: str
    from_queries: int  # on shorter calls they may still win
    to_queries: int | None = None


class Ranking(NamedTuple):
    """The kernels that are worth having on some GPUs, best first."""

    gpus: str  # in words
    order: tuple[str, ...]
    source: str
    nvidia: tuple[Span, ...] = ()
    amd: tuple[str, ...] = ()
    auto: str = "native"  # what `auto` is until a bench says otherwise
    behind: tuple[Behind, ...] = ()
    for_long_calls: tuple[str, ...] = ()  # slower on images, so not installed unasked; tuning uses one that is here


class CallLimits(NamedTuple):
    """The calls that some backends compute correctly. Whatever an entry does not grant is refused."""

    backends: tuple[str, ...]
    source: str
    dtypes: tuple[Literal["float16", "bfloat16", "float32", "float64"], ...] = ("float16", "bfloat16")
    head_dims: tuple[int, ...] = ()  # the only sizes that it takes; none means that the next three decide
    min_head_dim: int = 1
    max_head_dim: int = 128
    head_dim_multiple: int = 1
    masks: bool = False  # takes any tensor mask; all-true and key-padding masks need no support
    causal: bool = False  # with as many queries as keys
    scale: bool = False  # other than 1/sqrt(head size)
    gqa: bool = False
    cross: bool = True  # queries and keys may differ in number
    dropout: bool = False
    gradients: bool = False
    devices: tuple[str, ...] = ("cuda",)  # the hardware table decides which GPUs, and whether the CPU
    overwrites_key: bool = False
    follows_stream: bool = False  # every launch goes to the current stream, as side streams and CUDA graphs need
    traced: bool = False  # fast only when torch.compile sees inside it


class Cure(NamedTuple):
    """A fault of one publisher's builds, and the post-release that ends it."""

    package: str
    os: str
    label: str  # only the versions of those builds have this
    release: str
    post: int
    codes: tuple[str, ...]
    message: str
    source: str
    error: str = ""  # words of the error that leave no doubt that it is this fault


class TextPlace(NamedTuple):
    """Where a model has its text among the tokens of its self-attention."""

    place: Literal["first", "last", "apart"]  # "apart": in cross-attention only
    argument: str = "encoder_hidden_states"  # of its forward(), which holds that text
    others: tuple[str, ...] = ()  # those that may hold more of it
    last_if: str = ""  # an attribute of its blocks, in the releases that put the text last


class SparseFacts(NamedTuple):
    """When and how the sparse kernel is tried."""

    source: str
    from_tokens: int
    shares: tuple[float, ...]  # of the key blocks that it keeps, the smallest first
    usual_share: float  # at which `bench` times it
    fast_from_torch: str  # the first release known to solve the grouping's eigenproblems in one batch
    text: Mapping[str, TextPlace]  # by the model's package and class


class Switch(NamedTuple):
    """How an app is told to use one backend."""

    backend: str
    value: str = ""  # its flag or argument; {kernel} stands for a Hub repository at its commit
    since: str | None = None  # the app's first release that has it
    beside: Mapping[str, str] = {}  # a further flag, by the installed package that would win without it
    refs: Mapping[str, str] = {}  # the Hub branch that it loads from each release on, where diffusers loads another
    how: str = ""  # in words, where there is no value


class AppSpec(NamedTuple):
    """A program that calls kernels."""

    name: str
    title: str
    source: str
    switched_by: Literal["code", "flag", "argument"]
    distribution: str | None = None  # it is the app when this is installed, and no earlier entry is
    traces: tuple[str, ...] = ()  # how it shows in a log, as patterns of `explain`
    use: str = ""  # the line that switches a kernel on
    to_native: str = ""  # how to do without any kernel, where that is not a matter of a backend's name
    calls: tuple[Switch, ...] = ()  # none means any, since kerneldoctor does the calling
    floors: Mapping[str, str] = {}  # by a backend's `floor`; plain torch's hold for the rest
    imports: tuple[str, ...] = ()  # the libraries whose models it cannot do without
    owns: tuple[str, ...] = ()  # kernel packages whose version is its own choice


class ComfyLayout(NamedTuple):
    """Where ComfyUI's three kinds of install keep things."""

    source: str
    marker: str  # the file that declares its flags
    flag: str  # a pattern for those that choose the attention, of which it takes only one
    entry: str
    requirements: str
    embedded: tuple[str, ...]
    venvs: tuple[str, ...]
    launcher: str
    start: str  # the launcher's line as shipped
    desktop_venv: str
    desktop_marker: str
    desktop_settings: str
    desktop_key: str
    desktop_sources: tuple[str, ...]  # within its program's folder
    desktop_programs: tuple[str, ...]
    desktop_configs: tuple[str, ...]  # each names the user's folder as basePath
    managed_markers: tuple[str, ...]  # today's Desktop keeps one of these beside the code
    managed_venvs: tuple[str, ...]  # from there
    managed_records: tuple[str, ...]  # each lists its installs
    managed_setting: str  # where its user types a flag
    nodes: str
    node_file: str
    node_title: str
    hook: str  # the option through which a node sets the attention
    hook_file: str  # the file that reads it
    kitchen_cuda: str  # with a torch for an older CUDA, it switches comfy-kitchen's kernels off
