"""Replicas of the Python project's NuGet package, laid out as CPython's PC/layout does."""

import zipfile
from pathlib import Path


def import_library(machine=b"\x64\x86"):
    """An archive with one short import entry."""
    return b"!<arch>\n" + b"python.dll/".ljust(58) + b"`\n\0\0\xff\xff\0\0" + machine + bytes(12)


def paper_files(version, library):
    """The least that passes for a Python's development files."""
    return {
        "include/Python.h": b"",
        "include/pyconfig.h": b"",
        "include/patchlevel.h": f'#define PY_VERSION              "{version}"\r\n'.encode(),
        "include/cpython/object.h": b"",
        f"libs/{library}": import_library(),
    }


def real_files(home):
    """The development files of the full Windows Python in this folder."""
    files = {}
    for name in ("include", "libs"):
        folder = Path(home, name)
        for path in filter(Path.is_file, folder.rglob("*")):
            files[f"{name}/{path.relative_to(folder).as_posix()}"] = path.read_bytes()
    return files


def package(folder, version, files, *, project="python"):
    path = Path(folder, f"{project}.{version}.nupkg")
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"{project}.nuspec", f"<package><metadata><version>{version}</version></metadata></package>")
        archive.writestr("[Content_Types].xml", "<Types/>")
        for name, content in {"python.exe": b"MZ", "Lib/os.py": b"", **files}.items():
            archive.writestr(f"tools/{name}", content)
    return path


def publish(server, path):
    """Serve it as the flat container does. Returns its address."""
    project, _, version = path.stem.partition(".")
    route = f"/v3-flatcontainer/{project}/{version}/{path.name}"
    server.routes[route] = path.read_bytes()
    return server.url + route
