"""`inspect`: does anything in this wheel rule it out here?"""

from __future__ import annotations

import os

from kerneldoctor.core import settings
from kerneldoctor.core.errors import KernelDoctorError, bad_input
from kerneldoctor.core.finding import errors, unique
from kerneldoctor.core.report import InspectReport
from kerneldoctor.installer.candidates import parse_name, platform_fault
from kerneldoctor.installer.wheels import bad_wheel, read_wheel
from kerneldoctor.rules import diagnosis, steps
from kerneldoctor.scan import scan


def inspect(
    wheel: settings.StrPath,
    *,
    python: settings.StrPath | None = None,
    gpu: settings.Gpus = None,
    app: str | None = None,
) -> InspectReport:
    """Judge any wheel by its content, without installing or loading it. `ok` does not prove that it loads."""
    path = os.fspath(wheel)
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise bad_input(f"there is no readable file at {path!r}")
    machine = scan(settings.load(python, gpu), app)
    env, filename = machine.env, os.path.basename(path)
    try:
        package, requires_python = read_wheel(path, machine, always_binaries=True)
    except KernelDoctorError as exc:
        return InspectReport(False, exc.findings)
    except OSError as exc:
        raise bad_input(f"{path} cannot be unpacked into the temporary folder: {exc.strerror}") from exc
    found = []
    name = parse_name(filename)
    if name is None or name.name != package.name:
        fix = f"Rename it to {package.name.replace('-', '_')}-{package.version}-PYTHON-ABI-PLATFORM.whl."
        found.append(bad_wheel(f"pip will refuse the file name {filename!r}").finding._replace(fix=fix))
    fault = platform_fault(filename, requires_python, env.python)
    if fault:
        found.append(fault)
    found += diagnosis.wheel_findings(env, package, machine.installed_version)
    faults = [finding._replace(fix=finding.fix or diagnosis.another_build(env, package)) for finding in errors(found)]
    rest = [finding for finding in found if finding.severity != "error"]
    findings = unique(steps.without_failed(env, [*faults, *rest]))
    step = steps.unattended(findings[0]) if faults else diagnosis.install_command(env, package, os.path.abspath(path))
    return InspectReport(not faults, findings, package, steps.words(step))
