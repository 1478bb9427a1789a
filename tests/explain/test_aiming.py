"""A fix acts on the interpreter and the app that the text names."""

import shlex
import sys

import pytest

from kerneldoctor.api.explaining import explain
from tests.explain.samples import NO_IMAGE
from tests.support.envs import Venv, cli, run

NO_SAGE = "ModuleNotFoundError: No module named 'sageattention'"
NO_TRITON = "ModuleNotFoundError: No module named 'triton'"


def frame(site):
    return f'  File "{site}/torch/nn/modules/module.py", line 7, in call\n'


def python_of(text):
    command = explain(f"{text}\n{NO_SAGE}").next
    return command[command.index("--python") + 1] if "--python" in command else None


@pytest.mark.parametrize(
    ("site", "python"),
    [
        ("/srv/env/lib/python3.12/site-packages", "/srv/env/bin/python"),
        ("/home/a b/my app (2)/.venv/lib64/python3.11/site-packages", "/home/a b/my app (2)/.venv/bin/python"),
        ("/home/\u674e/venv/lib/python3.13t/site-packages", "/home/\u674e/venv/bin/python"),
        ("/opt/miniconda3/envs/wan/lib/python3.10/site-packages", "/opt/miniconda3/envs/wan/bin/python"),
        ("/usr/local/lib/python3.10/dist-packages", "/usr/bin/python3.10"),
        ("/usr/lib/python3/dist-packages", "/usr/bin/python3"),
        ("/usr/local/lib/python3.12/site-packages", "/usr/local/bin/python3.12"),
        ("/home/ann/.local/lib/python3.11/site-packages", "python3.11"),
        ("~/work/venv/lib/python3.12/site-packages", "~/work/venv/bin/python"),
        (".venv/lib/python3.12/site-packages", "./.venv/bin/python"),
        (r"E:\My AI\portable\python_embeded\Lib\site-packages", r"E:\My AI\portable\python_embeded\python.exe"),
        (r"E:\\ai\\python_embeded\\Lib\\site-packages", r"E:\ai\python_embeded\python.exe"),
        (r"...\python_embeded\Lib\site-packages", r"python_embeded\python.exe"),
        (r"D:\webui\venv\lib\site-packages", r"D:\webui\venv\Scripts\python.exe"),
        ("D:/webui/.venv/Lib/site-packages", r"D:\webui\.venv\Scripts\python.exe"),
        (r"C:\Users\ann\miniconda3\envs\tts_env\Lib\site-packages", r"C:\Users\ann\miniconda3\envs\tts_env\python.exe"),
        (r"C:\ProgramData\anaconda3\Lib\site-packages", r"C:\ProgramData\anaconda3\python.exe"),
        (r"C:\Program Files (x86)\Python312\Lib\site-packages", r"C:\Program Files (x86)\Python312\python.exe"),
    ],
)
def test_each_layout_names_its_interpreter(site, python):
    assert python_of(frame(site)) == python
    assert explain(frame(site) + NO_TRITON).findings[0].command[0] == python


@pytest.mark.parametrize(
    "line",
    [
        r"** Python executable: C:\My AI\.venv\Scripts\python.exe",
        r"[2026-03-01 12:00:00.123] ** Python executable: C:\My AI\.venv\Scripts\python.exe",
        r"- **Python executable**: `C:\My AI\.venv\Scripts\python.exe`",
        r"Python   3.12.3, windows x86_64, C:\My AI\.venv\Scripts\python.exe",
    ],
)
def test_a_stated_interpreter_beats_the_paths(line):
    assert python_of(line + "\n" + frame(r"C:\Python312\Lib\site-packages")) == r"C:\My AI\.venv\Scripts\python.exe"


@pytest.mark.parametrize("following", ["** ComfyUI Path: /srv/a", "torch.py", "0.0 seconds"])
@pytest.mark.parametrize("python", ["/home/ann/comfy/.venv/bin/python3.12", r"C:\My AI\Comfy\.venv\Scripts\python.exe"])
def test_the_longest_line_may_end_in_the_interpreter(python, following):
    assert python_of(f"** Python executable: {python}\n{following}") == python


@pytest.mark.parametrize(
    ("text", "folder"),
    [
        (
            r'File "D:\My AI\ComfyUI_windows_portable\ComfyUI\execution.py", line 3',
            r"D:\My AI\ComfyUI_windows_portable",
        ),
        (r"E:\comfy>.\python_embeded\python.exe -s ComfyUI\main.py", r"E:\comfy"),
    ],
)
def test_a_portable_comfyui_names_its_python_without_a_frame_of_a_package(text, folder):
    assert python_of(text) == rf"{folder}\python_embeded\python.exe"
    assert python_of(text + "\n" + frame(r"C:\Python312\Lib\site-packages")) == r"C:\Python312\python.exe"


