"""The package as it ships: its imports, its schema, its docs, and what installing it brings."""

import ast
import importlib.metadata
import json
import re
import shutil
import sys
from typing import get_type_hints

import pytest
from packaging.requirements import Requirement

import kerneldoctor
from kerneldoctor.core import environment, finding, plan, report
from tests.support import pins
from tests.support.envs import ROOT, SCHEMA, Venv, run

CODES = " ".join(finding.CODES.values()).split()


def test_imports_flow_one_way():
    lint = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"
    result = run(sys.executable, "-c", lint, cwd=ROOT)
    assert result.returncode == 0, result.stdout


@pytest.mark.smoke
def test_each_module_can_be_the_first_to_be_imported():
    program = """if True:
        import importlib, pathlib, sys
        for path in sorted(pathlib.Path("kerneldoctor").rglob("*.py")):
            if "import torch" not in path.read_text(encoding="utf-8") and path.name != "__main__.py":
                for name in [name for name in sys.modules if name.startswith("kerneldoctor")]:
                    del sys.modules[name]
                if path.parts[1] not in ("adapter", "attention"):
                    importlib.import_module(".".join(path.with_suffix("").parts).removesuffix(".__init__"))
    """
    result = run(sys.executable, "-c", program, cwd=ROOT)
    assert result.returncode == 0, result.stderr


def sources():
    return [
        (path.relative_to(ROOT), ast.parse(path.read_text(encoding="utf-8")))
        for path in (ROOT / "kerneldoctor").rglob("*.py")
    ]


def test_no_code_decides_by_the_words_of_a_message():
    def is_message(node):
        return isinstance(node, ast.Attribute) and node.attr == "message"

    readers = []
    for path, tree in sources():
        for node in ast.walk(tree):
            searched = isinstance(node, ast.Compare) and any(map(is_message, node.comparators))
            tested = isinstance(node, ast.Attribute) and is_message(node.value) and node.attr != "split"
            matched = isinstance(node, ast.Call) and ast.unparse(node.func).startswith("re.")
            if searched or tested or (matched and any(map(is_message, node.args))):
                readers.append(f"{path}:{node.lineno}")
    assert readers == []


@pytest.mark.interpreter
def test_every_public_name_loads():
    assert all(callable(getattr(kerneldoctor, name)) for name in kerneldoctor.__all__)


def test_the_codes_in_the_source_the_schema_and_the_docs_are_the_same():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "kerneldoctor").rglob("*.py"))
    used = set(re.findall(r'\b(?:error|warning|note|Finding|KernelDoctorError|UsageError)\(\s*"([a-z-]+)",', source))
    assert 30 < len(used & set(CODES)) == len(used)
    assert SCHEMA["$defs"]["Finding"]["properties"]["code"]["enum"] == CODES
    table = (ROOT / "docs/reference.md").read_text(encoding="utf-8").partition("## Finding codes")[2]
    assert re.findall(r"(?m)^\| `([a-z-]+)` \|", table) == CODES


def test_every_link_in_the_manual_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            headings = re.findall(r"(?m)^#+ (.+)", target.read_text(encoding="utf-8")) if target.is_file() else []
            anchors = ["", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)]
            if not target.exists() or anchor not in anchors:
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


@pytest.mark.interpreter
def test_the_schema_has_every_field():
    types = {
        name: kind
        for module in (environment, finding, environment, plan, report)
        for name, kind in vars(module).items()
    }
    for name in SCHEMA["$defs"].keys() & types.keys():
        derived = ["command"] if name == "Finding" else []
        assert list(SCHEMA["$defs"][name]["properties"]) == [*get_type_hints(types[name]), *derived]
    whole = [kind for name, kind in types.items() if name.endswith("Report") and name not in SCHEMA["$defs"]]
    fields = {field for kind in whole for field in kind._fields}
    assert fields <= set(SCHEMA["properties"])


def test_the_manual_names_every_variable():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "kerneldoctor").rglob("*.py"))
    variables = set(re.findall(r"\bKERNELDOCTOR_[A-Z_]+", source))
    assert variables == set(
        re.findall(r"\bKERNELDOCTOR_[A-Z_]+", (ROOT / "docs/reference.md").read_text(encoding="utf-8"))
    )


@pytest.mark.skipif(pins.NEWEST, reason="the pins are lifted")
@pytest.mark.parametrize("extra", ["test-core", pytest.param("test", marks=pytest.mark.torch)])
@pytest.mark.interpreter
def test_what_a_pinned_package_brings_is_pinned_too(extra):
    pinned = pins.of_extras("test-core", extra)
    loose = set()
    for name in [*pinned, "kerneldoctor"]:
        for line in importlib.metadata.requires(name) or ():
            need = Requirement(line)
            if (not need.marker or need.marker.evaluate({"extra": ""})) and "==" not in str(need.specifier):
                loose.add(pins.name_of(line))
    assert loose - pinned.keys() <= {"pip"}  # each Python brings its own


@pytest.mark.parametrize(
    "how", ["wheel", pytest.param("git", marks=pytest.mark.skipif(not shutil.which("git"), reason="needs git"))]
)
@pytest.mark.interpreter
def test_installed_outside_the_checkout(tmp_path, how):
    copy, venv = tmp_path / "source", Venv(tmp_path / "venv")
    shutil.copytree(ROOT / "kerneldoctor", copy / "kerneldoctor", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if how == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", cwd=copy, check=True)
    else:
        for args in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "x"],
        ):
            run("git", *args, cwd=copy, check=True)
    venv.pip("install", next(copy.glob("dist/*.whl")) if how == "wheel" else f"git+{copy.as_uri()}")
    result = run(venv.program("kerneldoctor"), "check", "--json", cwd=tmp_path)
    assert (result.returncode, json.loads(result.stdout)["findings"][0]["code"]) == (0, "torch-missing")
    printed = run(venv.program("kerneldoctor"), "check", cwd=tmp_path).stdout
    assert "kerneldoctor check --python PATH" in printed.splitlines()[-1]
    assert not {"torch", "diffusers"} & {path.name for path in venv.site.iterdir()}
    assert (venv.site / "kerneldoctor/py.typed").exists()
