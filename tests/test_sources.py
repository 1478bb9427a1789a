"""Each publisher's format, and each way in which a server fails, over loopback HTTP."""

import contextlib
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerneldoctor import catalogue, install
from kerneldoctor.core.http import Http, origin
from kerneldoctor.core.serial import MALFORMED
from kerneldoctor.core.settings import Settings
from kerneldoctor.installer import sources
from kerneldoctor.installer.candidates import listed_faults
from kerneldoctor.installer.finder import Finder
from kerneldoctor.scan import scan
from tests.support import wheels
from tests.support.envs import ROOT, layer
from tests.support.facts import WINDOWS, environment
from tests.support.servers import Server
from tests.support.windows import posix_only

PAGE = "/simple/cu128/sageattention/"


def light_flash(folder, **options):
    files = {
        "flash_attn/__init__.py": "flash_attn_func = flash_attn_varlen_func = print",
        "flash_attn/flash_attn_interface.py": "",
    }
    return wheels.wheel(folder, "flash-attn", "2.8.3", files, **options)


def from_astral(venv, server, *more):
    return venv.cli("install", "sage", "--source", f"astral={server.url}", "--yes", "--json", *more)


@pytest.fixture
def own_pip_index(monkeypatch, server):
    """pip's configuration names the loopback server and nothing else."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/simple".replace("//", "//me:hunter2@"))


@pytest.mark.parametrize(
    "source", ["pip", "pytorch", "dao-ailab", "astral", "comfy-org", "woct0rdho", "mjun0812", "mine", "links"]
)
@pytest.mark.interpreter
def test_each_source_lists_and_installs(light, server, tmp_path, source, own_pip_index):
    sage = wheels.light_sage(tmp_path, "2.2.0+cu.12.8.torch.2.9")
    flash = light_flash(tmp_path, filename="flash_attn-2.8.3+cu12torch2.9cxx11abiTRUE-py3-none-any.whl")
    files = {"xformers/__init__.py": "", "xformers/ops.py": "memory_efficient_attention = print"}
    xformers = wheels.wheel(tmp_path, "xformers", "0.0.35", files)
    server.html_index("/simple/sageattention/", sage)
    server.html_index("/whl/cu128/xformers/", xformers)
    server.releases("Dao-AILab/flash-attention", flash, hashes=False)
    server.json_index(PAGE, sage)
    server.html_index("/wheels/v2/sageattention/", sage, hashes=False)
    server.releases("woct0rdho/SageAttention", sage)
    server.releases("mjun0812/flash-attention-prebuild-wheels", flash)
    backend, wheel = {
        "pytorch": ("xformers", xformers),
        "dao-ailab": ("flash", flash),
        "mjun0812": ("flash", flash),
    }.get(source, ("sage", sage))
    option = {
        "pip": ["--source", "pip"],
        "mine": ["--source", f"mine={server.url}/simple"],
        "links": ["--no-index", "--find-links", f"{server.url}/wheels/v2/sageattention/"],
    }.get(source, ["--source", f"{source}={server.url}"])
    result = light.cli("install", backend, *option, "--yes", "--json", env={"GITHUB_TOKEN": "secret"})
    assert (result.returncode, result.doc["steps"][0]["sha256"]) == (0, wheels.sha256(wheel)), result.stdout
    assert ("unverified-wheel" in result.codes) == (source in ("dao-ailab", "comfy-org", "links"))
    assert server.count(".whl") == 1
    assert "hunter2" not in result.stdout + result.stderr
    assert "secret" not in str(server.requests)


def test_a_mirror_need_not_repeat_the_publishers_path(light, server, tmp_path):
    server.json_index("/flat/sageattention/", wheels.light_sage(tmp_path))
    assert light.cli("install", "sage", "--source", f"astral={server.url}/flat", "--dry-run").returncode == 0


def test_publishers_are_offered_by_system():
    offered = [
        [s.name for s in sources.third_parties("sageattention", e, [])]
        for e in (environment(python=WINDOWS), environment())
    ]
    assert offered == [["comfy-org", "woct0rdho"], ["astral", "comfy-org"]]


def cut(request):
    request.answer((b"{", {"Content-Length": 5000}))


@pytest.mark.parametrize("where", ["listing", "file"])
@pytest.mark.parametrize("source", ["astral", "pip"])
@pytest.mark.parametrize("fault", [404, 429, 503, "stall", "cut"])
def test_failures_end_with_the_right_finding(light, server, tmp_path, monkeypatch, own_pip_index, source, where, fault):
    monkeypatch.setenv("KERNELDOCTOR_TIMEOUT", "1")
    wheel, before = wheels.light_sage(tmp_path), light.snapshot()
    page = PAGE if source == "astral" else "/simple/sageattention/"
    server.json_index(page, wheel)
    server.routes[page if where == "listing" else f"/files/{wheel.name}"] = {"stall": server.stall, "cut": cut}.get(
        fault, fault
    )
    result = from_astral(light, server) if source == "astral" else light.cli("install", "sage", "--yes", "--json")
    absent = (fault, where) == (404, "listing")
    expected = {"no-wheel"} if absent else {"source-unreachable"}
    if (source, where, fault) == ("pip", "file", "cut"):
        expected.add("bad-wheel")  # an older pip notices a cut only by the hash
    assert (result.returncode, result.codes[0] in expected) == (1, True), result.codes
    assert absent or "no-wheel" not in result.codes
    assert light.snapshot() == before


@pytest.mark.parametrize("source", ["astral", "pip"])
def test_a_wrong_hash(light, server, tmp_path, own_pip_index, source):
    before = light.snapshot()
    for page in (PAGE, "/simple/sageattention/"):
        server.json_index(page, wheels.light_sage(tmp_path), digest=lambda _: "0" * 64)
    result = from_astral(light, server) if source == "astral" else light.cli("install", "sage", "--yes", "--json")
    assert (result.returncode, result.codes[0], light.snapshot()) == (1, "bad-wheel", before)


@pytest.mark.parametrize(
    ("page", "code"), [((b"", {"Content-Length": 65 << 20}), "bad-wheel"), (b'{"files": 3}', "source-unreachable")]
)
def test_a_listing_that_cannot_be_used(light, server, page, code):
    server.routes[PAGE] = page
    assert code in from_astral(light, server).codes


@pytest.mark.interpreter
def test_a_pip_index_with_no_hash_is_said_to_have_none(light, server, tmp_path, own_pip_index):
    server.html_index("/simple/sageattention/", wheels.light_sage(tmp_path), hashes=False)
    assert light.cli("install", "sage", "--dry-run", "--json").codes == ["unverified-wheel"]


@pytest.mark.smoke
def test_a_download_resumes_and_is_then_served_from_the_cache(light, server, tmp_path):
    wheel = wheels.light_sage(tmp_path)
    data, ranges = wheel.read_bytes(), []

    def flaky(request):
        ranges.append(request.headers["Range"])
        if len(ranges) == 1:
            request.answer((data[:300], {"Content-Length": len(data)}))
        else:
            request.answer((data[300:], {"Content-Range": f"bytes 300-{len(data) - 1}/{len(data)}"}), 206)

    server.json_index(PAGE, wheel)
    server.routes[f"/files/{wheel.name}"] = flaky
    assert from_astral(light, server, "--dry-run").returncode == from_astral(light, server).returncode == 0
    assert (ranges, server.count(PAGE)) == ([None, "bytes=300-"], 1)


def test_a_wheelhouse_is_tried_first_and_no_index_overrules_a_source(light, server, tmp_path):
    server.json_index(PAGE, wheels.light_sage(tmp_path, "2.9"))
    assert from_astral(light, server, "--no-index").returncode == 1
    wheels.light_sage(tmp_path / "my house")
    assert from_astral(light, server, "--find-links", tmp_path / "my house").doc["steps"][0]["version"] == "2.2.0"
    assert server.requests == []


@pytest.fixture
def publishers(monkeypatch, server, tmp_path, own_pip_index):
    """The catalogue as it is, with every publisher's address moved to the loopback server."""
    moved = [s._replace(url=s.url and f"{server.url}/{s.name}/{s.url.split('/', 3)[3]}") for s in catalogue.sources()]
    monkeypatch.setattr(catalogue, "sources", lambda: moved)
    monkeypatch.delenv("KERNELDOCTOR_SOURCES")
    server.json_index(f"/astral{PAGE}", wheels.light_sage(tmp_path))
    return lambda: {path.split("/")[1] for _, path, _ in server.requests} - {"simple", "files"}


