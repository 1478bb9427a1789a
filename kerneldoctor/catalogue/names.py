"""From what people type to the names of backends and GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterable

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Gpu, Hardware
from kerneldoctor.core.errors import bad_input
from kerneldoctor.core.text import shorten

# One GPU's name may hold commas, as nvidia-smi, lspci and torch print it: within brackets, in its vendor's name, and
# before a size or a version. Any other comma separates two GPUs.
_DETAIL = r"[\d.]+ ?[mg]i?b?(?: \w+)?|\d{3}(?:\.\d+)+|(?:compute|driver|cuda) [a-z :]*[\d.]+"
_BETWEEN_GPUS = rf"(?i),(?![^(\[]*[)\]])(?!\s*(?:inc|ltd)\b)(?!\s*(?:{_DETAIL})\s*(?:,|$))"
_BRACKETS = r"[(\[][^()\[\]]*[)\]]"
_LONGEST_LIST = 10_000


def suggestion(word: str, known: Iterable[str]) -> str:
    """A "did you mean" to end a message with, or nothing."""
    close = _closest(word, known)
    return f"; did you mean {close}?" if close else ""


def _closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word[:100], list(known), n=1, cutoff=cutoff)), None)


def app_name(typed: str) -> str:
    """The catalogue's name for an app. Raises UsageError for one that is unknown."""
    word = str(typed).strip().lower()
    if word not in catalogue.apps():
        hint = suggestion(word, catalogue.apps()) or f"; use one of {', '.join(catalogue.apps())}"
        raise bad_input(f"unknown app {shorten(str(typed), 60)!r}{hint}")
    return word


def backend_name(typed: str, installed: Iterable[str], *, packages: bool = False) -> str:
    """The dispatcher's name, "auto" or "best". A backend that only another diffusers has keeps its name.

    With `packages`, a package's name stands for that package, even where diffusers takes the kernel from the Hub.
    """
    word = str(typed).strip().lower().replace("-", "_")
    names = list(installed)
    own = catalogue.usual_backend(word.replace("_", "-")) if packages else None
    if own and catalogue.is_ours(own):
        return own
    choices = catalogue.aliases().get(word)
    if choices:
        return next((name for name in choices if name in names), choices[0])
    known = ["auto", "best", *names, *catalogue.backends()]
    for name in (word, f"_{word}"):
        if name in known:
            return name
    # Apps and packages add "attn" to the name: sageattn is sage, though sageattn3 is spelled more like it.
    stem = re.sub("_?att(?:n|ention)", "", word)
    hint = suggestion(stem, [*known, *catalogue.aliases()]) or "; `kerneldoctor check --all` lists them"
    raise bad_input(f"unknown backend {shorten(str(typed), 60)!r}{hint}")


def _words(text: str) -> str:
    spaced = re.sub(r"(rtx|gtx|rx)(?=\d|a\d|pro)|(\d{4}(?![mg]i?b)|\d(?=ti\b))(?=[a-z])", r"\1\2 ", text.lower())
    words = " ".join(re.findall(r"[a-z0-9]+", spaced))
    # "Radeon 7900" and "7900 XT" are an RX.
    return re.sub(r"\bradeon (?:[rg]tx )?(?=\d{4}\b)|(?<!rx )\b(?=\d{4} xtx?\b)", "rx ", words)


def find_gpu(text: str) -> Gpu | None:
    """The GPU that a name or an architecture stands for. Whole words only, so that an A10 is not an A100."""
    word = text.strip().lower()
    match = re.fullmatch(r"(?:sm_?|compute_)?([3-9]|1[0-9])\.?([0-9])[af]?", word)
    if match:
        arch = f"sm_{match[1]}{match[2]}"
        return Gpu(arch, arch)
    if re.fullmatch(r"gfx[0-9]{1,2}[0-9a-f]{2}", word):
        return Gpu(word, word)
    found = _cards_in(_words(word))
    if not found:
        return None
    _, name, arch = found[0]
    return Gpu(name, arch)


def _cards() -> list[tuple[str, str, str]]:
    """The words, name and architecture of each known card."""
    cards = [(_words(name), name, arch) for arch, row in catalogue.architectures().items() for name in row.cards]
    # People leave out "RTX" before a GeForce number, but "6000" alone could be three different cards.
    return cards + [(key[4:], name, arch) for key, name, arch in cards if re.fullmatch(r"[rg]tx \d\d[1-9]0", key)]


def _cards_in(words: str) -> list[tuple[str, str, str]]:
    """Those that are named in these words, the longest first."""
    found = [card for card in _cards() if f" {card[0]} " in f" {words} "]
    return sorted(found, key=lambda card: -len(card[0]))


def _names_several(item: str) -> bool:
    """As "A100 H100" does. Brackets may hold a UUID, or all the cards that share a chip."""
    words = f" {_words(re.sub(_BRACKETS, ' ', item))} "
    archs = {f"sm_{number}" for number in re.findall(r"\bsm ?(\d{2,3})[af]?\b", words)}
    for key, _, arch in _cards_in(words.strip()):
        words, count = re.subn(rf" {key} (?![mg]i?b\b)", " ", words)
        archs.update([arch] * count)
    return len(archs) > 1


def _gpu_hint(item: str) -> str:
    names = {**{arch: arch for arch in catalogue.architectures()}, **{key: name for key, name, _ in _cards()}}
    close = _closest(re.sub(r"\b(?:nvidia|geforce|amd) ", "", _words(item)), names, cutoff=0.7)
    forms = "it like sm_89, 8.9, gfx942 or 'RTX 4090'"
    return f"; did you mean {names[close]!r}? If not, name {forms}" if close else f"; name {forms}"


def assumed_hardware(spec: str) -> Hardware:
    """The GPUs of --gpu, each once. Raises UsageError for an item that names none."""
    if len(spec) > _LONGEST_LIST:
        raise bad_input(f"the list of GPUs is longer than {_LONGEST_LIST} characters; name each kind once")
    items = re.split(_BETWEEN_GPUS, spec)
    found = []
    for item in items:
        gpu = find_gpu(item)
        if gpu is None:
            where = f" in the list {shorten(spec, 100)!r}" if len(items) > 1 else ""
            raise bad_input(f"unknown GPU {shorten(item.strip(), 60)!r}{where}{_gpu_hint(item)}")
        if _names_several(item):
            raise bad_input(f"{shorten(item.strip(), 100)!r} names several GPUs; separate them with commas")
        found.append(gpu._replace(assumed=True))
    # An architecture adds nothing to a card of it, as in "NVIDIA H100, 9.0".
    of_cards = {gpu.arch for gpu in found if gpu.name != gpu.arch}
    gpus = tuple(dict.fromkeys(gpu for gpu in found if gpu.name not in of_cards))
    return Hardware(gpus, origin="assumed", fleet=gpus if len(gpus) > 1 else ())
