"""From what people type to the names of backends and GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterable

from kerneldoctor import catalogue
from kerneldoctor.errors import bad_input
from kerneldoctor.model.gpu import Gpu
from kerneldoctor.model.text import shorten


def suggestion(word: str, known: Iterable[str]) -> str:
    """A "did you mean" to end a message with, or nothing."""
    import difflib

    close = difflib.get_close_matches(word[:100], list(known), n=1, cutoff=0.6)
    return f"; did you mean {close[0]}?" if close else ""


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
    hint = suggestion(word, [*known, *catalogue.aliases()]) or "; `kerneldoctor check --all` lists them"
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
    words = _words(word)
    cards = [(_words(name), name, arch) for arch, names in catalogue.gpu_names().items() for name in names]
    # People leave out "RTX" before a GeForce number, but "6000" alone could be three different cards.
    cards += [(key[4:], name, arch) for key, name, arch in cards if re.fullmatch(r"[rg]tx \d\d[1-9]0", key)]
    found = [card for card in cards if f" {card[0]} " in f" {words} "]
    if not found:
        return None
    _, name, arch = max(found, key=lambda card: len(card[0]))
    return Gpu(name, arch)


def assumed_gpu(spec: str) -> Gpu:
    """The GPU of --gpu. Raises UsageError for one that is unknown."""
    gpu = find_gpu(spec)
    if gpu is None:
        raise bad_input(f"unknown GPU {shorten(spec, 60)!r}; name it like sm_89, 8.9, gfx942 or 'RTX 4090'")
    return gpu._replace(assumed=True)
