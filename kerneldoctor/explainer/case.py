"""One text with its facts: what can be asked of it, and which package an error in it belongs to."""

from __future__ import annotations

import re
from collections.abc import Container
from functools import cached_property

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Gpu
from kerneldoctor.explainer.environment import TextFacts
from kerneldoctor.explainer.reports import find_printed
from kerneldoctor.explainer.text import Hit, Text, within
from kerneldoctor.rules.hardware import accepts

# How each package shows in paths, module names and messages. Where two start at one place, the first wins.
_SIGNS = {
    "xformers": r"xformers(?:/[\w/.-]{0,120})?|_c_flashattention|third_party/flash-attention/hopper",  # bundled
    "spargeattn": r"sparge_?att(?:ention|n)|spas_sage(?:_attn|2?_attn)?",
    "flashinfer": r"flashinfer",
    "natten": r"(?<![a-z])(?:lib)?natten(?!tion)",
    "sageattn3": r"sageattn3|sageattention3_blackwell|fp4attn_cuda|fp4quant_cuda",
    "sageattention": r"(?<!mes)sage[-_]?att(?:ention|n)|attention_sage|(?<=backend\(')_?sage|_qattn|_fused(?:\.|:)"
    r"|csrc/(?:qattn|fused)/|qk_int_sv_f|qk_int8_pv_fp16_triton",
    "flash-attn-4": r"flash[-_]attn(?:[-_]4|[./]cute)|flash[-_]?attention[-_]?4(?![\d.])",
    "flash-attn-3": r"flash[-_]?att(?:n|ention)(?:[-_]?3|/hopper)|(?<!flash_attn[./])flash_attn_interface"
    r"|instantiations/flash_\w{0,80}",
    "flash-attn": r"flash[-_]?attn|flash-?attention|flash_attention_(?:2|utils)|flash_[fb]wd_(?:split_)?hdim",
    "comfy-kitchen": r"comfy[-_]?kitchen(?!backend)|use-ck-attention|int8_attention",  # not ComfyUI's list at start
    "aiter": r"(?<![a-z])aiter(?![a-z_])",
    "kernels": r"packages/kernels/|kernels-community|kernels--",
    "triton": r"triton(?!client|server|_?inference)",
}
_ANY_SIGN = re.compile("|".join(f"({sign})" for sign in _SIGNS.values()))
_TORCH = r"torch|c10|nvidia/|libcu|diffusers"
ATTENTION = tuple(name for name in _SIGNS if name not in ("kernels", "triton"))
KITCHEN = "comfy-kitchen"
NVIDIA_ONLY = ("flash-attn-3", "flash-attn-4", "sageattn3", "spargeattn")
# Where a text says whose error it is: a package that is installed, built or loaded.
_OWNER = r"wheel for|\.whl|-packages/|required by|collecting|\.c:\d|[a-z]==\d|depends on|/simple/\w|\.git|package'\w"
_NODE_FRAME = re.compile(
    r"custom_nodes[\\/]{1,2}(\w[\w .+-]{0,80})[\\/]([^\n]{1,200}, line \d[^\n]{0,200}(?:\n {4}[^\n]{0,200})?)"
)
_CALLS_KERNEL = r"(?i)(?<!mes)(?<!u)sage|flash_?att|_qattn|xformers"
_EXCERPT = 1500
_NAMED_WITHIN = 2**16  # characters from the end of a log
CHECK = "`kerneldoctor check` on that machine"


def package_in(piece: str, among: Container[str] = _SIGNS) -> str | None:
    """The last kernel package that a piece of squeezed text mentions."""
    found = [list(_SIGNS)[match.lastindex - 1] for match in _ANY_SIGN.finditer(piece) if match.lastindex]
    return next((name for name in reversed(found) if name in among), None)


def in_stack(piece: str) -> bool:
    """Does it mention torch, CUDA or an attention kernel?"""
    return bool(package_in(piece) or within(piece, _TORCH))


def backend_of(package: str | None) -> str | None:
    """The backend to name when this package is to be installed."""
    if package == "kernels":
        return "flash_hub"
    return catalogue.usual_backend(package) if package else None


