"""Reads a mask, and serves key padding exactly by giving the kernel only the valid keys."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kerneldoctor.attention.call import Call


class MaskPlan(NamedTuple):
    """What a mask amounts to."""

    kind: str  # "all": hides nothing; "keys": pads keys; "empty": leaves a query no key; "dense": anything else
    groups: tuple[tuple[slice, Any], ...] = ()  # for "keys": batch rows, and their keys as a slice or as indices
    kept: int = 0  # for "keys" and "all": the most keys that a sample keeps
    lengths: tuple[int, ...] = ()  # for "keys": how many each sample keeps


NO_MASK = MaskPlan("all")
UNKNOWN = MaskPlan("unknown")  # it cannot be read, or its meaning is not certain


def as_4d(mask: Any, query: Any, keys: int) -> Any:
    """A view that broadcasts to (batch, heads, queries, keys), or None if its meaning is not certain."""
    batch, queries, heads = query.shape[:3]
    if not isinstance(mask, torch.Tensor) or mask.requires_grad or mask.device != query.device:
        return None
    if not 1 <= mask.ndim <= 4 or not (mask.dtype == torch.bool or mask.is_floating_point()):
        return None
    if mask.ndim == 2 and mask.shape[0] == batch:
        if batch == queries > 1:
            return None  # its rows are samples from diffusers 0.37, and queries before
        mask = mask[:, None, None]
    elif mask.ndim < 4:
        mask = mask[(None,) * (4 - mask.ndim)]
    fits = all(size == 1 or size == full for size, full in zip(mask.shape[:3], (batch, heads, queries), strict=True))
    return mask if fits and mask.shape[3] == keys else None


def plan_of(call: Call) -> MaskPlan:
    """What the call's mask amounts to. No reading is kept, since torch does not see every write to a tensor."""
    if call.parallel is None:
        mask = as_4d(call.mask, call.query, call.key.shape[1])
        return UNKNOWN if mask is None else _read(mask)
    # Only a mask over every rank's keys reads the same on all of them.
    whole = isinstance(call.mask, torch.Tensor) and call.mask.ndim == 4 and call.mask.shape[3] > call.key.shape[1]
    return _read(call.mask) if whole else UNKNOWN


def _read(mask: Any) -> MaskPlan:
    # Reductions only: a dense mask can take gigabytes, and a comparison would make another as large.
    mask = mask[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in mask.stride()[:3])]
    low, high, best = mask.amin((1, 2)), mask.amax((1, 2)), mask.amax(3).amin((1, 2))[:, None]
    if mask.dtype == torch.bool:
        parts = [low, ~high, ~best]
    else:
        floor = torch.finfo(mask.dtype).min
        parts = [(low == 0) & (high == 0), high <= floor, best <= floor]
    keys = mask.shape[3]
    kept, hidden, empty = torch.cat(parts, 1).cpu().split([keys, keys, 1], 1)  # the one wait for the GPU
    if empty.any():
        return MaskPlan("empty")
    if kept.all():
        return MaskPlan("all", kept=keys)
    if not (kept | hidden).all():
        return MaskPlan("dense")
    lengths = tuple(kept.sum(1).tolist())
    return MaskPlan("keys", _groups(kept, mask.device), max(lengths), lengths)


def _groups(kept: Any, device: Any) -> tuple[tuple[slice, Any], ...]:
    """Neighbouring samples with the same keys share a kernel call."""
    starts = [row for row in range(len(kept)) if row == 0 or not torch.equal(kept[row], kept[row - 1])]
    groups = []
    for start, stop in itertools.pairwise([*starts, None]):
        index = kept[start].nonzero()[:, 0]
        first, last = int(index[0]), int(index[-1])
        unbroken = last - first + 1 == len(index)
        groups.append((slice(start, stop), slice(first, last + 1) if unbroken else index.to(device)))
    return tuple(groups)


def without_padding(run: Callable[[Call], Any], call: Call, plan: MaskPlan) -> Any:
    """For a plan of the kind "all" or "keys": one unmasked call for each run of samples that keep the same keys."""
    query, key, value = call[:3]
    if plan.kind == "all":
        return run(call._replace(mask=None))
    outputs = [
        run(call._replace(query=query[rows], key=key[rows, keys], value=value[rows, keys], mask=None))
        for rows, keys in plan.groups
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
