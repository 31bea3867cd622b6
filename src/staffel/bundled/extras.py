"""In a bare clone, a package's extra is installed only once something needs it."""

import os
import subprocess
import sys

from staffel.errors import StaffelError


def install_extra(name: str) -> bool:
    """False outside a clone, where that is up to the user."""
    if (setup := os.environ.get("STAFFEL_SETUP")) and subprocess.call([setup, name], stdout=sys.stderr):
        raise StaffelError(f"Staffel's `{name}` extra could not be installed. pip's reason is above.")
    return bool(setup)
