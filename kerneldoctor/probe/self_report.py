"""What an interpreter says about itself. Also run by other interpreters, so it uses the standard library alone."""

from __future__ import annotations

import contextlib
import os
import site
import sys
import sysconfig


def report() -> dict[str, object]:
    """The fields of an `Interpreter`, ready for JSON."""
    glibc = None
    if sys.platform != "win32":
        with contextlib.suppress(OSError, ValueError):
            glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
    platform = sysconfig.get_platform()
    if sys.platform == "darwin":
        import platform as about

        platform = f"macosx-{about.mac_ver()[0]}-{about.machine()}"
    paths = sysconfig.get_paths()
    threads = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    return {
        "executable": sys.executable,
        "version": ".".join(map(str, sys.version_info[:3])),
        "abi": f"cp{sys.version_info[0]}{sys.version_info[1]}{threads}",
        "platform": platform,
        "glibc": glibc,
        "prefix": sys.prefix,
        "base_prefix": sys.base_prefix,
        "path": [entry for entry in sys.path if isinstance(entry, str)],
        "site": paths["platlib"],
        "purelib": paths["purelib"],
        "user_site": site.getusersitepackages() if site.ENABLE_USER_SITE else None,
        "include": paths["include"],
        "stdlib": paths["stdlib"],
    }
