import json
from pathlib import Path

import pytest

from kerneldoctor import catalogue, check
from kerneldoctor.core.environment import Extension, Gpu, Hardware, Libraries, Package
from kerneldoctor.core.report import Timing, document
from kerneldoctor.rules import best, fixes, ranking
from kerneldoctor.rules.addons import declares
from kerneldoctor.rules.diagnosis import diagnose
from kerneldoctor.rules.hardware import code_runs
from kerneldoctor.rules.machine import cudnn_findings
from kerneldoctor.rules.status import verdict
from kerneldoctor.rules.triton import requirement as triton_requirement
from tests.support.facts import LINUX, WINDOWS, codes, environment


def sage(*extensions, marks=(), version="2.2.0"):
    built = tuple(Extension(f"sageattention/{name}.so", gpu_code=code) for name, *code in map(str.split, extensions))
    return Package(
        "sageattention", version, extensions=tuple(e._replace(gpu_code=tuple(e.gpu_code)) for e in built), marks=marks
    )


@pytest.mark.parametrize(
    ("code", "arch", "answer"),
    [
        ("sm_80", "sm_89", "yes"),
        ("sm_86", "sm_80", "no"),
        ("sm_80", "sm_90", "no"),
        ("compute_80", "sm_120", "yes"),
        ("compute_90a", "sm_100", "no"),
        ("sm_100a", "sm_103", "no"),
        ("sm_100f", "sm_103", "yes"),
        ("compute_100f", "sm_120", "no"),
        ("sm_80", "sm_87", "unknown"),
        ("gfx942", "gfx90a", "no"),
        ("sm_80", "gfx942", "no"),
        ("something", "sm_80", "unknown"),
    ],
)
def test_which_code_runs_where(code, arch, answer):
    assert code_runs([code], Gpu(arch, arch)) == answer


@pytest.mark.parametrize(
    ("gpu", "package", "backend", "expected"),
    [
        ("8.6", sage("_fused sm_86", "_qattn_sm80 sm_86", "_qattn_sm90 sm_90a"), "sage", []),
        ("8.9", sage("_fused sm_80", "_qattn_sm80 sm_80", "_qattn_sm89 sm_90a sm_120"), "sage", ["arch-missing"]),
        ("8.9", sage("_fused sm_80", "_qattn_sm80 sm_80", "_qattn_sm89 sm_120"), "_sage_qk_int8_pv_fp16_cuda", []),
        ("8.9", sage("_qattn_sm89 sm_86"), "sage", ["arch-missing"]),  # it loads, with FP8 stubbed out
        ("8.9", sage("_qattn_sm80 sm_86"), "sage", ["arch-missing"]),
        ("9.0", sage(marks=("hopper-fake-op",)), "sage", ["known-bad-build"]),
        ("9.0", sage(marks=("hopper-fake-op",)), "_sage_qk_int8_pv_fp16_cuda", []),
        ("8.6", sage(marks=("hopper-fake-op",)), "sage", []),
        ("12.1", sage(marks=("dispatches-sm80", "dispatches-sm90", "dispatches-sm120")), "sage", ["arch-missing"]),
        ("8.6", sage(version="1.0.6"), "sage", ["package-too-old"]),
        ("8.6", sage(version="2.1.1.dev0"), "sage", ["package-too-old"]),
        ("8.6", sage(version="2.1.1+cu128"), "sage", []),
    ],
)
def test_builds(gpu, package, backend, expected):
    judged = verdict(environment(gpu, package), backend)
    assert (codes(judged.findings, "error"), judged.status) == (expected, "broken" if expected else "ready")


def test_sage_on_ada_needs_cuda_12_8_only_where_the_build_has_no_fallback():
    def errors(marks, cuda):
        return codes(verdict(environment("8.9", sage(marks=marks), cuda=cuda), "sage").findings, "error")

    assert errors(("always-2++",), "12.6") == ["known-bad-build"]
    assert errors(("always-2++",), "12.8") == errors((), "12.6") == []
    assert errors((), "12.1") == ["cuda-mismatch"]


def test_ptx_does_not_count_when_the_driver_cannot_compile_it():
    env = environment("12.0", sage("_fused compute_80"))
    old_driver = env._replace(hardware=env.hardware._replace(driver_cuda="12.4"))
    assert [verdict(e, "sage").status for e in (env, old_driver)] == ["ready", "broken"]
    assert codes(diagnose(old_driver).findings).count("driver-too-old") == 1


def test_unknown_does_not_block():
    unreadable = Package("sageattention", "2.2.0", extensions=(Extension("a.so", "odd", missing_symbols=None),))
    judged = verdict(environment("8.6", unreadable), "sage")
    assert (judged.status, codes(judged.findings)) == ("ready", ["unknown"])


def test_a_backend_from_a_later_diffusers_is_listed_with_what_is_unknown():
    env = environment()
    env = env._replace(dispatcher=env.dispatcher._replace(names=(*env.dispatcher.names, "shiny")))
    last = diagnose(env).backends[-1]
    assert (last.name, codes(last.findings)) == ("shiny", ["unknown"])


