"""`fix`, `uninstall`, and `install` of an upgrade, a version or a file, with real pip in real venvs."""

import json
import os
import random
import shutil
import sys

import jsonschema
import pytest
from uv import find_uv_bin

import kerneldoctor
from kerneldoctor.installer import finder
from tests.support import broken, killing, wheels
from tests.support.envs import SCHEMA, cli, registry_wheel, run, shell, site_packages
from tests.support.facts import paper_package
from tests.support.windows import posix_only

FLUX = "from diffusers import FluxTransformer2DModel"


@pytest.fixture
def place(light, house, tmp_path):
    return broken.Place(light, house, tmp_path / "old")


def installed(venv):
    return sorted(path.name.removesuffix(".dist-info") for path in venv.site.glob("*.dist-info"))


@pytest.mark.smoke
def test_one_transaction_replaces_and_removes_and_undo_says_what_it_brings_back(place, light):
    broken.three_stale_kernels_and_one_wheel(place)
    before = killing.contents(light)
    assert light.cli("check", "--json").next[0] == "fix"
    dry = light.cli("fix", "--dry-run", "--json")
    assert (dry.returncode, sorted(dry.doc["removed"])) == (0, ["flash-attn 2.7.4", "xformers 0.0.32"])
    unconfirmed = light.cli("fix")
    assert (unconfirmed.returncode, killing.contents(light)) == (1, before)
    assert "remove xformers 0.0.32" in unconfirmed.stderr and "replace sageattention 2.1.1" in unconfirmed.stderr
    done = light.cli("fix", "--yes", "--json")
    assert (done.returncode, done.next, installed(light)) == (0, [], ["diffusers-0.43.0", "sageattention-2.2.0"])
    assert " run --python " in done.doc["use"]
    undone = light.cli("undo", "--json")
    assert (undone.returncode, killing.contents(light)) == (0, before)
    assert [finding["severity"] for finding in undone.doc["findings"]] == ["warning"] * 3


def test_with_nothing_broken_nothing_is_written(light, house):
    before = light.snapshot()
    result = light.cli("fix", "--yes")
    assert (result.returncode, "Nothing is broken" in result.stdout, light.snapshot()) == (0, True, before)


def test_what_it_will_not_touch_is_printed(light, house):
    result = light.cli("fix", "--yes", env={"DIFFUSERS_ATTN_BACKEND": "SAGE", "KERNELDOCTOR_GPU": "sm_61"})
    assert result.returncode == 1
    assert "DIFFUSERS_ATTN_BACKEND" in result.stdout and "torch==" in result.stdout


def test_a_kill_between_renames_is_settled_by_the_next_fix(place, light):
    broken.stale_xformers_with_no_wheel(place)
    assert killing.killed(light, "fix", "--yes", before_rename=3)
    assert light.cli("fix", "--yes").returncode == 0
    assert installed(light) == ["diffusers-0.43.0"] and not (light.site / "xformers").exists()


def test_a_failed_install_points_to_fix_and_keeps_the_source_options(place, light, house):
    place.xformers()
    env = {"KERNELDOCTOR_FIND_LINKS": None, "KERNELDOCTOR_NO_INDEX": None}
    result = light.cli("install", "xformers", "--yes", "--no-index", "--find-links", house, "--json", env=env)
    assert result.next[0] == "fix" and result.next[-3:] == ["--find-links", str(house), "--no-index"]
    for later in (result, light.cli("check", "--json", env=env)):
        assert not any({"install", "xformers"} <= set(f["command"] or ()) for f in later.doc["findings"])


def test_an_install_that_was_blocked_is_offered_again_after_the_fix(place, light):
    broken.stale_xformers_and_a_better_kernel(place)
    gpu = ["--gpu", "RTX 3090"]  # printed commands spell it otherwise
    checked = light.cli("check", "--json").doc
    assert all(f["command"] == checked["next"] for f in checked["findings"] if f["severity"] == "error")
    step = cli(*light.cli("install", "--yes", "--json", *gpu).next, "--yes", "--json").next
    (place.house / "sageattention-2.2.0-py3-none-any.whl").unlink()
    assert step[0] == "install" and cli(*step, "--yes").returncode == 0
    assert light.cli("check", "--json", *gpu).next == []


