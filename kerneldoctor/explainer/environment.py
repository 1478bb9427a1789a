"""What a text says about its machine and packages, as the Environment that the rules take."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.catalogue.names import find_gpu
from kerneldoctor.core.environment import App, Environment, Gpu, Hardware, Package, Python, Torch
from kerneldoctor.core.finding import Finding
from kerneldoctor.core.versions import canonical, minor, older
from kerneldoctor.explainer import data
from kerneldoctor.explainer.interpreter import NamedPython, read_interpreter
from kerneldoctor.explainer.reports import find_printed
from kerneldoctor.explainer.text import Text, pieces

VERSION = r"\d{1,9}(?:\.\d{1,9}){1,4}(?:\.?(?:a|b|rc|post|dev)\d{0,12}){0,3}(?:\+[a-z0-9](?:[a-z0-9.]{0,60}[a-z0-9])?)?"
PACKAGES = (
    *catalogue.packages(),
    *catalogue.triton_names(),
    *("torch", "torchvision", "torchaudio", "diffusers", "transformers", "huggingface-hub", "xfuser", "numpy"),
    *("flash-attn-4", "sageattn3", "nvidia-cutlass-dsl", "quack-kernels", "mslk", "einops"),
    *("flashinfer", "natten", "spargeattn", "nvidia-cutlass-dsl-libs-base", "nvidia-cutlass-dsl-libs-cu13"),
    *(f"nvidia-{library}-cu{cuda}" for library in ("nccl", "cudnn") for cuda in (11, 12, 13)),
    *("nvidia-cuda-runtime-cu11", "nvidia-cuda-runtime-cu12", "nvidia-cuda-runtime"),
)
# Each fact, and what the dumps call it. A trailing "version" is always allowed.
_NAMES = {
    "os": "os|operating system|platform|python platform|system",
    "machine": "machine|architecture|arch",
    "python": "python|python3",
    "glibc": "glibc|libc",
    "gpu": r"gpus?|gpu ?\d\d?|gpu (?:name|model|type|models and configuration)|accelerator|device|device name"
    r"|cuda device|graphics card|video card|hardware|amd arch|name",
    "capability": "capability|(?:gpu |cuda )?compute cap(?:ability)?|(?:cuda|device|gpu) (?:capability|arch)|sm",
    "driver": "(?:nvidia |gpu )?driver",
    "cuda": "cuda|cuda toolkit|cuda runtime|nvcc",
    "cudnn": "cudnn",
    "torch-cuda": "cuda used to build pytorch|torch version cuda|(?:py)?torch cuda",
    "torch-hip": "rocm used to build pytorch|torch version hip|hip|rocm",
    "cxx11-abi": "(?:torch c )?(?:glibcxx use )?cxx11 abi",
    "archs": "(?:torch )?arch list|archs",
    "wanted": "wanted|(?:attention )?backend",
    "torch": "(?:py)?torch|torch version",
    "flash-attn": "flash ?att(?:n|ention)(?: ?2)?",
    "flash-attn-3": "flash ?att(?:n|ention) ?3",
    "sageattention": "sage ?att(?:n|ention)",
    "aiter": "(?:amd )?aiter",
    "flashinfer": "flashinfer(?: python)?",
    "spargeattn": "spas sage attn|sparge ?attn",
}
_MOST = 2000
# Where xformers' warning has lost its "you have", the torch that is left in it is not the installed one.
_BUILT_FOR = re.compile(r"built for:\s{1,40}pytorch [\w.+]{1,40}(?=\n(?!\s{0,40}with))")
Said = Mapping[str, list[str]]
_SYSTEMS = {
    "linux": r"linux|ubuntu|debian|centos|rhel|red ?hat|fedora|rocky|suse|\barch\b|mint|wsl|posix"
    r"|nixos|sles|manjaro|gentoo|cachyos|pop!?_?os|colab|kaggle|jetpack",
    "macos": r"mac ?os|darwin|os ?x",
    "windows": r"windows|\bwin(?:32|64| ?1[01])?\b|\bnt\b",
}
_VENDORS = {
    "nvidia": r"nvidia|geforce|(?<!radeon )[rg]tx|quadro|tesla|jetson|blackwell|hopper|ampere|turing",
    "amd": r"\bamd\b|radeon|instinct|\brx ?\d|\bmi\d\d",
    "intel": r"intel|\barc\b|\bxpu\b",
    "apple": r"apple|\bmps\b|\bm[1-5](?:pro|max|ultra)?\b|\bmac(?:book)?\b",
    "huawei": r"ascend|\bnpu\b|\b910[ab]",
}
_TRACES = {
    "windows": (
        "dll load failed",
        "winerror",
        "/lib/site-packages/",
        "python_embed",
        r"win_amd64\.pyd",
        "you're on windows",
        r"triton[-_]windows[:=]{0,2}3\.",
        "c:/users/",
        r"tcc\.exe",
        "failed to find (?:msvc|windows sdk|python libs)",
        r"error (?:lnk|c)1\d{3}:",
    ),
    "linux": ("linux-gnu", "/lib/python3", "cannot open shared object", "you're on linux"),
    "macos": ("you're on macos",),
}
# A wheel's platform is this machine's, unless the wheel was refused.
_WHEEL_TRACES = {"windows": "win_amd64", "linux": "linux_x86_64"}
_REFUSALS = (
    "supported wheel",
    "with the current platform",
    "wheel is compatible with",
    "on this platform",
    "has wheels",
)
# Files that only one Python version has or loads.
_VERSION_TRACES = (
    r"/python3\.?(1\d|[6-9])(?:/|t/|\.zip|\.lib)",
    r"\.cp(?:ython-)?3(1\d|[6-9])t?-[\w-]{3,30}\.(?:so|pyd)",
    r"python3(1\d|[6-9])\.(?:lib|dll(?!conflicts))",
)
_UV_TRACES = ("/uv/python/", "uv (?:run|sync|add|pip install)", r"using python 3[\d.]{2,8} environment at")
# GPUs named outside `name: value`: by nvidia-smi's table, by torch's warnings, and in prose.
_CARDS = (
    r"nvidia[ -]([^\n|]{2,40})",
    r"geforce ([^\n|]{2,30})",
    r"tesla ([^\n|]{2,20})",
    r"rtx([^\n|]{2,30})",
    r"radeon ([^\n|]{2,30})",
    r"instinct ([^\n|]{2,20})",
)
_PROSE_WITHIN = 8000  # people write above the log
_NOT_PROSE = re.compile(r'(?m)^(?:\W{0,9}(?:error|warning)\b| {0,40}file "|\[).*|(?:error|warning|exception):.*')
_OWN_MACHINE = re.compile(r"\b(?:i|my|we|our|on|under|with|using|running|here|macbook|apple m[1-5])\b")
# What a kernel needs, and where it works, is not this machine.
_OTHER_MACHINE = re.compile(r"requir|support|\bonly\b|or (?:newer|later)|(?<!not )(?<!n't )\bwork(?:s|ed)\b|friend")
_MAC = r"\bi?mac(?:book|os)?\b|\bos ?x\b|apple (?:silicon|m[1-5])|\bm[1-5] (?:pro|max|ultra|chip)\b"
_SYSTEM_IN_PROSE = r"\b(?:(?<!sliding )(?<!context )windows(?![-_])|win ?1[01]|linux|ubuntu|debian|fedora|wsl)\b"
_VENDOR_IN_PROSE = r"\b(?:radeon|amd (?:gpu|card|graphics)|intel (?:arc|gpu)|arc [ab]\d{3})\b"
_NOT_A_CARD = r"\d+ ?x ?\d{3,}|\b(?:at|seed|steps?|of|line|port) \d+|\d+ (?:steps|frames|tokens|pixels)"
_RELEASE = r"(\d\d?\.\d\d?)"
# A row of `conda list`, also in collect_env. It calls pip's copy torch, and gives that the build pypi_0.
_CONDA_TORCH = re.compile(r"\n(?:\[conda\] )?pytorch {1,60}(\d[\d.]{2,10})\S{0,20} {1,60}(?:py3|cuda|cpu|gpu)\S{0,60}_")
_ORIGIN = {"facts": "pasted text; whatever it leaves out is unknown"}


class TextFacts(NamedTuple):
    """An environment, and what else a text says that an Environment has no place for."""

    env: Environment
    absent: frozenset[str] = frozenset()  # packages that the text says are not installed
    toolkit: str | None = None  # a CUDA version that the text does not tie to torch
    wanted: tuple[str, ...] = ()  # backends that were asked for
    vendor: str | None = None  # of a GPU whose model is not known
    reported: tuple[Finding, ...] | None = None  # by a pasted `check`, which saw more than it printed
    cudnn: str | None = None  # the major version of the cuDNN that is said to be there
    app_known: bool = True  # false where nothing shows the app, and the environment's is only the default
    app_given: bool = False  # the user named it

    @property
    def complete(self) -> bool:
        """True when a probe made the environment, so that what it lacks is really absent."""
        return "facts" not in self.env.origins


def gather(text: Text) -> TextFacts:
    """All that a cleaned text says about its environment."""
    printed = find_printed(text)
    text = printed.rest if printed else text
    lower = text.lines.lower()
    said = _with_prose(_statements(lower), lower)
    python, hardware = _read_python(text, said), _read_hardware(text, said, lower)
    if python.machine is None and any(_is_on_arm(gpu) for gpu in hardware.gpus):
        python = python._replace(machine="aarch64")
    versions = _read_versions(text, said, lower)
    app = _app(text, versions, python)
    env = Environment(
        python,
        hardware,
        _read_torch(text, said, versions, python),
        catalogue.builtin_dispatcher(),
        {name: _package(name, version, python) for name, version in versions.items()},
        versions,
        origins=_ORIGIN,
        app=app or App(),
    )
    absent = _read_absent(said) - set(versions)
    toolkit = _stated(said, "cuda", r"v?(1\d\.\d)")
    wanted = _backends(said.get("wanted", [])[:20])
    wheels = (version[0] for name, version in versions.items() if name.startswith("nvidia-cudnn"))
    cudnn = next(wheels, None) or _stated(said, "cudnn", r"v?([789])")
    reported = printed.findings if printed else None
    return TextFacts(env, absent, toolkit, wanted, _read_vendor(said), reported, cudnn, app is not None)


def _app(text: Text, versions: Mapping[str, str], python: Python) -> App | None:
    """A text shows only a part of what is installed, so one that shows no app is not taken for plain torch."""
    for spec in catalogue.apps().values():
        if spec.traces and text.first(*spec.traces):
            # A command finds diffusers by itself, and ComfyUI beside its embedded Python.
            found_again = spec.name == App().name or python.installer == "embedded"
            return App(spec.name, option=None if found_again else spec.name)
        if spec.distribution in versions:
            return App(spec.name)
    return None


def _with_prose(said: dict[str, list[str]], lower: str) -> dict[str, list[str]]:
    """Adds the system and the GPU that the writer's own sentences name, where no statement does."""
    lines = (
        line for line in _NOT_PROSE.sub("", lower[:_PROSE_WITHIN]).split("\n") if not re.search(r"[\\/]\w+[\\/]", line)
    )
    clauses = (clause for line in lines for clause in re.split(r"[.;!?] |\bbut\b", line[:500]))
    prose = [clause for clause in clauses if _OWN_MACHINE.search(clause) and not _OTHER_MACHINE.search(clause)][:20]
    words = " ".join(prose)
    on_mac = re.search(_MAC, words)
    named = " ".join([*re.findall(_SYSTEM_IN_PROSE, words), "macos" if on_mac else ""])
    systems = [name for name, signs in _SYSTEMS.items() if re.search(signs, named)]
    found = {"os": systems if len(systems) == 1 else [], **said}
    if not (_read_vendor(said) or _cards(said.get("gpu", ())[:40])):
        plain = (re.sub(r"\b(\d{4}) ?xtx?\b", r"rx \1", re.sub(_NOT_A_CARD, "", clause)) for clause in prose)
        gpus = [gpu.name.lower() for gpu in _cards(plain)] or re.findall(_VENDOR_IN_PROSE, words)
        if systems == ["macos"] and not gpus:
            gpus = ["apple"]
        found["gpu"] = [*gpus, *said.get("gpu", ())]
    return found


