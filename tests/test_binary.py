import io
import random
import struct
import zipfile

import pefile
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerneldoctor.probe import binaries
from kerneldoctor.probe.binaries import BadBinary, Reader, open_binary
from kerneldoctor.rules.binaries import is_torch_symbol, string_abi
from tests.support import wheels
from tests.support.envs import registry_wheel
from tests.support.windows import posix_only

needs_elf_linker = posix_only("an ELF linker")
CODE = st.builds(
    "{}_{}{}".format, st.sampled_from(["sm", "compute"]), st.integers(50, 121), st.sampled_from(["", "a", "f"])
)


def read(data):
    return open_binary(io.BytesIO(data))


def gpu_code(data):
    return binaries.nvidia_code(Reader(io.BytesIO(data)), 0, len(data))


@pytest.fixture(scope="module")
def windows_extension():
    wheel = registry_wheel("xformers==0.0.35", "--platform", "win_amd64")
    return zipfile.ZipFile(wheel).read("xformers/_C.pyd")


@needs_elf_linker
def test_elf_needs():
    symbols = (wheels.REAL_SYMBOL, "aoti_torch_get_dim", "cudaMalloc")
    binary = read(wheels.extension(("sm_90a", "compute_80", "sm_86"), symbols, glibc="2.99"))
    needs = binary.needs()
    assert set(needs.torch_symbols) == set(symbols[:2])
    assert {"libc10_cuda.so", "libcudart.so.13"} <= set(needs.libraries)
    assert "GLIBC_2.99" in needs.versions
    assert binary.gpu_code() == ("sm_86", "sm_90a", "compute_80")


@needs_elf_linker
def test_a_weak_symbol_is_not_needed():
    data = wheels.compile_c("extern void aoti_torch_x(void) __attribute__((weak)); void *p = aoti_torch_x;")
    assert read(data).needs().torch_symbols == ()


@needs_elf_linker
@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_elf_exports_with_either_hash_table(style):
    names = [f"name{number}" for number in range(300)]
    source = "".join(f"void {name}(void) {{}}" for name in names[::2]) + "extern void name1(void); void *p = name1;"
    assert read(wheels.compile_c(source, f"-Wl,--hash-style={style}")).defines(names) == set(names[::2])


def test_pe_agrees_with_pefile_on_a_real_wheel(windows_extension):
    binary, theirs = read(windows_extension), pefile.PE(data=windows_extension)
    imports = {
        entry.dll.decode(): [item.name.decode() for item in entry.imports] for entry in theirs.DIRECTORY_ENTRY_IMPORT
    }
    from_torch = [name for dll, names in imports.items() if dll.startswith(("torch", "c10")) for name in names]
    assert binary.needs()[:2] == (tuple(imports), tuple(from_torch))
    assert len(from_torch) > 20
    assert {"sm_75", "sm_80"} <= set(binary.gpu_code())


def test_pe_exports_agree_with_pefile():
    wheel = zipfile.ZipFile(registry_wheel("nvidia-cuda-runtime-cu12==12.8.90", "--platform", "win_amd64"))
    data = wheel.read("nvidia/cuda_runtime/bin/cudart64_12.dll")
    exports = {symbol.name.decode() for symbol in pefile.PE(data=data).DIRECTORY_ENTRY_EXPORT.symbols}
    assert read(data).defines([*exports, "absent", "cudaMallo", "zzz"]) == exports
    assert len(exports) > 300


@given(st.lists(st.lists(CODE, min_size=1, max_size=4), min_size=1, max_size=4), st.integers(0, 40))
def test_fatbin_round_trip(containers, padding):
    data = bytes(padding).join(wheels.fatbin(*code) for code in containers)
    assert set(gpu_code(data)) == {name for code in containers for name in code}


def test_an_unfamiliar_fatbin_is_unknown():
    good = wheels.fatbin("sm_86")
    assert gpu_code(good[:16] + struct.pack("<H", 7) + good[18:]) is None
    assert gpu_code(good[:-4]) is None
    assert gpu_code(b"not a container, long enough") is None


def test_amd_bundle():
    bundle = b"__CLANG_OFFLOAD_BUNDLE__" + b"\0hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-\0hipv4-amdgcn-amd-amdhsa--gfx942"
    assert binaries.amd_code(Reader(io.BytesIO(bundle)), 0, len(bundle)) == ("gfx90a", "gfx942")
    assert binaries.amd_code(Reader(io.BytesIO(b"CCOB")), 0, 4) is None


@given(st.binary(max_size=200))
def test_any_fatbin_is_read_or_unknown(tail):
    code = gpu_code(wheels.fatbin("sm_80") + tail)
    assert code is None or "sm_80" in code


@pytest.mark.parametrize("kind", [pytest.param("elf", marks=needs_elf_linker), "pe"])
def test_damage_gives_facts_or_the_one_error(kind, windows_extension):
    original = wheels.extension() if kind == "elf" else windows_extension
    chance, outcomes = random.Random(0), set()
    for _ in range(300):
        data = bytearray(original)
        for _ in range(chance.randint(1, 12)):  # the tables lie at the two ends
            data[chance.randint(-1500, 900)] = chance.choice([0, 255, chance.randrange(256)])
        try:
            binary = read(data[: chance.choice([len(data), len(data), chance.randrange(len(data))])])
            binary.needs(), binary.gpu_code(), binary.defines(["p0"])
            outcomes.add("read")
        except BadBinary:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    ("symbol", "abi", "torch"),
    [
        (wheels.OLD_ABI_SYMBOL, False, True),
        ("_ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcEE", True, True),
        ("_ZN3c106detail14torchCheckFailEPKcS2_jRKSs", False, True),
        ("_ZN2at9ClassSsetE", None, True),
        ("_ZNK3c105Error4whatEv", None, True),
        ("_ZTVN5torch8autograd4NodeE", None, True),
        ("_ZN10torchaudio3fooEN2at6TensorE", None, False),
        ("_ZNSt6vectorIN2at6TensorEE5clearEv", None, False),
    ],
)
def test_what_a_mangled_name_tells(symbol, abi, torch):
    assert (string_abi(symbol), is_torch_symbol(symbol)) == (abi, torch)
