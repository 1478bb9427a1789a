"""The code that `import` finds is what is judged: editable installs, copies in the way, and stale metadata."""

import json
import os
import shutil
import sys

import pytest

import kerneldoctor
from kerneldoctor.core.environment import Extension, Package
from kerneldoctor.rules.binaries import load_findings
from tests.support import wheels
from tests.support.envs import ON_WINDOWS, ROOT, Venv, run
from tests.support.facts import LINUX, WINDOWS, codes, environment, paper_package, paper_torch
from tests.support.windows import posix_only

FINDER = """
import importlib.util, os, sys
{declaration}
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in MAPPING:
            file = os.path.join(MAPPING[name].removesuffix("__init__.py"), "__init__.py")
            return importlib.util.spec_from_file_location(name, file) if os.path.exists(file) else None
sys.meta_path.append(Finder)
"""
FORMS = ["pth", "setuptools", "hatch", "egg-link"]
STALE = {"symbols": (wheels.GONE_SYMBOL,), "links": ()}


def unpack(site, wheel):
    shutil.unpack_archive(wheel, site, "zip")


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def editable(venv, checkout, name, version, form):
    """Leaves what that tool does for the package in `checkout`/src."""
    source = checkout / "src"
    write(source, {f"{name}.egg-info/PKG-INFO": f"Name: {name}\nVersion: {version}\n"})
    line = os.path.relpath(source, venv.site)  # a .pth file is read in the code page
    if form == "egg-link":
        write(venv.site, {f"{name}.egg-link": f"{source}\n.", "easy-install.pth": line})
        return
    files = {f"{name}.pth": line}
    if form != "pth":
        declaration = {
            "setuptools": f"MAPPING: dict[str, str] = {{{name!r}: {str(source / name)!a}}}",
            "hatch": f"MAPPING = {{}}\nMAPPING.setdefault({name!r}, {str(source / name / '__init__.py')!a})",
        }[form]
        files = {f"{name}.pth": f"import _{name}_hook", f"_{name}_hook.py": FINDER.format(declaration=declaration)}
    origin = json.dumps({"url": checkout.as_uri(), "dir_info": {"editable": True}})
    files[f"{name}-{version}.dist-info/direct_url.json"] = origin
    unpack(venv.site, wheels.wheel(checkout.parent, name, version, files))


def check(venv, backend="sage"):
    return kerneldoctor.check(backend, python=venv.python)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.interpreter
def test_an_editable_kernel_is_judged_by_its_checkout(light, tmp_path, form):
    checkout = tmp_path / "checkout"
    unpack(checkout / "src", wheels.light_sage(tmp_path))
    shutil.rmtree(checkout / "src/sageattention-2.2.0.dist-info")
    editable(light, checkout, "sageattention", "2.2.0", form)
    assert run(light.python, "-c", "import sageattention").returncode == 0
    assert check(light).backends[0][1:3] == ("ready", ())
    write(checkout, {f"src/sageattention/_fused{wheels.MODULE}": wheels.extension(**STALE)})
    assert codes(check(light).findings, "error") == ["torch-mismatch"]
    shutil.rmtree(checkout)
    assert codes(check(light).findings, "error") == ["package-missing" if form == "egg-link" else "package-damaged"]


@pytest.mark.parametrize("form", FORMS)
def test_an_editable_torch_and_diffusers_are_what_their_checkouts_hold(tmp_path, monkeypatch, form):
    monkeypatch.setenv("KERNELDOCTOR_GPU", "sm_86")
    venv, checkout = Venv(tmp_path / "venv"), tmp_path / "checkout"
    paper_torch(checkout / "src", "2.10.0a0+git1234567")
    shutil.rmtree(next(checkout.glob("src/torch-*")))
    write(checkout, {"src/diffusers/__init__.py": '__version__ = "0.43.0.dev0"'})
    editable(venv, checkout, "torch", "2.8.0a0", form)
    editable(venv, checkout, "diffusers", "0.30.0", form)
    report = check(venv, "cudnn")
    env = report.environment
    assert (report.ok, env.torch.version, env.torch.cuda) == (True, "2.10.0a0+git1234567", "12.8")
    assert env.versions["diffusers"] == "0.43.0.dev0"
    write(checkout, {"src/diffusers/__init__.py": '__version__ = "0.31.0"'})
    (fault,) = check(venv, "cudnn").backends[0].findings
    assert (fault.code, fault.command, "checkout" in fault.fix) == ("package-too-old", None, True)


@pytest.mark.parametrize("place", ["working folder", "PYTHONPATH"])
@pytest.mark.parametrize(
    ("file", "source", "code"),
    [
        ("diffusers/__init__.py", '__version__ = "0.30.0"', "package-too-old"),
        ("diffusers.py", "", "package-clash"),
        ("torch.py", "", "package-clash"),
        ("sageattention.py", "", "package-clash"),
    ],
)
def test_a_copy_in_the_way_is_what_counts(light, tmp_path, monkeypatch, place, file, source, code):
    unpack(light.site, wheels.light_sage(tmp_path))
    unpack(light.site, wheels.wheel(tmp_path, "diffusers", "0.43.0", {"diffusers/__init__.py": ""}))
    write(tmp_path / "project", {file: source})
    if place == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "project"))
    else:
        monkeypatch.chdir(tmp_path / "project")
    report = check(light)
    fault = report.backends[0].findings[0]
    assert (report.ok, fault.code, "project" in fault.fix, fault.command) == (False, code, True, None)


