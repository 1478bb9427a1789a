"""Errors whose exact words no other reader knows, judged by who raised them and what they speak of.

Programs wrap the kernels and word the same few faults in their own ways. These clues are a last resort.
"""

from __future__ import annotations

from collections.abc import Iterator

from kerneldoctor import advice
from kerneldoctor.explainer.case import ATTENTION, CHECK, NATIVE, Case, Clue, Weight, clue, package_in
from kerneldoctor.explainer.clues.calls import HALF
from kerneldoctor.explainer.clues.gpus import OTHER_BACKEND, runs_on
from kerneldoctor.explainer.clues.triton import triton_fix
from kerneldoctor.explainer.search import Hit, within

# The rest of a line, and the next where that goes on in mid-sentence.
_SENTENCE = r"[^\n]{1,400}(?:\n(?![\w .-]{1,30}[:=])[a-z][^\n]{0,200}){0,6}"
_REFUSES = "support|must|should|requir|expect|only|invalid|cannot|can't|assert|needs|not allowed"
_ABSENT = (
    "not (?:be )?(?:installed|found|available)|please install|pip install|must be installed|is required|not_?available"
)
_DRIFT = "has no attribute|unexpected keyword|positional argument|cannot import name|missing from constexprs"
# What a refusal speaks of, the most telling first.
_TOPICS = (
    ("head-dim-unsupported", "head_?d?im|head_?size|head dimension", "the head size", NATIVE),
    ("mask-unsupported", "mask|attn_bias", "the attention mask", NATIVE),
    ("wrong-vendor", "rocm|amd gpu|nvidia gpu|mps (?:device|backend)|on mps", "this make of GPU", OTHER_BACKEND),
    (
        "gpu-unsupported",
        r"capability|architecture|sm_?\d\d|gfx\d|ampere|hopper|blackwell|turing|volta",
        "the GPU",
        OTHER_BACKEND,
    ),
    ("dtype-unsupported", "dtype|data type|float(?:16|32)|[bf][fp]16|fp32|half precision", "the data type", HALF),
    ("no-gpu", "on (?:the )?cpu|is_cuda|on (?:a )?cuda", "tensors on the CPU", 'Move the model with .to("cuda").'),
)


def _errors(case: Case) -> Iterator[Clue]:
    for hit in case.find("error:", "exception:", "exception message:", "error running", "assert (?!ion)"):
        line = "".join(hit.word(_SENTENCE).lower().split()).replace("\\", "/").replace("`", "'")
        if within(line, "out of memory"):
            continue
        line = f"assert{line}" if hit[0] == "assert" else line
        # A folder that is named after a kernel does not make an error about a file the kernel's.
        named = None if within(line, r"errno|no such file") else package_in(line)
        package = named or package_in("".join(hit.frames()[-1:]))
        if package == "triton" or (
            package is None and within(line, "compiledkernel|jitfunction|kernelmetadata|astsource|constexpr")
        ):
            yield from _triton(case, hit, line)
        elif package in ATTENTION or (package == "kernels" and named):
            yield from _kernel(case, hit, line, package)
        elif within(line, "attention|attn|head_?d?im") and (not hit.frames() or case.tied(hit)):
            yield from _refusal(case, hit, line, case.suspect(hit), _TOPICS[:2] if case.suspect(hit) else _TOPICS[:1])


def _guess(hit: Hit, code: str, message: str, fix: str) -> Clue:
    return clue(hit, Weight.SYMPTOM, code, message, fix, CHECK)


def _triton(case: Case, hit: Hit, line: str) -> Iterator[Clue]:
    if within(line, _DRIFT + "|version"):
        yield _guess(
            hit, "triton-mismatch", "triton's interface is not the one that its caller expects", triton_fix(case)
        )
    elif within(line, _ABSENT) and "triton" in line:
        yield _guess(hit, "triton-missing", "the program says that it cannot find triton", triton_fix(case))
    elif within(line, "ptxas|compiler|gcc|cuda.h|libcuda"):
        yield _guess(hit, "triton-toolchain", "a tool that triton compiles with failed", advice.own(case.env, "check"))


def _kernel(case: Case, hit: Hit, line: str, package: str) -> Iterator[Clue]:
    what, fix = case.named(package), case.reinstall(package)
    refusals = list(_refusal(case, hit, line, package, _TOPICS))
    if (
        within(line, "too old|or (?:later|newer|higher)|>=\\d|upgrade|at least")
        and within(line, r"\d\.\d")
        and not refusals
    ):
        torch = within(line, r"torch(?:version)?[>=]{0,2}(\d\.\d{1,2})")
        if torch:
            yield _guess(hit, "torch-too-old", f"{what} asks for torch {torch[1]}", case.other_torch(at_least=torch[1]))
        else:
            yield _guess(hit, "package-too-old", f"the program asks for a newer {package}", fix)
    elif refusals:
        yield from refusals
    elif within(line, _ABSENT) and not case.version(package):
        yield _guess(hit, "package-missing", f"the program says that it cannot find {package}", fix)
    elif within(line, "^name.*is not defined"):  # a guarded import failed earlier
        yield _guess(hit, "package-missing", f"the program never imported {package}, which may be absent", fix)
        yield _guess(hit, "api-drift", f"{what} may have renamed the function", "Update the program that calls it.")
    elif within(line, _DRIFT) and "nonetype" not in line:
        message = f"the interface of {what} is not the one that its caller expects"
        yield _guess(hit, "api-drift", message, "Update the caller, or use the kernel version that it names.")
    elif runs_on(case, package) is False:
        yield _guess(hit, "gpu-unsupported", f"{what} raised, and no build of it runs on {case.the_gpu}", OTHER_BACKEND)
    elif within(line, _ABSENT) or hit.before(6) == "import":
        yield _guess(hit, "import-failed", f"{what} fails to import", advice.own(case.env, "check"))


def _refusal(
    case: Case, hit: Hit, line: str, package: str | None, topics: tuple[tuple[str, str, str, str], ...]
) -> Iterator[Clue]:
    if within(line, _REFUSES) and not within(line, _DRIFT):
        for code, words, topic, fix in topics:
            if within(line, words):
                yield _guess(hit, code, f"{case.named(package, 'the attention kernel')} objects to {topic}", fix)
                return


READERS = (_errors,)
