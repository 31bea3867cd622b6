"""Estimates what each way to fine-tune would need of a GPU, in a spec's own layout."""

import dataclasses
from dataclasses import dataclass
from typing import get_args

from staffel.models.parameters import trained_parameters
from staffel.plan.estimate.gpus import catalogue, smallest
from staffel.plan.estimate.memory import needed_gib, stage_memory
from staffel.plan.search.validity import layout_faults
from staffel.spec.schema.lora import Base, Lora
from staffel.spec.schema.trainer import Spec

_USUAL_RANK = 16


@dataclass(frozen=True)
class Method:
    name: str
    trained_parameters: int
    peak_gib: float
    needed_gib: float
    smallest_gpu: str | None


def methods(spec: Spec) -> list[Method]:
    """Return the ways that the spec's layout allows, or none unless it starts from trained weights."""
    if not spec.init_from.path and not spec.lora.rank:
        return []
    rank = spec.lora.rank or _USUAL_RANK
    loras = [dataclasses.replace(spec.lora, rank=rank, base=base) for base in get_args(Base)]
    options = (dataclasses.replace(spec, lora=lora) for lora in (Lora(), *loras))
    return [_sized(option) for option in options if not layout_faults(option)]


def method_name(lora: Lora) -> str:
    return f"LoRA of rank {lora.rank}" + f", {lora.base} base" * lora.is_quantised if lora.rank else "full"


def _sized(spec: Spec) -> Method:
    needed = needed_gib(spec, peak := max(stage.gib for stage in stage_memory(spec)))
    fitting = [gpu for gpu in catalogue().values() if spec.train.precision in gpu.tflops and needed <= gpu.memory_gib]
    return Method(method_name(spec.lora), trained_parameters(spec), peak, needed, smallest(fitting))
