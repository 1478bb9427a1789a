"""What earlier releases left on users' disks still opens and counts, and programs written against them still run."""

import inspect
import json
import os
import pkgutil
import shutil
import zipfile

import pytest

import kerneldoctor
from kerneldoctor import Finding, check, document, trust, undo
from kerneldoctor.api.explaining import ExplainReport, explain_file
from kerneldoctor.api.trusting import Offer, TrustReport
from kerneldoctor.cli import root
from kerneldoctor.core import plan, report
from kerneldoctor.core.environment import Gpu, Hardware
from kerneldoctor.core.finding import error
from kerneldoctor.core.serial import to_json
from kerneldoctor.hub import cache, saved
from kerneldoctor.hub.trust import Grant
from kerneldoctor.installer import journal
from kerneldoctor.probe import interpreter, results
from kerneldoctor.probe.interpreter import layouts
from kerneldoctor.probe.site import Site
from tests.support.envs import ON_WINDOWS, ROOT, run
from tests.support.facts import codes, paper_package
from tests.support.wheels import STANDINS
from tests.support.windows import posix_only

STORED = ROOT / "tests/fixtures/0.1.0"
LATER = ROOT / "tests/fixtures/fe4550a"
each_release = pytest.mark.parametrize("release", [STORED, LATER], ids=lambda folder: folder.name)
written_on_linux = posix_only("the stored journals fingerprint paths with forward slashes")
SAGE = "SageAttention/sage-attention"


def stored(name, release=STORED):
    content = json.loads((release / name).read_text())
    content.pop("format", None)
    return content


def as_far_as(old, new):
    """`new` without the keys that were added since, so that it equals `old` if nothing was lost."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [as_far_as(*pair) for pair in zip(old, new, strict=True)]
    return new


def assert_read_whole(old, loaded):
    assert as_far_as(old, json.loads(json.dumps(to_json(loaded)))) == old


@pytest.fixture
def restore(tmp_path):
    """Puts a stored file or folder into this test's KERNELDOCTOR_HOME."""

    def copy(name):
        source, target = STORED / "home" / name, tmp_path / "kd-home" / name
        target.parent.mkdir(exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, target)
        else:
            shutil.copyfile(source, target)
            target.chmod(0o600)

    return copy


def unpack(name, venv, release=STORED):
    """A journal's paths name Python 3.11, so any other's folder becomes a link to that one."""
    own, original = venv.site.parent, venv.path / "lib/python3.11"
    if ON_WINDOWS:  # where "lib" is "Lib", so that folder lies inside its own
        (venv.site / "stored.pth").write_text("../python3.11/site-packages")
    elif own != original:
        own.rename(original)
        own.symlink_to(original)
    with zipfile.ZipFile(release / name) as archive:
        archive.extractall(venv.path)


def installed_sage(venv):
    """The version that imports, and those that the metadata names."""
    imported = run(venv.python, "-B", "-c", "import sageattention; print(sageattention.VERSION)").stdout.strip()
    return imported, [path.name for path in venv.site.glob("sageattention-*")]


def verdict(name, venv):
    return check(name, python=venv.python).backends[0]


def test_a_grant_still_allows_its_kernel(light, restore):
    assert verdict("sage_hub", light).status == "untrusted"
    restore("trust.json")
    assert_read_whole(stored("home/trust.json")["grants"], trust().grants)
    assert verdict("sage_hub", light).status == "missing"


def test_receipts_still_vouch_for_a_build_and_its_dependency(light, restore, tmp_path):
    restore("trust.json")
    restore("hub")
    shutil.unpack_archive(STORED / "hub-cache.zip", tmp_path / "hf")
    assert_read_whole(stored("home/hub/sageattention--sage-attention.json"), cache.read_receipts(SAGE))
    assert_read_whole(stored("home/hub/example--helper.json"), cache.read_receipts("example/helper"))
    paper_package(light.site, "kernels", "0.19.3")
    (light.site / "kernels.py").touch()
    assert codes(verdict("sage_hub", light).findings, "error") == ["dependency-missing"]
    paper_package(light.site, "einops", "0.8.1")
    assert verdict("sage_hub", light).status == "ready"
    next(tmp_path.glob("hf/hub/*helper/snapshots/*/build/*/__init__.py")).write_text("ANSWER = 43\n")
    assert codes(verdict("sage_hub", light).findings, "error") == ["hub-tampered"]


def test_a_failed_trial_still_counts_against_its_build_alone(light, restore):
    unpack("installed.zip", light)
    assert verdict("sage", light).status == "ready"
    restore("trials.json")
    answer = check("sage", python=light.python)
    assert (answer.backends[0].status, codes(answer.findings, "error")) == ("broken", ["wrong-output"])
    (failures,) = stored("home/trials.json")["settings"].values()
    assert_read_whole(failures, answer.environment.failed_trials)
    assert check("sage", python=light.python, gpu="sm_80").backends[0].status == "ready"


