"""Each cause that can be built without a GPU, built in a real venv over the registry's torch."""

import zipfile

import pytest

from kerneldoctor.probe.machine import parse_dispatcher
from tests.support import drivers, wheels
from tests.support.envs import TEST_SITE, Venv, layer, registry_wheel, run
from tests.support.facts import paper_package

pytestmark = pytest.mark.torch


def faults(venv, *args, **options):
    result = venv.cli("check", *args, "--gpu", "sm_86", "--json", **options)
    return {f["code"]: f for f in reversed(result.doc["findings"]) if f["severity"] != "note"}


def flux_imports(venv):
    return run(venv.python, "-B", "-c", "from diffusers import FluxTransformer2DModel").returncode == 0


@pytest.mark.parametrize("which", ["venv", "venv_291"])
def test_a_clean_environment_gets_no_warning_and_torch_is_read_right(request, tmp_path, which):
    venv = request.getfixturevalue(which)
    result = venv.cli("check", "--json", env=drivers.nvidia(tmp_path, "4090"))
    assert (result.returncode, {finding["severity"] for finding in result.doc["findings"]}) == (0, {"note"})
    truth = venv.script("""
        import json, torch
        archs = torch._C._cuda_getArchFlags().split()
        print(json.dumps([torch.__version__, torch.version.cuda, torch._C._GLIBCXX_USE_CXX11_ABI, archs]))
    """)
    assert [result.doc["environment"]["torch"][key] for key in ("version", "cuda", "cxx11_abi", "archs")] == truth


@pytest.mark.parametrize(
    ("version", "count", "sage_hub"),
    [
        ("0.35.2", 19, None),
        ("0.36.0", 25, ("kernels-community/sage_attention", "main")),
        ("0.40.0", 26, ("kernels-community/sage-attention", "v1")),
        ("0.43.0", 28, ("SageAttention/sage-attention", "v3")),
        ("0.44.0", 30, ("SageAttention/sage-attention", "v3")),
    ],
)
def test_backends_are_read_from_the_installed_diffusers(version, count, sage_hub):
    source = zipfile.ZipFile(registry_wheel(f"diffusers=={version}")).read("diffusers/models/attention_dispatch.py")
    dispatcher = parse_dispatcher(source.decode().replace('SAGE_VERSION = "2.1.1"', 'SAGE_VERSION = "2.5"'))
    assert (len(dispatcher.names), dispatcher.floors["SAGE"]) == (count, "2.5")
    assert dispatcher.hub.get("sage_hub", (None, None))[:2] == (sage_hub or (None, None))
    assert parse_dispatcher("class AttentionBackendName(:").origin == "built-in"


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"symbols": (wheels.GONE_SYMBOL,)}, "torch-mismatch"),
        ({"symbols": (wheels.OLD_ABI_SYMBOL,)}, "cxx-abi-mismatch"),
        ({"links": ("libcudart.so.11.0",)}, "cuda-mismatch"),
        ({"links": ("libamdhip64.so.6",)}, "wrong-vendor"),
        ({"links": ("libnowhere.so.1",)}, "dependency-missing"),
        ({"code": ("sm_90a",)}, "arch-missing"),
        ({"glibc": "2.99"}, "runtime-too-old"),
    ],
)
def test_a_wrong_binary(venv, tmp_path, options, code):
    venv.add(wheels.sage(tmp_path, files={"sageattention/_fused.so": wheels.extension(**options)}))
    result = venv.cli("check", "--gpu", "sm_86", "--json")
    assert (result.returncode, result.status["sage"], result.codes[0]) == (1, "broken", code)


