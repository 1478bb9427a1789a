"""Packages and variables that break an app although nobody asked for their backend.

The files give a guess. A real import of the app's models overrules it, for as long as the same builds are installed.
Those outcomes are stored in `Environment.failed_trials`, under keys that no backend has.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from kerneldoctor import catalogue
from kerneldoctor.core.environment import Environment, Package
from kerneldoctor.core.finding import Finding, Subject, error, errors, note, warning
from kerneldoctor.core.settings import is_true
from kerneldoctor.core.versions import older
from kerneldoctor.rules import addons, apps, backends, builds, fixes, triton
from kerneldoctor.rules.backends import own_verdict
from kerneldoctor.rules.binaries import load_findings
from kerneldoctor.rules.hardware import accepts
from kerneldoctor.rules.requirements import declared_by, is_behind, too_old_for

_KIND = "models:"
_KITCHEN = "comfy-kitchen"
_DEFAULT_BACKEND = "DIFFUSERS_ATTN_BACKEND"


def confirmations(env: Environment, guesses: Sequence[Finding]) -> list[Finding]:
    """A failure that was foreseen is no second fault, so it is only noted."""
    found = _any_failure(env)
    return [found._replace(severity="note", fix="")] if found and _foreseen(found, guesses) else []


def blames(env: Environment, name: str) -> bool:
    """Did the import fail in this package?"""
    found = _any_failure(env)
    return found is not None and found.facts.package == name


def passing_culprit(env: Environment) -> str | None:
    """The package in which the import has just failed, if that failure is not stored."""
    found = _failure(env, stored=False)
    return found.facts.package if found else None


def is_read(name: str) -> bool:
    """Does every probe read this package's files? Only then can an outcome be tied to its build."""
    spec = catalogue.packages().get(name)
    return name in catalogue.addons() or bool(spec and spec.imported_with_models)


def fix_for(env: Environment, package: Package) -> str:
    """For a package that `is_read`. Models import a kernel package only if it is there."""
    if package.name in catalogue.addons():
        return addons.addon_fix(env, package)
    return addons.removal(env, package)


def import_outcomes(env: Environment) -> dict[str, Finding]:
    """Its entries of `failed_trials`, for a command that forgets those of the backends."""
    return {key: env.failed_trials[key] for key in own_keys(env)}


def own_keys(env: Environment) -> list[str]:
    """Of the outcomes that are stored for this app here, current or not."""
    return [key for key in env.failed_trials if key.startswith(_prefix(env))]


def pass_key(env: Environment, guess: Finding) -> str:
    """Names a guess with all that it rests on, so that an unrelated install does not bring it back.

    The key is stored, and depends on the message. To reword one brings its guess back until the next `check --run`.
    """
    libraries = [env.versions.get(name) for name in apps.spec(env).imports]
    build = _build(env.packages.get(guess.facts.package or ""))
    return f"{_prefix(env)}passed:{_digest(guess.identity, build, libraries, env.torch)}"


def failure_key(env: Environment, culprit: str | None, *, stored: bool) -> str:
    """Names every build and version that is known here, since a change of any may fix the import.

    A failure that is `stored` lies in the build of a package that `is_read`, and gets its fix when it is read back.
    """
    builds = [_build(package) for name, package in sorted(env.packages.items()) if is_read(name)]
    variables = sorted(item for item in env.variables.items() if item[0].startswith("XFORMERS_"))
    state = _digest(builds, sorted(env.versions.items()), variables, env.torch, env.python.version)
    return f"{_prefix(env)}{'failed' if stored else 'failed-now'}:{state}:{culprit or ''}"


def _failure(env: Environment, *, stored: bool) -> Finding | None:
    if not _any_stored(env):
        return None
    start = failure_key(env, None, stored=stored)
    for key, finding in env.failed_trials.items():
        if key.startswith(start):
            name = key[len(start) :]
            if stored and name in env.packages:
                finding = finding._replace(fix=fix_for(env, env.packages[name]))
            return finding.about(package=name or None, stage="models")
    return None


def _any_failure(env: Environment) -> Finding | None:
    return _failure(env, stored=True) or _failure(env, stored=False)


