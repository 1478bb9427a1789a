"""Where a fix is worded. A command is an `Action` until `render` makes it text for the user's shell."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Sequence

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Environment, Gpu, Python, Torch
from kerneldoctor.core.finding import Action, Command, Finding, warning
from kerneldoctor.core.plan import BuiltFor
from kerneldoctor.core.text import printable, redact
from kerneldoctor.core.versions import channel, minor, numbers, older
from kerneldoctor.rules.hardware import accepts, driver_lacks

# For Windows' shells.
_BARE = r"[\w.:/\\+=-][\w.:/\\+=@-]*"
# Even between double quotes, PowerShell acts on all of these but the last, and cmd on a pair of percent signs.
_NEVER_PLAIN = '[$`"\u201c-\u201e]|%[^%]*%'
_ROOT = r"[A-Za-z]:\\|\\\\|\.\\"


def render(action: Action, *, expand_home: bool = False) -> Command:
    """The text to paste: quoted for its shell, and with no secrets. Every command becomes text here."""
    program, args, options = (tuple(map(_clean, part)) for part in (action.program, action.args, action.options))
    action = action._replace(program=program, args=args, options=options)
    if expand_home:  # a shell expands ~ only outside quotes
        text = " ".join(f"~/{shlex.quote(word[2:])}" if word[:2] == "~/" else shlex.quote(word) for word in action.argv)
    else:
        text = shlex.join(action.argv) if action.shell == "posix" else for_windows(action.argv)
    rendered = Command(text)
    rendered.action = action
    return rendered


def for_windows(argv: Sequence[str]) -> str:
    """Nothing tells whether it is for cmd or PowerShell. So one line that suits both, or else one for each."""
    program, *arguments = argv
    root = re.match(_ROOT, program)
    if re.search(_NEVER_PLAIN, " ".join(argv)) or not (root or re.fullmatch(_BARE, program)):
        literal = ("'{}'".format(re.sub("(['\u2018-\u201b])", r"\1\1", word)) for word in argv)
        return _for_each_shell(" ".join(_quoted(word).replace("%", '"^%"') for word in argv), f"& {' '.join(literal)}")
    # PowerShell takes a line that begins with a quote for a string, so the quote opens after the drive.
    start = root[0] if root else ""
    return " ".join([start + _quoted(program[len(start) :]), *map(_quoted, arguments)])


def _for_each_shell(cmd: str, powershell: str) -> str:
    return f"In cmd: {cmd}\nIn PowerShell: {powershell}"


def _quoted(word: str) -> str:
    if re.fullmatch(_BARE, word):
        return word
    # A backslash before the closing quote would escape it.
    return '"{}"'.format(re.sub(r"(\\+)$", r"\1\1", word.replace('"', "")))


def _clean(text: str) -> str:
    return redact(printable(text))


def command(python: Python, *words: str) -> Command:
    """A command of another program."""
    return render(Action(words, shell=python.shell))


def from_words(words: Sequence[str], shell: str) -> Command:
    """The command that a report holds as words."""
    if "kerneldoctor" not in words[:-1]:
        return render(Action(tuple(words), shell=shell))
    at = words.index("kerneldoctor") + 1
    args = tuple(itertools.takewhile(lambda word: not word.startswith("--"), words[at + 1 :]))
    return render(Action(tuple(words[:at]), words[at], args, tuple(words[at + 1 + len(args) :]), shell))


# Changes to a command that a rule has made.


def with_options(fix: Command, *options: str) -> Command:
    """The same kerneldoctor command with more options."""
    return render(fix.action._replace(options=(*fix.action.options, *options)))


def with_home(fix: Command) -> Command:
    """For paths from a notebook's traceback, which shortens the home folder to ~."""
    is_shortened = fix.verb is None and any(word.startswith("~/") for word in fix.argv)
    return render(fix.action, expand_home=True) if is_shortened else fix


def on_other_machine(fix: Command) -> str:
    """A sentence, so that no script runs the command here."""
    return f"On that machine: {fix}"


def with_network(fix: Command) -> str:
    """For a command that has no source of wheels."""
    return f"Without --no-index or KERNELDOCTOR_NO_INDEX, or with a wheelhouse after --find-links, run `{fix}`."


# The commands.