def _backends(values: list[str]) -> tuple[str, ...]:
    spelled = re.sub(r"flash[-_ ]?att(?:n|ention)[-_ ]?([234])\b", r"flash\1", " ".join(values))
    words = (word.replace("-", "_") for word in re.findall(r"[\w-]+", spelled))
    names = (catalogue.aliases().get(word, [word])[-1] for word in words)
    return tuple(dict.fromkeys(name for name in names if name in catalogue.backends()))


def _spelled(names: str) -> str:
    return names.replace(" ", "[ _.-]{1,2}").replace("{1,2}?", "{0,2}")


@cache
def _keys() -> dict[str, str]:
    names = {**{name: name.replace("-", " ") for name in PACKAGES}, **_NAMES}
    return {fact: _spelled(spellings) for fact, spellings in names.items()}


@cache
def _statement() -> re.Pattern[str]:
    start = r"[\n,;{|][-+*#\"'` \t]{0,12}(?:\[(?:pip3?|conda)\] |(?:packages?|env|environment)[:.] ?[{\"']{0,2})?"
    suffix = r"(?:[ _.]{1,3}version_{0,2})?(?: \(gpu\?\))?[*\"'`]{0,3}"
    # Without a colon or the like, only a number may follow: that is a row of `pip list`, or "torch 2.9".
    separator = r"(?:[ \t]{0,60}(?::|==?|\||@)[ \t*\"'`]{0,60}(?:\n(?=\d))?|[ \t]{1,80}(?=v?\d))"
    key = "|".join(_keys().values())
    return re.compile(rf"{start}(?=[a-z]{{2}})({key}){suffix}{separator}(?=([^\n]{{1,200}}))")


