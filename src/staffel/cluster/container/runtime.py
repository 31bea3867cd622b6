"""The program that runs containers: Apptainer, or Singularity."""

import os
import re
import shutil
from pathlib import Path

_CAP_SYS_RESOURCE = 24


def find_runtime(name: str = "apptainer") -> str | None:
    twin = {"apptainer": "singularity", "singularity": "apptainer"}.get(name, name)
    return shutil.which(name) or shutil.which(twin)


def runtime_variables() -> dict[str, str]:
    """Root inside another container, as in CI, may lack a capability that Apptainer would insist on passing on."""
    bounds = re.search(r"CapBnd:\s*(\w+)", Path("/proc/self/status").read_text(errors="replace"))
    if os.geteuid() or not bounds or int(bounds[1], 16) >> _CAP_SYS_RESOURCE & 1:
        return {}
    return both_spellings(DROP_CAPS="CAP_SYS_RESOURCE")


def both_spellings(**settings: str) -> dict[str, str]:
    return {f"{prefix}_{name}": value for name, value in settings.items() for prefix in ("APPTAINER", "SINGULARITY")}
