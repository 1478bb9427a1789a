"""The name by which diffusers detects FlashAttention 3. Its functions are in `flash_attn_interface`."""

from flash_attn_interface import CALLS

__version__ = "3.0.0"
__all__ = ["CALLS"]
