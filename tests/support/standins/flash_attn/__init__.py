"""A stand-in for FlashAttention 2 that runs on any device. Like the real one, it has no mask argument."""

from .flash_attn_interface import CALLS, flash_attn_func, flash_attn_varlen_func

__version__ = "2.8.3"
__all__ = ["CALLS", "flash_attn_func", "flash_attn_varlen_func"]
