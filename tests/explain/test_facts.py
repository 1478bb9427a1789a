"""Environment dumps become the facts that the rules take."""

import json
import textwrap

import pytest

from kerneldoctor import catalogue
from kerneldoctor.api.explaining import explain
from kerneldoctor.core.environment import Environment, Extension, Gpu, Hardware, Package, Python, Torch
from kerneldoctor.core.errors import UsageError
from kerneldoctor.core.report import document
from kerneldoctor.rules.diagnosis import diagnose
from tests.explain import samples


def facts(text):
    return explain(text).environment


def test_collect_env():
    env = facts(samples.COLLECT_ENV)
    assert env.python[1:5] == ("3.12.3", "linux", "x86_64", "2.39")
    assert (env.torch.version, env.torch.cuda, env.torch.hip) == ("2.9.1+cu128", "12.8", None)
    assert [gpu.arch for gpu in env.hardware.gpus] == ["sm_89", "sm_75"]
    assert env.hardware.driver == "570.86.10"
    assert (env.versions["triton"], env.versions["xformers"]) == ("3.5.1", "0.0.33.post2")


def test_diffusers_env():
    env = facts(samples.DIFFUSERS_ENV)
    assert env.versions == {"diffusers": "0.40.0", "torch": "2.10.0+cu130", "huggingface-hub": "1.23.0"}
    assert (env.gpu.arch, env.python.glibc) == ("sm_86", "2.35")


def test_xformers_info_keeps_the_build_apart_from_the_machine():
    env = facts(samples.XFORMERS_INFO)
    assert (env.torch.version, env.python.version, env.gpu.arch) == ("2.9.1+cu128", None, "sm_86")


def test_nvidia_smi_gives_the_drivers_cuda_and_not_torchs():
    env = facts(samples.NVIDIA_SMI + "torch==2.6.0")
    assert env.hardware[:3] == ((Gpu("H100", "sm_90"),), "550.54.15", "12.4")
    assert (env.torch.cuda, env.torch.cpu_only) == (None, False)


def test_comfyui_gets_commands_for_its_embedded_python():
    report = explain(samples.COMFY_LOG + "ModuleNotFoundError: No module named 'triton'")
    assert report.environment.gpu.arch == "sm_120"
    expected = r'D:\ComfyUI\python_embeded\python.exe -s -m pip install --no-deps "triton-windows>=3.5,<3.6"'
    assert report.findings[0].fix == expected


@pytest.mark.parametrize(
    "text",
    [
        samples.PIP_LIST,
        "flash-attn==2.8.3",
        "- **Flash Attention**: v2.8.3",
        "| flash_attn | 2.8.3 |",
        '{"packages": {"flash-attn": "2.8.3"}}',
        "packages: einops 0.8.1, flash-attn 2.8.3",
        "Name: flash_attn\nVersion: 2.8.3",
        "flash_attn @ file:///w/flash_attn-2.8.3-cp312-cp312-linux_x86_64.whl",
        "flash_attn==2.6.3\nSuccessfully installed einops-0.8.1 flash-attn-2.8.3",
        " - flash-attn==2.6.3\n + flash-attn==2.8.3",
    ],
)
def test_each_spelling_of_a_version(text):
    assert facts(text).versions["flash-attn"] == "2.8.3"


def test_a_version_that_is_only_asked_for_is_no_fact():
    assert facts("pip install sageattention==2.2.0\nCollecting torch==2.6.0").versions == {}


def test_a_dump_alone_names_what_the_rules_find():
    report = explain(samples.COMFY_LOG.replace("+cu130", "+cpu"))
    assert [finding.code for finding in report.findings] == ["torch-cpu-only"]
    assert "whl/cu128" in report.findings[0].fix


def test_an_assumed_gpu_decides():
    text = f"{samples.NO_IMAGE}\ntorch: 2.6.0+cu124"
    assert explain(text, gpu="RTX 5090").findings[0].code == "torch-lacks-arch"
    assert explain(text, gpu="sm_86").findings[0].code == "arch-missing"


HEALTHY = Environment(
    Python(version="3.12.3", os="linux"),
    Hardware((Gpu("L4", "sm_89"),)),
    Torch("2.9.1", "12.8"),
    catalogue.builtin_dispatcher(),
)
FLASH = Package("flash-attn", "2.8.3", extensions=(Extension("fa.so", missing_symbols=(samples.NO_STRING,)),))
BROKEN = HEALTHY._replace(packages={"flash-attn": FLASH})


@pytest.mark.parametrize("named", [(), ("flash",)])
@pytest.mark.parametrize(
    "paste",
    [
        lambda text: text,
        lambda text: text.encode("utf-16"),
        lambda text: f"It fails {{here}}:\n```json\n{text}\n```\nThanks!",
        lambda text: textwrap.indent(text, "> "),
        lambda text: json.dumps(json.loads(text), sort_keys=True),
        lambda text: "\n".join(line[at : at + 60] for line in text.split("\n") for at in range(0, len(line), 60)),
    ],
)
def test_a_saved_check_replays_exactly(paste, named):
    check = diagnose(BROKEN, named)
    report = explain(paste(json.dumps(document(check), indent=2)))
    assert report == (True, check.findings, BROKEN)
    assert report.next == check.next == ("kerneldoctor", "fix")


def test_a_healthy_saved_check_names_no_cause_whatever_its_notes_say():
    assert not explain(json.dumps(document(diagnose(HEALTHY)))).ok


def test_explains_own_document_stays_partial():
    assert not explain(json.dumps(document(explain("gpu: L4")))).ok


def test_a_damaged_saved_check_is_refused_by_its_field():
    saved = document(diagnose(BROKEN))
    saved["environment"]["torch"]["version"] = 2.9
    with pytest.raises(UsageError, match=r"environment\.torch\.version"):
        explain(json.dumps(saved))


def test_a_saved_check_that_was_cut_short_is_refused():
    with pytest.raises(UsageError, match="cut short"):
        explain(json.dumps(document(diagnose(BROKEN)))[:-40])


@pytest.mark.parametrize(
    "env", [BROKEN._replace(packages={"xformers": FLASH}), BROKEN._replace(torch=Torch("9" * 5000))]
)
def test_a_saved_check_that_no_probe_wrote_is_refused(env):
    with pytest.raises(UsageError, match="damaged"):
        explain(json.dumps(document(diagnose(HEALTHY)._replace(environment=env))))
