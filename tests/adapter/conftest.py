import importlib
import sys
from pathlib import Path

import pytest

from tests.support.paced import Pace

STANDINS = Path(__file__).parents[1] / "support" / "standins"


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """Stand-in kernels, and no real GPU, so that the assumed one stands for the CPU on any machine."""
    torch = pytest.importorskip("torch")
    for name in ("sageattention", "flash_attn", "flash_attn_interface"):
        if name in sys.modules and not hasattr(sys.modules[name], "CALLS"):
            pytest.skip(f"diffusers has imported the real {name}, which does not run on the CPU")
    monkeypatch.syspath_prepend(STANDINS)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    yield
    assert torch.nn.functional.scaled_dot_product_attention is sdpa, "the SDPA patch was left in place"


def _calls(package):
    calls = importlib.import_module(package).CALLS
    calls.clear()
    return calls


@pytest.fixture
def sage_calls(on_the_cpu):
    return _calls("sageattention")


@pytest.fixture
def flash_calls(on_the_cpu):
    return _calls("flash_attn")


@pytest.fixture
def pace(on_the_cpu, monkeypatch):
    return Pace(monkeypatch.setattr)
