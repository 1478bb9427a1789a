"""Following `next` from `check`, with only --yes added, ends at health or at what only the user can do."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerneldoctor import catalogue
from kerneldoctor.catalogue.names import backend_name
from kerneldoctor.core.environment import App, Extension, Package
from kerneldoctor.core.versions import channel, minor
from kerneldoctor.rules import apps, steps
from kerneldoctor.rules.diagnosis import diagnose
from kerneldoctor.rules.status import verdict
from tests.support import broken
from tests.support.envs import cli
from tests.support.facts import LINUX, WINDOWS, environment

SAGE, FLASH, XFORMERS = {"sageattention": "2.2.0"}, {"flash-attn": "2.8.3"}, {"xformers": "0.0.35"}
OLD_SAGE = {"sageattention": "2.1.1"}
# Each with the kernel packages that it ends with, and the fault that is left for the user.
CASES = [
    (broken.stale_sage_with_a_wheel, SAGE, None),
    (broken.stale_sage_with_no_wheel, {}, None),
    (broken.stale_sage_with_only_kitchen, {"comfy-kitchen": "0.2.44"}, None),
    (broken.stale_sage_whose_replacement_is_stale_too, {}, None),
    (broken.stale_sage_whose_replacement_crashes, {}, None),
    (broken.stale_sage_whose_replacement_is_cut_short, {}, None),
    (broken.sage_for_another_gpu, SAGE, None),
    (broken.sage_for_another_cuda, SAGE, None),
    (broken.sage_1_under_diffusers, SAGE, None),
    (broken.sage_1_under_diffusers_with_no_later_wheel, {}, None),
    (broken.sage_that_lost_a_file, SAGE, None),
    (broken.sage_whose_folder_is_gone, {}, None),
    (broken.sage_without_its_dependency, SAGE, None),
    (broken.sage_whose_dependency_has_no_wheel, SAGE, None),
    (broken.sage_whose_dependency_is_too_old, SAGE, "dependency-conflict"),
    (broken.sage_pinned_to_another_torch, SAGE, None),
    (broken.sage_hidden_by_a_file, SAGE, "package-clash"),
    (broken.stale_sage_from_conda, OLD_SAGE, "torch-mismatch"),
    (broken.stale_xformers_with_a_wheel, XFORMERS, None),
    (broken.stale_xformers_with_no_wheel, {}, None),
    (broken.stale_xformers_and_a_better_kernel, SAGE, None),
    (broken.stale_flash_with_a_wheel, FLASH, None),
    (broken.stale_flash_with_no_wheel, {}, None),
    (broken.three_stale_kernels_and_one_wheel, SAGE, None),
    (broken.kernels_too_new_for_transformers, {}, None),
    (broken.an_install_that_was_killed, SAGE, None),
    (broken.a_misspelt_variable, {}, "import-failed"),
    (broken.a_misspelt_variable_and_a_stale_sage, SAGE, "import-failed"),
    (broken.a_gpu_that_torch_has_no_code_for, OLD_SAGE, "torch-lacks-arch"),
    (broken.stale_xformers_and_a_source_that_is_down, {}, None),
    (broken.stale_sage_and_a_source_that_is_down, OLD_SAGE, "torch-mismatch"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("damage", "kernels", "left"), CASES, ids=[case[0].__name__ for case in CASES])
def test_it_ends_within_three_steps(light, house, tmp_path, closed_port, damage, kernels, left):
    variables = damage(broken.Place(light, house, tmp_path / "old", closed_port)) or {}

    def torch():
        return {path: path.read_bytes() for path in (tmp_path / "base").rglob("*") if path.is_file()}

    before, taken = torch(), []
    result = light.cli("check", "--json", env=variables)
    assert any(finding["severity"] != "note" for finding in result.doc["findings"]) or result.next
    while result.next:
        assert result.next not in taken and len(taken) < 3, (taken, result.next)
        taken.append(result.next)
        result = cli(*result.next, "--yes", "--json", env=variables)
    end = light.cli("check", "--json", env=variables)
    versions = end.doc["environment"]["versions"]
    assert {name: versions[name] for name in catalogue.packages() if name in versions} == kernels
    faults = [finding for finding in end.doc["findings"] if finding["severity"] == "error"]
    assert (end.returncode, faults[0]["code"] if faults else None) == (int(bool(left)), left)
    is_down = closed_port in variables.values()  # then the step is worth trying again
    assert bool(end.next) == is_down
    for fault in () if is_down else faults:
        assert fault["fix"] and "kerneldoctor" not in (fault["command"] or ()), fault
    assert torch() == before and not list(light.site.glob("torch*"))


BINARIES = [
    (),
    (Extension("kernel.so", torch_symbols=9, missing_symbols=("_ZN3c104goneEv",)),),
    (Extension("kernel.so", libraries=("libcudart.so.12",), gpu_code=("sm_80",)),),
]
RELEASES = {
    "sageattention": ["1.0.6", "2.2.0"],
    "flash-attn": ["2.5.0", "2.8.3"],
    "xformers": ["0.0.28", "0.0.33"],
    "comfy-kitchen": ["0.2.1", "0.2.44"],
    "kernels": ["0.9.0", "0.14.1", "0.19.3"],
    "transformers": ["4.57.0", "5.17.0"],
}
TORCHES = [
    ("2.4.1", "11.8"),
    ("2.6.0", "12.4"),
    ("2.9.1", "12.6"),
    ("2.9.1", "12.8"),
    ("2.14.1", "13.0"),
    ("2.9.1", None),
]
GPUS = [
    "3.7",
    "5.2",
    "6.1",
    "7.0",
    "7.5",
    "8.0",
    "8.6",
    "8.9",
    "9.0",
    "10.0",
    "12.0",
    "12.1",
    "gfx942",
    "gfx1100",
    None,
]


@st.composite
def environments(draw):
    packages = []
    for name in draw(st.sets(st.sampled_from(sorted(RELEASES)), max_size=4)):
        binaries = () if name in ("kernels", "transformers") else draw(st.sampled_from(BINARIES))
        packages.append(Package(name, draw(st.sampled_from(RELEASES[name])), location="/site", extensions=binaries))
    torch, cuda = draw(st.sampled_from(TORCHES))
    env = environment(
        draw(st.sampled_from(GPUS)),
        *sorted(packages),
        torch=f"{torch}+{channel(cuda)}",
        cuda=cuda,
        python=draw(st.sampled_from([LINUX, WINDOWS])),
        triton=draw(st.sampled_from(["3.5.1", None])),
        passed_over=tuple(sorted(draw(st.sets(st.sampled_from(["sage", "kitchen", "flash", "xformers"]))))),
    )
    driver, driver_cuda = draw(
        st.sampled_from([(None, None), ("470.82", "11.4"), ("550.54", "12.4"), ("580.95", "13.0")])
    )
    env = env._replace(
        hardware=env.hardware._replace(driver=driver, driver_cuda=driver_cuda),
        torch=env.torch._replace(conda=draw(st.booleans())),
    )
    if draw(st.booleans()):  # `fix` has just failed
        env = env._replace(passed_over=(*env.passed_over, *steps.unfixed(env)))
    return apps.with_app(env, App(draw(st.sampled_from(sorted(catalogue.apps())))))


def assert_it_changes_something(env, argv):
    if argv[0] == "kerneldoctor":
        verb, *rest = argv[1:]
        if verb == "fix":
            assert any(repair.key(env) not in env.passed_over for repair in steps.repairs(env))
        if verb == "install" and rest and not rest[0].startswith("-") and "--upgrade" not in rest:
            name = backend_name(rest[0], env.dispatcher.names, packages=True)
            assert name not in env.passed_over
            assert verdict(env, name).status not in ("ready", "unsupported")
        return
    about_torch = [word for word in argv if word == "torch" or word.startswith(("torch=", "torch>"))]
    if about_torch:
        assert "uninstall" not in argv and not env.torch.conda
        same_release = about_torch[0].startswith(f"torch=={minor(env.torch.version)}.")
        assert not (same_release and argv[-1].endswith(f"/{channel(env.torch.cuda)}"))


@given(environments(), st.sampled_from([(), ("sage",), ("flash",), ("xformers",), ("kitchen",), ("_flash_3_hub",)]))
def test_no_fix_leaves_things_as_they_are(env, names):
    report = diagnose(env, names)
    for finding in report.findings:
        assert not any(words in finding.fix for words in ("that package", "the caller", "another backend"))
        if finding.command:
            assert_it_changes_something(env, finding.command)
    if report.next:
        assert_it_changes_something(env, report.next)
        word = report.next[2] if len(report.next) > 2 else "-"
        if not word.startswith("-") and not names:
            assert apps.can_call(env, backend_name(word, env.dispatcher.names, packages=True))


@pytest.mark.parametrize("houses", [(), ("--find-links", ".")])
def test_no_command_is_offered_that_has_nowhere_to_look(light, houses):
    result = light.cli("install", "sage", "--no-index", *houses, "--json")
    (offer,) = [finding for finding in result.doc["findings"] if finding["message"].startswith("kitchen")]
    assert (offer["command"], "--find-links" in offer["fix"]) == (None, True)
    assert "kitchen" not in result.next
