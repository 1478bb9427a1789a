"""Options and variables, read once and passed down. An argument wins over its variable; wheelhouses add up."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, get_args

from kerneldoctor.core.errors import bad_input
from kerneldoctor.core.text import USERINFO, conceal

TRUE = ("1", "true", "yes", "on")
Gate = Literal["off", "auto", "replace"]
StrPath = str | os.PathLike[str]
Many = StrPath | Iterable[StrPath] | None
Gpus = str | Iterable[str] | None
_FALSE = ("0", "false", "no", "off")


class Settings(NamedTuple):
    """Arguments and variables, put together."""

    python: str | None = None
    gpu: str | None = None  # several are separated by commas
    sources: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    no_index: bool = False
    inherited: tuple[str, ...] = ()  # the sources and wheelhouses that a variable gave, and will give again

    @property
    def wheel_sources(self) -> tuple[object, ...]:
        """Those that say where wheels come from."""
        return self.sources, self.find_links, self.no_index


def is_true(value: str | None) -> bool:
    """True as diffusers and huggingface_hub read a variable."""
    return (value or "").lower() in TRUE


class InstallPolicy(NamedTuple):
    """What an app lets `ensure_backend()` install, and from where."""

    options: Settings
    gate: Gate
    progress: Callable[[str, int, int | None], None] | None = None
    narrowed: bool = False  # the gate is that of the `install` argument, which allows less than the variable
    no_legacy: bool = False


def load(
    python: StrPath | None = None,
    gpu: Gpus = None,
    sources: Many = None,
    find_links: Many = None,
    no_index: bool = False,
) -> Settings:
    """The settings for these arguments, with variables filling in what they leave out."""
    typed = " ".join(many(sources))
    named = tuple(_escaped(typed or os.environ.get("KERNELDOCTOR_SOURCES", "")).replace(",", " ").split())
    gpu = gpu_list(gpu)
    if gpu is None:
        gpu = os.environ.get("KERNELDOCTOR_GPU", "").strip() or None
    standing = _places(_escaped(os.environ.get("KERNELDOCTOR_FIND_LINKS", "")))
    places = [*many(find_links), *standing]
    options = Settings(
        python=None if python is None else os.fspath(python),
        gpu=gpu,
        sources=named,
        find_links=tuple(dict.fromkeys(map(_escaped, places))),
        no_index=no_index or is_true(os.environ.get("KERNELDOCTOR_NO_INDEX")),
        inherited=(*(() if typed else named), *map(_escaped, standing)),
    )
    for word in (*options.sources, *options.find_links):
        if "://" in word:
            conceal(re.sub(r"^[^:]*=", "", word))
    return options


def gpu_list(gpu: Gpus) -> str | None:
    """One GPU or several, as --gpu spells them. None if there is none."""
    if gpu is None or isinstance(gpu, str):
        return gpu
    if not isinstance(gpu, Iterable):
        raise bad_input(f"gpu must be a name such as 'sm_89', or a list of names, not {gpu!r}")
    names = [str(name) for name in gpu]
    return ",".join(names) if names else None


def _escaped(text: str) -> str:
    """With whatever in a password would end the address, or the password, spelled as a URL spells it."""
    if "@" not in text or "://" not in text:
        return text

    def escape(userinfo: re.Match[str]) -> str:
        return re.sub(r"[,/?#\[\]\s]", lambda char: f"%{ord(char[0]):02X}", userinfo[0])

    return re.sub(f"(?<!file://){USERINFO}", escape, text)


def install_gate(value: str) -> Gate | None:
    """What a value of KERNELDOCTOR_INSTALL allows; None for one that is not known."""
    word = value.strip().lower()
    if word in ("", "auto"):
        return "auto"
    if word in TRUE:
        return "replace"
    if word in _FALSE:
        return "off"
    return None


def install_limit(install: bool | str | None) -> Gate:
    """What an `install=` argument allows, if the variable does too."""
    limit = "replace" if install is None else install_gate(str(install))
    if limit is None:
        raise bad_input(f'install must be True, False or "auto", not {install!r}')
    return limit


def narrower(first: Gate, second: Gate) -> Gate:
    """The one that allows less."""
    return min(first, second, key=get_args(Gate).index)


def seconds(variable: str, default: float) -> float:
    """A deadline that a variable may change."""
    text = os.environ.get(variable, "").strip()
    try:
        value = float(text or default)
    except ValueError:
        value = 0
    if not 0 < value < 1e6:
        raise bad_input(f"{variable} must be a number of seconds above 0, not {text!r}")
    return value


def network_timeout() -> float:
    """The seconds that a server may stay silent."""
    return seconds("KERNELDOCTOR_TIMEOUT", 10)


def app_deadline() -> float:
    """The seconds that one `ensure_backend()` may spend, in all, before it stops waiting for servers and locks."""
    return seconds("KERNELDOCTOR_DEADLINE", 600)


def child_timeout() -> float:
    """The seconds for one step of an import test, self-test or timing."""
    return seconds("KERNELDOCTOR_CHILD_TIMEOUT", 90)


def many(given: Many) -> list[str]:
    """One path or word, or several, as a list."""
    items = [given] if isinstance(given, (str, os.PathLike)) else list(given or ())
    return [os.fspath(item) for item in items]


def _places(text: str) -> list[str]:
    """Folders and URLs. A folder that exists is taken whole, so its name may hold spaces or commas."""
    if os.path.exists(text):
        return [text]
    parts = [part.strip() for part in text.split("," if "," in text or "://" in text else os.pathsep)]
    if len(parts) > 1:
        return [place for part in parts for place in _places(part)]
    words = text.split()
    return words if all("://" in word or os.path.exists(word) for word in words) else [text]
