"""What a person sees: marks, wrapping, detail and questions."""

import os
import re
import struct
import subprocess
import sys

import pytest

from kerneldoctor.api.explaining import explain
from kerneldoctor.catalogue.types import SourceSpec
from kerneldoctor.cli import install, output
from kerneldoctor.core.plan import Plan, Step
from tests.explain.test_check_output import MACHINES, printed
from tests.support import wheels
from tests.support.envs import ROOT, cli
from tests.support.windows import posix_only

WHEEL = Step("flash-attn", "2.8.3+cu12", "https://127.0.0.1/flash_attn-2.8.3%2Bcu12-py3-none-any.whl", "0" * 64)


def on_terminal(*args, columns, encoding):
    import fcntl
    import termios

    main, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    env = {**os.environ, "NO_COLOR": "1", "PYTHONIOENCODING": encoding}
    subprocess.run([sys.executable, "-m", "kerneldoctor", *args], stdout=terminal, cwd=ROOT, env=env, timeout=120)
    os.close(terminal)
    data = b""
    with pytest.raises(OSError), open(main, "rb", buffering=0) as screen:
        while chunk := screen.read(9999):
            data += chunk
        raise OSError  # Linux raises it at the end, and macOS does not
    return data.decode(encoding).replace("\r\n", "\n")


@posix_only("a pseudo-terminal")
@pytest.mark.parametrize(("columns", "encoding"), [(80, "utf-8"), (50, "ascii")])
def test_a_terminal_gets_the_same_words_wrapped_and_explain_reads_them(tmp_path, columns, encoding):
    env, code = MACHINES["wrong build"]
    piped = printed(tmp_path, env)
    shown = on_terminal("check", "--replay", tmp_path / "check.json", columns=columns, encoding=encoding)
    assert re.sub("[\u2713\u2717\u2022]", "", piped).split() == [
        word for word in shown.split() if word not in "\u2713\u2717\u2022+x*"
    ]
    assert all(len(line) < columns or re.match(r" *(fix|Next): ", line) for line in shown.splitlines())
    assert explain(shown) == explain(piped) and explain(shown).findings[0].code == code


@pytest.mark.parametrize(
    "whole",
    [
        "`kerneldoctor check sage --run`",
        "kerneldoctor install sage --source astral,",
        "pip install --force-reinstall 'triton>=3.8,<3.9'.",
        '"C:\\My Python\\python.exe" -s -m pip install triton-windows.',
        "C:\\Program Files (x86)\\Comfy UI\\python.exe",
        "/home/me/My Models/venv/bin/python",
    ],
)
def test_a_command_or_a_path_is_never_broken(monkeypatch, capsys, whole):
    monkeypatch.setattr(output, "_width", lambda _: 24)
    output.wrapped(f"Some words come first, then {whole} Then some more words follow it.")
    lines = capsys.readouterr().out.splitlines()
    assert whole in lines and all(len(line) <= 24 for line in lines if line != whole)


def test_every_summary_is_whole_at_80_columns():
    text = cli("--help", env={"COLUMNS": "80"}).stdout
    summaries = text.partition("Commands:\n")[2].splitlines()
    assert len(summaries) >= 10 and all(re.fullmatch(r"  \w+ +[^.]+\.", line) for line in summaries)


def test_no_command_means_check_and_all_means_verbose(light):
    short, long = light.cli("check").stdout, light.cli("check", "--verbose").stdout
    assert cli("--python", light.python).stdout == short
    assert light.cli("check", "--all").stdout == long and len(long) > len(short)
    assert " ready (read from files" in cli().stdout


def test_a_plans_addresses_and_hashes_are_detail(light, house):
    digest = wheels.sha256(wheels.light_sage(house))
    assert digest not in light.cli("install", "sage", "--dry-run").stdout
    assert digest in light.cli("install", "sage", "--dry-run", "-v").stdout


@pytest.mark.parametrize(
    ("steps", "questions"),
    [
        ([WHEEL], 1),
        ([WHEEL._replace(replaces="2.7")], 2),
        ([WHEEL._replace(url="https://127.0.0.1/other.whl")], 2),
        ([WHEEL, WHEEL._replace(name="einops")], 2),
    ],
)
def test_a_large_download_is_the_only_question_unless_the_plan_does_more(monkeypatch, steps, questions):
    asked = []
    monkeypatch.setattr(output, "ask", lambda question: asked.append(question) or True)
    asking = install._Questions("Install?", yes=False, dry_run=False)
    assert asking.approve("flash_attn-2.8.3+cu12-py3-none-any.whl", 250_000_000)
    assert asking.confirm(install.Proposal(tuple(steps), (), Plan()))
    assert len(asked) == questions


@pytest.mark.parametrize("answer", [True, False])
def test_one_question_names_every_third_party(monkeypatch, capsys, answer):
    publishers = [SourceSpec("one", "One Inc.", "simple"), SourceSpec("two", "Two", "github")]
    asked = []
    monkeypatch.setattr(output, "can_ask", lambda: True)
    monkeypatch.setattr(output, "ask", lambda question: asked.append(question) or answer)
    assert (install._ask_consent("sageattention", publishers), len(asked)) == (publishers * answer, 1)
    assert re.search(r"One Inc. \(--source one\)\n.* Two \(--source two\)", capsys.readouterr().err)
