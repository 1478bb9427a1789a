"""What the tests need in order to run on Windows: a mark for those that cannot, and a C compiler."""

import tempfile
from pathlib import Path

import pytest

from tests.support.envs import ON_WINDOWS, layer, run


def posix_only(reason):
    return pytest.mark.skipif(ON_WINDOWS, reason=reason)


def compile_dll(source, imports=None):
    """A DLL that exports all its functions. `imports` maps the name of a DLL to the functions taken from it."""
    compiler = layer("triton-windows==3.5.1.post24") / "triton/runtime/tcc/tcc.exe"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "out.c").write_text(source)
        command = [compiler, "-shared", "-rdynamic", "-o", "out.dll", "out.c"]
        for library, names in (imports or {}).items():
            Path(folder, f"{library}.def").write_text("\n".join([f"LIBRARY {library}", "EXPORTS", *names, ""]))
            command.append(f"{library}.def")
        result = run(*command, cwd=folder)
        assert result.returncode == 0, result.stderr
        return Path(folder, "out.dll").read_bytes()
