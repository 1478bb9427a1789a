import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerneldoctor.core.environment import Extension, Package
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import warning
from kerneldoctor.core.plan import Candidate, Wheel
from kerneldoctor.installer.planner import Constraints, Listing, kernel_requirements, plan
from kerneldoctor.rules.diagnosis import diagnose
from kerneldoctor.rules.status import obstacles
from tests.support.facts import WINDOWS, codes, environment


class Shelf:
    """A supply that is only data, as the planner is pure."""

    def __init__(self, *packages, findings=(), tag="py3-none-any"):
        self.packages = {
            Candidate(p.name, p.version, "index", f"{p.name.replace('-', '_')}-{p.version}-{tag}.whl", rank=1): p
            for p in packages
        }
        self.findings, self.fetched = findings, []

    def tiers(self, name):
        yield Listing([candidate for candidate in self.packages if candidate.name == name], self.findings)

    def fetch(self, candidate):
        self.fetched.append(candidate.version)
        if self.packages[candidate].build == "corrupt":
            raise KernelDoctorError("bad-wheel", "corrupt")
        return Wheel(candidate, "", "0" * 64, self.packages[candidate])


def make(env, backend, shelf):
    return plan(env, kernel_requirements(env, [backend], Constraints()), shelf, env.versions.get)


def chosen(result):
    return [f"{wheel.package.name} {wheel.package.version}" for wheel in result.wheels]


def test_only_missing_dependencies_are_added_and_they_come_first():
    shelf = Shelf(
        Package(
            "flash-attn", "2.8.3", ("torch", "einops<0.9", "numpy", "pytest; extra == 'test'", "x; os_name == 'nt'")
        ),
        *(Package("einops", version, ("flash-attn",)) for version in ("0.7", "0.8", "0.9")),
        Package("numpy", "9"),
        Package("torch", "9"),
    )
    assert chosen(make(environment("8.6", Package("numpy", "1.26")), "flash", shelf)) == [
        "einops 0.8",
        "flash-attn 2.8.3",
    ]


def test_a_candidate_that_would_move_another_package_is_passed_over():
    shelf = Shelf(
        Package("flash-attn", "2.8.3", ("einops", "numpy>=2")), Package("flash-attn", "2.8.2"), Package("einops", "1")
    )
    result = make(environment("8.6", Package("numpy", "1.26")), "flash", shelf)
    assert chosen(result) == ["flash-attn 2.8.2"]
    assert codes(result.rejected[0].reasons) == ["dependency-conflict"]


def test_names_narrow_and_order_without_a_download():
    locals_ = [
        "cu128torch2.9.0andhigher.post4",
        "cu126torch2.9.1.post6",
        "cu130torch2.9.1.post7",
        "cu128torch2.10.post8",
    ]
    shelf = Shelf(
        *(Package("sageattention", f"2.2.0+{local}") for local in locals_), Package("triton-windows", "3.5.1.post2")
    )
    result = make(environment("8.6", python=WINDOWS, triton=None), "sage", shelf)
    assert chosen(result) == ["sageattention 2.2.0+cu126torch2.9.1.post6", "triton-windows 3.5.1.post2"]
    assert len(shelf.fetched) == 2
    assert [item.reasons[0].code for item in result.rejected] == ["torch-mismatch", "cuda-mismatch"]


def test_andhigher_is_a_strict_floor():
    shelf = Shelf(Package("sageattention", "2.2.0+cu128torch2.9.0andhigher.post4"))
    assert make(environment(torch="2.9.0.dev20250801+cu128"), "sage", shelf).failed
    assert not make(environment(torch="2.12.0+cu128"), "sage", shelf).failed


def test_an_outage_is_never_no_wheel():
    shelf = Shelf(Package("sageattention", "1.0.6"), findings=[warning("source-unreachable", "down")])
    assert codes(make(environment(), "sage", shelf).findings) == ["source-unreachable"]


