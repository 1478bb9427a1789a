"""Everything that `check` has to say about an Environment, and `inspect` about a wheel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Environment, Package, UvProject
from kerneldoctor.core.finding import Command, Finding, Subject, Verdict, error, errors, note, warning
from kerneldoctor.core.report import CheckReport, GpuReport
from kerneldoctor.rules import addons, apps, best, builds, fixes, multigpu, steps, triton
from kerneldoctor.rules.backends import hardware_findings, own_verdict
from kerneldoctor.rules.conflicts import conflict_findings
from kerneldoctor.rules.machine import gpu_blocker, machine_findings, torch_missing
from kerneldoctor.rules.status import all_verdicts, concerns_app, is_fault, verdict
from kerneldoctor.rules.triton import triton_findings

_ERRORS_FIRST = ("error", "warning", "note")


def uv_unlocked(env: Environment) -> list[Finding]:
    """A note for each kernel that works, and that the project's lock lacks or holds at another version."""
    project, found = env.uv_project, []
    if project is None:
        return []
    for name, package in env.packages.items():
        if name not in catalogue.packages() or package.version in project.locked.get(name, ()):
            continue
        users = [spec.name for spec in catalogue.backends().values() if spec.package == name]
        if not any(own_verdict(env, user).status == "ready" for user in users):
            continue
        fate = "replace" if name in project.locked else "remove"
        predicate = f"is not in uv.lock, so the next `uv sync` will {fate} it"
        pins = [_pin(project, item) for item in (package, *_undeclared(env, project, name))]
        # Without --no-sync, uv would also act at once on whatever else differs from the lock, torch included.
        fix = fixes.command(env.python, "uv", "add", "--project", project.folder, "--no-sync", *pins)
        found.append(Subject.of(package).note("advice", predicate, fix))
    return found


def uv_coming_back(
    env: Environment, names: Sequence[str], declared: Mapping[str, Sequence[Sequence[str]]]
) -> list[Finding]:
    """For those about to be removed that the lock holds, a warning for each place that declares them."""
    project, found = env.uv_project, []
    if project is None:
        return []
    for name in filter(project.locked.__contains__, names):
        message = f"{name} is in uv.lock, so the next `uv sync` will bring it back"
        for options in declared.get(name, ()):
            fix = fixes.command(env.python, "uv", "remove", "--project", project.folder, "--no-sync", *options, name)
            found.append(warning("advice", f"{message} ({' '.join(options)})" if options else message, fix))
        if name not in declared:
            fix = fixes.command(
                env.python, "uv", "tree", "--project", project.folder, "--frozen", "--invert", "--package", name
            )
            found.append(warning("advice", f"{message}; this shows what requires it", fix))
    return found


def _undeclared(env: Environment, project: UvProject, name: str) -> list[Package]:
    """What the kernel needs without saying so."""
    tritons = catalogue.triton_names() if catalogue.packages()[name].needs_triton else ()
    return [env.packages[item] for item in tritons if item in env.packages and item not in project.locked]


def _pin(project: UvProject, package: Package) -> str:
    url = project.wheels.get(package.name)
    return f"{package.name} @ {url}" if url else f"{package.name}=={package.version}"


# Would this wheel work here? The judgement of `inspect`, from the same rules as a backend's verdict.


def wheel_findings(env: Environment, package: Package, versions: builds.Versions) -> list[Finding]:
    """About the machine, the build and its requirements."""
    backend = catalogue.usual_backend(package.name)
    found = _machine_findings(env, package, backend) + builds.build_findings(env, package, backend)
    if package.name in catalogue.addons():
        found = addons.of_wheel(env, package, found)
    if (
        package.name in catalogue.packages()
        and catalogue.packages()[package.name].needs_triton
        and not triton.installed(env)
    ):
        found.append(triton.missing(env, package.name)._replace(severity="note"))
    codes = {finding.code for finding in found}
    for finding in builds.of_wheel(env, package, versions):
        if finding.code != "torch-mismatch" or finding.code not in codes:
            found.append(finding)
    return found


def another_build(env: Environment, package: Package) -> str:
    """The fix for a wheel that does not fit."""
    backend = catalogue.usual_backend(package.name)
    if package.name in catalogue.addons() and (command := addons.replacement(env, package)):
        return command
    if backend is None:
        return "Use a build for this torch, CUDA and GPU."
    if env.gpu and errors(hardware_findings(env, backend)):  # no build of it would do
        return fixes.own(env, "install")
    return fixes.install(env, backend)