@posix_only("its publishers serve Linux")
def test_no_third_party_is_contacted_without_consent(light, publishers):
    report = install("sage", python=light.python)
    assert (report.ok, publishers()) == (False, set())
    assert "--source astral" in report.findings[0].fix
    assert not install("flash", python=light.python).ok
    assert publishers() == {"dao-ailab"}
    assert install("sage", python=light.python, consent=lambda _, offered: offered[:1]).ok
    assert publishers() == {"dao-ailab", "astral"}


@posix_only("its publishers serve Linux")
def test_an_app_takes_an_unhashed_wheel_only_from_a_source_that_was_named(light, server, tmp_path, publishers):
    server.releases("x", light_flash(tmp_path), hashes=False)
    server.routes["/dao-ailab/repos/Dao-AILab/flash-attention/releases"] = server.routes["/repos/x/releases?page=2"]
    machine = scan(Settings(str(light.python), "sm_86"))
    for named, expected in (((), ["unverified-wheel"]), (("dao-ailab",), [])):
        (candidate,) = [*Finder(machine, Settings(sources=named), None, unattended=True).tiers("flash-attn")][
            1
        ].candidates
        assert [finding.code for finding in listed_faults(candidate, machine.env)] == expected


def test_a_token_goes_only_to_its_own_host_and_paging_stays_there(server):
    with contextlib.closing(Server()) as other:
        other.routes["/"] = b"[]"
        server.routes["/moved"] = lambda request: request.answer((b"", {"Location": other.url}), 302)
        server.routes["/paged"] = b"[]", {"Link": f'<{other.url}>; rel="next"'}
        http = Http({origin(server.url): "secret"})
        http.get(f"{server.url}/moved")
        with pytest.raises(Exception, match="another host"):
            list(http.pages(f"{server.url}/paged"))
        assert server.requests[0][2]["Authorization"] == "Bearer secret"
        assert ["Authorization" in headers for *_, headers in other.requests] == [False]