@cache
def _fact(key: str) -> str:
    return next(fact for fact, spellings in _keys().items() if re.fullmatch(spellings, key))


def _statements(lower: str) -> dict[str, list[str]]:
    """Every value that the text gives each fact, in order. A value runs to the end of its line."""
    found: dict[str, dict[str, None]] = {}
    for piece in pieces(lower):
        for key, value in dict.fromkeys(_statement().findall(_BUILT_FOR.sub("", piece))):
            values = found.setdefault(_fact(key), {})
            if len(values) < _MOST:
                values[value.strip()] = None
    return {fact: list(values) for fact, values in found.items()}


def _version_in(value: str) -> str | None:
    """The version that a value starts with, or that of the wheel that it points to."""
    if "you have" in value:  # xformers names the torch that it was built for first
        value = value.partition("you have")[2].strip().removeprefix("torch").strip()
    if wheel := re.match(rf"\S{{0,200}}/\w{{1,40}}-({VERSION})-(?:cp|py)\d", value.replace("%2b", "+")):
        return wheel[1]
    match = re.match(rf"v?({VERSION})", value)
    return match[1] if match else None


def _reported_installs(lower: str) -> Iterator[tuple[str, str]]:
    """What pip and uv say is there now; the last word counts."""
    for line in re.finditer(r"\nsuccessfully installed ([^\n]{1,8000})", lower):
        yield from _known(re.findall(rf"(?:^| )([\w.-]{{1,60}}?)-({VERSION})(?= |$)", line[1]))
    for pattern in (
        rf"\n \+ ([\w.-]{{1,60}})==({VERSION})",
        rf"\nname: ([\w.-]{{1,60}})\nversion: ({VERSION})",
        rf"but you(?:'ll)? have ([\w.-]{{1,60}}) ({VERSION})",
    ):
        for piece in pieces(lower):
            yield from _known(re.findall(pattern, piece))


