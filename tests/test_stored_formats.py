"""What 0.1.0 left on users' disks still opens and still counts, and programs written against it still run."""

import inspect
import json
import pkgutil
import shutil
import zipfile

import pytest

import kerneldoctor
from kerneldoctor import Finding, check, document, trust, undo
from kerneldoctor.api.explaining import ExplainReport, explain_file
from kerneldoctor.api.trusting import Offer, TrustReport
from kerneldoctor.core import plan, report
from kerneldoctor.core.serial import to_json
from kerneldoctor.hub import cache
from kerneldoctor.hub.trust import Grant
from kerneldoctor.installer import journal
from kerneldoctor.probe import interpreter, results
from kerneldoctor.probe.interpreter import layouts
from tests.support.envs import ON_WINDOWS, ROOT, run
from tests.support.facts import codes, paper_package
from tests.support.wheels import STANDINS
from tests.support.windows import posix_only

STORED = ROOT / "tests/fixtures/0.1.0"
written_on_linux = posix_only("the stored journals fingerprint paths with forward slashes")
SAGE = "SageAttention/sage-attention"


def stored(name):
    content = json.loads((STORED / name).read_text())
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


def unpack(name, venv):
    """A journal's paths name Python 3.11, so any other's folder becomes a link to that one."""
    own, original = venv.site.parent, venv.path / "lib/python3.11"
    if ON_WINDOWS:  # where "lib" is "Lib", so that folder lies inside its own
        (venv.site / "stored.pth").write_text("../python3.11/site-packages")
    elif own != original:
        own.rename(original)
        own.symlink_to(original)
    with zipfile.ZipFile(STORED / name) as archive:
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


def test_bench_results_still_decide_auto(light, restore):
    unpack("installed.zip", light)
    assert verdict("auto", light).name != "_native_efficient"
    restore("bench.json")
    answer = check("auto", python=light.python)
    assert answer.backends[0].name == "_native_efficient"
    (shapes,) = stored("home/bench.json")["settings"].values()
    assert_read_whole(shapes["flux"], results.timings(answer.environment))


@written_on_linux
def test_an_install_can_still_be_undone(light):
    unpack("installed.zip", light)
    assert installed_sage(light) == ("2.2.0", ["sageattention-2.2.0.dist-info"])
    record = light.path / ".kerneldoctor/1/record.json"
    written = json.loads(record.read_text())
    del written["format"]
    assert_read_whole(written, journal.read(layouts(interpreter.find(str(light.python)))[0], str(record)))
    undone = undo(python=light.python)
    assert (undone.ok, undone.removed, undone.restored) == (True, ("sageattention 2.2.0",), ("sageattention 2.0.1",))
    assert installed_sage(light) == ("2.0.1", ["sageattention-2.0.1.dist-info"])


@written_on_linux
def test_an_interrupted_install_is_still_noticed_and_taken_back(light):
    unpack("interrupted.zip", light)
    assert installed_sage(light) == ("", ["sageattention-2.2.0.dist-info"])
    assert "install-interrupted" in codes(check(python=light.python).findings)
    undone = undo(python=light.python)
    assert (undone.ok, codes(undone.findings)) == (True, ["install-interrupted"])
    assert installed_sage(light) == ("2.0.1", ["sageattention-2.0.1.dist-info"])
    assert not (light.path / ".kerneldoctor").exists()


def test_a_report_still_replays_and_explains():
    saved = stored("check.json")
    replayed = document(check("sage", "sage_hub", "native", replay=STORED / "check.json"))
    assert as_far_as(saved["environment"], json.loads(json.dumps(replayed["environment"]))) == saved["environment"]

    def summary(answer):
        return [(row["name"], row["status"], [f["code"] for f in row["findings"]]) for row in answer["backends"]]

    assert (replayed["schema"], summary(replayed)) == (1, summary(saved))
    assert "wrong-output" in codes(explain_file(STORED / "check.json").findings)


UNPICKLE = """
import json, pickle, torch, sageattention
with open({path!r}, "rb") as file:
    model = pickle.load(file)
tensors = [torch.randn(2, 5, 2, 64, dtype=torch.bfloat16) for _ in range(3)]
expected = torch._C._nn.scaled_dot_product_attention(*(x.transpose(1, 2) for x in tensors)).transpose(1, 2)
torch.testing.assert_close(model(*tensors), expected, atol=0.02, rtol=0)
print(json.dumps(sageattention.CALLS))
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


INTERFACE = stored("interface.json")


@pytest.mark.interpreter
def test_every_released_name_is_still_public():
    assert set(INTERFACE["names"]) <= set(kerneldoctor.__all__)


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_every_released_call_still_means_the_same(name):
    released = inspect.signature(eval(f"lambda {INTERFACE['signatures'][name][1:-1]}: None")).parameters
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


@pytest.mark.parametrize("name", INTERFACE["fields"])
def test_each_report_keeps_its_leading_fields(name):
    others = {kind.__name__: kind for kind in (ExplainReport, TrustReport, Offer, Grant, kerneldoctor.Verdict)}
    kind = {**vars(plan), **vars(report), **others}[name]
    released = tuple(INTERFACE["fields"][name].split())
    assert kind._fields[: len(released)] == released


@pytest.mark.torch
def test_an_applied_backend_keeps_its_attributes():
    import torch

    backend = kerneldoctor.Backend("native")
    assert (backend.name, backend.ok, backend.findings) == ("native", True, ())
    with backend.apply(torch.nn.Identity()) as applied:
        assert isinstance(applied, kerneldoctor.Report)
        assert (applied.name, applied.kernel_calls, applied.native_calls) == ("native", 0, {})
        assert all(hasattr(applied, name) for name in ("ok", "layers", "findings", "calls_by_backend"))


def test_a_finding_is_a_tuple_of_four():
    made = Finding("unknown", "note", "a message")
    assert made == ("unknown", "note", "a message", "")
    for finding in (made, *check("sage", "sage_hub", replay=STORED / "check.json").findings):
        code, severity, message, fix = finding
        assert finding._asdict() == {"code": code, "severity": severity, "message": message, "fix": fix}
        assert hash(finding) == hash((code, severity, message, fix))
        assert finding._replace(fix="another") == (code, severity, message, "another")


def test_an_error_carries_its_finding():
    error = kerneldoctor.UsageError("bad-input", "a message", "a fix")
    assert isinstance(error, kerneldoctor.KernelDoctorError) and isinstance(error, ValueError)
    assert (error.code, error.message, error.fix) == ("bad-input", "a message", "a fix")
    assert error.findings == (error.finding,) == (("bad-input", "error", "a message", "a fix"),)