def test_a_proxy_is_used(server, monkeypatch, closed_port):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url)
    server.routes[f"{closed_port}/page"] = b"through the proxy"
    assert Http().get(f"{closed_port}/page").body == b"through the proxy"


@given(st.text(alphabet="<>a hrefs='\"/:#.%2Bwhl&;!-[", max_size=80))
def test_a_page_never_links_to_local_files(text):
    with contextlib.suppress(*MALFORMED):
        links = sources.parse_page(
            "https://127.0.0.1/", f"<a href='file:///etc/a.whl'><a href='{text}'>{text}".encode()
        )
        assert all(link.url.startswith(("http:", "https:")) for link in links)


@posix_only("a pseudo-terminal")
@pytest.mark.parametrize(("answer", "status"), [(b"y\n", 0), (b"n\n", 1)])
def test_a_terminal_is_asked(light, house, answer, status):
    wheels.light_sage(house)
    main, terminal = os.openpty()
    os.write(main, answer)
    command = [sys.executable, "-m", "kerneldoctor", "install", "sage", "--python", light.python]
    result = subprocess.run(command, stdin=terminal, capture_output=True, text=True, cwd=ROOT, timeout=120)
    assert (result.returncode, (light.site / "sageattention").exists()) == (status, not status)
    assert result.stderr.index("add sageattention 2.2.0") < result.stderr.index("Install?")


@pytest.mark.smoke
def test_download_gives_what_plain_pip_accepts(light, house, tmp_path):
    light_flash(house, requires=["einops"], filename="flash_attn-2.8.3+cu12torch2.9cxx11abiTRUE-py3-none-any.whl")
    wheels.wheel(house, "einops", "0.8", {"einops.py": ""})
    before, dest = light.snapshot(), tmp_path / "out"
    assert light.cli("download", "flash", "--dest", dest, "--json").returncode == 0
    wheels.light_sage(house)
    assert light.cli("download", "sage", "--dest", dest).returncode == 0  # adds to the same file
    assert light.snapshot() == before
    light.pip("install", "--no-deps", "--require-hashes", "-r", dest.rename(tmp_path / "moved") / "requirements.txt")
    assert light.cli("check", "flash", "sage").returncode == 0
    (tmp_path / "requirements.txt").write_text("mine\n")
    assert light.cli("download", "flash", "--dest", tmp_path).returncode == 2
    assert (tmp_path / "requirements.txt").read_text() == "mine\n"


def test_an_older_pip_that_lists_source_releases_is_not_believed(light, server, request):
    """pip 23.2.1, which Python 3.11's venv brings, ignores --only-binary when it lists versions."""
    (light.site / "pip.pth").write_text(str(layer("pip==23.2.1")), encoding="utf-8")
    request.getfixturevalue("own_pip_index")  # only now: that pip comes from the registry
    server.routes["/simple/flash-attn/"] = (
        b"<a href='/flash_attn-2.8.3.tar.gz'>source</a>",
        {"Content-Type": "text/html"},
    )
    result = light.cli("install", "flash", "--yes", "--json")
    assert (result.codes[0], result.doc["rejected"]) == ("no-wheel", [])
