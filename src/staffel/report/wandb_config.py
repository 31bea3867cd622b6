"""A run's spec as W&B's config, without what may hold a secret."""

import dataclasses
import re
from typing import Any

from staffel.cluster.wandb_access import MASK, without_key
from staffel.spec.schema import Spec

# No rule tells a secret from a setting, so only the variables that are known to be settings keep their values.
_SETTING = re.compile(r"(NCCL|RCCL|GLOO|UCX|FI|CUDA|CUBLAS|CUDNN|NVTE|TORCH|PYTORCH|TRITON|OMP|MKL|HSA|HIP)_.*")
_FREE_TEXT = ("job.setup", "job.sbatch.export", "notify.command", "notify.mail", "container.options")
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def config(spec: Spec, key: str | None) -> dict[str, Any]:
    return _masked(dataclasses.asdict(spec), "", key)


def _masked(value: Any, path: str, key: str | None) -> Any:
    parent, _, name = path.rpartition(".")
    if value and (path in _FREE_TEXT or (parent in ("env", "site.env") and not _SETTING.fullmatch(name))):
        return MASK
    if isinstance(value, dict):
        return {each: _masked(child, f"{path}.{each}".lstrip("."), key) for each, child in value.items()}
    if isinstance(value, list):
        return [_masked(entry, path, key) for entry in value]
    return _PASSWORD_IN_URL.sub(MASK, without_key(value, key)) if isinstance(value, str) else value
