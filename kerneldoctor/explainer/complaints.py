"""Finds the sentences that report a failure, and the parts of the attention stack that each is about."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from kerneldoctor.explainer import data
from kerneldoctor.explainer.case import ATTENTION, Case, package_in
from kerneldoctor.explainer.environment import is_statement
from kerneldoctor.explainer.text import Hit

_PATH = re.compile(r"(?<![\w.:/-])(?:[a-z]:|\.{1,2}|\x7e)?/[^\s'\",()]{1,300}")
_FRESH = re.compile(
    r"\s*(?:$|File \"|Traceback|```|[A-Z][a-z]+ [a-z(]|\[|\d+%|Using |WARNING\b|[\w.]*(?:Error|Warning)\b)"
)
_SEQUEL = re.compile(r"\W*(?:Caused by|The conflict|Cannot uninstall|hint|AssertionError$)")
_EXCEPTIONS = (r"traceback \(most", r"error:(?<=[a-z]{3}error:)(?<!importerror:)(?<!notfounderror:)")
_REACH = 700
_WRAPPED = 60  # no narrower line was broken for lack of room


class Complaint(NamedTuple):
    """A sentence that reports a failure."""

    hit: Hit
    words: str  # in lower case, on one line
    raised: bool  # an exception or a tool's error, not a remark in a log
    package: str | None
    named: set[str]  # the areas of its words, or of the frame that raised it
    beside: set[str]  # those of the facts beside a bare error line


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    spelled = re.sub(r"<(\w+)>", lambda name: data.guesses().vocabulary[name[1]], pattern)
    # Undoing a wrap may have taken a space.
    return re.compile(re.sub(r"(?<![\[:]) (?![?_\]])", " ?", spelled))


def says(words: str, pattern: str) -> re.Match[str] | None:
    """Search a complaint's words. <name> stands for an entry of the vocabulary."""
    return _compiled(pattern).search(words)


def complaints(case: Case) -> Iterator[Complaint]:
    """Each different complaint, less the application's own mistakes and what the program does without."""
    seen, end = set(), 0
    for hit in sorted(case.text.find(*data.guesses().markers), key=lambda hit: hit.at):
        place = case.text.place(hit.at)
        if place < end:
            continue
        passage, end = _passage(case.text.lines, place)
        words = _PATH.sub(_own_part, re.sub(r"[\\/]+", "/", " ".join(passage.lower().split())))
        if words in seen or says(words, "<not_ours>"):
            continue
        seen.add(words)
        complaint = _complaint(case, hit, words)
        if complaint.raised or not says(words, "<does_without>") or _alone(case, words):
            yield complaint


def _passage(lines: str, place: int) -> tuple[str, int]:
    """The line at a place with those that belong to it, and where they end."""
    *earlier, head = lines[max(0, place - _REACH) : place].split("\n")
    tail, *later = lines[place : place + _REACH].split("\n")
    kept, end = [head + tail], place + len(tail)
    if is_statement(kept[0]):
        return "", end
    # The start of a wrapped sentence, or the source line that a traceback shows above the error.
    above = [line for line in earlier[-2:] if line.strip(" ^~")][-1:]
    if above and not is_statement(above[0]) and not re.search('File "|^Requirement already', above[0]):
        source = re.search(r"\w\(", above[0]) and not _FRESH.match(above[0])
        if source or _continues(above[0], kept[0]):
            kept.insert(0, above[0])
    for line in later[:6]:
        if not _continues(kept[-1], line):
            break
        kept.append(line)
        end += len(line) + 1
    return re.sub(r"(?<=\w-)\n", "", "\n".join(kept)), end


def _continues(line: str, following: str) -> bool:
    if not following.strip() or is_statement(following):
        return False
    if line.rstrip().endswith(":") or _SEQUEL.match(following):
        return not line.startswith("Traceback")
    return len(line) + len(following.split()[0]) >= _WRAPPED and not _FRESH.match(following)


def _own_part(path: re.Match[str]) -> str:
    """What a user calls the folders above a package says nothing about the error."""
    _, inside, rest = path[0].rpartition("-packages/")
    if inside:
        return f"packages/{rest}"
    telling = says(path[0], "<telling_path>")
    return path[0][telling.start() :] if telling else "path"


def _areas(words: str) -> tuple[str | None, set[str]]:
    squeezed = words.replace(" ", "")
    package = package_in(squeezed)
    if package == "triton":  # a kernel package may have a module of that name
        package = package_in(squeezed.replace("triton", "")) or package
    areas = {area for area, signs in data.guesses().areas.items() if says(words, signs)}
    if package in ATTENTION:
        areas.add("kernel")
    return package, areas


def _complaint(case: Case, hit: Hit, words: str) -> Complaint:
    package, named = _areas(words)
    beside: set[str] = set()
    if hit.frames():
        raiser, where = _areas(hit.frames(1).replace("attention_dispatch", "attention backend"))
        package = package or raiser
        named |= where - {"torch", "gpu"}
        if not (named & {"kernel", "triton"} or case.tied(hit)):
            named.discard("call")
    elif case.excerpt:
        package = package or case.suspect(hit)
        beside = _areas(" ".join([*case.env.versions, *case.facts.wanted, package or ""]))[1] - {"gpu"}
        if "kernels" in case.env.versions or any("hub" in name for name in case.facts.wanted):
            beside.add("hub")
    if case.unowned and says(words, "<installer>"):
        named.add("installer")
    if "kernel" in named:
        named.add("call")
    denial = says(words, "<denial>") and not says(words, "<goes_on>") and _alone(case, words)
    # Beside an exception, a fallback is only a remark from the start of the log.
    falls_back = "kernel" in named and says(words, "<falls_back>") and not case.text.first(*_EXCEPTIONS)
    return Complaint(hit, words, bool(says(words, "<raised>") or denial or falls_back), package, named, beside)


def _alone(case: Case, words: str) -> bool:
    """Whoever pastes one sentence and some facts means it as the error."""
    if not case.excerpt:
        return False
    prose = [line for line in case.text.lines.split("\n") if not is_statement(line)]
    return sum(len(line.split()) for line in prose) <= len(words.split()) + 2
