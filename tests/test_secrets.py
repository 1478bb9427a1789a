"""Tokens and passwords in an address reach the server, and nothing else."""

import base64
import json
import os

import pytest

from kerneldoctor import UsageError, check, document, explain, install
from kerneldoctor.core.settings import load
from kerneldoctor.core.text import redact, tokens_in
from kerneldoctor.installer import request
from kerneldoctor.rules import fixes
from tests.support import wheels
from tests.support.facts import environment

TOKEN = "Zk3vQ9xWm27LpTa8"


def publish(server, wheel, prefix):
    page = f"<a href='../../files/{wheel.name}#sha256={wheels.sha256(wheel)}'>a</a>"
    server.routes[f"{prefix}/simple/sageattention/"] = page.encode(), {"Content-Type": "text/html"}
    server.routes[f"{prefix}/files/{wheel.name}"] = wheel.read_bytes()


def leaks(tmp_path, text, *secrets):
    """Where any of them shows: in this text, or in a file that was stored or installed."""
    files = [path for name in ("kd-home", "kd-cache", "light") for path in (tmp_path / name).rglob("*.json")]
    places = {"output": text, **{path: path.read_text(encoding="utf-8") for path in files}}
    return [place for place, content in places.items() if any(secret in content for secret in secrets)]


def test_a_token_in_a_path_and_a_password_with_a_comma(light, server, tmp_path):
    publish(server, wheels.light_sage(tmp_path), f"/{TOKEN}")
    sources = f"mine={server.url}/{TOKEN}/simple,gone={server.url}/t/abc123".replace("//", "//me:left,right@")
    result = light.cli("install", "sage", "--yes", "--json", env={"KERNELDOCTOR_SOURCES": sources})
    assert result.returncode == 0, result.stdout
    assert "/****/files/sageattention" in result.doc["steps"][0]["url"]
    assert {headers["Authorization"] for *_, headers in server.requests} == {
        f"Basic {base64.b64encode(b'me:left,right').decode()}"
    }
    assert leaks(tmp_path, result.stdout + result.stderr, TOKEN, "abc123", "left,", "left%", "right@") == []


@pytest.mark.parametrize("answers", [pytest.param(True, marks=pytest.mark.slow), False])
def test_a_token_that_only_pip_knows(light, server, tmp_path, monkeypatch, closed_port, answers):
    token = f"{TOKEN}{answers}"  # this process has not met it yet
    publish(server, wheels.light_sage(tmp_path), f"/{token}")
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    config = tmp_path / "pip.conf"
    config.write_text(f"[global]\nindex-url = {server.url if answers else closed_port}/{token}/simple\n", "utf-8")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(config))
    text = json.dumps(document(install("sage", python=light.python, dry_run=True)))
    assert ("/****/" in text, leaks(tmp_path, text, token)) == (True, [])


@pytest.mark.parametrize("variable", ["KERNELDOCTOR_SOURCES", "KERNELDOCTOR_FIND_LINKS"])
@pytest.mark.parametrize(
    "address", ["me:LEFT,RIGHT@HOST/x", "me:LEFT RIGHT@HOST/x", "me:LEFT/,#RIGHT@HOST/x", "HOST/x?token=LEFT,RIGHT"]
)
def test_no_half_of_a_secret_is_shown(light, server, tmp_path, monkeypatch, variable, address):
    url = f"http://{address}".replace("HOST", server.url.removeprefix("http://"))
    monkeypatch.setenv("KERNELDOCTOR_SOURCES", f"other={server.url}")
    monkeypatch.setenv(variable, f"mine={url}" if variable.endswith("SOURCES") else url)
    try:
        text = json.dumps(document(install("sage", python=light.python, dry_run=True)))
    except UsageError as exc:
        assert "@" not in address or "answered 404" in str(exc)
        text = str(exc)
    assert leaks(tmp_path, text, "LEFT", "RIGHT") == []


def test_a_token_in_the_hubs_address_in_a_uv_project_or_in_a_paste(light, server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"{server.url}/{TOKEN}hub")
    server.every = 400
    reports = [install("flash_hub", python=light.python, dry_run=True)]
    info = light.site / "sageattention-2.2.0.dist-info"
    info.mkdir()
    origin = {"url": f"{server.url}/{TOKEN}uv/sageattention-2.2.0-py3-none-any.whl", "archive_info": {}}
    (info / "direct_url.json").write_text(json.dumps(origin), encoding="utf-8")
    (tmp_path / "uv.lock").touch()
    monkeypatch.setenv("UV_PROJECT_ENVIRONMENT", "light")
    reports.append(check(python=light.python))
    reports.append(explain(f"error [source-unreachable] {server.url}/{TOKEN}paste/simple/ answered 500"))
    for report in reports:
        text = json.dumps(document(report))
        assert ("/****/" in text, TOKEN in text) == (True, False)