def _foreseen(found: Finding, guesses: Sequence[Finding]) -> bool:
    return found.facts.package is not None and any(guess.facts.package == found.facts.package for guess in guesses)


def _any_stored(env: Environment) -> bool:
    return any(key.startswith(_KIND) for key in env.failed_trials)


def _prefix(env: Environment) -> str:
    """By where its packages lie, since one interpreter has many names."""
    places = [env.packages[name].location for name in ("torch", *apps.spec(env).imports) if name in env.packages]
    return f"{_KIND}{env.app.name}:{_digest(places)}:"


def _build(package: Package | None) -> tuple[object, ...]:
    if package is None:
        return ()
    files = (package.build, package.extensions, package.marks, package.missing_files) if is_read(package.name) else ()
    return package.name, package.version, package.location, *files


def _digest(*facts: object) -> str:
    return f"{zlib.crc32(ascii(facts).encode()):08x}"


def conflict_findings(env: Environment) -> list[Finding]:
    """What stops every model comes first."""
    found: list[Finding | None] = [*model_blockers(env)]
    blamed = {finding.facts.package for finding in found if finding}
    found.append(_kitchen_switched_off(env))
    found += confirmations(env, guessed_blockers(env))
    found += [finding for finding in addons.doubts(env) if finding.facts.package not in blamed]
    if apps.dispatches(env):
        found += [_crippled_xformers(env), _default_backend(env), _xfuser(env), _absent_diffusers(env)]
    conflict = builds.kernels_conflict(env)
    if conflict and conflict not in found:  # the app starts, but any part of it may load one of those models
        found.append(conflict._replace(severity="warning"))
    if any(apps.can_call(env, name) for name in env.dispatcher.hub):
        found += _trust_variables(env)
    return [finding for finding in found if finding]


def model_blockers(env: Environment) -> list[Finding]:
    """Why no model of this app can be imported here, whichever backend it would use."""
    return [*behind_pin(env), *_torch_behind_kitchen(env), *_import_blockers(env)]


def behind_pin(env: Environment) -> list[Finding]:
    """An update of ComfyUI's code changes its pins, and not what is installed."""
    found = []
    for name, limit in env.app.requires.items():
        if name in env.packages and is_behind(limit, env.packages[name].version):
            predicate = f"is older than ComfyUI's {name}{limit}, so ComfyUI may fail to start"
            fault = Subject.of(env.packages[name]).error(
                "package-too-old", predicate, fixes.pip(env, "install", name + limit)
            )
            found.append(fault.about(stage="models"))
    return found


def _comfyuis_kitchen(env: Environment) -> Package | None:
    """The installed comfy-kitchen, if this app imports it at its start."""
    is_imported = _KITCHEN in env.app.requires or (env.app.name == "comfyui" and apps.can_call(env, "kitchen"))
    return env.packages.get(_KITCHEN) if is_imported else None


def _torch_behind_kitchen(env: Environment) -> list[Finding]:
    kitchen, needs = _comfyuis_kitchen(env), catalogue.packages()[_KITCHEN].needs["nvidia"]
    if not (kitchen and env.torch and older(env.torch.version, needs.torch)) or older(kitchen.version, needs.version):
        return []
    message = (
        f"ComfyUI cannot start: its {Subject.of(kitchen).label} needs torch {needs.torch} or later, "
        f"and this is {env.torch.version}"
    )
    return [error("torch-too-old", message, fixes.another_torch(env, at_least=needs.torch)).about(stage="models")]


def _kitchen_switched_off(env: Environment) -> Finding | None:
    least, torch = catalogue.comfy_layout().kitchen_cuda, env.torch
    if not (_comfyuis_kitchen(env) and torch and older(torch.cuda, least) and env.gpu) or _torch_behind_kitchen(env):
        return None
    if accepts(catalogue.hardware_of("kitchen", None), env.gpu, env.python.os) == "no":
        return None
    message = (
        f"torch has CUDA {torch.cuda}, and below {least} ComfyUI switches off comfy-kitchen's kernels "
        "for quantised checkpoints, which then run slower"
    )
    return note("cuda-mismatch", message, fixes.another_torch(env, cuda_from=least))


