"""Reads the GPUs of `configs/gpus.yaml`, and the constants that were fitted for all of them."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import yaml

from staffel.bundled import CONFIGS
from staffel.spec.loading.yaml_documents import FAST_YAML_LOADER

# Words of a GPU's name that tell no two entries apart.
_FILLER = re.compile(r"nvidia|geforce|tesla|amd|instinct|rtx|sxm\d?(?!\d)|sxm|hbm\de?")
_SIZE = re.compile(r"(?<=[\W_])(\d{1,4})[ _-]?g(?:i?b)?(?![a-z])|(?<=[\W_])(\d\d)$")


@dataclass(frozen=True)
class Gpu:
    name: str
    source: str
    tflops: dict[str, float]
    memory_gib: float
    memory_gb_s: float
    watts: float
    link_gb_s: float
    best_matmul: float
    node_gpus: int
    gigabits: float
    usd_per_hour: float
    mesh_gpus: int = 0
    shares_power: bool = False
    multicast: bool = False


@dataclass(frozen=True)
class FittedConstants:
    matmul: float  # The share of a GPU's best matrix product that training sustains.
    fp8: float  # What is left of that share in fp8.
    shared_power: float  # What is left of it where GPU and CPU have one power limit.
    ramp: float  # A product takes as long as if its inner dimension were this much longer.
    memory: float  # The share of the memory's bandwidth that the kernels reach.
    score_bytes: float  # What unfused attention moves for each score, forward and backward.
    link: float  # The share of its links that a collective reaches within a node.
    network: float  # The same between nodes.
    start_seconds: float  # What a collective between nodes takes, however small it is.
    jitter: float  # The slowest replica's lag, for each doubling of the replicas that wait for it.


@functools.cache
def catalogue() -> dict[str, Gpu]:
    return {name: Gpu(name, **facts) for name, facts in _table()["gpus"].items()}


def fitted() -> FittedConstants:
    return FittedConstants(**_table()["fitted"])


def smallest(gpus: list[Gpu]) -> str | None:
    """Return the name of the GPU with the least memory, and of equals the cheapest."""
    return min(gpus, key=lambda gpu: (gpu.memory_gib, gpu.usd_per_hour)).name if gpus else None


def find_gpu(text: str | None) -> Gpu | None:
    """Return the GPU of this name. Of several that it could mean, take the one with the least memory."""
    return next(iter(matching_gpus(text)), None)


def matching_gpus(text: str | None) -> list[Gpu]:
    """Return the GPUs that a name could mean, such as Slurm's `a100_80gb` or nvidia-smi's `NVIDIA A100-SXM4-80GB`."""
    family, size_gb = _parts(text or "")
    kin = [gpu for gpu in catalogue().values() if _parts(gpu.name)[0] == family]
    # A GH200 goes by the size of its host's memory, or by that of both.
    if family == "gh200" and size_gb in (120, 480):
        size_gb = None
    fitting = [gpu for gpu in kin if size_gb is None or 0.9 < gpu.memory_gib / size_gb < 1.05]
    return sorted(fitting, key=lambda gpu: gpu.memory_gib)


def _parts(name: str) -> tuple[str, int | None]:
    """Split a GPU's name into its family and its memory in GB, if it gives that."""
    name = name.strip().lower()
    size = _SIZE.search(name)
    family = re.sub(r"[\W_]", "", _FILLER.sub("", _SIZE.sub("", name)))
    return family, (int(size[1] or size[2]) or None) if size else None


@functools.cache
def _table() -> dict[str, Any]:
    return yaml.load((CONFIGS / "gpus.yaml").read_bytes(), FAST_YAML_LOADER)
