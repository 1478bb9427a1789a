"""`inspect`, and wheels that must be refused."""

import zipfile

import pytest

from tests.support import wheels
from tests.support.envs import ON_WINDOWS, registry_wheel
from tests.support.windows import posix_only

CUDA_12 = ("libcudart.so.12",)


@pytest.mark.smoke
def test_any_wheel_with_torch_extensions_is_judged_with_both_sides_values(light, tmp_path):
    def inspect(**options):
        files = {f"mine/_C{wheels.MODULE}": wheels.extension(links=CUDA_12, **options)}
        return light.cli("inspect", wheels.wheel(tmp_path, "mine", "1.0", files, requires=["einops"]), "--json")

    fits = inspect()
    assert (fits.returncode, fits.codes, fits.doc["findings"][0]["severity"]) == (0, ["dependency-missing"], "note")
    wrong = inspect(code=("sm_90a",))
    assert wrong.returncode == 1
    assert "no code for the sm_86, only sm_90a" in wrong.stdout


@posix_only("only ELF leaves open which library a symbol comes from")
def test_a_symbol_from_the_wheels_own_library_is_not_missing(light, tmp_path):
    files = {
        f"mine/_C{wheels.MODULE}": wheels.extension(symbols=(wheels.GONE_SYMBOL,), links=("libmine.so",)),
        "mine/libmine.so": wheels.compile_c(f"void {wheels.GONE_SYMBOL}(void) {{}}"),
    }
    assert light.cli("inspect", wheels.wheel(tmp_path, "mine", "1.0", files), "--json").codes == []


def test_a_binary_that_cannot_be_parsed_is_unknown(light, tmp_path):
    result = light.cli(
        "inspect", wheels.light_sage(tmp_path, files={"sageattention/_fused.so": b"\x7fELF junk"}), "--json"
    )
    assert (result.returncode, result.codes) == (0, ["unknown"])


@pytest.mark.windows
def test_a_wheel_for_another_platform(light):
    other = "manylinux_2_28_x86_64" if ON_WINDOWS else "win_amd64"
    result = light.cli("inspect", registry_wheel("xformers==0.0.35", "--platform", other), "--json")
    assert (result.returncode, result.codes[0]) == (1, "wheel-tag-mismatch")


def truncated(path):
    path.write_bytes(path.read_bytes()[:-40])


def flipped(path):
    data = bytearray(path.read_bytes())
    data[70] ^= 0xFF
    path.write_bytes(data)


def oversized(path):
    with path.open("r+b") as file:
        file.truncate(5 << 30)


def bomb(path):
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("sageattention/huge", "")
        archive.filelist[-1].file_size = 17 << 30


def adding(*names):
    def change(path):
        with zipfile.ZipFile(path, "a") as archive:
            for name in names:
                archive.writestr(name, "")

    return change


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (truncated, "not a whole zip"),
        (flipped, "not a whole zip"),
        (oversized, "4 GiB"),
        (bomb, "16 GiB"),
        (adding(*map(str, range(100_001))), "100,000 files"),
        (adding("../outside.py"), "leaves the target"),
        (adding("/etc/outside"), "leaves the target"),
        (adding("sageattention\\..\\..\\outside"), "leaves the target"),
        (adding("other-1.dist-info/METADATA"), "2 dist-info"),
    ],
)
@pytest.mark.interpreter
def test_bad_wheels_are_refused_with_nothing_written(light, house, spoil, says):
    wheel, before = wheels.light_sage(house), light.snapshot()
    spoil(wheel)
    for args in (["inspect", wheel], ["install", "sage", "--yes"]):
        result = light.cli(*args, "--json")
        assert result.returncode == 1
        assert any(f["code"] == "bad-wheel" and says in f["message"] for f in result.doc["findings"])
    assert light.snapshot() == before


def test_a_wheel_that_holds_another_project_is_refused(light, house):
    wheels.wheel(house, "torch", "2.2.0", {}, filename="sageattention-2.2.0-py3-none-any.whl")
    assert "holds torch" in light.cli("install", "sage", "--yes").stdout
