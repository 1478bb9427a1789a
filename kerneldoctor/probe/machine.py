"""Puts the probes together."""

from __future__ import annotations

import glob
import os
from collections.abc import Collection

from kerneldoctor.model.environment import Environment
from kerneldoctor.model.gpu import Hardware
from kerneldoctor.model.settings import Settings
from kerneldoctor.probe.app import Asker, probe_app
from kerneldoctor.probe.dispatcher import probe_dispatcher
from kerneldoctor.probe.interpreter import Interpreter, describe
from kerneldoctor.probe.libraries import probe_libraries
from kerneldoctor.probe.loader import Loader
from kerneldoctor.probe.packages import probe_packages, required_versions
from kerneldoctor.probe.site import Site, read_text
from kerneldoctor.probe.torch_build import probe_torch
from kerneldoctor.probe.uv import probe_uv
from kerneldoctor.rules import apps
from kerneldoctor.rules.machine import with_rocm_gpu
from kerneldoctor.system.watch import Watch

# Only these go into a report: none holds a path, a host or a secret.
_VARIABLES = (
    "DIFFUSERS_ATTN_BACKEND",
    "DIFFUSERS_ATTN_CHECKS",
    "DIFFUSERS_DISABLE_REMOTE_CODE",
    "DIFFUSERS_TRUST_REMOTE_KERNELS",
    "HF_HUB_OFFLINE",
    "TRANSFORMERS_OFFLINE",
    "XFORMERS_IGNORE_FLASH_VERSION_CHECK",
    "KERNELDOCTOR_INSTALL",
    "KERNELDOCTOR_TRUST",
)


class Machine:
    """One look at an environment: the facts, and the means to judge a wheel against it."""

    is_here = True  # False for one that is known only from a saved report
    options: Settings | None = None  # the command's, whose sources decide which earlier failures count

    def __init__(
        self, interpreter: Interpreter, hardware: Hardware, focus: Collection[str] | None, watch: Watch, asker: Asker
    ) -> None:
        """`focus` names the kernel packages that will be asked about; None means all."""
        self.interpreter = interpreter
        self.focus, self.asker = focus, asker
        self.site = site = Site(interpreter.path, watch)
        self.loader = Loader(interpreter, site)
        torch = probe_torch(site)
        if torch and _by_conda(interpreter, site):
            torch = torch._replace(conda=True)
        if torch and torch.hip:  # with cards of both makes, torch sees only its own
            hardware = hardware._replace(gpus=tuple(sorted(hardware.gpus, key=lambda gpu: gpu.vendor != "amd")))
        dispatcher = probe_dispatcher(site)
        python = describe(interpreter, has_pip=site.dist("pip") is not None)
        packages = probe_packages(python, site, self.loader, focus)
        if interpreter.foreign:
            python = python._replace(has_kerneldoctor=site.dist("kerneldoctor") is not None)
        env = Environment(
            python,
            hardware,
            torch,
            dispatcher,
            packages,
            required_versions(python, packages, site),
            variables={name: os.environ[name] for name in _VARIABLES if name in os.environ},
            uv_project=probe_uv(interpreter.prefix, site, packages),
            origins={
                "python": "a child process" if interpreter.foreign else "this process",
                "gpus": hardware.origin or "neither NVML nor sysfs shows one",
                "torch": "torch/version.py, libtorch_python and libc10",
                "packages": "dist-info, and the files that RECORD lists",
                "libraries": "torch's requirements, PATH, LD_LIBRARY_PATH and the loader's cache",
                "dispatcher": dispatcher.origin,
                "hub": "the Hub cache, receipts and grants",
            },
        )
        env = with_rocm_gpu(env)
        env = apps.with_app(env, probe_app(asker, interpreter, site, env))
        newest = max(hardware.gpus, key=lambda gpu: gpu.sm) if env.several_gpus else env.gpu
        self.env = env._replace(libraries=probe_libraries(interpreter, site, self.loader, torch, packages, newest))

    def installed_version(self, name: str) -> str | None:
        """Of any distribution, or None if it is absent."""
        dist = self.site.dist(name)
        return self.env.versions.get(name) or (dist.version() if dist else None)

    def inventory(self) -> dict[str, str]:
        """The version of every distribution, so that a saved report can tell what any wheel would lack here."""
        return {name: self.installed_version(name) or "0" for name in sorted(self.site.names())}


def _by_conda(interpreter: Interpreter, site: Site) -> bool:
    """pip's metadata says who wrote it. Older conda packages have an egg's, which does not."""
    dist = site.dist("torch")
    installer = read_text(os.path.join(dist.info, "INSTALLER")).strip() if dist else ""
    if installer:
        return installer == "conda"
    return bool(glob.glob("pytorch-[0-9]*.json", root_dir=os.path.join(interpreter.prefix, "conda-meta")))
