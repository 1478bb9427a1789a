"""However a text was saved, the answer is the same; whatever the bytes are, nothing crashes."""

import random
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kerneldoctor.api.explaining import explain
from kerneldoctor.core.errors import UsageError
from kerneldoctor.core.text import printable
from tests.explain.samples import CASES, UNRELATED

TEXTS = [text for _, text in CASES] + UNRELATED
PREFIXES = [
    "> ",
    "> > ",
    "[rank0]: ",
    "2026-03-01T12:00:00.1234567Z ",
    "2026-03-01 12:00:00,123 - INFO - [rank3]: ",
    "[2026-03-01 12:00:00.123] ",
    "(Worker pid=4711) ERROR 03-01 12:00:00 [core.py:12] ",
    "#12 3.456 ",
    "app-1  | ",
]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "cp850", "cp932", "gbk"]


def each_line(change):
    return lambda text: "\n".join(change(line) for line in text.split("\n"))


def hard_wrap(width):
    return each_line(lambda line: "\n".join(line[at : at + width] for at in range(0, len(line), width)))


WAYS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "fenced": lambda text: f"### Log\n```text\n{text}\n```\n",
    "coloured": each_line(lambda line: f"\x1b[1;31m{line[:9]}\x1b[0m{line[9:]}"),
    "hard spaces": lambda text: text.replace(" ", "\xa0"),
    "curly quotes": lambda text: text.replace("'", "\u2019"),
    "indented": each_line(lambda line: f"    {line}"),
    "appended by PowerShell": lambda text: b"log\n" + text.encode("utf-16-le"),
    "appended, with a bar": lambda text: b"log 1\n" + f"\u2588\u2588\n{text}".encode("utf-16-le"),
    "code page": lambda text: f"Pr\xfcfung \u2019\n{text}".encode("cp1252", "ignore"),
    "word wrap": each_line(lambda line: textwrap.fill(line, 80)),
    **{f"wrap {width}": hard_wrap(width) for width in (80, 120)},
    **{prefix: each_line(prefix.__add__) for prefix in PREFIXES},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.interpreter
def test_each_way_of_saving_gives_the_same_findings(way):
    for text in filter(None, TEXTS):
        assert explain(WAYS[way](text)).findings == explain(text).findings, text


def test_ways_of_saving_combine():
    chance = random.Random(0)
    for code, text in CASES:
        # The narrowest terminal cuts the names of facts that follow a long prefix.
        for width, prefix in ((60, max(PREFIXES, key=len)), (chance.randint(60, 200), chance.choice(["", *PREFIXES]))):
            saved = hard_wrap(width)(each_line(prefix.__add__)(f"\xe9 \u65e5\n{text}"))
            saved = saved.replace("\n", chance.choice(["\n", "\r\n"])).encode(chance.choice(ENCODINGS), "replace")
            assert explain(saved).findings[0].code == code, saved


@given(st.binary() | st.text(st.characters(exclude_categories=())))
def test_any_input_is_answered_or_refused(data):
    try:
        assert explain(data).findings
    except UsageError as refusal:
        assert "binary" in refusal.message


@st.composite
def scraps(draw):
    text = draw(st.sampled_from(TEXTS))
    start = draw(st.integers(0, len(text)) | st.just(0))
    return text[start : draw(st.integers(start, len(text)) | st.none())]


@settings(max_examples=400)
@given(st.lists(scraps() | st.text(max_size=4), max_size=6))
def test_scraps_of_reports_give_clean_findings(parts):
    report = explain("".join(parts))
    assert report.ok == any(finding.code != "unknown" for finding in report.findings)
    assert all(printable(finding.message) == finding.message for finding in report.findings)
