"""A run's spec as W&B's config, without what may hold a secret."""

import dataclasses
from typing import Any

from staffel.cluster.wandb_access import without_key
from staffel.spec.schema.trainer import Spec
from staffel.spec.secret_detection import MASK, Censor, is_secret


def config(spec: Spec, key: str | None) -> dict[str, Any]:
    censor = Censor([stored := dataclasses.asdict(spec)])

    def masked(value: Any, path: str) -> Any:
        if isinstance(value, dict):
            return {name: masked(child, f"{path}.{name}".lstrip(".")) for name, child in value.items()}
        if value and is_secret(path):
            return MASK
        if isinstance(value, list):
            return [masked(entry, path) for entry in value]
        return censor.text(without_key(value, key)) if isinstance(value, str) else value

    return masked(stored, "")
