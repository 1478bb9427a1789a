"""What a reader of clues gets, and what it gives back."""

from __future__ import annotations

import re
from enum import IntEnum
from typing import NamedTuple

from kerneldoctor import catalogue
from kerneldoctor.explainer.facts.gather import Facts
from kerneldoctor.explainer.facts.printed import find_printed
from kerneldoctor.explainer.search import Hit, Text, within
from kerneldoctor.model.finding import Finding, error
from kerneldoctor.rules import advice


class Weight(IntEnum):
    SYMPTOM = 1  # says little more than that something failed; any other cause replaces it
    POSSIBLE = 2  # another reading of the same line
    ASIDE = 3  # a real fault, but the program went on
    LIKELY = 4
    SURE = 5
    ROOT = 6  # sure, and other errors follow from it


class Clue(NamedTuple):
    finding: Finding
    weight: Weight
    at: int
    decider: str = ""  # what would tell this reading from the others


def clue(hit: Hit, weight: Weight, code: str, message: str, fix: str, decider: str = "") -> Clue:
    return Clue(error(code, message, fix), weight, hit.at, decider)


# How each package shows in paths, module names and messages. Where two start at one place, the first wins.
_SIGNS = {
    "xformers": r"xformers(?:/[\w/.-]{0,120})?|_c_flashattention|third_party/flash-attention/hopper",  # bundled
    "spargeattn": r"sparge_?att(?:ention|n)|spas_sage(?:_attn|2?_attn)?",
    "flashinfer": r"flashinfer",
    "natten": r"(?<![a-z])(?:lib)?natten(?!tion)",
    "sageattn3": r"sageattn3|fp4attn_cuda|fp4quant_cuda",
    "sageattention": r"(?<!mes)sage[-_]?att(?:ention|n)|attention_sage|(?<=backend\(')_?sage|_qattn|_fused(?:\.|:)",
    "flash-attn-4": r"flash[-_]attn(?:[-_]4|[./]cute)",
    "flash-attn-3": r"flash[-_]?att(?:n|ention)(?:[-_]?3|/hopper)|(?<!flash_attn[./])flash_attn_interface",
    "flash-attn": r"flash[-_]?attn|flash-?attention",
    "aiter": r"(?<![a-z])aiter(?![a-z_])",
    "kernels": r"packages/kernels/|kernels-community|kernels--",
    "triton": r"triton(?!client|server|_?inference)",
}
_ANY_SIGN = re.compile("|".join(f"({sign})" for sign in _SIGNS.values()))
_TORCH = r"torch|c10|nvidia/|libcu|diffusers"
_BACKENDS = {"sageattn3": "sage3", "flash-attn-4": "flash4", "kernels": "flash_hub"}
ATTENTION = tuple(name for name in _SIGNS if name not in ("kernels", "triton"))
# Where a text says whose error it is: a package that is installed, built or loaded.
_OWNER = r"wheel for|\.whl|-packages/|required by|collecting|\.c:\d|[a-z]==\d|depends on|/simple/\w|\.git|package'\w"
_EXCERPT = 1500
CHECK = "`kerneldoctor check` on that machine"
UPGRADE_TORCH = "Upgrade torch from the index that it came from; on Windows, PyPI's has no GPU support."
NATIVE = "Use the native backend, or let kerneldoctor.ensure_backend() choose; it sends such calls to native attention."


def package_in(piece: str) -> str | None:
    """The last kernel package that a piece of squeezed text mentions."""
    found = [match.lastindex for match in _ANY_SIGN.finditer(piece) if match.lastindex]
    return list(_SIGNS)[found[-1] - 1] if found else None


def in_stack(piece: str) -> bool:
    """Does it mention torch, CUDA or an attention kernel?"""
    return bool(package_in(piece) or within(piece, _TORCH))


def backend_of(package: str) -> str | None:
    own = (spec.name for spec in catalogue.backends().values() if spec.package == package)
    return _BACKENDS.get(package) or next(own, None)


class Case:
    def __init__(self, text: Text, facts: Facts) -> None:
        text = printed.rest if (printed := find_printed(text)) else text
        self.text, self.facts, self.env = text, facts, facts.env
        self.find, self.first = text.find, text.first
        self.gpu, self.torch = facts.env.gpu, facts.env.torch
        self.cuda = (self.torch.cuda if self.torch else None) or facts.toolkit
        built_for = "amd" if self.torch and self.torch.hip else "intel" if self.torch and self.torch.xpu else None
        mac = "apple" if facts.env.python.os == "macos" else None
        self.make = self.gpu.vendor if self.gpu else facts.make or built_for or mac
        self.not_nvidia = self.make not in (None, "nvidia")
        # A ROCm torch answers to "cuda", so beside it such words say nothing of the maker.
        self.cuda_is_foreign = self.not_nvidia and not (self.torch and self.torch.hip)
        # A few lines that somebody picked out. What they mention, they mention because it matters.
        self.excerpt = len(text.lines) < _EXCERPT and not text.has_frames()
        self.unowned = self.excerpt and not within(text.flat, _OWNER)
        # For errors that are as common elsewhere, the facts beside the quote must be of torch or a GPU too.
        self.of_stack = self.unowned and bool(self.torch or self.make or self.cuda or facts.wanted or self._kernels())
        self.the_gpu = f"the {self.gpu.label}" if self.gpu else "this GPU"
        self.the_torch = f"torch {self.torch.version}" if self.torch else "the installed torch"

    def _kernels(self) -> list[str]:
        return [name for name in ATTENTION if name in self.env.packages]

    def version(self, package: str) -> str | None:
        return self.env.versions.get(package)

    def named(self, package: str | None, otherwise: str = "a compiled extension") -> str:
        return f"{package} {self.version(package) or ''}".strip() if package else otherwise

    def culprit(self, hit: Hit) -> str | None:
        """The kernel package that raised: by the innermost frames, else by the words before the error."""
        return package_in("".join(hit.frames()[-3:])) or package_in(hit.before(200) + hit[0])

    def suspect(self, hit: Hit) -> str | None:
        """The culprit, else the only kernel package that a bare error line can be about."""
        wanted = [spec.name for name in self.facts.wanted if (spec := catalogue.package_of(name))]
        only = next((names[0] for names in (wanted, self._kernels()) if len(names) == 1), None)
        return self.culprit(hit) or (None if hit.frames() else only)

    def tied(self, hit: Hit) -> bool:
        """Has an error that any program could raise to do with torch or a kernel?"""
        return bool(self.suspect(hit)) or in_stack("".join(hit.frames()[-2:]) or hit.around(200))

    def may_be_ours(self, hit: Hit) -> bool:
        """For errors that are typical of kernels: tied to one, or quoted with nothing that ties it elsewhere."""
        return self.tied(hit) or self.unowned

    def reinstall(self, package: str | None) -> str:
        """Gets a build of this package that fits."""
        if package and package != "kernels" and (backend := backend_of(package)):
            installable = package != "aiter"
            return advice.install(self.env, backend) if installable else advice.build_guide(self.env, package)
        return f"Reinstall {package or 'that package'} from a build made for {self.the_torch}, with --no-deps."

    def other_torch(self, at_least: str | None = None) -> str:
        if self.gpu or at_least:
            return advice.another_torch(self.env, at_least=at_least)
        return f"Install the torch build for this GPU and driver; {CHECK} prints the command."

    def pip(self, *args: str) -> str:
        return advice.pip(self.env, *args)