def unset(python: Python, name: str) -> str:
    """Removes a variable from this shell."""
    return f"unset {name}" if python.shell == "posix" else _for_each_shell(f"set {name}=", f"Remove-Item Env:{name}")


def pip(env: Environment, verb: str, *args: str) -> str:
    """A pip command for this interpreter, through uv where that made it."""
    python = env.python
    if verb == "install" and (rebuild := rebuild_torch(env)) and any(_moves_torch(env, word) for word in args):
        return rebuild
    if python.installer == "uv":
        return command(python, "uv", "pip", verb, "--python", python.executable, *args)
    if not python.has_pip:
        return command(python, *_launcher(python, "pip"), "--python", python.executable, verb, *args)
    # ComfyUI starts its embedded Python with -s, so a package in the user's site would stay invisible to it.
    flags = ["-s"] if python.installer == "embedded" else []
    return command(python, python.executable, *flags, "-m", "pip", verb, *args)


def _moves_torch(env: Environment, requirement: str) -> bool:
    """A pin of the installed version is there to keep it."""
    return bool(re.match(r"torch(?![\w.-])", requirement)) and requirement != f"torch=={env.versions.get('torch')}"


def conda(env: Environment, *specs: str) -> Command:
    """A conda command that installs into this environment."""
    return command(env.python, "conda", "install", *_conda_prefix(env), "-c", "conda-forge", *specs)


def conda_remove(env: Environment, name: str) -> Command:
    """Takes out this one package, and not what depends on it."""
    return command(env.python, "conda", "remove", *_conda_prefix(env), "--force", name)


def _conda_prefix(env: Environment) -> list[str]:
    prefix = re.sub(r"(/bin/|\\Scripts\\|\\)[^/\\]+$", "", env.python.executable)
    return ["--prefix", prefix] if prefix != env.python.executable else []


def _launcher(python: Python, program: str) -> list[str]:
    """Starts a program of the environment that holds kerneldoctor."""
    if python.launcher == "kerneldoctor":
        return [program]
    return [python.launcher, *python.launcher_flags, "-m", program]


def own(env: Environment, verb: str, *args: str) -> Command:
    """A kerneldoctor command that works on this same environment, GPU and app."""
    python = env.python
    options = ["--python", python.executable] if python.foreign else []
    judges = verb not in ("undo", "trust")
    if judges and env.gpu and env.gpu.assumed:
        options += ["--gpu", str(env.hardware.spec)]
    if judges and env.app.option:
        options += ["--app", env.app.option]
    return render(Action(tuple(_launcher(python, "kerneldoctor")), verb, args, tuple(options), python.shell))


def run(env: Environment, *options: str) -> Command:
    """The command that runs app.py with a kernel. What follows a script is the script's, so that comes last."""
    action = own(env, "run", *options).action
    return render(action._replace(options=(*action.options, "app.py")))


def selftest(env: Environment, *backends: str) -> Command:
    """The command that runs these backends, or all of them."""
    return own(env, "check", *backends, "--run")


def install(env: Environment, backend: str) -> Command:
    """The command that gets this backend."""
    return own(env, "install", word_among(env, backend))


def installs(env: Environment, found: Finding, backend: str) -> bool:
    """Is the fix of this finding a plain install of the backend?"""
    return found.runs("install", word_among(env, backend))


def word_among(env: Environment, backend: str) -> str:
    """`word_for`; but to name a backend fails where a GPU of the list cannot run it, so there it is "best"."""
    if env.hardware.fleet and backend in catalogue.backends():
        hardware = catalogue.hardware_of(backend, None)
        if any(accepts(hardware, gpu, env.python.os) == "no" for gpu in env.hardware.fleet):
            return "best"
    return word_for(backend)


def word_for(backend: str) -> str:
    """What to type for a command to fetch this backend."""
    spec = catalogue.backends().get(backend)
    return spec.install_as if spec and spec.install_as else backend


def build_guide(env: Environment, package: str) -> str:
    """Where a package says how to compile it. kerneldoctor holds no recipe: they break with each torch."""
    target = f", and build for {env.hardware.spec}" if env.gpu else ""
    return f"Follow {catalogue.packages()[package].guide}{target}."


def damaged_store_fix(env: Environment, *backends: str) -> str:
    """Works whether the file is damaged, unreadable or from a later kerneldoctor."""
    return f"Move that file away, then run: {selftest(env, *backends)}"


