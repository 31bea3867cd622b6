"""Which Staffel a submission runs, and who submitted it."""

import getpass
import importlib.metadata
import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import staffel

_PACKAGE = Path(staffel.__file__).parent


def copy_code(target: Path, package: Path = _PACKAGE) -> None:
    """Contents only: a scratch purge goes by timestamps, and an installation's permissions are not the run's."""
    for file in [*package.rglob("*.py"), package / "bundled/launch/rank.sh"]:
        copy = target / file.relative_to(package)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def installed_source() -> dict[str, Any]:
    """`commit` is None for a wheel. `is_modified` tells of changes that it does not hold."""
    distribution = importlib.metadata.distribution("staffel")
    commit = json.loads(distribution.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    root = _PACKAGE.parents[1]
    is_clone = (root / ".git").exists()
    commit = _git(root, "rev-parse", "HEAD") if is_clone else commit
    is_modified = is_clone and bool(_git(root, "status", "--porcelain", "--", "src", "launch", "slurm"))
    return {"version": distribution.version, "commit": commit, "is_modified": is_modified}


def user_name() -> str:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return str(os.getuid())


def _git(root: Path, *arguments: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.strip()
    return None