def _vendor(facts: TextFacts) -> str | None:
    env = facts.env
    if env.gpu:
        return env.gpu.vendor
    if facts.vendor:
        return facts.vendor
    if env.torch and (env.torch.hip or env.torch.xpu):
        return "amd" if env.torch.hip else "intel"
    return "apple" if env.python.os == "macos" else None


class Case:
    """A cleaned text, and the facts that it is judged by."""

    def __init__(self, text: Text, facts: TextFacts) -> None:
        printed = find_printed(text)
        self.text = printed.rest if printed else text
        self.facts, self.env = facts, facts.env
        self.app = facts.env.app.name if facts.app_known else None
        self.gpu, self.torch = facts.env.gpu, facts.env.torch
        self.torch_cuda = self.torch.cuda if self.torch else None
        self.torch_hip = self.torch.hip if self.torch else None
        self.cuda = self.torch_cuda or facts.toolkit
        self.vendor = _vendor(facts)
        self.not_nvidia = self.vendor not in (None, "nvidia")
        # A ROCm torch answers to "cuda", so beside it such words say nothing of the vendor.
        self.cuda_is_foreign = self.not_nvidia and not self.torch_hip
        # Every ComfyUI has comfy-kitchen, so that it is installed says nothing.
        self.kernels = [name for name in ATTENTION if name in self.env.packages and name != KITCHEN]
        # A few lines that somebody picked out. What they mention, they mention because it matters.
        self.excerpt = len(self.text.lines) < _EXCERPT and not self.text.has_frames()
        self.unowned = self.excerpt and not within(self.text.flat, _OWNER)
        # For errors that are as common elsewhere, the facts beside the quote must be of torch or a GPU too.
        self.of_stack = self.unowned and bool(self.torch or self.vendor or self.cuda or facts.wanted or self.kernels)
        self.the_gpu = f"the {self.gpu.label}" if self.gpu else "this GPU"
        self.the_torch = f"torch {self.torch.version}" if self.torch else "the installed torch"

    @cached_property
    def patching_node(self) -> str | None:
        """The folder of the last custom node whose own code calls a kernel, by the frames."""
        frames = _NODE_FRAME.findall(self.text.lines[-_NAMED_WITHIN:])
        names = (name for name, code in reversed(frames) if re.search(_CALLS_KERNEL, code) and "import " not in code)
        return next(names, None)

    def version(self, package: str | None) -> str | None:
        """The version that the facts give a package."""
        return self.env.versions.get(package or "")

    def named(self, package: str | None, otherwise: str = "a compiled extension") -> str:
        """A package with its version, for a message."""
        return f"{package} {self.version(package) or ''}".strip() if package else otherwise

    def culprit(self, hit: Hit) -> str | None:
        """The kernel package that raised: by the innermost frames, else by the words before the error."""
        return package_in(hit.frames(3)) or package_in(hit.before(200) + hit[0])

    def suspect(self, hit: Hit) -> str | None:
        """The culprit, else the only kernel package that a bare error line can be about."""
        culprit = self.culprit(hit)
        if culprit or hit.frames():
            return culprit
        wanted = catalogue.package_names(self.facts.wanted)
        return next((names[0] for names in (wanted, self.kernels) if len(names) == 1), None)

    def named_kernel(self) -> str | None:
        """The kernel that the text is most about: by the last frames, the last error, the request, or any mention."""
        errors = [*self.text.find("error")][-1:]
        wanted = catalogue.package_names(self.facts.wanted)
        places = [piece for hit in errors for piece in (hit.frames(), hit.line(), hit.source_line())]
        pieces = (*places, *wanted, self.text.flat[-_NAMED_WITHIN:])
        return next(filter(None, (package_in(piece, among=ATTENTION) for piece in pieces)), None)

    def tied(self, hit: Hit) -> bool:
        """Has an error that any program could raise to do with torch or a kernel?"""
        return bool(self.suspect(hit)) or in_stack(hit.frames(2) or hit.around(200))

    def answer(self, package: str | None, gpu: Gpu | None) -> str:
        """Does any build of this package run on that GPU: yes, no or unknown?"""
        name = backend_of(package)
        if name is None or gpu is None or package == "kernels":
            return "unknown"
        return accepts(catalogue.hardware_of(name, None), gpu, self.env.python.os)