def test_a_printed_command_leaves_a_masked_address_to_its_variable(monkeypatch):
    env, index, links = environment(), "mine=http://127.0.0.1/zzkxvwpjhtrm/simple", "http://me:pw@127.0.0.1/x"
    monkeypatch.setenv("KERNELDOCTOR_SOURCES", f"{index},pip")
    monkeypatch.setenv("KERNELDOCTOR_FIND_LINKS", links)
    options = load(find_links="house")
    expected = ("kerneldoctor", "install", "kitchen", "--find-links", "house")
    assert request.Request("install", (), options).command(env, "kitchen").argv == expected
    assert request.Request("install", (), options).repeating(fixes.install(env, "kitchen")).argv == expected
    assert "/****/" in request.Request("install", (), load(sources=index)).repeating(fixes.install(env, "kitchen"))


@pytest.mark.parametrize("folder", ["datascience", TOKEN])
def test_next_never_has_a_hidden_part(light, server, tmp_path, folder):
    server.html_index(
        f"/{folder}/", wheels.wheel(tmp_path, "comfy-kitchen", "0.2.44", {"comfy_kitchen/__init__.py": ""})
    )
    url = f"{server.url}/{folder}/"
    report = install("flash", python=light.python, find_links=url, no_index=True)
    assert any("kitchen" in (finding.command or ()) for finding in report.findings)
    assert report.next is None if folder == TOKEN else {"kitchen", url} <= set(report.next)


def test_a_short_query_value_is_hidden_only_in_a_query():
    load(find_links="http://127.0.0.1/x?team=vision")
    assert redact("http://127.0.0.1/vision/?team=vision") == "http://127.0.0.1/vision/?team=****"


def test_what_an_app_stores_holds_no_variables_value(app, tmp_path):
    app.add(wheels.light_sage(tmp_path))
    assert app.ask('"best"', TRITON_REDIS_PASSWORD=TOKEN, XFORMERS_KEY=TOKEN)[:2] == ["sage", True]
    assert list(tmp_path.glob("kd-cache/**/*.json")) and leaks(tmp_path, "", TOKEN) == []


@pytest.mark.parametrize(
    ("path", "hidden"),
    [
        ("/t/xy-12/simple", "xy-12"),
        ("/3f2b8c1e-9d4a-4c7b-8e21-5a6f0b9c7d13/simple", "3f2b8c1e-9d4a-4c7b-8e21-5a6f0b9c7d13"),
        (f"/{'0a' * 32}/simple", "0a" * 32),
        ("/qwhzkdjrmvnxbtplsc/simple", "qwhzkdjrmvnxbtplsc"),
        ("/qzkxvwpjhtrm/simple", "qzkxvwpjhtrm"),
        (f"/releases-of-the-team-{TOKEN}/simple", f"releases-of-the-team-{TOKEN}"),
        ("/datascience/prebuilt/MachineLearning/team42builds/k8s-builds/tokenizers/sdxlturbo/flux1dev/", None),
        ("/20260115T120000Z/manylinux2014_x86_64/wan2.2-i2v-14b/a100-h100-b200/GPUWheels/rtx4090builds/", None),
        ("/k8s-gpu-a100x8/8xH100-80GB-sxm5/aws-p4d-24xlarge/dgx_b200_x8/gke-l4x2-k3s/mi300x-hpc-v2/", None),
        (f"/k8s-gpu-{TOKEN}/simple", f"k8s-gpu-{TOKEN}"),
        ("/wheels/?pass=horse", "horse"),
        ("/qzkx-vwpj-htrm/simple", "qzkx-vwpj-htrm"),
        ("/ml-py311-x86_64/wheelhouse/simple/markupsafe/", None),
        ("/wheels/?k=a1b2c3d4e5", "a1b2c3d4e5"),
        ("/artifactory/api/pypi/ml-platform_remote/simple/sageattention/", None),
        ("/whl/nightly/{channel}/rocm7.1/cu128torch2.9/v2.2.0-windows.post4/", None),
        ("/api/v3/repos/woct0rdho/SageAttention/releases", None),
        ("/files/flash_attn-2.8.3%2Bcu12torch2.9cxx11abiTRUE-py3-none-any.whl", None),
    ],
)
def test_what_counts_as_a_token(path, hidden):
    assert tokens_in(f"http://127.0.0.1{path}") == {hidden} - {None}
