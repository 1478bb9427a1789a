"""The GPUs to judge by."""

from __future__ import annotations

from kerneldoctor.model.gpu import Hardware


def probe_gpus(assume: str | None) -> Hardware:
    """An assumed GPU wins, then NVML, then sysfs. The local driver says nothing about an assumed one."""
    if assume is not None:
        from kerneldoctor.catalogue.names import assumed_gpu

        return Hardware((assumed_gpu(assume),), origin="assumed")
    from kerneldoctor.probe import amd, nvidia

    first, second = nvidia.probe(), amd.probe()
    if first.gpus:
        return first._replace(gpus=first.gpus + second.gpus)
    return second if second.gpus or (second.hidden_by and not first.origin) else first
