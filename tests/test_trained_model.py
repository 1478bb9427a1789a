"""The checks on trained weights, whose activations have the outliers that random ones lack."""

import pytest

from tests.support import kitchen, trained, wheels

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


SPARSE = """
import json, sys, torch, kerneldoctor
from comfy_kitchen.registry import registry
from kerneldoctor import catalogue
from kerneldoctor.attention import verifier
from tests.adapter.helpers import reference
from tests.support import kitchen, trained
registry.get_implementation = kitchen.grouped_reference([])
facts = catalogue.sparse()._replace(from_tokens=1600)
catalogue.sparse = lambda: facts
def error(out, expected):
    return float((out.float() - expected.float()).norm() / expected.float().norm())
ratios, measure = [], verifier.measure
def measure_both(call, output, *rest):
    figures = measure(call, output, *rest)
    ratios.append(figures.error / error(output, reference(*call[:3])))
    return figures
verifier.measure = measure_both
model, images = trained.load(side=40 * 14)
backend, results = kerneldoctor.ensure_backend("sparse", gpu="4090", app="torch", strict=True), []
with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
    expected = model(images[:1])[0]
    for limit in (0.3, 0.15):
        with backend.patch_sdpa(model, tune=False, max_error=limit) as report:
            results.append([error(model(images[:1])[0], expected), report.kernel_calls])
print(json.dumps([sorted(ratios), results]))
"""


def test_sparse_attentions_sampled_error_tracks_the_whole_and_its_limit_counts(tmp_path):
    venv = trained.venv(tmp_path / "venv", kitchen.real())
    ratios, ((loose, loose_calls), (tight, tight_calls)) = venv.script(SPARSE, env=trained.variables())
    assert ratios[0] > 0.4 and ratios[-1] < 1.6 and 0.85 < ratios[len(ratios) // 2] < 1.15
    assert 0 < tight < loose and loose_calls >= tight_calls > 0