@pytest.mark.parametrize(
    ("transformers", "requires", "hub", "expected"),
    [
        (None, (), "2.8.0", "0.19.3"),
        (None, (), "0.36.2", "0.12.3"),
        ("4.57.6", ('kernels<=0.9; extra == "hub-kernels"',), "0.36.2", "0.12.3"),
        ("5.0.0", (), "1.33.0", "0.14.1"),
        ("5.10.4", ('kernels>=0.12,<0.13; extra == "kernels"',), "1.33.0", "0.12.3"),
        ("5.27.1", ("kernels>=0.19.1,<0.20",), "1.20.0", None),
    ],
)
def test_kernels_suits_transformers_and_the_hub_client(transformers, requires, hub, expected):
    needs = {"0.12.3": ">=0.26,<2", "0.14.1": ">=1.10", "0.19.3": ">=1.32"}
    shelf = Shelf(*(Package("kernels", version, (f"huggingface_hub{need}",)) for version, need in needs.items()))
    installed = [
        Package("huggingface-hub", hub),
        *([Package("transformers", transformers, requires)] if transformers else []),
    ]
    result = make(environment("9.0", *installed), "_flash_3_hub", shelf)
    assert chosen(result) == ([f"kernels {expected}"] if expected else [])
    assert expected or "huggingface-hub 1.20.0" in result.findings[0].message


def test_hardware_that_cannot_run_a_backend_is_an_obstacle():
    env = environment("B200")
    assert codes(obstacles(env, ["sage"])) == ["gpu-unsupported"]


FAULTS = {
    None: {},
    "corrupt": {"build": "corrupt"},
    "pin": {"requires": ("torch==2.8.0",)},
    "absent": {"requires": ("einops", "nowhere")},
    "symbols": {"extensions": (Extension("a.so", torch_symbols=1, missing_symbols=("aoti_torch_x",)),)},
    "arch": {"extensions": (Extension("a.so", gpu_code=("sm_90a",)),)},
}


@given(st.dictionaries(st.integers(0, 9), st.sampled_from(list(FAULTS))), st.integers())
def test_the_newest_sound_wheel_wins_in_any_order_and_each_better_one_has_a_reason(faults, seed):
    packages = [Package("flash-attn", f"2.{minor}.3", **FAULTS[fault]) for minor, fault in faults.items()]
    random.Random(seed).shuffle(packages)
    result = make(environment(), "flash", Shelf(*packages, Package("einops", "1")))
    best = max((minor for minor, fault in faults.items() if fault is None and minor >= 6), default=-1)
    assert chosen(result) == ([f"flash-attn 2.{best}.3"] if best > 0 else [])
    assert bool(result.failed) == (best < 0)
    assert len([item for item in result.rejected if item.reasons]) == sum(minor > best for minor in faults)


@pytest.mark.parametrize("torch", ["2.15.0+cu130", "2.16.0+cu132"])
def test_a_triton_windows_that_is_not_published(torch):
    env = environment(torch=torch, cuda="13.0", python=WINDOWS, triton=None)
    sage = Package("sageattention", "2.2.0")
    shelf = Shelf(sage, Package("triton-windows", "3.8.0.post29"))
    (finding,) = make(env, "sage", shelf).findings
    assert (finding.code, finding.command, shelf.fetched) == ("triton-missing", None, [])
    assert "triton-windows 3.9" in finding.message and "not published" in finding.message
    later = Shelf(sage, Package("triton-windows", "3.9.0.post30"))
    assert chosen(make(env, "sage", later)) == ["triton-windows 3.9.0.post30", "sageattention 2.2.0"]

    for triton in ([], [Package("triton-windows", "3.8.0.post29")]):
        report = diagnose(environment("8.6", sage, *triton, torch=torch, cuda="13.0", python=WINDOWS, triton=None))
        about = [finding for finding in report.findings if finding.code.startswith("triton-")]
        assert about and not any(finding.command for finding in about)
        assert triton or report.next[1] == "install"
