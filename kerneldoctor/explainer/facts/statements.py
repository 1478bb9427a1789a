"""Reads `name: value` in all its spellings: dumps, tables, package lists, JSON and short prose."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache

from kerneldoctor import catalogue
from kerneldoctor.core.versions import canonical
from kerneldoctor.explainer.cleaning import pieces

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


def is_statement(line: str) -> bool:
    """Is it a fact and little else?"""
    lower = line.lower()
    return bool(_statement().match(f"\n{lower}")) and not re.search(r"error|fail|cannot|n't| not (?!inst|found)", lower)


def statements(lower: str) -> dict[str, list[str]]:
    """Every value that the text gives each fact, in order. A value runs to the end of its line."""
    found: dict[str, dict[str, None]] = {}
    for piece in pieces(lower):
        for key, value in dict.fromkeys(_statement().findall(_BUILT_FOR.sub("", piece))):
            values = found.setdefault(_fact(key), {})
            if len(values) < _MOST:
                values[value.strip()] = None
    return {fact: list(values) for fact, values in found.items()}


def version_in(value: str) -> str | None:
    """The version that a value starts with, or that of the wheel that it points to."""
    if "you have" in value:  # xformers names the torch that it was built for first
        value = value.partition("you have")[2].strip().removeprefix("torch").strip()
    if wheel := re.match(rf"\S{{0,200}}/\w{{1,40}}-({VERSION})-(?:cp|py)\d", value.replace("%2b", "+")):
        return wheel[1]
    match = re.match(rf"v?({VERSION})", value)
    return match[1] if match else None


def reported_installs(lower: str) -> Iterator[tuple[str, str]]:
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
