"""diffusers 0.44's backends, and those of a release that the catalogue does not know."""

import importlib.util
import shutil
from pathlib import Path

import pytest

from kerneldoctor import catalogue
from kerneldoctor.catalogue.names import backend_name
from kerneldoctor.core.environment import App, Package
from kerneldoctor.explainer.reports import find_saved
from kerneldoctor.rules import apps, ranking
from kerneldoctor.rules.conflicts import model_blockers
from kerneldoctor.rules.diagnosis import diagnose
from tests.support import kitchen
from tests.support.envs import Venv
from tests.support.facts import codes, environment, paper_package

LATER = """
_AttentionBackendRegistry.register(AttentionBackendName.LATER)(_native_attention)
_AttentionBackendRegistry.register(AttentionBackendName.ABSENT)(_native_attention)
_AttentionBackendRegistry.register(AttentionBackendName.WRONG)(lambda query, key, value: query)

def _check_attention_backend_requirements(backend):
    if backend == "absent":
        raise RuntimeError("Please install `absent`.")
"""


def statuses(document):
    return {row["name"]: row["status"] for row in document["backends"]}


@pytest.mark.parametrize(
    ("gpu", "version", "expected"),
    [
        ("4090", None, ["missing", "missing"]),
        ("4090", "0.2.43", ["ready", "missing"]),
        ("4090", "0.2.44", ["ready", "ready"]),
        ("MI300X", "0.2.44", ["unsupported", "unsupported"]),
    ],
)
def test_the_two_backends_of_comfy_kitchen(light, tmp_path, gpu, version, expected):
    if version:
        light.add(kitchen.light(tmp_path, version))
    everything = statuses(light.cli("check", "--gpu", gpu, "--json").doc)
    assert "unknown" not in everything.values()
    named = statuses(light.cli("check", "comfy_kitchen_int8", "comfy_kitchen_sol", "--gpu", gpu, "--json").doc)
    assert list(named.values()) == expected == [everything["kitchen"], everything["sparse"]]


def test_sparse_is_used_only_by_name(light):
    assert backend_name("sol", ()) == "sparse" and "sparse" not in ranking.candidates(environment())
    assert light.cli("install", "sol", "--exact", "--no-index", "--json").codes == ["bad-input"]


@pytest.mark.parametrize(("diffusers", "found"), [("0.36.0", []), ("0.43.0", []), ("0.44.0", ["import-failed"])])
def test_models_import_comfy_kitchen_from_0_44(diffusers, found):
    gutted = Package("comfy-kitchen", "0.2.44", missing_files=("comfy_kitchen/__init__.py",))
    assert codes(model_blockers(environment("8.9", gutted, Package("diffusers", diffusers)))) == found


def test_diffusers_default_backend_is_judged_by_its_package():
    env = environment(variables={"DIFFUSERS_ATTN_BACKEND": "comfy_kitchen_int8"})
    assert codes(diagnose(env).findings, "error") == ["package-missing"]


@pytest.mark.parametrize(
    ("app", "version", "refs"),
    [
        ("transformers", "5.24.1", ["v1", "v0"]),
        ("transformers", "5.25.0", ["v2", "v1"]),
        ("transformers", "5.27.1", ["v2", "v2"]),
        ("diffusers", "5.27.1", ["v1", "v0"]),
    ],
)
def test_each_app_gets_the_hub_branch_that_it_loads(app, version, refs):
    env = apps.with_app(environment("H100", Package("transformers", version)), App(app))
    assert [env.dispatcher.hub[name].ref for name in ("_flash_3_hub", "flash_4_hub")] == refs


@pytest.mark.torch
def test_the_catalogue_knows_every_backend_of_the_pinned_diffusers(venv):
    names = venv.cli("check", "--json").doc["environment"]["dispatcher"]["names"]
    assert set(map(catalogue.from_diffusers, names)) <= set(catalogue.backends())


@pytest.mark.torch
def test_a_backend_is_unknown_until_it_has_run(tmp_path):
    installed = Path(importlib.util.find_spec("diffusers").origin).parent
    path = shutil.copytree(installed, tmp_path / "layer/diffusers") / "models/attention_dispatch.py"
    members = "".join(f'    {name.upper()} = "{name}"\n' for name in ("absent", "wrong", "later"))
    path.write_text(path.read_text().replace('    SAGE = "sage"\n', f'    SAGE = "sage"\n{members}') + LATER)
    venv = Venv.over_tests(tmp_path / "venv", tmp_path / "layer")

    first = venv.cli("check", "later", "--json")
    assert (first.returncode, statuses(first.doc)) == (1, {"later": "unknown"})
    assert "--run" in first.doc["backends"][0]["findings"][0]["command"]
    assert "? Unknown   absent, wrong, later" in venv.cli("check").stdout
    ask = "import json, kerneldoctor as k; print(json.dumps([k.ensure_backend(n).name for n in ('later', 'best')]))"
    assert venv.script(ask) == ["later", "native"]

    ran = venv.cli("check", "absent", "wrong", "later", "--run", "--json")
    assert statuses(ran.doc) == {"absent": "missing", "wrong": "broken", "later": "ready"}
    assert venv.cli("check", "later").returncode == venv.cli("check").returncode == 0
    assert statuses(venv.cli("check", "later", "--gpu", "A100,H100", "--json").doc) == {"later": "unknown"}
    paper_package(venv.site, "anything", "1.0")
    assert statuses(venv.cli("check", "later", "--json").doc) == {"later": "unknown"}


@pytest.mark.torch
def test_diffusers_own_names_work_for_a_kitchen_that_came_after_its_import(venv):
    program = f"""
        import json, sys, kerneldoctor, diffusers.models.attention_dispatch as dispatch
        sys.path.append({str(kitchen.real())!r})
        name = kerneldoctor.ensure_backend("comfy_kitchen_int8", gpu="4090").name
        with dispatch.attention_backend("comfy_kitchen_int8"), dispatch.attention_backend("comfy_kitchen_sol"):
            print(json.dumps([name, dispatch.comfy_kitchen_sol_attn.__name__]))
    """
    assert venv.script(program) == ["kitchen", "sol_attn"]


@pytest.mark.torch
def test_the_self_test_of_the_sparse_kernel_keeps_every_block(tmp_path):
    venv = Venv.over_tests(tmp_path / "venv", kitchen.real())
    (row,) = venv.cli("check", "comfy_kitchen_sol", "--run", "--gpu", "4090", "--json").doc["backends"]
    assert (row["status"], row["evidence"]) == ("ready", "ran-on-assumed-gpu")


def test_a_whole_report_replays_as_a_whole_one(light):
    assert find_saved(light.cli("check", "--json").stdout)[1] == ()