@pytest.mark.torch
@pytest.mark.slow
def test_a_real_xformers_left_behind_by_a_torch_upgrade(venv, house):
    venv.add(registry_wheel("xformers==0.0.33.post2"))
    before, env = killing.contents(venv), {"KERNELDOCTOR_GPU": "sm_89"}
    assert run(venv.python, "-c", FLUX).returncode == 1
    result = venv.cli("fix", "--yes", "--json", env=env)
    assert (result.returncode, result.doc["removed"]) == (0, ["xformers 0.0.33.post2"])
    assert run(venv.python, "-c", FLUX).returncode == 0
    assert "what was restored is broken" in venv.cli("undo", env=env).stdout
    assert killing.contents(venv) == before


@pytest.mark.smoke
def test_uninstall_leaves_no_trace_and_undo_brings_it_back(light, house):
    light.add(killing.versioned_wheel(house, "2.2.0"))
    paper_package(light.site, "my-nodes", "1.0", "sageattention")
    before = killing.contents(light)
    assert light.cli("uninstall", "sage", "--json").codes[0] == "install-refused"
    assert light.cli("uninstall", "sage", "--dry-run").returncode == 0 and killing.contents(light) == before
    result = light.cli("uninstall", "sage", "flash", "--yes", "--json")
    assert (result.doc["removed"], result.codes) == (["sageattention 2.2.0"], ["package-missing", "dependency-missing"])
    assert {name for name in killing.contents(light) if "sage" in name} == set()
    assert light.cli("undo", "--json").doc["restored"] == ["sageattention 2.2.0"]
    assert killing.contents(light) == before


@pytest.mark.parametrize("word", ["torch", "native", "best", "flash3", "numpy", "--yes"])
def test_uninstall_takes_only_kernel_packages(light, word):
    assert light.cli("uninstall", word, "--json").returncode == 2


def test_an_upgrade_takes_only_a_later_release_that_fits(place, light, house):
    place.good_sage(version="2.1.1")
    wheels.light_sage(house, "2.1.1")
    wheels.light_sage(house, "2.3.0", files=broken.binary("sageattention/_fused"))
    kept = light.cli("install", "sage", "--upgrade", "--yes", "--json")
    assert (kept.returncode, kept.doc["changed"]) == (0, False)
    wheels.light_sage(house, "2.2.0")
    assert not light.cli("install", "sage", "--yes", "--json").doc["changed"]
    assert light.cli("install", "--upgrade", "--yes").returncode == 0
    assert installed(light) == ["sageattention-2.2.0"]


def test_a_version_is_taken_as_typed(light, house):
    for version in ("2.1.1", "2.2.0+cu128", "2.3.0"):
        wheels.light_sage(house, version)
    for typed, expected in [("sageattention==2.2.0", "2.2.0+cu128"), ("sage<2.2", "2.1.1"), ("sage>=2", "2.1.1")]:
        assert light.cli("install", typed, "--yes").returncode == 0
        assert installed(light) == [f"sageattention-{expected}"]
    absent = light.cli("install", "sage==9", "--yes", "--json")
    assert (absent.returncode, absent.codes[0], installed(light)) == (1, "no-wheel", ["sageattention-2.1.1"])


@pytest.mark.parametrize("typed", ["sage==", "sage=2.2", "cudnn==9", "flash3==1", "torch==2.9.1", "absent.whl"])
def test_what_names_no_version_of_a_kernel_is_bad_usage(light, house, typed):
    assert light.cli("install", typed, "--yes", "--json").returncode == 2


