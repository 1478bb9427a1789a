"""Where kerneldoctor must agree with what publishers really ship and answer."""

import pytest
from click.testing import CliRunner

from kerneldoctor import catalogue
from kerneldoctor.cli import install, output
from kerneldoctor.core.environment import Gpu, Hardware, Package, Torch
from kerneldoctor.installer import planner
from kerneldoctor.rules import fixes
from kerneldoctor.rules.diagnosis import general_findings
from tests.support import kitchen, wheels
from tests.support.envs import ON_WINDOWS, Venv, layer, registry_wheel, run
from tests.support.facts import codes, environment
from tests.support.servers import kernel_files
from tests.test_planner import Shelf, make

FLASH3, FLASH4, SAGE = "kernels-community/flash-attn3", "kernels-community/flash-attn4", "SageAttention/sage-attention"
OLD_DRIVER = Hardware((Gpu("RTX 4090", "sm_89"),), "570.133.07", "12.8")


@pytest.mark.parametrize(("gpu", "status"), [("sm_86", 0), ("sm_120", 0), ("sm_90", 1)])
@pytest.mark.windows
def test_only_the_extensions_that_this_gpu_uses_must_load(light, house, gpu, status):
    """Astral's `_qattn_sm90` needs a symbol of the driver's library and does not link it."""
    files = {
        f"sageattention/_qattn_sm80{wheels.MODULE}": wheels.extension(("sm_80",), (), ()),
        f"sageattention/_qattn_sm89{wheels.MODULE}": wheels.extension(("sm_89", "sm_120"), (), ()),
        f"sageattention/_qattn_sm90{wheels.MODULE}": wheels.extension(("sm_90a",), ("cuTensorMapEncodeTiled",), ()),
    }
    wheels.light_sage(house, files=files)
    result = light.cli("install", "sage", "--gpu", gpu, "--yes")
    says = "_qattn_sm90.pyd cannot be loaded" if ON_WINDOWS else "cuTensorMapEncodeTiled"
    assert (result.returncode, says in result.stdout) == (
        status,
        bool(status),
    )


@pytest.mark.torch
@pytest.mark.parametrize("which", ["venv", "venv_291"])
@pytest.mark.parametrize("release", [kitchen.RELEASE, "bitsandbytes==0.51.0", "torchao==0.18.0"])
@pytest.mark.slow
def test_a_wheel_that_chooses_its_libraries_is_judged_by_those_it_would_load(request, which, release):
    result = request.getfixturevalue(which).cli("inspect", registry_wheel(release), "--gpu", "4090", "--json")
    faults = [finding["message"] for finding in result.doc["findings"] if finding["severity"] == "error"]
    # Its libraries would do there, and its Python code does not import.
    expected = (
        ["torchao 0.18.0 needs torch 2.10 or later"] if (release, which) == ("torchao==0.18.0", "venv_291") else []
    )
    assert (result.returncode, [fault.partition(":")[0] for fault in faults]) == (len(expected), expected)


@pytest.mark.parametrize(
    ("libraries", "code"),
    [
        ({"cuda126": "sm_86", "cuda129": "sm_90", "cuda130": "sm_90"}, None),
        ({"cuda126": "sm_86", "cuda128": "sm_90"}, "arch-missing"),
        ({"cuda129": "sm_86"}, None),
        ({"cuda130": "sm_86", "cpu": None}, "cuda-mismatch"),
    ],
)
def test_the_library_that_would_be_loaded_must_still_fit(light, tmp_path, libraries, code):
    files = {
        f"bitsandbytes/libbitsandbytes_{name}{wheels.LIBRARY}": wheels.extension((arch,) if arch else (), (), ())
        for name, arch in libraries.items()
    }
    result = light.cli("inspect", wheels.wheel(tmp_path, "bitsandbytes", "0.51.0", files), "--json")
    assert result.codes == ([code] if code else [])


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("pytorch={}", "no-wheel"),
        ("mine={}/whl/cu128", "no-wheel"),
        ("pip={}/whl/cu128", "no-wheel"),
        ("mine={}/simple", "source-unreachable"),
        ("pip={}/simple", "source-unreachable"),
    ],
)
def test_a_403_from_pytorchs_index_is_no_outage(light, server, source, code):
    server.every = 403
    result = light.cli("install", "flash-attn-3", "--source", source.format(server.url), "--yes", "--json")
    assert (result.codes[0], bool(server.requests)) == (code, True)


@pytest.mark.parametrize("release", ["2.15.0", "2.16.0", "2.19.0"])
def test_the_torch_for_an_old_driver_is_one_that_is_published(release):
    found = general_findings(environment(torch=f"{release}+cu132", cuda="13.2", triton="3.9.0", hardware=OLD_DRIVER))
    assert found[0].code == "driver-too-old"
    assert found[0].fix.endswith("'torch==2.14.*' --index-url https://download.pytorch.org/whl/cu126")
    assert ("unknown" in codes(found)) == (release == "2.19.0")