def damaged_stores(env: Environment) -> list[Finding]:
    """A warning for each such file."""
    messages = (f"{why}; its test and timing results are unknown" for why in env.damaged_stores)
    return [warning("store-damaged", message, damaged_store_fix(env)) for message in messages]


# Another torch. kerneldoctor never installs one; it only prints the command.


def rebuild_torch(env: Environment, *needs: str | None) -> str | None:
    """What to do in place of installing a torch, where that would replace the user's own build or stay behind it."""
    checkout = env.packages["torch"].checkout if "torch" in env.packages else None
    if not checkout:
        return None
    target = ", ".join(filter(None, [env.gpu and f"for {env.hardware.spec} and this driver", *needs]))
    how = f"Rebuild the torch checkout in {checkout} {target}".rstrip()
    return _clean(f"{how}. Python imports that torch, so a published build would not help.")


def another_torch(
    env: Environment,
    *,
    cuda_from: str | None = None,
    rocm_from: str | None = None,
    at_least: str | None = None,
    or_same: bool = False,
) -> str:
    """Installs a published torch that suits this GPU and driver, keeping the release where it has such a build.

    It is not the build that is installed, unless `or_same` says that installing that again would help.
    """
    floors = {"at release": at_least, "with CUDA": cuda_from, "with ROCm": rocm_from}
    rebuild = rebuild_torch(env, *(f"{what} {floor} or later" for what, floor in floors.items() if floor))
    if rebuild:
        return rebuild
    gpu, torch = env.gpu, env.torch
    if gpu is None:
        least = f">={at_least}" if at_least else ""
        return (
            conda(env, f"pytorch{least}")
            if torch and torch.conda
            else pip(env, "install", "--upgrade", f"torch{least}")
        )
    if any(other.vendor != gpu.vendor for other in env.hardware.fleet):
        return "No torch supports both NVIDIA and AMD GPUs. Make one environment for each vendor."
    # pytorch.org has no build for these.
    if gpu.vendor == "amd" and env.python.os == "windows":
        return "Install AMD's own build of torch for Windows; pytorch.org's ROCm builds are for Linux."
    if catalogue.architecture(gpu).jetson:
        return "Install NVIDIA's build of torch for this Jetson's JetPack."
    if gpu.vendor == "amd" and torch and torch.conda:
        return "conda-forge has no torch for ROCm. Make a new environment, and install one from pytorch.org there."
    releases = catalogue.torch_releases()
    current = minor(torch.version) if torch else None
    newest_first = list(reversed([*releases]))
    for release in sorted(newest_first, key=lambda release: (release != current, _may_outrun_driver(env, release))):
        if older(release, at_least):
            continue
        here = (torch.cuda or torch.hip or "0") if torch and release == current and not or_same else "0"
        rocm = [build for build in releases[release].rocm[-1:] if minor(build) != minor(here)]
        if gpu.vendor == "amd" and rocm and not older(rocm[0], rocm_from):
            return _torch_from_index(env, f"{release}.*", f"rocm{rocm[0]}")
        others = tuple(build for build in releases[release].cuda if build != minor(here))
        if gpu.vendor == "nvidia" and (cuda := _best_cuda(env, others, cuda_from)):
            return _cuda_torch(env, f"{release}.*", cuda, again=or_same)
    if driver_lacks(env.hardware, cuda_from or catalogue.architecture(gpu).cuda or "12") and not _is_dropped(gpu):
        return "Update the NVIDIA driver, then install a torch built for this GPU from pytorch.org."
    if env.hardware.fleet:
        return "No other known torch supports all of these GPUs. Make an environment for each kind."
    return f"None: no other known torch supports the {gpu.label} with this driver."


def _is_dropped(gpu: Gpu) -> bool:
    """No driver for CUDA 12 takes it."""
    return not older("12.0", catalogue.architecture(gpu).torch_cuda_below or "99")


def _may_outrun_driver(env: Environment, release: str) -> bool:
    """With the driver unknown, a release that has only the newest CUDA is a risk, unless that is in use already."""
    if env.hardware.driver or env.hardware.driver_cuda:
        return False
    newest = max(catalogue.version_table("drivers"), key=int)
    in_use = env.torch and env.torch.cuda and not older(env.torch.cuda, newest)
    return not in_use and not older(catalogue.torch_releases()[release].cuda[0], newest)


