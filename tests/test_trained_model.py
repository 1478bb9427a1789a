"""The checks on trained weights, whose activations have the outliers that random ones lack."""

import pytest

from tests.support import trained, wheels

pytestmark = [pytest.mark.torch, pytest.mark.slow, pytest.mark.essential]
PROGRAM = """
import json, torch, kerneldoctor
from kerneldoctor.attention import verifier
from tests.support import trained
verifier.INTERVAL = 1  # so that every call is compared, each on other queries
model, images = trained.load()
with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
    expected = model(images)[0]
    with kerneldoctor.ensure_backend("sage", gpu="4090", app="torch", strict=True).patch_sdpa(model) as report:
        out = model(images)[0]
        model(images + torch.randn(images.shape, generator=torch.Generator().manual_seed(0)))
        model(images[..., :224, :140])
error = float((out - expected).norm() / expected.norm())
print(json.dumps([report.kernel_calls, report.native_calls, error]))
"""


def test_a_kernel_that_really_rounds_to_8_bits_raises_no_alarm(tmp_path):
    venv = trained.venv(tmp_path / "venv")
    venv.add(wheels.sage(tmp_path, then="from tests.support.rounding import sageattn"))
    kernel_calls, native_calls, error = venv.script(PROGRAM, env=trained.variables())
    assert (kernel_calls, native_calls) == (36, {}) and 0 < error < 0.07
