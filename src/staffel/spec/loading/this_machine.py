"""Finds out which site this machine belongs to, and what cores, memory and GPUs it has."""

import fnmatch
import functools
import os
import re
import shutil
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from staffel.errors import NoAnswerError
from staffel.spec.loading import scontrol
from staffel.spec.schema.site import Detect

_CLUSTER_NAME = re.compile(r'^[ \t]*ClusterName\s*=\s*"?([^\s#"]+)', re.MULTILINE | re.IGNORECASE)


def matches(rule: Detect) -> bool:
    """Return whether this machine fits a site's `detect` section."""
    if rule.variables and all(os.environ.get(name) == value for name, value in rule.variables.items()):
        return True
    if rule.host and any(fnmatch.fnmatch(name.lower(), rule.host.lower()) for name in host_names()):
        return True
    return rule.cluster_name is not None and rule.cluster_name.lower() == cluster_name()


@functools.cache
def host_names() -> list[str]:
    """Return this machine's names. The fully qualified one needs DNS, so it is looked up only where Slurm is."""
    names = [socket.gethostname(), socket.gethostname().partition(".")[0]]
    if shutil.which("sbatch"):
        lookup = threading.Thread(target=lambda: names.append(socket.getfqdn()), daemon=True)
        lookup.start()
        lookup.join(timeout=3)
    return names


def cluster_name() -> str | None:
    """Return Slurm's name for this cluster. slurm.conf is read first, since a busy controller may not answer."""
    named = os.environ.get("SLURM_CONF")
    for path in [named] if named else ["/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"]:
        with suppress(OSError):
            # As in Slurm, the first file that exists counts, and in it the last setting.
            if names := _CLUSTER_NAME.findall(Path(path).read_text(errors="replace")):
                return names[-1].lower()
            break
    return os.environ.get("SLURM_CLUSTER_NAME") or _name_from_controller()


@functools.cache
def _name_from_controller() -> str | None:
    with suppress(NoAnswerError):
        return scontrol.cluster_name() if shutil.which("sbatch") else None
    return None


def local_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def local_memory_gib() -> float:
    return round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30, 1)


def local_gpus() -> list[str]:
    """Return the model names of the GPUs that CUDA_VISIBLE_DEVICES allows."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    present = dict(re.findall(r"^GPU (\d+):? *([^(\n]*)", listing, re.MULTILINE))
    names = [name.strip() for name in present.values()]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return names
    devices = [device.strip() for device in visible.split(",") if device.strip() not in ("", "-1")]
    return [present.get(device, names[0]).strip() for device in devices[: len(names)]]
