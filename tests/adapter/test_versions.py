"""The same tests in other environments: one process for each."""

import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import envs

pytestmark = [pytest.mark.torch, pytest.mark.slow]


def passes(layer, *arguments):
    path = os.pathsep.join(map(str, [layer, envs.ROOT]))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]
    # The installed huggingface_hub registers a pytest plugin that older ones lack.
    result = envs.run(
        *command, env={"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_ADDOPTS": None}, cwd=envs.ROOT
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
    return result.stdout


@pytest.mark.parametrize(
    ("version", "hub"), [("0.35.2", "0.36.2"), ("0.36.0", "0.36.2"), ("0.40.0", "1.33.0"), ("0.43.0", "2.9.0")]
)
def test_older_diffusers(version, hub, monkeypatch):
    monkeypatch.setenv("KD_TEST_DIFFUSERS", version)
    layer = envs.layer(f"diffusers=={version}", f"huggingface_hub=={hub}", "httpx<1", "httpcore<2")
    passes(layer, "tests/adapter/test_models.py", "tests/adapter/test_guard.py")


def test_pipelines_that_need_transformers():
    layer = envs.layer("transformers==5.24.1", "tokenizers>=0.23.1,<0.24", "typer")
    assert "10 passed" in passes(layer, "tests/adapter/real_pipelines.py", "tests/adapter/sparse_pipelines.py")


def test_a_later_diffusers_with_a_new_argument_and_a_new_backend(tmp_path):
    """The installed diffusers, edited as a later release might be, with its checks on."""
    installed = Path(importlib.util.find_spec("diffusers").origin).parent
    copy = shutil.copytree(installed, tmp_path / "diffusers", ignore=shutil.ignore_patterns("__pycache__"))
    path = copy / "models" / "attention_dispatch.py"
    text = path.read_text()
    text = re.sub(r"(def dispatch_attention_fn\(.*?    \*,\n)", r"\1    sinks=None,\n", text, count=1, flags=re.S)
    text = text.replace('    SAGE = "sage"\n', '    SAGE = "sage"\n    LATER = "later"\n')
    text += "\n_AttentionBackendRegistry.register(AttentionBackendName.LATER)(_native_attention)\n"
    path.write_text(text)
    code = """if True:
        from tests.adapter.helpers import guarded, qkv
        layer, report = guarded("later")
        layer(*qkv()), layer(*qkv(), sinks=1), layer(*qkv(size=32)), layer(*qkv(), scale=0.5)
        print(report.kernel_calls, *report.native_calls)
    """
    env = {"PYTHONPATH": tmp_path, "DIFFUSERS_ATTN_CHECKS": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = envs.run(sys.executable, "-c", code, env=env, cwd=envs.ROOT)
    assert result.stdout.split() == ["1", "arguments", "head-dim", "scale"], result.stderr
