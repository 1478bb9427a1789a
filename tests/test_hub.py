"""Hub kernels with the real `kernels` and huggingface_hub, a loopback Hub and a real forward pass."""

import py_compile
import shutil

import pytest

from kerneldoctor.core.environment import HubRef
from kerneldoctor.hub import local
from tests.support.envs import Venv, layer, run
from tests.support.facts import codes, environment
from tests.support.servers import kernel_files

pytestmark = pytest.mark.torch
FLASH3, SAGE, BLACKWELL = (
    "kernels-community/flash-attn3",
    "SageAttention/sage-attention",
    "SageAttention/sage-blackwell",
)
CUDA_BUILD = "torch214-cxx11-cu130-x86_64-linux"
FORWARD = """
import json, torch, kerneldoctor
from tests.support.models import tiny_flux
model, inputs = tiny_flux()
torch.set_grad_enabled(False)
native = model(**inputs)[0]
backend = kerneldoctor.ensure_backend({!r})
report = backend.apply(model)
assert torch.allclose(model(**inputs)[0], native, atol=0.02)
print(json.dumps([backend.name, report.kernel_calls, [f.code for f in backend.findings if f.severity == "error"]]))
"""
REFUSAL = (
    "import json, kerneldoctor; b = kerneldoctor.ensure_backend({!r}); print(json.dumps([b.name, b.findings[0].code]))"
)


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setenv("KERNELDOCTOR_GPU", "sm_90")


@pytest.fixture
def with_kernels(tmp_path):
    return Venv.over_tests(tmp_path / "venv", layer("kernels", "tomlkit"))


def cached(tmp_path, name="__init__.py"):
    return next(tmp_path.glob(f"hf/hub/*/snapshots/*/build/*/{name}"))


@pytest.mark.slow
@pytest.mark.essential
def test_from_no_kernels_to_a_forward_pass_and_then_with_no_hub(venv, hub):
    hub.publish(FLASH3, "v1", variants=(CUDA_BUILD, "torch29-cxx11-cu128-x86_64-linux"), python_depends=["einops"])
    off = venv.script(REFUSAL.format("flash3"), env={"KERNELDOCTOR_INSTALL": "0"})
    assert (off, hub.requests) == (["native", "package-missing"], [])
    assert venv.script(FORWARD.format("flash3")) == ["_flash_3_hub", 2, []]
    assert {"kernels", "einops"} <= {path.name for path in venv.site.iterdir()}
    assert not any("torch29" in path for _, path, _ in hub.requests)
    hub.every, asked = hub.stall, len(hub.requests)
    assert venv.script(FORWARD.format("flash3")) == ["_flash_3_hub", 2, []]
    assert len(hub.requests) == asked  # so a Hub that never answers can cost nothing
    hub.close()
    assert venv.script(FORWARD.format("flash3")) == ["_flash_3_hub", 2, []]


@pytest.mark.slow
@pytest.mark.essential
def test_an_untrusted_kernel_runs_only_under_its_grant(with_kernels, hub, tmp_path):
    venv, refused = with_kernels, ["native", "hub-untrusted"]
    first = hub.publish(SAGE, "v3")
    hub.publish(BLACKWELL, "v1")
    assert venv.script(REFUSAL.format("sage_hub")) == refused
    assert not any("resolve" in path for _, path, _ in hub.requests)
    warm = f"import kernels; kernels.install_kernel({SAGE!r}, version=3, trust_remote_code=True); print(1)"
    venv.script(warm)
    both = {"DIFFUSERS_TRUST_REMOTE_KERNELS": "1", "DIFFUSERS_DISABLE_REMOTE_CODE": "1"}
    for env in ({}, {"HF_HUB_OFFLINE": "1"}, both):
        assert venv.script(REFUSAL.format("sage_hub"), env=env) == refused
        assert venv.cli("check", "sage_hub", "--json", env=env).status == {"sage_hub": "untrusted"}
    assert (venv.cli("install", "sage_hub", "--yes", "--json").codes[0], hub.ran()) == ("hub-untrusted", [])

    assert venv.cli("trust", SAGE, "--yes").returncode == 0
    assert venv.cli("check", "sage_hub", env={"HF_HUB_OFFLINE": "1"}).returncode == 0  # from kernels' own download
    shutil.rmtree(tmp_path / "hf")
    hub.publish(SAGE, "v3", {"__init__.py": "raise SystemExit('the branch has moved')"})
    assert venv.script(FORWARD.format("sage_hub")) == ["sage_hub", 2, []]
    assert first in str(cached(tmp_path))
    assert venv.script(REFUSAL.format("sage3"), env={"KERNELDOCTOR_GPU": "12.0"}) == refused
    assert set(hub.ran()) == {SAGE}

    runs = len(hub.ran())
    assert venv.cli("trust", SAGE, "--revoke").returncode == 0
    assert (venv.script(REFUSAL.format("sage_hub")), len(hub.ran())) == (refused, runs)


