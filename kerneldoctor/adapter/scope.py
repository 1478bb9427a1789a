"""Puts a backend in force while one model runs, for calls that do not say which model they come from."""

from __future__ import annotations

import sys
from typing import Any

import torch

from kerneldoctor.attention import sdpa
from kerneldoctor.attention.context import local

DISPATCH = "_kerneldoctor_dispatch"
SDPA = sdpa.ATTRIBUTE


def sync(model: Any) -> None:
    """Add or remove the model's hooks, after one of those two attributes changed."""
    wanted = DISPATCH in vars(model) or SDPA in vars(model)
    if wanted and _enter not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_enter)
        model.register_forward_hook(_leave, always_call=True)
    elif not wanted:
        # By value and not by handle, because a copy of the model has the hooks but no handles.
        for hooks in (model._forward_pre_hooks, model._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook is _enter or hook is _leave]:
                del hooks[key]
                model._forward_hooks_always_called.pop(key, None)
    sdpa.sync(model)


# Pickled models name these two hooks.
def _enter(model: Any, args: object) -> None:
    frame = None
    if not torch.compiler.is_compiling():
        frame = sys._getframe(1)
        sdpa.sync(model)  # a copied or unpickled model has not asked for the patch yet
    local.state.enter(model, getattr(model, DISPATCH, None), getattr(model, SDPA, None), frame)


def _leave(model: Any, args: object, output: object) -> None:
    local.state.leave(model)
