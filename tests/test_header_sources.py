"""Where the headers of a Windows Python come from. This part runs on any system."""

import contextlib
from pathlib import Path

import pytest

from kerneldoctor.core.settings import Settings
from kerneldoctor.installer import headers
from kerneldoctor.installer.finder import Finder
from kerneldoctor.scan import scan
from tests.support import nuget
from tests.support.facts import codes
from tests.support.wheels import sha256

VERSION = "3.13.99"  # no real Python on the machine is this one
FILES = nuget.paper_files(VERSION, "python313.lib")
ARM = {"libs/python313.lib": nuget.import_library(b"\x64\xaa")}


@pytest.fixture
def find(tmp_path):
    machine, home = scan(Settings(gpu="sm_86")), tmp_path / "embedded"
    fields = {"version": VERSION, "abi": "cp313", "platform": "win-amd64", "include": str(home / "Include")}
    with contextlib.ExitStack() as stack:

        def call(*sources, links=(), no_index=False, **changes):
            settings = Settings(sources=sources or ("pip",), find_links=tuple(map(str, links)), no_index=no_index)
            supply = stack.enter_context(Finder(machine, settings, None, unattended=False))
            return headers.find(machine.interpreter._replace(base_prefix=str(home), **fields | changes), supply)

        yield call


def taken(found):
    ready = map(Path, found.folders.values())
    return {path.relative_to(folder.parent).as_posix() for folder in ready for path in folder.rglob("*.*")}


def full_python(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("option", ["nuget={}", "python={}/v3-flatcontainer/"])
def test_only_headers_and_import_libraries_are_taken_from_the_package(find, server, tmp_path, option):
    package = nuget.package(tmp_path, VERSION, {**FILES, "include/run.exe": b"MZ", "include/a:b.h": b""})
    url = nuget.publish(server, package)
    found, remarks = find(option.format(server.url))
    assert found.step == ("python-headers", VERSION, url, sha256(package), "nuget", None)
    assert taken(found) == set(FILES)
    assert list(found.folders) == [str(tmp_path / "embedded" / name) for name in ("Include", "libs")]
    assert codes(remarks) == ["unverified-wheel"]


@pytest.mark.parametrize(
    ("project", "kind", "files"),
    [
        ("pythonarm64", {"platform": "win-arm64"}, FILES | ARM),
        ("python-freethreaded", {"abi": "cp313t"}, nuget.paper_files(VERSION, "python313t.lib")),
    ],
)
def test_each_kind_of_python_has_its_own_package(find, server, tmp_path, project, kind, files):
    url = nuget.publish(server, nuget.package(tmp_path, VERSION, files, project=project))
    assert find(f"nuget={server.url}", **kind)[0].step.url == url


def test_the_feed_is_asked_only_when_it_is_in_use_and_nothing_nearer_serves(find, server, tmp_path):
    package = nuget.package(tmp_path / "house", VERSION, FILES)
    assert find(f"nuget={server.url}", no_index=True) == find("pip") == (None, [])
    found, remarks = find(f"nuget={server.url}", links=[package.parent])
    assert (found.step.source, found.step.sha256, remarks) == ("wheelhouse", sha256(package), [])
    assert server.requests == []


def test_a_hash_on_a_page_of_links_is_checked(find, server, tmp_path):
    package = nuget.package(tmp_path, VERSION, FILES)
    server.html_index("/links", package)
    server.routes[f"/files/{package.name}"] += b"more"
    found, remarks = find(links=[f"{server.url}/links"])
    assert (found, codes(remarks)) == (None, ["bad-wheel"])


@pytest.mark.parametrize(
    ("files", "why"),
    [
        (nuget.paper_files("3.13.9", "python313.lib"), "of version 3.13.9,"),
        (nuget.paper_files(VERSION, "python313t.lib"), "no libs/python313.lib"),
        (FILES | ARM, "not for win-amd64"),
        (FILES | {"include/../../../x.h": b""}, "leaves the target"),
        (FILES | {"include/PYTHON.h": b""}, "takes for one"),
        (FILES | {"include/large.h": None}, "limit of 64 MiB"),
        (None, "not a whole zip"),
    ],
)
def test_a_bad_package_is_refused(find, tmp_path, files, why):
    contents = {name: bytes(65 << 20) if data is None else data for name, data in (files or FILES).items()}
    package = nuget.package(tmp_path / "house", VERSION, contents)
    if files is None:
        package.write_bytes(package.read_bytes()[:-40])
    found, (remark,) = find(links=[package.parent])
    assert (found, remark.code) == (None, "bad-wheel")
    assert why in remark.message


def test_a_full_python_of_exactly_this_kind_comes_first(find, server, tmp_path, monkeypatch):
    managed = tmp_path / "uv [pythons]"
    monkeypatch.setenv("UV_PYTHON_INSTALL_DIR", str(managed))
    full_python(managed / "1 older", nuget.paper_files("3.13.98", "python313.lib"))
    full_python(managed / "2 free-threaded", nuget.paper_files(VERSION, "python313t.lib"))
    full_python(managed / "3 arm", FILES | ARM)
    assert find() == (None, [])
    right = full_python(managed / "4 right", FILES | {"include/greenlet/greenlet.h": b""})
    found, _ = find(f"nuget={server.url}")
    assert (found.step.url, taken(found), server.requests) == (right.as_uri(), set(FILES), [])
    (right / "include/Python.h").write_text("changed")
    assert find()[0].step.sha256 != found.step.sha256


def test_a_folder_that_is_complete_is_left_alone(find, tmp_path):
    full_python(tmp_path / "embedded", {"Include/Python.h": b""})
    found, _ = find(links=[nuget.package(tmp_path / "house", VERSION, FILES)])
    assert list(found.folders) == [str(tmp_path / "embedded" / "libs")]
