"""Whom kerneldoctor connects to, with which token, and where it listens."""

import json
import socket
import sys

import pytest

import kerneldoctor
from kerneldoctor import KernelDoctorError, cluster
from kerneldoctor.hub.client import Hub
from kerneldoctor.probe.job import Job, listen
from tests.support import wheels
from tests.support.facts import codes
from tests.support.nodes import free_port

FLASH3 = "kernels-community/flash-attn3"


@pytest.mark.parametrize("by_variable", [False, True])
def test_no_index_asks_neither_the_hub_nor_an_index(app, hub, server, tmp_path, monkeypatch, by_variable):
    hub.publish(FLASH3, "v1")
    wheels.wheel(tmp_path / "shelf", "kernels", "0.19.3", {"kernels/__init__.py": ""})
    for name, value in {"HF_TOKEN": "made-up", "PIP_INDEX_URL": server.url, "KERNELDOCTOR_GPU": "9.0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("KERNELDOCTOR_SOURCES", f"pip,astral={server.url}")
    monkeypatch.setenv("KERNELDOCTOR_FIND_LINKS", str(tmp_path / "shelf"))
    if by_variable:
        monkeypatch.setenv("KERNELDOCTOR_NO_INDEX", "1")
        assert codes(kerneldoctor.trust(FLASH3, python=app.python).findings, "error") == ["hub-unreachable"]
    options = {"python": app.python, "no_index": not by_variable}
    refused = kerneldoctor.install("flash3", **options).findings[0]
    assert (refused.code, "Leave out --no-index" in refused.fix) == ("hub-no-variant", True)
    kerneldoctor.install(**options)
    kerneldoctor.fix(**options)
    assert not kerneldoctor.download("flash3", dest=tmp_path / "out", **options).ok
    assert app.ask(f"'flash3', 'best', no_index={not by_variable}")[0] == "native"
    assert (hub.requests, server.requests, hub.ran()) == ([], [], [])


def test_no_index_follows_no_link_to_a_host_that_was_not_given(light, server, tmp_path):
    wheel, page = wheels.light_sage(tmp_path), tmp_path / "links.html"
    server.html_index("/empty/")
    server.routes[f"/{wheel.name}"] = wheel.read_bytes()
    page.write_text(f"<a href='{server.url}/{wheel.name}'>a</a>", encoding="utf-8")
    options = {"python": light.python, "no_index": True, "dry_run": True}
    report = kerneldoctor.install("sage", find_links=page, **options)
    assert (report.ok, "source-consent" in codes(report.findings), server.requests) == (False, True, [])
    assert kerneldoctor.install("sage", find_links=[page, f"{server.url}/empty/"], **options).ok


def only_for(hub, *accepted):
    """Has the Hub answer 401 to any other Authorization."""

    def answer(request):
        allowed = request.headers.get("Authorization") in accepted
        request.answer(hub.routes.get(request.path.partition("?")[0], 404) if allowed else 401)

    hub.every = answer


def test_a_public_kernel_is_had_in_spite_of_an_expired_token(hub, monkeypatch):
    commit = hub.publish(FLASH3, "v1")
    monkeypatch.setenv("HF_TOKEN", "expired")
    only_for(hub, None)
    client = Hub()
    revision = client.revision(FLASH3, "v1")
    assert (revision.commit, bool(client.files(revision))) == (commit, True)
    assert [headers.get("Authorization") for *_, headers in hub.requests] == ["Bearer expired", None, None]
    only_for(hub)
    with pytest.raises(KernelDoctorError) as raised:
        Hub().revision(FLASH3, "v1")
    assert "hf auth login" in raised.value.fix


@pytest.mark.torch
def test_huggingface_hub_renews_an_expired_login(hub, tmp_path):
    commit = hub.publish(FLASH3, "v1")
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/token").write_text("expired")
    (tmp_path / "hf/stored_tokens").write_text("[me]\nhf_token = expired\nrefresh_token = again\nexpires_at = 1\n")
    only_for(hub, "Bearer renewed")
    hub.posts["/oauth/token"] = json.dumps({"access_token": "renewed", "expires_in": 999_999}).encode()
    assert Hub().revision(FLASH3, "v1").commit == commit


@pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")
@pytest.mark.parametrize(
    ("address", "nodes", "bound"),
    [
        ("127.0.0.2", ("a", "b"), "127.0.0.2"),
        ("localhost", ("a", "b"), "127.0.0.1"),
        ("debian", ("debian",), "127.0.1.1"),
        ("debian", ("debian", "b"), None),
    ],
)
def test_which_address_the_store_takes(monkeypatch, address, nodes, bound):
    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *a, **k: real(host.replace("debian", "127.0.1.1"), *a, **k))
    listener = listen(Job(0, 2, 0, "a", address, free_port(), nodes=nodes))
    assert (listener and listener.getsockname()[0]) == bound
    if listener:
        listener.close()


@pytest.mark.torch
@pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")
@pytest.mark.parametrize("libuv", ["1", "0"])
def test_rank_0_listens_on_one_address_and_torch_shares_its_store(monkeypatch, libuv):
    from torch.distributed import TCPStore

    monkeypatch.setenv("USE_LIBUV", libuv)
    monkeypatch.setattr(cluster, "_served", [])
    job = Job(0, 2, 0, "a", "127.0.0.1", free_port(), name="job", nodes=("a", "b"))
    cluster.connect(job, 10).set("key", "value")
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.2", job.port)) != 0
    assert cluster.connect(job, 10).get("key") == b"value"
    shared = TCPStore(job.address, job.port, is_master=True, multi_tenant=True, wait_for_workers=False)
    assert shared.get("kerneldoctor/job/key") == b"value"