def test_a_failed_import_still_holds_for_other_names_of_its_gpu(light, tmp_path):
    def fails_on(*hardware):
        return key in results.failed_selftests(env._replace(hardware=Hardware(*hardware)), Site([str(light.site)]))

    unpack("failing.zip", light, LATER)
    env = check(python=light.python).environment
    env = env._replace(python=env.python._replace(version="3.11.7"))
    key, content = results.load_keys(env, "sage")[0], stored("home/trials.json", LATER)
    (rows,) = content["settings"].values()
    rows[key] = row = rows.popitem()[1]  # the key and the files name the package's folder
    row["grounds"]["files"] = [os.path.join(env.packages["sageattention"].location, "sageattention", "__init__.py")]
    (tmp_path / "kd-home").mkdir()
    (tmp_path / "kd-home/trials.json").write_text(json.dumps({"format": 1, **content}))
    assumed, real = (Gpu("sm_80", "sm_80", assumed=True),), (Gpu("NVIDIA L40S", "sm_89"),)
    for _ in range(2):  # as it was written, and as today's release writes it again
        assert (fails_on(assumed), fails_on(real, "580.95.05"), fails_on(real, "590.1")) == (True, True, False)
        results.record_selftests(env, {"flash:0": error("wrong-output", "it returned NaN")})
    (light.site / "lacking.py").touch()
    assert not fails_on(assumed)


def test_a_saved_hub_kernel_and_its_receipt_still_open(light, tmp_path):
    repo = "kernels-community/flash-attn3"
    shutil.unpack_archive(LATER / "wheelhouse.zip", tmp_path / "wheelhouse")
    (found,) = saved.find([str(tmp_path / "wheelhouse")], repo)
    manifest = next(tmp_path.glob("wheelhouse/hub-kernels/*/*/kernel.json"))
    assert_read_whole(stored(manifest.name, manifest.parent), found.manifest)
    shutil.unpack_archive(LATER / "hub.zip", tmp_path / "kd-home")
    assert_read_whole(
        stored("kernels-community--flash-attn3.json", tmp_path / "kd-home/hub"), cache.read_receipts(repo)
    )
    paper_package(light.site, "kernels", "0.19.3")
    (light.site / "kernels.py").touch()
    answer = check("flash3", python=light.python, gpu="H100")
    assert answer.backends[0].status == "ready"
    assert answer.environment.hub["_flash_3_hub"].commit == saved.verified(found).commit


def test_bench_results_still_decide_auto(light, restore):
    unpack("installed.zip", light)
    assert verdict("auto", light).name != "_native_efficient"
    restore("bench.json")
    answer = check("auto", python=light.python)
    assert answer.backends[0].name == "_native_efficient"
    (shapes,) = stored("home/bench.json")["settings"].values()
    assert_read_whole(shapes["flux"], results.timings(answer.environment))


@written_on_linux
@each_release
def test_an_install_can_still_be_undone(light, release):
    unpack("installed.zip", light, release)
    assert installed_sage(light) == ("2.2.0", ["sageattention-2.2.0.dist-info"])
    record = light.path / ".kerneldoctor/1/record.json"
    written = json.loads(record.read_text())
    del written["format"]
    assert_read_whole(written, journal.read(layouts(interpreter.find(str(light.python)))[0], str(record)))
    undone = undo(python=light.python)
    assert (undone.ok, undone.removed, undone.restored) == (True, ("sageattention 2.2.0",), ("sageattention 2.0.1",))
    assert installed_sage(light) == ("2.0.1", ["sageattention-2.0.1.dist-info"])


@written_on_linux
@each_release
def test_an_interrupted_install_is_still_noticed_and_taken_back(light, release):
    unpack("interrupted.zip", light, release)
    assert installed_sage(light) == ("", ["sageattention-2.2.0.dist-info"])
    assert "install-interrupted" in codes(check(python=light.python).findings)
    undone = undo(python=light.python)
    assert (undone.ok, codes(undone.findings)) == (True, ["install-interrupted"])
    assert installed_sage(light) == ("2.0.1", ["sageattention-2.0.1.dist-info"])
    assert not (light.path / ".kerneldoctor").exists()


@pytest.mark.parametrize(("release", "code"), [(STORED, "wrong-output"), (LATER, "import-failed")])
def test_a_report_still_replays_and_explains(release, code):
    old = stored("check.json", release)
    for failure in old["environment"]["failed_trials"].values():
        del failure["fix"]  # a report's own commands are never repeated
        failure.pop("command", None)
    replayed = document(check("sage", "sage_hub", "native", replay=release / "check.json"))
    assert as_far_as(old["environment"], json.loads(json.dumps(replayed["environment"]))) == old["environment"]

    def summary(answer):
        return [(row["name"], row["status"], [f["code"] for f in row["findings"]]) for row in answer["backends"]]

    assert (replayed["schema"], summary(replayed)) == (1, summary(old))
    assert code in codes(explain_file(release / "check.json").findings)


