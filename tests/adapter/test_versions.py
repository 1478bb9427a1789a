"""The same tests in other environments: one process for each."""

import os
import sys

import pytest

from tests.support import envs

pytestmark = pytest.mark.torch


def passes(layer, *arguments):
    path = os.pathsep.join(map(str, [layer, envs.ROOT]))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]
    # The installed huggingface_hub registers a pytest plugin that older ones lack.
    result = envs.run(*command, env={"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}, cwd=envs.ROOT)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
    return result.stdout


@pytest.mark.parametrize(("version", "hub"), [("0.35.2", "0.36.2"), ("0.36.0", "0.36.2"), ("0.40.0", "1.33.0")])
def test_older_diffusers(version, hub, monkeypatch):
    monkeypatch.setenv("KD_TEST_DIFFUSERS", version)
    layer = envs.layer(f"diffusers=={version}", f"huggingface_hub=={hub}", "httpx<1", "httpcore<2")
    passes(layer, "tests/adapter/test_models.py", "tests/adapter/test_guard.py")


def test_pipelines_that_need_transformers():
    layer = envs.layer("transformers==5.24.1", "tokenizers>=0.23.1,<0.24", "typer")
    assert "2 passed" in passes(layer, "tests/adapter/real_pipelines.py")
