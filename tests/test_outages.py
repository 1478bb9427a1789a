"""A source that is down is a failure, and only what the same sources really lack is remembered."""

import pytest

import kerneldoctor
from kerneldoctor.core.text import shorten
from tests.support import kitchen, wheels
from tests.support.envs import cli
from tests.support.windows import posix_only


@pytest.fixture
def remote(server, house, monkeypatch):
    """A wheelhouse by address that has kitchen, and is the only source."""
    server.html_index("/wheels", kitchen.light(house))
    monkeypatch.setenv("KERNELDOCTOR_FIND_LINKS", f"{server.url}/wheels")
    monkeypatch.setenv("KERNELDOCTOR_TIMEOUT", "0.2")
    return server


def faults(report):
    return {finding.code for finding in report.findings if finding.severity == "error"}


@pytest.mark.parametrize("how", ["503", "stall", "refuse", "file"])
def test_an_outage_fails_and_hides_no_step(light, remote, closed_port, tmp_path, monkeypatch, how):
    if how == "refuse":
        monkeypatch.setenv("KERNELDOCTOR_FIND_LINKS", closed_port)
    elif how == "file":
        remote.routes.update({path: 503 for path in remote.routes if path.endswith(".whl")})
    else:
        remote.every = 503 if how == "503" else remote.stall
    installed = kerneldoctor.install(python=light.python)
    saved = kerneldoctor.download("best", dest=tmp_path / "out", python=light.python)
    for report in (installed, saved):
        assert (report.ok, faults(report), report.next) == (False, {"source-unreachable"}, None)
    assert "install" in kerneldoctor.check(python=light.python).next


