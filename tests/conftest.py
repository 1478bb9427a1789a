import compileall
import contextlib
import importlib.util
import os
import signal
import socket

import pytest
from hypothesis import HealthCheck, settings

from tests.support import pins
from tests.support.envs import ASK, ON_WINDOWS, ROOT, TEST_SITE, Venv, link, second_torch
from tests.support.facts import paper_torch
from tests.support.servers import Hub, Server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

HAS_TORCH = importlib.util.find_spec("torch") is not None


def pytest_configure(config):
    # A background job starts with Ctrl-C ignored, and the programs that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Children write no bytecode, so that snapshots hold; without this each would compile the package again.
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(ROOT / "kerneldoctor", quiet=1)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "venv_291" in item.fixturenames or "venv_291" in item.name:
            item.add_marker(pytest.mark.slow)
        for_windows = item.path.is_relative_to(ROOT / "tests/windows")
        if for_windows:
            item.add_marker(pytest.mark.windows)
        if for_windows and not ON_WINDOWS:
            item.add_marker(pytest.mark.skip(reason="needs Windows; .ci/windows provides one"))
        elif item.get_closest_marker("torch") and not HAS_TORCH:
            item.add_marker(pytest.mark.skip(reason="torch is not installed"))
        elif item.get_closest_marker("gpu") and not os.path.exists("/dev/nvidiactl"):
            item.add_marker(pytest.mark.skip(reason="there is no CUDA GPU"))


@pytest.fixture(scope="session")
def closed_port():
    """A loopback address that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(scope="session", autouse=True)
def no_newer_releases(tmp_path_factory):
    """Holds kerneldoctor's own downloads from the registry to the pins too."""
    path = tmp_path_factory.mktemp("pins") / "constraints.txt"
    path.write_text(pins.ceilings(), encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIP_CONSTRAINT", path.as_uri(), prepend=" ")  # as a URL, since pip splits the value at spaces
        yield


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path, closed_port):
    """No test sees the user's state, and none can reach the Hub or a wheel publisher by default."""
    for name in list(os.environ):
        if name.startswith(("KERNELDOCTOR_", "DIFFUSERS_", "HF_", "KERNELS_")) or name in ("GITHUB_TOKEN", "NO_COLOR"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("KERNELDOCTOR_HOME", str(tmp_path / "kd-home"))
    monkeypatch.setenv("KERNELDOCTOR_CACHE", str(tmp_path / "kd-cache"))
    monkeypatch.setenv("KERNELDOCTOR_SOURCES", "pip")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_ENDPOINT", closed_port)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if ON_WINDOWS:
        monkeypatch.setenv("PROMPT", "$P$G")  # as when started from cmd, which is where printed commands are tried


@pytest.fixture
def venv(tmp_path):
    """An empty, real venv that also sees the test environment's torch and diffusers."""
    return Venv.over_tests(tmp_path / "venv")


@pytest.fixture
def venv_291(tmp_path):
    """The same over the registry's torch 2.9.1, a CUDA 12 build."""
    return Venv(tmp_path / "venv-291", second_torch())


@pytest.fixture
def light(tmp_path, monkeypatch):
    """A real venv with no pip, whose torch is only files, on an assumed RTX 3090. Installing there takes a second."""
    paper_torch(tmp_path / "base")
    monkeypatch.setenv("KERNELDOCTOR_GPU", "sm_86")
    monkeypatch.setenv("KERNELDOCTOR_APP", "diffusers")
    return Venv(tmp_path / "light", tmp_path / "base")


@pytest.fixture
def app(light, tmp_path):
    """The light venv, able to run kerneldoctor itself; its paper torch hides any real one, and diffusers is absent."""
    tools = TEST_SITE
    if HAS_TORCH:
        tools = tmp_path / "tools"
        tools.mkdir()
        for entry in TEST_SITE.iterdir():
            if not entry.name.startswith(("torch", "diffusers", "triton", "nvidia")) and entry.suffix != ".pth":
                link(tools / entry.name, entry)
    (light.site / "tools.pth").write_text(str(tools), encoding="utf-8")
    light.ask = lambda arguments='"sage"', **env: light.script(ASK.format(arguments), env=env)
    return light


@pytest.fixture
def house(tmp_path, monkeypatch, request):
    """An empty wheelhouse that is the only source of wheels. A test that has a Hub may also reach that."""
    folder = tmp_path / "house"
    folder.mkdir()
    monkeypatch.setenv("KERNELDOCTOR_FIND_LINKS", str(folder))
    monkeypatch.setenv("PIP_NO_INDEX" if "hub" in request.fixturenames else "KERNELDOCTOR_NO_INDEX", "1")
    return folder


@pytest.fixture
def server():
    with contextlib.closing(Server()) as running:
        yield running


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with contextlib.closing(Hub()) as running:
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        monkeypatch.setenv("KERNEL_RAN", str(tmp_path / "ran"))
        running.ran = lambda: (tmp_path / "ran").read_text().split() if (tmp_path / "ran").exists() else []
        yield running
