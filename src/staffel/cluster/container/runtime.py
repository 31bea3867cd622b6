"""Finds and configures the program that runs containers: Apptainer, or Singularity."""

import os
import re
import shutil
from pathlib import Path

_CAP_SYS_RESOURCE = 24


def find_runtime(name: str = "apptainer") -> str | None:
    """Return the path of the named runtime. Apptainer and Singularity stand in for each other."""
    twin = {"apptainer": "singularity", "singularity": "apptainer"}.get(name, name)
    return shutil.which(name) or shutil.which(twin)


def runtime_variables() -> dict[str, str]:
    """Return variables that drop CAP_SYS_RESOURCE if we are root without it, since the runtime would pass it on."""
    bounds = re.search(r"CapBnd:\s*(\w+)", Path("/proc/self/status").read_text(errors="replace"))
    if os.geteuid() or not bounds or int(bounds[1], 16) >> _CAP_SYS_RESOURCE & 1:
        return {}
    return for_both_runtimes(DROP_CAPS="CAP_SYS_RESOURCE")


def for_both_runtimes(**settings: str) -> dict[str, str]:
    """Return each setting as an APPTAINER_ and as a SINGULARITY_ variable."""
    return {f"{prefix}_{name}": value for name, value in settings.items() for prefix in ("APPTAINER", "SINGULARITY")}