def install_command(env: Environment, package: Package, path: str) -> Command | None:
    """The next step for a wheel that fits, if it is a kernel's and is not the installed build."""
    spec, installed = catalogue.packages().get(package.name), env.packages.get(package.name)
    if not (spec and spec.installable and catalogue.usual_backend(spec.name) and env.gpu):
        return None
    return None if installed and installed.build == package.build else fixes.own(env, "install", path)


def _machine_findings(env: Environment, package: Package, backend: str | None) -> list[Finding]:
    if env.torch is None and (backend or any(extension.torch_symbols for extension in package.extensions)):
        return [torch_missing(env)]
    if not backend and all(extension.gpu_code == () for extension in package.extensions):
        return []
    if env.gpu is None:
        return [note("no-gpu", "no GPU is visible, so its GPU code was not checked", "Name one with --gpu.")]
    if backend:
        return hardware_findings(env, backend)
    blocker = gpu_blocker(env)
    return [blocker] if blocker else []


# The report of `check`.


@multigpu.per_gpu(multigpu.findings)
def general_findings(env: Environment) -> list[Finding]:
    """What does not belong to one backend, root causes first."""
    faults = machine_findings(env) + triton_findings(env) + conflict_findings(env) + dead_flags(env)
    return faults + fixes.damaged_stores(env) + better_releases(env) + uv_unlocked(env)


def dead_flags(env: Environment) -> list[Finding]:
    """An error for each flag in ComfyUI's launcher whose kernel is not installed."""
    found = []
    for switch in apps.spec(env).calls:
        spec = catalogue.package_of(switch.backend)
        if spec and spec.name not in env.packages and switch.value in (env.app.start or "").split():
            place = apps.flag_place(env)
            message = f"ComfyUI will not start without {spec.name}, until you take {switch.value} out of {place}"
            hopeless = errors(hardware_findings(env, switch.backend))
            fix = "Remove that flag." if hopeless else fixes.install(env, switch.backend)
            found.append(error("dependency-missing", message, fix))
    return found


def after_removal(env: Environment, names: Sequence[str]) -> list[Finding]:
    """What to tell ComfyUI's user, in an environment that these packages have left. Not every launcher is known."""
    found = [fault._replace(severity="warning", fix="Remove that flag.") for fault in dead_flags(env)]
    for switch in apps.spec(env).calls if env.app.name == "comfyui" and not found else ():
        spec = catalogue.package_of(switch.backend)
        if spec and switch.value and spec.name in names and spec.name not in env.packages:
            found.append(
                note("advice", f"if you start ComfyUI with {switch.value}, take that out, or it will not start")
            )
    return found


def upgrade_key(backend: str) -> str:
    """How an upgrade that found nothing is remembered."""
    return f"upgrade {backend}"


def better_releases(env: Environment) -> list[Finding]:
    """A note for each kernel that works in its old generation, on a GPU that the new one takes too.

    And a warning for a build with a known fault that a later one ends.
    """
    found = []
    for name, package in env.packages.items():
        backend = catalogue.usual_backend(name) or ""
        legacy = catalogue.legacy_of(backend, package.version)
        # Those builds have a label or a post-release. A version with neither is the user's own.
        is_published = legacy is None and ("+" in package.version or builds.post_release(package.version))
        cures = builds.cures(env, name, package.version) if is_published else []
        if cures and verdict(env, backend).status == "ready":
            predicate = f"has a known fault: {cures[-1].message}"
            fix: str = fixes.own(env, "install", fixes.word_among(env, backend), "--upgrade")
            if upgrade_key(backend) in env.passed_over:
                fix = "No later build fits, of those in the sources that were tried."
            found.append(Subject.of(package).warning("known-bad-build", predicate, fix))
        if legacy is None or not apps.can_call(env, backend) or verdict(env, backend).status != "ready":
            continue
        without = env._replace(versions={other: version for other, version in env.versions.items() if other != name})
        if not errors(hardware_findings(without, backend)):
            predicate = f"works, and the releases from {legacy.below} are faster"
            fix = fixes.own(env, "install", fixes.word_among(env, backend), "--upgrade")
            if upgrade_key(backend) in env.passed_over:
                found.append(Subject.of(package).note("advice", f"{predicate}, but none of them fits here"))
            else:
                found.append(Subject.of(package).note("advice", predicate, fix))
    return found


