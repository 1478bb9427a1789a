"""The trust decision, its store, the choice of a build, the Hub client, and loading what it fetched."""

import json
import os
import stat
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerneldoctor import KernelDoctorError, check, trust
from kerneldoctor.core import http
from kerneldoctor.core.environment import HubRef
from kerneldoctor.hub import fetch, grants, local, variants
from kerneldoctor.hub.client import Hub
from kerneldoctor.hub.trust import Grant, decide
from tests.support.envs import ON_WINDOWS, cli, layer
from tests.support.facts import environment
from tests.support.windows import posix_only

OLD, NEW = "a" * 40, "b" * 40
SAGE = "SageAttention/sage-attention"
ALL, NONE = {"DIFFUSERS_TRUST_REMOTE_KERNELS": "true"}, {"DIFFUSERS_DISABLE_REMOTE_CODE": "1"}


@pytest.mark.parametrize(
    ("repo", "commit", "seen", "variables", "expected"),
    [
        ("kernels-community/x", None, False, {}, (True, "publisher")),
        ("kernels-community/x", None, True, {**ALL, **NONE}, (False, "disabled")),
        ("kernels-community-x/y", None, False, {}, (False, "no-consent")),
        ("other/x", NEW, True, {}, (True, "publisher")),
        ("owner/granted", OLD, False, {}, (True, "grant")),
        ("owner/granted", OLD, False, ALL, (True, "grant")),
        ("owner/granted", OLD, False, NONE, (False, "disabled")),
        ("owner/granted", NEW, False, {}, (False, "no-consent")),
        ("owner/granted", None, False, {}, (False, "no-consent")),
        ("owner/sibling", OLD, False, {}, (False, "no-consent")),
        ("other/x", NEW, False, ALL, (True, "variable")),
        ("other/x", NEW, False, {"DIFFUSERS_TRUST_REMOTE_KERNELS": "y"}, (False, "no-consent")),
        ("other/x", NEW, False, {"HF_HUB_OFFLINE": "1"}, (False, "no-consent")),
    ],
)
def test_the_decision(repo, commit, seen, variables, expected):
    assert (
        decide(repo, commit, publisher_trusted=seen, grants=[Grant("owner/granted", OLD)], variables=variables)
        == expected
    )


def status(**options):
    return check("sage_hub", gpu="8.6", **options).backends[0].status


@pytest.mark.smoke
def test_trust_shows_what_it_grants_and_needs_a_yes(hub, light):
    commit = hub.publish(SAGE, "v3")
    refused = light.cli("trust", SAGE, "--json")
    assert (refused.returncode, refused.doc["grants"]) == (1, [])
    assert all(text in refused.stderr for text in ("SageAttention, not marked as trusted", commit, "__init__.py"))
    assert light.cli("trust", SAGE.lower(), "--yes").returncode == 0
    assert ON_WINDOWS or not os.stat(grants.store_path()).st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    assert f"{SAGE}@{commit}" in cli("trust").stdout
    assert not trust(f"{SAGE}@v3", revoke=True).ok
    assert trust(SAGE, revoke=True).grants == ()


def test_a_container_carries_a_grant(hub, light, monkeypatch, tmp_path):
    commit = hub.publish(SAGE, "v3")
    trust(SAGE, python=light.python)
    carried = tmp_path / "carried.json"
    os.rename(grants.store_path(), carried)
    assert status(python=light.python) == "untrusted"
    for name, value, expected in (
        ("KERNELDOCTOR_TRUST_FILE", carried, "missing"),
        ("KERNELDOCTOR_TRUST", f"{SAGE}@{commit}", "missing"),
        ("KERNELDOCTOR_TRUST", f"{SAGE}@{commit[:7]} {SAGE}", "untrusted"),
    ):
        with monkeypatch.context() as patch:
            patch.setenv(name, str(value))
            assert status(python=light.python) == expected
            assert trust(SAGE, revoke=True).ok == (expected == "untrusted")


GOOD = {"format": 1, "grants": [{"repo": SAGE, "commit": OLD}]}


@pytest.mark.parametrize(
    ("text", "mode"),
    [
        (json.dumps(GOOD)[:-3], 0o600),
        (json.dumps({**GOOD, "format": 2}), 0o600),
        (json.dumps({"format": 1, "grants": [*GOOD["grants"], {"repo": SAGE, "commit": "main"}]}), 0o600),
        pytest.param(json.dumps(GOOD), 0o666, marks=posix_only("permission bits")),
    ],
)
def test_a_damaged_store_grants_nothing_and_is_not_overwritten(hub, light, tmp_path, text, mode):
    hub.publish(SAGE, "v3")
    store = tmp_path / "kd-home/trust.json"
    store.parent.mkdir()
    store.write_text(text)
    store.chmod(mode)
    assert status(python=light.python) == "untrusted"
    assert [finding.code for finding in trust(SAGE, python=light.python).findings] == ["store-damaged"]
    assert store.read_text() == text