def test_a_file_is_judged_by_its_content_and_replaces_a_build_of_the_same_version(place, light, house, tmp_path):
    place.good_sage(version="2.2.0+cu128")
    wheels.light_sage(house, "2.3.0")
    stale = wheels.light_sage(tmp_path / "stale", files=broken.binary("sageattention/_fused"))
    assert "torch-mismatch" in light.cli("install", stale, "--yes", "--json").codes
    mine = wheels.light_sage(tmp_path / "built", "2.2.0+cu128", then="MINE = 1")
    step = light.cli("inspect", mine, "--json").next
    saved = shutil.copy(mine, tmp_path / "sageattention-2.2.0%2Bcu128-py3-none-any (1).whl")
    assert light.cli("install", saved, "--yes", "--json").doc["changed"]
    assert "MINE" in (light.site / "sageattention/__init__.py").read_text()
    assert step[:2] == ["install", str(mine)] and not cli(*step, "--yes", "--json").doc["changed"]


def test_a_file_of_another_package_is_refused(light, tmp_path):
    result = light.cli("install", wheels.wheel(tmp_path, "torch", "3.0", {"torch/__init__.py": ""}), "--yes", "--json")
    assert (result.returncode, installed(light)) == (2, [])


@pytest.mark.parametrize("through_pip", [False, True])
def test_a_large_download_is_asked_about_before_it_is_made(light, server, tmp_path, monkeypatch, through_pip):
    monkeypatch.setattr(finder, "LARGE", 1_000_000)
    path = wheels.light_sage(tmp_path, files={"sageattention/data": random.Random(0).randbytes(3 << 20)})
    body, asked, seen = path.read_bytes(), [], []

    def held_back_until_asked(request):
        request.send_response(200)
        request.send_header("Content-Length", str(len(body)))
        request.end_headers()
        request.wfile.write(body[: 2 << 20])
        if not asked:
            server.stall(request)
        request.wfile.write(body[2 << 20 :])

    page = f'<a href="/{path.name}#sha256={wheels.sha256(path)}">{path.name}</a>'.encode()
    server.routes = {
        "/simple/sageattention/": (page, {"Content-Type": "text/html"}),
        f"/{path.name}": held_back_until_asked,
    }

    def install(answer):
        def approve(label, size):
            asked.append(size)
            return answer

        asked.clear()
        source = f"{'pip' if through_pip else 'mine'}={server.url}/simple"
        return kerneldoctor.install(
            "sage", python=light.python, sources=source, approve=approve, progress=lambda *told: seen.append(told)
        )

    refused = install(False)
    assert (refused.findings[0].code, installed(light)) == ("install-refused", [])
    assert install(True).ok and asked == [pytest.approx(len(body), rel=0.05)]
    assert seen[-1] == (path.name, asked[0], asked[0])


def test_an_apps_requirements_can_include_the_pins(light, house, tmp_path):
    wheels.light_sage(house, "2.2.0+cu128")
    wheels.light_sage(house, "2.3.0")
    wheels.wheel(tmp_path / "index", "other", "1.0", {"other.py": ""})
    pins = light.cli("download", "sage==2.2.0", "--dest", tmp_path / "saved", "--json").doc["pins"]
    (tmp_path / "app.txt").write_text("other\n-r saved/pins.txt\n")
    places = ["--find-links", tmp_path / "saved", "--find-links", tmp_path / "index"]
    light.pip("install", "--no-index", *places, "-r", tmp_path / "app.txt")
    assert installed(light) == ["other-1.0", "sageattention-2.2.0+cu128"]
    with open(pins, "w") as file:
        file.write("mine")
    assert light.cli("download", "sage", "--dest", tmp_path / "saved", "--json").doc["pins"] is None
    assert (tmp_path / "saved/pins.txt").read_text() == "mine"