def _known(pairs: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    return ((canonical(name), version) for name, version in dict.fromkeys(pairs) if canonical(name) in PACKAGES)


def _stated(said: Said, fact: str, pattern: str) -> str | None:
    """The first group of the first value that fits."""
    matches = (re.match(pattern, value) for value in said.get(fact, ()))
    return next((match[1] for match in matches if match), None)


def in_group(gpu: Gpu | None, group: str) -> bool:
    """Is it one of the GPUs that history.json lists under this name?"""
    return gpu is not None and any(span.holds(gpu.sm) for span in data.history().gpu_groups[group])


def _is_on_arm(gpu: Gpu) -> bool:
    """Does this GPU share its chip with an ARM processor?"""
    return catalogue.architecture(gpu).jetson or in_group(gpu, "blackwell-on-arm")


def _read_python(text: Text, said: Said) -> Python:
    """The interpreter and its system."""
    systems = " ".join(said.get("os", ())[:20])
    named = read_interpreter(text.written, lacks_module=text.first("no module named") is not None)
    os = _system(text, systems, named)
    in_path = text.first(*_VERSION_TRACES)
    version = _stated(said, "python", r"(?:[^\n]{0,12}you have |v)?(3\.\d{1,2}(?:\.\d{1,2})?)")
    processor = re.search(r"x86_64|amd64|aarch64|arm64", " ".join([*said.get("machine", ())[:20], systems]))
    glibc = _stated(said, "glibc", r"(?:glibc-?)?(2\.\d{1,2})") or _stated(said, "os", r".*glibc-?(2\.\d{1,2})")
    python = Python(
        version=version or (f"3.{in_path[1]}" if in_path else None),
        os=os,
        machine=processor and ("x86_64" if processor[0] in ("x86_64", "amd64") else "aarch64"),
        glibc=glibc,
        shell="cmd" if os == "windows" else "posix",
    )
    if named:
        by_uv = named.installer == "pip" and text.first(*_UV_TRACES)  # its environments have no pip
        return python._replace(executable=named.executable, installer="uv" if by_uv else named.installer, foreign=True)
    if os == "windows" and text.first("python_embeded"):  # from the folder that it is started in
        return python._replace(executable=r"python_embeded\python.exe", installer="embedded", foreign=True)
    return python


def _system(text: Text, stated_systems: str, named: NamedPython | None) -> str | None:
    if named and named.windows:
        return "windows"
    found = [name for name, words in _SYSTEMS.items() if re.search(words, stated_systems)]
    if named and named.executable.startswith(("/Users/", "/opt/homebrew/", "/Library/")):
        found.append("macos")
    if named:  # beside such a path, Windows means WSL or a container
        return "macos" if "macos" in found else "linux"
    found = found or [name for name, traces in _TRACES.items() if text.first(*traces)]
    if not found and not text.first(*_REFUSALS):
        found = [name for name, trace in _WHEEL_TRACES.items() if text.first(trace)]
    return found[0] if found else None


def _read_hardware(text: Text, said: Said, lower: str) -> Hardware:
    """The GPUs and their driver."""
    smi = text.first(r"driver version:(\d{3}\.\d{1,3}(?:\.\d{1,3})?) cuda version:(\d\d\.\d)")
    refused = text.first(r"too old \(found version (\d{1,2})0(\d)0\)")
    driver = _stated(said, "driver", r"(?:nvidia )?([3-9]\d\d(?:\.\d{1,3}){0,2})(?![\d.])")
    driver_cuda = f"{refused[1]}.{refused[2]}" if refused else None
    if smi:
        driver, driver_cuda = smi[1], smi[2]
    return Hardware(_gpus(text, said, lower), driver, driver_cuda, origin="the text")


def _read_vendor(said: Said) -> str | None:
    """Whose GPU it is, even where the model is not known."""
    names = " ".join(value.partition('",')[0] for value in said.get("gpu", ())[:20])
    vendor = next((vendor for vendor, words in _VENDORS.items() if re.search(words, names)), None)
    return vendor or ("amd" if _stated(said, "torch-hip", r"(\d)") else None)


def _gpus(text: Text, said: Said, lower: str) -> tuple[Gpu, ...]:
    chips = [value for value in said.get("capability", ())[:20] if value.startswith("gfx")]
    values = [*said.get("gpu", ())[:40], *chips]
    named = _cards(part for value in values for part in re.split(r"[,+/;]| and ", value.partition('",')[0])[:4])
    if not named:
        mentions = (match[0] for pattern in _CARDS for match in islice(re.finditer(pattern, lower), 40))
        named = _cards(mention for mention in mentions if not re.match(r"nvidia-(?![ahlb]\d)", mention))
    arch = _capability(text, said)
    if arch is None or _read_vendor(said) == "amd":  # ROCm makes up a capability
        return named
    # The driver's own number beats a name: many names are not in the table, and some are ambiguous.
    first = next((gpu for gpu in named if gpu.arch == arch), Gpu(arch, arch))
    return (first, *(gpu for gpu in named[1:] if gpu != first))


def _cards(names: Iterable[str]) -> tuple[Gpu, ...]:
    # "cuda:0" and "8.0" are not cards, and a memory size such as 4090 MiB is not one either.
    cleaned = (re.sub(r"\d+ ?[mg]i?b\b|^\W*\d\d?\.?\d\W*$", "", name) for name in dict.fromkeys(names))
    found = (find_gpu(re.sub(r".*?(gfx\d{1,2}[0-9a-f]{2}).*", r"\1", name)) for name in cleaned)
    return tuple(dict.fromkeys(gpu for gpu in found if gpu))


def _capability(text: Text, said: Said) -> str | None:
    for value in said.get("capability", ())[:20]:
        if match := re.match(r"[(\[]?(?:sm_?)?(1\d|[3-9])(?:\.|, ?)?(\d)(?!\d)", value):
            return f"sm_{match[1]}{match[2]}"
    hit = text.first(
        r"with cuda capability sm_(1\d|[3-9])(\d) is not",
        r"which is of (?:cuda|compute) capability (?:\(cc\))?(1\d|[3-9])\.(\d)",
        r"your gpu has capability \((1\d|[3-9]),(\d)\)",
        r"value 'sm_(1\d|[3-9])(\d)[af]?' is not defined for option",
        r"unsupported cuda architecture: sm_?(1\d|[3-9])(\d)",
    )
    return f"sm_{hit[1]}{hit[2]}" if hit else None


def _read_versions(text: Text, said: Said, lower: str) -> dict[str, str]:
    """The version of each package that bears on attention."""
    versions = {}
    for name in PACKAGES:
        found = list(filter(None, map(_version_in, said.get(name, ()))))
        if found:
            # collect_env gives torch twice, and only one of the two names the build.
            versions[name] = next((item for item in found if item.startswith(f"{found[0]}+")), found[0])
    for name, version in _reported_installs(lower):
        if not versions.get(name, "").startswith(f"{version}+"):
            versions[name] = version
    hit = text.first(r"with cuda \w{1,6} \(you have", "your installed torch==", r"environment torch version \(")
    running = hit.word(VERSION) if hit else ""
    if not versions.get("torch", "").startswith(running):
        versions["torch"] = running
    if "torch" not in versions and (prose := re.search(rf"torch[ =]{{1,2}}({VERSION})(?<=\+cpu)", lower)):
        versions["torch"] = prose[1]
    return versions


def _read_absent(said: Said) -> frozenset[str]:
    """The packages that the text says are not installed."""
    return frozenset(name for name in PACKAGES if _stated(said, name, r"(not installed|not found|none)\b"))


def _read_torch(text: Text, said: Said, versions: Mapping[str, str], python: Python) -> Torch | None:
    """The torch build, with what its version implies where the text does not say."""
    version = versions.get("torch")
    if version is None:
        return None
    label = version.partition("+")[2]
    tag = re.search(r"cu(1\d)(\d)", label)
    rocm = re.search(rf"rocm{_RELEASE}", label)
    cuda = f"{tag[1]}.{tag[2]}" if tag else _stated(said, "torch-cuda", _RELEASE)
    hip = rocm[1] if rocm else None
    if not (hip or cuda or "cpu" in label):
        hip = _stated(said, "torch-hip", _RELEASE)
    xpu = "xpu" if "xpu" in label else None
    cpu = "cpu" in label or bool(_stated(said, "torch-cuda", "(none)"))
    if not (cuda or hip or xpu or cpu):
        cuda = _implied_cuda(said, versions, version)
    torch = Torch(version, cuda, hip, xpu, build_known=bool(cuda or hip or xpu or cpu))
    flag = _stated(said, "cxx11-abi", "(true|false|1|0)")
    abi = flag in ("true", "1") if flag else _published_abi(torch)
    row = _CONDA_TORCH.search(text.lines)
    conda = bool(row and not label and version.startswith(row[1]))  # else pip has put another over it
    archs = _listed_archs(text, said) or _published_archs(torch, python)
    return torch._replace(cxx11_abi=abi, archs=archs, conda=conda)


def _implied_cuda(said: Said, versions: Mapping[str, str], version: str) -> str | None:
    runtimes = [found for name, found in versions.items() if name.startswith("nvidia-cuda-runtime")]
    # A bare "cuda" may be the toolkit's or the driver's, so it counts only if this release has such a build.
    cuda = minor(runtimes[0]) if len(runtimes) == 1 else _stated(said, "cuda", _RELEASE)
    release = catalogue.torch_releases().get(minor(version))
    return cuda if release and cuda in release.cuda else None


def _official(torch: Torch) -> bool:
    """NVIDIA's containers and source builds, such as 2.6.0a0+df5bbc0, choose their own flags."""
    return bool(re.fullmatch(r"[\d.]+(?:dev\d*)?(?:\+(?:cu\d+|cpu|rocm[\d.]+))?", torch.version))


def _published_abi(torch: Torch) -> bool | None:
    if not older(torch.version, catalogue.floor("torch-cxx11-abi")):
        return True
    early = data.history().early_cxx11_abi.get(minor(torch.version))
    if not _official(torch) or (early and not torch.cuda):
        return None
    return torch.cuda in (early or ())


def _listed_archs(text: Text, said: Said) -> tuple[str, ...] | None:
    hit = text.first(r"supports cuda capabilities ((?:(?:sm|compute)_\d{2,3}a?){1,30})")
    listed = hit[1] if hit else next(iter(said.get("archs", ())), "")
    return tuple(re.findall(r"(?:sm|compute)_\d{2,3}a?", listed)) or None


def _published_archs(torch: Torch, python: Python) -> tuple[str, ...] | None:
    """What pytorch.org's x86-64 builds hold, from its build scripts. Where builds differ, the widest list."""
    if not torch.cuda or not _official(torch) or python.machine == "aarch64":
        return None
    for build in data.history().torch_builds:
        if older(torch.cuda, build.cuda_from) or older(torch.version, build.torch_from):
            continue
        if build.os in (None, python.os):
            return tuple(f"sm_{sm}" for sm in build.archs) or None
    return None


def _package(name: str, version: str, python: Python) -> Package:
    """A package with the torch that its version, or its build label, ties it to."""
    requires: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()
    label = version.partition("+")[2]
    built = re.search(r"torch\.?(2\.\d{1,2})(?!\d)", label)
    pinned = catalogue.version_table("xformers_torch").get(version)
    if built:
        requires = (f"torch>={built[1]}" if "andhigher" in label else f"torch=={built[1]}.*",)
    elif name == "xformers" and pinned:
        requires = (f"torch=={minor(pinned)}.*",)
    accepted = data.history().xformers_flash.get(version)
    if name == "xformers" and accepted and python.os != "windows":
        marks = (f"flash-attn-from-{accepted[0]}", f"flash-attn-to-{accepted[1]}")
    return Package(name, version, requires, marks=marks)