def test_the_place_where_pip_put_it_is_not_where_it_is_missed():
    satisfied = "Requirement already satisfied: sageattention in /usr/lib/python3.12/site-packages (1.0.6)\n"
    assert python_of(satisfied) is None
    assert python_of(frame("/srv/env/lib/python3.12/site-packages") + satisfied) == "/srv/env/bin/python"


def test_a_path_that_was_wrapped_is_put_together():
    text = "OSError: while loading the model, this file was not usable: /home/ann/proj"
    text += "\nects/env/lib/python3.12/site-packages/a"
    assert python_of(f"{text}\n{'x' * 99}") == "/home/ann/projects/env/bin/python"


@pytest.mark.parametrize(
    "text",
    [
        "** Python executable: --index-url=https://example.org/python",
        "** Python executable: /bin/rm",
        "** Python executable: /tmp/$(touch x)/bin/python",
        r"** Python executable: \\host\share\python.exe",
        frame("/tmp/a; touch x/lib/python3.12/site-packages"),
        frame(r"C:\%TEMP%\venv\Lib\site-packages"),
        frame("-e/lib/python3.12/site-packages"),
        frame("/home/.../lib/python3.12/site-packages"),
        frame("/tmp/pip-build-env-x1/overlay/lib/python3.12/site-packages"),
    ],
)
def test_an_odd_path_is_not_taken(text):
    assert python_of(text) is None


def test_a_path_stays_one_quoted_word():
    first = explain(frame("/home/o'neil & co/env/lib/python3.12/site-packages") + NO_SAGE).findings[0]
    assert shlex.split(first.fix) == ["kerneldoctor", "install", "sage", "--python", "/home/o'neil & co/env/bin/python"]


def test_a_shortened_home_folder_is_left_for_the_shell():
    fix = explain(frame("~/my env/lib/python3.12/site-packages") + NO_TRITON).findings[0].fix
    assert fix.startswith("~/'my env/bin/python' -m pip")


def test_an_environment_of_uv_gets_its_pip():
    text = "$ uv run app.py\n" + frame("/srv/.venv/lib/python3.12/site-packages") + NO_TRITON
    assert explain(text).findings[0].command[:5] == ("uv", "pip", "install", "--python", "/srv/.venv/bin/python")


def test_without_an_interpreter_a_note_says_how_to_aim():
    first, last = explain(NO_SAGE).findings
    assert first.command == ("kerneldoctor", "install", "sage")
    assert (last.code, last.severity, "--python PATH" in last.fix) == ("advice", "note", True)
    assert len(explain(frame("/srv/env/lib/python3.12/site-packages") + NO_SAGE).findings) == 1


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('File "/opt/ComfyUI/comfy/a.py", line 1\ngpu: RTX 4090', ("--app", "comfyui")),
        ("transformers: 5.20.0", ("--app", "torch")),  # it never calls SageAttention, so other code does
        ("diffusers: 0.27.2", ("--app", "torch")),
        ("diffusers: 0.40.0\ngpu: RTX 4090", ()),
    ],
)
def test_the_app_is_named_where_the_command_would_not_find_it(text, options):
    assert explain(f"{text}\n{NO_SAGE}").next == ("kerneldoctor", "install", "sage", *options)


def test_the_name_of_triton_follows_the_system():
    assert "triton-windows" in explain(NO_TRITON).findings[1].fix
    first, _ = explain(f"triton-windows: 3.4.0.post20\n{NO_TRITON}").findings
    assert first.command[-1].startswith("triton-windows")


def test_an_uninstall_that_mends_is_next():
    text = f"xformers/ops/a.py:3\n{NO_IMAGE}\ngpu: RTX 5090\ntorch: 2.7.1+cu128"
    assert explain(text).next == ("kerneldoctor", "uninstall", "xformers")


def test_next_is_neither_pip_nor_a_grant_of_trust():
    for text in (NO_TRITON, "Kernel repository 'example/attn' is not from a trusted publisher."):
        report = explain(text)
        assert (bool(report.findings[0].command), report.next) == (True, None)


def test_a_python_that_kerneldoctor_refuses_gets_none_of_its_commands():
    report = explain(frame("/srv/env/lib/python3.9/site-packages") + NO_SAGE)
    assert report.next is None
    assert "sageattention for Python 3.9" in report.findings[0].fix


def test_the_printed_command_reaches_a_real_environment(tmp_path):
    venv = Venv(tmp_path / "the app" / "venv")
    (venv.site / "model.py").write_text("import sageattention\n")
    log = run(venv.python, "-c", "import model", env={"PYTHONIOENCODING": "utf-8"}).stderr
    answer = cli("explain", "--json", input=log).doc
    command = answer["next"]
    assert answer["findings"][0]["command"] == command
    assert command[:3] == ["kerneldoctor", "install", "sage"]
    seen = cli("check", "--json", *command[3:]).doc["environment"]["python"]["executable"]
    assert seen == str(venv.python) != sys.executable
