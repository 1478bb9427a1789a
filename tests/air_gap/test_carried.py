"""Hub kernels that reach a site with no network in a folder."""

import json
import os
import shlex
import shutil

import pytest

from kerneldoctor import UsageError, install, trust
from kerneldoctor.core.environment import App, HubKernel, HubRef, Package
from kerneldoctor.hub import fetch, grants, local
from kerneldoctor.hub.fetch import HubSources, resolve
from kerneldoctor.rules import apps
from kerneldoctor.rules.status import attn_implementation
from tests.air_gap.samples import CODE, FLASH3, HELPER, REF, SAGE
from tests.support import wheels
from tests.support.envs import ON_WINDOWS, ROOT, Venv, layer, registry_wheel, run
from tests.support.facts import codes, environment


@pytest.fixture
def carried(hub, save, tmp_path):
    """A folder with FlashAttention 3 in it, whose `resolve` is the first step of an install on the target."""
    commit = hub.publish(FLASH3, "v1", CODE, digest=False)
    assert save("flash3").ok
    hub.requests.clear()
    return commit, tmp_path / "out"


def put(folder, vouch=None, ref=REF):
    """What an install does with a Hub kernel, without its test."""
    remotes = resolve(ref, environment("9.0"), HubSources((str(folder),), True, vouch))
    for remote in remotes:
        fetch.record(remote, fetch.download(remote, None))
        fetch.share(remote)
    return remotes


def refusal(folder, **options):
    with pytest.raises(fetch.KernelDoctorError) as raised:
        put(folder, **options)
    return raised.value


def located(ref=REF, **variables):
    found = local.locate(ref, environment("9.0", variables=variables), thorough=True)
    return [build.commit for build in found.builds] or codes(found.findings)


def test_a_folders_claim_is_not_trust(carried, hub, tmp_path):
    commit, folder = carried
    for vouch in (None, lambda offer: False):
        fault = refusal(folder, vouch=vouch)
        assert (fault.code, fault.fix.argv[2:]) == (
            "hub-untrusted",
            (f"{FLASH3}@{commit}", "--find-links", str(folder)),
        )
    assert (located(), grants.in_force()[0]) == ([], [])

    put(folder, vouch=lambda offer: (offer.commit, offer.publisher_trusted) == (commit, False))
    assert located() == [commit]
    assert not (tmp_path / "hf").exists()  # so plain diffusers has nothing to take for the publisher's
    assert trust(FLASH3, revoke=True).ok
    assert located() == located(DIFFUSERS_TRUST_REMOTE_KERNELS="1") == ["hub-untrusted"]
    assert hub.requests == []


def test_transformers_is_not_sent_to_the_hub_for_a_carried_kernel():
    packages = (Package("transformers", "5.10.4"), Package("kernels", "0.12.3"))
    for carried, value in ((False, f"{FLASH3}@{'a' * 40}"), (True, "sdpa")):
        kernel = HubKernel(FLASH3, "a" * 40, "torch-cuda", carried=carried)
        env = environment("9.0", *packages, hub={"_flash_3_hub": kernel}, app=App("transformers"))
        assert attn_implementation(env, "_flash_3_hub") == value
        assert ("ensure_backend" in apps.how_to_use(env, ["_flash_3_hub"]).line) == carried


def test_a_grant_needs_no_network_and_moves_the_site_to_a_new_commit(carried, hub, save, light, monkeypatch):
    first, folder = carried
    assert trust(FLASH3, find_links=folder, python=light.python).offer.commit == first
    (remote,) = put(folder)
    assert hub.requests == []
    shutil.rmtree(remote.build.folder)  # or this download would save that one
    second = hub.publish(FLASH3, "v1", {"__init__.py": "newer = 1"})
    assert save("flash3").ok
    put(folder)
    assert located() == [first]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert trust(f"{FLASH3}@{second}", python=light.python).ok
    put(folder)
    assert located() == [second]


def rewrite(build, **fields):
    path = build / "kernel.json"
    path.write_text(json.dumps({**json.loads(path.read_bytes()), **fields}), encoding="utf-8")


def lead_out(build):
    target = build.parents[3] / "ops.py"
    (build / "files/inner/ops.py").rename(target)
    (build / "files/inner/ops.py").symlink_to(target)


