import importlib.util
import os
import socket

import pytest
from hypothesis import HealthCheck, settings

from tests.support.envs import Venv

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

HAS_TORCH = importlib.util.find_spec("torch") is not None


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("torch") and not HAS_TORCH:
            item.add_marker(pytest.mark.skip(reason="torch is not installed"))
        elif item.get_closest_marker("gpu") and not os.path.exists("/dev/nvidiactl"):
            item.add_marker(pytest.mark.skip(reason="there is no CUDA GPU"))


@pytest.fixture(scope="session")
def closed_port():
    """A loopback address that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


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
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def venv(tmp_path):
    """An empty, real venv that also sees the test environment's torch and diffusers."""
    return Venv.over_tests(tmp_path / "venv")
