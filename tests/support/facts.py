"""Environments written out as data, and a torch that is only files, for what needs no real one."""

from functools import cache

from kerneldoctor import catalogue
from kerneldoctor.catalogue.names import find_gpu
from kerneldoctor.core.environment import Environment, Hardware, Package, Python, Torch
from tests.support.envs import ON_WINDOWS
from tests.support.wheels import REAL_SYMBOL, compile_c

ARCHS = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")
LINUX = Python(
    "/env/bin/python", "3.12.4", "linux", "x86_64", "2.35", "cp312", ("manylinux_2_28_x86_64", "linux_x86_64")
)
WINDOWS = Python(r"C:\My Apps\python.exe", "3.12.4", "windows", "x86_64", None, "cp312", ("win_amd64",), shell="cmd")


def environment(gpu="8.6", *packages, torch="2.9.1+cu128", cuda="12.8", python=LINUX, triton="3.5.1", **fields):
    installed = [Package("diffusers", "0.43.0"), *([Package("triton", triton)] if triton else []), *packages]
    return Environment(
        python,
        Hardware((find_gpu(gpu),) if gpu else ()),
        Torch(torch, cuda, cxx11_abi=True, archs=ARCHS),
        catalogue.builtin_dispatcher(),
        {package.name: package for package in installed},
        {package.name: package.version for package in installed},
    )._replace(**fields)


def codes(findings, severity=None):
    return [finding.code for finding in findings if severity in (None, finding.severity)]


def paper_package(site, name, version, *requires):
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in requires)]
    (info / "METADATA").write_text("Metadata-Version: 2.1\n" + "\n".join(lines) + "\n")


@cache
def _torch_libraries(archs):
    python = compile_c(f'const char flags[] = "merged into this: {archs}";')
    names = [REAL_SYMBOL, "_ZN3c103strENSt7__cxx1112basic_stringIcEE"]
    c10 = compile_c("".join(f"void {name}(void) {{}}" for name in names))
    if ON_WINDOWS:
        return {"torch_python.dll": python, "c10.dll": c10}
    return {"libtorch_python.so": python, "libc10.so": c10}


def paper_torch(site, version="2.9.1+cu128", cuda="12.8", hip=None, archs="sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"):
    """What the probe reads of a torch, for builds that the registry does not have. It imports, and does nothing."""
    lib = site / "torch" / "lib"
    lib.mkdir(parents=True)
    (site / "torch/__init__.py").touch()
    (site / "torch/version.py").write_text(f"__version__ = {version!r}\ncuda: str = {cuda!r}\nhip = {hip!r}\n")
    for name, content in _torch_libraries(archs).items():
        (lib / name).write_bytes(content)
    if cuda:
        major = cuda.partition(".")[0]
        (lib / (f"cudart64_{major}.dll" if ON_WINDOWS else f"libcudart.so.{major}")).touch()
    paper_package(site, "torch", version)
    paper_package(site, "triton-windows" if ON_WINDOWS else "triton", "3.5.1")
