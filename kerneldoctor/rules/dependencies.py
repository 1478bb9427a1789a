"""A package against the other packages in the environment."""

from __future__ import annotations

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment, Package
from kerneldoctor.model.finding import Finding, error, warning
from kerneldoctor.model.versions import older
from kerneldoctor.rules import advice
from kerneldoctor.rules.loading import mark_values
from kerneldoctor.rules.subject import Subject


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


def kernels_preference(env: Environment) -> str:
    """transformers uses `kernels` only within the range of its extra, so that is the best choice."""
    from kerneldoctor.rules.ranges import applying

    declared = env.packages["transformers"].requires if "transformers" in env.packages else ()
    for item in applying(declared, env.python, ["kernels", "hub-kernels"]):
        if item.name == "kernels":
            return str(item.specifier)
    return ""


def kernels_conflict(env: Environment) -> Finding | None:
    """A `kernels` that is too new makes transformers' models, and so every pipeline, fail to import."""
    kernels, transformers = env.packages.get("kernels"), env.packages.get("transformers")
    for below, cap in catalogue.version_table("kernels_below").items():
        if kernels and transformers and older(transformers.version, below) and not older(kernels.version, cap):
            message = (
                f"kernels {kernels.version} breaks transformers {transformers.version}, whose models then fail to "
                f"import; it needs kernels below {cap}"
            )
            fix = advice.pip(env, "install", f"kernels<{cap}")
            return error("dependency-conflict", message, fix).about(package="kernels", stage="models")
    return None


def flash_attn_clash(env: Environment, xformers: Package | None, flash: Package | None) -> Finding | None:
    """xformers imports whatever flash-attn it finds, and raises if the version is not one it knows."""
    if not xformers or not flash or env.variables.get("XFORMERS_IGNORE_FLASH_VERSION_CHECK") == "1":
        return None
    if older(xformers.version, catalogue.floor("xformers-checks-flash")) or not uses_outside_flash(xformers):
        return None
    low, high = (mark_values(xformers, f"flash-attn-{end}-") for end in ("from", "to"))
    if not (low and high and (older(flash.version, low[0]) or older(high[0], flash.version))):
        return None
    predicate = (
        f"accepts flash-attn {low[0]} to {high[0]} and fails to import beside "
        f"{flash.version}, taking diffusers' models with it"
    )
    fix = advice.pip(env, "uninstall", "xformers")
    return Subject.of(xformers).error("package-clash", predicate, fix).about(stage="models")


def uses_outside_flash(xformers: Package) -> bool:
    """Does this xformers lack a FlashAttention of its own, and so import the installed one?"""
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
