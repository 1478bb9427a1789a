import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerneldoctor import catalogue
from kerneldoctor.catalogue.names import assumed_hardware, backend_name
from kerneldoctor.installer.candidates import Claims, claims, parse_name

NAMES = catalogue.builtin_dispatcher().names


@pytest.mark.parametrize(
    ("local", "expected"),
    [
        ("cu12torch2.6cxx11abiFALSE", Claims(("2.6",), cuda="12", cxx11_abi=False)),
        ("cu126torch2.11", Claims(("2.11",), cuda="12.6")),
        ("torch2.12cu132", Claims(("2.12",), cuda="13.2")),
        ("cu.13.0.torch.2.9", Claims(("2.9",), cuda="13.0")),
        ("cu12.9torch2.11.0cxx11abiTRUE", Claims(("2.11.0",), cuda="12.9", cxx11_abi=True)),
        ("cu130.torch29", Claims(("2.9",), cuda="13.0")),
        ("cu128torch211", Claims(("2.11", "2.1.1"), cuda="12.8")),
        ("cu128torch291", Claims(("2.9.1", "2.91"), cuda="12.8")),
        ("20261102.cu130torch2120cxx11abitrue.12ab34", Claims(("2.12.0",), cuda="13.0", cxx11_abi=True)),
        ("cu130torch2.11.0andhigher.post7", Claims(("2.11.0",), True, "13.0", rebuild=7)),
        ("cu126torch2.12git0123abc", Claims(("2.12",), cuda="12.6")),
        ("d20261201cu132torch2.13.0cxx11abi1", Claims(("2.13.0",), cuda="13.2", cxx11_abi=True)),
        ("rocm7.1torch2.10", Claims(("2.10",), rocm="7.1")),
        ("0a1b2c3d.d20261010", Claims()),
    ],
)
def test_grammars(local, expected):
    name = parse_name(f"kernel-1.0+{local}-cp312-cp312-linux_x86_64.whl")
    assert claims(str(name.version)) == expected


@given(
    st.sampled_from(["cu{c}{m}torch2.{t}", "torch2.{t}cu{c}{m}", "cu.{c}.{m}.torch.2.{t}", "cu{c}{m}.torch2{t}"]),
    st.integers(11, 13),
    st.integers(0, 9),
    st.integers(2, 19),
    st.sampled_from(["", "d20260101", "20260101."]),
    st.sampled_from(["", "cxx11abitrue", ".post3", "git12345ab"]),
)
def test_any_combination_reads_back(grammar, major, minor, torch, before, after):
    said = claims(f"1.0+{before}{grammar.format(c=major, m=minor, t=torch)}{after}")
    assert (said.torch[0], said.cuda) == (f"2.{torch}", f"{major}.{minor}")


@given(st.text(alphabet="abcp0123.-_+/\\!whlnoey ", max_size=30))
def test_a_name_that_parses_is_a_plain_file_name(text):
    for filename in (text, f"{text}-1.0-py3-none-any.whl", f"a-{text}-py3-none-any.whl", f"a-1-py3-none-{text}.whl"):
        if name := parse_name(filename):
            assert not set(filename) & set("/\\ ")
            assert claims(str(name.version)).rebuild >= 0


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("SAGE", "sage"),
        ("flash-attn", "flash"),
        ("flash3", "_flash_3_hub"),
        ("Flash-Varlen", "flash_varlen"),
        ("native-cudnn", "_native_cudnn"),
        ("sdpa", "native"),
        ("aiter", "aiter_fa2_hub"),
    ],
)
def test_aliases(typed, name):
    assert backend_name(typed, NAMES) == name


def test_aliases_follow_the_installed_diffusers():
    assert backend_name("aiter", ["aiter"]) == "aiter"
    assert backend_name("flash3", ["_flash_3"]) == "_flash_3"
    with pytest.raises(ValueError, match="did you mean sage"):
        backend_name("saeg", NAMES)


@pytest.mark.parametrize(
    ("typed", "meant"), [("sageattn", "sage"), ("flashattn", "flash"), ("kichen", "kitchen"), ("xformer", "xformers")]
)
def test_a_mistyped_backend_gets_a_suggestion(typed, meant):
    with pytest.raises(ValueError, match=rf"did you mean {meant}\?"):
        backend_name(typed, NAMES)


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("RTX 409", "did you mean 'RTX 4090'"),
        ("NVIDIA H1000", "did you mean 'H100'"),
        ("A100,MI3000X", "did you mean 'MI300X'"),
        ("potato", "'potato'; name it like sm_89"),
    ],
)
def test_a_mistyped_gpu_gets_a_suggestion(typed, hint):
    with pytest.raises(ValueError, match=hint):
        assumed_hardware(typed)


@pytest.mark.parametrize(
    ("spec", "arch"),
    [
        *[(spec, "sm_89") for spec in ("sm_89", "SM89", "8.9", "RTX 4090", "rtx4070ti", "4090", "RTX 4090D", "L40S")],
        ("12.0", "sm_120"),
        ("sm_90a", "sm_90"),
        ("NVIDIA A10", "sm_86"),
        ("A100-SXM4-80GB", "sm_80"),
        ("RTX A6000", "sm_86"),
        ("RTX 6000 Ada Generation", "sm_89"),
        ("Quadro RTX 6000", "sm_75"),
        ("2080ti22g", "sm_75"),
        ("Tesla K80", "sm_37"),
        *[(spec, "gfx1100") for spec in ("7900 xtx", "Radeon 7900XT", "RX7900XTX")],
        ("gfx90a", "gfx90a"),
        ("MI300X", "gfx942"),
    ],
)
def test_gpu_specs(spec, arch):
    assert [gpu.arch for gpu in assumed_hardware(spec).gpus] == [arch]


@pytest.mark.parametrize("spec", ["RTX 6000", "", "banana", "8.", "sm_8", "A1000000"])
def test_an_unknown_or_ambiguous_gpu_is_refused(spec):
    with pytest.raises(ValueError, match="unknown GPU"):
        assumed_hardware(spec)