@posix_only("the project's torch is linked in")
@pytest.mark.parametrize("source", ["folder", "publisher", "index"])
def test_the_printed_line_makes_a_kernel_survive_uv_sync(light, server, tmp_path, source):
    project = tmp_path / "my project"
    project.mkdir()
    (project / "pyproject.toml").write_text('[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.10"\n')
    path = wheels.light_sage(tmp_path / "wheels", "2.2.0+cu128")
    triton = wheels.wheel(tmp_path / "wheels", "triton", "3.5.1", {"triton/__init__.py": ""})
    for name, file in (("sageattention", path), ("triton", triton)):
        page = f'<a href="/{file.name}#sha256={wheels.sha256(file)}">{file.name}</a>'.encode()
        server.routes |= {f"/simple/{name}/": (page, {"Content-Type": "text/html"}), f"/{file.name}": file.read_bytes()}
    options = {
        "folder": ["--no-index", "--find-links", path.parent],
        "publisher": ["--source", f"mine={server.url}/simple"],
        "index": ["--source", f"pip={server.url}/simple"],
    }[source]
    uv = find_uv_bin()
    env = {"UV_DEFAULT_INDEX": f"{server.url}/simple", "UV_CACHE_DIR": tmp_path / "uv", "UV_PYTHON": sys.executable}
    env |= {"UV_NO_CONFIG": "1", "UV_INDEX": None, "UV_INDEX_URL": None, "UV_EXTRA_INDEX_URL": None}
    env["PATH"] = f"{os.path.dirname(uv)}:{os.environ['PATH']}"

    def sync():
        result = run(uv, "sync", "--project", project, env=env)
        assert result.returncode == 0, result.stderr
        return (site_packages(project / ".venv") / "sageattention").exists()

    def advice(*args):
        found = cli(*args, "--python", project / ".venv", "--json").doc["findings"]
        return [
            finding["fix"]
            for finding in found
            if (finding["command"] or [""])[0] == "uv" and "add" in finding["command"]
        ]

    sync()
    shutil.copy(light.site / "layers.pth", site_packages(project / ".venv"))
    advice("install", "sage", "--yes", *options)
    assert not sync()
    (line,) = advice("install", "sage", "--yes", *options)
    assert advice("check") == [line]
    added = shell(line, env)
    assert added.returncode == 0, added.stderr
    assert sync() and advice("check") == []
    (warning,) = cli("uninstall", "sage", "--yes", "--python", project, "--json").doc["findings"]
    assert shell(warning["fix"], env).returncode == 0 and not sync()


ASKING = """
import json, sys, kerneldoctor
seen, options = [], dict(no_index=True, find_links={house!r})
answers = [
    kerneldoctor.ensure_backend("sage", no_index=True),
    kerneldoctor.ensure_backend("sage", install=False, **options),
    kerneldoctor.ensure_backend("sage", install=True, progress=lambda *told: seen.append(told), **options),
]
print(json.dumps([[kerneldoctor.document(answer) for answer in answers], seen]))
"""


def test_an_app_can_ask_its_user_and_try_again(app, server, tmp_path):
    path = wheels.light_sage(tmp_path)
    server.routes = {"/": f'<a href="{path.name}">x</a>'.encode(), f"/{path.name}": path.read_bytes()}
    program = ASKING.format(house=f"{server.url}/")
    forbidden, _ = app.script(program, env={"KERNELDOCTOR_INSTALL": "0"})
    assert [document["ok"] for document in forbidden] == [False] * 3 and not server.requests
    documents, seen = app.script(program)
    for document in documents:
        jsonschema.validate(document, SCHEMA)
    assert [document["name"] for document in documents] == ["native", "native", "sage"]
    step = " ".join(documents[1]["next"])
    assert " install sage " in step and "--source" in step and documents[2]["next"] is None
    assert seen[-1] == [path.name, path.stat().st_size, path.stat().st_size]


def test_install_true_replaces_nothing_unless_the_variable_allows_it(app, house, tmp_path):
    app.add(wheels.light_sage(tmp_path, "1.0.6"))
    wheels.light_sage(house)
    assert app.ask('"sage", install=True')[0] == "native"
    assert app.ask('"sage", install="auto"', KERNELDOCTOR_INSTALL="1")[0] == "native"
    assert app.ask('"sage", install=True', KERNELDOCTOR_INSTALL="1")[0] == "sage"
    with pytest.raises(ValueError, match="install must be"):
        kerneldoctor.ensure_backend("sage", install="perhaps")


@pytest.mark.torch
def test_what_applying_did_is_a_document():
    import torch

    with kerneldoctor.ensure_backend("_native_math").patch_sdpa() as report:
        torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 8, 64).bfloat16())
    document = json.loads(json.dumps(kerneldoctor.document(report)))
    jsonschema.validate(document, SCHEMA)
    assert (document["name"], document["kernel_calls"]) == ("_native_math", 1)
