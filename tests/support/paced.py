"""Gives the stand-in kernels a known speed and error. Time is the device's, so its clock is a stand-in too."""

import collections
import sys
import threading
import types


class Pace:
    """Native attention takes 10 ms, and a kernel 1 ms unless `ms` says otherwise. A check takes `check_ms`."""

    def __init__(self, put):
        from diffusers.models import attention_dispatch

        from kerneldoctor.adapter import binding, dispatcher
        from kerneldoctor.attention import callers, clock, kernels, verifier

        self.ms = collections.defaultdict(lambda: lambda keys: 1, native=lambda keys: 10)
        self.calls = collections.defaultdict(list)  # the number of keys in each
        self.heads = collections.defaultdict(list)
        self.all_heads = None  # if set, a call on fewer takes its share of the time
        self.factor, self.error, self.limit = 1, None, float("inf")
        self.faulty = {"sage", "flash"}
        self.check_ms, self.checks, self.comparisons, self.timed = 0, 0, 0, 0
        self._thread = threading.local()
        for name, package, function in [
            ("sage", "sageattention", "sageattn"),
            ("flash", "flash_attn", "flash_attn_func"),
        ]:
            binding.bind(name)
            kernel = self._kernel(name, getattr(attention_dispatch, function))
            for home in (attention_dispatch, sys.modules[package]):
                put(home, function, kernel)
        put(clock, "time", types.SimpleNamespace(perf_counter=self._now))
        native, math, measure = dispatcher.Native.run, callers.sdpa_math, verifier.measure
        put(dispatcher.Native, "run", lambda own, call: self._spend("native", call.key) or native(own, call))
        load = kernels.load
        paced = types.SimpleNamespace(run=lambda call: self._spend("native", call.key) or load("native").run(call))
        paced.takes = kernels.DirectKernel.takes
        put(kernels, "load", lambda name: paced if name == "native" else load(name))
        put(callers, "sdpa_math", lambda function, call: self._spend("_native_math", call.key) or math(function, call))
        put(verifier, "measure", lambda *given: self._check(measure, *given))

    def _now(self):
        self.timed += 1
        return getattr(self._thread, "ms", 0) / 1000

    def _spend(self, name, key):
        if not getattr(self._thread, "checking", False):
            self.calls[name].append(key.shape[1])
            self.heads[name].append(key.shape[2])
            share = key.shape[2] / self.all_heads if self.all_heads else 1
            self._thread.ms = getattr(self._thread, "ms", 0) + share * self.ms[name](key.shape[1])

    def _check(self, measure, call, output, reference=None, ranks=None):
        self.checks, self.comparisons = self.checks + 1, self.comparisons + bool(reference)
        self._thread.ms, self._thread.checking = getattr(self._thread, "ms", 0) + self.check_ms, True
        try:
            return measure(call, output, reference, ranks)
        finally:
            self._thread.checking = False

    def _kernel(self, name, real):
        def kernel(q, k, v, **options):
            self._spend(name, k)
            if self.error:
                raise self.error
            out, factor = real(q, k, v, **options), float("nan") if v.max() > self.limit else self.factor
            if name not in self.faulty:
                return out
            spoil = factor if callable(factor) else lambda tensor: tensor * factor
            return (spoil(out[0]), *out[1:]) if isinstance(out, tuple) else spoil(out)

        return kernel

    def sparse(self, error):
        """A sol_attn whose relative error is `error(share)`. It takes `ms["sparse"](share)`."""
        import torch

        def sol_attn(q, k, v, topk_ratio, scale, **options):
            self.calls["sparse"].append(topk_ratio)
            self.heads["sparse"].append(q.shape[2])
            self._thread.ms = getattr(self._thread, "ms", 0) + self.ms["sparse"](topk_ratio)
            exact = torch._C._nn.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), scale=scale)
            return exact.transpose(1, 2) * (1 - error(topk_ratio))

        return sol_attn

    def spoil_in(self, module, factor):
        module.register_forward_pre_hook(lambda *ignored: setattr(self, "factor", factor))
        module.register_forward_hook(lambda *ignored: setattr(self, "factor", 1))

    def spoil_values_over(self, limit):
        self.limit = limit
