"""Commands for Windows, in a real PowerShell where there is one. tests/windows pastes them into cmd."""

import json
import shutil
import sys

import pytest

from kerneldoctor.core.finding import error
from kerneldoctor.rules import fixes
from kerneldoctor.rules.fixes import for_windows
from tests.support.envs import run
from tests.support.facts import WINDOWS

ARGUMENTS = ["triton-windows>=3.5,<3.6", "torch==2.9.*", r"D:\R&D (new)\李", "it's", "a;b", "@x", "#x", "100%", "--gpu"]
ECHO = "import sys,json;print(json.dumps(sys.argv[1:]))"


@pytest.mark.parametrize(
    ("argv", "line"),
    [
        ([r"C:\py\python.exe", "-m", "pip"], r"C:\py\python.exe -m pip"),
        ([r"C:\My Apps\python.exe", "a>=1"], r'C:\"My Apps\python.exe" "a>=1"'),
        ([r"\\nas\my share\python.exe", "D:\\my wheels\\"], r'\\"nas\my share\python.exe" "D:\my wheels\\"'),
        ([r"C:\$x\python.exe", "a"], "In cmd: \"C:\\$x\\python.exe\" a\nIn PowerShell: & 'C:\\$x\\python.exe' 'a'"),
    ],
)
def test_one_line_serves_both_shells_or_each_has_its_own(argv, line):
    assert for_windows(argv) == line
    assert fixes.command(WINDOWS._replace(shell="powershell"), *argv) == line


def test_a_variable_is_unset_in_either():
    assert fixes.unset(WINDOWS, "X") == "In cmd: set X=\nIn PowerShell: Remove-Item Env:X"


@pytest.mark.skipif(not shutil.which("pwsh"), reason="PowerShell is not installed")
@pytest.mark.parametrize("more", [[], ["$HOME", "a`b", "%PATH%"]], ids=["one line", "one for each"])
def test_powershell_runs_it(tmp_path, more):
    (tmp_path / "My Apps (x86)").mkdir()
    (tmp_path / "My Apps (x86)/python").symlink_to(sys.executable)
    line = for_windows([r".\My Apps (x86)\python", "-c", ECHO, *ARGUMENTS, *more]).rpartition("In PowerShell: ")[2]
    quiet = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
    result = run("pwsh", "-NoProfile", "-Command", line, cwd=tmp_path, env=quiet)
    assert json.loads(result.stdout) == [*ARGUMENTS, *more], result.stderr


@pytest.mark.parametrize("shell", ["posix", "cmd"])
def test_a_command_is_changed_as_data_and_quoted_once(shell):
    fix = fixes.from_words(["/my env/python", "-m", "kerneldoctor", "install", "sage", "--app", "comfyui"], shell)
    assert (fix.verb, fix.action.args, fix.action.options) == ("install", ("sage",), ("--app", "comfyui"))
    longer = fixes.with_options(fix, "--find-links", "my wheels")
    assert longer == fixes.command(WINDOWS._replace(shell=shell), *fix.argv, "--find-links", "my wheels")
    found = error("package-missing", "absent", longer)
    assert found.runs("install") and found.runs("install", "sage") and not found.runs("install", "flash")
    assert not found._replace(fix=str(longer)).runs("install")
