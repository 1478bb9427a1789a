"""The releases that the tests use, read from pyproject.toml. KD_TEST_NEWEST=1 lifts them."""

import os
import sys
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

NEWEST = os.environ.get("KD_TEST_NEWEST") == "1"
_PYPROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))


def name_of(requirement):
    return canonicalize_name(Requirement(requirement).name)


def _versions(lines):
    needs = (Requirement(line) for line in lines if "==" in line)
    here = (need for need in needs if not need.marker or need.marker.evaluate())
    return {canonicalize_name(need.name): str(need.specifier).removeprefix("==") for need in here}


def of_extras(*extras):
    return _versions(line for extra in extras for line in _PYPROJECT["project"]["optional-dependencies"][extra])


PINS = of_extras("test-core", "test", "lint") | _versions(_PYPROJECT["tool"]["kerneldoctor-tests"]["pins"])


def exact(requirement):
    """A name or a range becomes its pinned release. One that names a release stays as it is."""
    if NEWEST or "==" in requirement:
        return requirement
    name = name_of(requirement)
    assert name in PINS and PINS[name] in Requirement(requirement).specifier, f"no pin in pyproject fits {requirement}"
    return f"{name}=={PINS[name]}"


def ceilings(but=()):
    """Constraints for pip. They are upper bounds, since an older package may need older neighbours."""
    return "" if NEWEST else "".join(f"{name}<={version}\n" for name, version in PINS.items() if name not in but)