def _import_blockers(env: Environment) -> list[Finding]:
    """The guesses that no import has disproved, and the failure that none of them foresaw."""
    guesses = guessed_blockers(env)
    if not _any_stored(env):  # the keys are slow to make
        return guesses
    kept = [guess for guess in guesses if not (guess.facts.package and pass_key(env, guess) in env.failed_trials)]
    found = _any_failure(env)
    if found is None or _foreseen(found, kept):
        return kept
    if _failure(env, stored=True) is None:  # `fix` will not see it, so it must not pass for one that `fix` repairs
        found = found.about(package=None)
    return [found, *kept]


def guessed_blockers(env: Environment) -> list[Finding]:
    """Those that the files tell of, whatever a real import has shown."""
    libraries = apps.spec(env).imports
    found: list[Finding | None] = [*_hidden(env), *_unusable_libraries(env), *addons.blockers(env)]
    if "transformers" in libraries:
        found.append(builds.kernels_conflict(env))
    if "diffusers" in libraries:
        found.append(builds.flash_attn_clash(env, env.packages.get("xformers"), env.packages.get("flash-attn")))
        found += [*_failing_imports(env), _misspelt_default(env)]
    return [finding for finding in found if finding]


def _hidden(env: Environment) -> list[Finding]:
    """A file such as torch.py, which takes the name of something that every model or torch itself imports."""
    modules = {name: name for name in ("torch", *apps.spec(env).imports)}
    modules.update(dict.fromkeys(catalogue.triton_names(), "triton"))
    hidden = [package for name, package in env.packages.items() if name in modules and package.shadowed_by]
    return [backends.shadowed(package, modules[package.name]).about(stage="models") for package in hidden]


def _unusable_libraries(env: Environment) -> list[Finding]:
    """torch or a library of the app's, where this user may not read it or it was never built."""
    packages = [env.packages[name] for name in ("torch", *apps.spec(env).imports) if name in env.packages]
    faults = (backends.of_library(env, package) for package in packages if package.name not in catalogue.addons())
    return [fault.about(stage="models") for fault in faults if fault]


def _absent_diffusers(env: Environment) -> Finding | None:
    if not env.torch or "diffusers" in env.packages or env.dispatcher.origin != "built-in":
        return None
    message = "diffusers is not installed, so its newest release is assumed"
    return note("package-missing", message, fixes.pip(env, "install", "diffusers"))


def _failing_imports(env: Environment) -> list[Finding]:
    diffusers, found = env.versions.get("diffusers"), []
    for spec in catalogue.packages().values():
        package = env.packages.get(spec.name)
        if (
            diffusers
            and package
            and spec.imported_with_models
            and _is_unguarded(env, package)
            and _cannot_load(env, package)
        ):
            predicate = (
                f"cannot be imported, and importing a diffusers {diffusers} model imports it, "
                "so every model fails to load"
            )
            fix = addons.removal(env, package)
            found.append(Subject.of(package).error("import-failed", predicate, fix).about(stage="models"))
    return found


def _is_unguarded(env: Environment, package: Package) -> bool:
    """Would a failure to load this package reach the model that is being imported?"""
    xformers, since = env.packages.get("xformers"), catalogue.packages()[package.name].unguarded_from
    if since:
        return not older(env.versions.get("diffusers"), since)
    if package == xformers:
        # It survives a _C that cannot load, and in early releases a bundled FlashAttention too.
        bundles_flash = any("flash" in extension.path for extension in package.extensions)
        guarded = older(package.version, catalogue.floor("xformers-unguarded-flash"))
        return (bundles_flash and not guarded) or _needs_newer_torch(env, package)
    if package.name == "flash-attn" and xformers and builds.uses_outside_flash(xformers):
        return True
    ignored = builds.too_old(env, catalogue.usual_backend(package.name) or "", package.name, package.version)
    return older(env.versions.get("diffusers"), catalogue.floor("diffusers-guards-imports")) and not ignored


def _needs_newer_torch(env: Environment, package: Package) -> bool:
    """Then its Python code imports names that this torch lacks, whatever its binaries do."""
    unmet = builds.unmet(env, package, env.versions.get)
    about_torch = [item.requirement.specifier for item in unmet if env.torch and item.requirement.name == "torch"]
    return any(rule.operator == ">=" for specifier in about_torch for rule in specifier)


