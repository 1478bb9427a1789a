"""A server or a wheel that would take without end is refused."""

import itertools
import os
import struct
import threading
import tracemalloc
import zipfile

import pytest
from filelock import FileLock

from kerneldoctor import KernelDoctorError, check, inspect, install
from kerneldoctor.core import deadline
from kerneldoctor.core.http import Http, HttpError
from kerneldoctor.core.settings import Settings
from kerneldoctor.core.storage import lock
from kerneldoctor.hub.client import Hub
from kerneldoctor.installer.wheels import read_wheel
from kerneldoctor.scan import scan
from tests.support import wheels
from tests.support.facts import paper_package

LONG = "9" * 5000


def sending(server, piece, *, head=b"Content-Length: 30000000\r\n\r\n", status=200):
    """A route that sends this piece every 50 ms, for half a minute."""

    def route(request):
        request.wfile.write(b"HTTP/1.1 %d OK\r\n%s" % (status, head))
        for _ in range(600):
            if server.closing.wait(0.05):
                return
            request.wfile.write(piece)

    return route


@pytest.fixture
def index(server, tmp_path, monkeypatch):
    """pip's index, and one of our own, with a wheel whose path this returns."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/simple")
    wheel = wheels.light_sage(tmp_path)
    server.json_index("/simple/sageattention/", wheel)
    return f"/files/{wheel.name}"


@pytest.mark.parametrize(
    ("piece", "head"),
    [(b"x" * 100, b"\r\n"), (b"Trailer: x\r\n", b"Transfer-Encoding: chunked\r\n\r\n0\r\n")],
    ids=["2 KB a second", "trailers"],
)
def test_a_drip_is_given_up(server, monkeypatch, tmp_path, piece, head):
    monkeypatch.setenv("KERNELDOCTOR_TIMEOUT", "0.7")
    server.every = sending(server, piece, head=head)
    with pytest.raises(HttpError, match="less than 16 KiB a second"):
        Http().download(server.url, str(tmp_path / "partial"), 1 << 30, None, "")


@pytest.mark.slow
def test_a_drip_to_pip_is_given_up(light, server, index, monkeypatch):
    monkeypatch.setenv("KERNELDOCTOR_TIMEOUT", "2")
    server.routes[index] = sending(server, b"x" * 100)
    first = install("sage", python=light.python).findings[0]
    assert (first.code, "less than 16 KiB a second" in first.message) == ("source-unreachable", True)


@pytest.mark.parametrize("source", ["mine", pytest.param("pip", marks=pytest.mark.slow)])
def test_an_app_starts_by_its_deadline_and_frees_the_lock(app, server, index, source):
    server.routes[index] = sending(server, bytes(10_000))
    program = """
        import json, kerneldoctor
        backend = kerneldoctor.ensure_backend("sage")
        print(json.dumps([backend.name, backend.findings[0].code, backend.findings[0].message]))
    """
    variables = {"KERNELDOCTOR_SOURCES": f"{source}={server.url}/simple"}
    variables["KERNELDOCTOR_DEADLINE"] = "8" if source == "pip" else "1.5"
    name, code, message = app.script(program, variables)
    assert (name, code, "KERNELDOCTOR_DEADLINE" in message) == ("native", "source-unreachable", True)


def test_the_deadline_holds_for_the_hub_its_rate_limit_and_a_lock(hub, monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELDOCTOR_DEADLINE", "0.5")
    for route in (sending(hub, bytes(10_000)), hub.stall):
        hub.every = route
        with deadline.deadline(), pytest.raises(KernelDoctorError, match="KERNELDOCTOR_DEADLINE"):
            Hub().revision("owner/kernel", None)
    with FileLock(tmp_path / "lock"), deadline.deadline(), pytest.raises(KernelDoctorError, match="for 1 s"):
        lock(str(tmp_path / "lock")).__enter__()
    monkeypatch.setenv("KERNELDOCTOR_DEADLINE", "20")
    hub.every = lambda request: request.answer((b"", {"Retry-After": 30}), 429)
    hub.requests.clear()
    with deadline.deadline(), pytest.raises(KernelDoctorError, match="asks to wait 30 s"):
        Hub().revision("owner/kernel", None)
    assert len(hub.requests) == 1


def test_the_body_of_a_redirect_is_not_read(server):
    sent_all = threading.Event()

    def redirect(request):
        request.wfile.write(b"HTTP/1.0 302 Found\r\nLocation: /there\r\n\r\n")
        for block in itertools.repeat(bytes(1 << 20), 100):
            request.wfile.write(block)
        sent_all.set()

    server.routes.update({"/here": redirect, "/there": b"the page"})
    assert (Http().get(f"{server.url}/here").body, sent_all.is_set()) == (b"the page", False)


def with_member(tmp_path, name, content):
    """The stand-in, with this file of its dist-info last."""
    path = tmp_path / "sageattention-2.2.0-py3-none-any.whl"
    member = f"sageattention-2.2.0.dist-info/{name}"
    with zipfile.ZipFile(wheels.light_sage(tmp_path / "sound")) as sound, zipfile.ZipFile(path, "w") as archive:
        for other in set(sound.namelist()) - {member}:
            archive.writestr(other, sound.read(other))
        archive.writestr(member, content, zipfile.ZIP_DEFLATED, 1)
    return path


HEAD = "Name: sageattention\nVersion: 2.2.0"
TOO_MUCH = {
    "a large RECORD": ("RECORD", "a,b,c\n", 5 << 20, ""),
    "a RECORD of many rows": ("RECORD", "a\r", 2 << 20, ""),
    "a RECORD of one long row": ("RECORD", ",", 4 << 20, ""),
    "a large METADATA": ("METADATA", "\n", 5 << 20, HEAD),
    "many requirements": ("METADATA", "\nRequires-Dist: a", 20_000, HEAD),
    "a long version": ("METADATA", "9", 5000, HEAD),
    "a long requirement": ("METADATA", "9", 5000, f"{HEAD}\nRequires-Dist: torch>="),
    "a long Requires-Python": ("METADATA", "9", 5000, f"{HEAD}\nRequires-Python: >="),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_a_wheel_past_a_limit(light, tmp_path, case):
    name, piece, count, start = TOO_MUCH[case]
    first = inspect(with_member(tmp_path, name, start + piece * count), python=light.python).findings[0]
    assert (first.code, "the limit of" in first.message) == ("bad-wheel", True)


@pytest.mark.interpreter
def test_a_member_that_understates_its_size_is_not_unpacked(light, tmp_path):
    path = with_member(tmp_path, "RECORD", bytes(64 << 20))
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, 100)
    path.write_bytes(data)
    machine = scan(Settings(str(light.python)))
    tracemalloc.start()
    try:
        with pytest.raises(KernelDoctorError, match="not a whole zip file"):
            read_wheel(str(path), machine)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.interpreter
def test_a_long_number_in_what_is_installed_listed_or_typed(light, server, tmp_path):
    wheel = wheels.light_sage(tmp_path, requires=[f"einops; {'(' * 480}os_name=='x'{')' * 480}"])
    server.html_index("/sageattention/", wheel)
    page, headers = server.routes["/sageattention/"]
    server.routes["/sageattention/"] = page.replace(b"<a ", f"<a data-requires-python='>=3.{LONG}' ".encode()), headers
    options = {"python": light.python, "sources": f"mine={server.url}", "dry_run": True}
    assert install("sage", **options).steps[0].version == "2.2.0"
    with pytest.raises(KernelDoctorError, match="is no version"):
        install(f"sageattention=={LONG}", **options)
    paper_package(light.site, "xformers", "1", f"torch=={LONG}", f"torch>={LONG}")
    metadata = light.site / "xformers-1.dist-info/METADATA"
    metadata.write_text(metadata.read_text("utf-8").replace("Version: 1", f"Version: {LONG}"), "utf-8")
    assert check("xformers", python=light.python).backends[0].status == "broken"
