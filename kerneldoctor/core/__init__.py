"""What every other part builds on: frozen data and JSON; child processes, storage, settings, locks and HTTP."""

import os


def hook_dirs() -> list[str]:
    """For PyInstaller, which finds this through an entry point, and then hook-kerneldoctor.py."""
    return [os.path.dirname(__file__)]