def test_the_best_fitting_build_comes_first():
    fitting = [
        "torch-stable-abi28-cu128-x86_64-linux",
        "torch-2.9-cuda-12.8-cpython-3.9-abi3-x86_64-linux",
        "torch29-cxx11-cu126-x86_64-linux",
        "tvm-ffi01-cu126-x86_64-linux",
        "torch-cuda",
        "torch-universal",
    ]
    others = [
        "torch210-cxx11-cu128-x86_64-linux",
        "torch-stable-abi210-cu128-x86_64-linux",
        "torch29-cxx11-cu129-x86_64-linux",
        "torch29-cxx11-cu118-x86_64-linux",
        "torch29-cxx98-cu128-x86_64-linux",
        "torch29-cxx11-cu128-aarch64-linux",
        "torch29-cxx11-rocm64-x86_64-linux",
        "torch-2.9-cuda-12.8-cpython-3.13-abi3-x86_64-linux",
        "torch-cpu",
        "README.md",
    ]
    assert variants.fitting(sorted(fitting + others), environment()) == fitting


@given(st.text(alphabet="torch-sableiu0129.x_6n/", max_size=40))
def test_any_folder_name_is_a_plain_variant_or_none(name):
    variant = variants.parse(f"torch{name}")
    assert variant is None or "/" not in variant.name


@pytest.mark.parametrize("where", ["variable", "file"])
def test_the_token_is_withheld_on_request(hub, monkeypatch, tmp_path, where):
    hub.publish(SAGE, "v3")
    if where == "variable":
        monkeypatch.setenv("HF_TOKEN", "made-up")
    else:
        (tmp_path / "hf").mkdir()
        (tmp_path / "hf/token").write_text("made-up\n")
    for value in ("0", "1"):
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", value)
        Hub().revision(SAGE, "v3")
    assert [headers.get("Authorization") for _, _, headers in hub.requests] == ["Bearer made-up", None]


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that the HTTP client would have slept."""
    slept = []
    monkeypatch.setattr(http, "time", SimpleNamespace(sleep=slept.append, monotonic=time.monotonic))
    return slept


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"RateLimit": '"api";r=0;t=300', "Retry-After": "7"}, 301),
        ({"RateLimit": '"api";r=40;t=300', "Retry-After": "7"}, 8),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 1),
    ],
)
def test_a_rate_limit_is_waited_out(hub, pauses, headers, expected):
    commit = hub.publish(SAGE, "v3")
    refs = f"/api/kernels/{SAGE}/refs"
    answers = [(429, headers), hub.routes[refs]]
    hub.routes[refs] = lambda request: request.answer(answers.pop(0))
    assert (Hub().revision(SAGE, "v3").commit, pauses) == (commit, [expected])


@pytest.mark.parametrize(
    ("headers", "expected", "says"),
    [
        ({}, [1, 2, 4, 8, 8], "rate-limited"),
        ({"Retry-After": "120"}, [121, 121], "asks to wait 120 s"),
        ({"RateLimit": '"api";r=0;t=3600'}, [], "asks to wait 3600 s"),
    ],
)
def test_waiting_for_the_hub_has_a_bound(hub, pauses, headers, expected, says):
    hub.every = (429, headers)
    with pytest.raises(KernelDoctorError, match=says) as raised:
        Hub().revision(SAGE, "v3")
    assert (raised.value.code, pauses) == ("hub-unreachable", expected)


def test_a_download_with_no_receipt_and_no_ref_does_not_count(hub, light):
    """As one that failed its import test is left: whole, with matching digests, at the granted commit."""
    hub.publish(SAGE, "v3")
    trust(SAGE, python=light.python)
    env, ref = environment(), HubRef(SAGE, "v3")
    remote = fetch.from_hub(ref, env)
    assert "__init__.py" in fetch.download(remote, None).files
    assert local.locate(ref, env, thorough=True) == local.Located()


@pytest.mark.windows
def test_a_kernel_and_its_dependency_load_from_a_path_with_a_colon(app, hub, tmp_path, monkeypatch):
    """With the real `kernels`, which splits its list of local paths there. On Windows every path has one."""
    home = tmp_path / ("hf" if ON_WINDOWS else "c:hf")
    monkeypatch.setenv("HF_HOME", str(home))
    (app.site / "kernels.pth").write_text(str(layer("kernels", deps=True)), encoding="utf-8")
    torch = "from . import version\nfrom .version import __version__\ncompiled_with_cxx11_abi = lambda: True\n"
    (tmp_path / "base/torch/__init__.py").write_text(torch)
    source = "import kernels\nsageattn = kernels.get_kernel_dep('stranger/helper').attend\n"
    hub.publish(
        SAGE, "v3", {"__init__.py": source}, trusted=True, kernel_depends=[{"repo-id": "stranger/helper", "version": 2}]
    )
    hub.publish("stranger/helper", "v2", {"__init__.py": "attend = print"})
    assert app.cli("install", "sage_hub", "--yes", "--json").codes[0] == "hub-untrusted"
    assert trust("stranger/helper", python=app.python).ok
    result = app.cli("install", "sage_hub", "--yes", "--json")
    assert result.status == {"sage_hub": "ready"}, result.stdout
    hub.close()
    assert app.ask('"sage_hub"')[:2] == ["sage_hub", True]
    next(home.glob("hub/*helper/snapshots/*/build/*/__init__.py")).write_text("attend = input")
    name, _, codes = app.ask('"sage_hub"')
    assert (name, codes[0]) == ("native", "hub-tampered")