def test_every_torch_that_is_advised_is_in_the_table():
    for release, row in catalogue.torch_releases().items():
        for gpu in ("GTX 1080", "RTX 5090", "MI300X"):
            fix = fixes.another_torch(environment(gpu)._replace(torch=Torch(f"{release}.0+cpu")))
            advised = catalogue.torch_releases()[fix.partition("torch==")[2].partition(".*")[0]]
            builds = [*(f"cu{cuda.replace('.', '')}" for cuda in advised.cuda), *(f"rocm{v}" for v in advised.rocm)]
            assert fix.rpartition("/")[2] in builds, (row, fix)


@pytest.mark.parametrize(
    ("torch", "vision", "requires", "fix"),
    [
        ("2.16.0", "0.29.2", ("torch>=2.14.0",), None),
        ("2.19.0", "0.29.2", ("torch>=2.14.0",), None),
        ("2.16.0", "0.29.2", (), None),
        ("2.19.0", "0.29.2", (), None),
        ("2.9.1", "0.24.1+cu128", ("torch (==2.9.1+cu128)",), None),
        ("2.16.0", "0.29.0", ("torch==2.14.0",), "--upgrade --no-deps 'torchvision==0.29.*'"),
        ("2.13.0", "0.29.2", ("torch>=2.14.0",), "install --no-deps 'torchvision==0.28.*'"),
        ("2.9.1", "0.23.0", (), "install --no-deps 'torchvision==0.24.*'"),
    ],
)
def test_torchvision_is_judged_by_its_own_metadata(torch, vision, requires, fix):
    env = environment("8.9", Package("torchvision", vision, requires), torch=torch, triton=None)
    fixes = [finding.fix for finding in general_findings(env) if finding.code == "torch-mismatch"]
    assert [text.endswith(fix) for text in fixes] == ([True] if fix else [])


def cutlass(house, version, *, works):
    """As on PyPI: the distribution is empty, and pins the one that holds the code."""
    core = "class ThrMma: ..." if works else ""
    wheels.wheel(house, "nvidia-cutlass-dsl-libs-base", version, {"cutlass/__init__.py": "", "cutlass/core.py": core})
    wheels.wheel(house, "nvidia-cutlass-dsl", version, {}, requires=[f"nvidia-cutlass-dsl-libs-base=={version}"])


@pytest.mark.torch
@pytest.mark.slow
def test_flash4_gets_the_newest_cutlass_that_it_works_with(tmp_path, house, hub):
    venv = Venv.over_tests(tmp_path / "venv", layer("kernels", "tomlkit"))
    for version in ("4.9.0", "4.6.1", "4.6.0", "4.5.3", "4.5.2"):
        cutlass(house, version, works=version < "4.6")
    files = kernel_files(FLASH4)
    files["__init__.py"] += "import cutlass.core\ncutlass.core.ThrMma\n"
    hub.publish(FLASH4, "v0", files, python_depends=["nvidia-cutlass-dsl"])
    result = venv.cli("install", "flash4", "--gpu", "B200", "--yes", "--json")
    assert (result.status, {step["version"] for step in result.doc["steps"]}) == ({"flash_4_hub": "ready"}, {"4.5.3"})
    assert "nvidia-cutlass-dsl 4.9.0, nvidia-cutlass-dsl 4.6.1" in result.doc["findings"][-1]["message"]


@pytest.mark.parametrize(
    ("use", "broken"),
    [
        ("from helper import works", ""),
        ("import helper; helper.works(1)", "def works(): ..."),
        ("import helper", "raise RuntimeError"),
    ],
)
def test_an_older_patch_is_tried_once_no_older_series_is_left(light, house, use, broken):
    wheels.light_sage(house, then=use, requires=["helper"])
    wheels.wheel(house, "helper", "1.0.1", {"helper.py": broken})
    wheels.wheel(house, "helper", "1.0.0", {"helper.py": "def works(x): ..."})
    result = light.cli("install", "sage", "--yes", "--json")
    assert (result.returncode, result.doc["steps"][0]["version"]) == (0, "1.0.0")


@pytest.mark.parametrize(("older_needs", "questions"), [([], 1), (["extra"], 2)])
def test_an_older_dependency_is_asked_about_only_if_it_brings_more(light, house, monkeypatch, older_needs, questions):
    wheels.light_sage(house, then="import helper", requires=["helper"])
    wheels.wheel(house, "helper", "2.0", {"helper.py": "raise ImportError('no')"})
    wheels.wheel(house, "helper", "1.0", {"helper.py": ""}, requires=older_needs)
    wheels.wheel(house, "extra", "1.0", {"extra.py": ""})
    asked = []
    monkeypatch.setattr(output, "ask", lambda question: not asked.append(question))
    result = CliRunner().invoke(install.install_command, ["sage", "--python", str(light.python)])
    assert (result.exit_code, len(asked)) == (0, questions)