UNPICKLE = """
import json, pickle, torch, sageattention
with open({path!r}, "rb") as file:
    model = pickle.load(file)
tensors = [torch.randn(2, 5, 2, 64, dtype=torch.bfloat16) for _ in range(3)]
expected = torch._C._nn.scaled_dot_product_attention(*(x.transpose(1, 2) for x in tensors)).transpose(1, 2)
torch.testing.assert_close(model(*tensors), expected, atol=0.02, rtol=0)
print(json.dumps(sageattention.CALLS))
"""
UNPICKLE_LATER = """
import json, os, pathlib, pickle, platform, torch, flash_attn, sageattention, kerneldoctor
from kerneldoctor.attention import speeds
from kerneldoctor.probe import results
from tests.adapter.helpers import backend, close, qkv, reference
from tests.support import pickled
folder, home = pathlib.Path({folder!r}), pathlib.Path(os.environ["KERNELDOCTOR_HOME"])
home.mkdir()
(home / "speeds.json").write_bytes((folder / "home/speeds.json").read_bytes())

def load(name):
    return pickle.loads((folder / f"{{name}}.pickle").read_bytes())

def kernels_called(model):
    close(model(*qkv()), reference(*qkv()))
    names = ["sage"] * len(sageattention.CALLS) + ["flash"] * len(flash_attn.CALLS)
    sageattention.CALLS.clear(), flash_attn.CALLS.clear()
    return names

pipe, steps = load("schedule"), []
pipe.scheduler.set_timesteps(4)
for _ in range(4):
    steps += kernels_called(pipe.transformer)
    pipe.scheduler.step()
models = {{name: load(name) for name in ("tuned-dispatcher", "tuned-sdpa")}}

# The machine that the times were stored for.
torch.__version__, platform.machine, speeds._driver = type(torch.__version__)("2.14.1+cu130"), lambda: "x86_64", str
speeds._versions = lambda found: "3.8.0" if any("triton" in each.name for each in found) else ""
speeds._installed = lambda *names: [type("Found", (), {{"name": "triton"}})] if "triton" in names else []
tuned = {{name: kernels_called(model) for name, model in models.items()}}
model = pickled.Dispatching(pickled.Processor())
best = backend("sage", best=True)
best.find_rivals = lambda: ("flash",)
with best.apply(model) as report:
    model(*qkv())
torch.cuda.get_device_name, torch.backends.cudnn.version = lambda _: "NVIDIA GeForce RTX 4090", lambda: 91002
speeds._driver = lambda: "580.95.05"
(name,) = next(iter(json.loads((home / "speeds.json").read_text())["settings"].values()))
on_gpu = results.speeds(speeds._fingerprint(torch.device("cuda"), None), name)
choice = kerneldoctor.document(report)["choices"][0]
print(json.dumps({{"steps": steps, "tuned": tuned, "on_gpu": on_gpu, "choice": choice}}))
"""


@pytest.mark.torch
@pytest.mark.parametrize(
    ("name", "hooks"), [("dispatcher", ()), ("scoped", (b"_enter", b"_leave")), ("sdpa", (b"_enter", b"_leave"))]
)
def test_a_pickled_model_still_calls_its_kernel(venv, name, hooks):
    path = STORED / f"{name}.pickle"
    assert all(word in path.read_bytes() for word in (b"kerneldoctor.adapter.routing", b"_revive", *hooks))
    (venv.site / "standins.pth").write_text(f"{STANDINS}\n")
    assert venv.script(UNPICKLE.format(path=str(path)), env={"CUDA_VISIBLE_DEVICES": ""}) == ["sageattn"]


@pytest.mark.torch
def test_tuned_models_and_a_schedule_still_follow_their_stored_choices(venv, tmp_path):
    (venv.site / "standins.pth").write_text(f"{STANDINS}\n")
    answer = venv.script(UNPICKLE_LATER.format(folder=str(LATER)), env={"CUDA_VISIBLE_DEVICES": ""})
    assert answer["steps"] == ["sage", "flash", "flash", "sage"]
    assert answer["tuned"] == {"tuned-dispatcher": ["sage"], "tuned-sdpa": ["sage"]}  # one call each, so no timing
    assert answer["on_gpu"] == {"native": [10, 0], "sage": [1, 0], "flash": [4, 0]}
    documented = "kind queries keys kernel kernel_ms native_ms times_ms remembered error calls fallbacks"
    assert set(documented.split()) <= set(answer["choice"]) and answer["choice"]["remembered"]


