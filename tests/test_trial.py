"""`check --run` and `bench`."""

import json

import pytest

from tests.support import wheels
from tests.support.facts import paper_package

pytestmark = pytest.mark.torch
ASK = "import json, kerneldoctor; print(json.dumps(kerneldoctor.ensure_backend({}).name))"
FAULTS = """
import ctypes, os, time
def _faulty(change, kernel=sageattn):
    return lambda q, k, v, **options: (change if os.getenv("FAULTY") else torch.clone)(kernel(q, k, v, **options))
def _tail(out):
    out[:, -1] = 0
    return out
sageattn = _faulty(lambda out: out * float("nan"))
sageattn_qk_int8_pv_fp16_cuda = _faulty(torch.empty_like)
sageattn_qk_int8_pv_fp16_triton = _faulty(lambda out: ctypes.string_at(0))
sageattn_qk_int8_pv_fp8_cuda = _faulty(lambda out: time.sleep(999))
sageattn_varlen = lambda *a, sm_scale=None, _kernel=sageattn_varlen, **k: _kernel(*a, sm_scale=0.1, **k)
"""


@pytest.mark.smoke
def test_the_cpu_backends_pass(venv):
    result = venv.cli("check", "--run", "--json")
    ran = {backend["name"] for backend in result.doc["backends"] if backend["evidence"] == "ran"}
    assert (result.returncode, ran) == (0, {"native", "_native_math", "_native_flash", "flex"})


@pytest.mark.slow
def test_each_fault_is_caught_and_remembered_and_stops_no_other_backend(venv, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELDOCTOR_GPU", "sm_89")
    venv.add(wheels.sage(tmp_path, then=FAULTS), wheels.flash(tmp_path))
    result = venv.cli("check", "--run", "--json", env={"FAULTY": "1", "KERNELDOCTOR_CHILD_TIMEOUT": 20})
    backends = {backend["name"]: backend for backend in result.doc["backends"]}
    for name, says in {
        "sage": "NaN",
        "_sage_qk_int8_pv_fp16_cuda": "returned",
        "_sage_qk_int8_pv_fp16_triton": "Segmentation fault",
        "_sage_qk_int8_pv_fp8_cuda": "did not finish",
        "sage_varlen": "wrong values",
    }.items():
        finding = backends[name]["findings"][0]
        assert (backends[name]["status"], finding["code"], says in finding["message"]) == (
            "broken",
            "wrong-output",
            True,
        )
    assert (result.returncode, backends["flash"]["status"], backends["flash"]["evidence"]) == (
        1,
        "ready",
        "ran-on-assumed-gpu",
    )
    assert (backends["_native_cudnn"]["status"], backends["_native_cudnn"]["evidence"]) == ("ready", "files")

    assert venv.script(ASK.format("'sage', 'flash'")) == "flash"
    assert venv.script(ASK.format("'sage', 'flash', gpu='8.6'")) == "sage"
    assert venv.cli("check", "sage", "--run").returncode == 0
    assert venv.script(ASK.format("'sage', 'flash'")) == "sage"


@pytest.mark.slow
@pytest.mark.essential
def test_a_few_unwritten_rows_are_caught_and_another_build_is_not_blamed(venv, house):
    venv.add(wheels.sage(house.parent, then=FAULTS.replace('lambda out: out * float("nan")', "_tail")))
    result = venv.cli("check", "sage", "--run", "--json", "--gpu", "8.6", env={"FAULTY": "1"})
    assert "for some tokens" in result.doc["findings"][0]["message"]
    wheels.sage(house)
    assert venv.cli("install", "sage", "--yes", "--json", "--gpu", "8.6").status == {"sage": "ready"}


def test_a_missing_compiler_is_not_held_against_the_build(venv, tmp_path):
    venv.add(wheels.sage(tmp_path, then="def sageattn(*a, **k): raise RuntimeError('Failed to find C compiler')"))
    assert venv.cli("check", "sage", "--run", "--json", "--gpu", "8.6").codes == ["triton-toolchain"]
    assert venv.cli("check", "sage", "--gpu", "8.6").returncode == 0


@pytest.mark.slow
def test_auto_follows_bench_until_torch_or_the_gpu_changes(venv, tmp_path):
    result = venv.cli("bench", "--repeats", "3", "--shape", "sdxl", "--shape", "1,77,2,64", "--json")
    rows = {(row["backend"], row["shape"]): row for row in result.doc["results"]}
    assert (result.returncode, len(rows), rows["native", "sdxl"]["speedup"]) == (0, 8, 1)
    assert (rows["flex", "sdxl"]["dims"], rows["flex", "1x77x2x64"]["dims"]) == ([1, 512, 4, 64], [1, 77, 2, 64])
    assert all(row["median_ms"] > 0 < row["error"] < 0.02 for row in rows.values())
    assert venv.script(ASK.format("")) == result.doc["auto"]

    # Which backend is fastest here is not for a test to say, so the stored times are given a clear winner.
    store = tmp_path / "kd-home/bench.json"
    stored = json.loads(store.read_text())
    for row in (row for shapes in stored["settings"].values() for rows in shapes.values() for row in rows):
        row.update(median_ms=1.0 if row["backend"] == "_native_math" else 2.0, spread_ms=0.1)
    store.write_text(json.dumps(stored))
    assert venv.script(ASK.format("")) == "_native_math"
    assert venv.script(ASK.format("gpu='T4'")) == "native"
    paper_package(venv.site, "torch", "2.15.0")
    (venv.site / "torch").mkdir()
    (venv.site / "torch/__init__.py").touch()
    (venv.site / "torch/version.py").write_text("__version__ = '2.15.0+cu130'\ncuda = '13.0'")
    assert venv.script(ASK.format("")) == "native"


@pytest.mark.slow
@pytest.mark.smoke
@pytest.mark.essential
def test_bench_prints_bars_and_labels_an_assumed_gpu(venv, tmp_path):
    venv.add(wheels.sage(tmp_path))
    text = venv.cli("bench", "sage", "--repeats", "3", "--gpu", "8.6").stdout
    assert "assumed sm_86, " in text.splitlines()[0]
    assert all(part in text for part in ("shrunk for the CPU", " inexact", "1.00x #", "_native_cudnn was not run"))
    assert "best starts from " in text and "sage (8-bit) " in text

    store = tmp_path / "kd-home/bench.json"
    stored = json.loads(store.read_text())
    for winner in ("native", "sage"):
        for row in (row for shapes in stored["settings"].values() for rows in shapes.values() for row in rows):
            row.update(median_ms=1.0 if row["backend"] == winner else 2.0, spread_ms=0.1)
        store.write_text(json.dumps(stored))
        assert venv.script(ASK.format("'best', gpu='8.6'")) == venv.cli("check", "--gpu", "8.6", "--json").doc["best"]
        assert venv.script(ASK.format("'best', gpu='8.6'")) == winner


@pytest.mark.torch
def test_a_bench_that_fails_ends_by_saying_so(venv):
    result = venv.cli("bench", "sparse", "--repeats", "3", "--shape", "1,64,2,64")
    assert result.returncode == 1 and "was not timed" in result.stdout.partition("best starts from")[2]