def newest_torch(env: Environment, offers: Sequence[BuiltFor]) -> tuple[str, str] | None:
    """The newest other torch that one of these builds is for and that suits this GPU and driver, and its command."""
    gpu, torch = env.gpu, env.torch
    if gpu is None or torch is None or gpu.vendor != "nvidia" or catalogue.architecture(gpu).jetson:
        return None
    for release, published in reversed([*catalogue.torch_releases().items()]):
        for offer in sorted(offers, key=lambda offer: (numbers(offer.torch), numbers(offer.cuda)), reverse=True):
            same_release = minor(offer.torch) == release
            if not (same_release or (offer.and_later and older(offer.torch, release))):
                continue
            cuda = _best_cuda(env, _builds_for(offer, published.cuda), None)
            if cuda is None or _claims_this(offer, torch):
                continue
            pinned = offer.torch.count(".") == 2 and not offer.and_later
            label = f"{offer.torch if pinned else release} with CUDA {cuda}"
            command = _cuda_torch(env, offer.torch if pinned else f"{release}.*", cuda)
            return label, rebuild_torch(env, f"at release {label}") or command
    return None


def _claims_this(offer: BuiltFor, torch: Torch) -> bool:
    """A build that says it is for the installed torch, and does not fit it, is no guide to another."""
    if offer.cuda and numbers(offer.cuda)[0] != numbers(torch.cuda)[0]:
        return False
    if offer.and_later:
        return not older(torch.version, offer.torch)
    parts = offer.torch.count(".") + 1
    return numbers(torch.version, parts) == numbers(offer.torch, parts)


def _builds_for(offer: BuiltFor, published: tuple[str, ...]) -> tuple[str, ...]:
    if offer.cuda is None:
        return published
    if offer.cuda in published:
        return (offer.cuda,)
    return tuple(
        cuda for cuda in published if numbers(cuda)[0] == numbers(offer.cuda)[0] and not older(cuda, offer.cuda)
    )


def _cuda_torch(env: Environment, version: str, cuda: str, *, again: bool = False) -> str:
    if not (env.torch and env.torch.conda):
        return _torch_from_index(env, version, channel(cuda))
    # conda-forge builds for other minor versions of CUDA than PyTorch does.
    first, below = _cuda_range(env)
    least = max([f"{numbers(cuda)[0]}.0", first or "0"], key=numbers)
    below = min([below or "99", f"{numbers(cuda)[0] + 1}"], key=numbers)
    specs = [f"pytorch-gpu={version}", f"cuda-version>={least},<{below}"]
    return conda(env, *(["--force-reinstall"] if again else []), *specs)


def _torch_from_index(env: Environment, version: str, build: str) -> str:
    addons = [name for name in ("torchvision", "torchaudio") if name in env.packages]
    return pip(env, "install", "--force-reinstall", f"torch=={version}", *addons, *torch_index(build))


def torch_index(build: str) -> list[str]:
    """The options for PyTorch's index of this build, such as cu128. With no build, none."""
    source = next(source for source in catalogue.sources() if source.name == "pytorch")
    return ["--index-url", source.url.format(channel=build)] if build else []


def _cuda_range(env: Environment) -> tuple[str | None, str | None]:
    """The first CUDA that compiles for every GPU, and the first for which torch has dropped one of them."""
    architectures = [catalogue.architecture(gpu) for gpu in env.hardware.fleet or env.hardware.gpus[:1]]
    first = max((item.cuda for item in architectures if item.cuda), key=numbers, default=None)
    below = min((item.torch_cuda_below for item in architectures if item.torch_cuda_below), key=numbers, default=None)
    return first, below


def _best_cuda(env: Environment, builds: tuple[str, ...], floor: str | None) -> str | None:
    """The newest of these that the driver fully supports, else the oldest that it runs."""
    first, below = _cuda_range(env)
    driver_cuda = env.hardware.driver_cuda
    fitting = []
    for cuda in builds:
        too_old = older(cuda, floor) or older(cuda, first)
        dropped_gpu = below and not older(cuda, below)
        if not (too_old or dropped_gpu or driver_lacks(env.hardware, cuda)):
            fitting.append(cuda)
    within = [cuda for cuda in fitting if driver_cuda and not older(driver_cuda, cuda)]
    return within[-1] if within else next(iter(fitting), None)