def test_pips_index_is_down_and_comes_back(light, server, house, monkeypatch):
    for name in ("KERNELDOCTOR_FIND_LINKS", "KERNELDOCTOR_NO_INDEX"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("KERNELDOCTOR_SOURCES", f"pip={server.url}/simple")
    monkeypatch.setenv("KERNELDOCTOR_GPU", "T4")
    server.html_index("/simple/comfy-kitchen/", kitchen.light(house))
    server.every = 503
    result = light.cli("install", "--yes", "--json")
    assert (result.returncode, result.codes) == (1, ["source-unreachable"])
    server.every = None
    assert cli(*light.cli("check", "--json").next, "--yes", "--json").doc["best"] == "kitchen"


@posix_only("the Hub's builds are for Linux")
@pytest.mark.parametrize("gpus", ["H100", "H100,B200"])
def test_the_hub_is_down(light, hub, server, tmp_path, gpus):
    hub.every = 503
    options = {"python": light.python, "gpu": gpus}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELDOCTOR_SOURCES", f"mirror={server.url}")
        for report in (kerneldoctor.install(**options), kerneldoctor.download("best", dest=tmp_path / "o", **options)):
            assert (report.ok, faults(report)) == (False, {"hub-unreachable"})
        assert "_flash_3_hub" not in kerneldoctor.check(**options).environment.passed_over


def test_torchs_own_kernel_is_no_answer_either(light, remote):
    remote.every = 503
    report = kerneldoctor.install(python=light.python, gpu="RTX 5090", exact=True)
    assert (report.ok, faults(report)) == (False, {"source-unreachable"})


def test_a_kernel_from_a_source_that_answers_is_a_success(light, house, closed_port):
    kitchen.light(house)
    report = kerneldoctor.install(python=light.python, find_links=closed_port)
    assert (report.ok, report.best) == (True, "kitchen")
    assert ("source-unreachable", "warning") in [finding[:2] for finding in report.findings]


def test_fix_and_an_upgrade_are_offered_again_after_an_outage(light, remote, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELDOCTOR_APP", "torch")
    remote.every = 503
    light.add(wheels.light_sage(tmp_path, "1.0.6"))
    assert not kerneldoctor.install("sage", upgrade=True, python=light.python).ok
    assert any("--upgrade" in finding.fix for finding in kerneldoctor.check(python=light.python).findings)
    stale = {"sageattention/_fused.so": wheels.extension(symbols=(wheels.GONE_SYMBOL,), links=())}
    light.add(wheels.light_sage(tmp_path, files=stale))
    report = kerneldoctor.fix(python=light.python)
    assert (report.ok, report.next) == (False, None)
    assert "fix" in kerneldoctor.check(python=light.python).next


def test_a_failure_counts_only_for_the_sources_that_were_asked(light, house, tmp_path, monkeypatch):
    def step():
        return kerneldoctor.check(python=light.python).next

    (tmp_path / "other").mkdir()
    assert kerneldoctor.install(python=light.python, find_links=tmp_path / "other").best == "native"
    assert "install" in step()
    assert (kerneldoctor.install(python=light.python).best, step()) == ("native", None)
    with monkeypatch.context() as patch:
        patch.setenv("PIP_INDEX_URL", "http://127.0.0.1:9/simple")
        assert "install" in step()
    kitchen.light(house)
    assert "install" in step()


@pytest.mark.parametrize("gpus", ["sm_86", "sm_86,sm_89"])
def test_a_bare_install_adds_a_better_kernel_than_sage_1_and_offers_its_upgrade(light, house, tmp_path, gpus):
    options = {"python": light.python, "app": "torch", "gpu": gpus}
    light.add(wheels.light_sage(tmp_path, "1.0.6"))
    wheels.light_sage(house)
    alone = kerneldoctor.install(**options)
    assert (alone.ok, alone.best, alone.changed, "--upgrade" in alone.next) == (True, "sage", False, True)
    kitchen.light(house)
    added = kerneldoctor.install(**options)
    assert (added.best, [step.name for step in added.steps]) == ("kitchen", ["comfy-kitchen"])
    assert kerneldoctor.check(**options).best == "kitchen"
    upgraded = cli(*added.next[added.next.index("install") :], "--yes", "--json").doc
    assert ([step["version"] for step in upgraded["steps"]], upgraded["next"]) == (["2.2.0"], None)


@posix_only("its publishers serve Linux")
@pytest.mark.parametrize("verb", [("install",), ("download", "--dest", "out")])
def test_the_consent_command_keeps_the_version(light, house, tmp_path, verb):
    result = light.cli(*verb, "sageattention>=2.1,<2.2", "--json", cwd=tmp_path)
    (offer,) = [finding for finding in result.doc["findings"] if finding["code"] == "source-consent"]
    assert "sageattention>=2.1,<2.2" in offer["command"] and "'sageattention>=2.1,<2.2'" in offer["fix"]


def test_a_remembered_failure_keeps_its_commands(app, house):
    code = """
    import json, kerneldoctor
    print(json.dumps([[f.code, f.command] for f in kerneldoctor.ensure_backend("sage").findings]))
    """
    first = app.script(code)
    assert any(command for code, command in first if code == "source-consent") and app.script(code) == first


@pytest.mark.parametrize("kind", ["RuntimeError", "OSError", "ValueError"])
def test_what_the_apps_progress_raises_is_the_apps(app, remote, kind):
    code = f"""
    import functools, json, kerneldoctor
    own = {kind}("cancelled")
    def progress(name, done, total):
        raise own
    seen = []
    download = functools.partial(kerneldoctor.download, dest="out")
    for call in (kerneldoctor.ensure_backend, kerneldoctor.install, download):
        try:
            seen.append(str(call("kitchen", progress=progress).findings))
        except Exception as exc:
            seen.append(exc is own)
    print(json.dumps([*seen, kerneldoctor.ensure_backend("kitchen").name]))
    """
    assert app.script(code) == [True, True, True, "kitchen"]


@pytest.mark.parametrize("yes", [(), ("--yes",), ("--dry-run",)])
def test_a_plans_warning_is_printed_once(light, remote, house, yes):
    remote.html_index("/wheels", kitchen.light(house), hashes=False)
    result = light.cli("install", *yes)
    assert (result.stdout + result.stderr).count("[unverified-wheel]") == 1


@pytest.mark.parametrize("verb", [("install", "--yes"), ("download", "best", "--dest", "out")])
@pytest.mark.parametrize("place", ["--find-links={}/typo", "--source=mine={}/repos/a/typo/releases"])
def test_an_address_that_does_not_exist_is_bad_input(light, server, tmp_path, verb, place):
    env = {"KERNELDOCTOR_SOURCES": f"other={server.url}"}
    result = light.cli(*verb, place.format(server.url), "--json", env=env, cwd=tmp_path)
    assert (result.returncode, result.doc["ok"], result.codes) == (2, False, ["bad-input"])
    assert "/typo" in result.stderr


def test_an_index_that_has_no_page_at_all_is_named(light, server):
    report = kerneldoctor.install(python=light.python, gpu="T4", sources=f"mine={server.url}/typo")
    assert any("/typo/" in finding.message for finding in report.findings)


def commands(report):
    return [set(finding.command) for finding in report.findings if finding.runs("install")]


@posix_only("its publishers serve Linux")
def test_printed_commands_keep_what_was_given(light, server, tmp_path):
    options = {"python": light.python, "app": "torch", "sources": f"mine={server.url}"}
    light.add(wheels.light_sage(tmp_path, "1.0.6"))
    (upgrade,) = commands(kerneldoctor.install("sage", **options))
    assert {"--upgrade", options["sources"]} <= upgrade
    assert commands(kerneldoctor.install("sage==1.0.6", **options)) == []
    exact = commands(kerneldoctor.install("flash==2.8.3", "xformers>0", exact=True, **options))
    assert exact and all({"--exact", options["sources"]} <= words and "kitchen" not in words for words in exact)
    assert {"flash==2.8.3", "xformers>0"} <= exact[0]
    server.every = 503
    failed = commands(kerneldoctor.install("sage", upgrade=True, **options))
    assert failed and all({"--upgrade", options["sources"]} <= words for words in failed)


@pytest.mark.parametrize("backend", ["flash3", "flash", "aiter"])
def test_only_what_the_wheelhouse_holds_is_the_next_step(light, house, backend):
    options = {"python": light.python, "gpu": "H100", "dry_run": True}
    wheels.wheel(house, "comfy-kitchen", "0.2.44", {}, tag="py3-none-macosx_11_0_arm64")
    assert kerneldoctor.install(backend, **options).next is None
    kitchen.light(house)
    assert "kitchen" in kerneldoctor.install(backend, **options).next


def test_the_upgrade_is_the_last_line(light, house, tmp_path):
    light.add(wheels.light_sage(tmp_path, "1.0.6"))
    wheels.light_sage(house)
    text = light.cli("install", "--yes", "--app", "torch").stdout
    assert text.splitlines()[-1].startswith("Next: ") and "--upgrade" in text.splitlines()[-1]
    assert "Nothing to do" not in text


def test_sparse_is_said_to_change_the_picture(light, house):
    kitchen.light(house)
    for command in (("install", "sparse", "--dry-run"), ("check", "sparse")):
        assert light.cli(*command).stdout.count("changes the picture") == 1
    assert "sparse is approximate" in light.cli("install", "sparse", "--exact").stderr


def test_a_long_line_is_cut_between_words():
    assert shorten("without your consent: Astral, and others", 27) == "without your consent..."
    assert shorten("x" * 50, 10) == "xxxxxxx..."