def test_lost_files_and_shadows(venv, tmp_path):
    venv.add(wheels.sage(tmp_path, files={"sageattention/_fused.so": wheels.extension()}))
    assert faults(venv) == {}
    (tmp_path / "app/sageattention").mkdir(parents=True)
    assert faults(venv, cwd=tmp_path / "app") == {}  # a bare folder shadows nothing
    (tmp_path / "app/sageattention/__init__.py").touch()
    assert "app/sageattention instead" in faults(venv, cwd=tmp_path / "app")["package-clash"]["message"]
    second = Venv.over_tests(tmp_path / "second", venv.site)
    second.add(wheels.sage(tmp_path, "2.2.1"))
    assert "hides another copy" in faults(second)["package-clash"]["message"]
    extension = venv.site / "sageattention/_fused.so"
    extension.write_bytes(extension.read_bytes()[:999])
    assert list(faults(venv)) == ["package-damaged"]
    extension.unlink()
    assert list(faults(venv)) == ["package-damaged"]


def test_cudnn(venv, tmp_path):
    (tmp_path / "libcudnn.so.9.1.0").touch()
    (tmp_path / "libcudnn.so.9").symlink_to("libcudnn.so.9.1.0")
    assert "cuDNN 9.1.0 in" in faults(venv, env={"LD_LIBRARY_PATH": tmp_path})["cudnn-mismatch"]["message"]
    paper_package(venv.site, "nvidia-cudnn-cu13", "9.12.0.46")
    assert "nvidia-cudnn-cu13==9.24" in faults(venv)["cudnn-mismatch"]["fix"]


def test_triton(venv, tmp_path):
    assert list(faults(venv, env={"PATH": tmp_path, "CC": None})) == ["triton-toolchain"]
    paper_package(venv.site, "triton", "3.4.0")
    assert "triton~=3.8.0" in faults(venv)["triton-mismatch"]["fix"]


def test_triton_and_a_cuda_library_are_missing(venv, tmp_path):
    bare = Venv(tmp_path / "bare")
    for entry in TEST_SITE.glob("torch-*"):
        (bare.site / entry.name).symlink_to(entry)
    run("cp", "-rs", TEST_SITE / "torch", bare.site)  # torch without the packages that it brings
    bare.add(wheels.sage(tmp_path))
    assert set(faults(bare)) == {"triton-missing", "dependency-missing"}


def test_flash_attention_2_against_4_and_against_xformers(venv_291, tmp_path):
    venv_291.add(wheels.flash(tmp_path, "2.9.0", files={"flash_attn/cute/__init__.py": ""}))
    paper_package(venv_291.site, "flash-attn-4", "4.0.0b4")
    assert "share the flash_attn folder" in faults(venv_291)["package-clash"]["message"]
    (venv_291.site / "a.pth").write_text(str(layer("xformers==0.0.33.post2")))
    assert "accepts flash-attn 2.7.1 to 2.8.4" in faults(venv_291)["package-clash"]["message"]


@pytest.mark.parametrize(("version", "imports"), [("0.0.29.post3", True), ("0.0.30", False), ("0.0.35", False)])
def test_whether_a_wrong_xformers_takes_diffusers_down_on_an_older_torch(venv_291, version, imports):
    (venv_291.site / "xformers.pth").write_text(str(layer(f"xformers=={version}")))
    assert venv_291.cli("check", "cudnn", "--gpu", "8.6").returncode == (not imports)
    assert flux_imports(venv_291) == imports


@pytest.mark.parametrize(("version", "imports"), [("0.0.33.post2", False), ("0.0.35", True)])
@pytest.mark.slow
def test_whether_a_wrong_xformers_takes_diffusers_down(tmp_path, version, imports):
    venv = Venv.over_tests(tmp_path / "venv", layer(f"xformers=={version}"))
    found = faults(venv)
    assert "cuda-mismatch" in found
    assert venv.cli("check", "cudnn", "--gpu", "8.6").returncode == (not imports)
    assert flux_imports(venv) == imports == ("import-failed" not in found)


def test_an_xformers_with_no_attention_code(tmp_path):
    venv = Venv.over_tests(tmp_path / "venv", layer("xformers==0.0.36", "mslk==0.0.0"))
    assert "empty placeholder" in faults(venv)["package-damaged"]["message"]
