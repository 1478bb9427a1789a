"""Calls attention kernels and guards those calls. It needs torch, and knows nothing of diffusers."""