def test_one_cause_is_said_once_and_first():
    report = diagnose(environment("8.9", torch="2.9.1+cpu", cuda=None))
    assert not report.ok
    assert codes(report.findings).count("torch-cpu-only") == 1
    assert report.findings[0].fix.endswith("'torch==2.9.*' --index-url https://download.pytorch.org/whl/cu126")


def test_the_torch_that_is_advised_fits_gpu_and_driver():
    def advised(gpu, torch, driver):
        env = environment(gpu, torch=torch)
        return fixes.another_torch(env._replace(hardware=env.hardware._replace(driver_cuda=driver))).split()[-3::2]

    assert advised("12.0", "2.6.0", "12.9") == ["'torch==2.11.*'", "https://download.pytorch.org/whl/cu128"]
    assert advised("8.6", "2.14.1", "12.4") == ["'torch==2.14.*'", "https://download.pytorch.org/whl/cu126"]
    assert advised("8.6", "2.14.1", "11.4") == ["'torch==2.7.*'", "https://download.pytorch.org/whl/cu118"]


@pytest.mark.parametrize(
    ("python", "expected"),
    [
        (LINUX, "/env/bin/python -m pip install 'a>=1'"),
        (LINUX._replace(installer="uv"), "uv pip install --python /env/bin/python 'a>=1'"),
        (WINDOWS._replace(installer="embedded"), r'C:\"My Apps\python.exe" -s -m pip install "a>=1"'),
        (WINDOWS._replace(shell="powershell"), r'C:\"My Apps\python.exe" -m pip install "a>=1"'),
    ],
)
def test_fixes_are_spelled_for_the_shell_and_installer(python, expected):
    assert fixes.pip(environment(python=python), "install", "a>=1") == expected


@pytest.mark.parametrize(
    ("env", "code", "text"),
    [
        (environment("8.6", sage(), python=WINDOWS, triton=None), "triton-missing", "triton-windows>=3.5,<3.6"),
        (environment("7.5", sage(), python=WINDOWS), "triton-mismatch", "triton<3.3"),
        (
            environment(libraries=Libraries(python_headers=False), python=WINDOWS),
            "triton-toolchain",
            "include and libs",
        ),
        (environment("12.1", libraries=Libraries(ptxas_cuda="12.8")), "triton-toolchain", "TRITON_PTXAS_PATH"),
        (environment(libraries=Libraries(msvc_runtime="14.29"), python=WINDOWS), "runtime-too-old", "Redistributable"),
        (environment("8.6", Package("torchvision", "0.23.0")), "torch-mismatch", "torchvision==0.24.*"),
        (environment("8.6", torch="2.3.1", triton=None), "torch-too-old", "torch==2.14.*"),
        (environment("gfx942"), "wrong-vendor", "rocm6.4"),
        (environment("6.1"), "torch-lacks-arch", "cu126"),
        (environment(variables={"DIFFUSERS_ATTN_BACKEND": "SAGE"}), "import-failed", "unset DIFFUSERS_ATTN_BACKEND"),
        (environment(variables={"DIFFUSERS_ATTN_BACKEND": "sage"}), "package-missing", "unset"),
        (environment(variables={"DIFFUSERS_ATTN_BACKEND": "flash_hub"}), "package-missing", "unset"),
        (environment("8.6", Package("xfuser", "0.9", ("diffusers>=0.50",))), "dependency-conflict", "diffusers>=0.50"),
        (
            environment("8.6", Package("kernels", "0.15.2"), Package("transformers", "5.8.1")),
            "dependency-conflict",
            "<0.15",
        ),
    ],
)
def test_causes_and_their_fixes(env, code, text):
    first = diagnose(env, ["sage"] if "sageattention" in env.packages else ()).findings[0]
    assert (first.code, first.severity != "note") == (code, True)
    assert text in first.fix


def timings(**medians):
    return [Timing(name, "flux", (), "bfloat16", median, 0.1, 0.001) for name, median in medians.items()]


@pytest.mark.parametrize(
    ("gpu", "measured", "chosen"),
    [
        ("8.6", [], "_native_cudnn"),
        ("7.5", [], "native"),
        ("9.0", [], "native"),  # cuDNN was measured slower there
        ("gfx942", [], "native"),
        (None, timings(native=3.0, _native_flash=2.0, flex=2.5), "_native_flash"),
        (None, timings(native=3.0, _native_flash=2.95), "native"),  # within the noise
        ("8.6", timings(native=2.0, _native_cudnn=3.0), "native"),
        ("8.6", timings(native=3.0, _native_cudnn=2.0, sage=1.0), "_native_cudnn"),  # not exact
        ("8.6", timings(native=3.0, _native_cudnn=2.0, flash=1.0), "_native_cudnn"),  # no longer installed
    ],
)
def test_auto(gpu, measured, chosen):
    assert best.auto(environment(gpu, sage()), measured) == chosen


