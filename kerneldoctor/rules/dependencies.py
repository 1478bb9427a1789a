"""A package against the other packages in the environment."""

from __future__ import annotations

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment, Package
from kerneldoctor.model.finding import Finding, error, errors, warning
from kerneldoctor.model.versions import older
from kerneldoctor.rules import advice
from kerneldoctor.rules.extensions import load_findings
from kerneldoctor.rules.loading import mark_values


def kernels_limits(env: Environment) -> list[tuple[str, str]]:
    """The ranges that `kernels` must keep to here, each with the package that sets it."""
    if "transformers" not in env.packages:
        return []
    from kerneldoctor.rules.ranges import applying

    transformers = env.packages["transformers"]
    who = f"transformers {transformers.version}"
    caps = [
        cap for below, cap in catalogue.version_table("kernels_below").items() if older(transformers.version, below)
    ]
    required = [item for item in applying(transformers.requires, env.python) if item.name == "kernels"]
    return [*((f"<{cap}", who) for cap in caps[:1]), *((str(item.specifier), who) for item in required)]


def kernels_conflict(env: Environment) -> Finding | None:
    """A `kernels` that is too new makes transformers' models, and so every pipeline, fail to import."""
    kernels, transformers = env.packages.get("kernels"), env.packages.get("transformers")
    for below, cap in catalogue.version_table("kernels_below").items():
        if kernels and transformers and older(transformers.version, below) and not older(kernels.version, cap):
            message = (
                f"kernels {kernels.version} breaks transformers {transformers.version}, whose models then fail to "
                f"import; it needs kernels below {cap}"
            )
            return error("dependency-conflict", message, advice.pip(env, "install", f"kernels<{cap}"))
    return None


def flash_attn_clash(env: Environment, xformers: Package | None, flash: Package | None) -> Finding | None:
    """xformers imports whatever flash-attn it finds, and raises if the version is not one it knows."""
    if not xformers or not flash or env.variables.get("XFORMERS_IGNORE_FLASH_VERSION_CHECK") == "1":
        return None
    if older(xformers.version, "0.0.30") or not uses_outside_flash(xformers):
        return None
    low, high = (mark_values(xformers, f"flash-attn-{end}-") for end in ("from", "to"))
    if not (low and high and (older(flash.version, low[0]) or older(high[0], flash.version))):
        return None
    message = (
        f"xformers {xformers.version} accepts flash-attn {low[0]} to {high[0]} and fails to import beside "
        f"{flash.version}, taking diffusers' models with it"
    )
    return error("package-clash", message, advice.pip(env, "uninstall", "xformers"))


def uses_outside_flash(xformers: Package) -> bool:
    return not any("_C_flashattention." in extension.path for extension in xformers.extensions)


def clashes(env: Environment, package: Package) -> list[Finding]:
    """What would go wrong with this package beside those that are installed."""
    packages = {**env.packages, package.name: package}
    xformers, flash, fa4 = packages.get("xformers"), packages.get("flash-attn"), packages.get("flash-attn-4")
    found = []
    if package in (xformers, flash) and (clash := flash_attn_clash(env, xformers, flash)):
        found.append(clash)
    if package == flash and fa4:
        message = (
            f"flash-attn {package.version} and flash-attn-4 {fa4.version} share the flash_attn folder, "
            "so one overwrites or hides the other's flash_attn.cute"
        )
        if "ships-cute" in package.marks or package.location not in ("", fa4.location):
            found.append(warning("package-clash", message, advice.pip(env, "uninstall", "flash-attn-4")))
    if xformers and "flash-attn-3" in packages and package.name in ("xformers", "flash-attn-3"):
        bundled = any("flash_attn_3" in extension.path for extension in xformers.extensions)
        if bundled:
            message = f"flash-attn-3 and the copy inside xformers {xformers.version} may register the same operators"
            found.append(warning("package-clash", message, advice.pip(env, "uninstall", "xformers")))
    return found


def unloadable(env: Environment, dependency: str, asker: str) -> Finding | None:
    """An installed dependency that links torch, and was built for another."""
    package = env.packages.get(dependency)
    if package is None or dependency in catalogue.packages():
        return None
    for fault in errors(load_findings(env, package)):
        message = f"{asker} needs {dependency}, and {fault.message}; remove it, then install again"
        return error(fault.code, message, advice.pip(env, "uninstall", dependency))
    return None


def requirement_findings(env: Environment, package: Package) -> list[Finding]:
    """An installed package's declared needs. Real environments are rarely consistent, so only sure harm is an error."""
    if not package.requires:
        return []
    from kerneldoctor.rules.ranges import allows, applying, too_old_for

    what, found = f"{package.name} {package.version}", []
    unneeded = getattr(catalogue.packages().get(package.name), "unneeded", ())
    for item in applying(package.requires, env.python):
        have = env.torch.version if item.name == "torch" and env.torch else env.versions.get(item.name)
        if item.name in unneeded or (item.name == "torch" and have is None):
            continue
        if have is None:
            found.append(error("dependency-missing", f"{what} needs {item}, which is not installed"))
        elif have == catalogue.version_table("placeholders").get(item.name):
            found.append(error("package-damaged", f"{what} needs {item.name}, and {have} is an empty placeholder"))
        elif fault := unloadable(env, item.name, what):
            found.append(fault)
        elif allows(item.specifier, have):
            continue
        elif item.name == "torch":
            proven = package.extensions and all(e.missing_symbols == () for e in package.extensions)
            message = f"{what} asks for {item}, and {have} is installed"
            found.append((warning if proven else error)("torch-mismatch", message))
        else:
            message = f"{what} asks for {item}, and {have} is installed"
            found.append((error if too_old_for(item.specifier, have) else warning)("dependency-conflict", message))
    return found
