"""Which attention calls each backend computes correctly."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from functools import cache
from typing import Literal, NamedTuple

from kerneldoctor.model.serial import from_json


class CallLimits(NamedTuple):
    """Whatever an entry does not grant is refused."""

    backends: tuple[str, ...]
    source: str
    dtypes: tuple[Literal["float16", "bfloat16", "float32", "float64"], ...] = ("float16", "bfloat16")
    head_dims: tuple[int, ...] = ()  # the only sizes that it takes; none means that the next three decide
    min_head_dim: int = 1
    max_head_dim: int = 128
    head_dim_multiple: int = 1
    masks: bool = False  # takes any tensor mask; all-true and key-padding masks need no support
    causal: bool = False  # with as many queries as keys
    scale: bool = False  # other than 1/sqrt(head size)
    gqa: bool = False
    cross: bool = True  # queries and keys may differ in number
    dropout: bool = False
    gradients: bool = False
    devices: tuple[str, ...] = ("cuda",)  # the hardware table decides which GPUs, and whether the CPU
    overwrites_key: bool = False
    traced: bool = False  # fast only when torch.compile sees inside it


@cache
def table() -> Mapping[str, CallLimits]:
    """By backend, with "*" for one that a later diffusers adds."""
    with open(os.path.join(os.path.dirname(__file__), "calls.json"), "rb") as file:
        rows = json.load(file)["limits"]
    entries = [from_json(CallLimits, row, f"calls.json: limits[{index}]") for index, row in enumerate(rows)]
    return {name: entry for entry in entries for name in entry.backends}


def limits_of(backend: str) -> CallLimits:
    return table().get(backend) or table()["*"]