def _cannot_load(env: Environment, package: Package) -> bool:
    spec = catalogue.packages()[package.name]
    if spec.any_torch:  # it still imports without its extension
        return f"{spec.modules[0]}/__init__.py" in package.missing_files
    no_triton = spec.needs_triton and not triton.installed(env)
    gutted = any(path.endswith(("__init__.py", ".so", ".pyd")) for path in package.missing_files)
    return bool(no_triton or gutted or errors(load_findings(env, package)))


def _crippled_xformers(env: Environment) -> Finding | None:
    xformers = env.packages.get("xformers")
    if xformers is None or "diffusers" not in env.versions or xformers.missing_files:
        return None
    if _is_unguarded(env, xformers) or not _cannot_load(env, xformers) or blames(env, "xformers"):
        return None
    return Subject.of(xformers).note(
        "import-failed", "still imports, with a warning, but without its compiled operators"
    )


def _misspelt_default(env: Environment) -> Finding | None:
    name = env.variables.get(_DEFAULT_BACKEND, "native")
    if name == "native" or name in env.dispatcher.names:
        return None
    message = f"{_DEFAULT_BACKEND}={name!r} is not a backend's exact, lower-case name, so no model imports"
    return error("import-failed", message, fixes.unset(env.python, _DEFAULT_BACKEND)).about(stage="models")


def _default_backend(env: Environment) -> Finding | None:
    """It harms only a model that is given no backend of its own."""
    name = env.variables.get(_DEFAULT_BACKEND, "native")
    if name == "native" or name not in env.dispatcher.names:
        return None
    setting, fix = f"{_DEFAULT_BACKEND}={name}", fixes.unset(env.python, _DEFAULT_BACKEND)
    if name in env.dispatcher.hub:
        return error("package-missing", f"{setting} skips the kernel's download, so the first forward pass fails", fix)
    backend = catalogue.from_diffusers(name)
    causes = errors(own_verdict(env, backend).findings)
    if backend != name:  # diffusers may ask for a later release than kerneldoctor does
        spec = catalogue.backends()[backend]
        least = env.dispatcher.floors.get(spec.floor or "")
        if older(env.versions.get(spec.package or ""), least):
            causes.append(error("package-too-old", f"diffusers needs {spec.package} {least} or later"))
    for cause in causes:
        message = f"{setting} will fail at the first forward pass: {cause.message}"
        return error(cause.code, message, fix).about(cause=cause)
    return None


def _xfuser(env: Environment) -> Finding | None:
    xfuser, diffusers = env.packages.get("xfuser"), env.versions.get("diffusers")
    if xfuser is None or diffusers is None:
        return None
    for item in declared_by(env, "xfuser", ["diffusers"]):
        if item.name == "diffusers" and too_old_for(item.specifier, diffusers):
            message = f"xfuser {xfuser.version} (xDiT) needs {item}, and {diffusers} is installed"
            return warning("dependency-conflict", message, fixes.pip(env, "install", str(item)))
    return None


def _trust_variables(env: Environment) -> list[Finding]:
    if is_true(env.variables.get("DIFFUSERS_DISABLE_REMOTE_CODE")):
        message = "DIFFUSERS_DISABLE_REMOTE_CODE is set: no Hub kernel is downloaded or loaded"
        return [note("hub-untrusted", message)]
    if is_true(env.variables.get("DIFFUSERS_TRUST_REMOTE_KERNELS")):
        message = (
            "DIFFUSERS_TRUST_REMOTE_KERNELS is set: code from every Hub publisher may run. "
            "This includes GGUF and Nunchaku kernels"
        )
        return [note("hub-untrusted", message, "Trust only one repository, with `kerneldoctor trust REPO`.")]
    grants = env.variables.get("KERNELDOCTOR_TRUST")
    if grants:
        return [
            note("hub-untrusted", f"KERNELDOCTOR_TRUST is set: it allows each well-formed REPO@COMMIT in {grants!r}")
        ]
    return []
