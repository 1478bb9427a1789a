"""Real transformers, with stand-in kernels."""

import pytest

from tests.support import wheels
from tests.support.envs import Venv, layer

pytestmark = [pytest.mark.torch, pytest.mark.slow]
RELEASES = {
    "4.57.6": ("tokenizers==0.22.2", "huggingface_hub==0.36.2"),
    "5.24.1": ("tokenizers>=0.23.1,<0.24", "typer"),
}
# The rest of what transformers imports from FlashAttention 2. It is called only for padded batches and caches.
UNUSED = {"flash_attn/bert_padding.py": "pad_input = unpad_input = index_first_axis = None\n"}
LOAD = """
import json, torch, kerneldoctor
from unittest import mock
from transformers import AutoModel, LlamaConfig
backend = kerneldoctor.ensure_backend({backend!r}, strict=True)
name = "tiny"
config = LlamaConfig(vocab_size=50, hidden_size=128, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
AutoModel.from_config(config).save_pretrained(name)
tokens = torch.arange(12)[None]
expected = AutoModel.from_pretrained(name, dtype=torch.bfloat16, attn_implementation="eager")(tokens)[0]
import transformers.utils.import_utils as utils
for function in vars(utils).values():
    getattr(function, "cache_clear", int)() if callable(function) else None
with mock.patch("torch.cuda.is_available", lambda: True):  # the GPU
    {use}
    assert model.config._attn_implementation == backend.attn_implementation
    assert torch.allclose(model(tokens)[0], expected, atol=0.1)
import sys
kernels = [module for name, module in list(sys.modules.items()) if name.endswith("flash_attn_interface")]
print(json.dumps([backend.attn_implementation, sum(len(module.CALLS) for module in kernels)]))
"""
ENCODER = """
import json, types, torch, kerneldoctor
from transformers import CLIPTextConfig, CLIPTextModel
def encoder(implementation):
    sizes = dict(vocab_size=50, hidden_size=128, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    return CLIPTextModel._from_config(CLIPTextConfig(**sizes), attn_implementation=implementation).bfloat16().eval()
results, tokens = [], torch.arange(12)[None]
for how, implementation in (("apply", "sdpa"), ("patch_sdpa", "sdpa"), ("patch_sdpa", "eager")):
    model = encoder(implementation)
    pipe = types.SimpleNamespace(components={"text_encoder": model})
    with torch.no_grad():
        expected = model(tokens)[0]
        with getattr(kerneldoctor.ensure_backend("_native_math"), how)(pipe, components=["text_encoder"]) as report:
            assert torch.allclose(model(tokens)[0], expected, atol=0.1)
    warnings = [finding.code for finding in report.findings if finding.severity != "note"]
    results.append([report.layers["text_encoder"], report.kernel_calls, warnings])
print(json.dumps(results))
"""


@pytest.fixture(params=RELEASES)
def with_transformers(request, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELDOCTOR_GPU", "sm_86")
    monkeypatch.setenv("KERNELDOCTOR_APP", "transformers")
    return Venv.over_tests(tmp_path / "venv", layer(f"transformers=={request.param}", *RELEASES[request.param]))


def test_a_model_loads_with_the_value_that_is_given(with_transformers, house):
    venv = with_transformers
    use = venv.cli("check", "--json").doc["use"]
    assert venv.script(LOAD.format(backend="native", use=use)) == ["sdpa", 0]
    start = wheels.standin("flash_attn")["flash_attn/__init__.py"]
    wheels.flash(house, files={**UNUSED, "flash_attn/__init__.py": f"{start}flash_attn_with_kvcache = print\n"})
    wheels.sage(house)
    result = venv.cli("install", "--yes", "--json")
    assert result.doc["best"] == "flash"
    assert venv.script(LOAD.format(backend="best", use=result.doc["use"])) == ["flash_attention_2", 2]


def test_a_named_text_encoder_is_served(with_transformers):
    assert with_transformers.script(ENCODER) == [[2, 2, []], [2, 2, []], [0, 0, ["no-effect"]]]


@pytest.mark.essential
def test_a_hub_kernel_is_named_by_its_commit_with_a_kernels_that_transformers_takes(tmp_path, hub, monkeypatch):
    monkeypatch.setenv("KERNELDOCTOR_GPU", "sm_86")
    monkeypatch.setenv("KERNELDOCTOR_APP", "transformers")
    venv = Venv.over_tests(tmp_path / "venv", layer("transformers==5.24.1", *RELEASES["5.24.1"]))
    commit = hub.publish("kernels-community/flash-attn2", "v4", trusted=True)
    venv.pip("install", "--no-deps", "kernels==0.19.3")
    assert "dependency-conflict" in venv.cli("check", "flash_hub", "--json").codes
    result = venv.cli("install", "flash_hub", "--yes", "--json")
    assert result.doc["ok"], result.stdout
    value, calls = venv.script(LOAD.format(backend="flash_hub", use=result.doc["use"]))
    assert (value, calls) == (f"kernels-community/flash-attn2@{commit}", 2)