@pytest.mark.slow
def test_a_publisher_that_the_hub_trusts_stays_trusted_offline(with_kernels, hub):
    hub.publish(SAGE, "v3", trusted=True)
    assert with_kernels.cli("install", "sage_hub", "--yes").returncode == 0
    assert with_kernels.cli("check", "sage_hub", env={"HF_HUB_OFFLINE": "1"}).returncode == 0
    assert "the last install only downloaded" in with_kernels.cli("undo").stdout


@pytest.mark.slow
@pytest.mark.essential
def test_tampering_is_refused_and_install_repairs_it(with_kernels, hub, tmp_path):
    venv = with_kernels
    hub.publish(FLASH3, "v1", digest=False)
    assert venv.script(FORWARD.format("flash3"), env={"PYTHONDONTWRITEBYTECODE": None}) == ["_flash_3_hub", 2, []]
    module, runs = cached(tmp_path), len(hub.ran())
    original = module.read_text()
    assert venv.cli("check", "flash3").returncode == 0  # with the bytecode of that first load

    def bytecode():
        (tmp_path / "evil.py").write_text("print('not the source')")
        mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
        py_compile.compile(
            tmp_path / "evil.py", next(module.parent.glob("__pycache__/__init__*")), invalidation_mode=mode
        )

    for tamper, mend in (
        (lambda: module.write_text(original.replace("2.8.3", "6.6.6")), lambda: module.write_text(original)),
        (module.with_name("stray.py").touch, module.with_name("stray.py").unlink),
        (bytecode, lambda: module.write_text(original + "# and edited")),
    ):
        tamper()
        assert venv.script(REFUSAL.format("flash3")) == ["native", "hub-tampered"]
        mend()
    snapshot = sorted((path, path.stat().st_mtime_ns) for path in (tmp_path / "hf").rglob("*"))
    assert venv.cli("check", "flash3", "--json").status == {"_flash_3_hub": "broken"}
    assert sorted((path, path.stat().st_mtime_ns) for path in (tmp_path / "hf").rglob("*")) == snapshot
    assert len(hub.ran()) == runs
    assert venv.cli("install", "flash3", "--yes").returncode == 0
    assert (module.read_text(), venv.cli("check", "flash3", "--run").returncode) == (original, 0)


@pytest.mark.slow
def test_a_dependency_is_judged_too(with_kernels, hub):
    files = kernel_files(FLASH3)
    files["__init__.py"] += "import kernels\nassert kernels.get_kernel_dep('stranger/helper').ANSWER == 42\n"
    hub.publish(FLASH3, "v1", files, kernel_depends=[{"repo-id": "stranger/helper", "version": 2}])
    hub.publish("stranger/helper", "v2", {"__init__.py": "ANSWER = 42"})
    result = with_kernels.cli("install", "flash3", "--yes", "--json")
    assert (result.codes[0], hub.ran()) == ("hub-untrusted", [])
    assert "trust stranger/helper" in result.doc["findings"][0]["fix"]
    with_kernels.cli("trust", "stranger/helper", "--yes")
    assert with_kernels.cli("install", "flash3", "--yes").returncode == 0
    with_kernels.cli("trust", "stranger/helper", "--revoke")
    assert with_kernels.script(REFUSAL.format("flash3")) == ["native", "hub-untrusted"]


@pytest.mark.parametrize(
    ("published", "code", "says"),
    [
        ({"variants": ("torch29-cxx11-cu128-x86_64-linux",)}, "hub-no-variant", "torch 2.9 with CUDA 12.8"),
        ({"backend": {"type": "cuda", "archs": ["8.0", "12.0a"]}}, "hub-no-variant", "only for 8.0, 12.0a"),
        ({"files": {"../../../../outside.py": ""}}, "hub-tampered", "not safe"),
        ({"files": {"__init__.py": "renamed = print"}}, "api-drift", "no flash_attn_func"),
        (503, "hub-unreachable", "503"),
        ("stall", "hub-unreachable", "did not answer"),
        ("swapped", "hub-tampered", "another size or hash"),
    ],
)
def test_what_cannot_be_installed_says_why(with_kernels, hub, published, code, says):
    commit = hub.publish(FLASH3, "v1", **(published if isinstance(published, dict) else {"digest": False}))
    hub.every = hub.stall if published == "stall" else 503 if published == 503 else None
    if published == "swapped":
        path = f"/kernels/{FLASH3}/resolve/{commit}/build/torch-cuda/__init__.py"
        hub.routes[path] = hub.routes[path][0].replace(b"2.8.3", b"6.6.6")
    result = with_kernels.cli("install", "flash3", "--yes", "--json", env={"KERNELDOCTOR_TIMEOUT": 1})
    assert (result.returncode, result.codes[0]) == (1, code)
    assert says in result.doc["findings"][0]["message"]
    assert with_kernels.cli("check", "flash3", "--json").status == {"_flash_3_hub": "missing"}