@pytest.mark.parametrize(("then", "tests"), [("from helper import gone", planner.MAX_RETRIES + 1), ("1 / 0", 1)])
@pytest.mark.slow
def test_retries_are_bounded_and_only_for_a_dependency_that_had_a_part(light, house, then, tests):
    wheels.light_sage(house, then=f"import helper; {then}", requires=["helper"])
    for minor in range(planner.MAX_RETRIES + 3):
        wheels.wheel(house, "helper", f"1.{minor}", {"helper.py": ""})
    before = light.snapshot()
    result = light.cli("install", "sage", "--yes", "--json")
    assert (result.codes[0], result.stderr.count("Testing sage"), light.snapshot()) == ("import-failed", tests, before)


@pytest.mark.parametrize("name", ["mslk", "another"])
def test_a_dependency_that_links_torch_without_saying_so_is_read(light, house, name):
    files = {"xformers/__init__.py": "", "xformers/ops.py": "memory_efficient_attention = print"}
    wheels.wheel(house, "xformers", "0.0.35", files, requires=[name])
    builds = {}
    for version, symbol in (("1.2.0", wheels.GONE_SYMBOL), ("1.1.0", wheels.REAL_SYMBOL)):
        builds[version] = wheels.wheel(
            house, name, version, {f"{name}/_C{wheels.MODULE}": wheels.extension((), (symbol,), ())}
        )
    assert light.cli("install", "xformers", "--yes", "--json").doc["steps"][0]["version"] == "1.1.0"
    light.add(builds["1.2.0"])
    result = light.cli("check", "xformers", "--json")
    assert (result.status, result.codes[0]) == ({"xformers": "broken"}, "torch-mismatch")
    assert result.doc["findings"][0]["fix"].endswith(f"uninstall {name}")


@pytest.mark.torch
@pytest.mark.slow
def test_a_trusted_publishers_kernel_loads_offline_without_us_and_a_granted_one_does_not(tmp_path, hub, monkeypatch):
    monkeypatch.setenv("KERNELDOCTOR_GPU", "H100")
    venv = Venv.over_tests(tmp_path / "venv", layer("kernels", "tomlkit"))
    commit = hub.publish(FLASH3, "v1")
    hub.publish(SAGE, "v3")
    assert venv.cli("trust", SAGE, "--yes").returncode == 0
    assert venv.cli("install", "flash3", "sage_hub", "--yes").returncode == 0
    (ref,) = tmp_path.glob("hf/hub/*/refs/*")
    assert (ref.name, ref.read_text()) == ("v1", commit)
    ref.unlink()  # as 0.1.0 left it
    assert venv.cli("install", "flash3", "sage_hub", "--yes").returncode == 0
    assert list(tmp_path.glob("hf/hub/*/refs/*")) == [ref]

    pruned = run(venv.python, "-m", "huggingface_hub.cli.hf", "cache", "prune", "--yes")
    assert pruned.returncode == 0, pruned.stderr
    program = """
        from tests.support.models import tiny_flux, forward
        model, inputs = tiny_flux()
        model.set_attention_backend("_flash_3_hub")
        print(int(forward(model, inputs).isfinite().all()))
    """
    assert venv.script(program, env={"HF_HUB_OFFLINE": "1"}) == 1


def test_the_nearest_wheel_is_that_of_the_nearest_torch():
    builds = [Package("flash-attn", f"2.8.3+cu130torch{torch}") for torch in ("2.9", "2.13", "2.10", "2.16")]
    result = make(environment("8.9", torch="2.14.1+cu130", cuda="13.0"), "flash", Shelf(*builds))
    assert "the nearest is flash_attn-2.8.3+cu130torch2.13-" in result.findings[0].message


@pytest.mark.torch
def test_a_hub_kernel_with_no_build_for_this_torch_has_ways_out_too(venv, hub):
    hub.publish(FLASH3, "v1", variants=("torch29-cxx11-cu128-x86_64-linux", "torch212-cxx11-cu130-x86_64-linux"))
    result = venv.cli("install", "flash3", "--gpu", "4090", "--yes", "--json")
    assert (result.codes[0], result.next[:2]) == ("hub-no-variant", ["install", "kitchen"])
    assert "'torch==2.12.*' --index-url https://download.pytorch.org/whl/cu130" in result.doc["findings"][-1]["fix"]
