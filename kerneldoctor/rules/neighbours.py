"""Packages and variables that break diffusers although nobody asked for their backend."""

from __future__ import annotations

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment, Package
from kerneldoctor.model.finding import Finding, error, errors, note, warning
from kerneldoctor.model.settings import is_true
from kerneldoctor.model.versions import older
from kerneldoctor.rules import advice, builds, dependencies, triton
from kerneldoctor.rules.backends import verdict
from kerneldoctor.rules.extensions import load_findings

# diffusers imports these whenever they are installed, and guards the import only from 0.37.
_IMPORTED_EAGERLY = {"sageattention": "sage", "flash-attn": "flash", "flash-attn-3": "_flash_3"}


def neighbour_findings(env: Environment) -> list[Finding]:
    packages = env.packages
    found = [
        dependencies.kernels_conflict(env),
        dependencies.flash_attn_clash(env, packages.get("xformers"), packages.get("flash-attn")),
        *_eager_imports(env),
        _default_backend(env),
        _xfuser(env),
        *_trust_variables(env),
    ]
    if env.torch and "diffusers" not in packages and env.dispatcher.origin == "built-in":
        message = "diffusers is not installed, so the newest release's backends and floors are assumed"
        found.append(note("package-missing", message, advice.pip(env, "install", "diffusers")))
    return [finding for finding in found if finding]


def _cannot_load(env: Environment, package: Package) -> bool:
    no_triton = catalogue.packages()[package.name].needs_triton and not triton.installed(env)
    gutted = any(path.endswith(("__init__.py", ".so", ".pyd")) for path in package.missing_files)
    return bool(errors(load_findings(env, package)) or no_triton or gutted)


def _eager_imports(env: Environment) -> list[Finding]:
    diffusers, xformers = env.versions.get("diffusers"), env.packages.get("xformers")
    if diffusers is None:
        return []
    fatal = [
        package
        for name, backend in _IMPORTED_EAGERLY.items()
        if (package := env.packages.get(name)) and _cannot_load(env, package)
        if (older(diffusers, "0.37") and not builds.too_old(env, backend, name, package.version))
        or (name == "flash-attn" and xformers and dependencies.uses_outside_flash(xformers))
    ]
    found = []
    if xformers and _cannot_load(env, xformers):
        # It survives a _C that cannot load, but not a bundled FlashAttention.
        if any("flash" in extension.path for extension in xformers.extensions):
            fatal.append(xformers)
        elif not xformers.missing_files:
            message = f"xformers {xformers.version} still imports, with a warning, but without its compiled operators"
            found.append(note("import-failed", message))
    for package in fatal:
        message = (
            f"{package.name} {package.version} cannot be imported, and importing a diffusers {diffusers} model "
            "imports it, so every model fails to load"
        )
        found.append(error("import-failed", message, advice.pip(env, "uninstall", package.name)))
    return found


def _default_backend(env: Environment) -> Finding | None:
    variable = "DIFFUSERS_ATTN_BACKEND"
    name = env.variables.get(variable, "native")
    fix = advice.unset(env.python, variable)
    if name == "native":
        return None
    if name not in env.dispatcher.names:
        message = f"{variable}={name!r} is not a backend's exact, lower-case name, so importing any model fails"
        return error("import-failed", message, fix)
    if name in env.dispatcher.hub:
        message = f"{variable}={name} skips the kernel's download, so the first forward pass fails"
        return error("package-missing", message, fix)
    if faults := errors(verdict(env, name).findings):
        return error(faults[0].code, f"{variable}={name} will fail at the first forward pass: {faults[0].message}", fix)
    return None


def _xfuser(env: Environment) -> Finding | None:
    xfuser, diffusers = env.packages.get("xfuser"), env.versions.get("diffusers")
    if xfuser is None or diffusers is None:
        return None
    from kerneldoctor.rules.ranges import applying, too_old_for

    for item in applying(xfuser.requires, env.python, ["diffusers"]):
        if item.name == "diffusers" and too_old_for(item.specifier, diffusers):
            message = f"xfuser {xfuser.version} (xDiT) needs {item}, and {diffusers} is installed"
            return warning("dependency-conflict", message, advice.pip(env, "install", str(item)))
    return None


def _trust_variables(env: Environment) -> list[Finding]:
    if is_true(env.variables.get("DIFFUSERS_DISABLE_REMOTE_CODE")):
        message = "DIFFUSERS_DISABLE_REMOTE_CODE is set: no Hub kernel is downloaded or loaded, whatever else is set"
        return [note("hub-untrusted", message)]
    if is_true(env.variables.get("DIFFUSERS_TRUST_REMOTE_KERNELS")):
        message = (
            "DIFFUSERS_TRUST_REMOTE_KERNELS is set: it lets code from every Hub publisher run, "
            "for attention and for GGUF's and Nunchaku's kernels too"
        )
        return [note("hub-untrusted", message, "Trust one repository instead, with `kerneldoctor trust REPO`.")]
    if grants := env.variables.get("KERNELDOCTOR_TRUST"):
        return [
            note("hub-untrusted", f"KERNELDOCTOR_TRUST is set: it allows each well-formed REPO@COMMIT in {grants!r}")
        ]
    return []
