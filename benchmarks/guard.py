"""What the guard adds to diffusers' own dispatch_attention_fn on a tiny input. Exits 1 if that is over 10%.

Both sides run torch's real flash kernel on the CPU, in alternating rounds of one run.
"""

import statistics
import sys
import time
import types

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn

from kerneldoctor.backend import Backend

LIMIT, ROUNDS, CALLS = 1.10, 300, 200


class Layer(torch.nn.Module):
    _attention_backend = None

    def forward(self, query):
        return dispatch_attention_fn(query, query, query, backend=self._attention_backend)


def seconds(function, backend, query):
    start = time.perf_counter()
    for _ in range(CALLS):
        function(query, query, query, backend=backend)
    return (time.perf_counter() - start) / CALLS


@torch.no_grad()
def main():
    torch.set_num_threads(1)
    query = torch.randn(1, 4, 1, 64, dtype=torch.bfloat16)
    # A copy from before apply(), so that the baseline holds nothing of kerneldoctor.
    own = types.FunctionType(dispatch_attention_fn.__code__, dispatch_attention_fn.__globals__)
    own.__defaults__, own.__kwdefaults__ = dispatch_attention_fn.__defaults__, dispatch_attention_fn.__kwdefaults__
    layer = Layer()
    report = Backend("_native_flash", strict=True).apply(layer)
    sides = [(own, AttentionBackendName._NATIVE_FLASH), (dispatch_attention_fn, layer._attention_backend)]
    rounds = [[seconds(*side, query) for side in sides] for _ in range(ROUNDS)]
    if report.kernel_calls != ROUNDS * CALLS:
        sys.exit(f"the kernel did not serve every call: {report}")
    ratio = statistics.median(guarded / plain for plain, guarded in rounds)
    plain, guarded = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
    print(f"diffusers {plain:.1f} us, guarded {guarded:.1f} us, ratio {ratio:.3f} (limit {LIMIT:.2f})")
    return int(ratio > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