def diagnose(env: Environment, names: Sequence[str] = ()) -> CheckReport:
    """The report on these backends, or on all of them."""
    if env.several_gpus:
        return combine(env, [diagnose(one, names) for one in env.each_gpu()], names)
    return summarise(env, [verdict(env, name) for name in names] or all_verdicts(env), named=bool(names))


def combine(env: Environment, reports: Sequence[CheckReport], names: Sequence[str]) -> CheckReport:
    """One report from those of each GPU, in the list's order. It fails if any of them does."""
    gpus = env.hardware.gpus
    order = multigpu.WORST_FIRST if names else multigpu.FAULT_FIRST
    by_backend = zip(*(report.backends for report in reports), strict=True)
    verdicts = [multigpu.verdict(list(zip(gpus, row, strict=True)), order) for row in by_backend]
    rows, found = [], []
    for gpu, report in zip(gpus, reports, strict=True):
        rows.append(GpuReport(gpu.name, gpu.arch, report.ok, report.best, report.why, report.use, report.backends))
        found.append((gpu, report.findings))
    findings = sorted(multigpu.findings(found), key=lambda finding: _ERRORS_FIRST.index(finding.severity))
    return CheckReport(
        all(row.ok for row in rows),
        tuple(findings),
        tuple(verdicts),
        env,
        best=multigpu.common(row.best for row in rows),
        why="; ".join(f"{row.best} for the {row.name}" for row in rows),
        use=multigpu.common(row.use for row in rows),
        use_needs=next(filter(None, (report.use_needs for report in reports)), None),
        next=steps.words(steps.after_check(env, findings, names)),
        gpus=tuple(rows),
    )


def summarise(
    env: Environment, verdicts: Sequence[Verdict], *, named: bool, unrun: Sequence[Finding] = ()
) -> CheckReport:
    """The report around these verdicts.

    `named` says that the user asked for these very backends. `unrun` are the reasons why some that were to be run
    could not be.
    """
    general, pick = [*unrun, *general_findings(env)], best.in_effect(env)
    if named:
        ok = all(item.status == "ready" for item in verdicts)
        switch = apps.how_to_use(env, [item.name for item in verdicts if item.status == "ready"])
        general += apps.caveats(env, [item.name for item in verdicts])
        relevant = verdicts
    else:
        verdicts = [_unasked(item, general) for item in verdicts]
        relevant = [item for item in verdicts if concerns_app(env, item)]
        cannot_use_gpu = gpu_blocker(env) or (env.torch and env.hardware.driver_fault)
        ok = not cannot_use_gpu and not unrun and not any(map(is_fault, relevant))
        works = any(item.name == pick.backend and item.status == "ready" for item in verdicts)
        switch = apps.how_to_use(env, [pick.backend] if works else [], as_best=True)
    update = steps.fix_updater(env)
    findings = tuple(map(update, _each_cause_once(general, relevant, named=named)))
    verdicts = [item._replace(findings=tuple(map(update, item.findings))) for item in verdicts]
    return CheckReport(
        ok and not dead_flags(env),
        findings,
        tuple(verdicts),
        env,
        best=pick.backend,
        why=pick.why,
        use=switch.line,
        use_needs=switch.needs,
        next=steps.words(steps.after_check(env, findings, [item.name for item in verdicts] if named else ())),
    )


def _each_cause_once(general: list[Finding], verdicts: Sequence[Verdict], *, named: bool) -> tuple[Finding, ...]:
    """Not again at another severity, nor as the reason for something else."""
    findings = [*general, *(finding for item in verdicts for finding in item.findings)]
    of_machine = {finding.code: finding for finding in reversed(general)}
    kept: dict[tuple[str, str], Finding] = {}
    for finding in sorted(findings, key=lambda finding: _ERRORS_FIRST.index(finding.severity)):
        root, candidate = finding, of_machine.get(finding.code)
        if candidate and finding.facts.cause and finding.facts.cause.identity == candidate.identity:
            root = candidate
        elif candidate and finding.code == "driver-too-old" and not named:
            root = candidate  # there is one driver, so a kernel's own floor for it is left to that kernel's verdict
        kept.setdefault(root.identity, finding)
    return tuple(kept.values())


def _unasked(item: Verdict, general: list[Finding]) -> Verdict:
    """A healthy machine lacks most backends. That is no fault until one of them is asked for."""
    if is_fault(item):
        return item
    findings = []
    for finding in item.findings:
        own_error = finding.severity == "error" and finding not in general
        findings.append(finding._replace(severity="note") if own_error else finding)
    return item._replace(findings=tuple(findings))