@pytest.mark.parametrize("versions", [("0.30.0", "0.43.0"), ("0.43.0", "0.30.0")])
@pytest.mark.parametrize("name", ["diffusers", "sageattention", "triton"])
def test_leftover_metadata_does_not_decide(light, tmp_path, name, versions):
    for version in versions:
        unpack(light.site, wheels.wheel(tmp_path, name, version, {f"{name}/__init__.py": f"# {version}"}))
    (light.site / f"{name}-{versions[0]}.dist-info/INSTALLER").touch()  # now the old one is the newer folder
    assert check(light).environment.versions[name] == versions[1]


def test_metadata_whose_files_are_gone_does_not_hide_a_whole_copy(light, tmp_path):
    unpack(tmp_path / "base", wheels.light_sage(tmp_path))
    unpack(light.site, wheels.light_sage(tmp_path, "1.0.6"))
    shutil.rmtree(light.site / "sageattention")
    assert check(light).ok


@pytest.mark.windows
@pytest.mark.interpreter
def test_an_extension_for_another_python(light, tmp_path):
    def named(abi):
        return (
            f"sageattention/_fused.{f'cp{abi}-win_amd64.pyd' if ON_WINDOWS else f'cpython-{abi}-x86_64-linux-gnu.so'}"
        )

    unpack(light.site, wheels.light_sage(tmp_path, files={named("39"): wheels.extension(links=())}))
    report = check(light)
    assert (codes(report.findings, "error"), "Python 3.9" in report.findings[0].message) == (
        ["wheel-tag-mismatch"],
        True,
    )
    both = {
        named("39"): wheels.extension(**STALE),
        named(report.environment.python.abi[2:]): wheels.extension(links=()),
    }
    unpack(light.site, wheels.light_sage(tmp_path, files=both))
    assert check(light).ok


@posix_only("symbol versions are ELF's")
@pytest.mark.parametrize(
    ("library", "version", "loads"),
    [
        ("libstdc++.so.6", "CXXABI_1.3.99", False),
        ("libstdc++.so.6", "CXXABI_1.3", True),
        ("libgcc_s.so.1", "GCC_99.0.0", False),
        ("libm.so.6", "GLIBC_ABI_LATER", False),
    ],
)
def test_a_symbol_version_that_the_system_lacks(light, tmp_path, library, version, loads):
    (tmp_path / "map").write_text(f"{version} {{ global: __cxa_throw; }};", encoding="utf-8")
    flags = (f"-Wl,--version-script,{tmp_path}/map", f"-Wl,-soname,{library}")
    (tmp_path / library).write_bytes(wheels.compile_c("void __cxa_throw(void) {}", *flags))
    binary = wheels.compile_c("extern void __cxa_throw(void); void *p = __cxa_throw;", tmp_path / library)
    wheel = wheels.light_sage(tmp_path, files={"sageattention/_fused.so": binary})
    unpack(light.site, wheel)
    loader = run(light.python, "-c", f"import ctypes; ctypes.CDLL({str(light.site / 'sageattention/_fused.so')!r})")
    assert (loader.returncode == 0) == loads
    for report in (check(light), kerneldoctor.inspect(wheel, python=light.python)):
        assert codes(report.findings, "error") == ([] if loads else ["runtime-too-old"])


def test_files_of_other_conda_packages_are_not_lost(light, tmp_path):
    info = "sageattention-2.2.0.dist-info"
    files = {"sageattention/core.py": "x = 1", "sageattention/extra.py": "x = 1", f"{info}/INSTALLER": "conda"}
    unpack(light.site, wheels.light_sage(tmp_path, files=files))
    (light.site / "sageattention/extra.py").unlink()
    assert check(light).ok
    own = [path.relative_to(light.path).as_posix() for path in light.site.glob("sageattention*/*")]
    write(light.path, {"conda-meta/sageattention-2.2.0-0.json": json.dumps({"files": own})})
    assert check(light).ok
    (light.site / "sageattention/core.py").unlink()
    assert check(light).environment.packages["sageattention"].missing_files == ("sageattention/core.py",)


@posix_only("it takes modes away")
@pytest.mark.parametrize(
    ("path", "status", "code"),
    [("core.py", "ready", "unknown"), ("inner", "ready", "unknown"), (".", "broken", "import-failed")],
)
def test_a_file_that_may_not_be_read_is_not_lost(light, tmp_path, path, status, code):
    files = {"sageattention/core.py": "x = 1", "sageattention/inner/more.py": "x = 1"}
    unpack(light.site, wheels.light_sage(tmp_path, files=files))
    paper_package(light.site, "diffusers", "0.43.0")
    unprivileged = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    command = (*unprivileged, sys.executable, "-m", "kerneldoctor", "check", "sage", "--json")
    (light.site / "sageattention" / path).chmod(0)
    try:
        report = json.loads(run(*command, "--python", light.python, env={"PYTHONPATH": ROOT}).stdout)
    finally:
        (light.site / "sageattention" / path).chmod(0o700)
    (finding,) = report["findings"]
    assert (report["backends"][0]["status"], finding["code"], report["next"]) == (status, code, None)
    assert "may not read" in finding["message"]