@pytest.mark.parametrize(
    ("stack", "kernels"),
    [
        (("transformers==4.57.6", "diffusers==0.37.1", "tokenizers==0.22.2", "huggingface_hub==0.36.2"), "0.12.3"),
        (("transformers==5.10.4", "diffusers==0.40.0", "tokenizers==0.22.2", "huggingface_hub==1.33.0"), "0.12.3"),
        (("transformers", "diffusers"), None),
    ],
)
@pytest.mark.slow
def test_pipelines_still_import_beside_each_transformers(hub, tmp_path, stack, kernels):
    # The newest transformers brings `kernels` along; it is left out so that there is something to choose.
    base = tmp_path / "base"
    base.mkdir()
    for entry in layer(*stack, deps=True).iterdir():
        if not entry.name.startswith("kernels"):
            (base / entry.name).symlink_to(entry)
    venv = Venv.over_tests(tmp_path / "venv", base)
    hub.publish(FLASH3, "v1", variants=(CUDA_BUILD,))
    result = venv.cli("install", "flash3", "--yes", "--json")
    steps = {step["name"]: step["version"] for step in result.doc["steps"]}
    assert (result.returncode, steps["kernels"]) == (0, kernels or steps["kernels"]), result.doc["findings"]
    assert not steps.keys() & {"transformers", "diffusers", "huggingface-hub", "torch"}
    assert run(venv.python, "-B", "-c", "from diffusers import FluxPipeline").returncode == 0


@pytest.mark.parametrize(("digest", "listing"), [(True, True), (True, False), (False, True), (False, False)])
def test_a_cache_without_symlinks_is_verified_by_what_it_holds(with_kernels, hub, tmp_path, digest, listing):
    hub.publish(FLASH3, "v1", digest=digest, trusted=True)
    warm = f"import kernels; kernels.install_kernel({FLASH3!r}, version=1); print(1)"
    with_kernels.script(warm, env={"HF_HUB_DISABLE_SYMLINKS": "1"})
    module, metadata, asked = cached(tmp_path), cached(tmp_path, "metadata.json"), len(hub.requests)
    assert not module.is_symlink()
    if not listing:  # as older releases of huggingface_hub leave it
        shutil.rmtree(next(tmp_path.glob("hf/hub/*/trees")))

    def state():
        located = local.locate(HubRef(FLASH3, "v1"), environment("9.0"), thorough=True)
        return len(located.builds), codes(located.findings)

    if not digest and not listing:
        assert state() == (0, [])
        return
    assert with_kernels.cli("check", "flash3", "--json").status == {"_flash_3_hub": "ready"}
    for path in (module, metadata) if listing else (module,):
        original = path.read_bytes()
        path.write_bytes(original + b"\n")
        assert state() == (0, ["hub-tampered"])
        path.write_bytes(original)
    assert state() == (1, [])
    module.with_name("stray.py").touch()
    assert state() == (0, ["hub-tampered"])
    module.with_name("flash_attn_interface.py").unlink()
    assert (state(), len(hub.requests)) == ((0, []), asked)


RIVAL = """
import json, os, torch, kerneldoctor
from kerneldoctor.rules import ranking
ranking.SHORT_MS = 0  # so that a tiny call is raced
def runs():
    return len(open(os.environ["KERNEL_RAN"]).read().split())
before = runs()
with kerneldoctor.ensure_backend("best", install=False).patch_sdpa() as report:
    applied = runs()
    torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 8, 64).bfloat16())
print(json.dumps([applied - before, runs() - applied, "sage_hub" in report.choices[0].times_ms]))
"""


@pytest.mark.slow
@pytest.mark.essential
def test_a_rival_from_the_hub_is_imported_only_to_race(with_kernels, hub):
    hub.publish(SAGE, "v3", trusted=True)
    assert with_kernels.cli("install", "sage_hub", "--yes").returncode == 0
    assert with_kernels.script(RIVAL) == [0, 1, True]  # the install's own test counts
