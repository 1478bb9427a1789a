"""`check`, `install --dry-run`, `inspect` and `ensure_backend()` give one answer about one environment."""

import pytest

from tests.support import wheels
from tests.support.facts import paper_package

STRICT = """
import json, kerneldoctor
try:
    print(json.dumps([kerneldoctor.ensure_backend({!r}, strict=True).ok, None]))
except kerneldoctor.KernelDoctorError as exc:
    print(json.dumps([False, exc.code]))
"""
XFORMERS = {"xformers/__init__.py": "", "xformers/ops.py": "memory_efficient_attention = print"}
STALE = (wheels.GONE_SYMBOL,)


def stale_xformers(app, folder):
    paper_package(app.site, "diffusers", "0.43.0")
    files = {**XFORMERS, "xformers/_C_flashattention.so": wheels.extension(symbols=STALE, links=())}
    app.add(wheels.wheel(folder, "xformers", "0.0.32", files))


def stale_sage_beside_an_old_diffusers(app, folder):
    paper_package(app.site, "diffusers", "0.36.0")
    app.add(wheels.light_sage(folder, files={"sageattention/_fused.so": wheels.extension(symbols=STALE, links=())}))


def kernels_too_new_for_transformers(app, folder):
    paper_package(app.site, "transformers", "4.57.0")
    app.add(wheels.wheel(folder, "kernels", "0.14.1", {"kernels/__init__.py": ""}))


def a_dependency_that_is_too_old(app, folder):
    paper_package(app.site, "einops", "0.3")
    app.add(wheels.light_sage(folder, requires=["einops>=0.8"]))


def a_folder_that_hides_sage(app, folder):
    app.add(wheels.light_sage(folder))
    (app.path / "sageattention.py").touch()


def nothing(app, folder):
    """The fault is in the variables, or there is none."""


def answers(app, backend, variables):
    def verdict(result):
        faults = [finding["code"] for finding in result.doc["findings"] if finding["severity"] == "error"]
        return result.returncode == 0, faults

    checked = verdict(app.cli("check", backend, "--json", env=variables, cwd=app.path))
    planned = verdict(app.cli("install", backend, "--dry-run", "--json", env=variables, cwd=app.path))
    return checked, planned, app.script(STRICT.format(backend), env=variables)


@pytest.mark.parametrize(
    ("damage", "variables", "backend", "code"),
    [
        (nothing, {}, "cudnn", None),
        (nothing, {"DIFFUSERS_ATTN_BACKEND": "SAGE"}, "cudnn", "import-failed"),
        (nothing, {"DIFFUSERS_ATTN_BACKEND": "SAGE"}, "best", "import-failed"),
        (nothing, {"KERNELDOCTOR_GPU": "T4"}, "flash", "gpu-unsupported"),
        (stale_xformers, {}, "auto", "import-failed"),
        (stale_xformers, {}, "cudnn", "import-failed"),
        (stale_xformers, {}, "sage", "import-failed"),
        (stale_sage_beside_an_old_diffusers, {}, "native", "import-failed"),
        (kernels_too_new_for_transformers, {}, "cudnn", "dependency-conflict"),
        (a_dependency_that_is_too_old, {}, "sage", "dependency-conflict"),
        (a_dependency_that_is_too_old, {}, "cudnn", None),
        (a_folder_that_hides_sage, {}, "sage", "package-clash"),
    ],
)
def test_they_agree(app, house, tmp_path, damage, variables, backend, code):
    damage(app, tmp_path)
    checked, planned, (ensured, raised) = answers(app, backend, variables)
    assert [checked[0], planned[0], ensured] == [code is None] * 3
    assert raised == code and (code is None or code in set(checked[1]) & set(planned[1]))


def test_a_stored_ready_answer_does_not_outlive_a_neighbours_damage(app, house, tmp_path):
    paper_package(app.site, "diffusers", "0.43.0")
    app.add(
        wheels.wheel(
            tmp_path, "xformers", "0.0.32", {**XFORMERS, "xformers/_C_flashattention.so": wheels.extension(links=())}
        )
    )
    assert [app.script(STRICT.format("cudnn")) for _ in range(2)] == [[True, None]] * 2
    (app.site / "xformers/_C_flashattention.so").write_bytes(wheels.extension(symbols=STALE, links=()))
    assert app.script(STRICT.format("cudnn")) == [False, "import-failed"]


def test_what_stops_every_model_does_not_stop_the_install_that_cures_it(app, house, tmp_path):
    stale_xformers(app, tmp_path)
    wheels.wheel(house, "xformers", "0.0.35", XFORMERS)
    wheels.light_sage(house)
    assert app.cli("install", "sage", "--yes").returncode == 1
    assert app.cli("install", "sage", "xformers", "--yes").returncode == 0
    assert app.cli("check").returncode == 0


@pytest.mark.parametrize(
    ("requirement", "code"),
    [
        ("einops>=0.8", None),
        ("einops<0.8", "dependency-conflict"),
        ("einops>=0.9", "dependency-conflict"),
        ("torch==2.8.0", "torch-mismatch"),
        ("other @ https://127.0.0.1/other.whl", "dependency-missing"),
        ("mslk", "dependency-missing"),
    ],
)
def test_inspect_and_install_judge_requirements_alike(light, house, requirement, code):
    paper_package(light.site, "einops", "0.8.1")
    paper_package(light.site, "mslk", "0.0.0")
    inspected = light.cli("inspect", wheels.light_sage(house, requires=[requirement]), "--json")
    planned = light.cli("install", "sage", "--dry-run", "--json")
    refusals = [reason["code"] for item in planned.doc["rejected"] for reason in item["reasons"]]
    assert inspected.codes == refusals == ([code] if code else [])