@posix_only("it takes modes away")
@pytest.mark.parametrize("path", ["torch", "torch/lib", "torch/version.py", "diffusers"])
def test_a_torch_that_may_not_be_read_is_not_reinstalled(light, tmp_path, path):
    unpack(tmp_path / "base", wheels.wheel(tmp_path, "diffusers", "0.43.0", {"diffusers/__init__.py": ""}))
    unprivileged = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    command = (*unprivileged, sys.executable, "-m", "kerneldoctor", "check", "--json")
    (tmp_path / "base" / path).chmod(0)
    try:
        report = json.loads(run(*command, "--python", light.python, env={"PYTHONPATH": ROOT}).stdout)
    finally:
        (tmp_path / "base" / path).chmod(0o700)
    (fault,) = [finding for finding in report["findings"] if finding["severity"] == "error"]
    assert (report["ok"], fault["code"], fault["command"], report["next"]) == (False, "import-failed", None, None)
    assert f"may not read {path} in" in fault["message"]


def test_an_editable_torch_is_to_be_rebuilt_and_never_replaced(tmp_path):
    venv, checkout = Venv(tmp_path / "venv"), tmp_path / "checkout"
    paper_torch(checkout / "src", "2.9.1", archs="sm_75 sm_80")
    shutil.rmtree(next(checkout.glob("src/torch-*")))
    editable(venv, checkout, "torch", "2.9.1", "pth")

    def fault():
        report = kerneldoctor.check("cudnn", python=venv.python, gpu="sm_120")
        first = report.findings[0]
        assert (report.ok, first.command, report.next, "Rebuild" in first.fix) == (False, None, None, True)
        return first.code

    assert fault() == "torch-lacks-arch"
    write(checkout, {"src/torch/version.py": "__version__ = '2.9.1'"})
    assert fault() == "torch-cpu-only"
    (checkout / "src/torch/version.py").unlink()
    assert fault() == "import-failed"


@pytest.mark.parametrize(
    ("inner", "file", "code"),
    [("", "diffusers/__init__.py", "package-too-old"), ("src", "sageattention/__init__.py", "package-clash")],
)
@pytest.mark.interpreter
def test_a_copy_in_a_zip_is_what_counts(light, tmp_path, monkeypatch, inner, file, code):
    unpack(light.site, wheels.light_sage(tmp_path))
    unpack(light.site, wheels.wheel(tmp_path, "diffusers", "0.43.0", {"diffusers/__init__.py": ""}))
    write(tmp_path / "tree" / inner, {file: '__version__ = "0.30.0"'})
    shutil.make_archive(str(tmp_path / "d"), "zip", tmp_path / "tree")
    (tmp_path / "no.zip").write_bytes(b"PK")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'no.zip'}{os.pathsep}{tmp_path / 'd.zip' / inner}")
    fault = check(light).backends[0].findings[0]
    assert (fault.code, "d.zip" in fault.fix) == (code, True)


@pytest.mark.parametrize(
    ("python", "suffixes", "imports"),
    [
        (LINUX, [".cpython-312-x86_64-linux-musl.so"], False),
        (LINUX, [".cp312-win_amd64.pyd"], False),
        (LINUX, [".cpython-312-darwin.so"], False),
        (LINUX, [".cpython-312-aarch64-linux-gnu.so"], False),
        (WINDOWS, [".cpython-312-x86_64-linux-gnu.so"], False),
        (WINDOWS, [".cp312-win_amd64.pyd"], True),
        (LINUX, [".cpython-312-x86_64-linux-gnu.so", ".cpython-312-darwin.so"], True),
        (LINUX, [".cpython-312-x86_64-conda-linux-gnu.so"], True),
        (LINUX, [".abi3.so"], True),
        (LINUX, [".so"], True),
    ],
)
def test_an_extension_for_another_platform(python, suffixes, imports):
    files = [Extension(f"sageattention/_fused{end}", "Mach-O" if "darwin" in end else None) for end in suffixes]
    package = Package("sageattention", "2.2.0", extensions=tuple(files))
    assert codes(load_findings(environment(python=python), package)) == ([] if imports else ["wheel-tag-mismatch"])


def test_inspect_promises_no_more_than_it_read(light, tmp_path):
    wheel = wheels.light_sage(tmp_path, files={f"sageattention/_fused{wheels.MODULE}": wheels.extension(links=())})
    result = light.cli("inspect", wheel)
    assert (result.returncode, "fits" in result.stdout, "can still fail to load" in result.stdout) == (0, False, True)
