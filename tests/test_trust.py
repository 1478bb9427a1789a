"""The trust decision, its store, and the choice of a build."""

import json
import os
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerneldoctor import check, trust
from kerneldoctor.hub import grants, variants
from kerneldoctor.hub.trust import Grant, decide
from tests.support.envs import cli
from tests.support.facts import environment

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


def test_trust_shows_what_it_grants_and_needs_a_yes(hub, light):
    commit = hub.publish(SAGE, "v3")
    refused = light.cli("trust", SAGE, "--json")
    assert (refused.returncode, refused.doc["grants"]) == (1, [])
    assert all(text in refused.stderr for text in ("SageAttention, not marked as trusted", commit, "__init__.py"))
    assert light.cli("trust", SAGE.lower(), "--yes").returncode == 0
    assert stat.S_IMODE(os.stat(grants.store_path()).st_mode) == 0o600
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
        (json.dumps(GOOD), 0o666),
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
