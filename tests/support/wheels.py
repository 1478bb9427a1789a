"""Builds real wheels: stand-in kernels in Python, with small extensions compiled by the C compiler."""

import base64
import hashlib
import re
import struct
import subprocess
import tempfile
import zipfile
from functools import cache
from pathlib import Path

from kerneldoctor import catalogue
from kerneldoctor.rules.binaries import is_torch_symbol
from tests.support.envs import ON_WINDOWS
from tests.support.windows import compile_dll

MODULE = ".pyd" if ON_WINDOWS else ".so"
LIBRARY = ".dll" if ON_WINDOWS else ".so"
STANDINS = Path(__file__).parent / "standins"
REAL_SYMBOL = "_ZN3c104cuda12device_countEv"  # exported by every CUDA torch
GONE_SYMBOL = "_ZN3c104impl18no_such_torch_nameEv"
OLD_ABI_SYMBOL = "_ZN3c105ErrorC2ENS_14SourceLocationESs"
CRASH = "import faulthandler; faulthandler._read_null()"  # on Windows, ctypes would turn it into an exception
HOPPER_FAULT = "def attend(output):\n    output.fill_(1)\n\n\ndef attend(output):\n    pass\n"


def fatbin(*code):
    """One container, as nvcc lays it out, for names like sm_86, sm_90a and compute_80."""
    entries = b""
    for name in code:
        kind, _, arch = name.partition("_")
        flags = {"a": 0x100000, "f": 0x200000}.get(arch[-1], 0)
        header = struct.pack("<H2xIQ12xI8xQ16x", 2 if kind == "sm" else 1, 64, 8, int(arch.rstrip("af")), flags)
        entries += header + bytes(8)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def compile_c(source, *flags):
    """A shared library for this system. Flags are for the ELF linker."""
    if ON_WINDOWS:
        assert not flags
        return compile_dll(source)
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-x", "none", "-o", "out.so", *map(str, flags)]
        subprocess.run(command, input=source, text=True, check=True, cwd=folder)
        return Path(folder, "out.so").read_bytes()


@cache
def extension(code=("sm_86",), symbols=(REAL_SYMBOL,), links=("libc10_cuda.so", "libcudart.so.13"), glibc=None):
    """A shared library that needs these symbols and libraries, and carries this GPU code."""
    if ON_WINDOWS:
        assert not glibc
        return _windows_extension(code, symbols, links)
    source = "".join(
        f'extern void s{n}(void) __asm__("{name}"); void *p{n} = s{n};\n' for n, name in enumerate(symbols)
    )
    if code:
        data = ",".join(map(str, fatbin(*code)))
        source += f'__attribute__((section(".nv_fatbin"), used)) const unsigned char gpu[] = {{{data}}};\n'
    with tempfile.TemporaryDirectory() as folder:
        stubs = [Path(folder, name) for name in links]
        for stub in stubs:
            stub.write_bytes(compile_c("", f"-Wl,-soname,{stub.name}"))
        if glibc:
            Path(folder, "map").write_text(f"GLIBC_{glibc} {{ global: newer; }};")
            flags = [f"-Wl,--version-script,{folder}/map", "-Wl,-soname,libm.so.6"]
            stubs.append(Path(folder, "libm.so.6"))
            stubs[-1].write_bytes(compile_c("void newer(void) {}", *flags))
            source += "extern void newer(void); void *q = newer;\n"
        return compile_c(source, "-Wl,--no-as-needed", *stubs)


def _windows_extension(code, symbols, links):
    """PE names the DLL of each symbol: torch's come from c10.dll, and any other from one that does not exist."""
    imports = {_dll_name(name): [f"linked{number}"] for number, name in enumerate(links)}
    imports.pop("c10_cuda.dll", None)  # the function made up for it would count as one that torch lacks
    for name in symbols:
        imports.setdefault("c10.dll" if is_torch_symbol(name) else "nowhere.dll", []).append(name)
    names = [name for group in imports.values() for name in group]
    source = "".join(
        f"void {name}(void); void use{number}(void) {{ {name}(); }}\n" for number, name in enumerate(names)
    )
    if code:
        data = ",".join(map(str, fatbin(*code)))
        source += f"unsigned char gpu[] = {{{data}}};\n"
    # TinyCC merges named sections into its own, so the one that holds this array alone is renamed.
    return compile_dll(source, imports).replace(b".data\0\0\0", b".nv_fatb", 1)


def _dll_name(soname):
    """cudart64_13.dll for libcudart.so.13."""
    name, version = re.fullmatch(r"lib(\w+)\.so(?:\.(\d+).*)?", soname).groups()
    if version:
        return f"{name.removesuffix('64')}64_{version}.dll"
    return f"{name}.dll"


def wheel(folder, name, version, files, *, requires=(), tag="py3-none-any", filename=None, scripts=None):
    stem = f"{name.replace('-', '_')}-{version}"
    info = f"{stem}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        **files,
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {line}\n" for line in requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        **({f"{info}/entry_points.txt": f"[console_scripts]\n{scripts}\n"} if scripts else {}),
    }
    path = Path(folder, filename or f"{stem}-{tag}.whl")
    path.parent.mkdir(parents=True, exist_ok=True)
    record = ""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            archive.writestr(zipfile.ZipInfo(member), data, zipfile.ZIP_DEFLATED)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            record += f"{member},sha256={digest},{len(data)}\n"
        archive.writestr(zipfile.ZipInfo(f"{info}/RECORD"), f"{record}{info}/RECORD,,\n")
    return path


def standin(*names):
    paths = [file for name in names for file in (*(STANDINS / name).rglob("*.py"), *STANDINS.glob(f"{name}.py"))]
    return {path.relative_to(STANDINS).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def sage(folder, version="2.2.0", *, files=None, then="", **options):
    """The stand-in sageattention; `then` is code that runs at the end of its import."""
    content = standin("sageattention")
    content["sageattention/__init__.py"] += f"\n{then}\n"
    return wheel(folder, "sageattention", version, {**content, **(files or {})}, **options)


def flash(folder, version="2.8.3", *, files=None, **options):
    return wheel(folder, "flash-attn", version, {**standin("flash_attn"), **(files or {})}, **options)


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def light_sage(folder, version="2.2.0", *, files=None, then="", **options):
    """Has sageattention's names and imports nothing, for tests about installing rather than about attention."""
    names = [binding.attr for binding in catalogue.packages()["sageattention"].bindings]
    source = f"VERSION = {version!r}\n{' = '.join(names)} = print\n{then}\n"
    return wheel(folder, "sageattention", version, {"sageattention/__init__.py": source, **(files or {})}, **options)
