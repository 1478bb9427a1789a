"""The ranks that share a call under diffusers' context parallelism."""

from __future__ import annotations

from typing import Any

import torch

from kerneldoctor.attention.call import Call


class Ranks:
    """Read from the call's configuration."""

    def __init__(self, call: Call) -> None:
        self._parallel = call.parallel  # a guard knows it by its id, so it must outlive the route that holds this
        self._config = config = call.parallel.context_parallel_config
        self._group = config._flattened_mesh.get_group()
        self.even = not (getattr(config, "ulysses_anything", False) or getattr(config, "ring_anything", False))

    def share(self, call: Call) -> Call:
        """A ring's kernel gets the tensors as they are. Ulysses' gets more tokens of fewer heads."""
        degree, tensors = self._config.ulysses_degree, list(call[:3])
        if all(tensor.shape[2] % degree == 0 for tensor in tensors):
            tensors = [tensor.reshape(len(tensor), degree * tensor.shape[1], -1, tensor.shape[3]) for tensor in tensors]
        query, key, value = tensors
        return call._replace(query=query, key=key, value=value, mask=None, parallel=None)

    def gather(self, value: Any) -> list[Any]:
        """Over the process group that the attention itself uses."""
        values = [None] * self._group.size()
        with torch.inference_mode(False):  # gloo writes from a thread of its own
            torch.distributed.all_gather_object(values, value, self._group)
        return values

    def largest(self, figures: Any) -> Any:
        """Without the pickling that `gather` does, since every checked call comes here."""
        with torch.inference_mode(False):
            figures = figures.clone()
            torch.distributed.all_reduce(figures, torch.distributed.ReduceOp.MAX, self._group)
        return figures

    def with_all_keys(self, call: Call) -> Call:
        """This rank's queries with every rank's keys and values. All must call this, and hold as many."""
        return call._replace(key=self._joined(call.key), value=self._joined(call.value), parallel=None)

    def _joined(self, tensor: Any) -> Any:
        with torch.inference_mode(False):
            parts = [
                torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device) for _ in range(self._group.size())
            ]
        torch.distributed.all_gather(parts, tensor.contiguous(), self._group)
        return torch.cat(parts, 1)