def test_a_folder_that_is_not_as_it_was_saved_is_refused(carried, hub, tmp_path, monkeypatch):
    commit, whole = carried
    monkeypatch.setenv("KERNELDOCTOR_TRUST", f"{FLASH3}@{commit}")
    entry = {"sha256": "0" * 64, "size": 0}
    harms = {
        "__init__.py has changed": lambda build: (build / "files/__init__.py").write_bytes(
            b"flash_attn_func = input\n"
        ),
        "inner/ops.py is missing": lambda build: (build / "files/inner/ops.py").unlink(),
        "stray.py does not belong": lambda build: (build / "files/stray.py").touch(),
        "kernel.json is missing": lambda build: (build / "kernel.json").unlink(),
        "cannot be read": lambda build: (build / "kernel.json").write_bytes(b'{"format": 1, "re'),
        "'../../x.py' leaves the folder": lambda build: rewrite(build, files={"../../x.py": entry}),
        "'C:x.py' leaves the folder": lambda build: rewrite(build, files={"C:x.py": entry}),
        "no build": lambda build: rewrite(build, variant="../torch-cuda"),
        "another repository": lambda build: rewrite(build, repo=SAGE),
        "has format 2": lambda build: rewrite(build, format=2),
        **({} if ON_WINDOWS else {"leads out of the folder": lead_out}),
    }
    for number, (says, harm) in enumerate(harms.items()):
        folder = shutil.copytree(whole, tmp_path / str(number))
        harm(next(folder.glob("hub-kernels/*/*")))
        assert says in refusal(folder).message
    assert "hold no" in refusal(whole, ref=HubRef(HELPER, "v2")).message
    assert (hub.requests, (tmp_path / "kd-home").exists()) == ([], False)

    manifest = next(whole.glob("hub-kernels/*/*/kernel.json"))
    manifest.write_text(manifest.read_text(encoding="utf-8"), encoding="utf-16", newline="\r\n")
    (remote,) = put(whole)
    with open(os.path.join(remote.build.folder, "__init__.py"), "ab") as file:
        file.write(b"# edited")
    assert located() == ["hub-tampered"]
    put(whole)
    assert located() == [commit]


def test_a_download_mends_its_own_files_and_no_others(carried, save):
    _, folder = carried
    module = next(folder.glob("hub-kernels/*/*/files/__init__.py"))
    module.write_bytes(b"damaged")
    assert (save("flash3").ok, module.read_text(encoding="utf-8")) == (True, CODE["__init__.py"])
    module.with_name("notes.txt").touch()
    with pytest.raises(UsageError, match="not kerneldoctor's"):
        save("flash3")
    assert module.with_name("notes.txt").exists()
    assert not list(folder.rglob("*.part"))


def test_yes_is_no_grant_and_an_app_needs_one(carried, hub, app):
    _, folder = carried
    result = app.cli("install", "flash3", "--gpu", "9.0", "--no-index", "--find-links", folder, "--yes", "--json")
    assert (result.returncode, result.codes[0]) == (1, "hub-untrusted")
    name, _, found = app.ask(f"'flash3', gpu='9.0', no_index=True, find_links={str(folder)!a}")
    assert (name, found[0], hub.requests) == ("native", "hub-untrusted", [])


def test_a_yes_at_the_prompt_is_kept_only_with_the_install(carried, light):
    _, folder = carried
    options = {"python": light.python, "gpu": "9.0", "no_index": True, "find_links": folder}
    report = install("flash3", vouch=lambda offer: True, confirm=lambda plan: False, **options)
    assert (codes(report.findings), len(report.hub), grants.in_force()[0]) == (["install-refused"], 1, [])


FORWARD = """
import json, socket, torch, kerneldoctor
from tests.support.models import tiny_flux
assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
torch.set_grad_enabled(False)
model, inputs = tiny_flux()
native = model(**inputs)[0]
try:
    model.set_attention_backend("_flash_3_hub")
except Exception:
    pass
else:
    raise SystemExit("plain diffusers has loaded it")
calls = []
for name in ("flash3", "sage"):
    report = kerneldoctor.ensure_backend(name, strict=True).apply(model)
    assert torch.allclose(model(**inputs)[0], native, atol=0.02)
    calls.append(report.kernel_calls)
print(json.dumps(calls))
"""


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.essential
def test_what_was_saved_installs_and_runs_with_no_network(venv, hub, tmp_path, monkeypatch):
    if not shutil.which("unshare") or run("unshare", "-n", "true").returncode:
        pytest.skip("a network namespace cannot be made here")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    shelf, folder, report = tmp_path / "shelf", tmp_path / "carried", tmp_path / "saved.json"
    wheels.sage(shelf)
    for requirement in ("kernels", "tomlkit"):
        shutil.copy(registry_wheel(requirement), shelf)
    hub.publish(FLASH3, "v1", kernel_depends=[{"repo-id": HELPER, "version": 2}])
    hub.publish(HELPER, "v2", CODE)

    def offline(*argv, **env):
        result = run("unshare", "-n", *argv, env=env)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    report.write_text(offline(venv.python, "-m", "kerneldoctor", "check", "--gpu", "9.0", "--json"), encoding="utf-8")
    needs = ("click", "packaging", "requests", "charset-normalizer", "filelock")
    laptop = Venv(tmp_path / "laptop", layer(*needs, deps=True))  # it has no torch
    words = ["download", "flash3", "sage", "--replay", report, "--dest", folder, "--find-links", shelf]
    env = {"KERNELDOCTOR_HOME": tmp_path / "other", "PIP_NO_INDEX": 1}
    saved = run(laptop.python, "-m", "kerneldoctor", *words, "--json", env=env)
    assert saved.returncode == 0, saved.stdout + saved.stderr
    shutil.rmtree(shelf)
    for line in json.loads(saved.stdout)["on_target"]:
        offline(*shlex.split(line), "--yes")
    assert json.loads(offline(venv.python, "-c", FORWARD, KERNELDOCTOR_GPU="9.0", HF_HUB_OFFLINE="1")) == [2, 2]
    assert set(hub.ran()) == {FLASH3}
