"""A run's spec as W&B's config, without what may hold a secret."""

import dataclasses
from typing import Any

from staffel.cluster.wandb_access import without_key
from staffel.spec.schema.trainer import Spec
from staffel.spec.secret_detection import MASK, SecretMasker, is_secret_key


def config(spec: Spec, key: str | None) -> dict[str, Any]:
    censor = SecretMasker([stored := dataclasses.asdict(spec)])

    def masked(value: Any, path: str) -> Any:
        if isinstance(value, dict):
            return {name: masked(child, f"{path}.{name}".lstrip(".")) for name, child in value.items()}
        if value and is_secret_key(path):
            return MASK
        if isinstance(value, list):
            return [masked(entry, path) for entry in value]
        return censor.mask_text(without_key(value, key)) if isinstance(value, str) else value

    return masked(stored, "")
