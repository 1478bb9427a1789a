"""A package against the other packages in the environment."""

from __future__ import annotations

from kerneldoctor import catalogue
from kerneldoctor.model.environment import Environment, Package
from kerneldoctor.model.finding import Finding, error, warning
from kerneldoctor.model.versions import older
from kerneldoctor.rules import advice, apps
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
    limits = [*(f"<{cap}" for cap in caps[:1]), *(str(item.specifier) for item in required)]
    if env.app.name == "transformers" and _bounds_kernels(transformers):
        limits.append(kernels_preference(env))
    return [(limit, who) for limit in limits]


def _bounds_kernels(transformers: Package) -> bool:
    return not older(transformers.version, catalogue.floor("transformers-bounds-kernels"))


def kernels_out_of_range(env: Environment) -> Finding | None:
    """The error for a `kernels` with which transformers imports, and loads no Hub kernel."""
    kernels, transformers = env.packages.get("kernels"), env.packages.get("transformers")
    if not (kernels and transformers and _bounds_kernels(transformers)):
        return None
    from kerneldoctor.rules.ranges import allows

    wanted = kernels_preference(env)
    if allows(wanted, kernels.version):
        return None
    predicate = f"is not used by transformers {transformers.version}, which takes only kernels{wanted}"
    return Subject.of(kernels).error("dependency-conflict", predicate)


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
    predicate = f"accepts flash-attn {low[0]} to {high[0]} and fails to import beside {flash.version}"
    if apps.dispatches(env):
        predicate += ", taking diffusers' models with it"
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
        unharmed = package == flash and package.location and not apps.dispatches(env)
        found.append(clash._replace(severity="warning") if unharmed else clash)
    if flash and fa4 and package in (flash, fa4):
        message = (
            f"flash-attn {flash.version} and flash-attn-4 {fa4.version} share the flash_attn folder, "
            "so one overwrites or hides the other's flash_attn.cute"
        )
        apart = flash.location and fa4.location and flash.location != fa4.location
        if "ships-cute" in flash.marks or apart:
            other = fa4 if package == flash else flash
            # Apart, FlashAttention 2's package hides the bare folder. Together, an install would overwrite its files.
            say = error if package == fa4 and (apart or not fa4.location) else warning
            found.append(say("package-clash", message, advice.pip(env, "uninstall", other.name)))
    if xformers and "flash-attn-3" in packages and package.name in ("xformers", "flash-attn-3"):
        bundled = any("flash_attn_3" in extension.path for extension in xformers.extensions)
        if bundled:
            message = f"flash-attn-3 and the copy inside xformers {xformers.version} may register the same operators"
            found.append(warning("package-clash", message, advice.pip(env, "uninstall", "xformers")))
    return found
