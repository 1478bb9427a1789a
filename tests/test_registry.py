"""The registry's own torch, xformers and sageattention."""

import zipfile

import pytest

from tests.support.envs import registry_wheel, run

pytestmark = pytest.mark.torch
OPTIONS = ("--gpu", "sm_86", "--source", "pip", "--yes", "--json")


def test_xformers_for_torch_2_9_1(venv_291):
    before = set(venv_291.pip("freeze").split())
    result = venv_291.cli("install", "xformers", *OPTIONS)
    (step,) = result.doc["steps"]
    assert (result.returncode, step["version"]) == (0, "0.0.33.post2")
    assert step["url"].endswith("/xformers-0.0.33.post2-cp39-abi3-manylinux_2_28_x86_64.whl")
    assert set(venv_291.pip("freeze").split()) ^ before == {"xformers==0.0.33.post2"}
    assert venv_291.cli("check", "xformers", "--gpu", "sm_86").returncode == 0
    files = venv_291.snapshot()
    again = venv_291.cli("install", "xformers", *OPTIONS)
    assert (again.returncode, again.doc["steps"], venv_291.snapshot()) == (0, [], files)


@pytest.mark.slow
def test_nothing_fits_torch_2_14_1(venv):
    before = venv.snapshot()
    result = venv.cli("install", "xformers", *OPTIONS)
    assert (result.returncode, result.codes[0]) == (1, "no-wheel")
    assert {"cuda-mismatch", "dependency-missing"} <= set(result.codes)
    assert "the newest torch that has a wheel of xformers is 2.14 with CUDA 12.6" in result.stdout
    assert result.next[:4] == ["install", "kitchen", "--source", "pip"]
    result = venv.cli("install", "sage", *OPTIONS)
    assert (result.returncode, result.codes[0]) == (1, "no-wheel")
    assert "--source pip --source astral --source comfy-org" in result.doc["findings"][0]["fix"]
    assert venv.snapshot() == before


def test_sageattention_1_is_broken(venv):
    venv.add(registry_wheel("sageattention==1.0.6"))
    result = venv.cli("check", "sage", "--gpu", "sm_86", "--json")
    assert (result.returncode, result.status, result.codes) == (1, {"sage": "broken"}, ["package-too-old"])


@pytest.mark.parametrize(
    ("which", "expected"),
    [
        ("venv_291", {"0.0.32.post2": {"torch-mismatch"}, "0.0.33.post2": set(), "0.0.35": {"torch-mismatch"}}),
        (
            "venv",
            {
                "0.0.32.post2": {"torch-mismatch", "cuda-mismatch"},
                "0.0.33.post2": {"torch-mismatch", "cuda-mismatch"},
                "0.0.35": {"cuda-mismatch"},
            },
        ),
    ],
)
@pytest.mark.slow
def test_inspect_agrees_with_the_dynamic_loader(request, tmp_path, which, expected):
    venv = request.getfixturevalue(which)
    for version, codes in expected.items():
        wheel = registry_wheel(f"xformers=={version}")
        result = venv.cli("inspect", wheel, "--gpu", "sm_86", "--json")
        assert {f["code"] for f in result.doc["findings"] if f["severity"] == "error"} == codes
        extension = zipfile.ZipFile(wheel).extract("xformers/_C.so", tmp_path / version)
        loader = run(venv.python, "-B", "-c", f"import ctypes, os, torch; ctypes.CDLL({extension!r}, os.RTLD_NOW)")
        assert result.returncode == loader.returncode == bool(codes)
