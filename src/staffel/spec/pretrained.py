"""The keys that a pretrained model decides: one of Hugging Face's, or a Megatron-LM checkpoint."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from staffel.errors import InputError, StaffelError, explained
from staffel.spec import hugging_face, megatron_lm
from staffel.spec.findings import Findings
from staffel.spec.hugging_face_fields import require_known_fields
from staffel.spec.megatron_arguments import require_known_arguments
from staffel.spec.reader import Assignment
from staffel.spec.schema import STRUCTURAL_MEGATRON_FIELDS
from staffel.spec.variables import verbatim_within


@dataclass(frozen=True)
class Pretrained:
    source: str  # A whole path, or a name on the Hub.
    keys: dict[str, Any]
    config: dict[str, Any] = field(default_factory=dict)  # Hugging Face's.
    checkpoint: Path | None = None  # Megatron-LM's.

    @classmethod
    def at(cls, path: str, step: int | None) -> "Pretrained":
        """Its errors call the model `it`."""
        source = path if hugging_face.is_hub_name(path) else os.path.realpath(os.path.expanduser(path))  # noqa: PTH111
        if not hugging_face.is_hub_name(path):
            if not Path(source).is_dir():
                raise InputError("it is no run, no directory, and no Hugging Face name such as Qwen/Qwen3-0.6B-Base.")
            if checkpoint := megatron_lm.find_checkpoint(Path(source), step):
                return cls(source, megatron_lm.model_keys(megatron_lm.Common.read(checkpoint).args), {}, checkpoint)
            if not Path(source, hugging_face.CONFIG).exists():
                raise InputError("it holds no run, no Megatron-LM checkpoint and no Hugging Face config.json.")
        if step is not None:
            raise InputError("it is a Hugging Face model, which has no steps. Leave out init_from.step.")
        config = hugging_face.read_config(source)
        return cls(source, hugging_face.model_keys(config) | hugging_face.tokenizer_keys(source, config), config)

    @classmethod
    def for_a_new_run(cls, path: str, step: int | None) -> "Pretrained":
        """Also refuse the settings that Staffel would ignore. A run that has trained keeps the base that it has had."""
        model = cls.at(path, step)
        if model.checkpoint:
            require_known_arguments(megatron_lm.Common.read(model.checkpoint).args, model.checkpoint)
        else:
            require_known_fields(model.config)
        return model


def model_layer(path: str, step: int | None, place: str, findings: Findings) -> list[Assignment]:
    """It lies beneath the spec file. Its `init_from` says where exactly the model is."""
    try:
        model = Pretrained.for_a_new_run(path, step)
    except (StaffelError, OSError) as error:
        findings.error_at(place, f"init_from.path={path}: {explained(error)}")
        return []
    keys = {key: value for key, value in model.keys.items() if _is_inherited(key, value)}
    settled: dict[str, Any] = {"init_from.path": model.source}
    if model.checkpoint and model.checkpoint != Path(model.source):
        settled["init_from.step"] = megatron_lm.iteration_of(model.checkpoint)
    return [
        Assignment(tuple(key.split(".")), verbatim_within(value), at)
        for layer, at in ((keys, path), (settled, place))
        for key, value in layer.items()
        if value is not None
    ]


def _is_inherited(key: str, value: object) -> bool:
    """The other `megatron` fields have to stand in the spec, where each later submit finds them."""
    section, _, name = key.partition(".")
    return section != "megatron" or bool(value and name in STRUCTURAL_MEGATRON_FIELDS)
