"""From diffusers 0.40 each layer of QwenImage makes a new mask: the one text mask, followed by ones for the image."""

from __future__ import annotations

import sys
from typing import Any

from kerneldoctor import catalogue

_MODEL = "diffusers.models.transformers.transformer_qwenimage"
_BETWEEN = ("kerneldoctor.adapter.", "kerneldoctor.attention.", "diffusers.models.attention_dispatch")


def built_from(mask: Any) -> Any:
    """The tensor whose values decide this mask's, so that it is read once in a forward pass and not in every layer.

    It is found by the names of the processor's variables, which in any other release could mean something else.
    """
    if sys.modules["diffusers"].__version__ not in catalogue.qwen_mask_releases():
        return mask
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_BETWEEN):
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") != _MODEL:
        return mask
    names = frame.f_locals
    text, image = names.get("encoder_hidden_states_mask"), names.get("image_mask")
    joined = text is not None and image is not None and names.get("attention_mask") is mask
    return text if joined and mask.shape[1:] == (1, 1, text.shape[1] + image.shape[1]) else mask