def of_both_releases(part):
    found = [
        (release, *item) for release in (STORED, LATER) for item in stored("interface.json", release)[part].items()
    ]
    return [pytest.param(name, value, id=f"{release.name}-{name}") for release, name, value in found]


@pytest.mark.interpreter
def test_every_released_name_is_still_public():
    assert all(getattr(kerneldoctor, name) for name in stored("interface.json", LATER)["names"])
    assert {*stored("interface.json")["names"], *stored("interface.json", LATER)["names"]} <= set(kerneldoctor.__all__)


def test_every_released_command_keeps_its_options():
    for name, options in stored("interface.json", LATER)["options"].items():
        today = {option for parameter in root.get_command(None, name).params for option in parameter.opts}
        assert set(options.split()) <= today, name


def test_every_documented_alias_and_variable_is_still_known():
    aliases = {
        "kitchen": "comfy-kitchen ck",
        "native": "sdpa",
        "_native_cudnn": "cudnn",
        "sage": "sage2 sageattention",
        "sage_blackwell_hub": "sage3 sageattn3",
        "flash": "flash2 flash-attn",
        "_flash_3": "flash-attn-3",
        "_flash_3_hub": "flash3",
        "flash_4_hub": "flash4 flash-attn-4",
        "sage3_local": "sage3_local",
        "flash4_local": "flash4_local",
    }
    for name, words in aliases.items():
        assert [item.name for item in check(*words.split(), replay=LATER / "check.json").backends] == [name]
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "kerneldoctor").rglob("*.py"))
    variables = (
        "APP CACHE CHILD_TIMEOUT CLUSTER_TIMEOUT DEADLINE DRIVER_TIMEOUT FIND_LINKS GPU HOME INSTALL LOCK_TIMEOUT "
        "NO_INDEX SOURCES SYSFS TIMEOUT TRUST TRUST_FILE"
    )
    assert [name for name in variables.split() if f'"KERNELDOCTOR_{name}"' not in source] == []


@pytest.mark.parametrize(("name", "signature"), of_both_releases("signatures"))
def test_every_released_call_still_means_the_same(name, signature):
    released = inspect.signature(eval(f"lambda {signature[1:-1]}: None")).parameters
    today = inspect.signature(pkgutil.resolve_name(name)).parameters
    for old in released.values():
        assert today[old.name].kind == old.kind
        if old.default is Ellipsis:  # a private sentinel
            assert today[old.name].default is not old.empty
        elif old.default is not old.empty:
            assert today[old.name].default == old.default
    positional = [old.name for old in released.values() if old.kind != old.KEYWORD_ONLY]
    assert list(today)[: len(positional)] == positional
    added = [new for new in today.values() if new.name not in released]
    assert [new.name for new in added if new.default is new.empty and new.kind != new.VAR_KEYWORD] == []


@pytest.mark.parametrize(("name", "fields"), of_both_releases("fields"))
def test_each_report_keeps_its_leading_fields(name, fields):
    others = {kind.__name__: kind for kind in (ExplainReport, TrustReport, Offer, Grant, kerneldoctor.Verdict)}
    kind = {**vars(plan), **vars(report), **others}[name]
    released = tuple(fields.split())
    assert kind._fields[: len(released)] == released


@pytest.mark.torch
def test_an_applied_backend_keeps_its_attributes():
    import torch

    backend = kerneldoctor.Backend("native")
    assert (backend.name, backend.ok, backend.findings) == ("native", True, ())
    with backend.apply(torch.nn.Identity()) as applied:
        assert isinstance(applied, kerneldoctor.Report)
        assert (applied.name, applied.kernel_calls, applied.native_calls) == ("native", 0, {})
        assert all(hasattr(applied, name) for name in ("ok", "layers", "findings", "calls_by_backend", "choices"))
    assert (backend.attn_implementation, backend.rivals) == ("sdpa", ())


def test_a_finding_is_a_tuple_of_four():
    made = Finding("unknown", "note", "a message")
    assert made == ("unknown", "note", "a message", "")
    for finding in (made, *check("sage", "sage_hub", replay=STORED / "check.json").findings):
        code, severity, message, fix = finding
        assert finding._asdict() == {"code": code, "severity": severity, "message": message, "fix": fix}
        assert hash(finding) == hash((code, severity, message, fix))
        assert finding._replace(fix="another") == (code, severity, message, "another")


def test_an_error_carries_its_finding():
    raised = kerneldoctor.UsageError("bad-input", "a message", "a fix")
    assert isinstance(raised, kerneldoctor.KernelDoctorError) and isinstance(raised, ValueError)
    assert (raised.code, raised.message, raised.fix) == ("bad-input", "a message", "a fix")
    assert raised.findings == (raised.finding,) == (("bad-input", "error", "a message", "a fix"),)