@pytest.mark.parametrize(
    ("gpu", "measured", "chosen", "exact"),
    [
        ("8.6", timings(native=3.0, _native_cudnn=2.0, sage=1.0), "sage", None),
        ("8.6", timings(native=3.0, _native_cudnn=2.0, sage=2.05), "sage", None),  # within the noise
        ("8.6", timings(native=3.0, _native_cudnn=2.0, sage=2.5), "_native_cudnn", "_native_cudnn"),
        ("8.6", timings(native=2.0, _native_cudnn=3.0, sage=2.5), "native", "native"),
        ("8.6", timings(native=3.0, _native_cudnn=2.0), "sage", None),  # it was not timed
        ("8.6", timings(native=3.0, flash=1.0, flex=1.0, sage=2.0), "sage", None),  # gone; fast only when compiled
    ],
)
def test_the_winner_of_a_bench_is_best(gpu, measured, chosen, exact):
    env = environment(gpu, sage())._replace(bench=ranking.by_shape(measured))
    assert best.current(env).backend == chosen
    assert getattr(best.measured(env, "sage", exact=True), "backend", None) == exact


def test_every_ready_family_competes_but_none_that_is_4_bit():
    names = ranking.candidates(environment("9.0", sage()))
    assert {"sage", "kitchen", "_native_cudnn", "_flash_3_hub", "xformers"} <= set(names)
    assert not {"native", "_native_math", "flex", "sage_varlen", "sage_blackwell_hub", "sage3_local"} & set(names)
    assert not {"sage", "kitchen"} & set(ranking.candidates(environment("9.0", sage()), exact=True))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_report_replays(tmp_path, encoding):
    env = environment("9.0", sage("_fused sm_90a", marks=("hopper-fake-op",)))
    env = env._replace(hardware=Hardware((*env.hardware.gpus, Gpu("T4", "sm_75")), "580.1", "13.0"))
    saved = tmp_path / "report.json"
    saved.write_text(f"```json\n{json.dumps(document(diagnose(env)))}\n```", encoding=encoding)
    assert check(replay=saved) == diagnose(env)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"schema": 2, "environment": {}}', '{"schema": 1, "environment": {"python": 3}}']
)
def test_a_file_that_is_no_report_is_refused(tmp_path, text):
    Path(tmp_path, "report.json").write_text(text)
    with pytest.raises(ValueError, match="not the output of" if text else "is empty"):
        check(replay=tmp_path / "report.json")


def test_the_report_of_a_real_h100_replays_to_the_same_verdicts():
    saved = Path(__file__).parent / "fixtures/h100.json"  # with sageattention built from its v2.2.0 tag
    expected = [(backend["name"], backend["status"]) for backend in json.loads(saved.read_text())["backends"]]
    replayed = [backend[:2] for backend in check(replay=saved).backends]
    for later in [
        ("kitchen", "missing"),
        ("sparse", "missing"),
        ("sage3_local", "unsupported"),
        ("flash4_local", "missing"),
    ]:
        replayed.remove(later)  # 0.1.0, which wrote the report, had no such backend
    assert replayed == expected
    assert codes(check("sage", replay=saved).findings) == ["known-bad-build"]
    assert check("sage3", replay=saved, gpu="RTX 5090").backends[0].status == "untrusted"


def test_the_catalogue_is_consistent():
    backends = catalogue.backends()
    assert len(catalogue.builtin_dispatcher().names) == 30
    legacy = [spec.legacy for spec in catalogue.packages().values() if spec.legacy]
    assert {spec.hardware for spec in (*backends.values(), *legacy)} == set(catalogue.hardware())
    assert {spec.package for spec in backends.values()} - {None} == set(catalogue.packages())
    assert {name for names in catalogue.aliases().values() for name in names} <= set(backends)
    assert {bad.mark for bad in catalogue.bad_builds()} <= {mark.name for mark in catalogue.marks()}
    tables = (catalogue.hardware().values(), catalogue.packages().values(), catalogue.sources(), catalogue.marks())
    assert all(entry.source for table in tables for entry in table)


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("nvidia-cudnn-cu12 (==9.1.0.70)", ["cudnn-mismatch"]),
        ('NVIDIA_cudnn_cu12 == 9.1.0.70 ; platform_system == "Linux"', ["cudnn-mismatch"]),
        ('nvidia-cudnn-cu12==9.1.0.70; platform_machine == "aarch64"', []),
    ],
)
def test_torchs_pin_of_cudnn_counts_however_it_is_written(line, found):
    env = environment("8.6", Package("torch", "2.9.1", (line,)), libraries=Libraries(cudnn="8.9.2"))
    assert codes(cudnn_findings(env)) == found


def test_only_the_pins_for_this_machine_count():
    lines = ('triton==3.3.0; platform_machine == "aarch64"', 'Triton (== 3.5.1); platform_machine == "x86_64"')
    vision = Package("torchvision", "0.24.1", ('torch==2.8.0; os_name == "nt"', 'torch (==2.9.1); os_name != "nt"'))
    env = environment("8.6", Package("torch", "2.9.1", lines))
    assert (triton_requirement(env), declares(env, vision, env.torch)) == ("triton==3.5.1", True)
