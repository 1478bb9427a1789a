"""In a rank's child: check the one GPU that is this rank's."""

from __future__ import annotations

import logging
import os
import signal
from collections.abc import MutableMapping, Sequence
from typing import Any

from kerneldoctor.core import settings
from kerneldoctor.core.environment import Gpu
from kerneldoctor.core.errors import KernelDoctorError
from kerneldoctor.core.finding import Finding, error, warning
from kerneldoctor.core.report import CheckReport
from kerneldoctor.core.serial import to_json
from kerneldoctor.probe.gpus import probe_gpus
from kerneldoctor.rules import groups
from kerneldoctor.rules.diagnosis import diagnose
from kerneldoctor.scan import backend_names, scan
from kerneldoctor.selftest.runner import Emit


class _Progress(logging.Handler):
    """Each line of the log shows the rank that the trials are getting on."""

    def __init__(self, send: Emit) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send({"doing": record.getMessage()})


def main(payload: dict[str, Any], emit: Emit) -> None:
    """Reports what the files say, and with `run` then what the trials say."""
    # torchrun signals the whole process group. A trial that died of that would be remembered as the kernel's fault.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    logger = logging.getLogger("kerneldoctor")
    logger.addHandler(_Progress(emit))
    logger.setLevel(logging.INFO)
    try:
        _check(payload, emit)
    except KernelDoctorError as exc:
        _tell(emit, groups.without_verdict(exc.finding), final=True)


def _check(payload: dict[str, Any], emit: Emit) -> None:
    options = settings.load(payload["python"], payload["gpu"])
    hardware = probe_gpus(None)
    remark = take_gpu(os.environ, hardware.gpus, payload["local_rank"], payload["neighbours"])
    if options.gpu:  # an assumed GPU stands for whatever is there
        remark = None
    machine = scan(options, payload["app"])
    names = backend_names(machine.env, payload["backends"])

    def summarise(report: CheckReport) -> groups.Summary:
        summary = groups.with_driver(groups.summary(report, named=bool(names)), hardware.driver)
        return summary._replace(findings=(*summary.findings, *filter(None, [remark])))

    summary = summarise(diagnose(machine.env, names))
    if remark and remark.severity == "error":  # all else that was found follows from it
        summary = groups.Summary(False, (remark,), summary.facts)
    elif payload["run"]:
        from kerneldoctor.selftest.verdicts import run_checks

        _tell(emit, summary, final=False)
        summary = summarise(run_checks(machine, names))
    _tell(emit, summary, final=True)


def _tell(emit: Emit, summary: groups.Summary, *, final: bool) -> None:
    emit({"summary": to_json(summary, commands=True), "final": final})


def take_gpu(
    variables: MutableMapping[str, str], gpus: Sequence[Gpu], local_rank: int, neighbours: int
) -> Finding | None:
    """Hide all GPUs but the one that the job would call `cuda:<local_rank>`, from this process and its trials."""
    if not gpus:
        return None
    variable = "CUDA_VISIBLE_DEVICES"
    if gpus[0].vendor == "amd" and "HIP_VISIBLE_DEVICES" in variables:
        variable = "HIP_VISIBLE_DEVICES"
    devices = [str(index) for index in range(len(gpus))]
    is_chosen = variable in variables
    if is_chosen:
        devices = [word.strip() for word in variables[variable].split(",")]
    if len(devices) == 1:  # as where the launcher gives each rank its own
        if neighbours > 1 and not is_chosen and "ROCR_VISIBLE_DEVICES" not in variables:
            return warning("no-gpu", f"{neighbours} ranks share the one GPU that is visible on their host")
        return None
    count = len(devices) if devices[0].startswith("MIG-") else len(gpus)  # NVML lists no slices
    if local_rank >= count:
        variables[variable] = ""
        message = f"this rank has no GPU of its own: its host has more ranks than the {count} visible there"
        return error("no-gpu", message, "See whether nvidia-smi or rocm-smi lists them all, or start fewer ranks.")
    variables[variable] = devices[local_rank]
    return None
